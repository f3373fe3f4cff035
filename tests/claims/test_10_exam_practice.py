import pytest
from executed import figures_in

from ctxlab.accounting.models import model
from ctxlab.course import exam
from ctxlab.experiments.intervals import interval
from ctxlab.study.progress import Answer, due_times
from ctxlab.study.questions import exams


def test_the_prediction_is_answered_by_the_weights(lesson):
    weights = exams()["Architect Foundations"].weights
    shares = {name: right / answered for name, (right, answered) in lesson.example.items()}
    assert (shares["agents"], shares["context"]) == (0.6, 0.4) and min(shares.values()) == 0.4
    assert (weights["agents"], weights["context"]) == (27, 15)
    assert [round(weights[name] * (1 - shares[name])) for name in ("agents", "context")] == [11, 9]
    assert "about 11 marks in 100" in lesson.prose and "60% of 15%, which is 9" in lesson.prose
    assert "Study next: agents." in lesson.output and "Result: Agents." in lesson.output


def test_the_example_is_as_uncertain_as_the_prose_says(lesson):
    (agents_low, _), (_, context_high) = interval([12], [20]), interval([4], [10])
    assert agents_low < 0.4 and context_high > 0.6
    assert lesson.example["Claude Code"] == (3, 3) and interval([3], [3])[0] < 0.5
    assert exams()["Architect Foundations"].weights.keys() - lesson.example.keys() == {"prompting"}


def test_the_pace_of_a_mock_and_of_review(lesson):
    assert {round(facts.minutes / facts.items) for facts in exams().values()} == {2}
    assert due_times([Answer("s", "missed", "", False, 0)])["missed"] <= 86_400
    assert "about two minutes a question" in lesson.prose and "within a day of a miss" in lesson.prose


def test_two_statements_could_not_be_checked(lesson):
    assert len(lesson.facts.loc["not verifiable"]) == 2 and "apart from two" in lesson.prose


def test_the_figures_in_the_exercises(lesson):
    opus, tier = model("claude-opus-5-6"), model("claude-haiku-5-5").long_prompt
    assert f"${opus.input:g} for a million" in lesson.prose
    expected = [5.6, opus.cache_read / opus.input, opus.input, 100 * 0.2, opus.cache_read]
    assert figures_in(exam.read_today.working) == pytest.approx(expected)
    assert figures_in(exam.long_prompt.working) == [tier.above] and tier.input == 5
