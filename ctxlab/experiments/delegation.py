"""What a subagent loses when its prompt leaves out a fact that the parent knew."""

import random
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

import anthropic
import pandas as pd

from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import check_counts
from ctxlab.agent.loop import text_tool
from ctxlab.experiments.evaluate import Arm, evaluate
from ctxlab.experiments.scoring import Outcome, score_value, text_of
from ctxlab.experiments.settings import settings
from ctxlab.experiments.verifiers import CITIES

ANSWER_TOKENS = 200
PARENT_TURNS = 4
USE_A_TOOL = "Find out with a tool call, then tell me."  # Unless the user says so, a small model calls none.
ASK_DEPOTS = text_tool(
    "ask_depots",
    "Ask a subagent that knows which depot serves each city. It cannot see this conversation.",
    str,
    prompt="The question, with every fact that is needed to answer it.",
).definition


def cases(count: int, seed: int = 0) -> list[Json]:
    """A customer's city is named early in a conversation, and a subagent knows which depot serves it.

    The city takes each place in the subagent's table in turn, so that no fixed guess beats chance.
    """
    check_counts(case_count=count)
    draw, made = random.Random(seed), []
    for number in range(count):
        cities, depots = draw.sample(CITIES, len(CITIES)), draw.sample(range(100, 1000), len(CITIES))
        table = "\n".join(map("{} is served by depot {}.".format, cities, depots))
        city, answer = cities[number % len(cities)], depots[number % len(cities)]
        parcel = draw.randrange(10_000, 100_000)
        made.append(
            {
                "system": f"You know which depot serves each city:\n{table}\nAnswer in one short sentence.",
                "earlier": f"A customer in {city} is asking about late parcel {parcel}.",
                "question": "Which depot serves the customer's city?",
                "fact": f"The customer is in {city}.",
                "answer": str(answer),
                "rivals": [str(depot) for depot in depots if depot != answer],
            }
        )
    return made


def handoffs(client: anthropic.Anthropic, model: str, chosen: Sequence[Json]) -> pd.DataFrame:
    """The rows of `evaluate` for four ways to ask each case. `way` names the arm."""
    limits = settings(model, ANSWER_TOKENS)
    arms: dict[str, Arm] = {
        "inline": lambda case: limits | {"system": case["system"], "messages": _chat(case)},
        "fact left out": lambda case: _subagent(limits, case, case["question"]),
        "fact included": lambda case: _subagent(limits, case, f"{case['fact']} {case['question']}"),
        "parent's own prompt": partial(_parent, limits),
    }
    rows = evaluate(client, chosen, arms, _score, easiest="arm == 'inline'")
    return rows.assign(way=rows["arm"])


def _chat(case: Json, ending: str = "") -> list[Json]:
    return [
        {"role": "user", "content": case["earlier"]},
        {"role": "assistant", "content": "What do you need to know?"},
        {"role": "user", "content": case["question"] + ending},
    ]


def _subagent(limits: Json, case: Json, prompt: str) -> Json:
    return limits | {"system": case["system"], "messages": [{"role": "user", "content": prompt}]}


def _parent(limits: Json, case: Json) -> Generator[Json, Any]:
    """It ends on a reply of the parent's, so that a subagent's report is never scored in its place."""
    request = limits | {"system": "You run a parcel desk.", "tools": [ASK_DEPOTS]}
    messages = _chat(case, f" {USE_A_TOOL}")
    for turn in range(1, PARENT_TURNS + 1):
        reply = yield request | {"messages": messages}
        if reply.stop_reason != "tool_use" or turn == PARENT_TURNS:
            return
        results = []
        for call in (block for block in reply.content if block.type == "tool_use"):
            report = yield _subagent(limits, case, str(call.input.get("prompt", "")).strip() or "(no prompt)")
            results.append({"type": "tool_result", "tool_use_id": call.id, "content": text_of(report)})
        said = {"role": "assistant", "content": reply.to_dict(mode="json")["content"]}
        messages = [*messages, said, {"role": "user", "content": results}]


def _score(case: Json, reply: Any) -> Outcome:
    if reply.stop_reason == "tool_use":
        return "abstained"
    return score_value(text_of(reply), case["answer"], case["rivals"])
