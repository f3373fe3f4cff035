"""Lesson 09: auditing an agent."""

from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ctxlab import views
from ctxlab.accounting.content import Json
from ctxlab.accounting.models import models
from ctxlab.accounting.usage import Usage, price
from ctxlab.audit import advice, explain, figures, findings, tables
from ctxlab.audit.bill import Bill, grouped
from ctxlab.audit.levers import Change
from ctxlab.audit.read import read_bill, read_threads
from ctxlab.audit.replay import Replay
from ctxlab.audit.report import bill_report, evidence
from ctxlab.audit.threads import Step, Thread, load_profile
from ctxlab.course.exercise import Exercise

RULES = " ".join(f"Rule {number}: check the order before you answer." for number in range(1, 401))
CURRENT_MODELS = [facts.id for facts in models() if facts.status == "current"]
_MODEL = "claude-opus-4-7"


@dataclass(frozen=True)
class Session:
    """Every thread of one session, the most expensive first."""

    threads: list[Thread]
    credit: str = ""
    scope: str = ""

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.threads)

    @cached_property
    def report(self) -> Json:
        return explain.pooled(self.threads) | advice.advise(self.threads)

    @cached_property
    def main_thread(self) -> Json:
        return explain.summary(self.threads[0])

    @property
    def usd(self) -> float:
        return sum(thread.usd for thread in self.threads)

    @property
    def last_request(self) -> Step:
        return next(each for each in reversed(self.threads[0].requests) if each.multiplier)

    def figure(self, name: str) -> Figure:
        origin = evidence(thread.simulated for thread in self.threads)
        made: Figure = getattr(figures, name)(self.main_thread, origin, self.credit)
        return made


def published() -> Session:
    profile = load_profile("long-session-1h-cache")
    return Session(list(profile.threads), profile.credit, profile.credit)


def session_in(path: Any, session: Any = None) -> Session:
    """A session of the reader's own, by default the most expensive. With no path, the published one."""
    if path is None:
        return published()
    bill = read_bill(str(path))
    whole = bill_report(bill)
    if not whole["total"]["usd"]:
        raise ValueError(f"{path} holds no request with a price. {' '.join(whole['lower_bound_because'])}")
    threads = _conversation(bill, session)
    if not threads or not threads[0].usd:
        raise ValueError(f"Session {session} holds no request with a price.")
    name = threads[0].session
    scope = [f"This is session {name}."]
    if (sessions := len(whole["by_session"])) > 1:
        rank = "the most expensive conversation" if session is None else "one conversation"
        scope = [
            f"This is session {name}, {rank} in {sessions:,} sessions that cost "
            f"{views.dollars(whole['total']['usd'])} in all. Set `session` to see another."
        ]
    return Session(threads, scope=" ".join([*scope, *whole["lower_bound_because"]]))


def _conversation(bill: Bill, session: Any) -> list[Thread]:
    """The threads of a session. One that was resumed goes by the name of its last file."""
    sessions = grouped(read_threads(bill), attrgetter("session"))
    if session is None:
        threads = max(sessions.values(), key=lambda own: sum(thread.usd for thread in own))
    else:
        own = bill.of_session(str(session))
        threads = sessions.get(own.exchanges[0].session) or read_threads(own)
    return sorted(threads, key=lambda thread: -thread.usd)


def sentences(*lines: str) -> tuple[Any, ...]:
    return tuple(views.say("{line}", line=line) for line in lines)


def _table(table: tables.Table) -> Any:
    header, *rows = table.rows
    return views.table(pd.DataFrame(rows, columns=list(header)).set_index(header[0]))


def overview(session: Session) -> tuple[Any, ...]:
    rows = [
        {"thread": each.name, "requests": len(each.requests), "usd": each.usd if each.priced else None}
        for each in session.threads
    ]
    requests = findings.counted(sum(len(thread.requests) for thread in session.threads), "request")
    words = f"{requests} in {findings.counted(len(rows), 'thread')} cost {views.dollars(session.usd)}."
    listed = views.table(pd.DataFrame(rows[:10]).set_index("thread"), {"usd": "$"}) if len(rows) > 1 else None
    return *sentences(f"{words} {session.scope}"), listed


def cause_and_change(session: Session) -> tuple[Any, ...]:
    report = session.report
    why = views.say("**Why.** {why}", why=findings.largest_part(report))
    misses = sentences(" ".join(findings.misses(report["misses"], session.usd)))
    return why, *misses, *how_to(report["replay"]["recommended"], report["replay"], "Try first: ")


def late_against_early(session: Session) -> float | None:
    ends = session.main_thread["early_and_late"]
    return ends[1]["usd"] / ends[0]["usd"] if ends and all(end["usd"] for end in ends) else None


def growth(session: Session) -> tuple[Any, ...]:
    if not (ends := session.main_thread["early_and_late"]):
        return sentences("No thread is long enough to compare its early requests with its late ones.")
    table = tables.early_and_late(*ends)
    return *sentences(f"{table.title}."), _table(table)


def contents(session: Session) -> tuple[Any, ...]:
    parts = session.report["input_usd_by_part"]
    largest, results = next(iter(parts)), sum(usd for part, usd in parts.items() if part.endswith("results"))
    words = views.say(
        "The most expensive part of the input is the **{largest}**, at {usd:$}. Tool results make "
        "{share:.0%} of the input bill.",
        largest=largest,
        usd=parts[largest],
        share=results / (sum(parts.values()) or 1),
    )
    items = session.report["prefix"]
    return session.figure("context"), words, _table(tables.prefix(items)) if items else None


def top(rows: list[Json], columns: list[str]) -> Any:
    if not rows:
        return views.say("There are none in this log.")
    return views.table(pd.DataFrame(rows[:5], index=range(1, len(rows[:5]) + 1))[columns], {"usd": "$"})


def misses(report: Json) -> tuple[Any, ...]:
    return sentences(*findings.misses(report["misses"], sum(report["usd_by_class"].values())))


def how_to(option: Json | None, replay: Json, opening: str = "") -> tuple[Any, ...]:
    if not option:
        return sentences(findings.nothing_to_try(replay))
    name = opening + " + ".join(option["levers"])
    words = views.say(
        "**{name}.** {saving}", name=name[0].upper() + name[1:], saving=findings.saving(option, replay)
    )
    return words, views.code(code) if (code := findings.to_paste(option)) else None


def levers(session: Session) -> tuple[Any, ...]:
    replay = session.report["replay"]
    if all(option["model"] for option in replay["options"]):
        return sentences("No setting would have changed this session's bill.")
    return figures.savings(replay, session.credit), *sentences(*findings.weighed(replay))


def compared(session: Session, change: Change) -> tuple[Any, ...]:
    """The session as logged and under a change, with what to paste."""
    replay = session.replay
    change.check(replay.claude_code)
    both = pd.DataFrame([replay.unchanged, replay.outcome(change)], index=["as logged", "changed"])
    table = views.table(both[["usd", "peak_context", "compactions"]], {"usd": "$"})
    return table, how_to(
        advice.option(replay, change, check_each=True), session.report["replay"]
    ) if change.stated() else None


def _saved_by_compacting(case: Any) -> float:
    return published().replay.saved(Change(compact=400_000), case)


one_result = Exercise(
    expected=lambda: price(Usage(cache_write_1h=10_000, cache_read=199 * 10_000), _MODEL),
    hint="One request writes the result to the cache. Each of the others reads it.",
    working="One write at $10 a million and 199 reads at $0.50: $0.10 + $0.995.",
    misses=lambda: {
        price(Usage(cache_write_1h=10_000), _MODEL): "That is its arrival. It is then read 199 times.",
        price(Usage(input=200 * 10_000), _MODEL): "That is with no cache. Reads cost a tenth of input.",
        price(Usage(cache_read=200 * 10_000), _MODEL): "Nearly: the first request writes it, for $0.10.",
    },
)

one_miss = Exercise(
    expected=lambda: price(Usage(cache_write_1h=400_000), _MODEL) - price(Usage(cache_read=400_000), _MODEL),
    hint="Price the 400,000 tokens as a one-hour write and as a read, and subtract.",
    working="0.4 million × ($10 − $0.50). That is the price of 19 more warm requests.",
    misses=lambda: {
        price(Usage(cache_write_1h=400_000), _MODEL): "That is the write. A hit would not have been free.",
        price(Usage(cache_write_5m=400_000), _MODEL)
        - price(Usage(cache_read=400_000), _MODEL): "That is a five-minute write. An hour costs 2× input.",
    },
)

later_compaction = Exercise(
    expected=lambda: _saved_by_compacting("worst"),
    hint="Call published.replay.saved with a Change and the name of a case.",
    working='published.replay.saved(Change(compact=400_000), "worst").',
    misses=lambda: {
        _saved_by_compacting("best"): 'That is the best case. Pass "worst".',
        _saved_by_compacting("middle"): 'That is the middle case, which is the default. Pass "worst".',
    },
)
