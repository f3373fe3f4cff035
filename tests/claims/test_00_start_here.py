import anthropic
import pytest
from executed import figures_in

import ctxlab
from ctxlab.accounting.models import model
from ctxlab.course import start


def test_the_recorded_call_is_answered_and_a_changed_one_is_not(lesson):
    assert isinstance(ctxlab.connect(lesson.source), anthropic.Anthropic)
    assert "The pilot lives in Lisbon." in lesson.output
    assert "is not recorded" in lesson.output


def test_four_times_the_turns_is_about_sixteen_times_the_input(lesson):
    assert 14 < lesson.ratio < 18
    assert "Result: about 16 times." in lesson.output


def test_the_long_prompt_price(lesson):
    tier = model("claude-haiku-5-5").long_prompt
    assert (tier.input, tier.output) == (5, 5)
    assert f"five times as much once a prompt passes {tier.above:,} tokens" in lesson.prose


def test_the_figures_in_the_solutions():
    facts = model("claude-sonnet-5-6")
    assert sum(figures_in(start.prompt_size.working)) == start.prompt_size.expected()
    counts, rates = (
        [50, 2_000, 98_000, 400],
        [facts.input, facts.cache_write_5m, facts.cache_read, facts.output],
    )
    *pairs, million = figures_in(start.dollars.working)
    assert (pairs[::2], pairs[1::2], million) == (counts, rates, 1e6)
    assert start.dollars.expected() == pytest.approx(sum(map(lambda n, usd: n * usd, counts, rates)) / 1e6)
