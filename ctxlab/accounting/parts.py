"""A Messages request taken apart: its shape checked, and its many spellings reduced to one."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from ctxlab.accounting import models
from ctxlab.accounting.content import THINKING, Json, as_json, is_omitted, plain
from ctxlab.accounting.models import Model
from ctxlab.accounting.policies import Policy
from ctxlab.accounting.prompt import TTL

# Tokens to assume for what cannot be counted offline: one number for each such thing, or a number by name.
type Sizes = int | Mapping[str, int] | None
type _TakeApart = Callable[[Any, int], list[Part]]

ANY_OTHER = "*"
# How Claude Code's first system block starts. It differs for each conversation, and the API strips it.
BILLING_HEADER = "x-anthropic-billing-header:"
TOOL_CHANGES = ("tool_addition", "tool_removal")
_KEPT_TOOLS, _KEPT_MESSAGES, _KEPT_ITEM_BYTES = 256, 1_792, 16_384  # At most 32 MB of JSON.
_REQUIRED: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "image": {"source": dict},
    "document": {"source": dict},
    "search_result": {"content": list},
    "thinking": {"thinking": str},
    "redacted_thinking": {"data": str},
    "tool_use": {"id": str, "name": str, "input": dict},
    "server_tool_use": {"id": str, "name": str, "input": dict},
    "tool_result": {"tool_use_id": str},
    "tool_search_tool_result": {"tool_use_id": str, "content": dict},
    "tool_reference": {"tool_name": str},
    "tool_addition": {"tool": dict},
    "tool_removal": {"tool": dict},
}
# Text to the model, however like a block it looks.
SHOWN_AS_WRITTEN = ("input", "input_schema", "input_examples")
_OBJECTS = ("thinking", "tool_choice", "output_config", "context_management", "compaction", "diagnostics")
_OPTIONAL: dict[str, Any] = dict.fromkeys((*_OBJECTS, "output_format", "output_config.format"), Mapping) | {
    "compaction.instructions": str,
    "context_management.edits": list | tuple,
    "diagnostics.previous_message_id": str,
    "stop_sequences": list | tuple,
    "tool_choice.name": str,
}
_CHOICES = {
    "speed": ("standard", "fast"),
    "inference_geo": ("global", "us"),
    "tool_choice.type": ("auto", "any", "tool", "none"),
    "thinking.block_binding.prefix_mismatch_behavior": ("error", "drop_block"),
}
_OPTIONAL_IN_EDIT = {
    "exclude_tools": list | tuple,
    "clear_tool_inputs": list | tuple | bool,
    "instructions": str,
}


@dataclass(frozen=True)
class Part:
    """A tool definition or a content block, without its cache marker. Requests share parts: change none."""

    where: str  # As the API's errors put it: "messages.2.content.0".
    type: str  # "custom" for a tool that names none.
    data: Json
    marker: TTL | None = None
    role: str = ""
    message: int = -1
    turn_scoped: bool = False  # Its message is cleared at the next user message.
    defines: tuple["Part", ...] = ()  # The tools whose definitions it holds.

    @cached_property
    def key(self) -> int:
        """Equal for equal data. A hash, so that whoever keeps a prompt does not keep its text."""
        return hash(as_json(self.data))

    @cached_property
    def references(self) -> list[str]:
        """Names of the tools whose definitions this block brings into the conversation."""
        return references(self.data)

    @cached_property
    def markable(self) -> bool:
        hidden = self.type in THINKING or self.turn_scoped or self.data.get("defer_loading")
        return not hidden and self.data.get("text") != ""


@dataclass(frozen=True)
class Request:
    model: Model
    tools: list[Part]
    system: list[Part]
    messages: list[Part]
    automatic: TTL | None  # The top-level cache marker.
    body: Mapping[str, Any]
    sizes: Mapping[str, int]

    def setting(self, *path: str) -> Any:
        """A nested field such as ("thinking", "type"), or None."""
        return _nested(self.body, *path)

    @cached_property
    def policy(self) -> Policy:
        """The edits that it asks of the server."""
        return Policy.from_request(self.body)

    @property
    def parts(self) -> list[Part]:
        return [*self.tools, *self.system, *self.messages]

    @cached_property
    def all_tools(self) -> list[Part]:
        """Those in `tools`, then those defined in the messages."""
        return [*self.tools, *(tool for part in self.messages for tool in part.defines)]

    @property
    def output_format(self) -> Any:
        return self.setting("output_config", "format") or self.setting("output_format")

    @property
    def forces_tool(self) -> bool:
        return self.setting("tool_choice", "type") in ("any", "tool")

    @cached_property
    def content(self) -> list[Json]:
        """Every block of the messages, and those inside tool results."""
        inner = [
            block for part in self.messages if part.type == "tool_result" for block in part.data["content"]
        ]
        return [part.data for part in self.messages] + inner

    @cached_property
    def images(self) -> int:
        return [block["type"] for block in self.content].count("image")


def references(block: Json) -> list[str]:
    match block.get("type"):
        case "tool_result":
            return [inner["tool_name"] for inner in block["content"] if inner["type"] == "tool_reference"]
        case "tool_search_tool_result":
            return [found["tool_name"] for found in block["content"].get("tool_references") or []]
        case "tool_addition" if block["tool"].get("type") == "tool_reference":
            return [str(block["tool"].get("name"))]
    return []


def shown_system(system: Any) -> Any:
    """A request's `system` as the model and the cache get it: without Claude Code's billing block."""
    match system:
        case [{"text": str(text)}, *rest] if text.startswith(BILLING_HEADER):
            return rest
    return system


def parse(request: Mapping[str, Any], sizes: Sizes = None) -> Request:
    """Raises ValueError, naming the field, if `request` is not what `messages.create` takes."""
    body = _body(_field(request, Mapping, "the request"))
    for path, kind in _OPTIONAL.items():
        _field(_nested(body, *path.split(".")), kind | None, path)
    for path, choices in _CHOICES.items():
        if (value := _nested(body, *path.split("."))) not in (None, *choices):
            raise ValueError(f"{path}: expected {' or '.join(choices)}, not {value!r}.")
    if _nested(body, "tool_choice", "type") == "tool":
        _field(body["tool_choice"].get("name"), str, "tool_choice.name")
    for index, edit in enumerate(_nested(body, "context_management", "edits") or []):
        _field(_nested(edit, "type"), str, f"context_management.edits.{index}.type")
        for name, kind in _OPTIONAL_IN_EDIT.items():
            _field(edit.get(name), kind | None, f"context_management.edits.{index}.{name}")
    tools = _field(body.get("tools") or [], list | tuple, "tools")
    messages = _field(body.get("messages"), list | tuple, "messages")
    message_parts = _parts_of_each(messages, _message_parts, _KEPT_MESSAGES)
    return Request(
        models.model(_field(body.get("model"), str, "model")),
        _parts_of_each(tools, _tool_parts, _KEPT_TOOLS),
        _system_parts(body.get("system") or []),
        message_parts,
        _breakpoint(body.get("cache_control"), "cache_control"),
        body,
        _by_name(sizes),
    )


def _system_parts(system: Any) -> list[Part]:
    """Each keeps the place that it has in the request as sent."""
    parts = content_parts(system, "system")
    return parts if shown_system(system) is system else parts[1:]


def _parts_of_each(items: Iterable[Any], take_apart: _TakeApart, keep: int) -> list[Part]:
    """A conversation sends every tool and message again with each turn, so the work on one is kept.

    Only the first `keep` are, or a long request would push out its own beginning.
    """
    parts = []
    for index, item in enumerate(items):
        try:
            encoded = as_json(item) if index < keep else None
        except ValueError:  # It holds the SDK's objects.
            encoded = None
        if encoded is None or len(encoded) > _KEPT_ITEM_BYTES:
            parts += take_apart(item, index)
        else:
            parts += _kept_parts(encoded, index, take_apart)
    return parts


@lru_cache(maxsize=_KEPT_TOOLS + _KEPT_MESSAGES)
def _kept_parts(encoded: bytes, index: int, take_apart: _TakeApart) -> list[Part]:
    return take_apart(json.loads(encoded), index)


def _message_parts(message: Any, index: int) -> list[Part]:
    role = _field(message, Mapping, f"messages.{index}").get("role")
    if role not in ("user", "assistant", "system"):
        raise ValueError(f"messages.{index}.role: expected user, assistant or system, not {role!r}.")
    _field(message.get("output_config"), Mapping | None, f"messages.{index}.output_config")
    content = message.get("content", [] if role == "system" else None)
    parts = content_parts(content, f"messages.{index}.content", role, index)
    if message.get("clear_at") == "next_user_message":
        return [replace(part, turn_scoped=True) for part in parts]
    return parts


def _by_name(sizes: Sizes) -> Mapping[str, int]:
    named = sizes if isinstance(sizes, Mapping) else {} if sizes is None else {ANY_OTHER: sizes}
    for name, tokens in named.items():
        if not isinstance(tokens, int) or tokens < 0:
            raise ValueError(f"sizes: {name!r} needs a whole number of tokens, zero or more, not {tokens!r}.")
    return named


def _body(arguments: Mapping[str, Any]) -> Json:
    """The body that the SDK makes of its arguments: `extra_body` merged in, and `omit` left out."""
    merged = {**arguments, **_field(arguments.get("extra_body") or {}, Mapping, "extra_body")}
    return {key: value for key, value in merged.items() if not is_omitted(value)}


def content_parts(content: Any, where: str, role: str = "", message: int = -1) -> list[Part]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    parts = []
    for index, block in enumerate(_field(blocks, list | tuple, where)):
        here = f"{where}.{index}"
        data, marker = _unmarked(block, here)
        for name, kind in _REQUIRED.get(_field(data.get("type"), str, f"{here}.type"), {}).items():
            _field(data.get(name), kind, f"{here}.{name}")
        if data["type"] == "tool_result":
            inner = content_parts(data.get("content") or [], f"{here}.content")
            data["content"] = [part.data for part in inner]
            marker = marker or next((part.marker for part in inner if part.marker), None)
        elif data["type"] == "tool_search_tool_result":
            for found in content_parts(data["content"].get("tool_references", []), f"{here}.tool_references"):
                _field(found.data.get("tool_name"), str, f"{found.where}.tool_name")
        _field(data.get("signature"), str | None, f"{here}.signature")
        defines = _defined_in(data, here)
        marker = marker or next((tool.marker for tool in defines), None)
        parts.append(Part(here, data["type"], data, marker, role, message, defines=defines))
    return parts


def _defined_in(block: Json, where: str) -> tuple[Part, ...]:
    """A summary carries on the tool changes of the messages that it replaces."""
    match block:
        case {"type": "tool_addition", "tool": {"type": "tool_definition"} as tool}:
            defined = _tool_part(tool.get("definition"), f"{where}.tool.definition")
            tool["definition"] = defined.data  # Without its breakpoint, which moves to the block.
            return (defined,)
        case {"type": "compaction", "tool_changes": changes}:
            return tuple(t for part in content_parts(changes, f"{where}.tool_changes") for t in part.defines)
    return ()


def _tool_parts(tool: Any, index: int) -> list[Part]:
    return [_tool_part(tool, f"tools.{index}")]


def _tool_part(tool: Any, where: str) -> Part:
    data, marker = _unmarked(tool, where)
    part = Part(where, str(data.get("type") or "custom"), data, marker)
    if "toolset" not in part.type:
        _field(part.data.get("name"), str, f"{where}.name")
    if part.type == "custom":
        _field(part.data.get("input_schema"), Mapping, f"{where}.input_schema")
    return part


def _unmarked(block: Any, where: str) -> tuple[Json, TTL | None]:
    data = _canonical(_field(plain(block), Mapping, where))
    return data, _breakpoint(data.pop("cache_control", None), f"{where}.cache_control")


def _canonical(value: Any) -> Any:
    """Key order, nulls and false mean nothing to the API, except in the JSON that the model is shown."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        key: value[key] if key in SHOWN_AS_WRITTEN else _canonical(value[key])
        for key in sorted(value)
        if value[key] is not None and value[key] is not False
    }


def _breakpoint(control: Any, where: str) -> TTL | None:
    if control is None:
        return None
    ttl = _field(control, Mapping, where).get("ttl") or "5m"
    if control.get("type") != "ephemeral" or ttl not in ("5m", "1h"):
        raise ValueError(f"{where}: the type must be 'ephemeral', and the ttl '5m' or '1h'.")
    return "1h" if ttl == "1h" else "5m"


def _nested(value: Any, *path: str) -> Any:
    for key in path:
        if value is None or not isinstance(value, Mapping):  # Most are unset, and the second test is slow.
            return None
        value = value.get(key)
    return value


def _field(value: Any, kind: Any, where: str) -> Any:
    if not isinstance(value, kind):
        found = "missing" if value is None else f"of the wrong type ({type(value).__name__})"
        raise ValueError(f"{where} is {found}.")
    return value
