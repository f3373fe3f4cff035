"""Advice does not depend on how a conversation is spread over files."""

import copy
from datetime import date

import pytest
from claude_code_logs import Log, agent

from ctxlab.accounting.usage import Usage
from ctxlab.audit.read import read_bill, read_threads
from ctxlab.audit.report import audit, full_report
from ctxlab.audit.text import as_text


def start_of(log, requests, session):
    """As Claude Code copies it: the same ids, under another session's name."""
    part = Log(session)
    part.lines = [line | {"sessionId": session} for line in copy.deepcopy(log.lines[: 2 * requests + 1])]
    part.now = 10 * requests + 1
    return part


def test_a_conversation_resumed_three_times_is_one_thread(tmp_path):
    whole = agent(80, session="last")
    alone = audit(whole.save(tmp_path))["replay"]
    for requests in (20, 40, 60):
        start_of(whole, requests, f"first-{requests}").save(tmp_path)
    spread = audit(tmp_path)
    assert len(spread["by_session"]) == 4 and spread["replay"] == alone
    assert alone["recommended"]["saved_usd"] > 1


def test_a_conversation_resumed_within_its_file_is_one_thread(tmp_path):
    log = agent(80)
    alone = audit(log.save(tmp_path))["replay"]
    for line in log.lines[82:]:
        line["sessionId"] = "resumed"
    spread = audit(log.save(tmp_path))
    assert len(spread["by_session"]) == 2 and spread["replay"] == alone


def test_a_fork_has_the_prefix_of_its_original_and_can_be_compacted(tmp_path):
    original = agent(80)
    original.save(tmp_path)
    fork = start_of(original, 60, "fork")
    for step in range(5):
        fork.reply(Usage(0, 5_000, 0, 315_000 + 5_000 * step, 100))
        fork.result("x" * 14_000)
    fork.save(tmp_path)
    threads = read_threads(read_bill(tmp_path))
    assert [len(thread.requests) for thread in threads] == [80, 5]
    assert len({thread.requests[0].added[0].tokens for thread in threads}) == 1
    assert audit(tmp_path)["replay"]["by_trigger"]["150000"]["peak_context"] < 150_000


def test_a_period_that_opens_in_mid_conversation_knows_the_prefix(tmp_path):
    log = agent(60, pauses={41: 86_400})
    for line in log.lines[2::2]:
        line["message"]["content"][0]["content"] = "Far less than was billed."
    bill = read_bill(log.save(tmp_path)).between(date(2026, 5, 2), None)
    [thread] = full_report(bill)["threads"]
    assert thread["requests"] == 20
    assert thread["context_by_request"][0]["fixed prefix"] == pytest.approx(20_000, abs=50)


def day(number, project, requests, folder):
    log = Log(f"{project}{number}")
    log.user(after=number * 86_400, cwd=f"/work/{project}")
    for _ in range(requests):
        log.reply(Usage(input=200_000))  # A dollar.
    log.save(folder)


def test_projects_that_move_in_opposite_ways_are_named_instead_of_their_small_sum(tmp_path):
    for each in [(0, "shop", 30), (1, "shop", 5), (1, "blog", 27)]:
        day(*each, tmp_path)
    report = audit(tmp_path)
    assert report["change"]["by_project"]["shop"] == pytest.approx({"before": 30, "after": 5, "usd": -25})
    words = " ".join(as_text(report).split())
    assert "blog is new, and added $27.00; shop fell by $25.00." in words
    assert "The largest part of the change" not in words


@pytest.mark.parametrize(
    ("late_size", "cause"), [(30_000, "at 5.0 times the price"), (190_000, "uncached input")]
)
def test_late_requests_are_put_down_to_the_model_only_if_its_price_is_most_of_the_rise(
    tmp_path, late_size, cause
):
    log = Log()
    for size, model in [(20_000, "claude-haiku-4-5")] * 3 + [(late_size, "claude-opus-4-6")] * 3:
        log.user()
        log.reply(Usage(input=size), model=model)
    assert cause in next(line for line in as_text(audit(log.save(tmp_path))).splitlines() if "A late" in line)
