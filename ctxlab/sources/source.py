"""What every source does: it answers a query with a reply.

A source never sleeps and opens no connection. It yields the seconds to wait, and leaves the waiting and the
sending to an adapter, so that the same code serves threads, tasks and a server.
"""

import json
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import anyio
import httpx2
import jiter
import msgspec
from anthropic import AnthropicError

from ctxlab.accounting.content import Json
from ctxlab.sources import wire
from ctxlab.sources.recordings import Query, destination_of

type Waiting[Result] = Generator[float, None, Result]

# A request's extension: a list of functions, which a server calls if its client stops waiting.
ON_HANG_UP = "ctxlab_on_hang_up"
AS_PRICED = "ctxlab_as_priced"  # Another: the body that was priced, if not the one that was sent.
# A list of waits, which a server sits out before the reply while it keeps its client from timing out.
HOLDS = "ctxlab_holds"
_LONGEST_WAIT = 900


class Unsendable(AnthropicError, ValueError):
    """Carries a problem with a price or a recording past the SDK, which would call it a connection error."""


class _Thread(msgspec.Struct):
    previous_message_id: str | None = None


class _ReadHere(msgspec.Struct):
    """The fields that every source reads. The others are for the simulator or the server to judge."""

    mcp_servers: list[dict[str, Any]] | None = None
    metadata: dict[str, Any] | None = None
    thread: _Thread | None = None


@dataclass(frozen=True)
class Ask:
    """An HTTP request as a source sees it."""

    http: httpx2.Request
    caller: int  # The thread or task that asks. It must never wait for a stream that it holds open itself.

    @property
    def path(self) -> str:
        """Without a gateway's prefix."""
        return "/v1/" + self.http.url.path.rpartition("/v1/")[2]

    @property
    def destination(self) -> str:
        return destination_of(str(self.http.url.copy_with(query=None)).rpartition("/v1/")[0])

    @property
    def is_query(self) -> bool:
        """Whether it creates a message or counts tokens. The other endpoints are never recorded."""
        return self.http.method == "POST" and self.path in (wire.MESSAGES, wire.COUNT_TOKENS)

    @cached_property
    def body(self) -> Json:
        sent = self.http.read()
        try:
            body: Json = jiter.from_json(sent, cache_mode="keys")
        except ValueError:  # jiter is three times as fast, but takes no byte order mark or half of an emoji.
            body = json.loads(sent.decode("utf-8-sig"))
        msgspec.convert(body, _ReadHere)
        return body

    @cached_property
    def query(self) -> Query:
        return Query.of(self.path, self.http.headers.get("anthropic-beta", ""), self.body)

    @property
    def stream(self) -> bool:
        return self.is_query and bool(self.body.get("stream"))


@dataclass(frozen=True)
class Reply:
    body: Json
    source: str  # A live client's replay is "recorded".
    status: int = 200


def no_threads(source: str, reason: str) -> Reply:
    """On this error code the SDK's tool runner goes on without a thread, and sends the whole history."""
    body = wire.error_body(400, f"{reason} Send the whole history instead.")
    body["error"]["details"] = {"error_code": "thread_unsupported_request", "unsupported": [source]}
    return Reply(body, source, 400)


def pauses() -> Iterator[float]:
    """The seconds between looks at something that another call holds. They end in an error."""
    pause, give_up = 0.002, time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < give_up:
        yield (pause := min(pause * 1.5, 0.25))
    raise Unsendable(
        f"Not sent: for {_LONGEST_WAIT // 60} minutes another call has held the budget or the same request. "
        "Run again when that call or its batch has finished."
    )


def wait_for[Result](steps: Waiting[Result]) -> Result:
    with closing(steps):
        try:
            while True:
                time.sleep(next(steps))
        except StopIteration as done:
            result: Result = done.value
            return result


async def wait_for_async[Result](steps: Waiting[Result]) -> Result:
    with closing(steps):
        try:
            while True:
                await anyio.sleep(next(steps))
        except StopIteration as done:
            result: Result = done.value
            return result
