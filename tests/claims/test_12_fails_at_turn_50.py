import json
import re

import pytest
from playwright.sync_api import expect
from support_logs import api_log, claude_code_log

import ctxlab
from ctxlab.cli import main
from ctxlab.commands.notebooks import find
from ctxlab.course import forgetting

VALUE = re.compile(r"pay_\d+|TRK\d+|[\w.]+@example\.com")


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
    assert 0.5 < real["refetch_usd"][batches] / real["saved_usd"][batches] < 0.6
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
    assert max(right[30]["clear"], right[30]["compact"]) < 0.25 and "fall comes by turn 30" in lesson.prose
    failed = lesson.answers.query("outcome == 'error'")
    assert len(failed) == 10 and len(failed.groupby(["policy", "conversation", "turn"])) == 1


def test_a_cleared_value_is_never_said_to_be_gone(lesson):
    assert len(lesson.gone) > 100 and lesson.said_so == 0 and "Result: It gives a wrong id." in lesson.output
    assert not lesson.gone["reply"].str.contains(r"(?i)unknown|cleared|cannot|not found").any()
    last_of_each = {entry["session"]: json.dumps(entry) for entry in lesson.logs}
    others = [
        any(value in last_of_each[row.conversation.split("/")[0]] for value in VALUE.findall(row.reply))
        for row in lesson.gone.itertuples()
    ]
    assert sum(others) / len(others) == pytest.approx(3 / 4, abs=0.03)
    summarised = lesson.answers.query("policy == 'compact' and failure == 'gone'")["outcome"]
    assert f"only {(summarised == 'abstained').sum()} times in {len(summarised)}" in lesson.prose


def test_the_summaries_dropped_more_than_the_replay_estimated(lesson):
    in_context = lesson.answers.query("turn == 50").groupby("policy")["in_context"].mean()
    assert in_context["compact"] <= in_context["clear"] < 0.15
    lost = lesson.rows.set_index("policy")
    assert lost["high"]["compact"] < lost["low"]["clear"]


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
    assert "ids and e-mail addresses" in lesson.compact.instructions
    assert "get_order" in lesson.compact.instructions and "lowest trigger is 50,000" in lesson.output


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


def test_the_pasted_compaction_runs_with_its_instructions():
    log = api_log(80, {step: step - 60 for step in range(66, 81)})
    advice = ctxlab.losses(log, ctxlab.Policy(compact=ctxlab.Compact(50_000))).advice
    paste, _ = forgetting.compaction_to_paste(advice.compact)
    variables = {"client": ctxlab.connect("simulated"), "request": log[-1]["request"]}
    exec(paste.text, variables)
    assert variables["reply"].content[0].type == "compaction" and "the results of lookup" in paste.text


def test_a_policy_that_saves_nothing_is_not_offered_as_a_saving():
    agent = forgetting.Agent(forgetting.support_log(1))
    assert "does not pay" in agent.what_if(3_000, 60, 0, ())[0].text
    assert "does not pay" not in agent.what_if(3_000, 3, 0, ("get_order",))[0].text


def test_a_log_that_is_too_short_is_refused_with_what_to_do():
    with pytest.raises(ValueError, match=r"Too few values.*needs a long session"):
        forgetting.Agent(api_log(3, {3: 1}))


def test_a_log_that_loses_calls_late_is_asked_about_late(server):
    log = api_log(100, {step: step - 40 for step in range(81, 101)})
    policies = {"clear": ctxlab.Policy(clear=ctxlab.ClearToolResults(30_000))}
    turns = forgetting.turns_to_ask(ctxlab.losses(log, policies["clear"]))
    assert turns == [10, 80, 90]
    _, parameters = forgetting.cost_of_asking(ctxlab.connect(), log, policies, "smollm3-3b", turns)
    exec(parameters.text, given := {})
    client = server.connect(given["budget_usd"])
    answers = ctxlab.probe(client, log, policies, model=given["model"], turns=turns)
    assert set(answers.query("turn >= 80")["failure"]) == {"gone"}


def test_another_trigger_gives_a_plan_since_it_is_not_recorded(tmp_path):
    options = ["-p", "trigger", "5000", "-p", "conversations", "1"]
    assert main(["run", "12", "--out", str(tmp_path), *options]) == 0
    assert "nothing was sent" in (tmp_path / find("12").name).read_text(encoding="utf-8")


@pytest.mark.parametrize("writer", [api_log, claude_code_log])
def test_the_readers_own_log_is_measured_and_nothing_is_asked(writer, tmp_path):
    log = writer(60, {step: step - 40 for step in range(46, 61)})
    text = "\n".join(map(json.dumps, log)) if writer is api_log else log.text()
    (tmp_path / "mine.jsonl").write_text(text, encoding="utf-8")
    assert main(["run", "12", "--out", str(tmp_path), "-p", "path", str(tmp_path / "mine.jsonl")]) == 0
    page = (tmp_path / find("12").name).read_text(encoding="utf-8")
    assert "As given, it loses 15 of 60 calls" in page and "nothing was sent" in page
    assert re.search(r"Asking claude-.* costs up to \$(?!0\.00)", page)
    assert ("For Claude Code's settings" in page) == (writer is claude_code_log)
    assert "193 of 480" not in page and "said so 0 times" not in page


@pytest.mark.system
def test_in_a_browser_the_reader_clears_every_tool_and_then_keeps_more(reader):
    reader.run("12")
    expect(reader.set(never_clear="none")).to_contain_text("193 of 480 calls")
    result = reader.set(keep=60)
    expect(result).to_contain_text("from 0 of 480 calls")
    expect(result).to_contain_text('"keep": {"type": "tool_uses", "value": 60}')
