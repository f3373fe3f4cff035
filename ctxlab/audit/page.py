"""The report as one HTML file with its figures inside: no script, and nothing to fetch."""

from html import escape
from pathlib import Path

from ctxlab.audit import figures as draw
from ctxlab.audit import text
from ctxlab.audit.report import Report
from ctxlab.views.style import png

MOST_THREADS = 6  # In full. The others get one row.
HEAD = """<!doctype html><!-- ctxlab audit -->
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>ctxlab audit</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc; }
img { max-width: 100%; margin-top: 1rem; }
table { display: block; overflow-x: auto; border-collapse: collapse; font-size: 14px; }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #e5e5e5; text-align: right; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
pre { background: #f5f5f5; padding: .7rem; white-space: pre-wrap; }
</style>
<h1>ctxlab audit</h1>
"""


def write_page(report: Report, path: Path) -> None:
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if file.readline(100).strip() != HEAD.splitlines()[0].encode():
                raise ValueError(f"{path} exists and is not an audit page, so it was left alone.")
    page = HEAD + "\n".join(map(_html, text.items(report, MOST_THREADS))) + "\n</html>\n"
    path.write_text(page, encoding="utf-8", errors="replace")


def _html(item: text.Item) -> str:
    if isinstance(item, text.Drawing):
        figure = getattr(draw, item.name)(*item.arguments)
        return f'<img alt="{escape(str(figure.get_label()))}" src="data:image/png;base64,{png(figure)}">'
    if isinstance(item, text.Table):
        tags = ["th", *["td"] * (len(item.rows) - 1)]
        rows = (
            "".join(f"<{t}>{escape(c)}</{t}>" for c in row) for t, row in zip(tags, item.rows, strict=True)
        )
        return f"<h3>{escape(item.title)}</h3><table><tr>{'</tr>\n<tr>'.join(rows)}</tr></table>"
    tag = {text.Heading: "h2", text.Code: "pre"}.get(type(item), "p")
    return f"<{tag}>{escape(item)}</{tag}>"
