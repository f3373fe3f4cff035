"""OpenTelemetry's JSON: the spans of model calls, and Claude Code's `api_request` events."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.audit.bill import grouped
from ctxlab.audit.exchange import (
    SUMMARISER,
    UNKNOWN_LIFETIME,
    Depth,
    Detail,
    Exchange,
    billed,
    checked,
    seconds,
)
from ctxlab.audit.ledger import price_of_sum, with_lifetimes
from ctxlab.audit.readers import span_names as names
from ctxlab.audit.readers.lines import Lines
from ctxlab.audit.readers.span_counts import Counts, Exporter
from ctxlab.audit.repeats import without_wrappers

NO_COUNTS = "Some spans of model calls have no token counts."
ONLY_A_SUM = "Some spans give only the sum of an agent's calls, which is priced as short prompts."
_NESTING = (("resourceSpans", "scopeSpans", "spans"), ("resourceLogs", "scopeLogs", "logRecords"))
_FAILED = (2, "STATUS_CODE_ERROR", "ERROR")
_LONGEST_NAME = 2_048  # Characters. A longer attribute is a prompt or a reply, and is not held.


class _Span(NamedTuple):
    """A span or an event that stands for one or more model calls."""

    scope: str
    mark: str
    at: float | None
    line: int
    fields: Json
    counts: Counts
    is_event: bool
    is_sum: bool
    claude_code: bool


def recognises(record: Json) -> bool:
    exported = record.keys() & {"resourceSpans", "resourceLogs", "resourceMetrics"}
    return bool(exported) or record.keys() >= {"attributes", "context", "start_time"}


def exchanges(lines: Lines, depth: Depth) -> Iterator[Exchange]:
    found = []
    for scope, spans in grouped(_spans(lines), lambda span: span.scope).items():
        exporter = Exporter(scope, [span.counts for span in spans if not span.is_sum])
        for span in spans:
            try:
                found.append(_exchange(span, exporter, lines))
            except (ValueError, TypeError) as error:
                lines.skip(f"a response with no usable counts: {error}", span.line)
    found.sort(key=lambda each: each.at or 0)
    if depth == "totals":  # The bill drops the wrappers, since a trace may go on in another file.
        for exchange in found:
            exchange.detail = None
        yield from found
        return
    yield from (each for each in without_wrappers(found, lines.parents) if not each.is_sum)


def _spans(lines: Lines) -> Iterator[_Span]:
    for record in lines.records(dict[str, Any]):
        try:
            for scope, item, fields, is_event in _items(record):
                try:
                    if span := _span(scope, item, fields, is_event, lines):
                        yield span
                except ValueError as error:
                    lines.skip(f"a response with no usable counts: {error}")
        except (AttributeError, LookupError, TypeError):
            lines.skip("not in the shape of an OpenTelemetry export")


def _items(record: Json) -> Iterator[tuple[str, Json, Json, bool]]:
    """Each one's scope, itself, its attributes with those of its resource, and whether it is an event."""
    if isinstance(record.get("attributes"), dict):  # As Python's console exporter prints a span.
        scope = (record.get("instrumentation_scope") or {}).get("name") or ""
        yield (
            str(scope),
            record,
            (record.get("resource") or {}).get("attributes", {}) | record["attributes"],
            False,
        )
    elif not recognises(record):
        raise TypeError
    for resources, scopes, items in _NESTING:
        for resource in record.get(resources) or ():
            shared = _attributes(resource.get("resource") or {})
            for scope in resource.get(scopes) or ():
                name = str((scope.get("scope") or {}).get("name") or "")
                for item in scope.get(items) or ():
                    yield name, item, shared | _attributes(item), items == "logRecords"


def _attributes(item: Json) -> Json:
    pairs = item.get("attributes") or ()
    return {pair["key"]: next(iter((pair.get("value") or {}).values()), None) for pair in pairs}


def _first(fields: Json, keys: tuple[str, ...]) -> str:
    return str(next(filter(None, map(fields.get, keys)), "")).strip('"')  # MLflow writes each value as JSON.


def _model(fields: Json, counts: Counts) -> str:
    """A span with token counts may name its model under any attribute that has the word in its name."""
    if not (counts.known or counts.unknown):  # A bare "model" alone is no sign of a call.
        return _first(fields, tuple(name for name in names.MODEL if "." in name))
    others = (value for name, value in fields.items() if "model" in name.lower() and isinstance(value, str))
    return _first(fields, names.MODEL) or next(filter(models.find, others), "")


def _span(scope: str, item: Json, fields: Json, is_event: bool, lines: Lines) -> _Span | None:
    context, body = item.get("context") or {}, item.get("body")
    trace, own = item.get("traceId") or context.get("trace_id"), item.get("spanId") or context.get("span_id")
    mark = f"{trace} {own}" if own and not is_event else ""
    if mark and (parent := item.get("parentSpanId") or item.get("parent_id")):
        lines.parents[mark] = f"{trace} {parent}"

    called = [item.get("name"), item.get("eventName"), fields.get("event.name")]
    called.append(isinstance(body, dict) and body.get("stringValue"))
    claude_code = any(
        n in called for n in ("claude_code.llm_request", "claude_code.api_request", "api_request")
    )
    ours = names.CLAUDE_CODE * claude_code
    counts = Counts.of({name if "." in name else ours + name: value for name, value in fields.items()})
    kind = "chat" if claude_code else _first(fields, names.KIND)
    is_call = bool(names.ONE_CALL.fullmatch(kind))
    if not any(counts.known.values()) and not (is_call and counts.response):
        status = item.get("status") or {}
        failed = (status.get("code") or status.get("status_code")) in _FAILED or fields.get(
            "success"
        ) is False
        is_model = is_call or ((counts.unknown or not kind) and _model(fields, counts))
        if is_event or failed or not is_model or (counts.known and not counts.unknown):
            return None
    is_sum = bool(kind) and not is_call
    if is_sum:
        counts.response = {}  # It would be that of the last call alone.
    at = seconds(_first(item, ("startTimeUnixNano", "start_time", "timeUnixNano")))
    at = at or seconds(fields.get("event.timestamp"))
    short = {k: v for k, v in fields.items() if not isinstance(v, str) or len(v) <= _LONGEST_NAME}
    return _Span(scope, mark, at, lines.count, short, counts, is_event, is_sum, claude_code)


def _exchange(span: _Span, exporter: Exporter, lines: Lines) -> Exchange:
    fields, (usage, caveats) = span.fields, exporter.usage(span.counts)
    options = {"service_tier": fields.get("anthropic.response.service_tier"), "speed": fields.get("speed")}
    response = checked({"model": _model(fields, span.counts), "usage": options | usage})
    model, counts, usd = billed(response)
    estimate = float(fields.get("cost_usd") or 0) if span.claude_code and UNKNOWN_LIFETIME in caveats else 0
    if estimate and (split := with_lifetimes(counts, options | usage, model, estimate)):
        response = checked(response | {"usage": options | usage | split.to_api()})
        model, counts, usd = billed(response)
        caveats.remove(UNKNOWN_LIFETIME)
    if not any(counts):
        caveats = caveats or [NO_COUNTS]
    elif usd is None:
        caveats.clear()
    elif span.is_sum:
        usd = price_of_sum(counts, model)
        caveats.append(ONLY_A_SUM)

    # Claude Code gives a subagent a conversation id of its own.
    session = _first(fields, ("session.id",) if span.claude_code else names.CONVERSATION) or lines.name
    mark = span.mark or f"{session} {span.at or span.line} {counts}"
    named = "" if span.is_sum else _first(fields, names.RESPONSE_ID) or span.counts.response.get("id")
    request_id = _first(fields, ("request_id", "anthropic.request.id")) or None
    key = str(named or request_id or mark)
    exchange = Exchange(key, mark, str(lines.path), session, span.at, model, counts, usd)
    exchange.format = "events" if span.is_event else f"spans of {span.scope}"
    exchange.request_id, exchange.anonymous, exchange.simulated = request_id, not named, "simulated" in key
    exchange.project, exchange.caveats = _first(fields, ("service.name",)), tuple(caveats)
    exchange.is_sum, exchange.detail = span.is_sum, Detail(response, span.at, span.line)
    if span.claude_code:
        source = _first(fields, ("query_source", "query_source_safe"))
        exchange.claude_code, exchange.subagent = True, "agent" in source
        caller = f"{source} {fields.get('agent_id')}"
        exchange.thread = f"{SUMMARISER}-{key}" if source == "compact" else caller
        if span.at and span.is_event:  # An event is written when the response ends.
            exchange.detail.sent_at = span.at - float(fields.get("duration_ms") or 0) / 1e3
    return exchange
