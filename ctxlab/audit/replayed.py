"""One logged thread as the turns of a session, to be run under other rules."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, pairwise
from operator import add, attrgetter
from typing import NamedTuple

from msgspec import structs

from ctxlab.accounting import models
from ctxlab.accounting.cache import SECONDS
from ctxlab.accounting.models import Model
from ctxlab.accounting.policies import CapOutput, Compact, Policy
from ctxlab.accounting.prompt import TTL, Block
from ctxlab.accounting.session import KEEP_EVERYTHING, Observed, Row, Session, Turn, on_model, run_session
from ctxlab.accounting.usage import Usage, price
from ctxlab.audit.exchange import LoggedBlock
from ctxlab.audit.levers import BREAKPOINTS, WARM_FIRST
from ctxlab.audit.lost import Follower, Holders, LostCall, LostValue, Tally, holders_in
from ctxlab.audit.steady import Steady
from ctxlab.audit.threads import Step, Thread

TESTS, MCP = "a test run", "an MCP tool"
FAILED = "failed "  # Goes before the kind of a command that failed.


@dataclass(frozen=True)
class CapEach(CapOutput):
    """A limit for each kind of result, as Claude Code has. A replayed block's `where` is its kind."""

    limits: tuple[tuple[str, int, int], ...] = ()  # A kind, its limit, and what a longer result becomes.

    def leaves(self, result: Block) -> int:
        over = (left for kind, limit, left in self.limits if kind == result.where and result.tokens > limit)
        return min(over, default=result.tokens)


class Rules(NamedTuple):
    """A change as it falls on one thread."""

    policy: Policy = KEEP_EVERYTHING
    model: str | None = None
    ttl: TTL | None = None
    reread: float = 0.0  # A guess: the share of the tool output taken away that is fetched again.
    refetch: bool = False  # Or else measured: each result is fetched again when a call needs it.
    dropped: int = 0  # Tokens that are taken out of the fixed prefix.
    counts_losses: bool = True


class Repriced(NamedTuple):
    usd: float
    peak_context: int
    fits: bool
    compactions: int  # Those in the log included.
    lost: Tally


class Outcome(NamedTuple):
    repriced: Repriced
    lost: tuple[LostCall, ...]

    @property
    def usd(self) -> float:
        return self.repriced.usd


class Replayed:
    """One thread as the turns of a session, with the outcomes found so far."""

    def __init__(self, thread: Thread) -> None:
        self.thread, requests = thread, thread.requests
        self.prefix = requests[0].added[0].tokens
        self.peak = max(request.usage.prompt for request in requests)
        self.models = {request.model for request in requests if request.usd is not None}
        self.ttls = {ttl if r.usage.cached else None for r, ttl in zip(requests, thread.ttls(), strict=True)}
        self.largest_results: dict[str, int] = {}
        for logged in (each for request in requests for each in request.added if each.kind == "tool_result"):
            kind = _kind_of_result(logged)
            self.largest_results[kind] = max(logged.tokens, self.largest_results.get(kind, 0))
        self._compactions = [index for index, request in enumerate(requests) if request.compacted]
        self.has_calls = any(request.calls for request in requests)
        self._multipliers = [request.multiplier for request in requests]
        self._mixed_ttl_usd = [_mixed_ttl_usd(request) for request in requests]
        if any(self._mixed_ttl_usd):
            self.ttls |= SECONDS.keys()
        self._outcomes: dict[Rules, Outcome] = {}
        self._billed_by_kind_of_model: dict[Hashable, list[tuple[int, float, int, Usage]]] = {}

    @cached_property
    def _blocks(self) -> list[list[Block]]:
        """What arrived with each request."""
        numbers = count()
        return [
            [Block(b.kind, next(numbers), b.tokens, None, b.tool, _kind_of_result(b)) for b in request.added]
            for request in self.thread.requests
        ]

    @cached_property
    def turns(self) -> list[Turn]:
        return _with_observed_reads(self.thread, _turns(self.thread, self._blocks))

    @cached_property
    def _unchanged(self) -> list[Row]:
        return run_session(self.turns, ttl="logged")

    @cached_property
    def _steady(self) -> Steady:
        return Steady(self.thread.requests, self.turns, self._unchanged)

    @cached_property
    def _holders(self) -> Holders:
        return holders_in(self.thread)

    @cached_property
    def _other_usd(self) -> list[float]:
        """Fees and the server's own extra passes, which no change here would touch."""
        return [(request.usd or 0) - _usd(request, request.usage) for request in self.thread.requests]

    def fixed(self, fixes: tuple[str, ...]) -> "Replayed":
        """The thread as it would have been logged with these cache fixes."""
        requests = list(self.thread.requests)
        for index, (request, ttl) in enumerate(zip(requests, ["5m", *self.thread.ttls()], strict=False)):
            usage, cause = request.usage, request.cause
            if cause and cause.fix and set(cause.fix) <= set(fixes):
                expired = index and request.at - requests[index - 1].at >= SECONDS[ttl]
                if not expired:  # Its own text would follow the last breakpoint, and so be plain input.
                    usage = usage.reading(cause.fixed_read + cause.own)
                    own = min(cause.own, usage.cache_read - request.usage.cache_read)
                    usage = usage.plus(Usage(input=own, cache_read=-own))
                request = structs.replace(request, cause=None, reason="")
            usage = (BREAKPOINTS in fixes and request.moved_usage) or usage
            if request.early and WARM_FIRST not in fixes:
                unready = max(usage.cache_read - request.usage.cache_read, 0)
                usage = usage.plus(Usage(cache_write_5m=unready, cache_read=-unready))
            usd = request.usd and request.usd + _usd(request, usage) - _usd(request, request.usage)
            requests[index] = structs.replace(request, usage=usage, usd=usd)
        thread = replace(self.thread, requests=tuple(requests))
        return self if thread == self.thread else Replayed(thread)

    def outcome(self, rules: Rules) -> Outcome:
        if rules not in self._outcomes:
            self._outcomes[rules] = self._outcome(rules)
        return self._outcomes[rules]

    def repriced(self, rules: Rules) -> Repriced:
        return self.outcome(rules).repriced

    def _outcome(self, rules: Rules) -> Outcome:
        # What is lost is counted on the logged work alone, so that fetching again cannot hide or add to it.
        logged_work = self.outcome(rules._replace(refetch=False)) if rules.refetch else None
        if logged_work and not any(_can_be_fetched(call) for call in logged_work.lost):
            return logged_work
        rows, lost = self._run(rules, logged_work.lost if logged_work else ())
        logged = len(self._compactions) - len(self._replaced(rules.policy.compact))
        lost = logged_work.lost if logged_work else lost
        repriced = Repriced(
            self._paid(rows, rules),
            max(map(attrgetter("context"), rows)),
            all(map(attrgetter("fits"), rows)),
            logged + sum("compact" in row.edit for row in rows if row.edit),
            Tally.of(lost),
        )
        return Outcome(repriced, lost)

    def rows(self, rules: Rules) -> list[Row]:
        """One for each request. Their dollars add up to the outcome's."""
        rows, _ = self._run(rules, every_row=True)
        each = zip(rows, self._multipliers, self._extra_usd(rules), strict=True)
        return [row._replace(usd=row.usd * multiplier + extra) for row, multiplier, extra in each]

    def usd_by_rules_alone(self) -> float:
        turns = _turns(self.thread, self._blocks, events=False)
        return self._paid(run_session(turns, ttl="logged"), Rules())

    def _run(
        self, rules: Rules, refetch: Sequence[LostCall] = (), every_row: bool = False
    ) -> tuple[list[Row], tuple[LostCall, ...]]:
        if rules == Rules():
            return self._unchanged, ()
        if rules.model and rules.policy == KEEP_EVERYTHING:
            return self._on_another_model(rules, models.model(rules.model)), ()
        return self._replay(rules, refetch, every_row)

    def _on_another_model(self, rules: Rules, model: Model) -> list[Row]:
        """Models that count and cache alike are billed for the same tokens, so one replay serves them all."""
        alike = rules._replace(model=None), model.tokenizer, model.min_cacheable
        if alike not in self._billed_by_kind_of_model:
            rows, _ = self._replay(rules)
            self._billed_by_kind_of_model[alike] = [(r.turn, r.at, r.context, r.usage) for r in rows]
        return [
            Row(turn, at, model.id, context, *usage, price(usage, model), "", context <= model.window)
            for turn, at, context, usage in self._billed_by_kind_of_model[alike]
        ]

    def _replay(
        self, rules: Rules, refetch: Sequence[LostCall] = (), every_row: bool = False
    ) -> tuple[list[Row], tuple[LostCall, ...]]:
        """One pass of the policy gives both the bill and the losses."""
        turns = _without_compactions(self.turns, self._replaced(rules.policy.compact))
        turns = _with_shorter_prefix(turns, rules.dropped) if rules.dropped else turns
        turns = on_model(turns, rules.model) if rules.model else turns
        turns = _without_outlived_hits(turns, rules.ttl) if rules.ttl else turns
        turns = _refetching(turns, refetch, rules.policy.cap) if refetch else turns
        session = Session(rules.policy, rules.ttl or "logged", rules.reread)
        follower, rows, done = Follower(session.history, self._holders), [], 0
        follows = self.has_calls and rules.counts_losses and not (refetch or session.keeps_everything)
        trigger = None if every_row or refetch else self._only_trigger(rules)
        while (start := done) < len(turns):
            rows.append(row := session.request(done := start + 1, turns[start]))
            if trigger and (stretch := self._steady.after(row, trigger)):
                rows.append(stretch)
                session.request(done := stretch.turn, self._steady.as_one(row.turn, done, each_block=follows))
            if follows:
                follower.follow(self.thread.requests, start, done)
        return rows, tuple(follower.lost)

    def _only_trigger(self, rules: Rules) -> int | None:
        """The size at which these rules compact, if they ever do and they do nothing else."""
        rule = rules.policy.compact
        if rules.model or rules.ttl or rules.reread or rules.dropped or rules.policy != Policy(compact=rule):
            return None
        return rule.trigger if rule and rule.trigger < self.peak else None

    def _replaced(self, rule: Compact | None) -> dict[int, float]:
        """The logged compactions that a lower trigger takes the place of, and what each one's call cost."""
        before = {index: self.thread.requests[index - 1] for index in self._compactions if index}
        return {
            index: _usd(last, Usage(cache_read=last.usage.prompt, output=rule.summary_tokens))
            for index, last in before.items()
            if rule and last.usage.prompt > rule.trigger
        }

    def _paid(self, rows: Sequence[Row], rules: Rules) -> float:
        """On the terms of the logged requests."""
        return sum([row.usd * self._multipliers[row.turn - 1] for row in rows]) + sum(self._extra_usd(rules))

    def _extra_usd(self, rules: Rules) -> list[float]:
        """What each request pays beside its row."""
        extra = list(self._other_usd if rules.ttl else map(add, self._other_usd, self._mixed_ttl_usd))
        for index, usd in self._replaced(rules.policy.compact).items():
            extra[index] -= usd
        return extra


def _usd(request: Step, usage: Usage) -> float:
    """The price of this usage on the terms of that request."""
    return request.multiplier and price(usage, request.model) * request.multiplier


def _mixed_ttl_usd(request: Step) -> float:
    """A request that wrote with both TTLs is replayed with 5 minutes. This is what it paid on top of that."""
    usage = request.usage
    if not usage.cache_write_5m or not usage.cache_write_1h:
        return 0.0
    short = usage._replace(cache_write_5m=usage.written, cache_write_1h=0)
    return _usd(request, usage) - _usd(request, short)


def _kind_of_result(logged: LoggedBlock) -> str:
    kind = TESTS if logged.tests else MCP if logged.tool.startswith("mcp__") else logged.tool
    return FAILED + kind if logged.failed and logged.tool == "Bash" else kind


def _turns(thread: Thread, arrivals: Sequence[Sequence[Block]], events: bool = True) -> list[Turn]:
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


def _with_observed_reads(thread: Thread, turns: Sequence[Turn]) -> list[Turn]:
    """Carry a logged cache read over as an event only where the rules get it wrong.

    A miss that the rules explain stays with the rules, so that a longer TTL or one model can prevent it.
    """
    corrected = []
    for request, turn, row in zip(thread.requests, turns, run_session(turns, ttl="logged"), strict=True):
        seen, logged = turn.observed, request.usage.cache_read
        assert seen is not None
        changed = request.reason in ("tools_changed", "system_changed") or (
            request.cause and request.cause.where
        )
        if logged < row.cache_read or changed:
            seen = structs.replace(seen, read_at_most=logged)
        if logged > row.cache_read:
            seen = structs.replace(seen, read_at_least=logged)
        corrected.append(turn if seen is turn.observed else turn._replace(observed=seen))
    return corrected


def _without_compactions(turns: Sequence[Turn], replaced: Collection[int]) -> list[Turn]:
    """Their summaries take no room, but still show what a summary of that work would hold."""
    kept = list(turns)
    for index in replaced:
        turn, seen = turns[index], turns[index].observed
        assert seen
        blocks = [Block("hidden", block.identity, 0) for block in turn.blocks]
        kept[index] = turn._replace(blocks=blocks, observed=Observed(seen.context, ttl=seen.ttl))
    return kept


def _with_shorter_prefix(turns: Sequence[Turn], tokens: int) -> list[Turn]:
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


def _can_be_fetched(call: LostCall) -> list[LostValue]:
    """What is read again after a compaction is a part of its restart."""
    return [value for value in call.values if value.by != "compact"]


def _refetching(turns: Sequence[Turn], lost: Sequence[LostCall], cap: CapOutput | None) -> list[Turn]:
    """Before each lost call, the agent fetches the results with its values, or what a cap cut of them."""
    blocks = [block for turn in turns for block in turn.blocks]
    needed: dict[int, dict[Hashable, int]] = defaultdict(dict)
    for call in lost:
        for value in _can_be_fetched(call):
            if (block := blocks[value.use.block]).kind == "tool_result":
                left = cap.leaves(block) if cap else block.tokens
                needed[call.request][block.identity] = block.tokens - left if value.by == "cap" else left
    return [
        turn._replace(refetched=list(needed[i].items())) if i in needed else turn
        for i, turn in enumerate(turns)
    ]


def _without_outlived_hits(turns: Sequence[Turn], ttl: TTL) -> list[Turn]:
    """A hit that the log shows after a pause is no evidence that a shorter-lived entry would have lasted."""
    kept = [turns[0]]
    for before, turn in pairwise(turns):
        logged_ttl = (before.observed and before.observed.ttl) or ttl
        if turn.observed and SECONDS[ttl] <= turn.at - before.at < SECONDS[logged_ttl]:
            turn = turn._replace(observed=structs.replace(turn.observed, read_at_least=0))
        kept.append(turn)
    return kept
