"""Price logged work again under a change, through the shared cache model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, pairwise
from operator import attrgetter
from statistics import median
from typing import Literal, NamedTuple

from ctxlab.accounting.cache import SECONDS
from ctxlab.accounting.policies import Compact, Policy
from ctxlab.accounting.prompt import TTL, Block
from ctxlab.accounting.session import Observed, Row, Turn, on_model, run_session
from ctxlab.accounting.usage import Usage, price
from ctxlab.agent.output_filter import MAX_CHARACTERS
from ctxlab.audit.bill import grouped
from ctxlab.audit.compactions import calibration
from ctxlab.audit.exchange import CHARS_PER_TOKEN, Piece
from ctxlab.audit.findings import NOTABLE
from ctxlab.audit.levers import MARKERS, WARM_FIRST, Change
from ctxlab.audit.threads import Step, Thread

type Scenario = Literal["kind", "middle", "harsh"]

# No log shows how the agent would have coped with less. For each case: the share of the tool output that was
# capped or cleared which it fetches again. Each also has its own restart after a compaction.
REREAD: dict[Scenario, float] = {"kind": 0.0, "middle": 0.5, "harsh": 1.0}
AS_LOGGED = Change()
LARGEST_PREFIX = 60_000  # In published Claude Code logs, a larger first prompt holds history too.
_TESTS, _MCP = "a test run", "an MCP tool"


class Repriced(NamedTuple):
    usd: float
    peak_context: int
    fits: bool
    compactions: int  # Those in the log included.


class _Rules(NamedTuple):
    """A change as it falls on one thread. What would do nothing there is left out, to save a replay."""

    model: str | None
    ttl: TTL | None
    caps: tuple[tuple[str, int], ...]  # By tool.
    policy: Policy
    reread: float


class Replay:
    """Threads of one kind of agent, ready to be priced many times. Those with no price are left out."""

    def __init__(self, threads: Sequence[Thread]) -> None:
        priced = [thread for thread in threads if thread.priced]
        self.claude_code = sum(each.usd * (1 if each.claude_code else -1) for each in priced) > 0
        self.threads = [thread for thread in priced if thread.claude_code == self.claude_code]
        self.logged_usd = sum(thread.usd for thread in self.threads)
        self.calibration = calibration(self.threads)
        untold = _untold(self.threads)
        self._untold = {(thread.session, thread.name) for thread in untold}
        self.may_be_unrelated = sum(thread.usd for thread in untold) > NOTABLE * self.logged_usd
        self._versions = {AS_LOGGED.mends: [_Replayed(thread) for thread in self.threads]}
        self._usual_prefix = median([each.prefix for each in self._versions[()]] or [0])
        self._outcomes: dict[tuple[Change, Scenario], Repriced] = {}
        self.unchanged = self.outcome(AS_LOGGED)

    def outcome(self, change: Change, case: Scenario = "middle") -> Repriced:
        if (change, case) not in self._outcomes:
            self._outcomes[change, case] = self._priced(change, case)
        return self._outcomes[change, case]

    def _priced(self, change: Change, case: Scenario) -> Repriced:
        if change.mends not in self._versions:
            self._versions[change.mends] = [each.mended(change.mends) for each in self._versions[()]]
        parts = [each.outcome(self._rules(each, change, case)) for each in self._versions[change.mends]]
        # A lone request, such as the one that wrote a summary, is as long as it is under any change.
        grown = [part for part, each in zip(parts, self.threads, strict=True) if len(each.requests) > 1]
        return Repriced(
            sum(part.usd for part in parts),
            max((part.peak_context for part in grown or parts), default=0),
            all(part.fits for part in parts),
            sum(part.compactions for part in parts),
        )

    def saved(self, change: Change, case: Scenario = "middle") -> float:
        return self.unchanged.usd - self.outcome(change, case).usd

    def check(self) -> dict[str, float]:
        """How far from the logged input bill the replay is, and how far the cache rules would be alone."""
        by_rules = sum(
            each.total(run_session(_turns(each.thread, events=False), ttl="logged")).usd
            for each in self._versions[()]
        )
        requests = (request for thread in self.threads for request in thread.requests)
        input_usd = sum(_usd(request, request.usage._replace(output=0)) for request in requests) or 1
        return {
            "logged_usd": self.logged_usd,
            "unchanged_usd": self.unchanged.usd,
            "unchanged_error": (self.unchanged.usd - self.logged_usd) / input_usd,
            "rules_only_usd": by_rules,
            "rules_only_error": (by_rules - self.logged_usd) / input_usd,
        }

    def _rules(self, replayed: "_Replayed", change: Change, case: Scenario) -> _Rules:
        thread = replayed.thread
        model = (thread.subagent and change.subagent_model) or change.model
        ttl = change.subagent_ttl if thread.subagent else change.ttl
        if replayed.ttls == {ttl} or thread.started is None:  # With no times, no expiry can be foreseen.
            ttl = None
        if (thread.session, thread.name) in self._untold:
            return _Rules(model, None, (), Policy(), 0.0)
        bash = change.bash_cap and round(change.bash_cap / CHARS_PER_TOKEN)
        hook = change.hook and round(MAX_CHARACTERS / CHARS_PER_TOKEN)
        limits = {"Bash": [bash], _TESTS: [bash, hook], "Read": [change.read_cap], _MCP: [change.mcp_cap]}
        caps = []
        for tool, largest in replayed.largest_results.items():
            cap = min(filter(None, [change.cap, *limits.get(tool, ())]), default=largest)
            if cap < largest and REREAD[case] < 1:
                caps.append((tool, cap))
        # A lone request has no later ones to make room for. Another model may count more tokens.
        reach = 0 if len(thread.requests) == 1 else replayed.peak * (2 if model else 1)
        trigger = change.compact and change.compact - self.calibration.headroom * self.claude_code
        if self.claude_code and replayed.prefix > max(LARGEST_PREFIX, 2 * self._usual_prefix):
            trigger = None  # Its log begins in mid-conversation, so what a compaction would leave is unknown.
        restart = self.calibration.cases[list(REREAD).index(case)]
        clear = change.clearing() if change.clear and change.clear < reach else None
        policy = Policy(clear=clear, compact=restart.policy(trigger) if trigger and trigger < reach else None)
        return _Rules(model, ttl, tuple(caps), policy, REREAD[case] if caps or clear else 0.0)


class _Replayed:
    """One thread as the turns of a session, with the outcomes found so far."""

    def __init__(self, thread: Thread) -> None:
        self.thread, requests = thread, thread.requests
        self.turns = _with_observed_reads(thread, _turns(thread))
        self.prefix = requests[0].added[0].tokens
        self.peak = max(request.usage.prompt for request in requests)
        self.ttls = {turn.observed.ttl for turn in self.turns if turn.observed}
        self.largest_results: dict[str, int] = {}
        for block in (block for turn in self.turns for block in turn.blocks if block.kind == "tool_result"):
            self.largest_results[block.tool] = max(block.tokens, self.largest_results.get(block.tool, 0))
        # Fees and the server's own extra passes, which no change here would touch.
        self._other_usd = thread.usd - sum(_usd(request, request.usage) for request in requests)
        self._mixed_ttl_usd = sum(_mixed_ttl_usd(request) for request in requests)
        if self._mixed_ttl_usd:
            self.ttls |= SECONDS.keys()
        self._outcomes: dict[_Rules, Repriced] = {}

    def mended(self, mends: tuple[str, ...]) -> "_Replayed":
        """The thread as it would have been logged with these things kept the same, or its markers moved."""
        requests = list(self.thread.requests)
        for index, (request, ttl) in enumerate(zip(requests, ["5m", *self.thread.ttls()], strict=False)):
            usage, cause = request.usage, request.cause
            if cause and cause.mend and set(cause.mend) <= set(mends):
                expired = index and request.at - requests[index - 1].at >= SECONDS[ttl]
                if not expired:  # Its own text would follow the last marker, and so be plain input.
                    usage = usage.reading(cause.mended_read + cause.own)
                    own = min(cause.own, usage.cache_read - request.usage.cache_read)
                    usage = usage.plus(Usage(input=own, cache_read=-own))
                request = replace(request, cause=None, reason="")
            usage = (MARKERS in mends and request.remarked) or usage
            if request.early and WARM_FIRST not in mends:
                unready = max(usage.cache_read - request.usage.cache_read, 0)
                usage = usage.plus(Usage(cache_write_5m=unready, cache_read=-unready))
            usd = request.usd and request.usd + _usd(request, usage) - _usd(request, request.usage)
            requests[index] = replace(request, usage=usage, usd=usd)
        thread = replace(self.thread, requests=tuple(requests))
        return self if thread == self.thread else _Replayed(thread)

    def outcome(self, rules: _Rules) -> Repriced:
        if rules not in self._outcomes:
            turns, spared = self._without_needless_compactions(rules.policy.compact)
            turns = _capped(turns, dict(rules.caps), rules.reread) if rules.caps else turns
            turns = on_model(turns, rules.model) if rules.model else turns
            turns = _without_outlived_hits(turns, rules.ttl) if rules.ttl else turns
            rows = run_session(turns, rules.policy, rules.ttl or "logged", rules.reread)
            usd, peak, fits, compactions = self.total(rows, rules.ttl)
            self._outcomes[rules] = Repriced(usd - sum(spared), peak, fits, compactions - len(spared))
        return self._outcomes[rules]

    def _without_needless_compactions(self, rule: Compact | None) -> tuple[list[Turn], list[float]]:
        """A lower trigger takes the place of a logged compaction. Also returns what each one's call cost."""
        turns, spared = list(self.turns), []
        for index, (before, request) in enumerate(pairwise(self.thread.requests), start=1):
            if rule and request.compacted and before.usage.prompt > rule.trigger:
                seen = turns[index].observed
                assert seen
                turns[index] = turns[index]._replace(blocks=[], observed=Observed(seen.context, ttl=seen.ttl))
                spared.append(_usd(before, Usage(cache_read=before.usage.prompt, output=rule.summary_tokens)))
        return turns, spared

    def total(self, rows: Sequence[Row], ttl: TTL | None = None) -> Repriced:
        requests = self.thread.requests
        usd = sum(row.usd * request.multiplier for row, request in zip(rows, requests, strict=True))
        return Repriced(
            usd + self._other_usd + (0 if ttl else self._mixed_ttl_usd),
            max(row.context for row in rows),
            all(row.fits for row in rows),
            sum("compact" in row.edit for row in rows) + sum(request.compacted for request in requests),
        )


def _untold(threads: Sequence[Thread]) -> list[Thread]:
    """The threads that may be no conversations. Counts show one only where a whole session keeps growing."""
    sessions = grouped((thread for thread in threads if thread.is_guess), attrgetter("session")).values()
    return [each for found in sessions for each in found if len(found) > 1 or len(each.requests) == 1]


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


def _tool(piece: Piece) -> str:
    return _TESTS if piece.tests else _MCP if piece.tool.startswith("mcp__") else piece.tool


def _turns(thread: Thread, events: bool = True) -> list[Turn]:
    """Without `events`, only what a rule could know: times, models, new blocks, TTLs and compactions."""
    turns, numbers = [], count()
    model = next(request.model for request in thread.requests if request.usd is not None)
    for request, ttl in zip(thread.requests, thread.ttls(), strict=True):
        usage = request.usage
        # A request with no price still adds to the context. Its multiplier of zero keeps it off the bill.
        model = model if request.usd is None else request.model
        blocks = [
            Block(piece.kind, next(numbers), piece.tokens, tool=_tool(piece)) for piece in request.added
        ]
        seen = Observed(usage.prompt, restart=request.compacted, ttl=ttl if usage.cached else None)
        if request.removed and (events or any(piece.kind == "system" for piece in request.added)):
            seen = seen._replace(removed=frozenset(request.removed))
        if events and usage.cached:
            seen = seen._replace(uncached=usage.input)
        if request.opening is not usage:  # The answer read what an earlier pass of the same request wrote.
            seen = seen._replace(read_at_least=usage.cache_read)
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
            seen = seen._replace(read_at_most=logged)
        if logged > row.cache_read:
            seen = seen._replace(read_at_least=logged)
        corrected.append(turn._replace(observed=seen))
    return corrected


def _capped(turns: Sequence[Turn], caps: dict[str, int], reread: float) -> list[Turn]:
    """Each tool has its own limit. The share of the excess that is fetched again arrives with the rest."""

    def cut(block: Block) -> Block:
        excess = block.tokens - caps.get(block.tool, block.tokens) if block.kind == "tool_result" else 0
        return block._replace(tokens=block.tokens - round(excess * (1 - reread))) if excess > 0 else block

    return [turn._replace(blocks=[cut(block) for block in turn.blocks]) for turn in turns]


def _without_outlived_hits(turns: Sequence[Turn], ttl: TTL) -> list[Turn]:
    """A hit that the log shows after a pause is no evidence that a shorter-lived entry would have lasted."""
    kept = [turns[0]]
    for before, turn in pairwise(turns):
        logged_ttl = (before.observed and before.observed.ttl) or ttl
        if turn.observed and SECONDS[ttl] <= turn.at - before.at < SECONDS[logged_ttl]:
            turn = turn._replace(observed=turn.observed._replace(read_at_least=0))
        kept.append(turn)
    return kept
