"""Other people's trials on Claude, in the rows that `accuracy` and `paired` read."""

import tomllib
from dataclasses import dataclass

import pandas as pd

from ctxlab.paths import DATA

FOLDER = DATA / "published"


@dataclass(frozen=True)
class Study:
    rows: pd.DataFrame  # One a trial, with its conditions, `outcome`, `source` and `model`.
    credit: str
    url: str
    design: str
    caution: str  # What the design cannot show. It belongs beside any figure.


def study(name: str) -> Study:
    """One of length, tool_count, skill_triggers, compaction_recall and compaction_files."""
    studies = tomllib.loads((FOLDER / "studies.toml").read_text(encoding="utf-8"))["studies"]
    if name not in studies:
        raise ValueError(f"There is no study called {name!r}. There are: {', '.join(studies)}.")
    counts = pd.read_csv(FOLDER / f"{name}.csv")
    rows = counts.loc[counts.index.repeat(counts["asked"])]
    right = rows.groupby(level=0).cumcount().to_numpy() < rows["right"].to_numpy()
    rows = rows.assign(outcome=["correct" if each else "wrong" for each in right], source="published")
    return Study(rows.drop(columns=["right", "asked"]).reset_index(drop=True), **studies[name])
