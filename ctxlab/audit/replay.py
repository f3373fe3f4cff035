"""Price logged work again under a change or a policy, and count the calls that it leaves without a value."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter
from statistics import median
from typing import Literal, NamedTuple

from msgspec import structs

from ctxlab.accounting.billing import Row
from ctxlab.accounting.policies import MIN_COMPACTION_TRIGGER, Compact, Policy, check_policy
from ctxlab.agent.output_filter import MAX_CHARACTERS
from ctxlab.audit.bill import grouped
from ctxlab.audit.compactions import calibration
from ctxlab.audit.exchange import CHARS_PER_TOKEN
from ctxlab.audit.findings import NOTABLE
from ctxlab.audit.levers import Change
from ctxlab.audit.lost import Tally, count_calls, why_not_traced
from ctxlab.audit.prefix import Prefix
from ctxlab.audit.replayed import CapEach, Outcome, Replayed, Repriced, Rules
from ctxlab.audit.summaries import retention
from ctxlab.audit.threads import Thread
from ctxlab.audit.turns import FAILED, MCP, TESTS
from ctxlab.audit.workers import Mapper

type Scenario = Literal["best", "middle", "worst"]

# A log without text cannot show what the agent would have fetched again. For each case, a guess: the share of
# the tool output that was taken away. Each case also has its own restart after a compaction.
REREAD: dict[Scenario, float] = {"best": 0.0, "middle": 0.5, "worst": 1.0}
AS_LOGGED = Change()
LARGEST_PREFIX = 60_000  # In published Claude Code logs, a larger first prompt holds history too.
BASH_PREVIEW, MCP_NOTICE = 2_250, 1_400  # Characters, as Claude Code 2.1.358 writes them.

_policy = lru_cache(1_024)(Policy)  # Thousands of short threads need the same few, and checking one is slow.


class _Share(NamedTuple):
    """The part of an outcome that falls on conversations, or on threads of one request."""

    of_lone_requests: bool
    change: Change
    case: Scenario


def rows_under(thread: Thread, policy: Policy) -> list[Row]:
    """The rows of `run_session` for a logged thread under a policy, one for each of its requests."""
    check_policy(policy)
    replay = Replay([thread], whole=True)
    return replay.as_logged[0].rows(replay.rules_under(policy)[0])


class Replay:
    """Threads, ready to be priced many times.

    A `Change` is for one kind of agent, so unless `whole`, it keeps only the priced threads of the kind that
    cost more. Of those it replays one in `every`.
    """

    def __init__(
        self, threads: Sequence[Thread], whole: bool = False, every: int = 1, mapper: Mapper = map
    ) -> None:
        self._map = mapper
        self.claude_code = sum(each.usd * (1 if each.claude_code else -1) for each in threads) > 0
        self.threads = [t for t in threads if whole or (t.priced and t.claude_code == self.claude_code)]
        self.threads = self.threads[::every]
        self.prefix = Prefix(threads, self.claude_code)
        self.logged_usd = sum(thread.usd for thread in self.threads)
        self.calibration, self.retention = calibration(self.threads), retention(self.threads)
        self.calls, self.traced_calls = count_calls(self.threads)
        self.not_traced = why_not_traced(self.calls, self.traced_calls)
        uncertain = _uncertain(self.threads)
        self._uncertain = {(thread.session, thread.name) for thread in uncertain}
        self.may_be_unrelated = sum(thread.usd for thread in uncertain) > NOTABLE * self.logged_usd
        self.as_logged = [Replayed(thread) for thread in self.threads]
        self._versions = {AS_LOGGED.fixes: grouped(self.as_logged, _is_lone)}
        self._usual_prefix = median([each.prefix for each in self.as_logged] or [0])
        self._outcomes: dict[tuple[Change, Scenario], Repriced] = {}
        self._sums: dict[_Share, Repriced] = {}
        self.unchanged = self.outcome(AS_LOGGED)

    def outcome(self, change: Change, case: Scenario = "middle") -> Repriced:
        if (change, case) not in self._outcomes:
            self.prepare([(change, case)])
        return self._outcomes[change, case]

    def prepare(self, outcomes: Iterable[tuple[Change, Scenario]]) -> None:
        """Find many outcomes at once, so that processes which share the work seldom wait for each other."""
        wanted = {each: _shares(*each) for each in outcomes if each not in self._outcomes}
        new = dict.fromkeys(
            share for shares in wanted.values() for share in shares if share not in self._sums
        )
        for (fixes, lone), shares in grouped(new, attrgetter("change.fixes", "of_lone_requests")).items():
            if fixes not in self._versions:
                self._versions[fixes] = grouped((each.fixed(fixes) for each in self.as_logged), _is_lone)
            threads = self._versions[fixes][lone]
            rules = [[self._rules(each, share.change, share.case) for share in shares] for each in threads]
            found = list(self._map(Replayed.repriced, threads, rules))
            self._sums |= {share: _sum([each[n] for each in found]) for n, share in enumerate(shares)}
        self._outcomes |= {each: _with_lone(*map(self._sums.__getitem__, wanted[each])) for each in wanted}

    def saved(self, change: Change, case: Scenario = "middle") -> float:
        return self.unchanged.usd - self.outcome(change, case).usd

    def lost(self, change: Change) -> tuple[float, float, float] | None:
        """The calls that it loses at best, in the middle and at worst. None if the log cannot say."""
        return None if self.not_traced else self.retention.lost(self.outcome(change).lost)

    def under(self, policy: Policy, refetch: bool = False) -> list[Outcome]:
        """What a policy does to each thread. With `refetch`, the agent pays to fetch again what it lost."""
        rules = (structs.replace(each, refetch=refetch) for each in self.rules_under(policy))
        return list(map(Replayed.outcome, self.as_logged, rules))

    def rules_under(self, policy: Policy) -> list[Rules]:
        """A compaction of a real size, whose assumptions were left as they come, restarts as real ones do."""
        rule = policy.compact
        if (
            rule
            and rule.trigger >= MIN_COMPACTION_TRIGGER
            and rule == Compact(rule.trigger, rule.instructions, rule.pause, rule.on_demand)
        ):
            policy = replace(policy, compact=self.calibration.cases[1].policy(rule.trigger))
        return [Rules(self._fitted(each, policy)) for each in self.as_logged]

    def total(self, parts: Sequence[Outcome]) -> Repriced:
        kinds = grouped(zip(self.as_logged, parts, strict=True), lambda pair: _is_lone(pair[0]))
        return _with_lone(*(_sum([part.repriced for _, part in kinds[lone]]) for lone in (False, True)))

    def check(self) -> dict[str, float]:
        """How far from the logged input bill the replay is, and how far the cache rules would be alone."""
        by_rules = sum(self._map(Replayed.usd_by_rules_alone, self.as_logged))
        input_usd = sum(self._map(Replayed.input_usd, self.as_logged)) or 1
        return {
            "logged_usd": self.logged_usd,
            "unchanged_usd": self.unchanged.usd,
            "unchanged_error": (self.unchanged.usd - self.logged_usd) / input_usd,
            "rules_only_usd": by_rules,
            "rules_only_error": (by_rules - self.logged_usd) / input_usd,
        }

    def _fitted(self, replayed: Replayed, policy: Policy) -> Policy:
        """As much of a policy as this thread's log can price."""
        thread = replayed.thread
        if (thread.session, thread.name) in self._uncertain:
            return _policy()
        # A lone request has no later ones to make room for. Of a log that begins in mid-conversation, what a
        # compaction would leave is unknown.
        starts_midway = thread.claude_code and replayed.prefix > max(LARGEST_PREFIX, 2 * self._usual_prefix)
        if _is_lone(replayed):
            return _policy(cap=policy.cap)
        return replace(policy, compact=None) if starts_midway else policy

    def _rules(self, replayed: Replayed, change: Change, case: Scenario) -> Rules:
        """What would do nothing in this thread is left out, to save a replay."""
        thread = replayed.thread
        model = (thread.subagent and change.subagent_model) or change.model
        model = None if replayed.models == {model} else model
        ttl = change.subagent_ttl if thread.subagent else change.ttl
        # With no times, no expiry can be foreseen.
        if (
            replayed.ttls == {ttl}
            or thread.started is None
            or (thread.session, thread.name) in self._uncertain
        ):
            ttl = None
        measured = replayed.has_calls and not self.not_traced
        reach = replayed.peak * (2 if model else 1)  # Another model may count more tokens.
        trigger = change.compact and change.compact - self.calibration.headroom * self.claude_code
        restart = self.calibration.cases[list(REREAD).index(case)]
        wanted = _policy(
            cap=_cap(replayed, change) if measured or REREAD[case] < 1 else None,
            clear=change.clearing() if change.clear and change.clear < reach else None,
            compact=restart.policy(trigger) if trigger and trigger < reach else None,
            truncate=change.truncation() if change.truncate and change.truncate < reach else None,
        )
        policy = self._fitted(replayed, wanted)
        share = REREAD[case] if policy.cap or policy.clear or policy.truncate else 0.0
        trims = change.drop_unused or change.defer_unused
        dropped = self.prefix.unused_tokens(thread, deferred=not change.drop_unused) if trims else 0
        # A compaction's losses are read from its middle case, and nothing is fetched again on their account.
        counts_losses = case == "middle" or bool(share) or not policy.compact
        reread, refetch = (0.0, share > 0) if measured else (share, False)
        return Rules(policy, model, ttl, reread, refetch, dropped, counts_losses)


def _is_lone(replayed: Replayed) -> bool:
    return len(replayed.thread.requests) == 1


def _shares(change: Change, case: Scenario) -> tuple[_Share, _Share]:
    """Most changes that are tried cannot touch a lone request, and a log may hold nothing else."""
    felt = replace(
        change, clear=None, clear_at_least=0, keep=None, compact=None, truncate=None, truncate_to=None
    )
    # The cases differ only in what follows when something is taken away.
    takes_away = change.caps or change.clear or change.compact or change.truncate
    conversations = _Share(False, change, case if takes_away else "middle")
    return conversations, _Share(True, felt, case if change.caps else "middle")


def _sum(parts: Sequence[Repriced]) -> Repriced:
    return Repriced(
        sum(part.usd for part in parts),
        max((part.peak_context for part in parts), default=0),
        all(part.fits for part in parts),
        sum(part.compactions for part in parts),
        Tally(*map(sum, zip(*(part.lost for part in parts), strict=True))),
    )


def _with_lone(conversations: Repriced, lone: Repriced) -> Repriced:
    """A lone request, such as the one that wrote a summary, is as long as it is under any change."""
    return _sum([conversations, lone])._replace(peak_context=conversations.peak_context or lone.peak_context)


def _cap(replayed: Replayed, change: Change) -> CapEach | None:
    """Over its cap, Claude Code gives a preview of a command that succeeded, and none of an MCP result."""
    if not (change.caps and replayed.largest_results):
        return None

    def tokens(characters: int | None) -> int | None:
        return characters and round(characters / CHARS_PER_TOKEN)

    bash, hook = tokens(change.bash_cap), tokens(MAX_CHARACTERS * change.hook)
    preview, cut, hooked = (bash, tokens(BASH_PREVIEW)), (bash, bash), (hook, hook)
    own = {
        "Bash": [preview],
        FAILED + "Bash": [cut],
        TESTS: [hooked] if hook and hook <= (bash or hook) else [hooked, preview],
        FAILED + TESTS: [hooked, cut],
        "Read": [(change.read_cap, change.read_cap)],
        MCP: [(change.mcp_cap, tokens(MCP_NOTICE))],
    }
    limits = tuple(
        (kind, limit, min(left, limit))
        for kind, largest in replayed.largest_results.items()
        for limit, left in [(change.cap, change.cap), *own.get(kind, ())]
        if limit and left and limit < largest
    )
    return CapEach(0, limits=limits) if limits else None


def _uncertain(threads: Sequence[Thread]) -> list[Thread]:
    """The threads that may be no conversations. Counts show one only where a whole session keeps growing."""
    sessions = grouped((thread for thread in threads if thread.is_guess), attrgetter("session")).values()
    return [each for found in sessions for each in found if len(found) > 1 or not _grows(each)]


def _grows(thread: Thread) -> bool:
    """At most of its requests. A retry repeats a size, but so does every call of a batch job."""
    sizes = [request.usage.prompt for request in thread.requests]
    return len(set(sizes)) > max(len(sizes) / 2, 1)
