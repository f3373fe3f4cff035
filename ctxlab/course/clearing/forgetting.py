"""Lesson 07: what clearing and compaction forget."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting.content import Json
from ctxlab.agent.edits import edits_due
from ctxlab.course.evidence import credit, gates, span
from ctxlab.experiments.intervals import accuracy, paired
from ctxlab.experiments.published import Study
from ctxlab.experiments.recall import SMALL, holds, standard_policies
from ctxlab.experiments.recall_history import Story, story
from ctxlab.experiments.scoring import SCORED
from ctxlab.views import style
from ctxlab.views.differences import difference, difference_figure
from ctxlab.views.results import Shown, say, show, table

KEEP = "keep everything"
_ASKED_ABOUT = {
    "constraint": "rules and plans",
    "continuity": "rules and plans",
    "exact-gone": "a deleted script's output",
}


def split_at_trigger(history: Story) -> tuple[list[Json], list[Json]]:
    """The messages up to the turn that first sets off compaction in a small history, and those after it."""
    messages, policy = history.messages, standard_policies(SMALL.trigger)["compact"]
    end = next((n for n in range(3, len(messages), 2) if edits_due(messages[:n], policy)), len(messages))
    return messages[:end], messages[end:]


def quote(texts: Mapping[str, str]) -> None:
    show(*(say("**{name}:** {text}", name=name, text=text) for name, text in texts.items()))


def _longest(probes: pd.DataFrame) -> pd.DataFrame:
    return probes.query("turns == turns.max()")


def what_is_left(probes: pd.DataFrame) -> tuple[Figure, Shown]:
    """The share of each kind of fact that is still in the context, after the longest history."""
    rows = _longest(probes)
    groups = rows.groupby(["policy", "kind"], sort=False)["in_context"]
    left, asked = (counts.unstack(sort=False) for counts in (groups.sum(), groups.count()))
    made, ax = style.figure(size=(8.5, 1.6 + 0.36 * len(left)))
    ax.imshow(left / asked, cmap="Oranges_r", vmin=-0.8, vmax=1, aspect="auto")
    for y, policy in enumerate(left.index):
        for x, kind in enumerate(left.columns):
            ax.text(x, y, f"{left[kind][policy]:.0f} of {asked[kind][policy]:.0f}", ha="center", va="center")
    ax.set_xticks(range(left.shape[1]), left.columns)
    ax.set_yticks(range(len(left)), left.index, parse_math=False)
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    ax.grid(visible=False)
    title = f"Facts still in the context after {rows['turns'].max()} turns: the darker, the more is gone"
    style.finish(made, title, f"{style.origin(rows)}. Each history holds two facts of a kind")

    gone = []
    for policy in left.index[~left.all(axis=1)]:
        *others, last = left.columns[left.loc[policy] == 0]
        gone.append(f"{policy.capitalize()} lost every {', '.join(others)}{' and ' * bool(others)}{last}.")
    return made, say("{lost}", lost=" ".join(gone) or "No policy lost every fact of one kind.")


def what_was_written(writings: pd.DataFrame) -> Shown:
    """How much the summaries held, since the compaction rows can be no better than they are."""
    kinds = []
    written = writings[(writings["outcome"] == "written") & (writings["wrote"] == "summary")]
    for policy, summaries in written.groupby("policy", sort=False):
        kept = pd.Series(
            sum(holds(row["reply"], fact.answer) for fact in story(row["history"], row["turns"]).facts)
            for row in summaries.to_dict("records")
        )
        if "memory" not in str(policy):  # It shares the summaries of plain compaction.
            kinds.append(
                f"{span(kept)} under {policy}, in {summaries['output'].mean():,.0f} tokens on average"
            )
    if not kinds:
        return say("No summary was written.")
    failed = int((writings["outcome"] == "failed").sum())
    return say(
        "Of the ten facts, a summary kept {kinds}. "
        + (
            "Summaries and notes left unfinished: {failed}."
            if failed
            else "Every summary and note ran to its end."
        ),
        kinds="; ".join(kinds),
        failed=failed,
    )


def what_is_answered(probes: pd.DataFrame) -> tuple[Any, ...]:
    """Each policy against keeping everything, on the same questions after the longest history."""
    rows = _longest(probes)

    def against(baseline: str) -> pd.DataFrame:
        return paired(rows, "policy", on="question", baseline=baseline, cluster="history")

    differences = against(KEEP)
    worse, better = (differences.query(side)["policy"] for side in ("high < 0", "low > 0"))
    clear = [
        f"{word}: {', '.join(names)}" for word, names in (("worse", worse), ("better", better)) if len(names)
    ]
    title = "These questions cannot tell any policy's accuracy from that of keeping everything"
    if clear:
        title = f"Against keeping everything, clearly {'; clearly '.join(clear)}"
    keeping = accuracy(rows[rows["policy"] == KEEP], "policy").iloc[0]
    sentences = [
        say(
            "With everything kept for {turns} turns, the model answers {right} of {n} questions correctly.",
            turns=rows["turns"].max(),
            right=keeping["correct"],
            n=keeping["n"],
        )
    ]
    instructed = "compact + instructions"
    remedies = (("compact + memory", "compact"), (instructed, "compact"), (instructed, KEEP))
    for policy, baseline in (("compact", KEEP), ("clear", KEEP), ("truncate", KEEP), *remedies):
        if {policy, baseline} <= set(rows["policy"]):
            words = difference(against(baseline).set_index("policy").loc[policy])
            template = "Accuracy under **{policy}**, against {baseline}, is {words}."
            sentences.append(say(template, policy=policy, baseline=baseline, words=words))
    return difference_figure(differences, KEEP, title), *sentences


def present_but_missed(probes: pd.DataFrame) -> Shown:
    """Wrong answers to questions whose fact was still in the context, by policy and kind of fact."""
    rows = _longest(probes)[lambda own: own["in_context"].eq(True) & own["outcome"].isin(SCORED)]
    missed = (rows["outcome"] != "correct").groupby([rows["policy"], rows["kind"]], sort=False)
    counts = missed.sum().astype(str) + " of " + missed.size().astype(str)
    return table(counts.unstack(sort=False).fillna("gone").rename_axis(columns=None))


def stale_notes(probes: pd.DataFrame) -> tuple[Shown, str | None]:
    """What notes do to the values that were later replaced, with one wrong answer."""
    rows = _longest(probes).query("kind == 'replaced value'")
    rows = rows.assign(notes=rows["policy"].str.endswith(" + memory"))
    if not rows["notes"].any():
        return say("None of these policies keeps notes."), None
    rows["policy"] = rows["policy"].str.removesuffix(" + memory")
    effect = paired(rows, "notes", on=["policy", "question"], baseline=False, cluster="history").iloc[0]
    sentence = say("On the replaced values, accuracy with notes is **{words}**.", words=difference(effect))
    misses = rows.query("notes and outcome == 'wrong'").head(1).itertuples()
    return sentence, next((f"{m.question} (It is {m.answer}.)\nWith notes: {m.reply}" for m in misses), None)


def scorecard(probes: pd.DataFrame, bills: Mapping[str, float]) -> tuple[Shown, ...]:
    """Right answers as the history grows, beside the prompt's size and a simulated bill."""
    scores = accuracy(probes, ["policy", "turns"]).set_index(["policy", "turns"])
    card = scores["accuracy"].unstack(sort=False).rename(columns="right at {} turns".format)
    formats = dict.fromkeys(card.columns, ".0%") | {"last prompt, tokens": ",.0f", "bill (simulated)": "$"}
    card["last prompt, tokens"] = _longest(probes).groupby("policy")["tokens"].mean()
    card["bill (simulated)"] = [bills.get(name.removesuffix(" + instructions")) for name in card.index]
    note = say("{origin}. A reply that was cut off is neither right nor wrong.", origin=style.origin(probes))
    easiest = probes[probes["policy"] == KEEP].query("turns == turns.min()")
    return table(card, formats), note, gates(probes, easiest)


def claude_figure(files: Study, answers: Study) -> Figure:
    """What Claude's summaries name, and what it can then answer without looking anything up."""
    after = answers.rows.query("arm == 'summary'")
    unaided = after.assign(
        about=after["kind"].map(_ASKED_ABOUT).fillna("other exact values"),
        outcome=after["outcome"].where(after["route"] == "context", "wrong"),
    )
    panels = {
        "Files that the summary names": accuracy(files.rows, "files", cluster="session"),
        "Answered without looking it up": accuracy(unaided, "about", cluster="conversation"),
    }
    made, axes = style.figure(2, size=(9, 3.2))
    for ax, (label, scores) in zip(axes, panels.items(), strict=True):
        scores = scores.sort_values("accuracy")
        names = [f"{row.iloc[0]}\n{row['correct']} of {row['n']}" for _, row in scores.iterrows()]
        ax.barh(names, scores["accuracy"], color=style.SKY, height=0.55)
        style.interval(ax, names, scores["low"], scores["high"], style.BLACK, shape="across")
        ax.set(xlabel=label, xlim=(0, 1.02), ylim=(len(names) - 3.5, len(names) - 0.5))
        ax.grid(axis="y", visible=False)
        style.in_percent(ax.xaxis)
    caption = (
        f"Published. Left: {files.credit}; mostly Opus 4.5 and 4.6. Right: {answers.credit}; Sonnet 5.5. "
        "95% intervals, widened for trials that share a session"
    )
    return style.finish(
        made, "Claude's summaries keep what it did and was told, and less of what it saw", caption
    )


def about(*studies: Study) -> None:
    for study in studies:
        show(say("{design} ({url})", design=study.design, url=study.url), credit(study))
