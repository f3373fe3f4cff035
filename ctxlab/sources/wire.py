"""Messages as they travel: JSON bodies, event streams and errors."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import httpx2
from jiter import from_json

from ctxlab.accounting.content import Json

API_HOST = "api.anthropic.com"
API = f"https://{API_HOST}"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
SOURCE_HEADER = "ctxlab-source"

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
# Fields that a stream holds back until its last `message_delta`.
_IN_DELTA = ("stop_reason", "stop_sequence", "stop_details", "container")
_BESIDE_DELTA = ("context_management",)


def response(
    body: Mapping[str, Any], source: str, *, stream: bool = False, status: int = 200
) -> httpx2.Response:
    """An HTTP response that carries `body`, as an event stream if the request asked for one."""
    if stream and status == 200:
        kind, content = "text/event-stream", b"".join(map(encode_event, events_of(body)))
    else:
        kind, content = "application/json", json.dumps(body).encode()
    return httpx2.Response(status, content=content, headers={"content-type": kind, SOURCE_HEADER: source})


def error_body(status: int, message: str) -> Json:
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}


def encode_event(event: Json) -> bytes:
    return frame(event["type"], json.dumps(event))


def frame(name: str, data: str) -> bytes:
    """One server-sent event. "message" is what the protocol calls an event that has no name."""
    heading = "" if name == "message" else f"event: {name}\n"
    lines = "".join(f"data: {line}\n" for line in data.split("\n"))
    return f"{heading}{lines}\n".encode()


def json_object(content: bytes | str) -> Json | None:
    """None for anything else, such as a proxy's page or the `[DONE]` that some gateways end a stream with."""
    with suppress(ValueError):
        if isinstance(value := json.loads(content), dict):
            return value
    return None


def error_message(body: Any) -> str | None:
    """What the server said went wrong, if `body` is an error in Anthropic's shape or a gateway's."""
    match body:
        case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
            return message
    return None


def is_answer(path: str, body: Mapping[str, Any]) -> bool:
    """Whether `body` is what `path` should return. Gateways also send errors with status 200."""
    if path == COUNT_TOKENS:
        return isinstance(body.get("input_tokens"), int)
    usage = body.get("usage")
    counted = isinstance(usage, dict) and any(
        isinstance(usage.get(name), int) for name in ("input_tokens", "output_tokens")
    )
    return counted and isinstance(body.get("content"), list)


def events_of(message: Mapping[str, Any]) -> Iterator[Json]:
    """The events that stream `message`."""
    start = {key: value for key, value in message.items() if key not in _IN_DELTA + _BESIDE_DELTA}
    start |= {"content": [], "stop_reason": None, "usage": {**message["usage"], "output_tokens": 0}}
    yield {"type": "message_start", "message": start}
    for index, block in enumerate(message["content"]):
        opening, deltas = _split(block)
        yield {"type": "content_block_start", "index": index, "content_block": opening}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {key: message[key] for key in _IN_DELTA if key in message},
        "usage": {key: value for key, value in message["usage"].items() if key != "cache_creation"},
        **{key: message[key] for key in _BESIDE_DELTA if key in message},
    }
    yield {"type": "message_stop"}


def _split(block: Json) -> tuple[Json, list[Json]]:
    match block["type"]:
        case "text":
            return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
        case "thinking":
            return block | {"thinking": "", "signature": ""}, [
                {"type": "thinking_delta", "thinking": block["thinking"]},
                {"type": "signature_delta", "signature": block.get("signature", "")},
            ]
        case "tool_use" | "server_tool_use":
            arguments = json.dumps(block["input"])
            return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]
        case "compaction" if not block.get("signature"):  # A signed block arrives whole.
            fields: Json = {key: block[key] for key in ("content", "encrypted_content") if key in block}
            return block | dict.fromkeys(fields), [{"type": "compaction_delta", **fields}]
    return block, []


def assemble(events: Iterable[Json]) -> Json | None:
    """The message that a stream spells out, or None if it broke off before `message_stop`."""
    message: Json = {}
    blocks: dict[int, Json] = {}
    arguments: dict[int, str] = {}
    for event in events:
        index = event.get("index", 0)
        match event["type"]:
            case "message_start":
                message = event["message"]
            case "content_block_start":
                blocks[index] = event["content_block"]
            case "content_block_delta" if event["delta"]["type"] == "input_json_delta":
                arguments[index] = arguments.get(index, "") + event["delta"]["partial_json"]
            case "content_block_delta":
                _extend(blocks[index], event["delta"])
            case "content_block_stop" if event.get("incomplete"):
                del blocks[index]
            case "content_block_stop" if arguments.get(index):
                # `max_tokens` can cut the arguments short; the SDK then keeps what is complete, too.
                blocks[index]["input"] = from_json(arguments[index].encode(), partial_mode=True)
            case "message_delta":
                message |= event["delta"]
                message |= {k: v for k, v in event.items() if k not in ("type", "delta", "usage") and v}
                counts = {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
                message["usage"] = (message.get("usage") or {}) | counts
            case "error":
                break
            case "message_stop":
                return message | {"content": list(blocks.values())}
    return None


def _extend(block: Json, delta: Json) -> None:
    fields = {key: value for key, value in delta.items() if key != "type"}
    if delta["type"] in ("text_delta", "thinking_delta"):
        block |= {key: block.get(key, "") + value for key, value in fields.items() if isinstance(value, str)}
    elif delta["type"] == "citations_delta":
        block["citations"] = [*(block.get("citations") or []), delta["citation"]]
    else:
        block |= fields
