"""Which change to try first: fix the misses, then add each lever that pays and loses few calls."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.audit.causes import MOST_SEARCHED
from ctxlab.audit.findings import WORTHWHILE
from ctxlab.audit.levers import ACTIONS, API, BREAKPOINTS, CLAUDE_CODE, WARM_FIRST, Change
from ctxlab.audit.prefix import SEARCH_TOOL
from ctxlab.audit.replay import AS_LOGGED, REREAD, Replay, Scenario
from ctxlab.audit.threads import Thread
from ctxlab.audit.workers import Mapper

NEARLY_BEST = 0.9  # A further lever is worth its trouble only if it adds a tenth of the saving.
AS_GOOD = 0.99
# What is read again in the best, middle and worst case.
GUESSED, MEASURED = [f"{share:.0%}" for share in REREAD.values()], ["0%", "measured", "measured, worst case"]
CASE_KEYS = ("kind", "middle", "harsh")  # The best case, the middle and the worst, in the JSON.
# How advice weighs losses. Both are judgements, so a report also names the option that they rule out.
LOSS_WEIGHT = 5  # Losing 1% of the calls must save this many percent of the bill.
MOST_LOST = 0.05  # Of the calls, whatever it saves.
LARGER_KEEPS = (10, 30)
FEWEST_TO_DROP = 200  # Requests. A tool that is not called in fewer may just not have been needed yet.
MOST_REPLAYED = 30_000  # Requests. Beyond this, a sample of the threads stands for them all.
_MIDDLE: list[Scenario] = ["middle"]


def advise(threads: Sequence[Thread], tried: Change | None = None, mapper: Mapper = map) -> Json:
    """The `prefix` of a report, and its `replay`: every option with its saving, and the one to try first."""
    every = -(-sum(len(thread.requests) for thread in threads) // MOST_REPLAYED) or 1
    replay = Replay(threads, every=every, mapper=mapper)
    if tried:
        tried.check(replay.claude_code)
    fixes = list(_fixes(replay))
    fixed = max([AS_LOGGED, *fixes], key=lambda change: round(replay.saved(change), 6))
    levers = CLAUDE_CODE if replay.claude_code else API
    settings = {lever: _settings(lever, values) for lever, values in levers.items()}
    triggers = [fixed.plus(change) for change in settings["compact"]]
    other_models = [fixed.plus(change) for change in _other_models(replay)]
    tried_first = [fixed.plus(change) for changes in settings.values() for change in changes]
    replay.prepare([*product(tried_first, _MIDDLE), *product(triggers + other_models, REREAD)])
    best = [each for changes in settings.values() for each in _best(replay, fixed, changes)]
    singles = sorted(best, key=lambda change: -_worth(replay, fixed.plus(change)))
    steps = [fixed]
    for change in singles:
        if _is_sound(replay, fixed, change) and _is_sound(replay, steps[-1], change):
            steps.append(steps[-1].plus(change))
    enough = NEARLY_BEST * _worth(replay, steps[-1])
    pick = next(step for step in steps if _worth(replay, step) >= enough)
    changes = [*fixes, *steps, *map(fixed.plus, singles), *other_models]
    replay.prepare(product(changes, REREAD))
    options = {change: option(replay, change) for change in changes if _differs(replay, change, AS_LOGGED)}
    found = {
        **replay.check(),
        "agent": "Claude Code" if replay.claude_code else "API",
        "models": sorted({request.model for thread in replay.threads for request in thread.requests}),
        "unpriced_threads": sorted(thread.name for thread in threads if not thread.priced),
        "may_be_unrelated": replay.may_be_unrelated,
        "threads_left_out": len(threads) - len(replay.threads),
        "peak_context": replay.unchanged.peak_context,
        "compactions": replay.unchanged.compactions,
        "calibration": {
            "source": replay.calibration.source,
            "compactions": replay.calibration.compactions,
            "headroom": replay.calibration.headroom * replay.claude_code,
            **{case: each._asdict() for case, each in zip(CASE_KEYS, replay.calibration.cases, strict=True)},
        },
        "losses": {
            "calls": replay.calls,
            "traced_calls": replay.traced_calls,
            "not_traced_because": replay.not_traced or None,
            "loss_weight": LOSS_WEIGHT,
            "most_lost_share": MOST_LOST,
            "summaries": asdict(replay.retention),
        },
        "recommended": options.get(pick),
        "options": sorted(options.values(), key=lambda each: -each["saved_usd"]),
        "by_trigger": {
            str(change.compact): option(replay, change)
            for change in triggers
            if _differs(replay, change, fixed)
        },
        "tried": tried and option(replay, fixed.plus(tried), check_each=True),
    }
    return {"prefix": replay.prefix.rows(), "replay": found}


def _fixes(replay: Replay) -> Iterator[Change]:
    """Each thing to keep the same, all of them, and all of them with the breakpoints moved as well."""
    requests = [request for thread in replay.threads for request in thread.requests]
    needed = dict.fromkeys(request.cause.fix for request in requests if request.cause)
    names = tuple(dict.fromkeys(name for fix in needed for name in fix))
    changes = [_warmed(replay, Change(fixes=fixes)) for fixes in (*needed, names) if fixes]
    if any(request.moved_usage for request in requests):
        # Where the breakpoints need only last longer, that is the simpler thing to say, and can be pasted.
        moved = _warmed(replay, Change(fixes=(*names, BREAKPOINTS)))
        longer = _warmed(replay, Change(fixes=names, ttl="1h"))
        changes.append(longer if replay.saved(longer) >= AS_GOOD * replay.saved(moved) else moved)
    yield from (change for change in changes if replay.saved(change) >= WORTHWHILE)


def _warmed(replay: Replay, change: Change) -> Change:
    """A fix does little for requests that are sent together, unless one of them goes first."""
    if WARM_FIRST in change.fixes or not any(r.early for each in replay.threads for r in each.requests):
        return change
    warmed = replace(change, fixes=(*change.fixes, WARM_FIRST))
    return warmed if replay.saved(change) < NEARLY_BEST * replay.saved(warmed) else change


def _differs(replay: Replay, one: Change, other: Change) -> bool:
    return replay.outcome(one) != replay.outcome(other)


def _pays(replay: Replay, before: Change, added: Change) -> bool:
    """In every case. The hook never raises the bill: at worst, the agent reads the whole saved log."""
    cases: list[Scenario] = _MIDDLE if added.hook else ["middle", "worst", "best"]
    return all(replay.saved(before.plus(added), c) - replay.saved(before, c) >= WORTHWHILE for c in cases)


def _lost_share(replay: Replay, change: Change) -> float:
    lost = replay.lost(change)
    return lost[1] / replay.calls if lost else 0.0


def _worth(replay: Replay, change: Change) -> float:
    return replay.saved(change) - LOSS_WEIGHT * _lost_share(replay, change) * replay.logged_usd


def _is_sound(replay: Replay, before: Change, added: Change) -> bool:
    # Deferring loses no tool, so it is what an API user is advised to do.
    if added.drop_unused and (not replay.claude_code or replay.prefix.requests < FEWEST_TO_DROP):
        return False
    after = before.plus(added)
    is_worth_it = _worth(replay, after) - _worth(replay, before) >= WORTHWHILE
    return is_worth_it and _lost_share(replay, after) <= MOST_LOST and _pays(replay, before, added)


def _settings(lever: str, values: Sequence[Any]) -> list[Change]:
    if lever == "clear":
        return [Change(clear=size, clear_at_least=size // part) for size in values for part in (10, 4, 2)]
    return [Change(**{lever: value}) for value in values]


def _best(replay: Replay, fixed: Change, changes: list[Change]) -> list[Change]:
    """Of a lever's settings that pay: the one that saves most, and the one worth most once its losses count.

    If none pays, the best of those that change anything.
    """
    lossy = [each for each in changes if each.clear and _lost_share(replay, fixed.plus(each))]
    changes = changes + [replace(each, keep=keep) for each in lossy for keep in LARGER_KEEPS]
    replay.prepare(product(map(fixed.plus, changes), _MIDDLE))
    effective = [each for each in changes if _differs(replay, fixed.plus(each), fixed)]
    effective.sort(key=lambda each: -replay.saved(fixed.plus(each)))
    paying = next(([each] for each in effective if _pays(replay, fixed, each)), effective[:1])
    effective.sort(key=lambda each: -_worth(replay, fixed.plus(each)))
    sound = next(([each] for each in effective if _is_sound(replay, fixed, each)), [])
    return list(dict.fromkeys(paying + sound))


def _other_models(replay: Replay) -> Iterator[Change]:
    used = {models.model(name) for each in replay.as_logged for name in each.models}
    for other in models.models():
        if other.status == "current" and used - {other} and all(each.is_claude for each in used):
            yield Change(model=other.id)
            if any(thread.subagent for thread in replay.threads):
                yield Change(subagent_model=other.id)


def option(replay: Replay, change: Change, check_each: bool = False) -> Json:
    """What a change saves and loses, and how to make it. `check_each` leaves out settings with no effect."""
    saved, middle = [replay.saved(change, case) for case in REREAD], replay.outcome(change)
    lost = replay.lost(change)
    needed = _without_idle_settings(replay, change) if check_each else change
    pasted = needed if _server_compacts(replay, needed) else replace(needed, compact=None)
    return {
        "levers": change.levers(),
        "model": change.model or change.subagent_model,
        "saved_usd": replay.saved(change),
        "saved_usd_range": [min(saved), max(saved)],
        "saved_usd_by_reread": dict(zip(GUESSED if replay.not_traced else MEASURED, saved, strict=True)),
        "lost_calls": lost and round(lost[1]),
        "lost_calls_range": lost and [round(lost[0]), round(lost[2])],
        "lost_share": lost and round(lost[1]) / replay.calls,
        "peak_context": middle.peak_context,
        # A log that is itself over the usual window was made with a longer one.
        "fits_window": middle.fits or not (change.model or replay.unchanged.fits),
        "compactions": middle.compactions,
        "parameters": {} if replay.claude_code else pasted.parameters(),
        "settings": needed.settings(replay.prefix.settings()) if replay.claude_code else {},
        "by_hand": list(_by_hand(replay, needed)),
    }


def _without_idle_settings(replay: Replay, change: Change) -> Change:
    for name in change.stated():
        without = replace(change, **{name: getattr(AS_LOGGED, name)})
        change = change if _differs(replay, change, without) else without
    return change


def _server_compacts(replay: Replay, change: Change) -> bool:
    if replay.claude_code or not change.compact:
        return True
    latest = next(r.model for r in reversed(replay.threads[0].requests) if r.usd is not None)
    return bool(models.model(change.model or latest).compaction)


def _by_hand(replay: Replay, change: Change) -> Iterator[str]:
    """The parts of a change that have nothing to paste."""
    if kept := [name for name in change.fixes if name not in ACTIONS]:
        words = f"send {' and '.join(kept)} unchanged"
        if any(r.cause and r.cause.own for each in replay.threads for r in each.requests):
            words += (
                ", put the text that varies in one more block at the very end, with the last cache "
                "breakpoint on the block before it, and leave that text out of the history"
            )
        elif any(name.startswith(("system", "earlier")) for name in kept):
            words += ", and put whatever varies in the newest user message"
        yield words
    if WARM_FIRST in change.fixes:
        yield "send one request, and hold the rest until its response has begun"
    if BREAKPOINTS in change.fixes:
        breakpoints = max(
            thread.better_breakpoints for thread in replay.threads
        )  # Those with requests share one.
        places = " and ".join(f"{place} ({ttl})" for place, ttl in breakpoints)
        is_sample = sum(len(thread.requests) for thread in replay.threads) > MOST_SEARCHED
        words = f"put cache_control on {places}, and nowhere else" if places else "remove cache_control"
        yield words + f" (which is priced on the first {MOST_SEARCHED} requests only)" * is_sample
    if change.ttl and not replay.claude_code:
        # The API refuses a one-hour breakpoint after a five-minute one.
        if BREAKPOINTS in change.fixes or any(
            r.usage.cached for each in replay.threads for r in each.requests
        ):
            yield f'put "ttl": "{change.ttl}" in every cache_control that you already send'
        if any(thread.is_guess for thread in replay.threads):
            yield "check that each prompt begins with an earlier one, which token counts alone cannot show"
    if (change.drop_unused or change.defer_unused) and not replay.claude_code:
        names = ", ".join(name for _, name in replay.prefix.unused)
        yield (
            f"remove these from your tools: {names}"
            if change.drop_unused
            else f"add the tool {json.dumps(SEARCH_TOOL)} if you have no search tool, and put "
            f'"defer_loading": true, and no cache_control, on these: {names}'
        )
    if change.cap:
        yield "apply the cap in your tools"
    if rule := change.truncation():
        yield f"send ctxlab.agent.edits.edit(messages, Policy(truncate={rule})) in place of your messages"
    if not _server_compacts(replay, change):
        yield "compact in your own code, since this model's server cannot"
