"""The recording format: what survives, what is reported, and how it grows."""

import gzip
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import anthropic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loopback import ask, message

import ctxlab
from ctxlab.paths import SHIPPED_RECORDINGS
from ctxlab.sources import parts
from ctxlab.sources.client import adapter_of
from ctxlab.sources.recorded import NotRecorded
from ctxlab.sources.recordings import Recordings

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.just("long " * 40),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["value", "append", "b", "a"]), inner)
    ),
)

VERSION_1 = Path(__file__).parent / "data" / "recording-v1"
FRANCE = ask("What is the capital of France? " * 8, model="smollm2-360m", max_tokens=12)
CALLER = """
import sys, ctxlab
client = ctxlab.connect("live", budget_usd=1, base_url=sys.argv[1], api_key="dummy", recordings=sys.argv[2])
exec(sys.argv[3])
for n in range(40):
    messages = [{"role": "user", "content": str(n)}]
    client.messages.create(model="claude-haiku-4-5", max_tokens=100, messages=messages)
"""


def call_from_another_process(server, folder, first="pass"):
    return subprocess.Popen(
        [sys.executable, "-c", CALLER, server.url, folder, first], stderr=subprocess.PIPE, text=True
    )


def record(server, folder, count=3):
    client = server.connect(recordings=folder)
    for number in range(count):
        client.messages.create(**ask(str(number)))
    return max(folder.glob("*.jsonl"), default=None)


@given(st.lists(JSON, max_size=3))
def test_any_value_comes_back_with_its_key_order(values):
    packer, lines = parts.Packer(), []
    numbers = [packer.pack(value, lines) for value in values]
    table = [parts.json.loads(line) for line in lines]
    assert repr([parts.unpack(table, number) for number in numbers]) == repr(values)


def test_a_conversation_grows_with_its_content_not_its_square(server, tmp_path):
    def size(turns):
        client, messages = server.connect(recordings=tmp_path / str(turns)), []
        for turn in range(turns):
            block = {"type": "text", "text": f"turn {turn} " * 30}
            marked = {"role": "user", "content": [block | {"cache_control": {"type": "ephemeral"}}]}
            client.messages.create(**ask(system="rules " * 500, messages=[*messages, marked]))
            messages += [{"role": "user", "content": [block]}, {"role": "assistant", "content": "ok"}]
        assert Recordings(tmp_path / str(turns)).calls()[-1].request == server.requests[-1][2]
        return sum(path.stat().st_size for path in (tmp_path / str(turns)).iterdir())

    assert size(60) < 4 * size(15)


def test_after_a_kill_only_the_call_in_flight_is_paid_again(server, tmp_path):
    server.delay = 0.01
    with call_from_another_process(server, tmp_path) as caller:
        while len(server.requests) < 10 and caller.poll() is None:
            time.sleep(0.005)
        caller.kill()
    record(server, tmp_path, 40)
    assert len(Recordings(tmp_path).calls()) == 40
    assert len(server.requests) <= 41


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a file size limit")
def test_a_file_that_can_grow_no_more_loses_no_reply(server, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8_000, 8_000))"
    _, errors = call_from_another_process(server, tmp_path, limit).communicate()
    assert not errors and len(list(tmp_path.iterdir())) > 1
    assert len(Recordings(tmp_path).calls()) == len(server.requests) == 40


def test_a_full_disk_stops_the_run_before_it_pays(server, tmp_path, monkeypatch):
    record(server, tmp_path, 2)
    full = shutil.disk_usage(tmp_path)._replace(free=50_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(ValueError, match=r"Not sent.*nearly full"):
        record(server, tmp_path, 3)
    assert len(server.requests) == 2


def test_clients_share_a_folder_while_they_write(server, tmp_path):
    server.answer = lambda body, headers: message(body["messages"][0]["content"] * 3_000)
    clients = [server.connect(recordings=tmp_path) for _ in range(2)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: clients[n % 2].messages.create(**ask(str(n))), range(40)))
    assert clients[0].messages.create(**ask("39")).content[0].text.startswith("3939")
    assert len(server.requests) == len(Recordings(tmp_path).calls()) == 40


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda lines: [], "is empty"),
        (lambda lines: lines[1:], "line 1: not a ctxlab recording"),
        (lambda lines: [lines[0].replace(b"1", b"2"), *lines[1:]], "version 2 needs a newer"),
        (lambda lines: [*lines[:2], lines[2][:30] + b"\n", *lines[3:]], "line 3"),
        (lambda lines: [lines[0], *lines[2:]], "line 2: refers to a part"),
        (lambda lines: [*lines[:2], b"\xff\xfe\n"], "line 3"),
        (lambda lines: [*lines[:2], b'{"call": {}}\n'], "line 3"),
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_paid_again(server, tmp_path, damage, cause):
    path = record(server, tmp_path)
    path.write_bytes(b"".join(damage(path.read_bytes().splitlines(keepends=True))))
    for client in (ctxlab.connect(recordings=tmp_path), server.connect(recordings=tmp_path)):
        with pytest.raises(ValueError, match=f"{path.name}.*{cause}"):
            client.messages.create(**ask("0"))
    assert len(server.requests) == 3


def test_a_half_written_last_line_is_named_and_the_rest_is_kept(server, tmp_path):
    path = record(server, tmp_path)
    path.write_bytes(path.read_bytes()[:-20] + b" " * 99)
    with pytest.warns(UserWarning, match=f"{path.name}, line 7 is unfinished"):
        assert len(Recordings(tmp_path).calls()) == 2


def test_a_file_saved_on_windows_reads_the_same(server, tmp_path):
    path = record(server, tmp_path)
    before = [(call.request, call.response) for call in Recordings(tmp_path).calls()]
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert [(call.request, call.response) for call in Recordings(tmp_path).calls()] == before


def test_version_1_still_opens():
    """The file was recorded from SmolLM2-360M when version 1 was released, and must never be remade."""
    assert "Paris" in ctxlab.connect(recordings=VERSION_1).messages.create(**FRANCE).content[0].text


def test_shipped_recordings_are_small_and_local_and_give_way_to_your_own(server):
    before = {path: path.stat().st_size for path in SHIPPED_RECORDINGS.rglob("*") if path.is_file()}
    calls = Recordings(SHIPPED_RECORDINGS).calls()
    assert {(call.host, call.request["model"][:6]) for call in calls} == {("127.0.0.1", "smollm")}
    assert sum(before.values()) < 10_000_000

    shipped = next(call for call in calls if not call.betas and not call.repeat and call.status == 200)
    assert ctxlab.connect().messages.create(**shipped.request).id == shipped.response["id"]
    assert server.connect().messages.create(**shipped.request).content[0].text == "reply 1"
    assert ctxlab.connect().messages.create(**shipped.request).content[0].text == "reply 1"
    assert {path for path in SHIPPED_RECORDINGS.rglob("*") if path.is_file()} == before.keys()


@pytest.mark.parametrize("step", [(os, "fsync"), (parts.Packer, "_number")])
def test_an_interrupt_while_writing_damages_nothing(server, tmp_path, monkeypatch, step):
    real = getattr(*step)

    def interrupted(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    client = server.connect(recordings=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*step, interrupted)
        client.messages.create(**ask())
    client.messages.create(**ask())
    assert [call.request for call in Recordings(tmp_path).calls()] == [ask()]


def test_a_folder_deleted_during_a_call_is_made_again(server, tmp_path):
    server.answer = lambda body, headers: shutil.rmtree(tmp_path / "mine") or message()
    record(server, tmp_path / "mine", 2)
    assert [call.request for call in Recordings(tmp_path).calls()] == [ask("1")]


def test_a_folder_that_cannot_be_made_stops_the_call_before_it_pays(server, tmp_path):
    (tmp_path / "a-file").touch()
    with pytest.raises(ValueError, match="Not sent: cannot read or write"):
        record(server, tmp_path / "a-file" / "mine")
    assert not server.requests


def test_other_programs_leftovers_are_passed_over(server, tmp_path):
    path = record(server, tmp_path)
    (tmp_path / ".ipynb_checkpoints").mkdir()
    shutil.copy(path, tmp_path / ".ipynb_checkpoints")
    (tmp_path / "folder.jsonl").mkdir()
    (tmp_path / f"._{path.name}").write_bytes(b"\0")
    assert len(Recordings(tmp_path).calls()) == 3


def test_damage_elsewhere_does_not_cost_the_reply_in_flight(server, tmp_path):
    server.answer = lambda body, headers: (tmp_path / "0.jsonl").touch() or message()
    with server.connect(recordings=tmp_path).messages.stream(**ask()) as stream:
        assert stream.get_final_text() == "ok"


def test_a_restored_file_is_replayed_and_not_paid_for_again(server, tmp_path):
    path = record(server, tmp_path)
    whole, client = path.read_bytes(), server.connect(recordings=tmp_path)
    path.write_bytes(whole.replace(b"\n", b"\r\n") + b"<<<<<<<\n")
    with pytest.raises(ValueError, match=path.name):
        client.messages.create(**ask("0"))
    path.write_bytes(whole)
    assert client.messages.create(**ask("0")).content[0].text == "reply 1"
    client.messages.create(**ask("new"))
    assert len(server.requests) == 4


def test_a_stream_can_be_collected_while_the_folder_is_being_read(server, tmp_path):
    client = server.connect(recordings=tmp_path)
    stream = client.messages.create(**ask(), stream=True)
    with adapter_of(client).source.recordings._lock:
        stream.close()
    assert not list(tmp_path.iterdir())


def test_sixteen_threads_buy_one_request_once(server):
    server.delay = 0.1
    client = server.connect(repeat=0)
    with ThreadPoolExecutor(16) as pool:
        replies = set(pool.map(lambda _: client.messages.create(**ask()).content[0].text, range(16)))
    assert replies == {"reply 1"} and len(server.requests) == 1


def test_when_the_buyer_fails_a_waiting_twin_takes_over(server):
    server.delay, server.script = 0.05, [529]
    client = server.connect(repeat=0).with_options(max_retries=0)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(client.messages.create, **ask()) for _ in range(4)]
    assert sum(call.exception() is None for call in calls) == 3 and len(server.requests) == 2


def test_two_kernels_buy_each_request_once(server, tmp_path):
    server.delay = 0.01
    with call_from_another_process(server, tmp_path) as caller:
        while not server.requests and caller.poll() is None:
            time.sleep(0.005)
        record(server, tmp_path, 40)
    assert caller.returncode == 0 and len(server.requests) == 40
    assert [path.suffix for path in tmp_path.iterdir() if path.suffix != ".jsonl"] == []


def test_a_thread_never_waits_for_its_own_open_stream(server):
    with server.connect(repeat=0).messages.stream(**ask()):
        assert server.connect(repeat=0).messages.create(**ask()).content[0].text == "reply 2"


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_recordings_are_for_their_owner_only(server, tmp_path):
    path = record(server, tmp_path / "mine")
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_live_client_replays_a_recording_with_no_port_and_goes_on_recording(server, tmp_path):
    (old,) = shutil.copytree(VERSION_1, tmp_path / "mine").iterdir()
    old.write_bytes(before := old.read_bytes() + b" " * 20_000)  # As the first release left it after a kill.
    client = server.connect(recordings=old.parent)
    with warnings.catch_warnings(action="error"):
        assert "Paris" in client.messages.create(**FRANCE).content[0].text
        assert client.messages.create(**ask()).content[0].text == "reply 1"
        assert len(Recordings(old.parent).calls()) == 2
    assert old.read_bytes() == before and len(server.requests) == 1


def test_a_gzipped_recording_reads_the_same(server, tmp_path):
    path = record(server, tmp_path)
    before = [(call.request, call.response) for call in Recordings(path).calls()]
    packed = path.with_suffix(".jsonl.gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    for place in (packed, tmp_path):
        assert [(call.request, call.response) for call in Recordings(place).calls()] == before
    packed.write_bytes(packed.read_bytes()[:-30])
    with pytest.raises(ValueError, match=packed.name):
        Recordings(packed).calls()


def test_a_reader_that_passes_over_damage_gets_every_reply_and_no_wrong_request(server, tmp_path):
    path, damage = record(server, tmp_path), []
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:3], b"<<<<<<<\n", *lines[4:]]))
    calls = Recordings(path, on_damage=lambda file, line, reason: damage.append((file, line))).calls()
    assert [call.has_request for call in calls] == [True, False, False] and damage == [(path, 4)]


@pytest.mark.parametrize(
    "url",
    [
        "https://mcp.test/s/{}/mcp",
        "https://mcp.test/sse?key={}",
        "https://me:{}@mcp.test",
        "https://{}.mcp.test",
    ],
)
@pytest.mark.parametrize("secret", ["k3yA9x", "Zk81hQ0pLm42xYt7Wc", "correcthorsebatterystaple"])
def test_a_secret_in_an_mcp_url_is_not_stored_and_the_call_still_replays(server, tmp_path, url, secret):
    said = f"Used {secret} for tickets at {url.format(secret)}, or {quote(url.format(secret), safe='')}."
    request = ask(mcp_servers=[{"type": "url", "name": "tickets", "url": url.format(secret)}])
    client = server.connect(50, recordings=tmp_path)
    server.script = [
        (400, {"error": {"message": f"Bad key {secret[:12]}..."}}),
        message(said),
    ]
    with pytest.raises(anthropic.BadRequestError):
        client.beta.messages.create(**request)
    client.beta.messages.create(**request)
    assert not any(secret[:12] in file.read_text() for file in tmp_path.iterdir())
    replayed = ctxlab.connect(recordings=tmp_path).beta.messages.create(**request)
    assert replayed.content[0].text == said
    assert "for tickets at" in Recordings(tmp_path).calls()[0].response["content"][0]["text"]


def test_a_conversation_that_repeats_a_short_key_is_not_paid_for_again(server, tmp_path):
    def converse():
        create, url = server.connect(500, recordings=tmp_path).beta.messages.create, "https://a.test/?k=Zq1"
        request = ask(mcp_servers=[{"type": "url", "name": "crm", "url": url}])
        reply = {"role": "assistant", "content": create(**request).content}
        create(**request | {"messages": [*request["messages"], reply, *request["messages"]]})

    server.answer = lambda body, headers: message(f"Cannot reach {body['mcp_servers'][0]['url']}")
    converse()
    converse()
    assert len(server.requests) == 2 and not any("Zq1" in file.read_text() for file in tmp_path.iterdir())


def test_an_error_that_quotes_a_key_in_the_query_is_not_stored(server, tmp_path):
    server.script = [(400, {"error": {"message": "Cannot POST /v1/messages?code=hunter22"}})]
    with pytest.raises(anthropic.BadRequestError):
        server.connect(recordings=tmp_path).messages.create(**ask(), extra_query={"code": "hunter22"})
    assert Recordings(tmp_path).calls() == []


def test_a_replay_for_one_server_takes_no_shipped_reply_from_another(server, tmp_path, monkeypatch):
    server.connect(recordings=tmp_path).messages.create(**ask())
    monkeypatch.setattr("ctxlab.sources.client._shipped", lambda: Recordings(tmp_path))
    assert ctxlab.connect().messages.create(**ask()).content[0].text == "reply 1"
    with pytest.raises(NotRecorded, match=r"but not from gateway\.test"):
        ctxlab.connect(base_url="https://gateway.test").messages.create(**ask())
