"""Lesson 04: tool search."""

import json

import anthropic
import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting.usage import cost
from ctxlab.agent.catalogue import EXAMPLE, load_catalogue
from ctxlab.agent.tool_search import server_search
from ctxlab.course.evidence import key_in
from ctxlab.course.exercise import CLAUDE, Exercise, usd
from ctxlab.course.tool_search.accuracy import (
    by_size,
    choice,
    example_tools,
    missing_calls,
    mistakes,
    on_claude,
    recall,
    recall_and_choice,
    run,
)
from ctxlab.experiments.tool_costs import (
    CACHE_STATES,
    TASK,
    CacheState,
    Task,
    break_even,
    compare,
    fits,
    real_sizes,
    sizes,
)
from ctxlab.views import style
from ctxlab.views.results import Shown, code, say, table

__all__ = [
    "choice", "example_tools", "key_in", "missing_calls", "mistakes", "on_claude", "recall",
    "recall_and_choice", "run",
]  # fmt: skip

_COUNTS = [10, 20, 50, 100, 200, 500, 1_000]
SAVINGS = {"loaded_usd": "$3", "searched_usd": "$3", "usd_saved": "$3", "usd_saved_share": ".0%"}


def average_tool() -> float:
    """Tokens a tool, over nine public servers."""
    servers = real_sizes(CLAUDE)
    return float(servers["tokens"].sum() / servers["tools"].sum())


def servers_figure() -> Figure:
    servers = real_sizes(CLAUDE).sort_values("tokens")
    made, ax = style.figure(size=(8.5, 3.8))
    bars = ax.barh(servers.index, servers["tokens"], color=style.KIND_COLOURS["tools"])
    ax.bar_label(bars, [f"{row.tokens:,} in {row.tools} tools" for row in servers.itertuples()], padding=4)
    ax.set(xlabel="tokens of definitions, in every request", xlim=(0, servers["tokens"].max() * 1.25))
    ax.grid(axis="y", visible=False)
    style.in_tokens(ax.xaxis)
    total = servers["tokens"].sum()
    title = f"{len(servers)} servers put {total:,} tokens in the window before the first message"
    return style.finish(made, title, f"Calculated offline from public MCP servers' tool lists, for {CLAUDE}")


def bills(replies: dict[str, anthropic.types.Message]) -> Shown:
    rows = {
        name: {
            "input": reply.usage.input_tokens,
            "written": reply.usage.cache_creation_input_tokens,
            "read": reply.usage.cache_read_input_tokens,
            "output": reply.usage.output_tokens,
            "dollars": cost(reply),
        }
        for name, reply in replies.items()
    }
    return table(pd.DataFrame.from_dict(rows, orient="index").rename_axis("simulated"), {"dollars": "$4"})


def savings_figure() -> Figure:
    each = average_tool()
    made, ax = style.figure()
    tokens = [compare(count, each, CLAUDE, "off")["tokens_saved_share"] for count in _COUNTS]
    ax.plot(_COUNTS, tokens, label="definition tokens", **style.line_style(0))
    for index, cache in enumerate(CACHE_STATES, start=1):
        shares = [compare(count, each, CLAUDE, cache)["usd_saved_share"] for count in _COUNTS]
        ax.plot(_COUNTS, shares, label=f"dollars, cache {cache}", **style.line_style(index))
    ax.axhline(0, color=style.BLACK, linewidth=1)
    ax.annotate("below this line, search costs more", (_COUNTS[-1], -0.02), ha="right", va="top")
    ax.set_ylabel("saved by search")
    by_size(ax, _COUNTS)
    style.name_lines(ax)
    warm = compare(100, each, CLAUDE, "warm")
    title = (
        f"At 100 tools, search removes {warm['tokens_saved_share']:.0%} of the definition tokens, and "
        f"{warm['usd_saved_share']:.0%} of the bill when the cache is warm"
    )
    return style.finish(
        made, title, f"Simulated: {CLAUDE}, ten steps, two searches, {each:.0f} tokens a tool"
    )


def by_cache(tools: int, tokens_each: float, model: str = CLAUDE, task: Task = TASK) -> pd.DataFrame:
    rows = {cache: compare(tools, tokens_each, model, cache, task) for cache in CACHE_STATES}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("cache")[list(SAVINGS)]


def turning_points() -> Shown:
    points = {
        f"{searches} in ten steps": {
            f"cache {cache}": break_even(average_tool(), CLAUDE, cache, Task(searches=searches))
            for cache in CACHE_STATES
        }
        for searches in (1, 2, 5)
    }
    return table(pd.DataFrame.from_dict(points, orient="index").rename_axis("searches"))


def catalogue_sizes(path: str | None) -> pd.DataFrame:
    counted = sizes(load_catalogue(path or EXAMPLE), CLAUDE).rename_axis("server")
    if not counted["tokens"].sum():
        raise ValueError(f"{path} lists no tools that can be counted.")
    return counted


def advice(
    tools: int,
    tokens_a_tool: float,
    steps: int,
    searches: int,
    tasks_a_day: int,
    cache: CacheState,
    priced_as: str,
) -> tuple[Shown, ...]:
    """Whether to search, what it is worth, and the code."""
    task = Task(steps=steps, searches=searches)
    loaded_fits, searched_fits = fits(tools, tokens_a_tool, priced_as, task)
    if not (loaded_fits or searched_fits):
        raise ValueError(f"This task outgrows the window of {priced_as}, even with search. See lesson 07.")
    if not (loaded_fits and searched_fits):
        way, paste = ("With search", _SEARCHED) if searched_fits else ("With every tool loaded", _LOADED)
        return say("**{way}**, this task fits the window. The other way, it does not.", way=way), code(paste)
    dollars = by_cache(tools, tokens_a_tool, priced_as, task)
    saved, share = (float(dollars[column][cache]) for column in ("usd_saved", "usd_saved_share"))
    pays_from = break_even(tokens_a_tool, priced_as, cache, task)
    sentence = say(
        "**{verb} {saved:$4} a task**, which is {share:.0%} of the bill with every tool loaded, or "
        "**{month:$} in 30 days**. It is cheaper {pays}.\n\n"
        "Simulated, with a {task.system:,}-token system prompt, "
        "and steps that write {task.output:,} tokens and get {task.result:,} back.",
        verb="Search saves" if saved > 0 else "Load them all: search adds",
        saved=abs(saved),
        share=abs(share),
        month=abs(saved) * 30 * tasks_a_day,
        pays=f"from {pays_from:,} tools" if pays_from else "at no size that fits the window",
        task=task,
    )
    return sentence, table(dollars, SAVINGS), code(_SEARCHED if saved > 0 else _LOADED)


_LOADED = 'tools = [*my_tools[:-1], my_tools[-1] | {"cache_control": {"type": "ephemeral"}}]'
_SEARCHED = (
    f"search = {json.dumps(server_search('bm25'))}\n"
    'tools = [search, *(tool | {"defer_loading": True} for tool in my_tools)]'
)


_DEFINITIONS = 55_000


def _break_even(cache: CacheState, searches: int) -> int | None:
    return break_even(400, CLAUDE, cache, Task(searches=searches))


idle_tools = Exercise(
    expected=lambda: usd(cache_write_5m=_DEFINITIONS, cache_read=19 * _DEFINITIONS),
    hint="One request writes the definitions at $2.50 per million tokens, and the others read them at $0.10.",
    working="One write and 19 reads: 55,000 × ($2.50 + 19 × $0.10) / 1,000,000.",
    misses=lambda: {
        usd(input=20 * _DEFINITIONS): "That is the price with no cache.",
        usd(cache_read=20 * _DEFINITIONS): "The cache starts cold: one request must write it.",
        usd(cache_write_5m=_DEFINITIONS): "That is the write. Reading is cheap, but not free.",
    },
)

many_searches = Exercise(
    expected=lambda: _break_even("warm", 8),
    hint="In the control, set 400 tokens a tool, ten steps, eight searches and a warm cache.",
    working="Each search is a pass, and writes five definitions that the loaded agent only has to read.",
    misses=lambda: {
        _break_even("warm", 2): "That is for two searches, not eight.",
        _break_even("cold", 8): "That is a cold cache, where the loaded agent writes every definition.",
    },
)

two_measures = Exercise(
    expected=lambda: 0.8 * 0.9,
    hint="Give a share from 0 to 1. Both steps have to succeed.",
    working="The tool must be found and then picked: 0.8 × 0.9, which is below the 0.75 it replaced.",
    misses=lambda: {
        0.9: "That counts only the requests whose tool was found. The others cannot be answered.",
        0.8: "That is recall. The model still has to choose among the results.",
        72: "The right figure, but give it as a share from 0 to 1.",
    },
)
