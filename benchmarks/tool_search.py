"""Time searches against a plain scan: python benchmarks/tool_search.py [CATALOGUE] [TOOLS]

The catalogue, by default ctxlab's example, is repeated under new names until it has TOOLS tools (10,000).
"""

import json
import re
import sys
import timeit
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from statistics import median

from ctxlab.agent.catalogue import all_tools, load_catalogue
from ctxlab.agent.tool_search import ToolIndex
from ctxlab.experiments.tool_choice import labelled_requests

PATTERNS = [
    "issue",
    "list_.*_alerts",
    "(create|open).*ticket",
    "(?i)slack",
    "zebra",
    "weather|forecast|sunrise",
    r"\d{3}\s\d{9}",
]


def milliseconds(function: Callable[[str], object], query: str) -> float:
    return 1000 * min(timeit.repeat(partial(function, query), number=1, repeat=3))


def main(path: str | None = None, count: str = "10000") -> None:
    originals = all_tools(load_catalogue(path) if path else load_catalogue())
    repeated = enumerate(islice(cycle(originals), int(count)))
    tools = [tool | {"name": f"{tool['name']}_{number}"} for number, tool in repeated]
    texts, index = [json.dumps(tool) for tool in tools], ToolIndex(tools)

    def scan(pattern: str) -> list[str]:
        return list(filter(re.compile(pattern, re.IGNORECASE).search, texts))[:5]

    built = timeit.timeit(lambda: index.bm25("tool"), number=1)
    print(f"{len(tools):,} tools; the first BM25 search builds its index in {built:.2f} s")
    baseline = milliseconds(scan, "zebra")
    print(f"{'re over each definition':34}{baseline:8.2f} ms  1.000x")
    queries = [milliseconds(index.bm25, request["text"]) for request in labelled_requests()]
    times = {"BM25, median request": median(queries), "BM25, slowest request": max(queries)}
    times |= {f"regex {pattern}": milliseconds(index.regex, pattern) for pattern in PATTERNS}
    for name, taken in times.items():
        print(f"{name:34}{taken:8.2f} ms  {taken / baseline:.3f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
