"""Replies that were given or recorded, handed out in order to each conversation, whatever its prompt says.

The script is a tree, which forks where recorded conversations part ways. A conversation's point in it is
read from the replies that it sends back, so any number can run at once.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import anthropic

from ctxlab.accounting.content import Json, content_of, plain
from ctxlab.accounting.conversations import Gist, Place, Tracker
from ctxlab.accounting.parts import content_parts
from ctxlab.sources import wire
from ctxlab.sources.recording_file import Call
from ctxlab.sources.recordings import Recordings

type Replies = Sequence[str | Sequence[Any]] | Path | str

TURNS_REMEMBERED = 20_000  # A server runs for days.
MOST_COMPARED = 32  # Recorded requests at a fork: those that share the rarest words with the new one.


class OutOfReplies(anthropic.AnthropicError):
    """A conversation went on past the last reply that there is to rehearse."""


@dataclass(eq=False)
class Point:
    """A place in the script, between two replies."""

    depth: int = 0
    replies: list["Scripted"] = field(default_factory=list)

    @cached_property
    def fork(self) -> "_Fork":
        return _Fork(self.replies)


@dataclass(eq=False)
class Scripted:
    content: list[Json]
    leads_to: Point
    recorded: Json = field(default_factory=dict)  # The whole response.
    request: Callable[[], Json] = dict  # The recorded one, which only a fork needs.
    uses: int = 0

    def filled_in(self, serial: int) -> list[Json]:
        """Each conversation gets ids of its own, as it would live, or one could read another's cache."""
        blocks = []
        for index, block in enumerate(self.content):
            if block["type"] == "tool_use" and (self.recorded or not block["id"]):
                block = block | {"id": f"toolu_simulated_{serial}_{index}"}
            blocks.append(block)
        return blocks


class Position(NamedTuple):
    """A request's point in the script, and how to note the point that its answer leads to."""

    point: Point
    moved_to: Callable[[list[Json], Point], None]

    def next_reply(self, request: Mapping[str, Any]) -> Scripted:
        if not (replies := self.point.replies):
            raise OutOfReplies(
                f"The rehearsal has run out: this conversation has had all {self.point.depth} of its replies "
                "and asks for another. Give more replies, or record the agent again."
            )
        return replies[0] if len(replies) == 1 else self.point.fork.choose(request)

    def note(self, content: list[Json], reply: Scripted | None = None) -> None:
        """With no `reply`, the content is a summary, and the script has not moved on."""
        self.moved_to(content, reply.leads_to if reply else self.point)


class Rehearsal:
    def __init__(self, replies: Replies) -> None:
        self._start = Point()
        self._answered = Tracker[Point](TURNS_REMEMBERED)
        self._examples: set[int] = set()
        # Where a reply leads: by the point before it and its gist or its words, or by its words alone.
        self._leads_to: dict[tuple[Point | None, Gist | str], Point] = {}
        # An agent that rewrites both sides of its history can be followed only by counting its replies.
        self._by_count: dict[int, Point] | None = None
        if isinstance(replies, Path | str):
            self._read(Recordings(replies))
        else:
            point, self._by_count = self._start, {}
            for index, reply in enumerate(replies):
                point = self._add(point, _blocks(reply, f"replies.{index}"))
        if not self._start.replies:
            raise ValueError("There is no reply to rehearse: replies is empty, or holds no recorded message.")

    def find(self, request: Mapping[str, Any]) -> Position:
        place = self._answered.find(request)
        point = place.parent or self._start
        for words, _ in place.unknown:  # A history may come from an earlier run, or be written by hand.
            if hash(words) not in self._examples:
                point = self._after(point, words)
        if point is not self._start:
            self._by_count = None
        elif self._by_count:
            point = self._by_count.get(len(place.unknown), point)
        return Position(point, partial(self._note, place))

    def _after(self, point: Point, words: str) -> Point:
        if known := self._leads_to.get((point, words)) or self._leads_to.get((None, words)):
            return known
        # At the start it is an example in the prompt. Later it is one of ours, rewritten by the agent.
        return point.replies[0].leads_to if point.replies and point is not self._start else point

    def _note(self, place: Place[Point], content: list[Json], point: Point) -> None:
        self._answered.add(place, content, point)
        if self._by_count is not None:
            self._by_count.setdefault(len(place.unknown) + 1, point)

    def _add(self, before: Point, content: list[Json], **recording: Any) -> Point:
        """Replies that no later request could tell apart lead to the same point."""
        gist = Gist.of(content)
        after = self._leads_to.setdefault((before, gist), Point(before.depth + 1))
        for origin in (before, None):
            self._leads_to.setdefault((origin, gist.words), after)
        before.replies.append(Scripted(content, after, **recording))
        return after

    def _read(self, recordings: Recordings) -> None:
        if not recordings.folder.exists():
            raise FileNotFoundError(
                f"There is no recordings folder at {recordings.folder}. To give one reply, put it in a list."
            )
        recorded = Tracker[Point]()
        for call in recordings.calls():
            if call.status != 200 or call.path != wire.MESSAGES:
                continue
            request, response = _whole_request(recordings, call), call.response
            if request.get("max_tokens") == 0:
                continue
            place = recorded.find(request)
            point = place.parent or self._start
            # Whether to compact is for the new request to say, and the simulator writes the summary.
            if response.get("stop_reason") != "compaction":
                content = [block for block in response["content"] if block["type"] != "compaction"]
                asked = partial(_whole_request, recordings, call)
                point = self._add(point, content, recorded=response, request=asked)
            recorded.add(place, response["content"], point)
        self._examples = recorded.examples


class _Fork:
    """Chooses the reply whose recorded request shares most words with a new one. Equals take turns."""

    def __init__(self, replies: Sequence[Scripted]) -> None:
        self._replies = replies
        words, messages = zip(*(_words(reply.request()) for reply in replies), strict=True)
        self._common = frozenset.intersection(*words)
        # The replies by their own words, and all of them, in heaps of (uses, position).
        self._groups: dict[frozenset[str], list[tuple[int, int]]] = defaultdict(list)
        self._all = [(0, position) for position in range(len(replies))]
        self._by_messages: dict[int, list[frozenset[str]]] = defaultdict(list)
        for position, (every, said) in enumerate(zip(words, messages, strict=True)):
            own = every - self._common
            if own not in self._groups:
                self._by_messages[said].append(own)
            self._groups[own].append((0, position))

    @cached_property
    def _by_word(self) -> dict[str, list[frozenset[str]]]:
        index = defaultdict(list)
        for own in self._groups:
            for word in own:
                index[word].append(own)
        return index

    def choose(self, request: Mapping[str, Any]) -> Scripted:
        every, said = _words(request)
        words = every - self._common
        alike = [words] if words in self._groups else self._most_alike(words, said)
        heaps = [self._groups[own] for own in alike] or [self._groups.get(frozenset(), self._all)]
        reply = self._replies[min(map(self._least_used, heaps))[1]]
        reply.uses += 1
        return reply

    def _most_alike(self, words: frozenset[str], said: int) -> list[frozenset[str]]:
        rarest_first = sorted((self._by_word.get(word, []) for word in sorted(words)), key=len)
        candidates: set[frozenset[str]] = set()
        for own in chain(self._by_messages.get(said, []), *rarest_first):
            candidates.add(own)
            if len(candidates) == MOST_COMPARED:
                break
        likeness = {own: shared / len(words | own) for own in candidates if (shared := len(words & own))}
        best = max(likeness.values(), default=0)
        return [own for own in likeness if likeness[own] == best]

    def _least_used(self, heap: list[tuple[int, int]]) -> tuple[int, int]:
        while (now := (self._replies[heap[0][1]].uses, heap[0][1])) != heap[0]:
            heapq.heapreplace(heap, now)
        return now


def _whole_request(recordings: Recordings, call: Call) -> Json:
    return recordings.unthreaded(call.request)


def _words(request: Mapping[str, Any]) -> tuple[frozenset[str], int]:
    """Those that tell one recorded conversation from another, and a fingerprint of the messages' alone."""
    messages = request.get("messages", [])
    ends = [content_of(message) for message in (*messages[:1], *messages[-1:])]
    said = str([[block.get("text") or block.get("content") for block in content] for content in ends])
    system = [block["text"] for block in content_of({"content": request.get("system")})]
    tools = [tool.get("name") for tool in request.get("tools") or []]
    return frozenset(re.findall(r"\w+", f"{system} {tools} {said}")), hash(said)


def _blocks(reply: Any, where: str) -> list[Json]:
    """A given reply as content blocks. An empty id is filled in when the reply is used."""
    if not isinstance(reply, str | list | tuple):
        raise ValueError(f"{where} must be a string or a list of content blocks, not {type(reply).__name__}.")
    defaults: dict[str, Json] = {"tool_use": {"id": "", "input": {}}, "thinking": {"signature": "rehearsed"}}
    blocks = []
    for block in [reply] if isinstance(reply, str) else map(plain, reply):
        if isinstance(block, str):
            block = {"type": "text", "text": block}
        blocks.append(defaults.get(str(block.get("type")), {}) | block if isinstance(block, dict) else block)
    content_parts(blocks, where)  # For its errors, which name the field.
    return blocks
