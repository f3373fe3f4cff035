import pytest
from executed import figures_in

from ctxlab.accounting.models import model
from ctxlab.audit.advice import MOST_LOST
from ctxlab.audit.levers import Change
from ctxlab.course import audit


def test_the_arithmetic_by_hand_is_the_request_s_price(lesson):
    assert sum(lesson.dollars.values()) == pytest.approx(lesson.last.usd)


def test_reads_are_two_thirds_of_the_bill_and_late_requests_cost_more(lesson):
    assert lesson.paid["reading from the cache"] / 48.87 == pytest.approx(2 / 3, abs=0.02)
    assert "cost $48.87" in lesson.output
    assert "A late request cost 3.4 times an early one" in lesson.output


def test_the_timestamp_is_named_and_mending_it_comes_first(lesson):
    assert lesson.stamped["evidence"] == "simulated"
    assert lesson.stamped["replay"]["recommended"]["levers"] == ["keep system.0 the same"]
    assert "system.0 changed (9 times" in lesson.output


def test_the_unchanged_replay_agrees_by_construction_and_the_rules_alone_do_not(lesson):
    assert (lesson.checks["unchanged_error"].abs() < 0.001).all()
    assert lesson.checks["rules_only_error"].max() > 0.15


def test_the_second_session_is_as_described(lesson):
    requests = lesson.second.threads[0].requests
    assert len({request.model for request in requests}) == 2
    assert not any(request.usage.cache_write_1h for request in requests)


def test_the_advice_pays_in_all_three_cases_and_claude_code_can_set_it(lesson):
    pick = lesson.log.report["replay"]["recommended"]
    assert pick["saved_usd_range"][0] > 0 and pick["settings"]["autoCompactWindow"] >= 100_000
    assert '"autoCompactWindow"' in lesson.output
    assert pick["lost_share"] <= MOST_LOST and pick["lost_calls"] > 0
    cheapest = next(each for each in lesson.log.report["replay"]["options"] if not each["model"])
    assert cheapest["lost_share"] > MOST_LOST and "would lose a value" in lesson.output


def test_default_clearing_loses_where_the_conversation_alone_passes_the_trigger(lesson):
    assert lesson.clearing["long"] > 5 and lesson.clearing["second"] < 1
    assert lesson.long.dearest["context_by_request"][-1]["conversation"] > 100_000


def test_the_figures_in_the_exercises(lesson):
    facts = model("claude-opus-4-7")
    write, read = facts.cache_write_1h, facts.cache_read
    assert f"${write:g} a million tokens to write and ${read:.2f} to read" in lesson.prose
    assert figures_in(audit.one_result.working) == pytest.approx([write, 199, read, write / 100, 1.99 * read])
    assert audit.one_result.expected() == pytest.approx(write / 100 + 1.99 * read)
    assert figures_in(audit.one_miss.working) == pytest.approx([0.4, write, read, (write - read) / read])
    harsh = lesson.long.replay.saved(Change(compact=300_000), "harsh")
    assert audit.later_compaction.feedback(harsh).startswith("Right")
    assert all(abs(miss / harsh - 1) > 0.01 for miss in audit.later_compaction.misses())
