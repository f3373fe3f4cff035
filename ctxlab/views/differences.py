"""The rows of `ctxlab.paired`, in words and as a figure."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from ctxlab.views import style


def difference(row: Any, items: str = "questions") -> str:
    """One row in words, such as "45 points lower (95% interval 30 to 60; 80 questions)".

    An interval that holds zero is told as a null result, with the largest effects that it allows.
    """
    if not row["n"]:
        return f"not comparable: no {items} were scored in both"
    count = f"{int(row['n']):,} {items.removesuffix('s') if row['n'] == 1 else items}"
    size, low, high = (abs(row[name]) * 100 for name in ("difference", "low", "high"))
    if row["low"] <= 0 <= row["high"]:
        ends = f"{low:.0f} points lower to {high:.0f} higher"
        if not (round(low) and round(high)):
            ends = f"no change to {max(low, high):.0f} points {'lower' if low > high else 'higher'}"
        measured = f"{round(row['difference'] * 100):+}".replace("-", "−") if round(size) else "0"
        return f"not clearly different (measured {measured}, but anything from {ends}; {count})"
    direction = "higher" if row["difference"] > 0 else "lower"
    return (
        f"{size:.0f} points {direction} (95% interval {min(low, high):.0f} to {max(low, high):.0f}; {count})"
    )


def difference_figure(table: pd.DataFrame, baseline: str, title: str = "") -> Figure:
    """A dot and a bar for each row, named by the first column, against a line at zero."""
    made, ax = style.figure(size=(8.5, 1.9 + 0.35 * len(table)))
    is_clear = (table["low"] > 0) | (table["high"] < 0)
    for place, (_, row) in enumerate(table.iterrows()):
        colour = style.BLUE if is_clear.iloc[place] else style.GREY
        style.interval(ax, place, row["low"], row["high"], colour, shape="across")
        ax.plot(
            row["difference"], place, "o", color=colour, fillstyle="full" if is_clear.iloc[place] else "none"
        )
    ax.axvline(0, color=style.BLACK, linewidth=1)
    names = [f"{name} (n = {n:,})" for name, n in zip(table.iloc[:, 0], table["n"], strict=True)]
    ax.set_yticks(range(len(table)), names, parse_math=False)
    ax.set_ylim(len(table) - 0.5, -0.5)
    ax.set_xlabel(f"points of accuracy, against {baseline}", parse_math=False)
    ax.xaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{share * 100:+g}" if share else "0"))
    ax.grid(axis="y", visible=False)
    title = title or f"Clearly different from {baseline}: {is_clear.sum()} of {len(table)}"
    caption = f"{style.origin(table)}; bars are paired 95% intervals, and a hollow dot's includes zero"
    return style.finish(made, title, caption)
