import pytest
from executed import figures_in

import ctxlab
from ctxlab.course import skills
from ctxlab.experiments import triggers


def test_fifty_skills_against_a_sum_by_hand(lesson):
    def by_hand(prefix, results):
        """Sonnet 5.6: every token is written once, at $2.50, and read by each later request, at $0.10."""
        sizes = [2_000 + prefix + 200]
        for result in results[:-1]:
            sizes.append(sizes[-1] + 200 + result)
        return (2.50 * sizes[-1] + 0.10 * sum(sizes[:-1]) + 10 * 200 * len(sizes)) / 1e6

    pasted, on_demand = by_hand(130_000, [500] * 10), by_hand(5_000, [2_500] + [500] * 10)
    assert list(lesson.bills[50].values())[1:] == pytest.approx([pasted, on_demand])
    assert f"cost {pasted / on_demand:.1f} times as much, and all 130,000" in lesson.prose
    assert "Result: 2 to 10 times as much." in lesson.output


def test_one_skill_that_is_always_needed_is_cheaper_pasted(lesson):
    one, two = (
        bill["all, cached"] / bill["on demand, cached"] for bill in (lesson.bills[1], lesson.bills[2])
    )
    assert one < 1 < two


def test_the_requests_are_as_described(lesson):
    kinds = lesson.rows[lesson.rows["style"] == "vague"].kind.value_counts().to_dict()
    assert kinds == {"needs a Skill": 60, "near miss": 40, "unrelated": 20}
    assert "40 are near misses" in lesson.prose and "20 are unrelated" in lesson.prose


def test_the_primary_comparison_and_the_gates(lesson):
    wrong = lesson.rows[lesson.rows.outcome == "wrong"]
    missed, false = wrong[wrong.needs != "none"], wrong[wrong.needs == "none"]
    assert missed["style"].value_counts().to_dict() == {"vague": 33, "broad": 25, "precise": 9}
    assert false["style"].value_counts().to_dict() == {"broad": 11, "vague": 1, "precise": 1}
    assert f"{(33 - 9) * 100 // 60} points higher (95% interval 8 to 72; 60 requests)" in lesson.output
    assert "With broad ones it is 17 points lower (95% interval 5 to 27" in lesson.output
    assert "scores 92%: passed" in lesson.output and "0.0% are: passed" in lesson.output


def test_the_published_result_is_told_as_a_null_one(lesson):
    assert "85% of the time with passive descriptions" in lesson.output
    assert "directive against passive is not clearly different (measured +13," in lesson.output
    assert "Ivan Seleznov" in lesson.output


def test_the_cost_of_a_live_run(lesson):
    trials = triggers.trigger_trials("claude-sonnet-5-6", triggers.description_styles())
    one_a_style = [ctxlab.count_tokens(trial.request) for trial in trials[::120]]
    usd = 120 * sum(2 * tokens + 10 * 5 for tokens in one_a_style) / 1e6
    assert f"{len(trials)} short requests: about ${round(usd, 1):.2f}" in lesson.prose


def test_the_figures_in_the_solutions():
    count, metadata, body, printed = figures_in(skills.tokens_in_context.working)
    assert skills.tokens_in_context.expected() == count * metadata + body + printed
    percent, window, tokens = figures_in(skills.listing_budget.working)
    assert window * percent / 100 == tokens == 100 * skills.listing_budget.expected()


def test_a_way_that_outgrows_the_window_is_never_advised():
    def advice(body_tokens, steps):
        return skills.advice(6, 100, body_tokens, 1, steps, 100, "claude-haiku-4-5")[0].text

    # A step adds 700 tokens, and the window is 200,000.
    assert advice(30_000, 50).startswith("Load them on demand") and "outgrow" in advice(30_000, 50)
    with pytest.raises(ValueError, match="outgrows the window"):
        advice(2_500, 500)
