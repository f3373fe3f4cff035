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


@pytest.mark.parametrize("status", [408, 500, 502, 503, 504, 524])
def test_a_gateway_that_fails_may_have_been_billed(server, status):
    server.script = [status]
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


@pytest.mark.parametrize("stream", [False, True])
def test_a_gateway_that_bills_every_call_and_answers_502_stays_within_the_budget(server, stream):
    server.answer = lambda body, headers: 502
    client = server.connect(0.05)
    for _ in range(10):
        with pytest.raises((anthropic.InternalServerError, BudgetExceeded)):
            client.messages.create(**DEAR, stream=stream)
    billed = len(server.requests) * 0.01002
    assert 0.04 < billed <= spent(client) <= 0.05


@pytest.mark.parametrize("status", [400, 401, 402, 403, 404, 413, 429, 529])
def test_a_refusal_is_refunded(server, status):
    server.answer = lambda body, headers: status
    client = server.connect()
    with pytest.raises(anthropic.APIStatusError):
        client.messages.create(**DEAR)
    assert spent(client) == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_million_token_beta_is_reserved_for(server):
    request = ask("word " * 800_000, model="claude-sonnet-4-5", betas=["context-1m-2025-08-07"])
    with pytest.raises(BudgetExceeded, match=r"up to \$6\.60"):  # A million tokens at $6, and the US rate.
        server.connect(1).beta.messages.create(**request)
    assert not server.requests


def test_an_argument_that_looks_like_an_image_is_reserved_as_text():
    argument = {"type": "image", "source": {"data": "x" * 100_000}}
    call = {"type": "tool_use", "id": "toolu_1", "name": "show", "input": argument}
    assert worst_case(ask([call])) > 100_000 / 1e6


def test_a_thread_whose_history_is_not_recorded_reserves_the_window():
    assert worst_case(ask(thread={"type": "continue", "previous_message_id": "msg_1"})) > 0.2


def test_copies_of_a_client_share_its_budget_and_other_clients_have_none(server):
    client = server.connect()
    client.with_options(timeout=9).messages.create(**ask())
    assert spent(client) == spent(client.with_options(max_retries=0)) == pytest.approx(0.00007)
    with pytest.raises(ValueError, match=r"needs a client from ctxlab\.connect"):
        spent(anthropic.Anthropic(api_key="dummy", base_url=server.url))


def test_the_worst_case_covers_a_tool_that_is_referred_to_many_times():
    schema = {"type": "object"}
    found = {"name": "found", "description": " cat" * 2_000, "input_schema": schema, "defer_loading": True}
    request = ask(tools=[{"name": "search", "input_schema": schema}, found])
    call = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "found"}],
    }
    request["messages"] += [
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ] * 10
    assert worst_case(request) > ctxlab.cost(ctxlab.connect("simulated").messages.create(**request)) > 0.02


def test_the_worst_case_counts_bytes_and_takes_half_an_emoji():
    empty = worst_case(ask("a"))
    assert worst_case(ask("a" + "é" * 500)) - empty == pytest.approx(1.1 * 1_000 / 1e6)
    assert worst_case(ask("a\ud83d")) > empty
