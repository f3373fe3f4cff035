"""The prompt cache: which tokens of a request are read, written, or neither."""

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from math import inf

from ctxlab.accounting.models import Model
from ctxlab.accounting.prompt import TTL, Prompt
from ctxlab.accounting.usage import Usage

LOOKBACK = 20
SECONDS: dict[TTL, int] = {"5m": 300, "1h": 3_600}
_SMALL = 1_024  # Entries. A cache of this size is not worth sweeping.

# Readable from, expires, lifetime. A named tuple is slow to make, and every request makes three.
type _Entry = tuple[float, float, int]
_ABSENT: _Entry = (inf, -inf, 0)


def cache_agrees(predicted: Usage, observed: Usage) -> bool:
    """Whether the read and the write are each within 2%, or 20 tokens."""
    pairs = (predicted.cache_read, observed.cache_read), (predicted.written, observed.written)
    return all(abs(ours - theirs) <= max(0.02 * theirs, 20) for ours, theirs in pairs)


class Cache:
    """The cache of one workspace. Time is in seconds, on any clock."""

    def __init__(self) -> None:
        self._entries: MutableMapping[int, _Entry] = {}  # By a fingerprint of the prefix and the model.
        self._unpublished: dict[int, _Entry] = {}
        self._now = 0.0
        self._sweep_above = _SMALL

    def draft(self) -> "Cache":
        """A view for a request in flight: it reads this cache, and its writes wait for `publish`."""
        view = Cache()
        view._entries = ChainMap(view._unpublished, self._entries)
        return view

    def publish(self, draft: "Cache") -> None:
        self._entries.update(draft._unpublished)
        self._now = draft._now
        self._sweep()

    def _sweep(self) -> None:
        """Drop expired entries each time the cache has doubled, which costs a request nothing on average."""
        # A draft's entries belong to the cache under it, which is swept when the draft is published.
        if isinstance(self._entries, dict) and len(self._entries) > self._sweep_above:
            for key in [key for key, (_, expires, _) in self._entries.items() if expires <= self._now]:
                del self._entries[key]
            self._sweep_above = max(2 * len(self._entries), _SMALL)

    def serve(
        self,
        model: Model,
        prompt: Prompt,
        now: float,
        markers: Sequence[tuple[int, TTL]] | None = None,
        first_token_after: float = 0.0,
    ) -> Usage:
        """Bill the input of a request that starts at `now`, and keep what it writes.

        `markers` are (block index, TTL) in order; by default, those on the prompt's blocks.
        What is written can be read once the response has begun, `first_token_after` seconds later.
        """
        markers = prompt.markers if markers is None else markers
        read, one_hour_end, end = self.offsets(model, prompt, now, markers, first_token_after)
        return Usage(prompt.tokens - end, end - one_hour_end, one_hour_end - read, read)

    def offsets(
        self,
        model: Model,
        prompt: Prompt,
        now: float,
        markers: Sequence[tuple[int, TTL]],
        first_token_after: float = 0.0,
    ) -> tuple[int, int, int]:
        """As `serve`, but as where the read ends in the prompt, then the one-hour write, then the other."""
        self._now = now
        self._sweep()
        entries, ends, keys, positions = self._entries, prompt.ends, prompt.keys, prompt.positions
        of_model, read, one_hour_end, end = hash(model.id), 0, 0, 0
        for marker, ttl in reversed(markers):  # So that none finds what this same request writes.
            if ends[marker] < model.min_cacheable:
                break
            end = end or ends[marker]
            if ttl == "1h":
                one_hour_end = one_hour_end or ends[marker]
            # Look back from the marker, and renew the nearest entry within reach.
            index, out_of_reach = marker, positions[marker] - LOOKBACK
            while index >= 0 and positions[index] > out_of_reach:
                key = keys[index] ^ of_model
                readable_from, expires, lifetime = entries.get(key, _ABSENT)
                if readable_from <= now < expires:
                    entries[key] = (readable_from, now + lifetime, lifetime)
                    read = read or ends[index]
                    break
                if index == marker and expires <= now:
                    entries[key] = (now + first_token_after, now + SECONDS[ttl], SECONDS[ttl])
                index -= 1
        return read, max(one_hour_end, read), end
