"""Choose the lines of a test log that fit in a report.

Room goes first to how the run ended, then to the name of every failure, then to one reason for each. What is
left goes to details, in order of rank. The output filter loads this file without the package, so it imports
only the standard library.
"""

import re
from bisect import bisect, insort
from collections import Counter, deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

MAX_CHARACTERS = 9_500  # Claude Code cuts a failed command's output at about 10,000.
NARROW, WIDE = 400, 4_000  # A long line is shown narrow, and wide if there is room.
LABEL = 40  # Room for what starts a line that is compared, such as "Expected:".
RECENT_LINES, EDGE_LINES, CLOSING_LINES = 200, 20, 5
MAX_RANK = 400  # Details are shown in order of rank, lowest first. Past this there is never room.
FIRST_FAILURES_RANK = 8  # Below this are the main lines of the first few failures.
MOST_NOTICED = 1_000  # Lines with one sign. No report has room for more, and looking for them takes time.
UNNAMED = "[ctxlab] There are too many failures to name here. The rest are in the full log."


def starting(pattern: str) -> re.Pattern[str]:
    """Lines are searched with a newline in front, which is several times faster than `^`."""
    return re.compile(rf"\n(?:{pattern})")


# Colours and cursor moves, the reset that `tput` prints, and the hidden half of a link.
ESCAPE = re.compile(r"\x1b(?:\[[0-9;:?]{0,40}[A-Za-z]|\(B|\][^\a\x1b\n]{0,2000}(?:\a|\x1b\\))")
PADDING = re.compile(r"^_{4,}(?= )|(?<= )_{4,}$")  # Around a name, pytest's takes more room than the name.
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
    r"| {0,16}(?:● (?!Console)|✖ |not ok |\d+\) |FAIL .{1,300} [>\[] )"  # Jest, node, Mocha, Vitest
    r"| {0,16}--- FAIL|panic: |fatal error: |WARNING: DATA RACE"  # go
    r"|\S{1,200}(?:\(\d+,\d+\):|:\d+(?::\d+)?(?::| -)) error\b|\S{1,200}\.go:\d+:\d+: "  # Compilers
)
SUMMARY = starting(
    r"(?:=+ )?\d+ (?:passed|failed|errors?)\b| {0,8}(?:Tests:? +\d|\d+ (?:passing|failing)\b)"
    r"|[#\u2139] (?:pass|fail) \d"
)
HEADING = Sign(FAILURE, 0, 5_000)
CRASH = Sign(re.compile(r"Fatal Python error|Timeout \(\d+:\d\d"), 0, 5_000)  # These interrupt a line.
TOTALS = Sign(SUMMARY, 0, 0)
LISTED = Sign(starting(r" {0,8}(?:FAIL(?:ED)?\b|ERROR \S{1,200}\.py|✕ )"), 10, 2)  # A failure, in one line.
SIGNS = (
    HEADING,
    CRASH,
    TOTALS,
    Sign(starting(r"E   |INTERNALERROR>| {0,12}AssertionError"), 1, 200),
    LISTED,
    # From here on, passing runs print such lines too. `go test -v` gives a reason far from its FAIL line.
    Sign(starting(r" {4,16}\w{1,100}_test\.go:\d+: "), 30, 40),
    Sign(starting(r"Traceback \(|#? {0,8}[\w.]{0,80}(?:Error|Exception)(?::| \[)"), 40, 60),
    Sign(re.compile(r"FAIL|ERROR|[Ee]rror:"), 100, 3),
)

# What a line in a passage is, and what that adds to its rank. The first match decides.
FRAME = r'(?:#? *at | *File "| *\u276f |\s*\S{1,300}:\d+(?::|$| \+0x)|.{1,300} \(\S{1,300}:\d+:\d+\)$)'
LIBRARY = r"(?:(?:site|dist)-packages|node_modules|node:|lib/python|<frozen|\(<anonymous>|/go/src/|/pkg/mod/)"
REASON = starting(
    r"E   | *(?i:expected|received|actual|got|want|error)\b[\w ]{0,20}:"
    r"|#? *[\w.]{0,80}(?:Error|Exception)\b| +\w{1,100}_test\.go:\d+: "
)
DETAILS = (
    (starting(r"(?:E  )?\s*[-+?][^-+]"), 1),  # The lines of a diff that differ.
    (REASON, 1),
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


class Report:
    """Lines by their numbers, taken while there is room for them and for the notes of what is omitted."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.lines: dict[int, str] = {}
        self.numbers = [0]

    def take(self, lines: Iterable[tuple[int, str]]) -> bool:
        """Whether all of them fitted. A line that is there already can be given again, wider."""
        fitted = True
        for number, line in lines:
            if number in self.lines:
                line = max(line, self.lines[number], key=len)
                needs = len(line) - len(self.lines[number])
            else:
                at = bisect(self.numbers, number)
                before, *after = self.numbers[at - 1 : at + 1]
                needs = len(line) + 1 + len(gap(before, number))
                needs += sum(len(gap(number, n)) - len(gap(before, n)) for n in after)
            if needs > self.room:
                fitted = False
                continue
            if number not in self.lines:
                insort(self.numbers, number)
            self.lines[number] = line
            self.room -= needs
        return fitted


def gap(before: int, after: int) -> str:
    return f"[lines {before + 1}-{after - 1} omitted]\n" if after > before + 1 else ""


class Digest:
    """The lines worth showing from a log fed in pieces. Its size does not depend on the log's."""

    def __init__(self) -> None:
        self.whole: list[str] | None = []  # Until the log has outgrown the report.
        self.unfinished = self.previous = ""
        self.lines = 0
        self.opening: list[str] = []
        self.recent: deque[str] = deque(maxlen=RECENT_LINES)
        self.ranked: dict[int, tuple[int, str]] = {}  # By line number.
        self.noticed = dict.fromkeys(SIGNS, 0)  # How often, of each sign that is still looked for.
        # Each text once, with the number of its line: runners repeat their failures at the end.
        self.texts: dict[Sign, dict[str, int]] = {sign: {} for sign in (HEADING, CRASH, TOTALS, LISTED)}
        self.reasons: dict[str, int] = {}
        self.passage: Passage | None = None

    def feed(self, piece: str) -> None:
        text = ESCAPE.sub("", f"\n{self.unfinished}{piece}").replace("\r\n", "\n")
        _, *lines, unfinished = text.split("\n")
        self.unfinished = clip(unfinished, 2 * MAX_CHARACTERS)
        self.opening += (clip(line, NARROW) for line in lines[: EDGE_LINES - len(self.opening)])
        if self.whole is not None:
            self.whole += lines
            if sum(len(line) + 1 for line in self.whole) > MAX_CHARACTERS:
                self.whole = None
        if self.passage or any(sign.pattern.search(text) for sign in self.noticed):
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
        line = PADDING.sub("___", line) if line.startswith("_") else line
        moving_on, passage = MOVING_ON.match(f"\n{line}"), self.passage
        # Deeper than the failure's heading, a tick is part of what the failure prints.
        if passage and (self.lines > passage.last or (moving_on and indent(line) <= passage.indent)):
            passage = self.passage = None
        if passage:
            had_reason = passage.seen[REASON]
            self.keep(self.lines, passage.rank_of(line), line)
            if passage.sign is HEADING and passage.seen[REASON] and not had_reason:
                self.reasons.setdefault(clip(line, NARROW), self.lines)
        sign = next((sign for sign in self.noticed if sign.pattern.search(f"\n{line}")), None)
        if sign and not (moving_on and sign.rank > 0):  # A passing test may have ERROR in its name.
            self.notice(sign, line)
        self.recent.append(line)

    def notice(self, sign: Sign, line: str) -> None:
        # Earlier failures get more room for their details.
        rank = sign.rank + 2 * self.noticed[sign]
        if self.passage and sign.rank > self.passage.sign.rank:
            if sign.has_details:  # A reason inside a failure belongs to that failure.
                return
        else:
            if not self.passage and sign.has_details:
                self.keep_what_led_up(rank)
            self.passage = Passage(sign, rank, self.lines, line)
        self.keep(self.lines, rank, line)
        if sign is HEADING and self.recent and REASON.match(f"\n{self.recent[-1]}"):  # As in `go test -v`.
            self.reasons.setdefault(clip(self.recent[-1], NARROW), self.lines - 1)
        if sign in self.texts:
            self.texts[sign].setdefault(clip(line, NARROW), self.lines)
        self.noticed[sign] += 1
        if self.noticed[sign] > MOST_NOTICED or (rank > MAX_RANK and sign not in self.texts):
            del self.noticed[sign]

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
        shown, note = self.chosen() if self.whole is None else (dict(enumerate(self.whole, start=1)), [])
        lines, previous = [], 0
        for number, line in sorted(shown.items()):
            lines.append(gap(previous, number) + CONTROL.sub(" ", line).rstrip())
            previous = number
        return "\n".join([*lines, *note])

    def chosen(self) -> tuple[dict[int, str], list[str]]:
        """The lines by their numbers, and a note if some failure is not among them."""
        self.keep_the_edges()
        found = {sign: [(n, text) for text, n in texts.items()] for sign, texts in self.texts.items()}
        last = enumerate(islice(reversed(self.recent), CLOSING_LINES))
        closing = [(self.lines - back, clip(line, NARROW)) for back, line in last]
        ending = [*closing, *found[CRASH][:CLOSING_LINES], *found[TOTALS][-CLOSING_LINES:]]
        # Most runners name a failure twice, over its details and in a list. Once is enough.
        names = found[HEADING] + (found[LISTED] if len(found[LISTED]) > len(found[HEADING]) else [])
        offers = [(rank, number, clip(line, NARROW)) for number, (rank, line) in self.ranked.items()]
        offers += [(rank + 30, number, line) for number, (rank, line) in self.ranked.items()]
        offers.sort()

        report, note = Report(MAX_CHARACTERS), []
        if not report.take([*ending, *names]):
            # The list is cut short anyway, and the first failure often causes the others.
            report, note = Report(MAX_CHARACTERS - len(UNNAMED) - 1), [UNNAMED]
            report.take(
                [*ending, *((n, line) for rank, n, line in offers if rank < FIRST_FAILURES_RANK), *names]
            )
        report.take((number, text) for text, number in self.reasons.items())
        report.take((number, line) for _, number, line in offers)
        return report.lines, note

    def keep_the_edges(self) -> None:
        """For a failure in words that no sign knows.

        It most likely comes after the last test that passed, or at the very start if no test ever ran.
        """
        for back, line in enumerate(reversed(self.recent)):
            if back >= EDGE_LINES and MOVING_ON.match(f"\n{line}"):
                return
            self.keep(self.lines - back, back if back < EDGE_LINES else 200 + back, line)
        if not self.texts[HEADING] and not self.texts[TOTALS]:
            for number, line in enumerate(self.opening, start=1):
                self.keep(number, number, line)
