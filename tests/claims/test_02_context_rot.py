import json

import pandas as pd
import pytest
from executed import figures_in
from scipy import stats

import ctxlab
from ctxlab.accounting.models import model
from ctxlab.accounting.usage import Usage, price
from ctxlab.course import rot
from ctxlab.experiments.rot import ladder, searched


def right(rows):
    """By a rule of its own: the answer's word is in the reply."""
    return pd.Series([row.answer.lower() in row.reply.lower() for row in rows.itertuples()], rows.index)


def shares(rows, task):
    asked = rows[rows.task == task]
    assert right(asked).equals(asked.outcome == "correct")
    return right(asked).groupby(asked.arm).mean()


def test_the_arms_on_screen_send_the_requests_of_the_design(lesson):
    design = [trial for trial in ladder("smollm3-3b") if trial.labels["filler"] == "related"]
    design += searched([trial for trial in design if trial.labels["length"] == 6_400], 2)
    arms = [*lesson.arms.values(), lesson.ways["two searches"]]
    sent = [json.dumps(arm(case), sort_keys=True) for arm in arms for case in lesson.cases]
    assert sorted(sent) == sorted(json.dumps(trial.request, sort_keys=True) for trial in design)
    assert "Check 1 FAILED" not in lesson.output and "Check 2 FAILED" not in lesson.output


def test_the_fall_against_a_count_of_the_replies(lesson):
    one, two = shares(lesson.rows, "one hop"), shares(lesson.rows, "two hops")
    assert f"{two[350]:.0%} of the time in the shortest prompt, and {two[6_400]:.0%} of the" in lesson.prose
    assert f"only fell from {one[350]:.0%} to {one[6_400]:.0%}" in lesson.prose
    assert one[350] - one[6_400] < (two[350] - two[6_400]) / 2
    asked = lesson.rows.query("task == 'two hops'")
    by_document = right(asked).groupby([asked.arm, asked.document]).mean()
    # Ours may only be wider than the t interval of the eight documents.
    low, high = stats.ttest_rel(by_document[350], by_document[6_400]).confidence_interval()
    assert round(low, 2) >= 0.34 and round(high, 2) <= 0.60 and "+48 (+34 to +60)" in lesson.output


def test_the_null_results_are_told(lesson):
    assert "+24 (−2 to +50): no clear difference" in lesson.output and "could be chance" in lesson.prose
    assert "two searches 61% (49 of 80) −4 (−25 to +18): no clear difference" in lesson.output
    assert "no answer, though, two searches made no clear difference" in lesson.prose


def test_few_failures_admit_it(lesson):
    missed = lesson.rows.query("task == 'two hops' and arm == 6400 and outcome != 'correct'")
    named = sum(
        any(rival in row.reply for rival in lesson.cases[row.case].rivals) for row in missed.itertuples()
    )
    assert f"missed {len(missed)} `two hops`" in lesson.prose
    assert named > 0.7 * len(missed) and "most name a wrong answer" in lesson.prose


def test_search_against_a_count_of_the_replies(lesson):
    two = shares(lesson.results, "two hops")
    assert two["one search"] < two["long"] < two["short"] < two["two searches"]
    assert f"from {two['long']:.0%} to {two['two searches']:.0%}, for 3% of the uncached" in lesson.prose
    assert "With one search, the winner is: all the notes." in lesson.output
    asked = lesson.results.query("task == 'two hops'")
    usd = 2 * asked.groupby("arm").tokens.mean() + 10 * asked.groupby("arm").output.mean()  # Sonnet 5.6.
    assert round(usd["two searches"] / usd["long"], 2) == 0.03
    once = asked[asked.arm == "one search"]
    sent = [lesson.ways["one search"](lesson.cases[case])["messages"][0]["content"] for case in once.case]
    kept = [needle in text for needle, text in zip(once.needle, sent, strict=True)]
    assert kept == right(once).tolist() and f"only {sum(kept)} of the 80" in lesson.prose
    assert f"got those {sum(kept)} right, and none of the rest" in lesson.prose


def test_both_fillers_hurt(lesson):
    short, scenery, alike = shares(lesson.changed, "two hops")[list(lesson.my_arms)]
    assert f"from {short:.0%} to {scenery:.0%}, and look-alikes took it to {alike:.0%}" in lesson.prose
    assert (
        ctxlab.paired(lesson.changed, "arm", on="case", baseline="short", cluster="document").high < 0
    ).all()


def test_the_effective_length_depends_on_the_task(lesson):
    def holds(task):
        curve = shares(lesson.rows, task)
        return curve.index[(curve >= 0.85 * curve[350]).cummin()].max()

    assert (
        f"{holds('one hop'):,} tokens for `one hop` and {holds('two hops'):,} for `two hops`" in lesson.prose
    )


def test_a_live_run_costs_about_a_dollar_and_fits_the_budget_given(lesson):
    haiku, whole = "claude-haiku-5-5", ladder("claude-haiku-5-5", documents=1)
    longest = [t for t in whole if (t.labels["length"], t.labels["filler"]) == (64_000, "related")]
    sent = [t for t in whole if t.labels["filler"] == "related" or t.labels["task"] == "nth"]
    plan = ctxlab.plan(ctxlab.connect(), [*sent, *searched(longest, 1), *searched(longest, 2)])
    unused = plan.requests * price(Usage(output=whole[0].request["max_tokens"] - 200), haiku)
    assert 0.6 < 8 * (plan.usd - unused) < 1.3 and "about a dollar on Haiku 5.5" in lesson.prose
    assert 8 * plan.usd + 4 * plan.largest_reservation_usd < 2 and "`budget_usd = 2`" in lesson.prose


def test_the_published_scores(lesson):
    opus = rot.published().query("model == 'Claude Opus 5'").set_index("tokens").score
    assert opus.loc[:131_072].min() > 90 and "above 90 up to 131,072 tokens" in lesson.prose
    assert f"{opus[524_288]} at 524,288" in lesson.prose


def test_the_cache_prices_in_the_exercise(lesson):
    facts = model("claude-sonnet-5-6")
    write, read = facts.cache_write_5m / facts.input, facts.cache_read / facts.input
    assert f"costs {write:g} times the input price, and reading from it {read:g} times" in lesson.prose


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
