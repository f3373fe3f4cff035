"""Count the published trials on Claude that ship: `python scripts/count_published.py FOLDER`."""

import sys
from pathlib import Path

import pandas as pd

from ctxlab.experiments.published import FOLDER


def tally(rows: pd.DataFrame, by: list[str], right: str) -> pd.DataFrame:
    return rows.groupby(by)[right].agg(right="sum", asked="size").reset_index()


def counts(source: Path) -> dict[str, pd.DataFrame]:
    length, tools, skills, recall = (
        pd.read_csv(source / "trials" / f"{name}.csv")
        for name in ("length_locodiff", "tool_count_mcp", "skill_descriptions", "compaction_recall")
    )
    length["tokens"] = length["prompt_tokens_cl100k"]
    length["thinking"] = length["thinking"].astype(bool)
    # A request that comes with a larger catalogue cannot be compared with the smaller ones.
    tools = tools[tools.groupby("item")["tools"].transform("nunique") == tools["tools"].nunique()]
    # One of the conditions with a hook changed its set-up half way.
    skills = skills[skills["hook"] == 0]

    logs = pd.read_csv(source / "claude_code_compactions.csv")
    sessions = logs.groupby(["repo", "path"], sort=False).ngroup()
    files = pd.concat(
        pd.DataFrame(
            {"session": sessions, "compaction": logs.index, "model": logs["model"], "files": kind}
            | {"right": logs[f"files_{column}_named"], "asked": logs[f"files_{column}"]}
        )
        for kind, column in (("edited", "edited"), ("only read", "only_read"))
    )
    return {
        "length": tally(length, ["model", "thinking", "item", "quartile", "tokens"], "correct"),
        "tool_count": tally(tools, ["model", "tools", "item"], "correct"),
        "skill_triggers": tally(skills, ["model", "description", "skill", "item"], "triggered"),
        "compaction_recall": tally(
            recall, ["model", "arm", "conversation", "question", "kind", "route"], "correct"
        ),
        "compaction_files": files[files["asked"] > 0].reset_index(drop=True),
    }


if __name__ == "__main__":
    for name, table in counts(Path(sys.argv[1])).items():
        table.to_csv(FOLDER / f"{name}.csv", index=False, lineterminator="\n")
