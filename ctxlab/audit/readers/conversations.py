"""Which conversation a request belongs to, in the logs that do not say."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import msgspec

from ctxlab.accounting.content import Json
from ctxlab.audit.exchange import Depth, Detail, Exchange, Pieces, words_of

RECENT = 50  # How many conversations a response with no request is compared with.


@dataclass
class _End:
    """The latest request of a conversation."""

    thread: str
    request: Json
    reply: Any
    clues: list[object]  # What a later request may recognise it by.


class Conversations:
    def __init__(self, depth: Depth) -> None:
        self._pieces, self._count = Pieces(depth), 0
        self._ends: dict[object, dict[str, _End]] = defaultdict(dict)  # By session and clue, then by thread.
        self._by_id: dict[str, _End] = {}
        self._recent: dict[tuple[str, str, str], list[Exchange]] = defaultdict(list)
        # Every request repeats its history, which is held only once.
        self._parts: dict[bytes, tuple[Any, int]] = {}

    def place(self, exchange: Exchange, detail: Detail, request: Any) -> None:
        """Name the exchange's thread, and fill in its whole request and the blocks that are new in it."""
        messages = request.get("messages") if isinstance(request, dict) else None
        if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) for m in messages):
            self.place_by_counts(exchange)
            return
        request = self._whole(request)
        messages, prints = zip(*map(self._shared, request["messages"]), strict=True)
        heads = {key: self._shared(request[key])[0] for key in ("tools", "system") if key in request}
        detail.request = request | heads | {"messages": list(messages)}
        prefixes = list(accumulate(prints, lambda so_far, next_one: hash((so_far, next_one))))
        replies = [i for i, message in enumerate(messages) if message.get("role") == "assistant"]
        answered = _call_ids(messages[replies[-1]].get("content")) if replies else []
        # An agent that rewrites its history still answers the last call, or keeps a message in place.
        placed = list(enumerate(prints))
        clues = [*answered, *reversed(prefixes[:-1]), *placed[-3:-1], placed[0]] if len(messages) > 1 else []
        ends = (
            end for clue in clues for end in reversed(self._ends.get((exchange.session, clue), {}).values())
        )
        before = next((end for end in ends if _continues(messages, end, answered)), None)
        known = 0
        if before:
            for clue in before.clues:  # A second request that goes on from there is a branch.
                self._ends[exchange.session, clue].pop(before.thread, None)
            known = len(before.request["messages"])
            known = replies[-1] if known >= len(messages) else known
        exchange.thread = before.thread if before else self._new_thread()
        for message in messages[known:]:
            detail.arrived += self._pieces.of(message.get("content"), detail.line)
        reply = detail.response.get("content")
        placed.append((len(placed), self._shared({"content": reply})[1]))
        end = _End(
            exchange.thread, detail.request, reply, [*_call_ids(reply), prefixes[-1], *placed[-2:], placed[0]]
        )
        for clue in end.clues:
            self._ends[exchange.session, clue][end.thread] = end
        self._by_id[str(detail.response.get("id"))] = end

    def place_by_counts(self, exchange: Exchange) -> None:
        """It continues the conversation whose cache it read, or else the latest with a shorter prompt.

        Any `thread` that it comes with is the kind of caller, and keeps a subagent apart from its parent.
        """
        usage, recent = exchange.usage, self._recent[exchange.session, exchange.model, exchange.thread]
        shorter = [each for each in reversed(recent) if each.usage.prompt <= usage.prompt]
        read = [each for each in shorter if 0 < each.usage.cached == usage.cache_read]
        before = next(iter(read or shorter), None)
        exchange.thread = before.thread if before else self._new_thread()
        recent[:] = [each for each in recent[-RECENT:] if each is not before] + [exchange]

    def _whole(self, request: Json) -> Json:
        """On a server-side thread, as the SDK's tool runner uses, a request carries only what is new."""
        match request.get("thread"):
            case {"type": "continue", "previous_message_id": str(previous)}:
                if not (end := self._by_id.get(previous)):
                    return request
                history = [*end.request["messages"], {"role": "assistant", "content": end.reply}]
                request = end.request | request | {"messages": history + request["messages"]}
        return {key: value for key, value in request.items() if key != "thread"}

    def _shared(self, part: Any) -> tuple[Any, int]:
        """The first copy of a message, and a fingerprint that ignores its spelling and cache markers."""
        encoded = msgspec.json.encode(part)
        if encoded not in self._parts:
            content = part.get("content") if isinstance(part, dict) else None
            blocks = content if isinstance(content, list) else [content]
            self._parts[encoded] = part, hash(tuple(map(words_of, blocks)))
        return self._parts[encoded]

    def _new_thread(self) -> str:
        self._count += 1
        return f"conversation-{self._count}"


def _call_ids(content: Any) -> list[str]:
    blocks = content if isinstance(content, list) else []
    return [str(b.get("id")) for b in blocks if isinstance(b, dict) and b.get("type") == "tool_use"]


def _continues(messages: tuple[Json, ...], end: _End, answered: list[str]) -> bool:
    return len(end.request["messages"]) < len(messages) or bool(set(answered) & set(_call_ids(end.reply)))
