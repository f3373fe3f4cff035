"""The prompt cache: which tokens of a request are read, written, or neither."""

from collections import ChainMap
from collections.abc import MutableMapping, Sequence

from ctxlab.accounting.models import Model
from ctxlab.accounting.prompt import TTL, Prompt
from ctxlab.accounting.usage import Usage

LOOKBACK = 20
SECONDS: dict[TTL, int] = {"5m": 300, "1h": 3_600}
_SMALL = 1_024  # Entries. A cache of this size is not worth sweeping.

# Readable from, expires, lifetime. A named tuple is slow to make, and every request makes three.
type _Entry = tuple[float, float, int]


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
        """`serve`, as offsets in the prompt: the ends of the read, the one-hour write and all writes."""
        self._now = now
        self._sweep()
        hit, unread = -1, []
        for marker, ttl in markers:
            if prompt.ends[marker] >= model.min_cacheable:
                if (found := self._read(model, prompt, marker, now)) > hit:
                    hit = found
                if found != marker:
                    unread.append((marker, ttl))

        read = one_hour_end = end = prompt.ends[hit] if hit >= 0 else 0
        for marker, ttl in unread:
            if marker > hit:
                end = prompt.ends[marker]
                if ttl == "1h":
                    one_hour_end = end
            key = prompt.keys[marker] ^ hash(model.id)
            _, expires, _ = self._entries.get(key, (now, now, 0))
            if expires <= now:
                self._entries[key] = (now + first_token_after, now + SECONDS[ttl], SECONDS[ttl])
        return read, one_hour_end, end

    def _read(self, model: Model, prompt: Prompt, marker: int, now: float) -> int:
        """Renew the nearest entry within reach of a marker, and return its block index, or -1."""
        entries, keys, positions, of_model = self._entries, prompt.keys, prompt.positions, hash(model.id)
        index, out_of_reach = marker, positions[marker] - LOOKBACK
        while index >= 0 and positions[index] > out_of_reach:
            if (key := keys[index] ^ of_model) in entries:
                readable_from, expires, lifetime = entries[key]
                if readable_from <= now < expires:
                    entries[key] = (readable_from, now + lifetime, lifetime)
                    return index
            index -= 1
        return -1
