import json
import threading

import anthropic
import pytest
from anthropic.tools import ToolError
from scripted import Script, reply, use

import ctxlab
from ctxlab.agent.loop import text_tool
from ctxlab.agent.subagents import Agent, Tree
from ctxlab.sources.worst_case import worst_case

SETTINGS = {"model": "claude-sonnet-5-6", "max_tokens": 100}
READ = text_tool("read", "Read the file.", lambda: "a long file")
WRITE = text_tool("write", "Write the file.", lambda: "written")
AGENTS = [
    Agent("main", "", "You lead.", [WRITE], delegates=["reader"]),
    Agent("reader", "Reads.", "You read.", [READ]),
    Agent("nest", "Nests.", "You nest.", delegates=["nest"]),
]
JOB = {"agent": "reader", "prompt": "Summarise"}


def tree(create, budget_usd=10, **limits):
    return Tree(create, SETTINGS, AGENTS, budget_usd=budget_usd, **limits)


def results(request):
    content = request["messages"][-1]["content"]
    return [] if isinstance(content, str) else content


def test_a_subagent_starts_clean_keeps_to_its_tools_and_returns_its_last_message():
    create = Script(
        reply("tool_use", use("delegate", **JOB)),
        reply("tool_use", "Let me look", use("read", "a"), use("write", "b"), use("delegate", "c", **JOB)),
        reply("end_turn", "It is long"),
        reply("end_turn", "Done"),
    )
    assert tree(create).run("main", "A private remark").finished
    _, child, child_again, parent = create.requests
    opening = {"system": "You read.", "messages": [{"role": "user", "content": "Summarise"}]}
    assert child == SETTINGS | opening | {"tools": [READ.definition]}
    assert [block.get("is_error", False) for block in results(child_again)] == [False, True, True]
    assert results(parent) == [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "It is long"}]
    assert "a long file" not in json.dumps(parent) and "Let me look" not in json.dumps(parent)


def test_endless_delegation_stops_three_layers_down():
    seen = []

    def create(**request):
        seen.extend(block["content"] for block in results(request))
        if results(request):
            return reply("end_turn", "Done")
        return reply("tool_use", use("delegate", agent="nest", prompt="Deeper"))

    assert tree(create).run("nest", "Go").finished
    assert seen == ["Subagent depth limit reached (3). Do the work yourself.", "Done", "Done", "Done"]


def test_twenty_run_at_once_and_their_places_are_freed():
    all_running, refused = threading.Barrier(20, timeout=30), threading.Event()

    def create(**request):
        if request["system"] == "You read.":
            all_running.wait()
            assert refused.wait(30)
            return reply("end_turn", "Read")
        if len(request["messages"]) > 3:
            return reply("end_turn", "Done")
        refused.clear()
        return reply("tool_use", *(use("delegate", str(n), **JOB) for n in range(21)))

    class Watched(threading.Semaphore):
        def acquire(self, blocking):
            return super().acquire(blocking) or refused.set()

    team = tree(create)
    team._slots = Watched(team.max_concurrent)
    run = team.run("main", "Go")
    first = [block["content"] for block in run.messages[2]["content"]]
    assert sorted(first) == ["Concurrent subagent limit reached (20). Try again later.", *["Read"] * 20]
    assert [block["content"] for block in run.messages[4]["content"]].count("Read") == 20


def test_one_budget_covers_the_whole_tree_and_is_never_passed():
    paid = []

    def create(**request):
        calls = [use("delegate", str(n), **JOB) for n in range(5)]
        paid.append(reply("tool_use", *([use("read")] if request["system"] == "You read." else calls)))
        return paid[-1]

    team = tree(create, budget_usd=0.05)
    run = team.run("main", "Go")
    assert run.stop == "budget_limit"
    assert {block["content"] for block in run.messages[-1]["content"]} == {"Budget limit reached ($0.05)."}
    assert 0.04 < team.budget.spent_usd == pytest.approx(sum(map(ctxlab.cost, paid)))
    assert team.budget.spent_usd <= 0.05


def test_with_no_budget_nothing_is_sent():
    run = tree(Script(), budget_usd=0).run("main", "Go")
    assert (run.stop, run.text) == ("budget_limit", "")


@pytest.mark.parametrize(
    ("last", "cause"),
    [(reply("max_tokens", "Half an ans"), "max_tokens"), (reply("end_turn"), "without a message")],
)
def test_a_broken_report_is_not_passed_off_as_an_answer(last, cause):
    with pytest.raises(ToolError, match=cause):
        tree(Script(last)).delegate_tool(["reader"]).call(JOB)


@pytest.mark.parametrize(("failure", "billed"), [(529, False), (502, True), (504, True), ("drop", True)])
def test_a_failed_call_is_told_to_the_parent(server, tmp_path, failure, billed):
    server.answer = lambda body, headers: failure
    team = tree(server.connect(recordings=tmp_path).with_options(max_retries=0).messages.create)
    with pytest.raises(ToolError, match="The subagent failed"):
        team.delegate_tool(["reader"]).call(JOB)
    assert (team.budget.spent_usd > 0) == billed
    assert team.budget.free_usd == 10 - team.budget.spent_usd


@pytest.mark.parametrize(
    ("change", "cause"), [({"agent": "main"}, "cannot start"), ({"prompt": " "}, "empty")]
)
def test_a_bad_delegation_starts_nothing(change, cause):
    with pytest.raises(ToolError, match=cause):
        tree(Script()).delegate_tool(["reader"]).call(JOB | change)


def test_a_bad_tree_is_refused():
    with pytest.raises(ValueError, match="no agent called 'reader'"):
        Tree(Script(), SETTINGS, AGENTS[:1], budget_usd=1)
    with pytest.raises(ValueError, match="same name"):
        Tree(Script(), SETTINGS, AGENTS * 2, budget_usd=1)
    with pytest.raises(ValueError, match="cannot hold tools"):
        Tree(Script(), SETTINGS | {"tools": []}, AGENTS, budget_usd=1)


def test_nothing_more_is_sent_after_an_interrupt():
    def interrupt():
        raise KeyboardInterrupt

    create = Script(reply("tool_use", use("wait")))
    agent = Agent("main", "", "You lead.", [text_tool("wait", "Wait.", interrupt)])
    team = Tree(create, SETTINGS, [agent], budget_usd=1)
    with pytest.raises(KeyboardInterrupt):
        team.run("main", "Go")
    assert team.run("main", "Go on").stop == "interrupted" and len(create.requests) == 1


@pytest.mark.parametrize("is_plain", [False, True])
def test_retries_inside_the_sdk_count_against_the_trees_budget(server, is_plain):
    server.answer, send = lambda body, headers: 502, anthropic.Anthropic.request
    plain = anthropic.Anthropic(base_url=server.url, api_key="dummy")
    client = (plain if is_plain else server.connect(10)).with_options(max_retries=9)
    team = tree(lambda **request: client.messages.create(**request), budget_usd=0.012)
    assert team.run("reader", "Go").stop == "budget_limit"
    assert len(server.requests) == 3 and anthropic.Anthropic.request is send
    assert 0.012 >= team.budget.spent_usd == pytest.approx(3 * worst_case(server.requests[0][2]))


def test_a_billed_failure_is_charged_even_though_its_retry_succeeds(server):
    server.script = [502, 529]
    client = server.connect()
    team = tree(client.messages.create)
    reply_usd = (20 * 2 + 10 * 10) / 1e6
    assert team.run("reader", "Go").finished
    assert (
        team.budget.spent_usd == pytest.approx(ctxlab.spent(client))
        and team.budget.spent_usd > 10 * reply_usd
    )


def test_the_budget_counts_what_extra_body_asks_for():
    settings = {"model": "claude-opus-5-6", "max_tokens": 10, "extra_body": {"max_tokens": 100_000}}
    tree = Tree(pytest.fail, settings, [Agent("lead", "Leads.", "Lead.")], budget_usd=1)
    assert tree.run("lead", "Go.").stop == "budget_limit"
