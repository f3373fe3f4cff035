"""What a user can change, and how they set it: in their own API calls, or in Claude Code's settings."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import MIN_COMPACTION_TRIGGER, ClearToolResults, Compact, Policy, Truncate
from ctxlab.accounting.prompt import TTL
from ctxlab.audit.findings import DROP_UNUSED, HOOK, WINDOW_VARIABLE
from ctxlab.views.text import typed_number

# Any other fix is the name of something to keep the same.
BREAKPOINTS, WARM_FIRST = ACTIONS = "change the cache breakpoints", "warm the cache first"
SMALLEST_WINDOW, LARGEST_WINDOW = 100_000, 1_000_000
SMALLEST_BASH_CAP, LARGEST_BASH_CAP = 4_000, 128_000

# The values that the replay tries, for each lever that this kind of agent has.
API: dict[str, tuple[Any, ...]] = {
    "ttl": ("5m", "1h"),
    "drop_unused": (True,),
    "defer_unused": (True,),
    "cap": (1_000, 2_500, 5_000, 10_000),
    "clear": (30_000, 50_000, 75_000, 100_000, 150_000, 200_000, 300_000, 500_000),
    "compact": (50_000, 75_000, 100_000, 150_000, 200_000, 300_000, 500_000),
}
CLAUDE_CODE: dict[str, tuple[Any, ...]] = {
    "ttl": ("5m", "1h"),
    "subagent_ttl": ("5m", "1h"),
    "drop_unused": (True,),
    "hook": (True,),
    "bash_cap": (10_000,),
    "read_cap": (10_000,),
    "mcp_cap": (10_000,),
    "compact": (100_000, 125_000, 150_000, 200_000, 300_000, 400_000, 500_000),
}
# Where Claude Code has several controls for one thing, these are the ones that override the others.
_SETTINGS = {
    "model": "model",
    "bash_cap": "bashOutputMaxChars",
    "ttl": "promptCacheTtl",
    "subagent_ttl": "subagentPromptCacheTtl",
}
_VARIABLES = {
    "subagent_model": "CLAUDE_CODE_SUBAGENT_MODEL",
    "compact": WINDOW_VARIABLE,
    "read_cap": "CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS",
    "mcp_cap": "MAX_MCP_OUTPUT_TOKENS",
}
_OTHER_NAMES = {"autoCompactWindow": "compact", "BASH_MAX_OUTPUT_LENGTH": "bash_cap"}
_SWITCHES = ("hook", "drop_unused", "defer_unused")
_NEEDS = {"clear_at_least": "clear", "keep": "clear", "truncate_to": "truncate"}
_WORDS = {
    "model": "{}",
    "subagent_model": "subagents on {}",
    "ttl": "{} cache",
    "subagent_ttl": "{} cache for subagents",
    "drop_unused": DROP_UNUSED,
    "defer_unused": "defer the tools that are never called",
    "hook": HOOK,
    "cap": "cap results at {}",
    "bash_cap": "cap Bash output at {} characters",
    "read_cap": "cap file reads at {}",
    "mcp_cap": "cap MCP results at {}",
    "clear": "clear {least} or more at {}",
    "keep": "keep the last {} results",
    "compact": "compact at {}",
    "truncate": "truncate at {} to {left}",
}


@dataclass(frozen=True, kw_only=True)
class Change:
    """What to do differently. `Change()` is the work as it was. Sizes are in tokens, but for `bash_cap`."""

    fixes: tuple[str, ...] = ()
    model: str | None = None
    subagent_model: str | None = None
    ttl: TTL | None = None  # In Claude Code, of the main conversation.
    subagent_ttl: TTL | None = None
    drop_unused: bool = False  # The tools and Skills that the logs never call.
    defer_unused: bool = False
    hook: bool = False
    cap: int | None = None
    bash_cap: int | None = None  # Characters.
    read_cap: int | None = None
    mcp_cap: int | None = None
    clear: int | None = None
    clear_at_least: int = 0
    keep: int | None = None  # Results that clearing leaves.
    compact: int | None = None  # The API's trigger, or Claude Code's window.
    truncate: int | None = None
    truncate_to: int | None = None  # By default, half of `truncate`.

    def stated(self) -> Json:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name))}

    @property
    def caps(self) -> bool:
        return bool(self.cap or self.bash_cap or self.read_cap or self.mcp_cap or self.hook)

    def plus(self, other: "Change") -> "Change":
        return replace(self, **other.stated())

    def levers(self) -> list[str]:
        def short(value: Any) -> str:
            return f"{value / 1000:g}k" if isinstance(value, int) and value >= 500 else str(value)

        fixes = [name if name in ACTIONS else f"keep {name} the same" for name in self.fixes]
        stated, least, rule = self.stated(), short(self.clear_at_least), self.truncation()
        left = short(rule and rule.keep_tokens)
        return fixes + [
            _WORDS[key].format(short(stated[key]), least=least, left=left) for key in _WORDS if key in stated
        ]

    def clearing(self) -> ClearToolResults | None:
        keep = self.keep or ClearToolResults.keep
        return ClearToolResults(self.clear, keep, self.clear_at_least) if self.clear else None

    def truncation(self) -> Truncate | None:
        return Truncate(self.truncate, self.truncate_to or self.truncate // 2) if self.truncate else None

    def parameters(self) -> Json:
        """For `client.beta.messages.create`. A cap has no parameter: it belongs in your tools."""
        stated = {"model": self.model, "cache_control": self.ttl and {"type": "ephemeral", "ttl": self.ttl}}
        policy = Policy(clear=self.clearing(), compact=Compact(self.compact) if self.compact else None)
        return {name: value for name, value in stated.items() if value} | policy.parameters()

    def settings(self, for_unused: Json) -> Json:
        """For Claude Code's settings.json. `for_unused` are those that drop what these logs never call."""
        from ctxlab.agent import hook

        stated = self.stated()
        settings = {setting: stated[key] for key, setting in _SETTINGS.items() if key in stated}
        if variables := {variable: str(stated[key]) for key, variable in _VARIABLES.items() if key in stated}:
            settings["env"] = variables
        if self.subagent_model:  # Without this, Explore and Plan stay on the main model.
            settings["env"]["CLAUDE_CODE_SUBAGENT_MODEL_FORCE"] = "1"
        for more in (for_unused if self.drop_unused else {}, hook.settings() if self.hook else {}):
            settings |= {key: settings.get(key, {}) | value for key, value in more.items()}
        return settings

    def check(self, claude_code: bool) -> None:
        """Refuse what this kind of agent cannot set."""
        offered = (
            [*CLAUDE_CODE, "model", "subagent_model"] if claude_code else [*API, "model", "truncate", *_NEEDS]
        )
        if wrong := [key for key in self.stated() if key not in (*offered, "fixes")]:
            agent = "Claude Code" if claude_code else "The API"
            raise ValueError(f"{agent} has no such control as {wrong[0]}. It has: {', '.join(offered)}.")
        if self.compact and claude_code and not SMALLEST_WINDOW <= self.compact <= LARGEST_WINDOW:
            raise ValueError(
                f"Claude Code's window is {SMALLEST_WINDOW:,} to {LARGEST_WINDOW:,}, not {self.compact:,}."
            )
        if self.bash_cap and not SMALLEST_BASH_CAP <= self.bash_cap <= LARGEST_BASH_CAP:
            limits = f"{SMALLEST_BASH_CAP:,} to {LARGEST_BASH_CAP:,}"
            raise ValueError(
                f"Claude Code's cap on Bash output is {limits} characters, not {self.bash_cap:,}."
            )
        if self.compact and self.compact < MIN_COMPACTION_TRIGGER:
            raise ValueError(f"The API compacts at {MIN_COMPACTION_TRIGGER:,} or more, not {self.compact:,}.")


def change_of(settings: list[str]) -> Change:
    """From words such as `compact=150k` or `autoCompactWindow=150000`."""
    names = {name: key for key, name in (_SETTINGS | _VARIABLES).items()}
    names |= _OTHER_NAMES | {key: key for key in (*_WORDS, *_NEEDS)}
    stated: Json = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if not (key := names.get(name)):
            raise ValueError(f"There is no setting {name!r} to try. There are: {', '.join(_WORDS | _NEEDS)}.")
        # 2.000 is how many people write two thousand, and nobody means two tokens by it.
        number = math.nan if "." in value and value[-1].isdigit() else typed_number(value)
        if key in _SWITCHES and not value:
            stated[key] = True
        elif key.endswith("model"):
            stated[key] = models.model(value).id
        elif key.endswith("ttl") and value in API["ttl"]:
            stated[key] = value
        elif key not in _SWITCHES and not key.endswith("ttl") and number.is_integer() and number > 0:
            stated[key] = int(number)
        else:
            raise ValueError(f"{setting!r} is not like compact=150k, ttl=1h, model=claude-haiku-5-5 or hook.")
    for key, needed in _NEEDS.items():
        if key in stated and needed not in stated:
            raise ValueError(f"{key} needs a size to {needed} at as well, such as {needed}=100k.")
    if stated.get("truncate_to", 0) > stated.get("truncate", 0):
        raise ValueError("truncate_to cannot be more than truncate.")
    return Change(**stated)
