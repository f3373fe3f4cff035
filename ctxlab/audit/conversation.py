"""The conversations in a log, as messages that can be sent to a model again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ctxlab.accounting.content import Json
from ctxlab.audit.exchange import Detail, blocks_in
from ctxlab.audit.read import Logs, exchanges_by_thread, opened
from ctxlab.audit.threads import Thread, thread_of
from ctxlab.audit.trace import has_text


class LoggedTurn(NamedTuple):
    """What is new in one request: the previous reply, then what came back to it."""

    messages: tuple[Json, ...]
    compacted: bool  # A logged compaction replaced the history: the conversation starts again with these.


@dataclass(frozen=True)
class Conversation:
    name: str
    system: Any  # Like `tools`, as in its first request. None if the log does not have it.
    tools: Any
    turns: tuple[LoggedTurn, ...]  # One for each of `thread.requests`.
    last_reply: Json | None
    thread: Thread

    def messages(self, turn: int | None = None) -> list[Json]:
        """The history of a request, counted from 1. By default, of the last."""
        if turn is not None and not 1 <= turn <= len(self.turns):
            raise ValueError(f"{self.name} has turns 1 to {len(self.turns)}, not {turn}.")
        sent = self.turns[:turn]
        start = max((index for index, each in enumerate(sent) if each.compacted), default=0)
        return [message for each in sent[start:] for message in each.messages]


def read_conversations(logs: Logs) -> Iterator[Conversation]:
    """Each thread that has text, reading one file at a time. `logs` is as for `audit`."""
    with opened(logs) as bill:
        for exchanges in exchanges_by_thread(bill, "blocks"):
            details = [each.detail for each in exchanges if each.detail]
            if has_text(details):
                thread, first = thread_of(exchanges), details[0].request or {}
                turns, reply = tuple(_turns(details)), details[-1].answer
                yield Conversation(
                    thread.full_name, first.get("system"), first.get("tools"), turns, reply, thread
                )


def _turns(details: Sequence[Detail]) -> Iterator[LoggedTurn]:
    for detail in details:
        logged = {id(each.source.message): each.source.message for each in detail.arrived if each.source}
        messages = tuple(_sendable(message) for message in logged.values() if message.get("content"))
        kinds = (block.get("type") for message in messages for block in blocks_in(message["content"]))
        yield LoggedTurn(messages, detail.compacted or "compaction" in kinds)


def _sendable(message: Json) -> Json:
    """An agent moves its cache breakpoint at each turn, so its turns together would have too many.

    The API also wants results before any text, and Claude Code logs its reminders among them.
    """
    if not isinstance(message["content"], list):
        return message
    blocks = sorted(blocks_in(message["content"]), key=lambda block: block.get("type") != "tool_result")
    return message | {
        "content": [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]
    }
