"""One way to draw any result: an experiment's accuracy and cost, or a session's bill."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctxlab.views import curves, losses, style
from ctxlab.views.comparison import at_prices, is_probe, usual_cluster
from ctxlab.views.text import dollars

MOST_PANELS = 6


def plot(
    rows: pd.DataFrame | Iterable[Any],
    by: str | Sequence[str] | None = None,
    *,
    x: str | None = None,
    y: Literal["accuracy", "usd"] | None = None,
    panels: str | None = None,
    cluster: str | None = None,
    priced_as: str | None = None,
    title: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Figure:
    """Draw the rows of `evaluate`, `sweep`, `probe`, `tradeoff` or `run_session`.

        ctxlab.plot(rows)                                  # each arm's accuracy and cost
        ctxlab.plot(rows, by="arm", x="size")              # a line for each arm, against a column
        ctxlab.plot(rows, by="filler", panels="task")      # against tokens, with a panel for each task
        ctxlab.plot(ctxlab.run_session(turns)).savefig("bill.png")

    An experiment gives the share of answers that were right, with 95% intervals, and the mean cost of a
    trial if it cost anything. Trials that failed or were cut off are left out, and the caption counts them.
    A `probe` gives accuracy against turn, and against the session's dollars. A session gives the cost of
    each request, with a ring where its policy made an edit. The source and the model are in the image.
    A `tradeoff` gives dollars against lost calls, and losses against turn; `x` picks one of the two.

    by: a column, or a list of them. Each value gets a line. By default, each policy or else each model does.
    x: the column to draw against. By default the arms, or the prompt's tokens if the arms are numbers that
        change its length. In a sweep, trials within 25% in length make one point. Arms are never pooled.
    y: draw only "accuracy" or only "usd". Panels and a single axes show the accuracy by default.
    panels: a column. Each of its values gets a panel, on the same scales.
    cluster: the column that related trials share, such as their document. It widens the intervals.
    priced_as: a model whose uncached prices to put on the reported tokens, as for a free model's rows.
    title: by default, the largest difference in the figure.
    ax: one axes, or one for each panel. What they hold stays, so plot again to compare, and set any title
        first. By default a new figure is made, and a notebook shows it.
    """
    rows = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows)
    if rows.empty:
        raise ValueError("There are no rows to draw.")
    if "lost_share" in rows:
        if by or y or panels or cluster or priced_as:
            raise ValueError('The rows of `tradeoff` take only x ("lost_share" or "turn"), title and ax.')
        return _plot_losses(rows, x, title, ax)
    is_experiment = "outcome" in rows
    if not is_experiment and (x or cluster or panels or priced_as):
        raise ValueError(
            "x, panels, cluster and priced_as are for the trials of a sweep. "
            "A session has a point for each request."
        )
    keys = [by] if isinstance(by, str) else list(by or ())
    for column in (
        *(["source"] if is_experiment else ["context", "usd"]),
        "model",
        *keys,
        x,
        panels,
        cluster,
    ):
        if column is not None and column not in rows:
            raise ValueError(
                f"There is no column {column!r} among {', '.join(map(str, rows))}. "
                "Give the rows that `evaluate`, `sweep` or `run_session` returned."
            )
    rows = at_prices(rows, priced_as)
    measures = [name for name, column in (("accuracy", "outcome"), ("usd", "usd")) if column in rows]
    if y is not None and y not in measures:
        raise ValueError(f"y must be {' or '.join(map(repr, measures))} for these rows, not {y!r}.")

    if not is_experiment:
        made, axes = _axes(ax, 1)
        _draw_session(axes[0], rows, keys)
        total = f"{len(rows):,} requests cost {dollars(rows['usd'].sum())}"
        # With `by` the lines may be alternatives, whose sum means nothing.
        point, caption = "Cost against the length of the prompt" if keys else total, _about_session(rows)
    else:
        cluster = cluster or usual_cluster(rows)
        shown = _panels(rows, keys, x, y, panels, cluster)
        made, axes = _axes(ax, len(shown), curves.size(shown), share=bool(panels))
        curves.draw(axes, shown)
        point, caption = curves.headline(shown), curves.caption(rows, shown, cluster, priced_as)
    return _finish(made, axes if ax is not None else [], title or point, caption)


def _plot_losses(rows: pd.DataFrame, x: str | None, title: str | None, ax: Any) -> Figure:
    against = losses.panels(rows, x)
    made, axes = _axes(ax, len(against), losses.SIZE)
    losses.draw(rows, against, axes)
    title = title or losses.headline(rows, against)
    return _finish(made, axes if ax is not None else [], title, losses.caption(rows, against))


def _finish(made: Figure, callers_axes: list[Axes], title: str, caption: str) -> Figure:
    for ax in callers_axes:
        _add_caption(ax, caption)
    return made if callers_axes else style.finish(made, title, caption)


def _panels(
    rows: pd.DataFrame, by: list[str], x: str | None, y: str | None, panels: str | None, cluster: str | None
) -> list[curves.Panel]:
    is_by_turn = is_probe(rows) and "turn" in rows
    if is_by_turn:
        by = by or ["policy"]
    elif "arm" in rows and "arm" not in (*by, x) and not (x in (None, "tokens") and _arms_are_lengths(rows)):
        by, x = ([*by, "arm"], x) if x else (by, "arm")
    against = x or ("turn" if is_by_turn else "tokens")
    if against not in rows:
        raise ValueError(f"These rows have no token counts, so name x: one of {', '.join(map(str, rows))}.")
    if panels:
        parts = list(rows.groupby(panels, sort=False, dropna=False, observed=True))
        if len(parts) > MOST_PANELS:
            raise ValueError(
                f"{panels!r} has {len(parts):,} values, and a figure holds {MOST_PANELS} panels."
            )
        return [curves.panel(part, by, against, y or "accuracy", cluster, str(name)) for name, part in parts]
    if is_by_turn and not x and not y:
        priced = "session_usd" in rows and rows["session_usd"].any()
        return [
            curves.panel(rows, by, each, "accuracy", cluster)
            for each in ["turn", "session_usd"][: 1 + priced]
        ]
    measures = [y] if y else ["accuracy", "usd"][: 1 + ("usd" in rows and bool(rows["usd"].any()))]
    return [curves.panel(rows, by, against, measure, cluster) for measure in measures]


def _arms_are_lengths(rows: pd.DataFrame) -> bool:
    """Numbered arms may also be budgets or rounds, whose prompts are all about as long."""
    if "tokens" not in rows or not curves.is_number(rows["arm"]):
        return False
    means = rows.groupby("arm")["tokens"].mean()
    return len(means) == 1 or bool(means.max() > curves.SAME_LENGTH * means.min())


def _axes(
    given: Any, count: int, size: tuple[float, float] = (8.5, 4.2), share: bool = False
) -> tuple[Figure, list[Axes]]:
    if given is None:
        made, _ = style.figure(count, size=size, sharex=share, sharey=share)
        return made, made.axes
    axes = list(np.ravel(given))
    if not axes or not all(isinstance(each, Axes) for each in axes):
        raise ValueError(f"ax takes one matplotlib axes, or one for each panel, not {given!r}.")
    return cast(Figure, axes[0].get_figure(root=True)), axes[:count]


def _add_caption(ax: Axes, caption: str) -> None:
    """Put the caption over a caller's axes, keeping any title and the origin of what was drawn before."""
    earlier = " ".join(ax.get_title("left").split()).partition(" ctxlab, facts")[0]
    if caption not in earlier:
        style.caption_axes(ax, f"{earlier.rstrip('.')}. {caption}" if earlier else caption)
    if title := ax.get_title().rstrip():  # Both stand on one line, so lift theirs clear.
        ax.title.set_text(title + "\n" * len(ax.get_title("left").splitlines()))


def _draw_session(ax: Axes, rows: pd.DataFrame, by: list[str]) -> None:
    lines = (
        rows.groupby(by, sort=False, dropna=False, observed=True) if by else [(rows["model"].unique(), rows)]
    )
    for index, (values, line) in enumerate(lines, len(ax.lines) + (not by)):  # Grey is for a baseline.
        # No line, since a session that is cleared or compacted goes back to a length it has had.
        look: dict[str, Any] = style.line_style(index) | {"linestyle": "none"}
        edits = _edited(line)
        ax.scatter(edits["context"], edits["usd"], s=120, facecolors="none", edgecolors=look["color"])
        name = f"{', '.join(map(str, values))}: {dollars(line['usd'].sum())}"
        ax.plot(line["context"], line["usd"], label=name, **look)
    ax.set_xlabel("tokens in the prompt")
    style.in_tokens(ax.xaxis)
    curves.cost_axis(ax, "cost of a request")
    if by or len(ax.lines) > 1:
        style.legend(ax)


def _about_session(rows: pd.DataFrame) -> str:
    caption = style.origin(rows if "source" in rows else rows.assign(source="simulated"))
    if not _edited(rows).empty:
        caption += "; a ring marks an edit by the policy"
    if "fits" in rows and (too_long := int(rows["fits"].eq(False).sum())):
        caption += f"; the API would refuse {too_long:,} of these requests as too long"
    return caption


def _edited(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["edit"].fillna("") != ""] if "edit" in rows else rows[:0]
