"""The report as one HTML file with its figures inside: no script, and nothing to fetch."""

import json
from html import escape
from pathlib import Path

from ctxlab.accounting.content import Json
from ctxlab.audit import figures, tables, text
from ctxlab.views.style import png
from ctxlab.views.text import html_table

MOST_THREADS = 6  # In full. The others get one row.
MARK = "<!doctype html><!-- ctxlab audit -->"
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 1.5rem auto; padding: 0 1rem; }
h1, h2, h3, p { overflow-wrap: anywhere; line-height: 1.35; }
h1 { font-size: 1.6rem; }
h2 { font-size: 1.25rem; margin-top: 2rem; border-bottom: 1px solid #ccc; }
h3 { font-size: 1rem; margin-bottom: .3rem; }
img { max-width: 100%; margin-top: 1rem; }
table { display: block; overflow-x: auto; border-collapse: collapse; font-size: 14px; }
th, td { padding: .2rem .45rem; border-bottom: 1px solid #e5e5e5; text-align: right; white-space: nowrap; }
tr > :first-child { text-align: left; padding-left: 0; white-space: normal; overflow-wrap: anywhere; }
tr > :first-child { min-width: 9rem; }
pre { background: #f5f5f5; padding: .7rem; white-space: pre-wrap; overflow-wrap: anywhere; }
"""
_OWN_LINES = (
    "The hook's lines name the folder that ctxlab is in. <code>ctxlab hook --settings</code> prints them."
)


def write_page(report: Json, path: Path) -> None:
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if file.readline(100).strip() != MARK.encode():
                raise ValueError(f"{path} exists and is not an audit page, so it was left alone.")
    # A page gets passed around, so it names files without their folders.
    skipped = [_without_folder(each) for each in report["skipped"]]
    bill, *rest = text.items(report | {"skipped": skipped}, MOST_THREADS)
    title = escape(f"ctxlab audit: {', '.join(list(report['by_project'])[: tables.TOP])}")
    page = [
        MARK,
        '<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{title}</title><style>{STYLE}</style><h1>{escape(str(bill))}</h1>",
        *(_html(item) for item in rest if not isinstance(item, text.Hint)),
        "</html>\n",
    ]
    path.write_text("\n".join(page), encoding="utf-8", errors="replace")


def _without_folder(skipped: Json) -> Json:
    name = Path(skipped["file"]).name
    return skipped | {"file": name, "why": skipped["why"].replace(skipped["file"], name)}


def _html(item: text.Element) -> str:
    if isinstance(item, text.Drawing):
        figure = getattr(figures, item.name)(*item.arguments)
        return f'<img alt="{escape(str(figure.get_label()))}" src="data:image/png;base64,{png(figure)}">'
    if isinstance(item, tables.Table):
        return f"<h3>{escape(item.title)}</h3>{html_table(item.rows)}"
    if isinstance(item, text.Code):
        return _without_the_hook(json.loads(item)) if '"PreToolUse"' in item else f"<pre>{escape(item)}</pre>"
    tag = "h2" if isinstance(item, text.Heading) else "p"
    return f"<{tag}>{escape(item)}</{tag}>"


def _without_the_hook(settings: Json) -> str:
    rest = {key: value for key, value in settings.items() if key not in ("hooks", "permissions")}
    if denied := settings["permissions"].get("deny"):
        rest["permissions"] = {"deny": denied}
    return f"<pre>{escape(json.dumps(rest, indent=2))}</pre>" * bool(rest) + f"<p>{_OWN_LINES}</p>"
