"""What the lessons that measure a model share: parameters, gates, and credit for published trials."""

import math
import os
from typing import Any

import pandas as pd

from ctxlab.experiments.published import Study
from ctxlab.experiments.scoring import SCORED
from ctxlab.views.results import Shown, say

LEAST_ACCURACY, MOST_CUT_OFF = 0.85, 0.03


def key_in(variable: str | None) -> str | None:
    """The key that an environment variable holds, so that a notebook need only name the variable."""
    if variable is not None and not os.environ.get(variable):
        # The name is left out, in case it is a key that was pasted in its place.
        raise ValueError(
            "key_variable must be the name of an environment variable that holds the key. "
            "Set that variable in the shell that starts ctxlab."
        )
    return None if variable is None else os.environ[variable]


def listed(name: str, values: Any, least: int) -> list[int]:
    """A parameter that lists sizes, in order and without repeats."""
    is_whole = isinstance(values, list | tuple | range) and all(isinstance(value, int) for value in values)
    if not is_whole or len(set(values)) < least:
        raise ValueError(f"{name} must be a list of {least} or more whole numbers, not {values!r}.")
    return sorted(set(values))


def percent(share: float) -> str:
    return "no score" if math.isnan(share) else f"{share:.0%}"


def share_right(rows: pd.DataFrame) -> float:
    return float((rows["outcome"][rows["outcome"].isin(SCORED)] == "correct").mean())


def gates(rows: pd.DataFrame, easiest: pd.DataFrame) -> Shown:
    """Whether a run is fit to report: the model can do the easiest condition, and finishes its replies."""
    right, cut_off = share_right(easiest), (rows["outcome"] == "truncated").mean()
    return say(
        "Two checks on this run. The model needs {least:.0%} in the easiest condition, and scores {right}: "
        "**{first}**. At most {most:.0%} of replies may be cut off, and {cut_off:.1%} are: **{second}**.",
        first="passed" if right >= LEAST_ACCURACY else "failed",
        second="passed" if cut_off <= MOST_CUT_OFF else "failed",
        right=percent(right),
        cut_off=cut_off,
        least=LEAST_ACCURACY,
        most=MOST_CUT_OFF,
    )


def credit(study: Study) -> Shown:
    return say("**Caution.** {caution} Trials: {credit}.", caution=study.caution, credit=study.credit)


def credited(results: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Results whose line of origin names the study, so that a pasted figure keeps its credit."""
    return results.assign(model=f"{', '.join(study.rows['model'].unique())}, in {study.credit}")


def span(counts: pd.Series) -> str:
    """Such as "40", or "15 to 40"."""
    return " to ".join(f"{count:,}" for count in sorted({counts.min(), counts.max()}))
