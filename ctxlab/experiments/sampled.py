"""The prompts of many long requests, counted from a sample of their text. Counting it all takes minutes."""

import random
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any

from msgspec import structs

from ctxlab.accounting.models import Model
from ctxlab.accounting.parts import Part, parse
from ctxlab.accounting.prompt import Prompt
from ctxlab.accounting.request import blocks_of
from ctxlab.accounting.tokens import Uncountable, text_tokens

# In characters.
LONG = 1_000  # A shorter text is always counted whole.
COUNTED_WHOLE = 150_000  # And so are the long ones, if together they are no more than this.
_WINDOW, _LEAD = 300, 20
_FEWEST_WINDOWS = 150
_STANDARD_ERROR = 0.005  # Of the total, which is then within 2% by a wide margin.


def prompts(requests: Sequence[Mapping[str, Any]]) -> Iterator[Prompt | None]:
    """None for a request that cannot be counted offline, such as one with a document behind a URL."""
    uses: dict[str, Counter[str]] = defaultdict(Counter)  # For each model, of each long text.
    shortened, models = [], {}
    for request in map(parse, requests):
        taken: dict[str, list[str]] = defaultdict(list)
        system, messages = (
            [_shortened(part, taken[part.where]) for part in parts]
            for parts in (request.system, request.messages)
        )
        shortened.append((replace(request, system=system, messages=messages), taken))
        models[request.model.id] = request.model
        uses[request.model.id].update(text for texts in taken.values() for text in texts)
    sizes = {name: _sizes(uses[name], model) for name, model in models.items()}
    for request, taken in shortened:
        size = sizes[request.model.id]
        try:
            yield Prompt(
                structs.replace(
                    block,
                    identity=(block.identity, *map(hash, texts)),
                    tokens=block.tokens + sum(size[t] - text_tokens("x", request.model) for t in texts),
                )
                if (texts := taken.get(block.where))
                else block
                for block in blocks_of(request)
            )
        except Uncountable:
            yield None


def _shortened(part: Part, taken: list[str]) -> Part:
    """With an "x" for each long text, which is added to `taken`."""

    def shorten(block: Any) -> Any:
        match block:
            case {"type": "text", "text": str(text)} if len(text) >= LONG:
                taken.append(text)
                return block | {"text": "x"}
            case {"type": "document", "source": {"type": "text", "data": str(text)}} if len(text) >= LONG:
                taken.append(text)
                return block | {"source": block["source"] | {"data": "x"}}
            case {"type": "tool_result", "content": list(content)}:
                return block | {"content": list(map(shorten, content))}
        return block

    data = shorten(part.data)
    return replace(part, data=data) if taken else part


def _sizes(uses: Counter[str], model: Model) -> dict[str, int]:
    """The tokens of each text. The more the text varies, the larger the sample."""
    texts, windows = list(uses), _FEWEST_WINDOWS
    weights = [len(text) * uses[text] for text in texts]
    while sum(map(len, texts)) > max(COUNTED_WHOLE, 2 * windows * _WINDOW):
        sample = list(_densities(texts, weights, windows, model))
        mean = fmean(density for _, density in sample)
        # Neighbours come from the same stretch of text, so their differences show the sample's own noise.
        variance = fmean((one - other) ** 2 for (_, one), (_, other) in pairwise(sample)) / 2
        if (needed := variance / (_STANDARD_ERROR * mean) ** 2) > windows:
            windows = round(1.5 * needed)
            continue
        # The texts that are too small to be sure of a window of their own share their windows.
        enough = 2 * sum(weights) / windows
        groups = [i if weight >= enough else None for i, weight in enumerate(weights)]
        found = defaultdict(list)
        for index, density in sample:
            found[groups[index]].append(density)
        means = {group: fmean(densities) for group, densities in found.items()}
        return {t: round(len(t) * means.get(group, mean)) for t, group in zip(texts, groups, strict=True)}
    return {text: text_tokens(text, model) for text in texts}


def _densities(
    texts: list[str], weights: list[int], windows: int, model: Model
) -> Iterator[tuple[int, float]]:
    """A text's index and its tokens a character, at a random place in each equal share of the weight."""
    rng, ends = random.Random(0), list(accumulate(weights))
    for number in range(windows):
        place = (number + rng.random()) / windows * ends[-1]
        text = texts[index := bisect(ends, place)]
        start = round((1 - (ends[index] - place) / weights[index]) * (len(text) - _WINDOW))
        # A cut splits tokens. Taking away a short lead, which is cut in the same way, cancels that.
        whole, lead = (text_tokens(text[start : start + size], model) for size in (_WINDOW, _LEAD))
        yield index, (whole - lead) / (_WINDOW - _LEAD)
