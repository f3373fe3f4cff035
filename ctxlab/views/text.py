"""Numbers and HTML as strings. Commands use these too, so only the standard library is imported."""

import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from html import escape

_SCALES = {"": 1, "k": 10**3, "thousand": 10**3, "m": 10**6, "million": 10**6}
_NUMBER = re.compile(
    rf"(?P<sign>[+-]?)(?P<digits>[\d.,' ]*\d)(?P<exponent>e[+-]?\d\d?)? ?(?P<scale>{'|'.join(_SCALES)})\.?"
)
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<gap>[.,' ])\d{3}(?:(?P=gap)\d{3})*)(?:(?!(?P=gap))[.,](?P<part>\d+))?"
)
_PLAIN = re.compile(r"\d+|\d*[.,]\d+")


class Unclear(ValueError):
    """Something typed that cannot be used as it stands. The message asks for it again."""


def dollars(usd: float | None, decimals: int = 2) -> str:
    """Such as $1,234.50 or -$3.00. Less than a cent gets more decimals, so that it is not $0.00."""
    if usd is None or math.isnan(usd):
        return "unpriced"
    if 0.0000005 <= abs(usd) < 0.01:
        decimals = max(decimals, 4 if abs(usd) >= 0.00005 else 6)
    return f"{'-' if round(usd, decimals) < 0 else ''}${abs(usd):,.{decimals}f}"


def typed_number(text: str, thousands: str = ",") -> float:
    """Reads 20,000, 20k, 1.250,50, 1 250 and 0,5. What is not a number is NaN.

    1,250 and 1.250 are each over a thousand in some countries, and one and a quarter in others. They are
    read as the former if their separator is in `thousands`. Otherwise `Unclear` names both readings.
    """
    typed = " ".join(unicodedata.normalize("NFKC", text).lower().split()).replace("’", "'").replace("_", "'")
    raised = any(c.isdigit() and not c.isdecimal() for c in text)  # NFKC turns 10³ into 103.
    if raised or not (number := _NUMBER.fullmatch(typed)):
        return math.nan
    digits, suffix = number["digits"].replace(",", "."), typed[number.end("digits") :].removesuffix(".")
    if grouped := _GROUPED.fullmatch(number["digits"]):
        whole = grouped["whole"].replace(grouped["gap"], "")
        if digits.count(".") == 1 and not grouped["part"] and (suffix or grouped["gap"] not in thousands):
            decimal = digits.rstrip("0").rstrip(".") if digits.endswith("0") else f"{digits}0"
            readings = " or ".join(number["sign"] + reading + suffix for reading in (whole, decimal))
            raise Unclear(f"Does {typed} mean {readings}? Type one of those.")
        digits = f"{whole}.{grouped['part'] or 0}"
    elif not _PLAIN.fullmatch(number["digits"]):
        return math.nan
    return float(Decimal(number["sign"] + digits + (number["exponent"] or "")) * _SCALES[number["scale"]])


def html_table(rows: Iterable[Iterable[str]]) -> str:
    """A table whose first row is its head."""
    lines = []
    for index, row in enumerate(rows):
        tag = "td" if index else "th"
        cells = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        lines.append(f"<tr>{cells}</tr>")
    return f"<table>{'\n'.join(lines)}</table>"


def without_math(html: str) -> str:
    """Keeps MathJax from reading the text between two dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
