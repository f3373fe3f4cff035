"""Times of day as prompts write them: finding them, comparing them with the clock, and moving them on."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

TIME = re.compile(
    r"""
    [0-9] (?<![0-9]{2})  # A digit comes first, for speed.
    (?: [0-9]? [:h] [0-5][0-9] (?: :[0-5][0-9] (?:\.[0-9]+)? )? (?: [+-][0-9]{2}:[0-9]{2} )?
      | [0-9]{9}  # Seconds since 1970.
      | (?: (?<= 20[0-9]{6} [-_T\ ] . ) | (?<= 20..-..-.. [-_T\ ] . ) )  # After a date, as in a file's name.
        [0-9] [-.]? [0-5][0-9] (?: [-.]? [0-5][0-9] )?
    ) (?![0-9])
    """,
    re.VERBOSE,
)
_DIAL = re.compile(r"([0-9]{1,2})[-:h.]?([0-9]{2})(?:(?::|[-.]?(?=..$))([0-9]{2}))?")
_TURNS_OVER = re.compile(r"[0-9]+|[AaPp]\.?[Mm]\b")  # What may change along with a time.
_ZONE_SECONDS = 900  # Time zones differ by whole quarters of an hour.
_HALF_A_DAY = 43_200
_OLDEST_SECONDS = 30  # From reading the clock to sending the request.
MARGIN = 0.02  # Seconds. Some ways of reading the clock lag a little.
_CONTEXT = 20  # The characters before a time, by which it is known again.
_ZEROS = str.maketrans("123456789", "0" * 9)


class Label(NamedTuple):
    """A place in the prompt."""

    field: str
    before: str
    number: int  # Among those with the same text before them.


def times_in(field: str, text: str) -> Iterator[tuple[Label, re.Match[str]]]:
    """`text` is JSON."""
    numbers = defaultdict[str, Iterator[int]](count)
    for found in TIME.finditer(text):
        before = text[max(found.start() - _CONTEXT, 0) : found.start()].rpartition('"')[2].translate(_ZEROS)
        yield Label(field, before, next(numbers[before])), found


def timeless(text: str) -> str:
    return _TURNS_OVER.sub("", text)


def until_it_changes(said: str, now: float) -> float | None:
    """In seconds. None if it is not the current time in any zone."""
    age = (now - _seconds(said)) % _ZONE_SECONDS if _dial(said) else now - int(said)
    unit = 60 if is_in_minutes(said) else 1
    return max(unit - age, 0) + MARGIN if 0 <= age < unit + _OLDEST_SECONDS else None


def is_in_minutes(said: str) -> bool:
    return bool((dial := _dial(said)) and not dial[3])


def is_local_or_utc(said: str, now: float) -> bool:
    offsets = 0, time.localtime(now).tm_gmtoff
    return any((now + offset - _seconds(said)) % _HALF_A_DAY < 60 + _OLDEST_SECONDS for offset in offsets)


def runs_on(first: str, said: str, within: float) -> bool:
    """Whether one clock could say both, so many seconds apart."""
    return 0 < (_seconds(said) - _seconds(first)) % _HALF_A_DAY <= within + 60 + _OLDEST_SECONDS


def later(said: str, minutes: int) -> str:
    if not (dial := _dial(said)):
        return str(int(said) + 60 * minutes)
    hour, minute = divmod(int(dial[1]) * 60 + int(dial[2]) + minutes, 60)
    return f"{hour % 24:0{dial.end(1)}}{said[dial.end(1) : dial.start(2)]}{minute:02}{said[dial.end(2) :]}"


def _dial(said: str) -> re.Match[str] | None:
    """Its hours, minutes and seconds. None for seconds since 1970."""
    return None if len(said) == 10 and said.isdigit() else _DIAL.match(said)


def _seconds(said: str) -> int:
    """Since midnight, or since 1970."""
    dial = _dial(said)
    return 3_600 * int(dial[1]) + 60 * int(dial[2]) + int(dial[3] or 0) if dial else int(said)
