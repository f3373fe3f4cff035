"""The conversations in a log, as messages that can be sent to a model again."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ctxlab.accounting.content import THINKING, Json
from ctxlab.audit.exchange import Detail, blocks_in
from ctxlab.audit.read import Logs, exchanges_by_thread, opened
from ctxlab.audit.readers.lines import Skipped
from ctxlab.audit.threads import Thread, thread_of
from ctxlab.audit.trace import has_text, text_of


class LoggedTurn(NamedTuple):
    """What is new in one request: the previous reply, then what came back to it."""

    messages: tuple[Json, ...]
    compacted: bool  # A logged compaction replaced the history: the conversation starts again with these.
    trimmed: bool  # The agent or the server took something else out of the earlier messages.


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


def read_conversations(logs: Logs, skipped: list[Skipped] | None = None) -> Iterator[Conversation]:
    """Each thread that has text, reading one file at a time. `logs` is as for `audit`.

    The lines and files that could not be read are added to `skipped` at the end.
    """
    with opened(logs) as bill:
        for exchanges in exchanges_by_thread(bill, "blocks"):
            details = [each.detail for each in exchanges if each.detail]
            if has_text(details):
                thread, first = thread_of(exchanges), details[0].request or {}
                turns, reply = tuple(_turns(details)), details[-1].answer
                yield Conversation(
                    thread.full_name, first.get("system"), first.get("tools"), turns, reply, thread
                )
        if skipped is not None:
            skipped += bill.skipped


def is_summary(block: Json) -> bool:
    """A compaction that failed has no content, and replaces nothing."""
    return block.get("type") == "compaction" and bool(block.get("content"))


def has_summary(messages: Iterable[Json]) -> bool:
    return any(is_summary(block) for message in messages for block in blocks_in(message.get("content")))


def _turns(details: Sequence[Detail]) -> Iterator[LoggedTurn]:
    before: list[Json] = []
    for detail in details:
        logged = {id(each.source.message): each.source.message for each in detail.arrived if each.source}
        arrived = list(logged.values())
        # Only an API log has the messages as they were sent. Claude Code's would be put together here.
        sent = detail.sent.get("messages", []) if isinstance(detail.sent, dict) else []
        # An agent that pauses after a compaction may put its latest messages back after the summary.
        if len(sent) <= len(before) and has_summary(sent) and _is_trimmed(before, sent):
            arrived = sent
        compacted = detail.compacted or has_summary(arrived)
        trimmed = not compacted and (_is_trimmed(before, sent) or _was_cleared(detail.response))
        yield LoggedTurn(
            tuple(_sendable(each) for each in arrived if each.get("content")), compacted, trimmed
        )
        before = sent


def _is_trimmed(before: list[Json], sent: list[Json]) -> bool:
    """Not by the last message, from which many agents take a reminder when they send it again."""
    pairs = zip(before[:-1], sent, strict=False)
    return any(old is not new and _words(old) != _words(new) for old, new in pairs)


def _words(message: Json) -> str:
    return text_of(
        [block for block in blocks_in(message.get("content")) if block.get("type") not in THINKING]
    )


def _was_cleared(response: Json) -> bool:
    match response.get("context_management"):
        case {"applied_edits": list(edits)}:
            return any(edit.get("cleared_tool_uses") for edit in blocks_in(edits))
    return False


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
