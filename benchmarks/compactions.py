"""Check two of the audit's assumptions on real compactions.

    python benchmarks/compactions.py LOGS

The back-test leaves out one compaction at a time, restarts the context as the others suggest, sends the
logged work of the next 20 requests, and compares the input bill with the logged one.

The check on values asks whether a model stops writing a value once its source has gone. It counts the calls
in a stretch of 20 requests that use a value from before the stretch: up to a compaction, and then after it.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from operator import attrgetter
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from ctxlab.accounting.billing import Turn
from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import Policy
from ctxlab.accounting.prompt import Block
from ctxlab.accounting.session import run_session, total_usd
from ctxlab.accounting.usage import price
from ctxlab.audit.compactions import (
    FOLLOWED,
    Measured,
    Restart,
    calibration_from,
    files_read,
    is_among,
    measured,
    tokens_read_again,
)
from ctxlab.audit.read import read_bill, read_threads
from ctxlab.audit.threads import Thread

FEWEST_USES = 30
SUMMARY_ALONE = Restart(3_000, 0, 1.0, 3_000)  # What `Compact` assumes by default.


def back_test(threads: Sequence[Thread]) -> Json | None:
    """Predict the input bill of the requests after each compaction from the other compactions alone.

    Errors are shares of the logged bill. `summary_alone` is the same test of `Compact`'s defaults.
    """
    own = [each for thread in threads for each in measured(thread)]
    errors: dict[str, list[float]] = {"calibrated": [], "summary_alone": []}
    within = 0
    for one in own:
        requests = one.thread.requests[one.at : one.at + FOLLOWED]
        if not one.followed or not all(request.usd for request in requests):
            continue
        logged = sum(price(request.usage._replace(output=0), request.model) for request in requests)
        restarts = (*calibration_from([each for each in own if each is not one]).cases, SUMMARY_ALONE)
        low, middle, high, plain = (_predicted_usd(one, restart) / logged - 1 for restart in restarts)
        errors["calibrated"].append(middle)
        errors["summary_alone"].append(plain)
        within += low <= 0 <= high
    if not errors["calibrated"]:
        return None
    scores = {name: {"median_error": median(map(abs, e)), "bias": fmean(e)} for name, e in errors.items()}
    return {"compactions": len(errors["calibrated"]), "within_range": within, **scores}


def _predicted_usd(one: Measured, restart: Restart) -> float:
    """The logged work after a compaction, less its own extra re-reading, following an assumed restart."""
    requests, numbers = one.thread.requests, count()
    start = max(index for index in range(one.at) if requests[index].compacted or not index)
    known, again = files_read(requests[start : one.at]), tokens_read_again(requests, start, one.at)
    habit = 1 - max(one.restart.reread, 0) / (again or 1)
    first, trigger = requests[one.at], 10**7  # Only the first request below passes this trigger.
    ttl = list(one.thread.ttls())[one.at]
    before = [Block("system", "prefix", one.prefix), Block("text", "history", trigger - one.prefix)]
    turns = [Turn(first.at, first.model, blocks, 0) for blocks in (before, [Block("text", "more", 1)])]
    for request in requests[one.at + 1 : one.at + FOLLOWED]:
        tokens = sum(block.tokens * (habit if is_among(block, known) else 1) for block in request.added)
        turns.append(Turn(request.at, request.model, [Block("text", next(numbers), round(tokens))], 0))
    writing = turns[1]._replace(output=restart.summary)  # The call that writes the summary is not in the log.
    summarising = total_usd(run_session([turns[0], writing], ttl=ttl))
    return total_usd(run_session(turns, Policy(compact=restart.policy(trigger)), ttl)) - summarising


class Stretch(NamedTuple):
    calls: int
    kinds: Counter[str]  # The calls that use an older value: of each kind, of "any", and "from a result".


def stretches(thread: Thread) -> Iterator[tuple[Stretch, Stretch]]:
    """Before and after each compaction."""
    requests = thread.requests
    blocks = [(index, block.kind) for index, request in enumerate(requests) for block in request.added]

    def stretch(start: int, first: int, end: int) -> Stretch:
        calls, kinds = [call for request in requests[first:end] for call in request.calls], Counter[str]()
        for call in calls:
            old = [use for use in call.uses if start <= blocks[use.block][0] < first]
            kinds.update({name for use in old for name in (use.kind, "any")})
            kinds["from a result"] += any(blocks[use.block][1] == "tool_result" for use in old)
        return Stretch(len(calls), kinds)

    marks = [index for index, request in enumerate(requests) if request.compacted and index]
    for start, at, end in zip([0, *marks], marks, [*marks[1:], len(requests)], strict=False):
        if at - start > FOLLOWED:
            yield stretch(start, at - FOLLOWED, at), stretch(start, at, min(at + FOLLOWED, end))


def value_check(threads: Sequence[Thread]) -> Iterator[str]:
    """A table's rows. The interval is a bootstrap over compactions, for kinds that are used often enough."""
    pairs = [pair for thread in sorted(threads, key=attrgetter("full_name")) for pair in stretches(thread)]
    calls = np.array([[each.calls for each in pair] for pair in pairs])
    draws = np.random.default_rng(0).integers(len(pairs) or 1, size=(2_000, len(pairs)))
    for kind, _ in sum((before.kinds for before, _ in pairs), Counter[str]()).most_common():
        used = np.array([[each.kinds[kind] for each in pair] for pair in pairs])
        (before, after), confirmed = used.sum(0), "too few"
        if before >= FEWEST_USES:
            rates, drawn = used.sum(0) / calls.sum(0), used[draws].sum(1) / calls[draws].sum(1)
            low, high = np.quantile(1 - drawn[:, 1] / drawn[:, 0], [0.025, 0.975])
            confirmed = f"{1 - rates[1] / rates[0]:.0%} ({low:.0%} to {high:.0%})"
        yield f"| {kind} | {before} | {after} | {confirmed} |"
    if pairs:
        before, after = calls.sum(0)
        yield f"{len(pairs)} compactions, with {before:,} calls before and {after:,} after"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="+", help="logs, or folders of them")
    threads = read_threads(read_bill(*parser.parse_args().logs))
    print("| Value | Calls before | Calls after | Confirmed |", *value_check(threads), "", sep="\n")
    if not (found := back_test(threads)):
        parser.exit(1, f"No compaction here has {2 * FOLLOWED} requests before it and {FOLLOWED} after.\n")
    for name in ("calibrated", "summary_alone"):
        print(f"{name:<14} median error {found[name]['median_error']:.1%}, bias {found[name]['bias']:+.1%}")
    print(f"The logged bill is within the range for {found['within_range']} of {found['compactions']}.")


if __name__ == "__main__":
    main()
