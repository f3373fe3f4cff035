"""The requests that the API refuses. Each rule yields a sentence for every fault that it finds."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any

from ctxlab.accounting import policies
from ctxlab.accounting.models import Model, UnknownModel
from ctxlab.accounting.parts import Request, Sizes, parse
from ctxlab.accounting.request import SEARCH_TOOLS, WEB_TOOLS, thinking_type
from ctxlab.accounting.shapes import definition_faults, optional_parameters, shape_faults
from ctxlab.accounting.signatures import mismatch_behavior, stale_thinking
from ctxlab.accounting.system_messages import system_message_faults
from ctxlab.accounting.tokens import tool_family

MAX_BODY_BYTES = 32_000_000
MAX_MARKERS = 4
MAX_MESSAGES = 100_000
MAX_DEFERRED = 10_000
MAX_STRICT = 20
MAX_STRICT_OPTIONAL = 24
MIN_TASK_BUDGET = 20_000
MIN_THINKING_BUDGET = 1_024
SAMPLING = ("temperature", "top_p", "top_k")
_BARE_ID = re.compile(r"[\w-]+(\.\d[\w-]*)*")  # With no cloud's or gateway's wrapping, an id has to be exact.
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_TASK_BUDGET_BETA = "task-budgets-2026-03-13"


class Refusal(ValueError):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def check(
    body: Mapping[str, Any], betas: Collection[str] = (), *, counting: bool = False, sizes: Sizes = None
) -> Request:
    """Raise the Refusal that the API would, short of the window, which takes a count: see `check_window`.

    `counting` is for the token-counting endpoint.
    """
    try:
        request = parse(body, sizes)
        if request.model.status == "retired":
            raise UnknownModel(f"model: {body['model']} has been retired.")
        if _BARE_ID.fullmatch(body["model"]) and body["model"] not in (
            request.model.id,
            *request.model.aliases,
        ):
            raise UnknownModel(f"model: there is no {body['model']}; the id is {request.model.id}.")
        fault = next(faults(request, betas, counting=counting), None)
    except ValueError as error:
        raise Refusal(str(error), 404 if isinstance(error, UnknownModel) else 400) from None
    if fault:
        raise Refusal(fault)
    return request


def check_size(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise Refusal("The request is larger than 32 MB.", 413)


def check_window(tokens: int, model: Model) -> None:
    if tokens > model.window:
        raise Refusal(f"prompt is too long: {tokens} tokens > {model.window} maximum")


def faults(request: Request, betas: Collection[str], *, counting: bool = False) -> Iterator[str]:
    yield from _counting(request) if counting else _output(request)
    yield from system_message_faults(request, betas)
    yield from shape_faults(request)
    yield from _settings(request, betas)
    yield from _thinking(request, betas)
    yield from _tools(request)
    yield from _messages(request)
    yield from _markers(request)
    yield from _context_management(request, betas)


def _counting(request: Request) -> Iterator[str]:
    if "max_tokens" in request.body:
        yield "max_tokens: the token-counting endpoint does not take it."
    for tool in request.tools:
        if tool_family(tool.data) in (*SEARCH_TOOLS, *WEB_TOOLS, "code_execution", "advisor"):
            yield f"{tool.where}: the token-counting endpoint does not take server tools."


def _output(request: Request) -> Iterator[str]:
    limit, model = request.setting("max_tokens"), request.model
    if not isinstance(limit, int) or not 0 <= limit <= model.max_output:
        yield f"max_tokens: {model.id} takes 0 to {model.max_output}, not {limit}."
    if limit == 0:
        conflicts = {
            "streaming": request.setting("stream"),
            "a thinking budget": thinking_type(request) == "enabled",
            "an output format": request.output_format,
            "a forced tool_choice": request.forces_tool,
            "compaction": request.setting("compaction"),
        }
        yield from (f"max_tokens: 0 cannot go with {name}." for name, used in conflicts.items() if used)


def _settings(request: Request, betas: Collection[str]) -> Iterator[str]:
    model = request.model
    yield from (
        f"{name}: this API version has no sampling settings." for name in SAMPLING if name in request.body
    )
    if (effort := request.setting("output_config", "effort")) and effort not in model.efforts:
        yield f"output_config.effort: {model.id} takes {', '.join(model.efforts) or 'none'}, not {effort!r}."
    if request.forces_tool and not model.forced_tool_choice:
        yield f"tool_choice: {model.id} cannot be forced to use a tool."
    if request.setting("speed") == "fast" and not model.fast:
        yield f"speed: {model.id} has no fast mode."
    if request.setting("speed") == "fast" and model.fast_beta and model.fast_beta not in betas:
        yield f"speed: {model.id} needs the beta {model.fast_beta}."
    if request.setting("inference_geo") and not model.inference_geo:
        yield f"inference_geo: {model.id} does not take it."
    if request.setting("output_config", "task_budget") is not None:
        unit, total = (request.setting("output_config", "task_budget", key) for key in ("type", "total"))
        if _TASK_BUDGET_BETA not in betas:
            yield f"output_config.task_budget: it needs the beta {_TASK_BUDGET_BETA}."
        if unit != "tokens" or not isinstance(total, int) or total < MIN_TASK_BUDGET:
            yield f"output_config.task_budget: it needs the type 'tokens' and at least {MIN_TASK_BUDGET}."


def _thinking(request: Request, betas: Collection[str]) -> Iterator[str]:
    model, mode = request.model, thinking_type(request)
    allowed = [name for name in (*model.thinking_on, model.thinking_off) if name]
    if mode not in allowed:
        yield f"thinking.type: {model.id} takes {' or '.join(allowed)}, not {mode!r}."
    effort = request.setting("output_config", "effort")
    if mode == model.thinking_off and model.high_effort_thinks and effort in ("xhigh", "max"):
        yield f"thinking: {model.id} cannot turn it off at effort {effort}."
    if mode == "enabled":
        budget, limit = request.setting("thinking", "budget_tokens"), request.setting("max_tokens")
        interleaved = any(beta.startswith("interleaved-thinking") for beta in betas)
        if not isinstance(budget, int) or budget < MIN_THINKING_BUDGET:
            yield f"thinking.budget_tokens: it must be at least {MIN_THINKING_BUDGET}."
        elif limit and budget >= limit and not interleaved:
            yield "thinking.budget_tokens: it must be less than max_tokens."
        if request.forces_tool:
            yield "tool_choice: a tool cannot be forced while thinking has a budget."
    elif request.setting("thinking", "budget_tokens") is not None:
        yield f"thinking.budget_tokens: it does not go with the type {mode!r}."
    if request.setting("thinking", "block_binding") and (_BINDING_BETA not in betas or mode == "disabled"):
        yield f"thinking.block_binding: it needs thinking on, and the beta {_BINDING_BETA}."
    if mismatch_behavior(request) == "error":
        for part in stale_thinking(request):
            yield f"{part.where}: the prompt before this thinking block has changed since it was signed."


def _tools(request: Request) -> Iterator[str]:
    names = Counter(str(tool.data["name"]) for tool in request.tools if "name" in tool.data)
    yield from (f"tools: the name {name!r} is used twice." for name, uses in names.items() if uses > 1)
    for tool in request.all_tools:
        if tool.type == "custom":
            yield from (f"{tool.where}.{fault}" for fault in definition_faults(tool.data))
    deferred = sum("defer_loading" in tool.data for tool in request.tools)
    if deferred > MAX_DEFERRED or 0 < deferred == len(request.tools):
        yield f"tools: at least one tool must stay loaded, and at most {MAX_DEFERRED} can be deferred."
    strict = [tool.data.get("input_schema", {}) for tool in request.tools if "strict" in tool.data]
    if len(strict) > MAX_STRICT:
        yield f"tools: at most {MAX_STRICT} can be strict."
    if sum(map(optional_parameters, strict)) > MAX_STRICT_OPTIONAL:
        yield f"tools: the strict ones can have at most {MAX_STRICT_OPTIONAL} optional parameters in all."
    known = set(names)
    for part in request.messages:
        known.update(str(tool.data.get("name")) for tool in part.defines)
        for name in (*part.references, *_removed(part.data)):
            if name not in known:
                yield f"{part.where}: it refers to the tool {name!r}, which is not in `tools`."
    if request.forces_tool and not (known and request.setting("tool_choice", "name") in (None, *known)):
        yield "tool_choice: it forces a tool that is not in `tools`."


def _removed(block: Mapping[str, Any]) -> list[str]:
    is_removal = block["type"] == "tool_removal" and block["tool"].get("type") == "tool_reference"
    return [str(block["tool"].get("name"))] if is_removal else []


def _messages(request: Request) -> Iterator[str]:
    model, messages = request.model, request.body["messages"]
    if not request.messages or len(messages) > MAX_MESSAGES:
        yield f"messages: there must be 1 to {MAX_MESSAGES}, with content."
        return
    for index in set(range(len(messages) - 1)) - {part.message for part in request.messages}:
        if not messages[index].get("output_config"):
            yield f"messages.{index}: its content is empty."
    last = request.messages[-1]
    if (last.role, last.type) == ("assistant", "text") and not request.setting("compaction"):
        if not model.prefill:
            yield f"messages: {model.id} does not take a prefill; end with a user message."
        if last.data["text"][-1:].isspace():
            yield f"{last.where}: a prefill cannot end with white space."
    most_images = 100 if model.window <= 200_000 else 600
    if request.images > most_images:
        yield f"messages: {model.id} takes at most {most_images} images."


def _markers(request: Request) -> Iterator[str]:
    marked = [part for part in request.parts if part.marker]
    yield from (
        f"{part.where}: this block cannot take cache_control." for part in marked if not part.markable
    )
    lifetimes = [part.marker for part in marked] + ([request.automatic] if request.automatic else [])
    if len(lifetimes) > MAX_MARKERS:
        yield f"cache_control: at most {MAX_MARKERS} breakpoints, automatic included, not {len(lifetimes)}."
    if ("5m", "1h") in pairwise(lifetimes):
        yield "cache_control: every 1h breakpoint must come before every 5m breakpoint."
    last = next((part.marker for part in reversed(request.parts) if part.markable), None)
    if request.automatic and last not in (None, request.automatic):
        yield "cache_control: the automatic breakpoint's ttl differs from that of the one on the last block."


def _context_management(request: Request, betas: Collection[str]) -> Iterator[str]:
    policy = request.policy
    edits = [edit["type"] for edit in request.setting("context_management", "edits") or []]
    summaries = [part for part in request.messages if part.type == "compaction"]
    signed = [part for part in summaries if "signature" in part.data]
    needed = {
        policies.EDITING_BETA: set(edits) - {policies.COMPACT},
        policies.COMPACTION_BETA: policies.COMPACT in edits,
        policies.ON_DEMAND_BETA: signed or request.setting("compaction"),
    }
    yield from (
        f"This request needs the beta {beta}." for beta, used in needed.items() if used and beta not in betas
    )
    if policies.CLEAR_THINKING in edits[1:]:
        yield f"context_management.edits: {policies.CLEAR_THINKING} must come first."
    if policies.CLEAR_THINKING in edits and thinking_type(request) not in request.model.thinking_on:
        yield f"context_management.edits: {policies.CLEAR_THINKING} needs thinking to be on."
    if len(summaries) > len(signed) and policies.COMPACT not in edits:
        yield f"{summaries[-1].where}: a compaction block needs the edit {policies.COMPACT} in the request."
    if policy.compact and not request.model.compaction:
        yield f"{request.model.id} does not support compaction."
    if signed and (summaries != request.messages[:1] or policies.COMPACT in edits):
        yield "A signed compaction block must come first and be the only summary, with no threshold edit."
    if request.setting("compaction") and (
        edits or request.setting("stop_sequences") or request.output_format or request.forces_tool
    ):
        yield "compaction: it excludes context edits, stop_sequences, an output format and a forced tool."
