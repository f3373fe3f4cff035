"""A transport that tells a listener of each message that passes, under any source."""

import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import anthropic
import httpx2

from ctxlab.accounting.content import Json
from ctxlab.sources import wire
from ctxlab.sources.source import AS_PRICED


class Answered(NamedTuple):
    at: float  # When it was sent, in seconds.
    request: bytes  # Left as it came: parsing a long request again would double the time that it takes.
    response: Json
    source: str


class Watched(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Wraps an `Adapter` or an `AsyncAdapter`."""

    def __init__(
        self, adapter: Any, listener: Callable[[Answered], None], clock: Callable[[], float] | None = None
    ) -> None:
        self.adapter, self._listener, self._clock = adapter, listener, clock or time.time
        # The first request that ctxlab itself would not answer. An agent may swallow the error and go on.
        self.refusal: str | None = None

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        with self._noting_refusal():
            at = self._clock()
            return self._watch(at, request, self.adapter.handle_request(request))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        with self._noting_refusal():
            at = self._clock()
            return self._watch(at, request, await self.adapter.handle_async_request(request))

    def close(self) -> None:
        self.adapter.close()

    async def aclose(self) -> None:
        await self.adapter.aclose()

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except anthropic.AnthropicError as error:
            self.refusal = self.refusal or str(error)
            raise

    def _watch(self, at: float, request: httpx2.Request, response: httpx2.Response) -> httpx2.Response:
        if response.status_code != 200 or not request.url.path.endswith(wire.MESSAGES):
            return response
        streams = "event-stream" in response.headers.get("content-type", "")
        chunks: list[bytes] = []

        def receive(chunk: bytes) -> None:
            """An adapter hands over a body whole, and a stream in whole events."""
            chunks.append(chunk)
            if streams and b"message_stop" not in chunk:
                return
            message = _assembled(b"".join(chunks), request) if streams else wire.json_object(chunk)
            if message and wire.is_answer(wire.MESSAGES, message):
                sent = request.extensions.get(AS_PRICED, request.content)
                self._listener(Answered(at, sent, message, response.headers[wire.SOURCE_HEADER]))

        if response.is_stream_consumed:
            receive(response.content)
        else:
            response.stream = _Tee(response.stream, receive)
        return response


class _Tee(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, stream: Any, receive: Callable[[bytes], None]) -> None:
        self._stream, self._receive = stream, receive

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            self._receive(chunk)
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            self._receive(chunk)
            yield chunk

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()


def _assembled(stream: bytes, request: httpx2.Request) -> Json | None:
    headers = {"content-type": "text/event-stream"}
    source = httpx2.EventSource(
        httpx2.Response(200, content=stream, headers=headers, request=request), max_event_size=None
    )
    events = (wire.json_object(event.data) or {} for event in source)
    return wire.assemble(event for event in events if "type" in event)
