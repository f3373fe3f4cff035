import json
import re
from contextlib import suppress

import pytest
from executed import figures_in

import ctxlab
from ctxlab.accounting.models import model
from ctxlab.course import tool_search
from ctxlab.experiments import tool_choice
from ctxlab.experiments.tool_costs import break_even, compare, real_sizes

SONNET = model("claude-sonnet-5-6")


def test_the_sizes_of_real_servers(lesson):
    servers = real_sizes(SONNET.id)
    each = servers.tokens / servers.tools
    assert f"A tool averages {servers.tokens.sum() / servers.tools.sum():.0f} tokens" in lesson.prose
    assert round(each["notion"] / each["slack"]) == 9 and "nine times the size" in lesson.prose
    assert f"{len(lesson.tools)} model-written tools" in lesson.prose


def test_found_tools_keep_the_cache_and_an_edited_list_loses_it(lesson):
    read = {name: reply.usage.cache_read_input_tokens for name, reply in lesson.replies.items()}
    assert read["next, same list"] == read["searched"] > 0 == read["next, edited list"]
    usage = lesson.first.usage
    counts = (usage.input_tokens, usage.cache_creation_input_tokens, read["searched"], usage.output_tokens)
    by_hand = sum(count * usd for count, usd in zip(counts, (2, 2.50, 0.10, 10), strict=True)) / 1e6
    assert ctxlab.cost(lesson.first) == pytest.approx(by_hand)
    assert f"${by_hand:.4f}" in lesson.output


def test_search_saves_more_tokens_than_dollars(lesson):
    assert round(lesson.saved, 2) == 0.2
    assert "search removes 89% of the definition tokens" in lesson.output
    assert "Result: about 20%." in lesson.output


def test_the_rule_of_thumb(lesson):
    each = tool_search.average_tool()
    assert "Under about 5,000 tokens of definitions, it saves little or costs more" in lesson.prose
    assert "Over about 20,000, search saved money" in lesson.prose
    for cache in ("off", "cold", "warm"):
        assert 5_000 < each * break_even(each, SONNET.id, cache) < 20_000
        assert compare(100, each, SONNET.id, cache)["usd_saved_share"] < 0.85
        assert compare(10, each, SONNET.id, "warm")["usd_saved"] < 0
    assert break_even(each, SONNET.id, 5) < break_even(each, SONNET.id, 10_000)


def test_the_cases_are_as_described_and_wording_decides_what_is_found(lesson):
    assert len({case["text"] for case in lesson.cases}) == 50 and "We have 50 model-written" in lesson.prose
    found = (lesson.largest.outcome == "correct").groupby(lesson.largest.wording).agg(["sum", "size"])
    assert found.to_numpy().tolist() == [[25, 25], [10, 25]]
    assert "all 25 direct requests, and only 10 of the 25 indirect" in lesson.prose


def test_the_recorded_choices(lesson):
    called = [
        [block.name for block in reply.content if block.type == "tool_use"] for reply in lesson.rows.message
    ]
    right = lesson.rows[[names[:1] == [tool] for names, tool in zip(called, lesson.rows.needs, strict=True)]]
    counts = right.query("outcome != 'truncated'").groupby(["arm", "size"]).size()
    assert list(counts) == [50, 47, 45, 27, 38, 38, 36, 35]
    assert list(
        (lesson.rows.outcome == "correct").groupby([lesson.rows.arm, lesson.rows["size"]]).sum()
    ) == list(counts)
    assert "Check 1 passed" in lesson.output and "Check 2 passed" in lesson.output


def change(rows, size):
    rows = rows[rows["size"] == size]
    return ctxlab.paired(rows, "arm", on="case", baseline="all loaded", cluster="tool").iloc[0]


def test_search_brought_no_clear_gain(lesson):
    assert all(change(lesson.rows, size).high < 0 for size in (5, 10, 30))
    at_60 = change(lesson.rows, 60)
    assert at_60.low <= 0 < at_60.difference and "that could be chance" in lesson.prose
    assert change(tool_choice.counting_text(lesson.rows), 60).high < 0


def test_most_of_the_fall_is_calls_written_as_text(lesson):
    def names_in_json(reply):
        for brace in re.finditer("{", reply):
            with suppress(ValueError):
                yield json.JSONDecoder().raw_decode(reply, brace.start())[0].get("name")

    finished = lesson.rows.query("size == 60 and arm == 'all loaded' and outcome != 'truncated'")
    silent = finished.query("outcome == 'abstained'")
    written = sum(row.tool in names_in_json(row.reply) for row in silent.itertuples())
    said = f"{len(finished)} that finished, {len(silent)} made no call, and {written} of those wrote"
    assert said in lesson.prose and f"({27 + written} of 49)" in lesson.output


def test_the_model_called_the_tool_whenever_the_search_found_it_and_never_otherwise(lesson):
    searched = lesson.rows[lesson.rows.arm == "searched"]
    assert list(searched.outcome == "correct") == list(lesson.searches.outcome == "correct")


def test_the_arms_on_screen_are_the_packages(lesson):
    ours = tool_choice.arms(lesson.model)
    assert all(lesson.arms[name](case) == ours[name](case) for name in ours for case in lesson.cases)


def test_the_size_and_cost_of_a_live_run(lesson):
    arms, send = tool_choice.arms(SONNET.id), ctxlab.connect("simulated").messages.create
    requests = [arms[name](case) for name in ("all loaded", "server bm25") for case in lesson.cases]
    one_group = [each for each, case in zip(requests, lesson.cases * 2, strict=True) if case["group"] == 0]
    short = ctxlab.reply_with(output_tokens=100)
    usd = lesson.groups * sum(ctxlab.cost(send(**request, extra_headers=short)) for request in one_group)
    assert f"sends {len(set(map(repr, requests)))} requests, for about $1.50 if" in lesson.prose
    assert usd == pytest.approx(1.50, rel=0.1)


def test_the_figures_in_the_solutions():
    reads, tokens, write, again, read, million = figures_in(tool_search.idle_tools.working)
    assert (reads, write, read) == (again, SONNET.cache_write_5m, SONNET.cache_read)
    assert tool_search.idle_tools.expected() == pytest.approx(tokens * (write + reads * read) / million)
    recall, choice, before = figures_in(tool_search.two_measures.working)
    assert tool_search.two_measures.expected() == pytest.approx(recall * choice) and recall * choice < before
    control = tool_search.Calculator().advice(130, 400, 10, 8, 10_000, SONNET.id)[0].text
    assert f"cheaper from {tool_search.many_searches.expected():,} tools" in control
