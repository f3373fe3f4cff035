"""An exercise whose check explains a miss, and whose solution stays out of sight until asked for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ctxlab.accounting.usage import Usage, price
from ctxlab.views.results import Shown, say, show

CLAUDE = "claude-sonnet-5-6"  # Whose tokenizer and prices the exercises and the fixed examples use.
_NO_COMMAS = (
    "Python reads a comma as the start of another value. Write a number such as 12500, 12_500 or 0.5."
)


def usd(**tokens: int) -> float:
    """The price on `CLAUDE` of these tokens, named as the fields of `Usage`."""
    return price(Usage(**tokens), CLAUDE)


@dataclass(frozen=True)
class Exercise:
    expected: Callable[[], Any]  # Computes the answer, so that it follows the prices and the rules.
    hint: str  # For a miss that is not one of the known ones.
    working: str  # The solution in words.
    misses: Callable[[], Mapping[Any, str]] = dict  # Likely wrong answers, each with its cause.

    def check(self, answer: Any = None, *after_a_comma: Any) -> None:
        """Say whether `answer` is right, above a solution that folds out with or without a kernel."""
        feedback, solution = _NO_COMMAS if after_a_comma else self.feedback(answer), self._solution()
        fold = f'<details class="ctxlab-solution"><summary>Solution</summary>{solution.html}</details>'
        show(Shown(say("{feedback}", feedback=feedback).html + fold, feedback))

    def _solution(self) -> Shown:
        expected = self.expected()
        answer = f"{expected:,.6g}" if isinstance(expected, float) else expected
        return say("**{answer}**. {working}", answer=answer, working=self.working)

    def feedback(self, answer: Any) -> str:
        if answer is None or answer is ...:
            return "Not tried yet. Put your answer in place of None."
        expected = self.expected()
        if self._same(answer, expected):
            return f"Right. {self.working}"
        if isinstance(expected, Real) and not isinstance(expected, bool) and not isinstance(answer, Real):
            return f"Give a plain number, such as 12 or 0.5, not {answer!r}."
        cause = next((why for miss, why in self.misses().items() if self._same(answer, miss)), self.hint)
        return f"Not {answer!r}. {cause}"

    def _same(self, answer: Any, target: Any) -> bool:
        if isinstance(target, float) and isinstance(answer, Real):
            return math.isclose(answer, target, rel_tol=0.01)
        if isinstance(target, str) and isinstance(answer, str):
            return answer.strip().casefold() == target.casefold()
        return bool(answer == target)
