import pytest
from executed import figures_in

from ctxlab.accounting.models import model
from ctxlab.course import exam
from ctxlab.experiments.intervals import interval
from ctxlab.study.panels import coverage
from ctxlab.study.progress import Answer, due_times
from ctxlab.study.questions import exams, topics


def test_the_bank(lesson):
    counts = coverage()
    assert counts.loc["All", "questions"] >= 100 and counts.loc["All", "drills"] >= 15
    assert counts.loc["Caching", "Architect Foundations"] == 0
    assert "Architect Foundations leaves out pricing" in lesson.prose


def test_the_share_of_claims_that_differ(lesson):
    assert 0.1 <= lesson.share <= 0.5
    assert "Result: Between a tenth and a half." in lesson.output


def test_the_pace_of_a_mock_and_of_review(lesson):
    assert {round(seconds / 60) for seconds in exams().values()} == {2}
    assert due_times([Answer("s", "missed", "", False, 0)])["missed"] <= 86_400
    assert "about two minutes a question" in lesson.prose and "within a day of a miss" in lesson.prose


def test_the_example_chart_reads_as_the_prose_says(lesson):
    assert "Study next: Clearing." in lesson.output and "Clearing is the place to start" in lesson.prose
    assert lesson.example["Memory"] == (3, 3) and interval([3], [3])[0] < 0.5
    assert len(set(topics()) - set(lesson.example)) == 5 and "five topics have not been tried" in lesson.prose


def test_the_figures_in_the_exercises(lesson):
    opus, tier = model("claude-opus-5-6"), model("claude-haiku-5-5").long_prompt
    assert f"charges ${opus.input:g} for a million" in lesson.prose
    expected = [5.6, opus.cache_read / opus.input, opus.input, 100 * 0.2, opus.cache_read]
    assert figures_in(exam.read_today.working) == pytest.approx(expected)
    assert figures_in(exam.long_prompt.working) == [tier.above] and tier.input == 5
