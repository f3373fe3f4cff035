"""What a cell or a control shows besides a figure: a computed sentence, a table, or something to paste."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from html import escape
from string import Formatter
from typing import TYPE_CHECKING, Any

import mistune
from IPython.display import display

from ctxlab.views.text import dollars, html_table, without_math

if TYPE_CHECKING:
    import pandas as pd

_markdown = mistune.create_markdown(escape=True, plugins=["table"])


@dataclass(frozen=True, repr=False)
class Shown:
    """One result, as HTML for a browser and as plain text for everything else."""

    html: str
    text: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return without_math(self.html)


class _Values(Formatter):
    """Python's formats, and "$" for dollars: "$3" gives three decimals."""

    def __init__(self, quote: Callable[[str], str] = str) -> None:
        self.quote = quote

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("$"):
            return dollars(value, int(format_spec[1:] or 2))
        return self.quote(format(value, format_spec))


def say(template: str, /, **values: Any) -> Shown:
    """A computed sentence: `say("**{name}** costs {usd:$}, or {share:.0%}.", name=..., usd=..., share=...)`.

    The template is Markdown. The values stay text whatever is in them, so never put them in with an f-string.
    """
    html = _Values(escape).format(str(_markdown(template)), **values)
    return Shown(html, _Values().format(template.replace("**", ""), **values))


def code(source: str | Mapping[str, Any] | list[Any]) -> Shown:
    """Something to paste: text as it is, and a dict or a list as JSON."""
    text = source if isinstance(source, str) else json.dumps(source, indent=2, ensure_ascii=False)
    box = "white-space:pre-wrap;line-height:1.4;margin:.5em 0;padding:.6em;border:1px solid #8884"
    return Shown(f'<pre style="{box}">{escape(text)}</pre>', text)


def table(frame: "pd.DataFrame", formats: Mapping[Any, str] | str | None = None) -> Shown:
    """Every row and word of a DataFrame, which pandas would cut short.

    `formats` is one format for all its numbers, or one for each named column: {"usd": "$", "share": ".0%"}.
    """
    import pandas as pd

    def cell(value: Any, column: Any) -> str:
        if not isinstance(value, int | float) or isinstance(value, bool):
            return "" if value is None else str(value)
        if math.isnan(value):
            return ""
        usual = ",.0f" if value % 1 == 0 or abs(value) >= 1_000 else ".4g"
        chosen = formats if isinstance(formats, str) else (formats or {}).get(column)
        return _Values().format_field(value, chosen or usual)

    words = pd.DataFrame(
        {name: [cell(value, name) for value in column.tolist()] for name, column in frame.items()}
    )
    is_numbering = frame.index.name is None and pd.api.types.is_integer_dtype(frame.index)
    if not is_numbering:
        for level, name in enumerate(frame.index.names):
            labels = [str(label) for label in frame.index.get_level_values(level)]
            words.insert(level, name or "", labels, allow_duplicates=True)
    html = html_table([map(str, words.columns), *words.itertuples(index=False)])
    return Shown(f'<div style="overflow-x:auto">{html}</div>', words.to_string(index=False))


def parts_of(result: Any) -> list[Any]:
    """A result's figures and `Shown` parts, in order. A tuple holds several, and None is left out."""
    if result is None:
        return []
    if isinstance(result, tuple):
        return [part for each in result for part in parts_of(each)]
    if isinstance(result, str):
        return [Shown(f'<pre style="white-space:pre-wrap;line-height:1.4">{escape(result)}</pre>', result)]
    return [table(result) if hasattr(result, "itertuples") else result]


def show(*results: Any) -> None:
    """Display figures, tables, sentences and code. The last line of a cell needs no `show`."""
    display(*parts_of(results))
