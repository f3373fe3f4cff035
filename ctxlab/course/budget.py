"""Lesson 01: what fills the window."""

import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting.models import model
from ctxlab.accounting.tokens import image_tokens
from ctxlab.course.exercise import Exercise
from ctxlab.views import style

_KINDS = {
    "tools": "tools",
    "system": "system",
    "history": "text",
    "results": "tool_result",
    "images": "image",
    "documents": "document",
    "thinking": "thinking",
    "output room": "output",
}


def budget_figure(tokens: "pd.Series[int]", model: str, window: int) -> Figure:
    made, ax = style.figure(size=(8.5, 3.6))
    colours = [style.KIND_COLOURS.get(_KINDS.get(part, ""), "#c8c8c8") for part in tokens.index]
    total = int(tokens.sum())
    bars = ax.barh(list(tokens.index), list(tokens), color=colours)
    ax.bar_label(bars, [f"{count:,}  ({count / total:.0%})" for count in tokens], padding=4)
    ax.set(xlabel="tokens", xlim=(0, tokens.max() * 1.22))
    ax.invert_yaxis()
    ax.grid(axis="y", visible=False)
    style.in_tokens(ax.xaxis)
    title = f"This request claims {total:,} of {window:,} tokens; its largest part is “{tokens.idxmax()}”"
    return style.finish(made, title, f"Counted offline: {model}")


def density_figure(characters_per_token: pd.DataFrame) -> Figure:
    """One row for each kind of text; one column for each model, the old tokenizer first."""
    made, ax = style.figure(size=(8.5, 3.8))
    for index, (name, values) in enumerate(characters_per_token.items()):
        places = [row + 0.38 * (index - 0.5) for row in range(len(values))]
        bars = ax.bar(places, values, 0.36, color=style.SERIES[index], label=name)
        ax.bar_label(bars, fmt="%.1f", padding=-14, color="white")
    ax.axhline(4, color=style.BLACK, linestyle="--", linewidth=1)
    ax.text(0.99, 4.06, "characters / 4", ha="right", transform=ax.get_yaxis_transform())
    ax.set_xticks(range(len(characters_per_token)), characters_per_token.index)
    ax.set(ylabel="characters per token", ylim=(0, 5.8))
    ax.grid(axis="x", visible=False)
    ax.legend(frameon=False, ncols=2, loc="upper right")
    title = "Characters / 4 is close for simple English, and undercounts everything else here"
    return style.finish(made, title, "Counted offline with ctok; one short sample of each kind")


def growth_figure(prompts: list[int], room: int, model: str, window: int) -> Figure:
    made, ax = style.figure(size=(8.5, 3.8))
    steps = range(1, len(prompts) + 1)
    ax.plot(steps, prompts, color=style.BLUE, label="prompt")
    ax.fill_between(
        steps, prompts, [n + room for n in prompts], color=style.GREEN, alpha=0.3, label="output room"
    )
    ax.axhline(window, color=style.RED, linestyle="--", label="window")
    ax.set(xlabel="request", ylabel="tokens", xlim=(0, len(prompts)), ylim=(0, 1_150_000))
    ax.legend(frameon=False, loc="upper left", ncols=3)
    style.in_tokens(ax.yaxis)
    squeezed = next((step for step, n in zip(steps, prompts, strict=True) if n + room > window), None)
    refused = next((step for step, n in zip(steps, prompts, strict=True) if n > window), None)
    title = f"All {len(prompts)} requests fit, with room for the answer"
    if squeezed:
        ax.axvline(squeezed, color=style.GREY, linewidth=1)
        title = f"Answers can be cut off from request {squeezed}"
        title += f"; request {refused} is refused" if refused else ""
    return style.finish(made, title, f"Calculated: {model}")


prompt_size = Exercise(
    expected=lambda: 40 + 2_000 + 150_000,
    hint="Three of the four fields describe the prompt.",
    working="Uncached, written and read tokens all sit in the window: 40 + 2,000 + 150,000.",
    misses=lambda: {
        40: "`input_tokens` is only the part that the cache did not touch.",
        2_040: "Tokens read from the cache are cheaper, but they take the same room.",
        152_540: "That includes the answer, which takes room in the window but is no part of the prompt.",
    },
)

longest_answer = Exercise(
    expected=lambda: model("claude-haiku-4-5").window - 195_000,
    hint="The prompt and the answer share a window of 200,000 tokens.",
    working="200,000 − 195,000. A longer answer stops there, with model_context_window_exceeded.",
    misses=lambda: {
        0: "The request is accepted: only the prompt by itself has to fit.",
        16_000: "max_tokens is one limit on the answer. The window is the other, and here it comes first.",
    },
)


def _screenshot(width: int, height: int) -> int:
    return image_tokens(width, height, "claude-sonnet-5-6")


smaller_screenshot = Exercise(
    expected=lambda: _screenshot(1920, 1080) - _screenshot(960, 540),
    hint="Count a request that holds samples.screenshot(1920, 1080), then one with (960, 540), and subtract.",
    working="One token for each 28-pixel square: 69 × 39 against 35 × 20.",
    misses=lambda: dict.fromkeys(
        (_screenshot(960, 540), 35 * 20), "That is what the smaller image costs, not what it saves."
    ),
)
