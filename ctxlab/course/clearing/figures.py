"""Lesson 07's figures: what each policy costs, and what it leaves."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting.billing import Row
from ctxlab.accounting.session import total_usd
from ctxlab.accounting.usage import rates, split_by_class
from ctxlab.views import style
from ctxlab.views.text import dollars

type Sessions = Mapping[str, Sequence[Row]]

KEEP = "keep everything"
_CLASSES = {
    "cache_read": "cache reads",
    "cache_write_5m": "cache writes",
    "output": "output",
    "input": "uncached",
}


def bills_figure(sessions: Sessions) -> Figure:
    """A row for each policy: its largest prompt, and its bill by class of token."""
    names = sorted(sessions, key=lambda name: total_usd(sessions[name]))
    made, (size, bill) = style.figure(2, size=(9, 4.2), sharey=True, width_ratios=[1, 2.2])
    largest = [max(row.context for row in sessions[name]) for name in names]
    bars = size.barh(names, largest, color=style.GREY, height=0.6)
    size.bar_label(bars, [f"{tokens / 1_000:,.0f}k" for tokens in largest], padding=3)

    by_class = pd.DataFrame([_usd_by_class(sessions[name]) for name in names])
    starts = by_class.cumsum(axis=1) - by_class
    for field in by_class.columns[by_class.any()]:
        look = {"color": style.USAGE_COLOURS[field], "label": _CLASSES[field], "height": 0.6}
        bars = bill.barh(names, by_class[field], left=starts[field], **look)
    totals, baseline = [total_usd(sessions[name]) for name in names], total_usd(sessions[KEEP])
    bill.bar_label(bars, [dollars(total) for total in totals], padding=3, parse_math=False)
    made.legend(frameon=False, loc="center right", bbox_to_anchor=(1, 0.7))

    size.set(xlabel="Largest prompt, tokens", xlim=(0, 1.3 * max(largest)), ylim=(len(names) - 0.5, -0.5))
    bill.set(xlabel="Bill for the session", xlim=(0, 1.15 * max(totals)))
    style.in_tokens(size.xaxis)
    style.in_dollars(bill.xaxis)
    for ax in made.axes:
        ax.grid(axis="y", visible=False)
    title = f'"{names[0].capitalize()}" costs least'
    if totals[-1] > baseline:
        title += f', and "{names[-1]}" {totals[-1] / baseline - 1:.0%} more than keeping everything'
    return style.finish(made, title, _caption(sessions))


def _usd_by_class(rows: Sequence[Row]) -> dict[str, float]:
    parts = [split_by_class(row.usd, row.usage, rates(row.model, row.context)) for row in rows]
    return {kind: sum(part[kind] for part in parts) for kind in _CLASSES}


def _caption(sessions: Sessions) -> str:
    rows = next(iter(sessions.values()))
    caption = f"Simulated: {rows[0].model}, {len(rows)} turns, 5-minute cache"
    if all(row.fits for session in sessions.values() for row in session):
        return caption
    return f"{caption}. A prompt longer than the model's window is priced here, but the API would refuse it"


def edits_figure(sessions: Sessions, names: Sequence[str]) -> Figure:
    """A panel for each named policy: its prompt by turn, with a tick for each edit."""
    made, _ = style.figure(len(names), size=(9, 3.2), sharey=True)
    counts = {}
    for ax, name in zip(made.axes, names, strict=True):
        rows = sessions[name]
        edits = [row.turn for row in rows if row.edit]
        ax.plot([row.turn for row in rows], [row.context for row in rows], color=style.BLUE)
        ax.vlines(edits, 0, 0.07, color=style.ORANGE, linewidth=1, transform=ax.get_xaxis_transform())
        ax.set_xlabel("Turn")
        style.heading(ax, f"{name}: {len(edits)} edits")
        counts[name] = len(edits)
    made.axes[0].set(ylabel="Prompt, tokens", ylim=(0, None))
    style.in_tokens(made.axes[0].yaxis)
    caption = f"{_caption({name: sessions[name] for name in names})}. Each orange tick is an edit"
    most = max(counts, key=counts.__getitem__)
    title = f'"{most.capitalize()}" rewrites the cache on {counts[most]} of {len(rows)} turns'
    return style.finish(made, title, caption)


def threshold_figure(bills: Mapping[int, float], keeping: Sequence[Row]) -> Figure:
    """The bill of one session at each `clear_at_least`."""
    made, ax = style.figure(size=(8.5, 3.4))
    baseline, best = total_usd(keeping), min(bills, key=bills.__getitem__)
    ax.plot(list(bills), list(bills.values()), **style.line_style(1) | {"linestyle": "-"})
    ax.axhline(baseline, color=style.GREY)
    ax.annotate(KEEP, (max(bills), baseline), ha="right", va="bottom", color=style.GREY)
    title = "Clearing saves nothing at any of these settings"
    if paying := [tokens for tokens, bill in bills.items() if bill < baseline]:
        ax.plot(best, bills[best], "o", color=style.BLACK, fillstyle="none", markersize=11)
        ax.text(best, 0.88 * bills[best], dollars(bills[best]), ha="center", va="top", parse_math=False)
        title = f"Of these minimums, {paying[0]:,} is the first to pay, and {best:,} the cheapest"
    ax.set(xlabel="clear_at_least, tokens", ylabel="Bill for the session")
    ax.set_ylim(0, 1.12 * max(baseline, *bills.values()))
    style.in_tokens(ax.xaxis)
    style.in_dollars(ax.yaxis)
    return style.finish(made, title, _caption({KEEP: keeping}))


def facts_figure(left: pd.DataFrame) -> Figure:
    """How many of each kind of fact each policy leaves in the context."""
    groups = left.groupby(["policy", "kind"], sort=False)["in_context"]
    kept, planted = (counts.unstack(sort=False) for counts in (groups.sum(), groups.count()))
    made, ax = style.figure(size=(8.5, 1.6 + 0.36 * len(kept)))
    ax.imshow(kept / planted, cmap="Oranges_r", vmin=-0.8, vmax=1, aspect="auto")
    for y, policy in enumerate(kept.index):
        for x, kind in enumerate(kept.columns):
            count = f"{kept[kind][policy]:.0f} of {planted[kind][policy]:.0f}"
            ax.text(x, y, count if planted[kind][policy] else "no summary", ha="center", va="center")
    ax.set_xticks(range(kept.shape[1]), kept.columns)
    ax.set_yticks(range(len(kept)), kept.index, parse_math=False)
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    ax.grid(visible=False)
    title = f"Facts still in the context after {left['turn'].max()} turns: the darker, the more is gone"
    return style.finish(made, title, f"{style.origin(left)}. Each history holds two facts of a kind")
