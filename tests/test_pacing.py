"""The current time in a prompt, in a rehearsal that is over before the clock would change."""

import asyncio
import json
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta, timezone
from string import ascii_letters

import anthropic
import httpx2
import pytest
import time_machine
from loopback import ask

from ctxlab.sources.client import adapter_of
from ctxlab.sources.pacing import SAME_PROCESS_HEADER, Paced
from ctxlab.sources.simulated import Simulated
from ctxlab.sources.source import Ask
from ctxlab.testing import Meter

URL, HERE = "http://ctxlab.invalid/v1/messages", {SAME_PROCESS_HEADER: "true"}
LONG = "Work with care, and check each step before you take the next one. " * 75
CACHED = {"model": "claude-sonnet-5-6", "cache_control": {"type": "ephemeral"}}
NEPAL = timezone(timedelta(hours=5, minutes=45))
CLOCKS = {
    "seconds": lambda: f"{datetime.now():%Y-%m-%d %H:%M:%S}",
    "minutes": lambda: f"{datetime.now():%A %H:%M}",
    "another zone": lambda: datetime.now(NEPAL).isoformat(timespec="minutes"),
    "twelve hours": lambda: time.strftime("%I:%M %p"),
    "a file's name": lambda: time.strftime("%Y%m%d_%H%M%S"),
    "hyphens": lambda: time.strftime("%Y-%m-%d_%H-%M"),
    "French": lambda: time.strftime("%Hh%M"),
    "since 1970": lambda: str(int(time.time())),
}
PROGRAM = """
import json, os, time, urllib.request
messages = []
for turn in range(4):
    messages.append({"role": "user", "content": "Go on."})
    system = time.strftime("It is %H:%M:%S. ") + "Work with care. " * 300
    body = dict(model="claude-sonnet-5-6", max_tokens=99, system=system, messages=messages)
    data = json.dumps(body | {"cache_control": {"type": "ephemeral"}}).encode()
    reply = json.load(urllib.request.urlopen(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", data))
    messages.append({"role": "assistant", "content": reply["content"]})
"""


def converse(
    client,
    system=lambda: "",
    opening=lambda: "Begin.",
    later=lambda: "Go on.",
    turns=4,
    instructions=LONG,
    **more,
):
    """Whether each request read from the cache."""
    history, read = [], []
    for _ in range(turns):
        messages = [{"role": "user", "content": f"{opening()} {LONG}"}, *history]
        request = ask(system=f"It is {system()}. {instructions}", messages=messages, **CACHED | more)
        reply = client.messages.create(**request)
        history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": later()}]
        read.append(reply.usage.cache_read_input_tokens > 0)
    return read


@pytest.mark.parametrize("now", CLOCKS.values(), ids=CLOCKS)
def test_a_time_read_for_each_request_misses_on_each(now):
    with Meter(replies=list("abcd")) as meter:
        assert converse(meter.client, system=now) == [False] * 4
    with pytest.raises(AssertionError, match=r"(?s)Request 2 missed.*system\.0.*Misses: 3"):
        meter.check(min_hit_rate=0.01)
    assert not time_machine.escape_hatch.is_travelling()


@pytest.mark.parametrize("now", [CLOCKS["seconds"], CLOCKS["minutes"]], ids=["seconds", "minutes"])
def test_a_time_kept_for_a_conversation_misses_only_between_conversations(now):
    with Meter() as meter:
        for _ in range(3):
            assert converse(meter.client, system=now().__str__, later=now) == [False, True, True, True]


def test_a_time_read_once_is_shared_by_every_conversation():
    started = CLOCKS["minutes"]()
    with Meter() as meter:
        assert [converse(meter.client, started.__str__, turns=1) for _ in range(3)] == [[0], [1], [1]]


def test_one_turn_calls_and_a_first_message_that_is_written_anew_miss_too():
    with Meter() as meter:
        assert [converse(meter.client, CLOCKS["minutes"], turns=1) for _ in range(3)] == [[False]] * 3
    with Meter() as meter:
        assert converse(meter.client, opening=CLOCKS["minutes"]) == [False] * 4


def test_a_program_is_caught_too():
    with Meter() as meter:
        subprocess.run([sys.executable, "-S", "-c", PROGRAM], env=meter.server.environment({}), check=True)
    assert len(meter.answered) == 4 and meter.hit_rate == 0


def test_a_client_of_the_server_waits_for_the_minute_once():
    with Meter() as meter:
        client = anthropic.Anthropic(base_url=meter.server.url, api_key="any")
        with time_machine.travel(datetime(2027, 3, 1, 9, 41, 57)):
            assert converse(client, system=CLOCKS["minutes"]) == [False] * 4
            assert datetime.now() < datetime(2027, 3, 1, 9, 43)


def test_a_fixed_time_that_looks_current_turns_no_agent_red():
    with time_machine.travel(datetime(2027, 3, 1, 9, 0, 5)), Meter() as meter:
        read = [converse(meter.client, opens.__str__, turns=1) for opens in ["9:00", "8:30"] * 3]
    assert read == [[False]] * 2 + [[True]] * 4


class OtherProcess:
    """A client whose clock cannot be moved for it. Its waits are added up, and pass at once."""

    def __init__(self, traveller, **options):
        self.messages, self.waited = self, 0
        self._paced, self._traveller = Paced(Simulated(**options)), traveller

    def create(self, **request):
        content = json.dumps(request, default=lambda block: block.to_dict())
        steps = self._paced.answer(Ask(httpx2.Request("POST", URL, content=content), 0))
        try:
            while True:
                seconds = next(steps)
                self._traveller.shift(seconds)
                self.waited += seconds
        except StopIteration as done:
            return anthropic.types.Message.construct(**done.value.body)


@pytest.fixture
def other():
    with time_machine.travel(datetime(2027, 3, 1, 9, 0, 5, tzinfo=UTC), tick=False) as traveller:
        yield OtherProcess(traveller)


def test_times_in_the_users_data_cost_one_wait_at_most(other):
    for name in ("Ann", "Bob", "Cy"):
        converse(other, opening=f"{name} at {datetime.now(NEPAL):%H:%M}".__str__)
    assert 50 < other.waited < 60


def test_a_timetable_costs_one_wait_and_a_prompt_that_is_not_cached_none(other):
    other.create(**ask(system=f"It is {CLOCKS['minutes']()}. {LONG}"))
    assert other.waited < 1
    timetable = " ".join(f"The {stop} bus: 16:{minute:02}." for minute, stop in enumerate(ascii_letters))
    for _ in range(3):
        assert all(converse(other, system=timetable.__str__)[1:])
    assert 50 < other.waited < 60


@pytest.mark.parametrize(
    ("where", "zone", "instructions"),
    [
        ("system", "minutes", LONG),
        ("opening", "minutes", LONG),
        ("system", "another zone", "You do quite another job, so these are your own rules. " * 200),
    ],
    ids=["system", "opening", "another agent"],
)
def test_a_clock_is_caught_after_any_number_of_fixed_times_that_looked_current(
    other, where, zone, instructions
):
    for name in ("Ann", "Bob", "Cy", "Di"):
        fixed = f"{name} at {datetime.now(NEPAL):%H:%M}"
        assert converse(other, **{where: fixed.__str__})[1:] == [True] * 3
    assert other.waited < 120
    assert converse(other, **{where: CLOCKS[zone]}, instructions=instructions) == [False] * 4


def test_a_fixed_time_after_the_same_words_hides_no_clock(other):
    words = "In the morning it is"
    assert not any(converse(other, system=lambda: f"{words} 8:07. {words} {time.strftime('%H:%M')}"))


def test_each_agent_reads_its_clock_in_its_own_way(other):
    tools = [{"name": "look", "input_schema": {"type": "object"}}]
    assert converse(other, system=CLOCKS["minutes"]().__str__) == [False, True, True, True]
    assert converse(other, system=CLOCKS["minutes"], tools=tools) == [False] * 4
    assert converse(other, system=CLOCKS["minutes"]().__str__) == [False, True, True, True]


def test_a_wait_is_not_used_up_by_calls_that_have_no_second_turn(other):
    for _ in range(5):
        converse(other, system=CLOCKS["minutes"], turns=1)
    assert other.waited < 60
    assert converse(other, system=CLOCKS["minutes"])[2:] == [False] * 2
    assert converse(other, system=CLOCKS["minutes"]) == [False] * 4 and other.waited < 120


def test_a_name_before_the_time_or_tools_for_each_ticket_make_no_new_wait(other):
    for name in ascii_letters[:12]:
        tools = [{"name": name, "input_schema": {"type": "object"}}]
        said = f"{name} wrote at {CLOCKS['minutes']()}"
        assert all(converse(other, opening=said.__str__, tools=tools)[1:])
    assert other.waited < 60


def test_a_subagent_with_the_same_tools_is_tried_too():
    with Meter() as meter:
        assert converse(meter.client, system=CLOCKS["seconds"]().__str__) == [False, True, True, True]
        assert converse(meter.client, CLOCKS["seconds"], instructions=f"Research. {LONG}") == [False] * 4


def test_two_agents_that_each_read_the_clock_once_miss_once_each(other):
    for _ in range(2):
        started = CLOCKS["minutes"]()
        assert [converse(other, started.__str__, turns=1) for _ in range(3)] == [[False], [True], [True]]


def test_calls_that_share_a_reading_for_each_task_miss_once_a_task(other):
    for _ in range(5):
        now = CLOCKS["minutes"]()
        assert [converse(other, now.__str__, turns=1) for _ in range(2)] == [[False], [True]]
    assert other.waited < 60


def test_a_thread_that_read_the_clock_before_the_wait_hides_no_later_miss():
    with time_machine.travel(datetime(2027, 3, 1, 9, 41, 5)), Meter() as meter:
        paced, stale = adapter_of(meter.client).source, ask(system=f"It is 09:41. {LONG}", **CACHED)
        first = paced.answer(Ask(httpx2.Request("POST", URL, json=stale, headers=HERE), 0))
        while datetime.now().minute == 41:  # It is left waiting, as another thread's call would be.
            next(first)
        meter.client.messages.create(**stale)
        assert [converse(meter.client, CLOCKS["minutes"], turns=1) for _ in range(4)] == [[False]] * 4


def test_a_clock_that_is_read_for_each_user_message_is_kept_through_its_tool_calls():
    call = [{"type": "tool_use", "name": "look", "input": {}}]
    tools, messages, read = [{"name": "look", "input_schema": {"type": "object"}}], [], []
    with Meter(replies=[call, "Done."] * 3) as meter:
        for _ in range(3):
            system, content = f"It is {CLOCKS['minutes']()}. {LONG}", "Look."
            for _ in range(2):
                messages.append({"role": "user", "content": content})
                reply = meter.client.messages.create(
                    **ask(system=system, messages=messages, tools=tools, **CACHED)
                )
                messages.append({"role": "assistant", "content": reply.content})
                content = [{"type": "tool_result", "tool_use_id": getattr(reply.content[0], "id", "")}]
                read.append(reply.usage.cache_read_input_tokens > 0)
    assert read == [False, True] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_does_not_time_out_while_it_is_held(stream):
    with time_machine.travel(datetime(2027, 3, 1, 9, 41, 55)), Meter(replies=["Held."]) as meter:
        client = anthropic.Anthropic(base_url=meter.server.url, api_key="any", timeout=3, max_retries=0)
        reply = client.messages.create(**ask(system=f"It is 9:41. {LONG}", stream=stream, **CACHED))
        assert "Held." in str(list(reply)) and datetime.now().minute == 42


def test_the_clock_is_put_back_whatever_else_moves_it_and_stays_put():
    with Meter() as meter:
        with time_machine.travel(datetime(2001, 3, 1, 9, 41, 5), tick=False):
            assert converse(meter.client, system=CLOCKS["minutes"]) == [False] * 4
        assert not time_machine.escape_hatch.is_travelling()
    with time_machine.travel(stopped := datetime(2001, 3, 1, 9, 41, 58), tick=False):
        asyncio.run(meter.async_client.messages.create(**ask(f"Closed, at {CLOCKS['minutes']()}")))
        assert time.time() == stopped.timestamp()


@pytest.mark.parametrize("hour", [11, 23])
def test_a_time_is_caught_across_noon_and_midnight(hour):
    with time_machine.travel(datetime(2027, 3, 1, hour, 59, 5)), Meter() as meter:
        assert converse(meter.client, system=lambda: time.strftime("%Y-%m-%d %I:%M %p")) == [False] * 4
