"""A logged conversation, in a form that any model accepts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from ctxlab.accounting.content import THINKING, Json, content_of
from ctxlab.accounting.parts import BILLING_HEADER
from ctxlab.agent.edits import DROPPED, rough_tokens
from ctxlab.audit.conversation import Conversation, has_summary, is_summary
from ctxlab.audit.trace import text_of
from ctxlab.experiments.rebuild import Transcript

_NO_RESULT = "[No result was logged.]"
_SCALES = (0.25, 4.0)  # Past these, a prompt grew by something other than the logged text.


def transcript_of(conversation: Conversation, *, attachments: bool) -> Transcript:
    """Thinking is left out, since its signature would no longer hold. So are images, unless `attachments`."""
    logged = [*(turn.messages for turn in conversation.turns), [*filter(None, [conversation.last_reply])]]
    restarts = {number for number, turn in enumerate(conversation.turns) if turn.compacted}
    restarts |= {len(conversation.turns)} if has_summary(logged[-1]) else set()
    turns = [_paired(messages, attachments) for messages in logged]
    for turn in (turns[number] for number in {0, *restarts}):
        if not turn or turn[0]["role"] != "user":
            turn.insert(0, {"role": "user", "content": DROPPED})
    system = (block.get("text", "") for block in content_of({"content": conversation.system}))
    transcript = Transcript(
        conversation.name,
        turns,
        "\n\n".join(text for text in system if not text.startswith(BILLING_HEADER)),
        _tools(conversation.tools or (), turns),
        restarts,
    )
    return _fitted(transcript, conversation)


def _paired(messages: Iterable[Json], attachments: bool) -> list[Json]:
    """Roles alternate, each call is followed by its result, and a result with no call becomes text."""
    logged = [(message.get("role"), block) for message in messages for block in content_of(message)]
    start = max((index for index, (_, block) in enumerate(logged) if is_summary(block)), default=0)
    blocks = (
        (role == "assistant" and not is_summary(block), portable)
        for role, block in logged[start:]  # The API ignores all that precedes a summary.
        for portable in _portable(block, attachments)
    )
    made: list[Json] = []
    calls: list[str] = []
    for is_reply, run in groupby(blocks, key=lambda pair: pair[0]):
        content = [block for _, block in run]
        if is_reply:
            calls = [block["id"] for block in content if block["type"] == "tool_use"]
            made.append({"role": "assistant", "content": content})
        else:
            made.append({"role": "user", "content": _answering(calls, content)})
            calls = []
    return made + [{"role": "user", "content": _answering(calls, [])}] * bool(calls)


def _answering(calls: list[str], content: list[Json]) -> list[Json]:
    results = {call: {"type": "tool_result", "tool_use_id": call, "content": _NO_RESULT} for call in calls}
    rest = []
    for block in content:
        if block.get("tool_use_id") in results:
            results[block["tool_use_id"]] = block
        else:
            rest += content_of(block) if block["type"] == "tool_result" else [block]
    return [*results.values(), *rest]


def _portable(block: Json, attachments: bool) -> Iterator[Json]:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "compaction", "content": str(text)}:
            yield from [{"type": "text", "text": text}] * bool(text.strip())
        case {"type": "tool_use", "id": id, "name": name}:
            yield {"type": "tool_use", "id": id, "name": name, "input": block.get("input") or {}}
        case {"type": "tool_result", "tool_use_id": id}:
            content = block.get("content") or ""
            if not isinstance(content, str):
                content = [part for each in content_of(block) for part in _portable(each, attachments)]
            failed = {"is_error": True} if block.get("is_error") and content else {}
            yield {"type": "tool_result", "tool_use_id": id, "content": content} | failed
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            yield from _portable({"type": "text", "text": text}, attachments)
        case {"type": "image" | "document" as kind}:
            source = block.get("source") or {}
            is_whole = attachments and source.get("type") == "base64" and source.get("data")
            yield {"type": kind, "source": source} if is_whole else {"type": "text", "text": f"[{kind}]"}
        case {"type": kind} if kind not in (*THINKING, "compaction"):  # Such as a server tool's result.
            yield {"type": "text", "text": f"[{kind}]\n{text_of(block)}".strip()}


def _tools(logged: Iterable[Json], turns: Sequence[list[Json]]) -> list[Json]:
    """The loaded definitions, and a bare one for each tool that is called and has none."""
    fields = ("name", "description", "input_schema")
    tools = {
        tool["name"]: {name: tool[name] for name in fields if name in tool}
        for tool in logged
        if "input_schema" in tool and not tool.get("defer_loading")
    }
    for block in (block for turn in turns for message in turn for block in content_of(message)):
        if block["type"] == "tool_use":
            tools.setdefault(block["name"], {"name": block["name"], "input_schema": {"type": "object"}})
    return list(tools.values())


def _fitted(transcript: Transcript, conversation: Conversation) -> Transcript:
    """With sizes that add up to the logged prompts."""
    prompts = [request.usage.prompt for request in conversation.thread.requests]
    rough = [
        sum(rough_tokens(b) for message in turn for b in content_of(message)) for turn in transcript.turns
    ]
    whole = (n for n, turn in enumerate(conversation.turns) if n and not (turn.compacted or turn.trimmed))
    grew = [n for n in whole if prompts[n] > prompts[n - 1]]
    counted = sum(rough[n] for n in grew)
    scale = sum(prompts[n] - prompts[n - 1] for n in grew) / counted if counted else 1.0
    scale = min(max(scale, _SCALES[0]), _SCALES[1])
    starts = (n for n in {0, *transcript.restarts} if n < len(prompts))
    unlogged = {n: max(prompts[n] - round(rough[n] * scale), 0) for n in starts}
    return replace(transcript, scale=scale, unlogged_tokens=unlogged)
