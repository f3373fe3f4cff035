"""The audit's figures. They take the rows of `ctxlab.audit.explain.summary` and `Replay.ranking`."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ctxlab.audit.explain import CONVERSATION, PREFIX, Row
from ctxlab.audit.text import headline_options, printable, usd
from ctxlab.views import style

_RESULT_COLOURS = (style.RED, style.ORANGE, style.PURPLE, style.GREEN)


def context(thread: Row, credit: str = "") -> Figure:
    parts = pd.DataFrame(thread["context_by_request"]).fillna(0)
    tools = (
        parts.drop(columns=[PREFIX, CONVERSATION], errors="ignore").sum().sort_values(ascending=False).index
    )
    shown = parts.reindex(columns=[PREFIX, CONVERSATION, *tools[:3]], fill_value=0)
    if len(tools) > 3:
        shown["other results"] = parts[tools[3:]].sum(axis="columns")
    made, ax = style.figure()
    _stack(ax, shown, [style.GREY, style.BLUE, *_RESULT_COLOURS])
    style.in_tokens(ax.yaxis)
    ax.set_ylabel("Tokens in the prompt")
    share = parts[tools].to_numpy().sum() / max(parts.to_numpy().sum(), 1)
    title = (
        f"The context peaked at {thread['peak_context']:,} tokens; {share:.0%} of all input was tool results"
    )
    return style.finish(made, title, _logged(thread, "Totals are as billed; the split is estimated.", credit))


def cost_by_request(thread: Row, credit: str = "") -> Figure:
    classes = ["cache_read", "cache_write_5m", "cache_write_1h", "input", "output"]
    paid = pd.DataFrame(thread["usd_by_request"])[classes]
    paid = paid.loc[:, (paid.sum() > 0.002 * paid.to_numpy().sum()) | (paid.columns == "output")]
    made, ax = style.figure()
    running = paid.cumsum().rename(columns=lambda name: name.replace("_", " "))
    _stack(ax, running, [style.USAGE_COLOURS[str(name)] for name in paid])
    totals = running.sum(axis="columns")
    for miss in sorted(thread["cache_misses"], key=lambda miss: -miss["usd"])[:1]:
        label = f"dearest miss: {printable(miss['cause'])}, {usd(miss['usd'])}"
        ax.annotate(
            label,
            (miss["request"], totals[miss["request"] - 1]),
            xytext=(0.03, 0.92),  # A running total leaves this corner empty.
            textcoords="axes fraction",
            arrowprops={"arrowstyle": "->"},
            parse_math=False,
        )
    style.in_dollars(ax.yaxis)
    ax.set_ylabel("Spent so far")
    largest = running.iloc[-1].idxmax()
    title = (
        f"The largest part of the bill is {largest}: {usd(running.iloc[-1].max())} of {usd(thread['usd'])}"
    )
    return style.finish(made, title, _logged(thread, "At API list prices.", credit))


def savings(options: Sequence[Row], models: Sequence[str], credit: str = "") -> Figure:
    shown = headline_options(options)
    made, ax = style.figure(size=(8.5, 1.9 + 0.45 * len(shown)))
    for height, option in enumerate(shown):
        saved, span = option["saved_usd"], option["saved_usd_by_reread"].values()
        ax.barh(height, saved, 0.6, color=style.GREEN if saved > 0 else style.RED)
        ax.plot([min(span), max(span)], [height, height], "|-", color=style.BLACK)
    ax.set_yticks(range(len(shown)), [_two_lines(option["levers"]) for option in shown], fontsize=9)
    ax.invert_yaxis()
    ax.axvline(0, color=style.GREY)
    ax.set_xlabel("Saved (left of zero: lost)")
    style.in_dollars(ax.xaxis)
    best = shown[0]["saved_usd"] if shown else 0
    losers = sum(option["saved_usd"] < 0 for option in shown)
    title = (
        f"On this model the best change saves {usd(best)}"
        if best > 0
        else "No change that was tried saves money"
    )
    title += f"; {losers} of these {len(shown)} would lose" if best > 0 and losers else ""
    method = "Bars: half of the dropped tool output is read again. Lines: from none of it to all."
    return style.finish(
        made, title, f"Simulated replay of a log: {', '.join(models)}. {method} {credit}".strip()
    )


def sessions(by_session: Mapping[str, Row]) -> Figure:
    costs = pd.Series({name: row["usd"] or 0.0 for name, row in by_session.items()})
    dearest = costs.nlargest(10)
    made, ax = style.figure(size=(8.5, 1.6 + 0.3 * len(dearest)))
    ax.barh(range(len(dearest)), dearest, color=style.BLUE)
    ax.set_yticks(range(len(dearest)), [printable(name[:24]) for name in dearest.index], parse_math=False)
    ax.invert_yaxis()
    style.in_dollars(ax.xaxis)
    title = f"The dearest of {len(costs):,} sessions cost {usd(dearest.iloc[0])} of {usd(costs.sum())}"
    return style.finish(made, title, "From logged usage, at API list prices. Unpriced requests are left out")


def _stack(ax: Axes, layers: pd.DataFrame, colours: Sequence[str]) -> None:
    last = len(layers)
    ax.stackplot(range(1, last + 1), layers.to_numpy().T, colors=colours, edgecolor="white", linewidth=0.4)
    ax.set(xlim=(1, max(last, 2)), xlabel="Request")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    middles = layers.iloc[-1].cumsum() - layers.iloc[-1] / 2
    ends = zip(middles.items(), colours, strict=False)
    style.label_lines(
        ax, {printable(str(name))[-32:]: (last, middle, colour) for (name, middle), colour in ends}
    )


def _two_lines(levers: Sequence[str]) -> str:
    return "\n+ ".join(" + ".join(levers[start : start + 2]) for start in range(0, len(levers), 2))


def _logged(thread: Row, method: str, credit: str) -> str:
    return printable(f"Logged usage: {', '.join(thread['models'])}. {method} {credit}".strip())
