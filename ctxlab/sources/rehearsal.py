"""Replies that were given or recorded, handed out in order to each conversation, whatever its prompt says.

The script is a tree, which forks where recorded conversations part ways. A conversation's point in it is
read from the replies that it sends back, so any number can run at once.
"""

import heapq
import json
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
from ctxlab.sources.times import TIME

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
    run: Path | None = None  # The file that it was recorded in.
    repeat: int = 0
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
                point = self._add(
                    point, content, recorded=response, request=asked, run=call.file, repeat=call.repeat
                )
            recorded.add(place, response["content"], point)
        self._examples = recorded.examples


class _Asked(NamedTuple):
    """What tells one recorded conversation from another."""

    words: frozenset[str]
    said: int  # A fingerprint of the first and last messages' text.
    setup: int  # And one of the model, the tools, the system prompt and the first message.

    @classmethod
    def of(cls, request: Mapping[str, Any]) -> "_Asked":
        messages = request.get("messages", [])
        ends = [content_of(message) for message in (*messages[:1], *messages[-1:])]
        said = str([[block.get("text") or block.get("content") for block in content] for content in ends])
        system = TIME.sub(
            "", str([block["text"] for block in content_of({"content": request.get("system")})])
        )
        tools = request.get("tools") or []
        words = frozenset(re.findall(r"\w+", f"{system} {[tool.get('name') for tool in tools]} {said}"))
        return cls(words, hash(said), hash(json.dumps([request.get("model"), tools, system, messages[:1]])))


class _Fork:
    """Chooses the reply whose recorded request shares most words with a new one.

    Of equals, it prefers those recorded with the very same setup, then the latest run. The rest take turns.
    """

    def __init__(self, replies: Sequence[Scripted]) -> None:
        self._replies = replies
        asked = [_Asked.of(reply.request()) for reply in replies]
        self._setups = [each.setup for each in asked]
        self._common = frozenset.intersection(*(each.words for each in asked))
        self._groups: dict[frozenset[str], list[int]] = defaultdict(list)  # Positions, by their own words.
        self._by_messages: dict[int, list[frozenset[str]]] = defaultdict(list)
        self._known_setups = set(self._setups)
        self._queues: dict[object, list[tuple[int, int]]] = {}  # Heaps of (uses, position).
        for position, each in enumerate(asked):
            own = each.words - self._common
            if own not in self._groups:
                self._by_messages[each.said].append(own)
            self._groups[own].append(position)

    @cached_property
    def _by_word(self) -> dict[str, list[frozenset[str]]]:
        index = defaultdict(list)
        for own in self._groups:
            for word in own:
                index[word].append(own)
        return index

    def choose(self, request: Mapping[str, Any]) -> Scripted:
        every, said, setup = _Asked.of(request)
        words = every - self._common
        alike = [words] if words in self._groups else self._most_alike(words, said)
        key = frozenset(alike), setup if setup in self._known_setups else None
        if key not in self._queues:
            positions = sorted(chain(*(self._groups[own] for own in alike)))
            positions = positions or self._groups.get(frozenset()) or list(range(len(self._replies)))
            same = [position for position in positions if self._setups[position] == setup]
            self._queues[key] = [(0, position) for position in self._latest(same or positions)]
        queue = self._queues[key]
        while (now := (self._replies[queue[0][1]].uses, queue[0][1])) != queue[0]:
            heapq.heapreplace(queue, now)
        reply = self._replies[now[1]]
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

    def _latest(self, positions: list[int]) -> list[int]:
        """Those of the latest run, with the earlier samples that it replayed and so did not record again."""
        replies = [(position, self._setups[position], self._replies[position]) for position in positions]
        setups = {setup for _, setup, reply in replies if reply.run == replies[-1][2].run}
        runs = {(setup, reply.repeat): reply.run for _, setup, reply in replies}
        return [
            at for at, setup, reply in replies if setup in setups and reply.run == runs[setup, reply.repeat]
        ]


def _whole_request(recordings: Recordings, call: Call) -> Json:
    return recordings.unthreaded(call.request)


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
