"""Where the tokens and dollars went, in one thread and in many. Each answer is made of plain rows."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from heapq import nlargest
from itertools import accumulate, count
from operator import itemgetter
from statistics import fmean, mode
from typing import NamedTuple

import msgspec

from ctxlab.accounting.cache import SECONDS
from ctxlab.accounting.content import Json
from ctxlab.accounting.usage import Rates, Usage, price, rates, split_by_class
from ctxlab.audit.bill import grouped
from ctxlab.audit.exchange import LoggedBlock
from ctxlab.audit.threads import FREE, Step, Thread
from ctxlab.audit.workers import Mapper

PREFIX, CONVERSATION, OTHER_PASSES = "fixed prefix", "conversation", "other passes"
ADVISOR, FEES = "advisor", "fees"
SMALLEST_MISS = 1_000  # Tokens. Below this, the client has only moved its breakpoint or dropped a reminder.
LISTED = 20
NO_CHANGE_NEEDED = ("compaction", "model switch", "expiry")
EARLIER_MESSAGE = "an earlier message changed"
_IN_PROMPT_ORDER = [
    Usage._fields.index(f) for f in ("cache_read", "cache_write_1h", "cache_write_5m", "input")
]
API_REASONS = {
    "model_changed": "the model or its speed changed",
    "system_changed": "the system prompt changed",
    "tools_changed": "tools changed",
    "messages_changed": EARLIER_MESSAGE,
    "previous_message_not_found": "unexplained",
    "unavailable": "unexplained",
    "": "unexplained",
}


class Lifetime(msgspec.Struct, gc=False):
    """A block with the requests that carried it, and what the passes that answered paid for it."""

    block: LoggedBlock
    first_request: int
    requests: int
    usd: float

    def row(self) -> Json:
        row = {"part": part_of(self.block), **msgspec.structs.asdict(self.block)}
        del row["file"], row["failed"]
        if not self.block.text:
            del row["text"]
        return row | {"first_request": self.first_request, "requests": self.requests, "usd": self.usd}


class _Causes(NamedTuple):
    """Of one thread's bill."""

    usd_by_class: dict[str, float]
    usd_by_part: dict[str, float]
    test_usd: float
    results: list[Json]  # The most expensive.
    misses: list[Json]


def _causes(thread: Thread) -> _Causes:
    blocks = lifetimes(thread)
    results = [each for each in blocks if each.block.kind == "tool_result"]
    return _Causes(
        _added_up(map(usd_by_class, thread.requests)),
        _usd_by_part(thread, blocks),
        sum((each.usd for each in results if each.block.tests), 0.0),
        _most_expensive(each.row() for each in results),
        cache_misses(thread),
    )


def summary(thread: Thread, turn: int | None = None) -> Json:
    """All about one thread. `turn` picks the request whose context is listed; by default, the largest."""
    requests, causes = thread.requests, _causes(thread)
    sizes = [request.usage.prompt for request in requests]
    number = sizes.index(max(sizes)) + 1 if turn is None else turn
    paid = [usd_by_class(request) for request in requests]
    return {
        "name": thread.name,
        "models": list(dict.fromkeys(request.model for request in requests)),
        "requests": len(requests),
        "usd": thread.usd if thread.priced else None,
        "peak_context": max(sizes),
        "input_usd_by_part": causes.usd_by_part,
        "early_and_late": _early_and_late(thread, paid),
        "dearest_results": causes.results,
        "cache_misses": causes.misses,
        "at_request": {
            "request": number,
            "chosen": turn is not None,
            "results_so_far": sum(b.kind == "tool_result" for each in requests[:number] for b in each.added),
            "pieces": in_context(thread, number),
        },
        "context_by_request": context_by_request(thread),
        "usd_by_request": paid,
    }


def pooled(threads: Sequence[Thread], mapper: Mapper = map) -> Json:
    """The causes of the bill of any number of threads, from any number of sessions."""
    found: list[_Causes] = list(mapper(_causes, threads))
    places: list[Json] = [{"session": thread.session, "thread": thread.name} for thread in threads]
    results = (place | row for place, each in zip(places, found, strict=True) for row in each.results)
    misses = [place | row for place, each in zip(places, found, strict=True) for row in each.misses]
    requests = [request for thread in threads for request in thread.requests]
    advised = [[p for p in request.other_passes if p.kind.startswith(ADVISOR)] for request in requests]
    causes = {cause: _tally(rows) for cause, rows in grouped(misses, itemgetter("cause")).items()}
    pauses = [m for m in misses if m["cause"] == "expiry" and m["pause_seconds"] >= SECONDS["1h"]]
    return {
        "usd_by_class": _added_up(each.usd_by_class for each in found),
        "input_usd_by_part": _added_up(each.usd_by_part for each in found),
        "dearest_results": _most_expensive(results),
        "test_output_usd": sum((each.test_usd for each in found), 0.0),
        "advisors": {
            "calls": sum(map(len, advised)),
            "models": sorted({each.model for calls in advised for each in calls}),
            "usd": sum(each.usd for calls in advised for each in calls),
        },
        "misses": {
            **_tally(misses),
            "by_cause": dict(sorted(causes.items(), key=lambda cause: -cause[1]["usd"])),
            "long_pauses": _tally(pauses),
            "first": min(misses, key=lambda miss: (miss["time"] or 0, miss["line"]), default=None),
            "dearest": nlargest(LISTED, misses, key=itemgetter("usd", "tokens")),
        },
    }


def _tally(misses: Sequence[Json]) -> Json:
    return {"count": len(misses)} | {key: sum(miss[key] for miss in misses) for key in ("tokens", "usd")}


def _added_up(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = {}
    for row in rows:
        for key, usd in row.items():
            sums[key] = sums.get(key, 0) + usd
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def _most_expensive(results: Iterable[Json]) -> list[Json]:
    """With no price, by size times the requests that carried them."""
    return nlargest(LISTED, results, key=lambda row: (row["usd"], row["tokens"] * row["requests"]))


def part_of(block: LoggedBlock) -> str:
    if block.kind == "tool_result":
        return f"{block.tool} results"
    return PREFIX if block.kind == "system" else CONVERSATION


def _usd_by_part(thread: Thread, blocks: Sequence[Lifetime]) -> dict[str, float]:
    """They add up to all that the thread paid for input."""
    others = (
        {ADVISOR if each.kind.startswith(ADVISOR) else OTHER_PASSES: each.usd - _split(*each[1:])["output"]}
        for request in thread.requests
        for each in request.other_passes
    )
    parts = grouped(blocks, lambda each: part_of(each.block))
    return _added_up([{part: sum(each.usd for each in own) for part, own in parts.items()}, *others])


def context_by_request(thread: Thread) -> list[dict[str, int]]:
    """The tokens of each prompt by part. They add up to its logged size."""
    blocks, rows = [block for request in thread.requests for block in request.added], []
    parts: Counter[str] = Counter()
    for request in thread.requests:
        for number in request.removed:
            parts[part_of(blocks[number])] -= blocks[number].tokens
        for block in request.added:
            parts[part_of(block)] += block.tokens
        rows.append(dict((+parts).most_common()))
    return rows


def _early_and_late(thread: Thread, paid: Sequence[dict[str, float]]) -> list[Json]:
    """The mean request among the first 50 and among the last 50, or in each half of a shorter thread."""
    priced = [(r, usd) for r, usd in zip(thread.requests, paid, strict=True) if r.usd is not None]
    n = min(50, len(priced) // 2)
    ends = {f"first {n}": priced[:n], f"last {n}": priced[-n:]} if n else {}
    kinds = dict.fromkeys(kind for row in paid for kind in row)
    usual = {name: mode(request.model for request, _ in end) for name, end in ends.items()}
    return [
        {
            "requests": name,
            "model": usual[name],
            "usd_on_first_model": fmean(price(r.usage, usual[f"first {n}"]) * r.multiplier for r, _ in end),
            "context": round(fmean(request.usage.prompt for request, _ in end)),
            "usd": fmean(request.usd or 0 for request, _ in end),
            "usd_by_class": {kind: fmean(usd.get(kind, 0) for _, usd in end) for kind in kinds},
        }
        for name, end in ends.items()
    ]


def lifetimes(thread: Thread) -> list[Lifetime]:
    left_at = {number: i for i, request in enumerate(thread.requests) for number in request.removed}
    prices = [_new_and_old_rates(request) for request in thread.requests]
    carried = [0.0, *accumulate(old for _, old in prices)]
    found, numbers = [], count()
    for first, request in enumerate(thread.requests):
        for block in request.added:
            end = left_at.get(next(numbers), len(thread.requests))
            usd = block.tokens * (prices[first][0] + carried[end] - carried[first + 1])
            found.append(Lifetime(block, first + 1, end - first, usd))
    return found


def in_context(thread: Thread, request: int) -> list[Json]:
    """What was in the prompt of one request, counting from 1, oldest first."""
    if not 1 <= request <= len(thread.requests):
        raise ValueError(f"Thread {thread.name} has requests 1 to {len(thread.requests)}, not {request}.")
    return [each.row() for each in lifetimes(thread) if 0 <= request - each.first_request < each.requests]


def cache_misses(thread: Thread) -> list[Json]:
    """Requests that did not read what an earlier one had sent, the most expensive first."""
    rows, ttls = [], list(thread.ttls())
    for index, request in enumerate(thread.requests):
        before, usage, found = thread.requests[max(index - 1, 0)], request.opening, request.cause
        cached = before.usage.cached if index else 0
        lost = min(found.could_read if found else cached, usage.prompt) - usage.cache_read
        if lost <= (0 if request.reason else SMALLEST_MISS):
            continue
        pause = request.at - before.at if index or not found else found.pause
        if request.compacted:
            cause = "compaction"
        elif request.model != before.model:
            cause = "model switch"
        elif cached and pause >= SECONDS[ttls[index - 1]]:
            cause = "expiry"
        elif found and (found.name != "unexplained" or not request.reason):
            cause = found.name
        else:
            cause = API_REASONS.get(request.reason, request.reason.replace("_", " "))
        listed = request.rates
        row = {
            "request": index + 1,
            "line": request.line,
            "time": None if thread.started is None else thread.started + request.at,
            "cause": cause,
            "tokens": lost,
            "usd": usd_between(usage, listed, usage.cache_read, usage.cache_read + lost)
            - lost * listed.cache_read / 1e6,
            "pause_seconds": round(pause),
            "shrank_by": max(0, before.usage.prompt - usage.prompt),
            "logged_reason": request.reason or None,
            "where": found and found.where,
            "why": found and found.why,
        }
        rows.append(row | ({"was": found.texts[0], "now": found.texts[1]} if found and found.texts else {}))
    return sorted(rows, key=itemgetter("usd", "tokens"), reverse=True)


def usd_by_class(request: Step) -> dict[str, float]:
    """What a request paid for each class of token, for an advisor and in fees. They add up to its price."""
    each_class = zip(Usage._fields, request.usage, request.rates, strict=True)
    paid = {kind: tokens * rate / 1e6 for kind, tokens, rate in each_class}
    for each in request.other_passes:
        shares = {ADVISOR: each.usd} if each.kind.startswith(ADVISOR) else _split(*each[1:])
        for kind, usd in shares.items():
            paid[kind] = paid.get(kind, 0) + usd
    fees = (request.usd or 0) - sum(paid.values())
    return paid | ({FEES: fees} if fees > 1e-9 else {})


def _split(model: str, usage: Usage, usd: float) -> dict[str, float]:
    """A pass's dollars by class of token."""
    return split_by_class(usd, usage, rates(model, usage.prompt) if usd else FREE)


def usd_between(usage: Usage, listed: Rates, start: int, end: int) -> float:
    """The price of a stretch of the prompt, which is read, then written, then uncached, in that order."""
    usd, position = 0.0, 0
    for kind in _IN_PROMPT_ORDER:
        if tokens := usage[kind]:
            usd += listed[kind] * max(0, min(end, position + tokens) - max(start, position))
            position += tokens
    return usd / 1e6


def _new_and_old_rates(request: Step) -> tuple[float, float]:
    """The mean price of a token that has just arrived, and of one carried over."""
    usage, listed, size = request.usage, request.rates, request.usage.prompt
    old = size - sum(block.tokens for block in request.added)
    new_usd, old_usd = usd_between(usage, listed, old, size), usd_between(usage, listed, 0, old)
    return new_usd / (size - old or 1), old_usd / (old or 1)
