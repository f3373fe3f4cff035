"""Compute again the shipped numbers on what policies lose in real sessions. No text is kept.

    python scripts/loss_curve.py ../shared/full-text

It writes tradeoff.json and summaries.json in ctxlab/data/profiles.
"""

import argparse
from pathlib import Path

import msgspec

from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import CapOutput, ClearToolResults, Compact, Policy, Truncate
from ctxlab.audit.replay import Replay
from ctxlab.audit.summaries import retention
from ctxlab.audit.threads import PROFILES
from ctxlab.audit.tradeoff import by_turn, replay_of, row_of

CREDIT = (
    "Computed from 68 Claude Code sessions published by Entire Inc. (github.com/entireio/cli and "
    "github.com/entireio/git-sync, MIT licence)."
)
SUMMARIES = "summaries in Claude Code sessions published by Entire Inc. (MIT)"
KEEPS = (3, 10, 30, 100)
# Each policy's name, its family, and the size that varies in that family.
POLICIES: dict[tuple[str, str, int | None], Policy] = {
    ("as logged", "as logged", None): Policy(),
    **{(f"keep {n}, every turn", "clear every turn", n): Policy(clear=ClearToolResults(0, n)) for n in KEEPS},
    **{
        (f"keep {n}, in batches", "clear in batches", n): Policy(clear=ClearToolResults(60_000, n, 20_000))
        for n in KEEPS
    },
    **{(f"cap at {n:,}", "cap", n): Policy(cap=CapOutput(n)) for n in (1_000, 2_500, 10_000)},
    **{(f"compact at {n // 1000}k", "compact", n): Policy(compact=Compact(n)) for n in (100_000, 150_000)},
    ("truncate at 150k", "truncate", 150_000): Policy(truncate=Truncate(150_000, 75_000)),
}


def files(replay: Replay) -> dict[str, bytes]:
    rows, turns = [], []
    for (name, family, size), policy in POLICIES.items():
        rows.append(_rounded({"policy": name, "family": family, "size": size} | row_of(replay, policy, 0)))
        turns += [_rounded({"policy": name} | each) for each in by_turn(replay, policy)]
    curve = msgspec.json.encode({"credit": CREDIT, "rows": rows, "by_turn": turns})
    return {
        "tradeoff.json": curve.replace(b'{"policy"', b'\n{"policy"').replace(b"these logs", b"these sessions")
        + b"\n",
        "summaries.json": msgspec.json.encode(retention(replay.threads, SUMMARIES)) + b"\n",
    }


def _rounded(row: Json) -> Json:
    digits = {name: 2 if "usd" in name else 5 for name, value in row.items() if isinstance(value, float)}
    return row | {name: round(float(row[name]), places) + 0.0 for name, places in digits.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", type=Path, help="the folder of published sessions")
    for name, data in files(replay_of(parser.parse_args().logs)[0]).items():
        (PROFILES / name).write_bytes(data)


if __name__ == "__main__":
    main()
