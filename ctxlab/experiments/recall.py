"""What an agent still knows after each policy has been at work on its history.

A model writes the summaries and the notes, and answers the probes. Claude clears and compacts on the server,
at its own scale; any other endpoint gets a small history and the same policies applied on the client.
"""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anthropic
import pandas as pd

from ctxlab.accounting import models
from ctxlab.accounting.content import Json, content_of
from ctxlab.accounting.history import TINY_TOKENS
from ctxlab.accounting.policies import (
    CapOutput,
    ClearToolResults,
    Compact,
    Memory,
    Policy,
    Truncate,
    check_counts,
)
from ctxlab.agent.edits import after_summary, edit, edits_due, summary_request, turns_of, with_user_text
from ctxlab.agent.loop import Tool, answer
from ctxlab.agent.memory import memory_tool
from ctxlab.experiments.recall_history import SYSTEM, TOOLS, story
from ctxlab.experiments.rounds import Steps, in_rounds
from ctxlab.experiments.scoring import mentions
from ctxlab.experiments.settings import settings
from ctxlab.experiments.sweep import Trial, sweep

ANSWER_TOKENS = 150
MEMORY_CALLS = 6
WRITING_COLUMNS = "policy history turns wrote outcome reply tokens output usd error source model"
_WORTH_NOTING = "my instructions, your decisions, the files you changed, and the exact values you found."
_NO_FILLER = "Leave out what the workers did."
NOTES_BY_TOOL = f"Your context is about to shrink. Save to memory {_WORTH_NOTING}"
NOTES_AS_TEXT = (
    f"Your context is about to shrink. Write short notes for yourself: {_WORTH_NOTING} {_NO_FILLER}"
)
_SUMMARISE = "Summarise the conversation so far for someone who must continue the work without seeing it"
# Stands in for the API's default prompt, which asks for the state of the work and names no kind of fact.
GENERAL_PROMPT = f"{_SUMMARISE}: the task, the progress and what comes next. Write one paragraph."
INSTRUCTIONS = (
    f"{_SUMMARISE}. Write one paragraph, which must give exactly: the user's naming and signing rules, each "
    "library chosen and what for, each file path edited and why, each checksum and row count, and the "
    f"current port and ticket. {_NO_FILLER}"
)


class Scale(NamedTuple):
    results: int  # Multiplies the length of each tool result.
    trigger: int
    writing: int  # The most that a summary or a note may take.


SMALL = Scale(1, 1_500, 1_000)
FULL_SIZE = Scale(80, 70_000, 16_000)


class Recall(NamedTuple):
    probes: pd.DataFrame  # One row a question, with `in_context` beside `outcome`.
    writings: pd.DataFrame  # One row for each call that wrote a summary or notes.


def scale_for(model: str) -> Scale:
    return FULL_SIZE if models.model(model).is_claude else SMALL


def request_for(model: str, reply_tokens: int) -> Json:
    """All of a request about a history but its messages."""
    request = settings(model, reply_tokens) | {"system": SYSTEM}
    if not models.model(model).is_claude:
        return request  # A small model that is offered tools calls them instead of answering.
    return request | {"tools": TOOLS, "tool_choice": {"type": "none"}}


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
    """The arms of lesson 07's experiment."""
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
) -> Recall:
    """Live through each history under each policy, and ask its ten questions at each length.

    `scale` sets the size of the tool results and of what the model may write. The default suits the model.
    """
    check_counts(histories=histories)
    if not (policies and lengths):
        raise ValueError("The experiment needs at least one policy and one length.")
    story(0, min(lengths))  # Refuses too short a length before anything is paid for.
    scale = scale or scale_for(model)
    with tempfile.TemporaryDirectory() as root:
        agents = [
            _Agent(model, scale, name, policy, seed, Path(root, f"{seed}-{number}"))
            for seed in range(histories)
            for number, (name, policy) in enumerate(policies.items())
        ]
        in_rounds([agent.work(lengths) for agent in agents], partial(sweep, client))
    writings = [row for agent in agents for row in agent.writings]
    trials = [trial for agent in agents for trial in agent.probes]
    rows = [_observed(row) for row in sweep(client, trials).to_dict("records")] if trials else []
    unasked = [row | {"source": writings[0]["source"]} for agent in agents for row in agent.unasked]
    return Recall(pd.DataFrame(rows + unasked), pd.DataFrame(writings, columns=WRITING_COLUMNS.split()))


@dataclass
class _Agent:
    model: str
    scale: Scale
    name: str
    policy: Policy
    seed: int
    folder: Path
    probes: list[Trial] = field(default_factory=list)
    writings: list[Json] = field(default_factory=list)
    unasked: list[Json] = field(default_factory=list)

    @property
    def on_server(self) -> bool:
        return models.model(self.model).is_claude

    def work(self, lengths: Sequence[int]) -> Steps[None]:
        policy = self.policy
        script = story(self.seed, max(lengths), self.scale.results).messages
        memory = memory_tool(self.folder) if policy.memory else None
        messages, failure = script[:1], ""
        for turn in range(1, max(lengths) + 1):
            latest = script[2 * turn - 1 : 2 * turn + 1]
            before, messages = messages, messages + latest
            due = [] if failure else edits_due(messages, policy)
            try:
                if memory and due:
                    yield from self._take_notes(memory, edit(before, policy) + latest, turn)
                if policy.compact and "compact" in due:
                    messages = yield from self._compact(policy.compact, edit(messages, policy), turn)
            except _NotWritten as error:
                failure = str(error)
                self.writings[-1] |= {"outcome": "failed", "error": failure}
            if turn in lengths:
                self._probe(messages, turn, failure)

    def _request(self, messages: list[Json], tokens: int, server_edits: Policy | None = None) -> Json:
        """Claude refuses its own summary unless the request also carries the edit that wrote it."""
        edits = server_edits or Policy()
        if any(block["type"] == "compaction" for block in content_of(messages[0])):
            edits = replace(edits, compact=self.policy.compact).carrying_summary()
        return request_for(self.model, tokens) | {"messages": messages} | edits.parameters()

    def _labels(self, turn: int) -> Json:
        return {"policy": self.name, "history": self.seed, "turns": turn}

    def _write(self, request: Json, what: str, turn: int) -> Steps[Json]:
        row = yield Trial(request, lambda _: "correct", self._labels(turn) | {"wrote": what}, group=self.seed)
        reply: Json = row["message"].to_dict(mode="json") if row["message"] else {"stop_reason": None}
        summary = "".join(
            b.get("content") or "" for b in reply.get("content", ()) if b["type"] == "compaction"
        )
        self.writings.append(row | {"reply": summary or row["reply"], "outcome": "written", "error": ""})
        if reply["stop_reason"] not in ("end_turn", "tool_use", "compaction"):
            raise _NotWritten(f"no {what} at turn {turn}: {row['error'] or row['outcome']}")
        return reply

    def _compact(self, rule: Compact, messages: list[Json], turn: int) -> Steps[list[Json]]:
        request = self._request(messages, self.scale.writing)
        if not self.on_server:
            rule = replace(rule, instructions=rule.instructions or GENERAL_PROMPT)
        reply = yield from self._write(
            summary_request(request, rule, on_server=self.on_server), "summary", turn
        )
        try:
            return after_summary(reply, on_server=self.on_server)
        except ValueError as error:
            raise _NotWritten(f"no summary at turn {turn}: {error}") from None

    def _take_notes(self, memory: Tool, messages: list[Json], turn: int) -> Steps[None]:
        limit = self.scale.writing
        if not self.on_server:
            request = self._request(with_user_text(messages, NOTES_AS_TEXT), limit)
            reply = yield from self._write(request, "notes", turn)
            text = "".join(block["text"] for block in reply["content"] if block["type"] == "text")
            memory.call({"command": "create", "path": f"/memories/turn-{turn:03}.md", "file_text": text})
            return
        messages = with_user_text(messages, NOTES_BY_TOOL)
        tools = {"tools": [*TOOLS, memory.definition], "tool_choice": {"type": "auto"}}
        for _ in range(MEMORY_CALLS):
            request = self._request(messages, limit) | tools
            reply = yield from self._write(request | {"cache_control": {"type": "ephemeral"}}, "notes", turn)
            calls = [block for block in reply["content"] if block["type"] == "tool_use"]
            if not calls:
                return
            results = [answer({"memory": memory}, call) for call in calls]
            messages = [*messages, {"role": "assistant", "content": reply["content"]}]
            messages.append({"role": "user", "content": results})

    def _probe(self, messages: list[Json], turn: int, failure: str) -> None:
        if self.on_server:
            server_edits = Policy(clear=self.policy.clear, clear_thinking=self.policy.clear_thinking)
            messages = _cached(edit(messages, replace(self.policy, clear=None, clear_thinking=None)))
        else:
            server_edits, messages = Policy(), edit(messages, self.policy)
        files = sorted(path for path in (self.folder / "memories").rglob("*") if path.is_file())
        notes = "\n".join(path.read_text(encoding="utf-8") for path in files)
        notes = notes and f"Your notes, read from memory:\n{notes}\n\n"

        so_far = story(self.seed, turn)
        for fact in so_far.facts:
            labels = self._labels(turn) | {
                "kind": fact.kind,
                "question": fact.question,
                "answer": fact.answer,
            }
            if failure:
                blank = {"outcome": "error", "reply": "", "tokens": float("nan"), "in_context": float("nan")}
                self.unasked.append(labels | blank | {"usd": 0.0, "error": failure, "model": self.model})
                continue
            sent = with_user_text(messages, f"{notes}{fact.question} Answer in a few words.")
            request = self._request(sent, ANSWER_TOKENS, server_edits)
            labels |= {"sent": sent, "rule": self.policy.clear}
            self.probes.append(Trial(request, partial(so_far.score, fact), labels, group=self.seed))


class _NotWritten(Exception):
    """A summary or a note failed, so what follows it says nothing about the policy."""


def _cached(messages: list[Json]) -> list[Json]:
    """With a cache marker at the end, since ten questions follow the same history."""
    *others, last = content_of(messages[-1])
    marked = [*others, last | {"cache_control": {"type": "ephemeral"}}]
    return [*messages[:-1], messages[-1] | {"content": marked}]


def _observed(row: dict[Any, Any]) -> Json:
    """Add whether the answer was among what the model saw, after any clearing that the server reports."""
    sent, rule, message = row.pop("sent"), row.pop("rule"), row["message"]
    if message is None:
        return row | {"in_context": float("nan")}
    applied = getattr(getattr(message, "context_management", None), "applied_edits", [])
    if cleared := sum(getattr(entry, "cleared_tool_uses", 0) for entry in applied):
        results = [block for turn in turns_of(sent) for block in turn if block.kind == "tool_result"]
        clearable = sum(
            block.tool not in rule.exclude_tools and block.tokens > TINY_TOKENS for block in results
        )
        keep = max(clearable - cleared, 0)
        sent = edit(sent, Policy(clear=replace(rule, trigger=0, clear_at_least=0, keep=keep)))
    return row | {"in_context": float(holds(sent, row["answer"]))}


def holds(content: Any, value: str) -> bool:
    """Whether `value` stands whole in any text of these messages."""
    if isinstance(content, str):
        return value.casefold() in content.casefold() and mentions(content, value)
    parts = content.values() if isinstance(content, dict) else content if isinstance(content, list) else ()
    return any(holds(part, value) for part in parts)
