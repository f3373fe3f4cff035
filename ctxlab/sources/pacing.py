"""Lets time pass in a rehearsal, which is over before a clock in the prompt would have changed.

A prompt's text cannot show whether its time is read anew for each request or kept for a conversation. So
the first reply is held until that time has changed, and the requests that follow show which it is. From
then on nothing waits: a time that the agent reads anew is moved on here, as if a minute had gone by.
"""

import json
import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import httpx2

from ctxlab.accounting.content import Json
from ctxlab.accounting.conversations import Tracker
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
_CONTEXT = 20  # The characters before a time, by which it is known again.
# Waits for a real minute, in each field. One in ten fixed times, as in a day's tickets, looks current.
_MOST_WAITS = {"tools": 2, "system": 2, "first message": 1}
_TURNS_REMEMBERED = 1_000

type _Label = tuple[str, str]  # The field that a time is in, and the text before it.


@dataclass
class _Clock:
    """A place in the prompt that has held the current time."""

    first: str  # What it said then.
    seen_at: float  # On this process's clock.
    changes_at: float  # On the monotonic clock.
    is_read_each_turn: bool = False

    def has_run_on_to(self, said: str) -> bool:
        """Otherwise it is another fixed time in the same place, such as another shop's opening hour."""
        later_by = (_seconds(said) - _seconds(self.first)) % _HALF_A_DAY
        return 0 < later_by <= time.time() - self.seen_at + 60 + _OLDEST_SECONDS


class _Reading(NamedTuple):
    said: str
    around: int  # A fingerprint of the rest of its field.
    moved_by: int  # Minutes.


class Paced:
    """Wraps the simulator. It looks at the tools, the system prompt and the first message."""

    name = "simulated"

    def __init__(self, simulator: Source) -> None:
        self._simulator = simulator
        # Moves this process's clock on by some seconds, which spares its own agents a wait for the minute.
        self.skip: Callable[[float], None] | None = None
        self._skipped, self._waits_left = 0.0, Counter(_MOST_WAITS)
        self._clocks: dict[_Label, _Clock] = {}
        self._turns = Tracker[dict[_Label, _Reading]](_TURNS_REMEMBERED)
        self._minutes, self._lock = count(1), threading.Lock()

    def answer(self, ask: Ask) -> Waiting[Any]:
        fields = _fields(ask.body) if ask.is_query and ask.path.endswith("/messages") else {}
        with self._lock:
            times = self._watched_times(fields, SAME_PROCESS_HEADER in ask.http.headers)
            place = self._turns.find(ask.body) if times else None
            earlier = (place and place.parent) or {}
            readings = {
                label: self._reading(label, said, fields[label[0]], earlier.get(label))
                for label, said in times.items()
            }
        if any(reading.moved_by for reading in readings.values()):
            ask = _moved_on(ask, fields, readings)
        reply = yield from self._simulator.answer(ask)
        if place and isinstance(reply, Reply) and reply.status == 200:
            with self._lock:
                self._turns.add(place, reply.body["content"], readings)
            yield max(0, *(self._clocks[label].changes_at - time.monotonic() for label in times))
            for label in times:
                self._clocks[label].changes_at = 0  # freezegun stops the monotonic clock too.
        return reply

    def _watched_times(self, fields: dict[str, str], can_skip: bool) -> dict[_Label, str]:
        times: dict[_Label, str] = {}
        for name, text in fields.items():
            for found in TIME.finditer(text):
                times.setdefault(_label(name, found), found[0])
        seen_at = time.time()
        now = seen_at - (0 if can_skip else self._skipped)
        new = {
            label: _until_it_changes(said, now) for label, said in times.items() if label not in self._clocks
        }
        waits = {label: wait for label, wait in new.items() if wait is not None}
        if for_the_minute := {label: wait for label, wait in waits.items() if wait > 1 + _MARGIN}:
            if can_skip and self.skip:
                self.skip(seconds := max(for_the_minute.values()))
                self._skipped, waits = self._skipped + seconds, dict.fromkeys(waits, 0)
            else:
                waits |= {label: 0 for label in for_the_minute if self._waits_left[label[0]] <= 0}
                self._waits_left.subtract({field for field, _ in for_the_minute})
        for label, wait in waits.items():
            self._clocks[label] = _Clock(times[label], seen_at, time.monotonic() + wait)
        return {label: said for label, said in times.items() if label in self._clocks}

    def _reading(self, label: _Label, said: str, field: str, earlier: _Reading | None) -> _Reading:
        clock, around = self._clocks[label], hash(_TURNS_OVER.sub("", field))
        if earlier is None:  # Conversations start at different times, unless the clock was read only once.
            return _Reading(said, around, next(self._minutes) if clock.has_run_on_to(said) else 0)
        clock.is_read_each_turn |= said != earlier.said and around == earlier.around
        return _Reading(said, around, next(self._minutes) if clock.is_read_each_turn else earlier.moved_by)


def _fields(body: Json) -> dict[str, str]:
    """As JSON. Nothing, for a request that the simulator will refuse."""
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        return {}
    fields = {"tools": body.get("tools"), "system": body.get("system"), "first message": messages[0]}
    return {name: json.dumps(value, ensure_ascii=False) for name, value in fields.items() if value}


def _label(name: str, found: re.Match[str]) -> _Label:
    before = found.string[max(found.start() - _CONTEXT, 0) : found.start()]
    return name, re.sub("[0-9]", "0", before.rpartition('"')[2])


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


def _later(said: str, minutes: int) -> str:
    if ":" not in said:
        return str(int(said) + 60 * minutes)
    hours, rest = said.split(":", 1)
    hour, minute = divmod(int(hours) * 60 + int(rest[:2]) + minutes, 60)
    return f"{hour % 24:0{len(hours)}}:{minute:02}{rest[2:]}"


def _moved_on(ask: Ask, fields: dict[str, str], readings: dict[_Label, _Reading]) -> Ask:
    def moved(name: str) -> Any:
        def later(found: re.Match[str]) -> str:
            reading = readings.get(_label(name, found))
            return _later(found[0], reading.moved_by) if reading and reading.said == found[0] else found[0]

        return json.loads(TIME.sub(later, fields[name]))

    body = ask.body | {name: moved(name) for name in fields}
    body["messages"] = [body.pop("first message"), *body["messages"][1:]]
    content = ask.http.extensions[AS_PRICED] = json.dumps(body).encode()
    return Ask(httpx2.Request("POST", ask.http.url, headers=ask.http.headers, content=content), ask.caller)
