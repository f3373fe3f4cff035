"""The sweep runner, directly and through batches."""

import json
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pandas as pd
import pytest
from loopback import BATCHES, Server, ask, message

import ctxlab
from ctxlab.experiments.intervals import accuracy, interval
from ctxlab.experiments.scoring import score_value, text_of
from ctxlab.experiments.sweep import Trial, plan, sweep
from ctxlab.paths import data_folder
from ctxlab.sources import batches, live, source, wire
from ctxlab.sources.budget import BudgetExceeded
from ctxlab.sources.client import spent
from ctxlab.sources.recorded import NotRecorded
from ctxlab.sources.recordings import Recordings


def trials(count, group=None, **request):
    def score(reply):
        return score_value(text_of(reply), "Oslo", ["Lima"])

    return [Trial(ask(str(n), **request), score, {"number": n}, group) for n in range(count)]


def echo(body, headers):
    return message(body["messages"][0]["content"])


def test_outcomes_stay_apart_and_failures_are_not_scored(server):
    thinking = [{"type": "thinking", "thinking": "Lima?", "signature": "s"}, {"type": "text", "text": "Oslo"}]
    server.script = [
        message(content=thinking),
        message("Lima"),
        message("Unknown."),
        message("Oslo", stop_reason="max_tokens"),
        message("", stop_reason="refusal"),
        message("Oslo", stop_reason="pause_turn"),
        *[529] * 3,
    ]
    rows = sweep(server.connect(), trials(7), concurrency=1)
    assert list(rows.outcome) == ["correct", "wrong", "abstained", "truncated", "refused", "error", "error"]
    summary = accuracy(rows, "model").iloc[0]
    assert (summary.n, summary.accuracy, summary.error) == (3, 1 / 3, 2)
    again = sweep(server.connect(), trials(7))
    assert list(again.source) == ["recorded"] * 6 + ["live"]


def test_the_plan_comes_first_and_leaves_out_what_is_recorded(server, capsys):
    client = server.connect()
    sweep(client, trials(2))
    server.answer = lambda body, headers: message(capsys.readouterr().out)
    expected = plan(client, trials(3))
    assert (expected.requests, expected.tokens, len(server.requests)) == (1, ctxlab.count_tokens(ask("2")), 2)
    assert expected.usd == pytest.approx((expected.tokens + 100 * 5) / 1e6)
    assert repr(expected) in sweep(client, trials(3)).reply[2]


def test_a_plan_sees_what_another_client_recorded_and_reads_the_folder_once(server, monkeypatch):
    client, refresh, looks = server.connect(), Recordings._refresh, []
    assert plan(client, trials(9)).requests == 9
    sweep(server.connect(), trials(9)[4:6])
    monkeypatch.setattr(Recordings, "_refresh", lambda self: looks.append(refresh(self)))
    assert (plan(client, trials(9)).requests, len(looks)) == (7, 1)


def test_concurrency_is_bounded_and_a_group_keeps_its_order(server):
    server.answer, server.delay = echo, 0.05
    assert list(sweep(server.connect(), trials(9), concurrency=3).reply) == list("012345678")
    assert server.most_in_flight == 3
    server.most_in_flight = 0
    sweep(server.connect(), trials(3, group="document", max_tokens=9), concurrency=3)
    assert server.most_in_flight == 1


def test_twins_are_paid_once_and_repeats_each_time(server):
    (trial,) = trials(1)
    rows = sweep(server.connect(), [trial, trial, Trial(trial.request, trial.score, repeat=1)], concurrency=1)
    assert list(rows.reply) == ["reply 1", "reply 1", "reply 2"]


def test_what_would_fail_every_trial_stops_the_sweep(server):
    server.script = [401]
    with pytest.raises(anthropic.AuthenticationError):
        sweep(server.connect(), trials(9), concurrency=1)
    with pytest.raises(BudgetExceeded):
        sweep(server.connect(0), trials(9))
    with pytest.raises(NotRecorded):
        sweep(ctxlab.connect(), trials(9))
    with pytest.raises(ValueError, match="placeholder"):
        sweep(ctxlab.connect("simulated"), trials(9))
    assert len(server.requests) == 1
    with Server() as stopped:
        client = stopped.connect().with_options(max_retries=0)
    with pytest.raises(anthropic.APIConnectionError):
        sweep(client, trials(99))


def test_rows_name_the_model_that_answered(server):
    server.script = [message(model="claude-haiku-4-5-20251001"), message(model="smollm2-360m")]
    rows = sweep(server.connect(), trials(2), concurrency=1)
    assert list(rows.model) == ["claude-haiku-4-5", "smollm2-360m"]


def test_a_label_cannot_be_overwritten_by_a_result(server):
    with pytest.raises(ValueError, match="'tokens' is the name of a result column"):
        sweep(server.connect(), [Trial(ask(), lambda reply: "correct", {"tokens": 9})])


def batch_sizes(server):
    return [len(body["requests"]) for path, _, body in server.requests if path == BATCHES]


def test_a_batch_is_matched_by_id_and_only_its_failures_are_sent_again(server):
    server.answer = echo
    server.batch_result = lambda entry: {"1": "expired", "3": "errored"}.get(
        entry["params"]["messages"][0]["content"]
    )
    client = server.connect()
    rows = sweep(client, trials(5), batch=True)
    assert list(rows.reply) == ["0", "", "2", "", "4"]
    assert list(rows.error[rows.outcome == "error"]) == [
        "expired in its batch",
        "errored in its batch: Overloaded",
    ]
    assert spent(client) == pytest.approx(rows.usd.sum()) == pytest.approx(3 * 0.00007 / 2)
    server.batch_result = lambda entry: None
    assert list(sweep(client, trials(5), batch=True).reply) == list("01234")
    assert batch_sizes(server) == [5, 2]


@pytest.mark.parametrize("how", ["batch", "directly", "in two parts", "by id"])
def test_an_interrupted_batch_is_collected_not_paid_again(server, monkeypatch, tmp_path, how):
    def interrupt(seconds):
        raise KeyboardInterrupt

    server.answer, server.batches_end = echo, False
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batches, "sleep", interrupt)
        sweep(server.connect(), trials(4), batch=True)
    server.batches_end = True
    if how == "in two parts":
        sweep(server.connect(0), trials(2))
    if how == "by id":
        rows = sweep(server.connect(0, recordings=tmp_path), trials(4), batch_id="msgbatch_0")
    else:
        rows = sweep(server.connect(0), trials(4), batch=how == "batch")
        assert not list(data_folder().rglob("*.batch"))
    assert list(rows.reply) == list("0123") and len(server.requests) == 1


def test_a_submission_that_may_have_gone_through_is_not_repeated(server):
    server.batch = lambda name: "drop"
    with pytest.raises(anthropic.APIConnectionError):
        sweep(server.connect(), trials(2), batch=True)
    del server.batch
    with pytest.raises(ValueError, match="a batch may exist"):
        sweep(server.connect(), trials(2), batch=True)
    assert len(sweep(server.connect(), trials(2), batch_id="msgbatch_0")) == 2
    assert batch_sizes(server) == [2]


def test_batches_are_cut_to_what_the_budget_can_reserve(server):
    sweep(server.connect(0.02), trials(7, max_tokens=2_000), batch=True)
    assert batch_sizes(server) == [3, 3, 1]


@pytest.mark.parametrize(
    ("reply", "answer", "outcome"),
    [
        ("It is oslo.", "Oslo", "correct"),
        ("**Oslo**", "Oslo", "correct"),
        ("Oslo or Lima", "Oslo", "wrong"),
        ("Osloville", "Oslo", "wrong"),
        ("Springfield", "Oslo", "wrong"),
        ("The notes don't say.", "Oslo", "abstained"),
        ("", "Oslo", "abstained"),
        ("Unknown", None, "correct"),
        ("Unknown, perhaps Lima", None, "wrong"),
        ("Springfield", None, "wrong"),
        ("New York", "New York", "correct"),
        ("New York", "York", "wrong"),
        ("482.", "482", "correct"),
        ("1,482 or 482.5 or 4821", "482", "wrong"),
    ],
)
def test_scoring(reply, answer, outcome):
    assert score_value(reply, answer, ["Oslo", "Lima", "York", "New York"]) == outcome


def test_the_interval_is_wilsons_until_documents_disagree():
    assert interval([20], [40]) == interval([5] * 4, [10] * 4) == pytest.approx((0.352, 0.648), abs=1e-3)
    low, high = interval([10, 0, 10, 0], [10] * 4)
    assert low < 0.1 and high > 0.9


@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_intervals_cover_the_truth_when_documents_differ(spread):
    rng = random.Random(0)

    def covers():
        chances = [0.6 + rng.uniform(-spread, spread) for _ in range(4)]
        low, high = interval([sum(rng.random() < chance for _ in range(10)) for chance in chances], [10] * 4)
        return low <= 0.6 <= high

    assert sum(covers() for _ in range(2_000)) / 2_000 > 0.94


def test_a_point_with_nothing_scored_has_no_accuracy():
    rows = pd.DataFrame([{"outcome": "error", "source": "live", "model": "m", "document": 0}])
    summary = accuracy(rows, "model", "document").iloc[0]
    assert summary.n == 0 and pd.isna(summary.accuracy) and pd.isna(summary.low)


def test_a_reply_that_is_no_message_is_one_failed_trial(server):
    server.script = [(200, {"error": "busy"}), (200, "a proxy's page")]
    rows = sweep(server.connect(), trials(3, stream=True), concurrency=1)
    assert list(rows.outcome) == ["error", "error", "wrong"] and "busy" in rows.error[0]


def test_a_sweep_keeps_the_clients_time_out(server):
    server.delay = 0.3
    rows = sweep(server.connect().with_options(timeout=0.05, max_retries=0), trials(1))
    assert rows.outcome[0] == "error" and "timed out" in rows.error[0]


def test_the_plan_knows_that_fast_mode_costs_double(server):
    usual, fast = (
        plan(server.connect(), trials(1, model="claude-opus-5", betas=[], **more))
        for more in ({}, {"speed": "fast"})
    )
    assert fast.usd == pytest.approx(2 * usual.usd)


@pytest.mark.parametrize(("status", "notes"), [(400, 0), (529, 0), (500, 1), (502, 1)])
def test_a_submission_is_forgotten_only_if_it_was_surely_refused(server, status, notes):
    server.batch = lambda name: status
    with pytest.raises(anthropic.APIStatusError):
        sweep(server.connect(), trials(2), batch=True)
    assert len(list(data_folder().rglob("*.batch"))) == notes


def test_a_submission_that_never_arrived_leaves_no_note():
    with Server() as stopped:
        client = stopped.connect()
    with pytest.raises(anthropic.APIConnectionError):
        sweep(client, trials(2), batch=True)
    assert not list(data_folder().rglob("*.batch")) and spent(client) == 0


def test_the_id_of_another_batch_pays_for_nothing(server):
    sweep(server.connect(), trials(1, max_tokens=9), batch=True)
    with pytest.raises(ValueError, match="holds none"):
        sweep(server.connect(), trials(2), batch_id="msgbatch_0")
    assert batch_sizes(server) == [1]


def test_a_note_for_a_batch_that_is_gone_is_named(server, monkeypatch):
    server.batches_end = False
    monkeypatch.setattr(batches, "sleep", lambda seconds: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sweep(server.connect(), trials(1), batch=True)
    monkeypatch.setattr("loopback._Handler.do_GET", lambda handler: handler._json(404, {}))
    with pytest.raises(ValueError, match=r"delete .*msgbatch_0\.batch"):
        sweep(server.connect(), trials(1))


def test_one_odd_result_does_not_block_its_batch(server):
    server.answer = lambda body, headers: (
        message() | ({"usage": {}} if body["messages"] == ask("1")["messages"] else {})
    )
    assert list(sweep(server.connect(), trials(2), batch=True).outcome) == ["wrong", "error"]


def test_accuracy_takes_a_plain_table_with_a_cluster_missing():
    rows = pd.DataFrame({"outcome": ["correct", "wrong"], "task": "t", "document": [0, None]})
    assert accuracy(rows, "task", "document").low[0] == interval([1, 0], [1, 1])[0]


@pytest.mark.parametrize("batch", [False, True])
def test_two_clients_run_one_sweep_and_pay_once(server, batch):
    asked = []
    server.answer = lambda body, headers: asked.append(body) or echo(body, headers)
    server.delay = 0.2 if batch else 0.005
    with ThreadPoolExecutor(2) as pool:
        tables = list(pool.map(lambda _: sweep(server.connect(), trials(80), batch=batch), range(2)))
    assert [list(rows.reply) for rows in tables] == [list(map(str, range(80)))] * 2
    assert (sum(batch_sizes(server)) if batch else len(asked)) == 80


def test_a_batch_whose_confirmation_failed_is_charged_and_the_budget_holds(server):
    server.answer = lambda body, headers: message(output_tokens=2_000)
    server.batch, each = lambda name: 500, 0.01002 / 2
    client, dear = server.connect(0.02), trials(7, max_tokens=2_000)
    with pytest.raises(anthropic.InternalServerError):
        sweep(client, dear, batch=True)
    assert 3 * each < spent(client) <= 0.02
    del server.batch
    with pytest.raises(BudgetExceeded):
        sweep(client, dear, batch_id="msgbatch_0")
    assert batch_sizes(server) == [3] and spent(client) == pytest.approx(3 * each)
    assert not list(data_folder().rglob("*.batch"))


def test_a_batch_is_charged_to_a_new_client_that_collects_it(server, tmp_path):
    sweep(server.connect(), trials(2), batch=True)
    collector = server.connect(recordings=tmp_path)
    for _ in range(2):
        sweep(collector, trials(2), batch_id="msgbatch_0")
        assert spent(collector) == pytest.approx(2 * 0.00007 / 2)


def test_collecting_one_batch_does_not_forget_another_that_may_exist(server):
    sweep(server.connect(recordings=data_folder() / "elsewhere"), trials(1), batch=True)
    server.batch = lambda name: 500
    with pytest.raises(anthropic.InternalServerError):
        sweep(server.connect(), trials(3), batch=True)
    del server.batch
    with pytest.raises(ValueError, match="a batch may exist"):
        sweep(server.connect(), trials(3), batch_id="msgbatch_0")


def test_a_note_from_the_first_release_is_collected(server, monkeypatch):
    server.batches_end = False
    monkeypatch.setattr(batches, "sleep", lambda seconds: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sweep(server.connect(), trials(2), batch=True)
    (note,) = data_folder().rglob("*.batch")
    names = [entry["custom_id"] for entry in server.batches["msgbatch_0"]]
    note.write_text(json.dumps({"version": 1, "host": "127.0.0.1", "requests": names}), encoding="utf-8-sig")
    server.batches_end = True
    assert len(sweep(server.connect(0), trials(2))) == 2 and len(server.requests) == 1


def test_a_rehearsal_on_loopback_does_not_make_the_plan_for_claude_free(server):
    before = plan(ctxlab.connect(), trials(3))
    sweep(server.connect(), trials(3))
    assert plan(ctxlab.connect(), trials(3)) == before
    assert before.requests == 3 and before.usd == pytest.approx((before.tokens + 3 * 100 * 5) / 1e6)
    assert (
        plan(ctxlab.connect(base_url=server.url), trials(3)).usd == plan(server.connect(), trials(3)).usd == 0
    )


def test_what_is_recorded_from_claude_is_left_out_of_its_plan():
    client = ctxlab.connect()
    query, sent = trials(1)[0].query(client), pd.Timestamp.now("UTC").to_pydatetime()
    Recordings(data_folder() / "recordings").add(query, 0, "api.anthropic.com", sent, 200, message())
    assert plan(client, trials(3) * 2).requests == 2


def test_a_trials_query_is_the_one_that_the_sdk_sends(server, tmp_path):
    @anthropic.beta_tool
    def look(place: str) -> str:
        """Look somewhere."""

    client = server.connect(5).with_options(default_headers={"anthropic-beta": "from-the-client"})
    with client.messages.stream(**ask()) as stream:
        blocks = stream.get_final_message().content
    (tmp_path / "a.png").write_bytes(b"a picture")
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": tmp_path / "a.png"},
    }
    history = ({"role": "user", "content": [image]}, {"role": "assistant", "content": blocks})
    for change in (
        {"messages": history, "system": anthropic.omit, "metadata": {"user_id": "u"}, "timeout": 9},
        {"betas": ["b-2", "b-1"], "tools": [look], "stream": True},
        {
            "betas": ["b-1"],
            "extra_headers": {"Anthropic-Beta": "b-3"},
            "extra_body": {"max_tokens": 7, "n": 1},
        },
        {"extra_headers": {"anthropic-beta": "b-3"}, "workspace_id": "w"},
        {"betas": []},
    ):
        trial = Trial(ask() | change, bool, repeat=1)
        trial.send(client)
        call, query = Recordings(data_folder() / "recordings").calls()[-1], trial.query(client)
        assert (query.betas, query.body, query.key) == (call.betas, call.request, call.key)


def test_a_score_is_true_false_or_an_outcome(server):
    scores = [True, False, pd.Series([1]).any(), "abstained"]
    rows = sweep(server.connect(), [Trial(ask(), lambda reply, score=score: score) for score in scores])
    assert list(rows.outcome) == ["correct", "wrong", "correct", "abstained"]
    for score in (None, 1, 0.5, "right"):
        with pytest.raises(ValueError, match=f"not {score!r}"):
            sweep(server.connect(), [Trial(ask(), lambda reply, score=score: score)])
    assert len(server.requests) == 1


def test_a_failed_row_carries_the_servers_words_live_and_replayed(server):
    server.script = [(400, wire.error_body(400, "Your credit balance is too low."))]
    for client in (server.connect(), ctxlab.connect()):
        assert sweep(client, trials(1)).error[0] == "Your credit balance is too low."


def test_a_sweep_needs_a_sync_client_and_real_replies(server):
    with pytest.raises(ValueError, match=r"client from ctxlab\.connect\(\)"):
        sweep(server.connect_async(), trials(1))
    server.headers = {"ctxlab-source": "simulated"}
    with pytest.raises(ValueError, match="placeholder"):
        sweep(server.connect(), trials(1))


def test_a_batch_is_not_paid_for_without_the_mcp_token_that_it_needs(server):
    mcp = [{"type": "url", "name": "m", "url": server.url, "authorization_token": "secret-mcp-token"}]
    with pytest.raises(ValueError, match="MCP tokens"):
        sweep(server.connect(50), trials(1, betas=[], mcp_servers=mcp), batch=True)
    assert not server.requests


def test_a_direct_call_waits_for_the_batch_that_holds_its_request(server, monkeypatch):
    submitted, paused = threading.Event(), threading.Event()

    def poll(seconds):
        submitted.set()
        paused.wait(5)
        server.batches_end = True

    def noticed():
        for pause in source.pauses():
            yield pause
            paused.set()

    monkeypatch.setattr(batches, "sleep", poll)
    monkeypatch.setattr(live, "pauses", noticed)
    server.answer, server.batches_end = echo, False
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sweep, server.connect(), trials(2), batch=True)
        assert submitted.wait(20)
        direct = server.connect()
        assert text_of(direct.messages.create(**ask("1"))) == "1"
    assert [path for path, _, _ in server.requests] == [BATCHES] and spent(direct) == 0


def test_a_direct_call_names_the_batch_that_nobody_is_collecting(server):
    server.batch = lambda name: "drop"
    with pytest.raises(anthropic.APIConnectionError):
        sweep(server.connect(), trials(2), batch=True)
    (note,) = data_folder().rglob("*.batch")
    os.utime(note, (0, 0))
    with pytest.raises(ValueError, match=f"already in a batch.*{note.name}"):
        server.connect().messages.create(**ask("1"))
    server.connect().messages.create(**ask("2"))
    assert len(server.requests) == 2


def test_a_batch_leaves_out_what_a_direct_call_is_buying(server, monkeypatch):
    sent, waiting = threading.Event(), threading.Event()

    def slowly(body, headers):
        sent.set()
        waiting.wait(5)
        return echo(body, headers)

    monkeypatch.setattr(batches, "sleep", lambda seconds: waiting.set())
    server.answer = slowly
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.connect().messages.create, **ask("1"))
        assert sent.wait(20)
        rows = sweep(server.connect(), trials(3), batch=True)
    assert list(rows.reply) == list("012") and batch_sizes(server) == [2]
