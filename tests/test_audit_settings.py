"""Each setting that the audit can print, in the real Claude Code. The hook is in test_claude_code.py."""

import json
import sys

import pytest
from claude_code import MODEL, call, reply

import ctxlab
from ctxlab.audit import advice, replay
from ctxlab.audit.compactions import published
from ctxlab.audit.conversation import read_conversations
from ctxlab.audit.levers import CLAUDE_CODE, Change
from ctxlab.audit.report import audit
from ctxlab.audit.text import as_text

pytestmark = pytest.mark.system
ROWS = "".join(f"row {number} of the table\n" for number in range(1_000))  # 20,890 characters.
MCP_SERVER = """
import json, sys
tools = [{"name": name, "description": "Looks. " * 200, "inputSchema": {"type": "object"}} for name in sys.argv[1:]]
results = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "x", "version": "1"}},
    "tools/list": {"tools": tools},
    "tools/call": {"content": [{"type": "text", "text": open("rows.txt").read()}]},
}
for asked in map(json.loads, sys.stdin):
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": results.get(asked["method"], {})}), flush=True)
"""  # noqa: E501
LOAD_UP_FRONT = {"ENABLE_TOOL_SEARCH": "false"}


def printed(**change):
    return Change(**change).settings({})


def servers(claude, **tools):
    (claude.project / "rows.txt").write_text(ROWS)
    (claude.project / "server.py").write_text(MCP_SERVER)
    listed = {name: {"command": sys.executable, "args": ["server.py", *own]} for name, own in tools.items()}
    return "--mcp-config", json.dumps({"mcpServers": listed}), "--allowedTools", "mcp__shop__find"


def delegate(kind):
    return call("Agent", description="Look", prompt="Look.", subagent_type=kind, run_in_background=False)


def lifetimes(body):
    return {block["cache_control"].get("ttl", "5m") for block in body["system"] if "cache_control" in block}


def test_no_setting_is_left_untried():
    tried = {"ttl", "subagent_ttl", "drop_unused", "hook", "bash_cap", "read_cap", "mcp_cap", "compact"}
    assert set(CLAUDE_CODE) == tried


def test_the_model_setting_moves_the_conversation_and_its_subagents(claude):
    claude.server.replies = [delegate("Explore")]
    claude.run(model=None, settings=printed(model="claude-haiku-5-5"))
    assert [body["model"] for body in claude.server.bodies] == ["claude-haiku-5-5"] * 3


def test_the_subagent_model_moves_explore_and_plan_too(claude):
    claude.server.replies = [
        each for kind in ("Explore", "Plan", "general-purpose") for each in (delegate(kind), "Seen.")
    ]
    claude.run(settings=printed(subagent_model="claude-haiku-5-5"))
    assert [body["model"] for body in claude.server.bodies] == [MODEL, "claude-haiku-5-5"] * 3 + [MODEL]


@pytest.mark.parametrize(("main", "subagent"), [("1h", "5m"), ("5m", "1h")])
def test_each_cache_lifetime_goes_to_its_own_threads(claude, main, subagent):
    claude.server.replies = [delegate("Explore")]
    claude.run(settings=printed(ttl=main, subagent_ttl=subagent))
    assert list(map(lifetimes, claude.server.bodies)) == [{main}, {subagent}, {main}]


def test_the_caps_leave_what_they_are_priced_to_leave(claude):
    options = servers(claude, shop=["find"])
    claude.server.replies = [
        call("Bash", command="cat rows.txt"),
        call("Bash", command="cat rows.txt missing.txt"),
        call("Read", file_path=str(claude.project / "rows.txt")),
        call("mcp__shop__find"),
    ]
    settings = printed(bash_cap=8_000, read_cap=3_000, mcp_cap=3_000)
    claude.run(*options, settings=settings, env={"BASH_MAX_OUTPUT_LENGTH": "30000"})
    sizes = [replay.BASH_PREVIEW, 8_000, 3_000 * replay.CHARS_PER_TOKEN, replay.MCP_NOTICE]
    assert list(map(len, claude.server.tool_results())) == pytest.approx(sizes, rel=0.12)


@pytest.mark.parametrize(("change", "compacts"), [({"compact": 150_000}, True), ({}, False)])
def test_the_window_overrides_what_autocompact_saved(claude, change, compacts):
    """The top-level key alone, as in the second case, is overridden."""
    saved = {"autoCompactWindow": 150_000, "modelSettings": {MODEL: {"autoCompactWindow": 500_000}}}
    trigger = 150_000 - published().headroom
    claude.server.replies = [
        reply(call("Bash", command="echo one"), written=trigger - 3_000),
        reply(call("Bash", command="echo two"), written=6_000),
        reply("<summary>Two echoes.</summary>", written=100),
        reply("Done.", read=0),
    ]
    claude.run(settings=saved | printed(**change))
    [thread] = audit(claude.logs)["threads"]
    restarts = [miss["request"] for miss in thread["cache_misses"] if miss["cause"] == "compaction"]
    assert restarts == ([3] if compacts else [])


def test_dropping_what_is_never_called_removes_the_tokens_that_were_priced(claude, monkeypatch):
    options = servers(claude, shop=["find", "idle"], mail=["send", "archive"])
    (claude.project / "CLAUDE.md").write_text("Be kind to otters. " * 100)
    for name in ("otters", "badgers"):
        (folder := claude.project / ".claude" / "skills" / name).mkdir(parents=True)
        (folder / "SKILL.md").write_text(f"---\nname: {name}\ndescription: Count the {name}.\n---\nCount.")
    first = reply(call("mcp__shop__find"), call("Skill", skill="otters"), written=60_000)
    claude.server.replies = [first]
    claude.run(*options, env=LOAD_UP_FRONT)
    before, report = claude.server.bodies[0], audit(claude.logs)
    rows = {(row["kind"], row["name"]): row for row in report["prefix"]}
    called = [("MCP server", "shop"), ("MCP server", "mail"), ("Skill", "otters"), ("Skill", "badgers")]
    assert [rows[name]["calls"] for name in called] == [1, 0, 1, 0]
    size = rows["instruction file", "project/CLAUDE.md"]["tokens"]
    assert rows["instruction file", "project/CLAUDE.md"]["usd"] == pytest.approx(size * (2.5 + 0.1) / 1e6)

    assert report["replay"]["recommended"] is None  # Two requests are too few to judge by.
    assert "If you will not need them: drop what is never called" in as_text(report)
    monkeypatch.setattr(advice, "FEWEST_TO_DROP", 2)
    pick = audit(claude.logs)["replay"]["recommended"]
    assert {"mcp__mail", "mcp__shop__idle"} < set(pick["settings"]["permissions"]["deny"])
    claude.run(*options, settings=pick["settings"], env=LOAD_UP_FRONT)
    after = claude.server.bodies[-1]
    assert {"mcp__shop__find", "Bash", "Edit"} < {tool["name"] for tool in after["tools"]}
    assert "- otters" in json.dumps(after) and "badgers" not in json.dumps(after)
    removed = ctxlab.count_tokens(before) - ctxlab.count_tokens(after)
    assert pick["saved_usd"] == pytest.approx(removed * (2.5 + 0.1) / 1e6, rel=0.05)


def test_the_block_behind_a_miss_is_named_and_the_log_still_replays(claude):
    options = servers(claude, shop=["find"])
    ids = [f"ORD-4821{number}" for number in range(6)]
    (claude.project / "orders.txt").write_text("Padding. " * 200 + " ".join(ids) + " Padding." * 200)
    claude.server.replies = [
        call("Bash", command="cat orders.txt"),
        reply(*(call("Bash", command=f"echo {each}") for each in ids)),
    ]
    claude.run(env=LOAD_UP_FRONT)
    claude.server.replies = [reply("Again.", read=0, written=24_000)]
    claude.run("--continue", *options, env=LOAD_UP_FRONT)
    report = audit(claude.logs)
    [miss] = report["misses"]["dearest"]
    assert (miss["request"], miss["cause"]) == (4, "tools changed") and "(mcp__shop__find)" in miss["why"]
    assert all(option["settings"] and not option["by_hand"] for option in report["replay"]["options"])

    rows = ctxlab.tradeoff(
        claude.logs, {"all": ctxlab.Policy(), "cap": ctxlab.Policy(cap=ctxlab.CapOutput(100))}
    )
    assert rows["usd"][0] == pytest.approx(claude.server.usd) and list(rows["lost_calls"]) == [0, 6]
    [conversation] = read_conversations(claude.logs)
    assert conversation.tools == claude.server.bodies[0]["tools"] and len(conversation.turns) == 4
    assert ids[0] in json.dumps(conversation.messages())
