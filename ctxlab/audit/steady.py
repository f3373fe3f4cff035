"""Most logged requests only add to the one before, and read the rest from the cache. Call those steady.

After a cap or a compaction, a steady request is billed as before but for the length of that read. So such a
replay takes whole stretches of them from the replay that keeps everything, and works out just the others.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from math import sumprod

from ctxlab.accounting import models
from ctxlab.accounting.billing import Row, Turn
from ctxlab.accounting.cache import LOOKBACK, SECONDS
from ctxlab.accounting.prompt import Block
from ctxlab.accounting.usage import Usage, rates
from ctxlab.audit.threads import Step

SHORTEST = 2  # Requests. Passing over a stretch takes as long as replaying one.


class Steady:
    """Which of a thread's requests are steady, given its turns and their rows when everything is kept."""

    def __init__(self, requests: Sequence[Step], turns: Sequence[Turn], rows: Sequence[Row]) -> None:
        self.turns, self.rows = turns, rows
        self.contexts = [row.context for row in rows]
        self.totals = list(accumulate((row.usage for row in rows), Usage.plus))  # Up to each request.
        # After a removal or a change of model, how far the cache can look back depends on each block.
        self.looks_far_back = len({turn.model for turn in turns}) > 1 or any(
            request.removed and not request.compacted for request in requests
        )
        steady = _which_are_steady(requests, turns, rows)
        self.ends = list(range(len(rows) + 1))  # From each request, the first that is not steady.
        for index in reversed(range(len(rows))):
            if steady[index]:
                self.ends[index] = self.ends[index + 1]


class Stretches:
    """Those of one replay. Each stops short of its trigger, its `stops`, and the price of a long prompt."""

    def __init__(self, steady: Steady, trigger: float, stops: Sequence[int], each_block: bool) -> None:
        self._steady, self._trigger, self._stops = steady, trigger, [*stops, len(steady.rows)]
        self._each_block = each_block or steady.looks_far_back

    def after(self, row: Row) -> Row | None:
        """The steady requests that follow this row of the replay, as one row with the number of the last."""
        kept, start = self._steady, row.turn
        end = min(kept.ends[start], self._stops[bisect_left(self._stops, start)])
        if end - start < SHORTEST:
            return None
        model, more, most = models.model(row.model), row.context - kept.contexts[start - 1], self._trigger
        if model.long_prompt and row.context <= model.long_prompt.above:
            most = min(most, model.long_prompt.above)
        end = bisect_right(kept.contexts, most - more, start, end)
        if end - start < SHORTEST or kept.rows[start].cache_read + more < model.min_cacheable:
            return None
        read_more = Usage(cache_read=more * (end - start))
        usage = kept.totals[end - 1].minus(kept.totals[start - 1]).plus(read_more)
        context = kept.contexts[end - 1] + more
        usd = sumprod(usage, rates(model, context)) / 1e6
        return Row(end, kept.rows[end - 1].at, row.model, context, *usage, usd, "", context <= model.window)

    def as_one(self, start: int, end: int) -> Turn:
        """A turn that leaves the context and the cache as those from `start` up to `end` would."""
        turns, contexts = self._steady.turns, self._steady.contexts
        last = turns[end - 1]
        if self._each_block:
            return last._replace(blocks=[block for turn in turns[start:end] for block in turn.blocks])
        tokens = contexts[end - 1] - contexts[start - 1]
        return last._replace(blocks=[Block(last.blocks[-1].kind, ("steady", start), tokens)])


def _which_are_steady(requests: Sequence[Step], turns: Sequence[Turn], rows: Sequence[Row]) -> list[bool]:
    """A stretch leaves a cache entry only at its end, so it has no request that a later one goes back to."""
    seen = [turn.observed for turn in turns if turn.observed]
    removed = {number for request in requests if not request.compacted for number in request.removed}
    steady, lifetimes = [False], {seen[0].ttl}
    for index, (request, turn) in enumerate(zip(requests[1:], turns[1:], strict=True), start=1):
        before, now = seen[index - 1], seen[index]
        lifetimes.add(now.ttl)
        steady.append(
            rows[index].cache_read == rows[index - 1].context - before.uncached
            and not (now.read_at_least or now.read_at_most is not None or now.removed)
            and not (now.restart or before.restart)
            and (turn.model, request.multiplier) == (turns[index - 1].model, requests[index - 1].multiplier)
            and 0 < len(turn.blocks) < LOOKBACK
            and removed.isdisjoint(block.identity for block in turn.blocks)
            and not lifetimes.issuperset(SECONDS)  # With both, the prefix's lifetime may not be this one.
        )
    return steady
