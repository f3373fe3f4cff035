"""Model facts: the shipped table, and the user's additions to it."""

import math
import re
import tomllib
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from ctxlab.paths import data_folder

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1_000_000
_SHIPPED = Path(__file__).with_suffix(".toml")
# What a cache price is, as a multiple of the input price, for a model that is like no other.
_CACHE_RATIOS = {"cache_write_5m": 1.25, "cache_write_1h": 2.0, "cache_read": 0.1}
_DATE_OR_ALIAS = re.compile(r"-(\d{8}|latest)$")
_LONG_DOTTED_KEY = re.compile(r"(?:\.[^.=,\n]++){32}")  # tomllib takes quadratic time over one.
_CLOUD_ID = re.compile(
    r"""
    (?: .*[/.:] | databricks- | anthropic-- )?      # An ARN, a region, a route or a provider.
    (?P<name> claude-[a-z0-9.-]+? )
    (?: -v\d+ (?: :\d+ )? (?: :\d+k )? )?           # Bedrock's revision and context length.
    (?: @(?: \d{8} | default | latest ) )?          # Vertex's version.
    (?: :(?: beta | thinking | nitro | floor ) )?   # OpenRouter's variants that keep the price.
    (?: \[1m\] )?                                   # Claude Code's long window.
    """,
    re.VERBOSE,
)
_VERSION_BEFORE_FAMILY = re.compile(r"^claude-([4-9](?:-\d)?)-([a-z]+)")


class UnknownModel(ValueError):
    """No price is known for this model."""


@dataclass(frozen=True)
class LongPrompt:
    """Multipliers on the whole request once its prompt is longer than `above` tokens."""

    above: int
    input: float
    output: float


@dataclass(frozen=True)
class Model:
    """Prices are US dollars per million tokens."""

    id: str
    input: float
    output: float
    cache_write_5m: float
    cache_write_1h: float
    cache_read: float
    long_prompt: LongPrompt | None = None
    status: Literal["current", "served", "retired", "other"] = "other"
    aliases: tuple[str, ...] = ()
    window: int = 1_000_000
    beta_window: int = 0  # The window with the `context-1m` beta, on a model that needs one for it.
    max_output: int = 128_000
    min_cacheable: int = 1_024
    tokenizer: Literal["3.0", "4.7", "4.8"] = "3.0"
    tool_prompt: tuple[int, int] = (0, 0)  # Hidden tokens with an automatic, and a forced, tool choice.
    thinks_by_default: bool = False
    thinking_off: str = "disabled"  # The `thinking.type` that turns it off; empty if nothing does.
    default_effort: str = ""  # Empty if the model takes no effort setting.
    forced_tool_choice: bool = True
    serial_tool_prompt: tuple[int, int] = (0, 0)  # What `disable_parallel_tool_use` adds to `tool_prompt`.
    system_frame: bool = False  # Whether a system prompt costs one token more than its text.
    request_overhead: int = 0  # Hidden tokens in each request, beyond those of its tokenizer.
    thinking_on: tuple[str, ...] = ("enabled",)  # The values of `thinking.type` that turn it on.
    efforts: tuple[str, ...] = ()
    high_effort_thinks: bool = False  # Whether an effort above high forbids turning thinking off.
    keeps_thinking: bool = False  # Whether thinking from earlier turns stays in the prompt.
    checks_prefix: bool = False  # Whether a thinking block is refused once what precedes it has changed.
    checks_prefix_if_asked: bool = False  # Whether setting `prefix_mismatch_behavior` turns that check on.
    prefill: bool = True
    system_messages: bool = False
    message_effort: bool = False  # Whether a system message can set the effort.
    compaction: bool = False
    fast: bool = False  # Whether it can be asked for today.
    fast_multiplier: float = 2.0
    fast_beta: str = ""  # The beta header that fast mode needs, if any.
    inference_geo: bool = False

    def __post_init__(self) -> None:
        for name in ("input", "output", *_CACHE_RATIOS, "fast_multiplier"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"the {name} price must be zero or more")

    @cached_property
    def prices(self) -> tuple[float, ...]:
        """In the order of the fields of `Usage`."""
        return self.input, self.cache_write_5m, self.cache_write_1h, self.cache_read, self.output

    @cached_property
    def long_prompt_prices(self) -> tuple[float, ...]:
        tier = self.long_prompt or LongPrompt(0, 1, 1)
        return *(rate * tier.input for rate in self.prices[:-1]), self.output * tier.output

    @property
    def is_claude(self) -> bool:
        return self.status != "other"

    @property
    def largest_window(self) -> int:
        """The most that a request can hold, whatever betas it or a gateway adds."""
        return max(self.window, self.beta_window)


@lru_cache(maxsize=1_024)
def api_id(name: str) -> str:
    """Anthropic's spelling of an id that a cloud or a gateway gave a Claude model. Any other id is kept."""
    found = _CLOUD_ID.fullmatch(name.strip().lower()) if len(name) <= 2_048 else None  # The longest ARN.
    if found is None:
        return name
    return _VERSION_BEFORE_FAMILY.sub(r"claude-\2-\1", found["name"].replace(".", "-"))


def model(name: Model | str) -> Model:
    """The facts for a model id: Anthropic's, with or without its date, a cloud's, a gateway's or your own."""
    if isinstance(name, Model):
        return name
    found = find(name)
    if found is None:
        raise UnknownModel(
            f"No price is known for the model {name!r}. Give one in dollars per million tokens, zero for a "
            f"local model: ctxlab.add_model({name!r}, input=..., output=...). If it is another name for a "
            f"known model, say like=... instead. Or add it to {data_folder() / 'models.toml'}."
        )
    return found


def find(name: str) -> Model | None:
    """As `model`, for a caller that can go on without the facts."""
    return _look_up(_known(), name)


def _look_up(known: dict[str, Model], name: str) -> Model | None:
    return known.get(name) or known.get(api_id(name)) or known.get(_undated(name))


@lru_cache(maxsize=256)
def _undated(name: str) -> str:
    return _DATE_OR_ALIAS.sub("", api_id(name).removesuffix("[1m]"))


@cache
def as_of() -> str:
    """The date on which the shipped prices and facts were right, as YYYY-MM-DD."""
    return str(tomllib.loads(_SHIPPED.read_text(encoding="utf-8"))["as_of"])


def models() -> list[Model]:
    """Every known model, once each."""
    return [facts for name, facts in _known().items() if name == facts.id]


def add_model(name: str, **facts: Any) -> Model:
    """Teach this process a model, or change the facts of a known one. Returns its facts.

        ctxlab.add_model("MiniMax-M2.7", input=0.05, output=0.15)
        ctxlab.add_model("my-local-model", input=0, output=0, window=32_768)
        ctxlab.add_model("my-deployment", like="claude-opus-5-6")

    Prices are US dollars per million tokens: `input`, `output`, `cache_write_5m`, `cache_write_1h` and
    `cache_read`. Cache prices that you do not state keep their ratio to the input price. `like` starts from
    another model's facts, and any other field of `Model` can be given too.

    To keep a model for every lesson and command, put it in `models.toml` in your data folder.
    """
    return _define(_known(), name, facts)


def _define(known: dict[str, Model], name: str, stated: dict[str, Any]) -> Model:
    stated = dict(stated)
    like = stated.pop("like", None)
    parent = _look_up(known, str(like or name))
    if like and parent is None:
        raise UnknownModel(f"Model {name!r} is declared like {like!r}, which is not known.")
    if unknown := stated.keys() - Model.__dataclass_fields__.keys():
        raise ValueError(f"Model {name!r}: no such fact: {', '.join(sorted(unknown))}.")
    facts = asdict(parent) if parent else {}
    if facts.get("id") != name:
        facts["aliases"] = ()
    try:
        if "input" in stated:
            base = msgspec.convert(stated["input"], float)
            for key, usual in _CACHE_RATIOS.items():
                facts[key] = round(base * (facts[key] / facts["input"] if facts.get("input") else usual), 9)
        defined = msgspec.convert({**facts, **stated, "id": name}, Model)
    except msgspec.ValidationError as error:
        raise ValueError(f"Model {name!r}: {error}.") from None
    known.update(dict.fromkeys((name, *defined.aliases), defined))
    return defined


class _File(msgspec.Struct, forbid_unknown_fields=True):
    models: dict[str, dict[str, Any]] = {}
    version: int = FORMAT_VERSION
    as_of: Any = None
    sources: Any = None


def _read(path: Path, known: dict[str, Model]) -> None:
    try:
        table = msgspec.convert(_toml(path), _File)
        if table.version != FORMAT_VERSION:
            raise ValueError(f"format version {table.version} needs a newer ctxlab")
        for name, facts in table.models.items():
            _define(known, name, facts)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than {MAX_FILE_BYTES:,} bytes, the most that is read")
    text = path.read_text(encoding="utf-8-sig")
    if not _LONG_DOTTED_KEY.search(text):
        with suppress(RecursionError):
            return tomllib.loads(text)
    raise ValueError("the file is nested too deeply to be a table of models")


@cache
def _known() -> dict[str, Model]:
    known: dict[str, Model] = {}
    _read(_SHIPPED, known)
    if (own := data_folder() / "models.toml").exists():
        _read(own, known)
    return known
