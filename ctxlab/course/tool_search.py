"""Lesson 04: what tool search costs and saves, and the exercises."""

from pathlib import Path

import anthropic
import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting.content import Json
from ctxlab.accounting.usage import cost
from ctxlab.agent.catalogue import EXAMPLE, all_tools, load_catalogue, sendable
from ctxlab.course.exercise import CLAUDE, Exercise, usd
from ctxlab.course.parameters import key_in
from ctxlab.experiments.tool_costs import CACHE_STATES, Task, break_even, compare, fits, real_sizes, sizes
from ctxlab.views import style
from ctxlab.views.results import Shown, code, say, table

__all__ = ["key_in"]

_COUNTS = [10, 20, 50, 100, 200, 500, 1_000]
MOST_DEFERRED = 10_000  # The API's limit.


def example_tools() -> list[Json]:
    return all_tools(load_catalogue())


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
    ax.set(xscale="log", xlabel="tools in the catalogue", ylabel="saved by search")
    ax.set_xticks(_COUNTS, [f"{count:,}" for count in _COUNTS])
    ax.minorticks_off()
    style.in_percent(ax.yaxis)
    style.name_lines(ax)
    warm = compare(100, each, CLAUDE, "warm")
    title = (
        f"At 100 tools, search removes {warm['tokens_saved_share']:.0%} of the definition tokens, and "
        f"{warm['usd_saved_share']:.0%} of the bill when the cache is warm"
    )
    return style.finish(
        made, title, f"Simulated: {CLAUDE}, ten steps, two searches, {each:.0f} tokens a tool"
    )


class Calculator:
    """Prices a task on a catalogue: the file or folder at `path`, or else the example."""

    def __init__(self, path: str | Path | None = None) -> None:
        self.path = Path(path).expanduser().absolute() if path else None
        read = load_catalogue(self.path or EXAMPLE)
        self._catalogue = {server: sendable(tools) for server, tools in read.items()}
        self._sizes: dict[str, pd.DataFrame] = {}
        self.tools = int(self.sizes(CLAUDE)["tools"].sum())
        if not self.tools:
            raise ValueError(f"{path} lists no tools that can be counted.")

    def sizes(self, model: str) -> pd.DataFrame:
        if model not in self._sizes:
            self._sizes[model] = sizes(self._catalogue, model)
        return self._sizes[model]

    def advice(
        self, tools: int, tokens_a_tool: float, steps: int, searches: int, tasks_a_day: int, priced_as: str
    ) -> tuple[Shown, ...]:
        """Whether to search, what it is worth, and the code. With no `tokens_a_tool`, they are counted."""
        each = tokens_a_tool or self.sizes(priced_as)["tokens"].sum() / self.tools
        task = Task(steps=steps, searches=searches)
        loaded_fits, searched_fits = fits(tools, each, priced_as, task)
        if tools > MOST_DEFERRED:
            raise ValueError(f"One request takes at most {MOST_DEFERRED:,} deferred tools. Connect fewer.")
        if not (loaded_fits or searched_fits):
            raise ValueError(
                f"This task outgrows the window of {priced_as}, even with search. See lesson 07."
            )
        size = say(
            "On {model}, {tools:,} tools come to {tokens:,.0f} tokens.",
            model=priced_as,
            tools=tools,
            tokens=tools * each,
        )
        if not (loaded_fits and searched_fits):
            way = "With search" if searched_fits else "With every tool loaded"
            verdict = say("**{way}**, this task fits the window. The other way, it does not.", way=way)
            return verdict, size, self._snippet(searched_fits, priced_as)
        bill = compare(tools, each, priced_as, tasks_a_day, task)
        pays_from = break_even(each, priced_as, tasks_a_day, task)
        verdict = say(
            "**{verb} {month:$} in 30 days**, which is {share:.0%} of the bill with every tool loaded. "
            "Search is cheaper {pays}.",
            verb="Search saves" if bill["usd_saved"] > 0 else "Load them all: search adds",
            share=abs(bill["usd_saved_share"]),
            month=abs(bill["usd_saved"]) * 30 * tasks_a_day,
            pays=f"from {pays_from:,} tools" if pays_from else "at no size that fits the window",
        )
        ways = pd.DataFrame(
            {"a task": [bill["loaded_usd"], bill["searched_usd"]]}, ["all loaded", "searched"]
        ).rename_axis("simulated")
        ways["30 days"] = ways["a task"] * 30 * tasks_a_day
        snippet = self._snippet(bill["usd_saved"] > 0, priced_as)
        return verdict, size, table(ways, {"a task": "$4", "30 days": "$"}), snippet

    def _snippet(self, is_searched: bool, model: str) -> Shown:
        return code(
            _SNIPPET.format(
                imports="from ctxlab.agent.tool_search import deferred, server_search\n" * is_searched,
                path=repr(str(self.path)) if self.path else "",
                model=model,
                tools='[server_search("bm25"), *deferred(tools)]' if is_searched else "tools",
            )
        )


_SNIPPET = """\
from ctxlab.agent.catalogue import all_tools, load_catalogue, sendable
{imports}
tools = sendable(all_tools(load_catalogue({path})))
cached = {{"cache_control": {{"type": "ephemeral"}}}}
request = {{
    "model": "{model}",
    "max_tokens": 4_000,
    "tools": {tools},
    "system": [{{"type": "text", "text": "Your system prompt.", **cached}}],  # Cached for every task.
    **cached,  # Caches the conversation as it grows.
}}
# At each step: client.messages.create(**request, messages=messages)"""

_DEFINITIONS = 55_000


def _break_even(searches: int) -> int | None:
    return break_even(400, CLAUDE, 10_000, Task(searches=searches))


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
    expected=lambda: _break_even(8),
    hint="In the calculator, set 400 tokens a tool, ten steps, eight searches and 10,000 tasks a day.",
    working="Each search is a pass, and writes five definitions that the loaded agent only has to read.",
    misses=lambda: {_break_even(2): "That is for two searches, not eight."},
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
