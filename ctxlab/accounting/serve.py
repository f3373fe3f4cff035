"""What the server does with a request: it edits the context, then reads it once for every pass."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from ctxlab.accounting.cache import Cache
from ctxlab.accounting.content import Json
from ctxlab.accounting.history import edited
from ctxlab.accounting.parts import Request, content_parts
from ctxlab.accounting.policies import CLEAR_THINKING, CLEAR_TOOL_USES
from ctxlab.accounting.prompt import Prompt
from ctxlab.accounting.request import blocks_of, message_blocks, split_at_summary
from ctxlab.accounting.tokens import text_tokens
from ctxlab.accounting.usage import Usage

# The default instructions for a summary, as seen in the one recorded compaction of each kind.
_SUMMARY_PROMPT, _SUMMARY_PROMPT_ON_DEMAND = 168, 60


def after_edits(request: Request) -> tuple[Prompt, list[Json]]:
    """The prompt once `context_management` has cleared what it will, and the `applied_edits` that say so."""
    policy, blocks = request.policy, blocks_of(request)
    if not policy.clear and not policy.clear_thinking:
        return Prompt(blocks), []
    # The server clears first and drops summarised history afterwards, so that history still counts here.
    head = sum(not block.where.startswith("messages.") for block in blocks[:-1])
    replaced = list(message_blocks(request, split_at_summary(request)[0])) if policy.clear else []
    blocks[head:head] = replaced
    replies = {part.where for part in request.messages if part.role == "assistant"}
    runs = groupby(range(len(blocks) - 1), lambda index: blocks[index].where in replies)
    starts = [0, *(next(run) for is_reply, run in runs if is_reply), len(blocks) - 1]
    history = edited((blocks[start:end] for start, end in pairwise(starts)), policy)
    history.remove(range(head, head + len(replaced)))
    history.prompt.extend(blocks[-1:])
    edits = [
        (CLEAR_THINKING, "thinking_turns", history.cleared_thinking_turns, history.cleared_thinking_tokens),
        (CLEAR_TOOL_USES, "tool_uses", history.cleared_tool_uses, history.cleared_tool_tokens),
    ]
    return history.prompt, [
        {"type": kind, f"cleared_{unit}": count, "cleared_input_tokens": tokens}
        for kind, unit, count, tokens in edits
        if count
    ]


def continued(request: Request, content: Sequence[Json]) -> Request:
    """The request as the next pass sees it, after the server has written a summary or run a search."""
    if not content:
        return request
    number = len(request.body["messages"])
    added = content_parts(content, f"messages.{number}.content", "assistant", number)
    marked = request.automatic or any(part.marker for part in request.parts)
    if marked and added[-1].type != "compaction":  # The server puts a marker of its own on a search result.
        added[-1] = replace(added[-1], marker="5m")
        request = replace(request, automatic=None)
    return replace(request, messages=[*request.messages, *added])


def bill_input(
    cache: Cache,
    request: Request,
    content: Sequence[Json],
    now: float,
    first_token_after: float = 0.0,
    first: Prompt | None = None,
) -> list[Usage]:
    """The input of each pass behind a reply: a summary or a search result in `content` ends one.

    `first` is the prompt from `after_edits(request)`, if the caller has it already.
    """
    kinds = [block["type"] for block in content]
    ends = [i + 1 for i, kind in enumerate(kinds) if kind in ("compaction", "tool_search_tool_result")]
    starts = [0, *(ends[:-1] if kinds[-1:] == ["compaction"] else ends)]
    passes = []
    for start in starts:
        prompt = first if first and not start else after_edits(continued(request, content[:start]))[0]
        # A later pass starts after the response has begun, so it can read what the first one wrote.
        begun, wait = (first_token_after, 0.0) if start else (0.0, first_token_after)
        usage = cache.serve(request.model, prompt, now + begun, first_token_after=wait)
        if kinds[start : start + 1] == ["compaction"]:
            usage = usage.plus(Usage(input=_summary_prompt_tokens(request)))
        passes.append(usage)
    return passes


def _summary_prompt_tokens(request: Request) -> int:
    compact = request.policy.compact
    if compact and compact.instructions:
        return text_tokens(compact.instructions, request.model)
    return _SUMMARY_PROMPT_ON_DEMAND if compact and compact.on_demand else _SUMMARY_PROMPT
