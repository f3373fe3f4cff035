"""Lesson 06: tool output."""

import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ctxlab.accounting.session import Caching, Row, described, run_session, total_usd
from ctxlab.accounting.tokens import text_tokens
from ctxlab.agent.result_store import ResultStore
from ctxlab.course.exercise import Exercise
from ctxlab.views import style

PYTEST = f"{shlex.quote(sys.executable)} -m pytest -v --no-header"

# Model-written: a line to plant, a query in the line's own words, and one that avoids them.
NEEDLES = (
    ("card declined by the issuing bank", "declined card", "why was the purchase rejected"),
    ("certificate expired during the TLS handshake", "expired certificate", "SSL problem"),
    ("deadlock detected, transaction rolled back", "deadlocks", "database writers blocking each other"),
    ("no space left on device", "no space left", "disk full"),
    ("worker killed: out of memory", "out of memory", "OOM or RAM exhaustion"),
    ("upstream timed out after 30 seconds", "upstream timed out", "slow backend timeout"),
    ("rate limit exceeded, backing off", "rate limits", "throttled for too many calls"),
    ("signature mismatch on webhook", "webhook signature", "callback failed verification"),
    ("could not resolve host name", "resolve host", "DNS failure"),
    ("permission denied reading the bucket", "permission denied", "storage access forbidden"),
)
ROUTINE = ("card charged", "transaction committed", "worker started", "webhook delivered", "upstream replied")


def run_suite(source: str, command: str) -> tuple[str, int]:
    """Run a shell command beside `source`, saved as test_shop.py. Returns its output and exit status.

    Durations and temporary paths are replaced, so that the output is the same every time.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_shop.py").write_text(source, encoding="utf-8")
        Path(folder, "pytest.ini").touch()
        done = subprocess.run(
            ["bash", "-c", command],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "TMPDIR": folder, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    output = re.sub(r"Full log: .*", "Full log: $TMPDIR/ctxlab-test-XXXX.log", done.stdout)
    return re.sub(r"=+ (.*) in \d+\.\d+s.* =+", r"===== \1 =====", output), done.returncode


def service_log(lines: int, seed: int) -> tuple[str, list[str]]:
    """A log of routine lines with the needles planted among them, and those planted lines in order."""
    rng = random.Random(seed)
    messages = rng.choices(ROUTINE, k=lines)
    places = rng.sample(range(lines), len(NEEDLES))
    for place, (needle, _, _) in zip(places, NEEDLES, strict=True):
        messages[place] = needle
    orders = rng.sample(range(100_000, 1_000_000), lines)
    log = [f"ORD-{order} {message}" for order, message in zip(orders, messages, strict=True)]
    return "\n".join(log), [log[place] for place in places]


def search_trials(model: str, lines: int = 2_000, logs: int = 3) -> pd.DataFrame:
    """One row a search: whether the needed line came back, and the tokens of the preview and the hits."""
    rows = []
    for seed in range(logs):
        log, planted = service_log(lines, seed)
        with ResultStore() as store:
            preview = store.add(log)
            for line, (needle, own_words, other_words) in zip(planted, NEEDLES, strict=True):
                queries = {
                    "its order id": line.split()[0],
                    "its own words": own_words,
                    "other words": other_words,
                }
                seen = {kind: f"{preview}\n{store.search(1, query)}" for kind, query in queries.items()}
                for kind, text in {"no search": preview, **seen}.items():
                    rows.append((kind, needle, line in text, text_tokens(text, model)))
    return pd.DataFrame(rows, columns=["search by", "needle", "found", "tokens"])


_LOOKS = {"raw": 0, "filtered": 1, "capped": 2}


def session_figure(sessions: Mapping[str, Sequence[Row]], note: str) -> Figure:
    """Each request's prompt, and the bill so far, for the raw, capped and filtered sessions."""
    made, (left, right) = style.figure(2, size=(8.5, 3.6))
    ends = {}
    for name, rows in sessions.items():
        look = style.line_style(_LOOKS[name]) | {"marker": ""}
        steps, bill = [row.turn for row in rows], list(accumulate(row.usd for row in rows))
        left.step(steps, [row.context for row in rows], where="post", **look)
        right.plot(steps, bill, **look)
        ends[name] = (steps[-1], bill[-1], look["color"])
    left.set(xlabel="step", ylabel="tokens in the request", ylim=(0, None))
    right.set(xlabel="step", ylabel="dollars so far", ylim=(0, None))
    left.locator_params(nbins=4)
    right.locator_params(nbins=4)
    style.in_tokens(left.yaxis)
    style.in_dollars(right.yaxis)
    style.label_lines(right, ends)
    raw, filtered = total_usd(sessions["raw"]), total_usd(sessions["filtered"])
    title = f"Every later request pays for a log again: ${raw:,.3f} raw, ${filtered:,.3f} filtered"
    return style.finish(made, title, f"Simulated: {sessions['raw'][0].model}, {note}")


def _cost_of_one_log(ttl: Caching, gap: float = 30) -> float:
    def bill(size: int) -> float:
        turns = described(40, "claude-sonnet-5-6", result={10: size}, gap=gap, resend_output=False)
        return total_usd(run_session(turns, ttl=ttl))

    return bill(30_000) - bill(0)


early_log = Exercise(
    expected=lambda: (40 - 5) * 30_000,
    hint="Count the requests that come after step 5. Each of them carries the log.",
    working="Requests 6 to 40 each carry it: 35 × 30,000 tokens.",
    misses=lambda: {
        30_000: "That is one reading. The log stays in the history, and every later request sends it.",
        36 * 30_000: "Request 5 asked for the test run, so it cannot hold the result.",
        40 * 30_000: "The first five requests were sent before the log existed.",
    },
)

cold_cache = Exercise(
    expected=lambda: _cost_of_one_log("5m", gap=360),
    hint="Price the session with the log and without it, using gap=360, and subtract.",
    working="The cache expires between steps, so all 30 later requests write the log, at 1.25× input.",
    misses=lambda: {
        _cost_of_one_log("5m"): "That is a warm cache. Six minutes is longer than an entry lives.",
        _cost_of_one_log(None): "That is with caching off. A miss with caching on pays the write price.",
    },
)

pipefail = Exercise(
    expected=lambda: 1,
    hint="With pipefail, a pipeline returns its last non-zero status. What does grep return here?",
    working="grep exits with 1 when nothing matches, so pipefail alone turns a passing suite red.",
    misses=lambda: {0: "pytest and head both return 0, but there is a third command in the pipeline."},
)
