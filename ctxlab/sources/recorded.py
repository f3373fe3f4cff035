"""Answers queries from recordings. It has no way to open a connection."""

import heapq
import threading
from collections import Counter
from collections.abc import Callable
from functools import cache

from anthropic import AnthropicError

from ctxlab.sources import wire
from ctxlab.sources.recording_file import Call
from ctxlab.sources.recordings import Query, Recordings
from ctxlab.sources.redaction import restored
from ctxlab.sources.source import ON_HANG_UP, Ask, Reply, Waiting, no_threads

REPEAT_HEADER = "ctxlab-repeat"


class NotRecorded(AnthropicError):
    """No recording answers this request. Deriving from `AnthropicError` stops the SDK from retrying."""


class Repeats:
    """Numbers a client's identical requests, so that asking twice gives two samples and not one twice."""

    def __init__(self) -> None:
        self._issued: Counter[str] = Counter()
        self._given_back: dict[str, list[int]] = {}  # Heaps.
        # Re-entrant, since the garbage collector can close an abandoned stream while the lock is held.
        self._lock = threading.RLock()

    def take(self, ask: Ask) -> tuple[int, Callable[[], None]]:
        """A number, and a function that gives it back.

        An attempt whose answer never reaches the caller uses no number, so its retry gets any reply that
        was paid for, and is otherwise filed where a replay will look.
        """
        if ask.path == wire.COUNT_TOKENS or REPEAT_HEADER in ask.http.headers:
            return int(ask.http.headers[REPEAT_HEADER]) if ask.path == wire.MESSAGES else 0, lambda: None
        key = ask.query.key
        with self._lock:
            if free := self._given_back.get(key):
                number = heapq.heappop(free)
            else:
                number = self._issued[key]
                self._issued[key] += 1

        @cache  # Only once: after that the number may be the retry's.
        def give_back() -> None:
            with self._lock:
                heapq.heappush(self._given_back.setdefault(key, []), number)

        ask.http.extensions.get(ON_HANG_UP, []).append(give_back)
        return number, give_back


class Recorded:
    """Replays `recordings`, and then the `shipped` ones. With a `destination`, only what came from there."""

    name = "recorded"

    def __init__(
        self, recordings: Recordings, shipped: Recordings | None = None, destination: str | None = None
    ) -> None:
        self.recordings, self.destination = recordings, destination
        self._shipped = shipped
        self._repeats = Repeats()

    def find(self, query: Query, repeat: int, destination: str | None, reread: bool = True) -> Call | None:
        own = self.recordings.find(query.key, repeat, destination, reread)
        call = own or (self._shipped.find(query.key, repeat, destination, reread) if self._shipped else None)
        return call and restored(call, query.body)

    def answer(self, ask: Ask) -> Waiting[Reply]:
        yield from ()  # A replay waits for nothing.
        if not ask.is_query:
            raise NotRecorded(f'Recordings hold messages and token counts only. {ask.path} needs "live".')
        (repeat, give_back), call = self._repeats.take(ask), None
        try:
            call = self.find(ask.query, repeat, self.destination)
        finally:
            if call is None or call.status != 200:
                give_back()
        if call:
            return Reply(call.response, self.name, call.status)
        if ask.body.get("thread"):  # The same conversation may have been recorded without one.
            return no_threads(self.name, "This request is not recorded with a server-side thread.")
        raise NotRecorded(self._how_to_record(ask.query, repeat))

    def _how_to_record(self, query: Query, repeat: int) -> str:
        chosen = "" if self._shipped else f", recordings={str(self.recordings.folder)!r}"
        what = (
            f"This request to {query.body.get('model')} is not recorded: any change makes it a new request."
        )
        if repeat and self.find(query, 0, self.destination):
            what = (
                f"This request is recorded, but not repeat {repeat} of it. "
                "To replay the first answer every time, pass repeat=0 to connect()."
            )
        elif other := self.find(query, repeat, None):
            what = f"This request is recorded from {other.destination}, but not from {self.destination}."
        return f'{what} To record it, send it through ctxlab.connect("live", budget_usd=...{chosen}).'
