"""The content of a message, whichever way it is spelt, and what each of its blocks is."""

from collections.abc import Mapping
from typing import Any

import msgspec

type Json = dict[str, Any]

THINKING = ("thinking", "redacted_thinking")


def content_of(holder: Mapping[str, Any]) -> list[Json]:
    """The content of a message or a tool result as dicts, whether it is a string, dicts or SDK objects."""
    content = holder.get("content") or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [as_dict(block) for block in content]


def as_dict(value: Any) -> Any:
    """An SDK object as the API would take it back. Anything else is returned as it is."""
    if not hasattr(value, "to_dict"):
        return value
    # Streams and `parse` add a field of the SDK's own to text blocks, which the API would refuse.
    return {name: field for name, field in value.to_dict(mode="json").items() if name != "parsed_output"}


def as_json(value: Any) -> bytes:
    """For telling whether two values are the same to the model: key order counts."""
    try:
        return msgspec.json.encode(value)
    except (TypeError, UnicodeEncodeError) as error:
        raise ValueError(f"The request cannot be sent as JSON: {error}.") from None


def kind_and_tool(data: Mapping[str, Any], calls: dict[str, str]) -> tuple[str, str]:
    """What a content block is, and the tool that it calls or comes from.

    Give the blocks of a conversation in order, with the same `calls`. It remembers each call's tool, to name
    the result that follows. A result whose call was never seen has no tool.
    """
    kind, tool = str(data.get("type")), ""
    if kind in THINKING:
        kind = "thinking"
    elif kind.endswith("tool_use"):
        tool = calls[str(data.get("id"))] = str(data.get("name"))
    elif kind.endswith("tool_result"):
        tool = calls.get(str(data.get("tool_use_id")), "")
    return kind, tool
