"""Replies that were given or recorded, handed out in order to each conversation, whatever its prompt says.

A conversation's place is read from the replies that it sends back, so any number can run at once, and any
other part of a request may change. Only replies with the same words (twins) need a note of who had which.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import anthropic
import msgspec

from ctxlab.accounting.content import Json, content_of, plain
from ctxlab.accounting.parts import content_parts
from ctxlab.sources import wire
from ctxlab.sources.recording_file import Call
from ctxlab.sources.recordings import Recordings

type Replies = Sequence[str | Sequence[Any]] | Path | str

_MARK = re.compile(r"simulated.*turn(\d+)")  # In a tool call's id or a summary: which turn it came with.
_MOST_NOTES = 4_096  # A conversation that ends on such a reply never comes back for its note.


class OutOfReplies(anthropic.AnthropicError):
    """A conversation went on past the last reply that there is to rehearse."""


class Said(NamedTuple):
    """A reply as a later request repeats it."""

    gist: bytes  # Its words and calls, however a client spells them.
    ids: tuple[str, ...]
    summary: str

    @classmethod
    def of(cls, content: Sequence[Json]) -> "Said":
        text = "".join("".join(block["text"].split()) for block in content if block["type"] == "text")
        calls = [block for block in content if block["type"] == "tool_use"]
        gist: list[Any] = [(call["name"], call["input"]) for call in calls] + ([text] if text else [])
        # A turn that paused may hold neither. A summary alone is no turn, and has no gist.
        gist = gist or [block["type"] for block in content if block["type"] != "compaction"]
        summaries = (block.get("content") or "" for block in content if block["type"] == "compaction")
        return cls(
            msgspec.json.encode(gist, order="sorted") if gist else b"",
            tuple(call.get("id", "") for call in calls),
            "".join(summaries),
        )


def said_in(messages: Iterable[Mapping[str, Any]]) -> list[Said]:
    return [Said.of(content_of(message)) for message in messages if message["role"] == "assistant"]


@dataclass(eq=False)
class Cue:
    """One reply. `following` has several turns only where recorded conversations part ways."""

    content: list[Json]
    number: int = 0
    depth: int = 0  # Replies so far in its conversation, this one included.
    recorded: Json = field(default_factory=dict)
    asked: Callable[[], Json] = dict  # The recorded request, which is seldom needed.
    following: list["Cue"] = field(default_factory=list)
    uses: int = 0

    @cached_property
    def words(self) -> set[str]:
        return _words(self.asked())

    @property
    def mark(self) -> str:
        return f"turn{self.number}"

    def filled_in(self, serial: int) -> list[Json]:
        """Each conversation gets ids of its own, as it would live, or one could read another's cache."""
        blocks = []
        for index, block in enumerate(self.content):
            if block["type"] == "tool_use" and (self.recorded or not block["id"]):
                block = block | {"id": f"toolu_simulated_{serial}_{index}_{self.mark}"}
            blocks.append(block)
        return blocks


class Rehearsal:
    def __init__(self, replies: Replies) -> None:
        self._start = Cue([])
        self._turns = [self._start]
        self._by_gist: dict[bytes, list[Cue]] = defaultdict(list)
        # Replies that are none of ours are either examples in the prompt or ours, rewritten by the agent.
        self._depth_by_strangers: dict[int, int] = {}
        self._agent_repeats_replies = False
        # Replies with a twin, handed out and not yet followed, each with the exchange that it ended.
        self._notes: deque[tuple[int, Cue]] = deque(maxlen=_MOST_NOTES)
        if isinstance(replies, Path | str):
            self._read(Recordings(replies))
        else:
            for index, reply in enumerate(replies):
                self._add(self._turns[-1], _blocks(reply, f"replies.{index}"))
        if not self._start.following:
            raise ValueError("There is no reply to rehearse: replies is empty, or holds no recorded message.")

    def place(self, request: Mapping[str, Any]) -> list[Cue]:
        """The turn that this request follows. It may be one of several that said the same."""
        place, strangers = [self._start], 0
        history = said_in(request["messages"])
        for said in history:
            if known := self._recognised(said, place):
                place, self._agent_repeats_replies = known, True
            elif said is history[-1] and request["messages"][-1]["role"] == "assistant":
                pass  # A prefill.
            elif place == [self._start]:
                strangers += bool(said.gist)
            elif said.gist:
                place = _after(place) or place
        if place == [self._start] and not self._agent_repeats_replies:
            depths = self._depth_by_strangers
            for _ in range(depths.setdefault(strangers, depths.get(strangers - 1, -1) + 1)):
                place = _after(place) or place
        return self._among_twins(place, request["messages"], len(history))

    def next_turn(self, place: Sequence[Cue], request: Mapping[str, Any]) -> Cue:
        if not (options := _after(place)):
            raise OutOfReplies(
                f"The rehearsal has run out: this conversation has had all {place[0].depth} of its replies "
                "and asks for another. Give more replies, or record the agent again."
            )
        turn = min(_most_alike(options, request), key=lambda turn: turn.uses)
        turn.uses += 1
        messages, said = request["messages"], Said.of(turn.content)
        if self._notes:
            before = next(each for each in place if turn in each.following)
            with suppress(ValueError):  # It has no twin, or this is a retry.
                self._notes.remove((_last_exchange(messages), before))
        if not said.ids and len(self._by_gist.get(said.gist, ())) > 1:
            reply = {"role": "assistant", "content": turn.content}
            self._notes.append((_last_exchange([messages[-1], reply]), turn))
        return turn

    def _among_twins(self, place: list[Cue], messages: Sequence[Json], replies_shown: int) -> list[Cue]:
        """Under a sliding window, a history of twins looks like the start of the conversation."""
        if not self._notes:
            return place
        exchange = _last_exchange(messages)
        given = {turn for noted, turn in self._notes if noted == exchange}
        beyond_window = {turn for turn in given if turn.depth > replies_shown}
        if not beyond_window or given.intersection(place) - beyond_window:
            return place
        nearest = min(turn.depth for turn in beyond_window)
        earliest = [turn for turn in self._turns if turn in beyond_window and turn.depth == nearest]
        return [turn for turn in place if turn in beyond_window] or earliest

    def _recognised(self, said: Said, place: Sequence[Cue]) -> list[Cue]:
        mark = _MARK.search(said.ids[0] if said.ids else "" if said.gist else said.summary)
        if mark and int(mark[1]) < len(self._turns):
            return [self._turns[int(mark[1])]]
        same = self._by_gist.get(said.gist, [])
        # When it is not the reply that was due, the agent has dropped part of its history.
        return [turn for turn in _after(place) if turn in same] or same

    def _add(self, before: Cue, content: list[Json], **recording: Any) -> Cue:
        turn = Cue(content, len(self._turns), before.depth + 1, **recording)
        before.following.append(turn)
        self._turns.append(turn)
        if gist := Said.of(content).gist:
            self._by_gist[gist].append(turn)
        return turn

    def _read(self, recordings: Recordings) -> None:
        if not recordings.folder.exists():
            raise FileNotFoundError(
                f"There is no recordings folder at {recordings.folder}. To give one reply, put it in a list."
            )
        by_clue: dict[object, list[Cue]] = defaultdict(list)
        for call in recordings.calls():
            if call.status != 200 or call.path != wire.MESSAGES:
                continue
            # Whether to compact is for the new request to say, and the simulator writes the summary.
            content = [block for block in call.response["content"] if block["type"] != "compaction"]
            if call.response.get("stop_reason") == "compaction" or call.request.get("max_tokens") == 0:
                continue
            asked = partial(_whole_request, recordings, call)
            request = asked()
            before = self._recorded_before(request, by_clue)
            turn = self._add(before, content, recorded=call.response, asked=asked)
            said = Said.of(content)
            for clue in (said.ids, said.gist, _ending(request["messages"])):
                by_clue[clue].append(turn)

    def _recorded_before(self, request: Json, by_clue: Mapping[object, list[Cue]]) -> Cue:
        messages = request["messages"]
        if history := said_in(messages):
            last = _last_reply(messages)
            for clue in (history[-1].ids, history[-1].gist, _ending(messages[:last])):
                if clue and clue in by_clue:
                    alike = _most_alike(by_clue[clue], request | {"messages": messages[:last]})
                    return min(reversed(alike), key=lambda turn: len(turn.following))
        self._depth_by_strangers[len(history)] = 0
        return self._start


def _whole_request(recordings: Recordings, call: Call) -> Json:
    return recordings.unthreaded(call.request)


def _after(place: Iterable[Cue]) -> list[Cue]:
    return [later for turn in place for later in turn.following]


def _last_reply(messages: Sequence[Json]) -> int:
    return max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=0)


def _last_exchange(messages: Sequence[Json]) -> int:
    """Equal for histories whose last reply is the same, and answered the same words."""
    last = _last_reply(messages)
    return hash((_ending(messages[:last])[1], *said_in(messages[last : last + 1])))


def _ending(messages: Sequence[Json]) -> tuple[int, int]:
    """What is left to know a conversation by when the agent rewrites the replies."""
    return len(messages), hash(frozenset(_words({"messages": messages[-1:]})))


def _words(request: Mapping[str, Any]) -> set[str]:
    """Of the parts that tell one recorded conversation from another."""
    messages = request.get("messages", [])
    ends = [content_of(message) for message in (*messages[:1], *messages[-1:])]
    told = [[block.get("text") or block.get("content") for block in content] for content in ends]
    system = [block["text"] for block in content_of({"content": request.get("system")})]
    tools = [tool.get("name") for tool in request.get("tools") or []]
    return set(re.findall(r"\w+", str([system, tools, told])))


def _most_alike(turns: list[Cue], request: Mapping[str, Any]) -> list[Cue]:
    """Those recorded for the requests that are most like this one; all of them if it is like none."""
    if len(turns) == 1:
        return turns
    shared = set.intersection(*(turn.words for turn in turns))
    words = _words(request) - shared
    own = [turn.words - shared for turn in turns]
    likeness = [len(words & each) / len(words | each) if each else 0.0 for each in own]
    best = max(likeness)
    plainest = [turn for turn, each in zip(turns, own, strict=True) if not each]
    alike = [turn for turn, each in zip(turns, likeness, strict=True) if each == best]
    return alike if best else plainest or turns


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
