"""What tool definitions cost, in tokens and over a whole task, loaded up front or found by search."""

import json
import warnings
from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from ctxlab.accounting import models
from ctxlab.accounting.billing import Turn
from ctxlab.accounting.session import described, run_session, total_usd, usd_in_traffic
from ctxlab.accounting.tokens import FRAMING, Uncountable, tool_tokens
from ctxlab.agent.catalogue import EXAMPLE, Catalogue
from ctxlab.agent.tool_search import server_search
from ctxlab.sources.tool_index import RESULTS

# "cold": the task writes its own cache entry. "warm": an earlier task left tools and system prompt cached.
type CacheState = Literal["off", "cold", "warm"]
CACHE_STATES: tuple[CacheState, ...] = ("off", "cold", "warm")
type Traffic = CacheState | float  # Or the tasks a day, at random times, which keep it warm for each other.

SERVER_SIZES = EXAMPLE.with_name("server_sizes.json")


@dataclass(frozen=True)
class Task:
    """One job for an agent. Its searches are spread evenly over its steps, and each loads five new tools."""

    steps: int = 10
    searches: int = 2
    system: int = 2_000  # This and the rest are tokens.
    request: int = 200
    output: int = 300  # Of each step.
    result: int = 1_500
    search_output: int = 100

    def __post_init__(self) -> None:
        if self.steps < 1 or min(vars(self).values()) < 0:
            raise ValueError(f"A task needs at least one step, and no negative number: {self}.")


TASK = Task()


def sizes(catalogue: Catalogue, model: str) -> pd.DataFrame:
    """Each server's tools, and the tokens of their definitions as counted offline."""
    rows = {}
    for server, tools in catalogue.items():
        counts = []
        for tool in tools:
            try:
                counts.append(tool_tokens(tool, model))
            except Uncountable as error:
                warnings.warn(f"Left out of every total: a tool of {server}. {error}", stacklevel=2)
        rows[server] = (len(counts), sum(counts))
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=["tools", "tokens"])


def real_sizes(model: str) -> pd.DataFrame:
    """`sizes` of nine public MCP servers. Only the figures ship, with each one's source."""
    servers = json.loads(SERVER_SIZES.read_bytes())["servers"]
    tokenizer = "old" if models.model(model).tokenizer == "3.0" else "new"
    rows = [(server["tools"], server["tokens"][tokenizer]) for server in servers.values()]
    return pd.DataFrame(rows, index=list(servers), columns=["tools", "tokens"])


def search_overhead(model: str) -> int:
    """Tokens that search adds to every request: its own definition, and the notice of deferred tools."""
    return tool_tokens(server_search("bm25"), model) + FRAMING[models.model(model).tokenizer].deferral


def compare(
    tools: int, tokens_each: float, model: str, cache: Traffic, task: Task = TASK
) -> dict[str, float]:
    """Definition tokens in the context at the end of a task, and its dollars, loaded and searched.

    `cache` is "off", "cold", "warm", or the tasks a day, from which the share of warm starts follows.
    `tokens_saved` and `usd_saved` are what search saves. The columns that end in `_share` give the same as a
    share of the figure with everything loaded.
    """
    loaded, overhead, found = _definitions(tools, tokens_each, model, task)
    loaded_usd = _usd(_turns(loaded, [], model, task), cache)
    searched_usd = _usd(_turns(overhead, found, model, task), cache)
    return {
        "tools": tools,
        "loaded_tokens": loaded,
        "searched_tokens": overhead + sum(found),
        "tokens_saved": loaded - overhead - sum(found),
        "tokens_saved_share": 1 - (overhead + sum(found)) / loaded,
        "loaded_usd": loaded_usd,
        "searched_usd": searched_usd,
        "usd_saved": loaded_usd - searched_usd,
        "usd_saved_share": 1 - searched_usd / loaded_usd if loaded_usd else 0.0,
    }


def fits(tools: int, tokens_each: float, model: str, task: Task = TASK) -> tuple[bool, bool]:
    """Whether the task ends inside the window with every tool loaded, and with search."""
    loaded, overhead, found = _definitions(tools, tokens_each, model, task)
    all_loaded, searched = (
        run_session(_turns(*way, model, task), ttl=None)[-1].fits for way in ((loaded, []), (overhead, found))
    )
    return all_loaded, searched


def break_even(tokens_each: float, model: str, cache: Traffic, task: Task = TASK) -> int | None:
    """The fewest tools at which search is cheaper, or None if that is more than the window holds."""
    counts = range(1, int(models.model(model).window / max(tokens_each, 1)) + 1)
    place = bisect_left(
        counts, True, key=lambda n: compare(n, tokens_each, model, cache, task)["usd_saved"] > 0
    )
    return counts[place] if place < len(counts) else None


def _definitions(tools: int, tokens_each: float, model: str, task: Task) -> tuple[int, int, list[int]]:
    """The tokens of the whole catalogue, of the search tool, and of what each search loads."""
    if tools < 1 or tokens_each <= 0:
        raise ValueError("The catalogue needs at least one tool, of at least one token.")
    found = [
        round(max(0, min(RESULTS, tools - RESULTS * earlier)) * tokens_each)
        for earlier in range(task.searches)
    ]
    return round(tools * tokens_each), search_overhead(model), found


def _usd(turns: list[Turn], cache: Traffic) -> float:
    if not isinstance(cache, str):
        return usd_in_traffic(turns, cache)
    if cache not in CACHE_STATES:
        raise ValueError(
            f"cache must be one of {', '.join(CACHE_STATES)}, or the tasks a day, not {cache!r}."
        )
    turns = [turn._replace(warm=cache == "warm") for turn in turns]
    return total_usd(run_session(turns, ttl=None if cache == "off" else "5m"))


def _turns(definitions: int, found: list[int], model: str, task: Task) -> list[Turn]:
    """A search is one more pass over the prompt, after which the definitions that it found stay in it."""
    steps = []
    for step in range(task.steps):
        due = [tokens for number, tokens in enumerate(found) if number * task.steps // len(found) == step]
        steps += [(task.search_output, tokens) for tokens in due] + [(task.output, task.result)]
    outputs, results = zip(*steps, strict=True)
    base = models.model(model).tool_prompt[0] + definitions + task.system
    return described(len(steps), model, base=base, task=task.request, output=outputs, result=results)
