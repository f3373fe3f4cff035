"""Count every response once, in the session that paid for it, and add up."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import cache
from itertools import groupby
from math import fsum
from pathlib import Path
from typing import Any, NamedTuple

from ctxlab.accounting.usage import Usage
from ctxlab.audit.exchange import Exchange
from ctxlab.audit.readers.lines import Skipped

UNDATED = "undated"
DAY = 86_400.0  # Seconds.


class Subtotal(NamedTuple):
    session: str
    thread: str
    project: str
    model: str
    subagent: bool
    simulated: bool
    is_sum: bool
    final: bool
    caveats: tuple[str, ...]
    day: str
    requests: int
    unpriced: int
    usage: Usage
    usd: float


@dataclass
class Bill:
    exchanges: list[Exchange] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    compactions: dict[str, tuple[str, float | None]] = field(default_factory=dict)  # As in `Lines`.
    overlapping: set[str] = field(default_factory=set)  # The files with a response that another has too.

    def of_session(self, start: str) -> "Bill":
        """The part of the one session whose id begins this way."""
        names = {each.session for each in self.exchanges}
        matches = [start] if start in names else [name for name in names if name.startswith(start)]
        if len(matches) != 1:
            raise ValueError(f"{len(matches) or 'No'} sessions have an id that starts with {start!r}.")
        bill = self._where(lambda session, _: session == matches[0])
        files = {each.file for each in bill.exchanges}
        bill.skipped = [s for s in self.skipped if s.file in files or matches[0] in Path(s.file).parts]
        return bill

    def between(self, since: date | None, until: date | None) -> "Bill":
        """The part from one day to another, both included."""
        first, last = str(since or date.min), str(until or date.max)
        if first > last:
            raise ValueError(f"The period starts on {first}, after its end on {last}.")
        bill = self._where(lambda _, at: first <= day_of(at) <= last)
        undated = sorted({each.file for each in self.exchanges if each.at is None})
        bill.skipped += [Skipped(file, 0, "responses with no time fall in no period") for file in undated]
        return bill

    def _where(self, wanted: Callable[[str, float | None], bool]) -> "Bill":
        return Bill(
            [each for each in self.exchanges if wanted(each.session, each.at)],
            list(self.skipped),
            {key: place for key, place in self.compactions.items() if wanted(*place)},
            self.overlapping,
        )


def day_of(at: float | None) -> str:
    """The date in UTC, so that a team's report is the same wherever it is made."""
    return UNDATED if at is None else _date(at // DAY)


@cache
def _date(days: float) -> str:
    return str(date(1970, 1, 1) + timedelta(days))


def grouped[T, K](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = defaultdict(list)
    for name, run in groupby(items, key):
        groups[name] += run
    return groups


def totals(parts: Sequence[Subtotal]) -> dict[str, Any]:
    """`usd` covers the priced requests, and is None if there are only unpriced ones."""
    requests, unpriced = sum(each.requests for each in parts), sum(each.unpriced for each in parts)
    usage = Usage.total(each.usage for each in parts)
    return {
        "requests": requests,
        **usage._asdict(),
        "usd": round(fsum(each.usd for each in parts), 9) if unpriced < requests or not requests else None,
        "cache_hit_rate": usage.cache_read / (usage.prompt or 1),
        "unpriced_requests": unpriced,
        "output_is_lower_bound": not all(each.final for each in parts),
    }


def subtotals(exchanges: Sequence[Exchange]) -> Iterator[Subtotal]:
    """One pass over the exchanges, from which every table of totals is made."""
    for (*alike, _), group in grouped(exchanges, _kind_and_day).items():
        prices = [each.usd for each in group if each.usd is not None]
        counts = len(group), len(group) - len(prices), Usage.total([each.usage for each in group])
        yield Subtotal._make((*alike, day_of(group[0].at), *counts, fsum(prices)))


def _kind_and_day(e: Exchange) -> tuple[object, ...]:
    """In the order of a subtotal's fields."""
    day = e.at and e.at // DAY
    return e.session, e.thread, e.project, e.model, e.subagent, e.simulated, e.is_sum, e.final, e.caveats, day
