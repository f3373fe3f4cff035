"""The simulator against recorded Claude traffic. `pytest -s` prints the figures of docs/simulator.md."""

import gzip
import json
from collections import defaultdict
from datetime import datetime
from functools import cache

import pytest

import ctxlab
from ctxlab.accounting import rules
from ctxlab.accounting.cache import Cache
from ctxlab.accounting.parts import parse
from ctxlab.accounting.serve import bill_input
from ctxlab.accounting.tokens import Uncountable
from ctxlab.accounting.usage import Usage
from ctxlab.commands.verify import compare, size_errors


@cache
def load(path):
    """Every exchange. A successful one gains `result`: its comparison, or None if it cannot be counted."""
    with gzip.open(path, "rt", encoding="utf-8") as file:
        exchanges = [json.loads(line) for line in file]
    caches, clocks = defaultdict(Cache), defaultdict(float)
    for exchange in exchanges:
        name = exchange["conversation"]
        if exchange["time"]:
            clocks[name] = datetime.fromisoformat(exchange["time"]).timestamp()
        if exchange["status"] == 200:
            try:
                exchange["result"] = compare(
                    caches[name], exchange["request"], exchange["response"], clocks[name]
                )
            except Uncountable:
                exchange["result"] = None
    return exchanges


@pytest.fixture
def traffic(shared):
    return load(shared / "traffic" / "exchanges.jsonl.gz")


@pytest.fixture
def answered(traffic):
    return [exchange for exchange in traffic if exchange["status"] == 200]


def searched(exchange):
    return any(
        block["type"] == "tool_search_tool_result" for block in exchange["response"].get("content", [])
    )


def plain(exchange):
    return not {"image", "document", "server_tool", "tool_search", "compaction"} & set(exchange["tags"])


@pytest.mark.parametrize(
    ("name", "chosen", "at_least", "median_limit", "p95_limit"),
    [
        ("text and tools", plain, 1_100, 0.005, 0.05),
        (
            "new tokenizer",
            lambda x: plain(x) and parse(x["request"]).model.tokenizer != "3.0",
            60,
            0.005,
            0.05,
        ),
        ("deferred tools", lambda x: "tool_search" in x["tags"] and not searched(x), 45, 0.01, 0.05),
        ("a search's two passes", searched, 5, 0.02, 0.05),
        ("images", lambda x: "image" in x["tags"], 20, 0.005, 0.1),
        ("compaction", lambda x: "compaction" in x["tags"], 2, 0.005, 0.005),
    ],
)
def test_prompt_size(answered, name, chosen, at_least, median_limit, p95_limit):
    results = [exchange["result"] for exchange in answered if exchange["result"] and chosen(exchange)]
    median, p95 = size_errors(results)
    exact = sum(result.size_error == 0 for result in results)
    print(f"\n{name}: {len(results)} requests, {exact} exact, median {median:.2%}, 95th percentile {p95:.2%}")
    assert len(results) >= at_least
    assert median <= median_limit
    assert p95 <= p95_limit


def test_the_newest_models_and_compaction_on_demand(shared):
    lines = (shared / "exports" / "pydantic-ai-newest-models.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    for row in rows:
        request = row["request"]
        content = [{"type": "compaction", "content": "A summary."}] if "compaction" in request else []
        (usage,) = bill_input(Cache(), parse(request), content, 0)
        assert usage.prompt == row["input_tokens"], row["path"]
    assert len(rows) == 11


def test_count_tokens_is_the_size_that_is_billed(answered):
    for exchange in filter(plain, answered[::10]):
        assert ctxlab.count_tokens(exchange["request"]) == exchange["result"].predicted.prompt


def test_cache_in_conversations_that_start_cold(answered):
    conversations = defaultdict(list)
    for exchange in answered:
        if "usage" in exchange["response"]:
            conversations[exchange["conversation"]].append(exchange)
    cold = [
        exchange
        for turns in conversations.values()
        if not Usage.from_api(turns[0]["response"]["usage"]).cache_read
        and not any("server_tool" in turn["tags"] for turn in turns)
        for exchange in turns
        if "cache" in exchange["tags"]
    ]
    # A request that cannot be counted is a failure here if it used the cache.
    used = [x for x in cold if (u := Usage.from_api(x["response"]["usage"])).prompt > u.input]
    unused = [x for x in cold if x not in used and x["result"]]
    for name, group in ("read or wrote", used), ("marked, but cached nothing", unused):
        agreeing = sum(bool(x["result"] and x["result"].cache_agrees) for x in group)
        uncountable = sum(not x["result"] for x in group)
        print(f"\n{name}: {agreeing} of {len(group)} agree; {uncountable} cannot be counted")
        assert len(group) > 90
        assert agreeing >= 0.95 * len(group)


def test_every_successful_response_is_priced(answered):
    prices = [ctxlab.cost(x["response"]) for x in answered if x["endpoint"] == "/v1/messages"]
    print(
        f"\n{len(prices)} priced; {sum(not x['result'] for x in answered)} of {len(answered)} not countable"
    )
    assert len(prices) > 1_400
    assert prices.count(0) == 1  # One response reports no tokens at all.


def faults(exchange):
    """The recordings predate the ban on sampling settings, and some lost their beta header."""
    body = {key: value for key, value in exchange["request"].items() if key not in rules.SAMPLING}
    found = rules.faults(parse(body), exchange["betas"], counting="count_tokens" in exchange["endpoint"])
    return [fault for fault in found if exchange["betas"] or "needs the beta" not in fault]


def test_nothing_that_claude_accepted_is_refused(answered):
    assert [fault for exchange in answered for fault in faults(exchange)] == []


def test_real_refusals_are_reproduced(traffic):
    def refused(exchange):
        try:
            return bool(faults(exchange))
        except ValueError:
            return True

    real = [x for x in traffic if x["status"] == 400 and "body_elided" not in x["notes"]]
    missed = [x for x in real if not refused(x)]
    print(f"\n{len(real) - len(missed)} of {len(real)} refusals reproduced")
    # Most limits on compiling a strict schema are not simulated.
    assert all(any(tool.get("strict") for tool in x["request"]["tools"]) for x in missed)
    assert len(real) - len(missed) >= 9
