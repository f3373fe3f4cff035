"""The fields that are read from a line of Claude Code's session log, or of its `stream-json`."""

from typing import Any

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


class ModelUsage(msgspec.Struct, rename="camel"):
    input_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    output_tokens: int = 0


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
    # Only in stream-json.
    stream_session: str | None = msgspec.field(name="session_id", default=None)
    stream_agent: str | None = msgspec.field(name="parent_tool_use_id", default=None)
    usage: msgspec.Raw = NULL
    model_usage: dict[str, ModelUsage] | None = None
    request_ref: Any = None  # The `id` of the `api-request` record that a response answers.
    # Ours, and only when explaining: lines are not taken in their order, and some are needed whole.
    number: int = msgspec.field(name="line number", default=0)
    whole: Any = msgspec.field(name="whole line", default=None)


def decoded(raw: msgspec.Raw) -> Any:
    return msgspec.json.decode(bytes(raw).decode(errors="replace"))
