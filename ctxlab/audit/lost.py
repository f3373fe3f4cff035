"""The calls that a replay leaves without a value which they copied from their context."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ctxlab.accounting.history import History, Taker
from ctxlab.audit.threads import Step, Thread
from ctxlab.audit.trace import Held, Use

FEWEST_TRACED, LEAST_SHARE_TRACED = 5, 0.02  # Of the calls. With less, a low figure would say nothing.


class LostValue(NamedTuple):
    use: Use
    by: Taker  # What took the newest block that held it.
    summarised: bool  # Whether a summary that nobody wrote might have kept it.


class LostCall(NamedTuple):
    request: int  # The index of the request whose reply made the call.
    tool: str
    values: tuple[LostValue, ...]


class Tally(NamedTuple):
    """Lost calls, by what could still have saved them."""

    capped: int = 0  # Nothing: the model never saw the value.
    removed: int = 0  # Notes.
    summarised: int = 0  # A summary.

    @classmethod
    def of(cls, calls: Iterable[LostCall]) -> "Tally":
        counts = [0, 0, 0]
        for call in calls:
            gone = [value.by for value in call.values if not value.summarised]
            counts[0 if "cap" in gone else 1 if gone else 2] += 1
        return cls(*counts)

    def lost(self, kept: float, notes: bool = False) -> float:
        """`kept` is the share of calls that a summary serves. With `notes`, they serve as many."""
        return self.capped + self.removed * (1 - kept * notes) + self.summarised * (1 - kept)


class Follower:
    """Looks, after each request of a replay, for the values that its reply used.

    Blocks never come back, so each holder of a value is passed over once, however long the thread.
    """

    def __init__(self, history: History) -> None:
        self.lost: list[LostCall] = []
        self._history = history
        self._holders: dict[int, list[Held]] = defaultdict(list)
        self._summarised: dict[int, int] = {}  # By value, the newest block with it that was summarised.

    def follow(self, index: int, request: Step) -> None:
        for held in request.held:
            self._holders[held.value].append(held)
        if not (self._history.taken or self._history.capped):
            return
        for call in request.calls:
            if call.uses and (values := tuple(self._missing(call.uses))):
                self.lost.append(LostCall(index, call.tool, values))

    def _missing(self, uses: Sequence[Use]) -> Iterator[LostValue]:
        history = self._history
        for use in uses:
            if not use.in_context:
                continue
            holders = self._holders[use.value]
            while holders and (by := history.what_took(holders[-1].block, holders[-1].depth)):
                block = holders.pop().block
                if by == "compact":
                    self._summarised[use.value] = max(block, self._summarised.get(use.value, block))
            if not holders:
                by = history.what_took(use.block, use.depth) or "caller"
                yield LostValue(use, by, self._summarised.get(use.value) in history.summarised)


def count_calls(threads: Iterable[Thread]) -> tuple[int, int]:
    """The calls that the logs show with their text, and how many of them copied a value from the context."""
    calls = [call for thread in threads for request in thread.requests for call in request.calls]
    return len(calls), sum(any(use.in_context for use in call.uses) for call in calls)


def why_not_traced(calls: int, traced: int) -> str:
    """The reason to give no figure for losses, or nothing."""
    if not calls:
        return "The log holds no tool calls with their text, so no losses can be traced."
    if traced < max(FEWEST_TRACED, LEAST_SHARE_TRACED * calls):
        return (
            f"Too few values to trace: {traced:,} of {calls:,} tool calls copy an id, an amount, a date, an "
            "e-mail address, a file name or a name in code from their context."
        )
    return ""
