"""Lesson 03: caching economics."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctxlab.accounting.usage import Usage, price
from ctxlab.course.exercise import Exercise
from ctxlab.views import style

_LOOK = {"uncached": (style.GREY, "-"), "5m": (style.ORANGE, "--"), "1h": (style.RED, "-.")}
_CLASSES = {
    "read": style.USAGE_COLOURS["cache_read"],
    "written": style.USAGE_COLOURS["cache_write_5m"],
    "uncached": style.USAGE_COLOURS["input"],
}


def _lines(ax: Axes, costs: pd.DataFrame) -> None:
    for name, (colour, dashes) in _LOOK.items():
        ax.plot(costs.index, costs[name], color=colour, linestyle=dashes)
    ax.set_ylim(bottom=0)


def _label(ax: Axes, costs: pd.DataFrame) -> None:
    style.label_lines(ax, {name: (costs.index[-1], costs[name].iloc[-1], _LOOK[name][0]) for name in _LOOK})


def cost_figure(by_prefix: pd.DataFrame, by_turns: pd.DataFrame, model: str) -> Figure:
    made, axes = style.figure(2, sharey=True)
    labels = ("tokens in the prefix (20 turns)", "turns (20,000-token prefix)")
    for ax, costs, label in zip(axes, (by_prefix, by_turns), labels, strict=True):
        _lines(ax, costs)
        ax.set(xlabel=label, ylim=(0, 1.05 * max(by_prefix.max().max(), by_turns.max().max())))
        _label(ax, costs)
    axes[0].set_ylabel("dollars per conversation")
    style.in_tokens(axes[0].xaxis)
    style.in_dollars(axes[0].yaxis)
    saved = 1 - by_turns["5m"].iloc[-1] / by_turns["uncached"].iloc[-1]
    title = f"Caching saves more as prompts and conversations grow: {saved:.0%} by turn {by_turns.index[-1]}"
    return style.finish(
        made, title, f"Simulated: {model}; a turn adds 1,000 tokens, 30 seconds after the last"
    )


def gap_figure(ratios: pd.DataFrame, break_even: "pd.Series[float]", model: str) -> Figure:
    made, ax = style.figure()
    ax.set_xscale("log")
    _lines(ax, ratios)
    for ttl, minutes in break_even.items():
        ax.plot(minutes, 1, "o", color=_LOOK[str(ttl)][0])
        ax.annotate(
            f"{minutes:.0f} min", (minutes, 1), xytext=(-6, 7), textcoords="offset points", ha="right"
        )
    ax.set(xlabel="average minutes between requests", ylabel="price of the prefix, against uncached")
    style.in_tokens(ax.xaxis)
    style.in_percent(ax.yaxis)
    _label(ax, ratios)
    short, long = break_even["5m"], break_even["1h"]
    title = f"A 5-minute cache pays up to an average gap of {short:.0f} minutes, a 1-hour cache to {long:.0f}"
    return style.finish(made, title, f"Calculated: {model}; requests arrive at random and share one prefix")


def gallery_figure(rows: pd.DataFrame, source: str, model: str) -> Figure:
    made, ax = style.figure(size=(8.5, 3.9))
    left = rows["read"] * 0
    for name, colour in _CLASSES.items():
        ax.barh(rows.index, rows[name], left=left, color=colour, label=name)
        left = left + rows[name]
    for place, (read, size) in enumerate(zip(rows["read"], left, strict=True)):
        label = f"{read / size:.0%} of {size:,.0f} read"
        ax.annotate(label, (size, place), (4, 0), textcoords="offset points", va="center")
    ax.set(xlabel="input tokens of the second request", ylabel="what changed", xlim=(0, left.max() * 1.4))
    ax.invert_yaxis()
    ax.grid(axis="y", visible=False)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    style.in_tokens(ax.xaxis)
    title = "The earlier in the prompt a change is, the less is read from the cache"
    if source != "simulated":
        title = "What the second request read from the cache, by what changed"
    return style.finish(made, title, f"{source.capitalize()}: {model}; each case starts cold")


def agreement_figure(calls: pd.DataFrame, source: str, model: str) -> Figure:
    """`calls` has the columns read and written, and each again with "predicted " in front."""
    made, axes = style.figure(2, sharex=True, sharey=True)
    agree = pd.Series(True, calls.index)
    for ax, name in zip(axes, ("read", "written"), strict=True):
        ours, theirs = calls[f"predicted {name}"], calls[name]
        agree &= (ours - theirs).abs() <= (0.02 * theirs).clip(lower=20)
        ax.axline((0, 0), slope=1, color=style.GREY, linewidth=1)
        ax.scatter(ours, theirs, color=_CLASSES[name], alpha=0.7)
        ax.set(xlabel=f"predicted tokens {name}", ylabel=f"observed tokens {name}")
        style.in_tokens(ax.xaxis)
    style.in_tokens(axes[0].yaxis)
    title = f"The rules predicted {agree.sum()} of {len(agree)} requests to within 2% or 20 tokens"
    return style.finish(made, title, f"{source.capitalize()} against simulated: {model}")


def month_figure(dollars: dict[str, float], model: str) -> Figure:
    made, ax = style.figure(size=(8.5, 2.6))
    shares = [usd / dollars["uncached"] for usd in dollars.values()]
    bars = ax.barh(list(dollars), shares, color=[_LOOK[name][0] for name in dollars])
    ax.bar_label(bars, [f"\\${usd:,.2f}" for usd in dollars.values()], padding=4)
    ax.set(xlim=(0, 2.3), xlabel="monthly bill, against uncached")
    ax.invert_yaxis()
    ax.grid(axis="y", visible=False)
    style.in_percent(ax.xaxis)
    best = min(dollars, key=dollars.__getitem__)
    saved = dollars["uncached"] - dollars[best]
    title = (
        f"The {best} cache saves ${saved:,.2f} a month" if saved else "Caching does not pay at this traffic"
    )
    return style.finish(made, title, f"Simulated: {model}; 30 days of random arrivals, output included")


def _usd(**tokens: int) -> float:
    return price(Usage(**tokens), "claude-sonnet-5-6")


ten_requests = Exercise(
    expected=lambda: _usd(cache_write_5m=50_000, cache_read=9 * 50_000),
    hint="One request writes the prefix. Is it still there for each of the other nine?",
    working="Each read renews the entry, so there is one write at $2.50 a million and nine reads at $0.10.",
    misses=lambda: {
        _usd(input=500_000): "That is the price with no caching.",
        _usd(cache_write_5m=250_000, cache_read=250_000): "The five minutes start again with every read.",
        _usd(input=50_000, cache_read=450_000): "The first request pays the write price, 1.25 times input.",
        _usd(
            cache_write_5m=50_000, cache_read=900_000
        ): "Reads cost 0.05 times input on this model, not 0.1.",
    },
)

forced_tool = Exercise(
    expected=lambda: "messages",
    hint='Answer "tools", "system" or "messages". why_miss will tell you, given the two requests.',
    working="tool_choice sits after the system prompt, so the two earlier entries survive.",
    misses=lambda: {
        "tools": "The definitions have not changed, only the instruction on how to use them.",
        "system": "The instruction that tool_choice adds comes after the system prompt.",
    },
)

slow_customer = Exercise(
    expected=lambda: "1h",
    hint='Answer "uncached", "5m" or "1h". Try conversation(ttl, turns=6, gap=480) with each.',
    working="Eight minutes outlasts a 5-minute entry, so that cache writes everything on every turn.",
    misses=lambda: {
        "5m": "Its writes are cheaper, but each entry has expired before the next turn.",
        "uncached": "That beats the 5-minute cache here. But three uses repay a 1-hour write.",
    },
)
