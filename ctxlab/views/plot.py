"""Accuracy and cost against tokens, for any sweep or session."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ctxlab.experiments.intervals import accuracy
from ctxlab.views import style
from ctxlab.views.text import dollars

_SAME_LENGTH = 1.25  # Trials count as one length until one is this many times as long as the shortest.
_FREE = "This model costs nothing"


def plot(
    rows: pd.DataFrame | Iterable[Any],
    by: str | Sequence[str] | None = None,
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
    A session gives the cost of each request, with a ring where its policy made an edit. It has no accuracy,
    since no model answered it. The source and the model are written in the image, so that they stay with it.

    by: a column, such as a label of the trials, or a list of them. Each value gets a line. By default, each
        model of a sweep does.
    x: the column that says which trials make one point. By default, those within 25% in length do.
    y: draw only "accuracy" or only "usd". On a single axes, a sweep shows its accuracy by default.
    cluster: the column that related trials share, such as their document. It widens the intervals.
    ax: one axes, or two for both panels. What they hold stays, so plot again to compare, and set any title
        first. By default a new figure is made, and a notebook shows it.
    """
    rows = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows)
    if rows.empty:
        raise ValueError("There are no rows to draw.")
    is_sweep = "outcome" in rows
    if not is_sweep and (x or cluster):
        raise ValueError("x and cluster group the trials of a sweep. A session has a point for each request.")
    keys = [by] if isinstance(by, str) else list(by or ())
    needed = ["tokens", "source"] if is_sweep else ["context", "usd"]
    for column in (*needed, "model", *keys, x, cluster):
        if column is not None and column not in rows:
            raise ValueError(
                f"There is no column {column!r} among {', '.join(map(str, rows))}. "
                "Give the rows that `sweep` or `run_session` returned."
            )
    measures = [name for name, column in (("accuracy", "outcome"), ("usd", "usd")) if column in rows]
    if y is not None and y not in measures:
        raise ValueError(f"y must be {' or '.join(map(repr, measures))} for these rows, not {y!r}.")
    measures = [y] if y else measures

    if is_sweep:
        points, caption = _points(rows, keys or ["model"], x, cluster), _about_sweep(rows, measures, cluster)
    else:
        points, caption = rows.assign(tokens=rows["context"]), _about_session(rows)
    lines = _lines(points, keys or (["model"] if is_sweep else []), with_total=not is_sweep)
    names = " and ".join("cost" if measure == "usd" else measure for measure in measures)
    title = f"{names.capitalize()} against the length of the prompt"
    if not is_sweep and not keys:  # With `by` the lines may be alternatives, whose sum means nothing.
        title = f"{len(rows):,} requests cost {dollars(rows['usd'].sum())}"

    if ax is None:
        made, _ = style.figure(len(measures))
        axes = made.axes
    else:
        axes = list(np.ravel(cast(Any, ax)))
        if not axes or not all(isinstance(panel, Axes) for panel in axes):
            raise ValueError(f"ax takes one matplotlib axes, or two for both panels, not {ax!r}.")
    for panel, measure in zip(axes, measures, strict=False):
        _draw(panel, lines, measure, is_sweep, named=bool(keys))
        if ax is not None:
            _sign(panel, caption)
    return style.finish(made, title, caption) if ax is None else cast(Figure, axes[0].get_figure(root=True))


def _points(rows: pd.DataFrame, by: list[str], x: str | None, cluster: str | None) -> pd.DataFrame:
    answered = rows.dropna(subset="tokens").reset_index(drop=True)
    if answered.empty:
        raise ValueError(f"Every trial failed, so there is nothing to draw: {rows['error'].iloc[0]}")
    answered["_point"] = answered[x] if x else answered["tokens"].map(_lengths(answered["tokens"]))
    keys = [*by, "_point"]
    points = accuracy(answered, keys, cluster)
    if "usd" in rows:  # Published trials have no price.
        usd = answered.groupby(keys, sort=False, dropna=False, observed=True)["usd"].mean()
        points["usd"] = usd.to_numpy()
    return points


def _lengths(tokens: Iterable[float]) -> dict[float, float]:
    """For each length, the shortest of those that make one point with it."""
    shortest, groups = -1.0, {}
    for length in sorted(set(tokens)):
        if length > shortest * _SAME_LENGTH:
            shortest = length
        groups[length] = shortest
    return groups


def _lines(points: pd.DataFrame, by: list[str], with_total: bool) -> list[tuple[str, pd.DataFrame]]:
    """Each line's name and points."""
    everything = [(points["model"].unique(), points)]
    lines = []
    for values, line in points.groupby(by, sort=False, dropna=False, observed=True) if by else everything:
        total = f": {dollars(line['usd'].sum())}" if with_total else ""
        lines.append((", ".join(map(str, values)) + total, line.sort_values("tokens")))
    return lines


def _about_sweep(rows: pd.DataFrame, measures: list[str], cluster: str | None) -> str:
    caption = f"{style.origin(rows)}; {len(rows):,} trials"
    if unscored := len(rows) - int(accuracy(rows, "source")["n"].sum()):
        caption += f", of which {unscored:,} failed, were refused or were cut off"
    if "accuracy" in measures:
        caption += "; bars are 95% Wilson intervals" + (f", clustered by {cluster}" if cluster else "")
    return caption


def _about_session(rows: pd.DataFrame) -> str:
    caption = style.origin(rows if "source" in rows else rows.assign(source="simulated"))
    if not _edited(rows).empty:
        caption += "; a ring marks an edit by the policy"
    if "fits" in rows and (too_long := int(rows["fits"].eq(False).sum())):
        caption += f"; the API would refuse {too_long:,} of these requests as too long"
    return caption


def _edited(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["edit"].fillna("") != ""] if "edit" in rows else rows[:0]


def _sign(ax: Axes, caption: str) -> None:
    """Put the caption over a caller's axes, keeping any title and the origin of what was drawn before."""
    earlier = " ".join(ax.get_title("left").split()).partition(" ctxlab, facts")[0]
    if caption not in earlier:
        style.caption_axes(ax, f"{earlier.rstrip('.')}. {caption}" if earlier else caption)
    if title := ax.get_title().rstrip():  # Both stand on one line, so lift theirs clear.
        ax.title.set_text(title + "\n" * len(ax.get_title("left").splitlines()))


def _draw(ax: Axes, lines: list[tuple[str, pd.DataFrame]], measure: str, is_sweep: bool, named: bool) -> None:
    handles, names = ax.get_legend_handles_labels()
    first = len(ax.lines) + (not named)  # Grey is for the baseline of a comparison.
    for index, (name, line) in enumerate(lines, first):
        look = style.line_style(index)
        if not is_sweep:  # A session that is cleared or compacted goes back to a length it has had.
            look["linestyle"] = "none"
            edits = _edited(line)
            ax.scatter(edits["tokens"], edits["usd"], s=120, facecolors="none", edgecolors=look["color"])
        handles += ax.plot(line["tokens"], line[measure], label=name, **look)
        names.append(name)
        if measure == "accuracy":
            style.interval(ax, line["tokens"], line["low"], line["high"], look["color"])
    if is_sweep and 0 < 4 * ax.dataLim.x0 < ax.dataLim.x1:
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.set_xlabel("tokens in the prompt")
    style.in_tokens(ax.xaxis)
    if measure == "accuracy":
        ax.set(ylim=(-0.03, 1.03), ylabel="answers right")
        style.in_percent(ax.yaxis)
    else:
        dearest = ax.dataLim.y1
        ax.set(ylim=(0, 1.08 * dearest or 1), ylabel=f"cost of a {'trial' if is_sweep else 'request'}")
        style.in_dollars(ax.yaxis)
        for note in [text for text in ax.texts if text.get_text() == _FREE]:
            note.remove()
        if not dearest:
            ax.text(0.5, 0.5, _FREE, ha="center", transform=ax.transAxes)
    if named or len(handles) > 1:
        for label in ax.legend(handles, names, frameon=False).get_texts():
            label.set_parse_math(False)
