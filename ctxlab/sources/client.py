"""`connect`: the real SDK client, with its replies coming from the source you choose."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import anthropic
import httpx2

from ctxlab.accounting.parts import Sizes
from ctxlab.paths import SHIPPED_RECORDINGS, data_folder
from ctxlab.sources import credentials
from ctxlab.sources.adapters import Adapter, AsyncAdapter, Source
from ctxlab.sources.budget import Budget
from ctxlab.sources.environments import LOOPBACK
from ctxlab.sources.live import Live
from ctxlab.sources.recorded import REPEAT_HEADER, Recorded
from ctxlab.sources.recordings import Recordings, destination_of
from ctxlab.sources.rehearsal import Replies
from ctxlab.sources.traffic import Watched
from ctxlab.sources.wire import API

SOURCES = ("recorded", "live", "simulated")
_NOWHERE = "http://ctxlab.invalid"

type Client = anthropic.Anthropic | anthropic.AsyncAnthropic


def connect(
    source: str = "recorded",
    *,
    recordings: Path | str | None = None,
    budget_usd: float | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    clock: Callable[[], float] | None = None,
    repeat: int | None = None,
    replies: Replies | None = None,
    sizes: Sizes = None,
) -> anthropic.Anthropic:
    """Return a real `anthropic.Anthropic` whose replies are recorded, live or simulated.

        client = ctxlab.connect("live", budget_usd=2)
        client.messages.create(model="claude-haiku-5-5", max_tokens=50, messages=[...])

    source: "recorded" replays earlier calls, with no key or connection, and raises `NotRecorded` for any
        other. "live" replays what it can, and buys and records the rest. "simulated" counts, caches and
        prices by Claude's documented rules, and says nothing about accuracy.
    recordings: the folder to replay from, or to record into. By default live calls go into your own
        folder, and a replay reads that and then the shipped recordings.
    budget_usd: the most that this client may spend. Required for "live". A request that could pass it
        raises `BudgetExceeded`, unsent. `spent(client)` gives the total so far.
    base_url, api_key: where live calls go. Without `base_url` the SDK's usual variables and profiles
        apply; with it, nothing from the environment is sent. In a replay, `base_url` picks the
        recordings made from that server.
    clock: for "simulated". It returns seconds, so a `Clock` lets the cache age without waiting.
    repeat: identical requests are numbered 0, 1, 2 and recorded as separate samples. Give a number
        to use it for all of them, so that running a cell again replays its answer.
    replies: for "simulated", the replies to give in order: a list, each a string or a list of content
        blocks, or a recordings folder. Each conversation gets them from the first, whatever its prompt says.
    sizes: for "simulated", the tokens to assume for what cannot be counted offline, as for `count_tokens`.
    """
    chosen = make_source(source, recordings, budget_usd, base_url, clock, replies, sizes)
    return client_for(chosen, base_url, api_key, repeat)


def connect_async(
    source: str = "recorded",
    *,
    recordings: Path | str | None = None,
    budget_usd: float | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    clock: Callable[[], float] | None = None,
    repeat: int | None = None,
    replies: Replies | None = None,
    sizes: Sizes = None,
) -> anthropic.AsyncAnthropic:
    """Return a real `anthropic.AsyncAnthropic`, with the arguments and the promises of `connect`.

        client = ctxlab.connect_async("live", budget_usd=2)
        answers = await asyncio.gather(*(client.messages.create(**request) for request in requests))

    All tasks share the one budget, and wait for each other's reservations where that may help.
    A call cancelled while it waits costs nothing. One cancelled after it was sent counts at its worst case,
    since it may have been billed. Sync and async clients replay each other's recordings.
    """
    chosen = make_source(source, recordings, budget_usd, base_url, clock, replies, sizes)
    return async_client_for(chosen, base_url, api_key, repeat)


def client_for(
    source: Source, base_url: str | None = None, api_key: str | None = None, repeat: int | None = None
) -> anthropic.Anthropic:
    """Any number of clients may share one source, and with it a cache or a budget."""
    network = anthropic.DefaultHttpxClient(**_network_options(base_url)) if isinstance(source, Live) else None
    adapter = Adapter(source, network)
    http = anthropic.DefaultHttpxClient(transport=adapter, trust_env=False)
    return _client(anthropic.Anthropic, http, adapter, base_url, api_key, repeat)


def async_client_for(
    source: Source, base_url: str | None = None, api_key: str | None = None, repeat: int | None = None
) -> anthropic.AsyncAnthropic:
    is_live = isinstance(source, Live)
    network = anthropic.DefaultAsyncHttpxClient(**_network_options(base_url)) if is_live else None
    adapter = AsyncAdapter(source, network)
    http = anthropic.DefaultAsyncHttpxClient(transport=adapter, trust_env=False)
    return _client(anthropic.AsyncAnthropic, http, adapter, base_url, api_key, repeat)


def spent(client: Client) -> float:
    """The dollars, at list prices, that a client from `connect` or `connect_async` has spent so far.

    Replayed and simulated calls are free. A call that may have been billed without an answer, such as a
    broken stream or a gateway's 502, counts at its worst case, and so does a batch until a sweep collects it.
    Calls in flight are not counted yet. Copies made by `with_options` share the total.
    """
    source = adapter_of(client).source
    return source.budget.spent_usd if isinstance(source, Live) else 0.0


def adapter_of(client: Client) -> Adapter | AsyncAdapter:
    """The transport of a client that `connect` or `connect_async` made. Its `source` gives the replies."""
    # The SDK has no public way to its HTTP client, which `with_options` hands on to each copy.
    transport = getattr(getattr(client, "_client", None), "_transport", None)
    adapter = transport.adapter if isinstance(transport, Watched) else transport
    if isinstance(adapter, Adapter | AsyncAdapter):
        return adapter
    raise ValueError("This needs a client from ctxlab.connect(), which keeps a budget and records replies.")


def live_destination(client: Client) -> str:
    """Where this client's calls go; for a replay, where the same arguments would send them live."""
    source = adapter_of(client).source
    if not isinstance(source, Recorded):
        return destination_of(str(client.base_url))
    return source.destination or destination_of(os.getenv("ANTHROPIC_BASE_URL") or API)


def make_source(
    name: str,
    recordings: Path | str | None = None,
    budget_usd: float | Budget | None = None,
    base_url: str | None = None,
    clock: Callable[[], float] | None = None,
    replies: Replies | None = None,
    sizes: Sizes = None,
) -> Source:
    """From the arguments of `connect`. The budget may also be one that other sources share."""
    if name not in SOURCES:
        raise ValueError(f"source must be one of {', '.join(SOURCES)}, not {name!r}.")
    if name == "simulated":
        from ctxlab.sources.simulated import Simulated

        if recordings:
            raise ValueError(
                "The simulator neither replays nor records, so it takes no recordings. "
                'Use source "recorded" or "live", or pass the folder as replies to rehearse with it.'
            )
        return Simulated(clock=clock, replies=replies, sizes=sizes)
    if replies is not None or sizes is not None:
        raise ValueError(f'sizes and replies are for the source "simulated", not {name!r}.')
    folder = Recordings(recordings or data_folder() / "recordings")
    if name == "live":
        if budget_usd is None:
            raise ValueError('connect("live") needs budget_usd, the most it may spend (0 for a local model).')
        return Live(folder, budget_usd if isinstance(budget_usd, Budget) else Budget(budget_usd))
    if recordings and not folder.folder.exists():
        raise FileNotFoundError(f"There is no recordings folder at {recordings}.")
    destination = None if base_url is None else destination_of(str(_checked(base_url)))
    return Recorded(folder, None if recordings else _shipped(), destination)


@cache
def _shipped() -> Recordings:
    """Read once, however many clients a notebook makes."""
    return Recordings(SHIPPED_RECORDINGS)


def _client[Made: Client](
    kind: Callable[..., Made],
    http: httpx2.Client | httpx2.AsyncClient,
    adapter: Adapter | AsyncAdapter,
    base_url: str | None,
    api_key: str | None,
    repeat: int | None,
) -> Made:
    if repeat is not None and not str(repeat).isdecimal():
        raise ValueError(f"repeat must be a whole number, zero or more, not {repeat!r}.")
    headers = None if repeat is None else {REPEAT_HEADER: str(repeat)}
    options = {"http_client": http, "default_headers": headers}
    address = base_url if isinstance(adapter.source, Live) else _NOWHERE
    if address is None:
        client = kind(api_key=api_key, **options)
        adapter.guard = credentials.only_to(client.base_url)
        return client
    key = api_key or "no-key"
    adapter.guard = credentials.without_environment_headers(key)
    return kind(api_key=key, base_url=address, webhook_key="", open_telemetry=False, **options)


def _network_options(base_url: str | None) -> dict[str, Any]:
    may_use_proxies = base_url is None or _checked(base_url).host not in LOOPBACK
    return {"trust_env": may_use_proxies, "follow_redirects": False}


def _checked(base_url: str) -> httpx2.URL:
    try:
        url = httpx2.URL(base_url)
    except (httpx2.InvalidURL, TypeError):
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError(f"base_url must look like http://127.0.0.1:8080, not {base_url!r}.")
    return url
