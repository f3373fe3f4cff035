import json

import nbformat
import pytest
from executed import figures_in

from ctxlab.accounting.models import model
from ctxlab.commands.notebooks import find
from ctxlab.course import order_desk
from ctxlab.sources.recordings import Recordings


def test_the_replies_are_the_small_models_own(lesson):
    calls = Recordings(order_desk.RECORDING).calls()
    assert [(call.response["model"], call.response["stop_reason"]) for call in calls] == [
        ("smollm3-3b", reason) for reason in ("tool_use", "end_turn") * 2
    ]
    assert calls[-1].response["content"][0]["text"] in lesson.output
    assert json.dumps(calls[2].response["content"][0]["input"]) in lesson.output


def test_green_then_red_then_green_and_blind_to_sabotage(lesson):
    verdicts = [word for word in lesson.output.split() if word in ("PASSED", "FAILED")]
    assert verdicts == ["PASSED", "FAILED", "PASSED", "PASSED"]
    assert "Request 2 missed the cache. The first change is to system.0" in lesson.output
    assert "The cache hit rate is 0.0%" in lesson.output


@pytest.mark.parametrize(
    "name", ["claude-haiku-4-5", "claude-sonnet-4-6", "claude-opus-4-7", "claude-fable-5-2"]
)
def test_another_model_goes_green_red_green_too(name, monkeypatch):
    cells = [cell.source for cell in nbformat.read(find("11"), 4).cells if cell.cell_type == "code"]
    verdicts, verdict, names = [], order_desk.verdict, {}
    monkeypatch.setattr(order_desk, "verdict", lambda *arguments: verdicts.append(verdict(*arguments).text))
    for source in [cells[0], f"model = {name!r}", *cells[1:]]:
        if "views.explore" not in source and "figure" not in source:
            exec(source, names)
    assert ["FAILED" in said for said in verdicts] == [False, True, False, False]
    assert all(name in said for said in verdicts)


def test_the_size_of_the_loss(lesson):
    assert 2.3 < lesson.ratio < 2.9 and "Result: about 2.5 times." in lesson.output
    assert "Misses: 3, which added $0.00" in lesson.output and "the loss is under a cent" in lesson.prose
    assert "4 requests" in lesson.output and "peak context 1,2" in lesson.output


def test_the_control_agrees_with_a_sum_by_hand():
    prompts = [15_000 + step * 1_200 for step in range(20)]
    output = 20 * 200 * 10
    steady = (prompts[-1] * 2.5 + sum(prompts[:-1]) * 0.1 + output) / 1e6
    stamped = (sum(prompts) * 2.5 + output) / 1e6
    said = order_desk.at_stake("claude-sonnet-5-6", 20, 15_000, 1_000, 1_000).text
    assert all(f"${usd:,.2f}" in said for usd in (steady, stamped, (stamped - steady) * 1_000))


def test_the_figures_in_the_solutions(lesson):
    facts = model("claude-sonnet-5-6")
    assert (
        f"{facts.cache_write_5m:.2f} dollars to write a million tokens and {facts.cache_read:.2f}"
        in lesson.prose
    )
    assert f"Haiku 4.5 needs {model('claude-haiku-4-5').min_cacheable:,} tokens" in lesson.prose
    tokens, write, read, million = figures_in(order_desk.one_miss.working)
    assert order_desk.one_miss.expected() == pytest.approx(tokens * (write - read) / million)
    reads, requests = figures_in(order_desk.best_hit_rate.working)
    assert order_desk.best_hit_rate.expected() == reads / requests
