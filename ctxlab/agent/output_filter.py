"""Reduce a test run's output to its failures, its last lines and the path of the full log.

The hook pipes a test command into this file, run as a script. It takes no arguments, runs nothing and
writes only a new log, so permission to run it is permission to do nothing else. It never sees the tests'
exit status: it exits with 0, and the shell's `pipefail` passes theirs on.
"""

import codecs
import os
import re
import select
import signal
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

MAX_CHARACTERS = 9_500  # Claude Code cuts a failed command's output at about 10,000.
GAP_CHARACTERS = 32  # Room for one "[lines ... omitted]".
NARROW, WIDE = 400, 4_000  # A long line is shown narrow, and wide if there is room.
LABEL = 40  # Room for what starts a line that is compared, such as "Expected:".
RECENT_LINES, LAST_LINES = 200, 20
MAX_RANK = 400  # Lines are shown in order of rank, lowest first. Past this there is never room.


def starting(pattern: str) -> re.Pattern[str]:
    """Lines are searched with a newline in front, which is several times faster than `^`."""
    return re.compile(rf"\n(?:{pattern})")


# Colours and cursor moves, the reset that `tput` prints, and the hidden half of a link.
ESCAPE = re.compile(r"\x1b(?:\[[0-9;:?]{0,40}[A-Za-z]|\(B|\][^\a\x1b\n]{0,2000}(?:\a|\x1b\\))")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
# A passing test, or the next part of the runner's report.
MOVING_ON = starting(
    r" *(?:[✓✔√] |ok +\S|PASS(?:ED)?\b|--- PASS|=== RUN|# Subtest)"
    r"|[^\s>]+::.* PASSED|\[gw\d.* PASSED|===+ \w"
)


class Sign(NamedTuple):
    """Each sign is counted apart, so that a thousand logged ERRORs cannot crowd out one assertion."""

    pattern: re.Pattern[str]
    rank: int
    reach: int  # How many of the following lines may belong to it.

    @property
    def has_details(self) -> bool:
        return self.reach > 3


FAILURE = starting(
    r"_+ (?!_ ).{1,300} _+(?=\n|$)"  # pytest
    r"| {0,16}(?:● (?!Console)|✖ |not ok |\d+\) |FAIL .{1,300} > )"  # Jest, node, Mocha, Vitest
    r"| {0,16}--- FAIL|panic: |fatal error: |WARNING: DATA RACE"  # go
)
SUMMARY = starting(
    r"(?:=+ )?\d+ (?:passed|failed|errors?)\b| {0,8}(?:Tests:? +\d|\d+ (?:passing|failing)\b)"
    r"|[#\u2139] (?:pass|fail) \d"
)
SIGNS = (
    Sign(FAILURE, 0, 5_000),
    Sign(re.compile(r"Fatal Python error|Timeout \(\d+:\d\d"), 0, 5_000),  # These interrupt a line.
    Sign(SUMMARY, 0, 0),
    Sign(starting(r"E   |INTERNALERROR>|\S{1,200}\.go:\d+:\d+: | {0,12}AssertionError"), 1, 200),
    Sign(starting(r" {0,8}(?:FAIL(?:ED)?\b|ERROR \S{1,200}\.py|✕ )"), 10, 2),
    # From here on, passing runs print such lines too. `go test -v` gives a reason far from its FAIL line.
    Sign(starting(r" {4,16}\w{1,100}_test\.go:\d+: "), 30, 40),
    Sign(starting(r"Traceback \(|#? {0,8}[\w.]{0,80}(?:Error|Exception)(?::| \[)"), 40, 60),
    Sign(re.compile(r"FAIL|ERROR|[Ee]rror:"), 100, 3),
)

# What a line in a passage is, and what that adds to its rank. The first match decides.
FRAME = r'(?:#? *at | *File "| *\u276f |\s*\S{1,300}:\d+(?::|$| \+0x)|.{1,300} \(\S{1,300}:\d+:\d+\)$)'
LIBRARY = r"(?:(?:site|dist)-packages|node_modules|node:|lib/python|<frozen|\(<anonymous>|/go/src/|/pkg/mod/)"
DETAILS = (
    (starting(r"(?:E  )?\s*[-+?][^-+]"), 1),  # The lines of a diff that differ.
    (starting(r"E   | *(?i:expected|received|actual|got|want|error)\b[\w ]{0,20}:"), 1),
    (starting(r"#? *[\w.]{0,80}(?:Error|Exception)\b"), 1),
    (starting(rf"(?={FRAME}).*{LIBRARY}"), 200),
    (starting(FRAME), 2),  # The user's own.
    (starting(r" *> "), 4),  # The statement that failed.
    (starting(""), 12),
)


def clip(line: str, width: int) -> str:
    return line if len(line) <= width else f"{line[: width - 105]} ... {line[-100:]}"


def shared_start(first: str, second: str) -> int:
    """How far two long lines agree after their labels, if their difference would be clipped away. Else 0."""
    if (length := min(len(first), len(second))) <= NARROW or first[LABEL:] == second[LABEL:]:
        return 0
    same = next((n for n in range(LABEL, length) if first[n] != second[n]), length)
    return same if same > NARROW / 2 else 0


def skip_to(place: int, line: str) -> str:
    return clip(f"{line[:LABEL]} ... {line[place - 100 :]}", WIDE)


def indent(line: str) -> int:
    return len(line) - len(line.lstrip())


class Passage:
    """The lines that follow a sign. The more of one kind it has had, the later the next is shown."""

    def __init__(self, sign: Sign, rank: int, number: int, line: str) -> None:
        self.sign, self.rank, self.last, self.indent = sign, rank, number + sign.reach, indent(line)
        self.seen: Counter[re.Pattern[str]] = Counter()

    def rank_of(self, line: str) -> int:
        kind, extra = next((kind, extra) for kind, extra in DETAILS if kind.match(f"\n{line}"))
        self.seen[kind] += 1
        return self.rank + extra + self.seen[kind]


class Digest:
    """The lines worth showing from a log fed in pieces. Its size does not depend on the log's."""

    def __init__(self) -> None:
        self.whole: list[str] | None = []  # Until the log has outgrown the report.
        self.unfinished = self.previous = ""
        self.lines = 0
        self.recent: deque[str] = deque(maxlen=RECENT_LINES)
        self.ranked: dict[int, tuple[int, str]] = {}  # By line number.
        self.next_rank = {sign: sign.rank for sign in SIGNS}
        self.passage: Passage | None = None

    def feed(self, piece: str) -> None:
        text = ESCAPE.sub("", f"\n{self.unfinished}{piece}").replace("\r\n", "\n")
        _, *lines, unfinished = text.split("\n")
        self.unfinished = clip(unfinished, 2 * MAX_CHARACTERS)
        if self.whole is not None:
            self.whole += lines
            if sum(len(line) + 1 for line in self.whole) > MAX_CHARACTERS:
                self.whole = None
        if self.passage or any(sign.pattern.search(text) for sign in self.next_rank):
            for line in lines:
                self.read(self.from_the_difference(line))
        elif lines:
            self.previous = lines[-1]
            self.lines += len(lines)
            self.recent.extend(clip(line, WIDE) for line in lines[-RECENT_LINES:])

    def from_the_difference(self, line: str) -> str:
        """Two long values, one under the other, are both cut to where they start to differ."""
        previous, self.previous = self.previous, line
        if not (place := shared_start(previous, line)):
            return clip(line, WIDE)
        self.recent[-1] = skip_to(place, previous)
        if self.lines in self.ranked:
            self.ranked[self.lines] = self.ranked[self.lines][0], self.recent[-1]
        return skip_to(place, line)

    def read(self, line: str) -> None:
        self.lines += 1
        moving_on, passage = MOVING_ON.match(f"\n{line}"), self.passage
        # Deeper than the failure's heading, a tick is part of what the failure prints.
        if passage and (self.lines > passage.last or (moving_on and indent(line) <= passage.indent)):
            passage = self.passage = None
        if passage:
            self.keep(self.lines, passage.rank_of(line), line)
        sign = next((sign for sign in self.next_rank if sign.pattern.search(f"\n{line}")), None)
        if sign and not (moving_on and sign.rank > 0):  # A passing test may have ERROR in its name.
            self.notice(sign, line)
        self.recent.append(line)

    def notice(self, sign: Sign, line: str) -> None:
        if self.passage and sign.rank > self.passage.sign.rank:
            if sign.has_details:  # A reason inside a failure belongs to that failure.
                return
        else:
            if not self.passage and sign.has_details:
                self.keep_what_led_up(self.next_rank[sign])
            self.passage = Passage(sign, self.next_rank[sign], self.lines, line)
        self.keep(self.lines, self.next_rank[sign], line)
        # Earlier failures get more room, so that among hundreds some are still shown with their reasons.
        self.next_rank[sign] += 2
        if self.next_rank[sign] > MAX_RANK:
            del self.next_rank[sign]

    def keep_what_led_up(self, rank: int) -> None:
        for back, line in enumerate(reversed(self.recent), start=1):
            self.keep(self.lines - back, rank + 6 * back, line)
            if MOVING_ON.match(f"\n{line}"):
                return

    def keep(self, number: int, rank: int, line: str) -> None:
        if rank < self.ranked.get(number, (MAX_RANK, ""))[0]:
            self.ranked[number] = rank, line
        if len(self.ranked) > 2_000:
            self.ranked = dict(sorted(self.ranked.items(), key=lambda item: item[1][0])[:1_000])

    def report(self) -> str:
        """The whole log if it fits, or else the chosen lines in their original order."""
        if self.unfinished:
            self.feed("\n")
        lines, previous = [], 0
        shown = self.chosen() if self.whole is None else dict(enumerate(self.whole, start=1))
        for number, line in sorted(shown.items()):
            if number > previous + 1:
                lines.append(f"[lines {previous + 1}-{number - 1} omitted]")
            lines.append(CONTROL.sub(" ", line).rstrip())
            previous = number
        return "\n".join(lines)

    def chosen(self) -> dict[int, str]:
        # A failure in words that no sign knows most likely comes after the last test that passed.
        for back, line in enumerate(reversed(self.recent)):
            if back >= LAST_LINES and MOVING_ON.match(f"\n{line}"):
                break
            self.keep(self.lines - back, back if back < LAST_LINES else 200 + back, line)
        offers = [(rank, number, clip(line, NARROW)) for number, (rank, line) in self.ranked.items()]
        offers += [(rank + 30, number, line) for number, (rank, line) in self.ranked.items()]
        shown: dict[int, str] = {}
        room = MAX_CHARACTERS
        for _, number, line in sorted(offers):
            if number in shown:
                needs = len(line) - len(shown[number])
            else:  # Alone it opens a gap; between two shown lines it closes one.
                neighbours = (number - 1 in shown) + (number + 1 in shown)
                needs = len(line) + 1 + GAP_CHARACTERS * (1 - neighbours)
            if needs <= room:
                shown[number] = line
                room -= needs
        return shown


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
