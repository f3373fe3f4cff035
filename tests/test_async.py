"""`connect_async` keeps the promises of `connect`, and the SDK's tool runner works under both."""

import asyncio
import gc
import threading

import anthropic
import pytest
from loopback import Server, ask, message

import ctxlab
from ctxlab.paths import data_folder
from ctxlab.sources import wire
from ctxlab.sources.budget import BudgetExceeded
from ctxlab.sources.recorded import NotRecorded
from ctxlab.sources.recordings import Recordings
from ctxlab.sources.worst_case import worst_case

pytestmark = pytest.mark.anyio
DEAR = ask(max_tokens=2_000)  # A cent at most.


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def gate():
    """Holds the server back until it is set."""
    event = threading.Event()
    yield event
    event.set()


async def text(client, **request):
    return (await client.messages.create(**ask(**request))).content[0].text


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def test_sync_and_async_clients_replay_each_other(server):
    live, replay = server.connect_async(), ctxlab.connect_async()
    assert type(live) is anthropic.AsyncAnthropic
    assert await text(live) == ctxlab.connect().messages.create(**ask()).content[0].text == "reply 1"
    server.connect().messages.create(**ask("sync"))
    async with replay.messages.stream(**ask("sync")) as stream:
        assert await stream.get_final_text() == "reply 2"
    question = {"model": "claude-haiku-4-5", "messages": ask()["messages"]}
    assert await live.messages.count_tokens(**question) == await replay.messages.count_tokens(**question)
    with pytest.raises(NotRecorded):
        await text(replay, text="new")
    assert ctxlab.spent(live) == pytest.approx(0.00007)


async def test_a_hundred_tasks_fill_the_budget_and_never_pass_it(server):
    server.delay, server.answer = 0.02, lambda body, headers: message(output_tokens=2_000)
    client = server.connect_async(0.06)
    results = await asyncio.gather(
        *(text(client, max_tokens=2_000) for _ in range(100)), return_exceptions=True
    )
    assert sum(isinstance(result, BudgetExceeded) for result in results) == 95
    assert len(server.requests) == 5 and ctxlab.spent(client) == pytest.approx(5 * 0.01002)


async def test_a_hundred_tasks_wait_for_reservations_that_come_back(server):
    client = server.connect_async(0.12)
    server.delay = 0.02
    replies = await asyncio.gather(*(text(client, max_tokens=2_000) for _ in range(100)))
    assert len(set(replies)) == len(Recordings(data_folder() / "recordings").calls()) == 100
    assert 1 < server.most_in_flight <= 10


async def test_tasks_buy_one_request_once(server):
    server.delay, client = 0.05, server.connect_async(repeat=0)
    assert await asyncio.gather(*(text(client) for _ in range(16))) == ["reply 1"] * 16
    assert len(server.requests) == 1


async def test_a_cancelled_call_is_charged_only_if_it_was_sent(server, gate):
    server.answer = lambda body, headers: gate.wait(30) and message()
    client = server.connect_async(0.015)
    sent = asyncio.create_task(client.messages.create(**DEAR))
    await until(lambda: server.requests)
    waiting = asyncio.create_task(client.messages.create(**DEAR))
    await asyncio.sleep(0.05)
    for task in (waiting, sent):
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert len(server.requests) == 1 and ctxlab.spent(client) == pytest.approx(worst_case(DEAR))
    assert not list((data_folder() / "recordings").iterdir())


async def test_a_cancelled_call_gives_up_its_place_in_the_recording(server, gate):
    server.answer = lambda body, headers: gate.wait(30) and message()
    client = server.connect_async()
    task = asyncio.create_task(text(client))
    await until(lambda: server.requests)
    task.cancel()
    await asyncio.wait([task])
    gate.set()
    assert await text(client) == await text(ctxlab.connect_async()) == "ok"


async def test_a_stream_arrives_before_it_ends_and_is_then_recorded(server, gate):
    finished = []
    server.mid_stream = lambda: finished.append(gate.wait(30))
    client = server.connect_async()
    async with client.messages.stream(**ask()) as stream:
        assert (await anext(stream)).type == "message_start" and not finished
        gate.set()
        assert await stream.get_final_text() == await text(ctxlab.connect_async()) == "reply 1"
        assert ctxlab.spent(client) == pytest.approx(0.00007)


@pytest.mark.parametrize("ending", ["cancelled", "closed", "dropped", "broken"])
async def test_an_unfinished_stream_counts_at_its_worst_case_and_is_not_recorded(server, gate, ending):
    client = server.connect_async()
    if ending == "broken":
        server.script = ["drop"]
    else:
        server.mid_stream = lambda: gate.wait(30)
    stream = await client.messages.create(**DEAR, stream=True)
    if ending == "closed":
        await stream.close()
    elif ending == "dropped":
        del stream
        gc.collect()
    else:
        with pytest.raises(TimeoutError if ending == "cancelled" else anthropic.APIConnectionError):
            async with asyncio.timeout(0.05 if ending == "cancelled" else 30):
                async for _ in stream:
                    pass
    assert ctxlab.spent(client) == pytest.approx(worst_case(DEAR))
    assert not Recordings(data_folder() / "recordings").calls()


async def test_a_task_never_waits_for_its_own_open_stream(server):
    client = server.connect_async(0.015)
    async with client.messages.stream(**DEAR):
        with pytest.raises(BudgetExceeded):
            await client.messages.create(**DEAR)


async def test_streams_that_nobody_reads_yet_are_not_waited_for(server, monkeypatch):
    monkeypatch.setattr("ctxlab.sources.live.UNOPENED_SECONDS", 0.05)
    for client, opened in ((server.connect_async(0.05), 4), (server.connect_async(repeat=9), 8)):
        async with asyncio.timeout(60):
            calls = (client.messages.create(**DEAR, stream=True) for _ in range(8))
            results = await asyncio.gather(*calls, return_exceptions=True)
        refused = [each for each in results if isinstance(each, BudgetExceeded)]
        assert len(refused) == 8 - opened and all("Open streams" in str(each) for each in refused)
        for stream in set(results) - set(refused):
            assert [event.type async for event in stream][-1] == "message_stop"


async def test_a_slow_stream_that_is_being_read_is_waited_for(server, monkeypatch):
    monkeypatch.setattr("ctxlab.sources.live.UNOPENED_SECONDS", 0.5)
    server.mid_stream, client = lambda: threading.Event().wait(1), server.connect_async(0.015)

    async def read():
        async with client.messages.stream(**DEAR) as stream:
            return await stream.get_final_text()

    assert sorted(await asyncio.gather(read(), read())) == ["reply 1", "reply 2"]


async def test_a_server_that_is_down_costs_nothing():
    with Server() as stopped:
        client = stopped.connect_async().with_options(max_retries=0)
    with pytest.raises(anthropic.APIConnectionError):
        await text(client)
    assert ctxlab.spent(client) == 0


async def test_an_explicit_address_gets_nothing_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "secret-1")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "Authorization: Bearer secret-2\nX-Team: secret-3")
    await text(ctxlab.connect_async("live", budget_usd=1, base_url=server.url).with_options(timeout=5))
    assert "secret" not in repr(server.requests)


async def test_five_cold_calls_at_once_all_write_the_simulated_cache():
    client = ctxlab.connect_async("simulated")
    request = ask("word " * 20_000, cache_control={"type": "ephemeral"})
    replies = await asyncio.gather(*(client.messages.create(**request) for _ in range(5)))
    assert all(reply.usage.cache_creation_input_tokens > 20_000 for reply in replies)
    assert (await client.messages.create(**request)).usage.cache_read_input_tokens > 20_000


class Threads:
    """Calls a tool three times, then ends. It keeps threads, and can forget one."""

    def __init__(self, forget=None):
        self.turns, self.forget = {}, forget

    def __call__(self, body, headers):
        previous = body.get("thread", {}).get("previous_message_id")
        if previous and previous == self.forget:
            error = wire.error_body(404, "No such thread.")
            error["error"]["details"] = {"error_code": "thread_not_found"}
            return 404, error
        turn = self.turns.get(previous, 0) + sum(sent["role"] == "assistant" for sent in body["messages"])
        call = {"type": "tool_use", "id": f"toolu_{turn}", "name": "look", "input": {}}
        reply = message("done") if turn == 3 else message(content=[call], stop_reason="tool_use")
        self.turns[name := f"msg_{len(self.turns)}"] = turn + 1
        return reply | {"id": name, "model": body["model"]}


async def run_tools(client, model="claude-sonnet-5-6", found="found", **options):
    def look() -> str:
        """Look something up."""
        return found

    async def look_async() -> str:
        """Look something up."""
        return found

    if isinstance(client, anthropic.Anthropic):
        tools = [anthropic.beta_tool(look)]
        last = client.beta.messages.tool_runner(**ask(model=model), tools=tools, **options).until_done()
    else:
        tools = [anthropic.beta_async_tool(look_async, name="look")]
        last = await client.beta.messages.tool_runner(**ask(model=model), tools=tools, **options).until_done()
    return last.content[-1].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("connect", [ctxlab.connect, ctxlab.connect_async])
async def test_the_tool_runner_keeps_its_thread_within_a_small_budget(server, connect, stream):
    server.answer = Threads()
    live = connect("live", budget_usd=0.02, base_url=server.url)
    assert await run_tools(live, stream=stream) == await run_tools(connect(), stream=stream) == "done"
    assert [body["thread"]["type"] for _, _, body in server.requests] == ["create", *["continue"] * 3]
    assert "simulated" in await run_tools(connect("simulated"), stream=stream)


async def test_what_a_thread_holds_is_reserved_for(server):
    """Each result is 30,000 bytes, or $0.13 at the dearest rate: two fit the budget, and three do not."""
    server.answer = Threads()
    with pytest.raises(BudgetExceeded):
        await run_tools(server.connect(0.3), found="x" * 30_000)
    assert len(server.requests) == 3


async def test_a_thread_that_the_server_lost_replays_the_same_way(server):
    server.answer = Threads(forget="msg_1")
    assert await run_tools(server.connect()) == await run_tools(ctxlab.connect()) == "done"
    assert [body["thread"]["type"] for _, _, body in server.requests].count("create") == 2


async def test_a_local_model_is_sent_the_whole_history_and_no_thread(server):
    server.answer = Threads()
    for client in (server.connect(0), ctxlab.connect()):
        assert await run_tools(client, "smollm2-360m") == "done"
    assert [len(body["messages"]) for _, _, body in server.requests] == [1, 3, 5, 7]
