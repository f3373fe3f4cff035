"""Keeps MCP servers' URLs and tokens out of a recording, wherever a request or a reply repeats them.

Any part of a URL can be its key, so every part is taken out. Each leaves a note of its place in the URL.
A replay is asked with the same URL, and so can put the reply back as it was.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from ctxlab.accounting.content import Json
from ctxlab.sources.recording_file import Call

REMOVED = "[removed]"
SHORTEST_SECRET = 6  # Anything shorter is taken out only with the URL, or the `name=value`, around it.
_PLACE = re.compile(r"\[removed (\d+):(\d+)-(\d+)\]")
# The URL, what follows its host, its parameters, their values, and its words.
_PARTS = (r".+", r"(?<![:/])[/?][^/].*", r"[^?&#]+=[^&#]+", r"(?<==)[^&#]+", r"[^/?&#=:@;.]++(?!=)")
_DOMAIN = re.compile(r"[^/?#@.:]+\.[a-z]+(?=(:\d+)?([/?#]|$))")
_STRUCTURE = ("type", "role", "model", "name", "server_name", "stop_reason")  # Outside a tool's input.


def redacted(request: Json, response: Json, tokens: Sequence[str]) -> tuple[Json, Json]:
    if not (servers := request.get("mcp_servers")):
        return request, response
    notes = {
        secret: note
        for secret, note in [*_parts_of_urls(servers), *((token, REMOVED) for token in tokens)]
        if len(secret) >= SHORTEST_SECRET
    }
    # Longest first, so that a whole URL goes as one. With no secret, the pattern matches nothing.
    secrets = re.compile("|".join(map(re.escape, sorted(notes, key=len, reverse=True))) or "(?!)")
    request = request | {"mcp_servers": [server | {"url": REMOVED} for server in servers]}
    request, response = _in_texts([request, response], lambda text: secrets.sub(lambda m: notes[m[0]], text))
    return request, response


def restored(call: Call, request: Json) -> Call:
    """The call that answers this request, with the parts of the request's URLs back in its reply."""
    if not (urls := [str(server.get("url")) for server in request.get("mcp_servers") or ()]):
        return call

    def part(note: re.Match[str]) -> str:
        number, start, end = map(int, note.groups())
        return urls[number][start:end] if number < len(urls) else note[0]

    return replace(call, response=_in_texts(call.response, lambda text: _PLACE.sub(part, text)))


def _parts_of_urls(servers: Sequence[Json]) -> Iterator[tuple[str, str]]:
    for number, server in enumerate(servers):
        url = str(server.get("url"))
        domain = _DOMAIN.search(url)
        public = [server.get("name"), *(domain[0].split(".") if domain else ())]
        for part in (part for pattern in _PARTS for part in re.finditer(pattern, url)):
            if part[0] not in public:
                yield unquote(part[0]), REMOVED
                yield part[0], f"[removed {number}:{part.start()}-{part.end()}]"


def _in_texts(value: Any, change: Callable[[str], str], kept: Sequence[str] = _STRUCTURE) -> Any:
    if isinstance(value, dict):
        return {
            key: item if key in kept else _in_texts(item, change, () if key == "input" else kept)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_in_texts(item, change, kept) for item in value]
    return change(value) if isinstance(value, str) else value
