"""Whether a run can be trusted: the model can do the task at all, and it finishes its replies."""

import pandas as pd

from ctxlab.experiments.scoring import SCORED

LEAST_ACCURACY, MOST_CUT_OFF = 0.85, 0.03
SHOWN_FAILURES = 2
_LINE = 160  # Characters of a question or a reply.


def report(rows: pd.DataFrame, conditions: list[str], easiest: str | None = None) -> str:
    """Both checks, any failed calls and a few failed replies. `conditions` are the columns that vary."""
    lines = [_can_do_the_task(rows, conditions, easiest), finishes(rows, conditions), *failed_calls(rows)]
    if refused := (rows["outcome"] == "refused").sum():
        lines.append(f"{refused:,} of {len(rows):,} requests were REFUSED, and are left out of the accuracy.")
    return "\n".join([*lines, *_failed_replies(rows, conditions)])


def _can_do_the_task(rows: pd.DataFrame, conditions: list[str], easiest: str | None) -> str:
    scored = rows[rows["outcome"].isin(SCORED)]
    scored = scored.query(easiest) if easiest else scored
    if scored.empty:
        return "Check 1 FAILED: no reply" + f" where {easiest}" * bool(easiest) + " could be scored."
    right = scored["outcome"] == "correct"
    if easiest:
        share, where = right.mean(), "on the easiest cases"
    else:
        shares = right.groupby(_named(scored, conditions), sort=False).mean()
        share, where = shares.max(), f"at its best ({shares.idxmax()})"
    if share >= LEAST_ACCURACY:
        return f"Check 1 passed: the model can do the task. It scores {share:.0%} {where}."
    return (
        f"Check 1 FAILED: the model scores {share:.0%} {where}, and needs {LEAST_ACCURACY:.0%}. "
        "The task may be too hard, or the score may miss right answers: read the replies."
    )


def finishes(rows: pd.DataFrame, conditions: list[str]) -> str:
    """Judged in the worst condition, since cut-off replies gather in the long or hard ones."""
    names, cut_off = _named(rows, conditions), rows["outcome"] == "truncated"
    worst = cut_off.groupby(names, sort=False).mean().idxmax()
    own = cut_off[names == worst]
    if own.mean() <= MOST_CUT_OFF:
        return f"Check 2 passed: replies finish. {cut_off.sum():,} of {len(rows):,} were cut off."
    return (
        f"Check 2 FAILED: {own.sum():,} of {len(own):,} replies were cut off{f' ({worst})' * bool(worst)}. "
        "They are not scored, so the accuracy may be too high. Raise max_tokens."
    )


def failed_calls(rows: pd.DataFrame) -> list[str]:
    """Failed calls are seldom a random sample, since the longest requests fail first."""
    failed = rows[rows["outcome"] == "error"]
    if failed.empty:
        return []
    cause = f" Most often: {_short(failed['error'].mode().iloc[0])}" if "error" in failed else ""
    return [f"{len(failed):,} of {len(rows):,} trials FAILED, so the rest may not be a fair sample.{cause}"]


def _failed_replies(rows: pd.DataFrame, conditions: list[str]) -> list[str]:
    missed = rows[rows["outcome"].isin(("wrong", "abstained", "truncated", "refused"))]
    if missed.empty:
        return []
    lines = [f"{len(missed):,} of {len(rows):,} replies were not right. For example:"]
    missed = missed.drop_duplicates([*conditions, "case"])
    names = _named(missed, conditions)
    # One from each of the conditions that have most, and more from those if there are too few.
    order = pd.DataFrame({"nth": names.groupby(names).cumcount(), "others": -names.map(names.value_counts())})
    for index in order.sort_values(["nth", "others"], kind="stable").index[:SHOWN_FAILURES]:
        row = missed.loc[index]
        asked = next((row[name] for name in ("question", "text", "request") if name in row), None)
        calls = [f"[calls {b.name}]" for b in getattr(row["message"], "content", ()) if b.type == "tool_use"]
        expected = next((row[name] for name in ("answer", "needs") if pd.notna(row.get(name))), None)
        about = [_short(asked)] * bool(asked) + [f"(expected: {_short(expected)})"] * (expected is not None)
        lines.append(" ".join([f"  {names[index]}, case {row['case']}:", *about]))
        lines.append(f"    {row['outcome']}: {_short(' '.join([*calls, row['reply']])) or '(no text)'}")
    return lines


def _named(rows: pd.DataFrame, conditions: list[str]) -> pd.Series:
    """The condition of each row in words, such as "arm compact" or "policy clear, turn 50"."""
    values = rows[conditions].itertuples(index=False) if conditions else [()] * len(rows)
    words = [
        ", ".join(f"{name} {value}" for name, value in zip(conditions, own, strict=True)) for own in values
    ]
    return pd.Series(words, index=rows.index, dtype=object)


def _short(text: object) -> str:
    line = " ".join(str(text).split())
    return line if len(line) <= _LINE else f"{line[:_LINE]}..."
