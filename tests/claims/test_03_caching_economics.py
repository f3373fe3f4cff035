import re

import pytest
from executed import figures_in
from monthly_bill import played_out

import ctxlab
from ctxlab.accounting.models import model
from ctxlab.accounting.request import prompt_of
from ctxlab.accounting.session import usd_in_traffic
from ctxlab.course import caching
from ctxlab.paths import PACKAGE

USUAL = {"opening_tokens": 0, "reply_tokens": 300, "new_input_tokens": 700}
NAMES = ("model", "conversations_a_day", "prefix_tokens", "turns", "seconds_per_turn")


def business_case(lesson, *traffic, **sizes):
    """The sentence, each placement's monthly bill, and what to paste."""
    words, figure, paste = lesson.business_case(**dict(zip(NAMES, traffic, strict=True)), **USUAL | sizes)
    return words.text, [figures_in(label.get_text())[0] for label in figure.axes[0].texts], paste


def test_write_read_expire(lesson):
    handbook = lesson.steps["second question"]["read"]
    assert [step["written"] for step in lesson.steps.values()] == [handbook, 0, handbook]
    assert 4_096 < handbook == pytest.approx(lesson.prompt, abs=20)


def test_what_a_live_run_sends(lesson):
    calls = list(lesson.sent.values())
    del calls[2]  # Only sent if the reader waits for the expiry.
    assert f"{len(calls)} requests go to Claude" in lesson.prose
    assert f"for about ${sum(ctxlab.cost(reply) for *_, reply in calls):.1f}0 on Sonnet" in lesson.prose


def test_one_turn_is_cheapest_uncached_and_the_hour_buys_nothing_at_this_pace(lesson):
    assert lesson.by_turns.loc[1].idxmin() == "uncached" and lesson.by_turns.loc[50].idxmin() == "5m"
    assert (lesson.by_turns["1h"] > lesson.by_turns["5m"]).all()


def test_the_prices_and_minimums_in_the_prose(lesson):
    sonnet, opus, haiku = (model(f"claude-{name}") for name in ("sonnet-5-6", "opus-5", "haiku-4-5"))
    write, hour, read = (
        rate / sonnet.input for rate in (sonnet.cache_write_5m, sonnet.cache_write_1h, sonnet.cache_read)
    )
    for typed in (
        f"write costs {write:g} times the input price and a read {read:g} times",
        f"Two uses then cost {write + read:.2f}",
        f"1-hour write costs {hour:g} times",
        f"read at {opus.cache_read / opus.input:g} times, such as Opus 5",
        f"{sonnet.min_cacheable} tokens on Sonnet 5.6, but {haiku.min_cacheable:,} on Haiku 4.5",
        f"costs ${sonnet.input:g} a million",
    ):
        assert typed in lesson.prose


@pytest.mark.parametrize("name", ["claude-sonnet-5-6", "claude-opus-5"])
@pytest.mark.parametrize(("ttl", "reads"), [("5m", 1), ("1h", 2)])
def test_the_reads_that_repay_a_write(name, ttl, reads):
    def saves(uses):
        session = ctxlab.described(uses, name, output=0)
        cached, uncached = (sum(row.usd for row in ctxlab.run_session(session, ttl=t)) for t in (ttl, None))
        return cached < uncached

    assert saves(reads + 1) and not saves(reads)


def test_the_longest_gaps_in_further_results_agree_with_the_accounting():
    page = (PACKAGE.parent / "docs" / "further-results.md").read_text(encoding="utf-8")
    rows = re.findall(r"^ *(claude-\S+) +\d+ +[\d.]+ +2 +([\d.]+) +3 +([\d.]+)$", page, re.M)
    assert len(rows) == 7
    for name, *gaps in rows:
        request = ctxlab.described(1, name, output=0)
        for ttl, minutes in zip(("5m", "1h"), gaps, strict=True):
            cached = usd_in_traffic(request, 24 * 60 / float(minutes), ttl=ttl)
            assert cached == pytest.approx(usd_in_traffic(request, 0, ttl=None), rel=0.002)


def test_a_cache_that_always_misses_costs_a_quarter_more(lesson):
    assert lesson.day["5m"] == pytest.approx(1.25 * lesson.day["uncached"])
    assert lesson.day["uncached"] > lesson.day["1h"]


def test_automatic_caching_costs_the_support_bot_more_than_none(lesson):
    def usd(**caching_fields):
        create = ctxlab.connect("simulated", clock=ctxlab.Clock()).messages.create
        asked = [lesson.question(f"Order {n}?") | {"system": caching.handbook()} for n in range(3)]
        return sum(ctxlab.cost(create(**request, **caching_fields)) for request in asked)

    assert usd(cache_control={"type": "ephemeral"}) > 1.2 * usd()


def test_a_prefix_under_the_minimum_is_named_as_the_reason(lesson):
    sizes = {"prefix_tokens": 2_000, "opening_tokens": 10_000, "reply_tokens": 300, "new_input_tokens": 0}
    verdict = lesson.business_case("claude-haiku-4-5", 5_000, 1, 60, **sizes)[0].text
    assert "prefix is under the minimum of 4,096 tokens" in verdict


def test_the_gallery(lesson):
    prompt = prompt_of(lesson.pairs["nothing"][0])
    tools, system, everything = (prompt.ends[index] for index, _ in prompt.markers)
    read = lesson.gallery["read"].tolist()
    assert read == pytest.approx([everything, system, system, system, tools, 0, 0], abs=20)


def test_the_causes_that_the_figure_leaves_out(lesson):
    first, second = lesson.pairs["nothing"]
    source = {"type": "text", "media_type": "text/plain", "data": "Shoes can be returned."}
    cited = {
        "role": "user",
        "content": [{"type": "document", "source": source, "citations": {"enabled": True}}],
    }
    for change, level in [
        ({"model": "claude-opus-5-6"}, "tools"),
        ({"messages": [*second["messages"], cited]}, "system"),
        ({"tool_choice": {"type": "none"}}, "messages"),
    ]:
        assert ctxlab.why_miss(first, second | change).level == level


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
        assert edit["read"] == 0
        assert (
            change["read"] > 7_000 and not change["diagnostics"] and change["dollars"] < edit["dollars"] / 10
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
    bills = lesson.bill(turns=6, gap=480)
    assert sorted(bills, key=bills.get) == [caching.slow_customer.expected(), "uncached", "5m"]
