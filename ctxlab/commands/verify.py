"""`ctxlab verify`: hold the simulator's rules against the usage that Claude really reported."""

import argparse
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ctxlab.accounting.cache import Cache
from ctxlab.accounting.parts import parse
from ctxlab.accounting.request import require_no_server_passes
from ctxlab.accounting.serve import after_edits, bill_input
from ctxlab.accounting.usage import Usage, passes
from ctxlab.paths import data_folder
from ctxlab.sources.recordings import Recordings

MEDIAN_ERROR, P95_ERROR, CACHE_SHARE = 0.005, 0.05, 0.95  # What the simulator is held to.
_LISTED = 20


class Comparison(NamedTuple):
    predicted: Usage
    observed: Usage

    @property
    def size_error(self) -> float:
        return abs(self.predicted.prompt - self.observed.prompt) / max(self.observed.prompt, 1)

    @property
    def uses_cache(self) -> bool:
        return any(usage.prompt > usage.input for usage in self)

    @property
    def cache_agrees(self) -> bool:
        """Whether the read and the write are each within 2%, or 20 tokens."""
        counts = [(usage.cache_read, usage.cache_write_5m + usage.cache_write_1h) for usage in self]
        return all(abs(ours - theirs) <= max(0.02 * theirs, 20) for ours, theirs in zip(*counts, strict=True))


def compare(cache: Cache, request: Mapping[str, Any], response: Mapping[str, Any], now: float) -> Comparison:
    """Predict the input of one real exchange. Raises ValueError if it is beyond the simulator."""
    parsed = parse(request)
    if not parsed.model.is_claude:
        raise ValueError("the model is not Claude")
    require_no_server_passes(parsed)
    if "usage" not in response:  # An answer from the token-counting endpoint.
        return Comparison(Usage(after_edits(parsed)[0].tokens), Usage(response.get("input_tokens", 0)))
    predicted = bill_input(cache, parsed, response.get("content") or [], now)
    return Comparison(reduce(Usage.plus, predicted), reduce(Usage.plus, (u for _, u in passes(response))))


def size_errors(comparisons: Sequence[Comparison]) -> tuple[float, float]:
    """The median and the 95th percentile."""
    errors = sorted(comparison.size_error for comparison in comparisons)
    return statistics.median(errors), errors[len(errors) * 95 // 100]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ctxlab verify",
        description="Compare the simulator with live recordings of Claude. Makes no calls.",
        epilog="Exit status: 0 if the rules hold, 1 if they do not, 2 if there is nothing to compare.",
    )
    parser.add_argument("path", nargs="?", default=data_folder() / "recordings", help="default: your own")
    path = parser.parse_args(argv).path
    caches: defaultdict[str, Cache] = defaultdict(Cache)
    compared: list[tuple[str, Comparison]] = []
    skipped: Counter[str] = Counter()
    try:
        calls = Recordings(path).calls()
    except (OSError, ValueError) as error:
        print(f"ctxlab verify: {error}", file=sys.stderr)
        return 2
    for call in calls:
        try:
            if call.status != 200:
                raise ValueError("the call failed")
            if (call.response.get("usage") or {}).get("service_tier") == "batch":
                raise ValueError("a batch runs in no known order")
            result = compare(caches[call.host], call.request, call.response, call.time.timestamp())
            compared.append((f"{call.time:%Y-%m-%d %H:%M:%S}", result))
        except ValueError as error:
            skipped[str(error).rpartition(": ")[2] if str(error).startswith("messages.") else str(error)] += 1
    for reason, count in skipped.most_common():
        print(f"Skipped {count:,}: {reason}")
    if not compared:
        print(f"ctxlab verify: there are no recorded calls to Claude to compare in {path}.", file=sys.stderr)
        return 2
    return 0 if _report(compared) else 1


def _report(compared: list[tuple[str, Comparison]]) -> bool:
    results = [result for _, result in compared]
    median, p95 = size_errors(results)
    print(f"Prompt size, {len(results):,} calls: median error {median:.1%}, 95th percentile {p95:.1%}")
    cached = [result.cache_agrees for result in results if result.uses_cache]
    if cached:
        print(f"Cache read and write within 2% or 20 tokens: {sum(cached):,} of {len(cached):,} calls")
    else:
        print("No call used the cache, so its rules were not checked.")
    off = [
        (at, result) for at, result in compared if not result.cache_agrees or result.size_error > P95_ERROR
    ]
    if off:
        print(f"\nThe first {min(len(off), _LISTED)} of {len(off):,} that differ (size / read / written):")
    for at, result in off[:_LISTED]:
        ours, theirs = (
            f"{u.prompt:,} / {u.cache_read:,} / {u.prompt - u.cache_read - u.input:,}" for u in result
        )
        print(f"  {at} UTC  predicted {ours}  observed {theirs}")
    holds = median <= MEDIAN_ERROR and p95 <= P95_ERROR and sum(cached) >= CACHE_SHARE * len(cached)
    print(
        f"\nThe rules {'hold' if holds else 'do not hold'} here. "
        f"The targets are a median of {MEDIAN_ERROR:.1%}, a 95th percentile of {P95_ERROR:.0%}, "
        f"and {CACHE_SHARE:.0%} of cached calls."
    )
    return holds
