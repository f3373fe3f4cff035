"""OpenTelemetry's JSON: `gen_ai` spans, and Claude Code's `api_request` events."""

from collections.abc import Iterator
from math import isclose
from typing import Any

from ctxlab.accounting.content import Json
from ctxlab.audit.exchange import Depth, Detail, Exchange, billed, checked, seconds
from ctxlab.audit.readers.conversations import Conversations
from ctxlab.audit.readers.lines import Lines

# Instrumentations differ in their names for the counts. Each follows "gen_ai.usage.".
_INPUT = ("input_tokens", "prompt_tokens")
_OUTPUT = ("output_tokens", "completion_tokens")
_READ = ("cache_read.input_tokens", "cache_read_input_tokens", "details.cache_read_input_tokens")
_WRITTEN = (
    "cache_write.input_tokens",
    "cache_creation.input_tokens",
    "cache_creation_input_tokens",
    "details.cache_creation_input_tokens",
)
_HOUR = "anthropic.usage.cache_creation.ephemeral_1h_input_tokens"
_CALLS = (None, "chat", "text_completion", "generate_content")  # An agent's span repeats its calls' counts.
_NESTING = (("resourceSpans", "scopeSpans", "spans"), ("resourceLogs", "scopeLogs", "logRecords"))


def recognises(record: Json) -> bool:
    exported = record.keys() & {"resourceSpans", "resourceLogs", "resourceMetrics"}
    return bool(exported) or record.keys() >= {"attributes", "context", "start_time"}


def exchanges(lines: Lines, depth: Depth) -> Iterator[Exchange]:
    found, wrappers = [], set()
    for record in lines.records(dict[str, Any]):
        try:
            for item, fields in _items(record):
                try:
                    exchange = _event(item, fields, lines) or _span(item, fields, lines)
                except (ValueError, TypeError) as error:
                    lines.skip(f"a response with no usable counts: {error}")
                    continue
                if exchange:
                    found.append(exchange)
                    wrappers.add(f"{_ids(item)[0]} {item.get('parentSpanId') or item.get('parent_id')}")
        except (AttributeError, LookupError, TypeError):
            lines.skip("not in the shape of an OpenTelemetry export")
    conversations = Conversations(depth)
    for exchange in sorted(found, key=lambda each: each.at or 0):
        if exchange.mark in wrappers:  # A framework's span around the SDK's own.
            continue
        if depth == "totals":
            exchange.detail = None
        else:
            conversations.place_by_counts(exchange)
        yield exchange


def _items(record: Json) -> Iterator[tuple[Json, Json]]:
    """Each span or event, with its attributes and those of its resource."""
    if isinstance(record.get("attributes"), dict):  # As Python's console exporter prints a span.
        yield record, (record.get("resource") or {}).get("attributes", {}) | record["attributes"]
    for resources, scopes, items in _NESTING:
        for resource in record.get(resources) or ():
            shared = _attributes(resource.get("resource") or {})
            for scope in resource.get(scopes) or ():
                yield from ((item, shared | _attributes(item)) for item in scope.get(items) or ())


def _attributes(item: Json) -> Json:
    pairs = item.get("attributes") or ()
    return {pair["key"]: next(iter((pair.get("value") or {}).values()), None) for pair in pairs}


def _ids(span: Json) -> tuple[Any, Any]:
    context = span.get("context") or {}
    return span.get("traceId") or context.get("trace_id"), span.get("spanId") or context.get("span_id")


def _span(span: Json, fields: Json, lines: Lines) -> Exchange | None:
    def count(names: tuple[str, ...]) -> int:
        return int(next(filter(None, (fields.get(f"gen_ai.usage.{name}") for name in names)), 0))

    prompt, read, written, output = map(count, (_INPUT, _READ, _WRITTEN, _OUTPUT))
    if fields.get("gen_ai.operation.name") not in _CALLS or not (prompt or output):
        return None
    usage = {
        # The convention counts cached tokens as input. A count too small to hold them is Anthropic's own.
        "input_tokens": prompt - read - written if prompt >= read + written else prompt,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "cache_creation": {"ephemeral_1h_input_tokens": fields.get(_HOUR)},
        "output_tokens": output,
        "service_tier": fields.get("anthropic.response.service_tier"),
    }
    at, (trace, own) = seconds(span.get("startTimeUnixNano") or span.get("start_time")), _ids(span)
    model = fields.get("gen_ai.response.model") or fields.get("gen_ai.request.model")
    exchange = _exchange(model, usage, at, fields, lines)
    if own:
        exchange.id = exchange.mark = f"{trace} {own}"
    exchange.id = str(fields.get("gen_ai.response.id") or exchange.id)
    exchange.ttl_known, exchange.simulated = not written or _HOUR in fields, "simulated" in exchange.id
    return exchange


def _event(event: Json, fields: Json, lines: Lines) -> Exchange | None:
    body = event.get("body")
    names = (
        event.get("eventName"),
        fields.get("event.name"),
        isinstance(body, dict) and body.get("stringValue"),
    )
    if "claude_code.api_request" not in names and "api_request" not in names:
        return None
    written = int(fields.get("cache_creation_tokens") or 0)
    usage = {
        "input_tokens": fields.get("input_tokens"),
        "cache_read_input_tokens": fields.get("cache_read_tokens"),
        "cache_creation_input_tokens": written,
        "output_tokens": fields.get("output_tokens"),
        "speed": fields.get("speed"),
    }
    at = seconds(event.get("timeUnixNano")) or seconds(fields.get("event.timestamp"))
    # The event does not say which lifetime it wrote with, but Claude Code's own estimate of its cost does.
    estimate, hour = float(fields.get("cost_usd") or 0), {"ephemeral_1h_input_tokens": written}
    both = [
        _exchange(fields.get("model"), usage | {"cache_creation": c}, at, fields, lines) for c in ({}, hour)
    ]
    matching = [each for each in both if each.usd and isclose(each.usd, estimate, rel_tol=1e-3)]
    exchange = (matching or both)[0]
    exchange.id = str(fields.get("request_id") or exchange.id)
    exchange.claude_code, exchange.ttl_known = True, bool(matching) or not written
    exchange.thread = str(fields.get("query_source"))
    exchange.subagent = "agent" in exchange.thread
    if at and exchange.detail:  # The event is written when the response ends.
        exchange.detail.sent_at = at - float(fields.get("duration_ms") or 0) / 1e3
    return exchange


def _exchange(model: Any, usage: Json, at: float | None, fields: Json, lines: Lines) -> Exchange:
    response = checked({"model": model, "usage": usage})
    session = str(fields.get("gen_ai.conversation.id") or fields.get("session.id") or lines.name)
    key = f"{session} {at or lines.count} {usage}"
    exchange = Exchange(key, key, str(lines.path), session, at, *billed(response))
    exchange.project = str(fields.get("service.name") or "")
    exchange.detail = Detail(response, at, lines.count)
    return exchange
