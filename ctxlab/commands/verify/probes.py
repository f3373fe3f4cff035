"""The simulator's assumptions, each with the requests that would show it to be wrong.

No probe says what it should see: the simulator is asked the same thing. `probing.py` runs them.
"""

import base64
import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image

from ctxlab.accounting import policies
from ctxlab.accounting.content import THINKING, Json
from ctxlab.accounting.policies import ClearThinking, ClearToolResults, Compact, Policy
from ctxlab.accounting.request import count_tokens
from ctxlab.accounting.usage import Usage
from ctxlab.commands.verify.probing import SETTLE_SECONDS, Bench, Probe, Timed, Unsettled, marked

_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_READ = {"name": "read", "description": "Read a file.", "input_schema": _SCHEMA}
_TOOLS = [_READ, _READ | {"name": "note"}]
_AUTOMATIC = {"cache_control": {"type": "ephemeral"}}
_SUMMARY = {"role": "assistant", "content": [{"type": "compaction", "content": "We read some files."}]}
_PUZZLE = "How many numbers below 500 have a digit sum of 11 and are not prime? Think it through."
_FORMAT = {"type": "json_schema", "schema": _SCHEMA | {"additionalProperties": False}}


def _user(*content: Json | str) -> Json:
    return {
        "role": "user",
        "content": [{"type": "text", "text": c} if isinstance(c, str) else c for c in content],
    }


def _turn(name: str, *results: Any, tool: str = "read") -> list[Json]:
    """A reply that calls `tool` once for each result, and those results."""
    ids = [f"toolu_{name}_{number}" for number in range(len(results))]
    calls = [{"type": "tool_use", "id": each, "name": tool, "input": {"path": "a.txt"}} for each in ids]
    answers = [
        {"type": "tool_result", "tool_use_id": each, "content": result}
        for each, result in zip(ids, results, strict=True)
    ]
    return [{"role": "assistant", "content": calls}, _user(*answers)]


def _image(shade: int) -> Json:
    png = io.BytesIO()
    Image.new("L", (56, 56), shade).save(png, "png")
    data = base64.b64encode(png.getvalue()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def _after_adding(added: list[Json], bench: Bench, first: tuple[Json, ...] = ()) -> str:
    """Whether a request with only a moving breakpoint still finds the entry of the one before it."""
    opening = _user(*first, bench.prefix())
    bench.write(bench.request(opening, tools=_TOOLS, **_AUTOMATIC))
    return bench.reads(bench.request(opening, *added, tools=_TOOLS, **_AUTOMATIC))


def _texts(count: int) -> list[Json]:
    """Messages that add `count` blocks."""
    return [{"role": "assistant", "content": "OK."}, _user(*["More."] * (count - 1))]


def _inner_marker(bench: Bench) -> str:
    start, rest = bench.prefix(), marked(bench.text(200))
    bench.write(bench.request(system=[{"type": "text", "text": start}, rest]))
    paid = bench.usage(bench.request(system=[marked(start), rest])).cache_write_5m
    bench.clock.sleep(SETTLE_SECONDS)
    return f"{'paid' if paid else 'free'}, then {bench.reads(bench.request(system=[marked(start)]))}"


def _prewarm(bench: Bench) -> str:
    system = [marked(bench.prefix())]
    bench.write(bench.request(system=system, max_tokens=0))
    return bench.reads(bench.request(system=system))


def _setting(change: Json, bench: Bench) -> str:
    request = bench.request(_user(marked(bench.text(300))), system=[marked(bench.prefix())])
    written = bench.write(request)
    read = bench.usage(request | change).cache_read
    return "all kept" if read >= written else "system kept" if read else "none kept"


def _tool_marker(bench: Bench) -> int:
    return bench.write(bench.request(tools=[_READ | {"description": bench.prefix()} | _AUTOMATIC]))


def _minimum(model: str, bench: Bench) -> str:
    requests = [bench.request(model=model, system=[marked(bench.text(n, bench.label))]) for n in (400, 600)]
    return ", ".join("cached" if bench.usage(each).cache_write_5m else "not cached" for each in requests)


def _size(*later: Json, **fields: Any) -> Callable[[Bench], int]:
    return lambda bench: bench.usage(bench.request(*later, **fields)).prompt


def _takes(*later: Json, **fields: Any) -> Callable[[Bench], str]:
    return lambda bench: bench.takes(bench.request(*later, **fields))


def _with_thinking(bench: Bench) -> Json:
    """A request whose history holds thinking that this server signed."""
    request = bench.request(_user(_PUZZLE), thinking={"type": "adaptive"}, output_config={"effort": "high"})
    content = bench.send(request | {"max_tokens": 8_000})["content"]
    if not (content and content[0]["type"] in THINKING and content[-1]["type"] == "text"):
        raise Unsettled("the model did not think and then answer")
    request["messages"] += [{"role": "assistant", "content": content}, _user("Thank you.")]
    return request


def _earlier_thinking(bench: Bench) -> str:
    whole = _with_thinking(bench)
    del whole["max_tokens"]
    *before, reply, after = whole["messages"]
    bare = whole | {"messages": [*before, reply | {"content": reply["content"][-1:]}, after]}
    with_it, without = (bench.client.beta.messages.count_tokens(**r).input_tokens for r in (whole, bare))
    theirs, ours = with_it - without, count_tokens(whole) - count_tokens(bare)
    return "within 25%" if abs(ours - theirs) <= theirs / 4 else f"{theirs} tokens, not {ours}"


def _clear(bench: Bench, history: list[Json], compact: Compact | None = None, **rule: Any) -> Json:
    policy = Policy(clear=replace(ClearToolResults(trigger=1, keep=2), **rule), compact=compact)
    reply = bench.send(bench.request(*history, tools=_TOOLS, **policy.carrying_summary().parameters()))
    return next(iter((reply.get("context_management") or {}).get("applied_edits") or ()), {})


def _cleared(sizes: list[int], bench: Bench, after: tuple[Json, ...] = (), **rule: Any) -> str:
    """Each size is a result of the tool `read`, and a negative one of `note`."""
    history = [
        message
        for number, size in enumerate(sizes)
        for message in _turn(str(number), bench.text(abs(size)), tool="read" if size > 0 else "note")
    ]
    return f"{_clear(bench, [*history, *after], **rule).get('cleared_tool_uses', 0)} cleared"


def _placeholder(bench: Bench) -> int:
    history = [*_turn("old", bench.text(150)), *_turn("new", bench.text(150))]
    return int(_clear(bench, history, keep=1).get("cleared_input_tokens", 0))


def _compaction(bench: Bench) -> str:
    history = [*_turn("old", bench.text(48_000)), *_turn("new", bench.text(5_000))]
    request = bench.request(*history, tools=_TOOLS, tool_choice={"type": "none"}, **_AUTOMATIC)
    bench.write(request)
    reply = bench.send(request | Policy(compact=Compact(50_000)).parameters() | {"max_tokens": 16_000})
    passes = {entry["type"]: Usage.from_api(entry) for entry in reply["usage"].get("iterations") or ()}
    if not {"compaction", "message"} <= passes.keys():
        return "no compaction"
    summarising, answering = passes["compaction"], passes["message"]
    latest = "kept" if answering.prompt - summarising.output > 4_000 else "summarised"
    return f"{'hit' if summarising.cache_read else 'miss'}, latest turn {latest}"


def _on_demand(bench: Bench) -> str:
    asked = {"compaction": Compact(on_demand=True).to_api(), "betas": [policies.ON_DEMAND_BETA]}
    return bench.takes(bench.request(*_turn("a", "Done."), tools=_TOOLS, max_tokens=4_000, **asked))


_WIDE = _turn("wide", *["Done."] * 30)
_BUDGET = {
    "output_config": {"task_budget": {"type": "tokens", "total": 50_000}},
    "betas": ["task-budgets-2026-03-13"],
}
_SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
_NO_THINKING = {"thinking": {"type": "disabled"}}
_CARRYING = Policy(compact=Compact()).carrying_summary().parameters()

PROBES: list[Probe | Timed] = [
    Probe(
        "lookback-in", "An entry 19 blocks before a breakpoint is found", partial(_after_adding, _texts(19))
    ),
    Probe(
        "lookback-out", "An entry 20 blocks before a breakpoint is not", partial(_after_adding, _texts(20))
    ),
    Probe(
        "tool-runs", "A run of tool calls, or of results, counts as one block", partial(_after_adding, _WIDE)
    ),
    Probe(
        "second-image",
        "A further image keeps the cache",
        lambda bench: _after_adding([*_texts(2), _user(_image(255))], bench, (_image(0),)),
    ),
    Probe("inner-marker", "A new breakpoint inside what is read gets its entry free", _inner_marker),
    Probe("prewarm", "max_tokens=0 writes an entry", _prewarm),
    *[
        Probe(name, f"Changing {what} loses only the messages", partial(_setting, change))
        for name, what, change in (
            ("effort", "the effort", {"output_config": {"effort": "low"}}),
            ("thinking", "adaptive thinking", _NO_THINKING),
            ("format", "the output format", {"output_config": {"format": _FORMAT}}),
            ("task-budget", "the task budget", _BUDGET),
        )
    ],
    Probe("tool-marker", "A breakpoint on the tools covers part of their hidden prompt", _tool_marker),
    *[
        Probe(
            f"minimum-{name}", f"{name} caches 600 tokens, but not 400", partial(_minimum, f"claude-{name}")
        )
        for name in ("sonnet-5-6", "opus-5-6")
    ],
    *[
        Probe(
            f"count-{name}",
            f"{name} counts as the 5.5 models do",
            _size(model=f"claude-{name}", tools=_TOOLS),
        )
        for name in ("sonnet-5-6", "opus-5-6", "fable-5-1", "fable-5-2")
    ],
    Probe(
        "parallel", "Parallel calls have the old overhead", _size(*_turn("a", *["Done."] * 4), tools=_TOOLS)
    ),
    Probe("built-in", "Anthropic's tools are 1.4 times their old size", _size(tools=[policies.MEMORY_TOOL])),
    Probe(
        "examples",
        "input_examples count as JSON",
        _size(tools=[_READ | {"input_examples": [{"path": "a"}] * 5}]),
    ),
    Probe("earlier-thinking", "Earlier thinking is counted, by its signature's length", _earlier_thinking),
    Probe(
        "changed-prefix",
        "Thinking after a changed prefix is refused only where documented",
        lambda bench: bench.takes(_with_thinking(bench) | {"system": "Be brief."}),
    ),
    Probe("fifth-marker", "A fifth breakpoint is refused", _takes(_user(*[marked("More.")] * 5))),
    Probe(
        "ttl-order",
        "A 5m breakpoint before a 1h one is refused",
        _takes(_user(marked("A"), marked("B", "1h"))),
    ),
    Probe(
        "result-markers",
        "Breakpoints inside one tool result count as one",
        _takes(*_turn("a", [marked("Done.")] * 5), tools=_TOOLS),
    ),
    Probe(
        "any-of",
        "A top-level anyOf is refused",
        _takes(tools=[_READ | {"input_schema": _SCHEMA | {"anyOf": [{}]}}]),
    ),
    Probe("reused-id", "A later turn may reuse a tool id", _takes(*_turn("a", "Done.") * 2, tools=_TOOLS)),
    Probe(
        "tool-search", "The model has tool search", _takes(tools=[_SEARCH, _READ | {"defer_loading": True}])
    ),
    Probe(
        "thinking-off",
        "clear_thinking is refused while thinking is off",
        _takes(**_NO_THINKING, **Policy(clear_thinking=ClearThinking()).parameters()),
    ),
    Probe("clear-keep", "Clearing takes all but `keep` results", partial(_cleared, [300] * 5)),
    Probe(
        "clear-tiny",
        "One-line results do not count towards `keep`",
        partial(_cleared, [300] * 3 + [20] * 2),
    ),
    Probe("clear-small", "Results of about 80 tokens do", partial(_cleared, [300] * 3 + [70] * 2)),
    Probe(
        "clear-excluded",
        "Excluded tools do not count towards `keep`",
        partial(_cleared, [300] * 3 + [-300] * 2, exclude_tools="note"),
    ),
    Probe(
        "clear-uses",
        "They do count towards a tool_uses trigger",
        partial(_cleared, [300] * 3 + [-300] * 2, exclude_tools="note", trigger=4, trigger_unit="tool_uses"),
    ),
    Probe(
        "clear-steps",
        "After a clearing, none follows until the trigger is passed again",
        partial(_cleared, [3_000] * 4 + [300], trigger=11_000),
    ),
    Probe(
        "clear-summarised",
        "History that a summary replaced is still cleared",
        partial(_cleared, [300] * 4, after=(_SUMMARY, _user("Go on.")), compact=Compact()),
    ),
    Probe("placeholder", "A cleared result leaves 20 tokens", _placeholder),
    Probe("compaction", "Summarising reads the cache, and takes in the latest turn", _compaction),
    Probe("on-demand", "The model compacts on demand", _on_demand),
    Probe(
        "summary-alone",
        "A summary without its edit is refused",
        _takes(_SUMMARY, _user("Go on."), betas=[policies.COMPACTION_BETA]),
    ),
    Probe(
        "summary-carried",
        "With a trigger out of reach it is taken",
        _takes(_SUMMARY, _user("Go on."), **_CARRYING),
    ),
    Timed("alive", "A 5m entry is there after 4.5 minutes", [(0, "5m"), (270, "5m")]),
    Timed("expiry", "It is gone after 5.5 minutes", [(0, "5m"), (330, "5m")]),
    Timed("renewal", "A read renews it", [(0, "5m"), (200, "5m"), (400, "5m")]),
    Timed(
        "lifetime",
        "Reading it with a 1h breakpoint does not make it last longer",
        [(0, "5m"), (60, "1h"), (400, "1h")],
    ),
    Timed("hour", "A 1h entry outlasts 5 minutes", [(0, "1h"), (360, "1h")]),
]
HOUR_LONG = [
    Timed("hour-alive", "A 1h entry is there after 58 minutes", [(0, "1h"), (3_480, "1h")]),
    Timed("hour-expiry", "It is gone after 62 minutes", [(0, "1h"), (3_720, "1h")]),
]
