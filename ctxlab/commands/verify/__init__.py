"""`ctxlab verify`: hold the simulator's rules against the usage that Claude really reported."""

import argparse
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from ctxlab import __version__
from ctxlab.accounting import models
from ctxlab.accounting.cache import Cache, cache_agrees
from ctxlab.accounting.parts import parse
from ctxlab.accounting.request import require_no_server_passes
from ctxlab.accounting.serve import after_edits, bill_input
from ctxlab.accounting.usage import Usage, passes
from ctxlab.paths import data_folder
from ctxlab.sources.recordings import Recordings

MEDIAN_ERROR, P95_ERROR, CACHE_SHARE = 0.005, 0.05, 0.95  # What the simulator is held to.
_LISTED = 20
PROBE_MODEL = "claude-haiku-5-5"  # The cheapest that has every feature.


class Comparison(NamedTuple):
    predicted: Usage
    observed: Usage

    @property
    def size_error(self) -> float:
        return abs(self.predicted.prompt - self.observed.prompt) / max(self.observed.prompt, 1)

    @property
    def uses_cache(self) -> bool:
        return any(usage.cached for usage in self)

    @property
    def cache_agrees(self) -> bool:
        return cache_agrees(self.predicted, self.observed)


def compare(cache: Cache, request: Mapping[str, Any], response: Mapping[str, Any], now: float) -> Comparison:
    """Predict the input of one real exchange. Raises ValueError if it is beyond the simulator."""
    parsed = parse(request)
    if not parsed.model.is_claude:
        raise ValueError("the model is not Claude")
    require_no_server_passes(parsed)
    if "usage" not in response:  # An answer from the token-counting endpoint.
        return Comparison(Usage(after_edits(parsed)[0].tokens), Usage(response.get("input_tokens", 0)))
    predicted = bill_input(cache, parsed, response.get("content") or [], now)
    return Comparison(Usage.total(predicted), Usage.total(usage for _, usage in passes(response)))


def size_errors(comparisons: Sequence[Comparison]) -> tuple[float, float]:
    """The median and the 95th percentile."""
    errors = sorted(comparison.size_error for comparison in comparisons)
    return statistics.median(errors), errors[len(errors) * 95 // 100]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ctxlab verify",
        description="Compare the simulator with your recordings of Claude. Makes no calls without --live.",
        epilog="Exit status: 0 if the rules hold, 1 if they do not, 2 if that could not be settled.",
    )
    parser.add_argument("path", nargs="?", help="a recordings folder; default: your own")
    live = parser.add_argument_group("test the simulator's assumptions with paid calls, in about ten minutes")
    live.add_argument("--live", action="store_true", help="make those calls, and record them")
    live.add_argument("--budget-usd", type=float, help="the most to spend; required, and 1 is enough")
    live.add_argument("--model", help=f"default: {PROBE_MODEL}")
    live.add_argument("--base-url", help="another server, which is sent no key")
    live.add_argument("--hour", action="store_true", help="also wait for a 1-hour entry to expire")
    live.add_argument("--only", action="append", metavar="PROBE", help="run this one; may be repeated")
    options = parser.parse_args(argv)
    if options.live != (options.budget_usd is not None):
        parser.error("--live and --budget-usd go together, as in: ctxlab verify --live --budget-usd 1")
    if not options.live and (options.model or options.base_url or options.hour or options.only):
        parser.error("--model, --base-url, --hour and --only need --live")
    try:
        return _probe(options) if options.live else _check(options.path or data_folder() / "recordings")
    except (OSError, ValueError) as error:
        print(f"ctxlab verify: {error}", file=sys.stderr)
        return 2


def _probe(options: argparse.Namespace) -> int:
    from ctxlab.commands.verify import probes, probing  # These load the SDK.
    from ctxlab.sources.client import connect, spent
    from ctxlab.sources.wire import API_HOST

    known = {probe.name: probe for probe in (*probes.PROBES, *probes.HOUR_LONG)}
    if unknown := set(options.only or ()) - known.keys():
        raise ValueError(f"there is no probe {min(unknown)!r}. The probes are {', '.join(known)}.")
    chosen = [*probes.PROBES, *(probes.HOUR_LONG if options.hour else ())]
    chosen = [known[name] for name in dict.fromkeys(options.only or ())] or chosen
    model = options.model or PROBE_MODEL
    if models.model(model).status not in ("current", "served"):
        raise ValueError(f"the probes are for a Claude model that is still served, not {model}.")
    client = connect(
        "live", budget_usd=options.budget_usd, base_url=options.base_url, recordings=options.path
    )
    if not (client.api_key or client.auth_token or client.credentials):
        raise ValueError("--live needs a key: set ANTHROPIC_API_KEY.")

    server = "Anthropic's API" if client.base_url.host == API_HOST else "another server"
    print(f"ctxlab {__version__}, {datetime.now(UTC):%Y-%m-%d}, {model} on {server}\n")
    print("| Probe | Assumption | Simulated | Observed | Verdict |\n|---|---|---|---|---|")
    verdicts: Counter[str] = Counter()
    for finding in probing.settle(client, model, chosen, probing.WallClock()):
        why = " ".join(finding.why.replace("|", "/").split())[:200]
        cells = [*finding[:4], f"{finding.verdict}: {why}" if why else finding.verdict]
        print("|", " | ".join("" if cell is None else str(cell) for cell in cells), "|", flush=True)
        verdicts[finding.verdict] += 1
    summary = ", ".join(f"{verdict}: {count}" for verdict, count in verdicts.most_common())
    print(f"\n{summary.capitalize()}. Spent ${spent(client):.3f}.")
    return 1 if verdicts["differs"] else 2 if verdicts["not settled"] or not verdicts["holds"] else 0


def _check(path: Path | str) -> int:
    caches: defaultdict[str, Cache] = defaultdict(Cache)
    compared: list[tuple[str, Comparison]] = []
    skipped: Counter[str] = Counter()
    for call in Recordings(path).calls():
        try:
            if call.status != 200:
                raise ValueError("the call failed")
            if (call.response.get("usage") or {}).get("service_tier") == "batch":
                raise ValueError("a batch runs in no known order")
            cache = caches[call.destination or call.host]
            result = compare(cache, call.request, call.response, call.time.timestamp())
            compared.append((f"{call.time:%Y-%m-%d %H:%M:%S}", result))
        except ValueError as error:
            skipped[str(error).rpartition(": ")[2] if str(error).startswith("messages.") else str(error)] += 1
    for reason, count in skipped.most_common():
        print(f"Skipped {count:,}: {reason}")
    if not compared:
        raise ValueError(f"there are no recorded calls to Claude to compare in {path}.")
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
        ours, theirs = (f"{u.prompt:,} / {u.cache_read:,} / {u.written:,}" for u in result)
        print(f"  {at} UTC  predicted {ours}  observed {theirs}")
    holds = median <= MEDIAN_ERROR and p95 <= P95_ERROR and sum(cached) >= CACHE_SHARE * len(cached)
    print(
        f"\nThe rules {'hold' if holds else 'do not hold'} here. "
        f"The targets are a median of {MEDIAN_ERROR:.1%}, a 95th percentile of {P95_ERROR:.0%}, "
        f"and {CACHE_SHARE:.0%} of cached calls."
    )
    return holds
