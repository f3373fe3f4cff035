"""One call counts once: across formats and replays, and beside Claude Code's own ledger."""

import json

import pytest
from claude_code_logs import MODEL, START, Log
from test_audit_formats import response
from test_audit_spans import bill, gen_ai, reasons, span

import ctxlab
from ctxlab.accounting.usage import Usage
from ctxlab.audit import workers
from ctxlab.audit.projects import project_of
from ctxlab.audit.report import audit
from ctxlab.audit.text import as_text

TIME = START.timestamp()
CALL = Usage(input=100_000, output=1_000)  # $0.525.


def save(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))


def logged(number, id=None, after=0):
    request = {"model": MODEL, "messages": [{"role": "user", "content": f"Question {number}"}]}
    return {
        "timestamp": TIME + number + after,
        "request": request,
        "response": response(CALL, id or f"m{number}"),
    }


def traced(number, id=None, after=0):
    fields = gen_ai(100_000, 1_000) | ({"gen_ai.response.id": id} if id else {})
    return {
        "resourceSpans": [{"scopeSpans": [{"spans": [span(fields, f"s{number}", second=number + after)]}]}]
    }


def test_the_same_ids_in_three_logs_and_two_replays_are_paid_on_the_first_day(tmp_path):
    save(tmp_path / "calls.jsonl", [logged(n, after=days * 86_400) for days in (2, 0, 1) for n in range(2)])
    save(tmp_path / "bare.jsonl", [logged(n)["response"] for n in range(2)])
    save(tmp_path / "spans.json", [traced(n, f"m{n}") for n in range(3)])
    report = audit(tmp_path)
    assert (*bill(report), reasons(report), list(report["by_day"])) == (3, 1.575, "", ["2026-05-01"])
    assert sum(report["usd_by_class"].values()) == pytest.approx(1.575)


def test_a_recording_and_a_log_of_its_replays_count_once(tmp_path, server):
    for _ in range(2):
        client = server.connect(recordings=tmp_path / "recordings")
        request = {"model": MODEL, "max_tokens": 50, "messages": [{"role": "user", "content": "Hello"}]}
        with (tmp_path / "calls.jsonl").open("a") as log:
            line = {"request": request, "response": client.messages.create(**request).to_dict()}
            print(json.dumps(line), file=log)
    assert len(server.requests) == 1 and bill(audit(tmp_path)) == (1, 0.00035)


def test_a_gateway_s_one_id_hides_no_call_and_doubles_none(tmp_path):
    save(tmp_path / "calls.jsonl", [logged(n, "relay") for n in range(3)])
    save(tmp_path / "spans.json", [traced(0, "relay")])
    assert bill(audit(tmp_path)) == (3, 1.575)


@pytest.mark.parametrize(("after", "requests"), [(20, 3), (3_600, 5)])
def test_spans_with_no_id_are_matched_by_their_counts_and_time_and_the_bill_says_so(
    tmp_path, after, requests
):
    save(tmp_path / "calls.jsonl", map(logged, range(2)))
    save(tmp_path / "spans.json", [traced(n, after=after) for n in range(3)])
    report = audit(tmp_path)
    assert (report["total"]["requests"], "are counted once" in reasons(report)) == (requests, requests == 3)


def totals(calls, hidden=0, **more):
    """A ledger's entry for so many of CALL, and so many more input tokens that no line shows."""
    counts = {"inputTokens": 100_000 * calls + hidden, "outputTokens": 1_000 * calls}
    return counts | {"costUSD": 0.525 * calls + hidden * 5e-6} | more


def ran(log, calls, entry, **others):
    for _ in range(calls):
        log.user(after=60)
        log.reply(CALL)
    log.add("cost-state", startTime=TIME * 1e3, modelUsage={f"{MODEL}[1m]": entry, **others})
    return log


@pytest.mark.parametrize("share", [2**24, 700])
def test_what_only_the_ledger_shows_is_added_on_the_day_of_its_run(tmp_path, monkeypatch, share):
    monkeypatch.setattr(workers, "SHARE", share)
    haiku = {"claude-haiku-4-5": {"inputTokens": 3_000, "webSearchRequests": 2, "costUSD": 0.023}}
    log = ran(Log(), 2, totals(2, 10_000), **haiku)
    log.add("system", subtype="compact_boundary")
    log.now += 86_400
    ran(log, 1, totals(3, 30_000), **haiku)
    log.user(after=60)
    log.reply(CALL)  # The session is still open.
    log.save(tmp_path)
    log.save(tmp_path, "copy")
    report = audit(tmp_path)
    assert [day["usd"] for day in report["by_day"].values()] == pytest.approx([1.05 + 0.073, 1.05 + 0.1])
    assert (report["sums"]["usd"], reasons(report), report["threads"][0]["requests"]) == (0.173, "", 4)
    assert "$0.17 of the bill is for calls that the logs give only as a total" in as_text(report)
    periods = report["change"]["before"], report["change"]["after"]
    assert [period["mean_context"] for period in periods] == [CALL.prompt] * 2


def test_forks_pay_only_for_their_own_part_of_the_ledger_that_they_inherit(tmp_path):
    parent = ran(Log("parent"), 1, totals(1, 10_000))
    for number, name in enumerate(("early", "late"), start=1):
        fork = Log(name)
        fork.lines = [line | {"sessionId": name} for line in parent.lines if line["type"] != "cost-state"]
        fork.now = 1_000 * number
        ran(fork, 1, totals(2, 10_000 + 2_000 * number)).save(tmp_path)
    ran(parent, 2, totals(3, 10_000)).save(tmp_path)
    paid = {name: row["usd"] for name, row in audit(tmp_path)["by_session"].items()}
    assert paid == {"parent": 1.625, "early": 0.535, "late": 0.545}


@pytest.mark.parametrize(
    ("entry", "usd", "reason"),
    [
        ({"costUSD": 0.625}, 0.625, ""),
        ({"costUSD": 0.5875}, 0.5875, ""),
        ({"costUSD": None}, 0.5875, "unknown lifetime"),
        ({"costUSD": 0.625, "cacheCreationEphemeral1hInputTokens": 10_000}, 0.625, ""),
        ({"costUSD": 0.9, "cacheCreationEphemeral1hInputTokens": 0}, 0.5875, "own total is higher"),
    ],
)
def test_the_lifetime_of_a_ledger_s_writes(tmp_path, entry, usd, reason):
    report = audit(ran(Log(), 1, totals(1, cacheCreationInputTokens=10_000) | entry).save(tmp_path))
    assert (
        report["total"]["usd"] == usd and reason in reasons(report) and bool(reason) == bool(reasons(report))
    )


def test_a_ledger_under_another_model_name_adds_nothing(tmp_path):
    for hidden, skipped in ((0, 0), (10_000, 1)):
        report = audit(ran(Log(), 1, {}, **{"our-gateway": totals(1, hidden)}).save(tmp_path))
        assert (*bill(report), len(report["skipped"])) == (1, 0.525, skipped)


def test_a_gateway_s_log_already_has_the_calls_that_the_ledger_would_add(tmp_path):
    log = ran(Log(), 1, totals(2))
    log.save(tmp_path)
    save(tmp_path / "gateway.jsonl", [logged(60, log.lines[1]["message"]["id"]), logged(61)])
    assert bill(audit(tmp_path)) == (2, 1.05)


def test_real_streams_come_to_their_own_totals(shared):
    for name, usd in {"general_purpose_compute": 0.11752375, "explore_count_files": 0.0763163}.items():
        report = audit(shared / "exports" / "stream-json" / f"{name}.jsonl")
        assert (report["total"]["usd"], reasons(report)) == (usd, "") and report["subagents"]["requests"]


@pytest.mark.parametrize(
    "folder",
    [
        "/home/ann/shop",
        "/home/ann/shop/.claude/worktrees/fix-login/src",
        r"C:\Users\ann\shop\.worktrees\1",
        "/home/ann/shop/worktrees/3",
        "/home/ann/code/shop-worktrees/shop-4te",
        "/home/ann/code/shop.worktrees/2",
        "/Users/ann/.cursor/worktrees/shop/abc",
        "/Users/ann/.codex/worktrees/3f2a/shop",
        "/Users/ann/worktrees/shop/fix-login",
        "/Users/ann/code/wt/shop/3",
        "/Users/ann/conductor/workspaces/shop/oslo",
    ],
)
def test_a_worktree_belongs_to_its_project(folder, tmp_path):
    log = Log()
    log.reply(CALL, cwd=folder)
    assert project_of(folder) == "shop" and list(audit(log.save(tmp_path))["by_project"]) == ["shop"]


ON_BEDROCK = "arn:aws:bedrock:us-east-1:1:inference-profile/global.anthropic.claude-opus-4-6-v1"
COUNTS = {"inputTokens": 14, "outputTokens": 4, "totalTokens": 8_869, "cacheWriteInputTokens": 8_851}
CONVERSE = {"usage": COUNTS | {"cacheDetails": [{"ttl": "1h", "inputTokens": 8_851}]}}
MESSAGE = response(Usage(14, 0, 8_851, 0, 4))
STREAM = [
    {"type": "message_start", "message": response(Usage(14, 0, 8_851, 0, 1))},
    {"type": "message_delta", "usage": {"output_tokens": 4}},
]


def invocation(body):
    sent = {"inputTokenCount": 14, "cacheReadInputTokenCount": 0, "cacheWriteInputTokenCount": 8_851}
    entry = {"schemaType": "ModelInvocationLog", "timestamp": "2026-05-01T10:00:00Z", "requestId": "r1"}
    entry |= {"modelId": ON_BEDROCK, "identity": {"arn": "arn:aws:sts::1:assumed-role/shop/i-0"}}
    return entry | {"input": sent, "output": {"outputTokenCount": 4, "outputBodyJson": body}}


@pytest.mark.parametrize("body", [CONVERSE, MESSAGE, STREAM, [{"metadata": CONVERSE}], None])
def test_bedrock_s_invocation_log(tmp_path, body):
    failed = {"schemaType": "ModelInvocationLog", "modelId": ON_BEDROCK, "errorCode": "ThrottlingException"}
    save(tmp_path / "log.json", [failed, invocation(body)])
    report, usd = audit(tmp_path), 0.08868 if body else 0.05548875  # With no body, the write has no lifetime.
    assert report["by_project"]["shop"]["usd"] == usd == pytest.approx(ctxlab.cost(invocation(body)))
    assert report["total"]["usd_is_lower_bound"] == (body is None)


def test_a_converse_response_needs_its_model_and_counts_once_with_its_invocation(tmp_path):
    assert ctxlab.cost(CONVERSE | {"model": ON_BEDROCK}) == pytest.approx(0.08868)
    with pytest.raises(ValueError, match="names no model"):
        ctxlab.cost(CONVERSE)
    with pytest.raises(ValueError, match="not Bedrock's"):
        ctxlab.cost({"model": MODEL, "usage": {"inputTokens": 900, "cachedInputTokens": 800}})
    answer = CONVERSE | {"ResponseMetadata": {"RequestId": "r1"}}
    save(tmp_path / "calls.jsonl", [{"request": {"modelId": ON_BEDROCK}, "response": answer}])
    assert bill(audit(tmp_path)) == (1, 0.08868)
    save(tmp_path / "log.json", [invocation(CONVERSE)])
    assert bill(audit(tmp_path)) == (1, 0.08868)
