"""The panels of an experiment's figure: its points, how they are drawn, and what they show."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from ctxlab.experiments.intervals import accuracy
from ctxlab.experiments.scoring import SCORED
from ctxlab.views import style
from ctxlab.views.text import dollars

SAME_LENGTH = 1.25  # Trials count as one length until one is this many times as long as the shortest.
MOST_TICKS = 8
_FREE = "This model costs nothing"
_AXIS_NAMES = {"tokens": "tokens in the prompt", "session_usd": "cost of the session so far"}


class Panel(NamedTuple):
    lines: dict[str, pd.DataFrame]  # By name. Each has a row a point: `x`, `accuracy`, `low`, `high`, `usd`.
    x: str
    measure: str
    is_named: bool  # Whether the lines are conditions to compare, and not only the model's name.
    heading: str = ""

    @property
    def categories(self) -> list[Any]:
        """The values of x, if they are names and not numbers."""
        values = pd.concat(self.lines.values())["x"]
        return [] if is_number(values) else values.unique().tolist()


def is_number(values: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)


def panel(
    rows: pd.DataFrame, by: list[str], x: str, measure: str, cluster: str | None, heading: str = ""
) -> Panel:
    answered = rows[rows["outcome"] != "error"].dropna(subset=x).reset_index(drop=True)
    if answered.empty:
        raise ValueError(f"Every trial failed, so there is nothing to draw: {rows.iloc[0].get('error', '')}")
    point = answered[x]
    if x == "tokens":
        point = answered["arm"] if "arm" in rows and "arm" not in by else point.map(_lengths(point))
    elif x == "session_usd":  # One point for each policy: where every conversation ends up.
        answered = answered[answered["turn"] == answered.groupby("conversation")["turn"].transform("max")]
        point = pd.Series(0, answered.index)
    keys = by or ["model"]
    answered = answered.assign(_point=point)
    groups = answered.groupby([*keys, "_point"], sort=False, dropna=False, observed=True)
    points = accuracy(answered, [*keys, "_point"], cluster)
    points["x"] = groups[x].mean().to_numpy() if x in _AXIS_NAMES else points["_point"]
    if "usd" in rows:  # Published trials have no price.
        points["usd"] = groups["usd"].mean().to_numpy()
    if pd.api.types.is_numeric_dtype(points["x"]):
        points = points.sort_values("x", kind="stable")
    lines = dict(list(points.groupby(keys, sort=False, dropna=False, observed=True)))
    in_order = answered[keys].drop_duplicates().itertuples(index=False, name=None)
    named = {", ".join(map(str, key)): lines[key] for key in in_order if key in lines}
    return Panel(named, x, measure, bool(by), heading)


def _lengths(tokens: Iterable[float]) -> dict[float, float]:
    """For each length, the shortest of those that make one point with it."""
    shortest, groups = -1.0, {}
    for length in sorted(set(tokens)):
        if length > shortest * SAME_LENGTH:
            shortest = length
        groups[length] = shortest
    return groups


def size(panels: Sequence[Panel]) -> tuple[float, float]:
    bars = max(len(each.categories) * len(each.lines) for each in panels)
    return 8.5, min(1.7 + (0.4 if bars < 8 else 0.27) * bars, 12) if bars else 4.2


def draw(axes: Sequence[Axes], panels: Sequence[Panel]) -> None:
    """A line keeps its look in every panel. Grey is for the baseline of a comparison."""
    names = list(dict.fromkeys(name for each in panels for name in each.lines))
    first = len(axes[0].lines) + (not panels[0].is_named)
    looks = {name: style.line_style(index) for index, name in enumerate(names, first)}
    for ax, each in zip(axes, panels, strict=False):
        (_draw_bars if each.categories else _draw_lines)(ax, each, looks)
        if each.heading:
            style.heading(ax, each.heading)
            ax.label_outer()
        elif each.categories and ax is not axes[0]:
            ax.tick_params(labelleft=False)
    if panels[0].is_named or len(names) > 1 or first > 1:
        style.legend(axes[0])


def _draw_lines(ax: Axes, shown: Panel, looks: dict[str, Any]) -> None:
    for name, line in shown.lines.items():
        ax.plot(line["x"], line[shown.measure], label=name, **looks[name])
        if shown.measure == "accuracy":
            style.interval(ax, line["x"], line["low"], line["high"], looks[name]["color"])
    ax.set_xlabel(_AXIS_NAMES.get(shown.x, shown.x), parse_math=False)
    values = sorted({value for line in shown.lines.values() for value in line["x"]})
    if shown.x == "session_usd":
        ax.set_xlim(0, 1.1 * values[-1])
        ax.locator_params(axis="x", nbins=5)
        style.in_dollars(ax.xaxis)
    else:
        if 0 < (4 if shown.x == "tokens" else 10) * ax.dataLim.x0 < ax.dataLim.x1:
            ax.set_xscale("log")
            ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        if shown.x != "tokens" and len(values) <= MOST_TICKS:
            ax.set_xticks(values)
        style.in_tokens(ax.xaxis)
    if shown.measure == "accuracy":
        ax.set(ylim=(-0.03, 1.03), ylabel="answers right")
        style.in_percent(ax.yaxis)
    else:
        cost_axis(ax, "cost per case")


def cost_axis(ax: Axes, words: str) -> None:
    highest = ax.dataLim.y1
    ax.set(ylim=(0, 1.08 * highest or 1), ylabel=words)
    style.in_dollars(ax.yaxis)
    for note in [text for text in ax.texts if text.get_text() == _FREE]:
        note.remove()
    if not highest:
        ax.text(0.5, 0.5, _FREE, ha="center", transform=ax.transAxes)


def _draw_bars(ax: Axes, shown: Panel, looks: dict[str, Any]) -> None:
    categories, height = shown.categories, 0.7 / len(shown.lines)
    for number, (name, line) in enumerate(shown.lines.items()):
        places = np.array([categories.index(value) for value in line["x"]]) - 0.35 + height * (number + 0.5)
        alone = [style.SKY if place else style.GREY for place in places.round()]
        colour = looks[name]["color"] if len(looks) > 1 else alone
        ax.barh(places, line[shown.measure], height, color=colour, alpha=0.8, label=name)
        if shown.measure == "accuracy":
            style.interval(ax, places, line["low"], line["high"], style.BLACK, shape="across")
            for place in places[line["accuracy"] == 0]:  # An empty bar would look like a missing one.
                ax.annotate("0%", (0, place), (3, 2), textcoords="offset points", fontsize=8)
    ax.set_yticks(range(len(categories)), map(str, categories), parse_math=False)
    ax.set_ylim(len(categories) - 0.5, -0.5)
    ax.grid(axis="y", visible=False)
    ax.locator_params(axis="x", nbins=5)
    if shown.measure == "accuracy":
        ax.set(xlim=(0, 1.1), xticks=[0, 0.25, 0.5, 0.75, 1], xlabel="answers right")
        style.in_percent(ax.xaxis)
    else:
        ax.set(xlim=(0, None), xlabel="cost per case")
        style.in_dollars(ax.xaxis)


def headline(panels: Sequence[Panel]) -> str:
    """The largest difference that the figure shows, as a sentence."""
    measure, found = panels[0].measure, []
    word = "accuracy" if measure == "accuracy" else "the cost per case"

    def amount(point: Any) -> str:
        return f"{point[measure]:.0%}" if measure == "accuracy" else dollars(point[measure])

    for each in (each for each in panels if (each.x, each.measure) == (panels[0].x, measure)):
        for name, line in each.lines.items():
            if len(line := line.dropna(subset=measure)) > 1:
                a, b = line.iloc[0], line.iloc[-1]
                if each.categories:  # The baseline, and whatever differs from it most.
                    b = line.iloc[1 + int((line[measure][1:] - a[measure]).abs().argmax())]
                about = ", ".join(filter(None, [each.heading, name * each.is_named]))
                words = f"{word} goes from {amount(a)} {_at(each, a)} to {amount(b)} {_at(each, b)}"
                found.append((abs(b[measure] - a[measure]), f"{about}: {words}" if about else words))
    sentence = max(found, key=lambda pair: pair[0])[1] if found else f"{word}, by {panels[0].x}"
    return sentence[0].upper() + sentence[1:]


def _at(shown: Panel, point: Any) -> str:
    if shown.categories:
        return f"({point['x']})"
    if shown.x == "tokens":
        return f"at {point['x']:,.0f} tokens"
    return f"at {shown.x} {point['x']:,.12g}"


def caption(rows: pd.DataFrame, panels: Sequence[Panel], cluster: str | None, priced_as: str | None) -> str:
    words = f"{style.origin(rows)}; {len(rows):,} trials"
    if unscored := len(rows) - int(rows["outcome"].isin((*SCORED, True, False)).sum()):
        words += f", of which {unscored:,} not scored (failed, refused or cut off)"
    if any(each.measure == "accuracy" for each in panels):
        words += "; thin lines are 95% intervals" + (f", clustered by {cluster}" if cluster else "")
    if priced_as and any(each.measure == "usd" for each in panels):
        words += f"; dollars are calculated at {priced_as}'s prices, with no cache"
    if any(each.x == "session_usd" for each in panels):
        models = ", ".join(sorted(set(rows["session_model"].dropna())))
        words += f"; the dollars, at each conversation's last turn asked, are calculated for {models}"
    return words
