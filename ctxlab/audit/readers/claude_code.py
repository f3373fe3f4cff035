"""Claude Code's session logs, and the `stream-json` that it and the Agent SDK print."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import PureWindowsPath
from typing import Any

import msgspec

from ctxlab.accounting.content import Json
from ctxlab.accounting.models import api_id
from ctxlab.accounting.usage import Usage, price
from ctxlab.audit.exchange import (
    Depth,
    Detail,
    Exchange,
    LoggedUsage,
    Piece,
    Pieces,
    billed,
    blocks_in,
    seconds,
    words_of,
)
from ctxlab.audit.readers.lines import Lines

# Before this version, Claude Code logged the output count that it had seen so far, not the last one.
FINAL_OUTPUT_SINCE = (2, 1, 97)
SUMMARISER = "agent-acompact"  # How the thread of a logged compaction call begins.
_NULL = msgspec.Raw(b"null")
_FALLBACK = re.compile(rb'fallback"(?<="fallback")')  # A search that began with the quote would stop often.
_LINE_END = 2_000  # Bytes. A response's counts come after its content, within this of its line's end.
_decode_usage = msgspec.json.Decoder(LoggedUsage, strict=False).decode


class _Message(msgspec.Struct, gc=False):
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    stop_details: Json | None = None
    # Left undecoded: most lines repeat a response, and most of a log's bytes are content.
    usage: msgspec.Raw = _NULL
    content: msgspec.Raw = _NULL
    diagnostics: msgspec.Raw = _NULL


class _ModelUsage(msgspec.Struct, rename="camel"):
    input_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    output_tokens: int = 0


class _Line(msgspec.Struct, rename="camel", gc=False):
    # In the order in which Claude Code writes them, which is the quickest to decode.
    parent_uuid: str | None = None
    is_sidechain: Any = False
    message: _Message | None = None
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
    attachment: msgspec.Raw = _NULL
    # Only in stream-json.
    stream_session: str | None = msgspec.field(name="session_id", default=None)
    stream_agent: str | None = msgspec.field(name="parent_tool_use_id", default=None)
    usage: msgspec.Raw = _NULL
    model_usage: dict[str, _ModelUsage] | None = None
    number: int = msgspec.field(name="line number", default=0)  # Ours: lines are not taken in their order.


def recognises(record: Json) -> bool:
    kind = record.get("type")
    if kind in ("user", "assistant") and isinstance(record.get("message"), dict):
        return True
    in_session = record.get("sessionId") or record.get("session_id")
    return kind in ("summary", "file-history-snapshot") or bool(kind and in_session)


def exchanges(lines: Lines, depth: Depth) -> Iterator[Exchange]:
    responses = _Responses(str(lines.path), keep=depth != "totals")
    threads = None if depth == "totals" else _Threads(depth)
    name, project = lines.name, ""

    def shorten(line: bytes) -> bytes:
        return _without_user_content(line) if project else line  # The first line may name the project.

    for line in _calls_before_results(lines) if threads else lines.records(_Line, shorten):
        kind = line.type
        if not project and line.cwd:
            project = PureWindowsPath(line.cwd).name  # It takes either kind of slash.
        if kind == "user":
            responses.user_turns += 1
        if not threads and kind != "assistant" and kind != "result" and not line.subtype:
            continue
        session, new = line.session_id or line.stream_session or name, None
        if kind == "assistant":
            try:
                new = responses.note(line, session, project)
            except ValueError as error:
                lines.skip(f"a response with no usable counts: {error}")
        elif line.subtype == "compact_boundary":
            lines.compactions[line.uuid or f"{session} {lines.count}"] = session, seconds(line.timestamp)
        elif kind == "result":
            responses.settle(session, line, lines)
        if threads:
            threads.note(line, session, new)
    yield from responses.found


def _without_user_content(line: bytes) -> bytes:
    """Tool results are half of a log's bytes and none of its totals, so a long one is not parsed.

    What a crash leaves is, for the damage to be reported: a line cut short, run on, or holding zeros.
    """
    if line.find(b',"type":"user","message":{', 0, 500) < 0:
        return line
    is_whole = line.endswith((b"}\n", b"}\r\n")) and line.find(b'"output_tokens"', -_LINE_END) < 0
    return b'{"type":"user"}' if is_whole and b"\0" not in line else line


class _Responses:
    """A response takes a line for each content block, and most of those lines repeat the same counts."""

    def __init__(self, file: str, keep: bool) -> None:
        self.file, self.keep, self.user_turns = file, keep, 0
        self.found: list[Exchange] = []
        self._latest: dict[str, tuple[Exchange, int]] = {}  # By id, with the user turns up to then.
        self._fallbacks: dict[str, Any] = {}
        self._previous: object = None
        self._before_run = 0  # How many responses came before the latest result.

    def note(self, line: _Line, session: str, project: str) -> Exchange | None:
        """Returns the exchange if this line is the first of its response."""
        message = line.message or _Message()
        if message.model == "<synthetic>":
            return None
        key = message.id or line.request_id or line.uuid
        key = key or sha256(msgspec.json.encode([session, message])).hexdigest()
        sighting = (key, message.usage, message.stop_reason, message.diagnostics, session)
        # A fallback block says whether a declined attempt was free. Such an attempt wrote nothing before it.
        if _FALLBACK.search(message.content, 0, 300):
            self._fallbacks[key] = _decoded(message.content)
        elif sighting == self._previous:
            return None
        self._previous = sighting
        response = {
            "model": message.model or "unnamed model",
            "usage": msgspec.to_builtins(_decode_usage(message.usage)),
            "stop_reason": message.stop_reason,
            "stop_details": message.stop_details,
            "content": self._fallbacks.get(key),
        }
        model, counts, usd = billed(response)
        mark = line.uuid or f"{session} {line.timestamp} {len(self.found)}"
        seen = Exchange(key, mark, self.file, session, seconds(line.timestamp), model, counts, usd)
        seen.project, seen.request_id, seen.claude_code = project, line.request_id, True
        seen.final = message.stop_reason is not None and _logs_final_output(line.version)
        seen.copied = bool(line.forked_from)
        if (agent := line.agent_id or line.stream_agent) or line.is_sidechain:
            seen.thread = f"agent-{agent}" if agent else "main"
            seen.subagent = not seen.thread.startswith(SUMMARISER)
        if self.keep:
            seen.detail = Detail(response, None, line.number)
        exchange = (key in self._latest and self._continued_by(seen)) or seen
        self._latest[key] = exchange, self.user_turns
        if (detail := exchange.detail) and (diagnostics := _decoded(message.diagnostics)):
            detail.response["diagnostics"] = diagnostics
        if exchange is seen:
            self.found.append(seen)
            return seen
        if exchange.take_counts(seen) and detail:
            detail.response |= response
        return None

    def _continued_by(self, seen: Exchange) -> Exchange | None:
        """Under a reused id, the next response has another prompt and comes after a user's turn."""
        earlier, turns = self._latest[seen.id]
        if earlier.usage.prompt == seen.usage.prompt:
            return earlier
        same_request = seen.request_id and seen.request_id == earlier.request_id
        return earlier if same_request or turns == self.user_turns else None

    def settle(self, session: str, result: _Line, lines: Lines) -> None:
        """A stream shows each response as it begins. The output comes at the end, in two kinds of sum.

        `usage` is of the main thread since the last result. `modelUsage` is of every thread, and may go back
        to earlier runs of the session. So a sum is used only if its input is that of the responses shown.
        """
        own = [each for each in self.found if each.session == session]
        run = [each for each in self.found[self._before_run :] if each.session == session]
        self._before_run = len(self.found)
        with suppress(ValueError):
            main = Usage.from_api(msgspec.to_builtins(_decode_usage(result.usage)))
            _share_output([each for each in run if not each.subagent], main)
        by_model: dict[str, Usage] = defaultdict(Usage)
        for name, sums in (result.model_usage or {}).items():
            written, read = sums.cache_creation_input_tokens, sums.cache_read_input_tokens
            usage = Usage(sums.input_tokens, written, 0, read, sums.output_tokens)
            by_model[api_id(name)] = by_model[api_id(name)].plus(usage)
        for model, usage in by_model.items():
            shown = [each for each in own if each.model == model]
            _share_output(shown, usage)
            if (unseen := usage.prompt - sum(each.usage.prompt for each in shown)) > 0:
                lines.skip(f"the result counts {unseen:,} input tokens on {model} that no event here shows")


def _share_output(shown: list[Exchange], reported: Usage) -> None:
    missing = reported.output - sum(each.usage.output for each in shown)
    if missing < 0 or reported.prompt != sum(each.usage.prompt for each in shown):
        return
    unsettled = [each for each in shown if not each.final]
    for number, each in enumerate(unsettled):
        usage = each.usage.plus(Usage(output=(missing + number) // len(unsettled)))
        if each.usd:
            each.usd += price(usage, each.model) - price(each.usage, each.model)
        each.usage, each.final = usage, True


@dataclass
class _Reading:
    history: list[Piece] = field(default_factory=list)  # Since the last compaction.
    sent: int = 0  # How much of it earlier requests carried.
    compacted: bool = False
    # A request starts once its last input is ready; the response's own timestamp comes after generation.
    ready_at: float | None = None
    # The latest reply, and what came back to it. Each takes many lines, and the two can be interleaved.
    reply_id: str | None = None
    reply: Json = field(default_factory=lambda: _message("assistant"))
    came_back: Json = field(default_factory=lambda: _message("user"))


def _message(role: str) -> Json:
    return {"role": role, "content": []}


class _Threads:
    """Follows the main conversation and each subagent, to say what arrived before each request."""

    def __init__(self, depth: Depth) -> None:
        self.pieces, self.subagents = Pieces(depth), 0
        self.readings: dict[tuple[str, str], _Reading] = {}
        self.places: dict[str | None, tuple[str, str]] = {}  # The session and thread of each line, by uuid.

    def note(self, line: _Line, session: str, new: Exchange | None) -> None:
        place, repeated = (session, self._thread(line)), line.uuid in self.places
        if place not in self.readings:  # A resumed session goes on from the lines that it copied.
            parent = self.places.get(line.parent_uuid)
            inherited = self.readings[parent].history if parent and parent[1] == place[1] else []
            self.readings[place] = _Reading(list(inherited))
        if line.uuid:
            self.places[line.uuid] = place
        reading = self.readings[place]
        said = line.message if line.message and line.message.model != "<synthetic>" else None
        if new or (line.type == "assistant" and said and said.id != reading.reply_id and not repeated):
            reading.reply_id = said.id if said else None
            reading.reply, reading.came_back = _message("assistant"), _message("user")
        if new and new.detail:
            new.thread, detail = place[1], new.detail
            detail.arrived, detail.compacted = reading.history[reading.sent :], reading.compacted
            detail.sent_at, detail.reply = reading.ready_at or new.at, reading.reply
            reading.sent, reading.compacted = len(reading.history), False
        if repeated:
            return
        if line.subtype == "compact_boundary":
            self.readings[place] = _Reading(compacted=True, ready_at=reading.ready_at)
        elif line.type == "attachment":
            attachment = _decoded(line.attachment)
            reading.came_back["content"] += blocks_in(words_of(attachment))
            reading.history += self.pieces.of([attachment], line.number, reading.came_back)
        elif line.type in ("user", "assistant") and said:
            content, message = (
                _decoded(said.content),
                reading.came_back if line.type == "user" else reading.reply,
            )
            message["content"] += blocks_in(content)
            reading.history += self.pieces.of(content, line.number, message)
            reading.ready_at = seconds(line.timestamp) if line.type == "user" else None

    def _thread(self, line: _Line) -> str:
        if agent := line.agent_id or line.stream_agent:
            return f"agent-{agent}"
        if not line.is_sidechain:
            return "main"
        # Older versions interleave subagents in the main file, where only their parents tell them apart.
        _, name = self.places.get(line.uuid) or self.places.get(line.parent_uuid) or ("", "main")
        if name == "main":
            self.subagents += 1
            return f"subagent-{self.subagents}"
        return name


def _calls_before_results(lines: Lines) -> Iterator[_Line]:
    """A quick tool's result can be logged ahead of its call, and then waits for it."""
    numbered = [(lines.count, line) for line in lines.records(_Line)]
    to_come = {line.uuid for _, line in numbered if line.type == "assistant"} - {None}
    waiting: dict[str | None, list[_Line]] = defaultdict(list)
    for number, line in numbered:
        line.number = lines.count = number
        if line.type == "user" and line.parent_uuid in to_come:
            waiting[line.parent_uuid].append(line)
        else:
            to_come.discard(line.uuid)
            yield from [line, *waiting.pop(line.uuid, ())]


@cache
def _logs_final_output(version: str | None) -> bool:
    numbers = tuple(map(int, re.findall(r"\d{1,9}", version or "")))
    return not numbers or numbers >= FINAL_OUTPUT_SINCE


def _decoded(raw: msgspec.Raw) -> Any:
    return msgspec.json.decode(bytes(raw).decode(errors="replace"))
