"""The most that a request can cost, and what it did cost."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from ctxlab.accounting import models, usage
from ctxlab.accounting.parts import SHOWN_AS_WRITTEN
from ctxlab.accounting.usage import Usage
from ctxlab.sources.budget import BudgetExceeded

# Ceilings on what the server adds to a prompt. They are generous, since only the reservation uses them.
_TOOL_PROMPT = 1_000
_BUILT_IN_TOOL = 3_000
_IMAGE = 5_000
_SUMMARY = 32_000
_SERVER_PASSES = 10
_CLIENT_TOOLS = ("custom", "memory", "bash", "text_editor", "computer")


def worst_case(request: Mapping[str, Any]) -> float:
    """The most that a request can cost, in dollars.

    No token is shorter than a byte, so the body's size bounds the prompt without trusting any tokenizer.
    """
    model = models.model(str(request.get("model")))
    objects = list(_objects(request))
    tools = request.get("tools") or []
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise ValueError("tools must be a list of tool definitions.")
    built_in = [tool["type"] for tool in tools if tool.get("type", "custom") not in ("custom", None)]
    served = [kind for kind in built_in if not kind.startswith(_CLIENT_TOOLS)]
    if request.get("fallbacks") or any(kind.startswith("advisor") for kind in served):
        raise BudgetExceeded(
            "Not sent: fallbacks and advisors bill other models, so their cost has no known bound."
        )

    output = request.get("max_tokens", model.max_output)
    if not isinstance(output, int) or output < 0:
        raise ValueError(f"max_tokens must be a whole number, zero or more, not {output!r}.")
    output = min(output, model.largest_window)
    passes = _SERVER_PASSES if served or request.get("mcp_servers") else 1
    prompt = _bytes(request) + (passes - 1) * output
    # The server writes a tool's definition out at each reference to it.
    references = Counter(str(item["tool_name"]) for item in objects if "tool_name" in item)
    prompt += sum(_bytes(tool) * (n - 1) for tool in tools if (n := references[str(tool.get("name"))]) > 1)
    prompt += _TOOL_PROMPT * bool(tools) + _BUILT_IN_TOOL * len(built_in)
    for item in objects:
        if item.get("type") == "image" and isinstance(item.get("source"), dict):
            prompt += _IMAGE - len(item["source"].get("data", ""))
    fetches = request.get("mcp_servers") or any(not kind.startswith("tool_search") for kind in served)
    continues = (request.get("thread") or {}).get("type", "create") != "create"
    if fetches or continues or any(map(_hides_tokens, objects)):
        prompt = model.largest_window
    prompt = min(prompt, model.largest_window)

    lifetimes = {
        item["cache_control"].get("ttl") for item in objects if isinstance(item.get("cache_control"), dict)
    }
    if request.get("thread"):  # The server decides what to cache.
        lifetimes.add("1h")
    most_expensive = "cache_write_1h" if "1h" in lifetimes else "cache_write_5m" if lifetimes else "input"
    usd = passes * usage.price(Usage(**{most_expensive: prompt}, output=output), model)
    if any(str(item.get("type")).startswith("compact_") for item in objects):
        usd += passes * usage.price(Usage(**{most_expensive: prompt}, output=max(output, _SUMMARY)), model)
    searches = sum(
        tool.get("max_uses") or 100 for tool in tools if str(tool.get("type")).startswith("web_search")
    )
    # A workspace can default to US-only inference without the request saying so.
    options = usage.multiplier(
        model, fast=request.get("speed") == "fast", us_only=request.get("inference_geo") != "global"
    )
    return float(usd * options + searches * usage.WEB_SEARCH_USD)


def charged(request: Mapping[str, Any], response: Mapping[str, Any]) -> float:
    """What a reply cost. A gateway may name the model its own way; the name asked for is priced then."""
    try:
        return usage.cost({**response, "model": response.get("model") or request["model"]})
    except models.UnknownModel:
        iterations = [{**entry, "model": None} for entry in response["usage"].get("iterations") or ()]
        return usage.cost(
            {"model": request["model"], "usage": response["usage"] | {"iterations": iterations}}
        )


def _bytes(value: Mapping[str, Any]) -> int:
    """With a space after each comma and colon, as the model is shown JSON."""
    try:
        return len(msgspec.json.format(msgspec.json.encode(value), indent=0))
    except UnicodeEncodeError:  # Half of an emoji. The standard library takes it, but is slower.
        return len(json.dumps(value))


def _hides_tokens(item: Mapping[str, Any]) -> bool:
    """Whether a block can stand for more tokens than it has bytes."""
    source = item.get("source")
    opaque_document = isinstance(source, dict) and source.get("type") not in ("text", "content")
    return item.get("type") == "document" and opaque_document


def _objects(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
        value = [item for name, item in value.items() if name not in SHOWN_AS_WRITTEN]
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)
