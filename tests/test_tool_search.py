import json
import random
import re
from contextlib import suppress
from statistics import mean

import pytest
import regex
from scripted import Script, reply, use

import ctxlab
from ctxlab.agent import loop
from ctxlab.agent.catalogue import all_tools, load_catalogue
from ctxlab.agent.tool_search import SearchError, ToolIndex, deferred, search_tool, server_search
from ctxlab.sources import tool_index
from ctxlab.sources.tool_index import words

EXAMPLE = all_tools(load_catalogue())


def tool(name, description="", **properties):
    return {
        "name": name,
        "description": description,
        "input_schema": {"type": "object", "properties": properties},
    }


SMALL = [
    tool("send_mail", "Send a letter about the weather.", postCode={"description": "Where it goes"}),
    tool("getWeatherReport", "查询天气", units={"enum": ["kelvin", 7]}),
    tool("order", lines={"items": {"anyOf": [{"properties": {"sku": {"description": "Barcode"}}}, True]}}),
]


@pytest.mark.parametrize("method", ["bm25", "regex"])
@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("WEATHER", ["getWeatherReport", "send_mail"]),
        ("letter", ["send_mail"]),
        ("post", ["send_mail"]),
        ("goes", ["send_mail"]),
        ("kelvin", ["getWeatherReport"]),
        ("天气", ["getWeatherReport"]),
        ("sku", ["order"]),
        ("barcode", ["order"]),
        ("properties", []),
    ],
)
def test_names_descriptions_and_arguments_are_searched(method, query, found):
    assert getattr(ToolIndex(SMALL), method)(query) == found


def test_identifiers_and_prose_give_the_same_words():
    assert words("listPullRequests") == words("list_pull-request") == words("Listing the pull requests")
    assert words("parseHTTPHeader") == words("parse http headers")


def test_limits_and_empty_cases():
    index = ToolIndex(EXAMPLE)
    assert [len(index.bm25("list")), len(index.bm25("list", 7)), len(index.regex(".*", 999))] == [5, 7, 130]
    assert index.bm25("") == index.bm25("of the") == []
    assert (
        ToolIndex([]).bm25("list") == ToolIndex([]).regex("list") == ToolIndex([tool("_")]).bm25("list") == []
    )
    for search in (index.bm25, index.regex):
        with pytest.raises(SearchError, match="at least 1"):
            search("list", 0)


@pytest.mark.parametrize(
    ("name", "expected"), [("bfcl_live", 0.917), ("boundary", 0.885), ("livemcpbench", 0.396)]
)
def test_recall_at_five_on_public_sets(shared, name, expected):
    path = shared / "tools" / "retrieval" / f"{name}.json"
    index = ToolIndex(all_tools(load_catalogue(path)))

    def recall(query):
        found = set(index.bm25(query["query"]))
        return mean(bool(found & set(group)) for group in query.get("gold_groups") or [query["gold"]])

    assert mean(map(recall, json.loads(path.read_bytes())["queries"])) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    "pattern", ["list.*Issue", r"^\w+_(get|list)_", r"s\.$", r"(?!list)\b[a-m]{4}\b", r"(\w{2,8}_){3}\w+"]
)
def test_a_pattern_finds_what_python_finds(pattern):
    tools = [tool(each["name"], each["description"]) for each in EXAMPLE]
    search = re.compile(pattern, re.IGNORECASE | re.MULTILINE).search
    expected = [t["name"] for t in tools if search(f"{t['name']}\n{t['description']}")]
    assert sorted(ToolIndex(tools).regex(pattern, 999)) == sorted(expected) != []


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(", "not a valid"),
        ("a{99999999999}", "not a valid"),
        ("(?au)x", "not a valid"),
        ("a" * 201, "limit is 200"),
        ("((a{999}){999}){999}", "repeats"),
        ("(((b|a?){999}){999}){999}", "repeats"),
        ("(a{999})(?#a comment){999}", "repeats"),
        # Python sees no repeat in these three; the engine that runs them would unroll each.
        ("(?x)a{9 9 9 9 9}", "not supported"),
        ("(?ix:a{9#\n9999})", "not supported"),
        ("[[:alpha:][]a{99999}]", "not supported"),
        ("(" * 40 + "a" + ")+" * 40, "repeats"),
    ],
)
def test_a_bad_pattern_is_refused(pattern, cause):
    with pytest.raises(SearchError, match=cause) as caught:
        ToolIndex(SMALL).regex(pattern)
    assert caught.value.code == "invalid_tool_input"


def test_patterns_that_only_resemble_unsupported_syntax_run():
    assert ToolIndex([tool("fetch", "x at https://a")]).regex("(?:x) at [a-z]+[:/]+") == ["fetch"]
    uuid = r"\w{8}-\w{4}-\w{4}-\w{4}-\w{12}"  # Repeats side by side add up; they do not multiply.
    assert ToolIndex([tool("get", "123e4567-e89b-12d3-a456-426614174000")]).regex(uuid) == ["get"]


def test_an_unknown_method_is_named():
    for make in (server_search, lambda method: search_tool(SMALL, method)):
        with pytest.raises(ValueError, match="bm25 or regex, not 'BM25'"):
            make("BM25")


def test_runaway_backtracking_is_stopped(monkeypatch):
    monkeypatch.setattr(tool_index, "TIMEOUT_SECONDS", 0.05)
    with pytest.raises(SearchError) as caught:
        ToolIndex([tool("slow", "a" * 80 + "!")]).regex("(a|aa)+$")
    assert caught.value.code == "execution_time_exceeded"


@pytest.mark.parametrize(("method", "query"), [("bm25", "snooze"), ("regex", "sno+ze")])
def test_the_search_tool_in_a_loop_loads_one_definition_and_keeps_the_cache(method, query):
    model = Script(reply("tool_use", use("search_tools", query=query)), reply("end_turn", "Done."))
    system = [{"type": "text", "text": "Be brief. " * 400, "cache_control": {"type": "ephemeral"}}]
    request = {"model": "claude-sonnet-5-6", "max_tokens": 50, "system": system, "tools": deferred(EXAMPLE)}
    loop.run(
        model, request | {"messages": [{"role": "user", "content": "Hush."}]}, [search_tool(EXAMPLE, method)]
    )

    [result] = model.requests[1]["messages"][-1]["content"]
    assert result["content"] == [{"type": "tool_reference", "tool_name": "slack_snooze_notifications"}]
    client = ctxlab.connect("simulated")
    before, after = (client.messages.create(**sent).usage for sent in model.requests)
    assert after.cache_read_input_tokens == before.cache_creation_input_tokens > 0
    assert 100 < after.input_tokens - before.input_tokens < 250


def test_the_search_tool_tells_the_model_of_a_miss_or_a_bad_pattern():
    toolbox = loop.by_name([search_tool(SMALL, "regex")])
    assert "No tool matched" in loop.answer(toolbox, use("search_tools", query="zebra"))["content"]
    assert loop.answer(toolbox, use("search_tools", query="("))["is_error"]


def test_deferring_drops_cache_markers_and_leaves_the_originals_alone():
    marked = tool("a") | {"cache_control": {"type": "ephemeral"}}
    assert deferred([marked]) == [tool("a") | {"defer_loading": True}]
    assert "cache_control" in marked


def test_looking_for_plain_text_first_loses_no_match():
    names = ["ab", "a", "b", "Abb", "ba c", "a|b", "a.b", "c1", "\u0130b", "a(b)", "c", "ac"]
    index, rng = ToolIndex([{"name": name} for name in names]), random.Random(0)
    syntax = r"| ( ) (?: (?! (?<= ? * + {0} {0,2} {,1} . ^ $ \b \d \. \| \( \x61 [ab] [^a] [|(] (?#|)"
    pieces = ["a", "b", "c", "i", "ab", "(a|c)"] * 3 + syntax.split()
    for _ in range(2_000):
        pattern = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        with suppress(SearchError):
            found = index.regex(pattern, limit=99)
            search = regex.compile(pattern, regex.IGNORECASE | regex.MULTILINE).search
            assert set(found) == {name for name in names if search(name) or search(f"{name}\n")}, pattern
