"""Lesson 05: what a library of Skills costs, and the exercises."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ctxlab.accounting.billing import Turn
from ctxlab.accounting.session import described, run_session, usd_in_traffic
from ctxlab.agent.skills import EXAMPLES, levels, problems, read_skills
from ctxlab.course.exercise import CLAUDE, Exercise
from ctxlab.course.parameters import key_in
from ctxlab.views import style
from ctxlab.views.results import Shown, code, say, table
from ctxlab.views.text import dollars

__all__ = ["EXAMPLES", "key_in"]

SYSTEM, REQUEST, OUTPUT, RESULT = 2_000, 200, 200, 500  # Tokens of the task that is priced.
WAYS = ("pasted, no cache", "pasted", "on demand")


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
        way: usd_in_traffic(turns, tasks_a_day, ttl=None if "no cache" in way else "5m")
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
    _, pasted, on_demand = map(dollars, bills[counts[-1]].values())
    title = f"With {counts[-1]} Skills and caching, a task costs {pasted} pasted and {on_demand} on demand"
    caption = f"Simulated: {CLAUDE}, ten steps, 2,500-token bodies, one Skill used, from a cold cache"
    return style.finish(made, title, caption)


class Calculator:
    """Counts and prices a library: the Skills under `path`, or else the examples."""

    def __init__(self, path: str | Path | None = None) -> None:
        self.path = Path(path).expanduser().absolute() if path else EXAMPLES
        self.library = read_skills(self.path)
        if all(skill.error for skill in self.library):
            raise ValueError(f"No Skill could be read. The first: {self.library[0].error}")
        self.offered = [skill for skill in self.library if not skill.error and not skill.manual]

    def report(self) -> tuple[Shown, Shown, str]:
        tokens = levels([skill for skill in self.library if not skill.error], CLAUDE)
        always = say(
            "Always loaded: **{metadata:,} of {all:,} tokens**.",
            metadata=tokens["metadata"].sum(),
            all=tokens.drop(columns="scripts").to_numpy().sum(),
        )
        broken = problems(self.library, CLAUDE) or ["No documented limit is broken."]
        return table(tokens), always, "\n".join(broken)

    def advice(
        self,
        skills: int,
        metadata_tokens: float,
        body_tokens: float,
        skills_used: int,
        steps: int,
        tasks_a_day: int,
        priced_as: str,
    ) -> tuple[Shown, ...]:
        """The cost each way, which to choose, and the code. A size of 0 is counted."""
        if not self.offered:
            return (say("Only a user can start these Skills, so none is listed or paid for."),)
        if skills_used > skills:
            raise ValueError(f"A task cannot use {skills_used:,} Skills of {skills:,}.")
        counted = levels(self.offered, priced_as).mean()
        metadata, body = metadata_tokens or counted["metadata"], body_tokens or counted["body"]
        task = skills, metadata, body, skills_used, steps
        _, *cached_ways = _sessions(*task, priced_as).values()
        pasted_fits, on_demand_fits = (run_session(turns, ttl=None)[-1].fits for turns in cached_ways)
        if not (pasted_fits or on_demand_fits):
            raise ValueError(f"This task outgrows the window of {priced_as} either way. See lesson 07.")
        _, *bills = three_ways(*task, tasks_a_day, priced_as).values()
        tokens = [round(skills * (metadata + body)), round(skills * metadata + skills_used * body)]
        ways = pd.DataFrame({"Skill tokens": tokens, "a task": bills}, WAYS[1:]).rename_axis("simulated")
        pasted, on_demand = ways["30 days"] = ways["a task"] * 30 * tasks_a_day
        is_pasting = pasted_fits and (pasted < on_demand or not on_demand_fits)
        verdict = say(
            "**{choice}.** In 30 days these tasks cost **{on_demand:$}** with Skills on demand{too_long}, "
            "and **{pasted:$}** with all of them pasted{warning}.",
            choice=("Pasting is cheaper" if on_demand_fits else "Paste them")
            if is_pasting
            else "Load them on demand",
            on_demand=on_demand,
            pasted=pasted,
            too_long="" if on_demand_fits else ", which would outgrow the window",
            warning="" if pasted_fits else ", which would outgrow the window",
        )
        return verdict, table(ways, {"a task": "$4", "30 days": "$"}), self._snippet(is_pasting, priced_as)

    def _snippet(self, is_pasting: bool, model: str) -> Shown:
        is_ours = self.path == EXAMPLES
        return code(
            (_PASTED if is_pasting else _ON_DEMAND).format(
                ours="EXAMPLES, " * is_ours,
                path="EXAMPLES" if is_ours else repr(str(self.path)),
                request=_REQUEST.format(model=model),
            )
        )


_REQUEST = """\
cached = {{"cache_control": {{"type": "ephemeral"}}}}
system = [{{"type": "text", "text": "Your system prompt."}}, {{"type": "text", "text": text, **cached}}]
request = {{"model": "{model}", "max_tokens": 4_000, "system": system, **cached}}"""
_PASTED = """\
from ctxlab.agent.skills import {ours}offered

skills = offered({path})  # Leaves out those that only a user may start.
text = "\\n\\n".join(f"{{skill.name}}: {{skill.description}}\\n{{skill.body}}" for skill in skills)
{request}
# At each step: client.messages.create(**request, messages=messages)"""
_ON_DEMAND = """\
from ctxlab.agent.skills import {ours}descriptions, listing, offered, skill_tool

folder = {path}
text = "Load a skill when it fits the task:\\n" + listing(descriptions(folder).items())
{request}
tools = [skill_tool(offered(folder))]
# With ctxlab.agent.loop: run(client.messages.create, request | {{"messages": messages}}, tools)"""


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
