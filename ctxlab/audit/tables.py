"""Parts of the report as tables of words and figures."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ctxlab.accounting.content import Json
from ctxlab.accounting.usage import Usage
from ctxlab.audit import findings
from ctxlab.views.text import dollars

TOP = 5
_KINDS = {"system": "fixed prefix", "tool_use": "call", "tool_result": "result"}


class Table(NamedTuple):
    """The first row is the header. Dollars come second, where a narrow screen still shows them."""

    title: str
    rows: Sequence[Sequence[str]]


def periods(change: Json) -> Iterator[Table]:
    rows = [["", "cost", "requests", "mean context"]]
    for each in (change["before"], change["after"]):
        days = f"{each['from']} to {each['to']}"
        rows.append([days, dollars(each["usd"]), *_counts(each, "requests", "mean_context")])
    yield Table("Two periods", rows)
    rows = [[findings.CHANGES[cause][usd < 0], dollars(usd)] for cause, usd in change["usd_by_cause"].items()]
    yield Table("What changed between them", [["", "dollars"], *rows, ["in all", dollars(change["usd"])]])
    if len(projects := list(change["by_project"].items())) > 1:
        rows = [[name, *(dollars(row[key]) for key in ("usd", "before", "after"))] for name, row in projects]
        yield Table("The change by project", [["", "change", "before", "after"], *rows[: 2 * TOP]])


def prefix(listed: Sequence[Json]) -> Table:
    shown, rest = listed[: 3 * TOP], listed[3 * TOP :]
    rows = [["", "cost", "kind", "tokens", "calls"]]
    for row in shown:
        calls = "" if row["calls"] is None else f"{row['calls']:,}"
        rows.append([row["name"], dollars(row["usd"]), row["kind"], f"{row['tokens']:,}", calls])
    if rest:
        usd, tokens = (sum(row[key] for row in rest) for key in ("usd", "tokens"))
        rows.append([f"{len(rest):,} more", dollars(usd), "", f"{tokens:,}", ""])
    return Table("What is sent with every request (tokens are counted offline)", rows)


def threads(listed: Sequence[Json]) -> Table:
    rows = [
        [each["name"], dollars(each["usd"]), *_counts(each, "requests", "peak_context")] for each in listed
    ]
    return Table("The most expensive", [["thread", "cost", "requests", "peak context"], *rows])


def options(title: str, ranked: Sequence[Json]) -> Table:
    traced = ranked[0]["lost_calls"] is not None and not ranked[0]["model"]
    rows = [["change", "saved", *["lost calls"] * traced, "least saved", "most saved", "peak context"]]
    for option in ranked:
        peak = f"{option['peak_context']:,}{'' if option['fits_window'] else ' (over the window)'}"
        saved, *span = map(dollars, [option["saved_usd"], *option["saved_usd_range"]])
        lost = [f"{option['lost_calls']:,} ({option['lost_share']:.1%})"] if traced else []
        rows.append([" + ".join(option["levers"]), saved, *lost, *span, peak])
    return Table(title, rows)


def _counts(row: Json, *keys: str) -> list[str]:
    return [f"{row[key]:,}" for key in keys]


def totals(title: str, groups: Iterable[tuple[str, Json]]) -> Table:
    rows = [["", "cost", "requests", "uncached", "written 5m", "written 1h", "read", "output"]]
    for name, row in groups:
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
        # The ratio is the price's times that of the tokens, and the larger of the two is named.
        by_price = late["usd"] / (late["usd_on_first_model"] or late["usd"])
        if late["model"] != early["model"] and by_price > ratio / by_price:
            title = (
                f"A late request cost {ratio:.1f} times an early one, mostly from the switch to "
                f"{late['model']}, at {by_price:.1f} times the price"
            )
    rows = [["mean request", early["requests"], late["requests"]]]
    rows += [
        [kind, dollars(before[kind], 4), dollars(after[kind], 4)]
        for kind in after
        if before[kind] + after[kind]
    ]
    rows += [["in all", dollars(early["usd"], 4), dollars(late["usd"], 4)]]
    rows += [["model", early["model"], late["model"]]] * (early["model"] != late["model"])
    return Table(title, [*rows, ["context", f"{early['context']:,}", f"{late['context']:,}"]])


def context(thread: Json) -> Table:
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


def blocks(title: str, listed: Sequence[Json], priced: bool) -> Table:
    rows = [["", "cost", "tokens", "from request", "requests"]]
    for block in listed:
        kind = _KINDS.get(block["kind"], block["kind"])
        line = f", line {block['line']}" if block["line"] else ""
        name = f"{block['tool']} {kind}{line} {block.get('text', '')}"
        usd = dollars(block["usd"] if priced else None)
        rows.append([name.strip(), usd, *_counts(block, "tokens", "first_request", "requests")])
    return Table(title, rows)


def misses(found: Json, name_sessions: bool) -> Iterator[Table]:
    causes = found["by_cause"].items()
    rows = [[cause, dollars(row["usd"]), *_counts(row, "count", "tokens")] for cause, row in causes]
    yield Table("By cause", [["cause", "extra cost", "misses", "tokens"], *rows])
    rows = [_miss(miss, name_sessions) for miss in found["dearest"][: 2 * TOP]]
    yield Table("The most expensive", [["cause", "extra cost", "tokens", "pause", "request", "of"], *rows])


def _miss(miss: Json, name_session: bool) -> list[str]:
    cause, seconds = miss["cause"], miss["pause_seconds"]
    if not miss["where"] and miss["logged_reason"] and cause.endswith("changed"):
        cause += ", says the API"
    elif cause == "unexplained" and miss["shrank_by"]:
        cause += f" (context shrank by {miss['shrank_by']:,})"
    pause = f"{seconds / 3600:.1f} h" if seconds > 7200 else f"{seconds // 60} min {seconds % 60:02} s"
    place = f"{miss['session'][:13]} {miss['thread']}" if name_session else miss["thread"]
    return [cause, dollars(miss["usd"]), f"{miss['tokens']:,}", pause, str(miss["request"]), place]
