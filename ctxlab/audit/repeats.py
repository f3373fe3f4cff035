"""Count each call once, however many files, formats, spans and replays show it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from math import inf
from operator import attrgetter
from pathlib import Path

from ctxlab.audit.bill import grouped
from ctxlab.audit.exchange import Exchange

type _Call = list[Exchange]  # Its sightings.

# Of a call in several formats, the one that says most is kept. Spans come after all of these.
_BEST_FIRST = ("session log", "requests", "recording", "Bedrock", "responses", "stream-json", "events")
_RANKS = {format: rank for rank, format in enumerate(_BEST_FIRST)}
CLOSE = 300  # Seconds. One log may time a call by its start, and another by its end.
MAY_REPEAT = "Some agents' spans are left out, since their sums may repeat calls that are not linked to them."
SAME_COUNTS = (
    "Some calls with no id have the counts and the time of calls in another log, and are counted once."
)


def counted_once(sightings: Sequence[Exchange]) -> list[Exchange]:
    """Each response once. A forked or resumed session's file repeats those of the session it came from."""
    several_formats = len({each.format for each in sightings}) > 1
    if not several_formats and len({each.id for each in sightings}) == len(sightings):
        return list(sightings)
    # Some formats know a response only by its request's id.
    ids = {e.request_id: e.id for e in sightings if not e.anonymous} if several_formats else {}
    calls: list[_Call] = []
    for group in grouped(sightings, lambda each: ids.get(each.id, each.id)).values():
        calls += _with_one_id(group) if len(group) > 1 else [group]
    if several_formats and any(each.anonymous for each in sightings):
        calls = _joined_by_counts(calls)
    # An original went on before its copy did, or else did not go on at all.
    went_on: dict[str, float] = {}
    for first in (same[0] for same in calls if len(same) == 1):
        if (first.at or 0) < went_on.get(first.file, inf):
            went_on[first.file] = first.at or 0
    sizes = Counter(map(attrgetter("file"), sightings))

    def preference(each: Exchange) -> tuple[float, ...]:
        rank = _RANKS.get(each.format, len(_RANKS))
        fullest = -(each.usd or 0) if rank == len(_RANKS) else 0  # Some spans lose a pass or a lifetime.
        paid_at = (each.at or inf) if each.said else 0  # A later line of an API log is a replay.
        return rank, fullest, each.copied, paid_at, went_on.get(each.file, -inf), sizes[each.file]

    for same in calls:
        if len(same) > 1:
            same.sort(key=preference)
            for other in same[1:]:
                if other.format == same[0].format or not same[0].final:
                    same[0].take_counts(other)
    return [same[0] for same in calls]


def overlapping(sightings: Sequence[Exchange]) -> set[str]:
    """The files that have the id of a response in common with another."""
    one_with = {each.id: each.file for each in sightings}
    pairs = {(each.file, one_with[each.id]) for each in sightings}
    return {file for pair in pairs if pair[0] != pair[1] for file in pair}


def _with_one_id(sightings: list[Exchange]) -> Iterable[_Call]:
    """Some gateways give every response the same id. Then two formats are matched by the prompts' sizes."""
    formats = [_told_apart(each) for each in grouped(sightings, attrgetter("format")).values()]
    if all(len(calls) == 1 for calls in formats):
        return [sightings]
    joined: dict[tuple[int, int], _Call] = defaultdict(list)
    for calls in formats:
        for prompt, alike in grouped(calls, lambda call: call[0].usage.prompt).items():
            for number, call in enumerate(alike):
                joined[prompt, number] += call
    return joined.values()


def _told_apart(sightings: list[Exchange]) -> list[_Call]:
    first = sightings[0]
    if all(
        (each.usage.prompt == first.usage.prompt and each.said == first.said)
        or (first.request_id and each.request_id == first.request_id)
        for each in sightings
    ):
        return [sightings]
    return list(grouped(sightings, lambda each: (each.mark, each.usage.prompt)).values())


def _joined_by_counts(calls: list[_Call]) -> list[_Call]:
    """Two formats with no kind of id in common can show the same call only by its counts."""
    joined: list[_Call] = []
    for format, new in sorted(grouped(calls, lambda call: call[0].format).items()):
        waiting: dict[object, list[_Call]] = defaultdict(list)
        for call in (call for call in reversed(joined) if all(each.format != format for each in call)):
            for place in _places(call[0], (0,)):
                waiting[place, *_kinds_of_id(call)].append(call)
        for call in new:
            others = product(*([False] if has else [False, True] for has in _kinds_of_id(call)))
            keys = product(list(others), _places(call[0], (0, -1, 1)))
            match = _take((waiting.get((place, *kinds), []) for kinds, place in keys), format)
            if match is None:
                joined.append(call)
                continue
            is_certain = match[0].claude_code and match[0].session == call[0].session
            match += call
            for each in () if is_certain else match:
                each.caveats += (SAME_COUNTS,)
    return joined


def _kinds_of_id(call: _Call) -> tuple[bool, bool]:
    return not all(each.anonymous for each in call), any(each.request_id for each in call)


def _places(exchange: Exchange, shifts: tuple[int, ...]) -> Iterator[object]:
    counts = exchange.usage.prompt, exchange.usage.output
    if exchange.claude_code:
        yield counts, exchange.session
    if exchange.at is not None:
        yield from ((counts, exchange.at // CLOSE + shift) for shift in shifts)


def _take(queues: Iterable[list[_Call]], format: str) -> _Call | None:
    for queue in queues:
        while queue:
            if all(each.format != format for each in queue[-1]):  # It may have been taken from another queue.
                return queue.pop()
            queue.pop()
    return None


def without_wrappers(exchanges: Sequence[Exchange], parents: Mapping[str, str]) -> list[Exchange]:
    """A framework puts its span around the SDK's own, and an agent's span repeats the counts of its calls.

    A call that a tool makes may also lie under another call's span, and then both count.
    """
    counted = {each.mark: each for each in exchanges if any(each.usage)}
    nearest: dict[str, Exchange | None] = {}  # For each span with no counts that lies above one with some.

    def above(mark: str) -> Exchange | None:
        path, parent = [], parents.get(mark)
        while parent and parent not in counted and parent not in nearest:
            nearest[parent] = None  # So that a loop in a damaged export ends.
            path.append(parent)
            parent = parents.get(parent)
        found = counted.get(parent or "") or nearest.get(parent or "")
        nearest.update(dict.fromkeys(path, found))
        return found if found and found.mark != mark else None

    dropped = set()
    for mark, inner in grouped(counted.values(), lambda each: (o := above(each.mark)) and o.mark).items():
        if (outer := counted.get(mark or "")) is None:
            continue
        is_same = any(each.id == outer.id or parents[each.mark] == mark for each in inner)
        if outer.is_sum or is_same or outer.usage.output == sum(each.usage.output for each in inner):
            dropped.add(mark)
            for each in inner:
                if Path(each.file).name.startswith(f"{each.session}."):  # Only the framework names it.
                    each.session = outer.session
    empty = [each.mark for each in exchanges if each.mark not in counted]
    dropped |= nearest.keys() & empty
    dropped |= {mark for mark in empty if (outer := above(mark)) and outer.mark not in dropped}
    return _without_loose_sums([each for each in exchanges if each.mark not in dropped], above)


def _without_loose_sums(exchanges: list[Exchange], above: Callable[[str], Exchange | None]) -> list[Exchange]:
    """Where a program passes no context on, an agent's span is not linked to those of its calls."""
    sums = [each for each in exchanges if each.is_sum and each.usage.output]
    loose = [each for each in exchanges if not each.is_sum and not above(each.mark)] if sums else []
    if not loose:
        return exchanges
    spare: Counter[str] = Counter()
    for each in (*loose, *sums):
        spare[each.format] += -each.usage.output if each.is_sum else each.usage.output
    if min(spare.values()) < 0:
        for each in loose:
            each.caveats += (MAY_REPEAT,)
    return [each for each in exchanges if not (each.is_sum and each.usage.output)]
