"""Sweeps in which each request depends on the reply before it."""

from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any

import anthropic

from ctxlab.experiments.sweep import Trial, sweep

# Hands out one trial at a time, and is sent the row that the sweep made of it.
type Steps[T] = Generator[Trial, dict[str, Any], T]


def in_rounds(client: anthropic.Anthropic, runs: Iterable[Steps[None]]) -> None:
    """Take every run to its end. Each sweep holds the next trial of each, so a round has one plan."""
    rows: dict[Steps[None], Any] = dict.fromkeys(runs)
    while True:
        trials = {}
        for run, row in rows.items():
            with suppress(StopIteration):
                trials[run] = run.send(row)
        if not trials:
            return
        rows = dict(zip(trials, sweep(client, trials.values()).to_dict("records"), strict=True))
