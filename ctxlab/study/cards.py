"""A question as HTML, for the notebook, the website and Anki."""

import csv
import html
import re
from pathlib import Path

from ctxlab.study.questions import LETTERS, Question, bank
from ctxlab.study.sittings import Sitting
from ctxlab.study.typed import written


def markup(text: str) -> str:
    # A dollar sign in an element of its own cannot open a formula.
    escaped = html.escape(text).replace("$", "<span>$</span>")
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped)


def stem(question: Question) -> str:
    ask = f"Answer in {question.worked.unit}." if question.worked else f"Choose {len(question.key)}."
    return f"<p>{markup(question.text)} <b>{ask}</b></p>"


def options(question: Question) -> list[str]:
    lettered = zip(LETTERS, question.options, strict=False)
    return [f"<b>{letter}.</b> {markup(option.text)}" for letter, option in lettered]


def front(question: Question) -> str:
    return stem(question) + "".join(f"<p>{option}</p>" for option in options(question))


def back(question: Question, *, link: bool = True) -> str:
    """The answer, the reason for every option, and where to read more."""
    if worked := question.worked:
        lines = [
            f"{worked.arithmetic} = <b>{markup(written(worked.value, worked.unit))}</b>",
            markup(worked.why),
        ]
    else:
        lines = [
            f"<b>{letter} is {'right' if option.right else 'wrong'}.</b> {markup(option.why)}"
            for letter, option in zip(LETTERS, question.options, strict=False)
        ]
    section, source = markup(f"{question.lesson}: {question.section}"), question.source
    domains = "; ".join(f"{exam}, {domain}" for exam, domain in question.domains.items())
    lesson = f"Lesson: {_anchor(question.link, section) if link else section}"
    lines.append(
        f"<small>{lesson if question.section else 'No lesson covers this, so read the source.'}<br>"
        f"Exam domain: {domains}<br>"
        f"Source: {_anchor(source.url, markup(source.title))}, as of {source.dated}</small>"
    )
    return "".join(f"<p>{line}</p>" for line in lines)


def _anchor(address: str, label: str) -> str:
    return f'<a href="{html.escape(address)}">{label}</a>'


def folded(question: Question) -> str:
    return f"{front(question)}<details><summary>Show the answer</summary>{back(question)}</details>"


def outcome(sitting: Sitting, index: int) -> str:
    """How one question went, opening to the reasons."""
    question = sitting.questions[index]
    verdict = {True: "Correct", False: "Missed", None: "Not answered"}[sitting.marks.get(index)]
    given = f"<p>You answered: {markup(sitting.responses[index])}</p>" if index in sitting.marks else ""
    return (
        f"<details><summary>{index + 1}. {verdict}: {question.topic}</summary>"
        f"{front(question)}{given}{back(question)}</details>"
    )


def results(sitting: Sitting) -> str:
    right, total = sum(sitting.marks.values()), len(sitting.questions)
    score = f"<p><b>{right} of {total} correct ({right / total:.0%}).</b> Open a question to see why.</p>"
    return score + "".join(outcome(sitting, index) for index in range(total))


def export_anki(path: str | Path) -> int:
    """Write the written questions as tab-separated text, and return how many. Never overwrites a file."""
    headers = [
        "separator:tab",
        "html:true",
        "notetype:Basic",
        "deck:ctxlab",
        "tags column:3",
        "guid column:4",
    ]
    try:
        with Path(path).expanduser().open("x", encoding="utf-8", newline="") as file:
            file.writelines(f"#{header}\n" for header in headers)
            csv.writer(file, delimiter="\t", lineterminator="\n").writerows(
                # With the same guid, a later import updates a note and keeps its schedule.
                (front(q), back(q, link=False), f"ctxlab::{q.topic.replace(' ', '_')}", f"ctxlab-{q.id}")
                for q in bank()
            )
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another name.") from None
    return len(bank())
