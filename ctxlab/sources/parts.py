"""Stores JSON values as numbered parts, so that what many requests share is written once."""

import hashlib
import json
from typing import Any

# Request, message list, message, content list: below that, a block is kept whole.
_LEVELS = 4
_NOT_WORTH_SPLITTING = 160


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


class Packer:
    """Numbers the parts of one file in the order they are written."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}

    def pack(self, value: Any, lines: list[str], levels: int = _LEVELS) -> int:
        """Return the part number of `value`, adding to `lines` each part that is new."""
        part: dict[str, Any]
        if not levels or not isinstance(value, dict | list) or len(compact(value)) < _NOT_WORTH_SPLITTING:
            part = {"value": value}
        elif isinstance(value, dict):
            part = {"object": {key: self.pack(item, lines, levels - 1) for key, item in value.items()}}
        else:
            # A list is a chain, so a conversation that grows by a turn adds one link.
            link = self._number({"value": []}, lines)
            for item in value:
                link = self._number({"append": [link, self.pack(item, lines, levels - 1)]}, lines)
            return link
        return self._number(part, lines)

    def _number(self, part: dict[str, Any], lines: list[str]) -> int:
        line = compact(part)
        digest = hashlib.sha256(line.encode()).digest()
        if digest not in self._numbers:
            self._numbers[digest] = len(self._numbers)
            lines.append(line)
        return self._numbers[digest]


def check(part: dict[str, Any], earlier: int) -> None:
    """Raise unless `part` has a known form and refers only to the `earlier` parts before it."""
    match part:
        case {"value": _}:
            return
        case {"object": dict(fields)}:
            references = list(fields.values())
        case {"append": [link, item]}:
            references = [link, item]
        case _:
            raise ValueError("not a part or a call")
    if not all(isinstance(number, int) and 0 <= number < earlier for number in references):
        raise ValueError("refers to a part that is missing")


def unpack(parts: list[dict[str, Any]], number: int) -> Any:
    part = parts[number]
    if "object" in part:
        return {key: unpack(parts, item) for key, item in part["object"].items()}
    if "value" in part:
        return part["value"]
    items = []
    while "append" in part:
        link, item = part["append"]
        items.append(unpack(parts, item))
        part = parts[link]
    return items[::-1]
