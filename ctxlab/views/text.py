"""Numbers and HTML as strings. Commands use these too, so only the standard library is imported."""

import math
from collections.abc import Iterable
from decimal import Decimal
from html import escape

_SUFFIXES = {"k": 1_000, "m": 1_000_000}


def dollars(usd: float | None, decimals: int = 2) -> str:
    """Such as $1,234.50 or -$3.00. Less than a cent gets more decimals, so that it is not $0.00."""
    if usd is None or math.isnan(usd):
        return "unpriced"
    if 0.0000005 <= abs(usd) < 0.01:
        decimals = max(decimals, 4 if abs(usd) >= 0.00005 else 6)
    return f"{'-' if round(usd, decimals) < 0 else ''}${abs(usd):,.{decimals}f}"


def typed_number(text: str) -> float:
    """Reads 20000, 20,000 and 20k. Anything else is NaN, such as 0,5, which must not pass for 5."""
    typed = text.strip().lower().replace("_", "").replace(" ", "")
    scale = _SUFFIXES.get(typed[-1:], 1)
    digits = typed[:-1] if scale > 1 else typed
    whole, _, fraction = digits.partition(".")
    first, *groups = whole.split(",")
    if "," in fraction or (groups and (not first.strip("-0") or any(len(group) != 3 for group in groups))):
        return math.nan
    try:
        return float(Decimal(digits.replace(",", "")) * scale)
    except ArithmeticError:
        return math.nan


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
