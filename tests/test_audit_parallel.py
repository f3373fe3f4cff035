"""An audit that is shared among processes gives the report of one that is not."""

import json
import multiprocessing

import pytest
from claude_code_logs import agent
from support_logs import api_log, claude_code_log
from test_audit_resumed import start_of

from ctxlab.accounting import models
from ctxlab.accounting.session import on_model, run_session, total_usd
from ctxlab.audit import parallel
from ctxlab.audit.levers import Change
from ctxlab.audit.read import read_bill, read_threads
from ctxlab.audit.replayed import Replayed, Rules
from ctxlab.audit.report import full_report


@pytest.fixture
def team(tmp_path):
    """Sessions that stand alone, one that was resumed, an API log, and damage that totals pass over."""
    for number in range(6):
        uses = {step: step - 20 for step in range(30, 60 + 10 * number)}
        claude_code_log(60 + 10 * number, uses, session=number).save(tmp_path)
    whole = agent(80, session="last")
    whole.save(tmp_path)
    start_of(whole, 40, "first").save(tmp_path)
    (tmp_path / "api.jsonl").write_text("\n".join(map(json.dumps, api_log(9, {}, session=7))))
    for name in ("torn-a", "torn-b"):
        log = agent(30, session=name)
        log.lines[0]["cwd"] = "/shop"
        lines = [json.dumps(line, separators=(",", ":")) for line in log.lines]
        lines[4] = '{"parentUuid":null,"type":"user","message":{"content":"' + "x" * 50_000 + "}"
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines) + "\n")
    return tmp_path


@pytest.mark.parametrize("workers", [1, 3])
def test_the_report_is_the_same_however_the_sessions_are_shared_out(team, monkeypatch, workers):
    assert read_bill(team).skipped == []
    tried = Change(compact=100_000)
    whole = full_report(read_bill(team), tried=tried)
    assert len(whole["skipped"]) == 2 and whole["replay"]["tried"]["lost_calls"]

    monkeypatch.setattr(parallel, "FEWEST_REQUESTS", 0)
    parts = [{each.session for each in part.exchanges} for part in parallel._parts(read_bill(team))]
    assert len(parts) == parallel.PARTS and parts[0] >= {"first", "last", "s7"}
    assert full_report(read_bill(team), tried=tried, workers=workers) == whole
    assert multiprocessing.active_children() == []


def test_one_replay_gives_each_model_the_bill_of_its_own(tmp_path):
    [thread] = read_threads(read_bill(agent(60, pauses={20: 900}).save(tmp_path)))
    shared = Replayed(thread)
    turns, _ = shared._as_logged
    for model in (each for each in models.models() if each.is_claude):
        alone = run_session(on_model(turns, model.id), ttl="logged")
        assert shared.rows(Rules(model=model.id)) == alone
        assert shared.outcome(Rules(model=model.id)).usd == pytest.approx(total_usd(alone), rel=1e-12)
