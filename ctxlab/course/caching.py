"""Lesson 03: caching economics."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import ctxlab
from ctxlab.accounting import models
from ctxlab.accounting.billing import Lifetimes, Turn
from ctxlab.accounting.cache import cache_agrees
from ctxlab.accounting.content import Json
from ctxlab.accounting.session import run_session, usd_in_traffic
from ctxlab.accounting.usage import Usage
from ctxlab.agent.catalogue import all_tools, load_catalogue
from ctxlab.agent.loop import text_tool
from ctxlab.course.exercise import Exercise, usd
from ctxlab.course.samples import handbook, screenshot
from ctxlab.views import style
from ctxlab.views.results import Shown, code, say
from ctxlab.views.text import dollars

# Where the breakpoints go: on the shared prefix, and on the end of the conversation.
PLACEMENTS: dict[str, Lifetimes] = {
    "no cache": None,
    "5m on the prefix only": ("5m", None),
    "1h on the prefix only": ("1h", None),
    "5m on both": "5m",
    "1h on the prefix, 5m on the conversation": ("1h", "5m"),
    "1h on both": "1h",
}
ORDERS = "An earlier order arrived on time and was kept. " * 150

_CACHED = {"cache_control": {"type": "ephemeral"}}
_LOOK = {"uncached": (style.GREY, "-"), "5m": (style.ORANGE, "--"), "1h": (style.RED, "-.")}
_CLASSES = {
    "read": style.USAGE_COLOURS["cache_read"],
    "written": style.USAGE_COLOURS["cache_write_5m"],
    "uncached": style.USAGE_COLOURS["input"],
}


def claude(model: str) -> models.Model:
    facts = models.model(model)
    if not facts.input:
        raise ValueError(f"This lesson is about prices, and {model} has none. Choose a Claude model.")
    return facts


def breakers(model: str, run: str) -> dict[str, tuple[Json, Json]]:
    """For each way to break the cache, an agent's request and the same with that one thing changed."""
    facts = models.model(model)
    catalogue = all_tools(load_catalogue())
    tools = catalogue[: 10 if facts.min_cacheable <= 1_024 else 60]  # Enough to pass the model's minimum.
    orders = _text(ORDERS, **_CACHED)
    notes = [_text(f"Note {n}.") for n in range(24)]

    def agent(case: str, asked: str, **change: Any) -> Json:
        own = {"name": "help", "description": f"{run} {case}", "input_schema": {"type": "object"}}
        *others, last = change.pop("tools", tools)
        history = change.pop("history", [orders])
        return {
            "model": model,
            "max_tokens": 16,
            "tools": [own, *others, last | _CACHED],
            "system": [_text(change.pop("system", handbook()), **_CACHED)],
            "messages": [{"role": "user", "content": [*history, _text(asked)]}],
            **change,
        }

    changes: dict[str, Json] = {
        "nothing": {},
        "a wide turn": {"history": [_text(ORDERS), *notes, _text("The last of 25 new blocks.", **_CACHED)]},
        "an image": {"history": [orders, screenshot(400, 300)]},
        "lower effort": {"output_config": {"effort": "low"}},
        "a timestamp in the system prompt": {"system": f"It is 09:41:07. {handbook()}"},
        "reordered tools": {"tools": tools[::-1]},
    }
    if not facts.efforts:
        del changes["lower effort"]
    pairs = {case: (agent(case, "Hello?"), agent(case, "Anyone?", **each)) for case, each in changes.items()}
    short = {"model": model, "max_tokens": 16, "system": [_text(f"{run} You answer questions.", **_CACHED)]}
    first, second = (
        short | {"messages": [{"role": "user", "content": ask}]} for ask in ("Hello?", "Anyone?")
    )
    return pairs | {"a prefix under the minimum": (first, second)}


def _text(words: str, **fields: Any) -> Json:
    return {"type": "text", "text": words, **fields}


def _lines(ax: Axes, costs: pd.DataFrame) -> None:
    for name, (colour, dashes) in _LOOK.items():
        ax.plot(costs.index, costs[name], color=colour, linestyle=dashes, label=name)
    ax.set_ylim(bottom=0)


def cost_figure(by_prefix: pd.DataFrame, by_turns: pd.DataFrame, model: str) -> Figure:
    made, axes = style.figure(2, sharey=True)
    labels = ("tokens in the prefix (20 turns)", "turns (20,000-token prefix)")
    for ax, costs, label in zip(axes, (by_prefix, by_turns), labels, strict=True):
        _lines(ax, costs)
        ax.set(xlabel=label, ylim=(0, 1.05 * max(by_prefix.max().max(), by_turns.max().max())))
        style.name_lines(ax)
    axes[0].set_ylabel("dollars per conversation")
    style.in_tokens(axes[0].xaxis)
    style.in_dollars(axes[0].yaxis)
    saved = 1 - by_turns["5m"].iloc[-1] / by_turns["uncached"].iloc[-1]
    title = f"Caching saves more as prompts and conversations grow: {saved:.0%} by turn {by_turns.index[-1]}"
    return style.finish(
        made, title, f"Simulated: {model}; a turn adds 1,000 tokens, 30 seconds after the last"
    )


def gallery_figure(rows: pd.DataFrame, source: str, model: str) -> Figure:
    made, ax = style.figure(size=(8.5, 3.9))
    left = rows["read"] * 0
    for name, colour in _CLASSES.items():
        ax.barh(rows.index, rows[name], left=left, color=colour, label=name)
        left = left + rows[name]
    for place, (read, size) in enumerate(zip(rows["read"], left, strict=True)):
        label = f"{read / size:.0%} of {size:,.0f} read"
        ax.annotate(label, (size, place), (4, 0), textcoords="offset points", va="center")
    ax.set(xlabel="input tokens of the second request", ylabel="what changed", xlim=(0, left.max() * 1.4))
    ax.invert_yaxis()
    ax.grid(axis="y", visible=False)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    style.in_tokens(ax.xaxis)
    title = "The earlier in the prompt a change is, the less is read from the cache"
    if source != "simulated":
        title = "What the second request read from the cache, by what changed"
    return style.finish(made, title, f"{source.capitalize()}: {model}; each case starts cold")


def agreement(sent: Iterable[tuple[float, Json, Any]], source: str, model: str) -> Figure | Shown:
    """Each (time, request, reply) against what the simulator makes of the same requests at those times."""
    calls = sorted(sent, key=lambda call: call[0])
    if source == "simulated":
        return say("All {n} requests were simulated, so there is nothing to compare them with.", n=len(calls))
    clock = ctxlab.Clock()
    simulator, observed, predicted = ctxlab.connect("simulated", clock=clock), [], []
    for at, request, reply in calls:
        clock.sleep(at - clock())
        observed.append(Usage.from_api(reply.usage.to_dict()))
        predicted.append(Usage.from_api(simulator.messages.create(**request).usage.to_dict()))

    made, axes = style.figure(2, sharex=True, sharey=True)
    for ax, name, field in zip(axes, ("read", "written"), ("cache_read", "written"), strict=True):
        ours, theirs = ([getattr(usage, field) for usage in side] for side in (predicted, observed))
        ax.axline((0, 0), slope=1, color=style.GREY, linewidth=1)
        ax.scatter(ours, theirs, color=_CLASSES[name], alpha=0.7)
        ax.set(xlabel=f"predicted tokens {name}", ylabel=f"observed tokens {name}")
        style.in_tokens(ax.xaxis)
    style.in_tokens(axes[0].yaxis)
    agreed = sum(map(cache_agrees, predicted, observed))
    title = f"The rules predicted {agreed} of {len(calls)} requests to within 2% or 20 tokens"
    return style.finish(made, title, f"{source.capitalize()} against simulated: {model}")


def chat(model: str) -> Json:
    """A cached conversation with one loaded tool, and a deferred one that can be switched on."""
    lookup, refund = (
        text_tool(name, f"{name} an order.", str, order="Its number.") for name in ("find", "refund")
    )
    return {
        "model": model,
        "max_tokens": 1_000,
        "tools": [lookup.definition, refund.definition | {"defer_loading": True}],
        "system": handbook(),
        "messages": [{"role": "user", "content": ORDERS}],
        **_CACHED,
    }


def advice(session: Sequence[Turn], per_day: float) -> tuple[Shown, Figure, Shown | None]:
    """The cheapest placement in words, each one's monthly bill as a figure, and the code for the cheapest."""
    facts, last = claude(session[0].model), run_session(session, ttl=None)[-1]
    if not last.fits:
        raise ValueError(
            f"By its last turn this conversation is {last.context:,} tokens long, "
            f"and the window of {facts.id} holds {facts.window:,}."
        )
    month = {
        name: 30 * per_day * usd_in_traffic(session, per_day, ttl=ttl) for name, ttl in PLACEMENTS.items()
    }
    best = min(month, key=lambda name: round(month[name], 6))
    verdict = "**Use {best}.** Thirty days then cost {usd:$}, against {uncached:$} with no cache."
    prefix = sum(block.tokens for block in session[0].blocks if block.kind == "system")
    if last.context < facts.min_cacheable:
        verdict = "**Nothing is cached:** every prompt is under the minimum of {minimum:,} tokens."
    elif best == "no cache" and prefix < facts.min_cacheable:
        verdict = "**Caching does not pay:** the shared prefix is under the minimum of {minimum:,} tokens."
    elif best == "no cache":
        verdict = "**Caching does not pay at this traffic.**"
    verdict += " Thirty days cost {uncached:$}." * (best == "no cache")
    words = say(verdict, best=best, usd=month[best], uncached=month["no cache"], minimum=facts.min_cacheable)
    return words, _month_figure(month, best, facts.id), _paste(PLACEMENTS[best])


def _paste(ttl: Lifetimes) -> Shown | None:
    if ttl is None:
        return None
    for_prefix, for_rest = ttl if isinstance(ttl, tuple) else (ttl, ttl)
    lines = [
        f'cached = {{"cache_control": {{"type": "ephemeral", "ttl": "{for_prefix}"}}}}',
        'request["system"] = [{"type": "text", "text": shared_prompt, **cached}]',
    ]
    if for_rest:
        lines.append("# This breakpoint moves to the end of the conversation on every turn.")
        lines.append(f'request["cache_control"] = {{"type": "ephemeral", "ttl": "{for_rest}"}}')
    return code("\n".join(lines))


def _month_figure(month: Mapping[str, float], best: str, model: str) -> Figure:
    made, ax = style.figure(size=(8.5, 3))
    shares = [bill / month["no cache"] for bill in month.values()]
    bars = ax.barh(list(month), shares, color=[style.BLUE if name == best else style.GREY for name in month])
    ax.bar_label(bars, [dollars(bill) for bill in month.values()], padding=4, parse_math=False)
    ax.set(xlim=(0, 2.5), xticks=[0, 0.5, 1, 1.5, 2], xlabel="the bill, against no cache")
    ax.invert_yaxis()
    ax.grid(axis="y", visible=False)
    style.in_percent(ax.xaxis)
    caption = f"Calculated: {model}; 30 days of random arrivals, output included"
    return style.finish(made, f"The lowest monthly bill is with {best}", caption)


ten_requests = Exercise(
    expected=lambda: usd(cache_write_5m=50_000, cache_read=9 * 50_000),
    hint="One request writes the prefix. Is it still there for each of the other nine?",
    working="Each read renews the entry, so there is one write at $2.50 a million and nine reads at $0.10.",
    misses=lambda: {
        usd(input=500_000): "That is the price with no caching.",
        usd(cache_write_5m=250_000, cache_read=250_000): "The five minutes start again with every read.",
        usd(input=50_000, cache_read=450_000): "The first request pays the write price, 1.25 times input.",
        usd(cache_write_5m=50_000, cache_read=900_000): "Reads cost 0.05 times input on this model, not 0.1.",
    },
)

slow_customer = Exercise(
    expected=lambda: "1h",
    hint='Answer "uncached", "5m" or "1h". Try bill(turns=6, gap=480).',
    working="Eight minutes outlasts a 5-minute entry, so that cache writes everything on every turn.",
    misses=lambda: {
        "5m": "Its writes are cheaper, but each entry has expired before the next turn.",
        "uncached": "That beats the 5-minute cache here. But three uses repay a 1-hour write.",
    },
)
