"""The fixed prefix, item by item: what each tool, MCP server, Skill and instruction file costs."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from ctxlab.accounting import models
from ctxlab.accounting.content import Json, as_json
from ctxlab.accounting.models import Model
from ctxlab.accounting.parts import shown_system
from ctxlab.accounting.tokens import FRAMING, sampled_tokens, tool_tokens
from ctxlab.audit.exchange import Detail, Loaded, blocks_in, words_of
from ctxlab.audit.explain import usd_between
from ctxlab.audit.threads import Carried, Item, Section, Thread
from ctxlab.audit.trace import replies

TOOL, SERVER, SKILL, AGENT, DEFERRED = "tool", "MCP server", "Skill", "agent", "deferred tool"
SEARCH_TOOL = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
SAMPLE = 20_000  # Characters. A longer text is scaled up from its beginning.
# Claude Code cannot do ordinary work without these, however long they have gone unused.
CORE_TOOLS = {"Agent", "Task", "Bash", "PowerShell", "Edit", "Write", "Read", "Glob", "Grep", "Skill"}
CORE_TOOLS |= {"ToolSearch", "AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "StructuredOutput"}


class Itemiser:
    """Finds the prefix of each thread. Requests that have the same tools share one count of them."""

    def __init__(self) -> None:
        self._latest: dict[object, tuple[Any, Section]] = {}
        self._tools: dict[tuple[bytes, str], Section] = {}
        self._tokens_per_character: dict[tuple[str, str, str], float] = {}

    def itemised(self, thread: Thread, details: Sequence[Detail]) -> Thread:
        requests: Counter[Section] = Counter()
        usd: dict[Section, float] = defaultdict(float)
        for step, detail in zip(thread.requests, details, strict=True):
            if (request := detail.request) and (model := models.find(step.model)):
                start = 0
                for section in (
                    self._section(self._tool_section, request.get("tools"), model),
                    self._section(self._system_section, request.get("system"), model),
                    self._section(self._loaded_section, detail.loaded, model),
                ):
                    requests[section] += 1
                    usd[section] += usd_between(step.usage, step.rates, start, start + section.tokens)
                    start += section.tokens
        carried = tuple(Carried(each, count, usd[each]) for each, count in requests.items() if each.tokens)
        answers = [each for each in replies(details) if each]
        called = tuple(name for answer in answers for name in _called(answer)) if answers else None
        return replace(thread, prefix=carried, called=called)

    def _section(self, make: Callable[[Any, Model], Section], logged: Any, model: Model) -> Section:
        key = make, model.tokenizer
        if key not in self._latest or self._latest[key][0] != logged:
            self._latest[key] = logged, make(logged, model)
        return self._latest[key][1]

    def _tool_section(self, tools: Any, model: Model) -> Section:
        key = as_json(tools), model.tokenizer
        if key not in self._tools:
            self._tools[key] = Section.of(_tool_items(tools, model))
        return self._tools[key]

    def _system_section(self, system: Any, model: Model) -> Section:
        text = "".join(map(words_of, shown_system(blocks_in(system))))
        return Section.of([self._item("system prompt", "system prompt", text, model)])

    def _loaded_section(self, loaded: Sequence[Loaded], model: Model) -> Section:
        return Section.of(self._item(*each, model) for each in loaded)

    def _item(self, kind: str, name: str, text: str, model: Model) -> Item:
        """Counting is slow, so a text that varies is sized by its length once one version is counted."""
        key = kind, name, model.tokenizer
        if text and key not in self._tokens_per_character:
            self._tokens_per_character[key] = sampled_tokens(text, model, SAMPLE) / len(text)
        return Item(kind, name, round(len(text) * self._tokens_per_character.get(key, 0)))


def _tool_items(tools: Any, model: Model) -> Iterator[Item]:
    for tool in blocks_in(tools):
        with suppress(ValueError, KeyError):  # Only the API knows its size, or it is no definition.
            if not tool.get("defer_loading"):
                yield Item(TOOL, str(tool["name"]), tool_tokens(tool, model))


def _called(reply: Json) -> Iterator[tuple[str, str]]:
    for block in blocks_in(reply.get("content")):
        if str(block.get("type")).endswith("tool_use"):
            yield TOOL, str(block.get("name"))
            match block:
                case {"name": "Skill", "input": {"skill": str(name)}}:
                    yield SKILL, name.removeprefix("/")
                case {"name": "Agent" | "Task", "input": dict(given)}:
                    yield AGENT, str(given.get("subagent_type") or "general-purpose")


def _row_of(kind: str, name: str) -> tuple[str, str]:
    """The row of the report that an item or a call belongs to."""
    if kind in (TOOL, DEFERRED) and name.startswith("mcp__"):
        return SERVER, name.split("__")[1]
    if kind == "MCP instructions":
        return SERVER, re.sub(r"[^\w-]", "_", name)  # As it is spelt in the names of its tools.
    if kind == "instruction file":  # Reports get passed around, so it has one folder and not its whole path.
        return kind, "/".join(PureWindowsPath(name).parts[-2:])
    return ("listing", "deferred tools") if kind == DEFERRED else (kind, name)


class Prefix:
    """The prefixes of many threads, and what in them no thread ever called."""

    def __init__(self, threads: Sequence[Thread], claude_code: bool) -> None:
        self._carried: dict[Section, list[Carried]] = defaultdict(list)
        for each in (each for thread in threads for each in thread.prefix):
            self._carried[each.section].append(each)
        self._calls = Counter(name for thread in threads for name in thread.called or ())
        self._shows_calls = all(thread.called is not None for thread in threads if thread.prefix)
        own = [thread for thread in threads if thread.prefix and thread.claude_code == claude_code]
        sections = dict.fromkeys(each.section for thread in own for each in thread.prefix)
        names = dict.fromkeys(item[:2] for section in sections for item in section.items)
        self.unused = [
            name
            for name in names
            if self._shows_calls and not self._calls[name] and _can_go(*name, claude_code)
        ]
        self.requests = sum(len(thread.requests) for thread in own)
        gone = set(self.unused)
        self._unused_tokens = {
            section: sum(item.tokens for item in section.items if item[:2] in gone)
            for section in self._carried
        }

    def rows(self) -> list[Json]:
        """The `prefix` of a report, the most expensive first. `tokens` is the mean where it was sent."""
        # By row and kind of item, since a server's tools and its instructions are in different sections.
        sent: Counter[tuple[tuple[str, str], str]] = Counter()
        senders: Counter[tuple[tuple[str, str], str]] = Counter()
        usd: dict[tuple[str, str], float] = defaultdict(float)
        for section, carried in self._carried.items():
            requests, paid = sum(each.requests for each in carried), sum(each.usd for each in carried)
            for kind, name, size in section.items:
                sent[_row_of(kind, name), kind] += size * requests
                usd[_row_of(kind, name)] += paid * size / section.tokens
            senders.update({(_row_of(kind, name), kind): requests for kind, name, _ in section.items})
        tokens: Counter[tuple[str, str]] = Counter()
        for (row, kind), total in sent.items():
            tokens[row] += round(total / senders[row, kind])
        calls: Counter[tuple[str, str]] = Counter()
        for called, count in self._calls.items():
            calls[_row_of(*called)] += count
        rows: list[Json] = [
            {
                "name": row[1],
                "kind": row[0],
                "tokens": tokens[row],
                "usd": usd[row],
                "calls": calls[row] if self._shows_calls and row[0] in (TOOL, SERVER, SKILL, AGENT) else None,
            }
            for row in usd
        ]
        return sorted(rows, key=lambda row: (-row["usd"], -row["tokens"]))

    def unused_tokens(self, thread: Thread, deferred: bool) -> int:
        """How much shorter the thread's mean request would be. Deferring adds the search tool."""
        tokens = sum(self._unused_tokens[each.section] * each.requests for each in thread.prefix)
        if tokens and deferred:
            model = next(filter(None, (models.find(step.model) for step in thread.requests)))
            if not model.is_claude:  # Tool search is a feature of Claude's API.
                return 0
            names = (item.name for each in thread.prefix for item in each.section.items)
            if not any(name.startswith("tool_search_tool") for name in names):
                search = tool_tokens(SEARCH_TOOL, model) + FRAMING[model.tokenizer].deferral
                tokens -= search * len(thread.requests)
        return round(tokens / len(thread.requests))

    def settings(self) -> Json:
        """What keeps the unused tools and Skills out of Claude Code's requests."""
        in_use = {_row_of(*name) for name in self._calls}
        rows = {name: _row_of(kind, name) for kind, name in self.unused if kind == TOOL}
        rules = (
            f"mcp__{row[1]}" if row[0] == SERVER and row not in in_use else name for name, row in rows.items()
        )
        skills = {name: "user-invocable-only" for kind, name in self.unused if kind == SKILL}
        denied = {"deny": list(dict.fromkeys(rules))} if rows else {}
        settings = {"permissions": denied, "skillOverrides": skills}
        return {key: value for key, value in settings.items() if value}


def _can_go(kind: str, name: str, claude_code: bool) -> bool:
    if kind == SKILL:
        return ":" not in name  # A plugin's Skills go only with their plugin.
    return kind == TOOL and not (name in CORE_TOOLS if claude_code else name.startswith("tool_search_tool"))
