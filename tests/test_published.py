"""The shipped counts give the figures that their authors report."""

import runpy

import pandas as pd
import pytest

from ctxlab import accuracy, paired
from ctxlab.experiments.published import FOLDER, study
from ctxlab.paths import PACKAGE


def right(name, by, query="index >= 0"):
    table = accuracy(study(name).rows.query(query), by).set_index(by).sort_index()
    return list(zip(table.correct, table.n, strict=True))


def test_the_authors_figures_come_out():
    assert right("length", "quartile", "model == 'claude-opus-4.1'") == [
        (47, 50),
        (40, 50),
        (25, 50),
        (11, 50),
    ]
    assert [round(100 * k / n, 1) for k, n in right("tool_count", "tools")] == [71.6, 74.5, 73.5]
    assert right("skill_triggers", "description") == [(105, 108), (90, 108), (93, 110)]
    assert right("compaction_recall", "arm") == [(54, 54), (53, 54)]
    assert right("compaction_files", "files") == [(416, 425), (195, 370)]


def test_a_comparison_stays_labelled_as_published():
    table = paired(study("tool_count").rows, "tools", on="model", baseline=12, cluster="item")
    assert list(table.tools) == [25, 34] and set(table.source) == {"published"}
    assert table.difference.tolist() == pytest.approx([3 / 102, 2 / 102])


def test_the_counts_follow_from_the_published_trials(shared):
    counts = runpy.run_path(PACKAGE.parent / "scripts" / "count_published.py")["counts"]
    for name, table in counts(shared / "published").items():
        pd.testing.assert_frame_equal(pd.read_csv(FOLDER / f"{name}.csv"), table)
