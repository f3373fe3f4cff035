"""A conversation that grows under a policy: the one place that decides which blocks go."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec import structs

from ctxlab.accounting.policies import ClearToolResults, Policy
from ctxlab.accounting.prompt import Block, Prompt

type Edit = Literal["clear", "compact", "truncate"]
type Taker = Edit | Literal["cap", "clear_thinking", "caller"]

# The API does not publish its placeholder, so its size is assumed.
PLACEHOLDER_TOKENS = 20
# In Anthropic's published runs a one-line result was neither cleared nor counted towards `keep`.
# Where the line lies is not published either.
TINY_TOKENS = 50


class _ToolUse(NamedTuple):
    """A result, and the placeholders that clearing it would put in, by block number."""

    result: int
    placeholders: dict[int, Block]
    frees: int


class History:
    """Blocks are numbered as they are added. `numbers[i]` is the number of `prompt.blocks[i]`.

    An edit costs time in proportion to the blocks after the first one it changes.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.prompt = Prompt()
        self.numbers: list[int] = []
        self.originals: list[Block] = []
        self.fixed = 0  # How many blocks of tools and system prompt come first. No policy touches them.
        self.first_edit: int | None = None  # The token offset of the earliest edit in the latest turn.
        # Tokens of tool output that the policy took away in the latest turn, by the result's identity.
        self.lost: defaultdict[Hashable, int] = defaultdict(int)
        self.cleared_tool_uses = self.cleared_tool_tokens = 0
        self.cleared_thinking_turns = self.cleared_thinking_tokens = 0
        # By the identity that a block arrived with: what took it away, and the share of it that a cap left.
        self.taken: dict[Hashable, Taker] = {}
        self.capped: dict[Hashable, float] = {}
        self.summarised: set[Hashable] = set()  # The blocks that the policy's summary stands for.
        self._summary: int | None = None
        self._turn_starts: list[int] = []
        self._own: set[int] = set()
        self._thinking: deque[list[int]] = deque()
        self._unanswered: defaultdict[str, deque[int]] = defaultdict(deque)
        self._recent: deque[_ToolUse] = deque()
        self._old: list[_ToolUse] = []
        self._spared: set[int] = set()  # Results that clearing passes over: excluded or tiny.
        self._clearable = 0

    @property
    def fixed_tokens(self) -> int:
        return self.prompt.ends[self.fixed - 1] if self.fixed else 0

    def what_took(self, identity: Hashable, depth: float = 0.0) -> Taker | None:
        """None if the block is still there, as far in as `depth`: the share of it that a cap must leave."""
        return "cap" if depth > self.capped.get(identity, 1.0) else self.taken.get(identity)

    def add_turn(self, blocks: Iterable[Block]) -> None:
        """Add what is new since the last request: the model's reply, and what came back to it."""
        self.first_edit = None
        self.lost.clear()
        first, added = len(self.originals), list(blocks)
        self._turn_starts.append(first)
        self.originals += added
        policy = self.policy
        if policy.cap or policy.clear or policy.clear_thinking or self.fixed == len(self.numbers):
            self._look_through(added, first)
        self.numbers += range(first, len(self.originals))
        self.prompt.extend(added)

    def _look_through(self, added: list[Block], first: int) -> None:
        """Cap the new results in place, and note what the prefix holds and what may be cleared later."""
        thinking, cap, clear = [], self.policy.cap, self.policy.clear
        for index, block in enumerate(added):
            if block.kind == "tool_result":
                if cap and (left := cap.leaves(block)) < block.tokens:
                    self.lost[block.identity] += block.tokens - left
                    self.capped[block.identity] = left / block.tokens
                    added[index] = structs.replace(block, identity=("capped", block.identity), tokens=left)
                if clear:
                    self._track_result(first + index, added[index], clear)
            elif block.kind == "tool_use" and clear:
                self._unanswered[block.tool].append(first + index)
            elif block.kind == "thinking":
                thinking.append(first + index)
            elif block.kind in ("hidden", "tools", "system") and self.fixed == len(self.numbers) + index:
                self.fixed += 1
        if thinking:
            self._thinking.append(thinking)

    def add_own(self, kind: str, tokens: int) -> int:
        """Append something the policy gave rise to (a summary, notes, output read again), and number it."""
        number = len(self.originals)
        block = Block(kind, ("policy", number), tokens)
        self.originals.append(block)
        self._own.add(number)
        self.numbers.append(number)
        self.prompt.extend([block])
        if kind == "tool_result" and self.policy.clear:
            self._track_result(number, block, self.policy.clear)
        return number

    def _track_result(self, number: int, block: Block, rule: ClearToolResults) -> None:
        waiting = self._unanswered[block.tool]
        call = waiting.popleft() if waiting else None
        parts, tokens = {number: block}, block.tokens
        if call is not None and rule.clears_input_of(block.tool):
            parts[call] = self.originals[call]
            tokens += parts[call].tokens
        if block.tool in rule.exclude_tools or tokens <= TINY_TOKENS:
            self._spared.add(number)
            return
        placeholders, frees = {}, tokens
        for key, part in parts.items():
            left = min(part.tokens, PLACEHOLDER_TOKENS)
            placeholders[key] = structs.replace(part, identity=("cleared", part.identity), tokens=left)
            frees -= left
        self._recent.append(_ToolUse(number, placeholders, frees))
        if len(self._recent) > rule.keep:
            self._old.append(self._recent.popleft())
            self._clearable += self._old[-1].frees

    def apply_policy(self, *, compact: bool = True) -> Iterator[Edit]:
        """Make the edits that are now due, in the policy's order. Each is named just before it is made.

        That is the moment to write notes, or to pay for a summary. Nothing happens unless this is iterated.
        """
        policy = self.policy
        if policy.clear_thinking:
            self._clear_thinking(policy.clear_thinking.keep)
        if policy.clear and self._clearing_due(policy.clear):
            yield "clear"
            self._clear_tool_results()
        if compact and policy.compact and self.prompt.tokens > policy.compact.trigger:
            yield "compact"
            self._compact(policy.compact.summary_tokens)
        if (rule := policy.truncate) and self.prompt.tokens > max(
            rule.trigger, self.fixed_tokens + rule.keep_tokens
        ):
            yield "truncate"
            self._truncate(rule.keep_tokens)

    def _clear_thinking(self, keep: int) -> None:
        while len(self._thinking) > keep:
            if freed := self.remove(self._thinking.popleft(), "clear_thinking"):
                self.cleared_thinking_tokens += freed
                self.cleared_thinking_turns += 1

    def _clearing_due(self, rule: ClearToolResults) -> bool:
        if self._clearable < max(rule.clear_at_least, 1):
            return False
        uses = len(self._old) + len(self._recent) + len(self._spared)
        return (uses if rule.trigger_unit == "tool_uses" else self.prompt.tokens) > rule.trigger

    def _clear_tool_results(self) -> None:
        old, self._old, self._clearable = self._old, [], 0
        placeholders = {number: block for use in old for number, block in use.placeholders.items()}
        self.cleared_tool_uses += len(old)
        self.cleared_tool_tokens += self._edit(placeholders, "clear")

    def _compact(self, summary_tokens: int) -> None:
        present = {self.originals[number].identity for number in self.numbers[self.fixed :]}
        self.summarised |= present.difference(self.taken)
        self.remove(self.numbers[self.fixed :], "compact")
        self._summary = self.add_own("compaction", summary_tokens)

    def _truncate(self, keep_tokens: int) -> None:
        # Cutting only between turns keeps each tool call with its result.
        last_to_go = bisect_left(self.prompt.ends, self.prompt.tokens - keep_tokens)
        turn = min(bisect_left(self._turn_starts, self.numbers[last_to_go] + 1), len(self._turn_starts) - 1)
        self.remove(self.numbers[self.fixed : bisect_left(self.numbers, self._turn_starts[turn])], "truncate")

    def drop_conversation(self) -> None:
        self.remove(self.numbers[self.fixed :])

    def numbers_of(self, identities: Collection[Hashable]) -> list[int]:
        return [number for number in self.numbers if self.originals[number].identity in identities]

    def remove(self, numbers: Iterable[int], by: Taker = "caller") -> int:
        """Take blocks out, and return the tokens freed."""
        gone = dict.fromkeys(numbers)
        if self.policy.clear and any(self.originals[number].kind == "tool_result" for number in gone):
            self._spared.difference_update(gone)
            self._recent = deque(use for use in self._recent if use.result not in gone)
            self._old = [use for use in self._old if use.result not in gone]
            self._clearable = sum(use.frees for use in self._old)
        if self._summary in gone and by != "compact":
            self.summarised.clear()
        return self._edit(gone, by)

    def _edit(self, changes: Mapping[int, Block | None], by: Taker) -> int:
        start = bisect_left(self.numbers, min(changes, default=len(self.originals)))
        while start < len(self.numbers) and self.numbers[start] not in changes:
            start += 1
        if start == len(self.numbers):
            return 0
        before, tail = self.prompt.tokens, zip(self.numbers[start:], self.prompt.blocks[start:], strict=True)
        if start < self.fixed:
            self.fixed -= sum(number in changes for number in self.numbers[start : self.fixed])
        self.prompt.truncate(start)
        del self.numbers[start:]
        if self.first_edit is None or self.prompt.tokens < self.first_edit:
            self.first_edit = self.prompt.tokens
        kept = []
        for number, block in tail:
            now = changes.get(number, block)
            if now is not None:
                self.numbers.append(number)
                kept.append(now)
            if now is not block:
                identity = self.originals[number].identity
                self.taken.setdefault(identity, by)
                if block.kind == "tool_result" and number not in self._own:
                    self.lost[identity] += block.tokens - (now.tokens if now else 0)
        self.prompt.extend(kept)
        return before - self.prompt.tokens


def edited(turns: Iterable[Iterable[Block]], policy: Policy) -> History:
    """What is left of a whole conversation after every edit but compaction, which needs a model.

    The server keeps no state, so the edits of earlier requests are worked out again, turn by turn.
    The result changes only when a new edit fires, which is what lets the cache survive in between.
    """
    history = History(policy)
    for blocks in turns:
        history.add_turn(blocks)
        list(history.apply_policy(compact=False))
    return history
