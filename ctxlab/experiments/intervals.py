"""Accuracy, and differences in accuracy, with 95% intervals that allow for trials sharing a document."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import bdtr, ndtr, ndtri, stdtr, stdtrit  # A quarter of the import time of scipy.stats.

from ctxlab.experiments.scoring import OUTCOMES, SCORED, as_outcome

type Columns = str | list[str]

_LEVEL = 0.05
_Z = float(ndtri(1 - _LEVEL / 2))


def accuracy(rows: pd.DataFrame, by: Columns, cluster: Columns | None = None) -> pd.DataFrame:
    """The share correct for each value of `by`, with its 95% Wilson interval.

        accuracy(sweep(client, trials), "length", cluster="document")

    rows: one row a trial, with an `outcome` column, as `sweep` returns.
    cluster: the column that trials share, such as their document. It can only widen the interval.

    Returns n, accuracy, low and high (from 0 to 1), the mean prompt tokens and each outcome's count.
    `n` leaves out replies that were cut off, refused or lost. To compare two rows, use `paired`.
    For the interval, the `repeats` of a case in `evaluate` count as one trial between them.
    """
    by = _names(by)
    rows = _checked(rows, [*by, *_names(cluster)])
    table = []
    for values, group in rows.groupby(by, sort=False, dropna=False, observed=True):
        scored = group[group["outcome"].isin(SCORED)]
        right = scored["outcome"] == "correct"
        counts = right.groupby(_clusters(scored, cluster)).agg(["sum", "size"])
        if {"case", "repeat"} <= set(scored) and len(scored):  # A model often repeats its answer.
            counts *= scored["case"].nunique() / len(scored)
        low, high = interval(counts["sum"].tolist(), counts["size"].tolist())
        tally = group["outcome"].value_counts()
        table.append(
            dict(zip(by, values, strict=True))
            | {"n": len(scored), "accuracy": right.mean(), "low": low, "high": high}
            | ({"tokens": group["tokens"].mean()} if "tokens" in group and "tokens" not in by else {})
            | {outcome: int(tally.get(outcome, 0)) for outcome in OUTCOMES}
            | _origin(group, but=by)
        )
    return pd.DataFrame(table)


def paired(
    rows: pd.DataFrame, arm: str, *, on: Columns, baseline: Hashable, cluster: Columns | None = None
) -> pd.DataFrame:
    """How much better each arm does than the baseline, on the items that both answered.

        paired(rows, "prompt", on="question", baseline="old")

    This sees differences that two overlapping intervals hide, since an item's difficulty cancels out.

    arm: the column that names the condition. `baseline` is one of its values.
    on: the column or columns that identify an item. Repeats of an item in one arm are averaged.
    cluster: the column that items share, such as their document. It can only widen the interval.

    Returns one row for each other arm: n (items scored in both), difference (arm minus baseline, from
    -1 to 1), low and high (its 95% interval), and a two-sided p. An interval that holds 0 is a null
    result, and its ends are the largest effects that the data allow.
    """
    item = list(dict.fromkeys([*_names(cluster), *_names(on)]))
    rows = _checked(rows, [arm, *item])
    if arm in item:
        raise ValueError(f"{arm!r} names the arms, so it cannot also identify an item or a cluster.")
    arms = rows[arm].dropna().unique().tolist()
    if baseline not in arms:
        raise ValueError(f"The baseline {baseline!r} is not among the values of {arm!r}: {arms}.")

    def shares(name: Hashable) -> pd.DataFrame:
        own = rows[rows[arm] == name]
        right = (own["outcome"] == "correct").astype(float).where(own["outcome"].isin(SCORED))
        return own.assign(outcome=right).groupby(item, dropna=False, observed=True)[["outcome"]].mean()

    before, table = shares(baseline).reset_index(), []
    for name in (name for name in arms if name != baseline):
        both = before.merge(shares(name).reset_index(), on=item, suffixes=("_before", ""))
        if both.empty:
            raise ValueError(f"{name!r} and {baseline!r} have no item in common, going by {item}.")
        both = both.assign(change=both["outcome"] - both["outcome_before"]).dropna(subset="change")
        result = _difference(both["change"], _clusters(both, cluster))
        table.append({arm: name} | result | _origin(rows[rows[arm].isin([name, baseline])], but=[arm]))
    return (
        pd.DataFrame(table) if table else pd.DataFrame(columns=[arm, "n", "difference", "low", "high", "p"])
    )


def interval(correct: Sequence[float], asked: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the share correct, from the counts of each cluster.

    Questions about one document tend to fail together, so they are worth fewer than their number.
    This is Wilson's interval on that smaller, effective number, which is never above the real one.
    """
    total = sum(asked)
    if not total:
        return math.nan, math.nan
    share, effective = sum(correct) / total, float(total)
    if error := _error_between(correct, asked):
        effective = min(effective, share * (1 - share) * (_Z / (_student_t(asked) * error)) ** 2)
    pull = _Z**2 / effective
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))


def margin(sums: Sequence[float], sizes: Sequence[float]) -> float:
    """Half the 95% interval for the ratio of two totals, from the parts of each in two or more clusters."""
    return _student_t(sizes) * _error_between(sums, sizes)


def _difference(changes: pd.Series, clusters: np.ndarray) -> dict[str, float]:
    """Take items as independent, then as clusters, and keep the more cautious of the two answers."""
    n, mean = len(changes), float(changes.mean())
    if not n:
        return {"n": 0} | dict.fromkeys(("difference", "low", "high", "p"), math.nan)
    # Bonett and Price add one gain and one loss, so that arms which never disagree still get a width.
    padded = np.append(changes, [1, -1])
    centre, error = float(padded.mean()), float(padded.std()) / math.sqrt(n + 2)
    low, high = centre - _Z * error, centre + _Z * error
    if changes.isin([-1, 0, 1]).all():  # McNemar's exact test: do the changed items split like coin tosses?
        gains, losses = int((changes > 0).sum()), int((changes < 0).sum())
        p = 2 * float(bdtr(min(gains, losses), gains + losses, 0.5))
    else:
        p = 2 * float(ndtr(-abs(centre) / error))

    groups = changes.groupby(clusters)
    sizes = groups.size().tolist()
    if error := _error_between(groups.sum().tolist(), sizes):
        half = _student_t(sizes) * error
        low, high = min(low, mean - half), max(high, mean + half)
        p = max(p, 2 * float(stdtr(_degrees_of_freedom(sizes), -abs(mean) / error)))
    if p > _LEVEL:  # At the margin the exact test is the stricter, and the two must not disagree.
        low, high = min(low, 0), max(high, 0)
    return {"n": n, "difference": mean, "low": max(low, -1.0), "high": min(high, 1.0), "p": min(p, 1.0)}


def _clusters(rows: pd.DataFrame, cluster: Columns | None) -> np.ndarray:
    """A number for each row, the same for those that share a cluster."""
    if not cluster:
        return np.zeros(len(rows))
    return rows.groupby(cluster, dropna=False, observed=True).ngroup().to_numpy()


def _error_between(sums: Sequence[float], sizes: Sequence[float]) -> float:
    """The standard error of a mean, from how its clusters differ. Zero if they do not, or there is one.

    A large cluster pulls the mean towards itself, which hides how far off it is. CR2 corrects for that.
    """
    n, each = sum(sizes), np.array(sizes, float)
    squares = (np.array(sums) - each * sum(sums) / n) ** 2
    return math.sqrt((squares / (1 - each / n)).sum()) / n if squares.sum() > 1e-12 else 0.0


def _degrees_of_freedom(sizes: Sequence[float]) -> float:
    """Bell and McCaffrey's: one fewer than the clusters if those are equal, and near 1 if one dominates."""
    n, each = sum(sizes), np.array(sizes, float)
    weights = each**2 / (n - each)
    return float(n**2 / ((each**2).sum() + weights.sum() ** 2 - (weights**2).sum()))


def _student_t(sizes: Sequence[float]) -> float:
    return float(stdtrit(_degrees_of_freedom(sizes), 1 - _LEVEL / 2))


def _names(columns: str | Sequence[str] | None) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns or ())


def _checked(rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    if missing := [name for name in ("outcome", *columns) if name not in rows]:
        raise ValueError(f"There is no column {missing[0]!r}. There are: {', '.join(map(str, rows))}.")
    return rows.assign(outcome=[as_outcome(score) for score in rows["outcome"]])


def _origin(rows: pd.DataFrame, but: list[str]) -> dict[str, Any]:
    """Results stay labelled with the source and the model of the trials behind them."""
    names = [name for name in ("source", "model") if name in rows and name not in but]
    return {name: " + ".join(sorted(set(map(str, rows[name])))) for name in names}
