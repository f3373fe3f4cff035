"""Time the audit: totals beside ccusage, a whole report beside totals, and how it grows with its input.

    npm install --prefix SCRATCH ccusage@20.0.24
    python benchmarks/audit.py LOGS --ccusage SCRATCH/node_modules/.bin/ccusage --fleet TEAM_LOGS
    python benchmarks/audit.py --fleet LOGS_WITH_TEXT

The logs are only read. Both programs run on a temporary copy, with a temporary home. Needs Linux.
"""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median

from ctxlab.accounting.content import Json
from ctxlab.accounting.usage import Usage
from ctxlab.audit.levers import Change
from ctxlab.audit.replay import Replay
from ctxlab.audit.report import audit
from ctxlab.audit.text import as_text
from ctxlab.audit.threads import load_profile

AUDIT = [sys.executable, "-c", "import sys, ctxlab.cli; sys.exit(ctxlab.cli.main())", "audit", "--json"]
MODEL = "claude-opus-4-7"
ID_START = re.compile(rb'"(?:msg_|req_|sessionId": ?")')


def multiply(logs: Path, files: list[Path], copies: int, target: Path) -> None:
    """Each copy gets ids of its own, or both programs would rightly count it as a repeat."""
    for file in files:
        data = ID_START.sub(rb"\g<0>@COPY@", file.read_bytes())
        for copy in range(copies):
            path = target / "projects" / str(copy) / file.relative_to(logs)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.replace(b"@COPY@", b"%dx" % copy))


def timed(command: list[str], environment: dict[str, str]) -> tuple[float, float, Json]:
    """Wall seconds, CPU seconds and the printed JSON."""
    before = os.times()
    output = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    _, _, user, system, wall = (b - a for a, b in zip(before, os.times(), strict=True))
    return wall, user + system, json.loads(output)


def peak_megabytes(command: list[str], environment: dict[str, str]) -> float:
    """The peak resident sizes of a process and all its workers, added up. Shared pages count each time."""
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peaks, family = {}, {str(process.pid)}
    while process.poll() is None:
        for pid in list(family):
            with suppress(OSError, IndexError):  # It has just ended.
                peaks[pid] = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
                for children in Path(f"/proc/{pid}/task").glob("*/children"):
                    family.update(children.read_text().split())
        time.sleep(0.005)
    return sum(peaks.values()) / 1e3


def compare(commands: dict[str, list[str]], environment: dict[str, str], runs: int) -> float:
    """Print the medians of runs taken in turn, check that the totals agree, and return ctxlab's time."""
    rounds = [{name: timed(line, environment) for name, line in commands.items()} for _ in range(runs)]
    wall = {name: median(each[name][0] for each in rounds) for name in commands}
    for name, command in commands.items():
        cpu, memory = median(each[name][1] for each in rounds), peak_megabytes(command, environment)
        print(f"  {name:<8}{wall[name]:6.2f} s wall {cpu:6.2f} s CPU {memory:6.0f} MB")
    if "ccusage" in commands:
        ours, theirs = rounds[0]["ctxlab"][2]["total"], rounds[0]["ccusage"][2]["totals"]
        tokens = sum(
            ours[key] for key in ("input", "cache_write_5m", "cache_write_1h", "cache_read", "output")
        )
        if tokens != theirs["totalTokens"] or not math.isclose(
            ours["usd"], theirs["totalCost"], rel_tol=1e-6
        ):
            sys.exit(f"The totals differ: {ours} against {theirs}")
        print(f"  ctxlab / ccusage: {wall['ctxlab'] / wall['ccusage']:.2f} of the time, with equal totals")
    return wall["ctxlab"]


def slowest_repricing() -> float:
    """Milliseconds for the lesson's sliders, with every lever on."""
    replay, times = Replay(load_profile("long-session-1h-cache").threads), []
    for trigger in (100_000, 150_000, 300_000):
        start = time.perf_counter()
        replay.outcome(Change(read_cap=1_000, compact=trigger, ttl="5m", model="claude-sonnet-5-6"))
        times.append(time.perf_counter() - start)
    return max(times) * 1e3


def session(requests: int, work: Callable[[int], tuple[Json, str]], name: str = "s") -> str:
    """One made-up session, compacted after every 100 steps. `work` gives each step's input and result."""
    lines = []
    for number in range(requests):
        step, (given, text) = number % 100, work(number)
        call = {"type": "tool_use", "id": f"t{number}", "name": "Read", "input": given}
        cached = 20_000 + 1_500 * (step - 1) if step else 15_000
        usage = Usage(0, 20_000 + 1_500 * step - cached, 0, cached, 100).to_api()
        reply = {"id": f"{name}-{number}", "model": MODEL, "usage": usage, "content": [call]}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": text}
        records = [
            {"type": "assistant", "message": reply},
            {"type": "user", "message": {"content": [result]}},
        ]
        records += [{"type": "system", "subtype": "compact_boundary"}] * (step == 99)
        lines += [record | {"sessionId": name, "timestamp": 1.78e9 + 10 * number} for record in records]
    return "".join(json.dumps(line | {"uuid": f"{name}-{n}"}) + "\n" for n, line in enumerate(lines))


def write_session(path: Path, requests: int, work: Callable[[int], tuple[Json, str]]) -> None:
    path.write_text(session(requests, work))


def lookup(step: int) -> tuple[Json, str]:
    return {"order": f"ORD-{step - 3:05}"}, f"ORD-{step:05} came late. " + "It was packed. " * 250


def working_through_a_list(requests: int) -> str:
    """The first result lists an id for each later call."""
    ids = [uuid.uuid5(uuid.NAMESPACE_URL, str(step)) for step in range(requests)]
    listed = ",".join(map(str, ids))
    return session(requests, lambda step: ({"id": str(ids[step])}, "Done." if step else listed))


def short_sessions(requests: int) -> list[str]:
    return [session(5, lookup, f"s{number}") for number in range(requests // 5)]


def one_turn_calls(requests: int) -> str:
    """They share their tools and a few-shot example."""
    tools = [{"name": f"tool_{number}", "input_schema": {"type": "object"}} for number in range(10)]
    example = [{"role": "user", "content": "Great film"}, {"role": "assistant", "content": "positive"}]
    lines = []
    for number in range(requests):
        messages = [*example, {"role": "user", "content": f"Review {number}"}]
        request = {"model": MODEL, "max_tokens": 9, "tools": tools, "messages": messages}
        response = {"id": f"m{number}", "model": MODEL, "usage": Usage(900, output=5).to_api()}
        lines.append(json.dumps({"timestamp": 1.78e9 + number, "request": request, "response": response}))
    return "\n".join(lines)


# The text of each file, for a number of requests.
SHAPES: dict[str, Callable[[int], list[str]]] = {
    "one long session": lambda requests: [session(requests, lookup)],
    "a session resumed twice": lambda requests: [session(requests * n // 3, lookup) for n in (1, 2, 3)],
    "many sessions in a file": lambda requests: ["".join(short_sessions(requests))],
    "one huge result": lambda requests: [working_through_a_list(requests)],
    "many files": short_sessions,
    "one-turn API calls": lambda requests: [one_turn_calls(requests)],
}


def growth(few: int) -> None:
    """In one process and after a first run, since starting Python would flatter the ratio.

    The small log is timed five times before the large one and five after, since a machine's speed drifts.
    """
    print(f"CPU time of the report on {10 * few:,} requests, and against {few:,}:")
    for shape, files in SHAPES.items():
        _, *seconds = (report_seconds(files, n) for n in (30, *[few] * 5, 10 * few, *[few] * 5))
        large = seconds.pop(5)
        print(f"  {shape:<26}{large:6.1f} s {large / fmean(seconds):6.1f} times")


def report_seconds(files: Callable[[int], list[str]], requests: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        for number, text in enumerate(files(requests)):
            Path(scratch, f"{number}.jsonl").write_text(text)
        start = time.process_time()
        report = audit(scratch)
        as_text(report)
        seconds = time.process_time() - start
    if report["total"]["requests"] != requests or not report["replay"]["options"]:
        sys.exit(f"{requests:,} requests were not explained and replayed.")
    return seconds


def whole_report(folder: Path, runs: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        home, command = own_home(scratch), [*AUDIT, str(folder)]
        rounds = [(timed(command, home)[0], timed([*command, "--totals"], home)[0]) for _ in range(runs)]
        whole, adding = map(median, zip(*rounds, strict=True))
        print(f"The whole audit takes {whole:.1f} s, {whole / adding:.1f} times as long as --totals.")
        command += ["--html", f"{scratch}/page.html"]
        (wall, cpu, report), memory = timed(command, home), peak_megabytes(command, home)
        print(
            f"The report and page on {report['total']['requests']:,} requests in {len(report['by_session'])} "
            f"sessions: {wall:.1f} s wall, {cpu:.1f} s CPU, {memory:.0f} MB."
        )


def own_home(scratch: str) -> dict[str, str]:
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    return kept | {"HOME": scratch, "CLAUDE_CONFIG_DIR": scratch}


def totals(logs: Path, ccusage: str | None, wanted_megabytes: int, runs: int) -> None:
    files = sorted(logs.rglob("*.jsonl"))
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    if not megabytes:
        sys.exit(f"{logs} holds no .jsonl logs")
    if not ccusage:
        print("ccusage was not found, so ctxlab runs alone.")
    tenth, seconds = math.ceil(wanted_megabytes / megabytes / 10), []
    for copies in (tenth, 10 * tenth):
        with tempfile.TemporaryDirectory() as scratch:
            multiply(logs, files, copies, Path(scratch))
            commands = {"ctxlab": [*AUDIT, "--totals", f"{scratch}/projects"]}
            if ccusage:
                commands["ccusage"] = [ccusage, "claude", "daily", "--offline", "--json"]
            print(f"{copies * megabytes:,.0f} MB")
            seconds.append(compare(commands, own_home(scratch), runs))
    print(f"Ten times the logs take {seconds[1] / seconds[0]:.1f} times as long.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", type=Path, nargs="?", help="a folder of logs to multiply, for totals")
    parser.add_argument("--ccusage", default=shutil.which("ccusage"), help="its executable")
    parser.add_argument("--fleet", type=Path, help="a team's logs, for the whole report")
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--requests", type=int, default=2_000, help="the smaller size of each shape of log")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    if options.logs:
        totals(options.logs, options.ccusage, options.megabytes, options.runs)
    print(f"Re-pricing 284 requests takes at most {slowest_repricing():.0f} ms.")
    growth(options.requests)
    if options.fleet:
        whole_report(options.fleet, options.runs)


if __name__ == "__main__":
    main()
