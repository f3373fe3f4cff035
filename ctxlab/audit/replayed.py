"""One logged thread run under other rules: what it would cost, and the calls that it would lose."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isclose
from operator import add, attrgetter
from typing import NamedTuple

from msgspec import Struct, structs

from ctxlab.accounting import models
from ctxlab.accounting.billing import KEEP_EVERYTHING, Row, Session, Turn
from ctxlab.accounting.cache import SECONDS
from ctxlab.accounting.models import Model
from ctxlab.accounting.policies import CapOutput, Compact, Policy
from ctxlab.accounting.prompt import TTL, Block
from ctxlab.accounting.session import on_model
from ctxlab.accounting.usage import Usage, price
from ctxlab.audit.levers import BREAKPOINTS, WARM_FIRST
from ctxlab.audit.lost import Follower, Holders, LostCall, Tally, holders_in
from ctxlab.audit.steady import Steady, Stretches, row_of
from ctxlab.audit.threads import Step, Thread
from ctxlab.audit.turns import (
    blocks_by_request,
    can_be_fetched,
    capped_or_refetching,
    kind_of_result,
    refetching,
    turns_of,
    with_observed_reads,
    with_shorter_prefix,
    without_compactions,
    without_outlived_hits,
)


@dataclass(frozen=True)
class CapEach(CapOutput):
    """A limit for each kind of result, as Claude Code has. A replayed block's `where` is its kind."""

    limits: tuple[tuple[str, int, int], ...] = ()  # A kind, its limit, and what a longer result becomes.

    def leaves(self, result: Block) -> int:
        tokens = result.tokens
        for kind, limit, left in self.limits:
            if kind == result.where and result.tokens > limit and left < tokens:
                tokens = left
        return tokens


class Rules(Struct, frozen=True, gc=False):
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


class Outcome(Struct, frozen=True, gc=False):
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
            kind = kind_of_result(logged)
            self.largest_results[kind] = max(logged.tokens, self.largest_results.get(kind, 0))
        self._compactions = [index for index, request in enumerate(requests) if request.compacted]
        self.has_calls = any(request.calls for request in requests)
        self._multipliers = [request.multiplier for request in requests]
        self._mixed_ttl_usd = [_mixed_ttl_usd(request) for request in requests]
        if any(self._mixed_ttl_usd):
            self.ttls |= SECONDS.keys()
        self._outcomes: dict[Rules, Outcome] = {}
        self._billed_by_kind_of_model: dict[Hashable, list[Row]] = {}

    @cached_property
    def _blocks(self) -> list[list[Block]]:
        return blocks_by_request(self.thread)

    @cached_property
    def _as_logged(self) -> tuple[list[Turn], Stretches]:
        turns = turns_of(self.thread, self._blocks)
        stretches = Stretches(Steady(self.thread, turns), turns)
        by_rules = stretches.replay(Session(KEEP_EVERYTHING, "logged", 0), turns)
        return with_observed_reads(self.thread, turns, by_rules), stretches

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

    def repriced(self, every: Sequence[Rules]) -> list[Repriced]:
        return [self.outcome(rules).repriced for rules in every]

    def _outcome(self, rules: Rules) -> Outcome:
        # What is lost is counted on the logged work alone, so that fetching again cannot hide or add to it.
        logged_work = self.outcome(structs.replace(rules, refetch=False)) if rules.refetch else None
        if logged_work and not any(can_be_fetched(call) for call in logged_work.lost):
            return logged_work
        rows, lost = self._run(rules, logged_work.lost if logged_work else ())
        logged = len(self._compactions) - len(self._replaced(rules.policy.compact))
        lost = logged_work.lost if logged_work else lost
        usd = self._paid(rows, rules)
        repriced = Repriced(
            # Dollars that were only added up in another order must not look like a change.
            next(
                (each.usd for each in self._outcomes.values() if isclose(each.usd, usd, rel_tol=1e-12)), usd
            ),
            max(map(attrgetter("context"), rows)),
            all(map(attrgetter("fits"), rows)),
            logged + sum("compact" in row.edit for row in rows if row.edit),
            Tally.of(lost),
        )
        return Outcome(repriced, lost)

    def rows(self, rules: Rules) -> list[Row]:
        """One for each request. Their dollars add up to the outcome's."""
        rows, _ = self._replay(rules, every_row=True)
        each = zip(rows, self._multipliers, self._extra_usd(rules), strict=True)
        return [row._replace(usd=row.usd * multiplier + extra) for row, multiplier, extra in each]

    def input_usd(self) -> float:
        """As logged."""
        return sum(_usd(request, request.usage._replace(output=0)) for request in self.thread.requests)

    def usd_by_rules_alone(self) -> float:
        turns = turns_of(self.thread, self._blocks, events=False)
        rows = self._as_logged[1].sized_as(turns).replay(Session(KEEP_EVERYTHING, "logged", 0), turns)
        return self._paid(rows, Rules())

    def _run(self, rules: Rules, refetch: Sequence[LostCall] = ()) -> tuple[list[Row], tuple[LostCall, ...]]:
        if rules.model and rules.policy == KEEP_EVERYTHING:
            return self._on_another_model(rules, models.model(rules.model)), ()
        return self._replay(rules, refetch)

    def _on_another_model(self, rules: Rules, model: Model) -> list[Row]:
        """Models that count and cache alike are billed for the same tokens, so one replay serves them all."""
        alike = rules.ttl, rules.dropped, model.tokenizer, model.min_cacheable
        if alike not in self._billed_by_kind_of_model:
            self._billed_by_kind_of_model[alike], _ = self._replay(rules)
        return [
            row_of(row.turn, row.at, model, row.context, row.usage)
            for row in self._billed_by_kind_of_model[alike]
        ]

    def _replay(
        self, rules: Rules, refetch: Sequence[LostCall] = (), every_row: bool = False
    ) -> tuple[list[Row], tuple[LostCall, ...]]:
        """One pass of the policy gives both the bill and the losses. A row may be a steady stretch."""
        policy, (turns, stretches) = rules.policy, self._as_logged
        turns = without_compactions(turns, self._replaced(policy.compact))
        turns = with_shorter_prefix(turns, rules.dropped) if rules.dropped else turns
        if rules.model:
            turns = on_model(turns, rules.model)
            stretches = stretches.sized_as(turns)
        turns = without_outlived_hits(turns, rules.ttl) if rules.ttl else turns
        turns = refetching(turns, refetch, policy.cap) if refetch else turns
        session = Session(policy, rules.ttl or "logged", rules.reread)
        follows = self.has_calls and rules.counts_losses and not (refetch or session.keeps_everything)
        follower = Follower(session.history, self.thread.requests, self._holders) if follows else None
        stops: Sequence[int] = ()
        if every_row or _needs_each_result(rules):
            stops = range(len(turns))
        elif policy.cap or refetch:
            stops = capped_or_refetching(turns, policy.cap)
        return stretches.replay(session, turns, stops, follower), tuple(follower.lost if follower else ())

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


def _needs_each_result(rules: Rules) -> bool:
    """Whether what is taken away, or read again, depends on the blocks in a steady stretch."""
    policy = rules.policy
    edits = policy.clear or policy.clear_thinking or policy.truncate or policy.memory
    return bool(edits or (policy.compact and rules.reread))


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
