"""The dollars of lesson 02: of a long prompt, of cutting it down by search, and of running it on Claude."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import anthropic
import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting import models
from ctxlab.accounting.session import described, run_session, total_usd
from ctxlab.accounting.usage import Usage, price
from ctxlab.course.exercise import CLAUDE
from ctxlab.course.rot.figures import as_written, dollars_figure, remedy_figure
from ctxlab.experiments import rot
from ctxlab.experiments.intervals import accuracy, paired
from ctxlab.experiments.plan import Trial
from ctxlab.experiments.settings import settings
from ctxlab.experiments.sweep import sweep
from ctxlab.sources.recorded import NotRecorded
from ctxlab.views.differences import difference
from ctxlab.views.results import Shown, code, finding, say, table

QUESTION_TOKENS, REPLY_TOKENS = 12, 12
SEARCHED_TOKENS = 250  # Twelve lines, the question and the system prompt.
WHOLE = "whole document"


def usd_per_question(
    tokens: float, model: str, questions: int = 10, *, cached: bool = True, reply: int = REPLY_TOKENS
) -> float:
    """The calculated price of one question, when `questions` are asked in a row of a prompt this long."""
    sizes: dict[str, Any] = {"base": max(round(tokens) - QUESTION_TOKENS, 0), "task": QUESTION_TOKENS}
    first, later = (
        total_usd(
            run_session(described(1, model, output=reply, warm=warm, **sizes), ttl="5m" if cached else None)
        )
        for warm in (False, True)
    )
    return (first + (questions - 1) * later) / questions


def question_cost(prompt_tokens: int, questions: int, reply_tokens: int, priced_as: str) -> Shown:
    facts = models.model(priced_as)
    if prompt_tokens > facts.window:
        raise ValueError(f"{prompt_tokens:,} tokens do not fit the window of {priced_as}, {facts.window:,}.")
    uncached, cached = (
        questions * usd_per_question(prompt_tokens, priced_as, questions, cached=is_on, reply=reply_tokens)
        for is_on in (False, True)
    )
    return say(
        "Calculated for {model}: these questions cost **{uncached:$3}** with no cache, and **{cached:$3}** "
        "with a marker on the document, if each follows the last within five minutes.",
        model=priced_as,
        uncached=uncached,
        cached=cached,
    )


def priced_like(model: str) -> str:
    """A local model is free, so Claude's prices stand in to show the shape."""
    return model if models.model(model).is_claude else CLAUDE


def _with_dollars(points: pd.DataFrame, priced_as: str) -> pd.DataFrame:
    return points.assign(
        uncached=[usd_per_question(tokens, priced_as, cached=False) for tokens in points["tokens"]],
        cached=[usd_per_question(tokens, priced_as) for tokens in points["tokens"]],
    )


def cost_figure(rows: pd.DataFrame, model: str) -> Figure:
    points = accuracy(as_written(rows), "length", cluster="document")
    return dollars_figure(_with_dollars(points, priced_like(model)), priced_like(model))


def remedy_trials(model: str, length: int, documents: int) -> list[Trial]:
    """The ladder's questions on its longest documents: whole, after one search and after two."""
    whole = [trial for trial in rot.ladder(model, [length], documents) if trial.labels["filler"] == "related"]
    arms = {WHOLE: whole, "one search": rot.searched(whole, 1), "two searches": rot.searched(whole, 2)}
    return [
        replace(
            trial, labels={**trial.labels, "context": name, "kept": trial.labels["needle"] in _text_of(trial)}
        )
        for name, trials in arms.items()
        for trial in trials
    ]


def remedy(client: anthropic.Anthropic, model: str, rows: pd.DataFrame, batch: bool = False) -> Any:
    """Accuracy against dollars if `client` can answer the trials, and otherwise what needs no model."""
    trials = remedy_trials(model, int(rows["length"].max()), rows["document"].nunique())
    try:
        answered = sweep(client, trials, batch=batch)
    except NotRecorded:
        return _without_a_model(trials, model, rows["tokens"][rows["length"] == rows["length"].max()].mean())
    return finding(answered, lambda own: _with_a_model(own, priced_like(model)))


def _with_a_model(rows: pd.DataFrame, priced_as: str) -> tuple[Any, ...]:
    points = _with_dollars(accuracy(rows, ["task", "context"], cluster="document"), priced_as)
    sentences = []
    for task, asked in rows.groupby("task", sort=False):
        changes = paired(asked, "context", on="question", baseline=WHOLE, cluster="document")
        sentences.append(
            say(
                "On the “{task}” task, accuracy against the whole document is **{two}** after two searches, "
                "and {one} after one.",
                task=task,
                one=difference(changes.iloc[0]),
                two=difference(changes.iloc[1]),
            )
        )
    primary = rows["task"].unique()[1]
    return remedy_figure(points, primary, priced_as), *sentences, *_how_search_fails(rows, primary)


def _how_search_fails(rows: pd.DataFrame, primary: str) -> Iterator[Shown]:
    once = rows[(rows["task"] == primary) & (rows["context"] == "one search")]
    right = once["outcome"] == "correct"
    yield say(
        "One search kept the needle for {kept} of the {n} “{task}” questions. The model got {with_it} of "
        "those right, and {without} of the rest.",
        kept=once["kept"].sum(),
        n=len(once),
        task=primary,
        with_it=right[once["kept"]].sum(),
        without=right[~once["kept"]].sum(),
    )
    unanswerable = rows[(rows["needle"] == "") & (rows["context"] != WHOLE)]
    if len(unanswerable):
        both = paired(unanswerable, "context", on="question", baseline="one search", cluster="document")
        yield say(
            "Where there is no answer, two searches against one is **{change}**. The design did not name "
            "that comparison.",
            change=difference(both.iloc[0]),
        )


def _without_a_model(trials: Sequence[Trial], model: str, whole_tokens: float) -> tuple[Shown, Shown]:
    asked = pd.DataFrame(
        {**trial.labels, "text": trial.request["system"] + _text_of(trial)}
        for trial in trials
        if trial.labels["needle"]
    )
    shares = asked.pivot_table("kept", "context", "task", sort=False)
    characters = asked["text"].str.len().groupby(asked["context"]).mean()
    tokens = (whole_tokens * characters / characters[WHOLE]).round(-1)
    usd = tokens.map(lambda each: 1_000 * usd_per_question(each, priced_like(model), cached=False))
    summary = shares.add_prefix("needle kept, ").assign(**{"tokens, about": tokens, "1,000 questions": usd})
    formats = dict.fromkeys(summary.columns[:-2], ".0%") | {"1,000 questions": "$"}
    return say(
        "No recording of {model} answers these trials, so **the remedy's accuracy is not measured here**; a "
        "live run draws it against dollars. This much is calculated with no model, on {n} questions a task, "
        "at {priced_as} prices with no cache.",
        model=model,
        n=len(asked) // shares.size,
        priced_as=priced_like(model),
    ), table(summary, formats)


def _text_of(trial: Trial) -> str:
    content = trial.request["messages"][0]["content"]
    return content if isinstance(content, str) else "".join(block["text"] for block in content)


def budget_for(claude_model: str, longest_prompt: int, documents: int) -> tuple[Shown, Shown]:
    """What the lesson costs live. It is priced from the design, since building every prompt takes seconds."""
    facts = models.model(claude_model)
    if longest_prompt > 0.96 * facts.window:
        raise ValueError(
            f"On {claude_model}, the longest prompt is at most {0.96 * facts.window:,.0f} tokens."
        )
    lengths = [length for length in (4_000, 16_000, 64_000, 256_000) if 1.5 * length <= longest_prompt]
    lengths.append(longest_prompt)
    # Every length in related filler and both ends in unrelated filler, then the remedy's two searches.
    prompts = [*lengths, lengths[0], lengths[-1], SEARCHED_TOKENS, SEARCHED_TOKENS]
    questions = 3 * 10 * documents
    most = settings(claude_model, rot.ROOMY_ANSWER_TOKENS)["max_tokens"]
    short, full = (
        questions * sum(usd_per_question(tokens, claude_model, reply=reply) for tokens in prompts)
        for reply in (REPLY_TOKENS, most)
    )
    # Each of four workers reserves the worst case of its request, whose tokens are counted generously.
    spare = 4 * price(Usage(cache_write_5m=min(4 * longest_prompt, facts.largest_window), output=most), facts)
    settings_to_paste = (
        f'source = "live"\nmodel = "{claude_model}"\nlengths = {lengths}\ndocuments = {documents}\n'
        f"budget_usd = {math.ceil(full + spare)}"
    )
    return say(
        "Calculated for {model}: {requests:,} requests cost about **{short:$}** if replies are one sentence, "
        "and {full:$} if each uses all its {most:,} tokens. The budget covers that, and what is reserved for "
        "requests in flight.",
        model=claude_model,
        requests=questions * len(prompts),
        short=short,
        full=full,
        most=most,
    ), code(settings_to_paste)
