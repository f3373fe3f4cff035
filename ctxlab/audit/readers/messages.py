"""JSON lines of {"timestamp", "request", "response"}, or of bare responses."""

from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import msgspec

from ctxlab.accounting.content import Json
from ctxlab.audit.exchange import Depth, Detail, Exchange, billed, checked, seconds
from ctxlab.audit.readers.conversations import Conversations
from ctxlab.audit.readers.lines import Lines


def recognises(record: Json) -> bool:
    response = record.get("response", record)
    return isinstance(response, dict) and isinstance(response.get("usage"), dict) and "model" in response


def exchanges(lines: Lines, depth: Depth) -> Iterator[Exchange]:
    conversations = Conversations(depth)
    for record in lines.records(dict[str, Any]):
        response, request = record.get("response", record), record.get("request")
        if response is None or (isinstance(response, dict) and "usage" not in response and _free(response)):
            continue
        at = seconds(record.get("timestamp"))
        if at is None and record.get("timestamp"):
            lines.skip("its timestamp is neither an ISO date nor a number, so it is counted as undated")
        try:
            response = checked(response if isinstance(response, dict) else {})
            # The whole response is on this line, so only a line that says all the same is a repeat.
            same = [request, response] if response.get("id") else [lines.name, lines.count, record]
            key = blake2b(msgspec.json.encode([at, same])).hexdigest()
            exchange = Exchange(key, "", str(lines.path), lines.name, at, *billed(response))
        except ValueError as error:
            lines.skip(f"a response with no usable counts: {error}")
            continue
        exchange.session = str(record.get("session") or lines.name)
        exchange.project = str(record.get("project") or "")
        exchange.simulated = record.get("source") == "simulated" or "simulated" in str(response.get("id"))
        if depth != "totals":
            exchange.detail = Detail(response, at, lines.count)
            conversations.place(exchange, exchange.detail, request)
        yield exchange


def _free(response: Json) -> bool:
    """An error, or the answer to a request that only counted tokens."""
    return "error" in response or "input_tokens" in response
