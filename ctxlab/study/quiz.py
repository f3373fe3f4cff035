"""The quiz widgets. Each starts idle: nothing is drawn at random, read or saved until a button is pressed."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

import ipywidgets as widgets

from ctxlab.study import sittings
from ctxlab.study.cards import back, front, markup, stem
from ctxlab.study.questions import LETTERS, exams, topics
from ctxlab.study.sittings import Sitting
from ctxlab.study.typed import Unclear
from ctxlab.views.controls import Panel, menu

ALL_TOPICS, DRILLS_ONLY = "All topics", "Drills only"


def prose(page: str) -> str:
    return f'<div style="line-height:1.5;max-width:52em">{page}</div>'


def button(label: str, action: Callable[[], None], notice: Any) -> Any:
    """A button whose errors appear in `notice`. From a callback they would reach only Jupyter's log."""
    made = widgets.Button(description=label, layout={"width": "auto"})
    made.on_click(lambda _: _guarded(action, notice))
    return made


def _guarded(action: Callable[[], None], notice: Any) -> None:
    notice.value = ""
    try:
        action()
    except Exception as error:
        notice.value = prose(f'<b role="alert">{markup(str(error))}</b>')


class Quiz(Panel):
    """Practice: each answer is marked and explained before the next question."""

    def __init__(self, settings: Sequence[Any], start: str, begin: Callable[[], Sitting], still: str) -> None:
        self.begin, self.sitting, self.index, self.chosen = begin, Sitting([]), 0, ""
        self.notice, self.page = widgets.HTML(), widgets.VBox()
        # The parts are made once and reused, since a widget that is merely dropped stays alive in the kernel.
        self.status, self.stem, self.feedback, self.box = (
            *(widgets.HTML() for _ in range(3)),
            widgets.Text(),
        )
        self.box.placeholder = "Your answer"
        self.letters = {
            letter: button(letter, partial(self.choose, letter), self.notice) for letter in LETTERS
        }
        self.rows = [widgets.HBox([made, widgets.HTML()]) for made in self.letters.values()]
        for made in self.letters.values():
            made.layout = {"width": "4em", "min_width": "4em"}
        self.controls = {
            label: button(label, action, self.notice) for label, action in self.actions().items()
        }
        self.bar = widgets.HBox(list(self.controls.values()))
        top = widgets.HBox([*settings, button(start, self.start, self.notice)])
        super().__init__([top, self.page, self.notice], {"text/plain": still})

    def actions(self) -> dict[str, Callable[[], None]]:
        return {"Check": self.check, "Next": lambda: self.go(self.index + 1)}

    def start(self) -> None:
        self.sitting = self.begin()
        self.go(0)

    def go(self, index: int) -> None:
        if index >= len(self.sitting.questions):
            return self.finish()
        self.index, question = index, self.sitting.questions[index]
        self.stem.value, self.feedback.value, self.box.value = prose(stem(question)), "", ""
        for row, option in zip(self.rows, question.options, strict=False):
            row.children[1].value = prose(markup(option.text))
        inputs = self.rows[: len(question.options)] or [self.box]
        self.page.children = [self.status, self.stem, *inputs, self.bar, self.feedback]
        self.chosen = self.sitting.responses.get(index, "")
        self.refresh()

    def choose(self, letter: str) -> None:
        wanted = len(self.sitting.questions[self.index].key)
        self.chosen = (
            self.chosen.replace(letter, "") if letter in self.chosen else (self.chosen + letter)[-wanted:]
        )
        self.refresh()

    def refresh(self) -> None:
        for letter, made in self.letters.items():
            made.button_style, made.icon = ("primary", "check") if letter in self.chosen else ("", "")
        self.status.value = (
            f"<b>Question {self.index + 1} of {len(self.sitting.questions)}</b> · {self.detail()}"
        )
        self.lock()

    def detail(self) -> str:
        return self.sitting.questions[self.index].topic

    def lock(self) -> None:
        for control in (*self.letters.values(), self.box, self.controls["Check"]):
            control.disabled = self.index in self.sitting.marks

    def check(self) -> None:
        if self.index in self.sitting.marks:  # A double click arrives before the button is disabled.
            return
        question = self.sitting.questions[self.index]
        right = self.sitting.respond(self.index, self.box.value if question.worked else self.chosen)
        self.feedback.value = prose(f"<p><b>{'Correct' if right else 'Not quite'}.</b></p>{back(question)}")
        self.refresh()

    def finish(self) -> None:
        self.feedback.value = prose(_results(self.sitting) if self.sitting.questions else "Nothing is due.")
        self.page.children = [self.feedback]


class Mock(Quiz):
    """Under the clock: answers can be changed, and nothing is explained until the end."""

    def actions(self) -> dict[str, Callable[[], None]]:
        def move(step: int) -> None:
            if self.running():
                self.go((self.index + step) % len(self.sitting.questions))

        return {"Previous": partial(move, -1), "Next": partial(move, 1), "Finish": self.finish}

    def start(self) -> None:
        if len(self.page.children) > 1 and self.running():
            raise ValueError("Finish this mock before you start another.")
        super().start()
        self.tick(self.sitting)

    def running(self) -> bool:
        if not self.sitting.seconds_left:
            self.finish()
        return self.sitting.seconds_left > 0

    def tick(self, sitting: Sitting) -> None:
        if sitting is self.sitting and self.running():
            self.refresh()
            with suppress(RuntimeError):  # Outside a kernel there is no loop, and each click checks the time.
                asyncio.get_running_loop().call_later(1, self.tick, sitting)

    def choose(self, letter: str) -> None:
        if self.running():
            super().choose(letter)
            try:
                self.sitting.respond(self.index, self.chosen)
            except Unclear:
                self.sitting.withdraw(self.index)
            self.refresh()

    def detail(self) -> str:
        minutes, seconds = divmod(math.ceil(self.sitting.seconds_left), 60)
        return f"{len(self.sitting.marks)} answered · {minutes}:{seconds:02} left"

    def lock(self) -> None:
        """Nothing locks while the clock runs."""

    def finish(self) -> None:
        self.sitting.deadline = -math.inf
        super().finish()


def _results(sitting: Sitting) -> str:
    right, total = sum(sitting.marks.values()), len(sitting.questions)
    parts = [f"<p><b>{right} of {total} correct ({right / total:.0%}).</b> Open a question to see why.</p>"]
    for index, question in enumerate(sitting.questions):
        verdict = {True: "Correct", False: "Missed", None: "Not answered"}[sitting.marks.get(index)]
        given = f"<p>You answered: {markup(sitting.responses[index])}</p>" if index in sitting.marks else ""
        parts.append(
            f"<details><summary>{index + 1}. {verdict}: {question.topic}</summary>"
            f"{front(question)}{given}{back(question)}</details>"
        )
    return "".join(parts)


def practice_quiz() -> Quiz:
    topic = menu([ALL_TOPICS, DRILLS_ONLY, *topics()])

    def begin() -> Sitting:
        chosen = topic.value if topic.value in topics() else None
        return sittings.practice(Random(), chosen, only_drills=topic.value == DRILLS_ONLY)

    return Quiz(
        [topic], "Start practice", begin, "With a kernel running: pick a topic and press Start practice."
    )


def review_quiz() -> Quiz:
    still = "With a kernel running: press Start review for the questions that are due."
    return Quiz([], "Start review", lambda: sittings.review(Random()), still)


def mock_exam() -> Mock:
    exam = menu(list(exams()))
    count = widgets.Dropdown(options=[(f"{n} questions", n) for n in (10, 20, 30, 50)], value=20)
    still = "With a kernel running: pick an exam and a length, and press Start mock."
    return Mock([exam, count], "Start mock", lambda: sittings.mock(Random(), exam.value, count.value), still)
