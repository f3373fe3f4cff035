import random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from ctxlab.accounting.billing import FETCH_TOKENS, Observed, Turn
from ctxlab.accounting.cache import Cache
from ctxlab.accounting.history import PLACEHOLDER_TOKENS, TINY_TOKENS
from ctxlab.accounting.models import add_model, model
from ctxlab.accounting.policies import (
    CapOutput,
    ClearThinking,
    ClearToolResults,
    Compact,
    Memory,
    Policy,
    Truncate,
)
from ctxlab.accounting.prompt import Block, Prompt
from ctxlab.accounting.session import (
    described,
    on_model,
    run_session,
    starts_to_pay,
    total_usd,
    usd_in_traffic,
)
from ctxlab.accounting.usage import Usage, price

SONNET = "claude-sonnet-5-6"
SYSTEM = Block("system", "system", 10_000)


def result(name, tokens):
    return Block("tool_result", name, tokens, None, "read")


def text(name, tokens):
    return Block("text", name, tokens)


@pytest.mark.parametrize(
    ("policy", "tokens", "gateway", "uncached", "cached"),
    [(Policy(), 2_600_000, 0.133, 5.40, 0.724), (Policy(cap=CapOutput(500)), 830_000, 0.0445, 1.86, 0.3346)],
)
def test_the_worked_example(policy, tokens, gateway, uncached, cached):
    add_model("gateway", input=0.05, output=0.15)
    turns = described(40, SONNET, result=dict.fromkeys((10, 20, 30), 30_000), resend_output=False)
    assert sum(row.usage.prompt for row in run_session(turns, policy)) == tokens
    assert total_usd(run_session(on_model(turns, SONNET), policy, None)) == pytest.approx(uncached)
    assert total_usd(run_session(turns, policy)) == pytest.approx(cached)
    on_gateway = [turn._replace(model="gateway") for turn in turns]
    assert total_usd(run_session(on_gateway, policy, None)) == pytest.approx(gateway)


@pytest.mark.parametrize(("cleared", "pays_back_on"), [(500, 1_150), (40_000, 15)])
def test_an_edit_is_charged_for_rewriting_what_lies_behind_it(cleared, pays_back_on):
    first = [SYSTEM, result("old", cleared + PLACEHOLDER_TOKENS), text("behind", 50_000 - PLACEHOLDER_TOKENS)]
    turns = [Turn(0, "claude-opus-5", first, 0), Turn(1, "claude-opus-5", [result("new", 100)], 0)]
    turns += [Turn(2, "claude-opus-5", [], 0)]
    kept, edited = run_session(turns), run_session(turns, Policy(clear=ClearToolResults(0, keep=1)))
    saving = kept[2].usd - edited[2].usd
    assert edited[1].usd - kept[1].usd + saving == pytest.approx(0.2875)
    assert pays_back_on - 1 < round(0.2875 / saving, 6) <= pays_back_on


def test_the_summarising_pass_is_in_the_bill():
    turns = [Turn(0, "claude-opus-5", [Block("system", "s", 19_500), text("history", 160_500)], 1_000)]
    [row] = run_session(turns, Policy(compact=Compact(summary_tokens=3_500)), ttl=None)
    assert (row.usage, row.context, row.edit) == (Usage(203_000, output=4_500), 23_000, "compact")
    assert row.usd == pytest.approx(1.1275)


def test_each_pass_is_priced_in_its_own_long_prompt_tier():
    turns = [Turn(0, "claude-haiku-5-5", [text("history", 200_000)], 0)]
    [row] = run_session(turns, Policy(compact=Compact(summary_tokens=1_000)), ttl=None)
    assert row.usd == pytest.approx((200_000 * 0.5 + 1_000 * 2.5 + 1_000 * 0.1) / 1e6)


@pytest.mark.parametrize(
    ("bills", "turn"), [([1, 0.5, 2, 0, 1], 4), ([0, 1, 1, 1, 3], None), ([1] * 5, None)]
)
def test_a_policy_pays_from_the_last_time_it_pulls_ahead(bills, turn):
    baseline = [row._replace(usd=1) for row in run_session(described(5, SONNET))]
    rows = [row._replace(usd=usd) for row, usd in zip(baseline, bills, strict=True)]
    assert starts_to_pay(rows, baseline) == turn


def test_rows_make_a_tidy_table():
    turns = described(
        3, SONNET, base=1_000, task=50, output=[100, 200, 300], result={2: 700}, gap=[10, 400, 0]
    )
    table = pd.DataFrame(run_session(turns))
    assert table[["at", "context", *Usage._fields]].to_numpy().tolist() == [
        [0, 1_050, 0, 1_050, 0, 0, 100],
        [10, 1_150, 0, 100, 0, 1_050, 200],
        [410, 2_050, 0, 2_050, 0, 0, 300],
    ]
    assert not table.map(lambda value: isinstance(value, tuple)).any(axis=None)


def test_a_warm_base_is_read_but_still_expires():
    rows = run_session(described(2, SONNET, base=5_000, task=100, output=0, gap=400, warm=True))
    assert [row.usage for row in rows] == [Usage(0, 100, 0, 5_000), Usage(0, 5_100)]


def test_a_compaction_can_restart_with_more_than_its_summary():
    rule = Compact(50_000, summary_tokens=2_000, restart_tokens=9_000, prefix_cached=0.25)
    turns = described(3, SONNET, base=8_000, output=0, result={1: 60_000})
    _, compacted, following = run_session(turns, Policy(compact=rule), reread=1)
    assert compacted.usage == Usage(0, 60_000 + 6_000 + 9_000, 0, 8_000 + 2_000, 2_000)
    assert following.usage == Usage(cache_read=17_000)


@pytest.mark.parametrize(
    ("name", "per_day", "prefix", "steps", "ttl", "month"),
    [
        (SONNET, 100, 20_000, 8, "5m", 402),
        *[("claude-haiku-4-5", 3_000, 3_000, 1, ttl, 405) for ttl in (None, "5m", "1h")],
    ],
)
def test_a_month_of_conversations(name, per_day, prefix, steps, ttl, month):
    turns = described(steps, name, base=prefix, output=300, result=700, gap=360)
    assert 30 * per_day * usd_in_traffic(turns, per_day, ttl=ttl) == pytest.approx(month, abs=0.5)


@pytest.mark.parametrize(("per_day", "gap", "ttl"), [(40, 360, "5m"), (100, 60, "5m"), (10, 900, "1h")])
def test_traffic_costs_what_playing_it_through_one_cache_does(per_day, gap, ttl):
    rng, start, requests, conversations = random.Random(0), 0.0, [], 3_000
    for number in range(conversations):
        start += rng.expovariate(per_day / 86_400)
        requests += [(start + step * gap, number, step) for step in range(3)]
    cache, facts, paid = Cache(), model(SONNET), 0.0
    for at, number, step in sorted(requests):
        prompt = Prompt([SYSTEM, *(result((number, earlier), 700) for earlier in range(step))])
        paid += price(cache.serve(facts, prompt, at, [(0, ttl), (step, ttl)]), facts)
    turns = described(3, SONNET, base=SYSTEM.tokens, output=0, result=700, gap=gap)
    assert usd_in_traffic(turns, per_day, ttl=ttl) == pytest.approx(paid / conversations, rel=0.03)


def test_a_prompt_over_the_window_is_marked():
    rows = run_session(described(3, "claude-haiku-4-5", result=100_000))
    assert [row.fits for row in rows] == [True, True, False]


@pytest.mark.parametrize(
    "policy",
    [
        Policy(cap=CapOutput(20)),
        Policy(clear=ClearToolResults(0, keep=0)),
        Policy(compact=Compact(30_000, summary_tokens=0)),
        Policy(truncate=Truncate(0, 0)),
    ],
)
def test_lost_output_is_read_again_once(policy):
    turns = described(6, SONNET, output=0, result={1: 40_020, 2: 1})

    def carried(reread):
        return [row.context for row in run_session(turns, policy, reread=reread)]

    extra = [again - plain for again, plain in zip(carried(0.2), carried(0), strict=True)]
    assert 8_000 <= max(extra) <= 8_004
    if policy.clear or policy.truncate:
        assert extra[-1] <= PLACEHOLDER_TOKENS


def test_observed_misses_hits_and_uncached_tails_replace_the_rules():
    turns = [
        Turn(0, SONNET, [SYSTEM, text(0, 2_000)], 0, Observed(12_000, uncached=500, read_at_least=9_000)),
        Turn(1, SONNET, [text(1, 1_000)], 0, Observed(13_000, ttl="1h")),
        Turn(2, SONNET, [text(2, 1_000)], 0, Observed(14_000, read_at_most=12_200)),
        Turn(3, SONNET, [], 0, Observed(13_000, removed=frozenset({1}))),
        Turn(4, SONNET, [text("summary", 300)], 0, Observed(10_300, restart=True)),
    ]
    assert [row.usage for row in run_session(turns, ttl="logged")] == [
        Usage(500, 2_500, 0, 9_000),
        Usage(0, 0, 1_500, 11_500),
        Usage(0, 1_800, 0, 12_200),
        Usage(0, 1_000, 0, 12_000),
        Usage(0, 300, 0, 10_000),
    ]


def test_output_read_again_goes_when_the_log_drops_its_original():
    turns = [
        Turn(0, SONNET, [SYSTEM, result(0, 5_000)], 0),
        Turn(1, SONNET, [], 0, Observed(10_000, removed={0})),
    ]
    assert [row.context for row in run_session(turns, Policy(cap=CapOutput(9)), reread=1)] == [15_000, 10_000]


def test_an_observed_hit_does_not_cover_what_the_policy_changed():
    turns = [
        Turn(0, SONNET, [SYSTEM, result(0, 5_000), text(0.5, 5_000)], 0, Observed(20_000)),
        Turn(999, SONNET, [result(1, 100)], 0, Observed(20_100, read_at_least=20_000)),
    ]
    assert run_session(turns)[1].usage.cache_read == 20_000
    assert run_session(turns, Policy(clear=ClearToolResults(0, keep=1)))[1].usage.cache_read == 10_000


def test_another_model_counts_with_its_own_tokenizer():
    turns = described(2, "claude-sonnet-4-6", base=1_000, output=100, result=900)
    assert [row.context for row in run_session(on_model(turns, SONNET))] == [1_300, 2_600]
    assert on_model(on_model(turns, SONNET), "claude-sonnet-4-6") == turns


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: described(-1, SONNET), "steps"),
        (lambda: described(10**9, SONNET), "at most"),
        (lambda: described(3, SONNET, result={1: -5}), "result"),
        (lambda: described(3, SONNET, output=[1, 2]), "2 values for 3 steps"),
        (lambda: described(3, SONNET, output="500"), "output"),
        (lambda: described(3, SONNET, gap=float("nan")), "gap"),
        (lambda: run_session([], ttl="2h"), "ttl"),
        (lambda: run_session([], reread=1.5), "reread"),
        (lambda: run_session(described(1, "no-such-model")), "no-such-model"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


class Naive:
    """The same rules with no running totals, hashes or queues: every step rescans the whole prompt."""

    def __init__(self, policy, ttl):
        self.policy, self.ttl, self.entries = policy, ttl, {}
        self.blocks = []
        if policy.memory:
            self.add(-1, Block("tools", "memory", policy.memory.tool_tokens))

    def add(self, turn, block):
        self.blocks.append(structs.asdict(block) | {"turn": turn, "cleared": False})

    def size(self, blocks=None):
        return sum(block["tokens"] for block in (self.blocks if blocks is None else blocks))

    def of_kind(self, *kinds):
        return [block for block in self.blocks if block["kind"] in kinds]

    def bill(self, turn, output):
        total = self.size()
        if self.ttl is None:
            return Usage(total, output=output)
        names = [(block["identity"], block["cleared"]) for block in self.blocks]
        kinds = [block["kind"] for block in self.blocks]
        lifetime, hit, cached = {"5m": 300, "1h": 3_600}[self.ttl], 0, 0
        markers = {len(self.of_kind("tools", "system")), len(names)}
        markers = [n for n in markers if self.size(self.blocks[:n]) >= model(turn.model).min_cacheable]
        used = set(markers)
        for marker in markers:
            cached = max(cached, self.size(self.blocks[:marker]))
            for n in range(marker, 0, -1):
                steps = sum(
                    not (kinds[i] == kinds[i - 1] and kinds[i].startswith("tool_")) for i in range(n, marker)
                )
                if steps < 20 and self.entries.get((turn.model, *names[:n]), -1) > turn.at:
                    hit = max(hit, self.size(self.blocks[:n]))
                    used.add(n)
                    break
        self.entries |= {(turn.model, *names[:n]): turn.at + lifetime for n in used}
        writes = (cached - hit, 0) if self.ttl == "5m" else (0, cached - hit)
        return Usage(total - cached, *writes, hit, output)

    def to_clear(self):
        if not (rule := self.policy.clear):
            return []
        results = [block for block in self.of_kind("tool_result") if not block["cleared"]]

        def with_input(result):
            call = ("call", *result["identity"][1:]) if rule.clears_input_of(result["tool"]) else None
            return [result, *(block for block in self.blocks if block["identity"] == call)]

        uses = [with_input(block) for block in results if block["tool"] not in rule.exclude_tools]
        uses = [use for use in uses if self.size(use) > TINY_TOKENS]
        targets = [block for use in uses[: max(len(uses) - rule.keep, 0)] for block in use]
        frees = sum(max(block["tokens"] - PLACEHOLDER_TOKENS, 0) for block in targets)
        measure = self.size() if rule.trigger_unit == "input_tokens" else len(results)
        return targets if measure > rule.trigger and frees >= max(rule.clear_at_least, 1) else []

    def over(self, rule):
        conversation = self.size() - self.size(self.of_kind("tools", "system"))
        return rule and self.size() > rule.trigger and conversation > getattr(rule, "keep_tokens", -1)

    def request(self, number, turn):
        policy, passes, edits = self.policy, [], 0
        for block in turn.blocks:
            capped = policy.cap and block.kind == "tool_result" and block.tool in (policy.cap.tools or "ab")
            self.add(
                number,
                structs.replace(block, tokens=min(block.tokens, policy.cap.tokens)) if capped else block,
            )
        if policy.clear_thinking:
            stale = sorted({b["turn"] for b in self.of_kind("thinking")})[: -policy.clear_thinking.keep]
            self.blocks = [b for b in self.blocks if b["kind"] != "thinking" or b["turn"] not in stale]
        if policy.memory and (self.to_clear() or self.over(policy.compact) or self.over(policy.truncate)):
            passes.append(self.bill(turn, policy.memory.note_tokens))
        for block in self.to_clear():
            block |= {"tokens": min(block["tokens"], PLACEHOLDER_TOKENS), "cleared": True}
            edits += 1
        if self.over(policy.compact):
            passes.append(self.bill(turn, policy.compact.summary_tokens))
            self.blocks = self.of_kind("tools", "system")
            self.add(number, Block("compaction", ("summary", number), policy.compact.summary_tokens))
            edits += 1
        if self.over(policy.truncate):
            fixed = self.of_kind("tools", "system")
            rest = self.blocks[len(fixed) :]
            while self.size(rest) > policy.truncate.keep_tokens and rest[0]["turn"] < number:
                rest = [block for block in rest if block["turn"] != rest[0]["turn"]]
            self.blocks = fixed + rest
            edits += 1
        if policy.memory and edits:
            self.blocks = [block for block in self.blocks if block["identity"][0] != "notes"]
            passes.append(self.bill(turn, FETCH_TOKENS))
            self.add(number, Block("text", ("notes", number), policy.memory.note_tokens))
        passes.append(self.bill(turn, turn.output))
        return self.size(), Usage(*map(sum, zip(*passes, strict=True)))


@st.composite
def sessions(draw):
    sizes, at = st.integers(1, 3_000), 0
    turns = [Turn(0, SONNET, [Block("system", "system", draw(sizes)), text("task", draw(sizes))], 10)]
    for n in range(draw(st.integers(3, 14))):
        at += draw(st.sampled_from([1, 1, 200, 300, 4_000]))
        tools = draw(st.lists(st.sampled_from("ab"), max_size=3))
        blocks = [Block("thinking", ("thinking", n), draw(sizes))] if draw(st.booleans()) else []
        blocks += [text(("text", n, i), 7) for i in range(draw(st.sampled_from([1, 1, 17, 22])))]
        blocks += [Block("tool_use", ("call", n, i), 60, None, tool) for i, tool in enumerate(tools)]
        blocks += [Block("tool_result", ("result", n, i), draw(sizes), None, t) for i, t in enumerate(tools)]
        turns.append(Turn(at, draw(st.sampled_from([SONNET] * 4 + ["claude-haiku-4-5"])), blocks, 10))
    return turns


TRIGGERS, SOME_TOOLS = st.integers(0, 15_000), st.sampled_from([(), ("a",)])
CLEARING = {"keep": st.integers(0, 3), "exclude_tools": SOME_TOOLS, "clear_at_least": st.integers(0, 4_000)}
CLEARING["clear_tool_inputs"] = st.booleans() | SOME_TOOLS
POLICIES = st.builds(
    Policy,
    cap=st.none() | st.builds(CapOutput, st.integers(1, 2_000), SOME_TOOLS),
    clear_thinking=st.none() | st.builds(ClearThinking, st.integers(1, 3)),
    clear=st.none()
    | st.builds(ClearToolResults, TRIGGERS, **CLEARING)
    | st.builds(ClearToolResults, st.integers(0, 6), trigger_unit=st.just("tool_uses"), **CLEARING),
    compact=st.none() | st.builds(Compact, TRIGGERS, summary_tokens=st.integers(1, 900)),
    truncate=st.none() | TRIGGERS.map(lambda trigger: Truncate(trigger, trigger // 2)),
    memory=st.none() | st.just(Memory()),
)


@pytest.mark.parametrize("ttl", ["5m", "1h", None])
@given(turns=sessions(), policy=POLICIES)
def test_the_fast_path_agrees_with_a_naive_reference(turns, policy, ttl):
    naive = Naive(policy, ttl)
    expected = [naive.request(number, turn) for number, turn in enumerate(turns)]
    assert [(row.context, row.usage) for row in run_session(turns, policy, ttl)] == expected


@given(turns=sessions(), policy=POLICIES, reread=st.sampled_from([0, 0.3, 1]))
def test_caching_changes_the_price_of_tokens_and_never_their_number(turns, policy, reread):
    plain, cached = (run_session(turns, policy, ttl, reread) for ttl in (None, "5m"))
    assert [(r.context, r.usage.input) for r in plain] == [(r.context, r.usage.prompt) for r in cached]
    assert all(min(row.usage) >= 0 and (row.edit or row.usage.prompt == row.context) for row in cached)


def test_sizes_may_come_from_numpy():
    sizes = [20_000, 30_000, 3_000]
    given, plain = (
        described(3, "claude-sonnet-5-6", result=each) for each in (np.array(sizes, np.int16), sizes)
    )
    assert [row.usd for row in run_session(given)] == pytest.approx([row.usd for row in run_session(plain)])


def test_a_part_of_a_policy_is_not_taken_for_one():
    with pytest.raises(ValueError, match="takes a Policy"):
        run_session(described(3, "claude-sonnet-5-6"), Compact(100_000))
