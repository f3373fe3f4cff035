"""Time `tradeoff` with eight policies: on real logs, and on one session and another ten times as long.

    python benchmarks/tradeoff.py [LOGS]

Each run is a process of its own. The time leaves out loading the libraries, and the memory does not.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from audit import write_session

from ctxlab import CapOutput, ClearToolResults, Compact, Memory, Policy, Truncate, tradeoff
from ctxlab.accounting.content import Json

POLICIES = {
    "as logged": Policy(),
    "keep 3": Policy(clear=ClearToolResults(0, keep=3)),
    "keep 10": Policy(clear=ClearToolResults(60_000, keep=10, clear_at_least=20_000)),
    "keep 30": Policy(clear=ClearToolResults(60_000, keep=30, clear_at_least=20_000)),
    "notes": Policy(clear=ClearToolResults(100_000, clear_at_least=30_000), memory=Memory()),
    "cap": Policy(cap=CapOutput(1_000)),
    "compact": Policy(compact=Compact(100_000)),
    "truncate": Policy(truncate=Truncate(100_000, 50_000)),
}


def run(logs: Path) -> tuple[float, float, float, int]:
    """Wall seconds, CPU seconds, peak megabytes and calls."""
    wall, cpu = time.perf_counter(), time.process_time()
    rows = tradeoff(logs, POLICIES)
    if not rows["lost_calls"].sum():
        raise SystemExit(f"No loss was traced in {logs}. {rows['note'][0]}")
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return time.perf_counter() - wall, time.process_time() - cpu, megabytes, int(rows["calls"][0])


def timed(logs: Path) -> tuple[float, float, float, int]:
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(run, logs).result()


def work(step: int) -> tuple[Json, str]:
    """Each call uses an id from 15 results before, and one that every result holds."""
    items = " ".join(f"item_{step}_{n} is here" for n in range(180))
    return {"order": f"ORD-{step - 15:05}", "shop": "SHOP-7712"}, f"ORD-{step:05} of SHOP-7712. {items}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", type=Path, nargs="?", help="real logs with their text")
    if logs := parser.parse_args().logs:
        wall, cpu, megabytes, calls = timed(logs)
        print(f"Eight policies over {calls:,} calls: {wall:.1f} s wall, {cpu:.1f} s CPU, {megabytes:.0f} MB.")
    with tempfile.TemporaryDirectory() as scratch:
        seconds = []
        for requests in (500, 5_000):
            write_session(path := Path(scratch, "s.jsonl"), requests, work)
            seconds.append(timed(path)[1])
    few, many = seconds
    print(f"One session of 5,000 requests takes {many:.1f} s of CPU, {many / few:.1f} times as long as 500.")


if __name__ == "__main__":
    main()
