"""Sends the requests of every SDK client in this process another way, whenever the client was made.

An agent often makes its client on import, with its own key and address, where no variable can reach it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from anthropic._base_client import AsyncAPIClient, SyncAPIClient  # Also the bases of the clouds' clients.

_PART_OF_THE_REQUEST = ("anthropic-beta", "anthropic-version")


@contextmanager
def diverted(stand_in_for: Callable[[Any], Any]) -> Iterator[None]:
    """`stand_in_for(client)` gives the client that is to send its request, which may be itself."""

    def diverting(send: Callable[..., Any]) -> Callable[..., Any]:
        def request(client: Any, *arguments: Any, **options: Any) -> Any:
            if (stand_in := stand_in_for(client)) is not client:
                headers = {name.lower(): value for name, value in client.default_headers.items()}
                client = stand_in.with_options(
                    default_headers={name: headers[name] for name in _PART_OF_THE_REQUEST if name in headers},
                    middleware=client.middleware,
                    max_retries=client.max_retries,
                )
            return send(client, *arguments, **options)

        return request

    with (
        patch.object(SyncAPIClient, "request", diverting(SyncAPIClient.request)),
        patch.object(AsyncAPIClient, "request", diverting(AsyncAPIClient.request)),
    ):
        yield
