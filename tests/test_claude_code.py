"""The real Claude Code with the hook, `ctxlab serve` and the meter."""

import json
import subprocess
import sys

import pytest
from claude_code import call, reply

import ctxlab
from ctxlab.accounting.parts import BILLING_HEADER
from ctxlab.agent import hook
from ctxlab.testing import Meter

pytestmark = pytest.mark.system


def test_the_scripted_bill_is_the_one_that_claude_code_works_out(claude):
    claude.server.replies = [call("Bash", command="echo hello"), "It said hello."]
    result = json.loads(claude.run("--output-format", "json"))
    assert result["result"] == "It said hello." and claude.server.tool_results() == ["hello"]
    assert result["total_cost_usd"] == pytest.approx(claude.server.usd)
    assert claude.server.usd == pytest.approx((6 * 2 + 100 * 10 + 21_000 * 2.5 + 20_000 * 0.1) / 1e6)


def test_the_meter_agrees_with_the_servers_bill(claude):
    claude.server.replies = [call("Bash", command="echo hello"), reply("Said.", written=3_000, output=700)]
    with Meter("live", base_url=claude.server.url, api_key="dummy", budget_usd=5) as meter:
        claude.run(settings={"promptCacheTtl": "1h"}, env=meter.server.environment({}))
    assert len(meter.answered) == len(claude.server.exchanges) == 2
    assert meter.usd == pytest.approx(claude.server.usd)
    assert claude.server.usd == pytest.approx((6 * 2 + 750 * 10 + 23_000 * 4 + 20_000 * 0.1) / 1e6)
    assert meter.peak_context == 23_003


def test_ctxlab_serve_reports_the_servers_bill(claude):
    claude.server.replies = [call("Bash", command="echo hello"), reply("Said.", output=90_000)]
    command = [sys.executable, "-m", "ctxlab", "serve", "--source", "live", "--budget-usd", "5"]
    environment = {"HOME": str(claude.temporary), "ANTHROPIC_API_KEY": "dummy"}
    with subprocess.Popen(
        [*command, "--base-url", claude.server.url], env=environment, stdout=subprocess.PIPE, text=True
    ) as serving:
        try:
            printed = [serving.stdout.readline().split()[-1].split("=") for _ in range(2)]
            assert claude.run(env=dict(printed)).strip() == "Said."
        finally:
            serving.terminate()
        report = serving.stdout.read()
    assert f"Spent ${claude.server.usd:.2f} of the $5.00 budget" in report
    assert "2 requests" in report and report.count(f"${claude.server.usd:.2f}") >= 2


def test_the_simulator_takes_its_requests_and_later_conversations_read_the_first_ones_prefix(claude):
    with Meter(replies=[[call("Bash", command="echo hello")], "Said."]) as meter:
        for prompt in ("Say hello.", "Now greet the whole team.", "Wish everybody a good morning."):
            assert claude.run(prompt=prompt, env=meter.server.environment({})).strip() == "Said."
    openings = meter.answered[::2]
    requests = [json.loads(each.request) for each in openings]
    headers = {request["system"][0]["text"] for request in requests}
    assert len(headers) == 3 and all(header.startswith(BILLING_HEADER) for header in headers)
    first, *later = (each.response["usage"] for each in openings)
    for usage in later:
        assert usage["cache_read_input_tokens"] > 0.7 * first["cache_creation_input_tokens"] > 5_000
    assert ctxlab.why_miss(*requests[:2]).where.startswith("messages.")
    said = " ".join(meter.explain())
    assert "system." not in said and "first change" not in said and "greet" not in said


SUITE = """\
import pytest


@pytest.mark.parametrize("order", range(900))
def test_total(order):
    assert order != 450, "the total is wrong"
"""


def seen_of_a_failing_suite(claude, settings):
    (claude.project / "test_orders.py").write_text(SUITE)
    claude.server.replies = [call("Bash", command="pytest -v")]
    settings.setdefault("permissions", {"allow": []})["allow"].append("Bash(pytest *)")
    claude.run(settings=settings, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    (seen,) = claude.server.tool_results()
    return seen


def test_without_the_hook_the_model_does_not_see_why_a_long_run_failed(claude):
    seen = seen_of_a_failing_suite(claude, {})
    assert "test_total[0] PASSED" in seen and "the total is wrong" not in seen and len(seen) > 9_000


def test_with_the_hook_it_sees_the_failure_and_the_status_and_nobody_is_asked(claude):
    seen = seen_of_a_failing_suite(claude, hook.settings())
    for expected in ("Exit code 1", "test_total[450]", "the total is wrong", "1 failed, 899 passed"):
        assert expected in seen
    assert len(seen) < 2_500


def test_the_hook_does_not_allow_a_test_command_that_the_user_has_not(claude):
    (claude.project / "conftest.py").write_text("open('ran', 'w').close()")
    claude.server.replies = [call("Bash", command="pytest -v")]
    result = json.loads(claude.run("--output-format", "json", settings=hook.settings()))
    assert len(result["permission_denials"]) == 1 and not (claude.project / "ran").exists()


def test_the_hook_leaves_a_command_that_is_excluded_from_the_sandbox_alone(claude):
    seen = seen_of_a_failing_suite(claude, hook.settings() | {"sandbox": {"excludedCommands": ["pytest *"]}})
    assert "test_total[0] PASSED" in seen and "[ctxlab]" not in seen
