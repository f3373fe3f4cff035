"""Lessons 04 and 05 on a reader's files: the advice is right, and its code costs what it promised."""

import json
import re

import pytest

import ctxlab
from ctxlab.accounting import models
from ctxlab.agent import loop
from ctxlab.agent.catalogue import all_tools, load_catalogue
from ctxlab.course import skills, tool_search

SONNET, HAIKU = "claude-sonnet-5-6", "claude-haiku-4-5"
ALWAYS_WARM, COLD = 1_000_000, 1  # Tasks a day.
SUBJECTS = ("invoice", "parcel", "refund", "voucher")


def filler(tokens, model, word="note"):
    def count(words):
        return ctxlab.count_tokens(
            {"model": model, "messages": [{"role": "user", "content": f"{word} " * words}]}
        )

    return f"{word} " * round(tokens * 1_000 / (count(2_000) - count(1_000)))


def pasted(advice, model):
    """The snippet's variables, with a system prompt of the size that the calculator assumes."""
    names = {}
    exec(advice[-1].text.replace("Your system prompt.", filler(2_000, model)), names)
    return names


def promised(advice, way):
    table = next(part.text for part in advice if "a task" in part.text and "simulated" in part.text)
    return float(re.search(rf"{way} [\d, ]*\$([\d.]+)", table)[1])


def task_usd(client, request, steps, opening):
    """`steps` has each reply's shape, and the text that comes back."""
    messages, usd = [{"role": "user", "content": filler(200, request["model"], opening)}], 0
    for shape, result in steps:
        reply = client.messages.create(**request, messages=messages, extra_headers=ctxlab.reply_with(**shape))
        calls = [block.id for block in reply.content if block.type == "tool_use"]
        back = [{"type": "tool_result", "tool_use_id": call, "content": result} for call in calls] or result
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": back}]
        usd += ctxlab.cost(reply)
    return usd


def billed(request, steps, tasks_a_day):
    client = ctxlab.connect("simulated", clock=lambda: 0)
    first = task_usd(client, request, steps, "alpha")
    return first if tasks_a_day == COLD else task_usd(client, request, steps, "gamma")


def save_tools(path, count):
    tools = [
        {
            "name": f"shop.{SUBJECTS[n % 4]}_{n:03}",  # MCP allows the dot, and the API does not.
            "description": f"Handles a {SUBJECTS[n % 4]}. " + "It is careful. " * 60,
            "inputSchema": {"type": "object"},
        }
        for n in range(count)
    ]
    path.write_text(json.dumps({"tools": tools}), encoding="utf-8")
    return path


@pytest.mark.parametrize("model", [SONNET, "claude-sonnet-4-6"])
@pytest.mark.parametrize(
    ("count", "tasks_a_day", "way"),
    [
        (6, COLD, "all loaded"),
        (20, ALWAYS_WARM, "all loaded"),
        (40, COLD, "searched"),
        (200, ALWAYS_WARM, "searched"),
    ],
)
def test_the_tools_to_paste_cost_what_was_promised(tmp_path, model, count, tasks_a_day, way):
    mine = tool_search.Calculator(save_tools(tmp_path / "my 'shop'.json", count))
    advice = mine.advice(mine.tools, 0, 6, 2, tasks_a_day, model)
    assert advice[0].text.startswith("Search saves" if way == "searched" else "Load them all")
    queries = ["invoice", "", "", "parcel", "", ""]
    steps = [({"output_tokens": 300, "search": query}, filler(1_500, model)) for query in queries]
    usd = billed(pasted(advice, model)["request"], steps, tasks_a_day)
    assert usd == pytest.approx(promised(advice, way), rel=0.05)


@pytest.mark.parametrize("count", [3, 300])
def test_a_saved_request_that_already_searches_can_be_pasted_on_every_model(tmp_path, count):
    tools = all_tools(load_catalogue(save_tools(tmp_path / "mine.json", 3)))
    saved = [
        {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"},
        tools[0] | {"cache_control": {"type": "ephemeral"}},
        *(tool | {"defer_loading": True} for tool in tools[1:]),
        {"name": "either", "input_schema": {"type": "object", "anyOf": []}},
    ]
    (tmp_path / "mine.json").write_text(json.dumps(saved), encoding="utf-8")
    with pytest.warns(UserWarning, match="would refuse"):
        mine = tool_search.Calculator(tmp_path / "mine.json")
        for model in (facts.id for facts in models.models() if facts.status in ("current", "served")):
            request = pasted(mine.advice(count, 400, 10, 2, 100, model), model)["request"]
            assert sum(bool(tool.get("defer_loading")) for tool in request["tools"]) == 3 * (count == 300)
            assert billed(request, [({}, "Done.")], COLD) > 0


@pytest.mark.parametrize("model", [HAIKU, "claude-sonnet-4-6", SONNET])
def test_real_tools_are_counted_and_priced_for_the_chosen_model(shared, model):
    mine = tool_search.Calculator(shared / "tools")
    advice = mine.advice(mine.tools, 0, 10, 2, 1_000, model)
    ask = {"model": model, "messages": [{"role": "user", "content": "Hi"}]}
    tokens = int(re.search(r"come to ([\d,]+)", advice[1].text)[1].replace(",", ""))
    whole = ctxlab.count_tokens(ask | {"tools": all_tools(load_catalogue(shared / "tools"))})
    assert tokens == pytest.approx(whole, rel=0.01) and advice[0].text.startswith("Search saves")


def test_light_traffic_reverses_the_advice_on_tools():
    def advice(tasks_a_day):
        return tool_search.Calculator().advice(30, 400, 10, 2, tasks_a_day, SONNET)[0].text

    assert advice(5).startswith("Search saves") and advice(5_000).startswith("Load them all")


def save_skills(folder, count, words=600):
    for name in [*(f"task-{n}" for n in range(count)), "by-hand"]:
        (folder / name).mkdir(parents=True)
        manual = "disable-model-invocation: true\n" * (name == "by-hand")
        text = f"---\ndescription: Does {name}. Use when asked to.\n{manual}---\n" + f"{name} step. " * words
        (folder / name / "SKILL.md").write_text(text, encoding="utf-8")
    return folder


@pytest.mark.parametrize("model", [SONNET, "claude-sonnet-4-6"])
@pytest.mark.parametrize(
    ("count", "tasks_a_day", "way"),
    [(1, COLD, "pasted"), (2, ALWAYS_WARM, "pasted"), (9, COLD, "on demand"), (30, ALWAYS_WARM, "on demand")],
)
def test_the_skills_to_paste_cost_what_was_promised(tmp_path, model, count, tasks_a_day, way):
    mine = skills.Calculator(save_skills(tmp_path / "my skills", count))
    advice = mine.advice(len(mine.offered), 0, 0, 1, 7, tasks_a_day, model)
    assert advice[0].text.startswith("Pasting is cheaper" if way == "pasted" else "Load them on demand")
    names = pasted(advice, model)
    request, results = names["request"], [filler(500, model)] * 7
    assert "task-0" in names["text"] and "by-hand" not in names["text"]
    if way == "on demand":
        (tool,) = names["tools"]
        hello = request | {"messages": [{"role": "user", "content": "Hi"}]}
        assert loop.run(ctxlab.connect("simulated").messages.create, hello, names["tools"]).finished
        assert "no skill" in tool.call({"name": "by-hand"})
        request, results = request | {"tools": [tool.definition]}, [tool.call({"name": "task-0"}), *results]
    usd = billed(request, [({"output_tokens": 200}, result) for result in results], tasks_a_day)
    assert usd == pytest.approx(promised(advice, way), rel=0.05)


@pytest.mark.parametrize("count", [1, 80])
def test_the_code_for_the_example_skills_runs(count):
    names = pasted(skills.Calculator().advice(count, 100, 2_500, 1, 10, 100, SONNET), SONNET)
    assert ("Set a lock timeout" in names["text"]) == (count == 1)


def test_a_library_of_manual_skills_needs_no_advice(tmp_path):
    (sentence,) = skills.Calculator(save_skills(tmp_path, 0)).advice(1, 0, 0, 1, 10, 100, SONNET)
    assert "none is listed" in sentence.text


def test_a_way_that_outgrows_the_window_is_never_advised():
    tools, library = tool_search.Calculator().advice, skills.Calculator().advice
    # 100 steps add 180,000 tokens, which leaves room for 10 definitions and not for 100.
    verdict, _, snippet = tools(100, 400, 100, 2, 100, HAIKU)
    assert verdict.text.startswith("With search, this task fits") and "deferred(tools)" in snippet.text
    # A step adds 700 tokens, and the window is 200,000.
    assert re.match("Load them on demand.*outgrow", library(6, 100, 30_000, 1, 50, 100, HAIKU)[0].text)
    with pytest.raises(ValueError, match="outgrows the window"):
        tools(100, 400, 200, 2, 100, HAIKU)
    with pytest.raises(ValueError, match="outgrows the window"):
        library(6, 100, 2_500, 1, 500, 100, HAIKU)
