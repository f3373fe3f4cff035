"""The audit on published logs. Run this file as a script to write the shipped profiles again."""

import csv
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median

import msgspec
import pytest

from benchmarks.compactions import back_test
from ctxlab.audit import compactions, explain, periods
from ctxlab.audit.compactions import Calibration, Restart
from ctxlab.audit.exchange import CHARS_PER_TOKEN
from ctxlab.audit.findings import WINDOW_VARIABLE
from ctxlab.audit.read import read_bill, read_threads
from ctxlab.audit.replay import Replay
from ctxlab.audit.report import audit, bill_report
from ctxlab.audit.text import as_text
from ctxlab.audit.threads import PROFILES, Profile, load_profile

# The error of the cache rules alone on each input bill, as docs/audit.md gives it.
RULES_ONLY_ERROR = {
    "long-session-1h-cache": 0.009,
    "tool-search-cache-miss": -0.143,
    "compaction-with-subagents": 0.030,
    "streaming-partials": -0.012,
    "model-switch-broken-line": 0.200,
    "inline-sidechains": 0.079,
}
DOCS = (Path(__file__).parents[1] / "docs" / "audit.md").read_text(encoding="utf-8")
CREDITS = {
    "long-session-1h-cache": "Computed from a log published by Entire Inc. (github.com/entireio/git-sync, "
    "commit 8e24a4e9214e, MIT licence).",
}
COMPACTIONS_CREDIT = (
    "Source: the published Claude Code logs of entireio/cli, FSM1/cipher-box, marot/spotter and "
    "JanDeDobbeleer/oh-my-posh (MIT) and PackmindHub/context-evaluator (Apache-2.0), on GitHub."
)


@cache
def audited(folder):
    bill = read_bill(folder)
    return bill, bill_report(bill), read_threads(bill)


@pytest.fixture(params=RULES_ONLY_ERROR)
def case(request, shared):
    expected = json.loads((shared / "transcripts" / "expected.json").read_text())["cases"][request.param]
    return request.param, expected, *audited(shared / "transcripts" / request.param)[1:]


def test_totals_are_exact(case):
    _, expected, report, _ = case
    assert report["total"].items() >= expected["total"].items()
    assert report["by_model"].keys() == expected["per_model"].keys()
    for model, counts in expected["per_model"].items():
        assert report["by_model"][model].items() >= counts.items()
    assert report["total"]["usd"] == pytest.approx(expected["usd_at_assumed_prices"], abs=1e-6)
    assert report["total"]["output_is_lower_bound"] == expected["output_is_lower_bound"]
    assert len(report["skipped"]) == expected["counts"].get("lines_holding_two_records", 0)


def test_threads_and_misses_are_those_observed(case):
    _, expected, report, (main, *others) = case
    assert len(main.requests) == expected["main"]["requests"]
    assert sum(len(thread.requests) for thread in others) == expected["sidechain"]["requests"]
    assert sum(request.compacted for request in main.requests) == len(expected["compactions"])
    found = {miss["request"]: miss["logged_reason"] for miss in explain.cache_misses(main)}
    drops = {drop["main_request"]: drop["logged_reason"] for drop in expected["cache_read_drops"]}
    assert found.items() <= drops.items()
    for number in drops.keys() - found.keys():  # Only those that lost next to nothing are left out.
        before, usage = (request.usage for request in main.requests[number - 2 : number])
        assert min(before.prompt - before.input, usage.prompt) - usage.cache_read <= explain.SMALLEST_MISS
    for thread in (main, *others):
        parts = explain.context_by_request(thread)
        assert [sum(row.values()) for row in parts] == [request.usage.prompt for request in thread.requests]
        assert not any("unknown tool results" in row for row in parts)
    assert sum(explain.pooled([main, *others])["usd_by_class"].values()) == pytest.approx(
        report["total"]["usd"]
    )


def test_the_unchanged_replay_returns_the_bill_and_the_rules_alone_do_not(case):
    name, _, _, threads = case
    check = Replay(threads).check()
    assert abs(check["unchanged_error"]) < 0.001
    assert check["rules_only_error"] == pytest.approx(RULES_ONLY_ERROR[name], abs=0.0005)


def test_claude_code_is_advised_only_what_it_can_set(shared):
    replay = audit(shared / "transcripts" / "compaction-with-subagents")["replay"]
    windows = [int(option["settings"].get("env", {}).get(WINDOW_VARIABLE, 0)) for option in replay["options"]]
    assert min(filter(None, windows)) >= 100_000
    assert all(option["settings"] and not option["parameters"] for option in replay["options"])
    assert replay["recommended"]["saved_usd_range"][0] > 0
    assert replay["compactions"] == 1
    assert replay["calibration"]["compactions"] == compactions.published().compactions


def test_a_team_s_gzipped_logs(shared):
    bill, report, threads = audited(shared / "fleet")
    total = report["total"]
    written = total["cache_write_5m"] + total["cache_write_1h"]
    counts = [total["requests"], total["input"], written, total["cache_read"], total["output"]]
    assert counts == [17_445, 431_893, 66_498_258, 1_713_602_811, 3_192_540]
    assert (len(report["by_day"]), set(report["by_project"])) == (64, {"cli", "entire-graph", "skills"})
    assert report["period"] == {"from": "2026-01-05", "to": "2026-07-23"}
    for groups in (report["by_day"], report["by_project"]):
        assert sum(row["usd"] for row in groups.values()) == pytest.approx(total["usd"])
    change = periods.change(bill.exchanges, threads)
    assert change["before"]["usd"] + change["after"]["usd"] == pytest.approx(total["usd"])
    assert sum(change["usd_by_cause"].values()) == pytest.approx(change["usd"])


def test_a_conversation_that_was_resumed_three_times_is_advised_as_from_its_one_file(shared):
    folder = shared / "second-set" / "fleet" / "oh-my-posh"
    files = [next(folder.glob(f"{name}*")) for name in ("94fab1a1", "493c22a8", "e0a6db83", "dcce4143")]
    replay = audit(files)["replay"]
    assert replay == audit(files[0])["replay"]
    assert replay["by_trigger"]["150000"]["saved_usd"] > 50
    assert "no tool calls with their text" in replay["losses"]["not_traced_because"]


def test_a_fleet_with_resumed_sessions_and_a_new_project(shared):
    report = audit(shared / "second-set" / "fleet")
    assert all(
        int(size) - 40_000 < o["peak_context"] < int(size)
        for size, o in report["replay"]["by_trigger"].items()
    )
    words = " ".join(as_text(report).split())
    assert "oh-my-posh is new, and added $615.52; git-sync fell by $549.10." in words
    assert "The largest part of the change" not in words and "_changed" not in words


def test_a_switch_to_a_more_expensive_model_is_named_as_the_cause(shared):
    words = as_text(audit(shared / "second-set" / "transcripts" / "opus-to-haiku-compaction"))
    assert "mostly from the switch to claude-opus-4-6, at 5.0 times the price" in words


def test_the_back_test_is_as_the_docs_give_it(shared):
    found = back_test(audited(shared / "fleet")[2])
    for name in ("calibrated", "summary_alone"):
        assert f"| {found[name]['median_error']:.1%} | {found[name]['bias']:+.1%} |".replace("-", "−") in DOCS
    assert abs(found["calibrated"]["bias"]) < 0.05
    assert f"{found['within_range']} of the {found['compactions']}" in DOCS


def test_the_calibration_is_as_the_docs_give_it():
    published = compactions.published()
    for measure, written in {"tokens": ",", "reread": ",", "prefix_cached": ".0%"}.items():
        assert " | ".join(format(getattr(case, measure), written) for case in published.cases) in DOCS
    assert f"from {published.compactions} compactions" in DOCS and f"about {published.headroom:,}" in DOCS


def profile_of(folder):
    def bare(request):
        return msgspec.structs.replace(
            request,
            added=tuple(msgspec.structs.replace(block, file=0) for block in request.added),
        )

    threads = (
        replace(each, requests=tuple(map(bare, each.requests)), called=None) for each in audited(folder)[2]
    )
    return Profile(CREDITS[folder.name], tuple(threads))


def calibration_of(table):
    with table.open(encoding="utf-8") as file:
        rows = [{k: int(v) if v.isdecimal() else v for k, v in row.items()} for row in csv.DictReader(file)]
    # A first prompt of over 60,000 tokens holds history as well as the fixed prefix.
    kept = [row for row in rows if row["first_prompt_tokens"] <= 60_000]
    restarts = [
        Restart(
            row["prompt_tokens_after"] - row["first_prompt_tokens"],
            0,
            min(row["cache_read_after"] / row["first_prompt_tokens"], 1),
            row["summary_chars"] / CHARS_PER_TOKEN,
        )
        for row in kept
    ]
    pairs = [(row["reread_chars_after"], row["reread_chars_before"]) for row in kept]
    rereads = [(after - before) / CHARS_PER_TOKEN for after, before in pairs if "" not in (after, before)]
    headroom = 200_000 - median(row["logged_pre_tokens"] for row in rows if row["trigger"] == "auto")
    return Calibration(
        COMPACTIONS_CREDIT, len(kept), compactions.cases(restarts, rereads), round(headroom, -3)
    )


@pytest.mark.parametrize("name", CREDITS)
def test_a_shipped_profile_is_what_its_log_gives(shared, name):
    assert load_profile(name) == profile_of(shared / "transcripts" / name)


def test_the_shipped_calibration_is_what_the_published_compactions_give(shared):
    assert compactions.published() == calibration_of(shared / "published" / "claude_code_compactions.csv")


@pytest.mark.parametrize("name", CREDITS)
def test_a_shipped_profile_holds_no_text(name):
    blocks = [block for request in load_profile(name).threads[0].requests for block in request.added]
    assert {(block.text, block.file) for block in blocks} == {("", 0)}
    calls = [call for request in load_profile(name).threads[0].requests for call in request.calls]
    assert {use.text for call in calls for use in call.uses} == {""}
    assert all(block.tool.isidentifier() for block in blocks if block.tool)


if __name__ == "__main__":
    SHARED = Path(__file__).resolve().parents[2] / "shared"
    for name in CREDITS:
        data = msgspec.json.encode(profile_of(SHARED / "transcripts" / name)).replace(b'{"at"', b'\n{"at"')
        (PROFILES / f"{name}.json").write_bytes(data + b"\n")
    measured = calibration_of(SHARED / "published" / "claude_code_compactions.csv")
    (PROFILES / "compactions.json").write_bytes(msgspec.json.encode(measured) + b"\n")
