"""A plan counts long texts from a sample."""

import inspect
import json
import random

import pytest
from loopback import ask

import ctxlab
from ctxlab.experiments import sampled
from ctxlab.experiments.plan import estimate
from ctxlab.sources.worst_case import worst_case

SOURCE = inspect.getsource(inspect)


def cached(text, question):
    return ask([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}, *question])


def test_a_small_plan_is_counted_exactly_wherever_its_text_is():
    text = SOURCE[:3_000]
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text}}
    request = ask([document], system=text)
    request["messages"] += [
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": text}]},
    ]
    assert estimate(1, [request]).tokens == ctxlab.count_tokens(request)


def test_a_large_plan_is_within_two_percent_and_its_reservation_is_exact(monkeypatch):
    rng = random.Random(1)
    rows = json.dumps([{"id": rng.randrange(10**6), "ok": True} for _ in range(2_000)], separators=(",", ":"))
    texts = [SOURCE[start : start + 40_000] for start in (0, 40_000, 80_000)] + [rows, "Be brief. " * 50_000]
    requests = [cached(text, [{"type": "text", "text": f"Why {n}?"}]) for text in texts for n in range(3)]
    counted, count = [], sampled.text_tokens
    monkeypatch.setattr(
        sampled, "text_tokens", lambda text, model: counted.append(text) or count(text, model)
    )
    quick = estimate(15, requests)
    assert max(map(len, counted)) <= 300
    monkeypatch.setattr(sampled, "COUNTED_WHOLE", 10**9)
    exact = estimate(15, requests)
    assert exact.tokens == sum(map(ctxlab.count_tokens, requests))
    assert (quick.tokens, quick.usd) == pytest.approx((exact.tokens, exact.usd), rel=0.02)
    assert quick.largest_reservation_usd == max(map(worst_case, requests))
