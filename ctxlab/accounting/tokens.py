"""How many tokens a text, an image or a tool definition takes.

`ctok` counts the text. What the API wraps around it is unpublished: the figures here are the
differences seen in recorded traffic. docs/simulator.md says how well they hold.
"""

import base64
import io
import json
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ctxlab.accounting import models
from ctxlab.accounting.models import Model


class Uncountable(ValueError):
    """The size of this request depends on something that only the API can see."""


class Framing(NamedTuple):
    """Tokens that one tokenizer generation adds around content."""

    start: int  # Once a request.
    turn: int  # At each change of speaker, and before the reply.
    definition: int  # Around each tool definition.
    call: int
    argument: int
    result: int
    tool_preamble: int  # The share of the hidden tool prompt that precedes the definitions.
    deferral: int  # The notice that some tools are deferred.
    output_format: int
    builtin_scale: float  # Anthropic's own tool definitions, against their size on the old tokenizer.
    image_edge: int  # Larger images are scaled down to this many pixels,
    image_patches: int  # and this many patches.


FRAMING = {
    "3.0": Framing(1, 3, 6, 27, 14, 13, 178, 0, 81, 1.0, 1_568, 1_568),
    "4.7": Framing(1, 5, 7, 30, 17, 14, 240, 93, 119, 1.4, 2_576, 4_784),
    "4.8": Framing(2, 2, 7, 17, 18, 8, 240, 93, 119, 1.4, 2_576, 4_784),
}
# Anthropic's own tools, by `type`. An entry without a date serves every version.
_BUILTIN = {
    "bash": 244,
    "computer": 1_320,
    "memory": 1_069,
    "text_editor": 764,
    "text_editor_20250124": 702,
    "tool_search_tool_bm25": 188,
    "tool_search_tool_regex": 213,
    "web_fetch": 525,
    "web_search": 1_710,
}
SEAL_CHARACTERS, SEALED_TOKEN_CHARACTERS = 350, 4
_PATCH_PIXELS = 28
_IMAGE_FRAME = 3
_MAX_IMAGE_EDGE = 8_000
_CHUNK = 20_000
_DATE = re.compile(r"_\d{8}$")
_BETWEEN_WORDS = re.compile(r"(?<=[a-z]) (?=[a-z])")


def text_tokens(text: str, model: Model | str) -> int:
    """Tokens in `text` alone. A model that is not Claude is approximated with Claude's old tokenizer."""
    tokenizer = models.model(model).tokenizer
    if 0 < len(text) <= _CHUNK:
        return _remembered(text, tokenizer, _count)
    count_once = cache(_count)  # Long text repeats its words. They would flush the memo, so they stay here.

    def word_by_word(chunk: str, tokenizer: str) -> int:
        return sum(count_once(piece, tokenizer) for piece in _BETWEEN_WORDS.split(chunk))

    return sum(_remembered(chunk, tokenizer, word_by_word) for chunk in _chunks(text))


def sampled_tokens(text: str, model: Model | str, sample: int) -> int:
    """Counting is slow, so a text of over `sample` characters is scaled up from its beginning."""
    return round(text_tokens(text[:sample], model) * max(len(text) / sample, 1))


def _chunks(text: str) -> Iterator[str]:
    """Long text in pieces, to bound memory. A space between two words is free, so a cut there is too."""
    start = 0
    while len(text) - start > 2 * _CHUNK:
        space = _BETWEEN_WORDS.search(text, start + _CHUNK, start + 2 * _CHUNK)
        end, following = space.span() if space else (start + _CHUNK, start + _CHUNK)
        yield text[start:end]
        start = following
    if start < len(text):
        yield text[start:]


def _remembered(text: str, tokenizer: str, count: Callable[[str, str], int]) -> int:
    remembered = memo(hash(text), len(text), tokenizer)
    if not remembered:
        remembered.append(count(text, tokenizer))
    return remembered[0]


def _count(text: str, tokenizer: str) -> int:
    import ctok  # Slow to load, and pricing a log does not need it.

    framing = FRAMING[tokenizer]
    return int(ctok.token_count(text, tokenizer)) - framing.start - 2 * framing.turn


@lru_cache(maxsize=65_536)
def memo(*fingerprint: Hashable) -> list[int]:
    """A place to keep a count. It holds no text, so the memo stays under 25 MB whatever is counted."""
    return []


def sealed_tokens(signature: str) -> int:
    """Omitted thinking travels encrypted, so its length is only a rough guide to its size."""
    return max(len(signature) - SEAL_CHARACTERS, 0) // SEALED_TOKEN_CHARACTERS


def tool_family(definition: Mapping[str, Any]) -> str:
    """A tool's `type` without its date: "custom" for your own, else such as "web_search"."""
    kind = definition.get("type")
    return _DATE.sub("", str(kind)) if kind else "custom"


def tool_tokens(definition: Mapping[str, Any], model: Model | str) -> int:
    """Tokens of one loaded tool definition, without the hidden prompt that all tools share."""
    framing, family = FRAMING[models.model(model).tokenizer], tool_family(definition)
    if family in _BUILTIN:
        return round(_BUILTIN.get(definition["type"], _BUILTIN[family]) * framing.builtin_scale)
    if family != "custom":
        raise Uncountable(f"The size of the {definition['type']} tool is not known offline.")
    shown = {"description": definition["description"]} if definition.get("description") else {}
    shown |= {"name": definition["name"], "parameters": definition["input_schema"]}
    if definition.get("input_examples"):
        shown["examples"] = definition["input_examples"]
    return text_tokens(json.dumps(shown), model) + framing.definition


def image_tokens(width: int, height: int, model: Model | str) -> int:
    """One token for each 28-pixel square, after scaling down to what the model takes."""
    framing = FRAMING[models.model(model).tokenizer]
    long, short = max(width, height), min(width, height)
    sizes = (
        math.ceil(edge / _PATCH_PIXELS) * math.ceil(max(round(short * edge / long), 1) / _PATCH_PIXELS)
        for edge in range(min(long, framing.image_edge), 0, -1)
    )
    return next(patches for patches in sizes if patches <= framing.image_patches) + _IMAGE_FRAME


def image_size(encoded: str) -> tuple[int, int]:
    from PIL import Image

    try:
        with Image.open(
            io.BytesIO(base64.b64decode(encoded)), formats=("JPEG", "PNG", "GIF", "WEBP")
        ) as image:
            size = image.size
    except (OSError, ValueError, Image.DecompressionBombError):
        raise ValueError("the data is not a base64 JPEG, PNG, GIF or WebP image of a usable size.") from None
    if max(size) > _MAX_IMAGE_EDGE:
        raise ValueError(f"an image can be at most {_MAX_IMAGE_EDGE} pixels on a side, not {max(size)}.")
    return size
