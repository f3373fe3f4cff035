"""An experiment: every case under every arm, with one score."""

import dataclasses
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping
from datetime import date
from inspect import isgeneratorfunction, signature
from itertools import count
from numbers import Number
from typing import Any, Literal, TypeGuard, overload

import anthropic
import pandas as pd
from anthropic.types import Message

from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import check_counts
from ctxlab.accounting.usage import Usage
from ctxlab.experiments.checks import report
from ctxlab.experiments.judge import Scorer
from ctxlab.experiments.plan import Plan, Trial, estimate, plan, source_of, to_buy, unrecorded
from ctxlab.experiments.rounds import Steps, in_rounds
from ctxlab.experiments.scoring import SCORED, as_outcome, text_of, unfinished
from ctxlab.experiments.sweep import COLUMNS, send
from ctxlab.sources.client import live_destination
from ctxlab.sources.live import Live

type Arm = Callable[[Any], Json | Generator[Json, Any, object]]
type Score = Callable[[Any, Any], object]

_ADDED_UP = (*Usage._fields, "usd")
_RESULT_COLUMNS = {*COLUMNS, "case", "arm", "repeat", "replies", "judge_usd", "verdict"}


@overload
def evaluate(
    client: anthropic.Anthropic, cases: Any, arms: Mapping[Any, Arm], score: Score, *,
    repeats: int = ..., easiest: str | None = ..., concurrency: int | None = ..., batch: bool = ...,
    plan_only: Literal[False] = ...,
) -> pd.DataFrame: ...  # fmt: skip
@overload
def evaluate(
    client: anthropic.Anthropic, cases: Any, arms: Mapping[Any, Arm], score: Score, *,
    repeats: int = ..., easiest: str | None = ..., concurrency: int | None = ..., batch: bool = ...,
    plan_only: Literal[True],
) -> Plan: ...  # fmt: skip
def evaluate(
    client: anthropic.Anthropic,
    cases: Any,
    arms: Mapping[Any, Arm],
    score: Score,
    *,
    repeats: int = 1,
    easiest: str | None = None,
    concurrency: int | None = None,
    batch: bool = False,
    plan_only: bool = False,
) -> pd.DataFrame | Plan:
    """Run every case under every arm, score the replies, and return a table with one row for each.

        rows = ctxlab.evaluate(client, cases, {"old": ask_old, "new": ask_new}, score)
        ctxlab.compare(rows)

    cases: dicts, dataclasses, or a DataFrame, whose rows are passed on as dicts.
    arms: for each name, a function from a case to the arguments of `messages.create`. For several steps,
        write a generator: `reply = yield request`. A step that fails, is refused or is cut off ends it.
    score: given the case and the last reply, it returns True, False or an outcome such as "abstained".
        It may be a generator too, to ask a model for its verdict. `judge.scorer` makes one for questions.

    The columns are `case` (its position), `arm`, the case's own texts and numbers, and those of `sweep`.
    `usd` and the token classes cover every step, `tokens` is the last prompt's size, and `replies` lists
    each step's message. A field with a column's name, such as `input`, becomes `case_input`. A score that
    asks a model adds its reply as `verdict` and its cost as `judge_usd`.

    A live run prints its plan first, and sends only what is not recorded. Requests that share a cached
    prefix go in order. Every run ends by printing two checks and a few failed replies.

    repeats: how often to ask each. More than one adds the column `repeat`.
    easiest: the rows that the model must do well on, as for `DataFrame.query`. By default, the best arm's.
    concurrency, batch: as for `sweep`.
    plan_only: send nothing, and return what a live run would cost, as `plan` does, with a judge's calls.
    """
    cases = _listed(cases)
    check_counts(repeats=repeats)
    if not isinstance(arms, Mapping) or not arms or not all(map(callable, arms.values())):
        raise ValueError("arms takes a dict of one or more functions, each from a case to a request.")
    try:
        signature(score).bind("case", "reply")
    except TypeError:
        raise ValueError(f"score takes a function of a case and a reply, not {score!r}.") from None
    # Arm by arm, since a local server keeps only its last prompt, and an arm's requests begin alike.
    order = [(case, name, repeat) for name in arms for case in range(len(cases)) for repeat in range(repeats)]
    labels = [
        {"case": case, "arm": name} | ({"repeat": repeat} if repeats > 1 else {}) | plain_fields(cases[case])
        for case, name, repeat in order
    ]
    if easiest:
        _check_query(easiest, pd.DataFrame(labels))
    asked = [cases[case] for case, _, _ in order]
    if plan_only:
        return _plan_first_steps(client, asked, [(name, arms[name], n) for _, name, n in order], score, batch)
    rounds = count()

    def send_round(trials: list[Trial]) -> pd.DataFrame:
        is_first_of_judged = not next(rounds) and _has_judge(score) and isinstance(source_of(client), Live)
        if is_first_of_judged and (whole := _plan(client, asked, trials, score, batch)).requests:
            print(f"With the judge's calls: {whole}", flush=True)
        return send(client, trials, concurrency=concurrency, batch=batch, planned=is_first_of_judged)

    runs = (run_case(cases[case], name, arms[name], score, repeat) for case, name, repeat in order)
    results = in_rounds(runs, send_round)
    rows = pd.DataFrame([own | result for own, result in zip(labels, results, strict=True)])
    rows = rows.sort_values("case", kind="stable", ignore_index=True)
    print(report(rows, ["arm"], easiest))
    return rows


def _listed(cases: Any) -> list[Any]:
    if isinstance(cases, pd.DataFrame):
        cases = cases.astype(object).where(cases.notna(), None).to_dict("records")
    if isinstance(cases, str | Mapping) or not isinstance(cases, Iterable):
        raise ValueError(
            f"cases takes a list of dicts or dataclasses, or a DataFrame, not a {type(cases).__name__}."
        )
    if not (listed := list(cases)):
        raise ValueError("There are no cases to run.")
    return listed


def plain_fields(case: Any) -> Json:
    """Those of a case's fields that fit in a table."""
    if dataclasses.is_dataclass(case):
        case = {field.name: getattr(case, field.name) for field in dataclasses.fields(case)}
    elif not isinstance(case, Mapping):
        case = case._asdict() if hasattr(case, "_asdict") else {"value": case}
    return {
        f"case_{name}" if name in _RESULT_COLUMNS else name: value
        for name, value in case.items()
        if isinstance(value, str | Number | date | None)
    }


def _check_query(easiest: str, labels: pd.DataFrame) -> None:
    try:
        found = labels.query(easiest)
    except (NameError, SyntaxError, TypeError, KeyError) as error:
        raise ValueError(
            f"easiest={easiest!r} is not a query on {', '.join(map(str, labels))}: {error}"
        ) from None
    if found.empty:
        raise ValueError(f"No trial matches easiest={easiest!r}.")


def run_case(case: Any, name: Hashable, arm: Arm, score: Score, repeat: int) -> Steps[Json]:
    steps, _ = yield from _follow(_requests(arm(case)), f"The arm {name!r}", repeat)
    if not steps:
        raise ValueError(f"The arm {name!r} made no request for {case!r}.")
    row = steps[-1] | {column: sum(step[column] for step in steps) for column in _ADDED_UP}
    row["replies"] = [step["message"] for step in steps]
    if row["outcome"] not in SCORED:
        return row
    outcome = score(case, row["message"])
    if isinstance(outcome, Generator):
        asked, outcome = yield from _follow(outcome, "The score", repeat)
        if asked:
            last = asked[-1]
            row |= {"verdict": last["reply"], "judge_usd": sum(step["usd"] for step in asked)}
            if last["outcome"] not in SCORED or outcome == "error":
                cause = "it cannot be read" if last["outcome"] in SCORED else last["error"] or last["outcome"]
                return row | {"outcome": "error", "error": f"no verdict: {cause}"}
    return row | {"outcome": as_outcome(outcome)}


def _requests(made: Any) -> Generator[Json, Any, object]:
    return made if isinstance(made, Generator) else (request for request in [made])


def _follow(
    requests: Generator[Json, Any, object], who: str, repeat: int
) -> Steps[tuple[list[Json], object]]:
    """The row of each request that a generator makes, and what it returns."""
    steps: list[Json] = []
    while not steps or _can_go_on(steps[-1]):
        try:
            request = requests.send(steps[-1]["message"] if steps else None)
        except StopIteration as end:
            return steps, end.value
        steps.append((yield _trial(request, who, repeat)))
    return steps, None


def _can_go_on(step: Json) -> bool:
    paused = getattr(step["message"], "stop_reason", None) in ("pause_turn", "compaction")
    return paused or step["outcome"] in SCORED


def _trial(request: object, who: str, repeat: int) -> Trial:
    if not isinstance(request, Mapping):
        raise ValueError(f"{who} must give a dict of the arguments of messages.create, not {request!r:.80}.")
    return Trial(dict(request), lambda _: True, repeat=repeat)


def _plan_first_steps(
    client: anthropic.Anthropic,
    cases: list[Any],
    runs: list[tuple[Hashable, Arm, int]],
    score: Score,
    batch: bool,
) -> Plan:
    """A user's arm or score may run tools, so it is never sent a made-up reply."""
    trials, goes_on = [], isgeneratorfunction(score)
    for case, (name, arm, repeat) in zip(cases, runs, strict=True):
        made = arm(case)
        goes_on |= isinstance(made, Generator)
        trials.append(_trial(next(_requests(made), None), f"The arm {name!r}", repeat))
    return dataclasses.replace(_plan(client, cases, trials, score, batch), first_steps_only=goes_on)


def _has_judge(score: Score) -> TypeGuard[Scorer]:
    return isinstance(score, Scorer) and score.judge is not None


def _plan(
    client: anthropic.Anthropic, cases: list[Any], trials: list[Trial], score: Score, batch: bool
) -> Plan:
    """Of each trial and of the judge's call about it, where a reply not yet recorded fills max_tokens."""
    if not _has_judge(score):
        return plan(client, trials, batch=batch)
    source, destination = source_of(client), live_destination(client)
    known, guessed = list(trials), []
    for case, trial in zip(cases, trials, strict=True):
        call = source.find(trial.query(client), trial.repeat, destination)
        if call is None or call.response.get("stop_reason") == "tool_use":
            guessed.append(score.request(case, "the " * trial.request["max_tokens"]))
        elif not unfinished(reply := Message.construct(**call.response)) and (
            request := score.request(case, text_of(reply))
        ):
            known.append(_trial(request, "The score", trial.repeat))
    bodies = [query.body for query, _ in to_buy(unrecorded(client, known), known).values()]
    return estimate(len(trials), [*bodies, *filter(None, guessed)], batch=batch)
