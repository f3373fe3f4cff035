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
from ctxlab.experiments.evaluate import Score, _fields, _run
from ctxlab.experiments.plan import Plan, Trial, source_of
from ctxlab.experiments.rebuild import Context, Rebuild, Transcript, Wording
from ctxlab.experiments.rounds import Steps, in_rounds
from ctxlab.experiments.scoring import Value, mentions
from ctxlab.experiments.sweep import failed_row, send
from ctxlab.sources.live import Live

WRITING_COLUMNS = "policy conversation turn wrote outcome reply tokens output usd error source model"


class Answers(NamedTuple):
    probes: pd.DataFrame  # One row a question and policy.
    writings: pd.DataFrame  # One row for each call that wrote a summary or notes.


@dataclass(frozen=True)
class Questioning:
    """Each question has a `conversation`, a `turn`, the `question` and its `answer`."""

    transcripts: Sequence[Transcript]
    questions: Sequence[Json]
    policies: Mapping[str, Policy]
    model: str
    score: Score
    wording: Wording

    def plan(self, client: anthropic.Anthropic, batch: bool = False) -> Plan:
        """Of every summary, note, question and verdict. What is not written yet has a stand-in."""
        longest = max(
            (policy.compact.summary_tokens for policy in self.policies.values() if policy.compact),
            default=1_000,
        )
        dry_run = DryRun(client, longest)
        self._ask(dry_run, dry_run, "live")
        return dry_run.plan(batch)

    def run(self, client: anthropic.Anthropic, batch: bool = False) -> Answers:
        source = source_of(client)
        if isinstance(source, Live) and (planned := self.plan(client, batch)).requests:
            print(planned, flush=True)
        direct = partial(send, client, planned=True)
        answers = self._ask(direct, partial(direct, batch=batch), source.name)
        rows = self._with_causes(answers.probes)
        print(report(rows, ["policy", "turn"]))
        return answers._replace(probes=rows)

    def _ask(
        self,
        write: Callable[[list[Trial]], pd.DataFrame],
        ask: Callable[[list[Trial]], pd.DataFrame],
        source: str,
    ) -> Answers:
        asked = Counter((question["conversation"], question["turn"]) for question in self.questions)
        rebuilds = {
            (transcript.name, name): Rebuild(transcript, policy, self.model, self.wording)
            for transcript in self.transcripts
            for name, policy in self.policies.items()
        }
        turns = {each.name: {turn for name, turn in asked if name == each.name} for each in self.transcripts}
        rebuilt = in_rounds([each.contexts(turns[name]) for (name, _), each in rebuilds.items()], write)
        contexts = dict(zip(rebuilds, rebuilt, strict=True))

        def one(number: int, name: str) -> Steps[Json]:
            question = self.questions[number]
            conversation, turn = question["conversation"], question["turn"]
            context, rebuild = contexts[conversation, name][turn], rebuilds[conversation, name]
            labels = {"case": number, "policy": name} | _fields(question) | {"context": context}
            if context.failure:
                return labels | failed_row(self.model, source, context.failure)
            request = self._request(rebuild, context, question, is_shared=asked[conversation, turn] > 1)
            return labels | (yield from _run(question, name, lambda _: request, self.score, 0))

        # One history after another, each as it grows, so that a local server can reuse its last prompt.
        places = {key: place for place, key in enumerate(rebuilds)}
        order = sorted(
            (places[question["conversation"], name], question["turn"], number, name)
            for number, question in enumerate(self.questions)
            for name in self.policies
        )
        rows = pd.DataFrame(in_rounds([one(number, name) for *_, number, name in order], ask))
        writings = [
            row | {"conversation": conversation, "policy": name}
            for (conversation, name), rebuild in rebuilds.items()
            for row in rebuild.writings
        ]
        return Answers(rows, pd.DataFrame(writings, columns=WRITING_COLUMNS.split()))

    def _request(self, rebuild: Rebuild, context: Context, question: Json, is_shared: bool) -> Json:
        messages = context.messages
        if is_shared and models.model(self.model).is_claude:
            *others, last = content_of(messages[-1])
            cached = [*others, last | {"cache_control": {"type": "ephemeral"}}]
            messages = [*messages[:-1], messages[-1] | {"content": cached}]
        notes = context.notes and f"Your notes, read from memory:\n{context.notes}\n\n"
        words = notes + self.wording.question.format(question["question"])
        return rebuild.request(messages, self.wording.answer_tokens, words)

    def _with_causes(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Add whether each answer was among what the model saw, and so why it failed."""
        transcripts, present = {each.name: each for each in self.transcripts}, []
        for row in rows[["case", "context", "outcome"]].itertuples():
            question, context = self.questions[row.case], row.context
            transcript, answer = transcripts[question["conversation"]], question["answer"]
            if row.outcome == "error" or answer is None:
                present.append(math.nan)
            elif holds([transcript.system, context.notes, context.messages], answer):
                present.append(1.0)
            else:  # An answer in the user's own words was never there to be lost.
                present.append(0.0 if holds(transcript.turns[: question["turn"] + 1], answer) else math.nan)
        rows = rows.assign(in_context=present, summary=[context.summary for context in rows["context"]])
        causes = rows["in_context"].map({0.0: "gone", 1.0: "missed"}).fillna("not in the log")
        return rows.assign(failure=causes.where(rows["outcome"].isin(("wrong", "abstained")), "")).drop(
            columns="context"
        )


def holds(content: Any, value: Value) -> bool:
    """Whether `value` stands whole in any text of these messages."""
    start = (
        str(value).casefold()[:1]
        if not isinstance(value, str) or value[:1].isdigit()
        else value.casefold().split()[0]
    )
    return any(start in text.casefold() and mentions(text, value) for text in _texts(content))


def _texts(content: Any) -> Iterator[str]:
    if isinstance(content, dict):
        content = [
            value
            for key, value in content.items()
            if key not in ("type", "role", "id", "tool_use_id", "source")
        ]
    if isinstance(content, list | tuple):
        for part in content:
            yield from _texts(part)
    else:
        yield str(content)
