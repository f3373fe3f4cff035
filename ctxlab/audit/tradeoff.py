"""What each policy would have cost on an agent's logs, and how many of its calls would have lost a value."""

import json
import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise

import pandas as pd

from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import Policy, check_policy
from ctxlab.audit.findings import CANNOT_TELL_APART, summaries
from ctxlab.audit.lost import LostCall, Tally
from ctxlab.audit.read import Logs, exchanges_by_thread, opened
from ctxlab.audit.replay import Replay
from ctxlab.audit.replayed import Outcome
from ctxlab.audit.report import evidence
from ctxlab.audit.threads import PROFILES, thread_of
from ctxlab.experiments.intervals import interval, margin

TURN_EDGES = (0, 10, 20, 30, 40, 50, 75, 100, 150, 200, 300, 500, 1_000, 2_000, 5_000, 10_000)
NO_FIGURE = dict.fromkeys(("lost_calls", "lost_share", "low", "high"), math.nan)
TRIMMED = "The agent already trims its history, and each policy comes on top of that."
NOTES = "No log shows what notes would hold. Only `low` credits them, with as much as a summary keeps."
ONE_REQUEST = "Each conversation has one request here. To replay one, log every request, not only the last."
NO_RESULTS = "The log shows no tool results, so a cap or clearing has nothing to act on."


def tradeoff(logs: Logs, policies: Mapping[str, Policy]) -> pd.DataFrame:
    """Replay an agent's logs under each policy: what it costs, and how many tool calls lose a value.

        rows = ctxlab.tradeoff("calls.jsonl", {"keep 3": Policy(clear=ClearToolResults(30_000, keep=3))})
        ctxlab.plot(rows)

    A call is lost if it copied an id, an amount, a date, an e-mail address, a file name or a name in code
    from its context, and under the policy that value would no longer be anywhere in the context. This is
    logged dependence, not accuracy: the agent would have had to fetch the value again, or guess. No model is
    called. `logs` is a log, a folder, several of those, or dicts of `timestamp`, `request` and `response`.

    There is one row for each policy, in order:

    usd, saved_usd: the logged work under the policy, and how much less that is than the logged bill.
    calls, lost_calls, lost_share: the tool calls, and those that are lost. `low` and `high` are the share's
        95% interval over sessions, widened by the range of what real summaries keep if the policy compacts.
    refetch_usd: what it would add to `usd` to fetch the lost tool results again.
    usd_low, usd_high: the 95% interval of `usd`, for other sessions like these with the same bill.
    note: what was assumed, or why a figure is missing. A log with too few values to trace never gives 0%.

    `ctxlab.losses` says what one policy loses, and how to lose less.
    """
    if not isinstance(policies, Mapping) or not policies:
        raise ValueError('Give the policies by name, such as {"cap": Policy(cap=CapOutput(2_000))}.')
    for policy in policies.values():
        check_policy(policy)
    replay, skipped = replay_of(logs)
    rows = pd.DataFrame([{"policy": name} | row_of(replay, each, skipped) for name, each in policies.items()])
    # For `plot`. As plain data, so that the rows can still be saved in any format.
    rows.attrs["by_turn"] = [
        {"policy": name} | row for name, policy in policies.items() for row in by_turn(replay, policy)
    ]
    return rows.astype({"lost_calls": "Int64"})


def published() -> pd.DataFrame:
    """The rows of `tradeoff` on 68 real coding sessions, with each policy's `family` and `size`.

    They are logged numbers, made by scripts/loss_curve.py. `attrs["credit"]` has their source.
    """
    shipped = json.loads((PROFILES / "tradeoff.json").read_bytes())
    rows = pd.DataFrame(shipped["rows"]).astype({"size": "Int64", "lost_calls": "Int64"})
    rows.attrs = {"by_turn": shipped["by_turn"], "credit": shipped["credit"]}
    return rows


def replay_of(logs: Logs, text: bool = False) -> tuple[Replay, int]:
    """Every thread of the logs, and how many lines or files could not be read."""
    with opened(logs) as bill:
        threads = [thread_of(exchanges, text) for exchanges in exchanges_by_thread(bill, "blocks")]
    if not threads:
        raise ValueError("These logs hold no answered request, so there is nothing to replay.")
    return Replay(threads, whole=True), len(bill.skipped)


def row_of(replay: Replay, policy: Policy, skipped: int) -> Json:
    outcomes = replay.under(policy)
    total, refetching = replay.total(outcomes), replay.total(replay.under(policy, refetch=True))
    priced = 1 if any(thread.priced for thread in replay.threads) else math.nan
    usd, spread = total.usd * priced, _usd_margin(replay, outcomes)
    share = _share(replay, policy, [call for call, _ in _calls(replay)], _lost(replay, outcomes))
    return {
        "usd": usd,
        "saved_usd": round(replay.logged_usd - usd, 9) + 0.0,  # Never a rounding error, or minus zero.
        "calls": replay.calls,
        **share,
        "refetch_usd": math.nan if replay.not_traced else refetching.usd - usd,
        "usd_low": max(usd - spread, 0.0),
        "usd_high": usd + spread,
        "peak_context": total.peak_context,
        "sessions": len({thread.session for thread in replay.threads}),
        "source": evidence(thread.simulated for thread in replay.threads),
        "model": " + ".join(sorted({r.model for thread in replay.threads for r in thread.requests})),
        "note": " ".join(_notes(replay, policy, outcomes, skipped)),
    }


def by_turn(replay: Replay, policy: Policy) -> list[Json]:
    """The lost share in each stretch of turns. A turn is a request, counted from 1 in its thread."""
    if replay.not_traced:
        return []
    calls = _calls(replay)
    turns = sorted(turn for _, turn in calls)
    # A last stretch of a few calls joins the one before it.
    crowded = turns[-max(len(turns) // 50, min(len(turns), 3))]
    edges = [edge for edge in (range(0, 30, 5) if turns[-1] <= 30 else TURN_EDGES) if edge < crowded]
    edges.append(turns[-1])
    made: dict[int, list[str]] = defaultdict(list)
    lost: dict[int, list[tuple[str, LostCall]]] = defaultdict(list)
    for session, turn in calls:
        made[bisect_left(edges, turn)].append(session)
    for session, call in _lost(replay, replay.under(policy)):
        lost[bisect_left(edges, call.request + 1)].append((session, call))
    return [
        {"first_turn": before + 1, "last_turn": end, "calls": len(made[stretch])}
        | _share(replay, policy, made[stretch], lost[stretch])
        for stretch, (before, end) in enumerate(pairwise(edges), 1)
        if made[stretch]
    ]


def _calls(replay: Replay) -> list[tuple[str, int]]:
    """The session and the turn of every call."""
    return [
        (thread.session, turn)
        for thread in replay.threads
        for turn, request in enumerate(thread.requests, 1)
        for _ in request.calls
    ]


def _lost(replay: Replay, outcomes: Sequence[Outcome]) -> list[tuple[str, LostCall]]:
    pairs = zip(replay.threads, outcomes, strict=True)
    return [(thread.session, call) for thread, outcome in pairs for call in outcome.lost]


def _share(
    replay: Replay, policy: Policy, calls: Sequence[str], lost: Sequence[tuple[str, LostCall]]
) -> Json:
    """Each call is given by its session. The calls of one session tend to be lost together."""
    if replay.not_traced:
        return NO_FIGURE
    sizes, own = Counter(calls), defaultdict(list)
    for session, call in lost:
        own[session].append(call)
    cases = (replay.retention.lost(Tally.of(own[session]), bool(policy.memory)) for session in sizes)
    best, middle, worst = zip(*cases, strict=True)
    count, asked = round(sum(middle)), list(sizes.values())
    share = count / len(calls)
    low, high = interval(best, asked)[0], interval(worst, asked)[1]
    if policy == Policy():  # It takes nothing away, in these sessions or in any others.
        high = 0.0
    return {"lost_calls": count, "lost_share": share, "low": min(low, share), "high": max(high, share)}


def _usd_margin(replay: Replay, outcomes: Sequence[Outcome]) -> float:
    """Half the interval of the policy's bill, from how its ratio to the logged one differs by session."""
    logged: dict[str, float] = defaultdict(float)
    replayed: dict[str, float] = defaultdict(float)
    for thread, outcome in zip(replay.threads, outcomes, strict=True):
        if thread.usd:
            logged[thread.session] += thread.usd
            replayed[thread.session] += outcome.usd
    if len(logged) < 2:
        return math.nan
    return replay.logged_usd * margin(list(replayed.values()), list(logged.values()))


def _notes(replay: Replay, policy: Policy, outcomes: Sequence[Outcome], skipped: int) -> Iterator[str]:
    total, requests = replay.total(outcomes), [r for thread in replay.threads for r in thread.requests]
    if replay.not_traced:
        yield replay.not_traced
        yield from [ONE_REQUEST] * (len(requests) == len(replay.threads))
    elif total.lost.summarised or policy.memory:
        yield from [summaries(asdict(replay.retention)), *[NOTES] * bool(policy.memory)]
    if any(r.removed and not r.compacted for t in replay.threads if not t.claude_code for r in t.requests):
        yield TRIMMED
    if replay.may_be_unrelated:
        yield CANNOT_TELL_APART
    if unpriced := sorted({request.model for request in requests if request.usd is None}):
        yield f"The dollars leave out {', '.join(unpriced)}: give a price with ctxlab.add_model."
    if policy != Policy() and outcomes == replay.under(Policy()):
        yield f"This policy changes nothing here: the context peaks at {total.peak_context:,} tokens."
        if (policy.cap or policy.clear) and not any(each.largest_results for each in replay.as_logged):
            yield NO_RESULTS
    if skipped:
        yield f"Lines or files skipped: {skipped:,}. `ctxlab audit` lists them."
