"""What a report found and what it advises, in sentences. The terminal, the page and the lesson share them."""

import json
from collections.abc import Iterator
from pprint import pformat

from ctxlab.accounting.content import Json
from ctxlab.views.text import dollars

CLASSES = {
    "cache_read": "reading from the cache",
    "cache_write_5m": "writing to the cache",
    "cache_write_1h": "writing to the cache",
    "input": "uncached input",
    "output": "output",
    "advisor": "the advisor",
    "fees": "search fees",
}
# For each part of a change between periods: its name when it raised the bill, and when it lowered it.
CHANGES = {
    "more_requests": ("more requests", "fewer requests"),
    "longer_contexts": ("longer contexts", "shorter contexts"),
    "more_misses": ("more misses", "fewer misses"),
    "more_output": ("more output", "less output"),
    "dearer_models": ("more expensive models", "cheaper models"),
}
NOTABLE = 0.02  # Of the bill.
NOTHING_TO_TRY = "On the same model, none of the settings that were replayed is sure to save money."
CANNOT_TELL_APART = (
    "No cache or context policy is priced for requests whose conversations cannot be told apart: the log "
    "holds only their token counts. Add the `request` to each line, or a `session` for each conversation "
    "(`gen_ai.conversation.id` in OpenTelemetry). Until then, their threads and their fixed prefix are "
    "guesses."
)
WORTHWHILE = 0.005  # Dollars. Less is printed as nothing.
HOOK, DROP_UNUSED = "the test-output hook", "drop what is never called"
WINDOW_VARIABLE = "CLAUDE_CODE_AUTO_COMPACT_WINDOW"
SURE_WINDOW = 200_000  # Some versions of Claude Code are reported never to compact with a smaller window.


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def by_class(usd_by_class: dict[str, float]) -> dict[str, float]:
    """Dollars under the names in `CLASSES`, the largest first."""
    named = dict.fromkeys(CLASSES.values(), 0.0)
    for kind, usd in usd_by_class.items():
        named[CLASSES[kind]] += usd
    return dict(sorted(named.items(), key=lambda item: -item[1]))


def largest_part(report: Json) -> str:
    paid = by_class(report["usd_by_class"])
    (kind, usd), (part, part_usd) = next(iter(paid.items())), next(iter(report["input_usd_by_part"].items()))
    return (
        f"The largest part of the bill is {kind}: {dollars(usd)}, or {usd / sum(paid.values()):.0%}. The "
        f"most expensive part of the input is the {part}: {dollars(part_usd)}."
    )


def causes(report: Json) -> Iterator[str]:
    """Why the bill is what it is. Misses come first when they are a large part of it."""
    if not (total := sum(report["usd_by_class"].values())):
        return
    largest = largest_part(report)
    missed = list(misses(report["misses"], total))
    if not report["misses"]["count"] and not report["total"]["cache_read"]:
        is_written = report["total"]["cache_write_5m"] or report["total"]["cache_write_1h"]
        missed = ["The cache was written and never read." if is_written else "No request used the cache."]
    yield from [*missed, largest] if report["misses"]["usd"] > total / 4 else [largest, *missed]
    if (advisors := report["advisors"])["calls"]:
        calls = counted(advisors["calls"], "call")
        yield f"The advisor ({', '.join(advisors['models'])}) cost {dollars(advisors['usd'])} in {calls}."
    if (subagents := report["subagents"])["requests"]:
        yield f"Subagents cost {dollars(subagents['usd'])}, or {subagents['share']:.0%} of the bill."
    if report["test_output_usd"] > NOTABLE * total:
        yield f"The output of test runs cost {dollars(report['test_output_usd'])}."
    unused = [row for row in report["prefix"] if row["calls"] == 0]
    if (usd := sum(row["usd"] for row in unused)) > NOTABLE * total:
        yield (
            f"Tools, servers, Skills and agents that were never called cost {dollars(usd)}, or "
            f"{usd / total:.0%} of the bill. The most expensive is {unused[0]['name']}."
        )
    if report["change"]:
        yield " ".join(_between_periods(report["change"], report["by_day"]))


def _between_periods(change: Json, days: Json) -> Iterator[str]:
    before, after = change["before"], change["after"]
    yield (
        f"The bill went from {dollars(before['usd'])} in the {counted(before['days'], 'day')} from "
        f"{before['from']} to {dollars(after['usd'])} in the {counted(after['days'], 'day')} from "
        f"{change['split']}."
    )
    moves = [row["usd"] for row in change["by_project"].values()]
    if len(moves) > 1 and abs(moves[0]) >= 0.005:
        large = [each for each in change["by_project"].items() if abs(each[1]["usd"]) > abs(moves[0]) / 4]
        yield f"By project: {'; '.join(_project_change(*each) for each in large[:3])}."
    # Where projects rose and fell by far more than the total did, its parts say nothing about either.
    if abs(change["usd"]) >= max(0.005, sum(map(abs, moves)) / 2):
        cause, usd = max(change["usd_by_cause"].items(), key=lambda each: each[1] * change["usd"])
        yield f"The largest part of the change is {CHANGES[cause][usd < 0]}: {dollars(usd)}."
    if before["days"] != after["days"]:
        was, now = (dollars(each["usd"] / each["days"]) for each in (before, after))
        yield f"The periods differ in length: a day cost {was}, and then {now}."
    for day, row in days.items():
        if before["to"] < day < change["split"] and row["usd"]:
            yield f"The day in the middle, {day}, cost {dollars(row['usd'])} and is in neither."


def _project_change(name: str, row: Json) -> str:
    if not row["before"]:
        return f"{name} is new, and added {dollars(row['usd'])}"
    return f"{name} {'fell' if row['usd'] < 0 else 'rose'} by {dollars(abs(row['usd']))}"


def misses(found: Json, total: float) -> Iterator[str]:
    if not found["count"]:
        yield "No request missed the cache."
        return
    cause, tally = next(iter(found["by_cause"].items()))
    words = (
        f"{counted(found['count'], 'cache miss')} added {dollars(found['usd'])}, or "
        f"{found['usd'] / total:.0%} of the bill. The most expensive cause: {cause} "
        f"({counted(tally['count'], 'time')}, {dollars(tally['usd'])})."
    )
    example: Json = next((each for each in [found["first"], *found["dearest"]] if each["cause"] == cause), {})
    if example.get("why"):
        words += f" At request {example['request']} of {example['thread']}: {example['why']}"
    if "was" in example:
        words += f' It was "{example["was"]}" and became "{example["now"]}".'
    yield words
    if (pauses := found["long_pauses"])["count"]:
        yield (
            f"No cache lasts over an hour, and {counted(pauses['count'], 'longer pause')} cost "
            f"{dollars(pauses['usd'])}. Compact before a long break, or start a new conversation after it."
        )


def saving(option: Json, replay: Json) -> str:
    """What an option saves, and what it takes."""
    (low, high), usd = option["saved_usd_range"], option["saved_usd"]
    span = f" (the saving ranges from {dollars(low)} to {dollars(high)})" if high - low >= 0.005 else ""
    bill = dollars(replay["logged_usd"])
    bill = f"the {bill} of the bill that was replayed" if replay["threads_left_out"] else f"a bill of {bill}"
    words = [
        f"In a simulated replay this {'loses' if usd < 0 else 'saves'} {dollars(abs(usd))} on {bill}{span}, "
        f"and the context peaks at {option['peak_context']:,} tokens."
    ]
    if not option["fits_window"]:
        words.append("That is more than the model's window.")
    if (compactions := option["compactions"]) > replay["compactions"]:
        words.append(f"It adds {counted(compactions - replay['compactions'], 'compaction')}.")
        if option["lost_calls"] is None:
            words.append("Each can lose detail that the agent needs.")
    if (option["lost_calls"] is not None and option["peak_context"] != replay["peak_context"]) or option[
        "lost_calls"
    ]:
        words.append(_lost(option, replay["losses"]["calls"]))
    if not saves(option):
        return " ".join(words)
    if window := int(option["settings"].get("env", {}).get(WINDOW_VARIABLE, 0)):
        words.append(f"Claude Code compacts about {replay['calibration']['headroom']:,} tokens early.")
        if window < SURE_WINDOW:
            words.append(f"Check that it does: one version is reported not to, under {SURE_WINDOW:,}.")
    if option["by_hand"]:
        words.append(f"To make the change: {'; and '.join(option['by_hand'])}.")
    if option["settings"]:
        words.append("Merge this into Claude Code's settings.json:")
    elif option["parameters"]:
        words.append("Add this to your client.beta.messages.create calls:")
    return " ".join(words)


def _lost(option: Json, calls: int) -> str:
    (low, high), lost = option["lost_calls_range"], option["lost_calls"]
    if not high:
        unseen = "The agent may still need more than the values it copies, so try it on real tasks."
        return f"None of the {counted(calls, 'tool call')} loses a value that it used. {unseen}"
    about, span = ("About ", f" ({low:,} at best, {high:,} at worst)") if low < high else ("", "")
    return (
        f"{about}{lost:,} of {counted(calls, 'tool call')} ({option['lost_share']:.1%}) would no longer "
        f"find a value that they used, such as an id or a file name{span}."
    )


def weighed(replay: Json) -> Iterator[str]:
    """The option that saves most, if the advice gave it up to lose fewer calls."""
    pick, rule = replay["recommended"] or {"saved_usd": 0, "lost_calls": 0}, replay["losses"]
    paying = (each for each in replay["options"] if not each["model"] and each["saved_usd_range"][0] > 0)
    best = next(paying, pick)
    if (best["lost_calls"] or 0) > (pick["lost_calls"] or 0) and best["saved_usd"] > pick["saved_usd"]:
        yield (
            f"“{' + '.join(best['levers']).capitalize()}” would save {dollars(best['saved_usd'])}, but "
            f"{best['lost_share']:.1%} of calls would lose a value. A change is recommended only if it "
            f"saves {rule['loss_weight']}% of the bill for each 1% of calls lost, and loses at most "
            f"{rule['most_lost_share']:.0%} of them."
        )


def nothing_to_try(replay: Json) -> str:
    if replay["may_be_unrelated"]:
        return CANNOT_TELL_APART
    return " ".join(weighed(replay)) or NOTHING_TO_TRY


def method(replay: Json) -> str:
    """What the range of a saving and the lost calls rest on."""
    if reason := replay["losses"]["not_traced_because"]:
        return (
            f"{reason} So the range is a guess: from none to all of the tool output that was taken away "
            "being read again. No replay can tell whether the work would have been as good."
        )
    return (
        "A lost call used a value, such as an id or a file name, that would no longer be in its context. "
        "It shows what the agent depended on, and is no measure of accuracy. The saving allows for fetching "
        "each such result again, except in the best case. ctxlab.losses(logs, policy) says what is lost."
    )


def saves(option: Json) -> bool:
    return bool(option["saved_usd"] >= WORTHWHILE)


def to_paste(option: Json) -> str:
    if not saves(option):
        return ""
    if option["settings"]:
        return json.dumps(option["settings"], indent=2)
    lines = []
    for name, value in option["parameters"].items():
        written = pformat(value, width=100 - len(name), sort_dicts=False)
        lines.append(f"{name}={written},".replace("\n", "\n " + " " * len(name)))
    return "\n".join(lines)


def calibration(fit: Json) -> str:
    """What the saving of a compaction rests on."""
    best, middle, worst = (fit[case]["tokens"] + fit[case]["reread"] for case in ("kind", "middle", "harsh"))
    return (
        f"The replay assumes that a compaction leaves {middle:,} tokens above the fixed prefix, with what is "
        f"read again ({best:,} at best, {worst:,} at worst), and {fit['middle']['prefix_cached']:.0%} of the "
        f"prefix in the cache. That is measured on {counted(fit['compactions'], 'compaction')}. "
        f"{fit['source']}"
    )


def summaries(kept: Json) -> str:
    """What the lost calls of a compaction rest on."""
    return (
        f"A summary is assumed to hold the values of {kept['middle']:.0%} of the calls that need it "
        f"({kept['worst']:.0%} to {kept['best']:.0%}), as measured on {kept['summaries']:,} {kept['source']}."
    )
