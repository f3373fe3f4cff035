"""Which earlier request a request goes on from. The audit, a rehearsal and a cost test all ask here.

A request names no conversation, but it carries the replies that it was given. So each answered request is
filed under a few fingerprints of itself and its reply, and a later one looks up the replies in its history.
That takes time in proportion to the request, however many came before it.
"""

import json
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from ctxlab.accounting.content import Json


class Gist(NamedTuple):
    """What is left of a reply when a client sends it back, in its own spelling and without the thinking."""

    words: str  # Its text and tool calls; or else its summary; or else the kinds of its blocks.
    call_id: str  # Of its last tool call.

    @classmethod
    def of(cls, content: Any) -> Self:
        blocks = _blocks(content)
        text = "".join("".join(str(block.get("text", "")).split()) for block in blocks)
        calls = [(b.get("name"), b.get("input")) for b in blocks if b.get("type") == "tool_use"]
        words = text + json.dumps(calls, sort_keys=True) if calls else text
        rest = (b.get("content") if b.get("type") == "compaction" else b.get("type") for b in blocks)
        ids = [block.get("id") for block in blocks if str(block.get("type")).endswith("tool_use")]
        return cls(words or "".join(map(str, rest)), str(ids[-1] or "") if ids else "")


class _Asked(NamedTuple):
    """Fingerprints of what a reply answered. They leave out earlier replies, which an agent may rewrite."""

    head: int  # The tools and the system prompt.
    length: int = 0  # In the user's messages.
    every: int = 0
    last: int = 0

    def then(self, message: Json) -> "_Asked":
        last = _fingerprint(message.get("content"))
        return _Asked(self.head, self.length + 1, hash((self.every, last)), last)

    def clues(self, reply: Gist, may_be_example: bool = False, is_prefill: bool = False) -> list[int]:
        """Ways to know an exchange again, the surest first. Each survives an edit that those above do not."""
        clues = {
            ("unchanged", self.head, self.every, reply): True,
            ("new system prompt or tools", self.every, reply): True,
            ("cleared history", reply.call_id): reply.call_id,
            ("shortened history", self.last, reply.words): reply.words,
            ("rewritten reply", self.every): not is_prefill,
            ("summarised history", reply.words): reply.words and not may_be_example,
            ("rewritten reply and opening", self.length, self.last): not is_prefill and not may_be_example,
        }
        return [hash(clue) for clue, applies in clues.items() if applies]


@dataclass(eq=False)
class _Conversation[Note]:
    latest: "_Turn[Note] | None" = None
    ends: "set[_Turn[Note]]" = field(default_factory=set)  # The turns that the next request may go on from.


@dataclass(eq=False)
class _Turn[Note]:
    note: Note
    conversation: _Conversation[Note]
    messages: int  # A fingerprint.
    clues: list[int]

    @property
    def is_open(self) -> bool:
        return self in self.conversation.ends


class Place[Note](NamedTuple):
    """Where a request stands among those before it."""

    parent: Note | None  # Of the request whose reply it carries. None for an opening.
    previous: Note | None  # Of the latest request of its conversation. None for an opening or a branch.
    is_repeat: bool  # Whether that one had the same messages, as when a framework retries.
    unknown: list[Gist]  # The replies after the parent's: examples, or ones that were never added.
    conversation: _Conversation[Note]
    asked: _Asked
    messages: int


class Tracker[Note]:
    """`find` a request's place, then `add` its reply with a note, which later places hand back.

    Of conversations that look the same, a request continues the latest that nothing has yet continued. If
    there is none it is a repeat, which stays in its conversation, or a branch, which starts a new one.
    Two identical openings are two conversations. With a `limit`, only that many turns are remembered.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.examples: set[int] = set()  # Hashes of the words of replies that came with an opening.
        self._by_clue: dict[int, list[_Turn[Note]]] = {}
        self._turns: deque[_Turn[Note]] = deque()
        self._limit = limit

    def find(self, request: Mapping[str, Any]) -> Place[Note]:
        """Its messages must be dicts. What is in them may be anything, as in a log."""
        asked, replies = _Asked(hash((_fingerprint(request.get("system")), tool_names(request)))), []
        for message in request["messages"]:
            if message.get("role") == "assistant":
                replies.append((asked, message.get("content")))
            else:
                asked = asked.then(message)
        parent, unknown = None, list[Gist]()
        for answered, content in reversed(replies):
            reply, is_prefill = Gist.of(content), answered is asked
            clues = answered.clues(reply, hash(reply.words) in self.examples, is_prefill)
            if parent := next((self._best(clue) for clue in clues if clue in self._by_clue), None):
                break
            if not is_prefill:
                unknown.append(reply)
        messages = hash((asked.every, len(replies), reply if parent else None, *unknown))
        latest = parent and parent.conversation.latest
        is_repeat = bool(parent and latest and not parent.is_open and latest.messages == messages)
        conversation = parent.conversation if parent and (parent.is_open or is_repeat) else _Conversation()
        notes = [turn.note if turn else None for turn in (parent, conversation.latest)]
        return Place(notes[0], notes[1], is_repeat, unknown[::-1], conversation, asked, messages)

    def add(self, place: Place[Note], reply: Any, note: Note, *, is_aside: bool = False) -> None:
        """After an aside, such as a call that only warms the cache, the turn before it stays open."""
        conversation, blocks = place.conversation, _blocks(reply)
        only_summarises = bool(blocks) and all(block.get("type") == "compaction" for block in blocks)
        if not (place.is_repeat or is_aside or only_summarises):
            conversation.ends.clear()
        if place.parent is None:
            self.examples.update(hash(example.words) for example in place.unknown)
        turn = conversation.latest = _Turn(
            note, conversation, place.messages, place.asked.clues(Gist.of(reply))
        )
        conversation.ends.add(turn)
        for clue in turn.clues:
            self._by_clue.setdefault(clue, []).append(turn)
        self._turns.append(turn)
        if self._limit and len(self._turns) > self._limit:
            self._forget(self._turns.popleft())

    def _best(self, clue: int) -> _Turn[Note]:
        """The latest open turn, or else the latest. No turn opens again, so the others can go."""
        turns = self._by_clue[clue]
        while len(turns) > 1 and not turns[-2].is_open:
            del turns[-2]
        return turns[-1] if turns[-1].is_open or len(turns) == 1 else turns[-2]

    def _forget(self, oldest: _Turn[Note]) -> None:
        oldest.conversation.ends.discard(oldest)
        for clue in oldest.clues:
            if (turns := self._by_clue[clue])[0] is oldest:
                del turns[0]
            if not turns:
                del self._by_clue[clue]


def previous_message_id(request: Mapping[str, Any]) -> str | None:
    """On a server-side thread, as the SDK's tool runner uses, a request carries only what is new."""
    match request.get("thread"):
        case {"previous_message_id": str(previous)}:
            return previous
    return None


def unthreaded(request: Json, earlier: Iterable[tuple[Json, Any]]) -> Json:
    """A request on a server-side thread, with the `earlier` requests and replies, latest first, put back."""
    parts = [request.get("messages")]
    for sent, reply in earlier:
        parts += [[{"role": "assistant", "content": reply}], sent["messages"]]
        request = sent | request | {"thread": sent.get("thread")}
    if len(parts) == 1:
        return request
    return request | {"messages": [message for part in reversed(parts) for message in part or ()]}


def _blocks(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def _fingerprint(content: Any) -> int:
    """The same for a string and a block of that text, and wherever the cache breakpoints are."""
    if isinstance(content, str):
        return hash((content,))
    return hash(tuple(map(_substance, _blocks(content))))


def _substance(block: Json) -> object:
    if block.get("type") == "tool_result":
        return str(block.get("tool_use_id")), _fingerprint(block.get("content"))
    return str(block["text"] if "text" in block else block.get("source") or block.get("type"))


def tool_names(request: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(str(tool.get("name")) for tool in _blocks(request.get("tools")))
