"""Keep tools out of the context, and offer the model a search for them: the API's, or your own."""

from collections.abc import Sequence
from typing import Any, Literal

from ctxlab.accounting.content import Json
from ctxlab.agent.loop import Tool, text_tool
from ctxlab.sources.tool_index import MAX_PATTERN, SearchError, ToolIndex

__all__ = ["METHODS", "Method", "SearchError", "ToolIndex", "deferred", "search_tool", "server_search"]

type Method = Literal["bm25", "regex"]
METHODS: tuple[Method, ...] = ("bm25", "regex")


def deferred(tools: Sequence[Json]) -> list[Json]:
    """The same definitions, sent with a request but kept out of the context until a search finds them."""
    # The API refuses a cache marker on a deferred tool.
    return [
        {k: v for k, v in tool.items() if k != "cache_control"} | {"defer_loading": True} for tool in tools
    ]


def server_search(method: Method) -> Json:
    """The definition of the API's own search tool."""
    _check_method(method)
    return {"type": f"tool_search_tool_{method}_20251119", "name": f"tool_search_tool_{method}"}


def search_tool(tools: Sequence[Json], method: Method = "bm25") -> Tool:
    """A client-side search tool. It answers with references, which the API expands into definitions."""
    _check_method(method)
    index = ToolIndex(tools)
    search, query_help = {
        "bm25": (index.bm25, "A few words for what the tool should do"),
        "regex": (index.regex, f"A Python regular expression of at most {MAX_PATTERN} characters"),
    }[method]

    def references(query: str) -> Any:
        found = [{"type": "tool_reference", "tool_name": name} for name in search(query)]
        return found or "No tool matched. Try other words."

    description = "Find and load more tools by their names, descriptions and arguments."
    return text_tool("search_tools", description, references, query=query_help)


def _check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be {' or '.join(METHODS)}, not {method!r}.")
