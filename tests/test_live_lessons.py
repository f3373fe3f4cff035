"""Every lesson, live, against a loopback server that enforces Claude's rules and misbehaves on a schedule.

The server's answers are placeholders: this tests the path, and measures no model.
"""

import itertools
import json

import httpx2
import nbformat
import pytest

import ctxlab
from ctxlab.accounting import models
from ctxlab.accounting.parts import parse
from ctxlab.accounting.signatures import thinking_signature
from ctxlab.cli import main
from ctxlab.commands.notebooks import find, shipped
from ctxlab.commands.run import defaults_of
from ctxlab.course import start
from ctxlab.sources.adapters import Adapter
from ctxlab.sources.recordings import Recordings
from ctxlab.sources.simulated import Simulated

# Lesson 03 has a test of its own below.
LIVE_LESSONS = [lesson for lesson in shipped() if "source" in defaults_of(lesson) and lesson != find("03")]
SMALLER = {
    "02_context_rot": {"lengths": "[1000, 2000]", "documents": "2"},
    "04_tool_search": {"sizes": "[5, 10]", "groups": "1"},
    "07_clearing_and_compaction": {"histories": "1"},
    "12_fails_at_turn_50": {"conversations": "1"},
    "08_subagents_and_verifiers": {"case_count": "6", "order_count": "8"},
}
FAULTS = (None, 429, "refusal", None, 529, "max_tokens", None, "drop", None, None, None)
# Run in the lesson's own kernel, over every table of trials that it made.
NO_FAILURE_IS_SCORED = """
import pandas
for table in [value for value in list(globals().values()) if isinstance(value, pandas.DataFrame)]:
    if {"outcome", "message"} <= set(table):
        for outcome, reply in zip(table["outcome"], table["message"]):
            if outcome in ("correct", "wrong", "abstained"):
                assert reply.stop_reason in ("end_turn", "tool_use"), (outcome, reply)
"""


class Unreliable:
    def __init__(self, faults=FAULTS):
        self.claude, self.faults = Adapter(Simulated()), itertools.cycle(faults)
        self.billed, self.rejected = [], []

    def __call__(self, body, headers):
        betas = {"anthropic-beta": headers.get("anthropic-beta", "")}
        request = httpx2.Request(
            "POST", "http://127.0.0.1/v1/messages", json=body | {"stream": False}, headers=betas
        )
        if (fault := next(self.faults)) in (429, 529, "drop"):
            return fault
        response = self.claude.handle_request(request)
        reply = json.loads(response.read())
        if response.status_code != 200:
            self.rejected.append(reply["error"]["message"])
            return response.status_code, reply
        kinds = {block["type"] for block in reply["content"]}
        thinks = models.model(body["model"]).thinks_by_default and body.get("thinking") != {
            "type": "disabled"
        }
        if thinks and kinds == {"text"}:
            signature = thinking_signature(parse(body))
            reply["content"].insert(0, {"type": "thinking", "thinking": "", "signature": signature})
        if fault:
            thinking = [block for block in reply["content"] if block["type"] == "thinking"]
            begun = [{"type": "text", "text": "The answer"}] * (len(self.billed) % 2)
            reply |= {"stop_reason": fault, "content": thinking + begun if fault == "max_tokens" else []}
        reply["id"] = f"msg_{len(self.billed)}"
        self.billed.append(reply)
        return reply


def run_live(lesson, server, tmp_path, model, budget, **more):
    notebook = nbformat.read(lesson, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(NO_FAILURE_IS_SCORED))
    nbformat.write(notebook, tmp_path / lesson.name)
    parameters = {"source": "live", "model": model, "budget_usd": str(budget), "base_url": server.url}
    parameters |= {"recordings": str(tmp_path / "recordings"), **SMALLER.get(lesson.stem, {}), **more}
    options = [word for name, value in parameters.items() for word in ("-p", name, value)]
    status = main(
        ["run", str(tmp_path / lesson.name), "--out", str(tmp_path / "out"), "--timeout", "900", *options]
    )

    recorded = {call.response.get("id") for call in Recordings(tmp_path / "recordings").calls()}
    assert {reply["id"] for reply in server.answer.billed} <= recorded
    return status, sum(map(ctxlab.cost, server.answer.billed))


@pytest.mark.parametrize("lesson", LIVE_LESSONS, ids=lambda path: path.stem)
def test_a_lesson_runs_live_and_keeps_what_it_paid_for(lesson, server, tmp_path):
    server.answer = Unreliable()
    status, usd = run_live(lesson, server, tmp_path, "claude-sonnet-5-6", 500)
    assert status == 0 and 0 < usd <= 500
    assert [reason for reason in server.answer.rejected if "too long" not in reason] == []


@pytest.mark.system
@pytest.mark.parametrize(
    ("number", "sizes", "typed", "low", "high"),
    [
        ("07", {"histories": "1"}, "8 before any thinking", 0.9 * 8 / 8, 1.1 * 8 / 8),
        ("08", {"case_count": "40", "order_count": "60"}, "1 before any thinking", 0.1, 1),
        ("12", {"conversations": "1"}, "1 before any thinking", 0.5 / 8, 1.5 / 8),
    ],
)
def test_a_live_run_costs_what_the_introduction_says(number, sizes, typed, low, high, server, tmp_path):
    server.answer, lesson = Unreliable(faults=[None]), find(number)
    status, usd = run_live(lesson, server, tmp_path, "claude-sonnet-5-6", 20, **sizes)
    assert status == 0 and low < usd < high
    assert typed in nbformat.read(lesson, 4).cells[0].source


def test_a_lesson_stops_at_its_budget_and_then_pays_only_for_the_rest(server, tmp_path, capsys):
    server.answer = Unreliable(faults=(None, 429, None, 529, "refusal"))
    status, usd = run_live(shipped()[2], server, tmp_path, "claude-haiku-5-5", 0.005)
    assert status == 1 and 0 < usd <= 0.005
    assert "BudgetExceeded" in capsys.readouterr().err
    assert run_live(shipped()[2], server, tmp_path, "claude-haiku-5-5", 1)[0] == 0
    calls = Recordings(tmp_path / "recordings").calls()
    assert len({call.key for call in calls}) == len(calls) == len(server.answer.billed)


def test_the_caching_lesson_is_free_the_second_time_unless_a_fresh_run_is_named(server, tmp_path):
    server.answer, lesson = Unreliable(), find("03")
    status, usd = run_live(lesson, server, tmp_path, "claude-sonnet-5-6", 5)
    assert status == 0 and 0 < usd <= 5 and server.answer.rejected == []
    assert run_live(lesson, server, tmp_path, "claude-sonnet-5-6", 5) == (0, usd)
    server.answer.faults = itertools.repeat(None)
    # Too small a budget for the whole of a fresh run, which is enough to see that it sends again.
    assert run_live(lesson, server, tmp_path, "claude-sonnet-5-6", 0.06, run="2")[1] > usd


def test_a_rehearsal_on_loopback_leaves_the_plan_for_claude_at_its_real_cost(server):
    server.answer, trials = Unreliable(faults=[None]), start.questions("claude-sonnet-5-6", 4_000)
    before = ctxlab.plan(ctxlab.connect("recorded"), trials)
    ctxlab.sweep(ctxlab.connect("live", budget_usd=5, base_url=server.url, api_key="dummy"), trials)
    assert len(server.answer.billed) == 10
    assert ctxlab.plan(ctxlab.connect("recorded"), trials).usd == before.usd > 0.4
