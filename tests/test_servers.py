"""Servers other than Anthropic's: docs/servers.md, and one that has no Messages endpoint."""

import anthropic
import anyio
import pytest
from loopback import ask, message
from test_docs import DOCS, blocks

import ctxlab
from ctxlab.sources import wire
from ctxlab.sources.recordings import Recordings

NO_ENDPOINT = {
    "llama.cpp": (404, {"error": {"message": "File Not Found", "type": "not_found_error", "code": 404}}),
    "plain text": (404, "404 page not found"),
    "FastAPI": (404, {"detail": "Not Found"}),
    "the API's form": (404, wire.error_body(404, "Not found")),
    "wrong method": (405, {"detail": "Method Not Allowed"}),
}
SAID = "127.0.0.1:.* has no Messages endpoint.*base_url.*gateway"


@pytest.mark.parametrize("answer", NO_ENDPOINT.values(), ids=NO_ENDPOINT)
def test_a_server_with_no_messages_endpoint_is_named_and_nothing_is_kept(server, tmp_path, answer):
    server.answer = lambda *_: answer
    client = server.connect(budget_usd=0.001, recordings=tmp_path)  # Room for one request's worst case.
    for call in (
        lambda: client.messages.create(**ask()),
        lambda: client.messages.create(**ask(stream=True)),
        lambda: client.messages.create(**ask(), extra_body={"thread": {}}),
        lambda: ctxlab.evaluate(client, ["a", "b"], {"only": ask}, lambda *_: True, concurrency=1),
        lambda: anyio.run(lambda: server.connect_async(recordings=tmp_path).messages.create(**ask())),
    ):
        with pytest.raises(anthropic.AnthropicError, match=SAID):
            call()
    assert len(server.requests) == 5 and not list(Recordings(tmp_path).calls())
    server.answer = lambda *_: message("Now it is there.")
    assert client.messages.create(**ask()).content[0].text == "Now it is there."


@pytest.mark.parametrize(
    "body",
    [
        wire.error_body(404, "model: claude-haiku-4-5"),
        wire.error_body(404, "File not found: file_1"),
        {"error": {"message": "The model `claude-haiku-4-5` does not exist.", "code": 404}},
    ],
)
def test_a_missing_model_or_file_stays_the_servers_own_error(server, body):
    server.answer = lambda *_: (404, body)
    with pytest.raises(anthropic.NotFoundError, match=body["error"]["message"]):
        server.connect().messages.create(**ask())


def test_the_pages_examples_reach_a_server_and_are_priced(server, monkeypatch, capsys):
    monkeypatch.setenv("LITELLM_MASTER_KEY", "dummy")
    local, gateway = blocks(DOCS / "servers.md", "py")
    exec(local.replace("http://127.0.0.1:8080", server.url), {})
    exec(gateway.replace("http://127.0.0.1:4000", server.url), {})
    assert [body["model"] for _, _, body in server.requests] == ["my-model", "team-haiku"]
    free, haiku = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert free == 0 and haiku == pytest.approx((20 * 1 + 10 * 5) / 1e6)
