import pytest
from executed import figures_in

from ctxlab.accounting.models import model
from ctxlab.course import rot
from ctxlab.experiments.rot import HARD_END, SEARCH_LINES, lengths_for


def test_the_call_built_on_screen_is_the_first_trial_of_the_experiment(lesson):
    assert lesson.trials[0].request["messages"][0]["content"] == lesson.content
    assert lesson.said == lesson.rows.reply[0]


def test_the_headline_against_a_count_of_the_replies(lesson):
    related = lesson.rows[lesson.rows.filler == "related"]
    short, long = related[related.length == 250], related[related.length == 6_500]
    assert short.outcome.value_counts().to_dict() == {"correct": 32, "wrong": 8}
    assert long.outcome.value_counts().to_dict() == {"truncated": 25, "wrong": 11, "correct": 4}
    assert (long.as_written == "correct").sum() == 14
    assert "goes from 80% to 27% (35% with cut-off replies scored)" in lesson.output
    assert "45 points lower (95% interval 23 to 66; 40 questions)" in lesson.output


def test_only_related_filler_does_harm_and_the_failed_check_is_told(lesson):
    assert "Result: related filler." in lesson.output
    assert "In unrelated filler it is not clearly different (anything from" in lesson.output
    assert "10.8% are: failed" in lesson.output


def test_related_filler_is_set_against_unrelated_at_the_longest_length(lesson):
    finished = lesson.rows.query("length == 6_500 and outcome != 'truncated'")
    right = finished.assign(right=1.0 * (finished.outcome == "correct"))
    both = right.pivot(index=["document", "question"], columns="filler", values="right").dropna()
    gap = 100 * (both.unrelated - both.related).mean()
    said = lesson.output.partition("related filler against unrelated is ")[2].partition(").")[0]
    assert said.startswith(f"{gap:.0f} points lower") and said.endswith(f"; {len(both)} questions")


def test_the_remedy_claims_no_accuracy_that_was_not_recorded(lesson):
    assert "the remedy's accuracy is not measured here" in lesson.output
    assert "one search 100% 18%" in lesson.output and "two searches 100% 100%" in lesson.output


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
