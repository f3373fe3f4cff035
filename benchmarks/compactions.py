"""Back-test the audit's price of a compaction on real ones.

    python benchmarks/compactions.py LOGS

It leaves out one compaction at a time, restarts the context as the others suggest, sends the logged work of
the next 20 requests, and compares the input bill with the logged one.
"""

import argparse
from collections.abc import Sequence
from itertools import count
from statistics import fmean, median

from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import Policy
from ctxlab.accounting.prompt import Block
from ctxlab.accounting.session import Turn, run_session, total_usd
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
        tokens = sum(piece.tokens * (habit if is_among(piece, known) else 1) for piece in request.added)
        turns.append(Turn(request.at, request.model, [Block("text", next(numbers), round(tokens))], 0))
    writing = turns[1]._replace(output=restart.summary)  # The call that writes the summary is not in the log.
    summarising = total_usd(run_session([turns[0], writing], ttl=ttl))
    return total_usd(run_session(turns, Policy(compact=restart.policy(trigger)), ttl)) - summarising


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="+", help="logs, or folders of them")
    if not (found := back_test(read_threads(read_bill(*parser.parse_args().logs)))):
        parser.exit(1, f"No compaction here has {2 * FOLLOWED} requests before it and {FOLLOWED} after.\n")
    for name in ("calibrated", "summary_alone"):
        print(f"{name:<14} median error {found[name]['median_error']:.1%}, bias {found[name]['bias']:+.1%}")
    print(f"The logged bill is within the range for {found['within_range']} of {found['compactions']}.")


if __name__ == "__main__":
    main()
