"""A drill's typed answer: its unit, and how close it has to be."""

import math
import re
from typing import Literal

from ctxlab.views.text import Unclear, typed_number

type Unit = Literal["dollars", "percent", "tokens", "requests", "results"]

MAX_LENGTH = 60
_UNIT_WORDS: dict[Unit, str] = {
    "dollars": r"(?:us)?\$|usd|dollars?",
    "percent": r"%|per ?cent",
    "tokens": r"tokens?",
    "requests": r"requests?",
    "results": r"results?",
}


def read_number(typed: str, unit: Unit) -> float:
    """Read `$1,250.50`, `1.250,50`, `1 250`, `0,5`, `2.6M` or `45%` as a number of `unit`."""
    if len(typed) > MAX_LENGTH:
        raise Unclear(f"Type just the number: an answer has at most {MAX_LENGTH} characters.")
    words = _UNIT_WORDS[unit]
    text, has_unit = re.subn(rf"^(?:{words})|\s*(?:{words})\.?$", "", typed.strip().lower())
    if unit == "percent":  # None reaches a thousand, so 45.678 is a decimal.
        text = re.sub(r"[.,]\d{3}$", r"\g<0>0", text)
    counted = unit not in ("dollars", "percent")
    value = typed_number(text, thousands=",." if counted else "")  # A count has no fraction.
    if math.isnan(value) or value < 0:
        raise Unclear(f"Type one number of {unit}, zero or more, in digits.")
    if counted and not value.is_integer():
        raise Unclear(f"Type a whole number of {unit}.")
    if unit == "percent" and 0 < value < 1 and not has_unit:
        raise Unclear(f"Do you mean {value:.4g}% or {100 * value:.4g}%? Add the % sign.")
    return round(value) if counted else value


def agrees(given: float, right: float, unit: Unit) -> bool:
    """Counts are exact. Dollars may be a cent or 0.1% out, and a percentage may be rounded."""
    margin = {"dollars": max(0.01, right / 1000), "percent": 0.5}.get(unit, 0)
    return abs(given - right) <= margin + 1e-9


def written(value: float, unit: Unit) -> str:
    return {"dollars": f"${value:,.2f}", "percent": f"{value:.1f}%"}.get(unit, f"{value:,.0f}")
