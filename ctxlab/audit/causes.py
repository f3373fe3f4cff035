"""Where the requests are in the log: what changed before each miss, and where the breakpoints belong."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from math import inf
from typing import Any, NamedTuple

from msgspec import structs

from ctxlab.accounting import models
from ctxlab.accounting.cache import SECONDS, Cache
from ctxlab.accounting.content import Json
from ctxlab.accounting.diagnose import (
    Difference,
    Served,
    around_difference,
    best_markers,
    first_difference,
    why_miss,
    why_not_shared,
)
from ctxlab.accounting.parts import parse, shown_system
from ctxlab.accounting.prompt import TTL
from ctxlab.accounting.tokens import text_tokens
from ctxlab.accounting.usage import Usage
from ctxlab.audit.exchange import EXCERPT, Exchange, words_of
from ctxlab.audit.explain import EARLIER_MESSAGE, SMALLEST_MISS
from ctxlab.audit.levers import WARM_FIRST
from ctxlab.audit.threads import Cause, Step, Thread, thread_of
from ctxlab.audit.workers import with_progress

ALIKE = 0.8  # The share of their words that two conversations' tools and system prompts have in common.
LONG_TEXT = 4_000  # Characters.
PASSAGE, MOST_PASSAGES = 100, 400  # A block is searched for in passages of at least this many characters.
STAMP_PASSAGES = 6  # Up to this many new ones are the work of a stamp, such as a time or an id.
TOGETHER_SECONDS = 5  # An entry can be read only once the response that writes it has begun.
TOO_SOON = "It was sent just after the same prefix, which cannot be read until that response has begun."
MOST_AGENTS = 50  # How many different such openings are remembered.
FRAMING = 50  # Tokens. Two conversations also share the few that begin their first messages.
MOST_SEARCHED = 500  # The search for breakpoints prices every request under hundreds of rules.
WORTH_MOVING = 0.02  # Of the input bill.


@dataclass(eq=False)
class _Request:
    """A logged request. `kept` is the same with any change to its tools or system prompt undone."""

    logged: Step
    at: float
    request: Json
    kept: Json
    before: "_Request | None"  # In its own conversation.
    first: "_Request | None" = None  # The first request of that conversation, if this is a later one.
    is_timed: bool = True
    varying: int = 0  # Tokens of its system prompt that are its own, and that no fix would get cached.
    last_used: float = 0.0  # Of a first request: when its conversation last sent a request.
    warm_since: float | None = None  # Of a first request: when its agent first sent one after a quiet spell.
    missed_since: float | None = None  # And when its prefix was first written, if nothing has read it since.

    @cached_property
    def head(self) -> dict[str, Any]:
        """The tools, and each block of the system prompt, by place and without cache breakpoints."""
        system = self.request.get("system") or []
        blocks = system if isinstance(system, list) else [system]
        tools = self.request.get("tools") or []
        if isinstance(tools, list):
            tools = [tool | {"cache_control": None} if isinstance(tool, dict) else tool for tool in tools]
        shown = shown_system(blocks)
        texts = {f"system.{n}": words_of(block) for n, block in enumerate(shown, len(blocks) - len(shown))}
        return {"tools": json.dumps(tools, ensure_ascii=False), **texts}


class Missed(NamedTuple):
    """A request that read less than it could have, and the earlier one whose prompt it could have read."""

    line: int
    earlier: Json
    request: Json
    pause: float
    is_opening: bool  # Then the earlier one opened another conversation.


def diagnose(threads: list[Thread], conversations: Sequence[Sequence[Exchange]], text: bool) -> list[Thread]:
    """The threads of these conversations, with a `cause` on each request whose miss can be named."""
    sent = _with_requests(threads, conversations)
    in_order = sorted(sent.values(), key=lambda each: each.at)
    for earlier, now in _pairs(in_order):
        _compare(earlier, now, text, SMALLEST_MISS)
    breakpoints = _move_breakpoints(in_order)
    for number, thread in enumerate(threads):
        named = (sent[number, i].logged if (number, i) in sent else r for i, r in enumerate(thread.requests))
        threads[number] = replace(thread, requests=tuple(named), better_breakpoints=breakpoints)
    return threads


def every_miss(conversations: Sequence[Sequence[Exchange]]) -> Iterator[Missed]:
    """With those that are too small for an audit: a test's prompts are often short."""
    sent = _with_requests([thread_of(exchanges) for exchanges in conversations], conversations)
    for earlier, now in _pairs(sorted(sent.values(), key=lambda each: each.at)):
        smallest = 0 if now.before else FRAMING
        _compare(earlier, now, False, smallest)
        cause, cached = now.logged.cause, earlier.logged.usage.cached if now.before else 0
        if now.logged.opening.cache_read < (cause.could_read if cause else cached) - smallest:
            yield Missed(now.logged.line, earlier.request, now.request, _pause(earlier, now), not now.before)


def _with_requests(
    threads: Sequence[Thread], conversations: Sequence[Sequence[Exchange]]
) -> dict[tuple[int, int], _Request]:
    """By the number of the thread, and the index in it."""
    sent: dict[tuple[int, int], _Request] = {}
    for number, (thread, exchanges) in enumerate(zip(threads, conversations, strict=True)):
        for index, (logged, exchange) in enumerate(zip(thread.requests, exchanges, strict=True)):
            if request := exchange.detail and exchange.detail.request:
                at, before = (thread.started or 0) + logged.at, sent.get((number, index - 1))
                first = before and (before.first or before)
                sent[number, index] = _Request(
                    logged, at, request, request, before, first, thread.started is not None
                )
    return sent


def _pairs(in_order: Sequence[_Request]) -> Iterator[tuple[_Request, _Request]]:
    """Each request after the one before it in its conversation, or else after its agent's last opening."""
    openings: list[_Request] = []
    for now in with_progress("Comparing requests", in_order, len(in_order)):
        if earlier := now.before or _same_agent(now, openings):
            yield earlier, now
        (now.first or now).last_used = now.at


def _pause(earlier: _Request, now: _Request) -> float:
    return now.at - (earlier.at if earlier is now.before else earlier.last_used)


def _same_agent(now: _Request, openings: list[_Request]) -> _Request | None:
    """The latest conversation that opened much like this one, whose place it takes among the `openings`."""
    latest_first = reversed(list(enumerate(openings)))
    for is_same, (index, other) in product((_alike, _shares_a_long_text), latest_first):
        if other.logged.model == now.logged.model and is_same(other, now):
            openings.append(now)
            return openings.pop(index)
    openings[:] = [*openings[-MOST_AGENTS:], now]
    return None


def _alike(one: _Request, other: _Request) -> bool:
    if one.head == other.head:
        return True
    mine, theirs = _words(*one.head.values()), _words(*other.head.values())
    return (mine & theirs).total() >= ALIKE * max(mine.total(), theirs.total())


@lru_cache(2 * MOST_AGENTS)
def _words(*texts: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", " ".join(texts)))


def _shares_a_long_text(one: _Request, other: _Request) -> bool:
    """The same tools, and a system block that begins or ends the same, whatever documents come with it."""
    blocks = [(text, other.head.get(key, "")) for key, text in one.head.items() if key != "tools"]
    return one.head["tools"] == other.head["tools"] and any(
        len(mine) >= LONG_TEXT and (theirs.startswith(mine[:LONG_TEXT]) or theirs.endswith(mine[-LONG_TEXT:]))
        for mine, theirs in blocks
    )


def _new_text(old: str, new: str) -> str:
    """The passages of a text that the old one lacks. Nothing, if that is only a stamp.

    Words would not do as the unit: compact JSON and Japanese have hardly any spaces.
    """
    size = max(PASSAGE, len(new) // MOST_PASSAGES)
    passages = (new[start : start + size] for start in range(0, len(new), size))
    fresh = [passage for passage in passages if passage not in old]
    return "".join(fresh) if len(fresh) > STAMP_PASSAGES else ""


def _compare(earlier: _Request, now: _Request, text: bool, smallest: int) -> None:
    """Note the cause of a miss on `now`, and what it would have sent had that been fixed."""
    if earlier.logged.model != now.logged.model:
        return
    changed = [key for key in earlier.head | now.head if earlier.head.get(key) != now.head.get(key)]
    texts = {key: now.head.get(key, "") for key in changed if key != "tools"}
    new = {key: _new_text(earlier.head.get(key, ""), block) for key, block in texts.items()}
    last = next(reversed(now.head))
    if earlier is not now.before and changed == [last] and len(new.get(last, "")) > 0.9 * len(now.head[last]):
        # Its own document already comes after all that is shared, so only the breakpoint is wrong.
        kept = now.request
    else:
        kept = now.request | {key: earlier.kept.get(key, []) for key in ("tools", "system")}
        now.varying = sum(_tokens(own, now.logged.model) for own in new.values() if own)
    was, cause = earlier.logged.usage, None
    if earlier is not now.before and now.is_timed and now.at - earlier.last_used < SECONDS["5m"]:
        now.warm_since = earlier.at if earlier.warm_since is None else earlier.warm_since
        now.logged = structs.replace(now.logged, early=now.at - now.warm_since < TOGETHER_SECONDS)
    hoped = was.cached or was.prompt
    if not now.logged.compacted and now.logged.opening.cache_read < hoped - smallest:
        with suppress(ValueError):  # An unknown model, or a request that the API would refuse.
            cause = _cause(earlier, now, kept, changed)
    if cause or not changed:
        now.kept = kept
    if cause:
        now.logged = structs.replace(
            now.logged, cause=cause._replace(texts=excerpts(*cause.texts) if text else ())
        )


def _tokens(text: str, model: str) -> int:
    return text_tokens(text, facts) if (facts := models.find(model)) else 0


def _cause(earlier: _Request, now: _Request, kept: Json, changed: list[str]) -> Cause | None:
    was, continues = earlier.logged.usage, earlier is now.before
    pause = _pause(earlier, now)
    # A size of zero lets what cannot be counted, such as a PDF, still be compared.
    first, second = Served.of(earlier.kept, 0), Served.of(kept, 0)
    again = earlier.logged.cause
    if changed and again and again.fix == tuple(changed):
        # Counting each new version of a long system prompt would take most of the audit's time.
        why, misplaced = f"The first change is to {changed[0]}, as in the request before.", False
    else:
        miss = (why_miss if continues else why_not_shared)(earlier.request, now.request, pause, sizes=0)
        misplaced = miss.level is not None
        why = miss.cause if misplaced else "Nothing in the requests explains it."
    difference = first_difference(first, second)
    shared = difference.offset if difference else first.prompt.ends[-2]
    marked = [first.prompt.ends[index] for index, _ in first.prompt.markers]
    readable = max((end for end in marked if end <= shared), default=0)
    can_keep = kept is not now.request
    cached = was.cached if continues else 0  # In a conversation, the log has the exact figure.
    if not cached and shared < second.model.min_cacheable:
        return None
    uncounted = any(block.uncounted for block in second.prompt.blocks)
    scale = 1 if uncounted else now.logged.usage.prompt / second.prompt.tokens
    fixed_read = cached if cached and readable == max(marked, default=0) else round(readable * scale)
    could_read = (cached or round(shared * scale)) - now.varying
    cause = Cause(
        "unexplained", why, could_read, fixed_read=max(fixed_read - now.varying, 0), own=now.varying
    )
    if changed:
        where, fix = changed[0], tuple(changed) * can_keep
        texts = earlier.head.get(where, ""), now.head.get(where, "")
        cause = cause._replace(name=f"{where} changed", where=where, fix=fix, texts=texts)
    elif continues and difference and shared < max(marked, default=0):
        cause = _after_the_head(cause, earlier, now, difference)
    elif misplaced:
        cause = cause._replace(name="misplaced cache breakpoint")
    elif not continues and now.is_timed and pause < TOGETHER_SECONDS and was.written:
        now.missed_since = earlier.at if earlier.missed_since is None else earlier.missed_since
        if now.at - now.missed_since < TOGETHER_SECONDS:
            cause = cause._replace(name="sent together", why=TOO_SOON, fix=(WARM_FIRST,))
    if not marked or not second.prompt.markers:
        cause = cause._replace(name="no cache breakpoint")
    if not continues and pause >= SECONDS["1h" if was.cache_write_1h else "5m"]:
        # After a quiet spell a new conversation starts cold. The fix still matters with a longer TTL.
        return cause._replace(could_read=0, fixed_read=0)
    return cause


def _after_the_head(cause: Cause, earlier: _Request, now: _Request, difference: Difference) -> Cause:
    """A conversation changed one of its settings, or a message that it had already sent."""
    cause = cause._replace(where=difference.where, fixed_read=cause.could_read)
    if "." not in difference.where:
        return cause._replace(name=f"{difference.what} changed", fix=(difference.what,))
    old, new = (_block_text(each.request, difference.where) for each in (earlier, now))
    if abs(len(old) - len(new)) > EXCERPT or now.logged.usage.prompt <= earlier.logged.usage.prompt:
        # A history that was cut or cleared was changed on purpose, so keeping it is no fix.
        return cause._replace(name="the history was edited", texts=(old, new))
    return cause._replace(name=EARLIER_MESSAGE, fix=("earlier messages",), texts=(old, new))


def _block_text(request: Json, where: str) -> str:
    return next((words_of(part.data) for part in parse(request).messages if part.where == where), "")


def excerpts(old: str = "", new: str = "") -> tuple[str, ...]:
    return (
        () if old == new else tuple(" ".join(each.split()) for each in around_difference(old, new, EXCERPT))
    )


def _move_breakpoints(in_order: Sequence[_Request]) -> tuple[tuple[str, TTL], ...]:
    """The best rule for breakpoints, if it beats the logged ones. Each request notes its new usage."""
    served: list[tuple[_Request, Served]] = []
    # `kept` fixes only the tools and the system prompt, so conversations with another fix are left out.
    unfixed = {
        each.first
        for each in in_order
        if each.before and each.logged.cause and each.logged.cause.fix and each.head == each.before.head
    }
    for each in in_order[:MOST_SEARCHED]:
        with suppress(ValueError):
            if each.logged.usd and not each.logged.other_passes and (each.first or each) not in unfixed:
                served.append((each, Served.of(each.kept)))
    if len(served) < 2:
        return ()
    best = best_markers([each.kept for each, _ in served], [each.at for each, _ in served])
    if best.as_sent_usd - best.usd <= WORTH_MOVING * best.as_sent_usd:
        return ()
    as_sent, moved = Cache(), Cache()
    written_at: dict[object, float] = {}
    for (each, logged), request in zip(served, best.requests, strict=True):
        model, prompt = Served.of(request)
        usage = moved.serve(model, prompt, each.at)
        keys = dict(zip(prompt.ends, prompt.keys, strict=True))
        age = each.at - written_at.get(keys.get(usage.cache_read), -inf)
        written_at |= {key: each.at for end, key in keys.items() if usage.cache_read < end <= usage.cached}
        if each.is_timed and not each.before and age < TOGETHER_SECONDS:
            each.logged = structs.replace(each.logged, early=True)
        if usage != as_sent.serve(*logged, each.at):
            own = min(each.varying, usage.cache_read)
            usage = usage.plus(Usage(input=own, cache_read=-own))
            each.logged = structs.replace(each.logged, moved_usage=_in_proportion(usage, each.logged.usage))
    return best.markers


def _in_proportion(counted: Usage, logged: Usage) -> Usage:
    """The offline count of a prompt differs a little from the API's."""
    scaled = Usage(*(tokens * logged.prompt // counted.prompt for tokens in counted))
    return scaled._replace(input=scaled.input + logged.prompt - scaled.prompt, output=logged.output)
