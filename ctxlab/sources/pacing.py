"""Lets time pass in a rehearsal, which is over before a clock in the prompt would have changed.

A prompt's text cannot show whether its time is read anew for each request or kept for a conversation. So
the first reply is held until that time has changed, and the requests that follow show which it is. From
then on nothing waits: a time that the agent reads anew is moved on here, as if a minute had gone by.
"""

import json
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import httpx2

from ctxlab.accounting.content import Json
from ctxlab.accounting.conversations import Tracker, tool_names
from ctxlab.accounting.usage import Usage
from ctxlab.sources import times
from ctxlab.sources.adapters import Source
from ctxlab.sources.source import AS_PRICED, HOLDS, Ask, Reply, Waiting
from ctxlab.sources.times import Label

SAME_PROCESS_HEADER = "ctxlab-same-process"
# How many prompts of one agent are tried. The rest are taken to be those with other data in them.
_TRIES, _TRIES_OF_A_REAL_MINUTE = 5, {"tools": 2, "system": 2, "first message": 1}
_STRAGGLERS = 0.3  # Seconds more of a wait, for threads that read the clock before it changed.
_TURNS_REMEMBERED, _TIMES_REMEMBERED = 1_000, 100_000


class _Site(NamedTuple):
    """Where a time was found."""

    label: Label
    around: int  # A fingerprint of the rest of its field.
    tools: tuple[str, ...]
    system: str

    @property
    def prompt(self) -> tuple[int, tuple[str, ...]]:
        """The same for all the times in one field of one prompt, which share a wait."""
        return self.around, self.tools

    def has_same_agent(self, other: "_Site") -> bool:
        if self.label.field != other.label.field:
            return False
        if (self.label, self.tools) == (other.label, other.tools):
            return True
        words, others = set(self.system.split()), set(other.system.split())
        return 2 * len(words & others) >= max(len(words), len(others))


class _Openings(NamedTuple):
    """Conversations in a row that opened with the same time."""

    said: str = ""
    number: int = 0
    moved_by: int = 0


@dataclass
class _Clock:
    """A place in a prompt that has held the current time, and what is known of how the agent fills it."""

    site: _Site
    first: str  # What it said then.
    seen_at: float  # On this process's clock.
    is_local: bool  # Or UTC. Most clocks are, and few of the fixed times that look current.
    is_settled: bool = False  # A conversation has gone on after a wait, so no more are needed.
    is_read_each_turn: bool = False
    is_kept_after_tools: bool = False
    sharing: int = 0  # How many conversations opened with the first reading, as those of one task do.
    latest: _Openings = field(default_factory=_Openings)
    goes_on: bool = False  # Some conversation has had a second turn.
    waited_at: set[object] = field(default_factory=set)  # Kinds of turn.
    changes_at: float = 0  # On the monotonic clock.


@dataclass
class _Reading:
    clock: _Clock
    said: str
    around: int
    moved_by: int  # Minutes.
    was_held: bool = False


class Paced:
    """Wraps the simulator. It looks at the tools, the system prompt and the first message."""

    name = "simulated"

    def __init__(self, simulator: Source) -> None:
        self._simulator = simulator
        # Moves this process's clock on by some seconds, which spares its own agents a wait for the minute.
        self.skip: Callable[[float], None] | None = None
        self._skipped, self._has_overlapped = 0.0, False
        self._tried: list[_Clock] = []
        # Each time is judged once, or a timetable would have a new current one after each wait.
        self._judged: dict[int, _Clock | None] = {}
        self._turns = Tracker[dict[Label, _Reading]](_TURNS_REMEMBERED)
        self._minutes = count(10)  # Past the times that the real clock will show.
        self._lock = threading.Lock()

    def answer(self, ask: Ask) -> Waiting[Any]:
        fields = _fields(ask.body) if ask.is_query and ask.path.endswith("/messages") else {}
        found = {label: match[0] for name in fields for label, match in times.times_in(name, fields[name])}
        if not found:
            return (yield from self._simulator.answer(ask))
        skip = self.skip if SAME_PROCESS_HEADER in ask.http.headers else None
        around, readings = cache(lambda name: hash(times.timeless(fields[name]))), {}
        agent = tool_names(ask.body), fields.get("system", "")
        with self._lock:
            self._has_overlapped |= any(each.changes_at > time.monotonic() for each in self._tried)
            place = self._turns.find(ask.body)
            for label, said in found.items():
                if earlier := (place.parent or {}).get(label):
                    readings[label] = self._going_on(earlier, said, around(label.field), ask.body)
                elif clock := self._clock_at(_Site(label, around(label.field), *agent), said, bool(skip)):
                    readings[label] = _Reading(clock, said, around(label.field), self._opening(clock, said))
        if any(reading.moved_by for reading in readings.values()):
            ask = _moved_on(ask, fields, readings)
        reply = yield from self._simulator.answer(ask)
        if isinstance(reply, Reply) and reply.status == 200:
            with self._lock:
                self._turns.add(place, reply.body["content"], readings)
                if Usage.from_api(reply.body["usage"]).cached:
                    self._hold(readings.values(), (place.parent is None, reply.body["stop_reason"]), skip)
            waiting = _until_changed([each.clock for each in readings.values()])
            if HOLDS in ask.http.extensions:
                ask.http.extensions[HOLDS].append(waiting)
            else:
                yield from waiting
        return reply

    def _now(self, can_skip: bool) -> float:
        return time.time() - (0 if can_skip else self._skipped)

    def _clock_at(self, site: _Site, said: str, can_skip: bool) -> _Clock | None:
        """None for a time that cannot be a clock's."""
        if (key := hash((site.label, site.prompt, said))) not in self._judged:
            if len(self._judged) > _TIMES_REMEMBERED:
                self._judged.clear()
            is_current = times.until_it_changes(said, self._now(can_skip)) is not None
            self._judged[key] = self._new_or_known(site, said, can_skip) if is_current else None
        return self._judged[key]

    def _new_or_known(self, site: _Site, said: str, can_skip: bool) -> _Clock:
        new = _Clock(site, said, time.time(), times.is_local_or_utc(said, self._now(can_skip)))
        similar = [c for c in self._tried if c.is_local == new.is_local and c.site.has_same_agent(site)]
        for clock in similar:
            if (clock.site.label, clock.site.prompt) == (site.label, site.prompt):
                return clock
        is_slow = times.is_in_minutes(said) and not can_skip
        tries = _TRIES_OF_A_REAL_MINUTE[site.label.field] if is_slow else _TRIES
        if len({each.site.prompt for each in similar} - {site.prompt}) >= tries:
            return max(reversed(similar), key=lambda each: each.site.label == site.label)
        self._tried.append(new)
        return new

    def _opening(self, clock: _Clock, said: str) -> int:
        """The minutes to add: conversations start at different times, unless they share one reading."""
        clock.sharing += said == clock.first
        has_run_on = times.runs_on(clock.first, said, time.time() - clock.seen_at)
        # Conversations that overlap cannot show which of them share a reading, so none is taken to.
        if clock.is_read_each_turn or (has_run_on and self._has_overlapped):
            return next(self._minutes)
        _, number, moved_by = clock.latest if said == clock.latest.said else _Openings()
        if has_run_on and number and number % clock.sharing == 0:
            moved_by = next(self._minutes)
        clock.latest = _Openings(said, number + 1, moved_by)
        return moved_by

    def _going_on(self, earlier: _Reading, said: str, around: int, request: Json) -> _Reading:
        clock, after_tools = earlier.clock, _ends_in_a_tool_result(request)
        clock.goes_on = True
        clock.is_read_each_turn |= said != earlier.said and around == earlier.around
        if after_tools and (earlier.was_held or said != earlier.said):
            clock.is_kept_after_tools = said == earlier.said
        clock.is_settled |= earlier.was_held or clock.is_read_each_turn
        is_read_anew = clock.is_read_each_turn and not (after_tools and clock.is_kept_after_tools)
        return _Reading(clock, said, around, next(self._minutes) if is_read_anew else earlier.moved_by)

    def _hold(
        self, readings: Collection[_Reading], turn: object, skip: Callable[[float], None] | None
    ) -> None:
        """A wait shows nothing if the conversation ends there, so each kind of turn may have one."""
        for reading, clock in ((each, each.clock) for each in readings):
            if (wait := times.until_it_changes(reading.said, self._now(bool(skip)))) is None:
                continue
            if not clock.is_settled and (clock.goes_on, turn) not in clock.waited_at:
                clock.waited_at.add((clock.goes_on, turn))
                if skip and wait > 1 + times.MARGIN:
                    skip(wait)
                    self._skipped, wait = self._skipped + wait, 0
                clock.changes_at = time.monotonic() + wait + _STRAGGLERS
            reading.was_held = time.monotonic() + wait < clock.changes_at


def _until_changed(clocks: Collection[_Clock]) -> Waiting[None]:
    if (seconds := max((each.changes_at for each in clocks), default=0) - time.monotonic()) > 0:
        yield seconds
        for each in clocks:
            each.changes_at = 0  # freezegun stops the monotonic clock too.


def _fields(body: Json) -> dict[str, str]:
    """As JSON. Nothing, for a request that the simulator will refuse."""
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        return {}
    fields = {"tools": body.get("tools"), "system": body.get("system"), "first message": messages[0]}
    return {name: json.dumps(value, ensure_ascii=False) for name, value in fields.items() if value}


def _ends_in_a_tool_result(request: Json) -> bool:
    match request["messages"][-1].get("content"):
        case [{"type": "tool_result"}, *_]:
            return True
    return False


def _moved_on(ask: Ask, fields: dict[str, str], readings: dict[Label, _Reading]) -> Ask:
    def moved(name: str) -> Any:
        text = fields[name]
        for label, found in reversed(list(times.times_in(name, text))):
            if reading := readings.get(label):
                text = text[: found.start()] + times.later(found[0], reading.moved_by) + text[found.end() :]
        return json.loads(text)

    body = ask.body | {name: moved(name) for name in fields}
    body["messages"] = [body.pop("first message"), *body["messages"][1:]]
    content = ask.http.extensions[AS_PRICED] = json.dumps(body).encode()
    moved_request = httpx2.Request(
        "POST", ask.http.url, headers=ask.http.headers, content=content, extensions=ask.http.extensions
    )
    return Ask(moved_request, ask.caller)
