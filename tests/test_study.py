import asyncio
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import ipywidgets as widgets
import pytest

from ctxlab.course import exam as exercises
from ctxlab.paths import data_folder
from ctxlab.study import progress, sittings
from ctxlab.study.panels import BY_TOPIC, anki_panel, progress_chart, progress_panel
from ctxlab.study.progress import Answer
from ctxlab.study.questions import bank, covered, exams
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


@pytest.fixture(autouse=True)
def no_pause_between_clicks(monkeypatch):
    monkeypatch.setattr("ctxlab.study.quiz.DOUBLE_CLICK_SECONDS", 0)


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
        database.execute("PRAGMA user_version = 3")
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
    mock = sittings.mock(Random(0), "Architect Foundations")
    sittings.save_mock(mock)
    assert sittings.unfinished_mock().questions == mock.questions and len(progress.answers()) == 1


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


@pytest.mark.parametrize("count", [10, 20, 30, 50])
@pytest.mark.parametrize("exam", exams())
def test_a_mock_follows_the_weights_and_pace_of_its_exam(exam, count):
    sitting, weights = sittings.mock(Random(count), exam, count, lambda: 0), covered(exam)
    assert len({question.id for question in sitting.questions}) == count
    dealt = Counter(question.domains[exam] for question in sitting.questions)
    for domain, weight in weights.items():
        assert abs(dealt[domain] - count * weight / sum(weights.values())) < 1, domain
    assert sitting.seconds_left == pytest.approx(count * 7_200 / exams()[exam].items)


def test_scores_count_the_latest_answer():
    marks = [("a", False), ("a", True), ("b", True), ("c", False), ("elsewhere", False)]
    history = [Answer("s", name, "", correct, at) for at, (name, correct) in enumerate(marks)]
    assert progress.scores(history, {"a": "x", "b": "y", "c": "y"}) == {"x": (1, 1), "y": (1, 2)}


def test_the_chart_names_the_domain_that_loses_most_marks_and_those_not_covered():
    chart = progress_chart(
        {"integration": (6, 10), "productivity": (2, 10)}, "Architect Professional", "Test"
    )
    assert chart.get_suptitle() == "Study next: integration"  # 40% of 19 is more than 80% of 7.
    assert [bar.get_width() for bar in chart.axes[0].patches] == [0.6, 0.2]
    notes = "not tried, not tried, 6 of 10, not tried, not covered, not covered, 2 of 10"
    assert ", ".join(text.get_text() for text in chart.axes[0].texts) == notes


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


@pytest.mark.parametrize(
    "choice", ["All topics", "Drills only", "Reading the bill", "Architect Foundations: prompting"]
)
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
    assert "prompting" not in choice or {q.objective for q in quiz.sitting.questions} <= {
        "validation",
        "batches",
        "second-review",
    }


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


@pytest.mark.parametrize("kind", [Quiz, Mock])
def test_a_double_click_on_next_skips_nothing_and_ticks_nothing(kind, monkeypatch):
    now = [0]
    monkeypatch.setattr("ctxlab.study.quiz.DOUBLE_CLICK_SECONDS", 0.5)
    monkeypatch.setattr("ctxlab.study.quiz.time", SimpleNamespace(monotonic=lambda: now[0]))
    quiz = started(kind, bank()[:4])
    now[0] = 10
    press(quiz, "Next")
    now[0] = 10.2
    press(quiz, "Next")
    enter(quiz, lambda question: "A")  # A longer question has put an option under the pointer.
    assert quiz.index == 1 and ticked(quiz) == "" and progress.answers() == []
    now[0] = 11
    press(quiz, "Next")
    assert quiz.index == 2


def test_a_mock_survives_a_reload():
    before = started(Mock, [q.shuffled(Random(1)) for q in (bank()[1], bank()[2], PAIR)])
    for response in (right, wrong):
        enter(before, response)
        press(before, "Next")
    enter(before, lambda question: question.key[0])
    after = started(Mock, bank()[5:9])
    assert after.sitting == before.sitting and ticked(after) == after.question.key[0]
    assert "had not finished" in shown(after) and "Question 3 of 3</b> · 2 answered" in shown(after)
    enter(after, lambda question: question.key[1])
    press(after, "Finish")
    assert "2 of 3 correct" in shown(after) and len(progress.answers()) == 3
    assert "Question 1 of 4" in shown(started(Mock, bank()[5:9]))


def test_a_mock_that_ran_out_unseen_shows_its_score_once():
    now = [0]
    before = Mock([], "Start", lambda: sittings.mock(Random(0), "Architect Foundations", 2, lambda: now[0]))
    press(before, "Start")
    enter(before, right)
    now[0] = 240
    before.tick(before.sitting)
    after = shown(started(Mock, bank()[:4]))
    assert "time ran out" in after and "1 of 2 correct" in after
    assert "Question 1 of 4" in shown(started(Mock, bank()[:4]))


def test_a_saved_mock_drops_a_question_that_has_changed():
    gone, changed = replace(bank()[0], id="gone"), replace(bank()[1], options=PAIR.options)
    sittings.save_mock(sittings.Sitting([gone, changed, PAIR], 0, ticked={0: "A", 2: PAIR.key}, index=2))
    saved = sittings.unfinished_mock()
    assert (saved.questions, saved.marks, saved.index) == ([PAIR], {0: True}, 0)


def test_review_chart_and_export_buttons(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    review, chart, anki = review_quiz(), progress_panel(), anki_panel()
    press(review, "Start review")
    press(chart, "Show my progress")
    assert "Nothing is due" in shown(review) and "No answers" in shown(chart)
    for name, at in (("reads-renew", 0), ("since-removed", 0), ("cold-fan-out", time.time() - 60)):
        progress.record(Answer("s", name, "Caching", False, at))
    press(review, "Start review")
    assert "Question 1 of 1" in shown(review)
    press(chart, "Show my progress")
    assert "No answers" in shown(chart)  # Architect Foundations does not ask about caching.
    parts(chart)[2].value = "Developer Professional"
    press(chart, "Show my progress")
    assert "Study next: cost" in shown(chart) and "we do not cover whatever" in shown(chart)
    parts(chart)[2].value = BY_TOPIC
    press(chart, "Show my progress")
    assert "Study next: Caching" in shown(chart) and "1 now, and 1 more" in shown(chart)
    press(anki, "Export to Anki")
    assert f"Wrote {len(bank())} cards" in shown(anki) and (tmp_path / "ctxlab-anki.txt").exists()


def test_exercises():
    assert exercises.read_today.feedback(4).startswith("Right")
    assert "0.1x" in exercises.read_today.feedback(8)
    assert exercises.long_prompt.feedback(10).startswith("Right")
    assert "every token" in exercises.long_prompt.feedback(3.33)
