"""Lesson 02: context rot. Its sample sizes, its calculator and its exercises."""

import math
import textwrap
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import pandas as pd

from ctxlab.accounting.models import model as facts_of
from ctxlab.accounting.policies import check_counts
from ctxlab.accounting.session import described, run_session, total_usd
from ctxlab.course.exercise import CLAUDE, Exercise, usd
from ctxlab.course.parameters import key_in as key_in
from ctxlab.course.parameters import listed
from ctxlab.experiments import rot
from ctxlab.experiments.intervals import paired
from ctxlab.experiments.published import FOLDER
from ctxlab.experiments.scoring import SCORED
from ctxlab.views.results import Shown, say, table
from ctxlab.views.style import origin

RECORDED_MODEL = "smollm3-3b"
GUESSES = ("all the notes", "the twelve lines", "no clear difference")
QUESTION_TOKENS = 12
# Below this at the shortest length, the model can hardly do the task, and a few answers would decide.
LEAST_BASELINE = 0.5


class Design(NamedTuple):
    model: str
    tasks: tuple[str, ...]
    difficulty: dict[str, Any]
    lengths: list[int]
    documents: int
    priced_as: str | None  # A local model is free, so Claude's prices stand in.


def design(
    model: str = RECORDED_MODEL,
    lengths: Sequence[int] | None = None,
    documents: int | None = None,
    preset: str = "quick",
) -> Design:
    """The lesson's parameters, checked and with their defaults filled in."""
    tasks, difficulty, usual = rot.design_for(model)
    if preset != "quick":
        usual = rot.lengths_for(model, preset)[1:]
    check_counts(documents=(documents := 8 if documents is None else documents))
    lengths = usual if lengths is None else listed("lengths", lengths, least=2)
    return Design(model, tasks, difficulty, lengths, documents, None if facts_of(model).is_claude else CLAUDE)


def examples(cases: Sequence[rot.Case]) -> Shown:
    """The first case of each task."""
    firsts = pd.DataFrame(map(vars, cases)).drop_duplicates("task")
    shown = firsts.assign(facts=[" ".join(facts) or "nothing" for facts in firsts["facts"]])
    columns = {"task": "task", "facts": "the notes say", "question": "question", "answer": "answer"}
    return table(shown.fillna({"answer": "unknown"})[list(columns)].rename(columns=columns))


def failure(rows: pd.DataFrame, cases: Sequence[rot.Case], task: str, length: int, number: int) -> str:
    """One reply that was not right, beside the facts that it needed."""
    asked = rows[(rows["task"] == task) & (rows["arm"] == length) & rows["outcome"].isin(SCORED)]
    if asked.empty:
        return "No reply to this task was scored at this length."
    failed = asked[asked["outcome"] != "correct"]
    declined = (failed["outcome"] == "abstained").sum()
    heading = (
        f"{len(failed)} of {len(asked)} were not right, and {declined} of those declined. {origin(asked)}."
    )
    if not 1 <= number <= len(failed):
        return heading + f" Give a number from 1 to {len(failed)}." * bool(len(failed))
    row = failed.iloc[number - 1]
    fields = {
        "Facts": " ".join(cases[row["case"]].facts) or "none",
        "Question": row["question"],
        "Reply": textwrap.shorten(row["reply"], 600),
    }
    return "\n".join([heading, *(f"{name + ':':10}{text}" for name, text in fields.items())])


def winning_guess(rows: pd.DataFrame, task: str) -> str | None:
    """Which of `GUESSES` holds on a task, or None if no question was scored both ways."""
    both = rows[(rows["task"] == task) & rows["arm"].isin(["long", "one search"])]
    if both["arm"].nunique() < 2:
        return None
    change = paired(both, "arm", on="case", baseline="long", cluster="document").iloc[0]
    return GUESSES[0 if change["high"] < 0 else 1 if change["low"] > 0 else 2] if change["n"] else None


def question_cost(prompt_tokens: int, questions: int, reply_tokens: int, priced_as: str) -> Shown:
    window = facts_of(priced_as).window
    if prompt_tokens > window:
        raise ValueError(f"{prompt_tokens:,} tokens do not fit the window of {priced_as}, {window:,}.")
    sizes: dict[str, Any] = {"base": max(prompt_tokens - QUESTION_TOKENS, 0), "task": QUESTION_TOKENS}
    first, later = (
        described(1, priced_as, output=reply_tokens, warm=warm, **sizes) for warm in (False, True)
    )
    return say(
        "Calculated for {model}: these questions cost **{uncached:$3}** with no cache, and **{cached:$3}** "
        "with a cache breakpoint after the document, if each follows the last within five minutes.",
        model=priced_as,
        uncached=questions * total_usd(run_session(first, ttl=None)),
        cached=total_usd(run_session(first, ttl="5m"))
        + (questions - 1) * total_usd(run_session(later, ttl="5m")),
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


def published() -> pd.DataFrame:
    """Other people's scores for Claude on a long-context test, with their sources."""
    return pd.read_csv(FOLDER / "length_scores.csv")


def _questions_for(share: float, write: str = "cache_write_5m") -> int:
    return next(n for n in count(1) if usd(**{write: 1}, cache_read=n - 1) <= share * usd(input=n) + 1e-15)


def _published_length(name: str) -> int:
    curve = published()[lambda scores: scores["model"] == name]
    return round(effective_length(curve.assign(accuracy=curve["score"] / 100)))


questions_per_document = Exercise(
    expected=lambda: _questions_for(0.1),
    misses=lambda: {
        _questions_for(0.1, "input"): "The first question writes the cache, at 1.25× the input price.",
        _questions_for(0.1, "cache_write_1h"): "That is the 1-hour write. Use the 5-minute one.",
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
