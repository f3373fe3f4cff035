"""A Messages request as blocks: what the window holds, in the order that the cache matches it.

    hidden | tools | hidden | system | hidden | messages | hidden

The hidden blocks are the text that the API adds. Their identities hold the settings, so the
invalidation table follows from where each setting sits: a change loses everything after it.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from msgspec import structs

from ctxlab.accounting.content import THINKING, Json, Walk, as_json
from ctxlab.accounting.measure import content_tokens, definition_tokens, definitions, measured, stated
from ctxlab.accounting.parts import Part, Request, Sizes, parse
from ctxlab.accounting.prompt import Block, Prompt
from ctxlab.accounting.tokens import (
    FRAMING,
    Uncountable,
    text_tokens,
    tool_family,
    tool_tokens,
)

WEB_TOOLS = ("web_search", "web_fetch")
SEARCH_TOOLS = ("tool_search_tool_bm25", "tool_search_tool_regex")
_KINDS = {
    "server_tool_use": "tool_use",
    "tool_search_tool_result": "tool_result",
    "tool_addition": "tools",
    "tool_removal": "tools",
    "search_result": "document",
}
# The API shows these to the model as the user's words, though they sit in an assistant message.
_SHOWN_AS_USER = ("compaction", "tool_search_tool_result")

# Tokens of wrapping, as seen in recorded traffic.
_BUDGET_BEFORE_SYSTEM, _BUDGET_BEFORE_REPLY = 22, 7
_PARALLEL_FIRST, _PARALLEL_EACH = 13, 4
_CITATIONS = 540
_NAMED_TOOL = 2


def count_tokens(request: Mapping[str, Any], sizes: Sizes = None) -> int:
    """The input tokens of a request, counted offline, with no key. Takes the dict given to `messages.create`.

        ctxlab.count_tokens({"model": "claude-sonnet-5-6", "messages": [{"role": "user", "content": "Hi"}]})

    It counts text, tools, images, thinking and what the API adds around them, before any clearing. The count
    is an estimate: docs/simulator.md says how close it comes.

    A PDF, a URL, a file id, most server tools and their results raise `Uncountable`, unless you state their
    size. `sizes` is one number of tokens for each such thing, or a dict by URL, file id, title, media type,
    block type or tool name, with "*" for the rest: `sizes={"application/pdf": 12_000, "*": 1_500}`.
    """
    parsed = parse(request, sizes)
    require_no_server_passes(parsed)
    return sum(block.tokens for block in blocks_of(parsed))


def prompt_of(request: Mapping[str, Any], sizes: Sizes = None) -> Prompt:
    """With `sizes=0`, what cannot be counted takes no room, and its block's `uncounted` says what it is."""
    return Prompt(blocks_of(parse(request, sizes)))


def require_no_server_passes(request: Request) -> None:
    """A caller who states sizes accepts a count of the first pass alone."""
    if request.sizes or request.setting("tool_choice", "type") == "none":
        return
    for tool in request.all_tools:
        if tool_family(tool.data) in WEB_TOOLS:
            raise Uncountable(
                f"{tool.where}: {tool.type} is a server tool, whose passes cannot be counted offline. "
                "State a size for its results, such as sizes={'*': 5_000}, to count a request that runs none."
            )


def blocks_of(request: Request) -> list[Block]:
    if request.setting("thread", "type") == "continue":
        raise Uncountable("The server holds this thread's history, so it cannot be counted offline.")
    parts = visible(request)
    if len(parts) < len(request.messages):
        request = replace(request, messages=parts)
    blocks = [*_head(request), *message_blocks(request, parts)]
    if request.automatic:
        markable = {part.where for part in (*request.tools, *request.system, *parts) if part.markable}
        for index in reversed(range(len(blocks))):
            if blocks[index].where in markable:
                blocks[index] = structs.replace(blocks[index], marker=request.automatic)
                break
    prefilled = parts and parts[-1].role == "assistant" and parts[-1].type not in _SHOWN_AS_USER
    opening = 0 if prefilled else FRAMING[request.model.tokenizer].turn
    opening += request.model.request_overhead
    opening += _BUDGET_BEFORE_REPLY * (request.setting("thinking", "type") == "enabled")
    return [*blocks, Block("hidden", (), opening, where="reply")]


def split_at_summary(request: Request) -> tuple[list[Part], list[Part]]:
    """The history that the last summary stands for, and the rest. A failed compaction's block is ignored."""
    parts = [part for part in request.messages if part.type != "compaction" or part.data.get("content")]
    start = max((index for index, part in enumerate(parts) if part.type == "compaction"), default=0)
    return parts[:start], parts[start:]


def visible(request: Request) -> list[Part]:
    """What the model is shown: from the last summary on, less spent reminders and thinking that it drops."""
    _, parts = split_at_summary(request)
    latest = max((part.message for part in parts if part.role == "user"), default=0)
    parts = [part for part in parts if part.message >= latest or not part.turn_scoped]
    edits = request.setting("context_management", "edits") or []
    if request.model.keeps_thinking or any("clear_thinking" in edit["type"] for edit in edits):
        return parts
    asked = max((p.message for p in parts if p.role == "user" and p.type != "tool_result"), default=0)
    return [part for part in parts if part.type not in THINKING or part.message > asked]


def _head(request: Request) -> Iterator[Block]:
    model, framing = request.model, FRAMING[request.model.tokenizer]
    web = [tool for tool in request.tools if tool_family(tool.data) in WEB_TOOLS]
    preamble = min(framing.tool_preamble, model.tool_prompt[0]) if request.all_tools else 0
    yield Block("hidden", (("tools", bool(request.all_tools)),), framing.start + preamble, where="tools")
    for tool in request.tools:
        if tool not in web and not tool.data.get("defer_loading"):
            tokens, uncounted = measured(tool, request, definition_tokens)
            name = tool.data.get("name", tool.type)
            yield Block("tools", tool.key, tokens, tool.marker, name, tool.where, uncounted)
    for name in ("mcp_servers", "container"):
        if setting := request.setting(name):
            what = f"what `{name}` adds"
            tokens = stated(request, what, [name], [])
            yield Block("tools", hash(as_json(setting)), tokens, None, name, f"tools.{name}", what)

    citations = [block["citations"] for block in request.content if "citations" in block]
    cited = any(isinstance(setting, dict) and setting.get("enabled") for setting in citations)
    budgeted = request.setting("thinking", "type") == "enabled"
    settings = {
        "web search or web fetch": [tool.data for tool in web],
        "citations": cited,
        "speed": request.setting("speed") or "standard",
        "thinking": budgeted,
    }
    tokens = sum(tool_tokens(tool.data, model) for tool in web) + _CITATIONS * cited
    tokens += _BUDGET_BEFORE_SYSTEM * budgeted + bool(
        request.system and (request.all_tools or model.system_frame)
    )
    marker = next((tool.marker for tool in web if tool.marker), None)
    yield Block("hidden", _identity(settings), tokens, marker, where="system")
    for part in request.system:
        tokens = content_tokens(part.data, request)
        yield Block("system", part.key, tokens, part.marker, where=part.where)

    deferral = framing.deferral * any(
        tool.data.get("defer_loading") or tool_family(tool.data) in SEARCH_TOOLS for tool in request.tools
    )
    settings = {
        "tool_choice": [
            request.setting("tool_choice", "type") or "auto",
            request.setting("tool_choice", "name"),
        ],
        "disable_parallel_tool_use": bool(request.setting("tool_choice", "disable_parallel_tool_use")),
        "images": request.images > 0,
        "thinking": [thinking_type(request), request.setting("thinking", "budget_tokens")],
        "effort": request.setting("output_config", "effort") or model.default_effort,
        "output format": request.output_format,
        "task budget": request.setting("output_config", "task_budget"),
        "deferred tools": deferral,
    }
    tokens = _tool_prompt(request) - preamble + deferral
    if request.output_format:
        schema = json.dumps(request.output_format.get("schema"), indent=2)
        tokens += framing.output_format + text_tokens(schema, model)
    yield Block("hidden", _identity(settings), tokens, where="messages")


def thinking_type(request: Request) -> str:
    return request.setting("thinking", "type") or (
        "adaptive" if request.model.thinks_by_default else "disabled"
    )


def _identity(settings: Json) -> tuple[tuple[str, str], ...]:
    return tuple((name, json.dumps(value)) for name, value in settings.items())


def _tool_prompt(request: Request) -> int:
    if not request.all_tools:
        return 0
    tokens = request.model.tool_prompt[request.forces_tool]
    if request.setting("tool_choice", "disable_parallel_tool_use"):
        tokens += request.model.serial_tool_prompt[request.forces_tool]
    if name := request.setting("tool_choice", "name"):
        tokens += text_tokens(name, request.model) + _NAMED_TOOL
    return tokens


def message_blocks(request: Request, parts: list[Part]) -> Iterator[Block]:
    uncounted: dict[str, str] = {}

    def size(part: Part) -> int:
        tokens, uncounted[part.where] = measured(part, request, content_tokens)
        return tokens

    walk = Walk(size, attrgetter("data"))
    calls_in_reply = 0
    previous_speaker = previous_type = ""
    for part in parts:
        speaker = "user" if part.type in _SHOWN_AS_USER else part.role
        identity: tuple[str | int, ...] = (speaker, part.key)
        if part.references:
            identity += tuple(loaded.key for loaded in definitions(part.references, request))
        block = walk.block(part, identity)
        kind, tokens, tool = _KINDS.get(block.kind, block.kind), block.tokens, block.tool
        if speaker != previous_speaker:
            tokens += FRAMING[request.model.tokenizer].turn
            if speaker == "assistant":
                calls_in_reply = 0
        calls_in_reply += part.type == "tool_use"
        if part.type == "tool_result" and calls_in_reply > 1:  # Each result is labelled.
            tokens += text_tokens(tool, request.model) + _PARALLEL_EACH
            tokens += _PARALLEL_FIRST * (previous_type != "tool_result")
        yield Block(kind, identity, tokens, part.marker, tool, part.where, uncounted[part.where])
        previous_speaker, previous_type = speaker, part.type
