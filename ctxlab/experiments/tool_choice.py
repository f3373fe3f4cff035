"""Does a model pick the right tool as the catalogue grows, and does searching first help?"""

import json
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, product, zip_longest
from typing import Any

import pandas as pd

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import check_counts
from ctxlab.agent.catalogue import EXAMPLE, all_tools, load_catalogue
from ctxlab.agent.loop import schema_faults
from ctxlab.agent.tool_search import METHODS, ToolIndex, deferred, server_search
from ctxlab.experiments.plan import Trial
from ctxlab.experiments.scoring import Outcome
from ctxlab.experiments.settings import settings

DISTRACTORS = ("random", "similar")
SYSTEM = "Handle the user's request by calling the one tool that fits it best."
ANSWER_TOKENS = 600
_ASK = "Guess any missing argument, and reply only with a tool call for this request: "
_MAY_SEARCH = (
    "There are tools for GitHub, Slack, Sentry, Grafana and Splunk; search for one if it is not loaded. "
)


@dataclass(frozen=True)
class Case:
    """One request, and a catalogue that holds its tool."""

    text: str
    tool: str
    wording: str  # "direct" uses the tool's own words; "indirect" says what the user wants.
    group: int
    distractors: str
    tools: list[Json]

    @property
    def labels(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "tools"} | {"size": len(self.tools)}


def labelled_requests() -> list[dict[str, str]]:
    """Two model-written, model-labelled requests for each of 60 tools in the example catalogue."""
    requests: list[dict[str, str]] = json.loads(EXAMPLE.with_name("requests.json").read_bytes())["requests"]
    return requests


def cases(sizes: Sequence[int], groups: int, kinds: Sequence[str] = DISTRACTORS, seed: int = 0) -> list[Case]:
    """Each group has one target tool from each server, and so ten requests.

    Its catalogues are nested: a larger one adds distractors to the smaller, in the group's own order.
    """
    check_counts(groups=groups)
    catalogue, requests, dice = load_catalogue(), labelled_requests(), random.Random(seed)
    tools, asked_for = all_tools(catalogue), {request["tool"] for request in requests}
    targets = [[tool for tool in server if tool["name"] in asked_for] for server in catalogue.values()]
    draws = list(zip(*(dice.sample(server, len(server)) for server in targets), strict=True))
    if groups > len(draws):
        raise ValueError(f"groups must be from 1 to {len(draws)}, not {groups}.")
    if not set(kinds) <= set(DISTRACTORS):
        raise ValueError(f"kinds must be a list of {' or '.join(DISTRACTORS)}, not {kinds!r}.")
    if not all(len(catalogue) <= size <= len(tools) for size in sizes):
        raise ValueError(f"Each size must be from {len(catalogue)} to {len(tools)}, not {sizes}.")

    index, made = ToolIndex(tools), []
    for (group, chosen), distractors in product(enumerate(draws[:groups]), kinds):
        # Dice of its own, so that a group is the same whichever others are asked for.
        dice = random.Random(f"{seed} {group} {distractors}")
        queue, order = _queue(chosen, distractors, index, dice), dice.sample(tools, len(tools))
        asked = [request for request in requests if request["tool"] in queue[: len(chosen)]]
        for size in set(sizes):
            offered = [tool for tool in order if tool["name"] in queue[:size]]
            made += [Case(**each, group=group, distractors=distractors, tools=offered) for each in asked]
    return sorted(made, key=lambda case: len(case.tools))


def _queue(targets: Sequence[Json], distractors: str, index: ToolIndex, dice: random.Random) -> list[str]:
    """Every name, in the order of joining a catalogue. Similar means each target's nearest by BM25."""
    everything = len(index.names)
    rankings = [index.bm25(f"{tool['name']} {tool['description']}", everything) for tool in targets]
    similar = chain.from_iterable(zip_longest(*rankings)) if distractors == "similar" else ()
    names = [*(tool["name"] for tool in targets), *similar, *dice.sample(index.names, everything)]
    return [name for name in dict.fromkeys(names) if name]


def searches(all_cases: Iterable[Case]) -> list[list[str]]:
    """What BM25 returns for each case, with the user's own words as the query."""
    indexes: dict[tuple[str, ...], ToolIndex] = {}
    found = []
    for case in all_cases:
        names = tuple(tool["name"] for tool in case.tools)
        if names not in indexes:
            indexes[names] = ToolIndex(case.tools)
        found.append(indexes[names].bm25(case.text))
    return found


def retrieval(all_cases: Sequence[Case]) -> pd.DataFrame:
    """Whether the search found each case's tool, in the columns that `accuracy` reads. No model is called."""
    rows = [
        case.labels | {"outcome": "correct" if case.tool in found else "wrong"}
        for case, found in zip(all_cases, searches(all_cases), strict=True)
    ]
    return pd.DataFrame(rows).assign(source="calculated", model="BM25")


def trials(all_cases: Sequence[Case], model: str) -> list[Trial]:
    """Every case with all its tools loaded, then searched.

    Claude writes its own queries for the API's two search tools. Other models have no server tools,
    so they are offered what BM25 found for the request.
    """
    made = [_trial(case, model, "all loaded", case.tools) for case in all_cases]
    if models.model(model).is_claude:
        for method, case in product(METHODS, all_cases):
            tools = [server_search(method), *deferred(case.tools)]
            made.append(_trial(case, model, f"server {method}", tools))
    else:
        for case, found in zip(all_cases, searches(all_cases), strict=True):
            made.append(
                _trial(case, model, "searched", [tool for tool in case.tools if tool["name"] in found])
            )
    return made


def _trial(case: Case, model: str, arm: str, tools: list[Json]) -> Trial:
    request = settings(model, ANSWER_TOKENS)
    ask = _MAY_SEARCH + _ASK if models.model(model).is_claude else _ASK
    request["system"] = [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}]
    request["messages"] = [{"role": "user", "content": ask + case.text}]
    if tools:
        request["tools"] = tools
    # Whether the right tool is in the request, and whether it is also in the context from the start.
    right = [tool for tool in tools if tool["name"] == case.tool]
    loaded = any(not tool.get("defer_loading") for tool in right)
    labels = case.labels | {"arm": arm, "offered": bool(right), "loaded": loaded}
    return Trial(request, partial(score, case.tool), labels, group=tuple(tool["name"] for tool in tools))


def first_call(message: Any) -> str | None:
    """The name in a reply's first `tool_use` block. A server's search is a block of another type."""
    return getattr(_first_use(message), "name", None)


def _first_use(message: Any) -> Any:
    return next((block for block in _blocks(message) if block.type == "tool_use"), None)


def score(tool: str, message: Any) -> Outcome:
    """Only the choice is scored, not the arguments."""
    if (called := first_call(message)) is not None:
        return "correct" if called == tool else "wrong"
    # A search that the service could not run says nothing about the model.
    failures = {getattr(result, "error_code", None) for result in _search_results(message)}
    return "error" if failures & {"unavailable", "too_many_requests"} else "abstained"


def counting_text(rows: pd.DataFrame) -> pd.DataFrame:
    """A sweep's rows, with a reply that made no call counted right if it wrote the right one out as JSON."""
    written = [
        outcome == "abstained" and bool(re.search(rf'"name":\s*"{re.escape(tool)}"', reply))
        for outcome, tool, reply in zip(rows["outcome"], rows["tool"], rows["reply"], strict=True)
    ]
    return rows.assign(outcome=rows["outcome"].mask(pd.Series(written, rows.index), "correct"))


def well_formed(rows: pd.DataFrame) -> list[bool]:
    """For each row of a sweep, whether its first call names a tool and fits that tool's schema."""
    schemas = {tool["name"]: tool["input_schema"] for tool in all_tools(load_catalogue())}
    calls = [_first_use(message) for message in rows["message"]]
    return [bool(c) and c.name in schemas and not schema_faults(c.input, schemas[c.name]) for c in calls]


def seen(rows: pd.DataFrame) -> list[bool]:
    """For each row of a sweep, whether the right tool reached the model: loaded, or found by the server."""
    return [
        loaded or tool in _found_by_server(message)
        for tool, loaded, message in zip(rows["tool"], rows["loaded"], rows["message"], strict=True)
    ]


def _found_by_server(message: Any) -> list[str]:
    results = _search_results(message)
    return [found.tool_name for result in results for found in getattr(result, "tool_references", ())]


def _search_results(message: Any) -> list[Any]:
    return [block.content for block in _blocks(message) if block.type == "tool_search_tool_result"]


def _blocks(message: Any) -> Sequence[Any]:
    return getattr(message, "content", ())  # A call that failed has no message.
