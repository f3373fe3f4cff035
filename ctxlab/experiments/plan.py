"""Trials, and what sending them would cost."""

import heapq
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import anthropic
import httpx2

from ctxlab.accounting import models
from ctxlab.accounting.cache import Cache
from ctxlab.accounting.content import as_json, plain
from ctxlab.accounting.request import SEARCH_TOOLS
from ctxlab.accounting.tokens import tool_family, tool_tokens
from ctxlab.accounting.usage import Usage, multiplier, multiplier_of, price
from ctxlab.experiments.sampled import prompts
from ctxlab.experiments.scoring import Outcome
from ctxlab.sources import wire
from ctxlab.sources.batch_notes import custom_id
from ctxlab.sources.batches import Wanted
from ctxlab.sources.client import Client, adapter_of, live_destination
from ctxlab.sources.live import Live
from ctxlab.sources.recorded import REPEAT_HEADER, Recorded
from ctxlab.sources.recordings import Query
from ctxlab.sources.worst_case import worst_case

NOT_SCORABLE = "A simulated reply is a placeholder, so it cannot be scored. Use recorded or live."
_SEARCH_RESULTS = 5
_TIMEOUT = anthropic.Timeout(900, connect=10)
_NOT_IN_THE_BODY = (
    *("betas", "user_profile_id", "workspace_id"),
    *("extra_headers", "extra_query", "extra_body", "timeout"),
)


@dataclass(frozen=True)
class Trial:
    """One request of a sweep, and how to score its reply.

        Trial(request, lambda message: "Paris" in message.content[-1].text, {"prompt": "short"})

    request: the arguments of `messages.create`; with `betas`, of `beta.messages.create`.
    score: given the SDK's message, it returns True or False, or an outcome such as "correct", "wrong" or
        "abstained". Anything else is an error. A reply that was cut off or refused is not scored.
    labels: what varies between trials. Each becomes a column of the sweep's table.
    group: trials that share a cached prefix. They go in order, so the first writes it and the rest read it.
    repeat: which sample of this request to use. Number them 0, 1, 2 to ask the same thing three times.
    """

    request: dict[str, Any]
    score: Callable[[Any], Outcome | bool]
    labels: Mapping[str, Any] = field(default_factory=dict)
    group: Hashable = None
    repeat: int = 0

    def send(self, client: anthropic.Anthropic) -> Any:
        """The SDK's raw response."""
        messages: Any = client.beta.messages if "betas" in self.request else client.messages
        headers = {**(self.request.get("extra_headers") or {}), REPEAT_HEADER: str(self.repeat)}
        # An explicit time-out lets the SDK send a large max_tokens without streaming.
        timeout = _TIMEOUT if client.timeout == anthropic.DEFAULT_TIMEOUT else client.timeout
        request = {name: value for name, value in self.request.items() if name != "stream"}
        return messages.with_raw_response.create(**{"timeout": timeout, **request, "extra_headers": headers})

    def query(self, client: Client) -> Query:
        """What `send` would ask."""
        body = {name: value for name, value in self.request.items() if name not in _NOT_IN_THE_BODY}
        if missing := sorted({"model", "max_tokens", "messages"} - body.keys()):
            raise ValueError(f"A trial's request needs {' and '.join(missing)}.")
        body |= self.request.get("extra_body") or {}
        headers = httpx2.Headers(plain(client.default_headers))
        if isinstance(betas := self.request.get("betas"), Iterable):
            headers["anthropic-beta"] = ",".join(betas)
        headers.update(plain(self.request.get("extra_headers")))
        return Query.of(wire.MESSAGES, headers.get("anthropic-beta", ""), plain(body))


@dataclass(frozen=True)
class Plan:
    trials: int
    requests: int  # Those not recorded yet.
    tokens: int
    usd: float  # With the cache behaving as documented, and every reply using all of max_tokens.
    largest_reservation_usd: float
    first_steps_only: bool = False  # Later requests depend on the replies.

    def __repr__(self) -> str:
        return (
            f"{self.trials:,} trials, {self.requests:,} to send: about {self.tokens:,} prompt tokens, and "
            f"${rounded_up(self.usd):,.2f} if every reply is as long as it may be. The budget also needs "
            f"${rounded_up(self.largest_reservation_usd):,.2f} spare, "
            "for the worst case of the largest request."
        ) + " Later steps cost more: each round prints its own plan." * self.first_steps_only


def rounded_up(usd: float) -> float:
    """To whole cents, so that something is never shown as nothing."""
    return math.ceil(usd * 100) / 100


def source_of(client: Client) -> Live | Recorded:
    source = adapter_of(client).source
    if not isinstance(source, Live | Recorded):
        raise ValueError(NOT_SCORABLE)
    return source


def unrecorded(client: Client, trials: Iterable[Trial]) -> dict[int, Query]:
    """The trials, by position, that are not recorded from where this client would send them."""
    source, destination = source_of(client), live_destination(client)
    missing: dict[int, Query] = {}
    for index, trial in enumerate(trials):
        # Reading the folder again at every miss would take the trials times the files.
        if not source.find(query := trial.query(client), trial.repeat, destination, reread=not missing):
            missing[index] = query
    return missing


def to_buy(queries: Mapping[int, Query], trials: list[Trial]) -> Wanted:
    """Identical trials are bought once."""
    requests = ((query, trials[index].repeat) for index, query in queries.items())
    return {custom_id(*request): request for request in requests}


def plan(client: Client, trials: Iterable[Trial], *, batch: bool = False) -> Plan:
    """What a live sweep of these trials would send and cost. It sends nothing, and needs no key.

        print(plan(ctxlab.connect(), trials))

    A plan is for a destination: the client's `base_url`, or else Anthropic's API. Trials that are recorded
    from there are left out, and recordings from anywhere else, such as a rehearsal on loopback, do not count.

    The result has `trials`, `requests` (those to send), `tokens`, `usd` and `largest_reservation_usd`, which
    the budget needs to spare. The dollars assume that the cache behaves as documented and that every reply
    uses all of `max_tokens`. With `batch`, they assume half price and no cache hits.
    Over 150,000 characters of long texts are counted from a sample, to within 2%. The reservation is not.
    """
    trials = list(trials)
    wanted = to_buy(unrecorded(client, trials), trials)
    return estimate(len(trials), [query.body for query, _ in wanted.values()], batch=batch)


def estimate(trials: int, requests: list[dict[str, Any]], *, batch: bool = False) -> Plan:
    cache, tokens, usd, largest = Cache(), 0, 0.0, 0.0
    for request, prompt in zip(requests, prompts(requests), strict=True):
        model = models.model(request["model"])
        discount = multiplier(model, batch=batch)
        worst = worst_case(request) * discount
        largest = max(largest, worst)
        if prompt is None:
            usd += worst
            continue
        # A batch promises no cache hits.
        usage = (Cache() if batch else cache).serve(model, prompt, now=0)
        usage = usage.plus(_after_a_search(request, model, prompt.tokens))
        tokens += usage.prompt
        options = multiplier_of(request, model) * discount
        usd += price(usage._replace(output=request["max_tokens"]), model) * options
    return Plan(trials, len(requests), tokens, usd, largest)


def _after_a_search(request: dict[str, Any], model: models.Model, prompt_tokens: int) -> Usage:
    """The API's tool search reads the prompt a second time, with the definitions that it found."""
    tools = request.get("tools") or ()
    deferred = [tool for tool in tools if tool.get("defer_loading") and "input_schema" in tool]
    if not deferred or not any(tool_family(tool) in SEARCH_TOOLS for tool in tools):
        return Usage()
    largest = heapq.nlargest(_SEARCH_RESULTS, deferred, key=lambda tool: len(as_json(tool)))
    return Usage(cache_write_5m=prompt_tokens + sum(tool_tokens(tool, model) for tool in largest))
