"""Reduce a test run's output to its failures, its last lines and the path of the full log.

The hook pipes a test command into this file, run as a script. It takes no arguments, runs nothing and
writes only a new log, so permission to run it is permission to do nothing else. It never sees the tests'
exit status: it exits with 0, and the shell's `pipefail` passes theirs on.
"""

import codecs
import os
import select
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__:
    from ctxlab.agent.log_digest import MAX_CHARACTERS, Digest
else:  # A script run with -I -S can see neither the package nor its own folder.
    sys.path.append(os.path.dirname(__file__))  # noqa: PTH120  pathlib is slow to load.
    from log_digest import MAX_CHARACTERS, Digest

__all__ = ["MAX_CHARACTERS", "shorten"]


def shorten(log: str) -> str:
    """What the hook would show of this log, for use in an agent of your own."""
    digest = Digest()
    for start in range(0, len(log), 1 << 16):
        digest.feed(log[start : start + (1 << 16)])
    return digest.report()


def output_of_tests(descriptor: int) -> Iterator[bytes]:
    """Ends when the test command does, even if a server that it left running keeps the pipe open."""
    checked, running = time.monotonic(), True
    while running:
        if time.monotonic() > checked + 1:
            checked, running = time.monotonic(), tests_are_running()
        if select.select([descriptor], [], [], 1 if running else 0)[0]:
            if not (piece := os.read(descriptor, 1 << 20)):  # As much as a pipe can hold.
                return
            yield piece


def tests_are_running() -> bool:
    """The test command is the other child of the shell that started this script."""
    if "psutil" not in sys.modules:
        import site

        site.main()  # Put off by -S, so that the script starts quickly.
    try:
        import psutil

        others = [child for child in psutil.Process(os.getppid()).children() if child.pid != os.getpid()]
        return any(child.status() != psutil.STATUS_ZOMBIE for child in others)
    except Exception:  # In a sandbox that hides processes, wait for the end of the output.
        return True


class Log:
    """The full output, in a file only its owner can read. A full disk must not stop the tests."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        try:
            self.descriptor, path = tempfile.mkstemp(prefix="ctxlab-test-", suffix=".log")
            say(f"[ctxlab] Full log: {path}")  # Said first, so that a run that hangs can be followed.
        except OSError as error:
            say(f"[ctxlab] The full log cannot be saved: {error}")

    def write(self, piece: bytes) -> None:
        try:
            while piece and self.descriptor is not None:
                piece = piece[os.write(self.descriptor, piece) :]
        except OSError as error:
            self.descriptor = None
            say(f"[ctxlab] The full log is incomplete: {error}")


def say(text: str) -> None:
    sys.stdout.buffer.write(text.encode(errors="replace") + b"\n")
    sys.stdout.buffer.flush()


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    digest = Digest()
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    try:
        log = Log()
        for piece in output_of_tests(sys.stdin.fileno()):
            digest.feed(decoder.decode(piece))
            log.write(piece)
    except KeyboardInterrupt:  # After a timeout the last lines matter most: they name the test that hung.
        say(f"{digest.report()}\n[ctxlab] Stopped before the tests finished.")
        return 1
    say(digest.report())
    return 0


if __name__ == "__main__":
    sys.exit(main())
