"""The README's findings are the lessons' own."""

import pytest

from ctxlab.audit.tradeoff import published
from ctxlab.commands.notebooks import shipped
from ctxlab.paths import PACKAGE

README = (PACKAGE.parent / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("lesson", "in_the_readme", "in_the_lesson"),
    [
        ("02", "from 88% to 40% by 6,300 tokens", "from 88% at 359 tokens to 40% at 6,317"),
        ("04", "89% of the definition tokens, but only 20%", "89% of the definition tokens, and 20%"),
        ("12", "from 96%", "keep everything 96% (77 of 80)"),
        ("12", "to 45%", "compact 45% (36 of 80)"),
        ("12", "scored 96%", "compact + instructions 96% (77 of 80)"),
    ],
    indirect=["lesson"],
)
def test_a_finding_is_what_its_lesson_computes(lesson, in_the_readme, in_the_lesson):
    assert in_the_readme in README and in_the_lesson in lesson.output


def test_what_compaction_does_to_the_real_sessions():
    row = published().set_index("policy").loc["compact at 100k"]
    assert row["saved_usd"] / (row["usd"] + row["saved_usd"]) == pytest.approx(1 / 3, abs=0.04)
    assert f"by a third, but {row['lost_share']:.0%} of tool calls lose" in README


def test_every_lesson_is_listed_here_and_in_the_first():
    first = shipped()[0].read_text(encoding="utf-8")
    assert all(f"notebooks/{path.name}" in README and path.name in first for path in shipped()[1:])
