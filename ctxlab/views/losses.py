"""The figures of `tradeoff`: dollars against lost calls, and losses against turn."""

from collections.abc import Sequence
from itertools import count
from typing import Any, Literal

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter

from ctxlab.views import style
from ctxlab.views.text import dollars

LOST = "tool calls that lose a value"
MOST_BANDS = 4  # More would hide each other.
LINEAR_TURNS = 150
SIZE = (9.5, 4.6)


def best(rows: pd.DataFrame) -> pd.Series:
    """Whether each policy is among the best: no other beats it on dollars or losses and matches the other."""
    usd, lost = rows["usd"].round(6).to_numpy(), rows["lost_share"].to_numpy()
    beaten = [
        ((usd <= u) & (lost <= s) & ((usd < u) | (lost < s))).any() for u, s in zip(usd, lost, strict=True)
    ]
    return ~pd.Series(beaten, index=rows.index)


def dollars_against_losses(rows: pd.DataFrame, ax: Axes) -> None:
    """`rows` has `policy`, `usd`, `lost_share`, `low` and `high`, and may have `usd_low` and `usd_high`."""
    front = rows[best(rows)].sort_values("lost_share")
    ax.plot(front["lost_share"], front["usd"], color=style.GREY, linewidth=0.8, linestyle=":")
    ax.scatter(
        front["lost_share"], front["usd"], s=190, facecolors="none", edgecolors=style.BLACK, clip_on=False
    )
    for row, look in zip(rows.to_dict("records"), _looks(rows), strict=True):
        style.interval(ax, row["usd"], row["low"], row["high"], look["color"], shape="across")
        if pd.notna(row.get("usd_low")):
            style.interval(ax, row["lost_share"], row["usd_low"], row["usd_high"], look["color"])
        point: dict[str, Any] = look | {"linestyle": "none", "markersize": 7, "clip_on": False}
        ax.plot(row["lost_share"], row["usd"], label=str(row["policy"]), **point)
    ax.set(xlabel=LOST, ylabel="cost of the logged work", xlim=(0, max(rows["high"].max() * 1.05, 0.01)))
    ax.set_ylim(0, rows.filter(["usd", "usd_high"]).to_numpy(float, na_value=0).max() * 1.08 or 1)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    style.in_dollars(ax.yaxis)


def losses_against_turn(stretches: pd.DataFrame, ax: Axes) -> None:
    """`stretches` has `policy`, `first_turn`, `last_turn`, `lost_share`, `low` and `high`."""
    lines = stretches.groupby("policy", sort=False)
    shape: Literal["band", "bars"] = "band" if lines.ngroups <= MOST_BANDS else "bars"
    for (name, line), look in zip(lines, _looks(lines[["high"]].max()), strict=True):
        middle = (line["first_turn"] + line["last_turn"]) / 2
        ax.plot(middle, line["lost_share"], label=str(name), clip_on=False, **look)
        style.interval(ax, middle, line["low"], line["high"], look["color"], shape=shape)
    # The last turns of a few long sessions have wide intervals, which would flatten every line.
    top = min(stretches["high"].max() * 1.05, 2 * stretches["lost_share"].max() + 0.01)
    ax.set(xlabel="turn", ylabel=LOST, ylim=(0, max(top, 0.01)))
    if stretches["last_turn"].max() > LINEAR_TURNS:
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        style.in_tokens(ax.xaxis)
    else:
        ax.set_xlim(0, stretches["last_turn"].max())
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))


def _looks(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Grey is for keeping everything, which alone is sure to lose nothing."""
    others = count(1)
    return [style.line_style(next(others) if high else 0) for high in rows["high"]]


def panels(rows: pd.DataFrame, x: str | None) -> list[str]:
    """What to draw against, of "lost_share" and "turn"."""
    if rows["lost_share"].isna().any():
        raise ValueError(f"There are no losses to draw. {rows['note'].iloc[0] if 'note' in rows else ''}")
    possible = {"lost_share": rows["usd"].notna().all(), "turn": not by_turn(rows).empty}
    offered = [name for name, can in possible.items() if can]
    if not offered or x not in (None, *offered):
        raise ValueError(f"These rows can be drawn against {' or '.join(map(repr, offered)) or 'nothing'}.")
    return [x] if x else offered


def by_turn(rows: pd.DataFrame) -> pd.DataFrame:
    """The losses by turn that came with the rows of `tradeoff`, for the policies that they still have."""
    found = rows.attrs.get("by_turn", ())
    return pd.DataFrame([each for name in rows["policy"] for each in found if each["policy"] == name])


def draw(rows: pd.DataFrame, against: Sequence[str], axes: Sequence[Axes]) -> None:
    for name, ax in zip(against, axes, strict=False):
        if name == "turn":
            losses_against_turn(by_turn(rows), ax)
        else:
            dollars_against_losses(rows, ax)
    lines, names = axes[-1].get_lines()[-len(rows) :], list(map(str, rows["policy"]))
    legend = axes[-1].legend(lines, names, frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1))
    for label in legend.get_texts():
        label.set_parse_math(False)


def headline(rows: pd.DataFrame, against: Sequence[str]) -> str:
    if against[0] == "turn":
        worst = by_turn(rows).sort_values("lost_share").iloc[-1]
        if not worst["lost_share"]:
            return "No policy loses a value at any turn"
        turns = f"turns {worst['first_turn']:,} to {worst['last_turn']:,}"
        return f"Losses peak at {worst['lost_share']:.1%} of calls, under “{worst['policy']}” in {turns}"
    cheapest = rows.sort_values(["usd", "lost_share"]).iloc[0]
    lost = f"{cheapest['lost_share']:.1%} of calls" if cheapest["lost_share"] else "no call"
    usd = dollars(cheapest["usd"])
    return f"The cheapest policy, “{cheapest['policy']}”, costs {usd} and takes a value from {lost}"


def caption(rows: pd.DataFrame, against: Sequence[str]) -> str:
    ring = " A ring marks a policy that no other beats on both." if "lost_share" in against else ""
    over = " over sessions" if "sessions" in rows and rows["sessions"].iloc[0] > 1 else ""
    return (
        f"{style.origin(rows)}. {rows['calls'].iloc[0]:,} calls replayed: dependence on the context, not "
        f"accuracy. 95% intervals{over}. Dollars leave out fetching again.{ring} "
        f"{rows.attrs.get('credit', '')}"
    ).strip()
