"""Lesson 08: the simulated bill of delegating, and the exercises."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting import models
from ctxlab.accounting.billing import Row
from ctxlab.accounting.cache import SECONDS
from ctxlab.accounting.policies import at_least
from ctxlab.accounting.session import described, run_session, total_usd
from ctxlab.accounting.usage import price
from ctxlab.course.exercise import Exercise, usd
from ctxlab.course.parameters import key_in as key_in
from ctxlab.experiments.settings import settings as settings
from ctxlab.views import style
from ctxlab.views.results import Shown, code, say, table


@dataclass(frozen=True)
class Job:
    """A parent reads some files, one a turn, then works on. Sizes are in tokens."""

    parent: int = 30_000  # Its context beforehand, already cached.
    subagent: int = 10_000  # The subagent's own system prompt and tools, not yet cached.
    file: int = 4_000
    call: int = 150  # The output of an ordinary turn.
    prompt: int = 400  # The parent writes this for the subagent.
    report: int = 600  # The findings, written by whoever read the files.
    later_turns: int = 10
    seconds_a_turn: float = 10


def bills(counts: Iterable[int], model: str, job: Job, *, cached: bool = True) -> pd.DataFrame:
    """For each number of files, inline and delegated: the parent's last context, and the whole bill."""
    at_least(0, **vars(job))
    counts = list(counts)
    for files in counts:
        at_least(1, files=files)

    pace, later = job.seconds_a_turn, [job.call] * job.later_turns

    def session(outputs: list[int], results: list[int], **more: Any) -> list[Row]:
        turns = described(len(outputs), model, output=outputs, result=dict(enumerate(results, 1)), **more)
        return run_session(turns, ttl="5m" if cached else None)

    @cache
    def waiting_parent(cache_expires: bool) -> list[Row]:
        """The files change the parent's bill only if its cache expires while it waits for the report."""
        gaps = [SECONDS["5m"] if cache_expires else 0, *[pace] * (1 + job.later_turns)]
        return session([job.prompt, job.call, *later], [job.report], base=job.parent, gap=gaps, warm=True)

    # A subagent with fewer files makes the same requests, until the one that it answers with its report.
    most = max(counts, default=0)
    reader = session([job.call] * (most + 1), [job.file] * most, base=job.subagent, task=job.prompt, gap=pace)

    rows = []
    for files in counts:
        reading, contents = [*[job.call] * files, job.report], [job.file] * files
        inline = session([*reading, *later], contents, base=job.parent, gap=pace, warm=True)
        reporting = reader[files]._replace(output=job.report)
        child = [*reader[:files], reporting._replace(usd=price(reporting.usage, model))]
        parent = waiting_parent((len(child) + 1) * pace >= SECONDS["5m"])
        for way, own, every in (("inline", inline, inline), ("delegated", parent, parent + child)):
            fits = all(request.fits for request in every)
            rows.append(
                {
                    "files": files,
                    "way": way,
                    "context": own[-1].context,
                    "usd": total_usd(every),
                    "fits": fits,
                }
            )
    return pd.DataFrame(rows).assign(source="simulated", model=model)


def savings(priced: pd.DataFrame) -> pd.Series:
    """Dollars saved by delegating, by number of files. A way that overflows the window costs infinity."""
    possible = priced.assign(usd=priced["usd"].where(priced["fits"], float("inf")))
    ways = possible.pivot(index="files", columns="way", values="usd")
    return ways["inline"] - ways["delegated"]


def _cheaper(priced: pd.DataFrame) -> dict[Any, str]:
    return {
        files: "neither" if pd.isna(saved) else "delegated" if saved > 0 else "inline"
        for files, saved in savings(priced).items()
    }


def best_ways(priced: pd.DataFrame) -> dict[str, str]:
    """Each stretch of counts and its cheaper way, such as {"1 to 5 files": "inline"}, or "neither" fits.

    A stretch ends at the last count that was priced, because the answer can change again after it.
    """
    best = _cheaper(priced)
    return {_counts(list(files)): way for way, files in groupby(best, best.__getitem__)}


def _counts(files: list[int]) -> str:
    if len(files) > 1:
        return f"{files[0]:,} to {files[-1]:,} files"
    return "1 file" if files == [1] else f"{files[0]:,} files"


def _open_ended(stretches: str, priced: pd.DataFrame) -> str:
    return stretches.replace(f" to {priced['files'].max():,} files", " or more files")


def _bills_until_full(files: int, model: str, job: Job, cached: bool) -> pd.DataFrame:
    """The bills at `files`, and on both sides of each change in the cheaper way, until neither way fits.

    Pricing thousands of counts would be slow, so this prices a spread and halves each gap that has a change.
    """
    too_many = max(files, models.model(model).window // max(job.file + job.call, 1)) + 2
    counts = {*range(1, 21), *(round(20 * 1.25**step) for step in range(60)), files, too_many - 1, too_many}
    if job.seconds_a_turn:  # The saving drops at the count where the parent's cache expires.
        turns_to_expire = int(SECONDS["5m"] // job.seconds_a_turn)
        counts.update(range(turns_to_expire - 3, turns_to_expire + 1))
    counts, priced = {count for count in counts if 1 <= count <= too_many}, []
    while counts:
        priced.append(bills(counts, model, job, cached=cached))
        best = _cheaper(pd.concat(priced))
        counts = {(a + b) // 2 for a, b in pairwise(best) if best[a] != best[b] and b - a > 1}
    return pd.concat(priced)


def bills_figure(priced: pd.DataFrame) -> Figure:
    made, (context, bill) = style.figure(2, size=(9, 3.8))
    for index, (way, rows) in enumerate(priced.groupby("way", sort=False)):
        look = style.line_style(index) | {"marker": ""}
        context.plot(rows["files"], rows["context"].where(rows["fits"]), label=way, **look)
    context.set(xlabel="Files read", ylabel="Parent's last prompt, tokens", ylim=(0, None))
    context.legend(frameon=False, loc="upper left")
    style.in_tokens(context.yaxis)

    saved = savings(priced).loc[lambda each: each.abs() < float("inf")]
    bill.bar(saved.index, saved, color=[style.BLUE if each > 0 else style.RED for each in saved])
    bill.axhline(0, color=style.BLACK, linewidth=0.8)
    bill.set(xlabel="Files read", ylabel="Saved by delegating, all agents")
    style.in_dollars(bill.yaxis)

    pays = " and ".join(counts for counts, way in best_ways(priced).items() if way == "delegated")
    pays = _open_ended(pays, priced)
    title = f"Delegating keeps the parent's prompt flat, and {f'pays at {pays}' if pays else 'does not pay'}"
    cut = "" if priced["fits"].all() else ". Nothing is drawn where the window is full"
    return style.finish(made, title, f"{style.origin(priced)}, 5-minute cache{cut}")


def advice(files: int, model: str, job: Job, *, cached: bool = True) -> tuple[Shown, ...]:
    """The reader's job both ways, and a rule to paste. Both come from one table, so they cannot disagree."""
    at_least(1, files=files)
    priced = _bills_until_full(files, model, job, cached)
    saved, mine = savings(priced)[files], priced[priced["files"] == files].set_index("way")
    verdict = {
        (True, True): "Delegating **saves {usd:$3}**" if saved > 0 else "Delegating **costs {usd:$3} more**",
        (False, True): "**Only delegating fits** the window",
        (True, False): "**Only reading inline fits** the window",
        (False, False): "**Neither way fits** the window",
    }[tuple(mine["fits"])]
    billed = mine["usd"].astype(object).where(mine["fits"], "does not fit")
    shown = pd.DataFrame({"parent's last prompt": mine["context"], "bill (simulated)": billed})
    actions = {"inline": "read them yourself", "delegated": "use a subagent", "neither": "split the task"}
    rule = [
        f"When a task means reading files of about {job.file:,} tokens:",
        *(f"- {_open_ended(stretch, priced)}: {actions[way]}." for stretch, way in best_ways(priced).items()),
        f"Give a subagent every fact that it needs, and ask for a report of at most {job.report:,} tokens.",
    ]
    return (
        say(verdict + " on your job.", usd=abs(saved)),
        table(shown, {"bill (simulated)": "$3"}),
        say("A rule for the parent's system prompt. It says to split a task that overflows the window."),
        code("\n".join(rule)),
    )


SPARED = 80_000 - 600

carrying = Exercise(
    expected=lambda: 30 * usd(cache_read=SPARED),
    hint="Only the difference in context counts, and it is read from the cache on each of the 30 turns.",
    working="The parent carries 79,400 fewer tokens, at $0.10 a million, 30 times.",
    misses=lambda: {
        30 * usd(input=SPARED): "That is the uncached price. The files are in the cache.",
        usd(cache_read=SPARED): "That is one turn. The context is sent on all 30.",
    },
)

blind_spot = Exercise(
    expected=lambda: "order",
    hint='Answer "schema", "order" or "prompt". What would a check have to read to know that "air" is wrong?',
    working="Only a check that reads the order can tell a wrong allowed value from the right one.",
    misses=lambda: {
        "schema": '"air" is allowed, and is right for other orders, so no schema can reject it.',
        "prompt": "A second look sees what the generator saw, so it tends to miss the same things.",
    },
)
