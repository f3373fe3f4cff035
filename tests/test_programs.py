"""Other processes in a cost test. The "API" here is a scripted gateway on loopback."""

import http.client
import multiprocessing
from functools import partial
from urllib.parse import urlsplit

import httpx2
import pytest
from loopback import Server, ask, message
from test_cost_tests import run_pytest

from ctxlab.sources.proxy import Proxy, RunningTest
from ctxlab.testing import Meter

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

COMMON = """
import multiprocessing, os, subprocess, sys, urllib.request, anthropic, pytest
from pathlib import Path
REQUEST = dict(model="claude-haiku-4-5", max_tokens=100, messages=[{"role": "user", "content": "Hi"}])
AT_IMPORT, client = dict(os.environ), anthropic.Anthropic()

def call(number):
    return client.messages.create(**REQUEST | {"system": f"Number {number}"}).content[0].text
"""
WAYS_TO_START = """
import multiprocessing, os, subprocess, pytest
from pathlib import Path
AT_IMPORT, SHELL = dict(os.environ), ["sh", "-c", "env > seen"]

def worker(method):
    process = multiprocessing.get_context(method).Process(target=os.system, args=SHELL[-1:])
    process.start()
    process.join()

WAYS = [
    lambda: os.system(SHELL[-1]),
    lambda: os.popen(SHELL[-1]).close(),
    lambda: os.spawnvp(os.P_WAIT, "sh", SHELL),
    lambda: os.spawnvpe(os.P_WAIT, "sh", SHELL, AT_IMPORT),
    lambda: os.waitpid(os.posix_spawnp("sh", SHELL, AT_IMPORT), 0),
    *(lambda method=method: worker(method) for method in ("fork", "spawn", "forkserver")),
]

def seen_by(start):
    Path("seen").write_text("")
    start()
    return Path("seen").read_text()

def test_before():
    assert "the-real-key" in seen_by(WAYS[-1])

@pytest.mark.parametrize("start", WAYS)
def test_it(ctxlab_meter, monkeypatch, start):
    monkeypatch.setenv("MINE", "kept")
    early = seen_by(start)
    assert "the-real-key" not in early and "ANTHROPIC_API_KEY=ctxlab-" in early
    meter = ctxlab_meter()
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-real-key")
    assert "the-real-key" not in seen_by(start) and "ANTHROPIC_API_KEY=ctxlab-" in seen_by(start)
    assert meter.server.key in seen_by(WAYS[0])
    assert "MINE=kept" in seen_by(WAYS[0])

def test_after():
    seen = seen_by(WAYS[0])
    assert "the-real-key" in seen and "NODE_USE_ENV_PROXY" not in seen and "MINE" not in seen
"""
FORKS = """
def test_counted(ctxlab_meter):
    meter = ctxlab_meter(replies=["Rehearsed."])
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(call, range(4)) == ["Rehearsed."] * 4
    assert len(meter.answered) == 4

def test_swallowed(ctxlab_meter):
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(anthropic.APIStatusError):
        pool.map(call, [0])

@pytest.fixture(scope="module", params=["fork", "spawn"])
def pool(request):
    with multiprocessing.get_context(request.param).Pool(1) as pool:
        yield pool

@pytest.mark.parametrize("reply", ["One.", "Two."])
def test_a_pool_that_outlives_a_meter(pool, ctxlab_meter, reply):
    meter = ctxlab_meter(replies=[reply])
    assert pool.map_async(call, [0]).get(60) == [reply] and len(meter.answered) == 1

def test_live(ctxlab_meter):
    meter = ctxlab_meter("live")
    for number in range(4):
        process = multiprocessing.get_context("fork").Process(target=call, args=[number])
        process.start()
        process.join()
    assert len(meter.answered) == 2
"""
OWN_ADDRESS = """
POST = '''
import json, os, sys, urllib.request
url = (sys.argv[1] or os.environ["ANTHROPIC_BASE_URL"]) + "/v1/messages"
key = "from-a-file" if sys.argv[1] else os.environ["ANTHROPIC_API_KEY"]
urllib.request.urlopen(urllib.request.Request(url, sys.argv[2].encode(), {"x-api-key": key}))
'''

def post(url="", env=None):
    import json
    return subprocess.run([sys.executable, "-S", "-c", POST, url, json.dumps(REQUEST)], env=env).returncode

def test_only_the_api_is_closed(ctxlab_meter):
    meter = ctxlab_meter()
    assert post(AT_IMPORT["ANTHROPIC_BASE_URL"]) == 1
    assert post(AT_IMPORT["OTHER_SERVICE"]) == post() == 0 and len(meter.answered) == 1

def test_a_mock_of_the_tests_own_is_kept_and_the_key_is_not(ctxlab_meter):
    ctxlab_meter()
    assert post(env=AT_IMPORT | {"ANTHROPIC_BASE_URL": AT_IMPORT["OTHER_SERVICE"]}) == 0
    assert b"the-real-key" not in subprocess.check_output("env", env=os.environ | {"LLM": "the-real-key"})

def test_swallowed(ctxlab_meter):
    post()

def test_swallowed_at_the_end(ctxlab_meter, request):
    request.addfinalizer(post)
"""


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-real-key")

    def run(tests, *options):
        (tmp_path / "test_it.py").write_text(tests)
        return run_pytest(tmp_path, *options).stdout

    return run


@pytest.fixture
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def test_no_way_of_starting_a_program_passes_the_key_on(run):
    assert "10 passed" in (said := run(WAYS_TO_START)), said


def test_forked_workers_are_counted_and_share_the_budget(run, server):
    server.answer = lambda body, headers: message(output_tokens=100)
    said = run(COMMON + FORKS, "--ctxlab-live", "--ctxlab-budget-usd=0.0015")
    assert "1 failed, 6 passed" in said and "FAILED test_it.py::test_swallowed" in said, said
    assert len(server.requests) == 2


def test_a_program_with_its_own_key_and_address_is_stopped(run, server, monkeypatch):
    with Server() as other:
        monkeypatch.setenv("OTHER_SERVICE", other.url)
        said = run(COMMON + OWN_ADDRESS)
    assert (
        "1 failed, 3 passed" in said
        and "1 error" in said
        and "call ctxlab_meter() before another process" in said
    ), said
    assert "A program's call to 127.0.0.1 was refused" in said
    assert (len(server.requests), len(other.requests)) == (0, 2)


def test_a_tunnel_is_refused_only_to_the_api(server, no_proxies):
    def status_through(proxy):
        connection = http.client.HTTPConnection(*proxy.server_address)
        connection.set_tunnel("127.0.0.1", urlsplit(server.url).port)
        connection.request("POST", "/v1/messages", b'{"model": "any"}')
        with connection.getresponse() as response:
            return response.status

    assert status_through(Proxy(("https://api.invalid",))) == 200
    with pytest.raises(OSError, match="403"):
        status_through(Proxy((server.url.replace("http", "https"),)))
    assert len(server.requests) == 1


def test_plain_http_gets_a_path_and_one_connection_for_each_request(server, no_proxies):
    proxy = Proxy(("http://gateway.invalid",))
    connection = http.client.HTTPConnection(*proxy.server_address)
    for _ in range(2):
        connection.request("POST", server.url, b'{"model": "any"}')
        with connection.getresponse() as response:
            assert response.headers["connection"] == "close" and response.read()
    assert [path for path, _, _ in server.requests] == ["/", "/"]


def test_the_proxy_leads_to_a_live_meter_only_with_its_own_key(server):
    proxy = Proxy(("https://api.invalid",))
    with Meter("live", budget_usd=1, base_url=server.url, api_key="dummy") as meter:
        proxy.test = RunningTest([meter.server])
        post = partial(httpx2.post, f"{proxy.url}/v1/messages", json=ask(), trust_env=False)
        assert [post(headers={"x-api-key": key}).status_code for key in ("guess", proxy.key)] == [401, 200]


def test_the_users_own_proxy_is_still_used_with_its_login_and_its_exceptions(server, monkeypatch, no_proxies):
    usual = server.url.replace("//", "//ann:secret@")
    monkeypatch.setenv("HTTP_PROXY", usual)
    proxy = Proxy(("https://gateway.corp.invalid",))
    given = proxy.environment({"HTTP_PROXY": usual, "no_proxy": ".corp.invalid,localhost"})
    assert given["https_proxy"] == proxy.url and given["no_proxy"] == "localhost,127.0.0.1"
    assert httpx2.post("http://wiki.invalid/page", json=ask(), proxy=given["http_proxy"]).status_code == 200
    ((path, headers, _),) = server.requests
    assert (path, headers["proxy-authorization"]) == ("http://wiki.invalid/page", "Basic YW5uOnNlY3JldA==")
    assert proxy.environment({"HTTPS_PROXY": "http://its.own.invalid"})["HTTPS_PROXY"].endswith("own.invalid")


def test_a_fork_can_neither_spend_a_copy_of_a_budget_nor_go_uncounted(server):
    def error_in_a_fork(client):
        receiver, sender = multiprocessing.Pipe()

        def work():
            try:
                sender.send(client.messages.create(**ask()).id)
            except Exception as error:
                sender.send(str(error))

        (process := multiprocessing.get_context("fork").Process(target=work)).start()
        process.join()
        return receiver.recv()

    assert "only a copy of the budget" in error_in_a_fork(server.connect()) and not server.requests
    with Meter() as meter:
        assert "cannot add to the meter" in error_in_a_fork(meter.client)
