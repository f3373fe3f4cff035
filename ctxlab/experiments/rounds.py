"""Runs of several steps, in which each request depends on the reply before it."""

import json
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import pandas as pd

from ctxlab.experiments.plan import Trial

# Hands out one trial at a time, and is sent the row that a sweep made of it.
type Steps[T] = Generator[Trial, dict[str, Any], T]


def in_rounds[T](runs: Iterable[Steps[T]], send: Callable[[list[Trial]], pd.DataFrame]) -> list[T]:
    """What each run returns. `send` is given the next trial of every run at once, as a sweep would be."""
    waiting: dict[Steps[T], Any] = dict.fromkeys(runs)
    results = dict(waiting)
    while True:
        trials = {}
        for run, row in waiting.items():
            try:
                trials[run] = run.send(row)
            except StopIteration as end:
                results[run] = end.value
        if not trials:
            return list(results.values())
        waiting = dict(zip(trials, send(grouped(list(trials.values()))).to_dict("records"), strict=True))


def grouped(trials: Sequence[Trial]) -> list[Trial]:
    """Put each trial in the group of the longest cached prefix that it shares with another."""
    prefixes = [_cached_prefixes(trial.request) for trial in trials]
    uses = Counter(prefix for own in prefixes for prefix in own)
    return [
        replace(trial, group=next((prefix for prefix in reversed(own) if uses[prefix] > 1), trial.group))
        for trial, own in zip(trials, prefixes, strict=True)
    ]


def _cached_prefixes(request: dict[str, Any]) -> list[Hashable]:
    """A fingerprint of the request up to each of its cache breakpoints."""
    in_order = [request.get(part) for part in ("model", "tools", "system", "messages")]
    stretches = json.dumps(in_order, default=str).split('"cache_control":')[:-1]
    return list(accumulate(map(hash, stretches), lambda before, stretch: hash((before, stretch))))
