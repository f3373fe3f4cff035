"""One spelling for each number, so that $1,200.00, 1.2k and twelve hundred compare as equal."""

import re
from decimal import Decimal

# A letter or digit that would make a neighbour part of a longer word. Thai, Chinese, Japanese and Korean
# put no space after a word, so theirs do not.
JOINS = r"[^\W_\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"

_ONES = "one|two|three|four|five|six|seven|eight|nine"
_TEENS = "ten|eleven|twelve|thirteen|fourteen|fifteen|sixteen|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_WORDS = dict(
    zip(f"zero|{_ONES}|{_TEENS}|{_TENS}".split("|"), [*range(20), *range(20, 100, 10)], strict=True)
)
_SCALES = {"k": 10**3, "thousand": 10**3, "million": 10**6, "billion": 10**9, "bn": 10**9}
_UNITS = "ms|s|min|h|mg|g|kg|mm|cm|km|kb|mb|gb|tb|px|x|am|pm"  # No "m", which may multiply.
_MONEY = re.compile(r"(?:(?<!\w)(-))?([$€£¥])(\d[\d.,]{0,30})(?:([mb])\b)?")  # Such as -$5M.

_TO_99 = rf"(?:(?:{_TENS})(?:[- ](?:{_ONES}))?|{_TEENS}|{_ONES}|zero)\b"
_TO_999 = rf"{_TO_99}(?: hundred(?: (?:and )?{_TO_99})?)?"
_IN_WORDS = re.compile(
    rf"\b(?!(?<=\bno[- ])one){_TO_999}(?: (?:thousand|million|billion)(?:,? (?:and )?{_TO_999})?){{0,3}}"
)
_IN_FIGURES = re.compile(
    rf"(?<!{JOINS})(?<!\d[.,])(?P<figure>(?:\d{{1,3}}(?:,\d{{3}}){{1,6}}|\d{{1,20}}|(?<!\.)(?=\.\d))"
    rf"(?:\.\d{{1,6}})?(?:e[+-]?\d\d?)?)(?: ?(?P<scale>{'|'.join(_SCALES)})|(?P<unit>{_UNITS}))?"
    rf"(?!{JOINS}|[.,]\d)"
)


def in_digits(text: str) -> str:
    """Lower-case English text, with each number in plain digits. Versions such as 1.2.0 stay as they are."""
    return _IN_WORDS.sub(_from_words, _IN_FIGURES.sub(_from_figures, _MONEY.sub(_from_money, text)))


def _from_money(match: re.Match[str]) -> str:
    minus, currency, figure, scale = match.groups("")
    return currency + minus + figure + {"m": " million", "b": " billion", "": ""}[scale]


def _from_figures(match: re.Match[str]) -> str:
    number = Decimal(match["figure"].replace(",", "")) * _SCALES.get(match["scale"], 1)
    return f"{number.normalize():f}" + (f" {match['unit']}" if match["unit"] else "")


def _from_words(match: re.Match[str]) -> str:
    total = group = 0
    for word in re.findall(r"\w+", match[0]):
        if word in _SCALES:
            total, group = total + group * _SCALES[word], 0
        else:
            group = group * 100 if word == "hundred" else group + _WORDS.get(word, 0)
    return str(total + group)
