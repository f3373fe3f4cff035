"""The one table that sets an experiment's arms side by side."""

import math
from collections.abc import Hashable
from typing import Any

import pandas as pd

from ctxlab.accounting.usage import Usage, passes, price
from ctxlab.experiments.checks import failed_calls
from ctxlab.experiments.intervals import Columns, accuracy, paired
from ctxlab.experiments.scoring import OUTCOMES, SCORED
from ctxlab.views.results import Shown, say, table
from ctxlab.views.style import origin
from ctxlab.views.text import dollars


def compare(
    rows: pd.DataFrame,
    arm: str | None = None,
    *,
    by: Columns | None = None,
    baseline: Hashable = None,
    on: Columns = "case",
    cluster: Columns | None = None,
    priced_as: str | None = None,
) -> Shown:
    """A table of each arm's accuracy, its difference from the baseline, and its tokens and cost.

        ctxlab.compare(rows)                                  # every arm against the first
        ctxlab.compare(rows, by="task", cluster="document")   # the same, for each task

    Print it, or leave it last in a cell. `accuracy` and `paired` give the same figures as numbers.

    rows: from `evaluate` or `probe`. For a sweep or published trials, name `arm` and `on`.
    arm: the column to compare. By default `arm`, or else `policy`.
    by: compare within each value of these columns.
    baseline: the arm that the others are set against. By default, the first.
    on, cluster: as for `paired`. The questions of a `probe` are clustered by conversation.
    priced_as: a model whose uncached prices to put on the reported tokens, as for a free model's rows.
    """
    arm = arm or ("policy" if is_probe(rows) else "arm")
    keys = [by] if isinstance(by, str) else list(by or ())
    cluster = cluster or usual_cluster(rows)
    rows = at_prices(rows, priced_as)
    accuracy(rows, [*keys, arm])  # Refuses a column that is not there, by name.
    baseline = rows[arm].iloc[0] if baseline is None else baseline
    named = f"{arm} {baseline:,}" if pd.api.types.is_integer(baseline) else baseline
    lines, against = [], f"points against {named}"
    for values, part in rows.groupby(keys, sort=False, dropna=False, observed=True) if keys else [((), rows)]:
        differences = paired(part, arm, on=on, baseline=baseline, cluster=cluster).to_dict("records")
        changes = {each[arm]: _change(each) for each in differences}
        for score in accuracy(part, arm, cluster).to_dict("records"):
            name = score[arm]
            line = dict(zip(keys, values, strict=True)) | {arm: name, "right": _right(score)}
            lines.append(line | {against: changes.get(name, "")} | _costs(part[part[arm] == name]))
            lines[-1]["not scored"] = sum(score[outcome] for outcome in OUTCOMES if outcome not in SCORED)
    frame = pd.DataFrame(lines)
    frame = frame.drop(columns=[name for name in (against, "not scored") if not frame[name].any()])
    shown = table(frame, {"prompt tokens": ",.0f"})
    notes = [f"{origin(rows)}."]
    if against in frame:
        shared = f", allowing for those that share a {cluster}" if isinstance(cluster, str) else ""
        notes.append(f"In brackets: the 95% interval of the difference, on the same cases{shared}.")
    notes += [f"Dollars are calculated at {priced_as}'s prices, with no cache."] * bool(priced_as)
    note = say("{words}", words=" ".join([*notes, *failed_calls(rows)]))
    return Shown(f"{shown.html}<small>{note.html}</small>", f"{shown.text}\n{note.text}")


def is_probe(rows: pd.DataFrame) -> bool:
    """Not the rows of `evaluate`, whose cases may have a field called policy."""
    return "policy" in rows and "arm" not in rows


def usual_cluster(rows: pd.DataFrame) -> str | None:
    return "conversation" if is_probe(rows) and "conversation" in rows else None


def at_prices(rows: pd.DataFrame, model: str | None) -> pd.DataFrame:
    """The rows, with `usd` as if `model` had been sent the same tokens with no cache."""
    if model is None:
        return rows
    if not set(Usage._fields) <= set(rows):
        raise ValueError("priced_as needs the token counts that `evaluate` and `sweep` return.")
    used = (Usage(*counts) for counts in rows[list(Usage._fields)].fillna(0).itertuples(index=False))
    replies = rows["replies"] if "replies" in rows else [None] * len(rows)
    return rows.assign(usd=[_uncached_usd(*each, model) for each in zip(used, replies, strict=True)])


def _uncached_usd(total: Usage, replies: Any, model: str) -> float:
    """Step by step, since the sum of several prompts could reach a long prompt's price."""
    steps = [total]
    if isinstance(replies, list) and len(replies) > 1:
        steps = [
            usage for reply in replies if reply for _, usage in passes(reply.to_dict() | {"model": model})
        ]
    return sum(price(Usage(input=step.prompt, output=step.output), model) for step in steps)


def _right(score: Any) -> str:
    return f"{score['accuracy']:.0%} ({score['correct']:,} of {score['n']:,})" if score["n"] else "no score"


def _change(row: Any) -> str:
    """An interval that holds zero is a null result, and its ends are the largest effects still possible."""
    if not row["n"]:
        return "no case was scored in both"
    change, low, high = (_points(row[name]) for name in ("difference", "low", "high"))
    return f"{change} ({low} to {high})" + ": no clear difference" * bool(row["low"] <= 0 <= row["high"])


def _points(share: float) -> str:
    return f"{round(share * 100):+}".replace("-", "−") if round(share * 100) else "0"


def _costs(rows: pd.DataFrame) -> dict[str, Any]:
    costs: dict[str, Any] = {"prompt tokens": rows["tokens"].mean()} if "tokens" in rows else {}
    for column, words in (("session_usd", "session so far"), ("usd", "cost per case")):
        if column in rows and (usd := rows.loc[rows["outcome"] != "error", column].mean()) > 0:
            two_digits = 1 - math.floor(math.log10(usd))  # Or half and double would both be $0.0001.
            return costs | {words: dollars(usd, max(two_digits, 3 if usd < 1 else 2))}
    return costs
