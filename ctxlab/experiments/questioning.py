"""Ask questions of conversations that have been rebuilt under each policy."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import anthropic
import pandas as pd

from ctxlab.accounting import models
from ctxlab.accounting.content import Json, content_of
from ctxlab.accounting.policies import Policy
from ctxlab.experiments.checks import report
from ctxlab.experiments.dry_run import DryRun
from ctxlab.experiments.evaluate import Score, plain_fields, run_case
from ctxlab.experiments.plan import Plan, Trial, source_of
from ctxlab.experiments.rebuild import Context, Rebuild, Transcript, Wording
from ctxlab.experiments.rounds import Steps, in_rounds
from ctxlab.experiments.scoring import Value, mentions
from ctxlab.experiments.sweep import failed_row, send
from ctxlab.sources.live import Live

type Send = Callable[[list[Trial]], pd.DataFrame]

WRITING_COLUMNS = "policy conversation turn wrote outcome reply tokens output usd error source model"
_OURS = ("policy", "in_context", "summary", "failure")
_NOT_SAID = ("type", "role", "id", "tool_use_id", "source")  # Keys of a message or a block.
_FEWEST_FOR_A_CHECK = 10  # Questions at one turn.


class Answers(NamedTuple):
    probes: pd.DataFrame  # One row a question and policy.
    writings: pd.DataFrame  # One row for each call that wrote a summary or notes.


class _Asking(NamedTuple):
    """One question, under one policy."""

    case: int
    policy: str
    question: Json
    rebuild: Rebuild
    context: Context


@dataclass(frozen=True)
class Questioning:
    """Each question has a `conversation`, a `turn`, the `question` and its `answer`."""

    transcripts: Sequence[Transcript]
    questions: Sequence[Json]
    policies: Mapping[str, Policy]
    model: str
    score: Score
    wording: Wording

    def plan(self, client: anthropic.Anthropic) -> Plan:
        """Of every summary, note, question and verdict. What is not written yet has a stand-in."""
        sizes = [policy.compact.summary_tokens for policy in self.policies.values() if policy.compact]
        notes = [policy.memory.note_tokens for policy in self.policies.values() if policy.memory]
        dry_run = DryRun(client, max(sizes, default=1_000), max(notes, default=0))
        self._answers(self._rebuilt(dry_run)[0], dry_run, "planned")
        return dry_run.plan()

    def run(self, client: anthropic.Anthropic) -> Answers:
        source, sender = source_of(client), partial(send, client, planned=True)
        if isinstance(source, Live) and (planned := self.plan(client)).requests:
            print(planned, flush=True)
        askings, writings = self._rebuilt(sender)
        rows = _labels(askings).join(self._answers(askings, sender, source.name))
        causes = rows["in_context"].map({0.0: "gone", 1.0: "missed"}).fillna("not in the log")
        rows["failure"] = causes.where(rows["outcome"].isin(("wrong", "abstained")), "")
        rows = rows.sort_values("case", kind="stable", ignore_index=True)
        by_turn = (
            min(Counter(question["turn"] for question in self.questions).values()) >= _FEWEST_FOR_A_CHECK
        )
        print(report(rows, ["policy", "turn"] if by_turn else ["policy"]))
        return Answers(rows, writings)

    def what_is_left(self, client: anthropic.Anthropic) -> Answers:
        """Whether each answer is still `in_context`. The model writes the summaries, and is asked nothing."""
        askings, writings = self._rebuilt(partial(send, client))
        return Answers(_labels(askings).assign(source=source_of(client).name, model=self.model), writings)

    def _rebuilt(self, send: Send) -> tuple[list[_Asking], pd.DataFrame]:
        """One history after another, each as it grows, so that a local server can reuse its last prompt."""
        asked: dict[str | int, list[tuple[int, Json]]] = {each.name: [] for each in self.transcripts}
        for case, question in sorted(enumerate(self.questions), key=lambda pair: pair[1]["turn"]):
            asked[question["conversation"]].append((case, question))
        rebuilds = [
            (name, Rebuild(transcript, policy, self.model, self.wording))
            for transcript in self.transcripts
            for name, policy in self.policies.items()
        ]
        runs = (each.contexts({q["turn"] for _, q in asked[each.transcript.name]}) for _, each in rebuilds)
        askings = [
            _Asking(case, name, question, rebuild, contexts[question["turn"]])
            for (name, rebuild), contexts in zip(rebuilds, in_rounds(runs, send), strict=True)
            for case, question in asked[rebuild.transcript.name]
        ]
        writings = [
            row | {"conversation": rebuild.transcript.name, "policy": name}
            for name, rebuild in rebuilds
            for row in rebuild.writings
        ]
        return askings, pd.DataFrame(writings, columns=WRITING_COLUMNS.split())

    def _answers(self, askings: list[_Asking], send: Send, source: str) -> pd.DataFrame:
        sharing = Counter(id(each.context) for each in askings)

        def answer(asking: _Asking) -> Steps[Json]:
            if asking.context.failure:
                return failed_row(self.model, source, asking.context.failure)
            request = self._request(asking, is_shared=sharing[id(asking.context)] > 1)
            return (yield from run_case(asking.question, asking.policy, lambda _: request, self.score, 0))

        return pd.DataFrame(in_rounds(map(answer, askings), send))

    def _request(self, asking: _Asking, is_shared: bool) -> Json:
        messages, notes = asking.context.messages, asking.context.notes
        if is_shared and models.model(self.model).is_claude:
            *others, last = content_of(messages[-1])
            cached = [*others, last | {"cache_control": {"type": "ephemeral"}}]
            messages = [*messages[:-1], messages[-1] | {"content": cached}]
        words = self.wording.question.format(asking.question["question"])
        words = f"Your notes, read from memory:\n{notes}\n\n{words}" if notes else words
        return asking.rebuild.request(messages, self.wording.answer_tokens, words)


def _labels(askings: list[_Asking]) -> pd.DataFrame:
    return pd.DataFrame(
        {"case": each.case, "policy": each.policy}
        | {
            f"case_{name}" if name in _OURS else name: value
            for name, value in plain_fields(each.question).items()
        }
        | {"in_context": _in_context(each), "summary": each.context.summary}
        for each in askings
    )


def _in_context(asking: _Asking) -> float:
    """NaN for an answer that was never there to be lost, such as one in the user's own words."""
    answer, context, transcript = asking.question["answer"], asking.context, asking.rebuild.transcript
    if context.failure or answer is None:
        return math.nan
    if holds([transcript.system, context.notes, context.messages], answer):
        return 1.0
    return 0.0 if holds(transcript.turns[: asking.question["turn"] + 1], answer) else math.nan


def holds(content: Any, value: Value) -> bool:
    """Whether `value` stands whole in any text of these messages."""
    # `mentions` is too slow for a whole history. A number may be written in several ways, but a word may not.
    words = [word for word in str(value).casefold().split() if word[0].isalpha()]
    return any(
        all(w in text.casefold() for w in words[:1]) and mentions(text, value) for text in _texts(content)
    )


def _texts(content: Any, is_input: bool = False) -> Iterator[str]:
    """A call's input may have an `id` or a `type` of its own, which the model reads."""
    if isinstance(content, dict):
        for key, part in content.items():
            if is_input or key not in _NOT_SAID:
                yield from _texts(part, is_input or key == "input")
    elif isinstance(content, list | tuple):
        for part in content:
            yield from _texts(part, is_input)
    else:
        yield str(content)
