"""The quiz widgets. Each starts idle: nothing is drawn at random, read or saved until a button is pressed."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

import ipywidgets as widgets

from ctxlab.study import cards, progress, sittings
from ctxlab.study.questions import LETTERS, Question, exams, groups
from ctxlab.study.sittings import Sitting
from ctxlab.views.controls import Panel, menu
from ctxlab.views.text import Unclear

ALL_TOPICS, DRILLS_ONLY = "All topics", "Drills only"
DOUBLE_CLICK_SECONDS = 0.5

# A checkbox's label is one clipped line unless it is told otherwise.
_STYLE = """<style>
.ctxlab-option { height: auto; width: auto; max-width: 52em; }
.ctxlab-option label.widget-label-basic { white-space: normal; line-height: 1.5; padding: .3em 0; }
</style>"""


def prose(page: str) -> str:
    return f'<div style="line-height:1.5;max-width:52em">{page}</div>'


def button(
    label: str, action: Callable[[], None], notice: Any, ready: Callable[[], bool] = lambda: True
) -> Any:
    """A button whose errors appear in `notice`. From a callback they would reach only Jupyter's log."""
    made = widgets.Button(description=label, layout={"width": "auto", "flex": "none"})
    made.on_click(lambda _: _guarded(action, notice) if ready() else None)
    return made


def _guarded(action: Callable[[], None], notice: Any) -> None:
    notice.value = ""
    try:
        action()
    except Exception as error:
        notice.value = _alert(str(error))


def _alert(words: str) -> str:
    return prose(f'<b role="alert">{cards.markup(words)}</b>')


class Quiz(Panel):
    """Practice: an answer is marked once, by Check, Enter or Next."""

    def __init__(self, settings: Sequence[Any], start: str, begin: Callable[[], Sitting]) -> None:
        self.begin, self.sitting, self.turned_at = begin, Sitting([]), -math.inf
        self.notice, self.page = widgets.HTML(), widgets.VBox()
        top = widgets.HBox([*settings, button(start, self.start, self.notice, self.settled)])
        super().__init__([top, self.page, self.notice], {"text/plain": f"In JupyterLab, press {start} here."})

    def make_parts(self) -> None:
        """Left until the first start, since papermill can stall on an `Output` widget."""
        self.status, self.stem = widgets.HTML(), widgets.HTML()
        self.feedback = widgets.Output()  # Unlike in an `HTML` widget, its links open in this JupyterLab.
        self.box = widgets.Text(placeholder="Your answer", continuous_update=False)
        self.box.on_msg(self.entered)
        self.options = {
            letter: widgets.Checkbox(indent=False, description_allow_html=True).add_class("ctxlab-option")
            for letter in LETTERS
        }
        for letter, option in self.options.items():
            option.observe(partial(self.toggled, letter), "value")
        self.bar = self.buttons(self.actions())
        self.choice = self.buttons(
            {"Answer them": lambda: self.go(self.sitting.blank[0]), "Finish anyway": self.finish}
        )

    def buttons(self, actions: dict[str, Callable[[], None]]) -> Any:
        return widgets.HBox(
            [button(label, action, self.notice, self.settled) for label, action in actions.items()]
        )

    def turn_page(self, *children: Any) -> None:
        self.page.children, self.turned_at = children, time.monotonic()

    def settled(self) -> bool:
        """False just after a page turns, when a double click's second half would land on the new page."""
        return time.monotonic() - self.turned_at >= DOUBLE_CLICK_SECONDS

    def actions(self) -> dict[str, Callable[[], None]]:
        return {"Check": self.check, "Next": self.next}

    @property
    def index(self) -> int:
        return self.sitting.index

    @property
    def ticked(self) -> dict[int, str]:
        return self.sitting.ticked

    @property
    def question(self) -> Question:
        return self.sitting.questions[self.index]

    @property
    def response(self) -> str:
        letters = "".join(sorted(self.ticked.get(self.index, "")))
        return str(self.box.value).strip() if self.question.worked else letters

    @property
    def locked(self) -> bool:
        return self.index in self.sitting.marks

    def start(self) -> None:
        if not self.page.children:
            self.make_parts()
        self.page.children = [self.feedback]
        self.explain("")
        self.sitting = self.next_sitting()
        self.go(self.sitting.index)

    def next_sitting(self) -> Sitting:
        return self.begin()

    def go(self, index: int) -> None:
        self.sitting.index = index
        self.stem.value, self.box.value = _STYLE + prose(cards.stem(self.question)), ""
        for checkbox, label in zip(self.options.values(), cards.options(self.question), strict=False):
            checkbox.description = label
        inputs = list(self.options.values())[: len(self.question.options)] or [self.box]
        self.explain("")
        self.refresh()
        self.turn_page(self.status, self.stem, *inputs, self.bar, self.feedback)

    def refresh(self) -> None:
        for letter, checkbox in self.options.items():
            checkbox.value = letter in self.ticked.get(self.index, "")
        for control in (*self.options.values(), self.box):
            control.disabled = self.locked
        self.show_status()

    def show_status(self) -> None:
        place = f"Question {self.index + 1} of {len(self.sitting.questions)}"
        self.status.value = f"<b>{place}</b> · {self.detail()}"

    def detail(self) -> str:
        return self.question.topic

    def explain(self, page: str) -> None:
        output = {"output_type": "display_data", "data": {"text/html": prose(page)}, "metadata": {}}
        self.feedback.outputs = (output,) if page else ()

    def toggled(self, letter: str, change: Any) -> None:
        if change.new != (letter in self.ticked.get(self.index, "")):  # By the learner, not by `refresh`.
            _guarded(partial(self.choose, letter) if self.settled() else self.refresh, self.notice)

    def choose(self, letter: str) -> None:
        """Tick or untick an option. One tick too many lets go of the earliest."""
        before, wanted = self.ticked.get(self.index, ""), len(self.question.key)
        if not self.locked:
            after = before.replace(letter, "") if letter in before else before + letter
            self.ticked[self.index] = after[-wanted:]
        self.refresh()

    def entered(self, *_: object) -> None:
        # The browser reports Enter just before it reports the text.
        asyncio.get_running_loop().call_later(0.2, _guarded, self.check, self.notice)

    def check(self) -> None:
        if not self.locked:
            right = self.sitting.respond(self.index, self.response)
            self.explain(f"<p><b>{'Correct' if right else 'Not quite'}.</b></p>{cards.back(self.question)}")
            self.refresh()

    def next(self) -> None:
        left, unchecked = self.index, bool(self.response) and not self.locked
        if unchecked:
            self.check()
        if later := [index for index in self.sitting.blank if index > left]:
            self.go(later[0])
            self.explain(cards.outcome(self.sitting, left) if unchecked else "")
        else:
            self.ask_to_finish()

    def ask_to_finish(self) -> None:
        if not self.sitting.blank:
            return self.finish()
        numbers = ", ".join(str(index + 1) for index in self.sitting.blank)
        self.stem.value = _alert(f"Questions not answered yet: {numbers}. Finish without them?")
        self.turn_page(self.status, self.stem, self.choice)

    def finish(self) -> None:
        self.explain(cards.results(self.sitting))
        self.turn_page(self.feedback)


class Mock(Quiz):
    """Under the clock: answers can be changed, and nothing is explained until the end.

    It is saved at each click, and the start button takes it up again after a reload or in a new kernel.
    """

    def actions(self) -> dict[str, Callable[[], None]]:
        def move(step: int) -> None:
            if self.running():
                self.go((self.index + step) % len(self.sitting.questions))

        return {"Previous": partial(move, -1), "Next": partial(move, 1), "Finish": self.ask_to_finish}

    @property
    def locked(self) -> bool:
        return not self.sitting.seconds_left

    def start(self) -> None:
        if len(self.page.children) > 1 and self.running():
            raise ValueError("Finish this mock before you start another.")
        super().start()
        self.tick(self.sitting)
        if self.locked:  # Its time ran out while the learner was away, and now they have seen the score.
            progress.forget_mock(self.sitting.id)

    def next_sitting(self) -> Sitting:
        saved = sittings.unfinished_mock()
        if not saved or saved.id == self.sitting.id:
            return self.begin()
        state = "Its clock kept running" if saved.seconds_left else "Its time ran out"
        self.notice.value = _alert(f"This is the mock that you had not finished. {state}.")
        return saved

    def go(self, index: int) -> None:
        super().go(index)
        sittings.save_mock(self.sitting)

    def running(self) -> bool:
        if self.locked:
            self.finish()
        return not self.locked

    def tick(self, sitting: Sitting) -> None:
        if sitting is self.sitting and self.running():
            self.show_status()
            with suppress(RuntimeError):  # Outside a kernel there is no loop, and each click checks the time.
                asyncio.get_running_loop().call_later(1, self.tick, sitting)

    def choose(self, letter: str) -> None:
        if self.running():
            super().choose(letter)
            try:
                self.sitting.respond(self.index, self.response)
            except Unclear:
                self.sitting.withdraw(self.index)
            sittings.save_mock(self.sitting)
            self.show_status()

    def detail(self) -> str:
        minutes, seconds = divmod(math.ceil(self.sitting.seconds_left), 60)
        return f"{len(self.sitting.marks)} answered · {minutes}:{seconds:02} left"

    def finish(self) -> None:
        if not self.locked:  # When the clock ends it nobody may be looking, so it stays saved.
            progress.forget_mock(self.sitting.id)
        self.sitting.deadline = -math.inf
        super().finish()


def practice_quiz() -> Quiz:
    topic = widgets.Dropdown(options=[ALL_TOPICS, DRILLS_ONLY, *groups()], layout={"width": "auto"})

    def begin() -> Sitting:
        chosen = topic.value if topic.value in groups() else None
        return sittings.practice(Random(), chosen, only_drills=topic.value == DRILLS_ONLY)

    return Quiz([topic], "Start practice", begin)


def review_quiz() -> Quiz:
    return Quiz([], "Start review", lambda: sittings.review(Random()))


def mock_exam(start: str | None = None) -> Mock:
    exam = menu(list(exams()), start)
    count = widgets.Dropdown(options=[(f"{n} questions", n) for n in (10, 20, 30, 50)], value=20)
    return Mock(
        [exam, count], "Start or resume mock", lambda: sittings.mock(Random(), exam.value, count.value)
    )
