"""CPU time of each documented function and command, on an input and on ten times that input.

    python benchmarks/everything.py [WORD...]    # only the rows with one of these words in their names

The inputs are made from Python's standard library: its source is the text of every prompt, log, tool
and Skill. Each input has text of its own, so no count is remembered from another. Live calls
go to a loopback server that answers "ok", in this process, and no score is shown. Commands include starting
Python. It exits 1 if a ratio is over 12 where the larger input takes over 0.2 s.
"""

import contextlib
import gc
import io
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd

import ctxlab
from ctxlab.accounting.content import Json
from ctxlab.agent import catalogue, edits, loop, memory, output_filter, result_store, skills, tool_search
from ctxlab.agent.subagents import Agent, Tree
from ctxlab.audit.report import audit
from ctxlab.commands import copies
from ctxlab.experiments import rot, scoring, tool_costs
from ctxlab.testing import Meter

type Work = Callable[[], object]

MODEL = "claude-sonnet-5-6"
SETTINGS: Json = {"model": MODEL, "max_tokens": 100}
CLEAR = ctxlab.Policy(clear=ctxlab.ClearToolResults(trigger=8_000))
SOURCE = "".join(
    path.read_text(errors="replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
)
ROWS: list[tuple[str, int, str, Callable[[int], Work]]] = []
_serials, _used = count(), 0


def row(name: str, size: int, unit: str) -> Callable[[Callable[[int], Work]], None]:
    """Registers a function that prepares an input of some size, and returns the work to time."""
    return lambda prepare: ROWS.append((name, size, unit, prepare))


def text(characters: int) -> str:
    global _used
    start, _used = _used % (len(SOURCE) - characters), _used + characters
    return f"{next(_serials)} {SOURCE[start : start + characters]}."


def folder() -> Path:
    return Path(tempfile.mkdtemp(dir=Path.cwd()))


def saved(name: str, content: str) -> Path:
    (path := folder() / name).write_text(content, encoding="utf-8")
    return path


def asking(content: Any) -> Json:
    return SETTINGS | {"messages": [{"role": "user", "content": content}]}


def history(turns: int) -> list[Json]:
    messages: list[Json] = [{"role": "user", "content": text(200)}]
    for turn in range(turns):
        name = f"call_{next(_serials)}"
        call = {"type": "tool_use", "id": name, "name": "read", "input": {"path": f"lib/part_{turn:05}.py"}}
        found = {
            "type": "tool_result",
            "tool_use_id": name,
            "content": f"{text(300)} lib/part_{turn + 1:05}.py",
        }
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [found]}]
    return messages


def conversation(turns: int) -> list[Json]:
    fixed, messages = (
        SETTINGS | {"system": text(3_000), "cache_control": {"type": "ephemeral"}},
        history(turns),
    )
    return [fixed | {"messages": messages[: 2 * turn + 1]} for turn in range(turns)]


def conversations(number: int, turns: int) -> list[Json]:
    """Ten times the turns would be a hundred times the text, as each request repeats its history."""
    return [request for _ in range(number) for request in conversation(turns)]


def session(turns: int) -> str:
    """In Claude Code's format."""
    name, lines = f"s{next(_serials)}", []
    for index, message in enumerate(history(turns)):
        if message["role"] == "assistant":
            usage = {"input_tokens": 3, "output_tokens": 40, "cache_creation_input_tokens": 160}
            usage["cache_read_input_tokens"] = 5_000 + 80 * index
            message |= {
                "id": f"msg_{name}_{index}",
                "model": MODEL,
                "stop_reason": "tool_use",
                "usage": usage,
            }
        at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(1.78e9 + 5 * index))
        line = {"type": message["role"], "sessionId": name, "version": "2.1.123", "timestamp": at}
        links = {"uuid": f"{name}-{index}", "parentUuid": f"{name}-{index - 1}" if index else None}
        lines.append(json.dumps(line | links | {"message": message}) + "\n")
    return "".join(lines)


def one_session(turns: int) -> Path:
    return saved("log.jsonl", session(turns))


def many_files(files: int) -> Path:
    logs = folder()
    for number in range(files):
        (logs / f"{number}.jsonl").write_text(session(10))
    return logs


def few_shot_log(calls: int) -> Path:
    example = [{"role": "user", "content": text(300)}, {"role": "assistant", "content": "ok"}]
    requests = (SETTINGS | {"messages": example + asking(text(200))["messages"]} for _ in range(calls))
    lines = (
        {"timestamp": 1.78e9 + n, "request": each, "response": reply()} for n, each in enumerate(requests)
    )
    return saved("log.jsonl", "".join(json.dumps(line) + "\n" for line in lines))


def tools(number: int) -> list[Json]:
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    return [{"name": f"tool_{n}", "description": text(200), "input_schema": schema} for n in range(number)]


def reply() -> Json:
    message = {"id": f"msg_{next(_serials)}", "type": "message", "role": "assistant", "model": MODEL}
    content, usage = [{"type": "text", "text": "ok"}], {"input_tokens": 90, "output_tokens": 5}
    return message | {"content": content, "stop_reason": "end_turn", "usage": usage}


class _Ok(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply()).encode())


@cache
def address() -> str:
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Ok)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def live(recordings: Path | None = None) -> Any:
    place = recordings or folder()
    return ctxlab.connect("live", budget_usd=1e4, base_url=address(), api_key="dummy", recordings=place)


def questions(number: int) -> list[Json]:
    return [asking(text(200)) for _ in range(number)]


def send(client: Any, requests: list[Json]) -> None:
    for request in requests:
        client.messages.create(**request)


@cache
def recorded(calls: int) -> tuple[Path, list[Json]]:
    place, requests = folder(), questions(calls)
    send(live(place), requests)
    return place, requests


def scored(cases: int) -> pd.DataFrame:
    """Made up, and never shown: the statistics take as long whatever the outcomes are."""
    run = ctxlab.evaluate(live(), questions(1), {"a": dict}, lambda case, reply: True).iloc[0].to_dict()
    outcomes = ((n, arm, (n * 7 + ord(arm)) % 3 > 0) for n in range(cases) for arm in "ab")
    return pd.DataFrame(
        run | {"case": n, "arm": arm, "correct": right, "outcome": "correct" if right else "wrong"}
        for n, arm, right in outcomes
    )


def command(*arguments: object, given: str = "") -> Work:
    line = [sys.executable, "-m", "ctxlab", *map(str, arguments)]
    return partial(subprocess.run, line, input=given.encode(), capture_output=True, check=True)


def simple_rows() -> Iterator[tuple[str, int, str, Callable[[int], Work]]]:
    def trials(n: int) -> list[Any]:
        return [ctxlab.Trial(request, bool) for request in questions(n)]

    def turns(n: int) -> Any:
        return ctxlab.described(n, MODEL, output=50, result=200)

    def log(n: int) -> str:
        return "".join(f"test_a.py::test_{i} FAILED\nE   {text(60)!r}\n" for i in range(n))

    arms, policies = {"as it is": dict}, {"keep": ctxlab.Policy(), "clear": CLEAR}
    yield (
        "count_tokens: one text",
        20_000,
        "characters",
        lambda n: partial(ctxlab.count_tokens, asking(text(n))),
    )
    yield "count_tokens: a history", 50, "turns", lambda n: partial(ctxlab.count_tokens, conversation(n)[-1])
    yield "cost", 2_000, "responses", lambda n: partial(sum, map(ctxlab.cost, [reply() for _ in range(n)]))
    yield (
        "add_model",
        20,
        "models",
        lambda n: lambda: [ctxlab.add_model(f"m{i}", like=MODEL) for i in range(n)],
    )
    yield "why_miss", 30, "turns", lambda n: partial(ctxlab.why_miss, (c := conversation(n))[-2], c[-1])
    yield "best_markers", 3, "conversations", lambda n: partial(ctxlab.best_markers, conversations(n, 10))
    yield "described, run_session", 300, "turns", lambda n: lambda: ctxlab.run_session(turns(n), CLEAR)
    yield (
        "connect: simulated",
        30,
        "calls",
        lambda n: partial(send, ctxlab.connect("simulated"), questions(n)),
    )
    yield "connect: live", 30, "calls", lambda n: partial(send, live(), questions(n))
    yield "plan", 50, "trials", lambda n: partial(ctxlab.plan, ctxlab.connect(), trials(n))
    yield "sweep", 20, "trials", lambda n: partial(ctxlab.sweep, live(), trials(n))
    yield (
        "evaluate",
        20,
        "cases",
        lambda n: partial(ctxlab.evaluate, live(), questions(n), arms, lambda *_: True),
    )
    yield "accuracy", 500, "cases", lambda n: partial(ctxlab.accuracy, scored(n), "arm")
    yield "paired", 500, "cases", lambda n: partial(ctxlab.paired, scored(n), "arm", on="case", baseline="a")
    yield "compare", 500, "cases", lambda n: partial(ctxlab.compare, scored(n))
    yield "plot: a sweep", 500, "cases", lambda n: partial(ctxlab.plot, scored(n))
    yield "plot: a session", 200, "turns", lambda n: partial(ctxlab.plot, ctxlab.run_session(turns(n)))
    yield "score_value", 20_000, "characters", lambda n: partial(scoring.score_value, text(n), 41, [42])
    yield "audit: one session", 100, "turns", lambda n: partial(audit, one_session(n))
    yield "audit: many files", 10, "files", lambda n: partial(audit, many_files(n))
    yield "audit: calls that share an example", 50, "calls", lambda n: partial(audit, few_shot_log(n))
    yield "tradeoff", 100, "turns", lambda n: partial(ctxlab.tradeoff, one_session(n), policies)
    yield "losses", 100, "turns", lambda n: partial(ctxlab.losses, one_session(n), CLEAR)
    probe = partial(ctxlab.probe, model=MODEL, plan_only=True)
    yield "probe: its plan", 2, "files", lambda n: partial(probe, ctxlab.connect(), many_files(n), policies)
    yield "edits.edit", 200, "turns", lambda n: partial(edits.edit, history(n), CLEAR)
    yield "output_filter.shorten", 500, "failures", lambda n: partial(output_filter.shorten, log(n))
    yield "ctxlab audit", 10, "files", lambda n: command("audit", many_files(n))
    yield "ctxlab audit --totals", 10, "files", lambda n: command("audit", "--totals", many_files(n))
    yield "ctxlab verify", 30, "calls", lambda n: _allowed_to_differ(command("verify", recorded(n)[0]))


def _allowed_to_differ(verify: Work) -> Work:
    """The loopback server's counts are not Claude's."""
    return partial(verify, check=False)  # type: ignore[call-arg]


ROWS += simple_rows()


@row("connect: recorded", 100, "calls")
def _(calls: int) -> Work:
    place, requests = recorded(calls)
    return lambda: send(ctxlab.connect(recordings=place), requests)


@row("rehearsal: one-turn calls, edited", 30, "calls")
def _(calls: int) -> Work:
    place, requests = recorded(calls)
    edited = [request | {"system": "Be brief."} for request in requests]
    for request in edited:
        ctxlab.count_tokens(request)  # Counting has its own rows, and would hide the search.
    return lambda: send(ctxlab.connect("simulated", replies=place), edited)


@row("Meter: its figures and explain", 20, "conversations")
def _(number: int) -> Work:
    """One agent, whose prompt changes for each conversation, so that there are misses to explain."""
    meter, system = Meter(), text(3_000)
    runs = [[request | {"system": f"{n} {system}"} for request in conversation(2)] for n in range(number)]
    with ThreadPoolExecutor(20) as pool:  # The simulator takes 0.1 s over a cold request.
        list(pool.map(partial(send, meter.client), runs))
    return lambda: (str(meter), meter.explain())


@row("loop.run, Tree", 10, "runs")
def _(runs: int) -> Work:
    replies: Any = [[{"type": "tool_use", "name": "read"}], "Done."]
    agent = Agent("reader", "Reads.", "Read.", [loop.text_tool("read", "Read.", partial(text, 200))])
    tree = Tree(
        ctxlab.connect("simulated", replies=replies).messages.create, SETTINGS, [agent], budget_usd=1e4
    )
    return lambda: [tree.run("reader", "Go.") for _ in range(runs)]


@row("memory_tool", 30, "files")
def _(files: int) -> Work:
    tool = memory.memory_tool(folder())
    made = [{"command": "create", "path": f"/memories/{n}.txt", "file_text": text(500)} for n in range(files)]
    return lambda: [tool.call(each) for each in [*made, {"command": "view", "path": "/memories"}]]


@row("load_catalogue, sizes", 30, "tools")
def _(number: int) -> Work:
    path = saved("tools.json", json.dumps(tools(number)))
    return lambda: tool_costs.sizes(catalogue.load_catalogue(path), MODEL)


@row("ToolIndex: build and search", 300, "tools")
def _(number: int) -> Work:
    made = tools(number)
    return lambda: ((index := tool_search.ToolIndex(made)).bm25("open a file"), index.regex("socket|pipe"))


@row("read_skills, levels, problems", 10, "Skills")
def _(number: int) -> Work:
    library = folder()
    for name in (f"skill-{n}" for n in range(number)):
        (library / name).mkdir()
        head = f"---\nname: {name}\ndescription: {json.dumps(text(200))}\n---\n"
        (library / name / "SKILL.md").write_text(head + text(1_000), encoding="utf-8")
    return lambda: (skills.levels(read := skills.read_skills(library), MODEL), skills.problems(read, MODEL))


@row("ResultStore: add and search", 100_000, "characters")
def _(characters: int) -> Work:
    store, result = result_store.ResultStore(), text(characters)
    return lambda: (store.add(result), store.search(result_id=1, query="import"))


@row("ctxlab lab: updating the copies", 12, "lessons")
def _(number: int) -> Work:
    books = [saved(f"{n}.ipynb", notebook(f"# {text(20_000)!r}", 1)) for n in range(number)]
    return lambda: list(copies.update(folder(), books))


@row("ctxlab run", 5, "cells")
def _(cells: int) -> Work:
    return command("run", saved("mine.ipynb", notebook("1 + 1", cells)), "--out", folder())


@row("ctxlab serve", 20, "calls")
def _(calls: int) -> Work:
    program = (
        "import os, sys, urllib.request as u\n"
        "for line in sys.stdin: u.urlopen(os.environ['ANTHROPIC_BASE_URL'] + '/v1/messages', line.encode())"
    )
    return command(
        "serve", "--", sys.executable, "-c", program, given="\n".join(map(json.dumps, questions(calls)))
    )


@row("ctxlab hook", 1_000, "characters")
def _(characters: int) -> Work:
    event = {"tool_name": "Bash", "tool_input": {"command": "pytest" + " a.py" * (characters // 5)}}
    return command("hook", given=json.dumps(event))


def notebook(source: str, cells: int) -> str:
    made = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for _ in range(cells)])
    return str(nbformat.writes(made))


def lesson_02_plan(preset: str) -> None:
    """With the making of its documents."""
    tasks, difficulty, _ = rot.design_for(MODEL)

    def padded(length: int, case: rot.Case) -> Json:
        notes = {"type": "text", "text": f"Notes:\n{rot.notes(case, MODEL, length)}\n\n"}
        content = [notes | {"cache_control": {"type": "ephemeral"}}, {"type": "text", "text": case.question}]
        return rot.settings_for(MODEL) | {"messages": asking(content)["messages"]}

    arms = {length: partial(padded, length) for length in rot.lengths_for(MODEL, preset)[1:]}
    ctxlab.evaluate(ctxlab.connect(), rot.cases(tasks, **difficulty), arms, rot.score, plan_only=True)


def cpu_seconds(work: Work) -> float:
    def clock() -> float:
        return time.process_time() + os.times().children_user + os.times().children_system

    # What earlier rows left would make each full collection slower, and only the large input has one.
    gc.collect()
    gc.freeze()
    began = clock()
    work()
    return clock() - began


def main(words: list[str]) -> int:
    def wanted(name: str) -> bool:
        return not words or any(word in name for word in words)

    table, missed = sys.stdout, False
    print("| What | Input | CPU ms | Ten times the input | Ratio |\n|---|---|--:|--:|--:|")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        for name, size, unit, prepare in (each for each in ROWS if wanted(each[0])):
            if not name.startswith("ctxlab "):
                prepare(max(size // 10, 2))()  # Imports and tables that load on first use.
            small, large = (cpu_seconds(prepare(n)) for n in (size, 10 * size))
            missed |= (is_over := large > max(12 * small, 0.2))
            ratio = f"**{large / small:.1f}**" if is_over else f"{large / small:.1f}"
            times = f"{1e3 * small:,.0f} | {1e3 * large:,.0f}"
            print(f"| `{name}` | {size:,} {unit} | {times} | {ratio} |", file=table, flush=True)
    for preset in ("quick", "full"):
        if wanted(f"lesson 02, {preset}"):
            took = cpu_seconds(partial(lesson_02_plan, preset))
            print(f"| The plan of lesson 02 on Claude | {preset} | {1e3 * took:,.0f} | | |", flush=True)
    return int(missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["CTXLAB_HOME"] = scratch
        sys.exit(main(sys.argv[1:]))
