"""Lesson 07: what clearing and compaction cost. What they forget is in forgetting.py."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting import models
from ctxlab.accounting.policies import MIN_COMPACTION_TRIGGER, ClearToolResults, Compact, Policy, Truncate
from ctxlab.accounting.prompt import TTL
from ctxlab.accounting.session import Row, Turn, described, each_row, run_session, starts_to_pay, total_usd
from ctxlab.accounting.usage import rates, split_by_class
from ctxlab.course.clearing.forgetting import (
    KEEP,
    about,
    claude_figure,
    present_but_missed,
    quote,
    scorecard,
    split_at_trigger,
    stale_notes,
    what_is_answered,
    what_is_left,
    what_was_written,
)
from ctxlab.course.evidence import key_in
from ctxlab.course.exercise import CLAUDE, Exercise, usd
from ctxlab.views import style
from ctxlab.views.results import Shown, code, say, table
from ctxlab.views.text import dollars

__all__ = [
    "about", "claude_figure", "key_in", "present_but_missed", "quote", "scorecard", "split_at_trigger",
    "stale_notes", "what_is_answered", "what_is_left", "what_was_written",
]  # fmt: skip

type Sessions = Mapping[str, Sequence[Row]]

# From the mildest loss to the worst. Accepting one accepts those before it.
LOSSES = {"old tool results": "clear", "what a summary omits": "compact", "the oldest turns": "truncate"}
ROOMS = (20_000, 40_000, 80_000, 160_000)  # How far past its prefix a session may grow before an edit.
_CACHES: dict[TTL | None, str] = {"5m": "the 5m cache", "1h": "the 1h cache", None: "no cache"}
_CLASSES = {
    "cache_read": "cache reads",
    "cache_write_5m": "cache writes",
    "output": "output",
    "input": "uncached",
}


def bills_figure(sessions: Sessions) -> Figure:
    """A row for each policy: its largest prompt, and its bill by class of token."""
    names = sorted(sessions, key=lambda name: total_usd(sessions[name]))
    made, (size, bill) = style.figure(2, size=(9, 4.2), sharey=True, width_ratios=[1, 2.2])
    largest = [max(row.context for row in sessions[name]) for name in names]
    bars = size.barh(names, largest, color=style.GREY, height=0.6)
    size.bar_label(bars, [f"{tokens / 1_000:,.0f}k" for tokens in largest], padding=3)

    by_class = pd.DataFrame([_usd_by_class(sessions[name]) for name in names])
    starts = by_class.cumsum(axis=1) - by_class
    for field in by_class.columns[by_class.any()]:
        look = {"color": style.USAGE_COLOURS[field], "label": _CLASSES[field], "height": 0.6}
        bars = bill.barh(names, by_class[field], left=starts[field], **look)
    totals, baseline = [total_usd(sessions[name]) for name in names], total_usd(sessions[KEEP])
    bill.bar_label(bars, [dollars(total) for total in totals], padding=3, parse_math=False)
    made.legend(frameon=False, loc="center right", bbox_to_anchor=(1, 0.7))

    size.set(xlabel="Largest prompt, tokens", xlim=(0, 1.3 * max(largest)), ylim=(len(names) - 0.5, -0.5))
    bill.set(xlabel="Bill for the session", xlim=(0, 1.15 * max(totals)))
    style.in_tokens(size.xaxis)
    style.in_dollars(bill.xaxis)
    for ax in made.axes:
        ax.grid(axis="y", visible=False)
    title = f'"{names[0].capitalize()}" costs least'
    if totals[-1] > baseline:
        title += f', and "{names[-1]}" {totals[-1] / baseline - 1:.0%} more than keeping everything'
    return style.finish(made, title, _caption(sessions))


def _usd_by_class(rows: Sequence[Row]) -> dict[str, float]:
    parts = [split_by_class(row.usd, row.usage, rates(row.model, row.context)) for row in rows]
    return {kind: sum(part[kind] for part in parts) for kind in _CLASSES}


def _caption(sessions: Sessions) -> str:
    rows = next(iter(sessions.values()))
    caption = f"Simulated: {rows[0].model}, {len(rows)} turns, 5-minute cache"
    if all(row.fits for session in sessions.values() for row in session):
        return caption
    return f"{caption}. A prompt longer than the model's window is priced here, but the API would refuse it"


def edits_figure(sessions: Sessions, names: Sequence[str]) -> Figure:
    """A panel for each named policy: its prompt by turn, with a tick for each edit."""
    made, _ = style.figure(len(names), size=(9, 3.2), sharey=True)
    counts = {}
    for ax, name in zip(made.axes, names, strict=True):
        rows = sessions[name]
        edits = [row.turn for row in rows if row.edit]
        ax.plot([row.turn for row in rows], [row.context for row in rows], color=style.BLUE)
        ax.vlines(edits, 0, 0.07, color=style.ORANGE, linewidth=1, transform=ax.get_xaxis_transform())
        ax.set_xlabel("Turn")
        style.heading(ax, f"{name}: {len(edits)} edits")
        counts[name] = len(edits)
    made.axes[0].set(ylabel="Prompt, tokens", ylim=(0, None))
    style.in_tokens(made.axes[0].yaxis)
    caption = f"{_caption({name: sessions[name] for name in names})}. Each orange tick is an edit"
    most = max(counts, key=counts.__getitem__)
    title = f'"{most.capitalize()}" rewrites the cache on {counts[most]} of {len(rows)} turns'
    return style.finish(made, title, caption)


def threshold_figure(bills: Mapping[int, float], keeping: Sequence[Row]) -> Figure:
    """The bill of one session at each `clear_at_least`."""
    made, ax = style.figure(size=(8.5, 3.4))
    baseline, best = total_usd(keeping), min(bills, key=bills.__getitem__)
    ax.plot(list(bills), list(bills.values()), **style.line_style(1) | {"linestyle": "-"})
    ax.axhline(baseline, color=style.GREY)
    ax.annotate(KEEP, (max(bills), baseline), ha="right", va="bottom", color=style.GREY)
    title = "Clearing saves nothing at any of these settings"
    if paying := [tokens for tokens, bill in bills.items() if bill < baseline]:
        ax.plot(best, bills[best], "o", color=style.BLACK, fillstyle="none", markersize=11)
        ax.text(best, 0.88 * bills[best], dollars(bills[best]), ha="center", va="top", parse_math=False)
        title = f"Of these minimums, {paying[0]:,} is the first to pay, and {best:,} the cheapest"
    ax.set(xlabel="clear_at_least, tokens", ylabel="Bill for the session")
    ax.set_ylim(0, 1.12 * max(baseline, *bills.values()))
    style.in_tokens(ax.xaxis)
    style.in_dollars(ax.yaxis)
    return style.finish(made, title, _caption({KEEP: keeping}))


def pays_from(turns: Sequence[Turn], policies: Mapping[str, Policy], read_again: Sequence[float]) -> Shown:
    """The turn from which each policy stays cheaper than keeping everything."""
    keeping = run_session(turns)
    columns = {
        f"{share:.0%} read again": {
            name: starts_to_pay(run_session(turns, policy, reread=share), keeping) or f"not by {len(turns)}"
            for name, policy in policies.items()
            if name != KEEP
        }
        for share in read_again
    }
    return table(pd.DataFrame(columns).rename_axis("pays from turn (simulated)"))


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
    lines, arguments = [], policy.parameters()
    messages = "messages"
    if rule := policy.truncate:
        lines += [
            "from ctxlab import Policy, Truncate",
            "from ctxlab.agent.edits import edit\n",
            f"# This trigger counts the messages alone, without your prefix of {prefix:,} tokens.",
            f"rule = Truncate({rule.trigger - prefix:_}, keep_tokens={rule.keep_tokens:_})",
        ]
        messages = "edit(messages, Policy(truncate=rule))"
    if ttl:
        arguments["cache_control"] = {"type": "ephemeral", "ttl": ttl}
        lines.append(
            "# Put the same cache_control on your last system block, so that it outlasts every edit."
        )
    lines += [
        "reply = client.beta.messages.create(",
        "    **request,  # Your model, max_tokens, system and tools.",
        f"    messages={messages},",
    ]
    if edits := arguments.pop("context_management", None):
        lines += ['    context_management={"edits": [{']
        lines += [f'        "{name}": {json.dumps(value)},' for name, value in edits["edits"][0].items()]
        lines += ["    }]},"]
    lines += [f"    {name}={json.dumps(value)}," for name, value in arguments.items()]
    lines += [")", 'messages.append({"role": "assistant", "content": reply.content})']
    return "\n".join(lines)


def _payback(write: str, but_read: bool = True) -> float:
    return (usd(**{write: 60_000}) - but_read * usd(cache_read=60_000)) / usd(cache_read=20_000)


def _compacting(reread: float) -> float:
    turns = described(150, CLAUDE, base=20_000, output=400, result=4_000)
    return total_usd(run_session(turns, Policy(compact=Compact(70_000)), reread=reread))


payback = Exercise(
    expected=lambda: _payback("cache_write_1h"),
    hint="Divide the extra cost of rewriting 60,000 tokens by the price of reading 20,000 from the cache.",
    working="60,000 × ($4.00 − $0.10) ÷ (20,000 × $0.10). A longer TTL makes every edit dearer.",
    misses=lambda: {
        _payback("cache_write_5m"): "That is the 5-minute write price. A 1-hour write costs twice the input.",
        _payback("cache_write_1h", but_read=False): (
            "Without the edit those 60,000 tokens would still have been read, so subtract the read price."
        ),
    },
)

compaction_bill = Exercise(
    expected=lambda: usd(input=180_000 + 23_000, output=3_500 + 1_000),
    hint="Add up the two iterations, then price input and output separately.",
    working="203,000 tokens in at $2 a million, and 4,500 out at $10. The iterations replace the top level.",
    misses=lambda: {
        usd(input=23_000, output=1_000): "The top level leaves out the pass for the summary.",
        usd(input=226_000, output=5_500): "The top level repeats the message. Count it once.",
    },
)

reading_again = Exercise(
    expected=lambda: _compacting(0.5),
    hint="Pass reread=0.5 to ctxlab.run_session, and add up the usd of its rows.",
    working="What is fetched again is written to the cache again, and brings the next compaction sooner.",
    misses=lambda: {_compacting(0): "That is an agent that never misses anything. Pass reread=0.5."},
)
