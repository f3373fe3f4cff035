"""What no model takes: a stray field, a block in the wrong place, a call without its result."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from ctxlab.accounting.content import THINKING
from ctxlab.accounting.parts import TOOL_CHANGES, Part, Request
from ctxlab.accounting.schemas import schema_fault

# The fields of the SDK's types, for the blocks that people write by hand. `cache_control` is read earlier.
_MESSAGE_FIELDS = {"role", "content", "output_config", "clear_at"}
_FIELDS = {
    "text": {"type", "text", "citations"},
    "image": {"type", "source", "transformations"},
    "tool_use": {"type", "id", "name", "input", "caller", "toolset_name"},
    "tool_result": {"type", "tool_use_id", "content", "is_error", "status", "toolset_name"},
}
_SPEAKER = {
    **dict.fromkeys(("tool_use", *THINKING), "assistant"),
    **dict.fromkeys(("tool_result", "document"), "user"),
    **dict.fromkeys(TOOL_CHANGES, "system"),
}
_PROPERTY_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def shape_faults(request: Request) -> Iterator[str]:
    yield from _fields(request)
    yield from _places(request)
    yield from _tool_pairs(request)


def definition_faults(definition: Mapping[str, Any]) -> Iterator[str]:
    """What the API refuses in one custom tool. Each fault starts with the field that it is in."""
    schema = definition["input_schema"]
    if not re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", definition["name"]):
        yield "name: use 1 to 128 letters, digits, underscores and hyphens."
    if schema.get("type") != "object":
        yield "input_schema.type: it must be 'object'."
    for keyword in ("anyOf", "oneOf", "allOf"):
        if keyword in schema:
            yield f"input_schema: {keyword} cannot be at the top level; put it under a property."
    if fault := schema_fault(schema):
        yield f"input_schema: it is not JSON Schema draft 2020-12. {fault}."
    elif illegal := [key for key in schema.get("properties", ()) if not _PROPERTY_KEY.fullmatch(key)]:
        allowed = "1 to 64 letters, digits, underscores, dots and hyphens"
        yield f"input_schema.properties: the key {illegal[0][:80]!r} is not {allowed}."


def optional_parameters(schema: Any) -> int:
    """How many properties a schema does not require, at any depth."""
    if isinstance(schema, list):
        return sum(map(optional_parameters, schema))
    if not isinstance(schema, Mapping):
        return 0
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, Mapping):
        return optional_parameters(list(schema.values()))
    optional = [name for name in properties if not isinstance(required, list) or name not in required]
    return len(optional) + optional_parameters(list(properties.values()))


def _fields(request: Request) -> Iterator[str]:
    messages = request.body["messages"]
    for index, message in enumerate(messages):
        if not _MESSAGE_FIELDS.issuperset(message):
            stray = message.keys() - _MESSAGE_FIELDS
            yield f"messages.{index}.{min(stray)}: a message has no such field."
    for part in (*request.system, *request.messages):
        if part.type in _FIELDS and not _FIELDS[part.type].issuperset(part.data):
            stray = part.data.keys() - _FIELDS[part.type]
            yield f"{part.where}.{min(stray)}: a {part.type} block has no such field."
        if part.type == "compaction" and "signature" in part.data and part.message >= 0:
            written = messages[part.message]["content"][int(part.where.rpartition(".")[2])]
            if isinstance(written, dict) and None in written.values():
                yield f"{part.where}: this summary has null fields added; use to_dict(), not model_dump()."


def _places(request: Request) -> Iterator[str]:
    for part in request.system:
        if part.type != "text" or not part.data["text"]:
            yield f"{part.where}: the system prompt takes text blocks only, and no empty one."
    for part in request.messages:
        if part.role != _SPEAKER.get(part.type, part.role):
            yield f"{part.where}: a {part.type} block belongs to the {_SPEAKER[part.type]}."
        if part.type == "text" and not part.data["text"].strip(None if part.role == "user" else ""):
            yield f"{part.where}: a text block cannot be blank."
        if part.type == "text" and part.role == "user" and part.data.get("citations"):
            yield f"{part.where}: user text cannot carry citations."
        if part.type == "tool_result" and part.data.get("is_error") and not part.data["content"]:
            yield f"{part.where}: a result that is an error needs content."


def _tool_pairs(request: Request) -> Iterator[str]:
    calls: dict[str, Part] = {}  # Those still to be answered. So an id may come again in a later turn.
    for role, turn in groupby(request.messages, lambda part: part.role):
        past_the_results = False
        for part in turn:
            if part.type == "tool_use" and calls.setdefault(part.data["id"], part) is not part:
                yield f"{part.where}: the tool_use id {part.data['id']!r} is used twice."
            if part.type != "tool_result":
                past_the_results = True
            elif not calls.pop(part.data["tool_use_id"], None):
                yield f"{part.where}: this tool_result has no tool_use of its own in the previous message."
            elif past_the_results:
                yield f"{part.where}: tool results must come before the message's other blocks."
        if calls and role != "assistant":
            break
    for call in calls.values():
        yield f"{call.where}: this tool_use has no tool_result in the next message."
