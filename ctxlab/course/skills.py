"""Lesson 05: Skills."""

import pandas as pd
from matplotlib.figure import Figure

from ctxlab.course.exercise import Exercise
from ctxlab.views import style


def library_figure(bills: pd.DataFrame, note: str) -> Figure:
    """`bills` has a row for each library size and three columns: pasted, cached and on demand."""
    made, ax = style.figure(size=(8.5, 3.8))
    ends = {}
    for index, name in enumerate(bills.columns):
        look = style.line_style(index)
        ax.plot(bills.index, bills[name], **look)
        ends[name] = (bills.index[-1], bills[name].iloc[-1], look["color"])
    ax.set(xscale="log", yscale="log", ylim=(0.005, 60))
    ax.set(xlabel="Skills in the library (log scale)", ylabel="dollars per task (log scale)")
    ax.set_xticks(bills.index, [str(size) for size in bills.index])
    ax.minorticks_off()
    style.in_dollars(ax.yaxis)
    style.label_lines(ax, ends)
    pasted, cached, on_demand = (f"${usd:,.2f}" for usd in bills.iloc[-1])
    title = f"A task with {bills.index[-1]} Skills: {pasted} pasted, {cached} cached, {on_demand} on demand"
    return style.finish(made, title, note)


def trigger_figure(rates: pd.DataFrame, origin: str, title: str) -> Figure:
    """Missed and false triggers for each style of description, from `mistake_rates`."""
    made, axes = style.figure(2, size=(8.5, 3.2), sharex=True, sharey=True)
    panels = {
        "missed": "Missed: the needed Skill was not loaded",
        "false": "False: a Skill loaded, none needed",
    }
    for ax, (mistake, heading) in zip(axes, panels.items(), strict=True):
        table = rates.xs(mistake)
        for index, (_, row) in enumerate(table.iterrows()):
            look = style.line_style(index) | {"linestyle": "-", "markersize": 7}
            ax.plot([row["low"], row["high"]], [index, index], color=look["color"])
            ax.plot(row["rate"], index, clip_on=False, **look)
            ax.text(row["low"], index - 0.15, f"{row['wrong']:.0f} of {row['n']:.0f}", fontsize=9)
        ax.set_yticks(range(len(table)), table.index)
        ax.set(xlim=(0, 1), ylim=(len(table) - 0.5, -0.6), xlabel="share of requests")
        ax.set_title(heading, fontsize=10, loc="left")
        style.in_percent(ax.xaxis)
    return style.finish(made, title, f"{origin}. Lines are 95% Wilson intervals, clustered by request")


tokens_in_context = Exercise(
    expected=lambda: 40 * 100 + 3_000 + 150,
    hint="Add what is always loaded, what was triggered, and what came back from the script.",
    working="40 × 100 of metadata, one 3,000-token body, and the script's 150 tokens of output.",
    misses=lambda: {
        40 * 100 + 3_000 + 150 + 6_000: "A script that is run is not read: only its output counts.",
        40 * 100 + 3_000: "The script's output comes back as a tool result, and that counts.",
        100 + 3_000 + 150: "The metadata of all 40 is loaded, whether they trigger or not.",
    },
)

listing_budget = Exercise(
    expected=lambda: 200_000 // 100 // 100,
    hint="Take 1% of the window, then see how many 100-token entries it holds.",
    working="1% of 200,000 is 2,000 tokens. Past that, some Skills are listed without a description.",
    misses=lambda: {100: "That is for a window of 1,000,000 tokens.", 2_000: "That is tokens, not Skills."},
)

surfaces = Exercise(
    expected=lambda: "b",
    hint='Answer "a", "b" or "c".',
    working="API Skills belong to the workspace, and no surface copies its Skills to another.",
    misses=lambda: {
        "a": "The upload belongs to the workspace, not to the key that made it.",
        "c": "Claude Code reads Skills from folders on disk. An upload to the API does not put one there.",
    },
)
