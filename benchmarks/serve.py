"""What `ctxlab serve` adds to a bare loopback server: `python benchmarks/serve.py`.

Targets: under 10 ms added to a warm 100,000-token request, and 64 concurrent streams with none lost.
The bare server is the same library, and only reads the body and sends a fixed reply.
The target is checked on text that has been counted before. The tokenizer's time for new text comes on top,
and the third line shows it.
"""

import asyncio
import json
import statistics
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import httpx2
import uvicorn
from request import TOKENS, body
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

import ctxlab
from ctxlab.commands.serve import TrafficLog
from ctxlab.sources import wire
from ctxlab.sources.client import adapter_of
from ctxlab.sources.server import Server, listen
from ctxlab.sources.traffic import Watched

TARGET_MS, RUNS, STREAMS, SECONDS_AN_EVENT = 10, 21, 64, 0.1
TEXT = "The whole reply."
REPLY = {
    "id": "msg_fixed",
    "model": "claude-haiku-5-5",
    "content": [{"type": "text", "text": TEXT}],
    "usage": {"input_tokens": 10, "output_tokens": 5},
}


async def bare(scope: Any, receive: Any, send: Any) -> None:
    async def slowly() -> AsyncIterator[bytes]:
        for event in wire.events_of(REPLY):
            await asyncio.sleep(SECONDS_AN_EVENT)
            yield wire.encode_event(event)

    sent = await Request(scope, receive).body()
    response: Response = JSONResponse(REPLY)
    if sent.startswith(b'{"stream"'):
        response = StreamingResponse(slowly(), media_type="text/event-stream")
    await response(scope, receive, send)


@contextmanager
def bare_server() -> Iterator[str]:
    server = uvicorn.Server(uvicorn.Config(bare, lifespan="off", log_config=None, timeout_keep_alive=120))
    listener = listen(0)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    server.should_exit = True
    thread.join()


@contextmanager
def ctxlab_server(source: str, **options: Any) -> Iterator[Server]:
    """As the command builds it, with the log for the report."""
    client = ctxlab.connect_async(source, **options)
    with TemporaryFile() as file, Server(client, Watched(adapter_of(client), TrafficLog(file).add)) as server:
        yield server


def added_ms(bare_url: str, own: Server, turns: int, new_text: bool = False) -> float:
    """Each request adds a turn to the one before, and goes to both servers."""
    connections = [HTTPConnection(url.removeprefix("http://")) for url in (bare_url, own.url)]
    elapsed: list[list[float]] = [[], []]
    processor: list[list[float]] = [[], []]
    for added in range(RUNS):
        sent = body(turns - RUNS // 2 + added, TOKENS // turns, new_text)
        for index, connection in enumerate(connections):
            start, processor_start = time.perf_counter(), time.process_time()
            connection.request("POST", wire.MESSAGES, sent, {"x-api-key": own.key})
            usage = json.load(connection.getresponse())["usage"]
            elapsed[index].append(1e3 * (time.perf_counter() - start))
            processor[index].append(1e3 * (time.process_time() - processor_start))
    bare_ms, own_ms = map(statistics.median, elapsed)
    bare_cpu, own_cpu = map(statistics.median, processor)
    print(
        f"About {turns} turns, {TOKENS // turns * new_text:,} tokens of new text: "
        f"bare {bare_ms:.1f} ms, ctxlab {own_ms:.1f} ms, "
        f"so {own_ms - bare_ms:.1f} ms added ({own_cpu - bare_cpu:.1f} of processor time); "
        f"the last read {usage['cache_read_input_tokens']:,} tokens"
    )
    return own_ms - bare_ms


async def streams_lost(name: str, url: str, key: str) -> int:
    async def is_whole(number: int) -> bool:
        request = {"stream": True, "model": REPLY["model"], "max_tokens": 50}
        request["messages"] = [{"role": "user", "content": f"Question {number}"}]
        async with http.stream("POST", wire.MESSAGES, json=request) as response:
            message = wire.assemble([json.loads(event.data) async for event in httpx2.EventSource(response)])
        return message is not None and message["content"] == REPLY["content"]

    async with httpx2.AsyncClient(
        base_url=url, headers={"x-api-key": key}, timeout=60, trust_env=False
    ) as http:
        start = time.perf_counter()
        results = await asyncio.gather(*map(is_whole, range(STREAMS)), return_exceptions=True)
    whole = results.count(True)
    print(f"{name}: {whole} of {STREAMS} concurrent streams whole, in {time.perf_counter() - start:.2f} s")
    return STREAMS - whole


def main() -> int:
    with bare_server() as bare_url, TemporaryDirectory() as folder:
        with ctxlab_server("simulated") as server:
            slowest = max(added_ms(bare_url, server, turns) for turns in (50, 100))
            added_ms(bare_url, server, 100, new_text=True)
        lost = asyncio.run(streams_lost("Bare", bare_url, "dummy"))
        with ctxlab_server("simulated", replies=[TEXT]) as server:
            lost += asyncio.run(streams_lost("Simulated", server.url, server.key))
        with ctxlab_server(
            "live", base_url=bare_url, api_key="dummy", budget_usd=1, recordings=folder
        ) as server:
            lost += asyncio.run(
                streams_lost("Live, from the bare server, and recorded", server.url, server.key)
            )
    return int(slowest >= TARGET_MS or lost > 0)


if __name__ == "__main__":
    sys.exit(main())
