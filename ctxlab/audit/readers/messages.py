"""JSON lines of {"timestamp", "request", "response"}, of bare responses, or of Bedrock's invocations."""

import re
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import msgspec

from ctxlab.accounting import bedrock
from ctxlab.accounting.content import Json
from ctxlab.accounting.reported import Reported
from ctxlab.audit.exchange import (
    UNKNOWN_LIFETIME,
    Depth,
    Detail,
    Exchange,
    billed,
    blocks_in,
    checked,
    seconds,
    words_of,
)
from ctxlab.audit.readers.lines import Lines

_KNOWN = frozenset(Reported.__struct_fields__)
_MAY_BE_BILLED = re.compile(r"(?i).*cach.*token")  # The other counts that gateways add repeat the API's own.


def recognises(record: Json) -> bool:
    response = record.get("response", record)
    if not isinstance(response, dict):
        return False
    has_usage = isinstance(response.get("usage"), dict) and "model" in response
    return has_usage or bedrock.is_converse(response) or bedrock.is_invocation(record)


def exchanges(lines: Lines, depth: Depth) -> Iterator[Exchange]:
    for record in lines.records(dict[str, Any]):
        if _free(record.get("response", record)):
            continue
        try:
            exchange, response, request = _call(record, lines)
        except ValueError as error:
            lines.skip(f"a response with no usable counts: {error}")
            continue
        if exchange.at is None and record.get("timestamp"):
            lines.skip("its timestamp is neither an ISO date nor a number, so it is counted as undated")
        if depth != "totals":
            exchange.detail = Detail(response, exchange.at, lines.count, sent=request)
        yield exchange


def _free(response: Any) -> bool:
    """An error, or the answer to a request that only counted tokens."""
    if not isinstance(response, dict) or "usage" in response:
        return response is None
    failed_on_bedrock = response.get("errorCode") and not _at(response, "output", "outputTokenCount")
    return "error" in response or "input_tokens" in response or bool(failed_on_bedrock)


def _call(record: Json, lines: Lines) -> tuple[Exchange, Json, Any]:
    """With its response and its request."""
    logged, request = record.get("response", record), record.get("request")
    logged = logged if isinstance(logged, dict) else {}
    if bedrock.is_converse(logged) and not logged.get("model"):
        logged = logged | {"model": record.get("modelId") or logged.get("modelId") or _at(request, "modelId")}
    for details in ("input_token_details", "input_tokens_details"):  # LangChain's and OpenAI's shapes.
        if any(
            _at(logged, "usage", details, name) for name in ("cache_read", "cache_creation", "cached_tokens")
        ):
            raise ValueError(
                f"`{details}` shows that this is not the Messages API's own `usage`; log that instead"
            )
    message, project = bedrock.as_message(logged), record.get("project")
    response, at, format = checked(message), seconds(record.get("timestamp")), "requests"
    caller = ""
    if bedrock.is_invocation(logged):
        format, request = "Bedrock", _at(logged, "input", "inputBodyJson")
        # Bedrock starts a new file every few minutes, so a file is no session.
        caller = str(_at(logged, "identity", "arn")).partition("/")[2]
        project = caller.partition("/")[0]  # The role or the user.
    elif "request" not in record:
        format = "responses"

    said = _digest([request, [words_of(block) for block in blocks_in(response.get("content"))]])
    request_id = logged.get("requestId") or _at(logged, "ResponseMetadata", "RequestId")
    simulated = record.get("source") == "simulated" or "simulated" in str(response.get("id"))
    named = response.get("id") or request_id
    # With no id, equal lines of one file are different calls, and a copy of the file adds none.
    place = [lines.path.name.removesuffix(".gz"), lines.count, record.get("session")]
    mark = _digest([at, said, response["usage"], named or place])
    key = mark if simulated or not named else str(named)  # Each simulated client counts its ids from 1.
    session = str(record.get("session") or caller or lines.name)
    exchange = Exchange(key, mark, str(lines.path), session, at, *billed(response))
    exchange.format, exchange.said, exchange.project = format, said, str(project or "")
    exchange.simulated, exchange.anonymous = simulated, key != response.get("id")
    exchange.request_id = str(request_id) if request_id else None
    exchange.caveats = tuple(
        f"Some responses have a token count that ctxlab does not know: {name}."
        for name in sorted(message["usage"].keys() - _KNOWN)
        if not exchange.usage.cached and _MAY_BE_BILLED.match(name) and message["usage"][name]
    )
    if message is not logged:
        if exchange.usage.written and not response["usage"].cache_creation:
            exchange.caveats += (UNKNOWN_LIFETIME,)
        # Converse has its own shape of request, so its conversations are followed by their counts.
        request = (
            {**request, "model": exchange.model} if request and _at(request, "anthropic_version") else None
        )
    return exchange, response, request


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _digest(value: Any) -> str:
    return blake2b(msgspec.json.encode(value), digest_size=16).hexdigest()
