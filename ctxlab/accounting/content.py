"""The content of a message, whichever way it is spelt, and what each of its blocks is."""

import base64
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ctxlab.accounting.prompt import Block

type Json = dict[str, Any]

THINKING = ("thinking", "redacted_thinking")


def content_of(holder: Mapping[str, Any]) -> list[Json]:
    """The content of a message or a tool result as dicts, whether it is a string, dicts or SDK objects."""
    content = holder.get("content") or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block if isinstance(block, dict) else plain(block) for block in content]


def plain(value: Any) -> Any:
    """The SDK's arguments or objects as the JSON that it sends. Anything else is returned as it is."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items() if not is_omitted(item)}
    if isinstance(value, Path):
        return base64.b64encode(value.read_bytes()).decode()
    if hasattr(value, "model_dump"):
        # Streams and `parse` add fields of the SDK's own, which the API would refuse.
        own = getattr(value, "__api_exclude__", None)
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=own, warnings=False)
    return value.to_dict() if hasattr(value, "to_dict") else value


def is_omitted(value: Any) -> bool:
    """Known by name, since this folder does not import the SDK."""
    return type(value).__name__ in ("Omit", "NotGiven")


def as_json(value: Any) -> bytes:
    """For telling whether two values are the same to the model: key order counts."""
    try:
        return msgspec.json.encode(value)
    except (TypeError, UnicodeEncodeError) as error:
        raise ValueError(f"The request cannot be sent as JSON: {error}.") from None


class Walk[T]:
    """Turns the content of one conversation into blocks. Give it in order: a result is named after its call.

    `size` counts the tokens of an item, and `data_of` finds its content block if it is not one itself.
    """

    def __init__(self, size: Callable[[T], int], data_of: Callable[[Any], Json] = lambda item: item) -> None:
        self._size, self._data_of = size, data_of
        self._calls: dict[str, Block] = {}

    def block(self, item: T, identity: Hashable) -> Block:
        """A result whose call was never seen has no tool."""
        data = self._data_of(item)
        kind = "thinking" if data.get("type") in THINKING else str(data.get("type"))
        if kind.endswith("tool_use"):
            block = Block(kind, identity, self._size(item), None, str(data.get("name")))
            self._calls[str(data.get("id"))] = block
            return block
        call = self.call_of(data)
        return Block(kind, identity, self._size(item), None, call.tool if call else "")

    def call_of(self, result: Any) -> Block | None:
        return self._calls.get(str(result["tool_use_id"])) if "tool_use_id" in result else None
