"""Ways to shrink a context, as values. `history.py` says what each one removes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, Literal, Self, get_args

from ctxlab.accounting.prompt import Block

CLEAR_THINKING = "clear_thinking_20251015"
CLEAR_TOOL_USES = "clear_tool_uses_20250919"
COMPACT = "compact_20260112"
EDITING_BETA = "context-management-2025-06-27"
COMPACTION_BETA = "compact-2026-01-12"
ON_DEMAND_BETA = "compact-2026-09-04"
MEMORY_TOOL = {"type": "memory_20250818", "name": "memory"}
MIN_COMPACTION_TRIGGER = 50_000
NEVER_COMPACT = 1_000_000  # A trigger that no prompt within the largest window passes.


def at_least(minimum: int, **values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not value >= minimum:
            raise ValueError(f"`{name}` must be a number of at least {minimum}, not {value!r}.")


def check_counts(**counts: object) -> None:
    """Refuse a count such as 1.5 or "2" by name, before it fails somewhere that explains nothing."""
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
            raise ValueError(f"{name} must be a whole number, at least 1, not {count!r}.")


def _names(value: Any) -> tuple[str, ...]:
    # A bare string would otherwise match every tool whose name is a part of it.
    return (value,) if isinstance(value, str) else tuple(value)


@dataclass(frozen=True)
class CapOutput:
    """Cut each result of `tools` (of any tool, if empty) down to `tokens` before the model sees it.

        Policy(cap=CapOutput(500, tools=("run_tests",)))

    A cap never disturbs the cache, since it acts on arrival. The API has no parameter for it: apply it in
    your tools, or with `ctxlab.agent.edits.edit`.
    """

    tokens: int
    tools: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        at_least(0, tokens=self.tokens)
        object.__setattr__(self, "tools", _names(self.tools))

    def leaves(self, result: Block) -> int:
        """How many of a result's tokens the model sees."""
        return (
            min(result.tokens, self.tokens) if not self.tools or result.tool in self.tools else result.tokens
        )


@dataclass(frozen=True)
class ClearThinking:
    """Remove the thinking of all but the last `keep` replies that have any.

        Policy(clear_thinking=ClearThinking(keep=2))

    This is the API's `clear_thinking_20251015`, which it takes only while thinking is on. The cache is lost
    from the first block removed.
    """

    keep: int = 1

    def __post_init__(self) -> None:
        at_least(1, keep=self.keep)

    def to_api(self) -> dict[str, Any]:
        return {"type": CLEAR_THINKING, "keep": {"type": "thinking_turns", "value": self.keep}}


@dataclass(frozen=True)
class ClearToolResults:
    """Past `trigger`, put a placeholder in the place of all but the last `keep` tool results.

        Policy(clear=ClearToolResults(trigger=70_000, clear_at_least=40_000))

    This is the API's `clear_tool_uses_20250919`, with its defaults. Each clearing rewrites the cache from the
    first result cleared, so clear seldom: nothing goes unless that frees `clear_at_least` tokens.

    Results of `exclude_tools`, and those of a line or so, stay and do not count towards `keep`.
    `clear_tool_inputs` clears the calls' arguments too, for all tools or for those named. `trigger_unit`
    says whether `trigger` counts "input_tokens" or "tool_uses".
    """

    trigger: int = 100_000
    keep: int = 3
    clear_at_least: int = 0
    exclude_tools: tuple[str, ...] = ()
    clear_tool_inputs: bool | tuple[str, ...] = False
    trigger_unit: Literal["input_tokens", "tool_uses"] = "input_tokens"

    def __post_init__(self) -> None:
        at_least(0, trigger=self.trigger, keep=self.keep, clear_at_least=self.clear_at_least)
        if self.trigger_unit not in ("input_tokens", "tool_uses"):
            raise ValueError(f"A trigger counts input_tokens or tool_uses, not {self.trigger_unit!r}.")
        object.__setattr__(self, "exclude_tools", _names(self.exclude_tools))
        if not isinstance(self.clear_tool_inputs, bool):
            object.__setattr__(self, "clear_tool_inputs", _names(self.clear_tool_inputs))

    def clears_input_of(self, tool: str) -> bool:
        inputs = self.clear_tool_inputs
        return inputs if isinstance(inputs, bool) else tool in inputs

    def to_api(self) -> dict[str, Any]:
        edit: dict[str, Any] = {
            "type": CLEAR_TOOL_USES,
            "trigger": {"type": self.trigger_unit, "value": self.trigger},
            "keep": {"type": "tool_uses", "value": self.keep},
        }
        if self.clear_at_least:
            edit["clear_at_least"] = {"type": "input_tokens", "value": self.clear_at_least}
        if self.exclude_tools:
            edit["exclude_tools"] = list(self.exclude_tools)
        if inputs := self.clear_tool_inputs:
            edit["clear_tool_inputs"] = True if inputs is True else list(inputs)
        return edit

    @classmethod
    def from_api(cls, edit: Mapping[str, Any]) -> Self:
        return cls(
            _value(edit, "trigger", cls.trigger, "input_tokens", "tool_uses"),
            _value(edit, "keep", cls.keep, "tool_uses"),
            _value(edit, "clear_at_least", 0, "input_tokens"),
            edit.get("exclude_tools") or (),
            edit.get("clear_tool_inputs") or False,
            (edit.get("trigger") or {}).get("type", cls.trigger_unit),
        )


@dataclass(frozen=True)
class Compact:
    """Past `trigger` tokens, replace the whole conversation with a summary that the model writes.

        Policy(compact=Compact(trigger=100_000, instructions="Keep every file path."))

    This is the API's `compact_20260112`, whose trigger is at least 50,000. `pause` makes the server stop
    after the summary. With `on_demand`, your code watches the trigger and asks.

    The other fields are what `run_session` assumes, since no model writes its summaries. `summary_tokens` is
    the summary's length. `restart_tokens` is the size of the conversation afterwards, for an agent that also
    attaches or reads files again. `prefix_cached` is the share of its tools and system prompt that it then
    finds in the cache.
    """

    trigger: int = 150_000
    instructions: str | None = None
    pause: bool = False
    on_demand: bool = False
    summary_tokens: int = 3_000
    restart_tokens: int | None = None
    prefix_cached: float = 1.0

    def __post_init__(self) -> None:
        at_least(0, trigger=self.trigger, summary_tokens=self.summary_tokens)
        at_least(0, restart_tokens=self.restart_tokens or 0, prefix_cached=self.prefix_cached)

    @property
    def beta(self) -> str:
        return ON_DEMAND_BETA if self.on_demand else COMPACTION_BETA

    def to_api(self) -> dict[str, Any]:
        """An entry of `context_management.edits`, or, on demand, the value of `compaction`."""
        instructions = {"instructions": self.instructions} if self.instructions else {}
        if self.on_demand:
            return {"type": "summarize", **instructions}
        if self.trigger < MIN_COMPACTION_TRIGGER:
            raise ValueError(
                f"The API's compaction trigger is at least {MIN_COMPACTION_TRIGGER:,} tokens, "
                f"not {self.trigger:,}. To compact sooner, do it on demand."
            )
        pause = {"pause_after_compaction": True} if self.pause else {}
        trigger = {"type": "input_tokens", "value": self.trigger}
        return {"type": COMPACT, "trigger": trigger, **pause, **instructions}


@dataclass(frozen=True)
class Truncate:
    """Past `trigger` tokens, drop the oldest turns until the rest fit in `keep_tokens`, or one is left.

        Policy(truncate=Truncate(trigger=100_000, keep_tokens=50_000))

    The first message goes like any other, and the task with it. The API has no parameter for this: apply it
    with `ctxlab.agent.edits.edit`.
    """

    trigger: int
    keep_tokens: int

    def __post_init__(self) -> None:
        at_least(0, trigger=self.trigger, keep_tokens=self.keep_tokens)
        if self.keep_tokens > self.trigger:
            raise ValueError("`keep_tokens` cannot be more than `trigger`.")


@dataclass(frozen=True)
class Memory:
    """Write notes before each clearing, compaction or truncation, and read them back after it.

        Policy(clear=ClearToolResults(), memory=Memory(note_tokens=2_000))

    `run_session` bills one more pass to write `note_tokens` of notes, and one to fetch them. `tool_tokens` is
    the memory tool's definition and instruction, as counted in one real Sonnet 4.5 request.
    """

    note_tokens: int = 1_000
    tool_tokens: int = 1_070

    def __post_init__(self) -> None:
        at_least(0, note_tokens=self.note_tokens, tool_tokens=self.tool_tokens)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What stays in an agent's context. `Policy()` keeps everything.

        policy = Policy(cap=CapOutput(2_000), compact=Compact(100_000))
        run_session(turns, policy)                   # What a session would cost under it.
        policy.parameters()                          # How to ask the API for it.
        edit(messages, policy)                       # From ctxlab.agent.edits: the same, on the client.

    The parts act in this order before a request: `cap` (a `CapOutput`), `clear_thinking` (`ClearThinking`),
    `clear` (`ClearToolResults`), `compact` (`Compact`) and `truncate` (`Truncate`). `memory` (`Memory`) keeps
    notes across the last three. None of them touches the tools or the system prompt.
    """

    cap: CapOutput | None = None
    clear_thinking: ClearThinking | None = None
    clear: ClearToolResults | None = None
    compact: Compact | None = None
    truncate: Truncate | None = None
    memory: Memory | None = None

    def __post_init__(self) -> None:
        for part in fields(self):
            kind, value = get_args(part.type)[0], getattr(self, part.name)
            if value is not None and not isinstance(value, kind):
                raise ValueError(f"`{part.name}` takes a {kind.__name__}, not {value!r}.")

    def parameters(self) -> dict[str, Any]:
        """What to add to every `client.beta.messages.create` call. Add `tools` to your own.

        The API has no parameter for a cap or for truncation: `ctxlab.agent.edits` applies those.
        """
        edits = [edit.to_api() for edit in (self.clear_thinking, self.clear) if edit]
        betas = [EDITING_BETA] if edits else []
        if self.compact:
            betas.append(self.compact.beta)
            if not self.compact.on_demand:
                edits.append(self.compact.to_api())
        parameters = {
            "betas": betas,
            "context_management": edits and {"edits": edits},
            "tools": self.memory and [dict(MEMORY_TOOL)],
        }
        return {name: value for name, value in parameters.items() if value}

    def carrying_summary(self) -> "Policy":
        """This policy for requests that hold a summary from the server, but must not start another.

        A threshold summary is refused without its edit, so the edit stays, with a trigger out of reach.
        """
        return replace(self, compact=self.compact and replace(self.compact, trigger=NEVER_COMPACT))

    @classmethod
    def from_request(cls, request: Mapping[str, Any]) -> Self:
        """The edits that a request asks of the server. A `compaction` parameter has a trigger of zero."""
        parts: dict[str, Any] = {}
        for edit in (request.get("context_management") or {}).get("edits") or ():
            if edit.get("type") == CLEAR_TOOL_USES:
                parts["clear"] = ClearToolResults.from_api(edit)
            elif edit.get("type") == CLEAR_THINKING:
                if edit.get("keep") not in (None, "all", {"type": "all"}):
                    parts["clear_thinking"] = ClearThinking(_value(edit, "keep", 1, "thinking_turns"))
            elif edit.get("type") == COMPACT:
                trigger = _value(edit, "trigger", Compact.trigger, "input_tokens")
                at_least(MIN_COMPACTION_TRIGGER, trigger=trigger)
                pause = bool(edit.get("pause_after_compaction"))
                parts["compact"] = Compact(trigger, edit.get("instructions"), pause)
            else:
                raise ValueError(f"Unknown context edit {edit.get('type')!r}.")
        if asked := request.get("compaction"):
            parts["compact"] = Compact(0, asked.get("instructions"), pause=True, on_demand=True)
        return cls(**parts)


def check_policy(policy: object) -> None:
    if not isinstance(policy, Policy):
        raise ValueError(f"`policy` takes a Policy, such as Policy(compact=...), not {policy!r}.")


def _value(edit: Mapping[str, Any], name: str, default: int, *units: str) -> Any:
    setting = edit.get(name)
    if setting is None:
        return default
    if not isinstance(setting, Mapping) or "value" not in setting:
        raise ValueError(f"`{name}` must be an object with a `type` and a `value`, not {setting!r}.")
    if setting.get("type") not in units:
        raise ValueError(f"The type of `{name}` is {' or '.join(units)}, not {setting.get('type')!r}.")
    return setting["value"]
