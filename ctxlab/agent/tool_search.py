"""Keep tools out of the context, and offer the model a search for them: the API's, or your own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Literal

import numpy as np

from ctxlab.accounting.content import Json
from ctxlab.agent.loop import Tool, text_tool
from ctxlab.sources.tool_index import MAX_PATTERN, RESULTS, SearchError, ToolIndex

__all__ = [
    "METHODS", "Method", "Search", "SearchError", "ToolIndex",
    "deferred", "embeddings", "fused", "keywords", "search_tool", "server_search",
]  # fmt: skip

type Method = Literal["bm25", "regex"]
METHODS: tuple[Method, ...] = ("bm25", "regex")

type Ranker = Callable[[str], Iterable[str]]  # From a query to names, best first.
type Search = Callable[[Sequence[Json]], Ranker]  # Given the tools once, so that it can index them.
_DEPTH = 50  # Names that a search ranks, so that `fused` has more than five to go on.
_DAMPING = 60  # The usual constant of reciprocal rank fusion.


def keywords(tools: Sequence[Json]) -> Ranker:
    """The default `Search`: BM25, which ranks tools by the words that they share with the query."""
    return partial(ToolIndex(tools).bm25, limit=_DEPTH)


def embeddings(encode: Callable[[list[str]], Any]) -> Search:
    """A `Search` by meaning. `encode` turns a list of texts into a vector for each, with a model of yours."""

    def unit_vectors(texts: list[str]) -> Any:
        vectors = np.asarray(encode(texts), dtype=np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts):
            raise ValueError(f"encode must give a vector for each text, not the shape {vectors.shape}.")
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)

    def index(tools: Sequence[Json]) -> Ranker:
        names = [tool["name"] for tool in tools]
        vectors = unit_vectors([f"{tool['name']}: {tool.get('description') or ''}" for tool in tools])
        return lambda query: [names[n] for n in np.argsort(-(vectors @ unit_vectors([query])[0]))[:_DEPTH]]

    return index


def fused(*searches: Search) -> Search:
    """One `Search` from several, by reciprocal rank fusion: a tool that all rank well comes first."""

    def rank(rankers: list[Ranker], query: str) -> list[str]:
        scores: dict[str, float] = defaultdict(float)
        for ranker in rankers:
            for place, name in enumerate(ranker(query), 1):
                scores[name] += 1 / (_DAMPING + place)
        return sorted(scores, key=lambda name: -scores[name])

    return lambda tools: partial(rank, [search(tools) for search in searches])


def deferred(tools: Sequence[Json]) -> list[Json]:
    """The same definitions, sent with a request but kept out of the context until a search finds them."""
    # The API refuses a cache breakpoint on a deferred tool.
    return [
        {k: v for k, v in tool.items() if k != "cache_control"} | {"defer_loading": True} for tool in tools
    ]


def server_search(method: Method) -> Json:
    """The definition of the API's own search tool."""
    _check_method(method)
    return {"type": f"tool_search_tool_{method}_20251119", "name": f"tool_search_tool_{method}"}


def search_tool(tools: Sequence[Json], method: Method | Search = "bm25") -> Tool:
    """A client-side search tool. It answers with references, which the API expands into definitions."""
    query_help = "A few words for what the tool should do"
    if callable(method):
        search = method(tools)
    else:
        _check_method(method)
        search = getattr(ToolIndex(tools), method)
    if method == "regex":
        query_help = f"A Python regular expression of at most {MAX_PATTERN} characters"

    def references(query: str) -> Any:
        found = [{"type": "tool_reference", "tool_name": name} for name in islice(search(query), RESULTS)]
        return found or "No tool matched. Try other words."

    description = "Find and load more tools by their names, descriptions and arguments."
    return text_tool("search_tools", description, references, query=query_help)


def _check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be {' or '.join(METHODS)}, not {method!r}.")
