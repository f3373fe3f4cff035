"""Does a model pick the right tool as the catalogue grows, and does searching first help?"""

import json
import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import batched, chain, product, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import check_counts
from ctxlab.agent.catalogue import EXAMPLE, Catalogue, all_tools, api_name, load_catalogue, sendable
from ctxlab.agent.loop import schema_faults
from ctxlab.agent.tool_search import METHODS, Search, ToolIndex, deferred, keywords, server_search
from ctxlab.experiments.case_files import Cases
from ctxlab.experiments.choices import NONE, Arms, accepted, check_offered, finder, read_requests
from ctxlab.experiments.evaluate import plain_fields
from ctxlab.experiments.plan import Trial
from ctxlab.experiments.rounds import grouped
from ctxlab.experiments.scoring import Outcome, text_of
from ctxlab.experiments.settings import settings

type Tools = str | Path | Catalogue | Sequence[Json]  # What `load_catalogue` reads or returns, or a list.

DISTRACTORS = ("random", "similar")
TARGETS = 5  # In a group.
SYSTEM = "Handle the user's request by calling the one tool that fits it best."
ANSWER_TOKENS = 600
_ASK = "Guess any missing argument, and reply only with a tool call for this request: "
_MAY_DECLINE = 'If no tool is meant for the request, reply "none". Otherwise: '
_EXAMPLE_SERVICES = "GitHub, Slack, Sentry, Grafana and Splunk"


def labelled_requests() -> list[dict[str, str]]:
    """Two model-written, model-labelled requests for each of 60 tools in the example catalogue."""
    requests: list[dict[str, str]] = json.loads(EXAMPLE.with_name("requests.json").read_bytes())["requests"]
    return requests


def cases(
    sizes: Sequence[int] | None = None,
    groups: int | None = None,
    kinds: Sequence[str] = ("similar",),
    seed: int = 0,
    *,
    catalogue: Tools | None = None,
    requests: Cases | None = None,
    services: str | None = None,
) -> list[Json]:
    """Each request's `text`, the tool that it `needs`, and the `tools` to choose among.

    catalogue, requests: give both, or neither for ours. The requests are a CSV or JSON file, or a list, with
        the columns `request` and `tool`, which may be "none".
    sizes: ask each request among this many tools. By default it is asked once, among all of them.
    groups: with `sizes`, the requests for five tools share their catalogues. Use only this many such groups.
    kinds: with `sizes`, whether a catalogue grows by the most "similar" tools, or by "random" ones.
    services: what the tools are for, such as "files and git". Claude is told, so that it knows to search.
    """
    if (catalogue is None) != (requests is None):
        raise ValueError("Give both your catalogue and your requests: ours are only for the example tools.")
    if catalogue is None or requests is None:
        catalogue, requests, services = EXAMPLE, labelled_requests(), services or _EXAMPLE_SERVICES
    servers = _servers(catalogue)
    tools = all_tools(servers)
    asked = read_requests(requests, [tool["name"] for tool in tools], "tool", api_name)
    # The same for every request, so that the wording gives no answer away.
    prompt = {"services": services, "may_decline": any(NONE in accepted(each) for each in asked)}
    asked = [each | prompt | {"tool": each["needs"]} for each in asked]  # For cluster="tool".
    if sizes is None:
        return [each | {"tools": tools, "size": len(tools)} for each in asked]
    if not isinstance(sizes, list | tuple | range) or not all(type(size) is int for size in sizes):
        raise ValueError(
            f"sizes must be a list of whole numbers, not {sizes!r}. Give files as catalogue= and requests=."
        )
    if not all(min(TARGETS, len(tools)) <= size <= len(tools) for size in sizes):
        raise ValueError(f"Each size must be from {min(TARGETS, len(tools))} to {len(tools)}, not {sizes}.")
    if not set(kinds) <= set(DISTRACTORS):
        raise ValueError(f"kinds must be a list of {' or '.join(DISTRACTORS)}, not {kinds!r}.")
    return _nested(servers, asked, sizes, groups, kinds, seed)


def _servers(given: Tools) -> Catalogue:
    read = load_catalogue(given) if isinstance(given, str | Path) else given
    # A tool of the API's own has no description to test, and one such as web search would run and be billed.
    return {
        server: [tool for tool in sendable(tools) if "input_schema" in tool]
        for server, tools in (read if isinstance(read, dict) else {"": read}).items()
    }


def _nested(
    servers: Catalogue,
    asked: list[Json],
    sizes: Sequence[int],
    groups: int | None,
    kinds: Sequence[str],
    seed: int,
) -> list[Json]:
    """A group's larger catalogue adds other tools to its smaller one, in an order of the group's own."""
    tools, dice, wanted = all_tools(servers), random.Random(seed), {accepted(each)[0] for each in asked}
    targets = [[tool for tool in server if tool["name"] in wanted] for server in servers.values()]
    in_turn = chain.from_iterable(zip_longest(*(dice.sample(server, len(server)) for server in targets)))
    draws = list(batched(filter(None, in_turn), TARGETS)) or [()]
    if groups is not None:
        check_counts(groups=groups)
        if groups > len(draws):
            raise ValueError(f"groups must be from 1 to {len(draws)}, not {groups}.")
    index, made, need_none = ToolIndex(tools), [], [each for each in asked if each["needs"] == NONE]
    group_of = {tool["name"]: group for group, chosen in enumerate(draws) for tool in chosen}
    own = defaultdict[int | None, list[Json]](list)
    for each in asked:
        own[group_of.get(accepted(each)[0])].append(each)
    for (group, chosen), kind in product(enumerate(draws[:groups]), kinds):
        # Dice of its own, so that a group is the same whichever others are asked for.
        dice = random.Random(f"{seed} {group} {kind}")
        queue, order = _queue(chosen, kind, index, dice), dice.sample(tools, len(tools))
        for size in set(sizes):
            names = set(queue[:size])
            offered = {"tools": [tool for tool in order if tool["name"] in names], "size": size}
            shared = offered | {"group": group, "distractors": kind}
            made += [each | shared for each in own[group] + need_none[group :: len(draws)]]
    return sorted(made, key=lambda case: case["size"])


def _queue(targets: Sequence[Json], kind: str, index: ToolIndex, dice: random.Random) -> list[str]:
    """Every name, in the order of joining a catalogue. Similar means each target's nearest by BM25."""
    everything = len(index.names)
    rankings = [index.bm25(f"{tool['name']} {tool.get('description', '')}", everything) for tool in targets]
    similar = chain.from_iterable(zip_longest(*rankings)) if kind == "similar" else ()
    names = [*(tool["name"] for tool in targets), *similar, *dice.sample(index.names, everything)]
    return [name for name in dict.fromkeys(names) if name]


def request(model: str, case: Json, tools: Sequence[Json]) -> Json:
    """Offer these tools, and ask for one call."""
    ask = _MAY_DECLINE * case["may_decline"] + _ASK
    if case["services"] and models.model(model).is_claude:
        ask = f"There are tools for {case['services']}; search for one if it is not loaded. {ask}"
    elif any(tool.get("defer_loading") for tool in tools):
        ask = f"Search for a tool first. {ask}"
    system = [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}]
    made = {"system": system, "messages": [{"role": "user", "content": ask + case["text"]}]}
    return settings(model, ANSWER_TOKENS) | made | ({"tools": list(tools)} if tools else {})


def arms(model: str, search: Search | None = None) -> Arms:
    """Every tool loaded, against the five that `search` finds for the request.

    With no `search`, Claude writes its own queries for the API's two search tools. Other models get BM25.
    """
    find = finder(search or keywords)

    def searched(case: Json) -> Json:
        found = find(case)
        return request(model, case, [tool for tool in case["tools"] if tool["name"] in found])

    def on_server(method: Any, case: Json) -> Json:
        return request(model, case, [server_search(method), *deferred(case["tools"])])

    made: Arms = {"all loaded": lambda case: request(model, case, case["tools"])}
    if search or not models.model(model).is_claude:
        return made | {"searched": searched}
    return made | {f"server {method}": partial(on_server, method) for method in METHODS}


def versions(model: str, catalogues: Mapping[str, Tools]) -> Arms:
    """An arm for each version of the descriptions, all loaded, such as {"old": "a.json", "new": "b.json"}."""

    def arm(name: str, tools: Mapping[str, Json], case: Json) -> Json:
        check_offered(case, tools, repr(name))
        names = {tool["name"] for tool in case["tools"]} if "distractors" in case else tools
        return request(model, case, [tool for tool in tools.values() if tool["name"] in names])

    return {
        name: partial(arm, name, {tool["name"]: tool for tool in all_tools(_servers(given))})
        for name, given in catalogues.items()
    }


def first_call(reply: Any) -> str | None:
    """The name in a reply's first `tool_use` block. A server's search is a block of another type."""
    return next((block.name for block in _blocks(reply, "tool_use")), None)


def score(case: Json, reply: Any) -> Outcome | bool:
    """Only the choice is scored, not the arguments."""
    called = first_call(reply)
    return called in accepted(case) if called else without_a_call(case, reply)


def without_a_call(case: Json, reply: Any) -> Outcome:
    """The outcome of a reply that calls nothing: "abstained", unless no tool is needed."""
    # A search that the service could not run says nothing about the model.
    failures = {getattr(result, "error_code", None) for result in _searches(reply)}
    if failures & {"unavailable", "too_many_requests"}:
        return "error"
    if NONE not in accepted(case):
        return "abstained"
    return "wrong" if set(_written_calls(reply)) - {NONE} else "correct"


def with_choices(rows: pd.DataFrame, all_cases: Sequence[Json]) -> pd.DataFrame:
    """`evaluate`'s rows with more columns, for `confusions` and `rewrite_first`.

    chose: the tool that was called, or else one of the catalogue that was written out as text, or "none".
    valid: whether the call's arguments fit the tool's schema.
    found: the tools that the API's search returned, if it ran.
    """
    more = [
        _choice(all_cases[case], reply) for case, reply in zip(rows["case"], rows["message"], strict=True)
    ]
    return rows.assign(**{name: [each[name] for each in more] for name in ("chose", "valid", "found")})


def _choice(case: Json, reply: Any) -> Json:
    calls = _blocks(reply, "tool_use")[:1]
    name = next(chain((call.name for call in calls), _written_calls(reply)), None)
    schema = next((tool["input_schema"] for tool in case["tools"] if tool["name"] == name), None)
    found = [each.tool_name for result in _searches(reply) for each in getattr(result, "tool_references", ())]
    return {
        "chose": name if calls or schema else NONE,
        "valid": bool(calls and schema and not schema_faults(calls[0].input, schema)),
        "found": ", ".join(found),
    }


def counting_text(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows, with a reply that made no call counted right if it wrote the right one out as JSON."""
    written = [
        row["outcome"] == "abstained" and bool(set(_written_calls(row["message"])) & set(accepted(row)))
        for row in rows[["outcome", "message", "needs"]].to_dict("records")
    ]
    return rows.assign(outcome=rows["outcome"].mask(pd.Series(written, rows.index), "correct"))


def _written_calls(reply: Any) -> list[str]:
    return re.findall(r'"name":\s*"([\w-]+)"', text_of(reply)) if reply else []


def _searches(reply: Any) -> list[Any]:
    return [block.content for block in _blocks(reply, "tool_search_tool_result")]


def _blocks(reply: Any, kind: str) -> list[Any]:
    return [block for block in getattr(reply, "content", ()) if block.type == kind]  # A failed call has none.


def trials(all_cases: Sequence[Json], model: str) -> list[Trial]:
    """Every case under each of `arms`, as trials for `sweep`."""
    made = [(case, name, arm(case)) for name, arm in arms(model).items() for case in all_cases]
    return grouped([
        Trial(asked, partial(score, case), plain_fields(case) | {"arm": name})
        for case, name, asked in made
    ])  # fmt: skip
