"""Lesson 08: subagents and verifiers."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import groupby, islice
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ctxlab.agent import loop
from ctxlab.agent.subagents import DELEGATE, Agent, Tree
from ctxlab.course.evidence import gates
from ctxlab.course.evidence import key_in as key_in
from ctxlab.course.exercise import CLAUDE, Exercise, usd
from ctxlab.experiments.delegation import OWN_PROMPT, PARENT_TURNS, Enquiry, Job
from ctxlab.experiments.intervals import accuracy, paired
from ctxlab.experiments.scoring import SCORED, declines
from ctxlab.experiments.settings import settings as settings
from ctxlab.experiments.verifiers import Order, parse
from ctxlab.views import style
from ctxlab.views.differences import difference
from ctxlab.views.results import Shown, code, say, table

type Create = Callable[..., Any]

BUILD_STATUS = loop.text_tool(
    "build_status", "Say whether a build has ended.", str, branch="Its branch."
).definition
_EXTRA_TRIES = 5  # How far past a limit each demonstration goes.


def savings(bills: pd.DataFrame) -> pd.Series:
    """Dollars saved by delegating, by number of files. A way that overflows the window costs infinity."""
    possible = bills.assign(usd=bills["usd"].where(bills["fits"], float("inf")))
    ways = possible.pivot(index="files", columns="way", values="usd")
    return ways["inline"] - ways["delegated"]


def paying_ranges(bills: pd.DataFrame) -> list[tuple[int, int]]:
    """The first and last number of files of each stretch in which delegating is cheaper, or alone fits."""
    saved: dict[Any, float] = savings(bills).to_dict()
    stretches = [list(files) for pays, files in groupby(saved, lambda files: saved[files] > 0) if pays]
    return [(files[0], files[-1]) for files in stretches]


def when_it_pays(bills: pd.DataFrame) -> str:
    """Such as "6 to 27 files, and 34 or more files". Empty if it never does."""
    most = bills["files"].max()

    def words(first: int, last: int) -> str:
        if last == most:
            return f"{first} or more files"
        if first < last:
            return f"{first} to {last} files"
        return "one file" if first == 1 else f"exactly {first} files"

    return ", and ".join(words(first, last) for first, last in paying_ranges(bills))


def bills_figure(bills: pd.DataFrame) -> Figure:
    made, (context, bill) = style.figure(2, size=(9, 3.8))
    for index, (way, rows) in enumerate(bills.groupby("way", sort=False)):
        look = style.line_style(index) | {"marker": ""}
        context.plot(rows["files"], rows["context"].where(rows["fits"]), label=way, **look)
    context.set(xlabel="Files read", ylabel="Parent's last prompt, tokens", ylim=(0, None))
    context.legend(frameon=False, loc="upper left")
    style.in_tokens(context.yaxis)

    saved = savings(bills).loc[lambda each: each.abs() < float("inf")]
    bill.bar(saved.index, saved, color=[style.BLUE if each > 0 else style.RED for each in saved])
    bill.axhline(0, color=style.BLACK, linewidth=0.8)
    bill.set(xlabel="Files read", ylabel="Saved by delegating, all agents")
    style.in_dollars(bill.yaxis)

    ranges = when_it_pays(bills)
    title = (
        f"Delegating keeps the parent's prompt flat, and {f'pays at {ranges}' if ranges else 'never pays'}"
    )
    cut = "" if bills["fits"].all() else ". Nothing is drawn where the window is full"
    return style.finish(made, title, f"{style.origin(bills)}, 5-minute cache{cut}")


def advice(bills: pd.DataFrame, mine: pd.DataFrame, job: Job) -> tuple[Shown, ...]:
    """The reader's own job both ways, every range in `bills` where delegating pays, and a rule to paste."""
    [saved] = savings(mine)
    verdict = {
        (True, True): "Delegating **saves {usd:$3}**" if saved > 0 else "Delegating **costs {usd:$3} more**",
        (False, True): "**Only delegating fits** the window",
        (True, False): "**Only reading inline fits** the window",
        (False, False): "**Neither way fits** the window",
    }[tuple(mine.set_index("way").loc[["inline", "delegated"], "fits"])]
    ranges, most = when_it_pays(bills), bills["files"].max()
    sentence = say(
        verdict + " on your job. Of the counts from 1 to {most}, it pays at **{ranges}**.",
        usd=abs(saved),
        most=most,
        ranges=ranges or "none",
    )
    ways = mine.set_index("way")
    billed = ways["usd"].astype(object).where(ways["fits"], "does not fit")
    shown = pd.DataFrame({"parent's last prompt": ways["context"], "bill (simulated)": billed})
    fixed = say(
        "An ordinary turn writes {call} tokens, and the prompt for the subagent {prompt}.", **vars(job)
    )
    return sentence, table(shown, {"bill (simulated)": "$3"}), fixed, *_rule(bills, job)


def _rule(bills: pd.DataFrame, job: Job) -> tuple[Shown, ...]:
    size, inline = f"of about {job.file:,} tokens", bills.query("way == 'inline' and fits")["files"]
    if ranges := when_it_pays(bills):
        rule = (
            f"Use a subagent when a task means reading {ranges.replace(', and', ', or')} {size}. "
            f"Give it every fact that it needs, and ask for a report of at most {job.report:,} tokens."
        )
    elif len(inline):
        rule = f"Read up to {inline.max()} files {size} yourself, without a subagent."
    else:
        return (say("Not even one file fits either way: shrink the parent or the files first."),)
    return say("A rule for the parent's prompt, which holds for the counts compared:"), code(rule)


def trip_limits(create: Create, *, max_depth: int, max_concurrent: int, budget_usd: float) -> pd.DataFrame:
    """Go past each of a tree's limits in turn, by calling its tool as a parent would."""
    if max(max_depth, max_concurrent) > 200:
        raise ValueError("This demonstration takes a depth and a concurrency of at most 200.")
    helper = Agent("helper", "Takes any job.", "Do the job, and report in one line.", delegates=["helper"])

    def new_tree(create: Create = create, budget_usd: float = 100) -> Tree:
        limits = {"max_depth": max_depth, "max_concurrent": max_concurrent}
        return Tree(create, {"model": CLAUDE, "max_tokens": 200}, [helper], budget_usd=budget_usd, **limits)

    def start(tree: Tree, depth: int = 0) -> dict[str, Any]:
        call = {"id": "toolu_1", "name": DELEGATE, "input": {"agent": "helper", "prompt": "Help."}}
        return loop.answer({DELEGATE: tree.delegate_tool(["helper"], depth)}, call)

    gate = threading.Event()
    busy = new_tree(lambda **request: gate.wait(60) and create(**request))
    with ThreadPoolExecutor(max_concurrent + _EXTRA_TRIES) as pool:
        jobs = [pool.submit(start, busy) for _ in range(max_concurrent + _EXTRA_TRIES)]
        list(islice(as_completed(jobs), _EXTRA_TRIES))  # Only a refusal can return while the gate is shut.
        gate.set()

    poor = new_tree(budget_usd=budget_usd)
    tries = {
        "depth: one under another": [start(new_tree(), depth) for depth in range(max_depth + 1)],
        "concurrency: all at once": [job.result() for job in jobs],
        "budget: one after another": [start(poor) for _ in range(15)],
    }
    rows = []
    for how, results in tries.items():
        refusals = [result["content"] for result in results if result.get("is_error")]
        ran, told = len(results) - len(refusals), refusals[0] if refusals else ""
        rows.append(
            {"limit (simulated)": how, "asked for": len(results), "ran": ran, "the rest were told": told}
        )
    return pd.DataFrame(rows)


def handoff(rows: pd.DataFrame, cases: Sequence[Enquiry]) -> tuple[Any, ...]:
    """Accuracy each way, what the missing fact costs, and whether the subagent said that it was missing."""
    scores = accuracy(rows, "way")
    made, ax = style.figure(size=(8.5, 3.1))
    names = [way if way == "inline" else f"delegated, {way}" for way in scores["way"]]
    ax.barh(names, scores["accuracy"].fillna(0), color=style.SERIES[: len(scores)], height=0.6)
    style.interval(ax, names, scores["low"], scores["high"], style.BLACK, shape="across")
    chance = 1 / len(cases[0].depots)
    ax.axvline(chance, color=style.BLACK, linewidth=0.8, linestyle=":")
    ax.text(chance, 1, "a guess", ha="center", va="bottom", transform=ax.get_xaxis_transform())
    ax.set(xlabel="Right depot", xlim=(0, 1.01), ylim=(len(scores) - 0.5, -0.5))
    style.in_percent(ax.xaxis)
    right = {row["way"]: f"{row['correct']} of {row['n']}" for row in scores.to_dict("records")}
    title = f"Right answers: {right['fact included']} with the fact, {right['fact left out']} without"
    style.finish(made, title, f"{style.origin(rows)}. 95% Wilson intervals")

    def against(baseline: str, way: str) -> str:
        return difference(
            paired(rows, "way", on="case", baseline=baseline).set_index("way").loc[way], "cases"
        )

    compared = say(
        "Without the fact, the subagent's accuracy is **{without}**. "
        "With it, against answering inline, it is {inline}.",
        without=against("fact included", "fact left out"),
        inline=against("inline", "fact included"),
    )
    blind = rows[(rows["way"] == "fact left out") & rows["outcome"].isin(SCORED)].to_dict("records")
    flagged = sum(declines(row["reply"]) for row in blind)
    guessed = say(
        "Not knowing the city, **{flagged} of {all}** replies said that they could not tell, and {guessed} "
        "answered anyway.",
        flagged=flagged,
        all=len(blind),
        guessed=len(blind) - flagged,
    )
    own = rows[rows["way"] == OWN_PROMPT].to_dict("records")
    stops = [getattr(row["message"], "stop_reason", None) for row in own]
    parents = say(
        "As the parent, the model called the subagent and then finished in **{finished} of {all}** cases, "
        "and told it the city in {told}. In {endless} it was still calling at its limit of {limit} turns. "
        "Against answering inline, its accuracy is {inline}.",
        finished=sum(bool(row["asked"]) and stop == "end_turn" for row, stop in zip(own, stops, strict=True)),
        endless=stops.count("tool_use"),
        limit=PARENT_TURNS,
        all=len(own),
        told=sum(cases[row["case"]].city in " ".join(row["asked"]) for row in own),
        inline=against("inline", OWN_PROMPT),
    )
    return made, compared, guessed, parents, gates(rows, easiest=rows[rows["way"] == "inline"])


def _last_round(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.query("round == round.max()")


def rounds_figure(rows: pd.DataFrame) -> Figure:
    made, (right, cost) = style.figure(2, size=(9, 3.7))
    scores = accuracy(rows, ["verifier", "round"])
    for index, (name, line) in enumerate(scores.groupby("verifier", sort=False)):
        look = style.line_style(index)
        place = line["round"] + (index - 1) * 0.07  # Apart, so that equal results do not hide each other.
        right.plot(place, line["accuracy"], **look)
        style.interval(right, place, line["low"], line["high"], look["color"])
        cost.plot(line["round"], line["tokens"], label=name, **look)
    right.set(ylabel="Fully correct", ylim=(0, 1.02))
    style.in_percent(right.yaxis)
    cost.set(ylabel="Tokens a task so far, in and out", ylim=(0, None))
    cost.legend(frameon=False, loc="lower right")
    for ax in made.axes:
        ax.set(xlabel="Round (1 is the first draft)", xticks=rows["round"].unique())
    last = _last_round(scores).to_dict("records")
    ends = ", ".join(f'{row["correct"]} of {row["n"]} under "{row["verifier"]}"' for row in last)
    return style.finish(made, f"Correct in the end: {ends}", f"{style.origin(rows)}. 95% Wilson intervals")


def verdicts(rows: pd.DataFrame) -> tuple[Shown, ...]:
    """What each verifier changed and cost, against the first one on the same drafts."""
    last, baseline = _last_round(rows), rows["verifier"].iloc[0]
    outcomes = last.pivot(index="task", columns="verifier", values="outcome")
    tokens = last.groupby("verifier")["tokens"].sum().to_dict()
    first = rows[(rows["verifier"] == baseline) & (rows["round"] == 1)]
    checks = gates(rows[rows["calls"] == rows["round"]], easiest=first[first["kind"] == "plain"])
    sentences = (
        say(
            "The verifier **{name}** fixed {fixed} of the drafts and broke {broken}, for {times:.1f} times "
            "the tokens. Against none, its accuracy is {words}.",
            name=name,
            fixed=((outcomes[baseline] == "wrong") & (outcomes[name] == "correct")).sum(),
            broken=((outcomes[baseline] == "correct") & (outcomes[name] == "wrong")).sum(),
            times=tokens[name] / tokens[baseline],
            words=difference(row, "orders"),
        )
        for name, row in paired(last, "verifier", on="task", baseline=baseline)
        .set_index("verifier")
        .iterrows()
    )
    return *sentences, checks


def by_kind(rows: pd.DataFrame) -> Shown:
    """Right drafts after the last round, by what the order needed converting."""
    scores = accuracy(_last_round(rows), ["kind", "verifier"]).set_index(["kind", "verifier"])
    counts = scores["correct"].astype(str) + " of " + scores["n"].astype(str)
    return table(counts.unstack(sort=False).rename_axis(index="order", columns=None))


def slipped_through(rows: pd.DataFrame, orders: Sequence[Order]) -> tuple[Shown, str | None]:
    """The drafts that are still wrong under the schema, and two that it accepts."""
    wrong = _last_round(rows).query("verifier == 'schema' and outcome == 'wrong'")
    slipped = wrong[wrong["valid"]].to_dict("records")
    if wrong.empty:
        return say("No draft was still wrong after the last round with the schema."), None
    sentence = say(
        "Of the {wrong} drafts that are still wrong, the schema flags {flagged} and **accepts {slipped}**.",
        wrong=len(wrong),
        flagged=len(wrong) - len(slipped),
        slipped=len(slipped),
    )
    examples = (_mistakes(orders[row["task"]], parse(row["draft"])) for row in slipped[:2])
    return sentence, "\n\n".join(examples) or None


def _mistakes(order: Order, draft: dict[str, Any]) -> str:
    wanted = order.answer
    faults = (
        f"  {key} is {draft.get(key, 'missing')}, and should be {wanted.get(key, 'left out')}"
        for key in wanted | draft
        if draft.get(key) != wanted.get(key)
    )
    return "\n".join([order.text, *faults])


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

fan_out = Exercise(
    expected=lambda: 3 + 3**2 + 3**3,
    hint="Count the subagents in each layer that the depth limit allows, and add the layers.",
    working="3 + 9 + 27. Depth alone bounds little, so the tree also needs the other two limits.",
    misses=lambda: {
        27: "That is the bottom layer alone.",
        12: "The main agent is depth 0, so there are three layers under it.",
        40: "That includes the main agent, which is not a subagent.",
        20: "Twenty is how many may run at once. One that finishes frees its place.",
    },
)

blind_spot = Exercise(
    expected=lambda: "order",
    hint='Answer "schema", "order" or "prompt". What would a check have to read to know that "air" is wrong?',
    working="Only a check that reads the order can tell a wrong allowed value from the right one.",
    misses=lambda: {
        "schema": '"air" is allowed, and is right for other orders, so no schema can reject it.',
        "prompt": "That reviewer has the generator's view of the task, and so its blind spots.",
    },
)
