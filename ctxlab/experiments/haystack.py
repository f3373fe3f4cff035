"""Documents of a chosen length, with facts planted at chosen depths in filler that never repeats."""

import random
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from math import prod

import bm25s
import numpy as np

from ctxlab.accounting import models
from ctxlab.accounting.tokens import text_tokens
from ctxlab.sources.tool_index import words

MOST_TOKENS = 2_000_000
LONGEST_SENTENCE = 400  # Characters.

_WORDS = (
    "A quiet|A heavy|A narrow|A pale|A distant|A crooked|A bright|A damp|A faded|A small|A tall|A dusty|"
    "An old|An empty|A wooden|A green|A broken|A painted|A silver|A muddy",
    "barge|cart|fence|bench|ladder|barrel|gate|canoe|wagon|lantern|basket|trailer|bicycle|tent|crate|"
    "shed|sign|trough|kite|sled",
    "stood|leaned|rested|waited|creaked|remained|appeared|lay|rattled|sat",
    "beside|behind|near|beyond|below|opposite",
    "the river|the orchard|the bridge|the mill|the harbour|the meadow|the quarry|the chapel|the market|"
    "the pond|the hill|the canal|the forest|the beach|the station|the tower",
    "all morning|after the storm|through the winter|before sunrise|during the harvest|in the fog|"
    "at low tide|until evening|for most of spring|in the rain",
)


def unrelated(rng: random.Random) -> Iterator[str]:
    """Scenery, which shares no key word with any question."""
    for parts in distinct([column.split("|") for column in _WORDS], rng):
        yield " ".join(parts) + "."


def density(text: str, model: str) -> float:
    """Characters a token, from up to twenty samples spread over the text."""
    sample = "".join(
        text[start : start + 2_500] for start in range(0, len(text), max(2_500, len(text) // 20))
    )
    return len(sample) / text_tokens(sample, models.model(model))


def sentences_of(text: str) -> list[str]:
    """Your own text as filler, in its order and without its repeats."""
    pieces = (piece.strip() for piece in re.split(r"(?<=[.!?])\s+|(?<=[。！？])|\n", text))  # noqa: RUF001
    # A log with no full stops would otherwise be one sentence, and every length the same prompt.
    return list(dict.fromkeys(part for piece in pieces for part in textwrap.wrap(piece, LONGEST_SENTENCE)))


def plant(facts: Sequence[tuple[float, str]], filler: Iterable[str], characters: float) -> str:
    """One sentence a line: about `characters` of filler, with each (depth from 0 to 1, fact) in its place."""
    lines: list[str] = []
    size, source = 0, iter(filler)
    while size < characters:
        if (sentence := next(source, None)) is None:
            raise ValueError(
                f"The filler has {size:,} characters of distinct sentences and this length needs "
                f"{characters:,.0f}. Give more text or a shorter length: filler is never repeated."
            )
        lines.append(sentence)
        size += len(sentence) + 1
    count = len(lines)
    # From the end, so that places stay put and facts at one depth keep their order.
    for depth, fact in sorted(facts, key=lambda placed: placed[0])[::-1]:
        lines.insert(round(depth * count), fact)
    return "\n".join(lines)


def search(document: str, question: str, lines: int, searches: int) -> str:
    """At most `lines` lines of the document, in their order, from that many BM25 searches.

    Each search after the first adds the best line so far to the question, which is how it follows a lead.
    """
    if not 1 <= searches <= lines:
        raise ValueError(f"searches must be from 1 to {lines}.")
    sentences, index = _indexed(document)
    found: list[int] = []
    query = question
    for _ in range(searches):
        scores = index.get_scores(words(query) or [""])
        ranked = (int(number) for number in np.argsort(-scores, kind="stable") if scores[number] > 0)
        best = list(islice((number for number in ranked if number not in found), lines // searches))
        found += best
        query = " ".join([question, *(sentences[number] for number in best[:1])])
    return "\n".join(sentences[number] for number in sorted(found))


@lru_cache(maxsize=1)  # Questions come one document after another.
def _indexed(document: str) -> tuple[list[str], bm25s.BM25]:
    sentences, index = document.splitlines(), bm25s.BM25()
    index.index([words(sentence) for sentence in sentences], show_progress=False)
    return sentences, index


def distinct(columns: Sequence[Sequence[str]], rng: random.Random) -> Iterator[list[str]]:
    """One choice from each column, in random order, never the same combination twice."""
    total, seen = prod(map(len, columns)), set[int]()
    while len(seen) < total:
        if (number := rng.randrange(total)) not in seen:
            seen.add(number)
            choice = []
            for column in columns:
                number, index = divmod(number, len(column))
                choice.append(column[index])
            yield choice
