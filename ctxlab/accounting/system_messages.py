"""What the API refuses in a `role: "system"` message: its place, its tool changes and its effort."""

from collections.abc import Collection, Iterator
from itertools import groupby

from ctxlab.accounting.parts import TOOL_CHANGES, Request
from ctxlab.accounting.request import thinking_type

CLEAR_AT_BETA = "mid-conversation-system-clear-at-2026-08-21"
EFFORT_BETA = "mid-conversation-output-config-2026-07-01"
INLINE_TOOLS_BETA = "inline-tools-2026-09-15"
TOOL_CHANGES_BETA = "mid-conversation-tool-changes-2026-07-01"
_CLAUDE_CODES_EFFORT_BETA = "per-turn-control-2026-07-01"


def system_message_faults(request: Request, betas: Collection[str]) -> Iterator[str]:
    yield from _settings(request, betas)
    yield from _content(request, betas)
    yield from _places(request)


def _settings(request: Request, betas: Collection[str]) -> Iterator[str]:
    for index, message in enumerate(request.body["messages"]):
        where, config, clear_at = f"messages.{index}", message.get("output_config"), message.get("clear_at")
        if (config or clear_at) and message["role"] != "system":
            yield f"{where}: only a system message takes output_config or clear_at."
        if clear_at not in (None, "never", "next_user_message"):
            yield f"{where}.clear_at: expected never or next_user_message, not {clear_at!r}."
        if clear_at and CLEAR_AT_BETA not in betas:
            yield f"{where}.clear_at: it needs the beta {CLEAR_AT_BETA}."
        if config and clear_at == "next_user_message":
            yield f"{where}: a message that will be cleared takes no output_config."
        if config and not {EFFORT_BETA, _CLAUDE_CODES_EFFORT_BETA} & set(betas):
            yield f"{where}.output_config: it needs the beta {EFFORT_BETA}."
        if config and (fault := _effort_fault(request, config.get("effort"))):
            yield f"{where}.output_config.effort: {fault}"


def _effort_fault(request: Request, effort: object) -> str | None:
    model = request.model
    if not model.message_effort:
        return f"{model.id} takes effort only at the top level."
    if effort not in model.efforts:
        return f"{model.id} takes {', '.join(model.efforts)}, not {effort!r}."
    at_first = request.setting("output_config", "effort") or model.default_effort
    if effort != at_first and thinking_type(request) == model.thinking_off:
        return "it cannot change while thinking is off."
    return None


def _content(request: Request, betas: Collection[str]) -> Iterator[str]:
    for part in request.messages:
        if part.role != "system":
            continue
        if not request.model.system_messages:
            yield f"{part.where}: {request.model.id} takes no system message; use the top-level `system`."
        if part.type not in ("text", *TOOL_CHANGES):
            yield f"{part.where}: a system message takes only text, tool_addition and tool_removal."
        if part.type != "text" and part.turn_scoped:
            yield f"{part.where}: a message that will be cleared takes only text."
        if part.type in TOOL_CHANGES and INLINE_TOOLS_BETA not in betas:
            if part.defines:
                yield f"{part.where}: a tool_definition needs the beta {INLINE_TOOLS_BETA}."
            elif TOOL_CHANGES_BETA not in betas:
                yield f"{part.where}: {part.type} needs the beta {TOOL_CHANGES_BETA}."


def _places(request: Request) -> Iterator[str]:
    """Neighbouring system messages count as one. One that only sets the effort can go anywhere."""
    turns = [list(turn) for _, turn in groupby(request.messages, lambda part: part.role)]
    for index, (first, *_) in enumerate(turns):
        if first.role != "system":
            continue
        where = f"messages.{first.message}"
        if index == 0:
            yield f"{where}: a system message cannot come first; use the top-level `system`."
        elif (before := turns[index - 1][-1]).role != "user" and not before.type.endswith("_tool_result"):
            yield f"{where}: a system message must follow a user turn or a server tool's result."
        if index + 1 < len(turns) and turns[index + 1][0].role == "user":
            yield f"{where}: a system message must come last or before an assistant turn."
