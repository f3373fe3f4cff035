"""Recording, replay, and where credentials go."""

import gzip
import json
import socket

import anthropic
import httpx2
import loopback
import pytest
from loopback import Server, ask, message

import ctxlab
from ctxlab.paths import data_folder
from ctxlab.sources import wire
from ctxlab.sources.client import make_source, spent
from ctxlab.sources.recorded import NotRecorded
from ctxlab.sources.source import Ask, wait_for

BLOCKS = [
    {"type": "thinking", "thinking": "hm", "signature": "sig"},
    {"type": "text", "text": "one\u2028line é"},
    {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {"b": 1, "a": [2]}},
]


def text(client, **request):
    return client.messages.create(**ask(**request)).content[0].text


def stored():
    return "".join(path.read_text() for path in data_folder().rglob("*.jsonl"))


def test_every_kind_of_call_replays_with_no_connection(server, monkeypatch):
    def calls(client):
        with client.messages.stream(**ask("streamed")) as stream:
            streamed = stream.get_final_message()
        return [
            client.messages.create(**ask()).to_dict(),
            [block.to_dict() for block in streamed.content],
            client.beta.messages.create(**ask(), betas=["b-1"]).to_dict(),
            client.messages.count_tokens(model="claude-haiku-4-5", messages=ask()["messages"]).input_tokens,
        ]

    server.answer = lambda body, headers: message(content=BLOCKS, output_tokens=len(server.requests))
    live = calls(server.connect())
    monkeypatch.setenv("ANTHROPIC_API_KEY", "from-the-environment")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "anthropic-beta: changes-the-key")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("opened a connection"))
    replay = ctxlab.connect()
    assert type(replay) is anthropic.Anthropic
    assert calls(replay) == live
    assert [
        block.to_dict() for block in ctxlab.connect().messages.create(**ask("streamed")).content
    ] == BLOCKS


def tool(**properties):
    return [{"name": "t", "input_schema": {"type": "object", "properties": properties}}]


@pytest.mark.parametrize(
    "change",
    [
        {"text": "Hello "},
        {"max_tokens": 101},
        {"model": "claude-opus-5"},
        {"system": "Be brief."},
        {"tools": tool(b={}, a={})},
        {"extra_headers": {"anthropic-beta": "b-1"}},
    ],
)
def test_a_changed_request_says_how_to_record_it(server, change):
    base = {"tools": tool(a={}, b={})}
    text(server.connect(), **base)
    assert text(ctxlab.connect(), **base, metadata={"user_id": "u"}, timeout=3) == "reply 1"
    with pytest.raises(NotRecorded, match=r'connect\("live", budget_usd='):
        text(ctxlab.connect(), **base | change)
    assert len(server.requests) == 1


@pytest.mark.parametrize("model", ["smollm2-135m", "claude-haiku-4-5"])
def test_a_request_is_sent_as_it_was_written(server, model):
    blocks = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    text(server.connect(), text=blocks, model=model)
    assert server.requests[0][2] == ask(blocks, model=model)


def test_identical_requests_are_separate_samples(server):
    live, replay = server.connect(), ctxlab.connect()
    assert [text(live), text(live)] == [text(replay), text(replay)] == ["reply 1", "reply 2"]
    with pytest.raises(NotRecorded, match="repeat 2"):
        text(replay)
    pinned = server.connect(repeat=1)
    assert [text(pinned), text(pinned)] == ["reply 2", "reply 2"]
    assert not any(name.startswith("ctxlab") for _, headers, _ in server.requests for name in headers)


def test_transient_errors_are_not_kept_and_use_no_repeat_number(server):
    server.script = [429, 529]
    assert text(server.connect()) == text(ctxlab.connect()) == "reply 3"
    assert "Scripted failure" not in stored()


def test_a_rejection_replays_but_is_asked_again_live(server):
    server.script = [400]
    for client in (server.connect(), ctxlab.connect()):
        with pytest.raises(anthropic.BadRequestError):
            text(client)
    assert text(server.connect()) == text(ctxlab.connect()) == "reply 2"


@pytest.mark.parametrize("answer", ["drop", (200, {"not": "a message"})])
def test_a_broken_reply_is_not_kept(server, answer):
    server.script = [answer]
    with pytest.raises(Exception, match=r"."), server.connect().messages.stream(**ask()) as stream:
        stream.get_final_message()
    with pytest.raises(NotRecorded):
        text(ctxlab.connect())


def test_one_host_is_never_answered_from_the_recordings_of_another(server):
    text(server.connect())
    other = ctxlab.connect(
        "live", budget_usd=1, base_url=server.url.replace("127.0.0.1", "localhost"), api_key="dummy"
    )
    assert text(other) == "reply 2"


def test_an_explicit_address_gets_nothing_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret-1")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "secret-2")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "Authorization: Bearer secret-3\nX-Team: secret-4")
    client = ctxlab.connect("live", budget_usd=1, base_url=server.url)
    text(client)
    text(client.with_options(timeout=5), extra_headers={"x-mine": "kept"})
    text(server.connect(), text="with a key")
    assert "secret" not in repr(server.requests)
    assert server.requests[1][1]["x-mine"] == "kept"
    assert server.requests[2][1]["authorization"] == "Bearer dummy"


def test_a_gateway_is_set_up_through_the_usual_variables_and_no_credential_is_stored(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{server.url}/gateway")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "secret-dummy")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    mcp = [{"type": "url", "name": "m", "url": f"{server.url}/mcp", "authorization_token": "secret-mcp"}]
    ctxlab.connect("live", budget_usd=5).beta.messages.create(**ask(), mcp_servers=mcp)
    path, headers, body = server.requests[0]
    assert (path, headers["authorization"]) == ("/gateway/v1/messages", "Bearer secret-dummy")
    assert body["mcp_servers"] == mcp
    assert "reply 1" in stored() and "secret" not in stored()
    assert ctxlab.connect().beta.messages.create(**ask(), mcp_servers=mcp).content[0].text == "reply 1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"source": "Live"}, "source must be"),
        ({"source": "live"}, "needs budget_usd"),
        *[
            ({"source": "live", "budget_usd": bad}, "budget_usd")
            for bad in (-1, float("nan"), float("inf"), "5", True)
        ],
        ({"source": "live", "budget_usd": 1, "base_url": ""}, "base_url"),
        ({"source": "live", "budget_usd": 1, "base_url": "localhost:8080"}, "base_url"),
        ({"source": "live", "budget_usd": 1, "base_url": "http://localhost:port"}, "base_url"),
        *[({"repeat": bad}, "repeat must be") for bad in (-1, 1.5, True)],
        ({"recordings": "no-such-folder"}, "no-such-folder"),
        ({"source": "simulated", "recordings": "."}, "takes no recordings"),
        ({"replies": ["Hello"]}, "replies are for"),
        (
            {"source": "live", "budget_usd": 0, "base_url": "http://127.0.0.1:1", "replies": []},
            "replies are for",
        ),
    ],
)
@pytest.mark.parametrize("connect", [ctxlab.connect, ctxlab.connect_async])
def test_bad_arguments_are_named(connect, arguments, cause):
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        connect(**arguments)


def test_real_streams_assemble_to_their_messages(shared):
    with gzip.open(shared / "traffic" / "exchanges.jsonl.gz", "rt") as lines:
        streams = [exchange for exchange in map(json.loads, lines) if exchange.get("sse")]
    assert len(streams) > 30
    for exchange in streams:
        response = httpx2.Response(
            200,
            text=exchange["sse"],
            headers={"content-type": "text/event-stream"},
            request=httpx2.Request("POST", "http://127.0.0.1"),
        )
        assembled = wire.assemble(event.json() for event in httpx2.EventSource(response))
        expected = exchange["response"]
        assert assembled["content"] == expected["content"]
        assert ctxlab.cost(assembled) == ctxlab.cost(expected)
        assert wire.assemble(wire.events_of(expected))["content"] == expected["content"]


def rewrite_replies(monkeypatch, change, encoding=None):
    def send(self, status, content, kind, missing=0):
        self.send_response(status)
        self.send_header("content-type", kind)
        if encoding:
            self.send_header("content-encoding", encoding)
        self.end_headers()
        self.wfile.write(change(content))

    monkeypatch.setattr(loopback._Handler, "_send", send)


def streamed(client, **request):
    with client.messages.stream(**ask(**request)) as stream:
        return stream.get_final_text()


@pytest.mark.parametrize("call", [text, streamed])
def test_compressed_replies_are_recorded(server, monkeypatch, call):
    rewrite_replies(monkeypatch, gzip.compress, "gzip")
    assert call(server.connect()) == call(ctxlab.connect()) == "reply 1"


def test_a_gateways_additions_to_a_stream_are_passed_over(server, monkeypatch):
    rewrite_replies(
        monkeypatch,
        lambda sent: b": hello\n\ndata: {}\n\n" + sent.replace(b"\n", b"\r\n") + b"data: [DONE]\n\n",
    )
    events = list(server.connect().messages.create(**ask(), stream=True))
    assert events[-1].type == "message_stop" and text(ctxlab.connect()) == "reply 1"


def test_a_stream_that_reports_an_error_spells_no_message():
    *events, stop = wire.events_of(message())
    assert wire.assemble([*events, wire.error_body(529, "Overloaded"), stop]) is None


def test_an_error_sent_as_a_success_is_not_kept(server, monkeypatch):
    rewrite_replies(monkeypatch, lambda sent: b'{"error": "busy"}')
    server.connect().messages.count_tokens(model="claude-haiku-4-5", messages=ask()["messages"])
    assert "busy" not in stored()


def test_a_rejection_that_quotes_the_key_is_not_kept(server):
    server.script = [(400, wire.error_body(400, "No such key: dummy"))]
    with pytest.raises(anthropic.BadRequestError):
        text(server.connect())
    assert "dummy" not in stored()


@pytest.mark.parametrize("naming", [{"model": None}, {"model": "theirs"}])
def test_a_gateways_own_model_names_are_priced_as_the_model_asked_for(server, naming):
    counts = {"input_tokens": 20, "output_tokens": 10}
    server.script = [message(iterations=[counts | naming]) | naming]
    client = server.connect()
    assert text(client) == text(ctxlab.connect()) == "ok"
    assert spent(client) == pytest.approx(0.00007)


def test_with_options_takes_no_credential_of_the_environment_elsewhere(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret-dummy")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    client = ctxlab.connect("live", budget_usd=1)
    with Server() as other, pytest.raises(ValueError, match="holds credentials"):
        text(client.with_options(base_url=other.url))
    assert not other.requests and text(client.with_options(timeout=5)) == "reply 1"


def test_the_tool_runner_records_and_replays(server):
    @anthropic.beta_tool
    def look(a: list[int], b: int) -> str:
        """Look something up."""
        return "found"

    def run(client):
        return client.beta.messages.tool_runner(**ask(), tools=[look]).until_done().content[0].text

    server.script = [message(content=BLOCKS, stop_reason="tool_use")]
    assert run(server.connect()) == run(ctxlab.connect()) == "reply 2"


def test_headers_of_the_environment_do_not_hide_among_the_callers(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "authorization: Bearer secret\nAnthropic-Beta: secret")
    server.connect().beta.messages.create(**ask(), betas=["b-1"])
    headers = server.requests[0][1]
    assert (headers["authorization"], headers["anthropic-beta"]) == ("Bearer dummy", "b-1")


def test_servers_on_other_ports_and_paths_each_give_their_own_answer(server):
    with Server() as other:
        other.answer = lambda body, headers: message("the other")
        addresses = [server.url, other.url, f"{server.url}/team-a", f"{server.url}/secret-b/"]
        answers = ["reply 1", "the other", "reply 2", "reply 3"]
        for source, budget in (("live", 1), ("live", 0), ("recorded", None)):
            assert [
                text(ctxlab.connect(source, budget_usd=budget, base_url=url)) for url in addresses
            ] == answers
    assert "secret" not in stored()
    with pytest.raises(NotRecorded, match=r"recorded from 127\.0\.0\.1:\d+.*, but not from localhost"):
        text(ctxlab.connect(base_url="http://localhost"))


@pytest.mark.parametrize("quote", [json.dumps, lambda body: json.dumps(body).replace("-mcp-token", "...")])
def test_a_rejection_that_may_quote_an_mcp_token_is_not_kept(server, quote):
    server.answer = lambda body, headers: (400, wire.error_body(400, f"Bad request: {quote(body)}"))
    mcp = [{"type": "url", "name": "m", "url": server.url, "authorization_token": "secret-mcp-token"}]
    with pytest.raises(anthropic.BadRequestError):
        server.connect(5).beta.messages.create(**ask(), mcp_servers=mcp)
    assert "secret" not in stored()


@pytest.mark.parametrize(
    "private",
    [{"extra_headers": {"cf-aig-authorization": "Bearer secret"}}, {"metadata": {"user_id": "secret"}}],
)
def test_a_rejection_that_quotes_something_private_is_not_kept(server, private):
    server.script = [(400, wire.error_body(400, "Unknown: secret"))]
    with pytest.raises(anthropic.BadRequestError):
        text(server.connect(), **private)
    assert "secret" not in stored()


def test_a_token_that_comes_back_in_a_reply_is_taken_out(server):
    server.script = [message("The server refused secret-mcp-token.")]
    mcp = [{"type": "url", "name": "m", "url": server.url, "authorization_token": "secret-mcp-token"}]
    server.connect(5).beta.messages.create(**ask(), mcp_servers=mcp)
    assert "The server refused [removed]." in stored() and "secret" not in stored()


def test_a_simulator_behind_a_server_is_never_recorded_as_real(server):
    server.headers = {"ctxlab-source": "simulated"}
    client = server.connect()
    assert client.messages.with_raw_response.create(**ask()).headers["ctxlab-source"] == "simulated"
    assert streamed(client) == "reply 2"
    assert not stored() and spent(client) == 0


@pytest.mark.parametrize("field", ["mcp_servers", "metadata", "thread", "tools"])
def test_a_field_of_the_wrong_type_is_named_and_not_sent(server, field):
    with pytest.raises((anthropic.BadRequestError, ValueError), match=field):
        text(server.connect(), extra_body={field: "wrong"})
    assert not server.requests


@pytest.mark.parametrize(
    "value",
    [
        r'"half of an emoji: \ud83d"',
        r'"\ud83d\ude00 é \u0000"',
        '{"b": 1, "a": 2, "b": 3}',
        "[-0, -0.0, 1.0, 1E5, 0.1, 5e-324, 1e999, NaN, 123456789012345678901234567890]",
        "[" * 300 + "]" * 300,
    ],
    ids=["surrogate", "escapes", "keys", "numbers", "deep"],
)
def test_a_body_is_read_as_the_standard_library_reads_it(value):
    """The key of a recording is made from what was read."""
    sent = f'{{"system": {value}}}'
    ask = Ask(httpx2.Request("POST", "http://127.0.0.1/v1/messages", content=sent), caller=0)
    assert json.dumps(ask.body) == json.dumps(json.loads(sent))


@pytest.mark.parametrize("path", [wire.MESSAGES, wire.COUNT_TOKENS, loopback.BATCHES])
def test_a_local_models_prompts_are_not_sent_to_anthropic_when_base_url_is_forgotten(tmp_path, path):
    def decide(model):
        """A source only decides. With no adapter, nothing can be sent."""
        request = ask("Private.", model=model)
        body = {"requests": [{"params": request}]} if path == loopback.BATCHES else request
        asked = Ask(httpx2.Request("POST", wire.API + path, json=body), 0)
        return wait_for(make_source("live", tmp_path, budget_usd=1).answer(asked))

    with pytest.raises(anthropic.AnthropicError, match=r"no model 'smollm3-3b'.*base_url"):
        decide("smollm3-3b")
    with decide("claude-haiku-4-5") as paid:
        assert b"Private." in paid.request.read()
