import pytest
from executed import figures_in

from ctxlab.accounting.models import model
from ctxlab.audit.advice import MOST_LOST
from ctxlab.audit.findings import WINDOW_VARIABLE
from ctxlab.audit.levers import Change
from ctxlab.course import audit


def test_the_arithmetic_by_hand_is_the_request_s_price(lesson):
    assert sum(lesson.dollars.values()) == pytest.approx(lesson.last.usd)


def test_the_cause_and_the_change_come_before_the_evidence(lesson):
    marks = ["cost $48.87", "reading from the cache: $32.37", "Try first: compact at", "Predict:"]
    places = [lesson.output.index(mark) for mark in marks]
    assert places == sorted(places)


def test_the_prediction_gets_its_answer(lesson):
    assert "A late request cost 3.4 times an early one" in lesson.output
    assert "Result: Two to five times as much." in lesson.output


def test_the_timestamp_is_named_and_fixing_it_comes_first(lesson):
    assert lesson.stamped["evidence"] == "simulated"
    assert lesson.stamped["replay"]["recommended"]["levers"] == ["keep system.0 the same"]
    assert "system.0 changed (9 times" in lesson.output


def test_the_advice_pays_in_all_three_cases_and_claude_code_can_set_it(lesson):
    pick = lesson.log.report["replay"]["recommended"]
    assert pick["saved_usd_range"][0] > 0 and int(pick["settings"]["env"][WINDOW_VARIABLE]) >= 100_000
    assert WINDOW_VARIABLE in lesson.output
    assert pick["lost_share"] <= MOST_LOST and pick["lost_calls"] > 0
    cheapest = next(each for each in lesson.log.report["replay"]["options"] if not each["model"])
    assert cheapest["lost_share"] > MOST_LOST and "would lose a value" in lesson.output


def test_the_figures_in_the_exercises(lesson):
    facts = model("claude-opus-4-7")
    write, read = facts.cache_write_1h, facts.cache_read
    assert f"${write:g} a million tokens to write and ${read:.2f} to read" in lesson.prose
    assert figures_in(audit.one_result.working) == pytest.approx([write, 199, read, write / 100, 1.99 * read])
    assert audit.one_result.expected() == pytest.approx(write / 100 + 1.99 * read)
    assert figures_in(audit.one_miss.working) == pytest.approx([0.4, write, read, (write - read) / read])
    worst = lesson.published.replay.saved(Change(compact=400_000), "worst")
    assert audit.later_compaction.feedback(worst).startswith("Right")
    assert all(abs(miss / worst - 1) > 0.01 for miss in audit.later_compaction.misses())
