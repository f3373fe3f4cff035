"""Why one period cost more than the one before it, in five parts that add up to the difference.

A period's bill is its requests, times the tokens of a mean request, times the price of a token. Tokens are
weighed as one model prices them, so that a change of model shows in the price alone.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date, timedelta
from math import sumprod
from operator import attrgetter
from typing import NamedTuple

from ctxlab.accounting.content import Json
from ctxlab.accounting.usage import Usage
from ctxlab.audit.bill import day_of, grouped
from ctxlab.audit.exchange import Exchange
from ctxlab.audit.explain import cache_misses
from ctxlab.audit.threads import Thread
from ctxlab.audit.workers import Mapper

WEIGHTS = (1, 1.25, 2, 0.1, 5)  # Of each class in `Usage`: its usual price, with uncached input at 1.


class _Period(NamedTuple):
    requests: int
    price: float  # Of a weighed token.
    parts: dict[str, float]  # The weighed tokens of a mean request.
    facts: Json
    projects: dict[str, float]  # Dollars.


def change(
    exchanges: Sequence[Exchange], threads: Sequence[Thread], split: date | None = None, mapper: Mapper = map
) -> Json | None:
    """Compare the days before `split` with the rest; by default, the two halves. None if there is one day."""
    priced = grouped((each for each in exchanges if each.at is not None and each.usd), lambda e: day_of(e.at))
    if split is None and len(priced) < 2:
        return None
    if not priced or (split and not min(priced) < str(split) <= max(priced)):
        raise ValueError(f"The logs need priced requests both before {split} and from that day on.")
    first, last = date.fromisoformat(min(priced)), date.fromisoformat(max(priced))
    span = (last - first).days + 1
    # Of an odd number of days the middle one is left out, or the longer half would seem to have grown.
    lengths = ((split - first).days, (last - split).days + 1) if split else (span // 2, span // 2)
    starts = first, last - timedelta(lengths[1] - 1)
    missed: Counter[str] = Counter()
    for by_day in mapper(_missed_by_day, threads):
        missed.update(by_day)

    def period(start: date, length: int) -> _Period:
        days = [day for day in sorted(priced) if 0 <= (date.fromisoformat(day) - start).days < length]
        return _period([each for day in days for each in priced[day]], sum(missed[day] for day in days))

    a, b = map(period, starts, lengths)
    requests, prices = (a.requests, b.requests), (a.price, b.price)
    tokens = sum(a.parts.values()), sum(b.parts.values())
    projects = {
        name: {
            "before": (was := a.projects.get(name, 0)),
            "after": (now := b.projects.get(name, 0)),
            "usd": now - was,
        }
        for name in a.projects | b.projects
    }
    return {
        "split": str(starts[1]),
        "before": a.facts | {"days": lengths[0]},
        "after": b.facts | {"days": lengths[1]},
        "usd": b.facts["usd"] - a.facts["usd"],
        "usd_by_cause": {
            "more_requests": (b.requests - a.requests) * _mean_product(prices, tokens),
            **{name: (b.parts[name] - a.parts[name]) * _mean_product(requests, prices) for name in a.parts},
            "dearer_models": (b.price - a.price) * _mean_product(requests, tokens),
        },
        "by_project": dict(sorted(projects.items(), key=lambda each: -abs(each[1]["usd"]))),
    }


def _missed_by_day(thread: Thread) -> dict[str, float]:
    """The weighed tokens that cache misses added."""
    missed: dict[str, float] = defaultdict(float)
    for miss in cache_misses(thread):
        if miss["usd"]:
            usage = thread.requests[miss["request"] - 1].opening
            hit = usage.reading(usage.cache_read + miss["tokens"])
            missed[day_of(miss["time"])] += sumprod(usage, WEIGHTS) - sumprod(hit, WEIGHTS)
    return missed


def _period(exchanges: Sequence[Exchange], missed: float) -> _Period:
    count, usd = len(exchanges), sum(each.usd or 0 for each in exchanges)
    usage = Usage.total(each.usage for each in exchanges)
    weighed, output = sumprod(usage, WEIGHTS), usage.output * WEIGHTS[-1]
    parts = {"longer_contexts": weighed - output - missed, "more_misses": missed, "more_output": output}
    days = [day_of(each.at) for each in exchanges]
    facts = {"from": min(days), "to": max(days), "requests": count, "usd": usd}
    contexts = [each.usage.prompt for each in exchanges if not each.is_sum]  # A sum is of many prompts.
    facts["mean_context"] = round(sum(contexts) / (len(contexts) or 1))
    projects = grouped(exchanges, attrgetter("project"))
    paid = {name: sum(each.usd or 0 for each in own) for name, own in projects.items()}
    means = {name: part / count for name, part in parts.items()}
    return _Period(count, usd / (weighed or 1), means, facts, paid)


def _mean_product(one: tuple[float, float], other: tuple[float, float]) -> float:
    """The two other factors, averaged over every order in which three can change: Shapley's weights."""
    return (one[0] * other[0] + one[1] * other[1]) / 3 + (one[0] * other[1] + one[1] * other[0]) / 6
