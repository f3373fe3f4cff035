"""Checks a folder of pages: links arrive, images have alt text, and nothing loads from another host."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

_IN_CSS = re.compile(r"""(?:url\(\s*["']?|@import\s*["'])([^"')\s]+)""")


class _Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.ids: set[str] = {""}
        self.links: list[str] = []
        self.loads: list[str] = []
        self.undescribed: list[str] = []
        text = path.read_text(encoding="utf-8")
        self.feed(f"<style>{text}</style>" if path.suffix == ".css" else text)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = {name: value or "" for name, value in attrs}
        self.ids.add(given.get("id", ""))
        if "href" in given:
            (self.links if tag == "a" else self.loads).append(given["href"])
        self.loads += [given[name] for name in ("src", "poster", "data") if name in given]
        self.loads += re.findall(r"(?:^|,\s)\s*(\S+)", given.get("srcset", ""))
        self.loads += _IN_CSS.findall(given.get("style", ""))
        # Sphinx fills in a missing alt text with the file's name, and matplotlib with the figure's size.
        alt, source = given.get("alt", "").strip(), given.get("src", "")
        if tag == "img" and (alt in ("", source) or alt.startswith("<Figure size")):
            self.undescribed.append(source[:60])

    def handle_data(self, data: str) -> None:
        if self.cdata_elem == "style":
            self.loads += _IN_CSS.findall(data)


def problems_in(folder: Path) -> list[str]:
    folder = folder.resolve()
    pages = {path: _Page(path) for path in sorted(folder.rglob("*")) if path.suffix in (".html", ".css")}
    return [
        f"{path.relative_to(folder)}: {problem}"
        for path in pages
        for problem in dict.fromkeys(_problems(path, pages, folder))
    ]


def _problems(path: Path, pages: dict[Path, _Page], folder: Path) -> Iterator[str]:
    page = pages[path]
    yield from (f"no alt text for {source}" for source in page.undescribed)
    yield from (f"loads {address} from another host" for address in page.loads if urlsplit(address).netloc)
    for address in page.links + page.loads:
        parts = urlsplit(address)
        if parts.scheme or parts.netloc:
            continue
        target = (path.parent / unquote(parts.path)).resolve() if parts.path else path
        if not (target.is_file() and target.is_relative_to(folder)):
            yield f"broken link to {address}"
        elif target in pages and unquote(parts.fragment) not in pages[target].ids:
            yield f"broken anchor in {address}"
