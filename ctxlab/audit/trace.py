"""What each tool call copied from its context, and which blocks held it. No text is kept unless asked for."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from ctxlab.accounting.content import Json
from ctxlab.audit.bill import grouped
from ctxlab.audit.exchange import EXCERPT, Detail, LoggedBlock, blocks_in
from ctxlab.audit.values import NAME, Finder, kinds_in, spelling, text_of_input

_FILLER = re.compile(r"(.)\1{19}")
_UNREAD = {"type", "id", "tool_use_id", "signature", "data", "encrypted_content", "cache_control"}


class Held(msgspec.Struct, frozen=True, gc=False, array_like=True, order=True):
    """A block holds a value that a later call uses. Both are known by their numbers in the thread."""

    block: int
    value: int
    depth: float  # The share of a result that a cap must keep, half at each end, for the value to stay.


class Use(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A value in a call that the thread had held before."""

    value: int
    kind: str
    block: int  # The newest that held it.
    depth: float  # As in `Held`.
    in_context: bool  # If not, the agent wrote it although the log shows it gone.
    text: str = ""


class Call(msgspec.Struct, frozen=True, gc=False, array_like=True):
    tool: str
    uses: tuple[Use, ...]


class _Written(msgspec.Struct, gc=False):
    text: str
    kind: str
    is_argument: bool  # Whether it is the whole of one.


class Tracer:
    """Follows one thread. Give it each request in order."""

    def __init__(self, details: Sequence[Detail], quote: bool) -> None:
        self._details, self._quote = details, quote
        calls = map(_calls_in, replies(details) if has_text(details) else [None] * len(details))
        self._calls = [[(str(call.get("name")), _values(call)) for call in each] for each in calls]
        last_use = {
            value: index for index, each in enumerate(self._calls) for _, values in each for value in values
        }
        self._numbers = {value: number for number, value in enumerate(last_use)}
        self._last_used_at = grouped(last_use, last_use.__getitem__)
        self._finder = Finder(last_use)
        self._holders: dict[str, list[Held]] = defaultdict(list)
        self._newest: dict[str, Held] = {}
        self._head: list[Any] = []
        self._fixed: set[str] = set()  # In the tools or the system prompt, which no policy touches.
        self._guessed: set[str] = set()

    def held(self, index: int, added: Mapping[int, LoggedBlock]) -> tuple[Held, ...]:
        """What the blocks that are new in a request hold, of the values still to be used."""
        for value in self._last_used_at.pop(index - 1, ()):
            self._finder.forget(value)
        found = []
        for number, logged in added.items() if self._last_used_at else ():
            text = text_of(logged.source.block) if logged.source else ""
            is_result = logged.kind == "tool_result"
            for start, piece, wanted in self._finder.by_piece(text):
                after = len(text) - start - len(piece)
                for value in wanted:
                    depth = _depth(value, piece, start, after) if is_result else 0.0
                    # In a later piece, a value counts again only if it is nearer an end.
                    held = self._newest.get(value)
                    if held is None or held.block != number or depth < held.depth:
                        self._newest[value] = held = Held(number, self._numbers[value], depth)
                        self._holders[value].append(held)
                        found.append(held)
        return tuple(sorted(found))

    def calls(self, index: int, context: Container[int]) -> tuple[Call, ...]:
        """The calls in the reply to a request. `context` has the numbers of the blocks that it was sent."""
        if not self._calls[index]:
            return ()
        request = self._details[index].request or {}
        if (head := [request.get("system"), request.get("tools")]) != self._head:
            self._head, self._fixed = head, self._finder.found_in(text_of(head))
        return tuple(Call(tool, tuple(self._uses(values, context))) for tool, values in self._calls[index])

    def _uses(self, values: Mapping[str, _Written], context: Container[int]) -> Iterator[Use]:
        for value, written in values.items():
            if value not in self._newest:
                # It needed no context for this, which may be an option of a tool that is not logged.
                if written.is_argument and written.kind == NAME:
                    self._guessed.add(value)
            elif value not in self._fixed and value not in self._guessed:
                holders = self._holders[value]
                while holders and holders[-1].block not in context:
                    holders.pop()
                held = holders[-1] if holders else self._newest[value]
                text = written.text[: EXCERPT * self._quote]
                yield Use(held.value, written.kind, held.block, held.depth, bool(holders), text)


def text_of(block: Any) -> str:
    """All that the model can read in a block."""
    if isinstance(block, str):
        return block
    if isinstance(block, list):
        return "\n".join(map(text_of, block))
    if not isinstance(block, dict):
        return "" if block is None else str(block)
    if "input" in block:
        return text_of_input(block["input"])
    is_text = block.get("type") == "text"  # A plain-text document has its words under "data".
    return text_of([part for key, part in block.items() if key not in _UNREAD or (is_text and key == "data")])


def has_text(details: Sequence[Detail]) -> bool:
    """A log may have its text blanked out, and keep only its lengths and perhaps the paths in its calls."""
    arrived = [
        (logged.kind, logged.source.block) for detail in details for logged in detail.arrived if logged.source
    ]
    results = [block for kind, block in arrived if kind == "tool_result"]
    if any(" " in text or set(kinds_in(text).values()) - {NAME} for text in map(text_of, results)):
        return True
    return bool(arrived) and not any(_FILLER.search(text_of(block)) for block in results)


def replies(details: Sequence[Detail]) -> Iterator[Json | None]:
    """A log that leaves out a response's content still shows it, in the next request."""
    for detail, following in zip(details, [*details[1:], None], strict=True):
        answer = detail.answer
        if _calls_in(answer) or not following:
            yield answer
        else:
            sent = (logged.source.message for logged in following.arrived if logged.source)
            yield next((message for message in sent if message.get("role") == "assistant"), answer)


def _calls_in(message: Json | None) -> list[Json]:
    blocks = blocks_in(message.get("content")) if message else []
    return [block for block in blocks if block.get("type") == "tool_use"]


def _values(call: Json) -> dict[str, _Written]:
    """By their spelling."""
    text = text_of_input(call.get("input"))
    arguments = set(text.split("\n"))
    return {
        spelling(value): _Written(value, kind, value in arguments)
        for value, kind in sorted(kinds_in(text).items())
    }


def _depth(value: str, piece: str, before: int, after: int) -> float:
    """`before` and `after` are the lengths of the text on each side of the piece."""
    if (first := piece.find(value)) < 0:  # A number's spelling has no thousands separator.
        return _depth(value, piece.replace(",", ""), before, after) if "," in piece else 0.0
    whole, nearest = before + len(piece) + after, before + first + len(value)
    if (last := piece.rfind(value, max(whole - before - nearest, 0))) >= 0:  # It is nearer the end.
        nearest = whole - before - last
    return round(2 * nearest / whole, 5) if 2 * nearest < whole else 1.0
