"""The cheapest policy for the reader's own session, and its code."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from ctxlab.accounting import models
from ctxlab.accounting.billing import Row, Turn
from ctxlab.accounting.policies import MIN_COMPACTION_TRIGGER, ClearToolResults, Compact, Policy, Truncate
from ctxlab.accounting.prompt import TTL
from ctxlab.accounting.session import each_row, total_usd
from ctxlab.course.clearing.figures import KEEP
from ctxlab.views.results import Shown, code, say, table
from ctxlab.views.text import dollars

# From the mildest loss to the worst. Accepting one accepts those before it.
LOSSES = {"old tool results": "clear", "what a summary omits": "compact", "the oldest turns": "truncate"}
ROOMS = (20_000, 40_000, 80_000, 160_000)  # How far past its prefix a session may grow before an edit.
_CACHES: dict[TTL | None, str] = {"5m": "the 5m cache", "1h": "the 1h cache", None: "no cache"}
_INSTRUCTIONS = """\
# This replaces the default prompt. Change the last line to name what your agent needs later.
INSTRUCTIONS = (
    "Summarise the conversation for someone who must continue the work without seeing it: "
    "the task, the progress and what comes next. "
    "Give exactly: each rule that the user set, each decision, and every id, path and amount."
)"""
_TRUNCATE = """\
from ctxlab import Policy, Truncate
from ctxlab.agent.edits import counted_tokens, edit

# This trigger counts the messages alone, without your prefix of {prefix:,} tokens.
policy = Policy(truncate=Truncate({trigger:_}, keep_tokens={keep_tokens:_}))"""


class Choice(NamedTuple):
    name: str
    policy: Policy
    usd: float
    edits: int
    largest: int
    fits: bool
    turns: int  # Priced. A session stops where it overflows the window.


def choices(
    turns: Sequence[Turn], may_lose: str, ttl: TTL | None, read_again: float, summary_tokens: int
) -> list[Choice]:
    """Each acceptable kind of policy at its best trigger, with the cheapest that fits the window first."""
    kinds = [KEEP, *LOSSES.values()][: list(LOSSES).index(may_lose) + 2]
    if "compact" in kinds and not models.model(turns[0].model).compaction:
        kinds.remove("compact")

    def best_of(kind: str) -> Choice:
        tried: list[Choice] = []
        # A late trigger tends to win a long session, so trying it first cuts the others short.
        for policy in reversed([*_candidates(kind, _prefix(turns), summary_tokens)]):
            to_beat = min((each.usd for each in tried if each.fits and each.edits), default=math.inf)
            if rows := _within(to_beat, each_row(turns, policy, ttl, read_again)):
                edits, largest = sum(bool(row.edit) for row in rows), max(row.context for row in rows)
                tried.insert(
                    0, Choice(kind, policy, total_usd(rows), edits, largest, rows[-1].fits, len(rows))
                )
        # A trigger that is never reached only repeats the bill for keeping everything.
        return min(tried, key=lambda choice: (-choice.turns, not choice.fits, not choice.edits, choice.usd))

    return sorted(map(best_of, kinds), key=lambda choice: (not choice.fits, -choice.turns, choice.usd))


def _within(limit: float, rows: Iterable[Row]) -> list[Row]:
    """The rows up to one that overflows the window, or none once their bill passes `limit`.

    A session that has lost need not be finished.
    """
    kept, spent = [], 0.0
    for row in rows:
        spent += row.usd
        if spent > limit:
            return []
        kept.append(row)
        if not row.fits:
            break
    return kept


def _prefix(turns: Sequence[Turn]) -> int:
    return sum(block.tokens for block in turns[0].blocks if block.kind == "system")


def _candidates(kind: str, prefix: int, summary_tokens: int) -> Iterator[Policy]:
    if kind == KEEP:
        yield Policy()
    for room in ROOMS:
        trigger = prefix + room
        if kind == "clear":
            yield Policy(clear=ClearToolResults(trigger, clear_at_least=room))
        elif kind == "compact":
            yield Policy(compact=Compact(max(trigger, MIN_COMPACTION_TRIGGER), summary_tokens=summary_tokens))
        elif kind == "truncate":
            yield Policy(truncate=Truncate(trigger, keep_tokens=room // 2))


def advice(
    turns: Sequence[Turn], ttl: TTL | None, may_lose: str, read_again: float, summary_tokens: int
) -> tuple[Shown, ...]:
    """The winner in a sentence, all the choices in a table, and the winner's code."""
    ranked = choices(turns, may_lose, ttl, read_again, summary_tokens)
    facts, best = models.model(turns[0].model), ranked[0]
    if not best.fits:
        raise ValueError(
            f"No policy tried keeps this session within the {facts.window:,} tokens of {facts.id}. "
            "Shorten the results or the prefix, or accept a greater loss."
        )
    keeping = next(choice for choice in ranked if choice.name == KEEP)
    if best is keeping:
        verdict = "**Keep everything**, for {usd:$} a session. No edit tried pays for itself."
    elif keeping.fits:
        verdict = (
            "**{name}**, for {usd:$} a session: {saved:.0%} less than the {kept:$} of keeping everything."
        )
    else:
        verdict = "**{name}**, for {usd:$} a session. Keeping everything would overflow the window."
    if best is not keeping and keeping.fits and best.usd > 0.95 * keeping.usd:
        verdict += " So small a saving is hardly worth what it loses."
    if not facts.compaction:
        verdict += " This model has no compaction on the server."
    cheaper = {
        name: total_usd(rows)
        for other, name in _CACHES.items()
        if other != ttl
        and (rows := _within(0.95 * best.usd, each_row(turns, best.policy, other, read_again)))
    }
    cache = min(cheaper, key=cheaper.__getitem__, default="")
    if cache:
        verdict += " But change the cache first: **with {cache} it costs {other:$}**."
    sentence = say(
        f"Cheapest: {verdict}",
        name=_setting(best),
        usd=best.usd,
        kept=keeping.usd,
        cache=cache,
        other=cheaper.get(cache),
        saved=1 - best.usd / keeping.usd,
    )
    compared = pd.DataFrame(
        {
            "policy": _setting(choice),
            "edits": choice.edits,
            "largest prompt": choice.largest,
            "bill (simulated)": dollars(choice.usd) if choice.fits else f"overflows at turn {choice.turns}",
        }
        for choice in ranked
    )
    return sentence, table(compared), code(_paste(best.policy, _prefix(turns), ttl))


def _setting(choice: Choice) -> str:
    if clear := choice.policy.clear:
        return f"clear past {clear.trigger:,} tokens, at least {clear.clear_at_least:,} at a time"
    rule = choice.policy.compact or choice.policy.truncate
    return f"{choice.name} past {rule.trigger:,} tokens" if rule else choice.name


def _paste(policy: Policy, prefix: int, ttl: TTL | None) -> str:
    """One request of the reader's loop, which has `client`, `request`, `system` and `messages`."""
    setup, arguments = [], {"system": "system", "messages": "messages"}
    if rule := policy.truncate:
        setup.append(
            _TRUNCATE.format(prefix=prefix, trigger=rule.trigger - prefix, keep_tokens=rule.keep_tokens)
        )
        arguments["messages"] = 'edit(messages, policy, counted_tokens(request["model"]))'
    if ttl:
        setup.append(f'cache = {{"type": "ephemeral", "ttl": "{ttl}"}}')
        arguments["system"] = '[{"type": "text", "text": system, "cache_control": cache}]'
        arguments["cache_control"] = "cache"
    if parameters := policy.parameters():
        fields = {
            name: json.dumps(value) for name, value in parameters["context_management"]["edits"][0].items()
        }
        if policy.compact:
            setup.insert(0, _INSTRUCTIONS)
            fields["instructions"] = "INSTRUCTIONS"
        edit = "".join(f'        "{name}": {value},\n' for name, value in fields.items())
        arguments["betas"] = json.dumps(parameters["betas"])
        arguments["context_management"] = f'{{"edits": [{{\n{edit}    }}]}}'
    call = ["reply = client.beta.messages.create(", "    **request,  # Your model, max_tokens and tools."]
    call += [f"    {name}={value}," for name, value in arguments.items()]
    return "\n".join([*setup, *call, ")", 'messages.append({"role": "assistant", "content": reply.content})'])
