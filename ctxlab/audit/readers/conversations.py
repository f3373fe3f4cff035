"""Which conversation a request belongs to, in the logs that do not say."""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from ctxlab.accounting.content import Json
from ctxlab.accounting.conversations import Tracker, previous_message_id, unthreaded
from ctxlab.audit.exchange import BlockReader, Depth, Detail, Exchange

RECENT = 50  # How many conversations a response with no request is compared with.


class _Placed(NamedTuple):
    thread: str
    messages: list[Json]  # In messages.


class Conversations:
    def __init__(self, depth: Depth) -> None:
        self._blocks, self._count = BlockReader(depth), 0
        self._sessions: dict[str, Tracker[_Placed]] = defaultdict(Tracker)
        self._by_id: dict[str | None, tuple[Json, Any]] = {}  # Each whole request, and its reply.
        self._recent: dict[tuple[str, str, str], list[Exchange]] = defaultdict(list)
        # Every request repeats its history, which is held only once.
        self._parts: dict[bytes, Any] = {}

    def place(self, exchange: Exchange, detail: Detail, request: Any) -> None:
        """Name the exchange's thread, and fill in its whole request and the blocks that are new in it."""
        messages = request.get("messages") if isinstance(request, dict) else None
        if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) for m in messages):
            self.place_by_counts(exchange)
            return
        request = detail.request = self._whole(request)
        messages, reply = request["messages"], detail.response.get("content")
        tracker = self._sessions[exchange.session]
        place, known, summary = tracker.find(request), 0, []
        if place.previous:
            known = len(place.previous.messages)
            if known >= len(messages) and not place.is_repeat:  # The history was shortened.
                known = max(i for i, message in enumerate(messages) if message.get("role") == "assistant")
                summary = [first for first in messages[:known][:1] if first not in place.previous.messages]
        exchange.thread = place.previous.thread if place.previous else self._new_thread()
        for message in [*summary, *messages[known:]]:
            # A copy, since equal messages are held once and each must still stand for itself.
            detail.arrived += self._blocks.of(message.get("content"), detail.line, dict(message))
        placed = _Placed(exchange.thread, messages)
        tracker.add(place, reply, placed, is_aside=request.get("max_tokens") == 0)
        self._by_id[str(detail.response.get("id"))] = request, reply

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
        heads = {key: self._first_copy(request[key]) for key in ("tools", "system") if key in request}
        request = request | heads | {"messages": list(map(self._first_copy, request["messages"]))}
        previous = previous_message_id(request)
        if earlier := self._by_id.get(previous):
            request = unthreaded(request, [earlier])
        if earlier or not previous:  # Otherwise its history is not in the log, so it cannot be counted.
            request.pop("thread", None)
        return request

    def _first_copy(self, part: Any) -> Any:
        return self._parts.setdefault(msgspec.json.encode(part), part)

    def _new_thread(self) -> str:
        self._count += 1
        return f"conversation-{self._count}"
