"""Accuracy and cost against tokens, for any sweep or session."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ctxlab.experiments.intervals import accuracy
from ctxlab.views import style
from ctxlab.views.text import dollars

_SAME_LENGTH = 1.25  # Trials count as one length until one is this many times as long as the shortest.


def plot(
    rows: pd.DataFrame | Iterable[Any],
    by: str | None = None,
    *,
    x: str | None = None,
    y: Literal["accuracy", "usd"] | None = None,
    cluster: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Figure:
    """Draw accuracy and cost against tokens, from the rows of a `sweep` or of `run_session`.

        ctxlab.plot(rows, by="task")                       # two panels, with a line for each task
        ctxlab.plot(rows, y="usd", ax=ax)                  # one panel, in a figure of your own
        ctxlab.plot(ctxlab.run_session(turns)).savefig("bill.png")

    A sweep gives the share of answers that were right, with 95% intervals, and the mean cost of a trial.
    Trials that failed or were cut off are left out of the accuracy, and the caption counts them.
    A session gives the cost of each request. It has no accuracy, since no model answered it.
    The source and the model are written in the image, so that they stay with it when it is pasted.

    by: a column, such as a label of the trials. Each of its values gets a line.
    x: the column that says which trials make one point. By default, those within 25% in length do.
    y: draw only "accuracy" or only "usd". On a single axes, a sweep shows its accuracy by default.
    cluster: the column that related trials share, such as their document. It widens the intervals.
    ax: one axes, or two for both panels. By default a new figure is made, and a notebook shows it.
    """
    rows = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows)
    is_sweep = "outcome" in rows
    needed = ["tokens", "source"] if is_sweep else ["context"]
    for column in (*needed, "usd", "model", by, x, cluster):
        if column is not None and column not in rows:
            raise ValueError(f"These rows have no column {column!r}. Give those of a sweep or a session.")
    measures = ["accuracy", "usd"] if is_sweep else ["usd"]
    if y is not None and y not in measures:
        raise ValueError(f"y must be {' or '.join(map(repr, measures))} for these rows, not {y!r}.")
    measures = [y] if y else measures

    if is_sweep:
        points, (title, caption) = _points(rows, by, x, cluster), _about_sweep(rows, measures)
    else:
        points = rows.assign(tokens=rows["context"])
        title = f"{len(rows):,} requests cost {dollars(rows['usd'].sum())}"
        caption = style.origin(rows if "source" in rows else rows.assign(source="simulated"))

    if ax is None:
        made, _ = style.figure(len(measures))
        axes = made.axes
    else:
        axes = [ax] if isinstance(ax, Axes) else list(ax)
    for panel, measure in zip(axes, measures, strict=False):
        _draw(panel, points, by, measure, is_sweep)
    if ax is None:
        return style.finish(made, title, caption)
    style.caption_axes(axes[0], caption)
    return cast(Figure, axes[0].get_figure(root=True))


def _points(rows: pd.DataFrame, by: str | None, x: str | None, cluster: str | None) -> pd.DataFrame:
    answered = rows.dropna(subset="tokens").reset_index(drop=True)
    if answered.empty:
        raise ValueError(f"Every trial failed, so there is nothing to draw: {rows['error'].iloc[0]}")
    answered["_point"] = answered[x] if x else answered["tokens"].map(_lengths(answered["tokens"]))
    keys = [by, "_point"] if by else ["_point"]
    usd = answered.groupby(keys, sort=False, dropna=False, observed=True)["usd"].mean()
    return accuracy(answered, keys, cluster).assign(usd=usd.to_numpy())


def _lengths(tokens: Iterable[float]) -> dict[float, float]:
    """For each length, the shortest of those that make one point with it."""
    shortest, groups = -1.0, {}
    for length in sorted(set(tokens)):
        if length > shortest * _SAME_LENGTH:
            shortest = length
        groups[length] = shortest
    return groups


def _about_sweep(rows: pd.DataFrame, measures: list[str]) -> tuple[str, str]:
    names = " and ".join("cost" if measure == "usd" else measure for measure in measures)
    caption = f"{style.origin(rows)}; {len(rows):,} trials"
    if unscored := len(rows) - int(accuracy(rows, "source")["n"].sum()):
        caption += f", of which {unscored:,} failed, were refused or were cut off"
    if "accuracy" in measures:
        caption += "; bars are 95% Wilson intervals"
    return f"{names.capitalize()} against the length of the prompt", caption


def _draw(ax: Axes, points: pd.DataFrame, by: str | None, measure: str, is_sweep: bool) -> None:
    lines = points.groupby(by, sort=False, dropna=False, observed=True) if by else [("", points)]
    handles, names = [], []
    for index, (name, line) in enumerate(lines, 0 if by else 1):
        look = style.line_style(index)
        if not is_sweep:  # A session that is cleared or compacted goes back to a length it has had.
            look["linestyle"] = "none"
        ordered = line.sort_values("tokens")
        handles += ax.plot(ordered["tokens"], ordered[measure], **look)
        names.append(str(name))
        if measure == "accuracy":
            style.interval(ax, ordered["tokens"], ordered["low"], ordered["high"], look["color"])
    if is_sweep and points["tokens"].max() > 4 * points["tokens"].min():
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.set_xlabel("tokens in the prompt")
    style.in_tokens(ax.xaxis)
    if measure == "accuracy":
        ax.set(ylim=(-0.03, 1.03), ylabel="answers right")
        style.in_percent(ax.yaxis)
    else:
        ax.set(
            ylim=(0, 1.08 * points["usd"].max() or 1),
            ylabel=f"cost of a {'trial' if is_sweep else 'request'}",
        )
        style.in_dollars(ax.yaxis)
        if not points["usd"].any():
            ax.text(0.5, 0.5, "This model costs nothing", ha="center", transform=ax.transAxes)
    if by:
        for label in ax.legend(handles, names, frameon=False).get_texts():
            label.set_parse_math(False)
