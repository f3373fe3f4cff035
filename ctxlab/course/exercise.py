"""An exercise whose check explains a miss, and whose solution stays out of sight until asked for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ctxlab.accounting.usage import Usage, price
from ctxlab.views.results import Shown, say, show
from ctxlab.views.text import typed_number

CLAUDE = "claude-sonnet-5-6"  # Whose tokenizer and prices the exercises and the fixed examples use.
_USE_QUOTES = 'Python reads a comma as the start of another value. Put your answer in quotes, as in "12,500".'


def usd(**tokens: int) -> float:
    """The price on `CLAUDE` of these tokens, named as the fields of `Usage`."""
    return price(Usage(**tokens), CLAUDE)


@dataclass(frozen=True)
class Exercise:
    expected: Callable[[], Any]  # Computes the answer, so that it follows the prices and the rules.
    hint: str  # For a miss that is not one of the known ones.
    working: str  # The solution in words.
    misses: Callable[[], Mapping[Any, str]] = dict  # Likely wrong answers, each with its cause.

    def check(self, answer: Any = "", *after_a_comma: Any) -> None:
        """Say whether `answer` is right, above a solution that folds out with or without a kernel.

        The lessons ask for it between quotes, where 100,050 and $1.50 mean what they say.
        """
        feedback, solution = _USE_QUOTES if after_a_comma else self.feedback(answer), self._solution()
        fold = f'<details class="ctxlab-solution"><summary>Solution</summary>{solution.html}</details>'
        show(Shown(say("{feedback}", feedback=feedback).html + fold, feedback))

    def _solution(self) -> Shown:
        expected = self.expected()
        answer = (
            f"{expected:,.6g}"
            if isinstance(expected, float)
            else format(expected, "," * isinstance(expected, int))
        )
        return say("**{answer}**. {working}", answer=answer, working=self.working)

    def feedback(self, answer: Any) -> str:
        if answer is None or answer is ... or answer == "":
            return "Not tried yet. Type your answer between the quotes."
        expected, typed = self.expected(), answer
        if isinstance(expected, Real) and not isinstance(answer, Real):
            text = str(answer).strip().removeprefix("$")
            try:
                answer = typed_number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
            except ValueError as error:
                return str(error)
            if math.isnan(answer):
                return f"Give a number, such as 12,500 or 0.5, not {typed!r}."
        if self._same(answer, expected):
            return f"Right. {self.working}"
        cause = next((why for miss, why in self.misses().items() if self._same(answer, miss)), self.hint)
        return f"Not {typed!r}. {cause}"

    def _same(self, answer: Any, target: Any) -> bool:
        if isinstance(target, float) and isinstance(answer, Real):
            return math.isclose(answer, target, rel_tol=0.01)
        if isinstance(target, str) and isinstance(answer, str):
            return answer.strip().casefold() == target.casefold()
        return bool(answer == target)
