"""Claude Code's session logs, and the `stream-json` that it and the Agent SDK print."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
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
    billed,
    seconds,
)
from ctxlab.audit.readers.claude_code_lines import Line, Message, decoded
from ctxlab.audit.readers.claude_code_threads import Threads, calls_before_results
from ctxlab.audit.readers.lines import Lines

# Before this version, Claude Code logged the output count that it had seen so far, not the last one.
FINAL_OUTPUT_SINCE = (2, 1, 97)
SUMMARISER = "agent-acompact"  # How the thread of a logged compaction call begins.
_FALLBACK = re.compile(rb'fallback"(?<="fallback")')  # A search that began with the quote would stop often.
_LINE_END = 2_000  # Bytes. A response's counts come after its content, within this of its line's end.
_decode_usage = msgspec.json.Decoder(LoggedUsage, strict=False).decode


def recognises(record: Json) -> bool:
    kind = record.get("type")
    if kind in ("user", "assistant") and isinstance(record.get("message"), dict):
        return True
    in_session = record.get("sessionId") or record.get("session_id")
    return kind in ("summary", "file-history-snapshot") or bool(kind and in_session)


def exchanges(lines: Lines, depth: Depth) -> Iterator[Exchange]:
    responses = _Responses(str(lines.path), keep=depth != "totals")
    threads = None if depth == "totals" else Threads(depth)
    name, project = lines.name, ""

    def shorten(line: bytes) -> bytes:
        return _without_user_content(line) if project else line  # The first line may name the project.

    for line in calls_before_results(lines) if threads else lines.records(Line, shorten):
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

    def note(self, line: Line, session: str, project: str) -> Exchange | None:
        """Returns the exchange if this line is the first of its response."""
        message = line.message or Message()
        if message.model == "<synthetic>":
            return None
        key = message.id or line.request_id or line.uuid
        key = key or sha256(msgspec.json.encode([session, message])).hexdigest()
        sighting = (key, message.usage, message.stop_reason, message.diagnostics, session)
        # A fallback block says whether a declined attempt was free. Such an attempt wrote nothing before it.
        if _FALLBACK.search(message.content, 0, 300):
            self._fallbacks[key] = decoded(message.content)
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
        if (detail := exchange.detail) and (diagnostics := decoded(message.diagnostics)):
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

    def settle(self, session: str, result: Line, lines: Lines) -> None:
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


@cache
def _logs_final_output(version: str | None) -> bool:
    numbers = tuple(map(int, re.findall(r"\d{1,9}", version or "")))
    return not numbers or numbers >= FINAL_OUTPUT_SINCE
