"""The report as a run of headings, sentences and tables, and as text for the terminal."""

import textwrap
from collections.abc import Iterator
from math import inf
from typing import Any, NamedTuple

from ctxlab.accounting.content import Json
from ctxlab.audit import findings, tables
from ctxlab.audit.findings import counted
from ctxlab.audit.tables import TOP, Table
from ctxlab.views.text import dollars

WIDTH = 110
MOST_DAYS = 14
MAJOR_SHARE = 0.25  # Of the bill. A thread that costs less gets one row in the terminal.
# Changes that are shown with their settings where they save much, though they are not the one to try first.
ALSO_SHOWN = {findings.HOOK: "For the test output", findings.DROP_UNUSED: "If you will not need them"}
_PARAGRAPH = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False)


class Heading(str): ...


class Code(str): ...


class Hint(str):
    """About the command's options, so of no use on a page."""


class Drawing(NamedTuple):
    """Where the page puts a figure: the name of a function in `audit.figures`, and its arguments."""

    name: str
    arguments: tuple[Any, ...]


type Element = Table | Drawing | str


def as_text(report: Json) -> str:
    lines = []
    for item in items(report):
        if isinstance(item, Table):
            cells = [[printable(cell) for cell in row] for row in item.rows]
            first, *widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            lines += ["", printable(item.title)]
            lines += ["  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells]
        elif isinstance(item, Heading):
            lines += ["", printable(item), "=" * min(len(item), WIDTH)]
        elif isinstance(item, Code):
            lines.append(textwrap.indent(item, "  "))
        elif isinstance(item, str):
            lines += ["", _PARAGRAPH.fill(printable(item))]
    return "\n".join(line.rstrip() for line in lines[1:])


def items(report: Json, in_full: int = 1) -> Iterator[Element]:
    """The bill, its cause and the change, then the evidence. `in_full` is how many threads to detail."""
    yield from _opening(report)
    if reasons := report["lower_bound_because"]:
        yield f"The bill is a lower bound. {' '.join(reasons)}"
    priced = "replay" in report and report["replay"]["logged_usd"]
    if priced:
        yield Heading("Why")
        yield from findings.causes(report)
        yield from _advice(report["replay"])
    yield from _totals(report)
    if priced and (misses := report["misses"])["count"]:
        yield Heading(f"Cache misses: {misses['count']:,}, which added {dollars(misses['usd'])}")
        yield from tables.misses(misses, name_sessions="threads" not in report)
    if priced and report["prefix"]:
        yield Heading(f"Fixed prefix: {dollars(sum(row['usd'] for row in report['prefix']))}")
        yield tables.prefix(report["prefix"])
    yield from _threads(report, in_full)
    if priced:
        yield from _replay(report["replay"])


def _opening(report: Json) -> Iterator[Element]:
    total, projects, period = report["total"], list(report["by_project"]), report["period"]
    at_least = "at least " if total["usd_is_lower_bound"] and total["usd"] is not None else ""
    bill = "Bill" if report["evidence"] == "logged" else f"Bill ({report['evidence']})"
    yield Heading(f"{bill}: {at_least}{dollars(total['usd'])} for {counted(total['requests'], 'request')}")
    if not total["requests"]:
        return
    sessions = list(report["by_session"])
    scope = f"Session {sessions[0]}" if len(sessions) == 1 else counted(len(sessions), "session")
    more = f" and {len(projects) - TOP:,} more" if len(projects) > TOP else ""
    scope += f" in {', '.join(projects[:TOP])}{more}" if projects != sessions else ""
    days = f", {' to '.join(dict.fromkeys(period.values()))}" if period else ""
    yield (
        f"{scope}{days}. {report['evidence'].capitalize()} usage, "
        f"at API list prices. {total['cache_hit_rate']:.0%} of the input was read from the cache."
    )
    if usd := report["sums"]["usd"]:
        yield (
            f"{dollars(usd)} of the bill is for calls that the logs give only as a total, such as Claude "
            "Code's compactions and titles, so no cause or saving below covers it."
        )


def _advice(replay: Json) -> Iterator[Element]:
    pick = replay["recommended"]
    if not pick:
        yield Heading(f"Try first: {'log more' if replay['may_be_unrelated'] else 'nothing'}")
        yield findings.nothing_to_try(replay)
    shown = {"Try first": pick, "Your setting": replay["tried"]}
    picked = [lever for option in shown.values() if option for lever in option["levers"]]
    for option in replay["options"]:
        lever, *others = option["levers"]
        is_large = option["saved_usd"] > findings.NOTABLE * replay["logged_usd"]
        if lever in ALSO_SHOWN and is_large and option["settings"] and not (others or lever in picked):
            shown[ALSO_SHOWN[lever]] = option
    for title, option in shown.items():
        if option:
            yield Heading(f"{title}: {' + '.join(option['levers'])}")
            yield findings.saving(option, replay)
            if code := findings.to_paste(option):
                yield Code(code)
            if title == "Try first":
                yield from findings.weighed(replay)
                yield from [findings.CANNOT_TELL_APART] * replay["may_be_unrelated"]


def _totals(report: Json) -> Iterator[Element]:
    if report["by_model"]:
        yield Heading("Totals")
        yield tables.totals("By model", report["by_model"].items())
    if len(report["by_project"]) > 1:
        yield tables.totals("By project", list(report["by_project"].items())[: 4 * TOP])
    if len(days := report["by_day"]) > 1:
        yield Drawing("days", (days, report["evidence"]))
        title = f"The last {MOST_DAYS} of {len(days):,} days" if len(days) > MOST_DAYS else "By day"
        yield tables.totals(f"{title}, in UTC", list(days.items())[-MOST_DAYS:])
    if change := report.get("change"):
        yield from tables.periods(change)
        yield Hint("--split DATE moves the line between them, and --since and --until their ends.")
    if len(sessions := report["by_session"]) > 1:
        named = [(f"{name} ({row['project']})", row) for name, row in sessions.items()]
        yield tables.totals(f"The most expensive of {len(sessions):,} sessions", named[: 2 * TOP])
        yield Hint("--session ID explains one in detail. The start of its id is enough.")
    for each in report["skipped"][:TOP]:
        yield f"Skipped {each['file']}{f', line {each["line"]}' if each['line'] else ''}: {each['why']}"
    if len(report["skipped"]) > TOP:
        yield Hint(f"--json lists the other {len(report['skipped']) - TOP:,}.")


def _threads(report: Json, in_full: int) -> Iterator[Element]:
    threads, others = report.get("threads", []), []
    major = MAJOR_SHARE * (report["total"]["usd"] or inf)
    for rank, thread in enumerate(threads):
        notable = thread["requests"] > 1 and (rank < in_full or (thread["usd"] or 0) > major)
        if notable or len(threads) == 1 or thread["at_request"]["chosen"]:
            yield from _thread(thread, report["evidence"])
        else:
            others.append(thread)
    if others:
        yield Heading(f"{'Other threads' if len(others) < len(threads) else 'Threads'}: {len(others):,}")
        yield tables.threads(others[: 2 * TOP])
        yield Hint("--thread NAME explains one.")


def _thread(thread: Json, evidence: str) -> Iterator[Element]:
    yield Heading(
        f"Thread {thread['name']}: {counted(thread['requests'], 'request')}, {dollars(thread['usd'])}"
    )
    if thread["requests"] > 1:
        yield Drawing("context", (thread, evidence))
    if thread["early_and_late"] and thread["usd"]:
        yield Drawing("cost_by_request", (thread, evidence))
        yield tables.early_and_late(*thread["early_and_late"])
    yield tables.context(thread)
    at, priced = thread["at_request"], thread["usd"] is not None
    conversation = [block for block in at["pieces"] if block["kind"] != "system"]
    if at["results_so_far"]:
        yield (
            f"The context of request {at['request']} reached back to request "
            f"{min((block['first_request'] for block in conversation), default=at['request'])} and held "
            f"{sum(block['kind'] == 'tool_result' for block in conversation):,} of the "
            f"{at['results_so_far']:,} tool results so far."
        )
    if at["chosen"]:
        largest = sorted(at["pieces"], key=lambda block: -block["tokens"])
        yield tables.blocks("Its largest blocks", largest[: 2 * TOP], priced)
    else:
        yield Hint("--turn N lists the blocks of request N.")
    if results := thread["dearest_results"][:TOP]:
        yield tables.blocks("The tool results that cost most over their lifetime", results, priced)


def _replay(replay: Json) -> Iterator[Element]:
    yield Heading("Replay: the same work under other settings (simulated)")
    if left_out := replay["threads_left_out"]:
        yield f"Threads not replayed (unpriced, another kind of agent, or not sampled): {left_out:,}."
    yield (
        f"With nothing changed, the replay gives {dollars(replay['unchanged_usd'])} for the bill of "
        f"{dollars(replay['logged_usd'])} ({replay['unchanged_error']:+z.1%} on input), because it repeats "
        "the log's unexplained misses and drops in context size. The cache rules alone give "
        f"{dollars(replay['rules_only_usd'])} ({replay['rules_only_error']:+z.1%})."
    )
    yield f"A negative saving is an added cost. {findings.method(replay)}"
    if replay["by_trigger"]:
        yield findings.calibration(replay["calibration"])
        if not replay["losses"]["not_traced_because"]:
            yield findings.summaries(replay["losses"]["summaries"])
    if own := [option for option in replay["options"] if not option["model"]]:
        yield tables.options("Saved on the same model", own)
        yield Drawing("savings", (replay,))
    if len(replay["by_trigger"]) > 1:
        yield tables.options("Saved by compacting at each size", list(replay["by_trigger"].values()))
        yield Drawing("triggers", (replay,))
    if moved := [option for option in replay["options"] if option["model"]]:
        yield tables.options("Saved on another model, if it took the same steps", moved)
    yield Hint("--try NAME=VALUE prices a setting of your own, such as --try compact=175k.")


def printable(words: str) -> str:
    """Names come from the log, which must not be able to send commands to the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in words)
