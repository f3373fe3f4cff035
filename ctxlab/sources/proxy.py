"""An HTTP proxy for the programs that a test starts, which refuses the API and passes on all else."""

import json
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import takewhile
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib import request
from urllib.parse import urlsplit

from ctxlab.sources import wire
from ctxlab.sources.server import ADDRESS

_REFUSAL = "Not sent: in a cost test, send to the ANTHROPIC_BASE_URL that ctxlab_meter() has set."
_CLOSE = b"Connection: close\r\n"
_is_exempt = request.proxy_bypass_environment  # type: ignore[attr-defined]


def address_of(url: str) -> tuple[str, int]:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


class Proxy(ThreadingTCPServer):
    """It runs until the process ends, since a program that a wider fixture starts outlives the test."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, closed_urls: tuple[str, ...]) -> None:
        super().__init__((ADDRESS, 0), _Connection)
        self.url = f"http://{ADDRESS}:{self.server_address[1]}"
        self.closed = {address_of(url) for url in closed_urls}
        self._schemes = {urlsplit(url).scheme for url in closed_urls}
        # Told of each refusal: the host, or None for a request that took the proxy itself for the API.
        self.on_refusal: Callable[[str | None], None] = lambda host: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The same, with this proxy in front of the user's. One that only that program was given stays."""
        settings = {"NODE_USE_ENV_PROXY": "1"}
        for scheme in ("http", "https"):
            name, usual = f"{scheme}_proxy", _usual_proxy(scheme)
            own = inherited.get(name) or inherited.get(name.upper()) or usual
            onward = urlsplit(usual if "://" in usual else f"http://{usual}")
            if (usual or scheme in self._schemes) and own == usual and onward.scheme == "http":
                login, at, _ = onward.netloc.rpartition("@")
                settings[name] = settings[name.upper()] = self.url.replace("//", f"//{login}{at}")
        direct = (inherited.get("no_proxy") or inherited.get("NO_PROXY") or "").split(",")
        settings["no_proxy"] = settings["NO_PROXY"] = ",".join(
            entry
            for entry in direct
            if not any(_is_exempt(f"{host}:{port}", {"no": entry}) for host, port in self.closed)
        )
        return {**inherited, **settings}


def _usual_proxy(scheme: str) -> str:
    proxies = request.getproxies()
    return proxies.get(scheme) or proxies.get("all", "")


class _Connection(StreamRequestHandler):
    server: Proxy
    rbufsize = 0  # What follows the head must stay in the socket.
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError, ValueError):  # The program sees the connection close.
            first, *headers = takewhile(bytes.strip, self.rfile)
            method, target, _ = first.decode().split()
            is_tunnel = method == "CONNECT"
            url = f"https://{target}" if is_tunnel else target
            if url.startswith("/") or address_of(url) in self.server.closed:
                self._refuse(urlsplit(url).hostname)
                return
            scheme, netloc, *_ = urlsplit(url)
            is_direct = address_of(url)[0] == ADDRESS or request.proxy_bypass(netloc)
            onward = "" if is_direct else _usual_proxy(scheme)
            if not is_tunnel:  # Or the next request on this connection could be for the API.
                headers = [*(h for h in headers if not h.lower().startswith(b"connection:")), _CLOSE]
            if not onward:
                first = first.replace(f"{scheme}://{netloc}".encode(), b"", 1)
                headers = [header for header in headers if not header.lower().startswith(b"proxy-")]
            with socket.create_connection(address_of(onward or url)) as far:
                far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if is_tunnel and not onward:
                    self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    far.sendall(b"".join([first, *headers, b"\r\n"]))
                threading.Thread(target=_copy, args=(self.connection, far), daemon=True).start()
                _copy(far, self.connection)

    def _refuse(self, host: str | None) -> None:
        self.server.on_refusal(host)
        body = json.dumps(wire.error_body(403, _REFUSAL)).encode()
        self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: %d\r\n" % len(body))
        self.wfile.write(_CLOSE + b"\r\n" + body)
        while self.connection.recv(2**16):  # Closing on an unread body would lose the reply.
            pass


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
