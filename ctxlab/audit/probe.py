"""Accuracy on the user's own conversations, under each policy."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, islice
from typing import Literal, overload

import anthropic
import pandas as pd

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import Policy, check_counts
from ctxlab.audit.blanks import blanks
from ctxlab.audit.conversation import read_conversations
from ctxlab.audit.read import Logs
from ctxlab.audit.readers.lines import Skipped
from ctxlab.audit.replay import rows_under
from ctxlab.audit.text import printable
from ctxlab.audit.threads import Thread
from ctxlab.audit.transcripts import transcript_of
from ctxlab.experiments.case_files import Cases, read_cases
from ctxlab.experiments.judge import scorer
from ctxlab.experiments.plan import Plan
from ctxlab.experiments.questioning import Questioning, holds
from ctxlab.experiments.rebuild import Transcript, Wording

USUAL_TURNS = (10, 30, 50)
_WRITING_TOKENS = {True: 16_000, False: 2_000}  # By whether it is Claude. A small model can go on for ever.
_TRIMMED = (
    "The history was already trimmed or cleared in {:,} of {:,} conversations. It is rebuilt whole, so "
    "Policy() shows the model more than your agent saw, and `session_usd` is too low. To see what your agent "
    "saw, give its own trimming as a policy."
)


@overload
def probe(
    client: anthropic.Anthropic, logs: Logs, policies: Mapping[str, Policy], *, model: str,
    questions: Cases | None = ..., turns: Iterable[int] | None = ..., per_turn: int = ...,
    judge: str | None = ..., plan_only: Literal[False] = ...,
) -> pd.DataFrame: ...  # fmt: skip
@overload
def probe(
    client: anthropic.Anthropic, logs: Logs, policies: Mapping[str, Policy], *, model: str,
    questions: Cases | None = ..., turns: Iterable[int] | None = ..., per_turn: int = ...,
    judge: str | None = ..., plan_only: Literal[True],
) -> Plan: ...  # fmt: skip
def probe(
    client: anthropic.Anthropic,
    logs: Logs,
    policies: Mapping[str, Policy],
    *,
    model: str,
    questions: Cases | None = None,
    turns: Iterable[int] | None = None,
    per_turn: int = 10,
    judge: str | None = None,
    plan_only: bool = False,
) -> pd.DataFrame | Plan:
    """Rebuild logged conversations under each policy, and measure what a model can still answer about them.

        rows = ctxlab.probe(client, "logs/", {"keep": Policy(), "compact": Policy(compact=Compact(100_000))},
                            model="claude-haiku-5-5")
        ctxlab.plot(rows)

    logs: as for the audit, with their text. The conversations are sent to the client's server.
    model: writes each summary and note, and answers. It can call no tool, so it cannot look anything up.
    questions: dicts, or a CSV or JSON file, with `question` and `answer`, and optionally `conversation` and
        `turn` (by default the last). Without them, each question is a call that the agent went on to make,
        with a value blanked that it had taken from its context.
    turns: where to ask. Turn 30 is after the 30th reply and what came back to it. By default, 10, 30 and 50
        for questions made from the log; your own are asked at each of these unless they name a turn.
    per_turn: the most questions to make for one conversation at one turn.
    judge: the model that grades answers in free text. Without one, such answers are refused.
    plan_only: send nothing, and return what a live run would cost. A live run prints that first.

    There is a row for each question and policy, with a sweep's columns and `policy`, `conversation`, `turn`,
    `question`, `answer` and `case`. `failure` says why a reply was not right: the answer was "gone" from
    the context, or there and "missed". `summary` is the latest one written. `session_usd` is what the
    logged session would have cost up to that turn under the policy, on its own `session_model`.
    """
    check_counts(per_turn=per_turn)
    if (
        not isinstance(policies, Mapping)
        or not policies
        or not all(isinstance(p, Policy) for p in policies.values())
    ):
        raise ValueError('policies takes a dict of one or more, such as {"keep": Policy()}.')
    turns = None if turns is None else _checked(turns)
    is_claude, threads, transcripts, trimmed = models.model(model).is_claude, {}, [], set()
    skipped: list[Skipped] = []
    for conversation in read_conversations(logs, skipped):
        threads[conversation.name] = conversation.thread
        transcripts.append(transcript_of(conversation, attachments=is_claude))
        if any(turn.trimmed for turn in conversation.turns):
            trimmed.add(conversation.name)
    if skipped:
        print(_about_skipped(skipped))
    if not transcripts:
        raise ValueError("These logs hold no text, only counts, so there is nothing to ask about.")
    if questions is None:
        asked = _made(transcripts, turns, per_turn)
    else:
        cases = read_cases(questions, ["question", "answer"], may_be_empty=["answer"])
        asked = [each for case in cases for each in _placed(case, transcripts, turns)]
    names = {question["conversation"] for question in asked}
    used = [each for each in transcripts if each.name in names]
    if names & trimmed:
        print(_TRIMMED.format(len(names & trimmed), len(names)))
    wording = Wording(writing_tokens=_WRITING_TOKENS[is_claude])
    run = Questioning(used, asked, policies, model, scorer(asked, judge), wording)
    return run.plan(client) if plan_only else _with_dollars(run.run(client).probes, threads, policies)


def _checked(turns: Iterable[int]) -> list[int]:
    listed = list(turns) if isinstance(turns, Iterable) and not isinstance(turns, str) else [turns]
    for turn in listed:
        check_counts(turns=turn)
    return sorted(set(listed))


def _about_skipped(skipped: Sequence[Skipped]) -> str:
    file, line, why = skipped[0]
    first = printable(f"{file}{f', line {line}' * bool(line)}: {why}")
    return f"Lines or files skipped: {len(skipped):,}, so turns may be missing. The first is {first}"


def _made(transcripts: Sequence[Transcript], turns: list[int] | None, per_turn: int) -> list[Json]:
    if (requests := max(len(each.turns) for each in transcripts) - 1) == 1:
        raise ValueError(
            "These logs hold one request of each conversation, so there is no later call to make a question "
            "from. Log every request, not only the last, or give `questions`."
        )
    # A question needs a later call, so if even the longest conversation is short, it is asked half way.
    halfway = (requests + 1) // 2
    turns = turns or ([halfway] if halfway < USUAL_TURNS[0] else list(USUAL_TURNS))
    asked = [
        {"conversation": each.name, "turn": turn} | question
        for each in transcripts
        for turn in turns
        if turn < len(each.turns)
        for question in islice(blanks(each, turn), per_turn)
    ]
    if not asked:
        raise ValueError(
            f"No tool call after turn {' or '.join(map(str, turns))} takes an id, amount, date or name from "
            "before it, so no question can be made. Choose other `turns`, or give `questions`."
        )
    return asked


def _placed(case: Json, transcripts: Sequence[Transcript], turns: list[int] | None) -> list[Json]:
    """A user's question, with its conversation's full name, at each turn where it is to be asked."""
    transcript = _conversation_of(case, transcripts)
    last, given = len(transcript.turns) - 1, case.get("turn")
    numbers = [str(turn).removesuffix(".0") for turn in ([given] if given is not None else turns or [last])]
    if wrong := [turn for turn in numbers if not (turn.isdecimal() and 1 <= int(turn) <= last)]:
        raise ValueError(f"{case['question']!r}: {transcript.name} has turns 1 to {last}, not {wrong[0]}.")
    return [case | {"conversation": transcript.name, "turn": int(turn)} for turn in numbers]


def _conversation_of(case: Json, transcripts: Sequence[Transcript]) -> Transcript:
    """By its name or its session's. With neither, the only one; or the only one that holds the answer."""
    found = list(transcripts)
    if (name := case.get("conversation")) is not None:
        found = [each for each in found if each.name in (name, f"{name}/main")] or [
            each for each in found if str(each.name).rpartition("/")[0] == str(name)
        ]
    if len(found) > 1 and case["answer"] is not None:
        found = [each for each in found if holds(each.turns, case["answer"])]
    if len(found) != 1:
        names = ", ".join(str(each.name) for each in (found or transcripts)[:10])
        raise ValueError(f"{case['question']!r} needs a `conversation` that names one of: {names}.")
    return found[0]


def _with_dollars(
    rows: pd.DataFrame, threads: Mapping[str, Thread], policies: Mapping[str, Policy]
) -> pd.DataFrame:
    priced = {name for name in rows["conversation"] if threads[name].priced}
    so_far = {
        (name, policy): list(accumulate(row.usd for row in rows_under(threads[name], policies[policy])))
        for name in priced
        for policy in policies
    }
    places = rows[["conversation", "policy", "turn"]].itertuples(index=False, name=None)
    return rows.assign(
        session_usd=pd.Series(
            [so_far[c, p][turn - 1] if c in priced else None for c, p, turn in places], dtype=float
        ),
        session_model=[threads[name].requests[-1].model for name in rows["conversation"]],
    )
