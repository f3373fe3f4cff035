"""A replay that passes over steady stretches gives the outcome of one that works out every request."""

import math
import random
from collections import Counter

import pytest
from msgspec import structs

from ctxlab.accounting.billing import Session
from ctxlab.accounting.policies import CapOutput, ClearToolResults, Compact, Policy
from ctxlab.accounting.usage import Usage
from ctxlab.audit import steady
from ctxlab.audit.exchange import BlockReader, Detail, Exchange, billed
from ctxlab.audit.replayed import Replayed, Rules
from ctxlab.audit.threads import thread_of

# The second has a higher price for long prompts, and the third caches nothing under 4,096 tokens.
MODELS = ("claude-opus-4-7", "claude-haiku-5-5", "claude-haiku-4-5")


def random_thread(rng):
    """Mostly steady, with every kind of event that a log can show."""

    def now_and_then():
        return rng.random() < unrest

    unrest, step = rng.choice([0, 0.01, 0.04]), rng.choice([300, 6_000])
    model, hour, prefix = rng.choice(MODELS), rng.random() < 0.3, rng.choice([300, 5_000, 20_000])
    mixes, reader, exchanges = rng.random() < 0.2, BlockReader("blocks"), []
    size, cached, at, reply = prefix, 0, 0, []
    for number in range(rng.randint(2, 90)):
        padding = " It was packed. " * 9 * (rng.random() < 0.15)
        said = f"{padding}ORD-{9_001 + number} is late.{padding}"
        results = [{"type": "tool_result", "tool_use_id": call["id"], "content": said} for call in reply]
        texts = [{"type": "text", "text": "Go on."}] * (rng.randint(15, 22) if now_and_then() else 1)
        arrived = list(reader.of([*reply, *results, *texts], 0, {}))
        size, compacted = size + rng.randint(0, step), now_and_then()
        if compacted:
            size, cached = prefix + 900, prefix
        elif now_and_then():
            size = max(size - rng.randint(step, 6 * step), prefix)
        if mixes and now_and_then():
            model, hour = rng.choice(MODELS), rng.random() < 0.5
        pause = rng.choice([400, 4_000]) if now_and_then() else rng.choice([5, 200])
        uncached = size if now_and_then() else rng.choice([0, 3, 200])
        read = rng.randint(0, size) if now_and_then() else cached * (pause < (3_600 if hour else 300))
        read, cached, at = min(read, size - uncached), size - uncached, at + pause
        usage = Usage(uncached, (cached - read) * (not hour), (cached - read) * hour, read, 50)
        given = {"order": f"ORD-{9_001 + rng.randint(0, number)}"}
        reply = [{"type": "tool_use", "id": f"t{number}", "name": "lookup", "input": given}]
        options = {"service_tier": "batch"} if now_and_then() else {}
        response = {"model": model, "usage": usage.to_api() | options, "content": reply}
        exchanges.append(Exchange("", "", "", "", at, *billed(response)))
        exchanges[-1].detail = Detail(response, at, 0, arrived, compacted)
    return thread_of(exchanges)


def random_rules(rng, peak):
    rule = Compact(
        rng.randint(peak // 3, peak),
        summary_tokens=rng.choice([200, 3_000]),
        restart_tokens=rng.choice([None, 4_000]),
        prefix_cached=rng.choice([1, 0.5]),
    )
    cap, reread = rng.choice([None, CapOutput(rng.choice([10, 60, 60]))]), rng.choice([0, 0, 0, 0.5])
    return Rules(
        Policy(cap=cap, compact=rng.choice([rule, rule, None])),
        model=rng.choice([None, None, None, *MODELS]),
        ttl=rng.choice([None, None, "5m", "1h"]),
        reread=reread,
        refetch=not reread and rng.random() < 0.5,
        dropped=rng.choice([0, 0, 200, 4_000]),
        counts_losses=rng.random() < 0.7,
    )


def results(thread, rules):
    """The dollars, and what must be exactly the same."""
    replayed = Replayed(thread)
    outcomes = [replayed.outcome(each) for each in (Rules(), *rules)]
    usd = [replayed.usd_by_rules_alone(), *(each.usd for each in outcomes)]
    return usd, [(each.repriced[1:], each.lost) for each in outcomes]


def test_passing_over_steady_requests_changes_no_outcome(monkeypatch):
    rng, seen, bill = random.Random(0), Counter(), Session.request
    monkeypatch.setattr(Session, "request", lambda *given: seen.update([steady.SHORTEST]) or bill(*given))
    for _ in range(300):
        thread = random_thread(rng)
        rules = [random_rules(rng, Replayed(thread).peak) for _ in range(3)]
        usd, rest = results(thread, rules)
        with monkeypatch.context() as patch:
            patch.setattr(steady, "SHORTEST", math.inf)
            slow_usd, slow_rest = results(thread, rules)
        assert usd == pytest.approx(slow_usd, rel=1e-12)
        assert rest == slow_rest
        seen["lost"] += sum(len(lost) for _, lost in rest)
    assert seen[steady.SHORTEST] < 0.7 * seen[math.inf] and seen["lost"] > 1_000


def test_the_rows_of_each_request_add_up_to_the_outcome():
    rng = random.Random(2)
    for replayed in (Replayed(random_thread(rng)) for _ in range(300)):
        rules = structs.replace(random_rules(rng, replayed.peak), refetch=False)
        rows, outcome = replayed.rows(rules), replayed.outcome(rules)
        assert outcome.usd == pytest.approx(sum(row.usd for row in rows), rel=1e-12)
        assert outcome.repriced.peak_context == max(row.context for row in rows)
        assert outcome.repriced.fits == all(row.fits for row in rows)


def test_a_policy_that_never_acts_has_exactly_the_outcome_of_none():
    rng, idle = random.Random(1), Rules(Policy(clear=ClearToolResults(10**9)))
    for replayed in (Replayed(random_thread(rng)) for _ in range(40)):
        assert replayed.outcome(idle) == replayed.outcome(Rules())
