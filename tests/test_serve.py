"""The server and `ctxlab serve`. Every live call goes to a scripted server on loopback."""

import asyncio
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import contextmanager

import anthropic
import httpx2
import pytest
from loopback import ask, message

import ctxlab
from ctxlab.audit.report import audit
from ctxlab.cli import main
from ctxlab.commands import serve
from ctxlab.sources import simulated
from ctxlab.sources.client import adapter_of
from ctxlab.sources.recordings import Recordings
from ctxlab.sources.server import Server
from ctxlab.sources.traffic import Watched
from ctxlab.sources.worst_case import worst_case

REAL_KEY = "the-real-key-0123456789"
CACHED = {"model": "claude-sonnet-5-6", "cache_control": {"type": "ephemeral"}}
# A program with no SDK, so that it starts quickly. Its argument is a list of requests.
SENDER = """
import json, os, sys, urllib.request
for body in json.loads(sys.argv[1]):
    url, key = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", os.environ["ANTHROPIC_API_KEY"]
    request = urllib.request.Request(url, json.dumps(body, indent=1).encode(), {"x-api-key": key})
    print(json.load(urllib.request.urlopen(request))["content"][0]["text"])
"""


@contextmanager
def serving(source="simulated", listener=None, **options):
    client = ctxlab.connect_async(source, **options)
    seen = []
    watched = Watched(adapter_of(client), listener or seen.append)
    with Server(client, watched, needs_key=source != "simulated") as served:
        served.seen, served.inner = seen, client
        with httpx2.Client(base_url=served.url, trust_env=False, timeout=60) as served.http:
            served.sdk = anthropic.Anthropic(base_url=served.url, api_key=served.key, http_client=served.http)
            yield served


def live(server, budget_usd=1, **options):
    return serving("live", budget_usd=budget_usd, base_url=server.url, api_key=REAL_KEY, **options)


def send(*requests):
    return ["--", sys.executable, "-c", SENDER, json.dumps(requests)]


@pytest.fixture(scope="module")
def simulator():
    with serving() as served:
        yield served


def test_plain_streamed_beta_and_counted(simulator):
    sdk, request = simulator.sdk, ask(model="claude-sonnet-5-6")
    plain = sdk.messages.with_raw_response.create(**request)
    assert plain.headers["ctxlab-source"] == "simulated"
    with sdk.messages.stream(**request) as stream:
        assert stream.get_final_text() == plain.parse().content[0].text
    edits = ctxlab.Policy(clear=ctxlab.ClearToolResults()).parameters()
    assert sdk.beta.messages.create(**request, **edits).context_management.applied_edits == []
    with pytest.raises(anthropic.BadRequestError, match="needs the beta"):
        sdk.beta.messages.create(**request, context_management=edits["context_management"])
    counted = sdk.messages.count_tokens(model=request["model"], messages=request["messages"])
    assert counted.input_tokens == plain.parse().usage.input_tokens == ctxlab.count_tokens(request)
    assert [each.response["usage"]["output_tokens"] for each in simulator.seen[-3:]] == [20] * 3


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "example.com"}, 403),
        ({"host": "127.0.0.1.example.com"}, 403),
        ({"origin": "https://example.com"}, 403),
        ({"origin": "http://localhost:1"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:9", "origin": "http://localhost:9"}, 200),
    ],
)
def test_a_foreign_host_or_origin_is_refused(simulator, headers, status):
    assert simulator.http.post("/v1/messages", json=ask(), headers=headers).status_code == status


def test_it_binds_loopback_only_and_says_when_a_port_is_taken(simulator, capsys):
    address, port = simulator._socket.getsockname()
    assert address == "127.0.0.1"
    assert main(["serve", "--port", str(port)]) == 1
    assert f"Cannot listen on port {port}" in capsys.readouterr().err


def test_a_body_over_32_mb_is_refused_unread_or_as_it_arrives(simulator):
    with socket.create_connection(simulator._socket.getsockname()) as connection:
        connection.sendall(
            b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: 32000001\r\n\r\n"
        )
        assert connection.recv(20).startswith(b"HTTP/1.1 413")
    response = simulator.http.post("/v1/messages", content=(b" " * 1_000_000 for _ in range(33)))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"messages": 3}', b"[" * 100_000], ids=len)
def test_a_bad_body_is_a_400(simulator, body):
    response = simulator.http.post("/v1/messages", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_a_live_server_refuses_what_it_could_not_read_back(server):
    with live(server) as served:
        for body in (
            json.dumps(ask()).encode("utf-16"),
            json.dumps(ask(thread={"previous_message_id": [1]})),
        ):
            assert (
                served.http.post("/v1/messages", content=body, headers={"x-api-key": served.key}).status_code
                == 400
            )
    assert server.requests == []


def test_a_body_saved_on_windows_is_in_the_report(tmp_path):
    body = json.dumps(ask(), indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    with (tmp_path / "log.jsonl").open("wb") as file, serving(listener=serve.TrafficLog(file).add) as served:
        for _ in range(2):
            served.http.post("/v1/messages", content=body)
    assert audit(tmp_path / "log.jsonl")["total"]["requests"] == 2


def test_64_streams_at_once_all_arrive_whole():
    async def many(served):
        async with anthropic.AsyncAnthropic(base_url=served.url, api_key="any", max_retries=0) as sdk:

            async def one():
                async with sdk.messages.stream(**ask()) as stream:
                    return await stream.get_final_message()

            return await asyncio.gather(*(one() for _ in range(64)))

    with serving(replies=["Whole."]) as served:
        replies = asyncio.run(many(served))
    assert [reply.content[0].text for reply in replies] == ["Whole."] * 64
    assert len({reply.id for reply in replies}) == len(served.seen) == 64


def test_live_takes_only_its_own_key_and_never_shows_the_real_one(server):
    with live(server) as served:
        for headers in ({}, {"x-api-key": REAL_KEY}, {"authorization": "Bearer wrong"}):
            assert served.http.post("/v1/messages", json=ask(), headers=headers).status_code == 401
        own = {"x-api-key": served.key, "cookie": "private", "anthropic-version": "2023-06-01"}
        assert served.http.post("/v1/files", headers=own).status_code == 404
        assert server.requests == []

        server.headers = {"x-echo": REAL_KEY}
        quoting = {"error": {"message": f"Bad request from {REAL_KEY}"}}
        server.script = [message(), (400, quoting), (401, {"error": {"message": REAL_KEY[:12]}})]
        responses = [served.http.post("/v1/messages", json=ask(), headers=own) for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 400, 401]
    assert all(REAL_KEY[:12] not in f"{response.headers.raw} {response.text}" for response in responses)
    sent = server.requests[0][1]
    assert (sent["authorization"], sent["anthropic-version"]) == (f"Bearer {REAL_KEY}", "2023-06-01")
    assert served.key not in str(sent) and "cookie" not in sent


def test_a_live_stream_is_passed_on_as_it_arrives_and_is_recorded(server, tmp_path):
    first_seen, waited = threading.Event(), []
    server.mid_stream = lambda: waited.append(first_seen.wait(20))
    with live(server, recordings=tmp_path) as served, served.sdk.messages.stream(**ask()) as stream:
        next(iter(stream))
        first_seen.set()
        reply = stream.get_final_message()
    assert waited == [True] and ctxlab.spent(served.inner) == ctxlab.cost(reply) > 0
    assert [call.response for call in Recordings(tmp_path).calls()] == [served.seen[0].response]
    with serving("recorded", recordings=tmp_path) as replay:
        assert replay.sdk.messages.create(**ask()).content[0].text == reply.content[0].text


def test_a_stream_whose_caller_hangs_up_is_bought_once_and_a_whole_one_is_a_sample(server):
    finish = threading.Event()
    server.mid_stream = lambda: finish.wait(20)
    with live(server) as served:
        with served.sdk.messages.stream(**ask()) as stream:
            next(iter(stream))
        threading.Timer(0.5, finish.set).start()
        texts = []
        for _ in range(3):
            with served.sdk.messages.stream(**ask()) as stream:
                stop = next(event for event in stream if event.type == "message_stop")
            texts.append(stop.message.content[0].text)
    assert texts == ["reply 1", "reply 2", "reply 3"]
    assert ctxlab.spent(served.inner) == pytest.approx(3 * ctxlab.cost(message()))


def test_an_agent_that_stops_reading_early_can_be_replayed_and_rerun_for_nothing(server, tmp_path):
    def first_words(served):
        with served.sdk.messages.stream(**ask()) as stream:
            next(iter(stream))
        while served.is_answering:
            time.sleep(0.01)

    server.mid_stream = lambda: time.sleep(0.3)
    for source in (live(server, recordings=tmp_path), serving("recorded", recordings=tmp_path)):
        with source as served:
            first_words(served)
    with live(server, recordings=tmp_path) as served:
        first_words(served)
    assert len(server.requests) == 1


def test_a_call_that_waits_its_turn_is_not_sent_once_its_caller_has_gone(server):
    finish = threading.Event()
    server.mid_stream = lambda: finish.wait(20)
    with live(server, budget_usd=1.5 * worst_case(ask())) as served:
        with served.sdk.messages.stream(**ask()) as stream:
            with pytest.raises(anthropic.APITimeoutError):
                served.sdk.with_options(max_retries=0, timeout=0.3).messages.create(**ask("Second"))
            threading.Timer(0.5, finish.set).start()
            stream.until_done()
        while served.is_answering:
            time.sleep(0.01)
    assert len(server.requests) == 1


def test_a_reply_that_comes_after_the_program_has_given_up_is_recorded(server, tmp_path, capfd):
    server.delay = 3.5
    impatient = send(ask())
    impatient[3] = SENDER.replace("urlopen(request)", "urlopen(request, timeout=0.5)")
    options = ["serve", "--source=live", "--budget-usd=1", "--base-url", server.url]
    assert main([*options, "--recordings", str(tmp_path), *impatient]) == 1
    assert "Waiting to record" in capfd.readouterr().err
    assert main([*options, "--recordings", str(tmp_path), *send(ask())]) == 0
    assert capfd.readouterr().out == "reply 1\n" and len(server.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_retry_after_a_time_out_replays_and_a_rerun_is_free(server, tmp_path, stream):
    def converse(served, patience=60):
        messages, gave_up = [], threading.Event()
        server.answer = lambda body, headers: gave_up.wait(60) and message(f"reply {len(server.requests)}")
        for turn in range(3):
            messages.append({"role": "user", "content": f"step {turn}"})
            request = ask(messages=messages, stream=stream)
            if turn == 0 and patience < 60:
                with pytest.raises(anthropic.APITimeoutError):
                    served.sdk.with_options(max_retries=0, timeout=patience).messages.create(**request)
                threading.Timer(0.5, gave_up.set).start()
            reply = served.sdk.messages.create(**request)
            text = next(e.delta.text for e in list(reply) if "block_delta" in e.type) if stream else None
            messages.append({"role": "assistant", "content": text or reply.content[0].text})
        return messages

    with live(server, recordings=tmp_path) as served:
        first = converse(served, patience=1)
    for again in (serving("recorded", recordings=tmp_path), live(server, recordings=tmp_path)):
        with again as served:
            assert converse(served) == first
    assert len(server.requests) == 3


@pytest.mark.parametrize("source", ["simulated", "recorded"])
def test_recordings_are_served_only_with_the_key(server, tmp_path, capfd, source):
    server.connect(recordings=tmp_path).messages.create(**ask())
    keyless = send(ask())
    keyless[3] = SENDER.replace('{"x-api-key": key}', "{}")
    assert main(["serve", "--source", source, "--recordings", str(tmp_path), *keyless]) == 1
    out, err = capfd.readouterr()
    assert out == "" and "HTTP Error 401" in err


def test_a_live_endpoint_that_breaks_off_is_an_error_in_anthropics_shape(server):
    server.script = ["drop", "drop"]
    with live(server) as served:
        sdk = served.sdk.with_options(max_retries=0)
        with pytest.raises(anthropic.InternalServerError, match="did not answer"):
            sdk.messages.create(**ask())
        with pytest.raises(anthropic.APIStatusError, match="broke off"):
            list(sdk.messages.create(**ask(), stream=True))


def test_a_spent_budget_and_a_missing_recording_are_not_retried(server, tmp_path):
    cases = [
        (live(server, budget_usd=0.00001), "billing_error", "budget"),
        (serving("recorded", recordings=tmp_path), "not_found_error", "is not recorded"),
    ]
    for context, kind, words in cases:
        with context as served, pytest.raises(anthropic.APIStatusError, match=words) as caught:
            served.sdk.messages.create(**ask())
        assert caught.value.body["error"]["type"] == kind
        assert caught.value.request.headers["x-stainless-retry-count"] == "0"
    assert server.requests == []


def test_memory_stays_level_as_conversations_come_and_go(tmp_path, monkeypatch):
    """The memos of counts are bounded by their own tests, so the text here is all known to them."""
    monkeypatch.setattr(simulated, "COLD_START_SECONDS", 0)
    monkeypatch.setattr(simulated, "KEPT_FOR_DIAGNOSTICS", 4)
    monkeypatch.setattr("ctxlab.accounting.cache._SMALL", 4)
    clock = ctxlab.Clock()

    def held_after(numbers, served):
        for number in numbers:
            clock.sleep(400)
            system = [{"type": "text", "text": word} for word in ["Long. " * 600, *f"{number:03}"]]
            request = ask(system=system, diagnostics={}, **CACHED)
            assert served.http.post("/v1/messages", json=request).json()["usage"][
                "cache_creation_input_tokens"
            ]
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with (
        (tmp_path / "log").open("wb") as file,
        serving(listener=serve.TrafficLog(file).add, clock=clock) as served,
    ):
        held_after(range(10), served)
        tracemalloc.start()
        try:
            early, late = held_after(range(10, 30), served), held_after(range(30, 90), served)
        finally:
            tracemalloc.stop()
    assert late - early < 60 * 1_000  # Each request is 4,000 bytes.
    assert len(adapter_of(served.inner).source._cache._entries) < 10


def test_a_live_server_forgets_its_old_calls_but_keeps_them_on_disk(server, tmp_path, monkeypatch):
    server.connect(recordings=tmp_path).messages.create(**ask("From an earlier run"))
    monkeypatch.setattr(serve, "CALLS_REMEMBERED", 3)
    options = ["--source=live", "--budget-usd=5", "--base-url", server.url, "--recordings", str(tmp_path)]
    client = serve._connect(serve._parser().parse_args(options))

    async def held_after(*batches):
        held = []
        for numbers in batches:
            for number in numbers:
                await client.messages.create(**ask(f"{number} " + "words " * 5_000))
            server.requests.clear()
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        replayed = await client.messages.create(**ask("From an earlier run"))
        assert replayed.content[0].text == "reply 1" and server.requests == []
        return held

    tracemalloc.start()
    try:
        early, late = asyncio.run(held_after(range(6), range(6, 24)))
    finally:
        tracemalloc.stop()
    assert late - early < 18 * 30_000 / 4  # Each request is 30,000 bytes.
    stored = [call.request["messages"][0]["content"].split()[0] for call in Recordings(tmp_path).calls()]
    assert stored == ["From", *map(str, range(24))]


def test_a_command_is_run_and_the_report_follows(capfd):
    requests = [ask(system=f"It is 09:0{n}. " + "Be brief. " * 600, **CACHED) for n in range(3)]
    assert main(["serve", *send(*requests)]) == 0
    out, err = capfd.readouterr()
    assert [line[:17] for line in out.splitlines()] == ["[simulated reply]"] * 3
    client = ctxlab.connect("simulated")
    usd = sum(ctxlab.cost(client.messages.create(**request)) for request in requests)
    assert f"Bill (simulated): ${usd:.2f} for 3 requests" in err and "system.0" in err


def test_a_size_can_be_stated_for_what_cannot_be_counted(capfd):
    pdf = {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf?page=1"}}
    request = ask([pdf], model="claude-sonnet-5-6")
    assert main(["serve", "--size", f"{pdf['source']['url']}=500000", *send(request)]) == 0
    assert "Bill (simulated): $1.00 for 1 request" in capfd.readouterr().err


def test_past_its_limit_the_log_keeps_only_the_bill(capfd, monkeypatch):
    monkeypatch.setattr(serve, "MOST_LOGGED_BYTES", 1)
    assert main(["serve", *send(ask(), ask(), ask())]) == 0
    err = capfd.readouterr().err
    assert "for 3 requests" in err and "Only the first 1 requests were kept whole" in err


def test_record_once_then_rehearse_an_edit(server, tmp_path, capfd):
    folder = ["--recordings", str(tmp_path)]
    assert (
        main(["serve", "--source=live", "--budget-usd=1", "--base-url", server.url, *folder, *send(ask())])
        == 0
    )
    assert "of the $1.00 budget" in capfd.readouterr().err
    assert main(["serve", *folder, *send(ask("Edited"))]) == 0
    out, err = capfd.readouterr()
    assert out == "reply 1\n" and "Bill (simulated)" in err and len(server.requests) == 1
    assert main(["serve", "--source=recorded", *folder, *send(ask("Edited"))]) == 1
    assert "The first request that ctxlab refused: This request to" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--source", "live"], "needs --budget-usd"),
        (["--source", "live", "--budget-usd", "nan"], "must be a number of dollars"),
        (["--budget-usd", "1"], "is for --source live"),
        (["--base-url", "http://127.0.0.1:1"], "calls no server"),
        (["--recordings", "no-such-folder"], "no recordings folder"),
        (["--"], "Name the program"),
    ],
)
def test_bad_options_are_named(options, words, capsys):
    assert main(["serve", *options]) == 1
    assert words in capsys.readouterr().err


def test_the_program_inherits_no_key_and_no_way_round(monkeypatch, capfd):
    names = (
        "ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN ANTHROPIC_PROFILE ANTHROPIC_API_URL ANTHROPIC_CUSTOM_HEADERS"
    )
    for name in [*names.split(), "CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_OAUTH_TOKEN", "MY_COPY"]:
        monkeypatch.setenv(name, REAL_KEY)
    kept = {"ANTHROPIC_MODEL": "m", "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "9", "OTHER": "o"}
    for name, value in (kept | {"ELSEWHERE": "sk-ant-dummy", "no_proxy": "internal"}).items():
        monkeypatch.setenv(name, value)
    main(["serve", "--", sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"])
    out, err = capfd.readouterr()
    seen = json.loads(out)
    assert not [name for name, value in seen.items() if REAL_KEY in value or "sk-ant-" in value]
    assert kept.items() <= seen.items() and seen["NO_PROXY"] == seen["no_proxy"] == "internal,127.0.0.1"
    assert seen["ANTHROPIC_BASE_URL"].startswith("http://127.0.0.1:") and "No message was answered" in err


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -KILL $$"], 137),
        (["sh", "-c", "trap 'kill $!; exit 42' TERM; sleep 20 & kill -TERM $PPID; wait"], 42),
        (["no-such-program-here"], 127),
    ],
)
def test_the_exit_status_and_signals_are_passed_on(command, status):
    before = signal.getsignal(signal.SIGTERM)
    assert main(["serve", "--", *command]) == status
    assert signal.getsignal(signal.SIGTERM) == before


def test_without_a_command_it_prints_the_variables_and_reports_when_stopped():
    command = [sys.executable, "-m", "ctxlab", "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            variables = dict(process.stdout.readline().split()[1].split("=") for _ in range(2))
            url, key = variables["ANTHROPIC_BASE_URL"], variables["ANTHROPIC_API_KEY"]
            anthropic.Anthropic(base_url=url, api_key=key).messages.create(**ask())
        finally:
            process.send_signal(signal.SIGINT)
        assert "for 1 request" in process.stdout.read()
    assert process.returncode == 0


@pytest.mark.system
def test_one_ctrl_c_reaches_the_program_once():
    import pty

    program = (
        "import signal, time; seen = []; signal.signal(signal.SIGINT, lambda *_: seen.append(1)); "
        "print('ready', flush=True)\n"
        "while not seen: time.sleep(0.01)\n"
        "time.sleep(1); raise SystemExit(10 + len(seen))"
    )
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ctxlab", "serve", "--", sys.executable, "-c", program]
    with (
        subprocess.Popen(command, preexec_fn=lambda: os.login_tty(theirs)) as process,
        os.fdopen(ours, "r+b", buffering=0) as terminal,
    ):
        os.close(theirs)
        assert terminal.readline().strip() == b"ready"
        terminal.write(b"\x03")
        assert process.wait(60) == 11
