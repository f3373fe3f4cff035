"""Keeps a test away from the API: its clients, its own HTTP calls and the programs that it starts."""

import inspect
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from ctxlab.sources.diversion import wrapped
from ctxlab.sources.live import BUDGETED
from ctxlab.sources.server import ADDRESS, Server, pointed_at

API = "https://api.anthropic.com"


@contextmanager
def fenced(refuse: Callable[[str], None], is_live: Callable[[], bool]) -> Iterator[None]:
    """Calls `refuse(host)` before anything goes to the API, or the environment's gateway, with no budget.

    The HTTP libraries are watched as well as the sockets, since a proxy or an open connection hides the
    address from those. While `is_live()`, sockets are not watched: a live meter needs them.
    """
    urls = [urlsplit(url) for url in (API, os.getenv("ANTHROPIC_BASE_URL")) if url]
    addresses = {(url.hostname, str(url.port or (443 if url.scheme == "https" else 80))) for url in urls}

    def check(host: Any, port: Any) -> None:
        name = host.decode() if isinstance(host, bytes) else str(host)
        if (name.lower(), str(port)) in addresses:
            refuse(name)

    def look_up(host: Any, port: Any, *_: Any, **__: Any) -> None:
        if not is_live():
            check(host, port)

    def connect(_: socket.socket, address: Any) -> None:
        if isinstance(address, tuple):
            look_up(*address)

    def put_request(connection: Any, *_: Any, **__: Any) -> None:
        check(connection._tunnel_host or connection.host, connection._tunnel_port or connection.port)

    def handle(_: object, request: Any) -> None:
        if BUDGETED not in request.extensions:
            check(request.url.host, request.url.port or (443 if request.url.scheme == "https" else 80))

    watched: list[tuple[Any, str, Callable[..., None]]] = [
        (socket, "getaddrinfo", look_up),
        (socket.socket, "connect", connect),
        (HTTPConnection, "putrequest", put_request),
    ]
    for library in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
        watched.append((library.HTTPTransport, "handle_request", handle))
        watched.append((library.AsyncHTTPTransport, "handle_async_request", handle))
    with ExitStack() as patches:
        for owner, name, first in watched:
            patches.enter_context(wrapped(owner, name, partial(_after, first)))
        yield


@contextmanager
def programs_fenced(servers: Sequence[Server]) -> Iterator[None]:
    """A program started meanwhile gets no real key, even from a copy of the environment made on import.

    It is pointed at the newest of `servers`, or while there is none, at an address where nothing listens.
    `os.environ` is left alone, since a client that a wider fixture makes may be meant for other tests too.
    """
    signature = inspect.signature(subprocess.Popen.__init__)

    def start_fenced(start: Callable[..., None], /, *arguments: Any, **options: Any) -> None:
        call = signature.bind(*arguments, **options)
        given = os.environ if call.arguments.get("env") is None else call.arguments["env"]
        inherited = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        keys = inherited.get("ANTHROPIC_API_KEY"), inherited.get("ANTHROPIC_AUTH_TOKEN")
        if not servers:
            call.arguments["env"] = pointed_at(f"http://{ADDRESS}:{deaf.getsockname()[1]}", "none", inherited)
        elif not any(server.key in keys for server in servers):
            call.arguments["env"] = servers[-1].environment(inherited)
        start(*call.args, **call.kwargs)

    with socket.socket() as deaf, wrapped(subprocess.Popen, "__init__", start_fenced):
        deaf.bind((ADDRESS, 0))
        yield


def _after(
    first: Callable[..., None], original: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    first(*arguments, **options)
    return original(*arguments, **options)
