"""What delegating saves (a simulated bill) and what it loses (a fact that the prompt left out)."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import anthropic
import pandas as pd

from ctxlab.accounting.cache import SECONDS
from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import at_least, check_counts
from ctxlab.accounting.session import Row, described, run_session, total_usd
from ctxlab.accounting.usage import price
from ctxlab.agent.loop import text_tool
from ctxlab.agent.subagents import Agent
from ctxlab.experiments.rounds import Steps, in_rounds
from ctxlab.experiments.scoring import SCORED, Outcome, score_value, text_of
from ctxlab.experiments.settings import settings
from ctxlab.experiments.sweep import Trial, sweep
from ctxlab.experiments.verifiers import CITIES

QUESTION = "Which depot serves the customer's city?"
ANSWER_TOKENS = 200
PARENT_TURNS = 4
OWN_PROMPT = "parent's own prompt"
PARENT = "You run a parcel desk."
USE_A_TOOL = "Find out with a tool call, then tell me."  # Unless the user says so, a small model calls none.
ASK_DEPOTS = text_tool(
    "ask_depots",
    "Ask a subagent that knows which depot serves each city. It cannot see this conversation.",
    str,
    prompt="The question, with every fact that is needed to answer it.",
).definition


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


@dataclass(frozen=True)
class Enquiry:
    """A customer tells the parent where they are. A subagent knows which depot serves each city."""

    depots: dict[str, str]
    city: str
    parcel: int

    @property
    def agent(self) -> Agent:
        table = "\n".join(f"{city} is served by depot {depot}." for city, depot in self.depots.items())
        system = f"You know which depot serves each city:\n{table}\nAnswer in one short sentence."
        return Agent("depots", "Knows which depot serves each city.", system)

    @property
    def conversation(self) -> list[dict[str, str]]:
        return [
            {
                "role": "user",
                "content": f"A customer in {self.city} is asking about late parcel {self.parcel}.",
            },
            {"role": "assistant", "content": "What do you need to know?"},
            {"role": "user", "content": QUESTION},
        ]

    @property
    def prompts(self) -> dict[str, str]:
        return {"fact left out": QUESTION, "fact included": f"The customer is in {self.city}. {QUESTION}"}

    def score(self, message: Any) -> Outcome:
        rivals = [depot for city, depot in self.depots.items() if city != self.city]
        return score_value(text_of(message), self.depots[self.city], rivals)


def cases(count: int, seed: int = 0) -> list[Enquiry]:
    """The customer's city takes each place in the table in turn, so that no fixed guess beats chance."""
    check_counts(case_count=count)
    draw, made = random.Random(seed), []
    for number in range(count):
        cities, depots = draw.sample(CITIES, len(CITIES)), draw.sample(range(100, 1000), len(CITIES))
        table = dict(zip(cities, map(str, depots), strict=True))
        made.append(Enquiry(table, cities[number % len(cities)], parcel=draw.randrange(10_000, 100_000)))
    return made


def trials(model: str, chosen: Iterable[Enquiry]) -> list[Trial]:
    """Each case three ways: answered within the conversation, and delegated with each of its two prompts."""
    made = []
    for number, case in enumerate(chosen):
        requests = {"inline": {"system": case.agent.system, "messages": case.conversation}}
        requests |= {way: case.agent.request(prompt) for way, prompt in case.prompts.items()}
        for way, request in requests.items():
            labels = {"case": number, "way": way}
            made.append(Trial(settings(model, ANSWER_TOKENS) | request, case.score, labels, group=number))
    return made


def handoffs(client: anthropic.Anthropic, model: str, chosen: Sequence[Enquiry]) -> pd.DataFrame:
    """The rows of `trials`, and a fourth way: the model, as the parent, decides what to tell the subagent.

    Those rows hold the parent's last reply, and in `asked` the prompts that it wrote.
    """
    fixed, rows = sweep(client, trials(model, chosen)), []

    def run(number: int, case: Enquiry) -> Steps[None]:
        asked: list[str] = []
        row = yield from _parent(settings(model, ANSWER_TOKENS), case, asked)
        rows.append(row | {"case": number, "way": OWN_PROMPT, "asked": asked})

    in_rounds([run(number, case) for number, case in enumerate(chosen)], partial(sweep, client))
    return pd.concat([fixed, pd.DataFrame(rows).sort_values("case")], ignore_index=True)


def _parent(limits: Json, case: Enquiry, asked: list[str]) -> Steps[Json]:
    """Returns the row of the parent's answer, or of the call that left it without one."""
    messages = [*case.conversation[:-1], {"role": "user", "content": f"{QUESTION} {USE_A_TOOL}"}]
    request = limits | {"system": PARENT, "tools": [ASK_DEPOTS], "messages": messages}
    for _ in range(PARENT_TURNS):
        row = yield Trial(request, case.score)
        if row["message"] is None or row["message"].stop_reason != "tool_use":
            return row
        blocks, results = row["message"].to_dict(mode="json")["content"], []
        for call in (block for block in blocks if block["type"] == "tool_use"):
            asked.append(str(call["input"].get("prompt", "")).strip() or "(no prompt)")
            report = yield Trial(limits | case.agent.request(asked[-1]), case.score)
            if report["outcome"] not in SCORED:
                return report
            results.append({"type": "tool_result", "tool_use_id": call["id"], "content": report["reply"]})
        turn = [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        request = request | {"messages": [*request["messages"], *turn]}
    return row | {"outcome": "abstained"}
