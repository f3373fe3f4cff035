"""One lasting address for the programs that tests start.

As their HTTP proxy, it refuses the API and passes on all else. As their API, it leads to the meter of the
test that is running, since a pool or a wider fixture's program outlives the meter that it began with.
"""

import json
import secrets
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import NamedTuple
from urllib import request
from urllib.parse import urlsplit

from ctxlab.sources import wire
from ctxlab.sources.environments import ADDRESS, LOOPBACK
from ctxlab.sources.server import Server

_REFUSAL = "Not sent: a program that a cost test started can call only a meter that ctxlab_meter() has made."
_CLOSE = b"Connection: close\r\n"
_is_exempt = request.proxy_bypass_environment  # type: ignore[attr-defined]


class RunningTest(NamedTuple):
    servers: Sequence[Server] = ()  # Of its meters.
    on_refusal: Callable[[str | None], None] = lambda host: None  # None for a request with no meter to go to.


def address_of(url: str) -> tuple[str, int]:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


class Proxy(ThreadingTCPServer):
    """It runs until the process ends."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, closed_urls: tuple[str, ...]) -> None:
        super().__init__((ADDRESS, 0), _Connection)
        self.url, self.key = f"http://{ADDRESS}:{self.server_address[1]}", f"ctxlab-{secrets.token_hex(16)}"
        self.closed = {address_of(url) for url in closed_urls}
        self.test = RunningTest()
        self._schemes = {urlsplit(url).scheme for url in closed_urls}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The same, with this proxy in front of the user's. One that only that program was given stays."""
        settings = {"NODE_USE_ENV_PROXY": "1"}
        for scheme in ("http", "https"):
            name, usual = f"{scheme}_proxy", _usual_proxy(scheme)
            own = next(filter(None, map(inherited.get, (name, name.upper(), "all_proxy", "ALL_PROXY"))), "")
            onward = urlsplit(usual if "://" in usual else f"http://{usual}")
            if (own == usual if own else scheme in self._schemes) and onward.scheme == "http":
                login, at, _ = onward.netloc.rpartition("@")
                settings[name] = settings[name.upper()] = self.url.replace("//", f"//{login}{at}")
        direct = (inherited.get("no_proxy") or inherited.get("NO_PROXY") or "").split(",")
        settings["no_proxy"] = settings["NO_PROXY"] = ",".join(
            entry
            for entry in dict.fromkeys([*direct, ADDRESS, "localhost"])
            if entry and not any(_is_exempt(f"{host}:{port}", {"no": entry}) for host, port in self.closed)
        )
        return {**inherited, **settings}


def _usual_proxy(scheme: str) -> str:
    proxies = request.getproxies()
    return proxies.get(scheme) or proxies.get("all", "")


class _Connection(StreamRequestHandler):
    server: Proxy
    rbufsize = 0  # What follows a head must stay in the socket.
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError, ValueError):  # The program sees the connection close.
            first, *headers = takewhile(bytes.strip, self.rfile)
            method, target, version = first.decode().split()
            url = f"https://{target}" if method == "CONNECT" else target
            if url.startswith("/"):
                if not (servers := self.server.test.servers):
                    self.server.test.on_refusal(None)
                    return self._refuse()
                url, keys = servers[-1].url + url, (self.server.key.encode(), servers[-1].key.encode())
                headers = [header.replace(*keys) for header in headers]
            elif address_of(url) in self.server.closed:
                self.server.test.on_refusal(address_of(url)[0])
                return self._refuse()
            scheme, netloc, *_ = urlsplit(url)
            is_direct = address_of(url)[0] in LOOPBACK or request.proxy_bypass(netloc)
            onward = "" if is_direct else _usual_proxy(scheme)
            if not onward:
                target = "/" + url.removeprefix(f"{scheme}://{netloc}").removeprefix("/")
                headers = _without(b"proxy-", headers)
            is_tunnel = method == "CONNECT" or _without(b"upgrade:", headers) != headers
            with socket.create_connection(address_of(onward or url)) as far:
                far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if method == "CONNECT" and not onward:
                    self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    far.sendall(_head(f"{method} {target} {version}\r\n".encode(), headers, is_tunnel))
                self._relay(far, is_tunnel)

    def _relay(self, far: socket.socket, is_tunnel: bool) -> None:
        threading.Thread(target=_copy, args=(self.connection, far), daemon=True).start()
        if not is_tunnel:
            with far.makefile("rb", 0) as reply:
                status, *headers = takewhile(bytes.strip, reply)
            self.wfile.write(_head(status, headers, stays_open=b" 100" in status))
        _copy(far, self.connection)

    def _refuse(self) -> None:
        body = json.dumps(wire.error_body(403, _REFUSAL)).encode()
        self.wfile.write(_head(b"HTTP/1.1 403 Forbidden\r\n", [b"Content-Length: %d\r\n" % len(body)]) + body)
        while self.connection.recv(2**16):  # Closing on an unread body would lose the reply.
            pass


def _head(first: bytes, headers: list[bytes], stays_open: bool = False) -> bytes:
    """A connection serves one request, since the next could be for the API."""
    return b"".join(
        [first, *(headers if stays_open else [*_without(b"connection:", headers), _CLOSE]), b"\r\n"]
    )


def _without(start: bytes, headers: list[bytes]) -> list[bytes]:
    return [header for header in headers if not header.lower().startswith(start)]


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
