"""An executed notebook as one HTML file that loads nothing and runs nothing.

nbconvert's pages wait for scripts from a CDN, and take about a second each to write.
"""

import base64
import mimetypes
import re
from collections.abc import Collection
from html import escape, unescape
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import mistune
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from ctxlab.paths import DATA

# The browser enforces this, whatever a user's own notebook displays.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(notebook: Any, path: Path, pages: Collection[str]) -> str:
    """`path` is where the notebook came from, and `pages` names the notebooks that have a page beside it."""
    body = "\n".join(_cell(cell, path.parent) for cell in notebook.cells)
    body = re.sub(r'(?<=<a) href="([^"]*)"', lambda link: _href(link[1], pages), body)
    style = (DATA / "page.css").read_text() + (DATA / "outputs.css").read_text()
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><title>{escape(path.stem)}</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<style>{style}{HtmlFormatter().get_style_defs(".highlight")}</style></head>
<body><main>{body}</main></body></html>
"""


def output_html(output: Any) -> str:
    """The richest form of a cell's output that needs no script."""
    data = output.get("data", {})
    text = data.get("text/plain") or output.get("text", "")
    picture = next((kind for kind in ("image/png", "image/jpeg", "image/svg+xml") if kind in data), None)
    if output["output_type"] == "error":
        summary = escape(uncoloured(f"{output['ename']}: {output['evalue']}"))
        shown = f"<details><summary>{summary}</summary>{_pre('\n'.join(output['traceback']))}</details>"
    elif "text/html" in data:
        shown = data["text/html"]
    elif picture:
        alt = escape(output["metadata"].get(picture, {}).get("alt", text))
        content = base64.b64encode(data[picture].encode()).decode() if "svg" in picture else data[picture]
        image = f'<img alt="{alt}" src="data:{picture};base64,{content.strip()}">'
        shown = f'{image}<p class="legend" aria-hidden="true">{alt}</p>'
    else:
        shown = _markdown(data["text/markdown"]) if "text/markdown" in data else _pre(text)
    return (
        f'<div class="output">{shown}</div>'
        if text or "text/html" in data or picture or "ename" in output
        else ""
    )


def uncoloured(text: str) -> str:
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def _pre(text: str) -> str:
    """Sentences wrap. Columns would be garbled by that, so they scroll."""
    kind = "columns" if re.search(r"\S  +\S", text) else "sentences"
    return f'<pre class="{kind}">{escape(uncoloured(text).rstrip())}</pre>'


def _cell(cell: Any, folder: Path) -> str:
    if cell.cell_type == "code":
        code: str = highlight(cell.source, PythonLexer(), HtmlFormatter())
        return code + "".join(map(output_html, cell.outputs))
    if cell.cell_type != "markdown":
        return _pre(cell.source)

    def embedded(source: re.Match[str]) -> str:
        name = unquote(unescape(source[1]))
        for kind, content in cell.get("attachments", {}).get(name.removeprefix("attachment:"), {}).items():
            return f' src="data:{kind};base64,{content}"'
        if name.startswith("data:") or not (folder / name).is_file():
            return source[0]
        content = base64.b64encode((folder / name).read_bytes()).decode()
        return f' src="data:{mimetypes.guess_type(name)[0]};base64,{content}"'

    return re.sub(r' src="([^"]*)"', embedded, _markdown(cell.source))


class _Renderer(mistune.HTMLRenderer):
    def heading(self, text: str, level: int, **attrs: Any) -> str:
        """With the id that JupyterLab gives it, so that one link serves both."""
        return super().heading(text, level, id=re.sub(r"<[^>]*>", "", text).replace(" ", "-"))


def _markdown(source: str) -> str:
    renderer = _Renderer(escape=False, allow_harmful_protocols=["attachment:"])
    return str(mistune.create_markdown(renderer=renderer, plugins=["table", "strikethrough", "url"])(source))


def _href(address: str, pages: Collection[str]) -> str:
    """A link to a notebook goes to its page. One to a file that is not beside this page becomes text."""
    path, mark, section = address.partition("#")
    if not path or re.match(r"\w+:", path):
        return f' href="{address}"'
    name = Path(path).name.removesuffix(".ipynb")
    return f' href="{name}.html{mark}{section}"' if unquote(name) in pages else ""
