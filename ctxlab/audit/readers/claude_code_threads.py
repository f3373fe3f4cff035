"""The conversations in a Claude Code log, followed line by line. Totals need none of this."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ctxlab.accounting.content import Json
from ctxlab.audit.exchange import (
    BlockReader,
    Depth,
    Exchange,
    Loaded,
    LoggedBlock,
    blocks_in,
    seconds,
    words_of,
)
from ctxlab.audit.readers.claude_code_lines import Line, decoded
from ctxlab.audit.readers.claude_code_requests import RECORDS, Requests, loaded_after
from ctxlab.audit.readers.lines import Lines

_WHOLE = msgspec.json.Decoder(dict[str, Any])


@dataclass
class _Reading:
    history: list[LoggedBlock] = field(default_factory=list)  # Since the last compaction.
    sent: int = 0  # How much of it earlier requests carried.
    compacted: bool = False
    # A request starts once its last input is ready; the response's own timestamp comes after generation.
    ready_at: float | None = None
    # The latest reply, and what came back to it. Each takes many lines, and the two can be interleaved.
    reply_id: str | None = None
    reply: Json = field(default_factory=lambda: _message("assistant"))
    came_back: Json = field(default_factory=lambda: _message("user"))
    loaded: tuple[Loaded, ...] = ()


def _message(role: str) -> Json:
    return {"role": role, "content": []}


class Threads:
    """Follows the main conversation and each subagent, to say what arrived before each request."""

    def __init__(self, lines: Lines, depth: Depth) -> None:
        self.lines, self.logged = lines, list(_numbered(lines))
        # Most logs have no requests, and putting their messages together for nothing is slow.
        self.requests = Requests() if any(line.whole for line in self.logged) else None
        self.blocks, self.subagents = BlockReader(depth), 0
        self.readings: dict[tuple[str, str], _Reading] = {}
        self.places: dict[str | None, tuple[str, str]] = {}  # The session and thread of each line, by uuid.

    def calls_before_results(self) -> Iterator[Line]:
        """A quick tool's result can be logged ahead of its call, and then waits for it."""
        to_come = {line.uuid for line in self.logged if line.type == "assistant"} - {None}
        waiting: dict[str | None, list[Line]] = {}
        for line in self.logged:
            self.lines.count = line.number
            if line.type == "user" and line.parent_uuid in to_come:
                waiting.setdefault(line.parent_uuid, []).append(line)
            else:
                to_come.discard(line.uuid)
                yield line
                yield from waiting.pop(line.uuid, ())

    def note(self, line: Line, session: str, new: Exchange | None) -> None:
        requests = self.requests
        if requests and line.whole:
            requests.note(line.whole)
            return
        place, repeated = (session, self._thread(line)), line.uuid in self.places
        if place not in self.readings:  # A resumed session goes on from the lines that it copied.
            parent = self.places.get(line.parent_uuid)
            inherited = self.readings[parent] if parent and parent[1] == place[1] else _Reading()
            self.readings[place] = _Reading(list(inherited.history), loaded=inherited.loaded)
        if line.uuid:
            self.places[line.uuid] = place
        reading = self.readings[place]
        said = line.message if line.message and line.message.model != "<synthetic>" else None
        if new or (line.type == "assistant" and said and said.id != reading.reply_id and not repeated):
            reading.reply_id = said.id if said else None
            reading.reply, reading.came_back = _message("assistant"), _message("user")
            if requests:
                requests.start_turn(place)
        if new and new.detail:
            new.thread, detail = place[1], new.detail
            detail.arrived, detail.compacted = reading.history[reading.sent :], reading.compacted
            detail.sent_at, detail.reply = reading.ready_at or new.at, reading.reply
            detail.sent, detail.loaded = requests and requests.find(line.request_ref), reading.loaded
            reading.sent, reading.compacted = len(reading.history), False
        if repeated:
            return
        if line.subtype == "compact_boundary":
            self.readings[place] = _Reading(compacted=True, ready_at=reading.ready_at)
            if requests:
                requests.start_turn(place)
        elif line.type == "attachment":
            self._attach(decoded(line.attachment), line.number, reading)
        elif line.type in ("user", "assistant") and said:
            content, message = (
                decoded(said.content),
                reading.came_back if line.type == "user" else reading.reply,
            )
            message["content"] += (blocks := blocks_in(content))
            if requests:
                requests.said(place, line.type, blocks)
            reading.history += self.blocks.of(content, line.number, message)
            reading.ready_at = seconds(line.timestamp) if line.type == "user" else None

    def _attach(self, attachment: Any, number: int, reading: _Reading) -> None:
        if isinstance(attachment, dict) and attachment.get("type") == "prompt_snapshot":
            return  # A record of the system prompt and the tools, which is no part of the messages.
        before, reading.loaded = reading.loaded, loaded_after(attachment, reading.loaded)
        # What is loaded before the first request, such as CLAUDE.md, is counted in the fixed prefix.
        is_prefix = reading.loaded is not before and not (reading.sent or reading.compacted)
        reading.came_back["content"] += blocks_in(words_of(attachment))
        blocks = self.blocks.of([attachment], number, reading.came_back)
        reading.history += (
            msgspec.structs.replace(block, tokens=0) if is_prefix else block for block in blocks
        )

    def _thread(self, line: Line) -> str:
        if agent := line.agent_id or line.stream_agent:
            return f"agent-{agent}"
        if not line.is_sidechain:
            return "main"
        # Older versions interleave subagents in the main file, where only their parents tell them apart.
        _, name = self.places.get(line.uuid) or self.places.get(line.parent_uuid) or ("", "main")
        if name == "main":
            self.subagents += 1
            return f"subagent-{self.subagents}"
        return name


def _numbered(lines: Lines) -> Iterator[Line]:
    decoder = msgspec.json.Decoder(Line)
    for text in lines:
        if line := lines.record(text, decoder):
            line.number = lines.count
            line.whole = lines.record(text, _WHOLE) if line.type in RECORDS else None
            yield line
