"""Lesson 04: tool search."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctxlab.accounting.usage import Usage, price
from ctxlab.course.exercise import Exercise
from ctxlab.experiments.tool_costs import CacheState, Task, break_even
from ctxlab.views import style

_CACHES = {"off": "dollars, no cache", "cold": "dollars, cold cache", "warm": "dollars, warm cache"}


def servers_figure(sizes: pd.DataFrame, model: str) -> Figure:
    sizes = sizes.sort_values("tokens")
    made, ax = style.figure(size=(8.5, 3.8))
    bars = ax.barh(sizes.index, sizes["tokens"], color=style.KIND_COLOURS["tools"])
    ax.bar_label(bars, [f"{row.tokens:,} in {row.tools} tools" for row in sizes.itertuples()], padding=4)
    ax.set(xlabel="tokens of definitions, in every request", xlim=(0, sizes["tokens"].max() * 1.25))
    ax.grid(axis="y", visible=False)
    style.in_tokens(ax.xaxis)
    title = (
        f"{len(sizes)} servers put {sizes['tokens'].sum():,} tokens in the window before the first message"
    )
    return style.finish(made, title, f"Calculated offline from public MCP servers' tool lists, for {model}")


def savings_figure(curves: pd.DataFrame, break_even: Mapping[str, int | None], caption: str) -> Figure:
    """`curves` has the columns of `tool_costs.compare`, and `cache`."""
    made, ax = style.figure()
    lines = {"definition tokens": curves[curves["cache"] == "off"].set_index("tools")["tokens_saved"]}
    lines |= {
        _CACHES[str(cache)]: part.set_index("tools")["usd_saved"]
        for cache, part in curves.groupby("cache", sort=False)
    }
    for number, (name, line) in enumerate(lines.items()):
        ax.plot(line, label=name, **style.line_style(number))
    for number, tools in enumerate(break_even.values(), start=1):
        if tools:
            ax.plot(tools, 0, "|", markersize=16, markeredgewidth=2, color=style.SERIES[number])
    ax.axhspan(-0.3, 0, color=style.RED, alpha=0.07, linewidth=0)
    ax.text(
        0.99,
        0.03,
        "search costs more; bars mark break-even",
        transform=ax.transAxes,
        ha="right",
        color=style.RED,
    )
    ax.set(ylim=(-0.3, 1), ylabel="saved by search")
    _by_size(ax, list(lines["definition tokens"].index))
    ax.legend(loc="upper left", frameon=False)
    return style.finish(made, "Search saves a smaller share of the bill than of the definitions", caption)


def accuracy_figure(table: pd.DataFrame, lines: str, measure: str, title: str) -> Figure:
    """Accuracy against size: a panel for each kind of distractor, a line for each value of `lines`."""
    made, _ = style.figure(table["distractors"].nunique(), sharex=True, sharey=True)
    axes = made.axes
    for ax, (kind, panel) in zip(axes, table.groupby("distractors"), strict=True):
        ax.axvspan(30, 50, color=style.GREY, alpha=0.12, linewidth=0)
        for number, (name, line) in enumerate(panel.groupby(lines, sort=False)):
            ax.plot(line["size"], line["accuracy"], label=name, clip_on=False, **style.line_style(number))
            ax.fill_between(
                line["size"], line["low"], line["high"], color=style.SERIES[number], alpha=0.15, lw=0
            )
        largest = panel["size"].max()
        short = f", run only up to {largest} tools" if largest < table["size"].max() else ""
        ax.set_title(f"{kind} distractors{short}", fontsize=10, pad=10)
        ax.set_ylim(0, 1)
        _by_size(ax, sorted(set(table["size"])))
    axes[0].set_ylabel(measure)
    axes[0].legend(loc="best", frameon=False)
    counts = " to ".join(map(str, sorted({table["n"].min(), table["n"].max()})))
    origin = "Calculated: BM25, no model" if set(table["source"]) == {"calculated"} else style.origin(table)
    notes = (
        f"{counts} model-labelled requests a point. Intervals: 95% Wilson, with requests clustered by tool"
    )
    return style.finish(made, title, f"{origin}. {notes}. The grey band is 30 to 50 tools")


def _by_size(ax: Axes, ticks: list[int]) -> None:
    ax.set(xscale="log", xlabel="tools in the catalogue")
    ax.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    ax.minorticks_off()
    style.in_percent(ax.yaxis)


_MODEL = "claude-sonnet-5-6"
_DEFINITIONS = 55_000


def _break_even(cache: CacheState, searches: int) -> int | None:
    return break_even(400, _MODEL, cache, Task(searches=searches))


idle_tools = Exercise(
    expected=lambda: price(Usage(cache_write_5m=_DEFINITIONS, cache_read=19 * _DEFINITIONS), _MODEL),
    hint="One request writes the definitions at $2.50 per million tokens, and the others read them at $0.10.",
    working="One write and 19 reads: 55,000 × ($2.50 + 19 × $0.10) / 1,000,000.",
    misses=lambda: {
        price(Usage(input=20 * _DEFINITIONS), _MODEL): "That is the price with no cache.",
        price(
            Usage(cache_read=20 * _DEFINITIONS), _MODEL
        ): "The cache starts cold: one request must write it.",
        price(
            Usage(cache_write_5m=_DEFINITIONS), _MODEL
        ): "That is the write. Reading is cheap, but not free.",
    },
)

many_searches = Exercise(
    expected=lambda: _break_even("warm", 8),
    hint="Call break_even with 400 tokens a tool, the warm cache and Task(searches=8).",
    working="Each search is a pass, and writes five definitions that the loaded agent only has to read.",
    misses=lambda: {
        _break_even("warm", 2): "That is for two searches. Pass a Task with eight.",
        _break_even(
            "cold", 8
        ): "That is a cold cache, where the loaded agent pays to write every definition.",
    },
)

two_measures = Exercise(
    expected=lambda: 0.8 * 0.9,
    hint="Give a share from 0 to 1. Both steps have to succeed.",
    working="The tool must be found and then picked: 0.8 × 0.9, which is below the 0.75 it replaced.",
    misses=lambda: {
        0.9: "That counts only the requests whose tool was found. The others cannot be answered.",
        0.8: "That is recall. The model still has to choose among the results.",
        72: "The right figure, but give it as a share from 0 to 1.",
    },
)
