"""One context, request by request, in numbers: what entered it and what left.

Logs give the text of the conversation and the exact size of each prompt. The text is used only to share out
each prompt's growth among the blocks that arrived, so the parts always add up to the logged size.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, takewhile
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from ctxlab.accounting import models
from ctxlab.accounting.cache import SECONDS
from ctxlab.accounting.content import Json
from ctxlab.accounting.models import api_id
from ctxlab.accounting.prompt import TTL
from ctxlab.accounting.usage import Pass, Rates, Usage, multiplier_of, passes, priced_passes, rates
from ctxlab.audit.exchange import FRAME_TOKENS, Detail, Exchange, LoggedBlock, Source, blocks_in
from ctxlab.audit.trace import Call, Held, Tracer
from ctxlab.paths import DATA

PROFILES = DATA / "profiles"
MAX_SCALE = 2.0  # Growth beyond this multiple of the visible text is put down to text that was not logged.
FREE = Rates(0, 0, 0, 0, 0)
ANSWERS = ("message", "fallback_message")  # The kinds of pass that read the conversation and reply to it.


class Cause(NamedTuple):
    """What comparing a request with an earlier one shows about its cache miss."""

    name: str
    why: str
    could_read: int  # Tokens that an earlier request had already sent.
    where: str | None = None  # The first block that differs.
    fix: tuple[str, ...] = ()  # What to keep the same, if that would help.
    fixed_read: int = 0  # What it would read then, with its breakpoints where they are.
    own: int = 0  # Tokens of a document that came with this request, and that stay uncached after the fix.
    pause: float = 0.0  # Seconds since a request that is not in the thread, being before the period.
    texts: tuple[str, ...] = ()  # The block before and after, around the difference. Only if asked for.


class Step(msgspec.Struct, frozen=True, gc=False):
    """One request of a thread, with its response."""

    at: float  # Seconds since the thread began.
    model: str
    usage: Usage  # Like `model`, of the pass that wrote the answer.
    usd: float | None  # Of all its passes and fees.
    added: tuple[LoggedBlock, ...]
    removed: tuple[int, ...] = ()  # Blocks are numbered from 0 in the order of their arrival.
    compacted: bool = False
    reason: str = ""  # The API's code for a cache miss, such as "tools_changed".
    multiplier: float = 1.0  # On the answer's list price. Zero if it was free, or has no known price.
    line: int = 0
    other_passes: tuple[Pass, ...] = ()
    cause: Cause | None = None
    moved_usage: Usage | None = None  # Its usage with the thread's `better_breakpoints`.
    early: bool = False  # Sent before the cache entry that a fix would give it was ready.
    held: tuple[Held, ...] = ()  # The values in `added` that calls go on to use.
    calls: tuple[Call, ...] = ()  # Those in its reply, if the log has their text.

    @property
    def rates(self) -> Rates:
        """Dollars per million tokens, with the options that it was billed at. Zero if no price is known."""
        listed = rates(self.model, self.usage.prompt) if self.multiplier else FREE
        return listed if self.multiplier == 1 else Rates(*(rate * self.multiplier for rate in listed))

    @property
    def opening(self) -> Usage:
        """The pass that met the cache as the previous request left it."""
        for each in self.other_passes:
            if each.kind in ANSWERS and each.model == self.model:
                return each.usage
        return self.usage


class Item(NamedTuple):
    """One thing in the fixed prefix, such as a tool's definition or a Skill's description."""

    kind: str
    name: str
    tokens: int


@dataclass(frozen=True, eq=False)
class Section:
    """The tools, the system prompt, or what Claude Code loads into the messages. Many requests share one."""

    items: tuple[Item, ...]
    tokens: int

    @classmethod
    def of(cls, items: Iterable[Item]) -> "Section":
        listed = tuple(items)
        return cls(listed, sum(item.tokens for item in listed))


class Carried(NamedTuple):
    """How many of a thread's requests sent a section, and what they paid for it."""

    section: Section
    requests: int
    usd: float


@dataclass(frozen=True)
class Thread:
    name: str
    requests: tuple[Step, ...]
    session: str = ""
    started: float | None = None  # Seconds since 1970. None if the log has no times.
    claude_code: bool = False
    subagent: bool = False
    simulated: bool = False
    better_breakpoints: tuple[tuple[str, TTL], ...] = ()
    is_guess: bool = False  # Only their sizes link its requests: no text, and no read from the cache.
    prefix: tuple[Carried, ...] = ()  # Where the log has the requests.
    called: tuple[tuple[str, str], ...] | None = None  # The kind and name of each item that a reply called.

    @property
    def full_name(self) -> str:
        """No two threads of a bill have the same."""
        return f"{self.session}/{self.name}"

    @property
    def usd(self) -> float:
        """Of the requests that have a price."""
        return sum(request.usd or 0 for request in self.requests)

    @property
    def priced(self) -> bool:
        return any(request.usd is not None for request in self.requests)

    def ttls(self) -> Iterator[TTL]:
        """The lifetime of the newest cache entry after each request."""
        ttl: TTL = "1h" if any(request.usage.cache_write_1h for request in self.requests) else "5m"
        for request in self.requests:
            if request.usage.written:
                ttl = "5m" if request.usage.cache_write_5m else "1h"
            yield ttl


@dataclass(frozen=True)
class Profile:
    """A session with no text in it."""

    credit: str
    threads: tuple[Thread, ...]


def load_profile(name: str) -> Profile:
    """One of the profiles that ship with the lessons."""
    return msgspec.json.decode((PROFILES / f"{name}.json").read_bytes(), type=Profile)


def thread_of(exchanges: Sequence[Exchange], text: bool = False) -> Thread:
    """Fit what arrived before each request to the prompt size that it was billed for."""
    requests: list[Step] = []
    held: dict[int, LoggedBlock] = {}
    tokenizer: str | None = None
    numbers, size, at, reply, started = count(), 0, 0.0, None, None
    details = [exchange.detail for exchange in exchanges if exchange.detail]
    tracer = Tracer(details, quote=text)
    for index, (exchange, detail) in enumerate(zip(exchanges, details, strict=True)):
        answer, others = _passes(exchange, detail.response)
        usage, arrived = answer.usage, _with_reply_size(detail.arrived, reply)
        summaries = [_summary(detail, each.usage.output) for each in others if each.kind == "compaction"]
        arrived, compacted = summaries[-1:] or arrived, detail.compacted or bool(summaries)
        removed = [n for n, block in held.items() if block.kind != "system"] if compacted else []
        size -= sum(held.pop(number).tokens for number in removed)
        facts = models.find(answer.model)
        counted_with, tokenizer = tokenizer, facts.tokenizer if facts else tokenizer
        if not requests:
            added = _opening(arrived, usage.prompt)
        elif counted_with and counted_with != tokenizer:
            # Another tokenizer gives every block a new size.
            added, removed = _scaled([*held.values(), *arrived], usage.prompt), removed + list(held)
            held.clear()
        elif usage.prompt >= size:
            added = _scaled(arrived, usage.prompt - size)
        else:
            added = _scaled(arrived, min(_tokens(arrived), usage.prompt - usage.cache_read))
            first_to_go = "tool_result" if answer.model == requests[-1].model else "thinking"
            gone, remnant = _guess_removed(
                held, size + _tokens(added) - usage.prompt, usage.cache_read, first_to_go
            )
            removed, added = removed + gone, remnant + added
        numbered = {next(numbers): block for block in added}
        held |= numbered
        if detail.sent_at is not None:
            started = detail.sent_at if started is None else started
            at = max(at, detail.sent_at - started)  # Timestamps sometimes go backwards.
        size, reply = usage.prompt, usage.output if exchange.final else None
        request = Step(
            round(at, 1),
            answer.model,
            usage,
            exchange.usd,
            tuple([structs.replace(block, source=None) for block in added]),
            tuple(removed),
            compacted,
            _miss_reason(detail.response),
            multiplier_of(detail.response["usage"], answer.model) if answer.usd else 0.0,
            detail.line,
            tuple(others),
            None if requests else _expiry_before(detail),
            held=tracer.held(index, numbered),
            calls=tracer.calls(index, held),
        )
        requests.append(request)
    first = exchanges[0]
    started = started if first.at is not None else None
    return Thread(
        first.thread,
        tuple(requests),
        first.session,
        started,
        first.claude_code,
        first.subagent,
        first.simulated,
        is_guess=not (first.claude_code or any(_shows_its_prompt(each) for each in exchanges)),
    )


def _opening(arrived: Sequence[LoggedBlock], prompt: int) -> list[LoggedBlock]:
    """The prefix is what the messages leave of the first prompt, unless an earlier request has shown it."""
    if arrived and arrived[0].kind == "system":
        messages = _scaled(arrived[1:], max(prompt - arrived[0].tokens, 0))
    else:
        messages = _scaled(arrived, min(_tokens(arrived), prompt))
    return [LoggedBlock("system", prompt - _tokens(messages)), *messages]


def _summary(detail: Detail, tokens: int) -> LoggedBlock:
    """What the server wrote in place of the conversation."""
    written = [each for each in blocks_in(detail.response.get("content")) if each.get("type") == "compaction"]
    return LoggedBlock("text", tokens, source=Source({}, written[-1:]))


def _shows_its_prompt(exchange: Exchange) -> bool:
    return bool(exchange.usage.cache_read or (exchange.detail and exchange.detail.sent))


def _expiry_before(opening: Detail) -> Cause | None:
    """A thread that goes on from an earlier period or session may open with a miss."""
    match opening:
        case Detail(sent_at=float(now), before=(float(then), Usage() as was)):
            if now - then >= SECONDS["1h" if was.cache_write_1h else "5m"]:
                return Cause(
                    "expiry",
                    "The request before it is in another period or session.",
                    was.cached,
                    pause=now - then,
                )
    return None


def _passes(exchange: Exchange, response: Json) -> tuple[Pass, list[Pass]]:
    """The pass that wrote the answer, and the others: a compaction, an advisor, a declined attempt."""
    if exchange.usd is None:
        kinds = [entry.type or "message" for entry in response["usage"].iterations or ()] or ["message"]
        every = [Pass(kind, *each, 0.0) for kind, each in zip(kinds, passes(response), strict=True)]
    else:
        every = priced_passes(response)
    answer = every.pop(max((i for i, each in enumerate(every) if each.kind in ANSWERS), default=-1))
    others = [each._replace(model=api_id(each.model)) for each in every]
    # The bill may have seen more of the output, in another file or in a stream's result.
    output = exchange.usage.output - sum([each.usage.output for each in others])
    usage = answer.usage if output == answer.usage.output else answer.usage._replace(output=output)
    return Pass(answer.kind, api_id(answer.model), usage, answer.usd), others


def _tokens(blocks: Iterable[LoggedBlock]) -> int:
    return sum([block.tokens for block in blocks])


def _with_reply_size(blocks: Sequence[LoggedBlock], output: int | None) -> list[LoggedBlock]:
    """Newer logs omit the text of thinking. It is the part of the reply's output that nothing else shows."""
    sized = list(blocks)
    blank = [i for i, block in enumerate(sized) if block.kind == "thinking" and block.tokens == FRAME_TOKENS]
    if blank and output:
        shown = _tokens(takewhile(lambda block: block.kind != "tool_result", sized))
        sized[blank[-1]] = structs.replace(sized[blank[-1]], tokens=max(output - shown, FRAME_TOKENS))
    return sized


def _scaled(blocks: Sequence[LoggedBlock], total: int) -> list[LoggedBlock]:
    """The blocks in the same proportions, adding up to exactly `total`."""
    estimate = _tokens(blocks)
    visible = min(total, int(estimate * MAX_SCALE))
    sized, estimated, start = [], 0, 0
    for block in blocks:
        estimated += block.tokens
        end = estimated * visible // (estimate or 1)
        if end > start or block.source:
            sized.append(structs.replace(block, tokens=end - start))
        start = end
    return [*sized, LoggedBlock("text", total - visible)] if total > visible else sized


def _guess_removed(
    held: dict[int, LoggedBlock], excess: int, intact: int, first: str
) -> tuple[list[int], list[LoggedBlock]]:
    """Guess what left a context that shrank: the oldest blocks of one kind, among those not read from cache.

    Returns their numbers, and what remains of the last of them.
    """
    ends = dict(zip(held, accumulate(block.tokens for block in held.values()), strict=True))
    gone = []
    for number in sorted(
        held, key=lambda n: (ends[n] <= intact, held[n].kind == "system", held[n].kind != first)
    ):
        block = held.pop(number)
        gone.append(number)
        excess -= block.tokens
        if excess <= 0:
            break
    return gone, [structs.replace(block, tokens=-excess)] if excess else []


def _miss_reason(response: Mapping[str, Any]) -> str:
    match response.get("diagnostics"):
        case {"cache_miss_reason": {"type": str(reason)}}:
            return reason
    return ""
