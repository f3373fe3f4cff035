"""Turns a reply into an outcome by a fixed rule: the answer is there, and no rival is."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any, Literal, cast

import numpy as np

from ctxlab.experiments.numerals import JOINS, in_digits

type Outcome = Literal["correct", "wrong", "abstained", "truncated", "refused", "error"]
type Value = str | float

# Only these say anything about what the model knew. The rest are counted, and left out of accuracy.
SCORED = ("correct", "wrong", "abstained")
OUTCOMES = (*SCORED, "truncated", "refused", "error")
ANSWER_LINE = 'End with a last line of the form "Answer: ...". If you cannot tell, write "Answer: unknown".'

_FINISHED = ("end_turn", "stop_sequence", "tool_use")
_DECLINES = re.compile(
    r"\b(unknown|no information|i (do not|don't) have|depends on which)\b|\?\W*$|(\bnot|\bcannot|n't) "
    r"(\w+ly )?(know|tell|say|state|mention|provide|specif|available|have( \w+){1,3} mention)"
)
_RULES_OUT = re.compile(r"\b(not|changed from)[ *_`$]*$")
# These take milliseconds to compile, so they are no part of each value's own pattern.
_MAY_START = re.compile(rf"(?<!{JOINS})(?<!{JOINS}_)(?<!\d[.,])")
_MAY_END = re.compile(rf"(?!_?{JOINS}|[.,]\d|\+\+|#)")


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


def last_line(text: str, label: str = "Answer") -> str | None:
    """What follows the last "Answer:" that opens a line or a sentence, or None if there is none."""
    opening = rf"(?im)(?:^|[.!?] )[ \t#>*_`-]{{0,9}}(?:final )?{label}[*_ ]{{0,3}}:"
    *before, rest = re.split(opening, text)
    return rest.lstrip("*_ \t\r\n").partition("\n")[0].strip("*_` \t\r") if before else None


def mentions(text: str, value: Value) -> bool:
    """Whether `value` stands in `text` as a whole: 482 is not in 4821, or in 482.5."""
    return any(_matches(_spelling(value), _plain(text)))


def score_value(
    text: str, answer: Value | None, rivals: Collection[Value] = (), others: Collection[Value] = ()
) -> Outcome:
    """Score a reply that should give `answer`, or decline if `answer` is None.

    If it has a line "Answer: ...", only that line is read. It is right if it gives the answer and none of
    the `rivals`, so a list of guesses never scores. `others` answer other questions: they may turn up in a
    sentence, but not in a bare list with the answer. A reply has abstained if it is blank, says that it
    does not know, or only asks back.
    """
    line = last_line(text)
    text = _plain(text if line is None else re.sub(r"(?<=\d) (?=\d{3}\b)", ",", line))
    wanted = None if answer is None or _spelling(answer) == "unknown" else _spelling(answer)
    claims = _claims(text, {*map(_spelling, rivals), *filter(None, [wanted])})
    if not text.strip():
        return "abstained"
    if wanted is None:
        return "correct" if _DECLINES.search(text) and not claims else "wrong"
    if re.match(r"\W*unknown\b", text) and not wanted.startswith("unknown"):
        return "abstained"
    if re.fullmatch(r"-?[\d.]+", bare := _spelling(text)) and re.fullmatch(rf"{re.escape(bare)} \w+", wanted):
        return "correct"  # "45" for "45 days".
    if claims == {wanted} and not _is_a_guess(text, wanted, others):
        return "correct"
    claims |= _claims(text, set(map(_spelling, others)))
    return "abstained" if _DECLINES.search(text) and not claims else "wrong"


def _claims(text: str, candidates: set[str]) -> set[str]:
    """The candidates that a reply offers. Where two overlap ("York", "New York"), the longer counts."""
    found = [(match, value) for value in candidates for match in _matches(value, text)]
    claims, end = [], 0
    for match, value in sorted(found, key=lambda pair: (pair[0].start(), -pair[0].end())):
        if match.start() >= end and not _RULES_OUT.search(text, max(match.start() - 20, 0), match.start()):
            claims.append((value, text.count("**", 0, match.start()) % 2))
        end = max(end, match.end())
    # A reply may go through the candidates, and end on its answer in bold.
    bold = {value for value, is_bold in claims if is_bold}
    return bold if claims and claims[-1][1] else {value for value, _ in claims}


def _is_a_guess(text: str, wanted: str, others: Collection[Value]) -> bool:
    """Whether the answer is offered with "or", or in a list that holds nothing but values."""
    text = text.replace("\0", "")
    text = "\0".join(_between(_matches(wanted, text), text))
    if re.search(r"\0[*_`]*(, \w+){0,20},? or \w|\bor [*_`$]*\0", text):
        return True
    values = [match for other in others for match in _matches(_spelling(other), text)]
    values += re.finditer(r"\d+", text) if wanted[-1].isdigit() else ()
    rest = "".join(_between(values, text)).replace(" and ", "")
    return bool(values) and not re.search(r"[\w=]", rest)  # With "=" it is a sum.


def _between(matches: Iterable[re.Match[str]], text: str) -> Iterator[str]:
    end = 0
    for match in sorted(matches, key=re.Match.start):
        if match.start() >= end:
            yield text[end : match.start()]
        end = max(end, match.end())
    yield text[end:]


def _plain(text: str) -> str:
    return in_digits(unicodedata.normalize("NFKC", text).casefold().replace("’", "'").replace("−", "-"))


def _spelling(value: Value) -> str:
    """A value as `_plain` would leave it, without the article and signs that a reply may leave out."""
    written = " ".join(_plain(str(value)).split()).removeprefix("the ")
    return written.strip("$€£¥%\"'*` ").removesuffix(".") or written


def _matches(spelling: str, text: str) -> Iterator[re.Match[str]]:
    """Each place where the value stands whole in the text."""
    at = 0
    while at <= len(text) and (match := _pattern(spelling).search(text, at)):
        at = match.start() + 1
        if _MAY_START.match(text, match.start()) and _MAY_END.match(text, match.end()):
            at = max(at, match.end())
            yield match


@lru_cache(maxsize=4_096)
def _pattern(spelling: str) -> re.Pattern[str]:
    if spelling in ("yes", "no"):  # Anywhere else they are ordinary words: "the notes give no answer".
        return re.compile(rf"^\W*{spelling}(?! \w|\w)")
    words = r"\s+".join(map(re.escape, spelling.split()))
    unsigned = r"(?<!\W-)(?<!^-)" * spelling[:1].isdigit()
    words += r"(?:(?<=^a)|(?! \w))" * (spelling == "a")  # The option A, not the article.
    return re.compile(unsigned + words)
