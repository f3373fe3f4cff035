"""What `scorer.js` ranks by. Sphinx's index says only whether a page has a word, not how often or where."""

import json
import re
from functools import cache
from html import unescape
from pathlib import Path

from sphinx.search.en import SearchEnglish

_stem = cache(SearchEnglish({}).stem)


def add_words(site: Path) -> None:
    """Put each page's words, as stems, in front of the search index. Folded answers are left out."""
    pages = {}
    for path in sorted(site.rglob("*.html")):
        article = path.read_text(encoding="utf-8").partition("<article")[2].partition("</article>")[0]
        in_sight = re.sub(r"<(details|style|script)\b.*?</\1>", " ", article.partition(">")[2], flags=re.S)
        name = path.relative_to(site).with_suffix("").as_posix()
        pages[name] = {
            "name": _stems(path.stem.replace("_", " ")),
            "title": _stems(" ".join(_headings(in_sight, "1"))),
            "headings": _stems(" ".join(_headings(in_sight, "2-6"))),
            "text": _stems(in_sight),
        }
    index = site / "searchindex.js"
    index.write_text(f"var PageWords = {json.dumps(pages)};\n{index.read_text('utf-8')}", encoding="utf-8")


def _headings(html: str, levels: str) -> list[str]:
    return re.findall(rf"<h[{levels}]>(.*?)</h", html, flags=re.S)


def _stems(html: str) -> str:
    return " ".join(map(_stem, re.findall(r"\w+", unescape(re.sub(r"<[^>]*>", " ", html)).lower())))
