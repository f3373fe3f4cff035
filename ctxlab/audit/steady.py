"""Most logged requests only add to the one before, and read the rest from the cache. Call those steady.

They stay steady on another model, with another TTL, and after a cap or a compaction. So a replay adds up
whole stretches of them from running totals, and works out just the others.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence, Set
from functools import cached_property
from itertools import accumulate, pairwise
from math import inf, sumprod
from operator import sub
from typing import cast

from ctxlab.accounting import models
from ctxlab.accounting.billing import Row, Session, Turn
from ctxlab.accounting.cache import LOOKBACK, SECONDS
from ctxlab.accounting.models import Model
from ctxlab.accounting.prompt import Block
from ctxlab.accounting.usage import rates
from ctxlab.audit.lost import Follower
from ctxlab.audit.threads import Thread

SHORTEST = 2  # Requests. Passing over a stretch takes as long as replaying one.


class Steady:
    """Which of a thread's requests are steady."""

    def __init__(self, thread: Thread, turns: Sequence[Turn]) -> None:
        requests = thread.requests
        steady = set(_steady_requests(thread, {turn.model for turn in turns}) if requests[1:] else ())
        self.ends = list(range(len(requests) + 1))  # From each request, the first that is not steady.
        self.after_pauses = [i for i in steady if requests[i].at - requests[i - 1].at >= SECONDS["5m"]]
        # After a removal or a change of model, the cache looks back over these, so their blocks stay apart.
        self.looked_over: set[int] = set()
        reach = 0
        for index, now in reversed(list(enumerate(requests))[1:]):
            if index in steady:
                self.ends[index] = self.ends[index + 1]
                if reach > 0:
                    self.looked_over.add(index)
                    reach -= len({block.kind for block in now.added}) - 1  # It takes this many steps or more.
            elif now.model != requests[index - 1].model or (now.removed and not now.compacted):
                reach = LOOKBACK


def _steady_requests(thread: Thread, names: Set[str]) -> Iterator[int]:
    """Those whose logged read the cache rules give too, with no help from the log.

    A stretch leaves a cache entry only at its end, so it has no block that a later request removes.
    """
    requests, ttls = thread.requests, list(thread.ttls())
    removed = {number for request in requests if not request.compacted for number in request.removed}
    arrived, cacheable = len(requests[0].added), max(1, *(models.model(name).min_cacheable for name in names))
    for index, (before, now) in enumerate(pairwise(requests), start=1):
        if ttls[index] != ttls[0]:  # From here on, the prefix's lifetime may not be the conversation's.
            return
        numbers, arrived = range(arrived, arrived + len(now.added)), arrived + len(now.added)
        if (
            cacheable <= now.usage.cache_read == before.usage.cached
            and now.at - before.at < SECONDS[ttls[0]]
            and (now.model, now.multiplier) == (before.model, before.multiplier)
            and not (now.removed or now.compacted or before.compacted)
            and not (now.reason or now.cause or now.other_passes)
            and 0 < len(numbers) < LOOKBACK
            and removed.isdisjoint(numbers)
        ):
            yield index


def row_of(turn: int, at: float, model: Model, context: int, usage: Sequence[int]) -> Row:
    """For one request or several with no edit, whose prompts are all priced as one of `context` tokens."""
    usd = sumprod(usage, rates(model, context)) / 1e6
    return Row._make((turn, at, model.id, context, *usage, usd, "", context <= model.window))


class Stretches:
    """Replays a thread whose steady requests have the sizes of those in `turns`."""

    def __init__(self, steady: Steady, turns: Sequence[Turn]) -> None:
        self._steady, self._turns = steady, turns

    def sized_as(self, turns: Sequence[Turn]) -> "Stretches":
        return Stretches(self._steady, turns)

    @cached_property
    def _sizes(self) -> list[int]:
        """The tokens that have arrived by each request, including any that have gone since."""
        return list(accumulate([sum([block.tokens for block in turn.blocks]) for turn in self._turns]))

    @cached_property
    def _totals(self) -> list[tuple[int, int, int, int]]:
        """Up to each request, if all were steady: the tokens left uncached, written, read and put out."""
        uncached = [turn.observed.uncached if turn.observed else 0 for turn in self._turns]
        cached = list(map(sub, self._sizes, uncached))
        read = list(map(min, [0, *cached], cached))
        columns = uncached, map(sub, cached, read), read, [turn.output for turn in self._turns]
        return list(zip(*map(accumulate, columns), strict=True))

    @cached_property
    def _long_prompts(self) -> list[float]:
        """Where any model's price goes up, since models that count and cache alike share their rows."""
        return sorted({inf, *(each.long_prompt.above for each in models.models() if each.long_prompt)})

    def replay(
        self,
        session: Session,
        turns: Sequence[Turn],
        stops: Sequence[int] = (),
        follower: Follower | None = None,
    ) -> list[Row]:
        """A row for each stretch, with its last request's number, and for each other request.

        `stops` are the indexes of the turns to work out even if they are steady, such as a capped one.
        """
        stops = sorted([*stops, *(self._steady.after_pauses if session.ttl == "5m" else ()), len(turns)])
        rows, start = [], 0
        while start < len(turns):
            rows.append(row := session.request(start + 1, turns[start]))
            # Rows are numbered from 1, so a row's number is the index of the turn after it.
            end = min(self._steady.ends[row.turn], stops[bisect_left(stops, row.turn)])
            if end - row.turn >= SHORTEST and (stretch := self._after(row, end, session)):
                rows.append(stretch)
                session.request(stretch.turn, self._as_one(turns, row.turn, stretch.turn, follower))
            if follower:
                follower.follow(start, rows[-1].turn)
            start = rows[-1].turn
        return rows

    def _after(self, row: Row, end: int, session: Session) -> Row | None:
        """The stretch that follows this row. It stops short of a compaction and of a higher price."""
        start, model, rule = row.turn, session.models[row.model], session.policy.compact
        next_price = self._long_prompts[bisect_left(self._long_prompts, row.context)]
        most = min(next_price, rule.trigger if rule else inf)
        more = row.context - self._sizes[start - 1]
        end = bisect_right(self._sizes, most - more, start, end)
        if end - start < SHORTEST or row.context - session.last_seen.uncached < model.min_cacheable:
            return None
        uncached, written, read, output = map(sub, self._totals[end - 1], self._totals[start - 1])
        hour = written * ((session.last_seen.ttl if session.ttl == "logged" else session.ttl) == "1h")
        usage = uncached, written - hour, hour, read + more * (end - start), output
        return row_of(end, self._turns[end - 1].at, model, self._sizes[end - 1] + more, usage)

    def _as_one(self, turns: Sequence[Turn], start: int, end: int, follower: Follower | None) -> Turn:
        """A turn that leaves the context and the cache as those from `start` up to `end` would."""
        first, last = turns[start].blocks[0], turns[end - 1].blocks[-1]
        if end - 1 in self._steady.looked_over:
            blocks = [block for turn in turns[start:end] for block in turn.blocks]
        else:
            tokens = self._sizes[end - 1] - self._sizes[start - 1] - last.tokens
            blocks = [Block("text", first.identity, tokens), last]
            if follower:
                follower.merge(cast(int, first.identity), cast(int, last.identity))  # Their numbers.
        return turns[end - 1]._replace(blocks=blocks)
