"""What real summaries kept of the values that were used after them, in the user's logs or published ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import quantiles

import msgspec

from ctxlab.audit.compactions import ENOUGH, FOLLOWED
from ctxlab.audit.lost import Tally
from ctxlab.audit.threads import PROFILES, Thread


@dataclass(frozen=True)
class Retention:
    """Of the calls that use values from before a compaction, the share that find them all in its summary."""

    source: str
    summaries: int
    best: float  # The upper quartile of the summaries.
    middle: float  # Over all their calls.
    worst: float

    def lost(self, tally: Tally, notes: bool = False) -> tuple[float, float, float]:
        """Best, middle and worst. No log shows what notes would keep, so only the best has them."""
        return tally.lost(self.best, notes), tally.lost(self.middle), tally.lost(self.worst)


@cache
def published() -> Retention:
    return msgspec.json.decode((PROFILES / "summaries.json").read_bytes(), type=Retention)


def retention(threads: Sequence[Thread], source: str = "summaries in these logs") -> Retention:
    counts = [each for thread in threads for each in _served(thread)]
    if len(counts) < ENOUGH:
        return published()
    middle = sum(served for served, _ in counts) / sum(calls for _, calls in counts)
    worst, _, best = quantiles([served / calls for served, calls in counts], method="inclusive")
    shares = (round(share, 3) for share in (max(best, middle), middle, min(worst, middle)))
    return Retention(source, len(counts), *shares)


def _served(thread: Thread) -> Iterator[tuple[int, int]]:
    """For each logged compaction: the later calls that its summary served, of those that needed it.

    A value counts at its first use, and also if the agent had to fetch it again first.
    """
    requests = thread.requests
    marks = [index for index, request in enumerate(requests) if request.compacted and index]
    for start, at, end in zip([0, *marks], marks, [*marks[1:], len(requests)], strict=False):
        unused = {held.value for request in requests[start:at] for held in request.held}
        kept, served = {held.value for held in requests[at].held}, []
        for request in requests[at : min(at + FOLLOWED, end)]:
            needs = [{use.value for use in call.uses} & unused for call in request.calls]
            served += [needed <= kept for needed in needs if needed]
            unused.difference_update(*needs)
        if served:
            yield sum(served), len(served)
