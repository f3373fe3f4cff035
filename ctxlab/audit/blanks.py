"""Questions made from a log: a call that the agent went on to make, with one of its values blanked."""

import json
import re
from collections.abc import Iterator
from itertools import takewhile

from ctxlab.accounting.content import Json, content_of
from ctxlab.audit.trace import text_of
from ctxlab.audit.values import Finder, spelling, text_of_input, values_in_input
from ctxlab.experiments.rebuild import Transcript

BLANK = "____"
AROUND = 300  # Characters of a long text that are shown on each side of the blank.
ASK = (
    "You are about to call {tool} with {input}\n"
    'Look back through this conversation. What is the missing value in "{argument}"?'
)


def blanks(transcript: Transcript, turn: int) -> Iterator[Json]:
    """For each call after `turn`, in order, the oldest value that it took from that turn or an earlier one.

    A value that turns up again in between is passed over, since the agent could have taken it from there.
    So is a question that has been asked already, since it would have two answers, and one that shows its
    answer in another spelling, such as 1,299.50 for 1299.5.
    """
    later = list(takewhile(lambda n: n not in transcript.restarts, range(turn + 1, len(transcript.turns))))
    inputs = (
        block["input"] for n in later for block in _blocks(transcript, n) if block["type"] == "tool_use"
    )
    finder = Finder(spelling(value) for given in inputs for value in values_in_input(given))
    earlier = transcript.since_restart(turn)
    last_seen = {value: n for n in earlier for value in finder.found_in(text_of(_blocks(transcript, n)))}
    for value in finder.found_in(text_of_input([transcript.system, list(transcript.tools)])):
        last_seen.pop(value, None)  # No policy can take these away.
    said, asked = "", set()
    for number in later:
        for block in _blocks(transcript, number):
            said = block.get("text", said)
            taken = [value for value in values_in_input(block.get("input")) if spelling(value) in last_seen]
            if taken:
                value = min(taken, key=lambda each: (last_seen[spelling(each)], -len(each), each))
                seen_at = last_seen.pop(spelling(value))
                question = _question(block, value, said)
                if question not in asked and spelling(value) not in finder.found_in(question):
                    asked.add(question)
                    where = {"tool": block["name"], "seen_at": seen_at, "used_at": number}
                    yield {"question": question, "answer": value} | where
        for value in finder.found_in(text_of(_blocks(transcript, number))):
            last_seen.pop(value, None)


def _blocks(transcript: Transcript, turn: int) -> list[Json]:
    return [block for message in transcript.turns[turn] for block in content_of(message)]


def _question(call: Json, value: str, said: str) -> str:
    """A call with no other value in it does not say which is meant, so it comes with the words before it."""
    argument = next(key for key, given in call["input"].items() if value in text_of_input(given))
    shown = _blanked(json.dumps(call["input"], ensure_ascii=False), value)
    question = ASK.format(tool=call["name"], input=shown, argument=argument)
    if said and values_in_input(call["input"]) == {value}:
        return f"Later, this is said: {_blanked(said[-AROUND:], value)}\n{question}"
    return question


def _blanked(text: str, value: str) -> str:
    text = re.sub(re.escape(value), BLANK, text, flags=re.IGNORECASE)
    start = max(text.find(BLANK) - AROUND, 0)
    end = start + 2 * AROUND
    return "..." * bool(start) + text[start:end] + "..." * (end < len(text))
