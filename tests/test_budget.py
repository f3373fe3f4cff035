"""The budget holds, whatever the server and the threads do."""

import contextlib
import gc
import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from loopback import Server, ask, message

import ctxlab
from ctxlab.sources.budget import BudgetExceeded
from ctxlab.sources.client import spent
from ctxlab.sources.worst_case import worst_case

DEAR = ask(max_tokens=2_000)  # A cent at most.


def test_concurrent_calls_fill_the_budget_and_never_pass_it(server):
    server.delay = 0.02
    server.answer = lambda body, headers: message(output_tokens=2_000)
    client = server.connect(0.06)

    def call(_):
        with contextlib.suppress(BudgetExceeded):
            client.messages.create(**DEAR)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(call, range(24)))
    assert len(server.requests) == 5
    assert spent(client) == pytest.approx(5 * 0.01002)


def test_a_call_waits_for_reservations_that_may_come_back(server):
    server.delay = 0.02
    client = server.connect(0.015)
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: client.messages.create(**DEAR), range(6)))
    assert len(replies) == 6 and server.most_in_flight == 1


def test_retries_of_a_lost_reply_are_charged_and_refused_ones_are_not(server):
    server.script = [529, "drop", "drop"]
    client = server.connect(0.03).with_options(max_retries=9)
    client._calculate_retry_timeout = lambda *_: 0
    with pytest.raises(BudgetExceeded):
        client.messages.create(**DEAR)
    assert len(server.requests) == 3
    assert spent(client) == pytest.approx(2 * worst_case(DEAR))


def test_a_server_that_is_down_costs_nothing():
    with Server() as stopped:
        client = stopped.connect().with_options(max_retries=0)
    with pytest.raises(anthropic.APIConnectionError):
        client.messages.create(**DEAR)
    assert spent(client) == 0


def test_an_open_or_abandoned_stream_counts_at_its_worst_case(server):
    client = server.connect(0.015)
    with client.messages.stream(**DEAR), pytest.raises(BudgetExceeded):
        client.messages.create(**DEAR)
    assert spent(client) == pytest.approx(worst_case(DEAR))


def test_a_rerun_pays_only_for_the_rest(server):
    server.answer = lambda body, headers: message(output_tokens=2_000)

    def run(budget):
        client = server.connect(budget)
        for number in range(4):
            client.messages.create(**ask(str(number), max_tokens=2_000))

    with pytest.raises(BudgetExceeded, match="larger budget_usd"):
        run(0.025)
    run(0.025)
    run(0)
    assert [body["messages"][0]["content"] for _, _, body in server.requests] == ["0", "1", "2", "3"]


def test_a_model_needs_a_price_before_anything_is_sent(server):
    server.answer = lambda body, headers: message(model="/models/some-file.gguf")
    client = server.connect(0)
    with pytest.raises(ValueError, match=r"No price is known.*add_model"):
        client.messages.create(**ask(model="mine"))
    assert not server.requests
    ctxlab.add_model("mine", input=0, output=0)
    assert client.messages.create(**ask(model="mine")).content[0].text == "ok"


def test_spending_that_cannot_be_bounded_is_refused(server):
    client = server.connect(0.015)
    with pytest.raises(BudgetExceeded, match="cannot bound"):
        client.post("/v1/sessions", cast_to=object, body={})
    with pytest.raises(BudgetExceeded):
        client.messages.batches.create(requests=[{"custom_id": str(n), "params": DEAR} for n in range(3)])
    assert not server.requests


def test_no_real_response_cost_more_than_its_worst_case(shared):
    checked = 0
    with gzip.open(shared / "traffic" / "exchanges.jsonl.gz", "rt") as lines:
        for exchange in map(json.loads, lines):
            cut = "body_elided" in exchange["notes"] or "encrypted_content_REDACTED" in str(
                exchange["request"]
            )
            if exchange["status"] == 200 and "usage" in exchange["response"] and not cut:
                with contextlib.suppress(BudgetExceeded):
                    assert ctxlab.cost(exchange["response"]) <= worst_case(exchange["request"]), exchange[
                        "conversation"
                    ]
                    checked += 1
    assert checked > 1_300


def test_a_gateway_that_timed_out_may_have_been_billed(server):
    server.script = [504]
    client = server.connect()
    client.messages.create(**DEAR)
    assert spent(client) == pytest.approx(worst_case(DEAR) + 0.00007)


def test_a_stream_dropped_unread_gives_up_its_reservation(server):
    client = server.connect()
    client.messages.create(**DEAR, stream=True)
    gc.collect()
    assert spent(client) == pytest.approx(worst_case(DEAR))


@pytest.mark.parametrize("bad", [None, "100", -1])
def test_a_bad_max_tokens_is_named(server, bad):
    with pytest.raises(ValueError, match="max_tokens"):
        server.connect().messages.create(**ask(max_tokens=bad), timeout=5)
    assert not server.requests
