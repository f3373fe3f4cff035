"""Changes how every SDK client in this process sends its requests, whenever and wherever it was made.

An agent often makes its client on import, with its own key and address, or hides it inside a function.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from anthropic._base_client import AsyncAPIClient, SyncAPIClient  # Also the bases of the clouds' clients.

from ctxlab.sources.patching import wrapped

_PART_OF_THE_REQUEST = ("anthropic-beta", "anthropic-version")
_diversions: list[Callable[[Any], Any]] = []
_patches, _lock = ExitStack(), threading.Lock()  # The SDK is patched only while there is a diversion.


@contextmanager
def diverted(stand_in_for: Callable[[Any], Any]) -> Iterator[None]:
    """`stand_in_for(client)` gives the client that is to send its request, which may be itself."""
    with _lock:
        if not _diversions:
            for kind in (SyncAPIClient, AsyncAPIClient):
                _patches.enter_context(wrapped(kind, "request", _divert))
        _diversions.append(stand_in_for)
    try:
        yield
    finally:
        with _lock:
            _diversions.remove(stand_in_for)
            if not _diversions:
                _patches.close()


def in_place_of(client: Any, stand_in: Any) -> Any:
    """A copy of `stand_in` that asks and retries as `client` would."""
    headers = {name.lower(): value for name, value in client.default_headers.items()}
    return stand_in.with_options(
        default_headers={name: headers[name] for name in _PART_OF_THE_REQUEST if name in headers},
        middleware=client.middleware,
        max_retries=client.max_retries,
    )


def _divert(send: Callable[..., Any], client: Any, /, *arguments: Any, **options: Any) -> Any:
    for stand_in_for in tuple(_diversions):
        client = stand_in_for(client)
    return send(client, *arguments, **options)
