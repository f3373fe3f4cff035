"""The question bank: one TOML file a topic, in `data/questions`."""

import random
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from ctxlab.paths import DATA
from ctxlab.study.typed import Unit, agrees, read_number
from ctxlab.views.text import Unclear

FORMAT_VERSION = 1
LETTERS = "ABCDEF"


class Citation(NamedTuple):
    title: str
    url: str
    dated: date  # Of the copy that was read.


class Exam(NamedTuple):
    items: int
    minutes: int
    weights: dict[str, float]  # Each domain's official share, in percent.
    gaps: str  # What the questions leave out of the domains that they reach.


class Option(NamedTuple):
    text: str
    why: str
    right: bool


class Worked(NamedTuple):
    """A drill. The accounting code gives `value`; `arithmetic` is how to reach it by hand."""

    text: str
    value: float
    unit: Unit
    why: str
    arithmetic: str


@dataclass(frozen=True)
class Question:
    """Either `options` to choose from, or a `worked` number to type. Backticks in any text mark code."""

    id: str
    topic: str
    lesson: str
    section: str  # Empty if no lesson teaches it.
    objective: str
    domains: Mapping[str, str]  # By exam.
    source: Citation
    text: str
    options: tuple[Option, ...] = ()
    worked: Worked | None = None

    @property
    def key(self) -> str:
        """The letters of the right options."""
        return "".join(letter for letter, option in zip(LETTERS, self.options, strict=False) if option.right)

    @property
    def groups(self) -> list[str]:
        """What it can be practised under: its topic, and its domain in each exam."""
        return [self.topic, *(f"{exam}: {domain}" for exam, domain in self.domains.items())]

    @property
    def link(self) -> str:
        """Where the lesson shows it, relative to the folder of lessons."""
        return f"{self.lesson}.ipynb#{self.section.replace(' ', '-')}"

    def shuffled(self, rng: random.Random) -> Self:
        return replace(self, options=tuple(rng.sample(self.options, len(self.options))))

    def mark(self, response: str) -> bool:
        """Is this response right? It is letters, such as "AC", or a number as typed. No partial credit."""
        if self.worked:
            return agrees(read_number(response, self.worked.unit), self.worked.value, self.worked.unit)
        chosen = set(response.upper()) - set(", ")
        if len(chosen) != len(self.key) or not chosen <= set(LETTERS[: len(self.options)]):
            raise Unclear(f"Choose {len(self.key)} of the options.")
        return chosen == set(self.key)


def read_table(path: Path) -> dict[str, Any]:
    table = tomllib.loads(path.read_text(encoding="utf-8"))
    if table.get("version") != FORMAT_VERSION:
        raise ValueError(f"{path} is not in format version {FORMAT_VERSION}.")
    return table


@cache
def _references() -> dict[str, Any]:
    return read_table(DATA / "exam.toml")


def source(name: str) -> Citation:
    return Citation(*_references()["sources"][name])


def exams() -> dict[str, Exam]:
    return {name: Exam(**exam) for name, exam in _references()["exams"].items()}


def _domains(objective: str) -> dict[str, str]:
    paired = zip(_references()["exams"], _references()["objectives"][objective], strict=True)
    return {exam: domain for exam, domain in paired if domain}


@cache
def bank() -> tuple[Question, ...]:
    """Every written question. The files list right options first, so even here they come shuffled."""
    tables = [read_table(path) for path in sorted((DATA / "questions").glob("*.toml"))]
    return tuple(
        Question(
            entry["id"],
            table["topic"],
            entry.get("lesson", table.get("lesson", "")),
            entry.get("section", ""),
            entry["objective"],
            _domains(entry["objective"]),
            source(entry["source"]),
            entry["text"],
            tuple(
                Option(text, why, kind == "right") for kind in ("right", "wrong") for text, why in entry[kind]
            ),
        ).shuffled(random.Random(entry["id"]))
        for table in tables
        for entry in table["question"]
    )


def topics() -> list[str]:
    return list(dict.fromkeys(question.topic for question in bank()))


def covered(exam: str) -> dict[str, float]:
    """The weights of those domains of an exam that have questions."""
    if exam not in exams():
        raise ValueError(f"There is no exam {exam!r}. The exams are: {', '.join(exams())}.")
    reached = {question.domains.get(exam) for question in bank()}
    return {domain: weight for domain, weight in exams()[exam].weights.items() if domain in reached}


def groups() -> list[str]:
    return [*topics(), *(f"{exam}: {domain}" for exam in exams() for domain in covered(exam))]
