"""Keeps the environment's credentials from any address but the one that they are for."""

import os
from collections.abc import Callable

import httpx2

from ctxlab.sources.source import Unsendable


def only_to(home: httpx2.URL) -> Callable[[httpx2.Request], None]:
    """`with_options(base_url=...)` would take the environment's credentials to another address."""

    def check(request: httpx2.Request) -> None:
        elsewhere = (request.url.scheme, request.url.netloc) != (home.scheme, home.netloc)
        if elsewhere and not request.url.path.endswith("/results"):  # The server names a batch's address.
            raise Unsendable(
                f"Not sent: this client holds credentials for {home.host}. "
                "For another address, make a client with ctxlab.connect(..., base_url=...)."
            )

    return check


def without_environment_headers(key: str) -> Callable[[httpx2.Request], None]:
    """No SDK argument turns ANTHROPIC_CUSTOM_HEADERS off, and every `with_options` reads it again."""
    seen: set[tuple[str, str]] = set()

    def look() -> None:
        for line in os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n"):
            name, _, value = line.partition(":")
            seen.add((name.strip(), value.strip()))

    def strip(request: httpx2.Request) -> None:
        look()
        for name, value in tuple(seen):
            if name and request.headers.get(name) == value:
                del request.headers[name]
                if name.lower() == "authorization":
                    request.headers[name] = f"Bearer {key}"

    look()
    return strip
