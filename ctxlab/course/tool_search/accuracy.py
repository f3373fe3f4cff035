"""The second half of lesson 04: whether the search finds the tool, and the model chooses it."""

from collections.abc import Iterator, Sequence
from typing import Any

import anthropic
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ctxlab.agent.catalogue import all_tools, load_catalogue
from ctxlab.agent.tool_search import ToolIndex
from ctxlab.course.evidence import credit, credited, gates, listed, percent, share_right, span
from ctxlab.experiments import tool_choice
from ctxlab.experiments.intervals import accuracy, paired
from ctxlab.experiments.published import study
from ctxlab.experiments.scoring import SCORED
from ctxlab.experiments.sweep import sweep
from ctxlab.views import style
from ctxlab.views.differences import difference, difference_figure
from ctxlab.views.results import Shown, say, table

LOADED = "all loaded"


def example_tools() -> list[dict[str, Any]]:
    return all_tools(load_catalogue())


def recall() -> tuple[Figure, Shown]:
    """How often BM25 finds the tool. No model is called."""
    rows = tool_choice.retrieval(tool_choice.cases([5, 10, 30, 60, 130], groups=12, kinds=["similar"]))
    points = accuracy(rows, ["distractors", "wording", "size"], cluster="tool")
    whole = rows[rows["size"] == 130]
    direct, indirect = accuracy(whole, "wording").set_index("wording")["accuracy"][["direct", "indirect"]]
    title = (
        f"Among 130 tools, search finds {direct:.0%} of direct requests and {indirect:.0%} of indirect ones"
    )
    wording = paired(whole, "wording", on="tool", baseline="direct").iloc[0]
    growth = paired(rows, "size", on="text", baseline=5, cluster="tool").iloc[-1]
    missed = whole[whole["outcome"] == "wrong"].iloc[0]
    caption = f"Calculated: BM25, no model. {span(points['n'])} model-labelled requests a point"
    return _accuracy_figure(points, "wording", "right tool in the top five", title, caption), say(
        "Recall for indirect wording against direct is **{wording}**. For 130 tools against 5 it is {growth}."
        '\n\nOne miss: "{text}" needs `{tool}`, and the search returns {found}.',
        wording=difference(wording, "tools"),
        growth=difference(growth, "requests"),
        text=missed["text"],
        tool=missed["tool"],
        found=", ".join(ToolIndex(example_tools()).bm25(missed["text"])),
    )


def run(
    client: anthropic.Anthropic, model: str, similar: Sequence[int], random: Sequence[int], groups: int
) -> pd.DataFrame:
    similar, random = listed("similar_sizes", similar, least=2), listed("random_sizes", random or [], least=0)
    cases = tool_choice.cases(similar, groups, ["similar"]) + tool_choice.cases(random, groups, ["random"])
    rows = sweep(client, tool_choice.trials(cases, model))
    # A model that was never offered the tool could not have called it, however long it went on.
    rows.loc[~rows["offered"] & (rows["outcome"] == "truncated"), "outcome"] = "wrong"
    return rows


def choice(rows: pd.DataFrame) -> tuple[Any, ...]:
    loaded = _similar(rows, LOADED)
    fewest, most = loaded["size"].min(), loaded["size"].max()
    first, last = accuracy(loaded, "size")["accuracy"].iloc[[0, -1]]
    title = (
        f"With all loaded, the right tool is called {percent(first)} of the time among {fewest} tools, "
        f"and {percent(last)} among {most}"
    )
    drawn, lenient = rows, tool_choice.counting_text(rows[rows["arm"] == LOADED])
    if not lenient["outcome"].equals(rows["outcome"][lenient.index]):
        drawn = pd.concat([rows, lenient.assign(arm=f"{LOADED}, counting calls written as text")])
        title += f" ({percent(share_right(_largest(lenient)))} counting calls written as text)"
    points = accuracy(drawn, ["distractors", "arm", "size"], cluster="tool")
    caption = f"{style.origin(rows)}. {span(points['n'])} model-labelled requests a point"
    return (
        _accuracy_figure(points, "arm", "right tool called", title, caption),
        *_comparisons(rows, [fewest, most]),
        gates(rows, easiest=loaded[loaded["size"] == fewest]),
    )


def missing_calls(rows: pd.DataFrame) -> tuple[Shown, ...]:
    """To choose rightly and write the call as text is another failure than to choose wrongly."""
    loaded = _largest(_similar(rows, LOADED))[lambda own: own["outcome"].isin(SCORED)]
    silent = loaded[loaded["outcome"] == "abstained"]
    if silent.empty:
        return (say("With the largest catalogue loaded, every finished reply held a call."),)
    written = (tool_choice.counting_text(silent)["outcome"] == "correct").sum()
    sentence = say(
        "With the largest catalogue loaded, {silent} of {all} replies held no call that an agent could run, "
        "and **{written} of those wrote the right call as plain text**."
        + " The design did not foresee that. Counting them as right:"
        * bool(written),
        silent=len(silent),
        all=len(loaded),
        written=written,
    )
    return sentence, *(
        _comparisons(tool_choice.counting_text(rows), [loaded["size"].max()]) if written else ()
    )


def _comparisons(rows: pd.DataFrame, sizes: Sequence[int]) -> Iterator[Shown]:
    """The largest catalogue against the smallest, then each search against loading, at each of `sizes`."""
    loaded, similar = _similar(rows, LOADED), rows[rows["distractors"] == "similar"]
    growth = paired(loaded, "size", on="text", baseline=loaded["size"].min(), cluster="tool").iloc[-1]
    yield say(
        "With every tool loaded, accuracy among {most} similar tools against {fewest} is **{growth}**.",
        most=growth["size"],
        fewest=loaded["size"].min(),
        growth=difference(growth, "requests"),
    )
    for size in sizes:
        arms = paired(similar[similar["size"] == size], "arm", on="text", baseline=LOADED, cluster="tool")
        for _, arm in arms.iterrows():
            yield say(
                "Among {size}, *{arm}* against *all loaded* is **{change}**.",
                size=size,
                arm=arm["arm"],
                change=difference(arm, "requests"),
            )


def recall_and_choice(rows: pd.DataFrame) -> Shown:
    """The score in the largest catalogue, split into its two factors."""
    rows = rows.assign(seen=tool_choice.seen(rows), right=rows["outcome"] == "correct")
    rows["valid"] = rows["right"] & pd.Series(tool_choice.well_formed(rows), rows.index)
    scored = _largest(rows)[lambda own: own["outcome"].isin(SCORED)]
    split = {
        "saw the tool": scored.groupby("arm")["seen"].mean(),
        "called it, if seen": scored[scored["seen"]].groupby("arm")["right"].mean(),
        "right": scored.groupby("arm")["right"].mean(),
        "right, with valid arguments": scored.groupby("arm")["valid"].mean(),
    }
    return table(pd.DataFrame(split), ".0%")


def mistakes(rows: pd.DataFrame) -> tuple[Shown, Shown | None]:
    wrong = _largest(rows)[lambda own: (own["arm"] == LOADED) & (own["outcome"] == "wrong")]
    if wrong.empty:
        return say("With the largest catalogue loaded, no wrong tool was called."), None
    wrong = wrong.assign(called=wrong["message"].map(tool_choice.first_call))
    favourites = wrong["called"].value_counts()
    return say(
        "With the largest catalogue loaded, {wrong} calls went to a wrong tool"
        + (", {most} of them to `{name}`" if favourites.iloc[0] > 1 else "")
        + ". {origin}.",
        wrong=len(wrong),
        most=favourites.iloc[0],
        name=favourites.index[0],
        origin=style.origin(wrong),
    ), table(wrong[["text", "tool", "called"]].head(6).rename(columns={"text": "request", "tool": "wanted"}))


def _similar(rows: pd.DataFrame, arm: str) -> pd.DataFrame:
    return rows[(rows["distractors"] == "similar") & (rows["arm"] == arm)]


def _largest(rows: pd.DataFrame) -> pd.DataFrame:
    similar = rows[rows["distractors"] == "similar"]
    return similar.nlargest(1, "size", keep="all")


def on_claude() -> tuple[Figure, Shown, Shown]:
    trials = study("tool_count")
    ends = trials.rows[trials.rows["tools"] != 25]
    groups = {**{str(name): rows for name, rows in ends.groupby("model")}, "all three": ends}
    changes = pd.concat(
        paired(rows, "tools", on="item", baseline=12).assign(tools=name) for name, rows in groups.items()
    )
    few, many = accuracy(ends, "tools")["accuracy"]
    sentence = say(
        "The three models chose the right tool {few:.0%} of the time among 12, and {many:.0%} among 34. "
        "Request by request, 34 tools against 12 is **{growth}**.",
        few=few,
        many=many,
        growth=difference(changes.iloc[-1], "requests"),
    )
    return difference_figure(credited(changes, trials), "12 tools"), sentence, credit(trials)


def _accuracy_figure(points: pd.DataFrame, lines: str, measure: str, title: str, caption: str) -> Figure:
    """Accuracy against size: a panel for each kind of distractor, a line for each value of `lines`."""
    panels = points.groupby("distractors", sort=False)
    made, _ = style.figure(len(panels), size=(8.5, 3.9), sharex=True, sharey=True)
    for ax, (kind, panel) in zip(made.axes, panels, strict=True):
        for number, (name, line) in enumerate(panel.groupby(lines, sort=False)):
            look = style.line_style(number)
            ax.plot(line["size"], line["accuracy"], label=name, **look)
            style.interval(ax, line["size"], line["low"], line["high"], look["color"], shape="band")
        if len(panels) > 1:
            style.heading(ax, f"{kind} distractors, up to {panel['size'].max()}")
        ax.set_ylim(-0.03, 1.03)
        by_size(ax, sorted(set(points["size"])))
    made.axes[0].set_ylabel(measure)
    made.axes[0].legend(frameon=False)
    return style.finish(made, title, f"{caption}. Bands are 95% intervals that allow for related trials")


def by_size(ax: Axes, ticks: list[int]) -> None:
    ax.set(xscale="log", xlabel="tools in the catalogue")
    ax.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    ax.minorticks_off()
    style.in_percent(ax.yaxis)
