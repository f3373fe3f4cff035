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
    """The sentence, each placement's monthly bill, and what to paste."""
    words, figure, paste = lesson.business_case(**dict(zip(NAMES, traffic, strict=True)), **USUAL | sizes)
    return words.text, [figures_in(label.get_text())[0] for label in figure.axes[0].texts], paste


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
    assert [set(lesson.limits[f"{ttl}: uses to pay"]) for ttl in ("5m", "1h")] == [{2}, {3}]
    assert set(lesson.limits.loc[["claude-opus-5", "claude-sonnet-5", "claude-haiku-4-5"], "read price"]) == {
        0.1
    }
    request = ctxlab.described(1, lesson.model, output=0)
    for ttl in ("5m", "1h"):
        per_day = 24 * 60 / lesson.limits.loc[lesson.model, f"{ttl}: longest gap, minutes"]
        assert usd_in_traffic(request, per_day, ttl=ttl) == pytest.approx(
            usd_in_traffic(request, 0, ttl=None)
        )


def test_a_cache_that_always_misses_costs_a_quarter_more(lesson):
    assert lesson.bills["5m"] == pytest.approx(1.25 * lesson.bills["uncached"])
    assert lesson.bills["uncached"] > lesson.bills["1h"]


def test_layered_breakpoints(lesson):
    usd = lesson.layered["dollars"]
    assert (usd.idxmax(), usd.idxmin()) == ("question", "handbook + orders")


def test_a_prefix_under_the_minimum_is_named_as_the_reason(lesson):
    sizes = {"prefix_tokens": 2_000, "opening_tokens": 10_000, "reply_tokens": 300, "new_input_tokens": 0}
    verdict = lesson.business_case("claude-haiku-4-5", 5_000, 1, 60, **sizes)[0].text
    assert "prefix is under the minimum of 4,096 tokens" in verdict


def test_the_gallery(lesson):
    tools, system, everything = caching.cached_tokens(lesson.pairs["nothing"][0])
    read = lesson.gallery["read"].tolist()
    assert read == pytest.approx([everything, system, system, system, tools, 0, 0], abs=20)
    assert lesson.warmed < lesson.together / 3


def test_other_conversations_turns_renew_the_prefix(lesson):
    traffic = ("claude-sonnet-5-6", 100, 20_000, 8, 360)
    _, bills, _ = business_case(lesson, *traffic)
    assert bills[3] == pytest.approx(404, rel=0.01)
    assert bills == pytest.approx(played_out(*traffic), rel=0.02)


def test_a_prefix_under_the_minimum_costs_the_same_everywhere(lesson):
    words, bills, paste = business_case(lesson, "claude-haiku-4-5", 3_000, 3_000, 1, 60)
    assert bills == [30 * 3_000 * (3_000 * 1 + 300 * 5) / 1e6] * 6 == [405] * 6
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


def test_an_appended_change_keeps_the_cache_and_diagnostics_name_an_edit(lesson):
    edits, appended = (list(lesson.changes.values())[start::2] for start in (0, 1))
    assert [each["diagnostics"] for each in edits] == ["system_changed", "tools_changed", "unavailable"]
    for edit, change in zip(edits, appended, strict=True):
        assert (
            change["read"] > 7_000 and not change["diagnostics"] and change["dollars"] < edit["dollars"] / 5
        )


def test_an_opening_that_is_never_read_again_is_left_out_of_the_cache(lesson):
    words, _, paste = business_case(lesson, "claude-sonnet-5-6", 10_000, 2_000, 1, 60, opening_tokens=10_000)
    assert "on the prefix only" in words and "cost $6,960.00, against $8,100.00" in words
    assert 'request["cache_control"]' not in paste.text


@pytest.mark.parametrize(
    ("conversations_a_day", "turns", "opening", "placement"),
    [
        (2_880, 1, 3_000, "prefix only"),
        (96, 4, 500, "1h on the prefix, 5m"),
        (96, 4, 0, "1h on the prefix, 5m"),
    ],
)
def test_the_pasted_code_costs_what_was_promised(lesson, conversations_a_day, turns, opening, placement):
    name, clock = "claude-opus-5", ctxlab.Clock()
    prefix = ctxlab.count_tokens(
        {"model": name, "messages": [{"role": "user", "content": caching.handbook()}]}
    )
    words, bills, paste = business_case(
        lesson, name, conversations_a_day, prefix, turns, 10, opening_tokens=opening
    )
    client = ctxlab.connect("simulated", clock=clock).with_options(
        default_headers=ctxlab.reply_with(output_tokens=300)
    )
    usd = []
    for number in range(2):  # The first finds the cache cold, which is rare at this traffic.
        request, said = {"model": name, "max_tokens": 300, "messages": []}, f"{number}" + " a" * opening
        exec(paste.text, {"request": request, "shared_prompt": caching.handbook()})
        usd.append(0)
        for _ in range(turns):
            request["messages"].append({"role": "user", "content": said})
            reply = client.messages.create(**request)
            request["messages"].append({"role": "assistant", "content": reply.content})
            usd[-1], said = usd[-1] + ctxlab.cost(reply), " a" * 700
        clock.sleep(86_400 / conversations_a_day)
    assert placement in words and 30 * conversations_a_day * usd[1] == pytest.approx(min(bills), rel=0.04)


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
