"""Sphinx's settings."""

from pathlib import Path

from ctxlab import __version__
from ctxlab.paths import DATA

project = html_title = "ctxlab"
release = __version__
extensions = ["myst_parser"]
myst_heading_anchors = 4
myst_enable_extensions = ["strikethrough"]
smartquotes = False  # It would turn an option's two hyphens into a dash.
highlight_language = "text"
suppress_warnings = [
    "misc.highlighting_failure",  # An abridged example is still shown, only without colour.
    "toc.not_included",  # A Markdown file outside docs/ that a page links to.
]

html_theme = "furo"
html_static_path = ["ctxlab.css", str(DATA / "outputs.css")]
html_css_files = ["outputs.css", "ctxlab.css"]
html_search_scorer = str(Path(__file__).with_name("scorer.js"))
html_show_search_summary = False  # An excerpt of a page could show a folded answer.
html_show_copyright = html_show_sourcelink = html_use_index = False
html_theme_options: dict[str, list[str]] = {"top_of_page_buttons": []}
