"""The report in words and tables, for the terminal and for the page."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from math import inf, isnan
from pprint import pformat
from typing import Any, NamedTuple

from ctxlab.accounting.usage import Usage
from ctxlab.audit.report import Report, recommended

WIDTH = 110
TOP = 5
MAJOR_SHARE = 0.25  # Of the bill. A thread that costs less gets one row in the terminal.
_PARAGRAPH = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False)
_KINDS = {"system": "fixed prefix", "tool_use": "call", "tool_result": "result"}


class Table(NamedTuple):
    """The first row is the header. The first column is words, and the others are set to the right."""

    title: str
    rows: Sequence[Sequence[str]]


class Heading(str): ...


class Code(str): ...


class Drawing(NamedTuple):
    """Where the page puts a figure: the name of a function in `audit.figures`, and its arguments."""

    name: str
    arguments: tuple[Any, ...]


type Item = Heading | Table | Code | Drawing | str


def as_text(report: Report) -> str:
    lines = []
    for item in items(report):
        if isinstance(item, Table):
            cells = [[printable(cell) for cell in row] for row in item.rows]
            first, *widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            lines += ["", item.title]
            lines += ["  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells]
        elif isinstance(item, Heading):
            lines += ["", printable(item), "=" * len(item)]
        elif isinstance(item, Code):
            lines.append(textwrap.indent(item, "  "))
        elif isinstance(item, str):
            lines += ["", _PARAGRAPH.fill(printable(item))]
    return "\n".join(line.rstrip() for line in lines[1:])


def items(report: Report, in_full: int | None = None) -> Iterator[Item]:
    """`in_full` is how many threads to detail. By default, the first and any others that cost much."""
    yield from _bill_items(report)
    if not (threads := report.get("threads")):
        return
    yield from _advice(report["replay"])
    major = MAJOR_SHARE * (report["total"]["usd"] or inf)
    detailed = [
        thread
        for rank, thread in enumerate(threads)
        if len(threads) == 1
        or thread["at_request"]["chosen"]
        or (thread["requests"] > 1 and (rank < (in_full or 1) or thread["usd"] > major))
    ]
    for thread in detailed:
        yield from _thread_items(thread)
    names = {thread["name"] for thread in detailed}
    if others := [thread for thread in threads if thread["name"] not in names]:
        header = ["thread", "requests", "peak context", "cache misses", "cost"]
        rows = [
            [
                t["name"],
                *(f"{n:,}" for n in (t["requests"], t["peak_context"], len(t["cache_misses"]))),
                usd(t["usd"]),
            ]
            for t in others[: 2 * TOP]
        ]
        yield Heading(f"{'Other threads' if detailed else 'Threads'}: {len(others):,}")
        yield Table("The dearest; --thread NAME explains one", [header, *rows])
    yield from _replay_items(report["replay"])


def _bill_items(report: Report) -> Iterator[Item]:
    total, sessions = report["total"], report["by_session"]
    at_least = "at least " if total["usd_is_lower_bound"] and total["usd"] is not None else ""
    yield Heading(f"Bill: {at_least}{usd(total['usd'])} for {_requests(total)}, at API list prices")
    yield _totals("By model", report["by_model"])
    if len(sessions) > 1:
        title = f"The dearest of {len(sessions):,} sessions; --session ID explains one (its start is enough)"
        yield _totals(title, dict(list(sessions.items())[: 2 * TOP]))
        yield Drawing("sessions", (sessions,))
    elif total["output"] and sessions and "threads" not in report:
        yield f"To explain and replay this session, pass --session {next(iter(sessions))}"
    if reasons := report["lower_bound_because"]:
        yield f"The bill is a lower bound. {' '.join(reasons)}"
    for each in report["skipped"][:TOP]:
        yield f"Skipped {each['file']}{f', line {each["line"]}' if each['line'] else ''}: {each['why']}"
    if len(report["skipped"]) > TOP:
        yield f"--json lists the other {len(report['skipped']) - TOP:,}."


def _thread_items(thread: Report) -> Iterator[Item]:
    yield Heading(f"Thread {thread['name']}: {_requests(thread)}, {usd(thread['usd'])}")
    if thread["early_and_late"]:
        yield Drawing("context", (thread,))
        if thread["usd"] > 0:
            yield Drawing("cost_by_request", (thread,))
        early, late = thread["early_and_late"]
        header = ["requests", "context", "cost", "cache reads", "cache writes", "uncached", "output"]
        yield Table(_why_late_differs(early, late), [header, _mean_request(early), _mean_request(late)])

    yield _context(thread)
    at = thread["at_request"]
    conversation = [piece for piece in at["pieces"] if piece["kind"] != "system"]
    yield (
        f"The context of request {at['request']} reached back to request "
        f"{min((piece['first_request'] for piece in conversation), default=at['request'])} and held "
        f"{sum(piece['kind'] == 'tool_result' for piece in conversation):,} of the {at['results_so_far']:,} "
        f"tool results so far.{'' if at['chosen'] else ' --turn N lists the blocks of request N.'}"
    )
    if at["chosen"]:
        yield _pieces("Its largest blocks", sorted(at["pieces"], key=lambda p: -p["tokens"])[: 2 * TOP])
    if results := thread["dearest_results"][:TOP]:
        yield _pieces("The tool results that cost most over their lifetime (tokens times requests)", results)
    if misses := thread["cache_misses"]:
        header = ["cause", "request", "pause", "tokens", "extra cost"]
        title = f"Cache misses: {len(misses)}, which added {usd(sum(miss['usd'] for miss in misses))}"
        yield Table(title, [header, *map(_miss, misses)])


def _advice(replay: Report) -> Iterator[Item]:
    if not (option := replay["recommended"]):
        if replay["logged_usd"]:
            yield "On the same model, none of the settings that were replayed saves a cent."
        return
    yield Heading(f"Try first: {' + '.join(option['levers'])}")
    low, high = (usd(bound(option["saved_usd_by_reread"].values())) for bound in (min, max))
    span = low if low == high else f"{low} to {high}"
    advice = [
        f"In a simulated replay this saves {span} of {usd(replay['logged_usd'])}, and the context peaks at "
        f"{option['peak_context']:,} tokens."
    ]
    if option["compactions"]:
        advice.append(
            f"Summaries written: {option['compactions']:,}. Each can lose detail that the agent needs."
        )
    if option["by_hand"]:
        advice.append(f"You would {' and '.join(option['by_hand'])}.")
    if option["parameters"]:
        advice.append("Add to your client.beta.messages.create calls (these are not Claude Code settings):")
    yield " ".join(advice)
    if option["parameters"]:
        yield Code("\n".join(_argument(name, value) for name, value in option["parameters"].items()))


def _argument(name: str, value: Any) -> str:
    written = pformat(value, width=WIDTH - len(name) - 5, sort_dicts=False)
    return f"{name}={written},".replace("\n", "\n" + " " * (len(name) + 1))


def _replay_items(replay: Report) -> Iterator[Item]:
    yield Heading("Replay: the same work under other settings (simulated)")
    if left_out := replay["unpriced_threads"]:
        yield f"Threads left out because they used an unpriced model: {len(left_out):,}."
    if not replay["logged_usd"]:
        yield "There is no cost to replay."
        return
    yield (
        f"With nothing changed, the replay gives {usd(replay['unchanged_usd'])} for the logged "
        f"{usd(replay['logged_usd'])} ({replay['unchanged_error']:+z.1%} on input), because it carries "
        "over the misses and shrinkages that the log shows. The cache rules alone give "
        f"{usd(replay['rules_only_usd'])} ({replay['rules_only_error']:+z.1%}). Savings depend on how much "
        "dropped tool output the agent reads again, and are ranked at 50%. A minus is a loss. No replay can "
        "tell whether the work would have been as good."
    )
    if own := headline_options(replay["options"]):
        shares = [f"re-read {share}" for share in own[0]["saved_usd_by_reread"]]
        rows = [_option(option, option["saved_usd_by_reread"].values()) for option in own]
        yield Table("Saved on the same model", [["change", *shares, "peak context"], *rows])
        yield Drawing("savings", (replay["options"], replay["models"]))
    if moved := [option for option in replay["options"] if option["levers"] == [option["model"]]]:
        rows = [_option(option, [option["saved_usd"]]) for option in moved]
        yield Table(
            "Saved on another model, if it took the same steps", [["model", "saved", "peak context"], *rows]
        )


def headline_options(options: Sequence[Report]) -> list[Report]:
    """On the same model: the best, the recommended, and each lever by itself."""
    own, pick = [option for option in options if not option["model"]], recommended(options)
    return [option for option in own if option in (own[0], pick) or len(option["levers"]) == 1]


def usd(amount: float | None, decimals: int = 2) -> str:
    if amount is None or isnan(amount):
        return "unpriced"
    decimals = 4 if 0.00005 <= abs(amount) < 0.01 else decimals
    return f"{'-' if round(amount, decimals) < 0 else ''}${abs(amount):,.{decimals}f}"


def _requests(row: Report) -> str:
    return f"{row['requests']:,} request{'s' * (row['requests'] != 1)}"


def _totals(title: str, groups: dict[str, Any]) -> Table:
    rows = [["", "requests", "uncached", "written 5m", "written 1h", "read", "output", "cost"]]
    for name, row in groups.items():
        counts = [f"{row[key]:,}" for key in ("requests", *Usage._fields)]
        counts[-1] += "+" * row["output_is_lower_bound"]
        short = row["usd"] is not None and (row["output_is_lower_bound"] or row["unpriced_requests"] > 0)
        rows.append([name, *counts, usd(row["usd"]) + "+" * short])
    return Table(title, rows)


def _why_late_differs(early: Report, late: Report) -> str:
    if not (early["usd"] > 0 and late["usd"] > 1.1 * early["usd"]):
        return "Late requests cost little or no more than early ones" if early["usd"] > 0 else "Mean requests"
    rises = {kind: late["usd_by_class"][kind] - early["usd_by_class"][kind] for kind in Usage._fields}
    causes = {"cache_read": "reading a longer history", "output": "longer replies", "input": "uncached input"}
    cause = causes.get(max(rises, key=rises.__getitem__), "writing to the cache")
    ratio = late["usd"] / early["usd"]
    return f"A late request cost {ratio:.1f} times an early one; the largest rise is in {cause}"


def _mean_request(mean: Report) -> list[str]:
    uncached, five_minutes, one_hour, read, output = mean["usd_by_class"].values()
    costs = [mean["usd"], read, five_minutes + one_hour, uncached, output]
    return [mean["requests"], f"{mean['context']:,}", *(usd(cost, 4) for cost in costs)]


def _context(thread: Report) -> Table:
    sizes, cost = thread["context_by_request"], thread["input_usd_by_part"]
    numbers = sorted({thread["at_request"]["request"], *(1 + (len(sizes) - 1) * n // 3 for n in range(4))})
    parts = sorted(cost, key=lambda part: -sum(row.get(part, 0) for row in sizes))
    groups = {part: [part] for part in parts[:TOP]} | {"other": parts[TOP:], "total": parts}
    rows = [["request", *map(str, numbers), "cost in all"]]
    for name, group in groups.items():
        tokens = [f"{sum(sizes[number - 1].get(part, 0) for part in group):,}" for number in numbers]
        rows += [[name, *tokens, usd(sum(cost[part] for part in group))]] if group else []
    return Table("Context by request, in tokens (totals as billed, parts estimated)", rows)


def _pieces(title: str, pieces: Sequence[Report]) -> Table:
    rows = [["", "tokens", "from request", "requests", "cost"]]
    for piece in pieces:
        kind = _KINDS.get(piece["kind"], piece["kind"])
        name = f"{piece['tool']} {kind}{f', line {piece["line"]}' if piece['line'] else ''}"
        counts = [f"{piece[key]:,}" for key in ("tokens", "first_request", "requests")]
        rows.append([f"{name} {piece.get('text', '')}".strip(), *counts, usd(piece["usd"])])
    return Table(title, rows)


def _miss(miss: Report) -> list[str]:
    cause, seconds = miss["cause"], miss["pause_seconds"]
    if miss["logged_reason"]:
        cause = f"logged: {cause}" if cause == miss["logged_reason"] else cause
    elif cause == "unexplained" and miss["shrank_by"]:
        cause += f" (context shrank by {miss['shrank_by']:,})"
    pause = f"{seconds / 3600:.1f} h" if seconds > 7200 else f"{seconds // 60} min {seconds % 60:02} s"
    return [cause, str(miss["request"]), pause, f"{miss['tokens']:,}", usd(miss["usd"])]


def _option(option: Report, savings: Iterable[float]) -> list[str]:
    peak = f"{option['peak_context']:,}{'' if option['fits_window'] else ' (over the window)'}"
    return [" + ".join(option["levers"]), *map(usd, savings), peak]


def printable(words: str) -> str:
    """Names come from the log, which must not be able to send commands to the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in words)
