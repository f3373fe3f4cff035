"""`ctxlab serve`."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from codecs import BOM_UTF8
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import anthropic

from ctxlab.sources.client import SOURCES, adapter_of, connect_async, spent
from ctxlab.sources.live import Live
from ctxlab.sources.pacing import Paced
from ctxlab.sources.server import Server
from ctxlab.sources.traffic import Answered, Watched
from ctxlab.views.text import dollars

MOST_LOGGED_BYTES = 200_000_000
CALLS_REMEMBERED = 1_000  # By a live server, which needs them to follow a server-side thread.
_STOPS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)
]


class TrafficLog:
    """The traffic for the report, on disk. Once the file is large, it takes only what the bill needs."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.requests = self.in_full = 0

    def add(self, each: Answered) -> None:
        response = {name: each.response.get(name) for name in ("id", "model", "usage")}
        # With no request it would pass for a second log, whose calls may repeat those of the first.
        request = json.dumps({"model": response["model"]}).encode()
        if self._file.tell() < MOST_LOGGED_BYTES:
            # In JSON a line break can only be white space.
            request, response = each.request.removeprefix(BOM_UTF8).replace(b"\n", b" "), each.response
            self.in_full += 1
        rest = json.dumps({"timestamp": each.at, "source": each.source, "response": response})
        self._file.writelines([b'{"request":', request, b",", rest[1:].encode(), b"\n"])
        self.requests += 1


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    options, command = _parser().parse_args(argv[:split]), argv[split + 1 :]
    if split < len(argv) and not command:
        raise ValueError("Name the program to run after --.")
    client = _connect(options)
    with TemporaryDirectory(prefix="ctxlab-") as folder:
        path = Path(folder, "serve", "traffic.jsonl")
        path.parent.mkdir()
        with path.open("wb") as file:
            log = TrafficLog(file)
            watched = Watched(adapter_of(client), log.add)
            handlers = {number: signal.getsignal(number) for number in _STOPS}
            try:
                needs_key = options.source != "simulated" or options.recordings is not None
                with Server(client, watched, options.port, needs_key) as server:
                    status = (
                        _run(command, server, options.source) if command else _wait(server, options.source)
                    )
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        report = [_report(path, log)]
    if watched.refusal:
        report.append(f"The first request that ctxlab refused: {watched.refusal}")
    if options.source == "live":
        report.append(f"Spent {dollars(spent(client))} of the {dollars(options.budget_usd)} budget.")
    elif options.source == "recorded":
        report.append("These replies were replayed, so nothing was spent.")
    # The program's own output may be going to a file or a pipe.
    print("", *report, sep="\n\n", file=sys.stderr if command else sys.stdout)
    return status


def _connect(options: argparse.Namespace) -> anthropic.AsyncAnthropic:
    if options.source == "live" and options.budget_usd is None:
        raise ValueError(
            "--source live needs --budget-usd, the most that it may spend (0 for a local model)."
        )
    if options.source != "live" and options.budget_usd is not None:
        raise ValueError(f"--budget-usd is for --source live. The source {options.source} spends nothing.")
    if options.source == "simulated" and options.base_url:
        raise ValueError("--base-url is for --source live or recorded. The simulator calls no server.")
    given: dict[str, Any] = {"replies" if options.source == "simulated" else "recordings": options.recordings}
    given["sizes"] = dict(options.size) or None
    client = connect_async(options.source, budget_usd=options.budget_usd, base_url=options.base_url, **given)
    if not client.auth_headers and not client.custom_auth:
        raise ValueError(
            "--source live needs ANTHROPIC_API_KEY, or --base-url for a server that takes no key."
        )
    adapter = adapter_of(client)
    if isinstance(adapter.source, Live):
        adapter.source.recordings.own_calls_kept = CALLS_REMEMBERED
    elif options.source == "simulated":
        adapter.source = Paced(adapter.source)
    return client


def _run(command: Sequence[str], server: Server, source: str) -> int:
    """The program's exit status, as a shell would give it."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []
    stops: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        stops.append(number)
        if child is None:
            early.append(number)
        elif not _came_from_the_keyboard(number):
            child.send_signal(number)

    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, pass_on)
    try:
        child = subprocess.Popen(command, env=server.environment(os.environ))
    except OSError as error:
        print(f"ctxlab serve: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    for number in early:
        child.send_signal(number)
    status = child.wait()
    for tenths in count():  # A call that the program gave up on is paid for, and a rerun can have its reply.
        if stops or source != "live" or not server.is_answering:
            break
        if tenths == 10:
            print("Waiting to record a reply that is paid for. Press Ctrl+C to give it up.", file=sys.stderr)
        time.sleep(0.1)
    return 128 - status if status < 0 else status


def _came_from_the_keyboard(number: int) -> bool:
    """The terminal has then sent it to the program too, and a second Ctrl+C often means "stop at once"."""
    if sys.platform == "win32":
        return number == signal.SIGINT
    with suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        return number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _wait(server: Server, source: str) -> int:
    stops: list[int] = []
    for number in _STOPS:
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: stops.append(number))
    print(f"export ANTHROPIC_BASE_URL={server.url}\nexport ANTHROPIC_API_KEY={server.key}", flush=True)
    print(f"Serving the {source} source. Press Ctrl+C to stop and see the report.", file=sys.stderr)
    while not stops:
        time.sleep(0.1)
    return 0


def _report(path: Path, log: TrafficLog) -> str:
    if not log.requests:
        return "No message was answered. Does the program take its address from ANTHROPIC_BASE_URL?"
    from ctxlab.audit.report import audit
    from ctxlab.audit.text import as_text

    text = as_text(audit(path))
    if log.in_full < log.requests:
        text += f"\n\nOnly the first {log.in_full:,} requests were kept whole. The bill is for them all."
    return text


def _size(written: str) -> tuple[str, int]:
    name, _, tokens = written.rpartition("=")
    if not tokens.isdecimal():
        raise argparse.ArgumentTypeError(f"write a size as application/pdf=12000, not {written!r}")
    return name or "*", int(tokens)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ctxlab serve",
        usage="%(prog)s [options] [-- COMMAND]",
        description="Answer Messages API requests on loopback, then report what they cost. With a COMMAND, "
        "run it with ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY set for this server, and end when it does.",
    )
    add = parser.add_argument
    add("--source", choices=SOURCES, default="simulated", help="where replies come from (default: simulated)")
    add("--port", type=int, default=0, metavar="N", help="default: any free port")
    add("--recordings", type=Path, metavar="DIR", help="the folder to rehearse, to replay or to record into")
    add("--budget-usd", type=float, metavar="X", help="the most that a live server may spend")
    add("--base-url", metavar="URL", help="where live calls go; no key from the environment is sent there")
    add(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="NAME=TOKENS",
        help="what the simulator should assume for a PDF, a URL or a server tool's result; repeatable",
    )
    return parser
