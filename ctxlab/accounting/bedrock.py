"""Amazon Bedrock's Converse responses and invocation logs, in the shape of the Messages API."""

from collections.abc import Mapping
from typing import Any

# Converse repeats its two cache counts under the names that the invocation log gives them.
_COUNTS = {
    "input_tokens": ("inputTokens", "inputTokenCount"),
    "output_tokens": ("outputTokens", "outputTokenCount"),
    "cache_read_input_tokens": ("cacheReadInputTokens", "cacheReadInputTokenCount"),
    "cache_creation_input_tokens": ("cacheWriteInputTokens", "cacheWriteInputTokenCount"),
}
_KNOWN = {"totalTokens", *(name for names in _COUNTS.values() for name in names)}


def is_invocation(record: Mapping[str, Any]) -> bool:
    """Whether this is an entry of a model invocation log."""
    return record.get("schemaType") == "ModelInvocationLog" or record.keys() >= {"modelId", "input"}


def is_converse(response: Mapping[str, Any]) -> bool:
    return isinstance(usage := response.get("usage"), Mapping) and "inputTokens" in usage


def as_message(response: Mapping[str, Any]) -> Mapping[str, Any]:
    """Any other response is returned as it is."""
    try:
        if is_invocation(response):
            return _invoked(response)
        if is_converse(response):
            model = response.get("model") or response.get("modelId")
            if not model:
                raise ValueError(
                    'A Converse response names no model. Add it: response | {"model": model_id}.'
                )
            return {"model": model, "usage": _usage(response["usage"])}
    except (AttributeError, LookupError, TypeError):
        raise ValueError("The response is not in the shape that Bedrock gives it.") from None
    return response


def _usage(counts: Mapping[str, Any]) -> dict[str, Any]:
    # The Vercel AI SDK also says `inputTokens`, but counts cached tokens in it.
    if others := [name for name, count in counts.items() if "Token" in name and name not in _KNOWN and count]:
        raise ValueError(f"The response's `usage` is not Bedrock's: it has `{others[0]}`.")
    usage = {ours: counts.get(one, counts.get(other)) for ours, (one, other) in _COUNTS.items()}
    if details := counts.get("cacheDetails"):
        usage["cache_creation"] = {f"ephemeral_{d['ttl']}_input_tokens": d["inputTokens"] for d in details}
    return usage


def _invoked(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The entry's own counts do not say how long a write lasts. The response's do, if it was logged."""
    sent, received = entry.get("input") or {}, entry.get("output") or {}
    usage, message = _usage({k: v for k, v in (sent | received).items() if k in _KNOWN}), {}
    body = received.get("outputBodyJson")
    for event in body if isinstance(body, list) else [body] if isinstance(body, Mapping) else ():
        part = event.get("message") or event.get("metadata") or event
        if not isinstance(part, Mapping):  # An error's message.
            continue
        if part.get("type") == "message":
            message = dict(part)
        counts = _usage(part["usage"]) if is_converse(part) else part.get("usage") or {}
        usage |= {name: count for name, count in counts.items() if count is not None}
    return message | {"model": message.get("model") or entry.get("modelId"), "usage": usage}
