"""The real Claude Code with the hook, `ctxlab serve` and the meter."""

import json

import pytest
from claude_code import call

pytestmark = pytest.mark.system


def test_the_scripted_bill_is_the_one_that_claude_code_works_out(claude):
    claude.server.replies = [call("Bash", command="echo hello"), "It said hello."]
    result = json.loads(claude.run("--output-format", "json"))
    assert result["result"] == "It said hello." and claude.server.tool_results() == ["hello"]
    assert result["total_cost_usd"] == pytest.approx(claude.server.usd)
    assert claude.server.usd == pytest.approx((6 * 2 + 100 * 10 + 21_000 * 2.5 + 20_000 * 0.1) / 1e6)
