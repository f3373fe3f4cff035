"""Lesson 01: what fills the window."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.accounting.parts import Sizes
from ctxlab.accounting.policies import ClearToolResults, Compact, Policy
from ctxlab.accounting.prompt import Block
from ctxlab.accounting.request import prompt_of
from ctxlab.accounting.rules import MAX_BODY_BYTES
from ctxlab.accounting.tokens import image_tokens, text_tokens  # noqa: F401  For the notebook.
from ctxlab.accounting.usage import Usage, price
from ctxlab.course.exercise import CLAUDE, Exercise
from ctxlab.course.samples import TEXTS, incident_request, log, screenshot, without_thinking  # noqa: F401
from ctxlab.views import style
from ctxlab.views.results import Shown, code, say

# Each part of a request, and the kinds of block in it.
_PARTS = {
    "history": ("text", "tool_use", "compaction"),
    "results": ("tool_result",),
    "images": ("image",),
    "documents": ("document",),
    "output room": ("output",),
}
_WORTH_A_REMEDY = 5_000  # Tokens. Each remedy adds some of its own, or a request.
_DEFER = """common = []  # Name the few tools that most requests use.
request["tools"] = [
    {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"},
    *(tool | {"defer_loading": tool["name"] not in common} for tool in request["tools"]),
]"""
_ASK_THE_API = (
    "What was not counted may be its largest part. Put its size in place of the 0 in `sizes = 0`. "
    "On a live run, the free counting endpoint gives the real size of the whole request:",
    """\
if source == "live":
    countable = {key: request[key] for key in ("model", "system", "tools", "messages") if key in request}
    tokens = client.messages.count_tokens(**countable).input_tokens
else:
    tokens = ctxlab.count_tokens(request, sizes=2_000)  # Your estimate for each block not counted.
tokens""",
)


def window(model: str) -> int:
    return models.model(model).window


def load(path: str | Path) -> Any:
    """A request from a JSON file."""
    with Path(path).expanduser().open("rb") as file:
        content = file.read(MAX_BODY_BYTES + 1)
    if len(content) > MAX_BODY_BYTES:
        raise ValueError(f"{path} is larger than the {MAX_BODY_BYTES // 10**6} MB that a request can be.")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}.") from None


def _counted(request: Json, sizes: Sizes) -> tuple[list[Block], list[str]]:
    """The blocks of the prompt, and a note on each that holds something which cannot be counted offline."""
    found = prompt_of(request, sizes or 0).blocks
    return found, [f"{block.where}, {block.uncounted}." for block in found if block.uncounted and not sizes]


def _part(block: Block) -> str:
    return next((part for part, kinds in _PARTS.items() if block.kind in kinds), block.kind)


def blocks(request: Json, sizes: Sizes = 0) -> pd.DataFrame:
    """One row for each block of the prompt, in order: where it is, its part, and its tokens."""
    rows = [(block.where, _part(block), block.tokens) for block in _counted(request, sizes)[0]]
    return pd.DataFrame(rows, columns=["where", "part", "tokens"])


def report(parts: "pd.Series[int]", request: Json, sizes: Sizes = 0) -> tuple[Any, ...]:
    """Whether a request fits and what it costs, its figure, and what to do about its largest part."""
    facts, left_out = models.model(request["model"]), _counted(request, sizes)[1]
    sent = parts.drop("output room", errors="ignore")
    prompt = int(sent.sum())
    verdict = "What was counted fits" if left_out else "It fits"
    if prompt > facts.window:
        verdict = "**It is refused:** it does not fit"
    elif parts.sum() > facts.window:
        verdict = "**A long answer would be cut off:** only the prompt fits"
    size = say(
        "The prompt is {at_least}**{prompt:,} tokens**, which cost {usd:$4} uncached on {model}. "
        + verdict
        + " in the window of {window:,}.",
        at_least="at least " if left_out else "",
        prompt=prompt,
        usd=price(Usage(input=prompt), facts),
        model=facts.id,
        window=facts.window,
    )
    notes = (say("**Not counted:** {note}", note=note) for note in left_out)
    words, paste = _ASK_THE_API if left_out else _remedy(sent, facts, len(request["messages"]))
    return size, *notes, budget_figure(parts, request, sizes), say(words), code(paste)


def _remedy(sent: "pd.Series[int]", facts: models.Model, messages: int) -> tuple[str, str]:
    """What to do about the largest part of a prompt: the words, and the code."""
    part = sent.idxmax()
    if sent.sum() < facts.min_cacheable:
        fields = "usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens"
        return (
            "It is too short to be worth trimming, or to be cached. To watch it grow:",
            f"usage = client.messages.create(**request).usage\ntokens = {fields}",
        )
    if sent.max() >= _WORTH_A_REMEDY:
        if part == "tools":
            return "Tool definitions are its largest part. Load the rare ones on demand:", _DEFER
        if part == "results":
            clear = ClearToolResults(facts.window // 10, clear_at_least=facts.window // 25)
            return "Tool results are its largest part. Clear old ones as they pile up:", _with(
                Policy(clear=clear)
            )
        if part == "thinking" and facts.efforts:
            words = (
                "Thinking is its largest part. Clearing it rewrites the cache on every turn, so ask for less:"
            )
            return words, 'request["output_config"] = {"effort": "low"}  # From the first request on.'
        if part == "history" and facts.compaction and messages > 2:
            policy = Policy(compact=Compact())
            return "The messages are its largest part. Compact them when they grow long:", _with(policy)
    words = "If later requests begin with the whole of this one, caching lowers its price:"
    return words, 'request["cache_control"] = {"type": "ephemeral"}'


def _with(policy: Policy) -> str:
    lines = [f'request["{name}"] = {json.dumps(value)}' for name, value in policy.parameters().items()]
    return "\n".join([*lines, "client.beta.messages.create(**request)"])


def budget_figure(tokens: "pd.Series[int]", request: Json, sizes: Sizes = 0) -> Figure:
    model, (found, left_out) = request["model"], _counted(request, sizes)
    incomplete = {_part(block) for block in found if block.uncounted and left_out}
    tokens = tokens.reindex([*tokens.index, *sorted(incomplete - set(tokens.index))], fill_value=0)
    made, ax = style.figure(size=(8.5, 3.6))
    colours = [style.KIND_COLOURS.get(_PARTS.get(part, [part])[0], "#c8c8c8") for part in tokens.index]
    total = int(tokens.sum())
    bars = ax.barh(list(tokens.index), list(tokens), color=colours)
    labels = [
        f"{count:,} + not counted" if part in incomplete else f"{count:,}  ({count / total:.0%})"
        for part, count in tokens.items()
    ]
    ax.bar_label(bars, labels, padding=4)
    ax.set(xlabel="tokens", xlim=(0, tokens.max() * 1.3))
    ax.invert_yaxis()
    ax.grid(axis="y", visible=False)
    style.in_tokens(ax.xaxis)
    title = f"This request claims {'at least ' * bool(left_out)}{total:,} of {window(model):,} tokens"
    caption = f"Counted offline: {model}" + f"; {len(left_out)} of its blocks not counted" * bool(left_out)
    if not left_out:
        title += f"; its largest part is “{tokens.idxmax()}”"
    return style.finish(made, title, caption)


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


def edge(
    model: str, start: int, step: int, room: int, cut_off: int, refused: int
) -> tuple[Shown, Figure, Shown]:
    """When a growing prompt meets the window: in words, as a figure, and as the check to make in a loop."""
    facts = models.model(model)
    if room > facts.max_output:
        raise ValueError(f"Max tokens can be at most {facts.max_output:,} on {model}.")
    words = say(
        "Answers can be cut off from **request {cut_off:,}**, and request {refused:,} is refused.",
        cut_off=cut_off,
        refused=refused,
    )
    made, ax = style.figure(size=(8.5, 3))
    requests, prompts = [1, refused + 1], [start, start + refused * step]
    ax.plot(requests, prompts, color=style.BLUE)
    tops = [prompt + room for prompt in prompts]
    ax.fill_between(requests, prompts, tops, color=style.GREEN, alpha=0.3)
    ax.axhline(facts.window, color=style.RED, linestyle="--")
    ax.axvline(cut_off, color=style.GREY, linewidth=1)
    ax.set(xlabel="request", ylabel="tokens", ylim=(0, 1.05 * tops[-1]))
    ax.locator_params(nbins=4, integer=True)
    names = {"window": style.RED, "output room": style.GREEN, "prompt": style.BLUE}
    for row, (name, colour) in enumerate(names.items()):  # A legend would take longer to lay out.
        ax.text(0.02, 0.75 - 0.12 * row, name, color=colour, transform=ax.transAxes)
    style.in_tokens(ax.yaxis)
    caption = f"Calculated: {model}; {start:,} tokens, then {step:,} more a step; max_tokens {room:,}"
    guard = (
        "from ctxlab import ClearToolResults, Policy\n"
        "from ctxlab.agent.edits import edit\n\n"
        f"LIMIT = {facts.window - room:_}  # The window, less max_tokens.\n"
        'prompt = {"model": model, "system": system, "tools": tools, "messages": messages}\n'
        "if client.messages.count_tokens(**prompt).input_tokens > LIMIT:\n"
        "    # All old results at once, since each edit rewrites the cache. Later thinking goes too,\n"
        "    # because Claude refuses it in a changed history.\n"
        "    messages = edit(messages, Policy(clear=ClearToolResults(trigger=0, keep=3)))"
    )
    return words, style.finish(made, f"The output room runs out at request {cut_off:,}", caption), code(guard)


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
    expected=lambda: window("claude-haiku-4-5") - 195_000,
    hint="The prompt and the answer share a window of 200,000 tokens.",
    working="200,000 − 195,000. A longer answer stops there, with model_context_window_exceeded.",
    misses=lambda: {
        0: "The request is accepted: only the prompt by itself has to fit.",
        16_000: "max_tokens is one limit on the answer. The window is the other, and here it comes first.",
    },
)


def _screenshot(width: int, height: int) -> int:
    return image_tokens(width, height, CLAUDE)


smaller_screenshot = Exercise(
    expected=lambda: _screenshot(1920, 1080) - _screenshot(960, 540),
    hint="Count a request that holds lesson.screenshot(1920, 1080), then one with (960, 540), and subtract.",
    working="One token for each 28-pixel square: 69 × 39 against 35 × 20.",
    misses=lambda: dict.fromkeys(
        (_screenshot(960, 540), 35 * 20), "That is what the smaller image costs, not what it saves."
    ),
)
