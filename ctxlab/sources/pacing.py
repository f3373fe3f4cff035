"""Lets time pass in a rehearsal, which is over before a clock in the prompt would have changed.

A prompt's text cannot show whether its time is read anew for each request or kept for a conversation. So
the first reply is held until that time has changed, and the requests that follow show which it is. From
then on nothing waits: a time that the agent reads anew is moved on here, as if a minute had gone by.
"""

import json
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import httpx2

from ctxlab.accounting.content import Json
from ctxlab.accounting.conversations import Tracker, tool_names
from ctxlab.accounting.usage import Usage
from ctxlab.sources.adapters import Source
from ctxlab.sources.source import AS_PRICED, Ask, Reply, Waiting

SAME_PROCESS_HEADER = "ctxlab-same-process"
# 9:41 or 09:41:07, with any fraction and offset; or seconds since 1970. A digit comes first, for speed.
TIME = re.compile(
    r"[0-9](?<![0-9]{2})(?:[0-9]?:[0-5][0-9](?::[0-5][0-9](?:\.[0-9]+)?)?(?:[+-][0-9]{2}:[0-9]{2})?"
    r"|[0-9]{9})(?![0-9])"
)
_TURNS_OVER = re.compile(r"[0-9]+|[AaPp]\.?[Mm]\b")  # What may change along with a time.
_ZONE_SECONDS = 900  # Time zones differ by whole quarters of an hour.
_HALF_A_DAY = 43_200
_OLDEST_SECONDS = 30  # From reading the clock to sending the request.
_MARGIN = 0.02  # Seconds. Some ways of reading the clock lag a little.
_SHORT_WAIT = 1 + _MARGIN
_CONTEXT = 20  # The characters before a time, by which it is known again.
_ZEROS = str.maketrans("123456789", "0" * 9)
_TURNS_REMEMBERED, _TIMES_REMEMBERED = 1_000, 100_000

type _Agent = tuple[str, ...]  # Its model and the names of its tools.


class _Label(NamedTuple):
    """A place in the prompt."""

    field: str
    before: str
    number: int  # Among those with the same text before them.


@dataclass
class _Clock:
    """A place in an agent's prompt that has held the current time."""

    first: str  # What it said then.
    seen_at: float  # On this process's clock.
    is_settled: bool = False  # A conversation has gone on after a wait, so no more are needed.
    is_read_each_turn: bool = False
    goes_on: bool = False  # Some conversation has had a second turn.
    waited_at: set[object] = field(default_factory=set)  # Kinds of turn.
    changes_at: float = 0  # On the monotonic clock.

    def has_run_on_to(self, said: str) -> bool:
        """Otherwise it is another fixed time in the same place, such as another shop's opening hour."""
        later_by = (_seconds(said) - _seconds(self.first)) % _HALF_A_DAY
        return 0 < later_by <= time.time() - self.seen_at + 60 + _OLDEST_SECONDS


@dataclass
class _Reading:
    clock: _Clock
    said: str
    around: int  # A fingerprint of the rest of its field.
    moved_by: int  # Minutes.
    was_held: bool = False


class Paced:
    """Wraps the simulator. It looks at the tools, the system prompt and the first message."""

    name = "simulated"

    def __init__(self, simulator: Source) -> None:
        self._simulator = simulator
        # Moves this process's clock on by some seconds, which spares its own agents a wait for the minute.
        self.skip: Callable[[float], None] | None = None
        self._skipped = 0.0
        self._clocks: dict[tuple[_Agent, _Label], _Clock] = {}
        self._not_current: set[int] = set()  # Or a timetable would have a new current time after each wait.
        self._waited_for_data: set[_Agent] = set()
        self._turns = Tracker[dict[_Label, _Reading]](_TURNS_REMEMBERED)
        self._minutes, self._lock = count(1), threading.Lock()

    def answer(self, ask: Ask) -> Waiting[Any]:
        fields = _fields(ask.body) if ask.is_query and ask.path.endswith("/messages") else {}
        times = {label: found[0] for name in fields for label, found in _times(name, fields[name])}
        if not times:
            return (yield from self._simulator.answer(ask))
        skip = self.skip if SAME_PROCESS_HEADER in ask.http.headers else None
        agent, readings = (str(ask.body.get("model")), *tool_names(ask.body)), {}
        around = cache(lambda name: hash(_TURNS_OVER.sub("", fields[name])))
        with self._lock:
            place = self._turns.find(ask.body)
            for label, said in times.items():
                earlier = (place.parent or {}).get(label)
                if clock := earlier.clock if earlier else self._clock_at(agent, label, said, bool(skip)):
                    readings[label] = self._reading(clock, said, around(label.field), earlier)
        if any(reading.moved_by for reading in readings.values()):
            ask = _moved_on(ask, fields, readings)
        reply = yield from self._simulator.answer(ask)
        if isinstance(reply, Reply) and reply.status == 200:
            with self._lock:
                self._turns.add(place, reply.body["content"], readings)
            if readings and Usage.from_api(reply.body["usage"]).cached:
                turn = place.parent is None, reply.body["stop_reason"]
                yield from self._hold(readings.values(), turn, skip)
        return reply

    def _now(self, can_skip: bool) -> float:
        return time.time() - (0 if can_skip else self._skipped)

    def _clock_at(self, agent: _Agent, label: _Label, said: str, can_skip: bool) -> _Clock | None:
        """None for a time that cannot be a clock's."""
        if (agent, label) in self._clocks or (seen := hash((agent, label, said))) in self._not_current:
            return self._clocks.get((agent, label))
        now = self._now(can_skip)
        if (wait := _until_it_changes(said, now)) is None:
            if len(self._not_current) > _TIMES_REMEMBERED:
                self._not_current.clear()
            self._not_current.add(seen)
            return None
        clock = self._clocks[agent, label] = _Clock(said, time.time())
        # One in fifteen times in a day's tickets is right for some zone, and each would cost a real minute.
        may_be_data = label.field == "first message" or label.number > 0
        if may_be_data and wait > _SHORT_WAIT and not can_skip and not _is_local_or_utc(said, now):
            clock.is_settled = agent in self._waited_for_data
            self._waited_for_data.add(agent)
        return clock

    def _reading(self, clock: _Clock, said: str, around: int, earlier: _Reading | None) -> _Reading:
        if earlier is None:  # Conversations start at different times, unless the clock was read only once.
            return _Reading(clock, said, around, next(self._minutes) if clock.has_run_on_to(said) else 0)
        clock.goes_on = True
        clock.is_read_each_turn |= said != earlier.said and around == earlier.around
        clock.is_settled |= earlier.was_held or clock.is_read_each_turn
        moved_by = next(self._minutes) if clock.is_read_each_turn else earlier.moved_by
        return _Reading(clock, said, around, moved_by)

    def _hold(
        self, readings: Collection[_Reading], turn: object, skip: Callable[[float], None] | None
    ) -> Waiting[None]:
        """A wait shows nothing if the conversation ends there, so each kind of turn may have one."""
        with self._lock:
            for reading, clock in ((each, each.clock) for each in readings):
                if clock.is_settled or (clock.goes_on, turn) in clock.waited_at:
                    reading.was_held = clock.changes_at > time.monotonic()
                    continue
                if (wait := _until_it_changes(reading.said, self._now(bool(skip)))) is None:
                    continue
                clock.waited_at.add((clock.goes_on, turn))
                reading.was_held = True
                if skip and wait > _SHORT_WAIT:
                    skip(wait)
                    self._skipped += wait
                else:
                    clock.changes_at = time.monotonic() + wait
        yield max(0, *(each.clock.changes_at - time.monotonic() for each in readings))
        for each in readings:
            each.clock.changes_at = 0  # freezegun stops the monotonic clock too.


def _fields(body: Json) -> dict[str, str]:
    """As JSON. Nothing, for a request that the simulator will refuse."""
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        return {}
    fields = {"tools": body.get("tools"), "system": body.get("system"), "first message": messages[0]}
    return {name: json.dumps(value, ensure_ascii=False) for name, value in fields.items() if value}


def _times(name: str, text: str) -> Iterator[tuple[_Label, re.Match[str]]]:
    numbers = defaultdict[str, Iterator[int]](count)
    for found in TIME.finditer(text):
        before = text[max(found.start() - _CONTEXT, 0) : found.start()].rpartition('"')[2].translate(_ZEROS)
        yield _Label(name, before, next(numbers[before])), found


def _on_the_dial(said: str) -> list[int]:
    return [int(part) for part in re.split("[.+-]", said)[0].split(":")]


def _seconds(said: str) -> int:
    """Since midnight, or since 1970."""
    if ":" not in said:
        return int(said)
    hours, minutes, *seconds = _on_the_dial(said)
    return 3_600 * hours + 60 * minutes + sum(seconds)


def _until_it_changes(said: str, now: float) -> float | None:
    """In seconds. None if it is not the current time in any zone."""
    if ":" in said:
        age, unit = (now - _seconds(said)) % _ZONE_SECONDS, 60 if len(_on_the_dial(said)) == 2 else 1
    else:
        age, unit = now - int(said), 1
    return max(unit - age, 0) + _MARGIN if 0 <= age < unit + _OLDEST_SECONDS else None


def _is_local_or_utc(said: str, now: float) -> bool:
    offsets = 0, time.localtime(now).tm_gmtoff
    return any((now + offset - _seconds(said)) % _HALF_A_DAY < 60 + _OLDEST_SECONDS for offset in offsets)


def _later(said: str, minutes: int) -> str:
    if ":" not in said:
        return str(int(said) + 60 * minutes)
    hours, rest = said.split(":", 1)
    hour, minute = divmod(int(hours) * 60 + int(rest[:2]) + minutes, 60)
    return f"{hour % 24:0{len(hours)}}:{minute:02}{rest[2:]}"


def _moved_on(ask: Ask, fields: dict[str, str], readings: dict[_Label, _Reading]) -> Ask:
    def moved(name: str) -> Any:
        text = fields[name]
        for label, found in reversed(list(_times(name, text))):
            if reading := readings.get(label):
                text = text[: found.start()] + _later(found[0], reading.moved_by) + text[found.end() :]
        return json.loads(text)

    body = ask.body | {name: moved(name) for name in fields}
    body["messages"] = [body.pop("first message"), *body["messages"][1:]]
    content = ask.http.extensions[AS_PRICED] = json.dumps(body).encode()
    return Ask(httpx2.Request("POST", ask.http.url, headers=ask.http.headers, content=content), ask.caller)
