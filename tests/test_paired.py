"""Paired differences: exact where the answer is known, and honest about their coverage."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.linalg import inv, sqrtm

from ctxlab import accuracy, paired
from ctxlab.experiments.intervals import _difference, interval


def table(before, after, **columns):
    items = {"item": range(len(before)), **columns}
    arms = (
        pd.DataFrame(items | {"arm": arm, "outcome": list(s)}) for arm, s in (("a", before), ("b", after))
    )
    return pd.concat(arms).sample(frac=1, random_state=0)


def compare(rows, **options):
    (row,) = paired(rows, "arm", on="item", baseline="a", **options).itertuples()
    return row


def counted(both, gained, lost, neither):
    pairs = [(True, True)] * both + [(False, True)] * gained + [(True, False)] * lost
    return table(*zip(*pairs, *[(False, False)] * neither, strict=True))


def test_it_is_mcnemars_test_with_bonett_and_prices_interval():
    row = compare(counted(14, 10, 4, 8))
    gain, loss = 11 / 38, 5 / 38
    half = 1.96 * ((gain + loss - (gain - loss) ** 2) / 38) ** 0.5
    assert (row.arm, row.n, row.difference) == ("b", 36, pytest.approx(6 / 36))
    assert (row.low, row.high) == pytest.approx((gain - loss - half, gain - loss + half), abs=1e-4)
    assert row.p == pytest.approx(stats.binomtest(10, 14).pvalue)


def test_it_sees_what_overlapping_intervals_hide():
    rows = counted(20, 8, 0, 22)
    each = accuracy(rows, "arm")
    assert each.low.max() < each.high.min() and compare(rows).low > 0


def test_arms_that_never_disagree_rule_out_only_large_effects():
    row = compare(counted(30, 0, 0, 10))
    assert (row.difference, row.p) == (0, 1) and 0.05 < row.high == -row.low < 0.1


def test_equal_clusters_give_the_t_test_of_their_means():
    gains = [9, 1, 8, 0, 7, 2]
    after = [number < gain for gain in gains for number in range(10)]
    row = compare(table([False] * 60, after, document=np.repeat(range(6), 10)), cluster="document")
    expected = stats.ttest_1samp(np.array(gains) / 10, 0)
    assert (row.low, row.high, row.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_a_cluster_may_be_named_by_several_columns():
    after = [number < gain for gain in (9, 1, 8, 0, 7, 2) for number in range(10)]
    document = np.repeat(range(6), 10)
    rows = table([False] * 60, after, document=document, book=document // 2, page=document % 2)
    assert compare(rows, cluster=["book", "page"]) == pytest.approx(compare(rows, cluster="document"))
    assert accuracy(rows, "arm", ["book", "page"]).equals(accuracy(rows, "arm", "document"))


def test_an_unscored_reply_drops_its_pair_and_repeats_are_one_item():
    rows = table(["wrong", "correct", "error"], ["correct", "truncated", "correct"])
    assert (compare(rows).n, compare(rows).difference) == (1, 1)
    assert compare(pd.concat([counted(5, 4, 1, 5)] * 20)) == compare(counted(5, 4, 1, 5))
    failed = compare(table(["correct"] * 3, ["error"] * 3))
    assert failed.n == 0 and np.isnan([failed.difference, failed.low, failed.p]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"baseline": "c"}, "not among the values"),
        ({"on": "question"}, "no column 'question'"),
        ({"on": "arm"}, "names the arms"),
        ({"on": "own"}, "no item in common"),
    ],
)
def test_a_mistake_is_named(change, message):
    rows = counted(1, 1, 1, 1).assign(own=range(8))
    with pytest.raises(ValueError, match=message):
        paired(rows, "arm", **{"on": "item", "baseline": "a"} | change)


def test_an_unknown_outcome_is_an_error_and_not_an_empty_sample():
    with pytest.raises(ValueError, match="not 'yes'"):
        accuracy(table(["yes"], ["wrong"]), "arm")


@pytest.mark.parametrize(
    ("documents", "before", "after", "spread"),
    [(0, 0.5, 0.5, 0), (0, 0.97, 0.9, 0), (8, 0.8, 0.5, 0), (8, 0.6, 0.6, 0.3), (4, 0.9, 0.5, 0.4)],
)
def test_the_interval_covers_the_truth_and_agrees_with_p(documents, before, after, spread):
    """`spread` is how far the effect itself differs from one document to the next."""
    dice, covered, runs = np.random.default_rng(0), 0, 500
    groups = documents or 3
    clusters = pd.Series(np.repeat(range(groups), 10))
    for _ in range(runs):
        chances = np.repeat(after + dice.uniform(-spread, spread, groups), 10)
        changes = 1.0 * (dice.random(10 * groups) < chances) - (dice.random(10 * groups) < before)
        row = _difference(pd.Series(changes), clusters if documents else np.zeros(len(changes)))
        covered += row["low"] <= after - before <= row["high"]
        assert (row["low"] <= 0 <= row["high"]) == (row["p"] > 0.05)
    assert 0.93 <= covered / runs < 1


@pytest.mark.parametrize("sizes", [(60, 10, 5, 5), (40, 40, 3), (100, *[5] * 9), (30, 20, 10, 5, 5, 2)])
def test_both_intervals_cover_the_truth_when_clusters_differ_in_size(sizes):
    dice, runs, by_paired, by_accuracy = np.random.default_rng(0), 400, 0, 0
    clusters = np.repeat(range(len(sizes)), sizes)
    for _ in range(runs):
        right = dice.random(len(clusters)) < dice.normal(0.5, 0.2, len(sizes))[clusters]
        row = _difference(pd.Series(1.0 * right - (dice.random(len(clusters)) < 0.5)), clusters)
        low, high = interval(np.bincount(clusters, right), sizes)
        by_paired += row["low"] <= 0 <= row["high"]
        by_accuracy += low <= 0.5 <= high
    assert by_paired / runs >= 0.93 and by_accuracy / runs >= 0.93


def test_unequal_clusters_get_cr2_as_its_matrices_define_it():
    sizes, gains = [30, 20, 10, 10, 5], [28, 8, 9, 3, 5]
    after = np.concatenate([np.arange(size) < gain for size, gain in zip(sizes, gains, strict=True)])
    document, n = np.repeat(range(5), sizes), sum(sizes)
    residual = np.eye(n) - 1 / n
    parts = [np.flatnonzero(document == each) for each in range(5)]
    g = np.array([residual[:, own] @ inv(sqrtm(residual[np.ix_(own, own)])).sum(1) / n for own in parts])
    roots = np.linalg.eigvalsh(g @ g.T)
    t = after.mean() / np.linalg.norm(g @ after)
    row = compare(table([False] * n, after, document=document), cluster="document")
    assert row.p == pytest.approx(2 * stats.t.sf(t, roots.sum() ** 2 / (roots**2).sum()))
