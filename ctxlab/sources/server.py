"""A client's source behind the Messages protocol, on loopback."""

import asyncio
import math
import os
import re
import secrets
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from itertools import chain
from typing import Self

import anthropic
import httpx2
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ctxlab.accounting.rules import Refusal, check_size
from ctxlab.sources import wire
from ctxlab.sources.budget import BudgetExceeded
from ctxlab.sources.environments import ADDRESS, pointed_at, secrets_in
from ctxlab.sources.recorded import NotRecorded
from ctxlab.sources.source import HOLDS, ON_HANG_UP

_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
_PASSED_ON = re.compile("anthropic-(version|beta)|ctxlab-.*")
_PASSED_BACK = re.compile(
    "content-type|request-id|retry-after.*|x-should-retry|anthropic-ratelimit-.*|ctxlab-.*"
)
_STATUSES = {BudgetExceeded: 402, NotRecorded: 404}
_HEARTBEAT_SECONDS = 0.25
_LAST_EVENT = re.compile(rb'"type":\s*"message_stop"')  # Whoever hangs up after it has had the reply.


class Server:
    """Serves from a thread, inside a `with`. `transport` is the client's adapter, or a wrapper of it.

    Only a source that neither spends nor holds recordings can do without `needs_key`.
    """

    def __init__(
        self,
        client: anthropic.AsyncAnthropic,
        transport: httpx2.AsyncBaseTransport,
        port: int = 0,
        needs_key: bool = True,
    ) -> None:
        self.key = f"ctxlab-{secrets.token_urlsafe(24)}"
        self._needs_key = needs_key
        headers = {name: value for name, value in client.default_headers.items() if isinstance(value, str)}
        self._source = httpx2.AsyncClient(
            transport=transport,
            base_url=client.base_url,
            headers=headers | client.auth_headers,
            auth=client.custom_auth,
            timeout=client.timeout,
            trust_env=False,
        )
        self._socket = listen(port)
        self.url = f"http://{ADDRESS}:{self._socket.getsockname()[1]}"
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(
                self,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                timeout_keep_alive=120,  # Longer than clients keep a connection, so that they close it first.
                timeout_graceful_shutdown=2,
            )
        )
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()

    @property
    def is_answering(self) -> bool:
        return bool(self._uvicorn.server_state.tasks)

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return pointed_at(self.url, self.key, inherited)

    async def _serve(self) -> None:
        with self._socket:
            await self._uvicorn.serve([self._socket])
        await self._source.aclose()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A call goes on after its caller has hung up: it is paid for, and the retry can have its reply."""
        async with AsyncExitStack() as afterwards:
            with suppress(
                ClientDisconnect, asyncio.CancelledError
            ):  # The server cancels calls when it stops.
                response = await self._answer(Request(scope, receive), afterwards)
                if isinstance(response, StreamingResponse):
                    await response.stream_response(send)  # Calling it would stop at a hang-up.
                else:
                    await response(scope, receive, send)

    async def _answer(self, request: Request, afterwards: AsyncExitStack) -> Response:
        try:
            self._admit(request)
            headers = [(k, v) for k, v in request.headers.raw if _PASSED_ON.fullmatch(k.decode())]
            asked = self._source.build_request(
                "POST", request.scope["path"], content=await _body(request), headers=headers
            )
            asked.extensions[ON_HANG_UP], asked.extensions[HOLDS] = [], []
            watching = asyncio.create_task(_on_hang_up(request.receive, asked.extensions[ON_HANG_UP]))
            afterwards.callback(watching.cancel)
            answer = await self._source.send(asked, stream=True)
        except Refusal as error:
            return _error(error.status, str(error))
        except anthropic.AnthropicError as error:
            return _error(_STATUSES.get(type(error), 400), str(error))
        except httpx2.RequestError as error:  # Its own text may hold the address, and so a secret.
            return _error(502, f"The live endpoint did not answer: {type(error).__name__}.")
        afterwards.push_async_callback(answer.aclose)
        if answer.status_code == 401:  # Such an error often quotes part of the key.
            return _error(
                401, "The live endpoint refused the credentials that `ctxlab serve` was started with."
            )
        back = {name: value for name, value in answer.headers.items() if _PASSED_BACK.fullmatch(name)}
        chunks = _without(secrets_in(answer.request.headers.items()), answer)
        pauses = chain.from_iterable(asked.extensions[HOLDS])
        if first := next(pauses, None):
            return StreamingResponse(_after(chain([first], pauses), chunks), answer.status_code, back)
        if "event-stream" in back.get("content-type", ""):
            return StreamingResponse(_before_its_end(watching.cancel, chunks), answer.status_code, back)
        watching.cancel()
        return Response(b"".join([chunk async for chunk in chunks]), answer.status_code, back)

    def _admit(self, request: Request) -> None:
        """Any web page can send to loopback, and one whose name resolves to it can also read the reply."""
        host = request.headers.get("host", "")
        if not _OWN_HOST.fullmatch(host):
            raise Refusal(f"The Host must be {ADDRESS} or localhost.", 403)
        if request.headers.get("origin") not in (None, f"http://{host}"):
            raise Refusal("Requests from a web page of another Origin are refused.", 403)
        shown = request.headers.get("x-api-key", ""), request.headers.get("authorization", "")
        keys = (text.removeprefix("Bearer ").encode() for text in shown)
        if self._needs_key and not any(secrets.compare_digest(key, self.key.encode()) for key in keys):
            raise Refusal("This server takes only the ANTHROPIC_API_KEY that it made when it started.", 401)
        if request.method != "POST" or request.scope["path"] not in (wire.MESSAGES, wire.COUNT_TOKENS):
            raise Refusal(f"ctxlab serves only POST {wire.MESSAGES} and POST {wire.COUNT_TOKENS}.", 404)


def listen(port: int) -> socket.socket:
    # asyncio turns Nagle's delay off only on a socket that names its protocol.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    if os.name == "posix":  # On Windows this would let two servers share the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((ADDRESS, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise OSError(f"Cannot listen on port {port}: {error}") from None
    listener.listen(2_048)
    return listener


async def _body(request: Request) -> bytes:
    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        check_size(len(body))
    return bytes(body)


async def _on_hang_up(receive: Receive, callbacks: list[Callable[[], None]]) -> None:
    await receive()  # The body has been read, so only the end of the connection can follow.
    for callback in callbacks:
        callback()


async def _before_its_end(
    callback: Callable[[], object], events: AsyncIterator[bytes]
) -> AsyncIterator[bytes]:
    async for chunk in events:
        if _LAST_EVENT.search(chunk):
            callback()
        yield chunk


async def _after(pauses: Iterable[float], chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Line breaks, which mean nothing before JSON or an event, keep the client from timing out."""
    for seconds in pauses:
        beats = math.ceil(seconds / _HEARTBEAT_SECONDS)
        for _ in range(beats):
            yield b"\n"
            await asyncio.sleep(seconds / beats)
    async for chunk in chunks:
        yield chunk


async def _without(keys: list[str], answer: httpx2.Response) -> AsyncIterator[bytes]:
    """The reply as it arrives, less the real key: gateways quote requests in their errors."""
    try:
        async for chunk in answer.aiter_bytes():
            for key in keys:
                chunk = chunk.replace(key.encode(), b"[removed]")
            yield chunk
    except httpx2.RequestError as error:
        yield wire.encode_event(wire.error_body(502, f"The live stream broke off: {type(error).__name__}."))


def _error(status: int, message: str) -> Response:
    headers = {"x-should-retry": "true" if status >= 500 else "false"}
    return JSONResponse(wire.error_body(status, message), status, headers)
