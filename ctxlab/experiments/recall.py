"""`probe`'s experiment on generated histories, in which five kinds of fact are planted."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import anthropic

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import (
    CapOutput,
    ClearToolResults,
    Compact,
    Memory,
    Policy,
    Truncate,
    check_counts,
)
from ctxlab.experiments.questioning import Answers, Questioning
from ctxlab.experiments.rebuild import GENERAL_PROMPT, NOTES_AS_TEXT, SUMMARISE, Transcript, Wording
from ctxlab.experiments.recall_history import SYSTEM, TOOLS, story
from ctxlab.experiments.scoring import Outcome, score_value, text_of

__all__ = [
    "GENERAL_PROMPT",
    "INSTRUCTIONS",
    "TOOLS",
    "design",
    "experiment_policies",
    "recall",
    "standard_policies",
    "story",
]

_NO_FILLER = "Leave out what the workers did."
INSTRUCTIONS = (
    f"{SUMMARISE}. Write one paragraph, which must give exactly: the user's naming and signing rules, each "
    "library chosen and what for, each file path edited and why, each checksum and row count, and the "
    f"current port and ticket. {_NO_FILLER}"
)
_FOR_A_SMALL_MODEL = Wording("{} Answer in a few words.", None, f"{NOTES_AS_TEXT} {_NO_FILLER}", 150)


class Scale(NamedTuple):
    results: int  # Multiplies the length of each tool result.
    trigger: int
    writing: int  # The most that a summary or a note may take.


SMALL = Scale(1, 1_500, 1_000)
FULL_SIZE = Scale(80, 70_000, 16_000)


def scale_for(model: str) -> Scale:
    return FULL_SIZE if models.model(model).is_claude else SMALL


def standard_policies(trigger: int) -> dict[str, Policy]:
    clear = ClearToolResults(trigger, keep=3, clear_at_least=trigger // 4)
    return {
        "keep everything": Policy(),
        "truncate": Policy(truncate=Truncate(trigger, keep_tokens=trigger // 2)),
        "filter output": Policy(cap=CapOutput(trigger // 40)),
        "clear": Policy(clear=clear),
        "clear + memory": Policy(clear=clear, memory=Memory()),
        "compact": Policy(compact=Compact(trigger)),
        "compact + memory": Policy(compact=Compact(trigger), memory=Memory()),
    }


def experiment_policies(trigger: int) -> dict[str, Policy]:
    """The arms that are recorded."""
    standard = standard_policies(trigger)
    names = ("keep everything", "truncate", "clear", "compact", "compact + memory")
    instructed = Policy(compact=Compact(trigger, instructions=INSTRUCTIONS))
    return {name: standard[name] for name in names} | {"compact + instructions": instructed}


def recall(
    client: anthropic.Anthropic,
    model: str,
    policies: Mapping[str, Policy],
    lengths: Sequence[int] = (8, 20),
    histories: int = 8,
    scale: Scale | None = None,
) -> Answers:
    """Live through each history under each policy, and ask its ten questions after each number of turns.

    The rows are those of `probe`, with the `kind` of each fact. `scale` sets the size of the tool results
    and of what the model may write. The default suits the model.
    """
    return design(model, policies, lengths, histories, scale).run(client)


def design(
    model: str,
    policies: Mapping[str, Policy],
    lengths: Sequence[int] = (8, 20),
    histories: int = 8,
    scale: Scale | None = None,
) -> Questioning:
    check_counts(histories=histories)
    if not (policies and lengths):
        raise ValueError("The experiment needs at least one policy and one length.")
    scale = scale or scale_for(model)
    questions = [each for seed in range(histories) for turn in lengths for each in _questions(seed, turn)]
    transcripts = []
    for seed in range(histories):
        task, *rest = story(seed, max(lengths), scale.results).messages
        turns = [[task], *(rest[start : start + 2] for start in range(0, len(rest), 2))]
        transcripts.append(Transcript(seed, turns, SYSTEM, TOOLS))
    wording = Wording() if models.model(model).is_claude else _FOR_A_SMALL_MODEL
    wording = wording._replace(writing_tokens=scale.writing)
    return Questioning(transcripts, questions, policies, model, _score, wording)


def _questions(seed: int, turn: int) -> list[Json]:
    facts = story(seed, turn).facts
    shared = {"conversation": seed, "turn": turn, "others": [fact.answer for fact in facts]}
    return [shared | fact._asdict() for fact in facts]


def _score(question: Json, reply: Any) -> Outcome:
    return score_value(text_of(reply), question["answer"], question["stale"], question["others"])
