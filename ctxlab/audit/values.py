"""What counts as a value: something that an agent must copy from its context, since it could not guess it.

docs/tradeoff.md has the rule in words, and how each part of it fares on real compactions.
"""

import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

# A whole path is no value, since a model joins one from its parts. Nor is any dotted name, such as os.path.
_EXTENSIONS = (
    "c cpp cs css csv docx go h html ipynb java jpg js json jsonl jsx kt md pdf php png pptx py rb rs sh sql "
    "swift toml ts tsx txt xlsx xml yaml yml zip"
)
# The first alternative that fits takes the text, so an address or a date is never cut into smaller values.
_CANDIDATE = re.compile(
    r"""
      (?P<address> \w[\w.+-]{0,63} @ [\w-]+ (?:\.[\w-]+)* \.[A-Za-z]{2,}\b )
    | (?P<file>    \w[\w-]{0,80} \.(?:EXTENSIONS) \b (?![@(]) )
    | (?P<date>    \d{4}-\d\d-\d\d (?![\d-]) | \d\d?[/.]\d\d?[/.]\d{4}\b )
    | (?P<version> v?\d+ (?:\.\d+){2,} )
    | (?P<amount>  \d{1,3} (?:,\d{3})+ (?:\.\d+)? \b | \d+\.\d+\b )
    | (?P<word>    \w+ (?:-\w+)* )
    """.replace("EXTENSIONS", _EXTENSIONS.replace(" ", "|")),
    re.ASCII | re.VERBOSE,
)
_TWO_DIGITS = re.compile(r"\d\D*\d")
_DIGIT_OR_JOINT = re.compile(r"\d|[^_]_[^_]|[a-z][A-Z]")
_NUMBER = re.compile(r"[\d,]+(\.\d+)?")
_MEASURE = re.compile(r"\d{1,3}-?[a-z]+")  # Such as 30-day or 500ms.
_SLASH = re.compile(r"/(?!\d)")
_WORD = re.compile(r"\w+")
_THOUSANDS = re.compile(r",(?<=\d,)\d{3}")  # A search that began with the digit would stop often.
_BETWEEN_VALUES = re.compile(r"[^\w.@+,/-]|,(?!\d{3}\b)", re.ASCII)
_JOINERS = b".@+,/-"
_KEPT = (string.ascii_letters + string.digits + "_").encode() + _JOINERS
_SPACES = bytes(byte if byte in _KEPT else ord(" ") for byte in range(256))
_LOWERED = _SPACES.lower()
_WORDS = bytes.maketrans(_JOINERS, b" " * len(_JOINERS))
LONGEST = 200  # Characters. A longer run is encoded data.
PIECE = 50_000  # Characters.

NAME = "name in code"
_KINDS = {"address": "e-mail address", "file": "file name", "date": "date", "version": "id"}


def values_in(text: str) -> set[str]:
    """The ids, amounts, dates, e-mail addresses, file names and names in code in a text, as written."""
    return set(kinds_in(text))


def values_in_input(tool_input: Any) -> set[str]:
    """The values in a tool call's `input`. A key is no value, and a number is written as in JSON."""
    return values_in(text_of_input(tool_input))


def kinds_in(text: str) -> dict[str, str]:
    """Each value of a text, with its kind."""
    return dict(chain.from_iterable(map(_values, set(_spaced(text).split()))))


class Finder:
    """Looks for some values in many texts. They are given, and returned, by their `spelling`.

    Most values are one word. A text is taken apart further only where one of the others could start.
    """

    def __init__(self, values: Iterable[str]) -> None:
        self._values = set(values)
        self._counts = Counter(map(_first_word, self._values))
        self._first_words = set(self._counts)
        self._starts: dict[str, str] = {}  # By their first word, how all the longer values start.
        for value in self._values:
            if (word := _first_word(value)) != value:
                self._starts[word] = _common_start(self._starts.get(word, value), value)

    def forget(self, value: str) -> None:
        self._values.remove(value)
        self._counts[word := _first_word(value)] -= 1
        if not self._counts[word]:
            self._first_words.remove(word)

    def found_in(self, text: str) -> set[str]:
        return {value for _, _, found in self.by_piece(text) for value in found}

    def by_piece(self, text: str) -> Iterator[tuple[int, str, set[str]]]:
        """The start of each piece, its runs in lower case and in their places, and its values.

        That way no value is sought through the whole of a huge text.
        """
        end = 0
        while (start := end) < len(text):
            cut = len(text) > start + PIECE and _BETWEEN_VALUES.search(text, start + PIECE)
            end = cut.start() if cut else len(text)
            piece = _spaced(text[start:end], _LOWERED)
            yield start, piece, self._found(piece + " ")

    def _found(self, spaced: str) -> set[str]:
        words, runs = self._first_words.intersection(_words(spaced)), set()
        for part in {*filter(None, map(self._starts.get, words)), *_THOUSANDS.findall(spaced)}:
            end = 0
            while (at := spaced.find(part, end)) >= 0:
                end = spaced.index(" ", at)
                runs.add(spaced[spaced.rfind(" ", 0, at) + 1 : end])
        return self._values.intersection(chain(words, *map(_spellings, runs)))


def spelling(value: str) -> str:
    """The same for every way to write a value, such as 1,299.50 and 1299.5."""
    if value.isalnum() or not _NUMBER.fullmatch(value):
        return value.lower()
    number = value.replace(",", "")
    return number.rstrip("0").removesuffix(".") if "." in number else number


def text_of_input(tool_input: Any) -> str:
    return "\n".join(_leaves(tool_input))


def _leaves(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict | list):
            waiting += reversed(item.values() if isinstance(item, dict) else item)
        elif item is not None:
            yield str(item)


def _spaced(text: str, table: bytes = _SPACES) -> str:
    """The runs of characters that could hold a value, in their places. All else becomes spaces."""
    encoded = text.encode("ascii", errors="replace")
    if "\\" in text:  # JSON has its line breaks escaped, and their letter would stick to the next word.
        encoded = encoded.replace(b"\\n", b"  ").replace(b"\\t", b"  ")
    return encoded.translate(table).decode()


def _words(spaced: str) -> list[str]:
    return spaced.encode().translate(_WORDS).decode().split()  # Bytes translate faster than text.


def _first_word(value: str) -> str:
    return _words(value)[0]


def _common_start(one: str, other: str) -> str:
    while not other.startswith(one):
        one = one[:-1]
    return one


def _in_path(run: str) -> list[str]:
    """Its folders and its file, which come up again far more often than the whole. A date stays whole."""
    return _SLASH.split(run) if "/" in run and len(run) <= LONGEST else [run]


def _candidates(run: str) -> Iterator[re.Match[str]]:
    if len(run) <= LONGEST:
        return _CANDIDATE.finditer(run)
    parts = (part for part in re.split(r"[,/]", run) if len(part) <= LONGEST)
    return chain.from_iterable(map(_CANDIDATE.finditer, parts))


@lru_cache(maxsize=2**16)
def _values(run: str) -> tuple[tuple[str, str], ...]:
    if run.isalpha() and run[1:].islower():  # A plain word, as most are.
        return ()
    if len(parts := _in_path(run)) > 1:
        return tuple(chain.from_iterable(map(_values, parts)))
    found: list[tuple[str, str | None]] = []
    for match in _candidates(run):
        value = match[0]
        if match.lastgroup == "word":
            found += [(word, _kind_of_word(word)) for word in _whole_or_parts(value)]
        elif match.lastgroup == "amount":
            found.append((value, "amount" if sum(map(str.isdigit, value)) >= 3 else None))
        else:
            found.append((value, _KINDS[str(match.lastgroup)]))
    return tuple((value, kind) for value, kind in found if kind)


def _whole_or_parts(word: str) -> list[str]:
    """A hyphen is a part of an id such as ORD-48213. Between plain words it is only punctuation."""
    return word.split("-") if "-" in word and not _TWO_DIGITS.search(word) else [word]


def _kind_of_word(word: str) -> str | None:
    if len(word) < 4:
        return None
    if word.isdigit():  # A model makes up round numbers, for limits and timeouts.
        return None if word.endswith("00") else "id"
    if _MEASURE.fullmatch(word):
        return None
    if _TWO_DIGITS.search(word):
        return "id"
    return NAME if len(word) >= 6 and _DIGIT_OR_JOINT.search(word) else None


@lru_cache(maxsize=2**16)
def _spellings(run: str) -> tuple[str, ...]:
    """All that can be copied out of a run in lower case: its values, and their parts."""
    if len(parts := _in_path(run)) > 1:
        return tuple(chain.from_iterable(map(_spellings, parts)))
    found = set()
    for match in _candidates(run):
        found.add(spelling(whole := match[0]))
        if not whole.replace("_", "").isalnum():
            found.update(_WORD.findall(whole), map(spelling, whole.split(",")))
            stem = whole.rpartition(".")[0] if match.lastgroup == "file" else whole
            found.update([stem], map("-".join, pairwise(stem.split("-"))))
    return tuple(found)
