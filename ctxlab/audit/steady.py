"""Most logged requests only add to the one before, and read the rest from the cache. Call those steady.

After a compaction, a steady request is billed as it was logged but for the length of that read. So a replay
that only compacts takes whole stretches of them from the unchanged replay, and works out just the others.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from math import sumprod

from ctxlab.accounting import models
from ctxlab.accounting.cache import LOOKBACK, SECONDS
from ctxlab.accounting.prompt import Block
from ctxlab.accounting.session import Row, Turn
from ctxlab.accounting.usage import Usage, rates
from ctxlab.audit.threads import Step

SHORTEST = 2  # Requests. Passing over a stretch takes as long as replaying one.


class Steady:
    """The stretches of one thread, given its turns and their rows in the unchanged replay."""

    def __init__(self, requests: Sequence[Step], turns: Sequence[Turn], rows: Sequence[Row]) -> None:
        self._turns, self._rows = turns, rows
        self._contexts = [row.context for row in rows]
        self._totals = list(accumulate((row.usage for row in rows), Usage.plus))  # Up to each request.
        # After a removal or a change of model, how far the cache can look back depends on each block.
        self._looks_far_back = len({turn.model for turn in turns}) > 1 or any(
            request.removed and not request.compacted for request in requests
        )
        steady = _which_are_steady(requests, turns, rows)
        self._ends = list(range(len(rows) + 1))  # From each request, the first that is not steady.
        for index in reversed(range(len(rows))):
            if steady[index]:
                self._ends[index] = self._ends[index + 1]

    def after(self, row: Row, trigger: int) -> Row | None:
        """The steady requests that follow this row of a replay, as one row with the number of the last.

        They stop short of the trigger, and of the higher price of a long prompt.
        """
        start = row.turn
        if self._ends[start] - start < SHORTEST:
            return None
        model, more = models.model(row.model), row.context - self._contexts[start - 1]
        if model.long_prompt and row.context <= model.long_prompt.above:
            trigger = min(trigger, model.long_prompt.above)
        end = bisect_right(self._contexts, trigger - more, start, self._ends[start])
        if end - start < SHORTEST or self._rows[start].cache_read + more < model.min_cacheable:
            return None
        logged = self._totals[end - 1].minus(self._totals[start - 1])
        usage = logged.plus(Usage(cache_read=more * (end - start)))
        context = self._contexts[end - 1] + more
        usd = sumprod(usage, rates(model, context)) / 1e6
        return Row(end, self._rows[end - 1].at, row.model, context, *usage, usd, "", context <= model.window)

    def as_one(self, start: int, end: int, each_block: bool) -> Turn:
        """A turn that leaves the context and the cache as those from `start` up to `end` would."""
        last = self._turns[end - 1]
        if each_block or self._looks_far_back:
            return last._replace(blocks=[block for turn in self._turns[start:end] for block in turn.blocks])
        tokens = self._contexts[end - 1] - self._contexts[start - 1]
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
