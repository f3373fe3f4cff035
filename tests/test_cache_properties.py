"""The cache and the marker search against slow, obvious versions of the same rules."""

import sys
from dataclasses import replace
from itertools import accumulate, combinations, groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctxlab
from ctxlab.accounting.cache import Cache
from ctxlab.accounting.diagnose import best_markers
from ctxlab.accounting.models import model
from ctxlab.accounting.prompt import Block, Prompt
from ctxlab.accounting.request import prompt_of
from ctxlab.accounting.tokens import text_tokens
from ctxlab.accounting.usage import Usage, price

MODEL = "claude-opus-5"
gaps = st.sampled_from([0, 100, 299, 300, 1_000, 3_600])
block = st.builds(
    lambda kind, size: Block(kind, (kind, size), size),
    st.sampled_from(["text", "text", "tool_use", "tool_result"]),
    st.sampled_from([1, 200, 512]),
)


@st.composite
def sessions(draw):
    """Requests that each cut back and extend the one before, with legal markers."""
    blocks, steps = [], []
    for _ in range(draw(st.integers(2, 6))):
        keep = max(len(blocks) - draw(st.sampled_from([0, 0, 0, 1, 5, 99])), 0)
        padding = [Block("text", "pad", 3)] * draw(st.sampled_from([0, 0, 17, 18, 19]))
        blocks = blocks[:keep] + padding + draw(st.lists(block, min_size=1, max_size=4))
        back = draw(st.sets(st.sampled_from([0, 0, 0, 1, 2, 20, 99]), max_size=4))
        places, hours = sorted({max(len(blocks) - 1 - b, 0) for b in back}), draw(st.integers(0, 2))
        markers = [(place, "1h" if rank < hours else "5m") for rank, place in enumerate(places)]
        steps.append((keep, blocks, markers, draw(gaps)))
    return steps


def naive(entries, blocks, markers, now):
    """`entries` maps whole prefixes to (expiry, lifetime). Nothing is hashed or carried along."""

    def size(end):
        return sum(b.tokens for b in blocks[:end])

    def position(end):
        runs = groupby(blocks[:end], lambda b: b.kind)
        return sum(len(list(run)) if kind == "text" else 1 for kind, run in runs)

    def alive(end):
        return entries.get(tuple(blocks[:end]), (0, 0))[0] > now

    marked = [(place + 1, {"5m": 300, "1h": 3_600}[ttl]) for place, ttl in markers if size(place + 1) >= 512]
    hits = {
        max(
            (end for end in range(1, mark + 1) if alive(end) and position(mark) - position(end) < 20),
            default=0,
        )
        for mark, _ in marked
    }
    for end in hits - {0}:
        lifetime = entries[tuple(blocks[:end])][1]
        entries[tuple(blocks[:end])] = (now + lifetime, lifetime)
    for end, lifetime in marked:
        if not alive(end):
            entries[tuple(blocks[:end])] = (now + lifetime, lifetime)
    a = size(max(hits, default=0))
    b = max([a] + [size(end) for end, lifetime in marked if lifetime == 3_600])
    c = max([a] + [size(end) for end, _ in marked])
    return Usage(size(len(blocks)) - c, c - b, b - a, a)


@given(sessions())
def test_the_incremental_cache_agrees_with_a_naive_one(steps):
    cache, prompt, entries, now = Cache(), Prompt(), {}, 0
    for keep, blocks, markers, gap in steps:
        now += gap
        prompt.truncate(keep)
        prompt.extend(blocks[keep:])
        usage = cache.serve(model(MODEL), prompt, now, markers)
        assert usage == naive(entries, blocks, markers, now)
        assert min(usage) >= 0
        assert usage.prompt == sum(b.tokens for b in blocks)


PASSAGES = [f"{name} {'text ' * size}" for name, size in (("a", 5), ("b", 300), ("c", 600))]
conversations = st.lists(st.lists(st.sampled_from(PASSAGES), min_size=3, max_size=3), min_size=1, max_size=4)


def request_of(passages, markers=()):
    blocks = [{"type": "text", "text": passage} for passage in passages]
    for place, ttl in markers:
        blocks[place]["cache_control"] = {"type": "ephemeral", "ttl": ttl}
    return {"model": MODEL, "system": blocks[:1], "messages": [{"role": "user", "content": blocks[1:]}]}


@given(conversations, st.sets(st.integers(0, 2)), st.booleans())
def test_markers_never_change_the_size(conversation, places, automatic):
    cache = Cache()
    for passages in conversation:
        marked = request_of(passages, [(place, "1h") for place in places])
        marked["cache_control"] = {"type": "ephemeral", "ttl": "1h"} if automatic else None
        assert cache.serve(model(MODEL), prompt_of(marked), 0).prompt == ctxlab.count_tokens(
            request_of(passages)
        )


@settings(max_examples=40)
@given(conversations, st.lists(gaps, min_size=4, max_size=4))
def test_no_fixed_placement_beats_the_best_markers(conversation, waits):
    times = list(accumulate(waits))[: len(conversation)]

    def usd(requests):
        cache = Cache()
        served = (
            cache.serve(model(MODEL), prompt_of(r), now) for r, now in zip(requests, times, strict=True)
        )
        return sum(price(usage, MODEL) for usage in served)

    placements = [
        [(place, "1h" if rank < hours else "5m") for rank, place in enumerate(places)]
        for size in range(4)
        for places in combinations(range(3), size)
        for hours in range(size + 1)
    ]
    best = best_markers([request_of(passages) for passages in conversation], times)
    assert usd(best.requests) == pytest.approx(best.usd)
    assert (
        best.usd <= min(usd([request_of(p, markers) for p in conversation]) for markers in placements) + 1e-9
    )


def test_models_do_not_share_entries():
    cache, prompt = Cache(), Prompt([Block("text", "same", 600, "5m")])
    twin = replace(model(MODEL), id="twin")
    assert [cache.serve(facts, prompt, 0).cache_read for facts in (model(MODEL), twin, twin)] == [0, 0, 600]


@pytest.mark.parametrize("drafted", [False, True])
def test_expired_entries_go_and_live_ones_stay(drafted):
    cache, facts, most = Cache(), model("claude-sonnet-5-6"), 0
    lasting = Prompt([Block("system", "lasting", 1_000, "1h")])
    cache.serve(facts, lasting, 0)
    for second in range(3_500):
        view = cache.draft() if drafted else cache
        view.serve(facts, Prompt([Block("text", second, 1_000, "5m")]), second)
        if drafted:
            cache.publish(view)
        most = max(most, len(cache._entries))
    assert most < 1_100
    assert cache.serve(facts, lasting, 3_500).cache_read == 1_000


def test_counting_keeps_no_text():
    text = "Nobody else counts these words. " * 20
    holders = sys.getrefcount(text)
    assert text_tokens(text, "claude-sonnet-5-6") == text_tokens(text, "claude-sonnet-5-6") > 100
    assert sys.getrefcount(text) == holders
