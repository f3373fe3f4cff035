"""Claude Code's session logs, and the `stream-json` that it and the Agent SDK print."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import msgspec

from ctxlab.accounting.content import Json
from ctxlab.accounting.reported import Checked
from ctxlab.accounting.usage import Usage
from ctxlab.audit.exchange import (
    SUMMARISER,
    Depth,
    Detail,
    Exchange,
    Ledger,
    Sums,
    billed,
    blocks_in,
    seconds,
    share_output,
)
from ctxlab.audit.projects import project_of
from ctxlab.audit.readers.claude_code_lines import AgentResult, Line, Message, decoded
from ctxlab.audit.readers.lines import Lines

# Before this version, Claude Code logged the output count that it had seen so far, not the last one.
FINAL_OUTPUT_SINCE = (2, 1, 97)
_COUNTED = frozenset(("assistant", "result", "cost-state"))
_LAST_OF = "the last response of "
_FALLBACK = re.compile(rb'fallback"(?<="fallback")')  # A search that began with the quote would stop often.
_MOST_FALLBACKS = 10  # Blocks that are kept of one response. A gateway may give thousands the same id.
_LINE_END = 2_000  # Bytes. A response's counts come after its content, within this of its line's end.
_decode_usage = msgspec.json.Decoder(Checked, strict=False).decode


def recognises(record: Json) -> bool:
    kind = record.get("type")
    if kind in ("user", "assistant") and isinstance(record.get("message"), dict):
        return True
    in_session = record.get("sessionId") or record.get("session_id")
    if "response" in record or record.keys() >= {"model", "usage"}:  # An API log may have these fields too.
        return False
    return kind in ("summary", "file-history-snapshot") or bool(kind and in_session)


def exchanges(lines: Lines, depth: Depth) -> Iterator[Exchange]:
    responses = _Responses(str(lines.path), keep=depth != "totals")
    name, project, threads = lines.name, "", None

    def shorten(line: bytes) -> bytes:
        return _without_content(line) if project else line  # The first line may name the project.

    def note(line: Line) -> None:
        session, new = line.session_id or line.stream_session or name, None
        if line.type == "assistant":
            try:
                new = responses.note(line, session, project)
            except ValueError as error:
                lines.skip(f"a response with no usable counts: {error}")
        elif line.subtype == "compact_boundary":
            lines.compactions[line.uuid or f"{session} {lines.count}"] = session, seconds(line.timestamp)
        elif line.type == "result":
            responses.settle(session, line)
        if line.model_usage and line.type in _COUNTED:
            lines.ledgers.append(_ledger(line, lines, session, project, len(responses.found)))
        if threads:
            threads.note(line, session, new)

    records = lines.records(Line, shorten)
    if depth != "totals":
        from ctxlab.audit.readers.claude_code_threads import Threads

        threads = Threads(lines, depth)
        records = threads.calls_before_results()
    for line in records:
        kind = line.type
        if not project and line.cwd:
            project = project_of(line.cwd)
        if kind == "user":
            if line.stream_session and (last := responses.last_of_subagent(line)):
                note(last)
            responses.user_turns += 1
        if threads or kind in _COUNTED or line.subtype:
            note(line)
    yield from responses.found


def _ledger(line: Line, lines: Lines, session: str, project: str, position: int) -> Ledger:
    totals = (line.model_usage if line.since_last is None else line.since_last) or {}
    by_model = {m: Sums(*(n or 0 for n in msgspec.structs.astuple(sums))) for m, sums in totals.items()}
    has_lifetimes = all(sums.hour is not None for sums in totals.values())
    key, started = line.uuid or f"{session} {lines.name} {lines.count}", seconds(line.start_time) or 0
    ledger = Ledger(
        "cost-state", key, str(lines.path), session, project, by_model, has_lifetimes, started, position
    )
    if line.type == "result":
        ledger.kind = "running total" if line.since_last is None else "since the last"
    return ledger


def _without_content(line: bytes) -> bytes:
    """Tool results and requests are most of a log's bytes and none of its totals. Long ones are not parsed.

    What a crash leaves is, for the damage to be reported: a line cut short, run on, or holding zeros.
    """
    if line.find(b',"type":"user","message":{', 0, 500) >= 0:
        short = b'{"type":"user"}'
    elif line.startswith(b'{"type":"api-request') or line.find(b',"attachment":{', 0, 150) >= 0:
        short = b"{}"
    else:
        return line
    is_whole = line.endswith((b"}\n", b"}\r\n")) and line.find(b'"output_tokens"', -_LINE_END) < 0
    return short if is_whole and 0 not in line else line


class _Responses:
    """A response takes a line for each content block, and most of those lines repeat the same counts."""

    def __init__(self, file: str, keep: bool) -> None:
        self.file, self.keep, self.user_turns = file, keep, 0
        self.found: list[Exchange] = []
        self._latest: dict[str, tuple[Exchange, int]] = {}  # By id, with the user turns up to then.
        self._fallbacks: dict[str, list[Json]] = {}
        self._previous: object = None
        # Of a stream: each session's responses since its last result, and each subagent's latest.
        self._run: dict[str, list[Exchange]] = defaultdict(list)
        self._of_subagent: dict[str, Exchange] = {}

    def note(self, line: Line, session: str, project: str) -> Exchange | None:
        """Returns the exchange if this line is the first of its response."""
        message = line.message or Message()
        if message.model == "<synthetic>":
            return None
        key = message.id or line.request_id or line.uuid or _checksum(session, message)
        sighting = (key, message.usage, message.stop_reason, message.diagnostics, session)
        # A fallback block says whether a declined attempt was free. Such an attempt wrote nothing before it.
        if has_fallback := _FALLBACK.search(message.content, 0, 300):
            same_turn = key in self._latest and self._latest[key][1] == self.user_turns
            earlier = self._fallbacks.get(key, [])[-_MOST_FALLBACKS:] if same_turn else []
            self._fallbacks[key] = earlier + blocks_in(decoded(message.content))
        elif sighting == self._previous:
            return None
        self._previous = sighting
        response = {
            "model": message.model or "unnamed model",
            "usage": _decode_usage(message.usage),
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
        if (detail := exchange.detail) and (diagnostics := decoded(message.diagnostics)):
            detail.response["diagnostics"] = diagnostics
        if exchange is seen:
            self.found.append(seen)
            if line.stream_session:
                seen.format = "end of a subagent" if key.startswith(_LAST_OF) else "stream-json"
                seen.anonymous = key.startswith(_LAST_OF)
                if line.stream_agent:
                    self._of_subagent[line.stream_agent] = seen
                else:
                    self._run[session].append(seen)
            return seen
        if is_repriced := has_fallback and seen.usage == exchange.usage:
            exchange.usd = seen.usd
        if (exchange.take_counts(seen) or is_repriced) and detail:
            detail.response |= response
        return None

    def _continued_by(self, seen: Exchange) -> Exchange | None:
        """Under a reused id, the next response has another prompt and comes after a user's turn."""
        earlier, turns = self._latest[seen.id]
        if earlier.usage.prompt == seen.usage.prompt:
            return earlier
        same_request = seen.request_id and seen.request_id == earlier.request_id
        return earlier if same_request or turns == self.user_turns else None

    def last_of_subagent(self, result: Line) -> Line | None:
        """A stream has no event for a subagent's last response. This makes one from the tool's result."""
        try:
            ended = msgspec.json.decode(result.tool_result, type=AgentResult)
            call = str(blocks_in(decoded((result.message or Message()).content))[0]["tool_use_id"])
            prompt = _usage(ended.usage).prompt
        except (ValueError, LookupError, RecursionError):
            return None
        shown = self._of_subagent.get(call)
        key = shown.id if shown and shown.usage.prompt == prompt else _LAST_OF + call
        message = Message(key, ended.resolved_model, "end_turn", usage=ended.usage, content=ended.content)
        return msgspec.structs.replace(
            result, type="assistant", message=message, stream_agent=call, uuid=key, parent_uuid=None
        )

    def settle(self, session: str, result: Line) -> None:
        """A stream shows each response as it begins. A result has the main thread's output since the last."""
        run = self._run.pop(session, [])
        with suppress(ValueError):
            missing = _usage(result.usage).minus(Usage.total(each.usage for each in run))
            if missing.output >= 0 and not missing.prompt:
                share_output([each for each in run if not each.final], missing.output)


def _checksum(session: str, message: Message) -> str:
    from hashlib import sha256  # Few logs need it, and it is slow to load.

    return sha256(msgspec.json.encode([session, message])).hexdigest()


def _usage(raw: msgspec.Raw) -> Usage:
    return Usage.from_api(_decode_usage(raw))


@cache
def _logs_final_output(version: str | None) -> bool:
    numbers = tuple(map(int, re.findall(r"\d{1,9}", version or "")))
    return not numbers or numbers >= FINAL_OUTPUT_SINCE
