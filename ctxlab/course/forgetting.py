"""Lesson 12: from a log to a policy."""

import json
from collections.abc import Mapping

import anthropic
import pandas as pd

from ctxlab.accounting import models
from ctxlab.accounting.policies import MIN_COMPACTION_TRIGGER, ClearToolResults, Compact, Policy, check_counts
from ctxlab.audit.losses import Losses, saves_too_little
from ctxlab.audit.probe import probe
from ctxlab.audit.read import Logs
from ctxlab.audit.tradeoff import published, replay_of, row_of
from ctxlab.course.exercise import CLAUDE, Exercise
from ctxlab.course.parameters import for_a_live_run, key_in
from ctxlab.course.support_desk import support_log
from ctxlab.experiments.plan import rounded_up
from ctxlab.views.results import Shown, code, say, table

__all__ = ["key_in", "published", "support_log"]


class Agent:
    """A log that is read once, so that a control can replay it quickly."""

    def __init__(self, logs: Logs) -> None:
        self._replay, self._skipped = replay_of(logs)
        if self._replay.not_traced:
            raise ValueError(
                f"{self._replay.not_traced} This lesson needs a long session with its text. "
                "Lesson 09 explains the bill of any log."
            )
        self.peak: int = row_of(self._replay, Policy(), 0)["peak_context"]
        self.caches = any(step.usage.cached for thread in self._replay.threads for step in thread.requests)

    def sizes(self, trigger: int | None) -> tuple[int, int, int]:
        """A trigger, by default half the longest prompt, with a `clear_at_least` and a summary's size."""
        trigger = trigger or _rounded(self.peak / 2, 1)
        check_counts(trigger=trigger)
        summary = Compact.summary_tokens if trigger >= MIN_COMPACTION_TRIGGER else trigger // 10
        return trigger, _rounded(trigger / 3, 2) if self.caches else 0, summary

    def what_if(
        self, trigger: int, keep: int, clear_at_least: int, never_clear: tuple[str, ...]
    ) -> tuple[Shown, ...]:
        policy = Policy(clear=ClearToolResults(trigger, keep, clear_at_least, never_clear))
        row = row_of(self._replay, policy, self._skipped)
        before = row["usd"] + row["saved_usd"]
        words = "It takes a value from **{lost_calls:,} of {calls:,} calls** ({source}: {model})."
        if pd.notna(before):
            words += " The bill is **{usd:$}**, against {before:$} now. Fetching again adds {refetch_usd:$}."
            if saves_too_little(row):
                words += " **Clearing like this does not pay.** Use it only if you need the room."
        if any(thread.claude_code for thread in self._replay.threads):
            words += " The code is for your own API calls. For Claude Code's settings, run `ctxlab audit`."
        return say(words, before=before, **row), _call_with(policy)


def _rounded(tokens: float, digits: int) -> int:
    return max(int(float(f"{tokens:.{digits}g}")), 1)


def _call_with(policy: Policy) -> Shown:
    given = policy.parameters().items()
    lines = [f"    {name}={json.dumps(value, ensure_ascii=False)}," for name, value in given]
    return code("\n".join(["reply = client.beta.messages.create(", "    **request,", *lines, ")"]))


def compaction_to_paste(compact: Compact) -> tuple[Shown, ...]:
    """The call with its drafted instructions, or those alone if the API would refuse so low a trigger."""
    if not compact.instructions:
        return (say("Compaction loses no call in this log, so there is nothing to add."),)
    if compact.trigger < MIN_COMPACTION_TRIGGER:
        words = (
            "The API's lowest trigger is {least:,} tokens. To compact sooner, ask for a summary with this:"
        )
        return say(words, least=MIN_COMPACTION_TRIGGER), code(compact.instructions)
    words = "Add all of `reply.content` to your history, since it holds the summary."
    return _call_with(Policy(compact=compact)), say(words)


def turns_to_ask(lost: Losses) -> list[int] | None:
    """An early turn as the baseline, and those just before the first lost call and the middle one."""
    if lost.calls.empty:
        return None
    before = sorted(max(int(turn) - 1, 1) for turn in lost.calls["turn"])
    return sorted({min(10, before[0]), before[0], before[len(before) // 2]})


def cost_of_asking(
    client: anthropic.Anthropic,
    logs: Logs,
    policies: Mapping[str, Policy],
    model: str,
    turns: list[int] | None,
) -> tuple[Shown, ...]:
    """The plan for a live run, and the parameters that start it. A local model's plan would say only $0."""
    model = model if models.model(model).is_claude else CLAUDE
    plan = probe(client, logs, policies, model=model, turns=turns, plan_only=True)
    words = (
        "These questions are not recorded, and nothing was sent. Asking {model}{when} takes {requests:,} "
        "requests and about {tokens:,} prompt tokens. That costs **up to {usd:$}**, if every reply runs to "
        "its limit. A live run sends the conversations to the model, and records them on this computer. "
        "To start one, set:"
    )
    when = f" at turns {', '.join(map(str, turns))}" if turns else ""
    budget = rounded_up(plan.usd + plan.largest_reservation_usd)
    return (
        say(
            words,
            model=model,
            when=when,
            requests=plan.requests,
            tokens=plan.tokens,
            usd=rounded_up(plan.usd),
        ),
        for_a_live_run(model, budget),
    )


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
    hint="Look at `saved_usd` and `refetch_usd` in that policy's row.",
    working="Take what it costs to fetch the lost results again from what the cap saves.",
    misses=lambda: {_real("cap at 1,000", "saved_usd"): "That is before the agent fetches anything again."},
)
