"""The context-rot ladder: the same seeded questions, asked of longer and longer documents."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ctxlab.accounting import models
from ctxlab.accounting.policies import check_counts
from ctxlab.accounting.tokens import text_tokens
from ctxlab.experiments import haystack
from ctxlab.experiments.needles import DIAL_TASKS, SHARED_TASKS, TASKS, Item, items, related
from ctxlab.experiments.plan import Trial
from ctxlab.experiments.scoring import Outcome, Value, score_value, text_of
from ctxlab.experiments.settings import settings

INSTRUCTION = "Give one answer from the notes, in a short sentence. If the notes do not say, answer: unknown."
ANSWER_TOKENS = 40
ROOMY_ANSWER_TOKENS = 120
LADDER_LENGTHS = (350, 1_000, 2_500, 6_400)
# Published Claude scores fall on the i-th of eight look-alikes, and on walks of several steps.
HARD_END: dict[str, Any] = {"distractors": 7, "hops": 5}
SEARCH_LINES = 12

# Characters a token, by filler and tokenizer. They only aim at a length: figures use the reported tokens.
_DENSITY = {
    "unrelated": {"3.0": 4.25, "4.7": 2.8, "smollm3-3b": 4.8},
    "related": {"3.0": 2.68, "4.7": 1.87, "smollm3-3b": 3.3},
}
_FACT_DENSITY = 3.9
_FRAME_TOKENS = 55


def lengths_for(model: str, preset: str = "quick") -> list[int]:
    """Document lengths in tokens. "quick" stops at 64,000; "full" goes to the edge of the model's window."""
    if preset not in ("quick", "full"):
        raise ValueError(f'preset must be "quick" or "full", not {preset!r}.')
    window = models.model(model).window
    if window < 20_000:
        return [length for length in (250, 600, 1_200, 2_500, 6_500) if length < 0.8 * window]
    ladder = [1_000, 4_000, 16_000, 64_000, 128_000, 256_000, 512_000][: 4 if preset == "quick" else None]
    edge = round(window * 0.96) if window >= 200_000 else round(window * 0.8)
    return [length for length in ladder if length < edge] + [edge] * (preset == "full")


def trials(
    model: str,
    tasks: Iterable[str] = TASKS,
    lengths: Iterable[int] | None = None,
    *,
    documents: int = 4,
    distractors: int = 2,
    hops: int = 3,
    depth: float | None = None,
    filler: str = "unrelated",
    seed: int = 0,
) -> list[Trial]:
    """Every task at every length. `depth` from 0 to 1 pins the needles; by default they are spread evenly."""
    if filler not in _DENSITY:
        raise ValueError(
            f'filler must be "unrelated" or "related", not {filler!r}. For a text, use own_trials.'
        )
    density = _DENSITY[filler].get(model) or _DENSITY[filler][min(models.model(model).tokenizer, "4.7")]
    check_counts(documents=documents)
    tasks, made = list(tasks), []
    for length in lengths or lengths_for(model):
        for document in range(seed, seed + documents):
            for task in tasks:
                asked = items(task, document, distractors, hops)
                rng = random.Random(f"filler {document}")
                lines = related(rng, asked) if filler == "related" else haystack.unrelated(rng)
                labels = {"task": task, "filler": filler, "distractors": distractors}
                made += _ask(model, asked, lines, density, length, document, depth, labels)
    return made


def ladder(
    model: str, lengths: Iterable[int] | None = None, documents: int = 8, seed: int = 0
) -> list[Trial]:
    """Three tasks, at every length in related filler and at both ends in unrelated filler.

    The first task is the control. Claude may well get a small model's tasks right at any length, so its
    other two come from the hard end of the dial.
    """
    check_counts(documents=documents)
    if models.model(model).is_claude:
        tasks, dial, usual = ("one hop", *DIAL_TASKS), HARD_END, lengths_for(model)[1:]
    else:
        tasks, dial, usual = SHARED_TASKS, {}, list(LADDER_LENGTHS)
    lengths = sorted(lengths or usual)
    return [
        replace(trial, request=trial.request | settings(model, ROOMY_ANSWER_TOKENS))
        for document in range(seed, seed + documents)
        for filler, sizes in (("related", lengths), ("unrelated", sorted({lengths[0], lengths[-1]})))
        for trial in trials(model, tasks, sizes, documents=1, filler=filler, seed=document, **dial)
    ]


def searched(whole: Iterable[Trial], searches: int = 2) -> list[Trial]:
    """The same trials, each with its notes cut down to the lines that a keyword search finds for it.

    Each search after the first adds the best line so far to the question, which is how it follows a hop.
    """
    made = []
    for trial in whole:
        notes, question = (block["text"] for block in trial.request["messages"][0]["content"])
        kept = haystack.search(notes.removeprefix("Notes:\n").strip(), question, SEARCH_LINES, searches)
        messages = [{"role": "user", "content": f"Notes:\n{kept}\n\n{question}"}]
        made.append(replace(trial, request=trial.request | {"messages": messages}, group=None))
    return made


def own_trials(
    model: str, text: str, asked: Sequence[Item], lengths: Iterable[int], *, documents: int = 4
) -> list[Trial]:
    """Your own questions, planted in your own text. Each document starts at a different place in it."""
    check_counts(documents=documents)
    lines = haystack.sentences_of(text)
    if not lines or not asked:
        raise ValueError("Give some text, and at least one Item to ask about.")
    for item in asked:
        if item.answer is not None and not item.needle.strip():
            raise ValueError(f"{item.question!r} needs the needle sentence that gives its answer.")
    sample = "\n".join(lines[:: 1 + len(text) // 50_000])[:100_000]
    density = len(sample) / text_tokens(sample, models.model(model))
    labels = {"task": "own", "filler": "own", "distractors": 0}
    made = []
    for length in lengths:
        for document in range(documents):
            start = document * len(lines) // documents
            made += _ask(model, asked, lines[start:] + lines[:start], density, length, document, None, labels)
    return made


def _ask(
    model: str,
    asked: Sequence[Item],
    filler: Iterable[str],
    density: float,
    length: int,
    document: int,
    depth: float | None,
    labels: dict[str, Any],
) -> list[Trial]:
    """All the questions about one document, which is marked so that it is paid for in full only once."""
    if not 0 < length <= min(models.model(model).window, haystack.MOST_TOKENS):
        raise ValueError(f"A length of {length:,} tokens does not fit the window of {model}.")
    if depth is not None and not 0 <= depth <= 1:
        raise ValueError("depth must be between 0 (the start) and 1 (the end).")
    rng = random.Random(f"depths {document}")
    spread = rng.sample([(slot + 0.5) / len(asked) for slot in range(len(asked))], len(asked))
    depths = spread if depth is None else [depth] * len(asked)
    facts = []
    for item, place in zip(asked, depths, strict=True):
        facts += [(place * rng.random(), sentence) for sentence in item.earlier]
        facts += [(rng.random(), sentence) for sentence in item.elsewhere]
        facts += [(place, item.needle)] if item.needle else []
        facts += [(place + (1 - place) * rng.random(), sentence) for sentence in item.later]
    planted = sum(len(sentence) + 1 for _, sentence in facts) / _FACT_DENSITY
    text = haystack.plant(facts, filler, (length - _FRAME_TOKENS - planted) * density)
    answers = [item.answer for item in asked if item.answer is not None]
    notes = {"type": "text", "text": f"Notes:\n{text}\n\n", "cache_control": {"type": "ephemeral"}}
    return [
        Trial(
            {
                **settings(model, ANSWER_TOKENS),
                "system": INSTRUCTION,
                "messages": [{"role": "user", "content": [notes, {"type": "text", "text": item.question}]}],
            },
            partial(_score, item, answers),
            labels
            | {"length": length, "document": document, "depth": place}
            | {
                "question": item.question,
                "answer": item.answer,
                "needle": "" if item.answer is None else item.needle,
            },
            group=hash(text),
        )
        for item, place in zip(asked, depths, strict=True)
    ]


def _score(item: Item, answers: list[Value], message: Any) -> Outcome:
    return score_value(text_of(message), item.answer, item.rivals, others=answers)
