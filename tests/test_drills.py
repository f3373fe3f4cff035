import math
import re
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxlab import views
from ctxlab.study.price_drills import compaction_bill
from ctxlab.study.sittings import DRILLS, drills
from ctxlab.study.typed import agrees, read_number, written
from ctxlab.views.text import Unclear, typed_number


@pytest.mark.parametrize("draw", DRILLS, ids=lambda draw: draw.__name__)
def test_the_accounting_code_agrees_with_the_arithmetic_shown(draw):
    drawn = [draw(Random(seed)) for seed in range(60)]
    for worked in drawn:
        formula = worked.arithmetic.translate(str.maketrans("×−", "*-", ","))
        assert eval(formula, {"ceil": math.ceil}) == pytest.approx(worked.value), worked.text
        assert agrees(read_number(written(worked.value, worked.unit), worked.unit), worked.value, worked.unit)
        assert worked.unit != "dollars" or worked.value > 0.4  # Or the margin of a cent would be too wide.
    assert len({worked.text for worked in drawn}) >= 15
    assert len({worked.value for worked in drawn}) >= 5


def test_only_a_model_that_can_compact_is_billed_for_compaction():
    named = {compaction_bill(Random(seed)).text.split("`")[1] for seed in range(60)}
    assert named == {"claude-opus-5", "claude-sonnet-5", "claude-opus-5-6", "claude-sonnet-5-6"}


def test_drills_are_marked_by_their_number():
    questions = drills(Random(0))
    assert len({question.id for question in questions}) >= 15
    for question in questions:
        assert question.mark(written(question.worked.value, question.worked.unit))
        assert not question.mark(written(question.worked.value * 1.01 + 1, question.worked.unit))


@pytest.mark.parametrize(
    ("typed", "unit", "value"),
    [
        ("$1,250.50", "dollars", 1250.5),
        ("1.250,50 $", "dollars", 1250.5),
        ("1 250", "dollars", 1250),
        ("1\N{NARROW NO-BREAK SPACE}250,5", "dollars", 1250.5),
        ("1’250.50", "dollars", 1250.5),
        ("0,5", "dollars", 0.5),
        ("0,125", "dollars", 0.125),
        (" .5 USD ", "dollars", 0.5),
        ("US$ 12.", "dollars", 12),
        ("1.2500", "dollars", 1.25),
        ("1250.125", "dollars", 1250.125),
        ("1,250,000", "dollars", 1_250_000),
        ("1,250", "tokens", 1250),
        ("1.250", "tokens", 1250),
        ("30.000", "tokens", 30_000),
        ("2.600.000 tokens", "tokens", 2_600_000),
        ("2_600_000", "tokens", 2_600_000),
        ("2.6M", "tokens", 2_600_000),
        ("2,6 million", "tokens", 2_600_000),
        ("2.6e6", "tokens", 2_600_000),
        ("830K", "tokens", 830_000),
        ("\N{FULLWIDTH DIGIT THREE} requests", "requests", 3),
        ("0", "results", 0),
        ("45,5 %", "percent", 45.5),
        ("45.678", "percent", 45.678),
        ("0.5%", "percent", 0.5),
    ],
)
def test_understood(typed, unit, value):
    assert read_number(typed, unit) == value


@pytest.mark.parametrize(
    ("typed", "unit", "query"),
    [
        ("1,250", "dollars", "mean 1250 or 1.25[?]"),
        ("$1.250", "dollars", "mean 1250 or 1.25[?]"),
        ("1,250k", "tokens", "mean 1250k or 1.25k"),
        ("2.600 million", "dollars", "mean 2600 million or 2.6 million"),
        ("0.45", "percent", "0.45% or 45%"),
        ("2,5", "requests", "whole number of requests"),
        ("50%", "dollars", "number of dollars"),
        ("€5", "dollars", "number of dollars"),
        ("9" * 100_000, "tokens", "at most 60"),
        *(
            (typed, "tokens", "one number")
            for typed in ("", "nan", "inf", "-3", "1 2", "1,2,3", "1,250,5", "1e999", "10³")
        ),
    ],
    ids=lambda value: value[:12],
)
def test_queried(typed, unit, query):
    with pytest.raises(Unclear, match=query):
        read_number(typed, unit)


@given(st.integers(0, 10**11), st.sampled_from([",.", ".,", " ,", " .", "'."]))
def test_money_in_any_convention(cents, marks):
    typed = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert read_number(typed, "dollars") == cents / 100


@given(st.text("0123456789.,' $%ekm-"), st.sampled_from(["dollars", "percent", "tokens"]))
def test_anything_typed_is_a_number_or_a_query(typed, unit):
    try:
        assert 0 <= read_number(typed, unit) < math.inf
    except Unclear as query:
        assert str(query).endswith(".")


@pytest.mark.parametrize(
    ("typed", "readings"),
    [("30.000", (30_000, 30)), ("1.125", (1_125, 1.125)), ("-2.500k", (-2_500_000, -2_500))],
)
def test_an_ambiguous_number_is_answered_with_both_readings_in_forms_that_are_accepted(typed, readings):
    with pytest.raises(Unclear) as query:
        typed_number(typed)
    offered = re.search(r"mean (\S+) or (\S+)\?", str(query.value)).groups()
    assert tuple(map(typed_number, offered)) == readings


def test_a_control_asks_about_an_ambiguous_number_but_reads_its_own():
    panel = views.explore(
        lambda tokens, price: f"[{tokens}, {price}]",
        tokens=views.number(8_000, 1, 10**6),
        price=views.number(1.125, 0, 10**6),
    )
    assert "[8000, 1.125]" in panel.view.value
    panel.controls["tokens"].box.value = "30.000"
    assert "30000 or 30?" in panel.view.value and "[30" not in panel.view.value


def test_margins():
    assert agrees(1235, 1234.56, "dollars") and agrees(2.34, 2.345, "dollars") and agrees(46, 45.6, "percent")
    assert not (agrees(2.3, 2.345, "dollars") or agrees(45, 45.6, "percent") or agrees(1001, 1000, "tokens"))
