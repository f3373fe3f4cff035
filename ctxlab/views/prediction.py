"""A guess that the reader commits to before seeing the evidence."""

import html
from collections.abc import Sequence

import ipywidgets as widgets

from ctxlab.views.controls import Panel, remember
from ctxlab.views.results import Shown, say
from ctxlab.views.text import without_math


class Prediction(Panel):
    def __init__(self, question: str, options: Sequence[str]) -> None:
        self.question = question
        self.choice = widgets.RadioButtons(options=list(options), value=None, layout={"width": "auto"})
        remember(self.choice, question)
        still = "\n".join([f"Predict: {question}", *(f"  ( ) {option}" for option in options)])
        super().__init__(
            [widgets.HTML(_text(f"Predict: {question}", "b")), self.choice], {"text/plain": still}
        )

    def reveal(self, result: str | None, label: str | None = None) -> Panel | Shown:
        """Set the reader's guess beside `result`: the option that the data picked, or None if they cannot."""
        label = label or f"{self.question} Result"  # The question is a screen or more back by now.
        if result is None:
            return say("{label}: this run does not settle it.", label=label)
        if result not in self.choice.options:
            raise ValueError(f"{result!r} is not one of the options: {', '.join(self.choice.options)}.")
        verdict = widgets.HTML()

        def update(_: object = None) -> None:
            guess = self.choice.value
            mine = "You made no prediction." if guess is None else f"You predicted: {guess}."
            verdict.value = _text(
                f"{label}: {result}. {'As you predicted.' if guess == result else mine}", "span"
            )

        update()
        self.choice.observe(update, "value")
        return Panel([verdict], {"text/plain": f"{label}: {result}."})


def predict(question: str, options: Sequence[str]) -> Prediction:
    """Ask for a guess. `.reveal(option)` later sets it beside the result."""
    return Prediction(question, options)


def _text(words: str, tag: str) -> str:
    return without_math(f"<{tag}>{html.escape(words)}</{tag}>")
