"""The meter, the pytest plugin and the example. Replies here are rehearsed or scripted."""

import asyncio
import json
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress

import anthropic
import pytest
from loopback import ask, message

import ctxlab
from ctxlab.paths import PACKAGE
from ctxlab.testing import Meter

PLUGIN = "ctxlab.pytest_plugin"
LONG = "Work with care. " * 300


def chat(client, systems, **more):
    messages, replies = [], []
    for system in systems:
        messages.append({"role": "user", "content": "Go on."})
        request = ask(model="claude-sonnet-5-6", system=system, messages=messages, **more)
        replies.append(client.messages.create(**{"cache_control": {"type": "ephemeral"}} | request))
        messages.append({"role": "assistant", "content": replies[-1].content})
    return replies


def metered(*systems, **more):
    with Meter() as meter:
        meter.replies = chat(meter.client, systems, **more)
    return meter


@pytest.fixture(scope="module")
def steady():
    return metered(LONG, LONG, LONG)


@pytest.fixture(scope="module")
def broken():
    return metered(LONG, LONG, "It is noon. " + LONG)


def run_pytest(folder, *options):
    """In a process of its own, as a user would, with no plugin but ours."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--disable-plugin-autoload",
        "-p",
        PLUGIN,
        "-q",
        "-rA",
        *options,
    ]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_figures_are_those_of_the_replies(steady):
    usages = [reply.usage for reply in steady.replies]
    fresh, written, read, output = (
        sum(getattr(usage, f"{name}_tokens") for usage in usages)
        for name in ("input", "cache_creation_input", "cache_read_input", "output")
    )
    assert steady.usd == pytest.approx((2 * fresh + 2.5 * written + 0.1 * read + 10 * output) / 1e6)
    assert steady.hit_rate == read / (fresh + written + read)
    assert steady.peak_context == written + usages[-1].input_tokens
    steady.check(max_usd=steady.usd, min_hit_rate=steady.hit_rate, max_context=steady.peak_context)


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ({"max_usd": 0}, "The cost is"),
        ({"min_hit_rate": 0.9}, "hit rate is"),
        ({"max_context": 9}, "peak context"),
    ],
)
def test_each_limit_can_fail(steady, limit, words):
    with pytest.raises(
        AssertionError, match=f"(?s){words}.*No miss of the cache.*Simulated, claude-sonnet-5-6"
    ):
        steady.check(**limit)


@pytest.mark.parametrize("limit", [{}, {"max_usd": float("nan")}, {"min_hit_rate": 80}, {"max_context": "9"}])
def test_a_limit_that_means_nothing_is_refused(steady, limit):
    with pytest.raises(ValueError):
        steady.check(**limit)


def test_a_failure_names_the_request_the_block_and_the_dollars(broken):
    lost = (
        broken.replies[1].usage.cache_read_input_tokens + broken.replies[1].usage.cache_creation_input_tokens
    )
    with pytest.raises(AssertionError) as caught:
        broken.check(min_hit_rate=0.6)
    said = str(caught.value)
    assert (
        "Request 3 missed the cache. The first change is to system.0" in said and "now: 'It is noon." in said
    )
    assert (
        f"{lost:,} tokens were not read from the cache, which added ${lost * (2.5 - 0.1) / 1e6:.4f}" in said
    )


def test_a_missing_marker_and_an_expiry_are_named():
    assert "has no cache breakpoint" in metered(LONG, LONG, cache_control=None).explain()[0]
    clock = ctxlab.Clock()
    with Meter(clock=clock) as meter:
        chat(meter.client, (clock.sleep(400) or LONG for _ in range(2)))
    assert "Request 2 missed the cache. The entry expired" in meter.explain()[0]


def test_misses_are_found_in_short_prompts_between_models_and_across_conversations_of_one_agent():
    short = LONG[:1_800]
    assert "Request 2 missed" in metered(short, "It is noon. " + short).explain()[0]
    with Meter() as meter:
        for hour in range(3):
            chat(meter.client, [f"It is {hour}. {LONG}"])
    assert "first change is to system.0" in meter.explain()[0] and "Misses: 2" in meter.explain()[-1]
    with Meter() as meter:
        (reply,) = chat(meter.client, [LONG])
        opening = {"role": "user", "content": "Go on."}
        messages = [opening, {"role": "assistant", "content": reply.content}, opening]
        request = ask(model="claude-haiku-5-5", system=LONG, messages=messages)
        meter.client.messages.create(**request, cache_control={"type": "ephemeral"})
    assert "Request 2 missed the cache. The first change is to model" in meter.explain()[0]


def test_another_agent_or_a_new_question_is_no_miss():
    system = [{"type": "text", "text": LONG, "cache_control": {"type": "ephemeral"}}]
    with Meter() as meter:
        chat(meter.client, ["Check every fact twice. " * 300])
        for topic in ("fence", "shed", "gate"):
            messages = [{"role": "user", "content": f"{topic} " * 200}]
            request = ask(model="claude-sonnet-5-6", system=system, messages=messages)
            meter.client.messages.create(**request, cache_control={"type": "ephemeral"})
    assert meter.explain()[0].startswith("No miss")


@pytest.mark.parametrize("cached", [False, True])
def test_a_shared_block_before_the_question_is_priced_as_a_missing_breakpoint(cached):
    def asked(**mark):
        notes = {"type": "text", "text": "House rules. " * 100, **mark}
        system = [{"type": "text", "text": LONG, **(marked if cached else {})}]
        with Meter() as meter:
            for topic in ("fence", "shed"):
                question = {"type": "text", "text": f"{topic} " * 200, **marked}
                meter.client.messages.create(
                    **ask([notes, question], model="claude-sonnet-5-6", system=system)
                )
        return meter

    marked = {"cache_control": {"type": "ephemeral"}}
    before, after = asked(), asked(**marked)
    said = before.explain()[0]
    assert "breakpoint at their end, on messages.0.content.0, would save money" in said
    assert f"added ${before.usd - after.usd:.4f}." in said and "shed" not in said and "change" not in said
    assert after.explain()[0].startswith("No miss")


def test_no_traffic_or_a_swallowed_refusal_is_no_pass(tmp_path):
    with Meter(replies=["Only."]) as meter:
        for check in (lambda: meter.check(max_usd=1), lambda: meter.save_baseline(tmp_path / "b.json")):
            with pytest.raises(AssertionError, match="No message went through"):
                check()
        with suppress(anthropic.AnthropicError):
            chat(meter.client, [LONG, LONG])
        with pytest.raises(AssertionError, match="has run out"):
            meter.check(max_usd=1)


def test_the_clients_and_the_server_share_one_cache_and_one_count():
    request = ask(model="claude-sonnet-5-6", system=LONG, cache_control={"type": "ephemeral"})
    with Meter() as meter:
        list(meter.client.messages.create(**request, stream=True))
        asyncio.run(meter.async_client.messages.create(**request))
        anthropic.Anthropic(base_url=meter.server.url, api_key="any").messages.create(**request)
    assert [bool(each.response["usage"]["cache_read_input_tokens"]) for each in meter.answered] == [0, 1, 1]


def test_a_meter_serves_recordings_only_with_its_key(server, tmp_path):
    server.connect(recordings=tmp_path).messages.create(**ask())
    with Meter(replies=tmp_path) as meter, pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=meter.server.url, api_key="any").messages.create(**ask())


def test_a_repeat_is_reported_and_does_not_raise_the_hit_rate(steady, tmp_path):
    def twice(request, send):
        send(request)
        return send(request)

    with Meter() as meter:
        chat(meter.client.with_options(middleware=[twice]), [LONG] * 3)
    assert meter.repeats == [2, 4, 6] and meter.hit_rate == steady.hit_rate and meter.usd > steady.usd
    with pytest.warns(UserWarning, match="Repeats of an earlier request: 3, starting with request 2"):
        meter.save_baseline(path := tmp_path / "baseline.json")
    assert json.loads(path.read_bytes())["hit_rate"] == pytest.approx(steady.hit_rate)
    steady.save_baseline(path)
    with pytest.raises(AssertionError, match="The number of repeats is 3, and was 0"):
        meter.compare(path, tolerance=0.9)

    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_bytes()).items() if k != "repeats"}))
    steady.compare(path, tolerance=0)


def test_conversations_that_open_alike_and_then_part_have_no_repeat():
    with Meter() as meter:
        for last in ("One.", "Two."):
            chat(meter.client, [LONG, LONG, last])
    assert len(meter.answered) == 6 and meter.repeats == []


def test_a_live_meter_counts_plain_and_streamed_replies(server):
    with Meter("live", budget_usd=1, base_url=server.url, api_key="dummy") as meter:
        meter.client.messages.create(**ask())
        list(meter.client.messages.create(**ask(), stream=True))
        asyncio.run(meter.async_client.messages.create(**ask()))
    assert meter.usd == pytest.approx(ctxlab.spent(meter.client)) == pytest.approx(3 * ctxlab.cost(message()))


def test_a_baseline_holds_within_its_tolerance_either_way(steady, broken, tmp_path):
    path = tmp_path / "baseline.json"
    with pytest.raises(AssertionError, match="There is no baseline"):
        steady.compare(path)
    assert not path.exists()
    steady.save_baseline(path)
    saved = path.read_bytes()
    steady.compare(path, tolerance=0)
    metered(*[LONG + "Thanks."] * 3).compare(path, tolerance=0.05)
    for other in (broken, metered(LONG[:2_400], LONG[:2_400], LONG[:2_400])):
        with pytest.raises(AssertionError, match=r"The cost is \S+, and was"):
            other.compare(path)
    assert path.read_bytes() == saved

    path.write_bytes(b"\xef\xbb\xbf" + saved.replace(b"\n", b"\r\n"))
    steady.compare(path)
    for changed, words in [({"version": 2}, "needs a newer ctxlab"), ({"usd": None}, "usd")]:
        path.write_text(json.dumps(json.loads(saved) | changed))
        with pytest.raises(ValueError, match=words):
            steady.compare(path)
    path.write_text(json.dumps(json.loads(saved) | {"usd": float("nan")}))
    with pytest.raises(ValueError, match="usd"):
        steady.compare(path)


def test_the_plugin_is_installed_and_loads_nothing_until_used(tmp_path):
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["pytest11"] == {PLUGIN: PLUGIN}
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    loaded = {name for name in sys.modules if name.startswith(('ctxlab', 'anthropic', 'uvicorn'))}\n"
        f"    assert loaded == {{'ctxlab', {PLUGIN!r}}}\n"
    )
    assert "1 passed" in run_pytest(tmp_path).stdout
    assert "needs --ctxlab-budget-usd" in run_pytest(tmp_path, "--ctxlab-live").stderr


def test_the_example_is_green_and_a_timestamp_turns_it_red(tmp_path):
    examples = PACKAGE.parent / "examples"
    assert "2 passed" in run_pytest(shutil.copytree(examples, tmp_path / "as_shipped")).stdout

    agent = shutil.copytree(examples, tmp_path / "edited") / "agent.py"
    stamped = 'return f"The time is {datetime.now():%H:%M}. {INSTRUCTIONS}"'
    agent.write_text(
        "from datetime import datetime\n" + agent.read_text().replace("return INSTRUCTIONS", stamped)
    )
    result = run_pytest(agent.parent)
    assert result.returncode == 1 and "2 failed" in result.stdout
    assert "Request 2 missed the cache. The first change is to system.0" in result.stdout


def test_the_guides_test_passes_on_a_recorded_agent(tmp_path, server):
    request = ask(system="Be brief. " * 2_000, cache_control={"type": "ephemeral"})
    server.connect(recordings=tmp_path / "tests" / "recorded").messages.create(**request)
    request["system"] = [{"type": "text", "text": request["system"], "cache_control": {"type": "ephemeral"}}]
    agent = f"""
def run_my_agent():
    for n in "abcde":
        anthropic.Anthropic().messages.create(**{request} | dict(messages=[dict(role="user", content=n)]))
"""
    guide = (PACKAGE.parent / "docs" / "test-your-agent.md").read_text(encoding="utf-8")
    example = guide.partition("```py\n")[2].partition("```")[0]
    (tmp_path / "test_it.py").write_text(f"import anthropic\n{agent}{example}")
    assert "1 passed" in run_pytest(tmp_path, "--ctxlab-save-baselines").stdout


USERS_TESTS = """
import os, anthropic, pytest
REQUEST = dict(model="claude-haiku-4-5", max_tokens=100, messages=[{"role": "user", "content": "Hi"}])

@pytest.mark.parametrize("case", ["a/b", "a:b"])
def test_simulated(ctxlab_meter, ctxlab_baseline, case):
    meter = ctxlab_meter()
    assert "the-real-key" not in str(os.environ)
    anthropic.Anthropic().messages.create(**REQUEST)
    ctxlab_baseline(meter)

@pytest.mark.parametrize("number", range(3))
def test_live(ctxlab_meter, number):
    ctxlab_meter("live")
    anthropic.Anthropic().messages.create(**REQUEST | {"system": f"Number {number}"})
"""


@pytest.fixture
def project(server, tmp_path, monkeypatch):
    """A user's tests, in a shell whose key would work. The budget of $0.0015 pays for two replies."""
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-real-key")
    server.answer = lambda body, headers: message(output_tokens=100)
    (tmp_path / "test_it.py").write_text(USERS_TESTS)
    return tmp_path


def test_nothing_goes_live_or_is_saved_unasked_and_one_budget_covers_the_run(project, server):
    unasked = run_pytest(project, "--ctxlab-budget-usd=5").stdout
    assert "2 failed, 3 skipped" in unasked and "There is no baseline" in unasked
    assert server.requests == [] and not (project / "ctxlab-baselines").exists()

    asked = run_pytest(
        project, "--ctxlab-save-baselines", "--ctxlab-live", "--ctxlab-budget-usd=0.0015"
    ).stdout
    assert "1 failed, 4 passed" in asked and "billing_error" in asked
    assert [headers["authorization"] for _, headers, _ in server.requests] == ["Bearer the-real-key"] * 2
    assert len(list((project / "ctxlab-baselines" / "test_it").iterdir())) == 2


EARLY_CLIENTS = """
import asyncio, os, anthropic, ctxlab, pytest
REQUEST = dict(model="claude-haiku-4-5", max_tokens=100, messages=[{"role": "user", "content": "Hi"}])
EDITS = ctxlab.Policy(clear=ctxlab.ClearToolResults()).parameters()
URL = os.environ["ANTHROPIC_BASE_URL"]
plain, for_tasks = anthropic.Anthropic(), anthropic.AsyncAnthropic()
with_betas = plain.with_options(default_headers={"Anthropic-Beta": ",".join(EDITS.pop("betas"))})
keyless = anthropic.Anthropic()
keyless.api_key = None
cloud = anthropic.AnthropicVertex(region="global", project_id="p", access_token="dummy", base_url=URL)
budgeted = ctxlab.connect("live", budget_usd=1, base_url=URL, api_key="dummy")

def test_they_are_measured(ctxlab_meter):
    meter = ctxlab_meter(replies=["Rehearsed."])
    replies = [client.messages.create(**REQUEST) for client in (plain, keyless, cloud, budgeted)]
    replies.append(asyncio.run(for_tasks.messages.create(**REQUEST)))
    replies.append(with_betas.messages.create(**REQUEST, extra_body=EDITS))
    with plain.messages.stream(**REQUEST) as stream:
        replies.append(stream.get_final_message())
    assert [reply.content[0].text for reply in replies] == ["Rehearsed."] * 7
    assert ctxlab.connect("simulated", replies=["Own."]).messages.create(**REQUEST).content[0].text == "Own."
    assert len(meter.answered) == 7

def test_too_soon(ctxlab_meter):
    plain.messages.create(**REQUEST)

def test_live(ctxlab_meter):
    meter = ctxlab_meter("live")
    with pytest.raises(anthropic.AnthropicError, match="budget"):
        for _ in range(3):
            plain.messages.create(**REQUEST)
    assert len(meter.answered) == 2
"""


def test_a_client_made_on_import_cannot_go_round_the_meter(project, server):
    (project / "test_it.py").write_text(EARLY_CLIENTS)
    said = run_pytest(project, "--ctxlab-live", "--ctxlab-budget-usd=0.0015").stdout
    assert "1 failed, 2 passed" in said and "Failed: Not sent: call ctxlab_meter() before" in said, said
    assert len(server.requests) == 2


OTHER_WAYS = """
import asyncio, os, subprocess, sys, threading, urllib.request, anthropic, httpx2, pytest
REQUEST = dict(model="claude-haiku-4-5", max_tokens=100, messages=[{"role": "user", "content": "Hi"}])
URL, client = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", anthropic.Anthropic()
PRINT = [sys.executable, "-S", "-c", "import os; print(os.environ)"]

@pytest.fixture(scope="module")
def early():
    client.messages.create(**REQUEST)

@pytest.fixture
def around():
    assert not {"the-real-key", URL[:-12]} & set(subprocess.check_output(PRINT, text=True).split("'"))
    yield
    client.messages.create(**REQUEST)
    assert b"the-real-key" not in subprocess.check_output(PRINT)

def test_early(early, ctxlab_meter): pass

def test_around(around, ctxlab_meter):
    ctxlab_meter()

@pytest.mark.parametrize("source", ["simulated", "live"])
@pytest.mark.parametrize("post", [
    lambda: httpx2.post(URL, json=REQUEST),
    lambda: urllib.request.urlopen(URL, b"{}"),
    lambda: asyncio.run(httpx2.AsyncClient().post(URL, json=REQUEST)),
])
def test_posts(ctxlab_meter, source, post):
    ctxlab_meter(source)
    try:
        post()
    except BaseException:
        pass

def test_socket(ctxlab_meter):
    asyncio.run(asyncio.open_connection("127.0.0.1", httpx2.URL(URL).port))

def test_without_the_fixture():
    client.messages.create(**REQUEST | {"system": "Left alone"})
"""


def test_no_fixture_and_no_post_of_a_tests_own_reaches_the_api(project, server):
    (project / "test_it.py").write_text(OTHER_WAYS)
    said = run_pytest(project, "--ctxlab-live", "--ctxlab-budget-usd=1").stdout
    assert "7 failed, 2 passed, 1 error" in said and "this test calls 127.0.0.1 itself" in said, said
    assert [body.get("system") for _, _, body in server.requests] == ["Left alone"]


LEFT_BEHIND = """
import os, socket, subprocess, sys, urllib.request, anthropic, pytest
from unittest.mock import patch
REQUEST = dict(model="claude-haiku-4-5", max_tokens=100, messages=[{"role": "user", "content": "Hi"}])
AT_IMPORT, START, looked_up = dict(os.environ), subprocess.Popen.__init__, []
PRINT = [sys.executable, "-S", "-c", "import os; print(os.environ)"]

@pytest.fixture(scope="session")
def tracing():
    look_up = socket.getaddrinfo
    with patch("socket.getaddrinfo", lambda *asked: looked_up.append(asked) or look_up(*asked)):
        yield

def test_an_old_copy_of_the_environment(tracing, ctxlab_meter):
    meter = ctxlab_meter()
    seen = subprocess.check_output(PRINT, env=AT_IMPORT, text=True)
    assert "the-real-key" not in seen and meter.server.url in seen

def test_setting_the_key_first(ctxlab_meter, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")
    first, second = ctxlab_meter(), ctxlab_meter()
    assert os.environ["ANTHROPIC_API_KEY"] == second.server.key
    assert first.server.url in subprocess.check_output(PRINT, env=first.server.environment({}), text=True)

def test_nothing_is_left():
    assert os.environ["ANTHROPIC_API_KEY"] == "the-real-key" and subprocess.Popen.__init__ is START
    looked_up.clear()
    assert anthropic.Anthropic().messages.create(**REQUEST).content[0].text == "ok" and looked_up
"""
RERUNS = """
from _pytest.runner import runtestprotocol

def pytest_runtest_protocol(item, nextitem):
    if "ctxlab_meter" in item.fixturenames:
        runtestprotocol(item, log=False, nextitem=nextitem)
"""


def test_a_cost_test_leaves_nothing_behind_even_if_a_plugin_reruns_it(project, server):
    (project / "test_it.py").write_text(LEFT_BEHIND)
    (project / "conftest.py").write_text(RERUNS)
    said = run_pytest(project).stdout
    assert "3 passed" in said and len(server.requests) == 1, said


@pytest.mark.system
def test_workers_share_the_budget(project, server):
    options = ["-p", "xdist.plugin", "-n2", "--dist=each", "-k", "test_live"]
    result = run_pytest(project, *options, "--ctxlab-live", "--ctxlab-budget-usd=0.0018")
    assert "billing_error" in result.stdout and 0 < len(server.requests) * 0.00052 <= 0.0018
