"""The reply to a simulated request: a rehearsed one, or a placeholder of the right shape and length."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ctxlab.accounting import models, rules
from ctxlab.accounting.content import Json
from ctxlab.accounting.measure import content_tokens
from ctxlab.accounting.parts import Request, content_parts
from ctxlab.accounting.policies import at_least
from ctxlab.accounting.request import SEARCH_TOOLS, thinking_type
from ctxlab.accounting.serve import after_edits, continued
from ctxlab.accounting.signatures import summary_signature, thinking_signature
from ctxlab.accounting.tokens import SEAL_CHARACTERS, SEALED_TOKEN_CHARACTERS, text_tokens, tool_family
from ctxlab.sources.rehearsal import Rehearsal, Scripted


@dataclass(frozen=True)
class Shape:
    """What a model would decide, and the caller may set."""

    output_tokens: int = 20  # The length that the answer wants to be, before any limit cuts it.
    thinking_tokens: int | None = None  # On top of that. By default 50 if the request turns thinking on.
    summary_tokens: int | None = None  # By default, what the policies assume.
    search: str | None = None  # The tool search to run; "" for none. By default, from the user's words.
    first_token_after: float = 0.0  # Seconds on the clock before other requests can read what this wrote.

    def __post_init__(self) -> None:
        at_least(1, output_tokens=self.output_tokens, summary_tokens=self.summary_tokens or 1)
        at_least(0, thinking_tokens=self.thinking_tokens or 0, first_token_after=self.first_token_after)


class Generated(NamedTuple):
    content: list[Json]
    outputs: list[int]  # Output tokens, one count for each pass.
    stop_reason: str
    thinking_tokens: int = 0


def reply_to(
    request: Request, prompt_tokens: int, shape: Shape, serial: int, rehearsal: Rehearsal | None = None
) -> Generated:
    """A summary if one is due, a tool search if one is possible, then the answer."""
    allowance = request.setting("max_tokens")
    if not allowance:
        return Generated([], [0], "max_tokens")
    content: list[Json] = []
    outputs = []
    position = rehearsal.find(request.body) if rehearsal else None
    if (compact := request.policy.compact) and prompt_tokens > compact.trigger:
        outputs.append(min(shape.summary_tokens or compact.summary_tokens, allowance))
        # The summary may be all that the next request keeps, so a rehearsal must tell it from others.
        name = f"summary {serial}" if rehearsal else "summary"
        summary = _filler(name, outputs[0], request)
        signed = {"signature": summary_signature(request, summary)} if compact.on_demand else {}
        content.append({"type": "compaction", "content": summary} | signed)
        if compact.pause:
            if position:
                position.note(content)
            return Generated(content, outputs, "compaction")

    turn = position.next_reply(request.body) if position else None
    search, found = _search(request, _unloaded_tool(turn, request) if turn else shape.search, serial)
    if search and (asking := _tokens(search[0], request)) < allowance:
        content += search
        outputs.append(asking)
        allowance -= asking
    else:
        found = []
    if content:
        prompt_tokens = after_edits(continued(request, content))[0].tokens
        rules.check_window(prompt_tokens, request.model)
    room = min(allowance, request.model.window - prompt_tokens)
    cut_short = "max_tokens" if room == allowance else "model_context_window_exceeded"

    if position and turn:
        reply = _rehearsed(turn, request, serial)
        if sum(reply.outputs) > room:
            reply = Generated([{"type": "text", "text": _filler("reply", room, request)}], [room], cut_short)
        position.note(content + reply.content, turn)
        return Generated(content + reply.content, outputs + reply.outputs, reply.stop_reason)
    thought = min(_thinking_tokens(request, shape), room)
    if thought:
        content.append(_thinking(continued(request, content), thought))
    answer, wanted = _answer(request, found, shape, serial)
    written = min(wanted, room - thought)
    if written < wanted:
        answer, stop = None, cut_short
    else:
        stop = "tool_use" if answer and answer["type"] == "tool_use" else "end_turn"
    if written:
        content.append(answer or {"type": "text", "text": _filler("reply", written, request)})
    return Generated(content, [*outputs, thought + written], stop, thought)


def _rehearsed(turn: Scripted, request: Request, serial: int) -> Generated:
    content = turn.filled_in(serial)
    outputs = _shown_outputs(content, request)
    if billed := turn.recorded.get("usage", {}).get("output_tokens"):
        # Thinking is billed for more than a reply shows, and is taken to be as long on any model.
        recorded_on = models.find(str(turn.recorded.get("model"))) or request.model
        unseen = int(billed) - sum(_shown_outputs(content, replace(request, model=recorded_on)))
        if request.model.is_claude and not recorded_on.is_claude:
            unseen = max(unseen, 0)  # Its own tokenizer's savings say nothing of Claude's.
        outputs[-1] = max(outputs[-1] + unseen, 0)
    calls = any(block["type"] == "tool_use" for block in content)
    stop = turn.recorded.get("stop_reason") or ("tool_use" if calls else "end_turn")
    return Generated(content, outputs, stop)


def _shown_outputs(content: list[Json], request: Request) -> list[int]:
    """The tokens that a reply shows, in each pass."""
    outputs = [0]
    for block in content:
        if block["type"] == "tool_search_tool_result":
            outputs.append(0)
        elif not block["type"].endswith("tool_result"):  # The server writes those, and they are not output.
            outputs[-1] += _tokens(block, request)
    return outputs


def _unloaded_tool(turn: Scripted, request: Request) -> str:
    """A deferred tool that the reply calls, and so would first have had to search for; or ""."""
    called = {block["name"] for block in turn.content if block["type"] == "tool_use"}
    deferred = called & {tool.data.get("name") for tool in request.tools if "defer_loading" in tool.data}
    if not deferred or any(block["type"] == "tool_search_tool_result" for block in turn.content):
        return ""
    return str(min(deferred - {name for part in request.messages for name in part.references}, default=""))


def _filler(name: str, tokens: int, request: Request) -> str:
    """Text that counts as `tokens`, so that a conversation which resends it grows as it should."""
    label = f"[simulated {name}]"
    return label + " text" * (tokens - text_tokens(label, request.model))


def _tokens(block: Json, request: Request) -> int:
    return content_tokens(content_parts([block], "reply")[0].data, request)


def _thinking_tokens(request: Request, shape: Shape) -> int:
    if thinking_type(request) not in request.model.thinking_on or request.forces_tool:
        return 0
    if shape.thinking_tokens is None:
        return 50 if request.setting("thinking") else 0
    return shape.thinking_tokens


def _thinking(request: Request, tokens: int) -> Json:
    default = "summarized" if request.model.tokenizer == "3.0" else "omitted"
    signature = thinking_signature(request)
    if (request.setting("thinking", "display") or default) == "summarized":
        return {"type": "thinking", "thinking": _filler("thinking", tokens, request), "signature": signature}
    sealed = signature.ljust(SEAL_CHARACTERS + SEALED_TOKEN_CHARACTERS * tokens, "=")
    return {"type": "thinking", "thinking": "", "signature": sealed}


def _answer(request: Request, found: list[str], shape: Shape, serial: int) -> tuple[Json | None, int]:
    """The block that the request calls for, or None for plain text, and its length."""
    callable_tools = (tool.data for tool in request.all_tools if tool_family(tool.data) not in SEARCH_TOOLS)
    tools = {tool["name"]: tool for tool in callable_tools if "name" in tool}
    if tools and (found or request.forces_tool):
        name = request.setting("tool_choice", "name") or next(iter(found or tools))
        arguments = _example(tools.get(name, {}).get("input_schema") or {"type": "object"})
        block = {"type": "tool_use", "id": f"toolu_simulated_{serial}", "name": name, "input": arguments}
    elif request.output_format:
        block = {"type": "text", "text": json.dumps(_example(request.output_format.get("schema")))}
    else:
        return None, shape.output_tokens
    return block, max(_tokens(block, request), shape.output_tokens)


def _example(schema: Any, root: Any = None, depth: int = 0) -> Any:
    """A value with the required fields and types of a JSON schema."""
    root = root or schema
    match schema:
        case _ if depth > 20:
            return None
        case {"$ref": str(path)}:
            definitions = root.get("$defs") or root.get("definitions") or {}
            return _example(definitions.get(path.rpartition("/")[2]), root, depth + 1)
        case {"const": value} | {"enum": [value, *_]}:
            return value
        case {"properties": dict(fields), "required": [*names]}:
            return {name: _example(fields.get(name), root, depth + 1) for name in map(str, names)}
        case {"type": "object"}:
            return {}
        case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [*options]} if options:
            return _example(options[-1], root, depth + 1)
        case {"type": [kind, *_]}:
            return _example(schema | {"type": kind}, root, depth + 1)
        case {"type": "array"}:
            return [_example(schema.get("items"), root, depth + 1)] if schema.get("minItems") else []
        case {"type": "integer" | "number"}:
            return schema.get("minimum", 0)
        case {"type": "boolean" | "null" as kind}:
            return False if kind == "boolean" else None
    return "[simulated]"


def _search(request: Request, query: str | None, serial: int) -> tuple[list[Json], list[str]]:
    """The two blocks of a server-side tool search, run once for each message from the user."""
    tool = next((tool.data for tool in request.tools if tool_family(tool.data) in SEARCH_TOOLS), None)
    deferred = [tool.data for tool in request.tools if "defer_loading" in tool.data]
    if not tool or not deferred or request.setting("tool_choice", "type") in ("none", "tool"):
        return [], []
    from ctxlab.sources.tool_index import MAX_PATTERN, MAX_QUERY, SearchError, ToolIndex, words

    is_regex = "regex" in tool["type"]
    if query is None:
        last = [part for part in request.messages if part.message == request.messages[-1].message]
        query = " ".join(part.data["text"] for part in last if (part.role, part.type) == ("user", "text"))
        query = query[-MAX_QUERY:]
        if is_regex:
            query = "|".join(map(re.escape, words(query)))[:MAX_PATTERN].rstrip("|\\")
    if not query:
        return [], []
    index, found = ToolIndex(deferred), []
    try:
        if len(query) > MAX_QUERY:
            raise SearchError("The query is too long.")
        found = index.regex(query) if is_regex else index.bm25(query)
        references = [{"type": "tool_reference", "tool_name": name} for name in found]
        result: Json = {"type": "tool_search_tool_search_result", "tool_references": references}
    except SearchError as error:
        result = {"type": "tool_search_tool_result_error", "error_code": error.code}
    call, arguments = f"srvtoolu_simulated_{serial}", {"pattern" if is_regex else "query": query}
    return [
        {"type": "server_tool_use", "id": call, "name": tool["name"], "input": arguments},
        {"type": "tool_search_tool_result", "tool_use_id": call, "content": result},
    ], found
