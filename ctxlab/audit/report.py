"""The audit as plain data: what `--json` prints, and what the text and the page are made from."""

from collections import Counter
from collections.abc import Iterable
from datetime import date
from operator import attrgetter
from typing import TYPE_CHECKING

from ctxlab.accounting.content import Json
from ctxlab.audit.bill import UNDATED, Bill, grouped, subtotals, totals
from ctxlab.audit.exchange import SUMMARISER
from ctxlab.audit.read import Logs, opened

if TYPE_CHECKING:
    from ctxlab.audit.levers import Change

REPORT_VERSION = 1


def audit(source: Logs, *, text: bool = False) -> Json:
    """The bill of some traffic, its causes and what to change, as `ctxlab audit --json` prints them.

    `source` is a log, a folder of logs, several of those, or dicts of `timestamp`, `request` and `response`.
    With `text`, the report quotes the start of messages, and the words that changed before a cache miss.
    """
    with opened(source) as bill:
        return full_report(bill, text=text)


def bill_report(bill: Bill) -> Json:
    parts = list(subtotals(bill.exchanges))

    def by(attribute: str) -> Json:
        rows = {name: totals(group) for name, group in grouped(parts, attrgetter(attribute)).items()}
        return dict(sorted(rows.items(), key=lambda row: (-(row[1]["usd"] or 0), row[0])))

    total, by_model, sessions = totals(parts), by("model"), by("session")
    days = dict(sorted(by("day").items()))
    for part in sorted(parts, key=attrgetter("day"), reverse=True):
        sessions[part.session] |= {"project": part.project, "day": part.day}
    dated = [day for day in days if day != UNDATED]
    subagents = totals([part for part in parts if part.subagent])
    unpriced = [name for name, row in by_model.items() if row["unpriced_requests"]]
    threads = {(part.session, part.thread) for part in parts}
    summarisers = Counter(session for session, thread in threads if thread.startswith(SUMMARISER))
    compactions = Counter(session for session, _ in bill.compactions.values())
    unlogged = (compactions - summarisers).total()
    caveats = sorted({caveat for part in parts for caveat in part.caveats})
    shortfalls = {
        "No request was found. The calls may be in another file, or on other days.": not parts,
        "The log may hold only part of some output counts.": total["output_is_lower_bound"],
        f"Compactions whose own call is not in the logs: {unlogged:,}.": unlogged > 0,
        **dict.fromkeys(caveats, True),
        f"Unpriced, so counted in tokens only: {', '.join(unpriced)}. Add prices to models.toml.": unpriced,
        f"Lines or files skipped: {len(bill.skipped):,}.": bill.skipped,
    }
    reasons = [reason for reason, applies in shortfalls.items() if applies]
    return {
        "version": REPORT_VERSION,
        "evidence": evidence(part.simulated for part in parts),
        "period": {"from": dated[0], "to": dated[-1]} if dated else None,
        "total": total | {"usd_is_lower_bound": bool(reasons)},
        "lower_bound_because": reasons,
        "unpriced_models": unpriced,
        "skipped": [each._asdict() for each in bill.skipped],
        "subagents": subagents | {"share": (subagents["usd"] or 0) / (total["usd"] or 1)},
        "sums": totals([part for part in parts if part.is_sum]),
        "by_model": by_model,
        "by_project": by("project"),
        "by_day": days,
        "by_session": sessions,
    }


def evidence(simulated: Iterable[bool]) -> str:
    return " and ".join(sorted({"simulated" if each else "logged" for each in simulated})) or "logged"


def full_report(
    bill: Bill,
    *,
    thread: str | None = None,
    turn: int | None = None,
    text: bool = False,
    split: date | None = None,
    tried: "Change | None" = None,
    workers: int = 1,
) -> Json:
    """The totals, their causes and the replay. The report of one session also has its `threads`."""
    # Imported here because totals, which need none of this, are often all that is wanted.
    from ctxlab.audit import advice, explain, periods
    from ctxlab.audit.parallel import Workers

    with Workers(workers) as processes:
        threads, report = processes.read_threads(bill, text), bill_report(bill)
        sessions = list(report["by_session"])
        if (thread or turn is not None) and len(sessions) != 1:
            raise ValueError(f"These paths hold {len(sessions)} sessions. Choose one with --session ID.")
        report["change"] = periods.change(bill.exchanges, threads, split, processes.map)
        if thread:
            names = [each.name for each in threads]
            if thread not in names:
                raise ValueError(f"This session has no thread {thread!r}. It has: {', '.join(names[:20])}.")
            threads = [threads[names.index(thread)]]
        report |= explain.pooled(threads, processes.map) | advice.advise(threads, tried, processes.map)
    if len(sessions) == 1:
        summaries = [explain.summary(each, turn if each is threads[0] else None) for each in threads]
        report |= {"session": sessions[0], "threads": summaries}
    return report
