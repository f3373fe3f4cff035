import json
import re

import pytest
from playwright.sync_api import expect
from support_logs import api_log, claude_code_log

import ctxlab
from ctxlab.cli import main
from ctxlab.commands.notebooks import find
from ctxlab.course import forgetting


def test_the_refund_copies_an_id_from_the_first_turn(lesson):
    first, later = re.findall(r"Turn (\d+),.*?(pay_\d+)", lesson.output)[:2]
    assert first[1] == later[1] and first[0] == "1" and int(later[0]) > 50


def test_losses_start_late(lesson):
    by_turn = lesson.lost.by_turn
    stretches = [each for each in lesson.rows.attrs["by_turn"] if each["last_turn"] <= 30]
    assert len(stretches) == 9 and not any(each["lost_share"] for each in stretches)
    assert (by_turn.query("first_turn > 50")["lost_share"] > 0.5).all()
    assert "no call loses anything in the first 30 turns" in lesson.prose


def test_sparing_one_tool_loses_nothing_and_saves_more(lesson):
    given, advised = lesson.lost.rows.to_dict("records")
    assert lesson.lost.by_tool["held_by"].tolist() == ["get_order"]
    assert lesson.lost.advice.clear.exclude_tools == ("get_order",) and advised["lost_calls"] == 0
    assert given["saved_usd"] - given["refetch_usd"] < advised["saved_usd"] < given["saved_usd"]


def test_the_real_sessions(lesson):
    real = lesson.real.set_index("policy")
    saved, lost = real["saved_usd"] / real["usd"]["as logged"], real["lost_share"]
    assert (lost[saved > 0] > 0).all() and saved.idxmax() == "compact at 100k"
    assert saved.max() == pytest.approx(1 / 3, abs=0.02) and saved["keep 30, in batches"] < 0.03
    assert f"about {lost['compact at 100k']:.0%} of calls lose" in lesson.prose
    batches = "keep 3, in batches"
    assert f"saves {saved[batches]:.0%}, and {lost[batches]:.0%} of calls" in lesson.prose
    assert f"with {real['calls'].iloc[0]:,} tool calls" in lesson.prose

    def worst_stretch(policy):
        stretches = [each for each in lesson.real.attrs["by_turn"] if each["policy"] == policy]
        return max(stretches, key=lambda each: each["lost_share"])

    assert worst_stretch(batches)["last_turn"] <= 30 and worst_stretch("cap at 1,000")["last_turn"] <= 30
    assert worst_stretch("compact at 100k")["first_turn"] > 200


def test_the_recorded_accuracy(lesson):
    scored = lesson.answers.query("outcome in ['correct', 'wrong', 'abstained']")
    right = (scored["outcome"] == "correct").groupby([scored["turn"], scored["policy"]]).mean()
    assert right[10].nunique() == 1 and f"every policy scores {right[10].max():.0%}" in lesson.prose
    sentence = "everything scores {keep everything:.0%}, clearing {clear:.0%} and compaction {compact:.0%}. "
    sentence += "The advised policy scores {clear, as advised:.0%}: no clear difference"
    assert sentence.format(**right[50]) in lesson.prose
    assert re.search(r"clear, as advised 80% \(64 of 80\) \S+ \([^)]*\): no clear difference", lesson.output)
    failed = lesson.answers.query("outcome == 'error'")
    assert len(failed) == 10 and len(failed.groupby(["policy", "conversation", "turn"])) == 1


def test_a_cleared_value_is_never_said_to_be_gone(lesson):
    assert len(lesson.gone) > 100 and lesson.said_so == 0 and "Result: It gives a wrong id." in lesson.output
    assert not lesson.gone["reply"].str.contains(r"(?i)unknown|cleared|cannot|not found").any()


def test_kept_values_are_missed_too_but_not_clearly_more_often_later(lesson):
    kept = lesson.answers.query("policy == 'keep everything' and turn != 30")
    last = kept.query("turn == 50")
    assert f"missed {(last['failure'] == 'missed').sum()} of {len(last)} values" in lesson.prose
    assert re.search(r"−\d+ \([^)]*\): no clear", ctxlab.compare(kept, "turn", on="conversation").text)


def test_instructions_win_back_what_a_general_summary_loses(lesson):
    by_policy = lesson.planted.assign(right=lesson.planted["outcome"] == "correct").groupby("policy")
    right, tokens = by_policy["right"].mean(), by_policy["tokens"].mean()
    assert f"from {right['keep everything']:.0%} to {right['compact']:.0%}" in lesson.prose
    assert f"to keep scored {right['compact + instructions']:.0%}" in lesson.prose
    assert tokens["compact + instructions"] < 0.6 * tokens["keep everything"]
    assert "ids and e-mail addresses" in lesson.draft and "get_order" in lesson.draft


def test_the_pasted_code_runs_and_sends_the_bill_that_it_promised():
    log = api_log(30, {step: step - 12 for step in range(15, 31)})
    as_logged = ctxlab.connect("simulated")
    for entry in log:
        entry["response"]["usage"] = as_logged.messages.create(**entry["request"]).usage.to_dict()
    client, usd = ctxlab.connect("simulated"), 0
    promise, paste = forgetting.Agent(log).what_if(20_000, 5, 6_000, ())
    for entry in log:
        variables = {"client": client, "request": entry["request"]}
        exec(paste.text, variables)
        usd += ctxlab.cost(variables["reply"])
    assert variables["reply"].context_management.applied_edits
    assert float(re.search(r"The bill is \$([\d.]+\d)", promise.text)[1]) == pytest.approx(usd, rel=0.05)


@pytest.mark.parametrize("writer", [api_log, claude_code_log])
def test_the_readers_own_log_is_measured_and_nothing_is_asked(writer, tmp_path):
    log = writer(60, {step: step - 40 for step in range(46, 61)})
    text = "\n".join(map(json.dumps, log)) if writer is api_log else log.text()
    (tmp_path / "mine.jsonl").write_text(text, encoding="utf-8")
    assert main(["run", "12", "--out", str(tmp_path), "-p", "path", str(tmp_path / "mine.jsonl")]) == 0
    page = (tmp_path / find("12").name).read_text(encoding="utf-8")
    assert "As given, it loses 15 of 60 calls" in page and "to send" in page
    assert "193 of 480" not in page and "said so 0 times" not in page


@pytest.mark.system
def test_in_a_browser_the_reader_clears_every_tool_and_then_keeps_more(reader):
    reader.run("12")
    expect(reader.set(never_clear="clear every tool")).to_contain_text("193 of 480 calls")
    result = reader.set(keep=60)
    expect(result).to_contain_text("from 0 of 480 calls")
    expect(result).to_contain_text('"keep": {"type": "tool_uses", "value": 60}')
