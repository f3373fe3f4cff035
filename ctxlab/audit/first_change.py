"""The block behind each miss in a Claude Code log that has its requests.

Its user cannot move a breakpoint or reorder a prompt, so nothing is counted here and no fix is priced.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest

from msgspec import structs

from ctxlab.accounting.content import Json
from ctxlab.accounting.parts import Part, parse
from ctxlab.audit.causes import excerpts
from ctxlab.audit.exchange import Detail, words_of
from ctxlab.audit.explain import EARLIER_MESSAGE, NO_CHANGE_NEEDED, cache_misses
from ctxlab.audit.threads import Cause, Thread

_SETTINGS = ("speed", "thinking", "tool_choice", "output_config")


def with_changed_blocks(thread: Thread, details: Sequence[Detail], text: bool) -> Thread:
    requests = list(thread.requests)
    for miss in cache_misses(thread):
        index = miss["request"] - 1
        if not index or miss["cause"] in NO_CHANGE_NEEDED:
            continue
        with suppress(ValueError):  # An unknown model, or a request that the API would refuse.
            old, new = details[index - 1].request, details[index].request
            if old and new and (cause := _first_change(old, new)):
                texts = excerpts(*cause.texts) if text else ()
                cause = cause._replace(could_read=requests[index - 1].usage.cached, texts=texts)
                requests[index] = structs.replace(requests[index], cause=cause)
    return replace(thread, requests=tuple(requests))


def _first_change(earlier: Json, now: Json) -> Cause | None:
    old, new = parse(earlier), parse(now)
    tools = [[tool for tool in each.tools if not tool.data.get("defer_loading")] for each in (old, new)]
    for was, block in [*zip_longest(*tools), *zip_longest(old.system, new.system)]:
        if not (was and block and was.key == block.key):
            # Where a tool was taken out, the one now in its place is not to blame.
            is_removed = was in tools[0] and was.data.get("name") not in (
                t.data.get("name") for t in tools[1]
            )
            return _cause(was if is_removed or not block else block, was, block)
    for name in _SETTINGS:
        if earlier.get(name) != now.get(name):
            return Cause(f"{name} changed", f"The first change is to {name}.", 0, name)
    pairs = zip(old.messages, new.messages, strict=False)
    return next((_cause(block, was, block) for was, block in pairs if was.key != block.key), None)


def _cause(blamed: Part, was: Part | None, now: Part | None) -> Cause:
    names = {"tools": "tools changed", "messages": EARLIER_MESSAGE}
    name = names.get(blamed.where.partition(".")[0], f"{blamed.where} changed")
    why = f"The first change is to {blamed.where} ({blamed.data.get('name', blamed.type)})."
    texts = tuple(words_of(each.data) if each else "" for each in (was, now))
    return Cause(name, why, 0, blamed.where, texts=texts)
