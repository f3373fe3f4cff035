"""Context rot: the same seeded questions, asked of longer and longer notes.

`cases`, `notes` and `score` are the parts for `evaluate`. `trials` and `ladder` join them for `sweep`.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import check_counts
from ctxlab.experiments import haystack
from ctxlab.experiments.judge import is_free_text
from ctxlab.experiments.needles import HARD_TASKS, SHARED_TASKS, TASKS, Item, items, related
from ctxlab.experiments.plan import Trial
from ctxlab.experiments.scoring import ANSWER_LINE, Outcome, Value, score_value, text_of
from ctxlab.experiments.settings import REPLY_TOKENS, settings

INSTRUCTION = f"Answer the question from the notes. {ANSWER_LINE}"
LADDER_LENGTHS = (350, 1_000, 2_500, 6_400)
# Published Claude scores fall on the i-th of eight look-alikes, and on walks of several steps.
HARD_SETTINGS: dict[str, Any] = {"distractors": 7, "hops": 5}
SEARCH_LINES = 12

# The small models were recorded with this instruction and little room, and any change needs a new recording.
_RECORDED = ("smollm2-360m", "smollm3-3b")
_AS_RECORDED = (
    "Give one answer from the notes, in a short sentence. If the notes do not say, answer: unknown."
)
_LADDER_TOKENS, _TRIAL_TOKENS = 120, 40
# Characters a token, by filler and tokenizer. They only aim at a length: figures use the reported tokens.
_DENSITY = {
    "unrelated": {"3.0": 4.25, "4.7": 2.8, "smollm3-3b": 4.8},
    "related": {"3.0": 2.68, "4.7": 1.87, "smollm3-3b": 3.3},
}
_FACT_DENSITY = 3.9
_FRAME_TOKENS = 55


class Planted(NamedTuple):
    """What one document holds besides filler, at every length."""

    facts: tuple[tuple[float, str], ...]  # Each sentence, after its depth from 0 to 1.
    needles: tuple[str, ...]
    answers: tuple[Value, ...]


@dataclass(frozen=True)
class Case:
    task: str
    document: int
    question: str
    answer: Value | None  # None if the notes do not say.
    needle: str  # The sentence that holds the answer.
    depth: float
    facts: Sequence[str] = field(repr=False)  # The needle, with the sentences that lead to it.
    rivals: Sequence[Value] = field(repr=False)
    planted: Planted = field(repr=False)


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


def design_for(model: str) -> tuple[tuple[str, ...], dict[str, Any], list[int]]:
    """Three tasks, their difficulty as arguments of `cases`, and the usual lengths.

    The first task is the control. Claude may well get a small model's tasks right at any length, so its
    other two are harder.
    """
    if models.model(model).is_claude:
        return ("one hop", *HARD_TASKS), HARD_SETTINGS, lengths_for(model)[1:]
    return SHARED_TASKS, {}, list(LADDER_LENGTHS)


def cases(
    tasks: Iterable[str] = SHARED_TASKS,
    documents: int = 8,
    *,
    distractors: int = 2,
    hops: int = 3,
    depth: float | None = None,
    seed: int = 0,
) -> list[Case]:
    """Ten questions for each task and document. `depth` from 0 to 1 pins the needles to one place."""
    check_counts(documents=documents)
    tasks = list(tasks)
    return [
        case
        for document in range(seed, seed + documents)
        for task in tasks
        for case in _placed(items(task, document, distractors, hops), task, document, depth)
    ]


def notes(case: Case, model: str, length: int, filler: str = "related") -> str:
    """The case's document, one sentence a line, with enough filler for a prompt of about `length` tokens."""
    if filler not in _DENSITY:
        raise ValueError(
            f'filler must be "unrelated" or "related", not {filler!r}. For a text, use own_trials.'
        )
    planted = case.planted
    return _generated(planted.facts, planted.needles, case.document, model, length, filler)


def settings_for(model: str, max_tokens: int | None = None) -> Json:
    """All of a request but its messages."""
    if model in _RECORDED:
        return settings(model, max_tokens or _LADDER_TOKENS) | {"system": _AS_RECORDED}
    return settings(model, max_tokens or REPLY_TOKENS) | {"system": INSTRUCTION}


def score(case: Case, reply: Any) -> Outcome:
    return score_value(text_of(reply), case.answer, case.rivals, others=case.planted.answers)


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
    max_tokens: int | None = None,
) -> list[Trial]:
    """Every task at every length, for `sweep`."""
    asked = cases(tasks, documents, distractors=distractors, hops=hops, depth=depth, seed=seed)
    fixed = settings_for(model, max_tokens or (_TRIAL_TOKENS if model in _RECORDED else None))
    labels = {"filler": filler, "distractors": distractors}
    return [
        _trial(case, notes(case, model, length, filler), fixed, labels | {"length": length})
        for length in lengths or lengths_for(model)
        for case in asked
    ]


def ladder(
    model: str, lengths: Iterable[int] | None = None, documents: int = 8, seed: int = 0
) -> list[Trial]:
    """The tasks of `design_for`, at every length in related filler and at both ends in unrelated filler."""
    check_counts(documents=documents)
    tasks, difficulty, usual = design_for(model)
    lengths = sorted(lengths or usual)
    room = _LADDER_TOKENS if model in _RECORDED else None
    return [
        trial
        for document in range(seed, seed + documents)
        for filler, sizes in (("related", lengths), ("unrelated", sorted({lengths[0], lengths[-1]})))
        for trial in trials(
            model, tasks, sizes, documents=1, filler=filler, seed=document, max_tokens=room, **difficulty
        )
    ]


def searched(whole: Iterable[Trial], searches: int = 2) -> list[Trial]:
    """The same trials, each with its notes cut down to the lines that a keyword search finds for it."""
    made = []
    for trial in whole:
        text, question = (block["text"] for block in trial.request["messages"][0]["content"])
        kept = haystack.search(text.removeprefix("Notes:\n").strip(), question, SEARCH_LINES, searches)
        messages = [{"role": "user", "content": f"Notes:\n{kept}\n\n{question}"}]
        made.append(replace(trial, request=trial.request | {"messages": messages}, group=None))
    return made


def own_trials(
    model: str,
    text: str,
    asked: Sequence[Item],
    lengths: Iterable[int],
    *,
    documents: int = 4,
    max_tokens: int = REPLY_TOKENS,
) -> list[Trial]:
    """Your own facts, planted in your own text. Each document starts at a different place in it.

    For questions about what a text already says, or for answers in free text, use `documents.experiment`.
    """
    check_counts(documents=documents)
    lines = haystack.sentences_of(text)
    if not lines or not asked:
        raise ValueError("Give some text, and at least one Item to ask about.")
    for item in asked:
        if item.answer is not None and not item.needle.strip():
            raise ValueError(f"{item.question!r} needs the needle sentence that gives its answer.")
        if is_free_text(item.answer):
            raise ValueError(
                f"The answer to {item.question!r} is free text, which needs a judge: use "
                "documents.experiment(..., judge=...), or shorten it to a name or a number."
            )
    density = haystack.density("\n".join(lines), model)
    fixed, made = settings(model, max_tokens) | {"system": INSTRUCTION}, []
    for length in lengths:
        for document in range(documents):
            own, start = _placed(asked, "own", document, None), document * len(lines) // documents
            page = _filled(own[0].planted.facts, lines[start:] + lines[:start], density, model, length)
            made += [
                _trial(case, page, fixed, {"filler": "own", "distractors": 0, "length": length})
                for case in own
            ]
    return made


def _placed(asked: Sequence[Item], task: str, document: int, depth: float | None) -> list[Case]:
    if depth is not None and not 0 <= depth <= 1:
        raise ValueError("depth must be between 0 (the start) and 1 (the end).")
    rng = random.Random(f"depths {document}")
    spread = rng.sample([(slot + 0.5) / len(asked) for slot in range(len(asked))], len(asked))
    placed = list(zip(asked, spread if depth is None else [depth] * len(asked), strict=True))
    facts = []
    for item, place in placed:
        facts += [(place * rng.random(), sentence) for sentence in item.earlier]
        facts += [(rng.random(), sentence) for sentence in item.elsewhere]
        facts += [(place, item.needle)] if item.needle else []
        facts += [(place + (1 - place) * rng.random(), sentence) for sentence in item.later]
    answers = tuple(item.answer for item in asked if item.answer is not None)
    planted = Planted(tuple(facts), tuple(item.needle for item in asked), answers)
    return [
        Case(
            task,
            document,
            item.question,
            item.answer,
            needle,
            place,
            _needed(task, item),
            item.rivals,
            planted,
        )
        for item, place in placed
        for needle in ["" if item.answer is None else item.needle]
    ]


def _needed(task: str, item: Item) -> list[str]:
    if item.answer is None:
        return []
    links = {"two hops": 1, "chain": item.question.count("manager") + 1}.get(task, 0)
    return [*item.elsewhere[:links], *item.earlier, item.needle, *item.later]


@lru_cache(maxsize=1)  # Questions come one document after another.
def _generated(
    facts: Sequence[tuple[float, str]],
    needles: Sequence[str],
    seed: int,
    model: str,
    length: int,
    filler: str,
) -> str:
    density = _DENSITY[filler].get(model) or _DENSITY[filler][min(models.model(model).tokenizer, "4.7")]
    rng = random.Random(f"filler {seed}")
    lines = related(rng, needles) if filler == "related" else haystack.unrelated(rng)
    return _filled(facts, lines, density, model, length)


def _filled(
    facts: Sequence[tuple[float, str]], filler: Iterable[str], density: float, model: str, length: int
) -> str:
    if not 0 < length <= min(models.model(model).window, haystack.MOST_TOKENS):
        raise ValueError(f"A length of {length:,} tokens does not fit the window of {model}.")
    planted = sum(len(sentence) + 1 for _, sentence in facts) / _FACT_DENSITY
    return haystack.plant(facts, filler, (length - _FRAME_TOKENS - planted) * density)


def _trial(case: Case, text: str, fixed: Json, labels: Json) -> Trial:
    """A cache breakpoint after the notes lets a document's other questions read them from the cache."""
    cached = {"type": "text", "text": f"Notes:\n{text}\n\n", "cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "content": [cached, {"type": "text", "text": case.question}]}]
    own = {name: getattr(case, name) for name in ("document", "depth", "question", "answer", "needle")}
    return Trial(
        fixed | {"messages": messages}, partial(score, case), {"task": case.task} | labels | own, hash(text)
    )
