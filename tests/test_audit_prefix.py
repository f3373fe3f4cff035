"""The fixed prefix of an API log, against the simulator's bill for the agent that follows the advice."""

import pytest
from test_audit_advice import MARKER, MODEL, RULES, chat, sent, usd

import ctxlab
from ctxlab.agent.tool_search import deferred, server_search
from ctxlab.audit.report import audit
from ctxlab.audit.text import as_text


def tool(name, sentences):
    return {"name": name, "description": "Looks things up. " * sentences, "input_schema": {"type": "object"}}


USED = [tool("find_order", 40), tool("mcp__mail__send", 60)]
IDLE = [tool("mcp__mail__archive", 300), tool("mcp__crm__list", 500), tool("mcp__crm__get", 700)]


def log_of(tools, **options):
    log = sent(chat(8, tools=tools, **options))
    for entry, name in zip(log, ["find_order", "find_order", "mcp__mail__send"], strict=False):
        entry["response"]["content"].append({"type": "tool_use", "id": name, "name": name, "input": {}})
    return log


def tokens(**parts):
    return ctxlab.count_tokens({"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], **parts})


def test_each_tool_and_server_has_its_tokens_dollars_and_calls():
    report = audit(log_of(USED + IDLE))
    rows = {row["name"]: row for row in report["prefix"]}
    assert {name: (row["kind"], row["calls"]) for name, row in rows.items()} == {
        "find_order": ("tool", 2),
        "mail": ("MCP server", 1),
        "crm": ("MCP server", 0),
        "system prompt": ("system prompt", None),
    }
    crm = tokens(tools=USED + IDLE) - tokens(tools=USED + IDLE[:1])
    assert rows["crm"]["tokens"] == crm
    assert rows["crm"]["usd"] == pytest.approx(crm * (6.25 + 7 * 0.5) / 1e6)  # One write and seven reads.
    assert rows["system prompt"]["tokens"] == pytest.approx(tokens(system=RULES) - tokens(), rel=0.01)
    assert "The most expensive is crm." in " ".join(as_text(report).split())


@pytest.mark.parametrize("marker", [MARKER, {}], ids=["cached", "uncached"])
def test_dropping_and_deferring_save_what_the_changed_agent_saves(marker):
    log = log_of(USED + IDLE, marker=marker)
    replay = audit(log)["replay"]
    options = {option["levers"][-1]: option for option in reversed(replay["options"])}
    changed = {
        "drop what is never called": USED,
        "defer the tools that are never called": [server_search("bm25"), *USED, *deferred(IDLE)],
    }
    for lever, tools in changed.items():
        assert options[lever]["saved_usd"] == pytest.approx(usd(log) - usd(log_of(tools)), rel=0.01)
        assert options[lever]["by_hand"][-1].endswith(": mcp__mail__archive, mcp__crm__list, mcp__crm__get")
    assert "drop what is never called" not in replay["recommended"]["levers"]
    assert "defer the tools that are never called" in replay["recommended"]["levers"]


def test_a_tool_that_is_already_deferred_is_not_in_the_prefix():
    report = audit(log_of([server_search("bm25"), *USED, *deferred(IDLE)]))
    assert "crm" not in [row["name"] for row in report["prefix"]]
    assert not any("never called" in lever for o in report["replay"]["options"] for lever in o["levers"])


def test_another_maker_s_model_is_not_told_to_defer():
    ctxlab.add_model("other-model", input=5, output=25, window=200_000)
    log = log_of(USED + IDLE, marker={})
    for entry in log:
        entry["request"]["model"] = entry["response"]["model"] = "other-model"
    levers = {lever for option in audit(log)["replay"]["options"] for lever in option["levers"]}
    assert [lever for lever in levers if "never called" in lever] == ["drop what is never called"]


def test_a_log_without_replies_cannot_say_that_a_tool_is_never_called():
    log = sent(chat(1, tools=USED + IDLE))
    del log[0]["response"]["content"]
    report = audit(log)
    assert {row["calls"] for row in report["prefix"]} == {None} and "never called" not in as_text(report)


def test_a_log_without_requests_has_no_items():
    assert audit({"response": each["response"]} for each in log_of(USED))["prefix"] == []
