"""Lesson 02: context rot. Its trials, what it says about their results, and its exercises."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import anthropic
import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting.models import model as facts_of
from ctxlab.accounting.policies import check_counts
from ctxlab.course.evidence import credit, gates, key_in, listed
from ctxlab.course.exercise import CLAUDE, Exercise
from ctxlab.course.rot.costs import (
    budget_for,
    cost_figure,
    priced_like,
    question_cost,
    remedy,
    usd_per_question,
)
from ctxlab.course.rot.figures import as_written, curves_figure, depth_figure, published_figure
from ctxlab.experiments import needles, rot
from ctxlab.experiments.intervals import accuracy, paired
from ctxlab.experiments.needles import Item
from ctxlab.experiments.plan import Trial
from ctxlab.experiments.published import FOLDER, study
from ctxlab.experiments.scoring import SCORED
from ctxlab.experiments.sweep import plan, sweep
from ctxlab.sources.client import connect
from ctxlab.sources.recorded import NotRecorded
from ctxlab.views.differences import difference
from ctxlab.views.plot import plot
from ctxlab.views.results import Shown, finding, say, table
from ctxlab.views.style import origin

__all__ = ["Item", "budget_for", "cost_figure", "key_in", "question_cost", "remedy", "usd_per_question"]

SMALLEST_MODEL = "smollm2-360m"  # It fails the ladder's harder tasks at any length, so it has one of its own.
# Below this at the shortest length, the model can hardly do the task, and a few answers would decide.
LEAST_BASELINE = 0.5
FILLER_GUESSES = ("neither", "unrelated filler", "related filler", "both")


def design(
    model: str, lengths: Sequence[int] | None = None, documents: int | None = None, preset: str = "quick"
) -> list[Trial]:
    if preset != "quick":
        lengths = lengths or rot.lengths_for(model, preset)[1:]
    if lengths is not None:
        lengths = listed("lengths", lengths, least=2)
    if documents is not None:
        check_counts(documents=documents)
    if model != SMALLEST_MODEL:
        return rot.ladder(model, lengths, documents or 8)
    return [
        trial
        for filler in ("related", "unrelated")
        for trial in rot.trials(model, ["literal"], lengths, documents=documents or 4, filler=filler)
    ]


@dataclass(frozen=True)
class TakenApart:
    """A trial taken apart, for the lesson to put together again."""

    before: list[str]
    needle: str
    after: list[str]
    question: str
    answer: str
    settings: dict[str, Any]  # The model, max_tokens and the system prompt.


def first_case(trials: Sequence[Trial]) -> TakenApart:
    request, labels = trials[0].request, trials[0].labels
    lines = request["messages"][0]["content"][0]["text"].strip().splitlines()[1:]
    place = lines.index(labels["needle"])
    settings = {name: value for name, value in request.items() if name != "messages"}
    return TakenApart(
        lines[:place], lines[place], lines[place + 1 :], labels["question"], labels["answer"], settings
    )


def ladder_of_tasks() -> Shown:
    examples = []
    for task in ("literal", "paraphrase", *needles.SHARED_TASKS, *needles.DIAL_TASKS):
        item = needles.items(task, distractors=2 if task == "nth" else 0)[0]
        notes = " ".join([*item.elsewhere, *item.earlier, item.needle, *item.later])
        examples.append((task, notes, item.question, item.answer or "unknown"))
    return table(pd.DataFrame(examples, columns=["task", "the notes say", "question", "answer"]))


def run(client: anthropic.Anthropic, trials: Sequence[Trial], batch: bool = False) -> pd.DataFrame:
    """A sweep, with a column `as_written` that also scores what each cut-off reply had said so far."""
    rows = sweep(client, trials, batch=batch)
    written = [
        trial.score(row["message"]) if row["outcome"] == "truncated" and row["reply"] else row["outcome"]
        for trial, row in zip(trials, rows.to_dict("records"), strict=True)
    ]
    return rows.assign(as_written=written)


def primary(rows: pd.DataFrame, filler: str = "related") -> pd.DataFrame:
    """The task that the design names for its main comparison: the one after the control, if there is one."""
    task: str = rows["task"].unique()[:2][-1]
    return rows[(rows["task"] == task) & (rows["filler"] == filler)]


def change(rows: pd.DataFrame) -> pd.Series:
    """The longest prompt against the shortest, question by question."""
    shortest, longest = rows["length"].min(), rows["length"].max()
    ends = rows[rows["length"].isin([shortest, longest])]
    return paired(ends, "length", on="question", baseline=shortest, cluster="document").iloc[0]


def curves(rows: pd.DataFrame) -> tuple[Any, ...]:
    task = primary(rows)["task"].iloc[0]
    longest = rows[(rows["task"] == task) & (rows["length"] == rows["length"].max())]
    fillers = paired(longest, "filler", on="question", baseline="unrelated", cluster="document")
    between = say(
        "In the longest prompt of the “{task}” task, related filler against unrelated is **{gap}**.",
        task=task,
        gap=difference(fillers.iloc[0]),
    )
    return curves_figure(rows, task), *_falls(rows), between


def _falls(rows: pd.DataFrame) -> Iterator[Shown]:
    for task, asked in rows.groupby("task", sort=False):
        yield say(
            "On the “{task}” task, the longest prompt against the shortest is **{related}** in related "
            "filler. In unrelated filler it is {unrelated}.",
            task=task,
            **{str(filler): difference(change(own)) for filler, own in asked.groupby("filler")},
        )


def second_model(first: str) -> tuple[Any, ...]:
    """The shipped run of the smallest model, whatever the lesson's own source is."""
    if first == SMALLEST_MODEL:
        return (say("That is the model above."),)
    rows = run(connect(), design(SMALLEST_MODEL))
    return curves_figure(rows, "literal"), *checks(rows), _halves(as_written(primary(rows)))


def harmful_filler(rows: pd.DataFrame) -> str | None:
    """Which of `FILLER_GUESSES` holds, or None if a filler has no question that was scored at both ends."""
    unrelated, related = (change(primary(rows, filler)) for filler in ("unrelated", "related"))
    if not (unrelated["n"] and related["n"]):
        return None
    return FILLER_GUESSES[int(unrelated["high"] < 0) + 2 * int(related["high"] < 0)]


def checks(rows: pd.DataFrame) -> tuple[Shown, Shown | None]:
    control = rows[(rows["task"] == rows["task"].iloc[0]) & (rows["filler"] == "unrelated")]
    verdict = gates(rows, easiest=control[control["length"] == control["length"].min()])
    longest = primary(rows)[lambda own: own["length"] == own["length"].max()]
    if not (longest["outcome"] == "truncated").any():
        return verdict, None
    return verdict, say(
        "In the longest related filler, {cut} of {asked} replies were cut off. As a cross-check, score them "
        "on what they had said. The longest prompt is then **{related}** in related filler, and "
        "{unrelated} in unrelated.",
        cut=(longest["outcome"] == "truncated").sum(),
        asked=len(longest),
        related=difference(change(as_written(primary(rows)))),
        unrelated=difference(change(as_written(primary(rows, "unrelated")))),
    )


def by_depth(rows: pd.DataFrame) -> Any:
    return finding(as_written(primary(rows)), lambda own: (depth_figure(own), _halves(own)))


def _halves(rows: pd.DataFrame) -> Shown:
    return say(
        "In the longest prompt against the shortest, accuracy is **{early}** for needles in the "
        "first half. For those in the second half it is **{late}**.",
        early=difference(change(rows[rows["depth"] < 0.5])),
        late=difference(change(rows[rows["depth"] >= 0.5])),
    )


def effective_length(curve: pd.DataFrame, keep: float = 0.85) -> float:
    """The longest prompt up to which accuracy stays at `keep` of its value at the shortest, as in NoLiMa.

    `curve` is one task's rows of `accuracy`. The result is NaN if the task fails even at the shortest.
    """
    curve = curve.dropna(subset="accuracy").sort_values("tokens")
    if curve.empty or (baseline := curve["accuracy"].iloc[0]) < LEAST_BASELINE:
        return math.nan
    holds = (curve["accuracy"] >= keep * baseline - 1e-9).cummin()
    return float(curve["tokens"][holds].iloc[-1])


def reaches(rows: pd.DataFrame) -> tuple[Shown, ...]:
    tasks = rows[rows["filler"] == "related"].groupby("task", sort=False)
    return tuple(reach(asked, f"On the “{task}” task,") for task, asked in tasks)


def reach(rows: pd.DataFrame, name: str) -> Shown:
    """One curve's effective length, in words."""
    curve = accuracy(rows, "length").dropna(subset="accuracy")
    tokens = effective_length(curve)
    if math.isnan(tokens):
        return say("{name} there is no effective length: under half is right at the start.", name=name)
    if tokens == curve["tokens"].max():
        return say(
            "{name} accuracy holds to the longest scored, **{tokens:,.0f} tokens**.", name=name, tokens=tokens
        )
    return say(
        "{name} accuracy holds to **{tokens:,.0f} tokens**, and is below the mark at {next:,.0f}.",
        name=name,
        tokens=tokens,
        next=curve["tokens"][curve["tokens"] > tokens].min(),
    )


def failure(rows: pd.DataFrame, task: str, filler: str, length: int, number: int) -> str:
    """One wrong answer. A reply that was cut off counts only if what it had said was wrong."""
    asked = rows[(rows["task"] == task) & (rows["filler"] == filler) & (rows["length"] == length)]
    if asked.empty:
        return "This task was never run in this filler at this length."
    scored = asked[asked["as_written"].isin(SCORED)]
    failed = scored[scored["as_written"] != "correct"]
    declined = (failed["as_written"] == "abstained").sum()
    heading = f"{len(failed)} wrong of {len(scored)} answered, {declined} by declining. {origin(asked)}."
    if unanswered := len(asked) - len(scored):
        reason = next(filter(None, asked["error"]), "refused, or cut off before any text")
        heading += f" {unanswered} got no answer: {textwrap.shorten(reason, 300)}"
    if not 1 <= number <= len(failed):
        return heading + f" Give a number from 1 to {len(failed)}." * bool(len(failed))
    row = failed.iloc[number - 1]
    fields = {
        **({"Link": _link(row)} if task == "two hops" else {}),
        "Needle": f"{row['needle']} ({row['depth']:.0%} of the way in)" if row["needle"] else "none",
        "Question": row["question"],
        "Reply": textwrap.shorten(row["reply"], 300) + " [cut off]" * (row["outcome"] == "truncated"),
    }
    return "\n".join([heading, *(f"{name + ':':10}{text}" for name, text in fields.items())])


def _link(row: pd.Series) -> str:
    """The sentence that says who has the role."""
    asked = needles.items(row["task"], int(row["document"]))
    return next(item.elsewhere[0] for item in asked if item.question == row["question"])


def published() -> pd.DataFrame:
    """Other people's scores for Claude on a long-context test, with their sources."""
    return pd.read_csv(FOLDER / "length_scores.csv")


def on_claude() -> tuple[Figure, Shown, Shown]:
    files = study("length")
    two = files.rows[files.rows["model"].isin(["claude-sonnet-4.5", "claude-opus-4.1"])]
    short, long = (
        paired(two[two["quartile"] == quartile], "model", on="item", baseline="claude-opus-4.1").iloc[0]
        for quartile in (1, 4)
    )
    sentence = say(
        "A short test does not predict a long one. On the shortest quarter of the files, Sonnet 4.5 against "
        "Opus 4.1 is {short}. On the longest quarter it is **{long}**.",
        short=difference(short, "files"),
        long=difference(long, "files"),
    )
    return published_figure(files, published()), sentence, credit(files)


def own_curve(
    client: anthropic.Anthropic,
    model: str,
    path: str | None,
    items: Sequence[Item],
    lengths: Sequence[int],
    documents: int,
) -> Any:
    """The reader's facts in the reader's text: a curve if `client` can answer, and otherwise the plan."""
    lengths = listed("lengths", lengths, least=1)
    if not path:
        return say("Set `my_text` in the first code cell to see your curve here.")
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as that.") from None
    try:
        rows = sweep(client, rot.own_trials(model, text, items, lengths, documents=documents))
    except NotRecorded:
        claude = priced_like(model)
        return say(
            'No recording answers your questions, so set `source = "live"` and a budget. On {claude}: {plan}',
            claude=claude,
            plan=plan(client, rot.own_trials(claude, text, items, lengths, documents=documents)),
        )
    return finding(rows, lambda own: (plot(own, x="length", cluster="document"), reach(own, "In your text,")))


def _questions_for(share: float, write: str = "cache_write_5m") -> int:
    rates = facts_of(CLAUDE)
    return next(
        n
        for n in count(1)
        if getattr(rates, write) + (n - 1) * rates.cache_read <= share * n * rates.input + 1e-9
    )


def _published_length(name: str) -> int:
    curve = published()[lambda scores: scores["model"] == name]
    return round(effective_length(curve.assign(accuracy=curve["score"] / 100)))


questions_per_document = Exercise(
    expected=lambda: _questions_for(0.1),
    misses=lambda: {
        _questions_for(0.1, "input"): "The first question writes the cache, at 1.25× the input price.",
        _questions_for(0.1, "cache_write_1h"): "That is the 1-hour write. The sweep uses the 5-minute one.",
        _questions_for(0.25): "That brings it to a quarter. The target here is a tenth.",
    },
    hint="One write and n − 1 reads, divided by n, must come to at most 0.1. A read costs 0.05 here.",
    working="(1.25 + 0.05 × (n − 1)) / n ≤ 0.1 gives n ≥ 24.",
)

sonnet_effective_length = Exercise(
    expected=lambda: _published_length("Claude Sonnet 5"),
    misses=lambda: {
        65_536: "That is the first length that falls short. The effective length is the last one that holds.",
        _published_length("Claude Opus 5"): "That is Opus 5's. Sonnet 5 falls earlier.",
        facts_of("claude-sonnet-5").window: "That is the window: what fits, not what is recalled.",
    },
    hint="Take 85% of the score at 8,192 tokens, and find the last length before the curve drops under it.",
    working="85% of 96.4 is 81.9. The score is 87.9 at 32,768 tokens and 68.0 at 65,536.",
)
