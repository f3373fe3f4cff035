"""The website, and the pages from `ctxlab run`."""

import json
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from playwright.sync_api import expect

from ctxlab.commands.notebooks import shipped
from ctxlab.commands.page import page as page_of
from ctxlab.study.cards import markup
from ctxlab.study.questions import bank
from website.build import build
from website.check import problems_in
from website.search import add_words

pytestmark = pytest.mark.filterwarnings("ignore:::myst_parser")
ROOT = Path(__file__).parents[1]
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "project"  # GitHub Pages serves a site below the root.
    return folder, build(ROOT, folder)


@pytest.fixture
def site(built):
    return built[0]


@pytest.fixture(scope="module")
def run_pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for lesson in shipped():
        html = page_of(nbformat.read(lesson, 4), lesson, [path.stem for path in shipped()])
        (folder / f"{lesson.stem}.html").write_text(html, encoding="utf-8")
    return folder


def read(path):
    return path.read_text(encoding="utf-8")


def test_the_site_is_sound(built):
    assert not built[1], "\n".join(built[1])


def test_every_lesson_and_page_is_in_the_menu(site):
    sources = [*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb"), ROOT / "CHANGELOG.md"]
    menu = set(re.findall(r'class="toctree-l1"><a [^>]*href="([^"]+)"', read(site / "index.html")))
    assert menu >= {path.relative_to(ROOT).with_suffix(".html").as_posix() for path in sources}


def test_the_front_page_offers_lessons_and_questions_before_installation(site):
    front = read(site / "index.html").partition("<article")[2]
    front = re.sub(r"</?span[^>]*>", "", front)
    assert front.index("notebooks/02_") < front.index("questions/") < front.index("make lab")


def test_every_question_is_there_with_its_answer_folded(site):
    everything = "".join(map(read, site.glob("questions/*.html")))
    in_sight = re.sub(r"<details>.*?</details>", "", everything)
    for question in bank():
        assert markup(question.text) in in_sight
        assert all(markup(o.why) in everything and markup(o.why) not in in_sight for o in question.options)


@pytest.mark.parametrize("lesson", shipped(), ids=lambda path: path.stem)
def test_a_lesson_keeps_its_figures_and_folds_its_solutions(site, run_pages, lesson):
    cells = [cell for cell in json.loads(lesson.read_bytes())["cells"] if cell["cell_type"] == "code"]
    figures = sum("image/png" in output.get("data", {}) for cell in cells for output in cell["outputs"])
    exercises = sum("".join(cell["source"]).count('.check("")') for cell in cells)
    for html in (read(site / "notebooks" / f"{lesson.stem}.html"), read(run_pages / f"{lesson.stem}.html")):
        assert html.count("<img ") >= figures
        assert len(re.findall(r"<summary[^>]*>[^<]*[Ss]olution", html)) == exercises > 0


def test_the_pages_from_run_are_sound(run_pages):
    assert problems_in(run_pages) == []


def test_a_new_page_and_lesson_appear_and_their_faults_fail_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr("website.pages.topics", list)
    root, folder = tmp_path / "checkout", tmp_path / "site"
    for name in ("docs", "notebooks"):
        (root / name).mkdir(parents=True)
    shutil.copy(ROOT / "docs" / "context-rot.png", root / "docs" / "a.png")
    (root / "README.md").write_text("# Home\n\n[fine](notebooks/12_new.ipynb#It's-here,-too)")
    (root / "CHANGELOG.md").write_text("# Changes\n\n[fine](README.md#home)")
    faults = "[a](gone.md) [b](../README.md#nowhere) ![](a.png) ![c](https://example.org/far.png)"
    (root / "docs" / "novel.md").write_text(f"# Novel\n\n{faults}")
    cells = [new_markdown_cell("# New\n\n## It's here, too")]
    nbformat.write(new_notebook(cells=cells), root / "notebooks" / "12_new.ipynb")

    problems = build(root, folder)
    assert all(problem.startswith("docs/novel.") for problem in problems)
    for sign in ("gone.md", "nowhere", "no alt text", "far.png from another host"):
        assert sign in "\n".join(problems)
    assert 'href="docs/novel.html"' in read(folder / "index.html") and "12 New" in read(folder / "index.html")
    assert "something other than this site" in build(root, root / "docs")[0]
    assert (root / "docs" / "novel.md").exists()


@pytest.mark.parametrize(
    ("html", "problem"),
    [
        ('<a href="gone.html">', "broken link to gone.html"),
        ('<a href="/a.html">', "broken link to /a.html"),
        ('<a href="a.html#gone">', "broken anchor in a.html#gone"),
        ('<img src="data:,">', "no alt text for data:,"),
        ('<script src="//example.org/a.js"></script>', "loads //example.org/a.js from another host"),
        ('<link rel="stylesheet" href="https://example.org">', "loads https://example.org from another host"),
        ("<style>@import 'https://example.org';</style>", "loads https://example.org from another host"),
        ('<p style="background: url(//example.org)">', "loads //example.org from another host"),
    ],
)
def test_each_fault_is_found(tmp_path, html, problem):
    sound = '<a id="é" href="#%C3%A9"></a><a href="https://example.org"></a>'
    (tmp_path / "a.html").write_text(sound + html, encoding="utf-8")
    assert problems_in(tmp_path) == [f"a.html: {problem}"]


def test_a_page_of_your_own_notebook(tmp_path):
    (tmp_path / "my plot.png").write_bytes(b"pixels")
    prose = new_markdown_cell(
        "## A & B\n[ran](b.ipynb#Top) [did not](c.ipynb) [doc](../docs/a.md) [web](https://example.org)\n"
        "![file](my%20plot.png) ![pasted](attachment:p.png)",
        attachments={"p.png": {"image/png": PIXEL}},
    )
    outputs = [
        new_output("stream", text="<script>\x1b[31m"),
        new_output("display_data", {"image/png": PIXEL, "text/plain": 'a "b"'}),
        new_output("error", ename="ValueError", evalue="no <such> file", traceback=["a long way down"]),
    ]
    html = page_of(
        new_notebook(cells=[prose, new_code_cell("1", outputs=outputs)]), tmp_path / "a.ipynb", ["b"]
    )
    assert re.findall(r'href="([^"]*)"', html) == ["b.html#Top", "https://example.org"]
    assert re.findall(r"data:image/png;base64,([^\"]*)", html) == ["cGl4ZWxz", PIXEL, PIXEL]
    assert 'id="A-&amp;-B"' in html and 'alt="a &quot;b&quot;"' in html and ">&lt;script&gt;</pre>" in html
    assert "<summary>ValueError: no &lt;such&gt; file</summary>" in html


@pytest.fixture
def address(site):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{site.name}"
        server.shutdown()


@pytest.fixture
def phone(page):
    """A screen 390 pixels wide, in a browser that refuses every other host. Asking for one fails the test."""
    refused = []

    def refuse(route):
        refused.append(route.request.url)
        route.abort()

    page.set_viewport_size({"width": 390, "height": 844})
    page.route(lambda url: urlsplit(url).hostname not in (None, "127.0.0.1"), refuse)
    yield page
    assert refused == []


@pytest.mark.system
def test_a_page_from_run_asks_no_other_host_whatever_the_notebook_shows(phone, tmp_path):
    shown = '<script src="https://example.org/a.js"></script><img src="https://example.org/a.png"><b>Here</b>'
    cell = new_code_cell("1", outputs=[new_output("display_data", {"text/html": shown})])
    (tmp_path / "a.html").write_text(page_of(new_notebook(cells=[cell]), tmp_path / "a.ipynb", []))
    phone.goto((tmp_path / "a.html").as_uri())
    expect(phone.get_by_text("Here")).to_be_visible()


def search(page, address, query):
    page.goto(f"{address}/search.html?q={query}")
    expect(page.get_by_text("Search finished")).to_be_visible()
    return [link.get_attribute("href") for link in page.locator("#search-results a").all()]


@pytest.mark.system
def test_search_puts_the_lessons_first_and_shows_no_excerpt(phone, address):
    pages = search(phone, address, "compaction")
    assert {page[:12] for page in pages[:3]} == {"notebooks/07", "notebooks/09", "notebooks/12"}
    assert "questions/compaction.html" in pages
    expect(phone.locator("#search-results a").first).to_contain_text("Lesson 07: ")
    expect(phone.locator("#search-results .context")).to_have_count(0)


@pytest.mark.system
def test_search_starts_with_the_page_that_is_most_about_the_query(phone, address):
    best = {
        "cache": "notebooks/03",
        "Prompt caching": "notebooks/03",
        "tool search": "notebooks/04",
        "subagent": "notebooks/08",
        "turn 50": "notebooks/12",
        "plan mode": "questions/working-in-claude-code",  # Some lessons have "plan" and "model".
    }
    assert {query: search(phone, address, query)[0][: len(page)] for query, page in best.items()} == best


def test_a_folded_answer_adds_nothing_to_a_pages_rank(tmp_path):
    page = "<article><h1>Caching</h1><p>Which rules?</p><details>The second.</details></article>"
    (tmp_path / "a.html").write_text(f"<nav>Menu</nav>{page}", encoding="utf-8")
    (tmp_path / "searchindex.js").write_text("", encoding="utf-8")
    add_words(tmp_path)
    assert '"text": "cach which rule"' in read(tmp_path / "searchindex.js")


@pytest.mark.system
def test_search_finds_a_question_whose_answer_folds_out_and_leads_to_its_lesson(phone, address):
    question = next(question for question in bank() if question.id == "built-in-output-cap")
    phone.goto(f"{address}/index.html")
    phone.locator("label.nav-overlay-icon").click()
    phone.get_by_placeholder("Search").fill("traceback abridged")
    phone.keyboard.press("Enter")
    phone.locator("#search-results a[href*='questions/tool-output']").click()
    card = phone.locator(".output", has_text="400,000 characters")
    expect(card.get_by_text("is right")).to_be_hidden()
    card.get_by_text("Show the answer").click()
    card.get_by_role("link", name=question.section).click()
    expect(phone.get_by_role("heading", name=question.section)).to_be_in_viewport()


# What reaches past the screen's edge, unless it is inside a box that scrolls.
OVERFLOWING = """() => {
    document.querySelectorAll("details").forEach(details => details.open = true);
    const scrolls = box => box !== document.body
        && (getComputedStyle(box).overflowX === "auto" || scrolls(box.parentElement));
    return [...document.querySelectorAll("article *, body > main *")]
        .filter(box => box.getBoundingClientRect().right > 391 && !scrolls(box.parentElement))
        .map(box => box.outerHTML.slice(0, 80))
        .concat(document.documentElement.scrollWidth > 390 ? ["the page"] : []);
}"""


@pytest.mark.system
def test_nothing_overflows_a_phone(phone, site, run_pages, address):
    pages = [f"{address}/{path.relative_to(site).as_posix()}" for path in site.rglob("*.html")]
    for url in pages + [path.as_uri() for path in run_pages.iterdir()]:
        phone.goto(url)
        assert phone.evaluate(OVERFLOWING) == [], url
        assert phone.evaluate("[...document.images].every(image => image.naturalWidth > 0)"), url
    phone.evaluate("document.querySelector('main p').style.width = '500px'")
    assert "the page" in phone.evaluate(OVERFLOWING)
