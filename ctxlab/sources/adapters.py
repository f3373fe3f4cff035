"""A source as an HTTP transport, sync or async. They do the waiting and the sending, and decide nothing."""

import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, closing
from typing import Protocol

import anthropic
import anyio
import httpx2

from ctxlab.sources import wire
from ctxlab.sources.live import PaidRequest
from ctxlab.sources.source import Ask, Reply, Unsendable, Waiting, wait_for, wait_for_async


class Source(Protocol):
    name: str

    def answer(self, ask: Ask) -> Waiting[Reply | PaidRequest]:
        """The reply; or a request with its money set aside, which the adapter is to send."""


class _Common[Network]:
    def __init__(self, source: Source, network: Network | None = None) -> None:
        """`network` sends a live source's requests."""
        self.source, self._network = source, network
        self.guard: Callable[[httpx2.Request], None] | None = None  # Sees each request before the source.

    def _answer(self, ask: Ask) -> Waiting[httpx2.Response | PaidRequest]:
        if self.guard:
            self.guard(ask.http)
        try:
            stream = ask.stream
        except (ValueError, RecursionError) as error:
            return wire.response(wire.error_body(400, str(error)), self.source.name, status=400)
        try:
            answer = yield from self.source.answer(ask)
        except anthropic.AnthropicError:
            raise
        except ValueError as error:
            raise Unsendable(str(error)) from error
        except OSError as error:
            raise Unsendable(f"Not sent: cannot read or write the recordings: {error}") from error
        if isinstance(answer, Reply):
            return wire.response(answer.body, answer.source, stream=stream, status=answer.status)
        return answer


class Adapter(_Common[httpx2.Client], httpx2.BaseTransport):
    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        paid = wait_for(self._answer(Ask(request, threading.get_ident())))
        if isinstance(paid, httpx2.Response):
            return paid
        with ExitStack() as afterwards:
            afterwards.enter_context(paid)
            assert self._network
            response = afterwards.enter_context(closing(self._network.send(paid.request, stream=True)))
            paid.receive_head(response)
            if paid.streams:
                afterwards.pop_all()
                return _forward(response, _Relay(response, paid))
            paid.receive(response.status_code, response.read())
            return _forward(response, httpx2.ByteStream(response.content))

    def close(self) -> None:
        if self._network:
            self._network.close()


class AsyncAdapter(_Common[httpx2.AsyncClient], httpx2.AsyncBaseTransport):
    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        paid = await wait_for_async(self._answer(Ask(request, anyio.get_current_task().id)))
        if isinstance(paid, httpx2.Response):
            return paid
        async with AsyncExitStack() as afterwards:
            afterwards.enter_context(paid)
            assert self._network
            response = await self._network.send(paid.request, stream=True)
            afterwards.push_async_callback(response.aclose)
            paid.receive_head(response)
            if paid.streams:
                afterwards.pop_all()
                return _forward(response, _Relay(response, paid))
            paid.receive(response.status_code, await response.aread())
            return _forward(response, httpx2.ByteStream(response.content))

    async def aclose(self) -> None:
        if self._network:
            await self._network.aclose()


class _Relay(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Passes each event on as it arrives, once the paid request has seen it."""

    def __init__(self, response: httpx2.Response, paid: PaidRequest) -> None:
        self._events = httpx2.EventSource(response, max_event_size=None)
        self._paid = paid

    def __iter__(self) -> Iterator[bytes]:
        with self._paid:
            self._paid.await_event()
            for event in self._events:
                self._paid.receive_event(event.data)
                yield wire.frame(event.event, event.data)
                self._paid.await_event()
            self._paid.require_an_ending()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._paid:
            self._paid.await_event()
            async for event in self._events:
                self._paid.receive_event(event.data)
                yield wire.frame(event.event, event.data)
                self._paid.await_event()
            self._paid.require_an_ending()

    def close(self) -> None:
        self._paid.close()
        self._events.response.close()

    async def aclose(self) -> None:
        self._paid.close()
        await self._events.response.aclose()


def _forward(response: httpx2.Response, decoded: httpx2.SyncByteStream) -> httpx2.Response:
    about_encoding = ("content-encoding", "content-length", "transfer-encoding")
    headers = {name: value for name, value in response.headers.items() if name not in about_encoding}
    return httpx2.Response(
        response.status_code, headers={wire.SOURCE_HEADER: "live"} | headers, stream=decoded
    )
