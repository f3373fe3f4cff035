"""Keeps a test away from the API: its clients, its own HTTP calls and the programs that it starts."""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from http.client import HTTPConnection
from typing import Any

from ctxlab.sources.environments import LOOPBACK, keys_in, pointed_at, without
from ctxlab.sources.live import BUDGETED
from ctxlab.sources.patching import wrapped
from ctxlab.sources.programs import Environment, started_with
from ctxlab.sources.proxy import Proxy, RunningTest, address_of
from ctxlab.sources.wire import API

_proxy = cache(Proxy)


@contextmanager
def fenced(refuse: Callable[[str], None], is_live: Callable[[], bool]) -> Iterator[None]:
    """Calls `refuse(host)` before anything goes to the API, or the environment's gateway, with no budget.

    The HTTP libraries are watched as well as the sockets, since a proxy or an open connection hides the
    address from those. While `is_live()`, sockets are not watched: a live meter needs them.
    """
    addresses = {(host, str(port)) for host, port in map(address_of, _closed_urls())}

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
            check(*address_of(str(request.url)))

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
def programs_fenced(test: RunningTest) -> Iterator[Proxy]:
    """A program started meanwhile gets no real key, and a proxy that will not take it to the API.

    It is pointed at the test's newest meter. While there is none, and for a pool's worker, which may be
    used again by a later test, it is pointed at the proxy.
    """
    proxy, real_keys = _proxy(_closed_urls()), keys_in(os.environ)

    def to_the_proxy(inherited: Environment) -> Environment:
        return proxy.environment(pointed_at(proxy.url, proxy.key, without(real_keys, inherited)))

    def to_a_meter(inherited: Environment) -> Environment:
        url = inherited.get("ANTHROPIC_BASE_URL", "")
        keys = inherited.get("ANTHROPIC_API_KEY"), inherited.get("ANTHROPIC_AUTH_TOKEN")
        is_local = url != os.getenv("ANTHROPIC_BASE_URL") and address_of(url)[0] in LOOPBACK
        is_tests_own_mock = is_local and address_of(url) not in proxy.closed
        if is_tests_own_mock or any(server.key in keys for server in test.servers):
            return proxy.environment({"ANTHROPIC_API_KEY": "none"} | without(real_keys, inherited))
        if not test.servers:
            return to_the_proxy(inherited)
        return proxy.environment(test.servers[-1].environment(without(real_keys, inherited)))

    before, proxy.test = proxy.test, test
    try:
        with started_with(to_a_meter, for_workers=to_the_proxy):
            yield proxy
    finally:
        proxy.test = before


def _closed_urls() -> tuple[str, ...]:
    return tuple(filter(None, (API, os.getenv("ANTHROPIC_BASE_URL"))))


def _after(
    first: Callable[..., None], original: Callable[..., Any], /, *arguments: Any, **options: Any
) -> Any:
    first(*arguments, **options)
    return original(*arguments, **options)
