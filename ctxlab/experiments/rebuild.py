"""Live through a conversation again under a policy, with a model writing each summary and note."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ctxlab.accounting import models
from ctxlab.accounting.content import Json, content_of
from ctxlab.accounting.history import History
from ctxlab.accounting.policies import MIN_COMPACTION_TRIGGER, Compact, Policy
from ctxlab.agent.edits import after_summary, edit, rough_tokens, summary_request, turns_of
from ctxlab.agent.loop import Tool, answer
from ctxlab.agent.memory import memory_tool
from ctxlab.experiments.plan import Trial
from ctxlab.experiments.rounds import Steps
from ctxlab.experiments.sampled import prompts
from ctxlab.experiments.scoring import ANSWER_LINE
from ctxlab.experiments.settings import settings

MEMORY_CALLS = 6
_WORTH_NOTING = "my instructions, your decisions, the files you changed, and the exact values you found."
NOTES_BY_TOOL = f"Your context is about to shrink. Save to memory {_WORTH_NOTING}"
NOTES_AS_TEXT = f"Your context is about to shrink. Write short notes for yourself: {_WORTH_NOTING}"
SUMMARISE = "Summarise the conversation so far for someone who must continue the work without seeing it"
# Stands in for the API's default prompt, which asks for the state of the work and names no kind of fact.
GENERAL_PROMPT = f"{SUMMARISE}: the task, the progress and what comes next. Write one paragraph."
# The server compacts nothing under its minimum, and our count is not exact.
_SURELY_COMPACTED = 1.15 * MIN_COMPACTION_TRIGGER


@dataclass(frozen=True)
class Transcript:
    """`turns[0]` opens the conversation, and `turns[n]` is the nth reply with what came back to it."""

    name: str | int
    turns: Sequence[list[Json]]
    system: str = ""
    tools: Sequence[Json] = ()
    restarts: Collection[int] = ()  # Turns whose messages replaced all before them, in a logged compaction.
    # So that a trigger fires where it would have: what the prompt holds besides its messages, at turn 0 and
    # after each restart, and real tokens to a rough one.
    unlogged_tokens: Mapping[int, int] = field(default_factory=dict)
    scale: float = 1.0

    def size(self, block: Json) -> int:
        return round(rough_tokens(block) * self.scale)

    def since_restart(self, turn: int) -> range:
        return range(max((each for each in self.restarts if each <= turn), default=0), turn + 1)


class Wording(NamedTuple):
    """What is said to the model, and how much it may write back."""

    question: str = ANSWER_LINE + "\n\n{}"
    # A question that follows a tool result in the same turn tends to be answered with that result.
    closing: str | None = "Noted."
    notes: str = NOTES_AS_TEXT
    answer_tokens: int = 500
    writing_tokens: int = 16_000


class Context(NamedTuple):
    """What a policy has left at some turn."""

    messages: list[Json]
    summary: str = ""
    notes: str = ""
    failure: str = ""  # Why a summary or note is missing. What follows then says nothing about the policy.


class _NotWritten(Exception):
    pass


@dataclass
class Rebuild:
    transcript: Transcript
    policy: Policy
    model: str
    wording: Wording
    writings: list[Json] = field(default_factory=list)  # A sweep's row for each summary or note.

    def contexts(self, turns: Collection[int]) -> Steps[dict[int, Context]]:
        transcript, policy = self.transcript, self._on_messages_alone(0)
        found: dict[int, Context] = {}
        messages: list[Json] = []
        history, summary = History(policy), ""
        needed = {each for turn in turns for each in transcript.since_restart(turn)}
        with tempfile.TemporaryDirectory() as folder:
            memory = memory_tool(folder) if policy.memory else None
            for turn in sorted(needed):
                if turn in transcript.restarts:
                    policy = self._on_messages_alone(turn)
                    messages, history, summary = [], History(policy), ""
                before, latest = messages, transcript.turns[turn]
                messages = before + latest
                for blocks in turns_of(latest, transcript.size):
                    history.add_turn(blocks)
                due = list(history.apply_policy()) if before else []
                try:
                    if memory and due:
                        seen = edit(before, policy, transcript.size)
                        seen += edit(latest, Policy(cap=policy.cap), transcript.size)
                        yield from self._take_notes(memory, seen, turn)
                    if policy.compact and "compact" in due:
                        shrunk = edit(messages, replace(policy, truncate=None), transcript.size)
                        messages = yield from self._compact(policy.compact, shrunk, turn)
                        history, summary = History(policy), self.writings[-1]["reply"]
                        history.add_turn(turns_of(messages, transcript.size)[0])
                except _NotWritten as error:
                    self.writings[-1] |= {"outcome": "failed", "error": str(error)}
                    return dict.fromkeys(turns, Context([], failure=str(error))) | found
                if turn in turns:
                    found[turn] = Context(edit(messages, policy, transcript.size), summary, _notes_in(folder))
        return found

    def _on_messages_alone(self, start: int) -> Policy:
        """The API's triggers count the tools and the system prompt too."""
        policy, unlogged = self.policy, self.transcript.unlogged_tokens
        prefix = unlogged.get(start, unlogged.get(0, 0))
        if (clear := policy.clear) and clear.trigger_unit == "input_tokens":
            policy = replace(policy, clear=replace(clear, trigger=max(clear.trigger - prefix, 0)))
        if compact := policy.compact:
            policy = replace(policy, compact=replace(compact, trigger=max(compact.trigger - prefix, 0)))
        if cut := policy.truncate:
            policy = replace(
                policy, truncate=replace(cut, trigger=max(cut.trigger - prefix, cut.keep_tokens))
            )
        return policy

    def request(self, messages: list[Json], reply_tokens: int, say: str | None = None) -> Json:
        """A request on these messages, with `say` as the user's next words. It allows no tool call."""
        request = settings(self.model, reply_tokens)
        if self.transcript.system:
            request["system"] = self.transcript.system
        # A small model that is offered tools calls them instead of answering.
        if self.transcript.tools and models.model(self.model).is_claude:
            request |= {"tools": list(self.transcript.tools), "tool_choice": {"type": "none"}}
        request["messages"] = [*messages, *self._saying(say, messages[-1])] if say else messages
        if any(block["type"] == "compaction" for block in content_of(messages[0])):
            # Claude refuses its own summary unless the request also carries the edit that wrote it.
            request |= Policy(compact=self.policy.compact).carrying_summary().parameters()
        return request

    def _saying(self, words: str, after: Json) -> list[Json]:
        closing = [{"role": "assistant", "content": self.wording.closing}]
        is_open = self.wording.closing and after["role"] == "user"
        return [*(closing if is_open else []), {"role": "user", "content": words}]

    def _write(self, request: Json, what: str, turn: int) -> Steps[Json]:
        row = yield Trial(request, lambda _: True, {"turn": turn, "wrote": what})
        reply: Json = row["message"].to_dict(mode="json") if row["message"] else {"stop_reason": None}
        blocks = [block for block in reply.get("content", ()) if block["type"] == "compaction"]
        words = "".join(block.get("content") or "" for block in blocks) or row["reply"]
        self.writings.append(row | {"reply": words, "outcome": "written", "error": ""})
        if reply["stop_reason"] not in ("end_turn", "tool_use", "compaction"):
            raise _NotWritten(f"no {what} at turn {turn}: {row['error'] or row['outcome']}")
        return reply

    def _compact(self, rule: Compact, messages: list[Json], turn: int) -> Steps[list[Json]]:
        # A conversation may end with a reply, which Claude would refuse as a prefill.
        request = self.request(
            messages, self.wording.writing_tokens, "Go on." * (messages[-1]["role"] != "user")
        )
        on_server = bool(models.model(self.model).compaction) and (rule.on_demand or _is_long(request))
        if on_server:
            request = summary_request(request, rule, on_server=True)
        else:
            request = self.request(messages, self.wording.writing_tokens, rule.instructions or GENERAL_PROMPT)
        reply = yield from self._write(request, "summary", turn)
        try:
            return after_summary(reply, on_server=on_server)
        except ValueError as error:
            raise _NotWritten(f"no summary at turn {turn}: {error}") from None

    def _take_notes(self, memory: Tool, messages: list[Json], turn: int) -> Steps[None]:
        limit = self.wording.writing_tokens
        if not models.model(self.model).is_claude:
            yield from self._write(self.request(messages, limit, self.wording.notes), "notes", turn)
            text = self.writings[-1]["reply"]
            memory.call({"command": "create", "path": f"/memories/turn-{turn:03}.md", "file_text": text})
            return
        others = [tool for tool in self.transcript.tools if tool["name"] != "memory"]
        request = self.request(messages, limit, NOTES_BY_TOOL) | {"cache_control": {"type": "ephemeral"}}
        request |= {"tools": [*others, memory.definition], "tool_choice": {"type": "auto"}}
        for _ in range(MEMORY_CALLS):
            reply = yield from self._write(request, "notes", turn)
            calls = [block for block in reply["content"] if block["type"] == "tool_use"]
            if not calls:
                return
            results = [answer({"memory": memory}, call) for call in calls]
            step = [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]
            request = request | {"messages": [*request["messages"], *step]}


def _is_long(request: Json) -> bool:
    """Whether the server would compact it. The rough count is quick, but too high on prose."""
    if sum(block.tokens for blocks in turns_of(request["messages"]) for block in blocks) < _SURELY_COMPACTED:
        return False
    [prompt] = prompts([request])
    return prompt is not None and prompt.tokens > _SURELY_COMPACTED


def _notes_in(folder: str) -> str:
    files = sorted(path for path in Path(folder, "memories").rglob("*") if path.is_file())
    return "\n".join(path.read_text(encoding="utf-8") for path in files)
