"""Lesson 12: from a log to a policy."""

import json

import pandas as pd

from ctxlab.accounting.policies import MIN_COMPACTION_TRIGGER, ClearToolResults, Compact, Policy
from ctxlab.audit.read import Logs
from ctxlab.audit.tradeoff import published, replay_of, row_of
from ctxlab.course.exercise import Exercise
from ctxlab.course.parameters import key_in
from ctxlab.course.support_desk import support_log
from ctxlab.views.results import Shown, code, say, table

__all__ = ["Agent", "key_in", "published", "support_log", "why_wrong"]


class Agent:
    """A log that is read once, so that a control can replay it quickly."""

    def __init__(self, logs: Logs) -> None:
        self._replay, self._skipped = replay_of(logs)
        self.peak: int = row_of(self._replay, Policy(), 0)["peak_context"]
        self.caches = any(step.usage.cached for thread in self._replay.threads for step in thread.requests)

    def sizes(self, trigger: int | None) -> tuple[int, int, int]:
        """A trigger, by default half the longest prompt, with a `clear_at_least` and a summary's size."""
        trigger = trigger or max(int(float(f"{self.peak / 2:.1g}")), 1)
        summary = Compact.summary_tokens if trigger >= MIN_COMPACTION_TRIGGER else trigger // 10
        return trigger, trigger // 3 if self.caches else 0, summary

    def what_if(
        self, trigger: int, keep: int, clear_at_least: int, never_clear: tuple[str, ...]
    ) -> tuple[Shown, ...]:
        policy = Policy(clear=ClearToolResults(trigger, keep, clear_at_least, never_clear))
        row = row_of(self._replay, policy, self._skipped)
        words = "It takes a value from **{lost_calls:,} of {calls:,} calls**."
        if pd.notna(row["usd"]):
            words += " The bill is **{usd:$}**, against {before:$} now. Fetching again adds {refetch_usd:$}."
        lines = [
            f"    {name}={json.dumps(value, ensure_ascii=False)},"
            for name, value in policy.parameters().items()
        ]
        paste = "\n".join(["reply = client.beta.messages.create(", "    **request,", *lines, ")"])
        return say(words + " ({source}: {model})", before=row["usd"] + row["saved_usd"], **row), code(paste)


def why_wrong(answers: pd.DataFrame) -> Shown:
    """At the last turn that was asked about: how many were right, and why the others were not."""
    last = answers[(answers["turn"] == answers["turn"].max()) & (answers["outcome"] != "error")]
    counts = pd.crosstab(last["policy"], last["failure"].mask(last["failure"] == "", last["outcome"]))
    counts = counts.reindex(last["policy"].unique()).rename(columns={"correct": "right"})
    order = [name for name in ("right", "gone", "missed") if name in counts]
    counts = counts[[*order, *counts.columns.difference(order)]].rename_axis(columns=None)
    return table(counts.rename_axis(f"{last['source'].iloc[0]}, after turn {answers['turn'].max()}"))


def _real(policy: str, column: str) -> float:
    return float(published().set_index("policy")[column][policy])


diagnosis = Exercise(
    expected=lambda: "missed",
    hint='Answer "gone" or "missed".',
    working="Nothing was removed, so the value was there. Send less, or have the agent fetch it again.",
    misses=lambda: {"gone": "An agent with no policy keeps its whole history, so nothing can be gone."},
)

net_saving = Exercise(
    expected=lambda: _real("cap at 1,000", "saved_usd") - _real("cap at 1,000", "refetch_usd"),
    hint="Look at `saved_usd` and `refetch_usd` in that policy's row of `real`.",
    working="Take what it costs to fetch the lost results again from what the cap saves.",
    misses=lambda: {_real("cap at 1,000", "saved_usd"): "That is before the agent fetches anything again."},
)
