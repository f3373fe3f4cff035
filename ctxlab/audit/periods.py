"""Why one period cost more than the one before it, in five parts that add up to the difference.

A period's bill is its requests, times the tokens of a mean request, times the price of a token. Tokens are
weighed as one model prices them, so that a change of model shows in the price alone.
"""

from collections.abc import Sequence
from datetime import date, timedelta
from math import sumprod
from typing import NamedTuple

from ctxlab.accounting.content import Json
from ctxlab.accounting.usage import Usage
from ctxlab.audit.bill import day_of
from ctxlab.audit.exchange import Exchange
from ctxlab.audit.explain import cache_misses
from ctxlab.audit.threads import Thread

WEIGHTS = (1, 1.25, 2, 0.1, 5)  # Of each class in `Usage`: its usual price, with uncached input at 1.


class _Period(NamedTuple):
    requests: int
    price: float  # Of a weighed token.
    parts: dict[str, float]  # The weighed tokens of a mean request.
    facts: Json


def change(
    exchanges: Sequence[Exchange], threads: Sequence[Thread], split: date | None = None
) -> Json | None:
    """Compare the days before `split` with the rest; by default, the two halves. None if there is one day."""
    priced = [each for each in exchanges if each.at is not None and each.usd]
    days = sorted({day_of(each.at) for each in priced})
    if split is None:
        if len(days) < 2:
            return None
        first, last = date.fromisoformat(days[0]), date.fromisoformat(days[-1])
        split = first + timedelta(((last - first).days + 1) // 2)
    if not days or not days[0] < str(split) <= days[-1]:
        raise ValueError(f"The logs need priced requests both before {split} and from that day on.")
    missed = [0.0, 0.0]
    for thread in threads:
        for miss in cache_misses(thread):
            if miss["time"] is not None and miss["usd"]:
                usage = thread.requests[miss["request"] - 1].opening
                hit = usage.reading(usage.cache_read + miss["tokens"])
                missed[day_of(miss["time"]) >= str(split)] += sumprod(usage, WEIGHTS) - sumprod(hit, WEIGHTS)
    a = _period([each for each in priced if day_of(each.at) < str(split)], missed[0])
    b = _period([each for each in priced if day_of(each.at) >= str(split)], missed[1])
    requests, prices = (a.requests, b.requests), (a.price, b.price)
    tokens = sum(a.parts.values()), sum(b.parts.values())
    return {
        "split": str(split),
        "before": a.facts | {"days": (split - date.fromisoformat(days[0])).days},
        "after": b.facts | {"days": (date.fromisoformat(days[-1]) - split).days + 1},
        "usd": b.facts["usd"] - a.facts["usd"],
        "usd_by_cause": {
            "more_requests": (b.requests - a.requests) * _mean_product(prices, tokens),
            **{name: (b.parts[name] - a.parts[name]) * _mean_product(requests, prices) for name in a.parts},
            "dearer_models": (b.price - a.price) * _mean_product(requests, tokens),
        },
    }


def _period(exchanges: Sequence[Exchange], missed: float) -> _Period:
    count, usd = len(exchanges), sum(each.usd or 0 for each in exchanges)
    usage = Usage.total(each.usage for each in exchanges)
    weighed, output = sumprod(usage, WEIGHTS), usage.output * WEIGHTS[-1]
    parts = {"longer_contexts": weighed - output - missed, "more_misses": missed, "more_output": output}
    days = [day_of(each.at) for each in exchanges]
    facts = {"from": min(days), "to": max(days), "requests": count, "usd": usd}
    facts["mean_context"] = round(usage.prompt / count)
    return _Period(count, usd / (weighed or 1), {name: part / count for name, part in parts.items()}, facts)


def _mean_product(one: tuple[float, float], other: tuple[float, float]) -> float:
    """The two other factors, averaged over every order in which three can change: Shapley's weights."""
    return (one[0] * other[0] + one[1] * other[1]) / 3 + (one[0] * other[1] + one[1] * other[0]) / 6
