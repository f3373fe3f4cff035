"""Why a request missed the cache, and where the breakpoints should have been."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import combinations, pairwise, zip_longest
from typing import Any, NamedTuple, Self

from ctxlab.accounting.cache import LOOKBACK, SECONDS, Cache
from ctxlab.accounting.content import Json
from ctxlab.accounting.models import Model
from ctxlab.accounting.parts import Part, Sizes, content_parts, parse
from ctxlab.accounting.policies import at_least
from ctxlab.accounting.prompt import TTL, Prompt
from ctxlab.accounting.rules import MAX_MARKERS
from ctxlab.accounting.serve import after_edits
from ctxlab.accounting.usage import Usage, multiplier_of, price

_LEVELS = ("tools", "system", "messages")
_FIXED_PLACES, _MOVING_PLACES = 4, 2  # How many of each `best_markers` considers.
_NOTHING_LOST = "Nothing was lost: by the rules, the second request reads all that it could."


class Served(NamedTuple):
    model: Model
    prompt: Prompt

    @classmethod
    def of(cls, request: Mapping[str, Any], sizes: Sizes = None) -> Self:
        parsed = parse(request, sizes)
        return cls(parsed.model, after_edits(parsed)[0])


class Difference(NamedTuple):
    where: str  # A block's place; the name of a level for a setting that sits before it; or "model".
    what: str
    level: str
    offset: int  # Tokens that match before it.


def first_difference(first: Served, second: Served) -> Difference | None:
    """None if the second prompt repeats or extends the first."""
    if first.model.id != second.model.id:
        return Difference("model", "model", "tools", 0)
    for index, (old, new) in enumerate(zip(first.prompt.blocks[:-1], second.prompt.blocks, strict=False)):
        if old.identity == new.identity:
            continue
        # When a block was added or removed, the other side has already reached the next hidden block.
        block = old if new.kind == "hidden" else new
        what = f"{block.where} ({block.tool or block.kind})"
        if block.kind == "hidden":
            settings: Any = (old.identity, new.identity)
            what = " and ".join(a[0] for a, b in zip(*settings, strict=True) if a != b)
        offset = second.prompt.ends[index] - new.tokens
        return Difference(block.where, what, block.where.partition(".")[0], offset)
    return None


def around_difference(old: str, new: str, width: int) -> tuple[str, str]:
    """`width` characters of each text, with the first that differs in the middle."""
    differing = (index for index, (one, other) in enumerate(zip_longest(old, new)) if one != other)
    start = max(next(differing, 0) - width // 2, 0)
    return old[start : start + width], new[start : start + width]


@dataclass(frozen=True)
class Miss:
    cause: str
    where: str | None  # The first block that differs, if one does.
    level: str | None  # The first of tools, system and messages that was not read; None on a full hit.
    lost_tokens: int
    usd: float  # What the second request cost beyond reading those tokens.
    usage: Usage  # The second request's input.

    def __str__(self) -> str:
        if not self.level:
            return self.cause
        lost = f"{self.lost_tokens:,} tokens were not read from the cache"
        return f"{self.cause} As a result {lost}, which added ${self.usd:.4f}."


def why_miss(
    first: Mapping[str, Any], second: Mapping[str, Any], gap_seconds: float = 0.0, sizes: Sizes = None
) -> Miss:
    """Explain what the second of two requests could not read from the cache. No model is called.

        print(ctxlab.why_miss(first, second, gap_seconds=90))

    Both are dicts as given to `messages.create`. The first goes to a cold cache, and the second follows
    `gap_seconds` later. The result has the `cause` in a sentence (a change, expiry, the minimum length, a
    missing breakpoint or the lookback), `where` the first block differs, the first `level` lost, the
    `lost_tokens`, and the `usd` paid beyond reading them. If it finds nothing lost and Claude missed, no rule
    explains the miss.

    `sizes` states what cannot be counted offline, as for `count_tokens`.
    """
    at_least(0, gap_seconds=gap_seconds)
    before, after, cache = Served.of(first, sizes), Served.of(second, sizes), Cache()
    cache.serve(*before, 0.0)
    usage = cache.serve(*after, gap_seconds)
    change, markers = first_difference(before, after), before.prompt.markers
    last_marked, ttl = markers[-1] if markers else (-2, "5m")
    stored = before.prompt.ends[last_marked]
    if not markers and change and change.level == "messages":  # A marker would have gone before the change.
        stored = change.offset
    lost = max(min(stored, after.prompt.ends[-2]) - usage.cache_read, 0)
    changed = change is not None and change.offset < stored
    where = change.where if change else None
    if not lost:
        return Miss(_NOTHING_LOST, where, None, 0, 0.0, usage)
    # These would have caused a miss with no change at all, so undoing the change would not be enough.
    causes, minimum = [], before.model.min_cacheable
    if not markers or not after.prompt.markers:
        causes.append(f"The {'second' if markers else 'first'} request has no cache breakpoint.")
    elif stored < minimum:
        causes.append(f"The prefix to cache is {stored:,} tokens, under the minimum of {minimum:,}.")
    elif gap_seconds >= SECONDS[ttl]:
        causes.append(f"The entry expired: {gap_seconds:,.0f} seconds passed, and it lasts {SECONDS[ttl]:,}.")
    if change and changed:
        causes.append(f"The first change is to {change.what}.")
        if len(causes) == 1 and change.offset - usage.cache_read >= minimum:
            causes.append(f"The {change.offset:,} tokens before it match, but no live entry ends there.")
    cause = " ".join(causes) or (
        f"The entry is out of reach: no breakpoint is on it or within {LOOKBACK - 1} positions after it."
    )
    unread = next(
        block.where
        for block, end in zip(after.prompt.blocks, after.prompt.ends, strict=True)
        if end > usage.cache_read and block.kind != "hidden"
    )
    level = min(unread.partition(".")[0], change.level if change else "messages", key=_LEVELS.index)
    return Miss(cause, where, level, lost, _added(usage, lost, second, after.model), usage)


def why_not_shared(
    first: Mapping[str, Any], second: Mapping[str, Any], gap_seconds: float = 0.0, sizes: Sizes = None
) -> Miss:
    """`why_miss` for the openings of two conversations. Their own questions differ, which is no fault."""
    miss = why_miss(first, second, gap_seconds, sizes)
    if not (miss.level and miss.where and miss.where.startswith("messages.")):
        return miss
    earlier, after = set(Served.of(first, sizes).prompt.keys), Served.of(second, sizes)
    shared = [index for index in _markable(after.prompt) if after.prompt.keys[index] in earlier]
    tokens = after.prompt.ends[shared[-1]] if shared else 0
    if tokens < after.model.min_cacheable or (lost := tokens - miss.usage.cache_read) <= 0:
        return Miss(_NOTHING_LOST, None, None, 0, 0.0, miss.usage)
    cause = (
        f"An earlier conversation opens with the same {tokens:,} tokens. A cache breakpoint at their end, on "
        f"{after.prompt.blocks[shared[-1]].where}, would save money, but they do not both have one."
    )
    return Miss(cause, None, miss.level, lost, _added(miss.usage, lost, second, after.model), miss.usage)


def _added(usage: Usage, lost: int, request: Mapping[str, Any], model: Model) -> float:
    hit = usage.reading(usage.cache_read + lost)
    return (price(usage, model) - price(hit, model)) * multiplier_of(request, model)


@dataclass(frozen=True)
class Placement:
    """Dollars are for input alone."""

    markers: tuple[tuple[str, TTL], ...]
    usd: float
    as_sent_usd: float
    uncached_usd: float
    requests: list[Json] = field(repr=False)  # Copies of the requests, with these markers and no others.


def best_markers(
    requests: Sequence[Mapping[str, Any]], times: Sequence[float] | None = None, sizes: Sizes = None
) -> Placement:
    """Find the cheapest places for cache breakpoints in a series of requests. No model is called.

        best = ctxlab.best_markers(requests, times=[0, 60, 700])
        best.markers, best.usd, best.as_sent_usd, best.uncached_usd

    `times` are the seconds at which the requests start; by default they follow each other at once. It tries
    every set of up to four places, with each legal mix of lifetimes, marking every request alike. The places
    are those where the requests part ways, the last block, and the end of the previous request. Dollars are
    for input alone, and `best.requests` are copies of yours, marked that way.

    `sizes` states what cannot be counted offline, as for `count_tokens`.
    """
    times = [0.0] * len(requests) if times is None else list(times)
    if not requests or len(times) != len(requests) or not all(a <= b for a, b in pairwise(times)):
        raise ValueError("Give at least one request, and one time for each, in order.")
    served = [Served.of(request, sizes) for request in requests]
    places, rates = _places(served), [multiplier_of(request, request["model"]) for request in requests]

    def markers(rule: Sequence[tuple[str, TTL]], number: int) -> list[tuple[int, TTL]]:
        at = {places[name][number]: ttl for name, ttl in reversed(rule) if places[name][number] >= 0}
        last_hour = max((index for index, ttl in at.items() if ttl == "1h"), default=-1)
        return [(index, "1h" if index <= last_hour else "5m") for index in sorted(at)]

    def usd(rule: Sequence[tuple[str, TTL]] | None) -> float:
        cache, total = Cache(), 0.0
        for number, (model, prompt) in enumerate(served):
            usage = cache.serve(model, prompt, times[number], None if rule is None else markers(rule, number))
            total += price(usage, model) * rates[number]
        return total

    best = min(_rules(list(places)), key=lambda rule: round(usd(rule), 10))  # Ties go to fewer markers.
    marked = [
        _remarked(request, {served[number].prompt.blocks[i].where: ttl for i, ttl in markers(best, number)})
        for number, request in enumerate(requests)
    ]
    return Placement(best, usd(best), usd(None), usd(()), marked)


def _rules(names: list[str]) -> Iterator[tuple[tuple[str, TTL], ...]]:
    for size in range(MAX_MARKERS + 1):
        for chosen in combinations(names, size):
            for hours in range(size + 1):
                yield tuple((name, "1h" if i < hours else "5m") for i, name in enumerate(chosen))


def _places(served: list[Served]) -> dict[str, list[int]]:
    """Places worth a marker, early ones first, each with its block index in every prompt, or -1.

    A marker pays only where requests that share a prefix part ways, so those are the candidates.
    """
    sharers = Counter((model.id, key) for model, prompt in served for key in prompt.keys)
    markable = [_markable(prompt) for _, prompt in served]
    fixed: Counter[str] = Counter()
    from_end: Counter[int] = Counter()
    for (model, prompt), indexes in zip(served, markable, strict=True):
        counts = [sharers[model.id, prompt.keys[index]] for index in indexes]
        forks = [
            n
            for n, (here, after) in enumerate(pairwise([*counts, 1]))
            if here > after and prompt.ends[indexes[n]] >= model.min_cacheable
        ]
        fixed.update(prompt.blocks[indexes[n]].where for n in forks)
        from_end.update(len(indexes) - 1 - n for n in forks[-1:])

    indexed = [
        {p.blocks[i].where: i for i in indexes} for (_, p), indexes in zip(served, markable, strict=True)
    ]
    places = {where: [at.get(where, -1) for at in indexed] for where, _ in fixed.most_common(_FIXED_PLACES)}
    places = dict(sorted(places.items(), key=lambda place: max(place[1])))
    ends = ["", *(next(reversed(at), "") for at in indexed)]
    places["the end of the previous request"] = [
        at.get(end, -1) for at, end in zip(indexed, ends, strict=False)
    ]
    for back in sorted({0, *dict(from_end.most_common(_MOVING_PLACES))}, reverse=True):
        name = f"{back} before the last block" if back else "the last block"
        places[name] = [indexes[-1 - back] if back < len(indexes) else -1 for indexes in markable]
    return places


def _markable(prompt: Prompt) -> list[int]:
    return [
        index
        for index, block in enumerate(prompt.blocks)
        if block.kind not in ("hidden", "thinking") and block.tokens and block.where[-1].isdigit()
    ]


def _remarked(request: Mapping[str, Any], markers: Mapping[str, TTL]) -> Json:
    def block(part: Part) -> Json:
        ttl = markers.get(part.where)
        return deepcopy(part.data) | ({"cache_control": {"type": "ephemeral", "ttl": ttl}} if ttl else {})

    parsed = parse(request)
    copy = {key: value for key, value in request.items() if key != "cache_control"}
    copy["messages"] = [{**message, "content": []} for message in request["messages"]]
    for part in parsed.messages:
        copy["messages"][part.message]["content"].append(block(part))
    heads = {"tools": parsed.tools, "system": content_parts(parsed.setting("system") or [], "system")}
    return copy | {name: [block(part) for part in parts] for name, parts in heads.items() if parts}
