"""A spending limit that holds because every attempt reserves its worst case first."""

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, Self

import anthropic
import httpx2

from ctxlab.sources.source import Waiting, pauses
from ctxlab.sources.wire import MESSAGES

# Redirects and refusals, which come before any work. After any other failure, such as a gateway's 502,
# the model behind it may have finished and been billed.
FREE_STATUSES = (301, 302, 307, 308, 400, 401, 402, 403, 404, 405, 409, 413, 415, 422, 429, 529)
NEVER_ARRIVED = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    httpx2.LocalProtocolError,
    httpx2.UnsupportedProtocol,
)


class BudgetExceeded(anthropic.AnthropicError):
    """The request was not sent, because it could have taken spending past the budget."""

    def __init__(self, message: str, budget: "Budget | None" = None) -> None:
        super().__init__(message)
        self.budget = budget


def cost_nothing(failure: BaseException | None) -> bool:
    """Whether a call that ended in this error is known to have been free."""
    if isinstance(failure, anthropic.APIStatusError):
        return failure.status_code in FREE_STATUSES
    if isinstance(failure, anthropic.APIError):
        return isinstance(failure.__cause__, NEVER_ARRIVED)
    # What is left of `AnthropicError` is raised before anything is sent.
    return isinstance(failure, (anthropic.AnthropicError, *NEVER_ARRIVED))


class Reservation:
    """Money set aside. Leaving its `with` charges `usd`: the worst case, until it is set to the cost."""

    def __init__(self, budget: "Budget", usd: float, caller: int) -> None:
        self.budget, self.caller = budget, caller
        self.held_usd = self.usd = self._attempt_usd = usd
        self._attempts: int | None = None  # Those that may have been billed, if `cover_attempt` sees them.
        self._stalls_at = math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        if self._attempts is not None:
            failed = self._attempts if failure else max(self._attempts - 1, 0)
            self.usd = failed * self._attempt_usd + (0.0 if failure else self.usd)
        elif cost_nothing(failure):
            self.usd = 0.0
        self.budget.settle(self)

    def cover_attempt(self, request: Any, send: Callable[[Any], Any]) -> Any:
        """Middleware for the SDK, which hides its retries. Each one must fit the budget too."""
        if not request.path.endswith(MESSAGES):
            return send(request)
        attempts = (self._attempts or 0) + 1
        self.budget.enlarge(self, attempts * self._attempt_usd)
        self._attempts = attempts
        try:
            response = send(request)
        except Exception as failure:
            self._attempts -= cost_nothing(failure)
            raise
        self._attempts -= response.status_code in FREE_STATUSES
        return response

    def expect_reading_within(self, seconds: float) -> None:
        """A stream's money comes back only if it is read, and its reader may be waiting for other calls."""
        self._stalls_at = time.monotonic() + seconds

    def is_stalled_for(self, caller: int) -> bool:
        """Whether that thread or task could wait for this for ever."""
        return self.caller == caller or time.monotonic() > self._stalls_at


class Budget:
    def __init__(self, limit_usd: float) -> None:
        is_number = isinstance(limit_usd, int | float) and not isinstance(limit_usd, bool)
        if not is_number or not 0 <= limit_usd < math.inf:
            raise ValueError(f"budget_usd must be a number of dollars, zero or more, not {limit_usd!r}.")
        self.limit_usd = limit_usd
        self.spent_usd = 0.0
        # The garbage collector can settle an abandoned stream at any moment. So the lock is re-entrant,
        # and the set is copied before a loop.
        self._held: set[Reservation] = set()
        self._lock = threading.RLock()
        self._pid = os.getpid()

    @property
    def free_usd(self) -> float:
        with self._lock:
            return max(self.limit_usd - self.spent_usd - sum(held.held_usd for held in tuple(self._held)), 0)

    def reserve(self, usd: float, caller: int) -> Waiting[Reservation]:
        """Set `usd` aside, waiting if the requests of other threads or tasks may yet hand enough back."""
        waits = pauses()
        while not (reservation := self.try_to_reserve(usd, caller)):
            yield next(waits)
        return reservation

    def is_worth_waiting_for(self, usd: float, caller: int) -> bool:
        with self._lock:
            stalled = sum(held.held_usd for held in tuple(self._held) if held.is_stalled_for(caller))
            return self.free_usd < usd <= self.limit_usd - self.spent_usd - stalled

    def try_to_reserve(self, usd: float, caller: int) -> Reservation | None:
        """None means "not yet". If waiting cannot help, it raises `BudgetExceeded`."""
        with self._lock:
            if self.is_worth_waiting_for(usd, caller):
                return None
            self._require(usd)
            reservation = Reservation(self, usd, caller)
            self._held.add(reservation)
            return reservation

    def enlarge(self, reservation: Reservation, usd: float) -> None:
        with self._lock:
            self._require(usd - reservation.held_usd)
            reservation.held_usd = max(reservation.held_usd, usd)

    def settle(self, reservation: Reservation) -> None:
        with self._lock:
            self.charge(reservation.usd)
            self._held.discard(reservation)

    def charge(self, usd: float) -> None:
        with self._lock:
            self.spent_usd += usd

    def _require(self, usd: float) -> None:
        if usd > 0 and os.getpid() != self._pid:
            raise BudgetExceeded(
                "Not sent: a forked process has only a copy of the budget, and could spend it all again. "
                "Use threads, or connect in each process with its own share."
            )
        if usd > self.free_usd:
            held = sum(held.held_usd for held in tuple(self._held))
            unfinished = f"Open streams and unfinished calls hold ${held:.4f}. " if held else ""
            raise BudgetExceeded(
                f"Not sent: this request could cost up to ${usd:.4f}, "
                f"and ${self.free_usd:.4f} of the ${self.limit_usd:g} budget is left. {unfinished}"
                "What was paid for is recorded: run again with a larger budget_usd to pay for the rest only.",
                self,
            )
