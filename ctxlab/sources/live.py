"""Decides what must be bought from a real endpoint, within a budget, and records each answer."""

import json
import math
import re
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any, Self
from weakref import WeakValueDictionary

import httpx2

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.accounting.usage import BATCH
from ctxlab.sources import wire
from ctxlab.sources.batch_notes import Notes, custom_id
from ctxlab.sources.budget import FREE_STATUSES, Budget, BudgetExceeded, Reservation
from ctxlab.sources.recorded import Repeats
from ctxlab.sources.recording_file import Call
from ctxlab.sources.recordings import Query, Recordings
from ctxlab.sources.redaction import restored
from ctxlab.sources.source import ON_HANG_UP, Ask, Reply, Unsendable, Waiting, no_threads, pauses
from ctxlab.sources.worst_case import charged, worst_case

BATCHES = "/v1/messages/batches"
BUDGETED = "ctxlab_budgeted"  # The extension of a request whose money is set aside.
_FREE_TO_POST = ("/v1/files", "/v1/skills", f"{BATCHES}/")
# Refusals of the request itself. They are kept so that a replay fails the same way; a live run asks again.
_REJECTED = (400, 413)
_THREAD_LOST = (404, 409)  # The SDK answers these with a new thread, and so must a replay.
# How long other calls wait for the money of a stream that is not being read: at first, and between events.
UNOPENED_SECONDS, PAUSED_SECONDS = 2, 30
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie|pass|credential|signature|jwt")


class PaidRequest:
    """A request with its money set aside. An adapter sends it, hands over what arrives, and closes it."""

    def __init__(
        self,
        ask: Ask,
        reservation: Reservation,
        held: ExitStack,
        keep: Callable[[int, Json], None] | None = None,
    ) -> None:
        self._ask, self._reservation, self._held, self._keep = ask, reservation, held, keep
        self._events: list[Json] = []
        self.streams = ask.stream
        self.request = httpx2.Request(
            ask.http.method,
            ask.http.url,
            headers=[
                (name, text) for name, text in ask.http.headers.items() if not name.startswith("ctxlab-")
            ],
            stream=ask.http.stream,
            extensions={**ask.http.extensions, BUDGETED: True},
        )

    def receive_head(self, response: httpx2.Response) -> None:
        if response.status_code in FREE_STATUSES:
            self._reservation.usd = 0.0
        if response.headers.get(wire.SOURCE_HEADER) == "simulated":
            # The endpoint is a simulator behind a server. Its placeholders must never be replayed as real.
            self._reservation.usd, self._keep = 0.0, None
        self.streams = self.streams and response.status_code == 200
        if self.streams:
            self._reservation.expect_reading_within(UNOPENED_SECONDS)

    def await_event(self) -> None:
        self._reservation.expect_reading_within(math.inf)

    def receive(self, status: int, content: bytes) -> None:
        body = wire.json_object(content) or {}
        _require_the_endpoint(self._ask, status, body)
        if self._keep:
            self._keep(status, body)

    def receive_event(self, data: str) -> None:
        self._reservation.expect_reading_within(PAUSED_SECONDS)
        event = wire.json_object(data) or {}
        if "type" not in event:
            return
        self._events.append(event)
        if event["type"] == "message_stop":  # Finished here and now: the reader may never ask for more.
            if self._keep and (message := wire.assemble(self._events)):
                self._keep(200, message)
            self.close()

    def require_an_ending(self) -> None:
        if not {"message_stop", "error"} & {event["type"] for event in self._events}:
            raise httpx2.RemoteProtocolError("The stream ended before the message did.")

    def close(self) -> None:
        self._keep = None
        self._held.close()

    __del__ = close  # A stream that is dropped unread must not hold its reservation for ever.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._held.__exit__(*failure)


class Live:
    name = "live"

    def __init__(self, recordings: Recordings, budget: Budget) -> None:
        self.recordings, self.budget = recordings, budget
        self.uncollected: dict[str, float] = {}  # What each request in a sweep's batch is charged meanwhile.
        self._repeats = Repeats()
        self._buying: WeakValueDictionary[str, Reservation] = WeakValueDictionary()  # By their claims.

    def find(self, query: Query, repeat: int, destination: str | None, reread: bool = True) -> Call | None:
        """A recorded success. What was rejected is asked again, since that costs nothing."""
        call = self.recordings.find(query.key, repeat, destination, reread)
        return restored(call, query.body) if call and call.status == 200 else None

    def answer(self, ask: Ask) -> Waiting[Reply | PaidRequest]:
        _keep_other_models_from_anthropic(ask)
        with ExitStack() as held:
            if not ask.is_query:
                reservation = yield from self.budget.reserve(_other_worst_case(ask), ask.caller)
                return PaidRequest(ask, held.enter_context(reservation), held.pop_all())

            repeat, give_back = self._repeats.take(ask)
            unanswered = held.enter_context(ExitStack())
            unanswered.callback(give_back)
            turn: Call | Reservation | None = self.find(ask.query, repeat, ask.destination)
            if turn is None:
                if ask.body.get("thread") and not models.model(str(ask.body.get("model"))).is_claude:
                    # A local server would ignore the field, and answer each turn without those before it.
                    return no_threads(self.name, "Only Claude keeps server-side threads.")
                turn = yield from self._wait_for_turn(ask, repeat, held)
            if turn is None:
                return Reply(wire.error_body(408, "Not sent: the caller has hung up."), self.name, 408)
            if isinstance(turn, Call):
                unanswered.pop_all()
                return Reply(turn.response, "recorded")
            reservation, sent = turn, datetime.now(UTC)

            def keep(status: int, body: Json) -> None:
                if status == 200 and wire.is_answer(ask.path, body):
                    self._record(ask, repeat, sent, status, body)
                    unanswered.pop_all()
                    reservation.usd = charged(ask.body, body) if ask.path == wire.MESSAGES else 0.0
                elif _is_a_rejection_to_keep(ask, status, body):
                    self._record(ask, repeat, sent, status, body)

            return PaidRequest(ask, reservation, held.pop_all(), keep)

    def _wait_for_turn(self, ask: Ask, repeat: int, held: ExitStack) -> Waiting[Call | Reservation | None]:
        """Wait until the money is there and nobody else is buying the same reply, or they have bought it.

        The claim and the money are taken together or not at all, so two calls never wait for each other.
        None if the caller hangs up meanwhile.
        """
        usd = worst_case(self.recordings.unthreaded(ask.query.body)) if ask.path == wire.MESSAGES else 0.0
        name, waits = claim_on(ask.query, repeat, ask.destination), pauses()
        notes = Notes(self.recordings.folder, ask.destination)
        hung_up = threading.Event()
        ask.http.extensions.get(ON_HANG_UP, []).append(hung_up.set)
        while not hung_up.is_set():
            with ExitStack() as attempt:
                worth_trying = not self.budget.is_worth_waiting_for(usd, ask.caller)
                buyer = self._buying.get(name)
                caller = buyer.caller if buyer and buyer.is_stalled_for(ask.caller) else ask.caller
                if worth_trying and attempt.enter_context(self.recordings.claim(name, caller)):
                    # In this order, since a sweep records a reply before it crosses it off its note.
                    in_batch = notes.will_bring(custom_id(ask.query, repeat))
                    if call := self.find(ask.query, repeat, ask.destination):
                        return call
                    self.recordings.require_room(len(ask.http.content))
                    if not in_batch and (reservation := self.budget.try_to_reserve(usd, ask.caller)):
                        held.enter_context(attempt.pop_all())
                        self._buying.setdefault(name, reservation)
                        return held.enter_context(reservation)
            yield next(waits)
        return None

    def _record(self, ask: Ask, repeat: int, sent: datetime, status: int, body: Json) -> None:
        try:
            self.recordings.add(ask.query, repeat, ask.destination, sent, status, body, mcp_tokens(ask.body))
        except OSError as error:
            warnings.warn(f"A reply could not be saved in {self.recordings.folder}: {error}", stacklevel=2)


def claim_on(query: Query, repeat: int, destination: str) -> str:
    """The name that a call claims while it buys this reply."""
    return f"{destination} {query.key} {repeat}"


def _keep_other_models_from_anthropic(ask: Ask) -> None:
    """A local model passes any budget, and its user may have chosen it to keep the prompts private."""
    if ask.http.url.host != wire.API_HOST or ask.http.method != "POST":
        return
    requests = [entry["params"] for entry in ask.body["requests"]] if ask.path == BATCHES else []
    for name in (request.get("model") for request in ([ask.body] if ask.is_query else requests)):
        if not str(name).startswith("claude"):
            raise Unsendable(f"Not sent: Anthropic's API has no model {name!r}. Give its server as base_url.")


def _other_worst_case(ask: Ask) -> float:
    if ask.http.method != "POST" or ask.path.startswith(_FREE_TO_POST):
        return 0.0
    if ask.path != BATCHES:
        raise BudgetExceeded(f"Not sent: ctxlab cannot bound what {ask.path} would cost.")
    # A batch is billed later, so it stays at its worst case until a sweep collects its results.
    return BATCH * sum(worst_case(entry["params"]) for entry in ask.body["requests"])


def mcp_tokens(request: Json) -> list[str]:
    """The credentials in a request's body."""
    servers = request.get("mcp_servers") or ()
    return [server["authorization_token"] for server in servers if server.get("authorization_token")]


def _require_the_endpoint(ask: Ask, status: int, body: Json) -> None:
    """A server that has the endpoint answers 404 too, but names the model or uses the API's form of error."""
    if status not in (404, 405) or not ask.is_query or ask.path != wire.MESSAGES:
        return
    said = wire.error_message(body) or ""
    is_the_apis = body.get("type") == "error" and said.casefold() != "not found"
    if status == 405 or not (is_the_apis or str(ask.body.get("model")) in said):
        raise Unsendable(
            f"The server at {ask.http.url.netloc.decode()} has no Messages endpoint: it answered {status} to "
            f"POST {wire.MESSAGES}. Check base_url, which must not end in /v1. If the server speaks only "
            "OpenAI's API, upgrade it or put a gateway such as LiteLLM in front of it (docs/servers.md)."
        )


def _is_a_rejection_to_keep(ask: Ask, status: int, body: Json) -> bool:
    """Gateways quote requests in their errors, shortened or escaped, and recordings get shared."""
    statuses = _REJECTED + _THREAD_LOST if ask.body.get("thread") else _REJECTED
    if status not in statuses or not body or ask.body.get("mcp_servers"):
        return False
    private = [text.split(" ")[-1] for name, text in ask.http.headers.items() if _SECRET_HEADER.search(name)]
    private += [str(value) for value in (ask.body.get("metadata") or {}).values()]
    url = ask.http.url
    private += [url.username, url.password, url.path.removesuffix(ask.path)]
    private += [value for name, value in url.params.multi_items() if name != "beta"]
    said = json.dumps(body, ensure_ascii=False)
    return not any(text and text in said for text in private)
