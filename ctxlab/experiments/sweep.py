"""The sweep runner: seeded trials in, one row a trial out."""

import math
import threading
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anthropic
import pandas as pd
from tqdm.auto import tqdm

from ctxlab.accounting.usage import Usage, passes
from ctxlab.experiments.checks import MOST_CUT_OFF, finishes
from ctxlab.experiments.plan import NOT_SCORABLE, Trial, estimate, plan, source_of, to_buy, unrecorded
from ctxlab.experiments.scoring import as_outcome, text_of, unfinished
from ctxlab.sources import wire
from ctxlab.sources.batch_notes import custom_id
from ctxlab.sources.batches import Batches
from ctxlab.sources.budget import NEVER_ARRIVED
from ctxlab.sources.live import Live, mcp_tokens
from ctxlab.sources.worst_case import charged

__all__ = ["Trial", "plan", "sweep"]

# A wrong key, an empty account, a wrong model or a server that is down would fail every trial alike.
_STOP_THE_SWEEP = (401, 402, 403, 404)
COLUMNS = {"outcome", "reply", "tokens", *Usage._fields, "usd", "error", "source", "model", "message"}


def sweep(
    client: anthropic.Anthropic,
    trials: Iterable[Trial],
    *,
    concurrency: int | None = None,
    batch: bool = False,
    batch_id: str | None = None,
) -> pd.DataFrame:
    """Run the trials, and return a table with one row for each, in their order.

        rows = sweep(ctxlab.connect("live", budget_usd=2), trials)
        accuracy(rows, "prompt")

    The columns are the trial's labels, then `outcome`, `reply`, `tokens` (the prompt's size), the five token
    classes, `usd`, `error`, `source`, `model` and the SDK's `message`.

    A live sweep prints its plan first, and sends only what is not recorded, so it is safe to stop and run
    again. A call that fails has the outcome "error" and the server's words in `error`, and is left out of
    accuracy, as is a reply that was cut off: it says so if those are over 3%.
    A spent budget, a missing recording, a bad key or a server that is down stops the sweep.

    concurrency: 4 for Claude by default, and 1 otherwise, since a local server remembers one prompt.
    batch: go through the Message Batches API, at half price, and wait for the results.
    batch_id: first collect this batch, which was submitted elsewhere or whose confirmation was lost.
    """
    rows = send(client, trials, concurrency=concurrency, batch=batch, batch_id=batch_id)
    if (rows["outcome"] == "truncated").mean() > MOST_CUT_OFF:
        print(finishes(rows, []))
    return rows


def send(
    client: anthropic.Anthropic,
    trials: Iterable[Trial],
    *,
    concurrency: int | None = None,
    batch: bool = False,
    batch_id: str | None = None,
    planned: bool = False,
) -> pd.DataFrame:
    """One round of a larger run, which makes its own checks. If `planned`, its plan has been printed."""
    if isinstance(client, anthropic.AsyncAnthropic):
        raise ValueError("A sweep runs threads of its own. Give it a client from ctxlab.connect().")
    trials = list(trials)
    if not trials:
        raise ValueError("There are no trials to run.")
    if concurrency is not None and concurrency < 1:
        raise ValueError("concurrency must be at least 1.")
    for trial in trials:
        if taken := sorted(trial.labels.keys() & COLUMNS):
            raise ValueError(f"The label {taken[0]!r} is the name of a result column. Choose another.")
    source = source_of(client)
    rows = {}
    if isinstance(source, Live):
        rows = _buy(client, source, trials, concurrency, batch, batch_id, planned)
    return pd.DataFrame([rows.get(index) or _run(client, trial) for index, trial in enumerate(trials)])


def _buy(
    client: anthropic.Anthropic,
    live: Live,
    trials: list[Trial],
    concurrency: int | None,
    batch: bool,
    batch_id: str | None,
    planned: bool,
) -> dict[int, dict[str, Any]]:
    """Record what is missing. Returns rows by position; each other trial can now be replayed."""
    batches, batch = Batches(client, live), batch or bool(batch_id)
    missing = unrecorded(client, trials)
    if batches.resume(to_buy(missing, trials), batch_id):
        missing = unrecorded(client, trials)
    if not (wanted := to_buy(missing, trials)):
        return {}
    if not planned:
        print(estimate(len(trials), [query.body for query, _ in wanted.values()], batch=batch), flush=True)
    if not batch:
        concurrency = concurrency or (4 if "claude" in trials[0].request["model"] else 1)
        return _in_threads(client, {index: trials[index] for index in missing}, concurrency)
    if any(mcp_tokens(trials[index].request) for index in missing):
        raise ValueError(
            "A batch leaves MCP tokens out, so its replies would be useless. Send these directly."
        )
    failures = batches.submit(wanted)
    reasons = {
        index: failures.get(custom_id(query, trials[index].repeat)) for index, query in missing.items()
    }
    return {index: _failed(trials[index], live.name, reason) for index, reason in reasons.items() if reason}


def _in_threads(
    client: anthropic.Anthropic, trials: dict[int, Trial], concurrency: int
) -> dict[int, dict[str, Any]]:
    """One worker takes a whole group in order, so its prefix is written once and read while it is warm."""
    groups: dict[Hashable, list[int]] = {}
    for index, trial in trials.items():
        groups.setdefault((index,) if trial.group is None else (None, trial.group), []).append(index)
    rows: dict[int, dict[str, Any]] = {}
    stop = threading.Event()

    def work(indices: list[int]) -> None:
        for index in indices:
            if stop.is_set():
                return
            try:
                rows[index] = _run(client, trials[index])
            except BaseException:
                stop.set()
                raise
            progress.update()

    # Leaving the pool waits for calls in flight, so even an interrupt keeps what they paid for.
    with (
        tqdm(total=len(trials), unit="request", leave=False) as progress,
        ThreadPoolExecutor(concurrency) as pool,
    ):
        try:
            list(pool.map(work, groups.values()))
        finally:
            stop.set()
    return rows


def _run(client: anthropic.Anthropic, trial: Trial) -> dict[str, Any]:
    try:
        response = trial.send(client)
    except anthropic.APIError as error:
        status = getattr(error, "status_code", None)
        if status in _STOP_THE_SWEEP or isinstance(error.__cause__, NEVER_ARRIVED):
            raise
        return _failed(trial, source_of(client).name, wire.error_message(error.body) or error.message)
    body = wire.json_object(response.http_response.content) or {}
    if not wire.is_answer(wire.MESSAGES, body):
        reason = wire.error_message(body) or f"not a message: {response.http_response.text[:200]}"
        return _failed(trial, source_of(client).name, reason)
    if response.headers[wire.SOURCE_HEADER] == "simulated":  # From a simulator behind a server.
        raise ValueError(NOT_SCORABLE)
    message = response.parse()
    asked = trial.request["model"]
    answered = str(body.get("model") or asked)
    counts = [usage for _, usage in passes(body | {"model": asked})]
    outcome = unfinished(message) or as_outcome(trial.score(message))
    return {
        **trial.labels,
        "outcome": outcome,
        "reply": text_of(message),
        "tokens": counts[-1].prompt,
        **Usage.total(counts)._asdict(),
        "usd": charged(trial.request, body),
        "error": f"stopped with {message.stop_reason}" if outcome == "error" else "",
        "source": response.headers[wire.SOURCE_HEADER],
        # A local server answers to any name, and its results must not be labelled as Claude's.
        "model": asked if asked.removesuffix("-latest") in answered else answered,
        "message": message,
    }


def _failed(trial: Trial, source: str, reason: str) -> dict[str, Any]:
    return {**trial.labels, **failed_row(trial.request["model"], source, reason)}


def failed_row(model: str, source: str, reason: str) -> dict[str, Any]:
    return {
        "outcome": "error",
        "reply": "",
        "tokens": math.nan,
        **Usage()._asdict(),
        "usd": 0.0,
        "error": reason,
        "source": source,
        "model": model,
        "message": None,
    }
