"""Lesson 11: a small agent's prompt and tools, and a figure of its tests. The shop is made up."""

import json
from collections.abc import Callable, Iterable, Mapping
from itertools import cycle, islice
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting import models
from ctxlab.accounting.content import content_of
from ctxlab.accounting.request import count_tokens
from ctxlab.accounting.session import described, run_session, total_usd
from ctxlab.accounting.usage import Usage
from ctxlab.course.exercise import Exercise, usd
from ctxlab.paths import SHIPPED_RECORDINGS
from ctxlab.sources.times import TIME
from ctxlab.testing import Meter
from ctxlab.views import style
from ctxlab.views.results import Shown, code, say
from ctxlab.views.text import dollars

RECORDED_MODEL = "smollm3-3b"
RECORDING = SHIPPED_RECORDINGS / RECORDED_MODEL / "agent"

RULES = """\
You answer customers of Alder Cycles, a shop that sells bicycles and parts by post.

Look facts up with the tools. Never guess an order's contents, a date or a tracking number. Call one tool \
at a time, and read its result before you go on. Answer in one or two short sentences.

Delivery. Orders placed before noon on a working day leave the same day. Parts travel by parcel and take \
two to four working days. Whole bicycles travel by freight and take five to eight, and an adult must sign \
for them. Delivery is free on orders over 60 euros, and otherwise costs 5 euros. A parcel that has not \
moved for six working days counts as lost, and we send the goods again at no charge.

Returns. Unused goods can come back within 30 days of delivery for a full refund. Helmets can come back \
only in their sealed box. Parts that were cut to length, such as cables and chains, cannot come back. The \
customer pays for the return, unless the goods were faulty or we sent the wrong ones. A refund reaches \
the card that paid within five working days.

Warranty. Frames are covered for five years and other parts for two. Wear to tyres, brake pads and chains \
is not covered, and neither is damage from a crash. Ask for a photograph before you promise a repair.

Changes. An order can be changed or cancelled until it leaves the warehouse. After that, the customer has \
to return it. Never ask for a card number or a password. If a customer reports an injury, or asks for a \
person, say that a colleague will write within one working day."""

# Asked plainly, the small model that was recorded declines, or makes the facts up.
_LOOK_IT_UP = "You do not know the answer yet. Call a function first, within <tool_call></tool_call> tags."
QUESTIONS = [f"What is in order 1042? {_LOOK_IT_UP}", f"Where is its parcel now? {_LOOK_IT_UP}"]


def _tool(name: str, description: str, argument: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"name": name, "description": description, "input_schema": schema}


TOOLS = [
    _tool("get_order", "Look up an order: its items, its status and its tracking number.", "order_id"),
    _tool("track_parcel", "Find where a parcel is now, and the day on which it should arrive.", "tracking"),
]

_FACTS: dict[tuple[str, ...], Any] = {
    ("get_order", "1042"): {"items": ["brake pads", "rear light"], "status": "shipped", "tracking": "PX7731"},
    ("track_parcel", "PX7731"): {"location": "Utrecht depot", "arrives": "Thursday"},
}


def results(content: Iterable[Any]) -> list[dict[str, Any]]:
    """A result for each tool call in a reply."""
    return [
        {
            "type": "tool_result",
            "tool_use_id": block.id,
            "content": json.dumps(_FACTS.get((block.name, *map(str, block.input.values())), "Not found.")),
        }
        for block in content
        if block.type == "tool_use"
    ]


def system_prompt(model: str) -> str:
    """The rules, with enough of a price list to reach the shortest prompt that this model will cache."""
    facts, parts = models.model(model), ("chain", "saddle", "tyre", "pedal", "bell", "pump", "mudguard")
    lines = (f"Part {100 + n}, {part}: {8 + n * 7 % 40} euros." for n, part in enumerate(cycle(parts)))
    prompt = RULES
    while (
        count_tokens({"model": model, "system": prompt, "tools": TOOLS, "messages": []}) < facts.min_cacheable
    ):
        prompt += "\n" + " ".join(islice(lines, 25))
    return prompt


def transcript(messages: Iterable[Mapping[str, Any]]) -> Shown:
    lines = []
    for message in messages:
        for block in content_of(message):
            if block["type"] == "tool_use":
                lines.append(("model", f"{block['name']}({json.dumps(block['input'])})"))
            elif block["type"] == "tool_result":
                lines.append(("tool", block["content"]))
            else:
                lines.append(("model" if message["role"] == "assistant" else "user", block["text"]))
    said = "\n".join(f"{speaker:>5}: {text}" for speaker, text in lines)
    return code(f"Recorded: {RECORDED_MODEL} (not Claude)\n\n{said}")


def verdict(test: Callable[[Meter], None], meter: Meter) -> Shown:
    """What pytest would say, without stopping the notebook at a red test. Times are masked, as they vary."""
    try:
        test(meter)
    except AssertionError as failure:
        times = list(dict.fromkeys(TIME.findall(str(failure))))
        said = TIME.sub(lambda time: f"[time {times.index(time[0]) + 1}]", str(failure))
        return code(f"FAILED {test.__name__}\n{said}")
    return code(f"PASSED {test.__name__}\n{meter}")


def requests_figure(meters: Mapping[str, Meter]) -> Figure:
    """Each version's requests, as the tokens that they read, wrote or sent uncached."""
    made, axes = style.figure(len(meters), size=(8.5, 3.6), sharey=True)
    kinds = {"cache_read": "cache read", "cache_write_5m": "cache write", "input": "uncached"}
    for ax, (name, meter) in zip(axes, meters.items(), strict=True):
        usages = pd.DataFrame(Usage.from_api(each.response["usage"]) for each in meter.answered)
        numbers, below = usages.index + 1, usages["input"] * 0
        for kind, label in kinds.items():
            hatch = "//" if kind == "cache_write_5m" else None
            colour = style.USAGE_COLOURS[kind]
            ax.bar(numbers, usages[kind], bottom=below, color=colour, hatch=hatch, ec="white", label=label)
            below = below + usages[kind]
        ax.set(xticks=numbers, xlabel="request")
        ax.set_title(f"{name}\n{dollars(meter.usd, 4)}", fontsize=10, parse_math=False)
    axes[0].set_ylabel("prompt tokens")
    style.in_tokens(axes[0].yaxis)
    axes[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9, reverse=True)
    costs = [each.usd for each in meters.values()]
    title = f"The same replies cost {max(costs) / min(costs):.1f} times as much in the most expensive version"
    model = meter.answered[0].response["model"]
    return style.finish(made, title, f"Simulated at the prices of {model}; replies of {RECORDED_MODEL}")


def at_stake(model: str, steps: int, prompt_tokens: int, tokens_a_step: int, tasks_a_day: int) -> Shown:
    def task_usd(gap: float) -> float:
        turns = described(steps, model, base=prompt_tokens, output=200, result=tokens_a_step, gap=gap)
        rows = run_session(turns)
        if not rows[-1].fits:
            raise ValueError(f"This task outgrows the window of {model}. Try fewer or shorter steps.")
        return total_usd(rows)

    # A request that comes after its entries have expired writes everything again, as a changed one does.
    steady, stamped = task_usd(gap=10), task_usd(gap=600)
    return say(
        "Simulated for {model}, with replies of 200 tokens and a cold cache for each task: a task costs "
        "{steady:$}, or **{stamped:$}** with a timestamp. A day of them costs **{lost:$}** more.",
        model=model,
        steady=steady,
        stamped=stamped,
        lost=(stamped - steady) * tasks_a_day,
    )


best_hit_rate = Exercise(
    expected=lambda: (4 - 1) / 4,
    misses=lambda: {1.0: "The first request finds the cache empty.", 75: "Give a share from 0 to 1."},
    hint="Count the requests that can read the prompt, out of those that send it.",
    working="The first request writes the prompt, so 3 of the 4 read it.",
)

one_miss = Exercise(
    expected=lambda: usd(cache_write_5m=30_000) - usd(cache_read=30_000),
    misses=lambda: {
        usd(cache_write_5m=30_000): "That is the whole write. A hit would have cost something too.",
        usd(input=30_000) - usd(cache_read=30_000): "The tokens are written again, at 2.50.",
    },
    hint="The tokens are written where they would have been read.",
    working="30,000 × (2.50 − 0.10) / 1,000,000 dollars.",
)
