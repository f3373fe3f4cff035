"""Bills a session one request at a time: the policy edits the history, and the cache serves the rest."""

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import msgspec

from ctxlab.accounting import models
from ctxlab.accounting.cache import Cache
from ctxlab.accounting.history import History
from ctxlab.accounting.models import Model
from ctxlab.accounting.policies import Compact, Policy
from ctxlab.accounting.prompt import TTL, Block
from ctxlab.accounting.usage import Usage, price

type Lifetimes = TTL | tuple[TTL, TTL | None] | None  # A pair is for the prefix, and for the conversation.
type Caching = Lifetimes | Literal["logged"]

KEEP_EVERYTHING = Policy()
FETCH_TOKENS = 60  # The output of a call that asks for the notes, or for a result again.
_make = tuple.__new__  # Quicker than calling the class. An audit replays each request many times.


class Observed(msgspec.Struct, frozen=True, gc=False):
    """What a log shows about one request that no rule predicts. Counts are in the log's own tokens."""

    context: int  # The logged size of the prompt.
    uncached: int = 0  # Tokens after the last cache marker.
    read_at_most: int | None = None  # A miss: only this much was read from the cache.
    read_at_least: int = 0  # A hit on something that another session kept warm.
    removed: frozenset[Hashable] = frozenset()  # The identities of earlier blocks that are gone.
    restart: bool = False  # The whole conversation is gone; tools and system prompt stay.
    ttl: TTL | None = "5m"  # What the request wrote with.


class Turn(NamedTuple):
    """One request. `blocks` are new since the last one, its reply included. `at` is in seconds."""

    at: float
    model: str
    blocks: Sequence[Block]
    output: int
    observed: Observed | None = None
    warm: bool = False  # Another conversation has just cached the tools and the system prompt.
    refetched: Sequence[tuple[Hashable, int]] = ()  # Results that its reply needs back, and their tokens.


class Row(NamedTuple):
    """One request's bill. Tokens and dollars include the passes that write a summary or notes."""

    turn: int
    at: float
    model: str
    context: int
    input: int
    cache_write_5m: int
    cache_write_1h: int
    cache_read: int
    output: int
    usd: float
    edit: str  # What the policy did: "", or any of clear, compact and truncate, joined by "+".
    fits: bool  # False if the API would have refused a prompt this long.

    @property
    def usage(self) -> Usage:
        return Usage(self.input, self.cache_write_5m, self.cache_write_1h, self.cache_read, self.output)


class Session:
    """A session being priced, for a caller that looks at its `history` between requests."""

    def __init__(self, policy: Policy, ttl: Caching, reread: float) -> None:
        self.policy, self.reread = policy, reread
        self.ttl: Caching = ttl
        self.keeps_everything = policy == KEEP_EVERYTHING
        self.history, self.cache = History(policy), Cache()
        self.models: dict[str, Model] = {}
        self.notes: list[int] = []
        self.fetched_again: dict[int, set[Hashable]] = {}  # By block number, the results it stands for.
        self.copies: dict[Hashable, Hashable] = {}  # For each result that was refetched, its latest copy.
        self.passes: list[Usage] = []
        self.read_limit: int | None = None  # The most that the next pass can read from the cache.
        # The previous request: its size here, and what the log showed.
        self.last_context, self.last_seen = 0, Observed(0)
        if policy.memory:
            self.history.add_turn([Block("tools", "memory tool", policy.memory.tool_tokens)])

    def request(self, number: int, turn: Turn) -> Row:
        history, seen = self.history, turn.observed
        if turn.model not in self.models:
            self.models[turn.model] = models.model(turn.model)
        model = self.models[turn.model]
        if seen and seen.removed:
            self._remove_observed(seen.removed)
        if seen and seen.restart:
            history.drop_conversation()
            self.fetched_again.clear()
        history.add_turn(turn.blocks)
        self.passes.clear()
        edit = "" if self.keeps_everything else self._apply_policy(turn)
        if turn.refetched:
            self._refetch(turn)
        self._bill(turn, turn.output)

        usage = self.passes.pop()
        usd = price(usage, model)
        self.last_context = context = longest = history.prompt.tokens
        for extra in self.passes:
            usage, usd, longest = usage.plus(extra), usd + price(extra, model), max(longest, extra.prompt)
        self.last_seen = seen or self.last_seen
        return _make(Row, (number, turn.at, turn.model, context, *usage, usd, edit, longest <= model.window))

    def _remove_observed(self, identities: frozenset[Hashable]) -> None:
        """What was fetched again goes when the last of its originals does."""
        numbers = self.history.numbers_of(identities)
        for number, originals in list(self.fetched_again.items()):
            originals -= identities
            if not originals:
                numbers.append(number)
                del self.fetched_again[number]
        self.history.remove(numbers)

    def _apply_policy(self, turn: Turn) -> str:
        history, memory, compact = self.history, self.policy.memory, self.policy.compact
        edits: list[str] = []
        for edit in history.apply_policy():
            if memory and not edits:
                self._bill(turn, memory.note_tokens)
            if compact and edit == "compact":
                self._bill(turn, compact.summary_tokens)
            edits.append(edit)
        if compact and "compact" in edits:
            self._restart(compact)
        if memory and edits:
            history.remove(self.notes)
            self._bill(turn, FETCH_TOKENS)
            self.notes = [history.add_own("text", memory.note_tokens)]
        if self.reread and (again := round(sum(history.lost.values()) * self.reread)):
            self.fetched_again[history.add_own("tool_result", again)] = set(history.lost)
        return "+".join(edits)

    def _refetch(self, turn: Turn) -> None:
        """One more pass asks for the results, unless a copy of each is still in the context."""
        history, copies = self.history, self.copies
        missing = [
            (key, tokens)
            for key, tokens in turn.refetched
            if key not in copies or copies[key] in history.taken
        ]
        if missing:
            self._bill(turn, FETCH_TOKENS)
        for key, tokens in missing:
            number = history.add_own("tool_result", tokens)
            copies[key], self.fetched_again[number] = history.originals[number].identity, {key}

    def _restart(self, rule: Compact) -> None:
        history = self.history
        self.fetched_again.clear()
        if rule.restart_tokens is not None:
            history.lost.clear()  # The size given already includes whatever is read again.
            if rule.restart_tokens > rule.summary_tokens:
                history.add_own("text", rule.restart_tokens - rule.summary_tokens)
        if rule.prefix_cached < 1:
            self.read_limit = round(history.fixed_tokens * rule.prefix_cached)

    def _bill(self, turn: Turn, output: int) -> None:
        """Add one pass of the model over the prompt as it now stands."""
        prompt, fixed = self.history.prompt, self.history.fixed
        ttl = (turn.observed or self.last_seen).ttl if self.ttl == "logged" else self.ttl
        tokens = prompt.tokens
        if ttl is None or not prompt.blocks:
            self.passes.append(Usage(tokens, output=output))
            return
        model, last = self.models[turn.model], len(prompt.blocks) - 1
        for_prefix, for_rest = ttl if isinstance(ttl, tuple) else (ttl, ttl)
        breakpoints = [(fixed - 1, for_prefix)] if fixed else []
        if turn.warm and fixed:
            self.cache.serve(model, prompt, turn.at, breakpoints)
        if for_rest and fixed <= last:
            breakpoints.append((last, for_rest))
        read, one_hour_end, end = self.cache.offsets(model, prompt, turn.at, breakpoints)
        one_hour = one_hour_end - read
        if turn.observed and not self.passes:
            read, end = self._as_observed(read, end, turn.observed)
        if self.read_limit is not None:
            read, self.read_limit = min(read, self.read_limit), None
        written = end - read
        if ttl == "1h" or one_hour > written:
            one_hour = written
        self.passes.append(_make(Usage, (tokens - end, written - one_hour, one_hour, read, output)))

    def _as_observed(self, read: int, end: int, seen: Observed) -> tuple[int, int]:
        """Correct the rules' cache read, and the end of what is cached, by what the log showed.

        Most requests need no correction, and testing for that is quicker than `min`.
        """
        if self.last_context and read > (was_cached := self.last_context - self.last_seen.uncached):
            read = was_cached if was_cached > 0 else 0
        if seen.read_at_most is not None:
            read = min(read, self._here(seen.read_at_most))
        if seen.read_at_least:
            # Nobody else can have cached what this policy has just changed.
            warm, edited_at = self._here(seen.read_at_least), self.history.first_edit
            read = max(read, warm if edited_at is None else min(warm, edited_at))
        if end > (marked := self.history.prompt.tokens - seen.uncached):
            end = marked if marked > 0 else 0
        return (read if read < end else end), end

    def _here(self, logged: int) -> int:
        """The offset that lies as far through this conversation as `logged` lay through the logged one."""
        fixed, logged_end = self.history.fixed_tokens, self.last_seen.context
        if logged <= fixed or logged_end <= fixed:
            return logged
        return fixed + round((logged - fixed) * (self.last_context - fixed) / (logged_end - fixed))
