"""The fields that are read from a line of Claude Code's session log, or of its `stream-json`."""

from typing import Annotated, Any

import msgspec

from ctxlab.accounting.content import Json

NULL = msgspec.Raw(b"null")


class Message(msgspec.Struct, gc=False):
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    stop_details: Json | None = None
    # Left undecoded: most lines repeat a response, and most of a log's bytes are content.
    usage: msgspec.Raw = NULL
    content: msgspec.Raw = NULL
    diagnostics: msgspec.Raw = NULL


_Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]


class ModelUsage(msgspec.Struct, rename="camel"):
    input_tokens: _Count = 0
    cache_creation_input_tokens: _Count = 0
    cache_read_input_tokens: _Count = 0
    output_tokens: _Count = 0
    hour: _Count | None = msgspec.field(name="cacheCreationEphemeral1hInputTokens", default=None)
    web_search_requests: _Count = 0
    usd: float | None = msgspec.field(name="costUSD", default=None)


class AgentResult(msgspec.Struct, rename="camel"):
    """What a stream says of a subagent that has ended. The counts are those of its last response."""

    usage: msgspec.Raw
    resolved_model: str
    content: msgspec.Raw = NULL


class Line(msgspec.Struct, rename="camel", gc=False):
    # In the order in which Claude Code writes them, which is the quickest to decode.
    parent_uuid: str | None = None
    is_sidechain: Any = False
    message: Message | None = None
    request_id: str | None = None
    type: str = ""
    uuid: str | None = None
    timestamp: Any = None
    cwd: str | None = None
    session_id: str | None = None
    version: str | None = None
    subtype: str | None = None
    agent_id: str | None = None
    forked_from: Any = None
    attachment: msgspec.Raw = NULL
    model_usage: dict[str, ModelUsage] | None = None
    start_time: Any = None
    request_ref: Any = None  # The `id` of the `api-request` record that a response answers.
    # Only in stream-json.
    stream_session: str | None = msgspec.field(name="session_id", default=None)
    stream_agent: str | None = msgspec.field(name="parent_tool_use_id", default=None)
    usage: msgspec.Raw = NULL
    since_last: dict[str, ModelUsage] | None = msgspec.field(
        name="model_usage_since_last_result", default=None
    )
    tool_result: msgspec.Raw = msgspec.field(name="tool_use_result", default=NULL)
    # Ours, and only when explaining: lines are not taken in their order, and some are needed whole.
    number: int = msgspec.field(name="line number", default=0)
    whole: Any = msgspec.field(name="whole line", default=None)


def decoded(raw: msgspec.Raw) -> Any:
    return msgspec.json.decode(str(raw, errors="replace"))
