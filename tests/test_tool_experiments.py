from collections import Counter
from itertools import pairwise

import pytest
from loopback import message

import ctxlab
from ctxlab.accounting import models
from ctxlab.agent.catalogue import all_tools, load_catalogue
from ctxlab.agent.tool_search import ToolIndex, deferred, server_search
from ctxlab.experiments import tool_choice
from ctxlab.experiments.sweep import sweep
from ctxlab.experiments.tool_costs import (
    CACHE_STATES,
    Task,
    break_even,
    compare,
    real_sizes,
    search_overhead,
    sizes,
)

CLAUDE = "claude-sonnet-5-6"
SIZES = [5, 10, 30, 60]


@pytest.mark.parametrize("model", ["claude-sonnet-4-6", CLAUDE])
def test_shipped_server_sizes_are_those_of_the_real_catalogues(shared, model):
    assert sizes(load_catalogue(shared / "tools"), model).to_dict() == real_sizes(model).to_dict()


def test_a_tool_of_unknown_size_is_left_out_with_a_warning():
    custom = all_tools(load_catalogue())[:1]
    served = {"type": "code_execution_20250825", "name": "code_execution"}
    with pytest.warns(UserWarning, match="Left out of every total.*code_execution"):
        assert sizes({"mine": [*custom, served]}, CLAUDE).equals(sizes({"mine": custom}, CLAUDE))


def test_savings_are_in_dollars_and_tokens_with_their_shares_beside_them():
    bill = compare(100, 400, CLAUDE, "off", Task(steps=1, searches=0))
    tokens = 40_000 - search_overhead(CLAUDE)
    assert (bill["tokens_saved"], bill["usd_saved"]) == pytest.approx((tokens, tokens * 2e-6))
    assert bill["tokens_saved_share"] == pytest.approx(tokens / 40_000)
    assert bill["usd_saved_share"] == pytest.approx(tokens * 2e-6 / bill["loaded_usd"])


def test_search_overhead_is_what_a_request_grows_by():
    tools = all_tools(load_catalogue())
    request = {"model": CLAUDE, "messages": [{"role": "user", "content": "Hello"}], "tools": tools[:1]}
    searching = request | {"tools": [tools[0], server_search("bm25"), *deferred(tools[1:])]}
    assert ctxlab.count_tokens(searching) - ctxlab.count_tokens(request) == search_overhead(CLAUDE)


@pytest.mark.parametrize(("cache", "prefix_rate"), [("cold", 2.5), ("warm", 0.1)])
def test_a_cached_task_by_hand(cache, prefix_rate):
    task = Task(steps=1, searches=1, system=1_000, request=200, output=300, search_output=100)
    bill = compare(100, 400, CLAUDE, cache, task)
    fixed = models.model(CLAUDE).tool_prompt[0] + 1_000
    assert bill["loaded_usd"] * 1e6 == pytest.approx((fixed + 40_000) * prefix_rate + 200 * 2.5 + 300 * 10)
    fixed += search_overhead(CLAUDE)
    search = fixed * prefix_rate + 200 * 2.5 + 100 * 10
    step = (fixed + 200) * 0.1 + (100 + 5 * 400) * 2.5 + 300 * 10
    assert bill["searched_usd"] * 1e6 == pytest.approx(search + step)


def test_without_a_cache_every_step_pays_for_every_definition():
    more, fewer = (compare(tools, 400, CLAUDE, "off")["loaded_usd"] for tools in (101, 100))
    assert more - fewer == pytest.approx(10 * 400 * 2 / 1e6)


def test_a_search_cannot_load_more_than_the_catalogue():
    assert compare(7, 100, CLAUDE, "off", Task(searches=9))["searched_tokens"] == 700 + search_overhead(
        CLAUDE
    )


@pytest.mark.parametrize("cache", CACHE_STATES)
def test_break_even_is_the_first_size_that_saves(cache):
    tools = break_even(400, CLAUDE, cache)
    assert (
        compare(tools - 1, 400, CLAUDE, cache)["usd_saved"]
        <= 0
        < compare(tools, 400, CLAUDE, cache)["usd_saved"]
    )


@pytest.mark.parametrize(
    "bad",
    [
        lambda: Task(steps=0),
        lambda: Task(result=-1),
        lambda: compare(0, 400, CLAUDE, "off"),
        lambda: compare(5, 400, CLAUDE, "5m"),
        lambda: break_even(0, CLAUDE, "off"),
        lambda: tool_choice.cases([4], 1),
        lambda: tool_choice.cases([131], 1),
        lambda: tool_choice.cases([5], 13),
        lambda: tool_choice.cases([5], 1, "similar"),
    ],
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match=r"must|needs"):
        bad()


def test_catalogues_are_nested_shuffled_and_hold_the_right_tool():
    cases = tool_choice.cases(SIZES, 12, ["random", "similar"])
    assert set(Counter((case["distractors"], len(case["tools"])) for case in cases).values()) == {120}
    series = {}
    for case in cases:
        series.setdefault((case["text"], case["tool"], case["distractors"]), []).append(
            [t["name"] for t in case["tools"]]
        )
    places = Counter()
    for (_, tool, _), catalogues in series.items():
        assert [len(set(names)) for names in catalogues] == SIZES
        assert all(
            small == [name for name in large if name in small] for small, large in pairwise(catalogues)
        )
        assert tool in catalogues[0]
        places[catalogues[-1].index(tool) // 20] += 1
    assert min(places[third] for third in range(3)) > len(series) / 6


@pytest.mark.parametrize("size", [10, 30, 60])
def test_similar_distractors_hold_more_of_the_wanted_tools_neighbours(size):
    tools = all_tools(load_catalogue())
    index, descriptions = ToolIndex(tools), {tool["name"]: tool["description"] for tool in tools}
    near = Counter()
    for case in tool_choice.cases([size], 4, ["random", "similar"]):
        neighbours = set(index.bm25(f"{case['tool']} {descriptions[case['tool']]}", 4)) - {case["tool"]}
        near[case["distractors"]] += len(neighbours & {tool["name"] for tool in case["tools"]})
    assert near["similar"] > 1.5 * near["random"]


def test_a_smaller_experiment_is_part_of_the_larger():
    whole = tool_choice.cases(SIZES, groups=5)
    assert tool_choice.cases([10], groups=2) == [c for c in whole if len(c["tools"]) == 10 and c["group"] < 2]


def test_claude_is_given_the_servers_own_search_tools():
    trials = tool_choice.trials(tool_choice.cases([10], 1)[:1], CLAUDE)
    assert [trial.labels["arm"] for trial in trials] == ["all loaded", "server bm25", "server regex"]
    for trial, method in zip(trials[1:], ("bm25", "regex"), strict=True):
        assert trial.request["tools"] == [server_search(method), *deferred(trials[0].request["tools"])]
        reply = ctxlab.connect("simulated").messages.create(**trial.request)
        assert reply.content[0].name == f"tool_search_tool_{method}"


def test_retrieval_and_choice_are_scored_apart_and_failures_not_at_all(server):
    cases = tool_choice.cases([5], 1)[:7]

    def call(name):
        return {"type": "tool_use", "id": "toolu_1", "name": name, "input": {}}

    def result(**content):
        return {"type": "tool_search_tool_result", "tool_use_id": "srvtoolu_1", "content": content}

    def found(name):
        references = [{"type": "tool_reference", "tool_name": name}]
        return result(type="tool_search_tool_search_result", tool_references=references)

    server.script = [
        message(content=[found(cases[0]["tool"]), call(cases[0]["tool"])], stop_reason="tool_use"),
        message(
            content=[found(cases[1]["tool"]), call("other"), call(cases[1]["tool"])], stop_reason="tool_use"
        ),
        message(content=[found("other"), call("other")], stop_reason="tool_use"),
        message(f"I would call {cases[3]['tool']}."),
        message(content=[result(type="tool_search_tool_result_error", error_code="unavailable")]),
        message(content=[call("other")], stop_reason="max_tokens"),
        400,
    ]
    arms = {"searched": tool_choice.arms(CLAUDE)["server bm25"]}
    rows = ctxlab.evaluate(server.connect(budget_usd=20), cases, arms, tool_choice.score, concurrency=1)
    assert list(rows["outcome"]) == ["correct", "wrong", "wrong", "abstained", "error", "truncated", "error"]
    found = tool_choice.with_choices(rows, cases)["found"]
    assert list(found) == [cases[0]["tool"], cases[1]["tool"], "other", "", "", "", ""]


def test_each_group_has_a_catalogue_and_an_order_of_its_own():
    catalogues = {
        case["group"]: [t["name"] for t in case["tools"]] for case in tool_choice.cases([130], 5, ["similar"])
    }
    assert len(set(map(tuple, catalogues.values()))) == 5


def test_a_call_is_well_formed_if_its_arguments_fit_the_tool(server):
    calls = [
        ("slack_post_message", {"channel": "#a", "text": "Hi"}),
        ("slack_post_message", {}),
        ("other", {}),
    ]
    server.script = [
        *(
            message(content=[{"type": "tool_use", "id": "t", "name": n, "input": i}], stop_reason="tool_use")
            for n, i in calls
        ),
        message("No."),
    ]
    cases, arms = tool_choice.cases()[:4], {"loaded": tool_choice.arms(CLAUDE)["all loaded"]}
    rows = ctxlab.evaluate(server.connect(20), cases, arms, tool_choice.score, concurrency=1)
    assert list(tool_choice.with_choices(rows, cases)["valid"]) == [True, False, False, False]


def test_the_documented_trials_replay_with_the_recorded_counts():
    rows = sweep(ctxlab.connect(), tool_choice.trials(tool_choice.cases(SIZES, 5, ["similar"]), "smollm3-3b"))
    assert list(ctxlab.accuracy(rows, ["arm", "size"], "tool")["correct"]) == [50, 47, 45, 27, 38, 38, 36, 35]


def test_few_tasks_a_day_find_the_cache_cold_and_many_find_it_warm():
    def saved(cache):
        return compare(30, 400, CLAUDE, cache)["usd_saved"]

    assert saved(5) == pytest.approx(saved("cold"), rel=0.05) and saved(5) > 0
    assert saved(100_000) == pytest.approx(saved("warm")) and saved("warm") < 0
