"""Lesson 07: clearing and compaction."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ctxlab.accounting.models import model
from ctxlab.accounting.policies import Compact, Policy
from ctxlab.accounting.session import Row, described, run_session, total_usd
from ctxlab.accounting.usage import Usage, price
from ctxlab.course.exercise import Exercise
from ctxlab.experiments.intervals import accuracy
from ctxlab.experiments.recall import standard_policies
from ctxlab.experiments.scoring import SCORED
from ctxlab.views import style


def _look(policy: str, index: int) -> dict[str, Any]:
    """A standard policy keeps its look in every figure, whichever others are drawn."""
    standard = list(standard_policies(0))
    return style.line_style(standard.index(policy) if policy in standard else index)


def sessions_figure(
    sessions: Mapping[str, Sequence[Row]], limits: tuple[int, float] | None = None, title: str = ""
) -> Figure:
    """Context and the bill so far, by turn. The first session is the baseline. `limits` fixes the y axes."""
    made, (left, right) = style.figure(2, size=(9.5, 4.2))
    ends: dict[str, tuple[float, float, str]] = {}
    for index, (name, rows) in enumerate(sessions.items()):
        look = _look(name, index) | {"marker": None, "linewidth": 1.4}
        turns, spent = [row.turn for row in rows], list(accumulate(row.usd for row in rows))
        left.plot(turns, [row.context for row in rows], **look)
        right.plot(turns, spent, **look)
        ends[f"{name} ${spent[-1]:.2f}"] = (turns[-1], spent[-1], str(look["color"]))
    for ax, label, top in zip(
        (left, right), ("Context, tokens", "Bill so far"), limits or (None, None), strict=True
    ):
        ax.set(xlabel="Turn", ylabel=label, ylim=(0, top), xlim=(0, turns[-1]))
        ax.locator_params(nbins=4)
    style.in_tokens(left.yaxis)
    style.in_dollars(right.yaxis)
    style.label_lines(right, ends)
    cheapest = min(sessions, key=lambda name: total_usd(sessions[name]))
    caption = (
        f"Simulated: {rows[0].model}, 5-minute cache. Cache rewrites, summaries and notes are in the bill"
    )
    if not all(row.fits for session in sessions.values() for row in session):
        caption += ". A prompt longer than the model's window is priced here, but the API would refuse it"
    return style.finish(made, title or f"Cheapest after {turns[-1]} turns: {cheapest}", caption)


def threshold_figure(bills: Mapping[int, float], baseline: float, model: str) -> Figure:
    """The bill of one session at each `clear_at_least`."""
    made, ax = style.figure(size=(8.5, 3.6))
    ax.plot(list(bills), list(bills.values()), **style.line_style(3) | {"linestyle": "-"})
    ax.axhline(baseline, color=style.GREY)
    ax.annotate("keep everything", (max(bills), baseline), ha="right", va="bottom", color=style.GREY)
    title = "Clearing costs more than keeping everything at each of these settings"
    if paying := [tokens for tokens, usd in bills.items() if usd < baseline]:
        ax.axvline(paying[0], color=style.BLACK, linestyle=":")
        ax.annotate(" starts to pay", (paying[0], max(bills.values())), va="top")
        title = f"Clearing starts to pay when each edit frees at least {paying[0]:,} tokens"
    ax.set(xlabel="clear_at_least, tokens", ylabel="Bill for the session", ylim=(0, None))
    style.in_tokens(ax.xaxis)
    style.in_dollars(ax.yaxis)
    return style.finish(made, title, f"Simulated: {model}, 5-minute cache")


def _caption(probes: pd.DataFrame) -> str:
    per_point = probes.groupby(["policy", "turns"]).size().max()
    unscored = (~probes["outcome"].isin(SCORED)).sum()
    return (
        f"{style.origin(probes)}. {per_point} probes a point over {probes['history'].nunique()} histories; "
        f"{unscored} of {len(probes)} replies failed or were cut off, and are left out; "
        "95% Wilson intervals, widened for probes that share a history"
    )


def recall_figure(probes: pd.DataFrame, title: str) -> Figure:
    """A panel for each policy: the share of facts still in the context, and the share answered correctly."""
    scores = accuracy(probes, ["policy", "turns"], cluster="history")
    columns = min(probes["policy"].nunique() + 1, 4)
    rows = probes["policy"].nunique() // columns + 1
    made, _ = style.figure(columns, rows, size=(9.5, 1 + 2 * rows), sharey=True)
    for index, (name, points) in enumerate(scores.groupby("policy", sort=False)):
        ax, look = made.axes[index], _look(str(name), index) | {"linestyle": "-"}
        present = probes[probes["policy"] == name].groupby("turns")["in_context"].mean()
        ax.plot(
            present.index,
            present,
            ":o",
            color=style.BLACK,
            markerfacecolor="none",
            label="still in the context",
        )
        ax.plot(points["turns"], points["accuracy"], label="answered correctly", **look)
        ax.fill_between(
            points["turns"], points["low"], points["high"], color=look["color"], alpha=0.15, linewidth=0
        )
        ax.set(title=name, ylim=(0, 1.05), xticks=points["turns"], xlabel="Turns")
        style.in_percent(ax.yaxis)
    for ax in made.axes[index + 1 :]:
        ax.set_axis_off()
    made.axes[-1].legend(*made.axes[0].get_legend_handles_labels(), loc="center", frameon=False)
    return style.finish(made, title, _caption(probes))


def trade_figure(probes: pd.DataFrame, bills: Mapping[str, float], priced_on: str, title: str) -> Figure:
    """Recall at one length against the prompt's measured size, and against a simulated bill."""
    scores = accuracy(probes, "policy", cluster="history").assign(
        usd=lambda table: table["policy"].map(bills)
    )
    made, (left, right) = style.figure(2, size=(9.5, 4.4), sharey=True)
    for index, (_, row) in enumerate(scores.iterrows()):
        look = _look(row["policy"], index) | {"linestyle": "none", "markersize": 8, "elinewidth": 0.8}
        spread = [[row["accuracy"] - row["low"]], [row["high"] - row["accuracy"]]]
        left.errorbar(row["tokens"], row["accuracy"], spread, **look)
        right.errorbar(row["usd"], row["accuracy"], spread, label=row["policy"], **look)
    left.set(xlabel="Prompt at the end, tokens (measured)", ylabel="Answered correctly", ylim=(0, 1.05))
    right.set(xlabel="Bill for the session (simulated)")
    for ax in (left, right):
        ax.set_xlim(left=0)
        ax.xaxis.set_major_locator(MaxNLocator(5))
    style.in_tokens(left.xaxis)
    style.in_dollars(right.xaxis)
    style.in_percent(left.yaxis)
    right.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    bill = f"The bill is simulated: the same history at Claude's scale on {priced_on}, 5-minute cache"
    return style.finish(made, title, f"{_caption(probes)}. {bill}")


_MODEL = "claude-sonnet-5-6"


def _payback(write: float, read: float) -> float:
    return 60_000 * write / (20_000 * read)


def _compacting(reread: float) -> float:
    turns = described(150, _MODEL, output=400, result=4_000)
    return total_usd(run_session(turns, Policy(compact=Compact(70_000)), reread=reread))


payback = Exercise(
    expected=lambda: _payback(
        model(_MODEL).cache_write_1h - model(_MODEL).cache_read, model(_MODEL).cache_read
    ),
    hint="Divide the extra cost of rewriting 60,000 tokens by the price of reading 20,000 from the cache.",
    working="60,000 × (1-hour write − read) ÷ (20,000 × read). A longer TTL makes every edit dearer.",
    misses=lambda: {
        _payback(model(_MODEL).cache_write_5m - model(_MODEL).cache_read, model(_MODEL).cache_read): (
            "That is the 5-minute write price. A 1-hour write costs twice the input price."
        ),
        _payback(model(_MODEL).cache_write_1h, model(_MODEL).cache_read): (
            "Without the edit those 60,000 tokens would still have been read, so subtract the read price."
        ),
    },
)

compaction_bill = Exercise(
    expected=lambda: price(Usage(180_000 + 23_000, output=3_500 + 1_000), _MODEL),
    hint="Add up the two iterations, then price input and output separately.",
    working="203,000 tokens in and 4,500 out. Where `iterations` is present, it replaces the top level.",
    misses=lambda: {
        price(
            Usage(23_000, output=1_000), _MODEL
        ): "The top level leaves out the pass that wrote the summary.",
        price(
            Usage(226_000, output=5_500), _MODEL
        ): "The top level repeats the message iteration. Count it once.",
    },
)

reading_again = Exercise(
    expected=lambda: _compacting(0.5),
    hint='Pass reread=0.5 to run_session with policies["compact"], and give the rows to total_usd.',
    working="What is fetched again is written to the cache again, and brings the next compaction sooner.",
    misses=lambda: {_compacting(0): "That is an agent that never misses anything. Pass reread=0.5."},
)
