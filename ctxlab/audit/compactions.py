"""What a real compaction leaves behind, measured in the user's logs or else in published ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, quantiles
from typing import NamedTuple

import msgspec

from ctxlab.accounting.policies import Compact
from ctxlab.audit.exchange import LoggedBlock
from ctxlab.audit.threads import PROFILES, Step, Thread

FOLLOWED = 20  # Requests after a compaction in which re-reading is counted.
ENOUGH = 5  # Fewer compactions of the user's own say less than the published ones do.


class Restart(NamedTuple):
    """The context after a compaction."""

    tokens: int  # Above the fixed prefix: the summary, and whatever the agent attaches again.
    reread: int  # Tokens of files that it then reads again, beyond its habit before the compaction.
    prefix_cached: float  # The share of the fixed prefix that is still read from the cache.
    summary: int  # The part of `tokens` that the model writes.

    def policy(self, trigger: int) -> Compact:
        size = self.tokens + self.reread
        return Compact(
            trigger, summary_tokens=self.summary, restart_tokens=size, prefix_cached=self.prefix_cached
        )


@dataclass(frozen=True)
class Calibration:
    source: str
    compactions: int
    cases: tuple[Restart, Restart, Restart]  # The best case, the middle and the worst.
    headroom: int  # How far below its window Claude Code compacts.


class Measured(NamedTuple):
    thread: Thread
    at: int  # The index of the first request after it.
    prefix: int
    restart: Restart
    followed: bool  # Whether enough requests lie on both sides to measure re-reading.


@cache
def published() -> Calibration:
    return msgspec.json.decode((PROFILES / "compactions.json").read_bytes(), type=Calibration)


def calibration(threads: Sequence[Thread]) -> Calibration:
    return calibration_from([each for thread in threads for each in measured(thread)])


def cases(restarts: Sequence[Restart], rereads: Sequence[float]) -> tuple[Restart, Restart, Restart]:
    """The middle is the mean, since costs add up: the median leaves out the few that read much again."""

    def spread(values: Sequence[float]) -> list[float]:
        low, _, high = quantiles(values, method="inclusive")
        return [min(low, mean := fmean(values)), mean, max(high, mean)]

    sizes, _, cached, summaries = map(spread, zip(*restarts, strict=True))
    best, middle, worst = (
        Restart(round(size), max(round(reread), 0), round(share, 3), round(summary))
        for size, reread, share, summary in zip(sizes, spread(rereads), cached[::-1], summaries, strict=True)
    )
    return best, middle, worst


def calibration_from(own: Sequence[Measured]) -> Calibration:
    others = published()
    if len(own) < ENOUGH:
        return others
    restarts, rereads = [each.restart for each in own], [each.restart.reread for each in own if each.followed]
    if len(rereads) >= ENOUGH:
        return Calibration("Source: these logs.", len(own), cases(restarts, rereads), others.headroom)
    pairs = zip(cases(restarts, [0, 0]), others.cases, strict=True)
    best, middle, worst = (mine._replace(reread=theirs.reread) for mine, theirs in pairs)
    source = f"Source: these logs, but published ones for what is read again. {others.source}"
    return Calibration(source, len(own), (best, middle, worst), others.headroom)


def measured(thread: Thread) -> Iterator[Measured]:
    requests, prefix = thread.requests, thread.requests[0].added[0].tokens
    marks = [index for index, request in enumerate(requests) if request.compacted and index]
    for start, at, end in zip([0, *marks], marks, [*marks[1:], len(requests)], strict=False):
        usage = requests[at].usage
        # A log that begins in mid-conversation has history in its first prompt, so its prefix is not known.
        if not 0 < prefix < usage.prompt or requests[at].usd is None:
            continue
        followed = at - start >= 2 * FOLLOWED and end - at >= FOLLOWED
        after, before = (tokens_read_again(requests, start, each) for each in (at, max(at - FOLLOWED, 0)))
        reread = after - before if followed else 0
        written = [each.usage.output for each in requests[at].other_passes if each.kind == "compaction"]
        # Claude Code does not log the call that writes its summary.
        summary = min(max(written, default=published().cases[1].summary), usage.prompt - prefix)
        restart = Restart(usage.prompt - prefix, reread, min(usage.cache_read / prefix, 1), summary)
        yield Measured(thread, at, prefix, restart, followed)


def files_read(requests: Sequence[Step]) -> set[int]:
    return {block.file for request in requests for block in request.added if block.file}


def is_among(block: LoggedBlock, files: set[int]) -> bool:
    return block.kind == "tool_result" and block.file in files


def tokens_read_again(requests: Sequence[Step], start: int, at: int) -> int:
    known = files_read(requests[start:at])
    return sum(p.tokens for r in requests[at + 1 : at + FOLLOWED] for p in r.added if is_among(p, known))
