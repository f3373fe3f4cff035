"""A count of the wrong type in a parameters cell is told in one sentence, in every lesson."""

import ast

import pytest

import ctxlab
from ctxlab.commands.notebooks import shipped
from ctxlab.commands.run import defaults_of
from ctxlab.course import rot, support_desk
from ctxlab.experiments import delegation, recall, tool_choice, triggers, verifiers
from ctxlab.views.errors import is_about_input

MODEL = "smollm2-360m"
# Each parameter, and the call that its lesson hands it to.
COUNTS = {
    "documents": lambda count: rot.design(MODEL, documents=count),
    "groups": lambda count: tool_choice.cases([5, 10], count),
    "repeats": lambda count: triggers.trigger_trials(MODEL, {}, count),
    "histories": lambda count: recall.recall(ctxlab.connect(), MODEL, {"": ctxlab.Policy()}, histories=count),
    "conversations": support_desk.support_log,
    "case_count": delegation.cases,
    "order_count": verifiers.orders,
}
LISTS = {
    "lengths": lambda sizes: rot.design(MODEL, lengths=sizes),
    "sizes": tool_choice.cases,
}
MISTAKES = [
    *((name, wrong) for name in COUNTS for wrong in (1.5, "2", [2], True, 0)),
    *((name, wrong) for name in LISTS for wrong in (500, "500", [5, 10.5], ["5", "10"])),
]


@pytest.mark.parametrize(("name", "wrong"), MISTAKES, ids=repr)
def test_a_wrong_count_is_refused_by_name(name, wrong):
    with pytest.raises(ValueError, match=f"^{name} must be .*whole number") as refusal:
        (COUNTS | LISTS)[name](wrong)
    assert is_about_input(refusal.value) and f"not {wrong!r}." in str(refusal.value)


def test_no_lesson_has_a_count_that_is_not_tried_here():
    defaults = [named for lesson in shipped() for named in defaults_of(lesson).items()]
    whole = {name for name, default in defaults if type(ast.literal_eval(default)) in (int, list)}
    assert whole - {*COUNTS, *LISTS} == {"seed"}  # Any number or text is a seed.
