"""A prompt as the cache sees it: a sequence of blocks, whatever they were made from."""

from collections.abc import Hashable, Iterable
from typing import Literal

import msgspec

type TTL = Literal["5m", "1h"]

# A run of either kind is a single step of the cache's lookback.
_RUN_KINDS = ("tool_use", "tool_result")


class Block(msgspec.Struct, frozen=True, gc=False):
    """`kind` is tools, system, text, image, document, thinking, tool_use, tool_result or compaction;
    or hidden, for what the API adds to a request.

    Two blocks match in the cache when their identities are equal; the marker is no part of that.
    """

    kind: str
    identity: Hashable
    tokens: int
    marker: TTL | None = None
    tool: str = ""  # The tool's name, on a definition, a call or a result.
    where: str = ""  # Its place in a request, such as "messages.2.content.0".
    uncounted: str = ""  # What in it could not be counted offline, and stands at the size that was stated.


class Prompt:
    """Blocks with their running totals, so that a session pays only for what each turn changes."""

    def __init__(self, blocks: Iterable[Block] = ()) -> None:
        self.blocks: list[Block] = []
        # For the prefix that ends with each block: its length, its fingerprint and its lookback position.
        self.ends: list[int] = []
        self.keys: list[int] = []
        self.positions: list[int] = []
        self.tokens = 0
        self.extend(blocks)

    @property
    def markers(self) -> list[tuple[int, TTL]]:
        return [(index, block.marker) for index, block in enumerate(self.blocks) if block.marker]

    def extend(self, blocks: Iterable[Block]) -> None:
        own, ends, keys, positions = self.blocks, self.ends, self.keys, self.positions
        end = self.tokens
        key, position, kind = (keys[-1], positions[-1], own[-1].kind) if own else (0, 0, "")
        for block in blocks:
            previous, kind = kind, block.kind
            if kind != "hidden" and not (kind == previous and kind in _RUN_KINDS):
                position += 1
            own.append(block)
            ends.append(end := end + block.tokens)
            keys.append(key := hash((key, block.identity)))
            positions.append(position)
        self.tokens = end

    def truncate(self, length: int) -> None:
        """Keep the first `length` blocks. To edit a block, truncate to it and extend again."""
        del self.blocks[length:], self.ends[length:], self.keys[length:], self.positions[length:]
        self.tokens = self.ends[-1] if self.ends else 0
