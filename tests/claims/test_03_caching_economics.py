import re

import pytest
from executed import figures_in
from monthly_bill import played_out

import ctxlab
from ctxlab.accounting.models import model
from ctxlab.accounting.session import usd_in_traffic
from ctxlab.course import caching

USUAL = {"opening_tokens": 0, "reply_tokens": 300, "new_input_tokens": 700}
NAMES = ("model", "conversations_a_day", "prefix_tokens", "turns", "seconds_per_turn")


def business_case(lesson, *traffic, **sizes):
    """The sentence, its three monthly bills, and what to paste."""
    words, _, paste = lesson.business_case(**dict(zip(NAMES, traffic, strict=True)), **USUAL | sizes)
    bills = [float(usd.replace(",", "")) for usd in re.findall(r"\$([\d,]+\.\d+)", words.text)[-3:]]
    return words.text, bills, paste


def test_write_read_expire(lesson):
    assert [step["written"] for step in lesson.steps.values()] == [lesson.handbook, 0, lesson.handbook]
    assert lesson.steps["second question"]["read"] == lesson.handbook > 4_096


def test_what_a_live_run_sends(lesson):
    calls = list(lesson.sent.values())
    del calls[2]  # Only sent if the reader waits for the expiry.
    assert f"{len(calls)} requests go to Claude" in lesson.prose
    assert f"for about ${sum(ctxlab.cost(reply) for *_, reply in calls):.1f}0 on Sonnet" in lesson.prose


def test_one_turn_is_cheapest_uncached_and_the_hour_buys_nothing_at_this_pace(lesson):
    assert lesson.by_turns.loc[1].idxmin() == "uncached" and lesson.by_turns.loc[50].idxmin() == "5m"
    assert (lesson.by_turns["1h"] > lesson.by_turns["5m"]).all()


def test_the_break_even_formulas_agree_with_the_accounting(lesson):
    assert set(lesson.limits["5m uses"]) == {2} and set(lesson.limits["1h uses"]) == {3}
    assert set(lesson.limits.loc[["claude-opus-5", "claude-sonnet-5", "claude-haiku-4-5"], "r"]) == {0.1}
    request = ctxlab.described(1, lesson.model, output=0)
    for ttl in ("5m", "1h"):
        per_day = 24 * 60 / lesson.limits.loc[lesson.model, f"{ttl} gap"]
        assert usd_in_traffic(request, per_day, ttl=ttl) == pytest.approx(
            usd_in_traffic(request, 0, ttl=None)
        )


def test_a_cache_that_always_misses_costs_a_quarter_more(lesson):
    assert lesson.bills["5m"] == pytest.approx(1.25 * lesson.bills["uncached"])
    assert lesson.bills["uncached"] > lesson.bills["1h"]


def test_layered_markers(lesson):
    usd = lesson.layered["dollars"]
    assert (usd.idxmax(), usd.idxmin()) == ("question", "handbook + orders")
    assert lesson.best["spread out"].markers == (("system.0", "1h"), ("system.1", "5m"))


def test_the_gallery(lesson):
    assert lesson.results == {
        "nothing": "everything",
        "a wide turn": "tools and system",
        "an image": "tools and system",
        "lower effort": "tools and system",
        "a timestamp in the system prompt": "tools only",
        "reordered tools": "nothing",
        "a prefix under the minimum": "nothing",
    }
    assert lesson.warmed < lesson.together / 3


def test_other_conversations_turns_renew_the_prefix(lesson):
    traffic = ("claude-sonnet-5-6", 100, 20_000, 8, 360)
    _, bills, _ = business_case(lesson, *traffic)
    assert bills[1] == pytest.approx(404, rel=0.01)
    assert bills == pytest.approx(played_out(*traffic), rel=0.02)


def test_a_prefix_under_the_minimum_costs_the_same_three_times(lesson):
    words, bills, paste = business_case(lesson, "claude-haiku-4-5", 3_000, 3_000, 1, 60)
    assert bills == [30 * 3_000 * (3_000 * 1 + 300 * 5) / 1e6] * 3 == [405] * 3
    assert "under the minimum of 4,096" in words and paste is None


@pytest.mark.parametrize(
    "traffic",
    [
        ("claude-sonnet-5-6", 37.5, 12_345, 5, 410),
        ("claude-haiku-4-5", 2_750, 3_000, 6, 45),
        ("claude-haiku-4-5", 2, 60_000, 1, 0),
    ],
)
def test_any_traffic_gives_the_bill_that_playing_it_out_gives(lesson, traffic):
    sizes = {"opening_tokens": 150, "reply_tokens": 420, "new_input_tokens": 90}
    assert business_case(lesson, *traffic, **sizes)[1] == pytest.approx(
        played_out(*traffic, **sizes), rel=0.02
    )


def test_the_pasted_markers_write_the_cheapest_lifetime(lesson):
    words, _, paste = business_case(lesson, "claude-sonnet-5-6", 20, 20_000, 8, 600)
    request = lesson.question("Hello?")
    exec(paste.text, {"request": request, "shared_prompt": caching.handbook()})
    written = ctxlab.connect("simulated").messages.create(**request).usage.cache_creation
    assert words.startswith("The 1h cache saves")
    assert written.ephemeral_1h_input_tokens > 5_000 and not written.ephemeral_5m_input_tokens


def test_a_conversation_that_outgrows_the_window_gets_no_bill(lesson):
    with pytest.raises(ValueError, match="209,000 tokens long"):
        business_case(lesson, "claude-haiku-4-5", 10, 150_000, 60, 30)


def test_the_solutions(lesson):
    facts = model("claude-sonnet-5-6")
    assert figures_in(caching.ten_requests.working) == [facts.cache_write_5m, facts.cache_read]
    rows = ctxlab.run_session(ctxlab.described(10, facts.id, base=50_000, output=0, gap=240))
    assert caching.ten_requests.expected() == pytest.approx(sum(row.usd for row in rows))
    first, second = lesson.pairs["nothing"]
    miss = ctxlab.why_miss(first, second | {"tool_choice": {"type": "none"}})
    assert miss.level == caching.forced_tool.expected()
    bills = lesson.conversation(turns=6, gap=480)
    assert sorted(bills, key=bills.get) == [caching.slow_customer.expected(), "uncached", "5m"]
