"""One request and its response: what every reader yields, whatever the format of the log."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from math import inf
from typing import Any, Literal, NamedTuple, cast
from zlib import crc32

import msgspec

from ctxlab.accounting.content import Json, Walk
from ctxlab.accounting.models import UnknownModel, api_id
from ctxlab.accounting.reported import Checked
from ctxlab.accounting.usage import Usage, billed_for, passes, price

# How much to read: what the bill needs, also the blocks of each prompt, or also the start of their text.
type Depth = Literal["totals", "blocks", "text"]
type Billed = tuple[str, Usage, float | None]  # A response's model, counts and dollars.
type _About = tuple[str, int, bool]  # The `text`, `file` and `tests` of a LoggedBlock.

CHARS_PER_TOKEN = 2.8  # Between the two tokenizer generations, on code and tool output.
FRAME_TOKENS = 15
OPAQUE_TOKENS = 1_500  # A guess for an image, a document or a loaded tool definition.
EXCERPT = 80  # Characters.
LAST_TIME = 253_402_214_400  # Seconds from 1970 to the last day that has a date.
SUMMARISER = "agent-acompact"  # How the thread of a logged compaction call begins.
UNKNOWN_LIFETIME = "Cache writes of unknown lifetime are priced for five minutes."

_as_json = json.JSONEncoder(ensure_ascii=False).encode  # `dumps` would make an encoder for every block.


class Source(msgspec.Struct, frozen=True, gc=False):
    """A block as it was logged, and the message that it belongs to."""

    message: Json
    block: Any


class LoggedBlock(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A block of the context. `kind` is as in `Block`; the fixed prefix is one block of kind "system"."""

    kind: str
    tokens: int
    tool: str = ""
    line: int = 0
    text: str = ""  # The start of the block, or of the call that a result answers. Empty unless asked for.
    file: int = 0  # A checksum of the path that a Read opened, to tell when it is read again.
    tests: bool = False  # Whether it is a test run whose output `ctxlab hook` would shorten.
    failed: bool = False  # Whether it is a result that reports an error.
    source: Source | None = None  # Only while its log is being read.


class Loaded(NamedTuple):
    """Something that Claude Code put into the messages unasked, with its text as the model reads it."""

    kind: str  # "instruction file", "Skill", "agent", "deferred tool" or "MCP instructions".
    name: str
    text: str


@dataclass
class Detail:
    """What explaining needs beyond the bill. The sizes of `arrived` are still estimates."""

    response: Json
    sent_at: float | None
    line: int = 0
    arrived: list[LoggedBlock] = field(default_factory=list)
    compacted: bool = False
    sent: Any = None  # The request, or a function that puts it together. msgspec has no type for that.
    before: tuple[float | None, Usage] | None = None  # The time and counts of the request that it follows.
    reply: Json | None = None  # As a message, where `response` does not hold its content.
    loaded: tuple[Loaded, ...] = ()  # All that is in this request. The same tuple until something changes.

    @property
    def request(self) -> Json | None:
        """The whole request, if it was logged. Its parts are shared with other requests: change none."""
        return cast("Json | None", self.sent() if callable(self.sent) else self.sent)

    @request.setter
    def request(self, request: Json | None) -> None:
        self.sent = request

    @property
    def answer(self) -> Json | None:
        """The reply as a message, if it was logged."""
        content = self.response.get("content")
        return self.reply or ({"role": "assistant", "content": content} if content else None)


class Exchange(msgspec.Struct, gc=False, array_like=True, omit_defaults=True):
    id: str  # The response's. A gateway may give the same one to many.
    mark: str  # Tells such responses apart, and is the same in a copy.
    file: str
    session: str
    at: float | None  # Seconds since 1970, if the log says.
    model: str
    usage: Usage  # Of all its passes.
    usd: float | None  # None for a model with no known price.
    project: str = ""
    request_id: str | None = None
    final: bool = True  # Whether the output count is known to be the last one.
    claude_code: bool = False
    thread: str = "main"
    subagent: bool = False
    simulated: bool = False
    copied: bool = False  # The log says that it was copied from another session.
    format: str = "session log"
    anonymous: bool = False  # The log does not have the response's id, so `id` is another.
    said: str = ""  # A checksum of the request and the reply, where one line holds them whole.
    is_sum: bool = False  # It stands for any number of calls, so it is in the bill and in no thread.
    caveats: tuple[str, ...] = ()  # Why it may have cost more, as sentences for the report.
    detail: Detail | None = None

    def take_counts(self, other: "Exchange") -> bool:
        """Keep the counts of another sighting of this response if it shows more of the output."""
        later = (other.usage.output, other.final) > (self.usage.output, self.final)
        if later:
            self.model, self.usage, self.usd, self.final = other.model, other.usage, other.usd, other.final
        return later


class Sums(NamedTuple):
    """A ledger's totals for one model."""

    input: int = 0
    written: int = 0
    read: int = 0
    output: int = 0
    hour: int = 0  # The part of `written` that lasts an hour.
    searches: int = 0
    usd: float = 0.0  # By Claude Code's own prices.


class Ledger(msgspec.Struct, gc=False, array_like=True):
    """Claude Code's own totals at one point of a log."""

    kind: Literal["cost-state", "running total", "since the last"]
    id: str
    file: str
    session: str
    project: str
    by_model: dict[str, Sums]
    has_lifetimes: bool
    started: float  # Of a "cost-state": when it began to count.
    position: int  # How many responses were read before it.
    at: float | None = None  # The time of the response before it.
    until: float = inf  # Of a "cost-state": the time of the response after it.


def share_output(responses: Sequence[Exchange], tokens: int) -> float:
    """Share these out evenly, as the last of the output. Returns what they cost."""
    added = 0.0
    for number, each in enumerate(responses):
        usage = each.usage.plus(Usage(output=(tokens + number) // len(responses)))
        if each.usd:
            more = each.usd * (price(usage, each.model) / price(each.usage, each.model) - 1)
            each.usd, added = each.usd + more, added + more
        each.usage, each.final = usage, True
    return added


def checked(response: Mapping[str, Any]) -> Json:
    """A response whose counts are numbers. Raises ValueError if they are not."""
    usage = msgspec.convert(response.get("usage"), Checked, strict=False)
    return {**response, "model": str(response.get("model") or "unnamed model"), "usage": usage}


def billed(response: Json) -> Billed:
    """Of a response whose counts have been checked."""
    try:
        usage, usd = billed_for(response)
    except UnknownModel:
        return api_id(response["model"]), Usage.total(counts for _, counts in passes(response)), None
    return api_id(response["model"]), usage, usd


def seconds(when: Any) -> float | None:
    """A time since 1970, from an ISO date (UTC unless it says) or a number of seconds or of smaller units."""
    try:
        if isinstance(when, str) and "-" in when:
            moment = datetime.fromisoformat(when)
            number = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        else:
            number = float(when)
            number /= next((unit for unit in (1e9, 1e6, 1e3) if number > 1e8 * unit), 1)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < LAST_TIME else None


class BlockReader:
    """Estimates the blocks of one log's messages, in order. A result takes its name from its call."""

    def __init__(self, depth: Depth) -> None:
        self._text = depth == "text"
        self._walk = Walk(_estimate, lambda data: data if isinstance(data, dict) else {})

    def of(self, content: Any, line: int, message: Json) -> Iterator[LoggedBlock]:
        """`content` is all or a part of that of `message`."""
        for data in content if isinstance(content, list) else [content or ""]:
            excerpt = " ".join(words_of(data)[:400].split())[:EXCERPT] if self._text else ""
            # A call's identity is what its result takes over from it.
            about, source = (excerpt, *_purpose(data)), Source(message, data)
            block = self._walk.block(data, about)
            kind, tokens, tool = block.kind, block.tokens, block.tool
            if kind == "tool_result":
                call = self._walk.call_of(data)
                about = cast(_About, call.identity) if call else ("", 0, False)
                failed = isinstance(data, dict) and bool(data.get("is_error"))
                yield LoggedBlock(kind, tokens, tool or "unknown tool", line, *about, failed, source)
            elif kind == "tool_use":
                yield LoggedBlock(kind, tokens, tool, line, *about, source=source)
            else:
                yield LoggedBlock(
                    kind if kind == "thinking" else "text", tokens, "", line, excerpt, source=source
                )


def blocks_in(content: Any) -> list[Json]:
    """Logged content as a list of blocks, whatever shape it has."""
    items = content if isinstance(content, list) else [content] if content else []
    return [item if isinstance(item, dict) else {"type": "text", "text": words_of(item)} for item in items]


def words_of(block: Any) -> str:
    if isinstance(block, dict):
        for key in ("text", "thinking", "input", "content"):
            if key in block:
                block = block[key]
                break
    return block if isinstance(block, str) else _as_json(block)


def _purpose(block: Any) -> tuple[int, bool]:
    if isinstance(block, dict) and "input" in block:  # Most blocks are no calls, and matching is slow.
        match block:
            case {"name": "Read", "input": {"file_path": str(path)}}:
                return crc32(path.encode(errors="replace")), False
            case {"name": "Bash", "input": {"command": str(command)}} if "test" in command:
                return 0, _is_test_run(command)
    return 0, False


@lru_cache(maxsize=256)
def _is_test_run(command: str) -> bool:
    from ctxlab.agent.hook import rewrite

    return rewrite(command, folder=None) is not None


def _estimate(block: Any) -> int:
    if isinstance(block, dict):
        if block.get("type") in ("image", "document", "tool_reference"):
            return OPAQUE_TOKENS
        if isinstance(block.get("content"), list):
            return FRAME_TOKENS + sum(map(_estimate, block["content"]))
    return FRAME_TOKENS + round(len(words_of(block)) / CHARS_PER_TOKEN)
