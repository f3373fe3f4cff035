"""The calls that a replay leaves without a value which they copied from their context."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from operator import attrgetter
from typing import NamedTuple

import msgspec

from ctxlab.accounting.history import History, Taker
from ctxlab.audit.bill import grouped
from ctxlab.audit.threads import Step, Thread
from ctxlab.audit.trace import Held, Use

FEWEST_TRACED, LEAST_SHARE_TRACED = 5, 0.02  # Of the calls. With less, a low figure would say nothing.
_BLOCK = attrgetter("block")


class Holders(NamedTuple):
    by_value: dict[int, list[Held]]  # In the order of their blocks.
    arrived: list[int]  # The number of blocks up to each request.


class LostValue(msgspec.Struct, frozen=True, gc=False):
    use: Use
    by: Taker  # What took the newest block that held it.
    summarised: bool  # Whether a summary that nobody wrote might have kept it.


class LostCall(msgspec.Struct, frozen=True, gc=False):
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


def holders_in(thread: Thread) -> Holders:
    every = chain.from_iterable(request.held for request in thread.requests)
    arrived = accumulate(len(request.added) for request in thread.requests)
    return Holders(grouped(every, attrgetter("value")), list(arrived))


class Follower:
    """Looks, after each request of a replay, for the values that its reply used.

    Blocks never come back, so each holder of a value is passed over once, however long the thread.
    """

    def __init__(self, history: History, requests: Sequence[Step], holders: Holders) -> None:
        self.lost: list[LostCall] = []
        self._history, self._requests, self._all = history, requests, holders
        self._known_as = list(range(holders.arrived[-1]))  # The identity of each block in the history.
        self._remaining: dict[int, list[Held]] = defaultdict(list)  # By value.
        self._arrived: dict[int, int] = defaultdict(int)
        self._summarised: dict[int, int] = {}  # By value, the newest block with it that was summarised.

    def merge(self, start: int, end: int) -> None:
        """The history has the blocks from `start` up to `end` as one, under the number of the first."""
        self._known_as[start:end] = [start] * (end - start)

    def follow(self, start: int, end: int) -> None:
        """Nothing may have left the history since the request at `start`."""
        history, known_as = self._history, self._known_as
        for index in range(start, end) if history.taken or history.capped else ():
            for call in self._requests[index].calls:
                values = [
                    LostValue(use, by, self._summarised.get(use.value) in history.summarised)
                    for use in call.uses
                    if use.in_context
                    and (by := history.what_took(known_as[use.block], use.depth))
                    and not self._prune(use.value, index)
                ]
                if values:
                    self.lost.append(LostCall(index, call.tool, tuple(values)))

    def _prune(self, value: int, index: int) -> list[Held]:
        """Drop the newest holders of a value that are gone by this request, and return the others."""
        holders, every = self._remaining[value], self._all.by_value[value]
        arrived = bisect_left(every, self._all.arrived[index], self._arrived[value], key=_BLOCK)
        holders += every[self._arrived[value] : arrived]
        self._arrived[value] = arrived
        newest, what_took = self._summarised.get(value, -1), self._history.what_took
        while holders and (by := what_took(block := self._known_as[holders[-1].block], holders[-1].depth)):
            holders.pop()
            if block > newest and by == "compact":
                self._summarised[value] = newest = block
        return holders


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
