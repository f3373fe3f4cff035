"""A logged thread as the turns of a session, and those turns as a change would leave them."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import count, pairwise

from msgspec import structs

from ctxlab.accounting import models
from ctxlab.accounting.billing import Observed, Row, Turn
from ctxlab.accounting.cache import SECONDS
from ctxlab.accounting.policies import CapOutput
from ctxlab.accounting.prompt import TTL, Block
from ctxlab.audit.exchange import LoggedBlock
from ctxlab.audit.lost import LostCall, LostValue
from ctxlab.audit.threads import Thread

TESTS, MCP = "a test run", "an MCP tool"
FAILED = "failed "  # Goes before the kind of a command that failed.


def kind_of_result(logged: LoggedBlock) -> str:
    kind = TESTS if logged.tests else MCP if logged.tool.startswith("mcp__") else logged.tool
    return FAILED + kind if logged.failed and logged.tool == "Bash" else kind


def blocks_by_request(thread: Thread) -> list[list[Block]]:
    numbers = count()
    return [
        [Block(b.kind, next(numbers), b.tokens, None, b.tool, kind_of_result(b)) for b in request.added]
        for request in thread.requests
    ]


def turns_of(thread: Thread, arrivals: Sequence[Sequence[Block]], events: bool = True) -> list[Turn]:
    """Without `events`, only what a rule could know: times, models, new blocks, TTLs and compactions."""
    turns = []
    priced = (request.model for request in thread.requests if request.usd is not None)
    model = next(priced, None) or models.models()[0].id
    for request, blocks, ttl in zip(thread.requests, arrivals, thread.ttls(), strict=True):
        usage = request.usage
        # A request with no price still adds to the context. Its multiplier of zero keeps it off the bill.
        model = model if request.usd is None else request.model
        seen = Observed(usage.prompt, restart=request.compacted, ttl=ttl if usage.cached else None)
        if request.removed and (events or any(logged.kind == "system" for logged in request.added)):
            seen = structs.replace(seen, removed=frozenset(request.removed))
        if events and usage.cached:
            seen = structs.replace(seen, uncached=usage.input)
        if request.opening is not usage:  # The answer read what an earlier pass of the same request wrote.
            seen = structs.replace(seen, read_at_least=usage.cache_read)
        turns.append(Turn(request.at, model, blocks, usage.output, seen))
    return turns


def with_observed_reads(thread: Thread, turns: Sequence[Turn], by_rules: Iterable[Row]) -> list[Turn]:
    """Carry a logged cache read over as an event only where the rules get it wrong.

    A miss that the rules explain stays with the rules, so that a longer TTL or one model can prevent it.
    """
    corrected, done = list(turns), 0
    for row in by_rules:
        index, done = done, row.turn
        if done - index > 1:  # A steady stretch.
            continue
        request, seen = thread.requests[index], turns[index].observed
        assert seen is not None
        logged = request.usage.cache_read
        changed = request.reason in ("tools_changed", "system_changed") or (
            request.cause and request.cause.where
        )
        if logged < row.cache_read or changed:
            seen = structs.replace(seen, read_at_most=logged)
        if logged > row.cache_read:
            seen = structs.replace(seen, read_at_least=logged)
        if seen is not turns[index].observed:
            corrected[index] = turns[index]._replace(observed=seen)
    return corrected


def without_compactions(turns: Sequence[Turn], replaced: Collection[int]) -> list[Turn]:
    """Their summaries take no room, but still show what a summary of that work would hold."""
    kept = list(turns)
    for index in replaced:
        turn, seen = turns[index], turns[index].observed
        assert seen
        blocks = [Block("hidden", block.identity, 0) for block in turn.blocks]
        kept[index] = turn._replace(blocks=blocks, observed=Observed(seen.context, ttl=seen.ttl))
    return kept


def with_shorter_prefix(turns: Sequence[Turn], tokens: int) -> list[Turn]:
    def less(size: int) -> int:
        return max(size - tokens, 0)

    tokens, shorter = min(tokens, turns[0].blocks[0].tokens), []
    for turn in turns:
        seen = turn.observed
        assert seen
        seen = structs.replace(
            seen,
            context=less(seen.context),
            read_at_most=seen.read_at_most and less(seen.read_at_most),
            read_at_least=less(seen.read_at_least),
        )
        blocks = [structs.replace(b, tokens=less(b.tokens)) if b.kind == "system" else b for b in turn.blocks]
        shorter.append(turn._replace(blocks=blocks, observed=seen))
    return shorter


def can_be_fetched(call: LostCall) -> list[LostValue]:
    """What is read again after a compaction is a part of its restart."""
    return [value for value in call.values if value.by != "compact"]


def refetching(turns: Sequence[Turn], lost: Sequence[LostCall], cap: CapOutput | None) -> list[Turn]:
    """Before each lost call, the agent fetches the results with its values, or what a cap cut of them."""
    blocks = [block for turn in turns for block in turn.blocks]
    needed: dict[int, dict[Hashable, int]] = defaultdict(dict)
    for call in lost:
        for value in can_be_fetched(call):
            if (block := blocks[value.use.block]).kind == "tool_result":
                left = cap.leaves(block) if cap else block.tokens
                needed[call.request][block.identity] = block.tokens - left if value.by == "cap" else left
    return [
        turn._replace(refetched=list(needed[i].items())) if i in needed else turn
        for i, turn in enumerate(turns)
    ]


def capped_or_refetching(turns: Sequence[Turn], cap: CapOutput | None) -> list[int]:
    """The indexes of the turns that do not add to the context what they did in the log."""
    return [
        index
        for index, turn in enumerate(turns)
        if turn.refetched
        or (cap and any(b.kind == "tool_result" and cap.leaves(b) < b.tokens for b in turn.blocks))
    ]


def without_outlived_hits(turns: Sequence[Turn], ttl: TTL) -> list[Turn]:
    """A hit that the log shows after a pause is no evidence that a shorter-lived entry would have lasted."""
    kept = [turns[0]]
    for before, turn in pairwise(turns):
        logged_ttl = (before.observed and before.observed.ttl) or ttl
        if turn.observed and SECONDS[ttl] <= turn.at - before.at < SECONDS[logged_ttl]:
            turn = turn._replace(observed=structs.replace(turn.observed, read_at_least=0))
        kept.append(turn)
    return kept
