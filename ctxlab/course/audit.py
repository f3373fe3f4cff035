"""Lesson 09: auditing an agent."""

from ctxlab.accounting.policies import Compact, Policy
from ctxlab.accounting.usage import Usage, price
from ctxlab.audit.replay import Change, Replay
from ctxlab.audit.threads import load_profile
from ctxlab.course.exercise import Exercise

_MODEL = "claude-opus-4-7"


def _saved_by_compacting(reread: float) -> float:
    replay = Replay(load_profile("long-session-1h-cache").threads)
    return replay.unchanged.usd - replay.outcome(Change(Policy(compact=Compact(200_000))), reread).usd


one_result = Exercise(
    expected=lambda: price(Usage(cache_write_1h=10_000, cache_read=199 * 10_000), _MODEL),
    hint="One request writes the result to the cache. Each of the others reads it.",
    working="One write at $10 a million and 199 reads at $0.50: $0.10 + $0.995.",
    misses=lambda: {
        price(Usage(cache_write_1h=10_000), _MODEL): "That is its arrival. It is then read 199 times.",
        price(Usage(input=200 * 10_000), _MODEL): "That is with no cache. Reads cost a tenth of input.",
        price(Usage(cache_read=200 * 10_000), _MODEL): "Nearly: the first request writes it, for $0.10.",
    },
)

one_miss = Exercise(
    expected=lambda: price(Usage(cache_write_1h=400_000), _MODEL) - price(Usage(cache_read=400_000), _MODEL),
    hint="Price the 400,000 tokens as a one-hour write and as a read, and subtract.",
    working="0.4 million × ($10 − $0.50). That is the price of 19 more warm requests.",
    misses=lambda: {
        price(Usage(cache_write_1h=400_000), _MODEL): "That is the write. A hit would not have been free.",
        price(Usage(cache_write_5m=400_000), _MODEL)
        - price(Usage(cache_read=400_000), _MODEL): "That is a five-minute write. An hour costs 2× input.",
    },
)

later_compaction = Exercise(
    expected=lambda: _saved_by_compacting(1.0),
    hint="Subtract long.outcome(change, reread).usd from long.unchanged.usd. The policy is a Compact.",
    working="With reread=1.0 the tool output comes back, and what is saved is the conversation around it.",
    misses=lambda: {
        _saved_by_compacting(0.0): "That assumes that nothing is read again. Pass reread=1.0.",
        _saved_by_compacting(0.5): "That is the ranking's middle case. Pass reread=1.0.",
    },
)
