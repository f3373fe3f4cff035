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
    one, two = (bill["pasted"] / bill["on demand"] for bill in (lesson.bills[1], lesson.bills[2]))
    assert one < 1 < two


def test_the_requests_are_as_described(lesson):
    kinds = lesson.rows[lesson.rows.arm == "vague"].kind.value_counts().to_dict()
    assert kinds == {"needs a Skill": 60, "near miss": 40, "unrelated": 20}
    assert "40 are near misses" in lesson.prose and "20 are unrelated" in lesson.prose


def test_precise_descriptions_miss_least_and_broad_ones_fire_on_near_misses(lesson):
    wrong = lesson.rows[lesson.rows.outcome == "wrong"]
    missed, false = wrong[wrong.needs != "none"], wrong[wrong.needs == "none"]
    assert missed.arm.value_counts().to_dict() == {"vague": 33, "broad": 25, "precise": 9}
    assert false.arm.value_counts().to_dict() == {"broad": 11, "vague": 1, "precise": 1}
    assert false[false.arm == "broad"].kind.value_counts().to_dict() == {"near miss": 10, "unrelated": 1}
    assert f"for {60 - 9} of 60 requests, and vague ones for {60 - 33}." in lesson.prose
    assert "fired on 11 of the 60 requests that needed nothing. Ten of those" in lesson.prose
    assert "Check 1 passed" in lesson.output and "Check 2 passed" in lesson.output


def test_precise_is_a_clear_gain_and_broad_is_a_null_result(lesson):
    needed = lesson.rows[lesson.rows.needs != "none"]
    changes = ctxlab.paired(needed, "arm", on="case", baseline="vague", cluster="needs").set_index("arm")
    assert changes.low["broad"] < 0 < changes.low["precise"]
    assert "no clear difference to the misses" in lesson.prose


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
