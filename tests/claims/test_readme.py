"""The README's findings are the lessons' own."""

import pytest

from ctxlab import accuracy, paired
from ctxlab.experiments.published import study
from ctxlab.paths import PACKAGE

README = (PACKAGE.parent / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("lesson", "in_the_readme", "in_the_lesson"),
    [
        ("02", "48 points (95% interval 34 to 60)", "+48 (+34 to +60)"),
        ("02", "60 points (43 to 77)", "+60 (+43 to +77)"),
        ("02", "One search loses 24 (6 to 41)", "−24 (−41 to −6)"),
        ("02", "(25 lower to 18 higher)", "−4 (−25 to +18)"),
        ("03", "50-turn conversation by 88%", "88% by turn 50"),
        ("04", "89% of the definition tokens", "89% of the definition tokens"),
        ("04", "100% of the time among 5 tools", "all loaded 100% (50 of 50)"),
        ("04", "55% among 60", "all loaded 55% (27 of 49)"),
        ("04", "counting those, 88%", "all loaded 88% (43 of 49)"),
        ("05", "40 points more often than vague ones (8 to 72)", "+40 (+8 to +72)"),
        ("07", "within 7 points", "anything from 7 points lower to 7 higher"),
        ("08", "22 points more drafts right (10 to 32)", "+22 (+10 to +32)"),
        ("08", "gains at most 7", "+2 (−4 to +7)"),
        ("09", "$48.87", "cost $48.87"),
        ("09", "cost 3.4 times", "cost 3.4 times"),
    ],
    indirect=["lesson"],
)
def test_a_finding_is_what_its_lesson_computes(lesson, in_the_readme, in_the_lesson):
    assert in_the_readme in README and in_the_lesson in lesson.output


def test_the_files_that_summaries_name():
    named = accuracy(study("compaction_files").rows, "files").set_index("files").accuracy
    assert (
        f"named {named['edited']:.0%} of the files that had been edited, and {named['only read']:.0%}"
        in README
    )


@pytest.mark.parametrize("lesson", ["02"], indirect=True)
def test_the_findings_that_lesson_02s_table_leaves_out(lesson):
    def loss(rows, baseline, arm):
        row = paired(rows, "arm", on="case", baseline=baseline, cluster="document").set_index("arm").loc[arm]
        return [round(-100 * row[name]) for name in ("difference", "high", "low")]

    unrelated = loss(lesson.changed, "short", "long, unrelated filler")
    invented = loss(lesson.results.query("task == 'no answer'"), "one search", "two searches")
    assert "{} among unrelated ones ({} to {})".format(*unrelated) in README
    assert "{} points more often than one search ({} to {})".format(*invented) in README
    assert "3% of the uncached price" in README and "3% of the uncached price" in lesson.prose
