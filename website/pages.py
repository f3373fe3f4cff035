"""Sphinx's sources: the README, the manual, the lessons and the exam questions, all as MyST Markdown."""

import re
import shutil
from html import unescape
from pathlib import Path
from random import Random
from urllib.parse import unquote

import nbformat
from docutils.nodes import make_id
from myst_parser.mdit_to_docutils.base import default_slugify

from ctxlab.commands.page import output_html
from ctxlab.study.cards import folded
from ctxlab.study.questions import bank, topics
from ctxlab.study.sittings import drills

# The order of the manual. A page that is not named here goes at the end of the reference.
GUIDES = ["bill", "tradeoff", "probe", "own-data", "test-your-agent", "study", "running"]
REFERENCE = ["api", "audit", "recordings", "simulator", "models", "policies", "experiments", "agents"]
REFERENCE += ["servers", "tool-search", "skills", "hook", "formats"]
PROJECT = ["further-results", "methods", "performance", "development"]

_FENCE = "`" * 8  # Longer than any that a cell holds.
_LINK = re.compile(r"(?P<label>\[[^\]]*\])\((?P<path>[^\s():#]+)(?:#(?P<section>[^\s()]*))?\)")


def write_sources(root: Path, sources: Path) -> None:
    lessons = sorted((root / "notebooks").glob("*.ipynb"))
    manual = [path.relative_to(root / "docs").with_suffix("") for path in sorted(root.glob("docs/**/*.md"))]
    present = [path.as_posix() for path in manual]
    unplaced = [name for name in present if name not in GUIDES + REFERENCE + PROJECT]
    for path in (root / "README.md", root / "CHANGELOG.md", *lessons, *root.glob("docs/**/*.md")):
        _add(path, root, sources)

    def docs(names: list[str]) -> list[str]:
        return [f"docs/{name}" for name in names if name in present]

    questions = {topic: _add_questions(topic, sources) for topic in topics()}
    menu = {
        "Lessons": [f"{_title(path)} <notebooks/{path.stem}>" for path in lessons],
        "Exam questions": list(questions.values()),
        "Guides": ["Install and overview <README>", *docs(GUIDES)],
        "Reference": docs(REFERENCE + unplaced),
        "Project": [*docs(PROJECT), "CHANGELOG"],
    }
    front = Path(__file__).with_name("front.md").read_text(encoding="utf-8")
    with (sources / "index.md").open("w", encoding="utf-8") as index:
        index.write(
            front.format(
                lessons="\n".join(
                    f"- [{_title(path)}](notebooks/{path.stem}.md): {_question(path)}" for path in lessons
                ),
                questions="\n".join(f"- [{topic}]({name}.md)" for topic, name in questions.items()),
            )
        )
        for caption, entries in menu.items():
            index.write("\n" + _block("{toctree}", "\n".join([":hidden:", f":caption: {caption}", *entries])))


def _add(path: Path, root: Path, sources: Path) -> None:
    """Add a file, and every file of the checkout that it links to."""
    name = path.relative_to(root)
    target = sources / re.sub(r"\.ipynb$", ".md", str(name))
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, target)

    def relinked(link: re.Match[str]) -> str:
        label, address, section = link.groups()
        linked = (path.parent / unquote(address)).resolve()
        if not (linked.exists() and linked.is_relative_to(root)):
            return link[0]  # Sphinx reports it, unless it is only part of some code.
        if linked.is_dir():
            return label[1:-1]
        _add(linked, root, sources)
        if linked.suffix == ".ipynb":
            address, section = address.replace(".ipynb", ".md"), default_slugify(unquote(section or ""))
        return f"{label}({address}#{section})" if section else f"{label}({address})"

    if path.suffix == ".md":
        target.write_text(_LINK.sub(relinked, path.read_text(encoding="utf-8")), encoding="utf-8")
    elif path.suffix == ".ipynb":
        blocks = []
        for cell in nbformat.read(path, 4).cells:
            if cell.cell_type == "markdown":
                prose = re.sub(r"(?<=\]\(#)[^\s()]+", lambda to: default_slugify(unquote(to[0])), cell.source)
                blocks.append(_LINK.sub(relinked, prose))
            elif cell.cell_type == "code":
                shown = filter(str.strip, map(output_html, cell.outputs))
                blocks += [_block("python", cell.source), *map(_raw, shown)]
        target.write_text("\n\n".join(blocks), encoding="utf-8")


def _add_questions(topic: str, sources: Path) -> str:
    blocks = [
        f"# {topic}",
        "Unofficial and model-written: none is a real exam item. For scores, review and a timed mock, "
        "see [the study guide](../docs/study.md).",
    ]
    for kind, pool in (("Question", bank()), ("Drill", drills(Random(0)))):
        for number, question in enumerate((q for q in pool if q.topic == topic), 1):
            blocks += [f"## {kind} {number}", _raw(f'<div class="output">{folded(question)}</div>')]
    name = f"questions/{make_id(topic)}"
    (sources / "questions").mkdir(exist_ok=True)
    (sources / f"{name}.md").write_text("\n\n".join(blocks), encoding="utf-8")
    return name


def _title(lesson: Path) -> str:
    """Such as "02 Context rot". Its own heading is a whole question, too long for a menu."""
    number, _, words = lesson.stem.partition("_")
    return f"{number} {words.replace('_', ' ').capitalize()}"


def _question(lesson: Path) -> str:
    return str(nbformat.read(lesson, 4).cells[0].source.partition("\n")[0].lstrip("# "))


def _raw(html: str) -> str:
    """HTML as it is, but for its links to lessons."""

    def relinked(link: re.Match[str]) -> str:
        section = make_id(unquote(unescape(link[2] or "")))
        return f'href="../notebooks/{link[1]}.html#{section}"'

    return _block("{raw} html", re.sub(r'href="(\w+)\.ipynb(#[^"]*)?"', relinked, html))


def _block(kind: str, content: str) -> str:
    return f"{_FENCE}{kind}\n{content}\n{_FENCE}\n"
