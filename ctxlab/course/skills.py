"""Lesson 05: Skills."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ctxlab.accounting.session import Turn, described, run_session, usd_in_traffic
from ctxlab.agent.skills import EXAMPLES, Skill, levels, problems, read_skills
from ctxlab.course.evidence import credit, credited, gates, key_in, percent
from ctxlab.course.exercise import CLAUDE, Exercise
from ctxlab.experiments.intervals import accuracy, paired
from ctxlab.experiments.published import study
from ctxlab.experiments.scoring import SCORED
from ctxlab.experiments.triggers import NONE, mistake_rates
from ctxlab.views import style
from ctxlab.views.differences import difference, difference_figure
from ctxlab.views.results import Shown, code, say, table
from ctxlab.views.text import dollars

__all__ = ["EXAMPLES", "key_in"]

SYSTEM, REQUEST, OUTPUT, RESULT = 2_000, 200, 200, 500  # Tokens of the task that is priced.
WAYS = ("all in the prompt", "all, cached", "on demand, cached")


def library(folder: str | None) -> list[Skill]:
    skills = read_skills(folder or EXAMPLES)
    if all(skill.error for skill in skills):
        raise ValueError(f"No Skill could be read. The first: {skills[0].error}")
    return skills


def sizes(skills: list[Skill]) -> pd.DataFrame:
    return levels([skill for skill in skills if not skill.error], CLAUDE)


def report(skills: list[Skill]) -> tuple[Any, ...]:
    tokens = sizes(skills)
    always = say(
        "Always loaded: **{metadata:,} of {all:,} tokens**.",
        metadata=tokens["metadata"].sum(),
        all=tokens.drop(columns="scripts").to_numpy().sum(),
    )
    return table(tokens), always, "\n".join(problems(skills, CLAUDE) or ["No documented limit is broken."])


def three_ways(
    skills: int,
    metadata: float = 100,
    body: float = 2_500,
    used: int = 1,
    steps: int = 10,
    tasks_a_day: int = 0,
    model: str = CLAUDE,
) -> dict[str, float]:
    """The dollars of one task. Other tasks keep the prefix warm, so with none a day it starts cold."""
    sessions = _sessions(skills, metadata, body, used, steps, model)
    return {
        way: usd_in_traffic(turns, tasks_a_day, ttl="5m" if "cached" in way else None)
        for way, turns in sessions.items()
    }


def _sessions(
    skills: int, metadata: float, body: float, used: int, steps: int, model: str
) -> dict[str, list[Turn]]:
    def task(base: float, loads: int) -> list[Turn]:
        # Each Skill that is loaded takes one more request, whose tool result is its body.
        results = [round(body)] * loads + [RESULT] * steps
        return described(
            len(results), model, base=SYSTEM + round(base), task=REQUEST, output=OUTPUT, result=results
        )

    pasted = task(skills * (metadata + body), 0)
    return dict(zip(WAYS, (pasted, pasted, task(skills * metadata, min(used, skills))), strict=True))


def library_figure(bills: dict[int, dict[str, float]]) -> Figure:
    """`bills` has `three_ways` for each size of library."""
    made, ax = style.figure(size=(8.5, 3.8))
    counts = list(bills)
    for index, way in enumerate(WAYS):
        ax.plot(counts, [bill[way] for bill in bills.values()], label=way, **style.line_style(index))
    ax.set(xscale="log", yscale="log", xlabel="Skills in the library", ylabel="cost of a task")
    ax.set_xticks(counts, map(str, counts))
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.minorticks_off()
    style.in_dollars(ax.yaxis)
    style.name_lines(ax)
    pasted, cached, on_demand = map(dollars, bills[counts[-1]].values())
    title = f"A task with {counts[-1]} Skills: {pasted} pasted, {cached} cached, {on_demand} on demand"
    caption = f"Simulated: {CLAUDE}, ten steps, 2,500-token bodies, one Skill used, from a cold cache"
    return style.finish(made, title, caption)


def advice(
    skills: int,
    metadata_tokens: float,
    body_tokens: float,
    skills_used: int,
    steps: int,
    tasks_a_day: int,
    priced_as: str,
) -> tuple[Shown, Shown, Shown]:
    """What a library costs each way, which to choose, and the code."""
    if skills_used > skills:
        raise ValueError(f"A task cannot use {skills_used:,} Skills of {skills:,}.")
    task = skills, metadata_tokens, body_tokens, skills_used, steps
    _, *cached_ways = _sessions(*task, priced_as).values()
    pasted_fits, on_demand_fits = (run_session(turns, ttl=None)[-1].fits for turns in cached_ways)
    if not (pasted_fits or on_demand_fits):
        raise ValueError(f"This task outgrows the window of {priced_as} either way. See lesson 07.")
    bills = three_ways(*task, tasks_a_day, priced_as)
    pasted = skills * (metadata_tokens + body_tokens)
    tokens = [pasted, pasted, skills * metadata_tokens + skills_used * body_tokens]
    ways = pd.DataFrame(
        {"Skill tokens in context": [round(count) for count in tokens], "a task": bills.values()}, WAYS
    )
    ways["30 days"] = ways["a task"] * 30 * tasks_a_day
    cached, on_demand = ways["30 days"].iloc[1:]
    is_pasting = pasted_fits and (cached < on_demand or not on_demand_fits)
    sentence = say(
        "**{choice}.** In 30 days these tasks cost **{on_demand:$}** with Skills on demand{too_long}, and "
        "**{cached:$}** with all of them pasted and cached{warning}.\n\n"
        "Simulated, with a {system:,}-token system prompt, "
        "steps that write {output} tokens and get {result} back, and tasks at random times.",
        choice=("Pasting is cheaper" if on_demand_fits else "Paste them")
        if is_pasting
        else "Load them on demand",
        on_demand=on_demand,
        cached=cached,
        too_long="" if on_demand_fits else ", which would outgrow the window",
        warning="" if pasted_fits else ", which would outgrow the window",
        system=SYSTEM,
        output=OUTPUT,
        result=RESULT,
    )
    paste = _PASTED if is_pasting else _ON_DEMAND
    return sentence, table(ways, {"a task": "$4", "30 days": "$"}), code(paste)


_PASTED = """\
from ctxlab.agent.skills import read_skills

text = "\\n\\n".join(f"{skill.description}\\n{skill.body}" for skill in read_skills(".claude/skills"))
system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]"""
_ON_DEMAND = """\
from ctxlab.agent.skills import listing, read_skills

skills = {skill.name: skill for skill in read_skills(".claude/skills")}
text = listing((name, skill.description) for name, skill in skills.items())
system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]
# Give the model a tool that takes a name and returns skills[name].body."""


def trigger_figure(rows: pd.DataFrame) -> Figure:
    """Missed and false triggers for each style of description."""
    rates = mistake_rates(rows)
    made, axes = style.figure(2, size=(8.5, 3.2), sharex=True, sharey=True)
    panels = {
        "missed": "Missed: the needed Skill was not loaded",
        "false": "False: a Skill loaded, none needed",
    }
    for ax, (mistake, heading) in zip(axes, panels.items(), strict=True):
        styles = rates.xs(mistake)
        for index, (_, row) in enumerate(styles.iterrows()):
            look = style.line_style(index)
            style.interval(ax, index, row["low"], row["high"], look["color"], shape="across")
            ax.plot(row["rate"], index, clip_on=False, **look)
            ax.annotate(f"{row['wrong']:.0f} of {row['n']:.0f}", (row["low"], index - 0.15), fontsize=9)
        ax.set_yticks(range(len(styles)), styles.index)
        ax.set(xlim=(-0.02, 1), ylim=(len(styles) - 0.5, -0.6), xlabel="share of requests")
        style.heading(ax, heading)
        style.in_percent(ax.xaxis)
    vague, precise = (percent(rates["rate"]["missed", name]) for name in ("vague", "precise"))
    title = f"Vague descriptions missed {vague} of the Skills needed, and precise ones {precise}"
    caption = f"{style.origin(rows)}. Lines are 95% intervals that allow for requests sharing a Skill"
    return style.finish(made, title, caption)


def verdict(rows: pd.DataFrame, loading: pd.DataFrame, declining: pd.DataFrame) -> tuple[Shown, ...]:
    """`loading` and `declining` are `paired` against the vague style, where a Skill is needed and is not."""
    loads, declines = (
        {str(row["style"]): difference(row, "requests") for _, row in changes.iterrows()}
        for changes in (loading, declining)
    )
    return (
        say(
            "Against vague descriptions, the share of needed Skills that load is **{precise}** with precise "
            "ones. With broad ones it is {broad}.",
            **loads,
        ),
        say(
            "The share of other requests that rightly load nothing is {precise} with precise descriptions. "
            "With broad ones it is **{broad}**.",
            **declines,
        ),
        say(
            "In counts, broad descriptions fired on {false[wrong]:.0f} of the {false[n]:.0f} requests that "
            "needed nothing, and missed {missed[wrong]:.0f} of the {missed[n]:.0f} that needed a Skill.",
            **{str(name): row for name, row in mistake_rates(rows).xs("broad", level=1).iterrows()},
        ),
        gates(rows, easiest=rows[rows["style"] == "precise"]),
    )


def mistakes(rows: pd.DataFrame, descriptions: str, mistake: str) -> tuple[Shown, Shown | None]:
    """One style's "false" or "missed" triggers, counted by the kind of request, and the first of them."""
    asked = rows[(rows["style"] == descriptions) & ((rows["needs"] == NONE) == (mistake == "false"))]
    scored = asked[asked["outcome"].isin(SCORED)]
    is_wrong = scored["outcome"] == "wrong"
    counts = [f"{wrong.sum()} of {len(wrong)} ({kind})" for kind, wrong in is_wrong.groupby(scored["kind"])]
    sentence = say(
        "Wrong: {counts}. {origin}." + " Here are the first eight." * bool(is_wrong.sum() > 8),
        counts=", ".join(counts) or "no request was answered",
        origin=style.origin(asked),
    )
    return sentence, table(scored[is_wrong][["text", "needs", "reply"]].head(8)) if is_wrong.any() else None


def on_claude() -> tuple[Figure, Shown, Shown]:
    trials = study("skill_triggers")
    loaded = accuracy(trials.rows, "description").set_index("description")["accuracy"]
    changes = paired(trials.rows, "description", on="item", baseline="passive")
    sentence = say(
        "Claude loaded a Skill {passive:.0%} of the time with passive descriptions, {expanded:.0%} with "
        "expanded ones and {directive:.0%} with directive ones. "
        "Request by request, directive against passive is **{change}**.",
        **{str(name): share for name, share in loaded.items()},
        change=difference(changes.set_index("description").loc["directive"], "requests"),
    )
    return difference_figure(credited(changes, trials), "passive descriptions"), sentence, credit(trials)


tokens_in_context = Exercise(
    expected=lambda: 40 * 100 + 3_000 + 150,
    hint="Add what is always loaded, what was triggered, and what came back from the script.",
    working="40 × 100 of metadata, one 3,000-token body, and the script's 150 tokens of output.",
    misses=lambda: {
        40 * 100 + 3_000 + 150 + 6_000: "A script that is run is not read: only its output counts.",
        40 * 100 + 3_000: "The script's output comes back as a tool result, and that counts.",
        100 + 3_000 + 150: "The metadata of all 40 is loaded, whether they trigger or not.",
    },
)

listing_budget = Exercise(
    expected=lambda: 200_000 // 100 // 100,
    hint="Take 1% of the window, then see how many 100-token entries it holds.",
    working="1% of 200,000 is 2,000 tokens. Past that, some Skills are listed without a description.",
    misses=lambda: {100: "That is for a window of 1,000,000 tokens.", 2_000: "That is tokens, not Skills."},
)

surfaces = Exercise(
    expected=lambda: "b",
    hint='Answer "a", "b" or "c".',
    working="API Skills belong to the workspace, and no surface copies its Skills to another.",
    misses=lambda: {
        "a": "The upload belongs to the workspace, not to the key that made it.",
        "c": "Claude Code reads Skills from folders on disk. An upload to the API does not put one there.",
    },
)
