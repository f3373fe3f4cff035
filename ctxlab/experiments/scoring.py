"""Turns a reply into an outcome by fixed rules, with no model as judge."""

import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple, cast

import numpy as np

type Outcome = Literal["correct", "wrong", "abstained", "truncated", "refused", "error"]
type Value = str | float

# Only these say anything about what the model knew. The rest are counted, and left out of accuracy.
SCORED = ("correct", "wrong", "abstained")
OUTCOMES = (*SCORED, "truncated", "refused", "error")

_FINISHED = ("end_turn", "stop_sequence", "tool_use")
_UNDER_TWENTY = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve "
    "thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
).split()
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_DIGITS, _AFTER_NO_TENS = "|".join(_UNDER_TWENTY[1:10]), "".join(f"(?<!{tens}[- ])" for tens in _TENS)
# Patterns for 0 to 99, in which neither half of "forty-five" is a number of its own.
_NUMBER_WORDS = [_AFTER_NO_TENS + word for word in _UNDER_TWENTY] + [
    rf"{tens}[- ]{_UNDER_TWENTY[digit]}" if digit else rf"{tens}(?![- ]({_DIGITS})\b)"
    for tens in _TENS
    for digit in range(10)
]
# A letter or digit that would make a neighbour part of a longer word. Thai, Chinese, Japanese and Korean
# put no space after a word, so theirs do not.
_JOINS = r"[^\W_\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"

_UNITS = "ms|s|min|h|mg|g|kg|mm|cm|km|kb|mb|gb|tb|px|x"  # No "k" or "m", which may multiply.

_DECLINES = re.compile(
    r"\b(unknown|no (information|mention|record|entry|such|idea)|(nobody|no one) (is|was|holds|has|in)|"
    r"no( \w+){1,3} (mentioned|listed|named|in the (notes|text|document))|none of the|nothing about|"
    r"(not enough|insufficient) information|"
    r"please (tell|provide|specify|clarify)|"
    r"need (to know|more)|(unable|no way|impossible) to|depends on (which|what|who|where)|"
    r"i (do not|don't) (have|see|recall|remember))\b|(\b(not|cannot|never)|n't) (be )?(\w+ly )?"
    r"(know|known|say|tell|find|determined?|stated?|mention|mentioned|give|given|list|listed|provided?|"
    r"answer|identify|indicate|name|record|have( \w+){1,3} (mentioned|listed|stated|given)|"
    r"specify|specified|contain|included?|found|available|sure|in the)\b"
)
_ASKS_BACK = re.compile(r"\?\W*$|\byour?\b[^.!\n]*\?|^\W*which \w+\?")
_EXPLAINS = re.compile(r"\b(only|others?|else|different)\b")
_HEDGE = "maybe|perhaps|probably|possibl[ey]|possibility|likely|guess|might|could be"
_GUESSES = re.compile(rf"\b({_HEDGE})\b")
# Words just before or after a value that deny it, and words that put it in the past.
_DENIED = re.compile(r"(\bnot|n't|\bno longer|\binstead of|\brather than)( (in|an?|the|on|at))?\W*$")
_THEN_DENIED = re.compile(
    r"[*_`\"']* (is|was)(( not|n't| no longer) (the|it|right|correct|current)( \w+){0,2}|"
    r" (wrong|incorrect))([.!;:,\n]|$)"
)
_FORMER = re.compile(
    r"\b(after|(changed?|moved|updated|switched|went|up|down)( \w+){0,3} from|was|were|used to( \w+){1,2}|"
    r"(replac|supersed)(ing|es|ed)|(started|began) (as|at)|"
    r"(previous(ly)?|formerly|earlier|old|original(ly)?|initial(ly)?)( \w+){0,3})\W*$"
)
_THEN_FORMER = re.compile(
    r"[*_`\"' ]*(→|->|(is|was|has been) (the (old|previous|former|earlier|original)|"
    r"outdated|obsolete|(replaced|superseded) (by|with)|changed to)\b)"
)
_CHANGED_TO = re.compile(r"\bto\W+\w+\W+from\W+$")
# A value is not asked about if the question only begins after it: "4821, do you need anything else?"
_IN_A_QUESTION = re.compile(
    r"((?!, (\w+ you (need|want|like)|(can|shall) i|is there)\b)[^.!?;—。\n]|\.\w)*\?"
)
_LISTED = re.compile(
    rf"([^\w→>]|\b\w[.)]|\b(and|nor|vs|it|{_HEDGE})\b|[とやか和或])*|.*(\bor\b|または|或者).*", re.DOTALL
)
_CORRECTS = re.compile(r"\W*[—;:.]\W*")  # "Not 1177: 4821" is no list of denials.
_ASIDE, _GOES_ON = re.compile(r"[*_`]*(, | \()[*_`]*"), re.compile(r"[*_`),]* (?!(or|and|are|etc)\b)\w")
_NUMBER = r"\d+(?:[.,]\d+)*"
_NUMBERS_TO_CHOOSE_FROM = re.compile(
    rf"(?<![\d.,])(({_NUMBER},? ){{1,20}}or (({_HEDGE}) )?{_NUMBER}|({_NUMBER}, ){{2,20}}{_NUMBER}|"
    rf"{_NUMBER} (?P<unit>\w+),? or {_NUMBER} (?P=unit))(?![.,]?\w)"
)


class _Mention(NamedTuple):
    value: Value
    start: int
    end: int
    stance: str  # "claimed", "former", "replaced", "denied" or "asked".
    listed: bool  # Whether it goes on a list that the mention before it is in.


def text_of(message: Any) -> str:
    """The reply's text. Blocks are picked by type, since thinking often comes first."""
    return "".join(block.text for block in message.content if block.type == "text")


def unfinished(message: Any) -> Outcome | None:
    """The outcome of a reply that must not be scored, or None if the model finished its turn."""
    if message.stop_reason in _FINISHED:
        return None
    if message.stop_reason in ("max_tokens", "model_context_window_exceeded"):
        return "truncated"
    return "refused" if message.stop_reason == "refusal" else "error"


def as_outcome(score: object) -> Outcome:
    """A score is True, False or the name of an outcome."""
    if isinstance(score, bool | np.bool_):
        return "correct" if score else "wrong"
    if not isinstance(score, str) or score not in OUTCOMES:
        raise ValueError(f"A score is True, False or one of {', '.join(OUTCOMES)}, not {score!r}.")
    return cast(Outcome, score)


def mentions(text: str, value: Value) -> bool:
    """Whether `value` stands in `text` as a whole: 482 is not in 4821, or in 482.5."""
    return bool(_whole(value).search(_plain(text)))


def declines(text: str) -> bool:
    """Whether a reply says that it cannot tell, or asks back, whatever else it goes on to say."""
    return bool(_DECLINES.search(plain := _plain(text)) or _ASKS_BACK.search(plain))


def score_value(
    text: str, answer: Value | None, rivals: Collection[Value] = (), others: Collection[Value] = ()
) -> Outcome:
    """Score a reply that should give `answer`, or decline if `answer` is None.

    Claiming one of the `rivals` is wrong even beside the answer, so a list of guesses never scores.
    To deny one, or to give it as an earlier value, is no claim. Nor is to name one on the way to a value
    that alone is in bold. `others` answer other questions: they may turn up in a sentence, but not in a
    list with the answer. A reply has abstained if it is blank, says that it does not know, or only asks back.
    """
    text = _plain(text)
    candidates = [*([] if answer is None else [answer]), *rivals]
    found = _mentions(text, [*candidates, *others])
    claims = [m for m in found if m.stance == "claimed"]
    if not any(m.value in candidates for m in claims):  # "It was 4821" is an answer if no later one follows.
        claims = [m for m in found if m.stance in ("claimed", "former")]
    if answer is None and "you mean" not in text:  # "Is it Oslo?" offers a value where there is none.
        claims = claims or [m for m in found if m.stance == "asked"]
    abstains = declines(text) and not claims
    if answer is None:
        # Having declined, a reply may go on to say what the notes do hold.
        if claims and _DECLINES.search(text, 0, claims[0].start):
            abstains = bool(_EXPLAINS.search(text)) and not _GUESSES.search(text)
        return "correct" if abstains else "wrong" if text.strip() else "abstained"
    claims = _in_bold(text, [m for m in claims if m.value in candidates]) or claims
    if any(m.value != answer and m.value in rivals for m in claims):
        return "wrong"
    if any(m.value == answer for m in claims):
        return "wrong" if _is_one_of_several(text, answer, claims) else "correct"
    return "abstained" if abstains or not text.strip() else "wrong"


def _in_bold(text: str, claims: list[_Mention]) -> list[_Mention]:
    """Claude often goes through the candidates and then marks its answer. A hedge or a list is a guess."""
    bold = [m for m in claims if text.count("**", 0, m.start) % 2]
    if _GUESSES.search(text) or re.search(r"\bor\b", text) or all(m.listed for m in claims[1:]):
        return []
    return bold if len({m.value for m in bold}) == 1 else []


def _is_one_of_several(text: str, answer: Value, claims: list[_Mention]) -> bool:
    if any(_whole(answer).search(numbers[0]) for numbers in _NUMBERS_TO_CHOOSE_FROM.finditer(text)):
        return True
    pairs = [(a, b) for a, b in pairwise(claims) if b.listed]
    if len(pairs) == 1 and not _GUESSES.search(text):
        first, second = pairs[0]
        if _ASIDE.fullmatch(text, first.end, second.start) and _GOES_ON.match(text, second.end):
            return False  # "In Leeds, Priya approves refunds" is a sentence.
    return any((a.value == answer) != (b.value == answer) for a, b in pairs)


def _mentions(text: str, values: list[Value]) -> list[_Mention]:
    """In reading order. Where two overlap ("York", "New York") the longer counts, then the earlier listed."""
    matches = [(match, value) for value in values for match in _whole(value).finditer(text)]
    found: list[_Mention] = []
    end = 0
    for match, value in sorted(matches, key=lambda pair: (pair[0].start(), -pair[0].end())):
        if match.start() < end:
            continue
        before = text[end : match.start()]
        listed = bool(found and _LISTED.fullmatch(before))
        if listed and found[-1].stance == "denied" and _CORRECTS.fullmatch(before):
            listed = False
        if _THEN_FORMER.match(text, match.end()):
            stance = "replaced"
        elif _CHANGED_TO.search(text, max(match.start() - 40, 0), match.start()):
            stance = "former"
        elif _THEN_DENIED.match(text, match.end()):
            stance = "denied"
        elif listed:
            stance = found[-1].stance
        elif _IN_A_QUESTION.match(text, match.end()):
            stance = "asked"
        else:
            stance = "denied" if _DENIED.search(before) else "former" if _FORMER.search(before) else "claimed"
        found.append(_Mention(value, match.start(), match.end(), stance, listed))
        end = match.end()
    return found


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'").replace("−", "-")


@lru_cache(maxsize=4_096)
def _whole(value: Value) -> re.Pattern[str]:
    if isinstance(value, str) and not re.fullmatch(r"[1-9]\d{3,}", value):
        spellings = r"\s+".join(map(re.escape, _plain(value).split()))
    else:
        number = Decimal(str(value)).normalize()
        spellings = re.escape(f"{number:,f}").replace(",", ",?") + (r"0*" if number % 1 else r"(\.0+)?")
        spellings = rf"(?<!\W-)(?<!^-){spellings}" + ("" if isinstance(value, str) else f"({_UNITS})?")
        if value in range(len(_NUMBER_WORDS)):
            spellings += f"|{_NUMBER_WORDS[int(value)]}"
    return re.compile(rf"(?<!{_JOINS})(?<!\d[.,])({spellings})(?!{_JOINS}|[.,]\d)")
