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
    five = servers.loc[["github", "slack", "sentry", "grafana", "splunk"]].sum()
    assert f"A tool averages {servers.tokens.sum() / servers.tools.sum():.0f} tokens" in lesson.prose
    assert 0.72 < real_sizes("claude-sonnet-4-6").tokens.sum() / servers.tokens.sum() < 0.78
    assert "about a quarter fewer tokens" in lesson.prose
    assert round(each["notion"] / each["slack"]) == 9
    assert f"{five.tools} tools and {five.tokens:,} tokens" in lesson.prose
    assert f"{len(lesson.tools)} model-written tools" in lesson.prose


def test_found_tools_keep_the_cache_and_an_edited_list_loses_it(lesson):
    read = {name: reply.usage.cache_read_input_tokens for name, reply in lesson.replies.items()}
    assert read["next, same list"] == read["searched"] > 0 == read["next, edited list"]
    usage = lesson.searched.usage
    counts = (usage.input_tokens, usage.cache_creation_input_tokens, read["searched"], usage.output_tokens)
    by_hand = sum(count * usd for count, usd in zip(counts, (2, 2.50, 0.10, 10), strict=True)) / 1e6
    assert ctxlab.cost(lesson.searched) == pytest.approx(by_hand)
    assert f"${by_hand:.4f}" in lesson.output


def test_the_saving_is_dollars_and_its_share_is_marked(lesson):
    warm = lesson.at_100.loc["warm"]
    assert warm.usd_saved == pytest.approx(warm.loaded_usd - warm.searched_usd)
    assert "warm $0.123 $0.098 $0.025 20%" in lesson.output
    assert "search removes 89% of the definition tokens" in lesson.output
    assert "Result: about 20%." in lesson.output


def test_the_rule_of_thumb(lesson):
    each = tool_search.average_tool()
    assert "Under about 5,000, load them all. Over about 20,000" in lesson.prose
    for cache in ("off", "cold", "warm"):
        assert 5_000 < each * break_even(each, SONNET.id, cache) < 20_000
        assert compare(100, each, SONNET.id, cache)["usd_saved_share"] < 0.85
    assert (SONNET.input / SONNET.cache_read, SONNET.cache_write_5m / SONNET.input) == (20, 1.25)


def test_wording_matters_more_than_size(lesson):
    assert "100% of direct requests and 32% of indirect ones" in lesson.output
    assert "against direct is 68 points lower" in lesson.output
    assert "For 130 tools against 5 it is 12 points lower" in lesson.output


def test_the_recorded_choices(lesson):
    called = [
        [block.name for block in reply.content if block.type == "tool_use"] for reply in lesson.rows.message
    ]
    right = lesson.rows[[names[:1] == [tool] for names, tool in zip(called, lesson.rows.tool, strict=True)]]
    assert list(right.query("outcome != 'truncated'").groupby(["arm", "size"]).size()) == [
        50,
        47,
        45,
        27,
        38,
        38,
        36,
        35,
    ]
    assert "among 60 similar tools against 5 is 45 points lower (95% interval 28 to 60; 49" in lesson.output
    assert "Among 5, *searched* against *all loaded* is 24 points lower" in lesson.output
    assert "(measured +14, but anything from 2 points lower to 29 higher; 49 requests)" in lesson.output
    assert lesson.output.count(": passed") == 2


def test_most_of_the_fall_is_calls_written_as_text(lesson):
    def names_in_json(reply):
        for brace in re.finditer("{", reply):
            with suppress(ValueError):
                yield json.JSONDecoder().raw_decode(reply, brace.start())[0].get("name")

    silent = lesson.rows.query("size == 60 and arm == 'all loaded' and outcome == 'abstained'")
    written = sum(row.tool in names_in_json(row.reply) for row in silent.itertuples())
    assert f"{len(silent)} of 49 replies held no call" in lesson.output
    assert f"{written} of those wrote the right call as plain text" in lesson.output
    assert f"against 5 is {(49 - 27 - written) / 0.49:.0f} points lower" in lesson.output
    assert "Among 60, *searched* against *all loaded* is 18 points lower" in lesson.output


def test_a_way_that_outgrows_the_window_is_never_advised():
    def advice(tools, steps):
        return tool_search.advice(tools, 400, steps, 2, 100, "warm", "claude-haiku-4-5")

    # 100 steps add 180,000 tokens, which leaves room for 10 definitions and not for 100.
    assert advice(100, 100)[0].text.startswith("With search, this task fits")
    assert "defer_loading" in advice(100, 100)[1].text
    with pytest.raises(ValueError, match="outgrows the window"):
        advice(100, 200)


def test_the_searched_model_was_offered_what_the_search_found(lesson):
    cases = tool_choice.cases(lesson.similar_sizes, lesson.groups, ["similar"])
    found = tool_choice.retrieval(cases)["outcome"] == "correct"
    assert list(lesson.rows["offered"]) == tool_choice.seen(lesson.rows) == [True] * len(cases) + list(found)


def test_the_published_trials_give_their_authors_figures(lesson):
    assert "72% of the time among 12, and 74% among 34" in lesson.output
    assert "34 tools against 12 is not clearly different" in lesson.output


def test_the_size_of_a_live_run(lesson):
    cases = tool_choice.cases(lesson.similar_sizes, lesson.groups, ["similar"])
    cases += tool_choice.cases(lesson.random_sizes, lesson.groups, ["random"])
    distinct = {repr(trial.request) for trial in tool_choice.trials(cases, SONNET.id)}
    assert f"sends {len(distinct)} requests" in lesson.prose


def test_the_figures_in_the_solutions():
    reads, tokens, write, again, read, million = figures_in(tool_search.idle_tools.working)
    assert (reads, write, read) == (again, SONNET.cache_write_5m, SONNET.cache_read)
    assert tool_search.idle_tools.expected() == pytest.approx(tokens * (write + reads * read) / million)
    recall, choice, before = figures_in(tool_search.two_measures.working)
    assert tool_search.two_measures.expected() == pytest.approx(recall * choice) and recall * choice < before
    control = tool_search.advice(130, 400, 10, 8, 1, "warm", SONNET.id)[0].text
    assert f"cheaper from {tool_search.many_searches.expected():,} tools" in control
