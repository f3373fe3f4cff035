"""Lesson 08: subagents and verifiers."""

import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting.usage import Usage, price
from ctxlab.course.exercise import Exercise
from ctxlab.experiments.intervals import accuracy
from ctxlab.experiments.scoring import SCORED
from ctxlab.views import style


def break_even(bills: pd.DataFrame) -> int | None:
    """The number of files from which delegating stays cheaper, or None if it ends up dearer."""
    usd = bills.pivot(index="files", columns="way", values="usd")
    dearer = usd.index[usd["delegated"] >= usd["inline"]]
    return next((int(files) for files in usd.index if dearer.empty or files > dearer.max()), None)


def bills_figure(bills: pd.DataFrame, top_usd: float | None = None, top_tokens: int | None = None) -> Figure:
    made, (context, bill) = style.figure(2, size=(8.5, 3.8))
    for index, (way, rows) in enumerate(bills.groupby("way", sort=False)):
        for ax, column in ((context, "context"), (bill, "usd")):
            look = style.line_style(index) | {"marker": ""}
            ax.plot(rows["files"], rows[column].where(rows["fits"]), label=way, **look)
    context.set(xlabel="Files read", ylabel="Parent's last context, tokens", ylim=(0, top_tokens))
    bill.set(xlabel="Files read", ylabel="Bill for all agents", ylim=(0, top_usd))
    style.in_tokens(context.yaxis)
    style.in_dollars(bill.yaxis)
    context.legend(frameon=False, loc="upper left")
    if files := break_even(bills):
        bill.axvline(files, color=style.BLACK, linewidth=0.8, linestyle=":")
        bill.text(files, 0.95, " break-even", va="top", transform=bill.get_xaxis_transform())
    cut = "" if bills["fits"].all() else ". A line ends where the window is full"
    pays = f"costs less at {files} or more files" if files else "ends up costing more"
    title = f"Delegating keeps the parent's context flat, and here it {pays}"
    return style.finish(made, title, f"{style.origin(bills)}, list prices{cut}")


def handoff_figure(rows: pd.DataFrame, chance: float) -> Figure:
    table = accuracy(rows, "way")
    made, ax = style.figure(size=(8.5, 2.8))
    spread = [table["accuracy"] - table["low"], table["high"] - table["accuracy"]]
    names = [way if way == "inline" else f"delegated, {way}" for way in table["way"]]
    ax.barh(names, table["accuracy"], xerr=spread, color=style.SERIES[: len(table)], capsize=3, height=0.6)
    ax.axvline(chance, color=style.BLACK, linewidth=0.8, linestyle=":")
    ax.text(chance, 1, "a guess", ha="center", va="bottom", transform=ax.get_xaxis_transform())
    ax.set(xlabel="Right depot", xlim=(0, 1.01), ylim=(len(table) - 0.5, -0.5))
    style.in_percent(ax.xaxis)
    share = (
        table.set_index("way")["accuracy"]
        .map(lambda value: f"{value:.0%}", na_action="ignore")
        .fillna("unscored")
    )
    title = f"Right answers: {share['fact included']} with the fact, {share['fact left out']} without"
    caption = f"{style.origin(rows)}. {rows['case'].nunique()} cases a bar, 95% Wilson intervals"
    return style.finish(made, title, caption)


def rounds_figure(rows: pd.DataFrame) -> Figure:
    made, (valid, right, cost) = style.figure(3, size=(9.5, 3.9))
    by_schema = (
        rows["valid"]
        .map({True: "correct", False: "wrong"})
        .where(rows["outcome"].isin(SCORED), rows["outcome"])
    )
    for ax, scored, label in (
        (valid, rows.assign(outcome=by_schema), "Passes the schema"),
        (right, rows, "Fully correct"),
    ):
        table = accuracy(scored, ["verifier", "round"])
        for index, (name, line) in enumerate(table.groupby("verifier", sort=False)):
            spread = [line["accuracy"] - line["low"], line["high"] - line["accuracy"]]
            place = line["round"] + (index - 1) * 0.07  # Apart, so that equal results do not hide each other.
            ax.errorbar(place, line["accuracy"], spread, elinewidth=0.8, **style.line_style(index))
            if ax is right:
                cost.plot(line["round"], line["tokens"], label=name, **style.line_style(index))
        ax.set(ylabel=label, ylim=(0, 1.02))
        style.in_percent(ax.yaxis)
    cost.set(ylabel="Tokens a task so far, in and out", ylim=(0, None))
    cost.legend(frameon=False, loc="upper left")
    for ax in made.axes:
        ax.set(xlabel="Round (1 is the first draft)", xticks=rows["round"].unique())
    last = table[table["round"] == table["round"].max()].dropna(subset="accuracy")
    ends = ", ".join(
        f"{name} {share:.0%}" for name, share in zip(last["verifier"], last["accuracy"], strict=True)
    )
    caption = (
        f"{style.origin(rows)}. {rows['task'].nunique()} tasks, less any failed call; 95% Wilson intervals"
    )
    return style.finish(made, f"Fully correct after the last round: {ends or 'nothing was scored'}", caption)


MODEL = "claude-sonnet-5-6"
SPARED = 80_000 - 600

carrying = Exercise(
    expected=lambda: 30 * price(Usage(cache_read=SPARED), MODEL),
    hint="Only the difference in context counts, and it is read from the cache on each of the 30 turns.",
    working="The parent carries 79,400 fewer tokens, at the cache-read price, 30 times.",
    misses=lambda: {
        30 * price(Usage(input=SPARED), MODEL): "That is the uncached price. The files are in the cache.",
        price(Usage(cache_read=SPARED), MODEL): "That is one turn. The context is sent on all 30.",
    },
)

fan_out = Exercise(
    expected=lambda: 3 + 3**2 + 3**3,
    hint="Count the subagents in each layer that the depth limit allows, and add the layers.",
    working="3 + 9 + 27. Depth alone bounds little, so the tree also needs the other two limits.",
    misses=lambda: {
        27: "That is the bottom layer alone.",
        12: "The main agent is depth 0, so there are three layers under it.",
        40: "That includes the main agent, which is not a subagent.",
        20: "Twenty is how many may run at once. One that finishes frees its place.",
    },
)

blind_spot = Exercise(
    expected=lambda: "order",
    hint='Answer "schema", "order" or "prompt". What would a check have to read to know that "air" is wrong?',
    working="Only a check that reads the order can tell a wrong allowed value from the right one.",
    misses=lambda: {
        "schema": '"air" is allowed, and is right for other orders, so no schema can reject it.',
        "prompt": "That reviewer has the generator's view of the task, and so its blind spots.",
    },
)
