"""Lesson 06: tool output."""

import json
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

from ctxlab.accounting.billing import Caching, Row
from ctxlab.accounting.session import described, run_session, total_usd
from ctxlab.accounting.tokens import sampled_tokens, text_tokens, tool_tokens
from ctxlab.agent import hook
from ctxlab.agent.output_filter import shorten
from ctxlab.agent.result_store import SEARCH_TOOL, ResultStore
from ctxlab.course.exercise import CLAUDE, Exercise
from ctxlab.views import style
from ctxlab.views.results import Shown, code, say, table
from ctxlab.views.text import dollars

PYTEST = f"{shlex.quote(sys.executable)} -m pytest -v --no-header"
MAX_LOG_BYTES = 100_000_000
SAMPLE_CHARACTERS = 100_000

type Sessions = Mapping[str, Sequence[Row]]  # The same session by policy: raw, capped or filtered.

TO_PASTE = {
    "your own": (
        "from ctxlab.agent.output_filter import shorten\n\n"
        "# `done` is subprocess.run(command, stdout=PIPE, stderr=STDOUT, text=True)\n"
        'tool_result = f"{shorten(done.stdout)}\\nExit status {done.returncode}"'
    ),
    "Claude Code": "ctxlab hook --settings  # Merge what it prints into .claude/settings.local.json",
}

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


def without_paths(answer: Mapping[str, object]) -> Shown:
    """The hook's JSON, less the folders that differ from one machine to the next."""
    text = json.dumps(answer, indent=2)
    return code(text.replace(json.dumps(hook.FILTER)[1:-1], "python -I -S output_filter.py"))


def sizes(outputs: Mapping[str, str], model: str) -> pd.DataFrame:
    """Lines and tokens of each text."""
    rows = {
        name: (len(text.splitlines()), sampled_tokens(text, model, SAMPLE_CHARACTERS))
        for name, text in outputs.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index", columns=["lines", "tokens"])


def sizes_of_file(path: str | Path, model: str) -> pd.DataFrame:
    """`sizes` of a saved log, raw and filtered."""
    path = Path(path).expanduser()
    if path.stat().st_size > MAX_LOG_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_LOG_BYTES // 1_000_000} MB.")
    log = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in log[:10]:
        raise ValueError(f"{path} is not UTF-8 text.")
    return sizes({"raw": log, "filtered": shorten(log)}, model)


def outcomes(runs: Mapping[tuple[str, str], tuple[str, int]]) -> pd.DataFrame:
    """The status and last line of each (filter, suite)."""
    rows = [(*key, status, output.strip().rpartition("\n")[2]) for key, (output, status) in runs.items()]
    return pd.DataFrame(rows, columns=["filter", "suite", "exit status", "last line"]).set_index("filter")


def service_log(lines: int, seed: int) -> tuple[str, list[str]]:
    """A log of routine lines with the needles planted among them, and those planted lines in order."""
    rng, lines = random.Random(seed), max(lines, len(NEEDLES))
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
        whole = text_tokens(log, model)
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
                    rows.append((kind, needle, line in text, text_tokens(text, model), whole))
    return pd.DataFrame(rows, columns=["search by", "needle", "found", "tokens", "whole"])


def search_summary(searches: pd.DataFrame, model: str) -> pd.DataFrame:
    """By kind of query. The saving against the whole log allows for the search tool's definition."""
    summary = searches.groupby("search by", sort=False).agg(
        searches=("found", "size"), found=("found", "sum"), tokens=("tokens", "mean")
    )
    sent = summary["tokens"] + tool_tokens(SEARCH_TOOL, model)
    return summary.assign(saved=1 - sent / searches["whole"].mean())


def bills(sessions: Sessions) -> pd.DataFrame:
    """Each session's tokens and dollars."""
    rows = {
        name: (
            sum(row.usage.prompt for row in rows),
            max((row.context for row in rows), default=0),
            total_usd(rows),
        )
        for name, rows in sessions.items()
    }
    return pd.DataFrame.from_dict(
        rows, orient="index", columns=["input tokens", "largest request", "dollars"]
    )


def saving(sessions: Sessions, against: str) -> float:
    return total_usd(sessions[against]) - total_usd(sessions["filtered"])


def overflows(sessions: Sessions) -> list[Shown]:
    """A warning for each session that the API would not have let finish."""
    template = "**From step {step} the {name} session no longer fits the window**, so it could not finish."
    steps = {name: next((row.turn for row in rows if not row.fits), None) for name, rows in sessions.items()}
    return [say(template, step=step, name=name) for name, step in steps.items() if step]


def advice(sessions: Sessions, agent: str) -> tuple[Shown, ...]:
    """What a filter is worth to this agent, the bills behind that, and how to add one."""
    today = "capped" if agent == "Claude Code" else "raw"
    usd, saved = total_usd(sessions[today]), saving(sessions, today)
    template = "With {today} logs this session costs **{usd:$}** on {model} (simulated). "
    if saved > 0:
        template += "A filter brings that to {filtered:$}, **saving {saved:$}**, or {share:.0%}."
    else:
        template += "**A filter saves nothing here.**"
    model, share = sessions[today][0].model, saved / usd if usd else 0
    sentence = say(
        template, today=today, usd=usd, model=model, filtered=usd - saved, saved=saved, share=share
    )
    paste = [code(TO_PASTE[agent])] if saved > 0 else []
    return sentence, *overflows(sessions), table(bills(sessions), {"dollars": "$"}), *paste


_LOOKS = {"raw": 0, "filtered": 1, "capped": 2}


def session_figure(sessions: Sessions, note: str) -> Figure:
    """Each request's prompt, and the bill so far, for the raw, capped and filtered sessions."""
    made, (left, right) = style.figure(2, size=(8.5, 3.6))
    for name, rows in sessions.items():
        look = style.line_style(_LOOKS[name]) | {"marker": ""}
        steps, bill = [row.turn for row in rows], list(accumulate(row.usd for row in rows))
        left.step(steps, [row.context for row in rows], where="post", **look)
        right.plot(steps, bill, label=name, **look)
    left.set(xlabel="step", ylabel="tokens in the request", ylim=(0, None))
    right.set(xlabel="step", ylabel="dollars so far", ylim=(0, None))
    left.locator_params(nbins=4)
    right.locator_params(nbins=4)
    style.in_tokens(left.yaxis)
    style.in_dollars(right.yaxis)
    style.name_lines(right)
    raw, filtered = total_usd(sessions["raw"]), total_usd(sessions["filtered"])
    title = f"Every later request pays for a log again: {dollars(raw)} raw, {dollars(filtered)} filtered"
    return style.finish(made, title, f"Simulated: {sessions['raw'][0].model}, {note}, replies included")


def _cost_of_one_log(ttl: Caching, gap: float = 30) -> float:
    def bill(size: int) -> float:
        turns = described(40, CLAUDE, result={10: size}, gap=gap)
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
    working="The cache expires, so all 30 later requests write the 30,000 tokens, at $2.50 a million.",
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
