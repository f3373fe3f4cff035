"""Lesson 02: context rot."""

import math
import textwrap
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ctxlab.accounting import models
from ctxlab.accounting.cache import Cache
from ctxlab.accounting.models import model
from ctxlab.accounting.prompt import Block, Prompt
from ctxlab.accounting.usage import price
from ctxlab.course.exercise import Exercise
from ctxlab.experiments.scoring import OUTCOMES, SCORED
from ctxlab.paths import DATA
from ctxlab.views import style

QUESTION_TOKENS, REPLY_TOKENS = 12, 12
# Below this at the shortest length, the model can hardly do the task, and a few answers would decide.
LEAST_BASELINE = 0.5


def effective_length(curve: pd.DataFrame, keep: float = 0.85) -> float:
    """The longest prompt up to which accuracy stays at `keep` of its value at the shortest, as in NoLiMa.

    `curve` is one task's rows of `accuracy`. The result is NaN if the task fails even at the shortest.
    """
    curve = curve.dropna(subset="accuracy").sort_values("tokens")
    if curve.empty or (baseline := curve["accuracy"].iloc[0]) < LEAST_BASELINE:
        return math.nan
    holds = (curve["accuracy"] >= keep * baseline - 1e-9).cummin()
    return float(curve["tokens"][holds].iloc[-1])


def usd_per_question(tokens: float, model: str, questions: int = 10, *, cached: bool = True) -> float:
    """The calculated price of one question, when `questions` are asked in a row of a prompt this long."""
    facts, cache = models.model(model), Cache()
    document = Block("text", "document", round(tokens) - QUESTION_TOKENS, "5m" if cached else None)
    prompts = (Prompt([document, Block("text", number, QUESTION_TOKENS)]) for number in range(questions))
    bills = (cache.serve(facts, prompt, now=0)._replace(output=REPLY_TOKENS) for prompt in prompts)
    return sum(price(usage, facts) for usage in bills) / questions


_INTERVALS = "95% Wilson intervals, widened for questions that share a document"


def published() -> pd.DataFrame:
    """Other people's measurements of Claude, with their sources."""
    return pd.read_csv(DATA / "published" / "length_scores.csv")


def draw_curve(ax: Axes, curve: pd.DataFrame, **look: Any) -> None:
    """Accuracy against reported tokens, with its interval, and its n wherever many trials went unscored."""
    ax.fill_between(
        curve["tokens"], curve["low"], curve["high"], color=look["color"], alpha=0.15, linewidth=0
    )
    ax.plot(curve["tokens"], curve["accuracy"], **look)
    thinned = curve[curve["n"] < 0.75 * curve[list(OUTCOMES)].sum(axis=1)]
    for tokens, share, n in zip(thinned["tokens"], thinned["accuracy"], thinned["n"], strict=True):
        offset = (-6, 8 if share < 0.1 else -14)
        ax.annotate(f"n = {n}", (tokens, share), offset, textcoords="offset points", ha="right", fontsize=8)
    _length_axis(ax, curve["tokens"])
    ax.set_ylim(-0.03, 1.03)
    style.in_percent(ax.yaxis)


def fillers(curves: pd.DataFrame) -> Figure:
    """The literal needle in unrelated filler, which is the baseline, and in related filler."""
    made, ax = style.figure()
    ends, changes = {}, []
    for index, (filler, curve) in enumerate(curves.groupby("filler", sort=False)):
        draw_curve(ax, curve, **style.line_style(index))
        first, last = curve.iloc[0], curve.iloc[-1]
        ends[f"{filler!s} filler"] = (last["tokens"], last["accuracy"], style.SERIES[index])
        changes.append(f"{first['accuracy']:.0%} to {last['accuracy']:.0%} in {filler!s} filler")
    ax.set(xlabel="Prompt tokens", ylabel="Needles found")
    style.label_lines(ax, ends)
    caption = (
        f"{style.origin(curves)}. n = {_span(curves['n'])} finished replies a point. Bands: {_INTERVALS}"
    )
    return style.finish(made, f"As the prompt grows, recall goes from {', and from '.join(changes)}", caption)


def ladder(curves: pd.DataFrame) -> Figure:
    """One panel a task. The first task is the control, and is repeated in grey."""
    tasks = {str(task): curve for task, curve in curves.groupby("task", sort=False)}
    control = next(iter(tasks.values()))
    columns = min(3, len(tasks))
    rows = -(-len(tasks) // columns)
    made, _ = style.figure(columns, rows, size=(9, 1.3 + 2.2 * rows), sharex=True, sharey=True)
    for ax, (task, curve) in zip(made.axes, tasks.items(), strict=False):
        if curve is not control:
            ax.plot(control["tokens"], control["accuracy"], color=style.GREY, linestyle=":")
        draw_curve(ax, curve, color=style.BLUE, marker="o", markersize=4.5)
        ax.set_title(f"{task} (n = {_span(curve['n'])})", fontsize=10, loc="left")
        ax.set(xlabel="Prompt tokens", ylabel="Correct")
        ax.label_outer()
    _length_axis(made.axes[0], curves["tokens"])
    fell = sum(curve["high"].iloc[-1] < curve["low"].iloc[0] for curve in tasks.values())
    title = f"Unrelated filler clearly lowers accuracy on {fell} of {len(tasks)} tasks"
    if not fell:
        title = f"More unrelated filler has no clear effect on any of the {len(tasks)} tasks"
    caption = f"{style.origin(curves)}. Bands: {_INTERVALS}. Dotted: the {next(iter(tasks))} task"
    return style.finish(made, title, caption)


def heat_map(rows: pd.DataFrame) -> Figure:
    """Share correct by the needle's depth and the prompt's length."""
    scored = rows[rows["outcome"].isin(SCORED) & rows["answer"].notna()]
    scored = scored.assign(
        fifth=(scored["depth"] * 5).astype(int).clip(upper=4), right=scored["outcome"] == "correct"
    )
    cells = scored.groupby(["fifth", "length"])["right"]
    share = cells.mean().unstack().reindex(range(5))
    made, ax = style.figure(size=(8.5, 3.9))
    ax.grid(False)
    image = ax.imshow(share, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (fifth, column), value in np.ndenumerate(share.to_numpy()):
        words, ink = f"{value:.0%}" if pd.notna(value) else "", "white" if value > 0.6 else "black"
        ax.annotate(words, (column, fifth), ha="center", va="center", color=ink)
    tokens = scored.groupby("length")["tokens"].mean()
    ax.set_xticks(range(len(tokens)), [f"{count:,.0f}" for count in tokens])
    ax.set_yticks(range(5), ["first fifth", "second", "middle", "fourth", "last fifth"])
    ax.set(xlabel="Prompt tokens", ylabel="Where the needle is")
    style.in_percent(made.colorbar(image, label="Correct").ax.yaxis)
    longest = share.iloc[:, -1]
    title = f"In the longest prompt, accuracy runs from {longest.min():.0%} to {longest.max():.0%} with depth"
    return style.finish(
        made,
        title,
        f"{style.origin(rows)}. Pooled; cut-off replies scored as written; n = {_span(cells.size())}",
    )


def effective(lengths: pd.Series, tried: pd.Series, window: int, origin: str) -> Figure:
    """Each task's effective length against the model's window. `tried` is the longest prompt it was given."""
    made, ax = style.figure(size=(8.5, 3.3))
    bars = ax.barh(list(lengths.index), lengths.fillna(0), color=style.BLUE, height=0.6)
    words = [
        f"{length:,.0f}{' or more' * (length == limit)}" if pd.notna(length) else "under 50% from the start"
        for length, limit in zip(lengths, tried, strict=True)
    ]
    ax.bar_label(bars, words, padding=4, fontsize=9)
    ax.axvline(window, color=style.GREY, linestyle="--")
    ax.annotate(
        f"window: {window:,} ",
        (window, 0.03),
        xycoords=ax.get_xaxis_transform(),
        ha="right",
        color=style.GREY,
    )
    ax.set(
        xlim=(0, window * 1.03),
        xlabel="Longest prompt that keeps 85% of the short-prompt accuracy, in tokens",
    )
    ax.invert_yaxis()
    style.in_tokens(ax.xaxis)
    fell = lengths[lengths < tried]
    title = "No task that the model can do fell within the lengths tried"
    if len(fell):
        title = f"Effective length varies by task, down to {fell.min() / window:.0%} of the window"
    caption = f"{origin}. Point estimates at the lengths tried, with no interval"
    return style.finish(made, title, caption)


def dollars(costs: pd.DataFrame, priced_as: str) -> Figure:
    """`costs` has tokens, accuracy, low and high, and dollars a question both `uncached` and `cached`."""
    made, axes = style.figure(2, size=(9, 4), sharex=True, sharey=True)
    for index, name in enumerate(("uncached", "cached")):
        look = style.line_style(index)
        for ax, usd in zip(axes, (costs[name], costs[name] / costs["accuracy"]), strict=True):
            ax.plot(costs["tokens"], usd, **look)
            end = (costs["tokens"].iloc[-1], usd.iloc[-1])
            ax.annotate(name, end, (6, -3), textcoords="offset points", color=look["color"])
        bounds = (costs[name] / costs[bound] for bound in ("low", "high"))
        axes[1].fill_between(costs["tokens"], *bounds, color=look["color"], alpha=0.15, linewidth=0)
    for ax, heading in zip(axes, ("Per question", "Per correct answer"), strict=True):
        _length_axis(ax, costs["tokens"])
        ax.set(xlabel="Prompt tokens", yscale="log")
        ax.set_title(heading, fontsize=10, loc="left")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        style.in_dollars(ax.yaxis)
    first, last = costs.iloc[0], costs.iloc[-1]
    growth = last["uncached"] / first["uncached"]
    title = f"Uncached, a question costs {growth:.0f}× as much in the longest prompt"
    if first["accuracy"] and last["accuracy"]:
        title += f", a right answer {growth * first['accuracy'] / last['accuracy']:.0f}×"
    caption = (
        f"Calculated: {priced_as} prices on these prompts, with a 12-token reply. "
        f"Accuracy, with cut-off replies scored as written: {style.origin(costs)}, {_INTERVALS}"
    )
    return style.finish(made, title, caption)


def beside_published(measured: pd.DataFrame) -> Figure:
    """Our curve and other people's, each in a panel of its own since the tasks differ."""
    made, (ours, theirs) = style.figure(2, size=(9.5, 4.2), sharey=True, width_ratios=(2, 3))
    draw_curve(ours, measured, color=style.BLUE, marker="o", markersize=4.5)
    ours.set(xlabel="Prompt tokens", ylabel="Correct, or match score")
    ours.set_title("Measured here: related filler", fontsize=10, loc="left")
    curves, ends = published(), {}
    for index, (name, curve) in enumerate(curves.groupby("model", sort=False), start=2):
        look = style.line_style(index)
        theirs.plot(curve["tokens"], curve["score"] / 100, **look)
        ends[str(name)] = (curve["tokens"].iloc[-1], curve["score"].iloc[-1] / 100, look["color"])
    _length_axis(theirs, curves["tokens"])
    theirs.set_xlabel("Tokens (top of each length bin)")
    theirs.set_title("Published: 8-needle MRCR v2", fontsize=10, loc="left")
    style.label_lines(theirs, ends)
    caption = (
        f"Left: {style.origin(measured)}, {_INTERVALS}. Right: published by Context Arena (Dillon Uzar), "
        "read second-hand, highest effort tested. Different tasks: compare the shapes, not the heights"
    )
    return style.finish(made, "Published Claude scores hold for far longer prompts, and then fall", caption)


def failure(rows: pd.DataFrame, task: str, length: int, number: int) -> str:
    """One trial that was not answered correctly."""
    failed = rows[(rows["task"] == task) & (rows["length"] == length) & (rows["outcome"] != "correct")]
    if failed.empty:
        return "No failures at this task and length."
    index = (number - 1) % len(failed)
    row = failed.iloc[index]
    needle = (
        f"{row['needle']} ({row['depth']:.0%} of the way in)"
        if row["needle"]
        else "none: the notes do not say"
    )
    fields = {
        "Needle": needle,
        "Question": row["question"],
        "Reply": row["reply"] or row["error"],
        "Outcome": row["outcome"],
    }
    lines = [f"{name + ':':10}{textwrap.shorten(text, 300)}" for name, text in fields.items()]
    return "\n".join([f"Failure {index + 1} of {len(failed)}. {style.origin(failed)}", *lines])


def _length_axis(ax: Axes, tokens: pd.Series) -> None:
    ax.set_xscale("log")
    ticks = [tick * 10**power for power in range(2, 7) for tick in (1, 3)]
    ax.set_xticks([tick for tick in ticks if tokens.min() / 1.5 <= tick <= tokens.max() * 1.5])
    style.in_tokens(ax.xaxis)


def _span(counts: Any) -> str:
    return f"{counts.min()}" if counts.min() == counts.max() else f"{counts.min()} to {counts.max()}"


def _questions_for(share: float, write: str = "cache_write_5m", name: str = "claude-sonnet-5-6") -> int:
    rates = model(name)
    return next(
        n
        for n in count(1)
        if getattr(rates, write) + (n - 1) * rates.cache_read <= share * n * rates.input + 1e-9
    )


def _published_length(name: str, keep: float) -> int:
    table = published()
    curve = table[table["model"] == name]
    return round(effective_length(curve.assign(accuracy=curve["score"] / 100), keep))


questions_per_document = Exercise(
    expected=lambda: _questions_for(0.1),
    misses=lambda: {
        _questions_for(0.1, "input"): "The first question writes the cache, at 1.25× the input price.",
        _questions_for(0.1, "cache_write_1h"): "That is the 1-hour write. The sweep uses the 5-minute one.",
        _questions_for(0.25): "That brings it to a quarter. The target here is a tenth.",
    },
    hint="One write and n − 1 reads, divided by n, must come to at most 0.1. A read costs 0.05 here.",
    working="(1.25 + 0.05 × (n − 1)) / n ≤ 0.1 gives n ≥ 24.",
)

sonnet_effective_length = Exercise(
    expected=lambda: _published_length("Claude Sonnet 5", 0.85),
    misses=lambda: {
        65_536: "That is the first length that falls short. The effective length is the last one that holds.",
        _published_length("Claude Opus 5", 0.85): "That is Opus 5's. Sonnet 5 falls earlier.",
        model("claude-sonnet-5").window: "That is the window: what fits, not what is recalled.",
    },
    hint="Take 85% of the score at 8,192 tokens, and find the last length before the curve drops under it.",
    working="85% of 96.4 is 81.9. The score is 87.9 at 32,768 tokens and 68.0 at 65,536.",
)
