import pandas as pd
import pytest
from executed import figures_in
from scipy import stats

import ctxlab
from ctxlab.accounting.models import model
from ctxlab.course import rot
from ctxlab.course.rot.costs import remedy_trials
from ctxlab.experiments.rot import HARD_END, SEARCH_LINES, lengths_for


def test_the_call_built_on_screen_is_the_first_trial_of_the_experiment(lesson):
    assert lesson.trials[0].request["messages"][0]["content"] == lesson.content
    assert lesson.said == lesson.rows.reply[0]


def right_answers(rows):
    """By a rule of its own: the answer's word is in the reply."""
    return pd.Series([row.answer.lower() in row.reply.lower() for row in rows.itertuples()], rows.index)


def test_the_headline_against_a_count_of_the_replies(lesson):
    asked = lesson.rows.query("task != 'no answer'")
    right = right_answers(asked)
    assert right.equals(asked.outcome == "correct")
    by_document = right.groupby([asked.task, asked.filler, asked.length, asked.document]).mean()
    short, long = (by_document["two hops", "related", length] for length in (350, 6_400))
    assert f"goes from {short.mean():.0%} to {long.mean():.0%}" in lesson.output
    # Ours may only be wider than the t interval of the eight documents.
    low, high = stats.ttest_rel(short, long).confidence_interval()
    assert round(low, 2) >= 0.34 and round(high, 2) <= 0.60
    assert "48 points lower (95% interval 34 to 60; 80 questions) in related filler" in lesson.output
    gap = 100 * (by_document["two hops", "unrelated", 6_400] - long).mean()
    assert f"related filler against unrelated is {gap:.0f} points lower" in lesson.output


def test_both_fillers_do_harm_and_the_null_results_are_told(lesson):
    assert "Result: both." in lesson.output and "scores 99%: passed" in lesson.output
    assert "0.1% are: passed" in lesson.output
    assert (
        "“no answer” task, the longest prompt against the shortest is not clearly different" in lesson.output
    )
    assert "In unrelated filler it is not clearly different (measured −4," in lesson.output


def test_the_effective_length_depends_on_the_task(lesson):
    for task, tokens in {"one hop": "2,471", "two hops": "993", "no answer": "358"}.items():
        assert f"“{task}” task, accuracy holds to {tokens} tokens" in lesson.output


def test_the_remedy_against_a_count_of_the_replies(lesson):
    trials = [each for each in remedy_trials(lesson.model, 6_400, 8) if each.labels["task"] == "two hops"]
    rows = ctxlab.sweep(ctxlab.connect(), trials)
    right = right_answers(rows).groupby(rows.context).sum().to_dict()
    assert right == {"whole document": 32, "one search": 13, "two searches": 80}
    assert "60 points higher (95% interval 43 to 77; 80 questions) after two searches" in lesson.output
    assert "24 points lower (95% interval 6 to 41; 80 questions) after one" in lesson.output
    once = [each for each in trials if each.labels["context"] == "one search"]
    kept = sum(each.labels["needle"] in each.request["messages"][0]["content"] for each in once)
    assert (
        f"for {kept} of the 80 “two hops” questions. The model got 13 of those right, and 0" in lesson.output
    )
    usd = 2 * rows.groupby("context").tokens.mean() + 10 * 12  # A million questions on Sonnet 5.6.
    assert f"for {usd['two searches'] / usd['whole document']:.0%} of its uncached price" in lesson.output


def test_the_second_model_differs_and_its_failed_check_is_told(lesson):
    assert "goes from 80% to 27% (35% with cut-off replies scored)" in lesson.output
    assert "45 points lower (95% interval 23 to 66; 40 questions)" in lesson.output
    assert "10.8% are: failed" in lesson.output and "when it fails a check" in lesson.prose
    assert "80 points lower (95% interval 50 to 100; 20 questions) for needles in the first" in lesson.output


def test_the_design_is_as_the_prose_describes_it(lesson):
    assert (HARD_END, SEARCH_LINES) == ({"distractors": 7, "hops": 5}, 12)
    for words in ("`nth` of eight look-alikes", "`chain` of five hops", "only the twelve lines"):
        assert words in lesson.prose
    assert lengths_for("claude-sonnet-5-6", "full")[-1] == 960_000


def test_a_live_run_costs_about_a_dollar(lesson):
    assert "about a dollar on Haiku 5.5" in lesson.prose
    _, _, _, short, full, _ = figures_in(rot.budget_for("claude-haiku-5-5", 64_000, 8)[0].text)
    assert 0.6 < short < full < 1.2


def test_the_published_scores(lesson):
    opus = rot.published().query("model == 'Claude Opus 5'").set_index("tokens").score
    assert opus.loc[:131_072].min() > 90 and "above 90 up to 131,072 tokens" in lesson.prose
    assert f"{opus[524_288]} at 524,288" in lesson.prose
    # Right of 50 in the longest quarter, by the authors' table: Sonnet 4.5 32, Opus 4.1 11.
    assert f"On the longest quarter it is {2 * (32 - 11)} points higher" in lesson.output


def test_the_figures_in_the_solutions():
    facts = model("claude-sonnet-5-6")
    write, read = facts.cache_write_5m / facts.input, facts.cache_read / facts.input
    expected = [write, read, 1, 0.1, rot.questions_per_document.expected()]
    assert figures_in(rot.questions_per_document.working) == pytest.approx(expected)
    sonnet = rot.published().query("model == 'Claude Sonnet 5'").set_index("tokens").score
    last = rot.sonnet_effective_length.expected()
    expected = [
        85,
        sonnet[8_192],
        round(0.85 * sonnet[8_192], 1),
        sonnet[last],
        last,
        sonnet[2 * last],
        2 * last,
    ]
    assert figures_in(rot.sonnet_effective_length.working) == expected
