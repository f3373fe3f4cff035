"""Claude Code's own totals show calls that its lines do not: compactions, titles, recaps and web searches.

What a ledger counts beyond the lines is added to the bill. A ledger that cannot be matched adds nothing.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from math import inf, sumprod
from operator import attrgetter, sub
from typing import Any, NamedTuple

from ctxlab.accounting import models
from ctxlab.accounting.usage import WEB_SEARCH_USD, Usage, multiplier_of, price, rates
from ctxlab.audit.bill import Bill, grouped
from ctxlab.audit.exchange import UNKNOWN_LIFETIME, Exchange, Ledger, Sums, share_output
from ctxlab.audit.readers.lines import Skipped

type _ByModel = dict[str, Sums]

COSTS_MORE = "Claude Code's own total is higher than the list price of the calls that only it shows."
MOST_TRIED = 10  # Ledgers that a fork may come from. Only its unseen calls make room for a wrong one.
ROUNDING = 1e-6  # Dollars.


class _Run(NamedTuple):
    """What a ledger counted over some time, and the responses of that time."""

    ledger: Ledger
    counted: _ByModel
    shown: list[Exchange]


def price_of_sum(usage: Usage, model: str) -> float:
    """`price` would take a sum of many prompts for one long one."""
    return sumprod(usage, rates(model)) / 1e6


def with_lifetimes(usage: Usage, options: Mapping[str, Any], model: str, usd: float) -> Usage | None:
    """One call's counts with its writes all for five minutes or all for an hour, whichever costs `usd`."""
    if models.find(model):
        for split in (usage, usage._replace(cache_write_5m=0, cache_write_1h=usage.written)):
            if abs(price(split, model) * multiplier_of(options, model) - usd) <= usd / 1_000:
                return split
    return None


def reconcile(bill: Bill, ledgers: Sequence[Ledger], sightings: Sequence[Exchange]) -> None:
    """Add what only the ledgers show. `sightings` are the responses of each file, copies included."""
    kept = {(each.id, each.usage.prompt): each for each in bill.exchanges}
    sessions = grouped(bill.exchanges, attrgetter("session"))
    seen_by_api = set()
    for each in sightings if len(sightings) > len(bill.exchanges) else ():
        if not each.claude_code:
            seen_by_api.add(each.id)
        elif (original := kept.get((each.id, each.usage.prompt), each)).session != each.session:
            sessions.setdefault(each.session, []).append(original)
    for session, responses in sessions.items():
        sessions[session] = sorted({id(e): e for e in responses}.values(), key=lambda e: e.at or 0)

    saved = [each for each in ledgers if each.kind == "cost-state"]
    have_saved = {each.session for each in saved}
    streams = grouped((each for each in ledgers if each.session not in have_saved), attrgetter("session"))
    runs = [*_saved_runs(saved, sessions)]
    runs += [_streamed_run(results, sessions.get(session, [])) for session, results in streams.items()]
    unmatched, settled_until = set(), {}
    for run in runs:
        # A gateway's log of the same calls also has those that Claude Code leaves out.
        if any(each.id in seen_by_api for each in run.shown) or _settle(run, bill):
            settled_until[run.ledger.session] = run.ledger.until
        else:
            unmatched.add(run.ledger.session)
    bill.compactions = {
        key: (session, at)
        for key, (session, at) in bill.compactions.items()
        if session in unmatched or (at or 0) >= settled_until.get(session, -inf)
    }


def _saved_runs(ledgers: Sequence[Ledger], sessions: Mapping[str, list[Exchange]]) -> Iterator[_Run]:
    """A `cost-state` is written on exit. A resumed session and a fork go on from it, under its start time."""
    settled: set[int] = set()
    for started, family in sorted(grouped(ledgers, attrgetter("started")).items()):
        earlier: list[Ledger] = []
        latest: dict[str, Ledger] = {}
        in_order = sorted(family, key=lambda each: (_size(each.by_model), each.until))
        copies = grouped(in_order, lambda each: (each.started or each.session, _size(each.by_model)))
        for ledger, *_ in copies.values():
            responses, since = sessions.get(ledger.session, []), []
            for index in reversed(range(bisect_left(responses, ledger.until, key=lambda each: each.at or 0))):
                if id(responses[index]) in settled:
                    break
                since.append(responses[index])
            settled.update(map(id, since))
            # A session may be older than its ledger. If the ledger has room for all of it, it is not.
            shown = [each for each in since if (each.at or inf) >= started]
            if len(shown) < len(since) and _covers(_minus(ledger.by_model, _sums(since))):
                shown = since
            base = latest.get(ledger.session) or (_forked_from(ledger, shown, earlier) if started else None)
            yield _Run(ledger, _minus(ledger.by_model, base.by_model if base else {}), shown)
            earlier.append(ledger)
            latest[ledger.session] = ledger


def _forked_from(ledger: Ledger, shown: list[Exchange], earlier: list[Ledger]) -> Ledger | None:
    """The largest of the earlier ledgers that leaves room for this run, so that nothing counts twice."""
    room = _minus(ledger.by_model, _sums(shown)) if earlier else {}
    fitting = bisect_right(earlier, _size(room), key=lambda each: _size(each.by_model))
    for index in reversed(range(fitting)[-MOST_TRIED:]):
        if _covers(_minus(room, earlier[index].by_model)):
            return earlier[index]
    return earlier[-1] if earlier else None


def _streamed_run(results: list[Ledger], shown: list[Exchange]) -> _Run:
    """An older `result` does not say which earlier ones it includes. The least total that fits is taken."""
    results = list({each.id: each for each in results}.values())
    running = [each for each in results if each.kind == "running total"]
    since = [each.by_model for each in results if each.kind == "since the last"]

    def largest(group: Iterable[Ledger]) -> _ByModel:
        return max((each.by_model for each in group), key=_size, default={})

    by_file = map(largest, grouped(running, attrgetter("file")).values())
    readings = [largest(running)], by_file, [each.by_model for each in running]
    totals, seen = [_total([*since, *reading]) for reading in readings], _sums(shown)
    return _Run(results[-1], next((each for each in totals if _covers(_minus(each, seen))), totals[0]), shown)


def _settle(run: _Run, bill: Bill) -> bool:
    """Whether the ledger accounts for every response of the run."""
    ledger, beyond = run.ledger, _minus(run.counted, _sums(run.shown))
    if not _covers(beyond):
        if (more := _size(beyond)) > 0:
            why = (
                f"its own totals count {more:,} more tokens than its responses, and cannot be matched to them"
            )
            bill.skipped.append(Skipped(ledger.file, 0, why))
        return False
    unsettled = grouped((each for each in run.shown if not each.final), lambda each: _family(each.model))
    for model, sums in beyond.items():
        # A stream shows a response as it begins, so the output that is missing may be that of any.
        partial = unsettled.get(model, [])
        is_unseen = bool(sums.input or sums.written or sums.read or (sums.output and not partial))
        output = sums.output // (len(partial) + 1) if is_unseen else 0
        usd = sums.usd - share_output(partial, sums.output - output)
        if is_unseen:
            bill.exchanges.append(_unseen(run, model, sums._replace(output=output, usd=usd)))
    return True


def _unseen(run: _Run, model: str, sums: Sums) -> Exchange:
    ledger, usd, caveats = run.ledger, None, []
    hour = min(max(sums.hour, 0), sums.written) if ledger.has_lifetimes else 0
    usage = Usage(sums.input, sums.written - hour, hour, sums.read, sums.output)
    if models.find(model):
        usd, listed = price_of_sum(usage, model), rates(model)
        usd += max(min(sums.searches * WEB_SEARCH_USD, sums.usd - usd), 0)
        premium = (listed.cache_write_1h - listed.cache_write_5m) / 1e6
        if usage.written and premium and not ledger.has_lifetimes:  # Then its dollars show them.
            hour = round((sums.usd - usd) / premium)
            if 0 <= hour <= usage.written:
                usage, usd = usage.plus(Usage(0, -hour, hour)), usd + hour * premium
            else:
                caveats.append(UNKNOWN_LIFETIME)
        caveats += [COSTS_MORE] * (sums.usd > usd + ROUNDING)
    at = max((each.at for each in run.shown if each.at is not None), default=ledger.at)
    name = next((each.model for each in run.shown if _family(each.model) == model), model)
    exchange = Exchange(f"{ledger.id} {model}", "", ledger.file, ledger.session, at, name, usage, usd)
    exchange.project, exchange.caveats = ledger.project, tuple(caveats)
    exchange.claude_code = exchange.is_sum = True
    return exchange


@lru_cache(maxsize=1_024)
def _family(model: str) -> str:
    """A ledger has the model as it was asked for, and a response may add its date."""
    name = models.api_id(model)
    stem, _, last = name.rpartition("-")
    return stem if len(last) == 8 and last.isdigit() and models.find(stem) else name


def _sums(responses: Iterable[Exchange]) -> _ByModel:
    parts = []
    for model, group in grouped(responses, attrgetter("model")).items():
        usage, usd = Usage.total([each.usage for each in group]), sum(each.usd or 0 for each in group)
        sums = Sums(usage.input, usage.written, usage.cache_read, usage.output, usage.cache_write_1h, 0, usd)
        parts.append({model: sums})
    return _total(parts)


def _total(parts: Iterable[_ByModel]) -> _ByModel:
    by_model = grouped((item for part in parts for item in part.items()), lambda item: _family(item[0]))
    return {m: Sums(*map(sum, zip(*(s for _, s in items), strict=True))) for m, items in by_model.items()}


def _minus(these: _ByModel, those: _ByModel) -> _ByModel:
    these, those = _total([these]), _total([those])
    return {m: Sums(*map(sub, these.get(m, Sums()), those.get(m, Sums()))) for m in these | those}


def _size(by_model: _ByModel) -> int:
    return sum(each.input + each.written + each.read + each.output for each in by_model.values())


def _covers(beyond: _ByModel) -> bool:
    return all(min(each.input, each.written, each.read, each.output) >= 0 for each in beyond.values())
