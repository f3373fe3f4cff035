"""Find tools by keywords or by pattern, for the simulated server's search and for a client's own."""

import re
import time
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any

import bm25s
import numpy as np
import regex
from bm25s.stopwords import STOPWORDS_EN
from Stemmer import Stemmer

from ctxlab.accounting.content import Json

# The limits of the API's own search tools.
RESULTS = 5
MAX_QUERY = 500
MAX_PATTERN = 200
# Our limits on a pattern. Counted repeats are unrolled when it is compiled, before any timeout applies.
TIMEOUT_SECONDS = 1.0
MAX_REPEATS = 10_000
_REPEAT = re.compile(r"(\)?)(?:\{(\d+)|\+)")
# `regex` reads verbose mode and POSIX classes differently from Python, and verbose mode could hide a repeat.
_READ_TWO_WAYS = re.compile(r"\(\?[a-z]*x|\[:[^\]]+:\]")

_STOP_WORDS = frozenset(STOPWORDS_EN)
_CASE_CHANGE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Chinese and Japanese put no spaces between words, so there each character counts as one.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]{2,}")


class SearchError(ValueError):
    """A search that cannot be run. `code` is the API's name for the failure."""

    def __init__(self, message: str, code: str = "invalid_tool_input") -> None:
        super().__init__(message)
        self.code = code


class ToolIndex:
    """A catalogue made searchable by its names, descriptions and arguments. Build it once."""

    def __init__(self, tools: Sequence[Json]) -> None:
        self.names: list[str] = [tool["name"] for tool in tools]
        self._texts = [
            "\n".join([tool["name"], tool.get("description") or "", *_arguments(tool.get("input_schema"))])
            for tool in tools
        ]

    def bm25(self, query: str, limit: int = RESULTS) -> list[str]:
        """Tool names, best first. A tool that shares no word with the query is never returned."""
        _check_limit(limit)
        if self._ranker is None or not (terms := words(query)):
            return []
        scores = self._ranker.get_scores(list(dict.fromkeys(terms)))
        hits = np.flatnonzero(scores > 0)
        return [self.names[hit] for hit in hits[np.argsort(-scores[hits], kind="stable")[:limit]]]

    def regex(self, pattern: str, limit: int = RESULTS) -> list[str]:
        """Names of the tools that a Python pattern matches, ignoring case. Matches in a name come first."""
        _check_limit(limit)
        compiled = _compile(pattern)
        deadline = time.monotonic() + TIMEOUT_SECONDS

        def matches(text: str) -> bool:
            return bool(compiled.search(text, timeout=max(deadline - time.monotonic(), 1e-6)))

        by_name: list[str] = []
        others: list[str] = []
        try:
            for name, text in zip(self.names, self._texts, strict=True):
                if len(by_name) == limit:
                    break
                if matches(text):
                    (by_name if matches(name) else others).append(name)
        except (TimeoutError, MemoryError):
            raise SearchError(
                f"The pattern ran for over {TIMEOUT_SECONDS:g} s. Try a simpler one.",
                "execution_time_exceeded",
            ) from None
        return [*by_name, *others][:limit]

    @cached_property
    def _ranker(self) -> Any:
        # The name is counted twice: it is the author's shortest account of what the tool does.
        documents = [words(f"{name} {text}") for name, text in zip(self.names, self._texts, strict=True)]
        if not any(documents):
            return None
        ranker = bm25s.BM25()
        ranker.index(documents, show_progress=False)
        return ranker


def words(text: str) -> list[str]:
    """Stems without stop words: `listPullRequests` and "list the pull request" give the same three."""
    spaced = _CASE_CHANGE.sub(" ", unicodedata.normalize("NFKC", text)).casefold()
    # A stemmer cannot be shared between threads, and a new one costs a microsecond.
    stems: list[str] = Stemmer("english", 0).stemWords(
        [word for word in _WORD.findall(spaced) if word not in _STOP_WORDS]
    )
    return stems


def _arguments(schema: object) -> Iterator[str]:
    """The names, descriptions and allowed values of a schema's arguments, however deeply nested."""
    if isinstance(schema, list):
        for member in schema:
            yield from _arguments(member)
    elif isinstance(schema, dict):
        if isinstance(schema.get("description"), str):
            yield schema["description"]
        if isinstance(schema.get("enum"), list):
            yield from (value for value in schema["enum"] if isinstance(value, str))
        for key in ("properties", "$defs", "definitions"):
            if isinstance(schema.get(key), dict):
                for name, member in schema[key].items():
                    yield name
                    yield from _arguments(member)
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            if key in schema:
                yield from _arguments(schema[key])


def _check_limit(limit: int) -> None:
    if limit < 1:
        raise SearchError(f"The limit must be at least 1, not {limit}.")


def _compile(pattern: str) -> regex.Pattern[str]:
    """A Python pattern compiled by `regex`, which unlike `re` can time out."""
    if len(pattern) > MAX_PATTERN:
        raise SearchError(f"The pattern has {len(pattern)} characters; the limit is {MAX_PATTERN}.")
    if _READ_TWO_WAYS.search(pattern):
        raise SearchError("Verbose mode, (?x), and POSIX classes such as [:alpha:] are not supported.")
    try:
        re.compile(pattern)  # `regex` accepts more than the API does.
        if _unrolled(pattern) <= MAX_REPEATS:
            return regex.compile(pattern, regex.IGNORECASE | regex.MULTILINE)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise SearchError(f"The pattern is not a valid regular expression: {error}.") from None
    raise SearchError(f"The pattern's repeats multiply to more than {MAX_REPEATS:,}.")


def _unrolled(pattern: str) -> int:
    """An upper bound on a pattern's repeats once written out: as if each repeated group held all the rest."""
    repeats = [(bool(group), int(least or 1) + 1) for group, least in _REPEAT.findall(pattern)]
    singles = sum(copies for of_group, copies in repeats if not of_group)
    return max(singles, 1) * prod(copies for of_group, copies in repeats if of_group)
