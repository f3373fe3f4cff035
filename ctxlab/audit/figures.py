"""The audit's figures. Each takes a part of the report."""

import textwrap
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ctxlab.accounting.content import Json
from ctxlab.audit.bill import UNDATED
from ctxlab.audit.explain import CONVERSATION, PREFIX
from ctxlab.audit.text import printable
from ctxlab.views import style
from ctxlab.views.text import dollars

_RESULT_COLOURS = (style.RED, style.ORANGE, style.PURPLE, style.GREEN)
_CLASS_COLOURS = {"cache_read": "", **style.USAGE_COLOURS, "advisor": style.PURPLE, "fees": style.BLACK}


def context(thread: Json, evidence: str, credit: str = "") -> Figure:
    parts = pd.DataFrame(thread["context_by_request"]).fillna(0)
    results = parts.drop(columns=[PREFIX, CONVERSATION], errors="ignore")
    tools = results.sum().sort_values(ascending=False).index
    shown = parts.reindex(columns=[PREFIX, CONVERSATION, *tools[:3]], fill_value=0)
    if len(tools) > 3:
        shown["other results"] = parts[tools[3:]].sum(axis="columns")
    made, ax = style.figure()
    _stack(ax, shown, [style.GREY, style.BLUE, *_RESULT_COLOURS])
    style.in_tokens(ax.yaxis)
    ax.set_ylabel("Tokens in the prompt")
    share = results.to_numpy().sum() / max(parts.to_numpy().sum(), 1)
    title = f"The context peaked at {thread['peak_context']:,} tokens; {share:.0%} of input was tool results"
    method = "Totals are as billed; the split is estimated."
    return style.finish(made, title, _caption(f"{evidence} usage", thread, method, credit))


def cost_by_request(thread: Json, evidence: str, credit: str = "") -> Figure:
    paid = pd.DataFrame(thread["usd_by_request"], columns=list(_CLASS_COLOURS)).astype(float).fillna(0)
    paid = paid.loc[:, paid.sum() > 0.002 * paid.to_numpy().sum()]
    made, ax = style.figure()
    running = paid.cumsum().rename(columns=lambda name: name.replace("_", " "))
    _stack(ax, running, [_CLASS_COLOURS[str(name)] for name in paid])
    for miss in thread["cache_misses"][:1]:
        ax.annotate(
            f"most expensive miss: {printable(miss['cause'])}, {dollars(miss['usd'])}",
            (miss["request"], running.iloc[miss["request"] - 1].sum()),
            xytext=(0.03, 0.92),  # A running total leaves this corner empty.
            textcoords="axes fraction",
            arrowprops={"arrowstyle": "->"},
            parse_math=False,
        )
    style.in_dollars(ax.yaxis)
    ax.set_ylabel("Spent so far")
    last = running.iloc[-1]
    title = f"The largest part is {last.idxmax()}: {dollars(last.max())} of {dollars(thread['usd'])}"
    return style.finish(made, title, _caption(f"{evidence} usage", thread, "At API list prices.", credit))


def days(by_day: Json, evidence: str) -> Figure:
    costs = pd.Series({day: row["usd"] or 0.0 for day, row in by_day.items() if day != UNDATED})
    made, ax = style.figure(size=(8.5, 3.2))
    ax.bar(pd.to_datetime(costs.index), costs, color=style.BLUE)
    ticks = pd.date_range(costs.index[0], costs.index[-1], periods=6).normalize().unique()
    ax.set_xticks(ticks, ticks.strftime("%Y-%m-%d"))
    style.in_dollars(ax.yaxis)
    title = f"The most expensive of {len(costs):,} days was {costs.idxmax()}: {dollars(costs.max())}"
    return style.finish(made, title, f"{evidence.capitalize()} usage by UTC day, at API list prices")


def savings(replay: Json, credit: str = "") -> Figure:
    shown = [option for option in replay["options"] if not option["model"]]
    made, ax = style.figure(size=(8.5, 1.9 + 0.45 * len(shown)))
    saved, heights = [option["saved_usd"] for option in shown], range(len(shown))
    ax.barh(heights, saved, 0.6, color=[style.GREEN if usd > 0 else style.RED for usd in saved])
    style.interval(ax, heights, *_ranges(shown), style.BLACK, shape="across")
    names = [textwrap.fill(printable(" + ".join(option["levers"])), 40) for option in shown]
    ax.set_yticks(heights, names, fontsize=9, parse_math=False)
    if not replay["losses"]["not_traced_because"]:
        lost = [f"loses {option['lost_share']:.1%} of calls" for option in shown]
        ax.secondary_yaxis("right").set_yticks(heights, lost, fontsize=9)
    ax.invert_yaxis()
    ax.axvline(0, color=style.GREY)
    ax.set_xlabel("Saved (left of zero: an added cost)")
    style.in_dollars(ax.xaxis)
    best = max(saved, default=0)
    title = (
        f"On the same model the largest saving is {dollars(best)}" if best > 0 else "No change saves money"
    )
    method = "Bars: the middle case. Lines: the best case to the worst."
    return style.finish(made, title, _caption("simulated replay", replay, method, credit))


def triggers(replay: Json, credit: str = "") -> Figure:
    sizes, options = [int(size) for size in replay["by_trigger"]], list(replay["by_trigger"].values())
    made, ax = style.figure(size=(8.5, 3.8))
    low, high = _ranges(options)
    ax.plot(sizes, [option["saved_usd"] for option in options], **style.line_style(1))
    style.interval(ax, sizes, low, high, style.BLUE, shape="band")
    ax.axhline(0, color=style.GREY)
    for size, option in zip(sizes, options, strict=True):
        if option["lost_share"] is not None:
            place = size, option["saved_usd"]
            ax.annotate(
                f"{option['lost_share']:.1%}", place, xytext=(4, 7), textcoords="offset points", fontsize=9
            )
    ax.set(
        xlabel="Auto-compact window" if replay["agent"] == "Claude Code" else "Compaction trigger",
        ylabel="Saved",
    )
    style.in_tokens(ax.xaxis)
    style.in_dollars(ax.yaxis)
    title = (
        f"Compacting pays even in the worst case at {sum(usd > 0 for usd in low)} of these {len(low)} sizes"
    )
    method = "Line: the average real compaction. Band: their quartiles."
    method += " Labels: the tool calls that lose a value." * (options[0]["lost_share"] is not None)
    return style.finish(made, title, _caption("simulated replay", replay, method, credit))


def _ranges(options: Sequence[Json]) -> tuple[list[float], list[float]]:
    return [each["saved_usd_range"][0] for each in options], [each["saved_usd_range"][1] for each in options]


def _stack(ax: Axes, layers: pd.DataFrame, colours: Sequence[str]) -> None:
    last = len(layers)
    ax.stackplot(range(1, last + 1), layers.to_numpy().T, colors=colours, edgecolor="white", linewidth=0.4)
    ax.set(xlim=(1, max(last, 2)), xlabel="Request")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    middles = layers.iloc[-1].cumsum() - layers.iloc[-1] / 2
    ends = zip(middles.items(), colours, strict=False)
    labels = {printable(str(name))[-32:]: (last, middle, colour) for (name, middle), colour in ends}
    style.label_lines(ax, labels)


def _caption(origin: str, part: Json, method: str, credit: str) -> str:
    return printable(f"{origin.capitalize()}: {', '.join(part['models'])}. {method} {credit}".strip())
