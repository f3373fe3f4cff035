"""What the real Claude Code writes, against what the scripted server was sent and what it charged."""

import pytest
from claude_code import call, reply

from ctxlab.audit.exchange import blocks_in
from ctxlab.audit.read import exchanges_by_thread, read_bill

pytestmark = pytest.mark.system


def as_blocks(messages):
    """To the API, a string and one block of text are the same."""
    return [message | {"content": blocks_in(message["content"])} for message in messages]


def test_the_requests_in_the_log_are_those_that_were_sent(claude):
    skill = claude.project / ".claude" / "skills" / "otters" / "SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\nname: otters\ndescription: Count the otters.\n---\nCount them.")
    (claude.project / "CLAUDE.md").write_text("Be kind to otters.")
    thinking = {"type": "thinking", "thinking": "Two at once.", "signature": "c2ln"}
    claude.server.replies = [
        reply(
            thinking,
            "Both.",
            call("Bash", command="echo café 🦦"),
            call("Bash", command="echo b", timeout=5e3),
        ),
        call("Agent", description="Look", prompt="Look.", subagent_type="Explore", run_in_background=False),
        call("Bash", command="echo inside"),
    ]
    claude.run()
    claude.run("--continue", prompt="Once more.")

    details = {
        e.id: e.detail for thread in exchanges_by_thread(read_bill(claude.logs), "blocks") for e in thread
    }
    assert len(details) == len(claude.server.exchanges) == 6
    for body, response in claude.server.exchanges:
        request = details[response["id"]].request
        assert request["system"] == body["system"][1:]  # The first block is for billing, and is not logged.
        assert (request["model"], request["tools"]) == (body["model"], body["tools"])
        assert as_blocks(request["messages"]) == as_blocks(body["messages"])
    loaded = {(kind, name): text for kind, name, text in details["msg_0001"].loaded}
    assert loaded["Skill", "otters"] == "- otters: Count the otters."
    assert loaded["instruction file", str(claude.project / "CLAUDE.md")] == "Be kind to otters."
    assert {"agent", "deferred tool"} < {kind for kind, _ in loaded}
