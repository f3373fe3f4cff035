"""Questions made from a log: a call that the agent went on to make, with one of its values blanked."""

import json
import re
from collections.abc import Iterator
from itertools import takewhile

from ctxlab.accounting.content import Json, content_of
from ctxlab.audit.values import Finder, spelling, text_of_input, values_in_input
from ctxlab.experiments.rebuild import Transcript

BLANK = "____"
AROUND = 300  # Characters of a long input that are shown on each side of the blank.
ASK = (
    "You are about to call {tool} with {input}\n"
    'Look back through this conversation. What is the missing value in "{argument}"?'
)


def blanks(transcript: Transcript, turn: int) -> Iterator[Json]:
    """For each call after `turn`, in order, a value that it took from that turn or an earlier one.

    A value that turns up again in between is passed over, since the agent could have taken it from there.
    """
    later = list(takewhile(lambda n: n not in transcript.restarts, range(turn + 1, len(transcript.turns))))
    finder = Finder(
        spelling(v) for n in later for call in _calls(transcript, n) for v in values_in_input(call["input"])
    )
    last_seen = {
        value: n
        for n in transcript.since_restart(turn)
        for value in finder.found_in(_text(transcript.turns[n]))
    }
    for value in finder.found_in(text_of_input([transcript.system, list(transcript.tools)])):
        last_seen.pop(value, None)  # No policy can take these away.
    for number in later:
        for call in _calls(transcript, number):
            taken = [value for value in values_in_input(call["input"]) if spelling(value) in last_seen]
            if taken:
                value = min(taken, key=lambda each: (last_seen[spelling(each)], -len(each), each))
                argument = next(key for key, given in call["input"].items() if value in text_of_input(given))
                shown = _blanked(call["input"], value)
                yield {
                    "question": ASK.format(tool=call["name"], input=shown, argument=argument),
                    "answer": value,
                    "tool": call["name"],
                    "seen_at": last_seen.pop(spelling(value)),
                    "used_at": number,
                }
        for value in finder.found_in(_text(transcript.turns[number])):
            last_seen.pop(value, None)


def _calls(transcript: Transcript, turn: int) -> list[Json]:
    return [b for message in transcript.turns[turn] for b in content_of(message) if b["type"] == "tool_use"]


def _text(messages: list[Json]) -> str:
    blocks = (block for message in messages for block in content_of(message))
    return text_of_input(
        [block.get("text") or block.get("input") or block.get("content") for block in blocks]
    )


def _blanked(tool_input: Json, value: str) -> str:
    text = re.sub(re.escape(value), BLANK, json.dumps(tool_input, ensure_ascii=False), flags=re.IGNORECASE)
    start = max(text.find(BLANK) - AROUND, 0)
    end = start + 2 * AROUND
    return "..." * bool(start) + text[start:end] + "..." * (end < len(text))
