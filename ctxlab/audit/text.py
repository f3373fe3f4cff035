"""The report as a run of headings, sentences and tables, and as text for the terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

from ctxlab.accounting.content import Json
from ctxlab.accounting.usage import Usage
from ctxlab.audit import findings
from ctxlab.audit.findings import counted
from ctxlab.views.text import dollars

WIDTH = 110
TOP = 5
MOST_DAYS = 14
MAJOR_SHARE = 0.25  # Of the bill. A thread that costs less gets one row in the terminal.
_PARAGRAPH = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False)
_KINDS = {"system": "fixed prefix", "tool_use": "call", "tool_result": "result"}


class Table(NamedTuple):
    """The first row is the header. Dollars come second, where a narrow screen still shows them."""

    title: str
    rows: Sequence[Sequence[str]]


class Heading(str): ...


class Code(str): ...


class Hint(str):
    """About the command's options, so of no use on a page."""


class Drawing(NamedTuple):
    """Where the page puts a figure: the name of a function in `audit.figures`, and its arguments."""

    name: str
    arguments: tuple[Any, ...]


type Item = Table | Drawing | str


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


def items(report: Json, in_full: int = 1) -> Iterator[Item]:
    """The bill, its cause and the change, then the evidence. `in_full` is how many threads to detail."""
    yield from _opening(report)
    priced = "replay" in report and report["replay"]["logged_usd"]
    if priced:
        yield Heading("Why")
        yield from findings.causes(report)
        yield from _advice(report["replay"])
    yield from _totals(report)
    if priced and (misses := report["misses"])["count"]:
        yield Heading(f"Cache misses: {misses['count']:,}, which added {dollars(misses['usd'])}")
        rows = [
            [cause, dollars(row["usd"]), *_counts(row, "count", "tokens")]
            for cause, row in misses["by_cause"].items()
        ]
        yield Table("By cause", [["cause", "extra cost", "misses", "tokens"], *rows])
        header = ["cause", "extra cost", "tokens", "pause", "request", "of"]
        yield Table(
            "The dearest",
            [header, *(_miss(miss, "threads" in report) for miss in misses["dearest"][: 2 * TOP])],
        )
    yield from _threads(report, in_full)
    if priced:
        yield from _replay(report["replay"])


def _opening(report: Json) -> Iterator[Item]:
    total, projects, period = report["total"], list(report["by_project"]), report["period"]
    at_least = "at least " if total["usd_is_lower_bound"] and total["usd"] is not None else ""
    bill = "Bill" if report["evidence"] == "logged" else f"Bill ({report['evidence']})"
    yield Heading(f"{bill}: {at_least}{dollars(total['usd'])} for {counted(total['requests'], 'request')}")
    if not total["requests"]:
        return
    sessions = list(report["by_session"])
    scope = f"Session {sessions[0]}" if len(sessions) == 1 else counted(len(sessions), "session")
    more = f" and {len(projects) - TOP:,} more" if len(projects) > TOP else ""
    days = f", {' to '.join(dict.fromkeys(period.values()))}" if period else ""
    yield (
        f"{scope} in {', '.join(projects[:TOP])}{more}{days}. {report['evidence'].capitalize()} usage, "
        f"at API list prices. {total['cache_hit_rate']:.0%} of the input was read from the cache."
    )


def _advice(replay: Json) -> Iterator[Item]:
    pick = replay["recommended"]
    if not pick:
        yield Heading("Try first: nothing")
        yield "On the same model, none of the settings that were replayed is sure to save a cent."
    shown = {"Try first": pick, "Your setting": replay["tried"]}
    for option in replay["options"]:
        alone = len(option["levers"]) == 1 and "hooks" in option["settings"]
        wanted = alone and option["saved_usd"] > findings.NOTABLE * replay["logged_usd"]
        if wanted and not (pick and "hooks" in pick["settings"]):
            shown["For the test output"] = option
    for title, option in shown.items():
        if option:
            yield Heading(f"{title}: {' + '.join(option['levers'])}")
            yield findings.saving(option, replay)
            if code := findings.to_paste(option):
                yield Code(code)


def _totals(report: Json) -> Iterator[Item]:
    if report["by_model"]:
        yield Heading("Totals")
        yield _groups("By model", report["by_model"])
    if len(report["by_project"]) > 1:
        yield _groups("By project", dict(list(report["by_project"].items())[: 4 * TOP]))
    if len(days := report["by_day"]) > 1:
        yield Drawing("days", (days, report["evidence"]))
        title = (
            "By day, in UTC"
            if len(days) <= MOST_DAYS
            else f"The last {MOST_DAYS} of {len(days):,} days, in UTC"
        )
        yield _groups(title, dict(list(days.items())[-MOST_DAYS:]))
    if change := report.get("change"):
        periods = [change["before"], change["after"]]
        rows = [
            [f"{p['from']} to {p['to']}", dollars(p["usd"]), *_counts(p, "requests", "mean_context")]
            for p in periods
        ]
        yield Table("Two periods", [["", "cost", "requests", "mean context"], *rows])
        rows = [
            [findings.CHANGES[cause][usd < 0], dollars(usd)] for cause, usd in change["usd_by_cause"].items()
        ]
        yield Table("What changed between them", [["", "dollars"], *rows, ["in all", dollars(change["usd"])]])
        yield Hint("--split DATE moves the line between them, and --since and --until their ends.")
    if len(sessions := report["by_session"]) > 1:
        dearest = {
            f"{name[:18]} ({row['project'][:20]})": row for name, row in list(sessions.items())[: 2 * TOP]
        }
        yield _groups(f"The dearest of {len(sessions):,} sessions", dearest)
        yield Hint("--session ID explains one in detail. The start of its id is enough.")
    if reasons := report["lower_bound_because"]:
        yield f"The bill is a lower bound. {' '.join(reasons)}"
    for each in report["skipped"][:TOP]:
        yield f"Skipped {each['file']}{f', line {each["line"]}' if each['line'] else ''}: {each['why']}"
    if len(report["skipped"]) > TOP:
        yield Hint(f"--json lists the other {len(report['skipped']) - TOP:,}.")


def _threads(report: Json, in_full: int) -> Iterator[Item]:
    threads, others = report.get("threads", []), []
    major = MAJOR_SHARE * (report["total"]["usd"] or inf)
    for rank, thread in enumerate(threads):
        notable = thread["requests"] > 1 and (rank < in_full or (thread["usd"] or 0) > major)
        if notable or len(threads) == 1 or thread["at_request"]["chosen"]:
            yield from _thread(thread, report["evidence"])
        else:
            others.append(thread)
    if others:
        rows = [
            [t["name"], dollars(t["usd"]), *_counts(t, "requests", "peak_context")] for t in others[: 2 * TOP]
        ]
        yield Heading(f"{'Other threads' if len(others) < len(threads) else 'Threads'}: {len(others):,}")
        yield Table("The dearest", [["thread", "cost", "requests", "peak context"], *rows])
        yield Hint("--thread NAME explains one.")


def _thread(thread: Json, evidence: str) -> Iterator[Item]:
    yield Heading(
        f"Thread {thread['name']}: {counted(thread['requests'], 'request')}, {dollars(thread['usd'])}"
    )
    if thread["requests"] > 1:
        yield Drawing("context", (thread, evidence))
    if thread["early_and_late"] and thread["usd"]:
        yield Drawing("cost_by_request", (thread, evidence))
        yield early_and_late(*thread["early_and_late"])
    yield _context(thread)
    at, priced = thread["at_request"], thread["usd"] is not None
    conversation = [piece for piece in at["pieces"] if piece["kind"] != "system"]
    yield (
        f"The context of request {at['request']} reached back to request "
        f"{min((piece['first_request'] for piece in conversation), default=at['request'])} and held "
        f"{sum(piece['kind'] == 'tool_result' for piece in conversation):,} of the {at['results_so_far']:,} "
        "tool results so far."
    )
    if at["chosen"]:
        yield _pieces(
            "Its largest blocks", sorted(at["pieces"], key=lambda p: -p["tokens"])[: 2 * TOP], priced
        )
    else:
        yield Hint("--turn N lists the blocks of request N.")
    if results := thread["dearest_results"][:TOP]:
        yield _pieces("The tool results that cost most over their lifetime", results, priced)


def _replay(replay: Json) -> Iterator[Item]:
    yield Heading("Replay: the same work under other settings (simulated)")
    if left_out := replay["threads_left_out"]:
        yield f"Threads left out, as unpriced, of another kind of agent or beyond the sample: {left_out:,}."
    yield (
        f"With nothing changed, the replay gives {dollars(replay['unchanged_usd'])} for the bill of "
        f"{dollars(replay['logged_usd'])} ({replay['unchanged_error']:+z.1%} on input), because it carries "
        "over the misses and shrinkages that the log shows. The cache rules alone give "
        f"{dollars(replay['rules_only_usd'])} ({replay['rules_only_error']:+z.1%})."
    )
    yield (
        "A minus is a loss. The range runs from none to all of the capped or cleared tool output being read "
        "again. No replay can tell whether the work would have been as good."
    )
    if replay["by_trigger"]:
        yield findings.calibration(replay["calibration"])
    if own := [option for option in replay["options"] if not option["model"]]:
        yield options_table("Saved on the same model", own)
        yield Drawing("savings", (replay,))
    if len(replay["by_trigger"]) > 1:
        yield options_table("Saved by compacting at each size", list(replay["by_trigger"].values()))
        yield Drawing("triggers", (replay,))
    if moved := [option for option in replay["options"] if option["model"]]:
        yield options_table("Saved on another model, if it took the same steps", moved)
    yield Hint("--try NAME=VALUE prices a setting of your own, such as --try compact=175k.")


def options_table(title: str, options: Sequence[Json]) -> Table:
    rows = [["change", "saved", "at worst", "at best", "peak context"]]
    for option in options:
        peak = f"{option['peak_context']:,}{'' if option['fits_window'] else ' (over the window)'}"
        rows.append(
            [
                " + ".join(option["levers"]),
                *map(dollars, [option["saved_usd"], *option["saved_usd_range"]]),
                peak,
            ]
        )
    return Table(title, rows)


def _counts(row: Json, *keys: str) -> list[str]:
    return [f"{row[key]:,}" for key in keys]


def _groups(title: str, groups: Json) -> Table:
    rows = [["", "cost", "requests", "uncached", "written 5m", "written 1h", "read", "output"]]
    for name, row in groups.items():
        counts = _counts(row, "requests", *Usage._fields)
        counts[-1] += "+" * row["output_is_lower_bound"]
        short = row["usd"] is not None and (row["output_is_lower_bound"] or row["unpriced_requests"] > 0)
        rows.append([name, dollars(row["usd"]) + "+" * short, *counts])
    return Table(title, rows)


def early_and_late(early: Json, late: Json) -> Table:
    before, after = (findings.by_class(end["usd_by_class"]) for end in (early, late))
    title = "Late requests cost little or no more than early ones"
    if late["usd"] > 1.1 * early["usd"] > 0:
        rise = max(after, key=lambda kind: after[kind] - before[kind])
        ratio = late["usd"] / early["usd"]
        title = f"A late request cost {ratio:.1f} times an early one; the largest rise is in {rise}"
    rows = [["mean request", early["requests"], late["requests"]]]
    rows += [
        [kind, dollars(before[kind], 4), dollars(after[kind], 4)]
        for kind in after
        if before[kind] + after[kind]
    ]
    rows += [["in all", dollars(early["usd"], 4), dollars(late["usd"], 4)]]
    return Table(title, [*rows, ["context", f"{early['context']:,}", f"{late['context']:,}"]])


def _context(thread: Json) -> Table:
    sizes, cost = thread["context_by_request"], thread["input_usd_by_part"]
    numbers = sorted({thread["at_request"]["request"], *(1 + (len(sizes) - 1) * n // 3 for n in range(4))})
    parts = list(cost)
    groups = {part: [part] for part in parts[:TOP]} | {"other": parts[TOP:], "total": parts}
    rows = [["", "cost in all", *(f"request {number}" for number in numbers)]]
    for name, group in groups.items():
        tokens = [f"{sum(sizes[number - 1].get(part, 0) for part in group):,}" for number in numbers]
        usd = None if thread["usd"] is None else sum(cost[part] for part in group)
        rows += [[name, dollars(usd), *tokens]] if group else []
    return Table("The context, in tokens (totals as billed, parts estimated)", rows)


def _pieces(title: str, pieces: Sequence[Json], priced: bool) -> Table:
    rows = [["", "cost", "tokens", "from request", "requests"]]
    for piece in pieces:
        kind = _KINDS.get(piece["kind"], piece["kind"])
        line = f", line {piece['line']}" if piece["line"] else ""
        name = f"{piece['tool']} {kind}{line} {piece.get('text', '')}"
        usd = dollars(piece["usd"] if priced else None)
        rows.append([name.strip(), usd, *_counts(piece, "tokens", "first_request", "requests")])
    return Table(title, rows)


def _miss(miss: Json, one_session: bool) -> list[str]:
    cause, seconds = miss["cause"], miss["pause_seconds"]
    if cause == miss["logged_reason"]:
        cause = f"logged: {cause}"
    elif cause == "unexplained" and miss["shrank_by"]:
        cause += f" (context shrank by {miss['shrank_by']:,})"
    pause = f"{seconds / 3600:.1f} h" if seconds > 7200 else f"{seconds // 60} min {seconds % 60:02} s"
    place = miss["thread"] if one_session else f"{miss['session'][:8]} {miss['thread']}"
    return [cause, dollars(miss["usd"]), f"{miss['tokens']:,}", pause, str(miss["request"]), place]


def printable(words: str) -> str:
    """Names come from the log, which must not be able to send commands to the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in words)
