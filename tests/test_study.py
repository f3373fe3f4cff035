import asyncio
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from random import Random

import ipywidgets as widgets
import pytest

from ctxlab.course import exam as exercises
from ctxlab.paths import data_folder
from ctxlab.study import progress, sittings
from ctxlab.study.panels import anki_panel, progress_panel, weak_topics
from ctxlab.study.progress import Answer
from ctxlab.study.questions import bank, exams, topics
from ctxlab.study.quiz import Mock, Quiz, mock_exam, practice_quiz, review_quiz
from ctxlab.study.typed import written

DAY = 86_400
PAIR = next(question for question in bank() if question.id == "hook-reply")  # It has two right options.
WRITER = """
import itertools, sys, time
from ctxlab.study.progress import Answer, record
for n in itertools.count():
    record(Answer(sys.argv[1], str(n), "Caching", True, n))
    print(n, flush=True)
    time.sleep(0.005)
"""


def right(question):
    return written(question.worked.value, question.worked.unit) if question.worked else question.key


def wrong(question):
    others = "".join(letter for letter in "ABCDE" if letter not in question.key)
    return "987654321" if question.worked else others[: len(question.key)]


def test_two_writers_are_killed_and_lose_nothing():
    command = [sys.executable, "-c", WRITER]
    writers = {name: subprocess.Popen([*command, name], stdout=subprocess.PIPE) for name in "ab"}
    try:
        for writer in writers.values():
            assert [int(writer.stdout.readline()) for _ in range(20)] == list(range(20))
            writer.kill()
    finally:
        for writer in writers.values():
            writer.kill()
    confirmed = {name: 20 + len(writer.communicate()[0].split()) for name, writer in writers.items()}
    saved = Counter(answer.sitting for answer in progress.answers())
    assert all(saved[name] - count in (0, 1) for name, count in confirmed.items())


def test_newer_or_damaged_progress_is_refused_and_kept():
    path = progress.progress_file()
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    for content, message in ((path.read_bytes(), "newer ctxlab"), (b"not a database" * 99, "left as it is")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            progress.record(Answer("s", "q", "Caching", True, 0))
        assert path.read_bytes() == content


def test_a_miss_returns_sooner_and_intervals_grow():
    history = [Answer("s", "known", "", True, 0), Answer("s", "missed", "", False, 0)]
    due = progress.due_times(history)
    assert list(due) == ["missed", "known"] and due["missed"] <= DAY < due["known"]
    again = progress.due_times([*history, Answer("t", "known", "", True, due["known"])])
    assert again["known"] - due["known"] > 2 * due["known"]
    lapsed = progress.due_times([*history, Answer("t", "known", "", False, 90 * DAY)])
    assert lapsed["known"] <= 91 * DAY


def test_review_holds_only_what_is_due():
    for name, correct in (("reads-renew", True), ("drill:batch_bill", False), ("since-removed", False)):
        progress.record(Answer("s", name, "Caching", correct, 0))
    due_on = {
        day: [q.id for q in sittings.review(Random(0), lambda d=day: d * DAY).questions] for day in (1, 30)
    }
    assert due_on == {1: ["drill:batch_bill"], 30: ["drill:batch_bill", "reads-renew"]}


@pytest.mark.parametrize(
    ("wait", "words"), [(30, "a minute"), (600, "10 minutes"), (5 * 3_600, "5 hours"), (2 * DAY, "2 days")]
)
def test_nothing_due_says_when_something_will_be(wait, words):
    progress.record(Answer("s", "since-removed", "Caching", False, 0))
    progress.record(Answer("s", "reads-renew", "Caching", True, 0))
    due = progress.due_times(progress.answers())["reads-renew"]
    with pytest.raises(
        ValueError, match=f"in {words}, on {time.strftime('%A %d %B at %H:%M', time.localtime(due))}"
    ):
        sittings.review(Random(0), lambda: due - wait)


def test_progress_of_version_1_opens():
    with closing(sqlite3.connect(progress.progress_file())) as database:
        database.executescript("""
            CREATE TABLE answers (sitting TEXT, question TEXT, topic TEXT, correct INTEGER, at REAL,
                PRIMARY KEY (sitting, question));
            INSERT INTO answers VALUES ('s', 'built-in-output-cap', 'Tool output', 0, 1.5);
            PRAGMA user_version = 1;""")
    assert progress.answers() == [Answer("s", "built-in-output-cap", "Tool output", False, 1.5)]
    assert [q.id for q in sittings.review(Random(0)).questions] == ["built-in-output-cap"]


def test_practice_offers_the_unseen_then_the_missed():
    first = sittings.practice(Random(0), "Memory", count=5)
    for index, question in enumerate(first.questions):
        first.respond(index, wrong(question) if index == 3 else right(question))
    seen = [question.id for question in first.questions]
    second = [question.id for question in sittings.practice(Random(1), "Memory").questions]
    assert second[-5:] == [seen[3], *seen[:3], seen[4]]
    assert set(second) == {question.id for question in bank() if question.topic == "Memory"}


def test_unknown_choices_are_named():
    with pytest.raises(ValueError, match="topics are: Context window"):
        sittings.practice(Random(0), "Cooking")
    with pytest.raises(ValueError, match="exams are: Architect"):
        sittings.mock(Random(0), "Cooking")


@pytest.mark.parametrize("exam", exams())
def test_a_mock_follows_its_exam(exam):
    sitting = sittings.mock(Random(0), exam, 50, lambda: 0)
    assert len({question.id for question in sitting.questions}) == 50
    assert all(exam in question.domains for question in sitting.questions)
    assert sitting.seconds_left == 50 * exams()[exam]


def test_the_chart_counts_the_latest_answer_and_names_the_weakest():
    marks = [("a", "Skills", False), ("a", "Skills", True), ("b", "Caching", True), ("c", "Caching", False)]
    scores = progress.topic_scores(Answer("s", *mark, at) for at, mark in enumerate(marks))
    assert list(scores.items()) == [("Caching", (1, 2)), ("Skills", (1, 1))]
    chart = weak_topics(scores, "Test")
    assert chart.get_suptitle() == "Study next: Caching"
    assert [bar.get_width() for bar in chart.axes[0].patches] == [0.5, 1]


def parts(widget):
    return [widget, *(part for child in getattr(widget, "children", ()) for part in parts(child))]


def press(panel, label):
    next(
        part for part in parts(panel) if isinstance(part, widgets.Button) and part.description == label
    ).click()


def shown(panel):
    pages = [part.value for part in parts(panel) if isinstance(part, widgets.HTML)]
    outputs = [output for part in parts(panel) for output in getattr(part, "outputs", ())]
    return " ".join(pages + [output["data"]["text/html"] for output in outputs])


def enter(quiz, response):
    if quiz.question.worked:
        quiz.box.value = response(quiz.question)
    else:
        for letter in response(quiz.question):
            quiz.options[letter].value = not quiz.options[letter].value


def ticked(quiz):
    return "".join(letter for letter, option in quiz.options.items() if option.value)


def started(kind, questions):
    quiz = kind([], "Start", lambda: sittings.Sitting(questions, deadline=time.time() + 600))
    press(quiz, "Start")
    return quiz


def test_idle_widgets_neither_read_nor_write_progress():
    makers = (practice_quiz, review_quiz, mock_exam, progress_panel, anki_panel)
    before = [shown(make()) for make in makers]
    assert progress.answers() == [] and not list(data_folder().iterdir())
    progress.progress_file().write_text("Reading this would fail. " * 99)
    assert [shown(make()) for make in makers] == before


@pytest.mark.parametrize("choice", ["All topics", "Drills only", topics()[-1]])
def test_a_round_of_practice(choice):
    quiz = practice_quiz()
    parts(quiz)[2].value = choice
    press(quiz, "Start practice")
    for index in range(10):
        press(quiz, "Check")
        assert "role=" in quiz.notice.value and len(progress.answers()) == index
        enter(quiz, wrong if index < 3 else right)
        assert "Source:" not in shown(quiz)
        press(quiz, "Check")
        assert ("Not quite." if index < 3 else "Correct.") in shown(quiz) and "Source:" in shown(quiz)
        press(quiz, "Next")
    assert "7 of 10 correct" in shown(quiz)
    assert [answer.right for answer in progress.answers()] == [False] * 3 + [True] * 7
    assert choice != "Drills only" or all(question.worked for question in quiz.sitting.questions)


def test_next_keeps_the_answer():
    quiz = started(Quiz, [*bank()[:5], PAIR, sittings.drills(Random(0))[0]])
    for number in range(1, 8):
        enter(quiz, right)
        press(quiz, "Next")
        assert f"{number}. Correct" in shown(quiz)
    assert "7 of 7 correct" in shown(quiz) and len(progress.answers()) == 7


def test_next_waits_for_half_an_answer_and_returns_to_a_skipped_one():
    quiz = started(Quiz, [bank()[0], PAIR])
    press(quiz, "Next")
    enter(quiz, lambda question: question.key[0])
    press(quiz, "Next")
    assert "Choose 2 of" in shown(quiz) and quiz.index == 1
    enter(quiz, lambda question: question.key[1])
    press(quiz, "Next")
    assert "not answered yet: 1." in shown(quiz)
    press(quiz, "Answer them")
    enter(quiz, right)
    press(quiz, "Next")
    assert "2 of 2 correct" in shown(quiz)


def test_finish_lists_the_blank_questions_and_half_an_answer_is_kept():
    quiz = started(Mock, [bank()[0], PAIR, bank()[1]])
    enter(quiz, right)
    press(quiz, "Next")
    enter(quiz, lambda question: "C")
    press(quiz, "Next")
    assert ticked(quiz) == ""
    press(quiz, "Finish")
    assert "not answered yet: 2, 3." in shown(quiz) and "Source:" not in shown(quiz)
    press(quiz, "Answer them")
    assert quiz.index == 1 and ticked(quiz) == "C"
    enter(quiz, lambda question: "AB")
    assert ticked(quiz) == "AB"
    press(quiz, "Finish")
    press(quiz, "Finish anyway")
    assert shown(quiz).count("Not answered") == 1


def test_a_mock_can_be_revised_until_time_is_up():
    now = [0]
    quiz = Mock([], "Start", lambda: sittings.mock(Random(0), "Architect Foundations", 3, lambda: now[0]))
    press(quiz, "Start")
    assert "6:00 left" in shown(quiz)
    enter(quiz, wrong)
    press(quiz, "Next")
    enter(quiz, right)
    enter(quiz, right)  # Pressing again takes it back.
    press(quiz, "Previous")
    enter(quiz, right)
    press(quiz, "Start")
    assert "Finish this mock" in shown(quiz) and "Source:" not in shown(quiz)
    press(quiz, "Next")
    now[0] = 360
    enter(quiz, lambda question: "A")
    assert "1 of 3 correct" in shown(quiz) and shown(quiz).count("Not answered") == 2
    assert [answer.right for answer in progress.answers()] == [True]


def test_the_clock_ends_a_mock_without_a_click():
    now = [0]
    quiz = Mock([], "Start", lambda: sittings.mock(Random(0), "Architect Foundations", 1, lambda: now[0]))

    async def sit():
        press(quiz, "Start")
        now[0] = 120
        await asyncio.sleep(1.05)

    asyncio.run(sit())
    assert "0 of 1 correct" in shown(quiz)


def test_review_chart_and_export_buttons(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    review, chart, anki = review_quiz(), progress_panel(), anki_panel()
    press(review, "Start review")
    press(chart, "Show my progress")
    assert "Nothing is due" in shown(review) and "No answers" in shown(chart)
    for name, at in (("reads-renew", 0), ("since-removed", 0), ("cold-fan-out", time.time() - 60)):
        progress.record(Answer("s", name, "Caching", False, at))
    press(review, "Start review")
    press(chart, "Show my progress")
    assert "Question 1 of 1" in shown(review)
    assert "Study next: Caching" in shown(chart) and "1 now, and 1 more" in shown(chart)
    press(anki, "Export to Anki")
    assert f"Wrote {len(bank())} cards" in shown(anki) and (tmp_path / "ctxlab-anki.txt").exists()


def test_exercises():
    assert exercises.read_today.feedback(4).startswith("Right")
    assert "0.1x" in exercises.read_today.feedback(8)
    assert exercises.long_prompt.feedback(10).startswith("Right")
    assert "every token" in exercises.long_prompt.feedback(3.33)
