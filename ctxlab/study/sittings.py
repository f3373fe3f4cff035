"""A sitting is a list of questions and the responses to them: practice, a review or a timed mock."""

import math
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from random import Random

from ctxlab.study import context_drills, price_drills, progress
from ctxlab.study.questions import Question, Worked, bank, covered, exams, groups

# Each drill takes its topic, lesson section, objective and source from a written question on the same point.
DRILLS: dict[Callable[[Random], Worked], str] = {
    price_drills.cached_bill: "write-ttl-split",
    price_drills.batch_bill: "overnight-batch",
    price_drills.compaction_bill: "compaction-missing-from-the-bill",
    price_drills.prompt_size: "input-tokens-is-the-remainder",
    price_drills.caching_break_even: "break-even-uses",
    price_drills.cache_lifetime_bill: "ttl-for-twenty-minute-gaps",
    price_drills.hit_or_miss_by_time: "reads-renew",
    price_drills.hit_or_miss_by_length: "below-the-minimum",
    price_drills.hit_or_miss_by_change: "what-loses-everything",
    price_drills.hit_or_miss_by_lookback: "lookback-miss",
    context_drills.session_tokens: "twice-the-turns",
    context_drills.filter_saving: "one-log-many-bills",
    context_drills.what_gets_cleared: "clear-at-least-unmet",
    context_drills.clearing_break_even: "clearing-thrashes-the-cache",
    context_drills.first_compaction: "compaction-trigger-range",
    context_drills.tool_search_saving: "five-servers",
    context_drills.skills_saving: "idle-library-cost",
    context_drills.delegation_saving: "delegate-the-survey",
}


def _drill_id(draw: Callable[[Random], Worked]) -> str:
    return f"drill:{draw.__name__}"


def drills(rng: Random) -> list[Question]:
    """One of each drill, with fresh numbers."""
    written = {question.id: question for question in bank()}
    return [
        replace(written[like], id=_drill_id(draw), text=worked.text, options=(), worked=worked)
        for draw, like in DRILLS.items()
        for worked in [draw(rng)]
    ]


def deal(rng: Random) -> list[Question]:
    """Every question and drill in a random order, with the options shuffled."""
    questions = [question.shuffled(rng) for question in (*bank(), *drills(rng))]
    return rng.sample(questions, len(questions))


@dataclass
class Sitting:
    questions: Sequence[Question]
    deadline: float = math.inf
    clock: Callable[[], float] = time.time
    responses: dict[int, str] = field(default_factory=dict)
    marks: dict[int, bool] = field(default_factory=dict)
    ticked: dict[int, str] = field(default_factory=dict)  # Letters, in the order of ticking.
    index: int = 0  # Of the question on show.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - self.clock(), 0)

    @property
    def blank(self) -> list[int]:
        return [index for index in range(len(self.questions)) if index not in self.marks]

    def respond(self, index: int, response: str) -> bool:
        """Mark a response and save it at once. An unclear one raises `Unclear` and counts for nothing."""
        if not self.seconds_left:
            raise ValueError("Time is up.")
        question = self.questions[index]
        right = question.mark(response)
        progress.record(progress.Answer(self.id, question.id, question.topic, right, self.clock()))
        self.responses[index], self.marks[index] = response, right
        return right

    def withdraw(self, index: int) -> None:
        if index in self.marks and self.seconds_left:
            progress.forget(self.id, self.questions[index].id)
            del self.responses[index], self.marks[index]


def practice(rng: Random, topic: str | None = None, count: int = 10, *, only_drills: bool = False) -> Sitting:
    """Questions on a topic, an exam's domain or all: the unseen, then the missed, then the longest ago."""
    if topic is not None and topic not in groups():
        raise ValueError(f"There is no topic {topic!r}. The topics are: {', '.join(groups())}.")
    latest = {answer.question: (1 + answer.right, answer.at) for answer in progress.answers()}
    pool = [q for q in deal(rng) if topic in (None, *q.groups) and (q.worked or not only_drills)]
    return Sitting(sorted(pool, key=lambda question: latest.get(question.id, (0, 0)))[:count])


def schedule() -> dict[str, float]:
    """When each answered question that still exists is due, soonest first."""
    current = {question.id for question in bank()} | set(map(_drill_id, DRILLS))
    return progress.due_times(answer for answer in progress.answers() if answer.question in current)


def review(rng: Random, clock: Callable[[], float] = time.time) -> Sitting:
    """What is due, most overdue first. If nothing is, the error says when something will be."""
    due, now = schedule(), clock()
    if not due:
        raise ValueError("Nothing is due. A question comes up for review once you have answered it.")
    if (soonest := min(due.values())) > now:
        wait, when = _roughly(soonest - now), datetime.fromtimestamp(soonest).astimezone()
        raise ValueError(f"Nothing is due. The next review is in {wait}, on {when:%A %d %B at %H:%M %Z}.")
    questions = {question.id: question for question in deal(rng)}
    return Sitting([questions[name] for name, at in due.items() if at <= now], clock=clock)


def _roughly(seconds: float) -> str:
    if seconds >= 36 * 3_600:
        return f"{seconds / 86_400:.0f} days"
    if seconds >= 90 * 60:
        return f"{seconds / 3_600:.0f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds >= 90 else "a minute"


def mock(rng: Random, exam: str, count: int = 20, clock: Callable[[], float] = time.time) -> Sitting:
    """Written questions at an exam's pace, shared among the domains that we cover by their weights."""
    weights, dealt, turns = covered(exam), Counter[str](), []
    for question in deal(rng):
        if question.options and (domain := question.domains.get(exam)):
            # Sainte-Laguë's rule, which keeps the shares right however many are taken.
            turns.append(((dealt[domain] + 0.5) / weights[domain], question))
            dealt[domain] += 1
    chosen = [question for _, question in sorted(turns, key=lambda turn: turn[0])[:count]]
    seconds = len(chosen) * 60 * exams()[exam].minutes / exams()[exam].items
    return Sitting(rng.sample(chosen, len(chosen)), clock() + seconds, clock)


def save_mock(sitting: Sitting) -> None:
    questions = [
        {"id": q.id, "options": [option.text for option in q.options], "ticked": sitting.ticked.get(n, "")}
        for n, q in enumerate(sitting.questions)
    ]
    state = {"deadline": sitting.deadline, "index": sitting.index, "questions": questions}
    progress.save_mock(sitting.id, state)


def unfinished_mock() -> Sitting | None:
    """The saved mock as it was left, without any question whose options an upgrade has since changed."""
    if not (saved := progress.saved_mock()):
        return None
    (name, state), written = saved, {question.id: question for question in bank()}
    questions: list[Question] = []
    sitting = Sitting(questions, state["deadline"], id=name)
    for entry in state["questions"]:
        question = written.get(entry["id"])
        options = {option.text: option for option in question.options} if question else {}
        if question and options.keys() == set(entry["options"]):
            index, letters = len(questions), "".join(sorted(entry["ticked"]))
            questions.append(replace(question, options=tuple(options[text] for text in entry["options"])))
            sitting.ticked[index] = entry["ticked"]
            if len(letters) == len(question.key):
                sitting.responses[index], sitting.marks[index] = letters, questions[index].mark(letters)
    sitting.index = min(state["index"], len(questions) - 1)
    return sitting if questions else None
