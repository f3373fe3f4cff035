"""The requests that Claude Code sent, and what it loaded into them.

These records are undocumented, and are read as version 2.1.358 writes them. One that makes no sense is passed
over: the bill does not depend on it.
"""

import json
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any

from ctxlab.accounting.content import Json
from ctxlab.audit.exchange import Loaded

RECORDS = ("api-request", "api-request-shape", "api-request-blob")
# By the type of attachment: what it lists, and its keys for the names and for their texts.
_LISTINGS = {
    "agent_listing_delta": ("agent", "addedTypes", "addedLines"),
    "deferred_tools_delta": ("deferred tool", "addedNames", "addedLines"),
    "mcp_instructions_delta": ("MCP instructions", "addedNames", "addedBlocks"),
}
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError)
_canonical = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode


@dataclass(slots=True, eq=False, repr=False)
class _History:
    """A list of messages as its last one and the list before it, so that requests share their past."""

    before: "_History | None"
    message: Json
    length: int


class Requests:
    """A request names an earlier one, how many of its messages it keeps, and the hashes of the rest.

    A message has a record of its own only if the conversation's lines do not already spell it out.
    """

    def __init__(self) -> None:
        self._shapes: dict[str, Json] = {}
        self._messages: dict[str, Json] = {}
        self._histories: dict[str, _History | None] = {}
        self._requests: dict[str, Callable[[], Json]] = {}
        self._turns: dict[Hashable, Json] = {}
        self._unhashed: dict[int, Json] = {}  # Hashing waits for a request, since older logs have none.

    def start_turn(self, thread: Hashable) -> None:
        for role in ("user", "assistant"):
            self._turns.pop((thread, role), None)

    def said(self, thread: Hashable, role: str, blocks: list[Json]) -> None:
        """A line is a message by itself, or with the others of its reply or of what came back to that."""
        turn = self._turns.setdefault((thread, role), {"role": role, "content": []})
        if turn["content"]:
            alone = {"role": role, "content": blocks}
            self._unhashed[id(alone)] = alone
        turn["content"] += blocks
        self._unhashed[id(turn)] = turn

    def note(self, record: Json) -> None:
        with suppress(*_MALFORMED):
            match record:
                case {"type": "api-request-shape", "shapeHash": key, "shape": dict(shape)}:
                    self._shapes.setdefault(key, shape)
                case {"type": "api-request-blob", "hash": key, "message": dict(message)}:
                    self._messages.setdefault(key, message)
                case {"type": "api-request", "id": key, "params": dict(params)}:
                    history = self._histories[key] = self._history(record)
                    head, breakpoints = self._shapes[record["shapeHash"]], record.get("cacheControl") or ()
                    if history:
                        self._requests[key] = partial(_request, params | head, history, list(breakpoints))

    def find(self, key: Any) -> Callable[[], Json] | None:
        """What puts this request together, if all of it is in the log."""
        return self._requests.get(key) if isinstance(key, str) else None

    def _history(self, record: Json) -> _History | None:
        while self._unhashed:
            _, message = self._unhashed.popitem()
            key = sha256(_canonical(message).encode(errors="replace")).hexdigest()
            self._messages.setdefault(key, message | {"content": list(message["content"])})
        keep = record.get("keep") or 0
        history = self._histories[record["base"]] if keep else None
        while history and history.length > keep:
            history = history.before
        if keep != (history.length if history else 0):
            raise ValueError("It keeps more messages than there were.")
        for length, key in enumerate(record["tail"], start=keep + 1):
            history = _History(history, self._messages[key], length)
        return history


def _request(head: Json, history: _History | None, breakpoints: list[Json]) -> Json:
    messages = []
    while history:
        messages.append(history.message)
        history = history.before
    request = head | {"messages": messages[::-1]}
    request.pop("thread", None)
    for each in breakpoints:
        with suppress(*_MALFORMED):
            request = _with_breakpoint(request, each["path"], each["value"])
    return request


def _with_breakpoint(part: Any, path: list[Any], value: Json) -> Any:
    """Copies only what lies on the path."""
    if not path:
        return part | {"cache_control": value}
    copy = [{"type": "text", "text": part}] if isinstance(part, str) else part.copy()
    copy[path[0]] = _with_breakpoint(copy[path[0]], path[1:], value)
    return copy


def loaded_after(attachment: Any, loaded: tuple[Loaded, ...]) -> tuple[Loaded, ...]:
    """What is in the context after this attachment. A name that is removed stays in the earlier message."""
    try:
        added = tuple(each for each in _loads(attachment) if all(isinstance(part, str) for part in each))
    except _MALFORMED:
        return loaded
    return loaded + added if added else loaded


def _loads(attachment: Any) -> Iterator[Loaded]:
    match attachment:
        case {"type": "instructions", "files": files}:
            yield from (Loaded("instruction file", file["path"], file["content"]) for file in files)
        case {"type": "nested_memory", "content": file}:
            yield Loaded("instruction file", file["path"], file["content"])
        case {"type": "skill_listing", "content": listing}:
            # A description may have a list of its own, so only a known name starts an entry.
            name = "|".join(map(re.escape, attachment.get("names") or ())) or r"\S+?"
            parts = re.split(rf"(?m)^(?=- ({name})(?:: |$))", listing)
            yield from map(partial(Loaded, "Skill"), parts[1::2], map(str.rstrip, parts[2::2]))
        case {"type": kind} if kind in _LISTINGS:
            listed, names, texts = _LISTINGS[kind]
            yield from map(partial(Loaded, listed), attachment[names], attachment[texts])
