"""What older study material says, beside what holds today."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from ctxlab.accounting.billing import Caching, Row
from ctxlab.accounting.models import model, models
from ctxlab.accounting.policies import CapOutput, Policy
from ctxlab.accounting.session import described, run_session, total_usd
from ctxlab.paths import DATA
from ctxlab.study.price_drills import OLDER_MODELS
from ctxlab.study.questions import read_table, source

CONFIRMED, DIFFERS = "confirmed", "differs today"


def claims() -> pd.DataFrame:
    """One row a claim. `basis` is "calculated", or the document that was compared with it."""
    rows = [
        (claim, CONFIRMED if holds else DIFFERS, today, "calculated") for claim, holds, today in _calculated()
    ]
    for entry in read_table(DATA / "claims.toml")["claim"]:
        cited = source(entry["source"])
        rows.append((entry["claim"], entry["verdict"], entry["today"], f"{cited.title}, {cited.dated}"))
    return pd.DataFrame(rows, columns=["claim", "verdict", "today", "basis"])


def _worked_example(name: str, ttl: Caching = None) -> list[list[Row]]:
    """A session of 40 steps, unfiltered and filtered."""
    turns = described(40, name, result=dict.fromkeys((10, 20, 30), 30_000), resend_output=False)
    return [run_session(turns, policy, ttl) for policy in (Policy(), Policy(cap=CapOutput(500)))]


def _listed(values: dict[str, Any], form: str) -> str:
    return "; ".join(
        f"{name.removeprefix('claude-')}: {form.format(value)}" for name, value in values.items()
    )


def _calculated() -> Iterator[tuple[str, bool, str]]:
    """Each claim, whether the model table and the accounting rules bear it out, and what they give."""
    named = [model(name) for name in OLDER_MODELS]
    current = [facts for facts in models() if facts.status == "current"]

    for which, group in (("Opus 5, Sonnet 5 and Haiku 4.5", named), ("every current model", current)):
        reads = {m.id: round(m.cache_read / m.input, 6) for m in group}
        yield f"A cache read costs 0.1x on {which}", set(reads.values()) == {0.1}, _listed(reads, "{}x")
    writes = {
        (round(m.cache_write_5m / m.input, 6), round(m.cache_write_1h / m.input, 6)) for m in named + current
    }
    today = "; ".join(f"{short:g}x and {long:g}x" for short, long in sorted(writes))
    yield "A cache write costs 1.25x, or 2x for an hour", writes == {(1.25, 2)}, today
    minimums = {m.id: m.min_cacheable for m in named}
    claim = "Caching needs 512 tokens on Opus 5, 1,024 on Sonnet 5 and 4,096 on Haiku 4.5"
    yield claim, list(minimums.values()) == [512, 1_024, 4_096], _listed(minimums, "{:,}")
    claim = "Opus 5, Sonnet 5 and Haiku 4.5 are the current models"
    yield claim, all(m in current for m in named), ", ".join(m.id.removeprefix("claude-") for m in current)
    windows = {m.id: m.window for m in named[:2]}
    yield (
        "Opus 5 and Sonnet 5 have a 1M window",
        set(windows.values()) == {1_000_000},
        _listed(windows, "{:,}"),
    )
    tiers = {m.id: m.long_prompt for m in current if m.long_prompt}
    today = _listed(tiers, "{0.input:g}x above {0.above:,} tokens")
    yield "A 1M window has standard prices throughout", not tiers, today or "no surcharge"

    sessions = _worked_example(named[1].id)
    raw, short = (sum(row.context for row in rows) for rows in sessions)
    claim = "A 40-step session with three long test logs sends 2,600,000 tokens, or 830,000 if filtered"
    yield claim, (raw, short) == (2_600_000, 830_000), f"{raw:,} and {short:,}"
    uncached, cached = (
        1 - total_usd(filtered) / total_usd(unfiltered)
        for unfiltered, filtered in (_worked_example("claude-sonnet-5-6", ttl) for ttl in (None, "5m"))
    )
    today = f"Less with caching. On Sonnet 5.6, with no replies resent: {cached:.0%} against {uncached:.0%}"
    yield (
        "Filtering test logs saves the same share with and without caching",
        abs(uncached - cached) < 0.05,
        today,
    )
