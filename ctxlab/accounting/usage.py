"""Token counts by billing class, and what they cost."""

from collections.abc import Iterable, Mapping, Sequence
from math import sumprod
from operator import add, sub
from typing import Any, NamedTuple, Self

from ctxlab.accounting import bedrock, models
from ctxlab.accounting.models import Model
from ctxlab.accounting.reported import Counts, Reported, reported

BATCH = 0.5
US_ONLY = 1.1
WEB_SEARCH_USD = 0.01
# A refusal that comes before any output is free, except in these categories.
BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")


class Usage(NamedTuple):
    """Five classes that never overlap. `input` is the uncached remainder, as in the API."""

    input: int = 0
    cache_write_5m: int = 0
    cache_write_1h: int = 0
    cache_read: int = 0
    output: int = 0

    @property
    def prompt(self) -> int:
        return self.input + self.cache_write_5m + self.cache_write_1h + self.cache_read

    @property
    def written(self) -> int:
        return self.cache_write_5m + self.cache_write_1h

    @property
    def cached(self) -> int:
        """The part of the prompt that is in the cache afterwards: read or written."""
        return self.cache_read + self.written

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*map(add, self, other))

    def minus(self, other: "Usage") -> "Usage":
        return Usage(*map(sub, self, other))

    def reading(self, tokens: int) -> "Usage":
        """The same request, had it read this many tokens from the cache."""
        more = max(min(tokens, self.prompt) - self.cache_read, 0)
        hour = min(more, self.cache_write_1h)  # The most expensive writes come first in the prompt.
        minutes = min(more - hour, self.cache_write_5m)
        return self.plus(Usage(hour + minutes - more, -minutes, -hour, more))

    @classmethod
    def total(cls, usages: Iterable["Usage"]) -> Self:
        return cls(*map(sum, zip(*usages, strict=True)))

    @classmethod
    def from_api(cls, usage: Mapping[str, Any] | Counts[Any]) -> Self:
        """Read the counts of one `usage` object, or of one entry of its `iterations`."""
        said = usage if isinstance(usage, Counts) else reported(usage)
        five_minutes, one_hour = said.cache_creation_input_tokens or 0, 0
        if split := said.cache_creation:
            one_hour = split.ephemeral_1h_input_tokens or 0
            # After a server tool the split can add up to less than the total. The rest lasts 5 minutes.
            five_minutes -= one_hour
            if five_minutes < (stated := split.ephemeral_5m_input_tokens or 0):
                five_minutes = stated
        read, output = said.cache_read_input_tokens or 0, said.output_tokens or 0
        counts = said.input_tokens or 0, five_minutes, one_hour, read, output
        return tuple.__new__(cls, counts)  # Quicker than cls().

    def to_api(self) -> dict[str, Any]:
        return {
            "input_tokens": self.input,
            "cache_creation_input_tokens": self.written,
            "cache_read_input_tokens": self.cache_read,
            "cache_creation": {
                "ephemeral_5m_input_tokens": self.cache_write_5m,
                "ephemeral_1h_input_tokens": self.cache_write_1h,
            },
            "output_tokens": self.output,
        }


_NOTHING = Usage()


class Rates(NamedTuple):
    """US dollars per million tokens of each class in `Usage`."""

    input: float
    cache_write_5m: float
    cache_write_1h: float
    cache_read: float
    output: float


class Pass(NamedTuple):
    """One run of a model over a prompt. `kind` is its type in `usage.iterations`, such as "compaction"."""

    kind: str
    model: str
    usage: Usage
    usd: float


def rates(model: Model | str, prompt: int = 0) -> Rates:
    """List prices for a pass whose prompt is this many tokens long."""
    return Rates(*_rates(models.model(model), prompt))


def _rates(facts: Model, prompt: int) -> tuple[float, ...]:
    if facts.long_prompt and prompt > facts.long_prompt.above:
        return facts.long_prompt_prices
    return facts.prices


def price(usage: Usage, model: Model | str) -> float:
    """List price in US dollars of one pass through the model.

    Price each request by itself: a sum of several could cross the long-prompt threshold.
    """
    facts = model if isinstance(model, Model) else models.model(model)
    return sumprod(usage, _rates(facts, usage.prompt) if facts.long_prompt else facts.prices) / 1e6


def split_by_class(usd: float, usage: Usage, listed: Rates) -> dict[str, float]:
    """A bill's dollars by class of token. They add up to `usd`, whatever discount or tier it was paid at."""
    whole = sumprod(usage, listed) or 1
    return {kind: usd * n * rate / whole for kind, n, rate in zip(Usage._fields, usage, listed, strict=True)}


def multiplier(
    model: Model | str, *, batch: bool = False, fast: bool = False, us_only: bool = False
) -> float:
    """What these options do to the price of every token."""
    speed = models.model(model).fast_multiplier if fast else 1
    return (BATCH if batch else 1) * speed * (US_ONLY if us_only else 1)


def multiplier_of(options: Mapping[str, Any] | Reported[Any], model: Model | str) -> float:
    """The multiplier that a response's `usage` reports, or that a request asks for."""
    if isinstance(options, Reported):
        tier, speed, place = options.service_tier, options.speed, options.inference_geo
    else:
        tier, speed, place = map(options.get, ("service_tier", "speed", "inference_geo"))
    batch, fast, us_only = tier == "batch", speed == "fast", place == "us"
    return multiplier(model, batch=batch, fast=fast, us_only=us_only) if batch or fast or us_only else 1


def passes(response: Mapping[str, Any]) -> list[tuple[str, Usage]]:
    """The model and the counts of every pass behind a response. The model's price need not be known."""
    return [(entry.model or response["model"], Usage.from_api(entry)) for entry in _read(response)[1]]


def _read(response: Mapping[str, Any]) -> tuple[Reported[Any], Sequence[Counts[Any]]]:
    """Its usage, and that of each pass. The top level leaves compaction out, so `iterations` replaces it."""
    if (said := response.get("usage")) is None or not response.get("model"):
        raise ValueError("A response needs a `model` and a `usage` to be priced.")
    usage = reported(said)
    entries = usage.iterations or (usage,)
    for entry in entries:
        if entry.input_tokens is None and entry.output_tokens is None:
            raise ValueError("The response's `usage` has neither `input_tokens` nor `output_tokens`.")
    return usage, entries


def priced_passes(response: Mapping[str, Any]) -> list[Pass]:
    """Every pass behind a response, with what it was billed. Fees for web searches come on top."""
    every: list[Pass] = []
    billed_for(response, every)
    return every


def billed_for(response: Mapping[str, Any], every: list[Pass] | None = None) -> tuple[Usage, float]:
    """The counts of all the passes behind a response, and their dollars with any fees.

    The passes themselves are made only to be added to `every`, since an audit prices millions of responses.
    """
    said, entries = _read(response)
    total, total_usd, answered = _NOTHING, 0.0, []
    for entry in entries:
        name, kind, usage = entry.model or response["model"], entry.type or "message", Usage.from_api(entry)
        facts = models.model(name)
        # The refusal of a model that has begun an answer comes partway through, and is billed.
        is_free = (
            not entry.output_tokens and facts.id not in answered and facts.id in _excused_models(response)
        )
        usd = 0.0 if is_free else price(usage, facts) * multiplier_of(said, facts)
        total, total_usd = usage if total is _NOTHING else total.plus(usage), total_usd + usd
        if entry.output_tokens and kind == "message":
            answered.append(facts.id)
        if every is not None:
            every.append(Pass(kind, name, usage, usd))
    if tools := said.server_tool_use:
        total_usd += (tools.web_search_requests or 0) * WEB_SEARCH_USD
    return total, total_usd


def _excused_models(response: Mapping[str, Any]) -> set[str]:
    """The models that declined the request in a category which is free if they had written nothing."""
    refusals = [
        (block.get("from") or block.get("from_") or {}, block.get("trigger") or {})
        for block in response.get("content") or ()
        if isinstance(block, Mapping) and block.get("type") == "fallback"
    ]
    if response.get("stop_reason") == "refusal":
        refusals.append((response, response.get("stop_details") or {}))
    return {
        models.model(decliner["model"]).id
        for decliner, details in refusals
        if decliner.get("model") and details.get("category") not in BILLED_REFUSALS
    }


def cost(response: Any) -> float:
    """What one response cost, in US dollars at Anthropic's list prices.

        reply = client.messages.create(...)
        ctxlab.cost(reply)

    Takes an SDK `Message`, or the same as a dict with `model` and `usage`. It prices uncached input, both
    kinds of cache write, cache reads and output; every pass in `usage.iterations`, such as a compaction;
    batch, fast and US-only rates; long prompts; and web searches. A refusal that Anthropic does not bill is
    $0. The model may have its Bedrock, Vertex or gateway id.

    It also takes an entry of Bedrock's invocation log, and a Converse response with its `model` added.

    An unknown model raises `UnknownModel`, and is never $0: see `add_model`.
    """
    message = response.to_dict() if hasattr(response, "to_dict") else response
    if not isinstance(message, Mapping):
        raise TypeError(f"cost() takes a Message or a dict, not {type(response).__name__}.")
    return billed_for(bedrock.as_message(message))[1]
