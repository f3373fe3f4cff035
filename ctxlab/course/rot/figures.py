"""The figures of lesson 02."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ctxlab.course.evidence import MOST_CUT_OFF, percent, span
from ctxlab.experiments.intervals import accuracy
from ctxlab.experiments.published import Study
from ctxlab.experiments.scoring import SCORED
from ctxlab.views import style

_INTERVALS = "95% intervals that allow for questions sharing a document"


def as_written(rows: pd.DataFrame) -> pd.DataFrame:
    """The same rows, with each cut-off reply scored on what it had said so far."""
    return rows.assign(outcome=rows["as_written"])


def curves_figure(rows: pd.DataFrame, primary: str) -> Figure:
    """Accuracy against length: a panel for each task and a line for each filler."""
    by = ["task", "filler", "length"]
    points = accuracy(rows, by, "document").assign(written=accuracy(as_written(rows), by)["accuracy"])
    points["often_cut"] = points["truncated"] > MOST_CUT_OFF * (points["n"] + points["truncated"])
    tasks = points["task"].unique()
    made, _ = style.figure(len(tasks), size=(7.5 + len(tasks), 4.4), sharex=True, sharey=True)
    for ax, task in zip(made.axes, tasks, strict=True):
        for index, filler in enumerate(("unrelated", "related")):
            curve = points[(points["task"] == task) & (points["filler"] == filler)]
            look, ends = style.line_style(index), (curve["tokens"], curve["low"], curve["high"])
            if len(curve) < points["length"].nunique():  # A line would claim the lengths that were not run.
                look["linestyle"] = "none"
                style.interval(ax, *ends, look["color"])
            else:
                style.interval(ax, *ends, look["color"], shape="band")
            ax.plot(curve["tokens"], curve["accuracy"], label=f"{filler} filler", **look)
            cut = curve[curve["often_cut"]]
            ax.plot(cut["tokens"], cut["written"], "x", color=look["color"])
        _accuracy_axes(ax, points["tokens"])
        style.heading(ax, task if len(tasks) > 1 else "")
        ax.label_outer()
    if points["often_cut"].any():
        made.axes[0].plot([], [], "x", color=style.BLACK, label="with cut-off replies scored")
    made.axes[0].legend(loc="lower left", frameon=False)

    curve = points[(points["task"] == primary) & (points["filler"] == "related")]
    first, last = curve.iloc[0], curve.iloc[-1]
    title = (
        f"From {first['tokens']:,.0f} to {last['tokens']:,.0f} tokens, in related filler, accuracy on the "
        f"“{primary}” task goes from {percent(first['accuracy'])} to {percent(last['accuracy'])}"
    )
    if last["often_cut"]:
        title += f" ({percent(last['written'])} with cut-off replies scored)"
    caption = f"{style.origin(rows)}; {span(points['n'])} finished replies a point, with {_INTERVALS}"
    return style.finish(made, title, caption)


def depth_figure(rows: pd.DataFrame) -> Figure:
    """Share correct by the needle's depth and the prompt's length."""
    scored = rows[rows["outcome"].isin(SCORED)]
    fifths = (scored["depth"] * 5).astype(int).clip(upper=4)
    cells = (scored["outcome"] == "correct").groupby([fifths, scored["length"]])
    share = cells.mean().unstack().reindex(range(5))
    made, ax = style.figure(size=(8.5, 3.4))
    ax.grid(False)
    ax.imshow(share, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (fifth, column), value in np.ndenumerate(share.to_numpy()):
        ink = "white" if value > 0.6 else "black"
        ax.annotate(percent(value), (column, fifth), ha="center", va="center", color=ink)
    tokens = scored.groupby("length")["tokens"].mean()
    ax.set_xticks(range(len(tokens)), [f"{count:,.0f}" for count in tokens])
    ax.set_yticks(range(5), ["first fifth", "second", "middle", "fourth", "last fifth"])
    ax.set(xlabel="tokens in the prompt", ylabel="where the needle is")
    first, *_, last = share.iloc[:, -1]
    title = (
        f"At {tokens.iloc[-1]:,.0f} tokens, needles in the first fifth score {percent(first)} "
        f"and those in the last fifth {percent(last)}"
    )
    caption = f"{style.origin(rows)}; related filler, cut-off replies scored, {span(cells.size())} a cell"
    return style.finish(made, title, caption)


def dollars_figure(costs: pd.DataFrame, priced_as: str) -> Figure:
    """`costs` has the columns of `accuracy`, and the dollars of a question both `uncached` and `cached`."""
    made, axes = style.figure(2, size=(9, 4), sharex=True, sharey=True)
    for index, name in enumerate(("uncached", "cached")):
        look, usd = style.line_style(index), 1_000 * costs[name]
        axes[0].plot(costs["tokens"], usd, label=name, **look)
        some = costs[costs["accuracy"] > 0]
        per_right = {column: usd[some.index] / some[column] for column in ("accuracy", "high", "low")}
        axes[1].plot(some["tokens"], per_right["accuracy"], **look)
        style.interval(axes[1], some["tokens"], per_right["high"], per_right["low"], look["color"])
    for ax, heading in zip(axes, ("1,000 questions", "1,000 right answers"), strict=True):
        _length_axis(ax, costs["tokens"])
        ax.set_yscale("log")
        style.heading(ax, heading)
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        style.in_dollars(ax.yaxis)
    axes[0].legend(loc="upper left", frameon=False)
    first, last = costs.iloc[0], costs.iloc[-1]
    growth = last["uncached"] / first["uncached"]
    title = f"Uncached, a question costs {growth:.0f}× as much in the longest prompt"
    if first["accuracy"] > 0 and last["accuracy"] > 0:
        title += f", and a right answer {growth * first['accuracy'] / last['accuracy']:.0f}×"
    caption = (
        f"Calculated: {priced_as} prices on the reported tokens, with ten questions a document and 12-token "
        f"replies. {style.origin(costs)}, cut-off replies scored. Bars are {_INTERVALS}"
    )
    return style.finish(made, title, caption)


def remedy_figure(points: pd.DataFrame, primary: str, priced_as: str) -> Figure:
    """Accuracy against dollars. `points` is as for `dollars_figure`, with a row for each task and context."""
    tasks = points["task"].unique()
    made, _ = style.figure(len(tasks), size=(7 + len(tasks), 4.2), sharex=True, sharey=True)
    for ax, task in zip(made.axes, tasks, strict=True):
        for index, (_, point) in enumerate(points[points["task"] == task].iterrows()):
            look, usd = style.line_style(index), 1_000 * point["uncached"]
            look |= {"linestyle": "none", "markersize": 9 - 1.5 * index}  # Equal results stay visible.
            ax.plot(usd, point["accuracy"], label=point["context"], **look)
            style.interval(ax, usd, point["low"], point["high"], look["color"])
            if not index:
                cached = 1_000 * point["cached"]
                ax.plot(cached, point["accuracy"], label="the same, cached", fillstyle="none", **look)
        ax.set(xscale="log", xlabel="cost of 1,000 questions", ylim=(-0.03, 1.03), ylabel="answers right")
        style.heading(ax, task)
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        style.in_dollars(ax.xaxis)
        style.in_percent(ax.yaxis)
        ax.label_outer()
    made.axes[0].legend()
    whole, *_, searched = (point for _, point in points[points["task"] == primary].iterrows())
    title = (
        f"On the “{primary}” task, {searched['context']} score {percent(searched['accuracy'])} against the "
        f"whole document's {percent(whole['accuracy'])}, for "
        f"{searched['uncached'] / whole['uncached']:.0%} of its uncached price"
    )
    caption = (
        f"{style.origin(points)}; {span(points['n'])} finished replies a point. Bars are {_INTERVALS}. "
        f"Dollars are calculated: {priced_as} prices on the reported tokens, with 12-token replies"
    )
    return style.finish(made, title, caption)


def published_figure(study: Study, scores: pd.DataFrame) -> Figure:
    """Other people's trials, and other people's scores, each in a panel since the tasks differ."""
    made, (left, right) = style.figure(2, size=(10, 4.4), sharey=True)
    points = accuracy(
        study.rows[study.rows["model"] != "claude-sonnet-3.7"], ["model", "thinking", "quartile"]
    )
    names = points["model"].str.removeprefix("claude-").str.replace("-", " ").str.capitalize()
    points["name"] = names + np.where(points["thinking"], ", thinking", "")
    scores = scores.assign(name=scores["model"].str.removeprefix("Claude "), accuracy=scores["score"] / 100)
    panels = {"Rebuild a file from its history": points, "Tell eight look-alikes apart": scores}
    for ax, (heading, table) in zip((left, right), panels.items(), strict=True):
        for index, (name, curve) in enumerate(table.groupby("name", sort=False), start=1):
            look = style.line_style(index)
            ax.plot(curve["tokens"], curve["accuracy"], label=name, **look)
            if "low" in curve:
                style.interval(ax, curve["tokens"], curve["low"], curve["high"], look["color"], shape="band")
        _accuracy_axes(ax, table["tokens"])
        style.heading(ax, heading)
        style.name_lines(ax)
    right.set_ylabel("match score")
    caption = (
        f"Published. Left: {study.credit}; the Claude 4 models, 50 files a point, with 95% intervals. Right: "
        "GDM-MRCR v2 by Context Arena (Dillon Uzar), read second-hand, at the top of each length bin"
    )
    return style.finish(
        made, "On hard tasks most Claude models decline too, far inside their windows", caption
    )


def _accuracy_axes(ax: Axes, tokens: pd.Series) -> None:
    _length_axis(ax, tokens)
    ax.set(ylim=(-0.03, 1.03), ylabel="answers right")
    style.in_percent(ax.yaxis)


def _length_axis(ax: Axes, tokens: pd.Series) -> None:
    ax.set(xscale="log", xlabel="tokens in the prompt")
    is_narrow = tokens.max() < 40 * tokens.min()
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1, 3)))
    ax.minorticks_off()
    style.in_tokens(ax.xaxis)
