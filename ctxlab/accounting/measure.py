"""The tokens of one content block or tool definition: counted, or else at the size that the caller stated."""

import json
from collections.abc import Callable
from typing import Any

from ctxlab.accounting.content import Json
from ctxlab.accounting.parts import ANY_OTHER, Part, Request, content_parts, references
from ctxlab.accounting.tokens import (
    FRAMING,
    Uncountable,
    image_size,
    image_tokens,
    memo,
    sealed_tokens,
    text_tokens,
    tool_tokens,
)

# Tokens of wrapping, as seen in recorded traffic.
_SUMMARY, _SUMMARY_ON_DEMAND = 94, 34
_DOCUMENT, _DOCUMENT_FIELD = 38, 9
_ERROR = 8
_REFERENCE = 5
_THINKING = 8
_TOOL_CHANGE = 38


def definitions(names: list[str], request: Request) -> list[Part]:
    """The first of each name, so that defining a tool again leaves the blocks before it as they were."""
    found: dict[str, Part] = {}
    for tool in request.all_tools if names else ():
        if tool.data.get("name") in names:
            found.setdefault(tool.data["name"], tool)
    return list(found.values())


def measured(
    part: Part, request: Request, measure: Callable[[Json, Request, list[str]], int]
) -> tuple[int, str]:
    """A part's tokens, and what in it stands at a stated size."""
    remembered = memo(part.key, request.model.tokenizer, measure)
    if remembered:
        return remembered[0], ""
    uncounted: list[str] = []
    try:
        tokens = measure(part.data, request, uncounted)
    except ValueError as error:
        raise type(error)(f"{part.where}: {error}") from None
    # Otherwise the size depends on the rest of the request.
    if not uncounted and not part.references and "tool_changes" not in part.data:
        remembered.append(tokens)
    return tokens, " and ".join(uncounted)


def content_tokens(block: Json, request: Request, uncounted: list[str] | None = None) -> int:
    """What stands at a stated size is added to `uncounted`."""
    model, framing = request.model, FRAMING[request.model.tokenizer]
    uncounted = [] if uncounted is None else uncounted
    loaded = sum(
        definition_tokens(tool.data, request, uncounted) for tool in definitions(references(block), request)
    )
    match block:
        case {"type": "text", "text": text}:
            return text_tokens(text, model)
        case {
            "type": "tool_use" | "server_tool_use" | "mcp_tool_use",
            "name": str(name),
            "input": dict(arguments),
        }:
            values = (
                v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in arguments.values()
            )
            words = sum(text_tokens(text, model) for text in (name, *arguments, *values))
            return framing.call + framing.argument * len(arguments) + words
        case {"type": "tool_result", "content": content}:
            inner = sum(content_tokens(part, request, uncounted) for part in content)
            return framing.result + inner + loaded + _ERROR * ("is_error" in block)
        case {"type": "tool_search_tool_result"}:
            return framing.result + loaded + _REFERENCE * len(references(block))
        case {"type": "tool_reference"}:
            return _REFERENCE
        case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}:
            return _TOOL_CHANGE + definition_tokens(definition, request, uncounted)
        case {"type": "tool_addition" | "tool_removal"}:
            return _TOOL_CHANGE + loaded
        case {"type": "thinking" | "redacted_thinking"}:
            sealed = sealed_tokens(block.get("signature") or block.get("data") or "")
            return _THINKING + (text_tokens(block.get("thinking", ""), model) or sealed)
        case {"type": "compaction", "content": str(summary)}:
            changes = content_parts(block.get("tool_changes", []), "tool_changes")
            carried = sum(content_tokens(part.data, request, uncounted) for part in changes)
            wrapping = _SUMMARY_ON_DEMAND if "signature" in block else _SUMMARY
            return wrapping + text_tokens(summary, model) + carried
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return image_tokens(*image_size(data), model)
        case (
            {"type": "document", "source": {"type": "text", "data": body}}
            | {"type": "document", "source": {"type": "content", "content": body}}
            | {"type": "search_result", "content": body}
        ):
            fields = [block[key] for key in ("title", "context", "source") if isinstance(block.get(key), str)]
            inner = sum(
                content_tokens(part.data, request, uncounted) for part in content_parts(body, "content")
            )
            return _DOCUMENT + inner + sum(_DOCUMENT_FIELD + text_tokens(text, model) for text in fields)
        case {"type": "image" | "document" as kind, "source": source}:
            origin = source.get("media_type") or source.get("type")
            names = [source.get("url"), source.get("file_id"), block.get("title"), source.get("media_type")]
            return stated(request, f"this {kind} ({origin})", [*names, kind], uncounted)
    return stated(request, f"a {block['type']} block", [block["type"]], uncounted)


def stated(request: Request, what: str, names: list[Any], uncounted: list[str]) -> int:
    """The size that the caller gave under the first of `names`. `what` is added to `uncounted`."""
    names = [name for name in names if isinstance(name, str)]
    for name in (*names, ANY_OTHER):
        if name in request.sizes:
            uncounted.append(what)
            return request.sizes[name]
    raise Uncountable(f"{what} cannot be counted offline. State its size: sizes={{{names[0]!r}: TOKENS}}.")


def definition_tokens(definition: Json, request: Request, uncounted: list[str]) -> int:
    try:
        return tool_tokens(definition, request.model)
    except Uncountable:
        names = [definition.get("name"), definition["type"]]
        return stated(request, f"the {definition['type']} tool", names, uncounted)
