"""The bill of a whole session, described in a few numbers or read from a log, under any policy."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise

from msgspec import structs

from ctxlab.accounting import models
from ctxlab.accounting.billing import KEEP_EVERYTHING, Caching, Lifetimes, Row, Session, Turn
from ctxlab.accounting.cache import SECONDS
from ctxlab.accounting.policies import Policy, at_least, check_policy
from ctxlab.accounting.prompt import Block

type PerStep[T] = T | Sequence[T] | Mapping[int, T]

NEW_TOKENIZER_RATIO = 1.3  # Tokens from Opus 4.7 on, for each token of the models before it.
PAIRS: tuple[Lifetimes, ...] = (("5m", None), ("1h", None), ("1h", "5m"))  # The longer must come first.
MAX_STEPS = 1_000_000


def described(
    steps: int,
    model: str,
    *,
    base: int = 20_000,
    task: int = 0,
    output: PerStep[int] = 500,
    thinking: PerStep[int] = 0,
    result: PerStep[int] = 0,
    gap: PerStep[float] = 30.0,
    resend_output: bool = True,
    warm: bool = False,
) -> list[Turn]:
    """Describe an agent's session in a few numbers, for `run_session` to price.

        turns = described(40, "claude-sonnet-5-6", base=20_000, output=400, result=3_000)

    The agent makes `steps` requests. The first holds `base` tokens of tools and system prompt and a `task`
    message. At each step the model writes `thinking` and `output` tokens, a tool returns `result` tokens, and
    the next request starts `gap` seconds later. Each of those four is one number for every step, a list with
    one for each step, or `{step: number}`, counted from 1, with zero for the rest.

    `warm=True` finds the base already cached by earlier work. `resend_output=False` leaves the model's
    replies out of later prompts, as some textbook examples do; a real agent sends them again.
    """
    at_least(0, steps=steps, base=base, task=task)
    if steps > MAX_STEPS:
        raise ValueError(f"A described session has at most {MAX_STEPS:,} steps.")
    outputs, thoughts = _each_step("output", output, steps), _each_step("thinking", thinking, steps)
    results, gaps = _each_step("result", result, steps), _each_step("gap", gap, steps)
    turns, at = [], 0.0
    blocks = [block for block in (Block("system", "base", base), Block("text", "task", task)) if block.tokens]
    each_step = zip(thoughts, outputs, results, gaps, strict=True)
    for step, (thought, said, returned, wait) in enumerate(each_step, 1):
        turns.append(Turn(at, model, blocks, said + thought, None, warm and step == 1))
        at += wait
        blocks = []
        if thought and resend_output:
            blocks.append(Block("thinking", ("thinking", step), thought))
        if said and resend_output:
            blocks.append(Block("tool_use", ("call", step), said, None, "tool"))
        if returned:
            blocks.append(Block("tool_result", ("result", step), returned, None, "tool"))
    return turns


def _each_step[T: (int, float)](name: str, given: PerStep[T], steps: int) -> list[T]:
    if isinstance(given, Mapping):
        values = [given.get(step, 0) for step in range(1, steps + 1)]
    elif isinstance(given, Iterable) and not isinstance(given, str):
        values = list(given.tolist() if hasattr(given, "tolist") else given)  # numpy's integers overflow.
    else:
        values = [given] * steps
    if len(values) != steps:
        raise ValueError(f"`{name}` lists {len(values)} values for {steps} steps.")
    for value in set(values):
        at_least(0, **{name: value})
    return values


def on_model(turns: Iterable[Turn], model: str) -> list[Turn]:
    """The same session on another model, with token counts converted between tokenizer generations."""

    @cache
    def density(name: str) -> float:
        return 1.0 if models.model(name).tokenizer == "3.0" else NEW_TOKENIZER_RATIO

    def convert(turn: Turn) -> Turn:
        ratio = density(model) / density(turn.model)
        if ratio == 1:
            return turn._replace(model=model)
        if seen := turn.observed:
            seen = structs.replace(
                seen,
                context=round(seen.context * ratio),
                uncached=round(seen.uncached * ratio),
                read_at_most=seen.read_at_most and round(seen.read_at_most * ratio),
                read_at_least=round(seen.read_at_least * ratio),
            )
        blocks = [structs.replace(block, tokens=round(block.tokens * ratio)) for block in turn.blocks]
        return turn._replace(model=model, blocks=blocks, output=round(turn.output * ratio), observed=seen)

    return [convert(turn) for turn in turns]


def run_session(
    turns: Iterable[Turn], policy: Policy = KEEP_EVERYTHING, ttl: Caching = "5m", reread: float = 0.0
) -> list[Row]:
    """Price a session request by request, under a policy and Claude's caching rules. No model is called.

        rows = run_session(described(40, "claude-sonnet-5-6", result=3_000), Policy(compact=Compact(80_000)))
        pandas.DataFrame(rows)

    Each row has the `turn`, its time `at`, the `model`, the `context` in tokens, the tokens billed in each
    class (`input`, `cache_write_5m`, `cache_write_1h`, `cache_read`, `output`), the `usd`, any `edit` that
    the policy made, and whether the prompt `fits` the window.

    Cache breakpoints sit after the system prompt and on the last block. `ttl` is "5m", "1h", None for no
    caching, or "logged" for what each request of a log used. A pair gives each breakpoint its own, as in
    ("1h", "5m"), or ("5m", None) for the first alone. `reread` is the share of the tool output that the
    policy takes away which the agent fetches again, once, in the same turn.
    """
    return list(each_row(turns, policy, ttl, reread))


def each_row(turns: Iterable[Turn], policy: Policy, ttl: Caching, reread: float) -> Iterator[Row]:
    """The rows of `run_session` as they are priced, for a caller that may not need them all."""
    check_policy(policy)
    if ttl not in (*SECONDS, "logged", None, *PAIRS):
        raise ValueError(f'`ttl` is "5m", "1h", "logged", None, or one of {PAIRS}, not {ttl!r}.')
    if not 0 <= reread <= 1:
        raise ValueError(f"`reread` is a share from 0 to 1, not {reread!r}.")
    session = Session(policy, ttl, reread)
    return (session.request(number, turn) for number, turn in enumerate(turns, 1))


def total_usd(rows: Iterable[Row]) -> float:
    return sum(row.usd for row in rows)


def usd_in_traffic(
    turns: Sequence[Turn], per_day: float, policy: Policy = KEEP_EVERYTHING, ttl: Lifetimes = "5m"
) -> float:
    """The mean cost of one conversation, when `per_day` like it start at random times and share a cache.

    They share their tools and system prompt, which every request of any of them renews.
    """
    at_least(0, per_day=per_day)
    alone = total_usd(run_session(turns, policy, ttl))
    if ttl is None:
        return alone
    # One conversation keeps the prefix cached for this long. The chance that none is doing so is Poisson's.
    lifetime = SECONDS[ttl[0] if isinstance(ttl, tuple) else ttl]
    covered = lifetime + sum(min(b.at - a.at, lifetime) for a, b in pairwise(turns))
    cold = math.exp(-per_day / 86_400 * covered)
    warm = total_usd(run_session([turn._replace(warm=True) for turn in turns], policy, ttl))
    return cold * alone + (1 - cold) * warm


def starts_to_pay(rows: Sequence[Row], baseline: Sequence[Row]) -> int | None:
    """The turn from which the bill so far stays below the baseline's, or None if it does not end below."""
    saved, since = 0.0, None
    for row, plain in zip(rows, baseline, strict=True):
        saved += plain.usd - row.usd
        since = (since or row.turn) if saved > 0 else None
    return since
