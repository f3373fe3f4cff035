"""Dollars and HTML as strings. Commands use these too, so only the standard library is imported."""

import math
from collections.abc import Iterable
from html import escape


def dollars(usd: float | None, decimals: int = 2) -> str:
    """Such as $1,234.50 or -$3.00. Less than a cent gets more decimals, so that it is not $0.00."""
    if usd is None or math.isnan(usd):
        return "unpriced"
    if 0.0000005 <= abs(usd) < 0.01:
        decimals = max(decimals, 4 if abs(usd) >= 0.00005 else 6)
    return f"{'-' if round(usd, decimals) < 0 else ''}${abs(usd):,.{decimals}f}"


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
