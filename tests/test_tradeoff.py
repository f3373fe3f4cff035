"""Planted logs give exactly the planted losses, and the dollars of the same replay."""

import json
import math
import re

import pandas as pd
import pytest
from claude_code_logs import agent, main
from hypothesis import given, settings
from hypothesis import strategies as st
from support_logs import api_log, claude_code_log, order

import ctxlab
from ctxlab import CapOutput, ClearThinking, ClearToolResults, Compact, Memory, Policy, Truncate
from ctxlab.agent.edits import edit
from ctxlab.audit import summaries
from ctxlab.audit.report import audit
from ctxlab.audit.text import as_text

# A step, and the step whose result it copies from. Their ages are 1, 3, 4, 10, 11, 20 and 30.
USES = {2: 1, 8: 5, 12: 8, 20: 10, 25: 14, 36: 16, 39: 9}


def keep(results, **more):
    return Policy(clear=ClearToolResults(0, keep=results, **more))


def row(logs, policy):
    return ctxlab.tradeoff(logs, {"it": policy}).iloc[0]


@pytest.fixture(params=["API", "Claude Code"])
def planted(request, tmp_path):
    return api_log(40, USES) if request.param == "API" else claude_code_log(40, USES).save(tmp_path)


def test_a_planted_log_gives_exactly_the_planted_count(planted):
    rows = ctxlab.tradeoff(planted, {"all": Policy()} | {f"keep {n}": keep(n) for n in (30, 29, 10, 3, 0)})
    assert list(rows["policy"]) == ["all", "keep 30", "keep 29", "keep 10", "keep 3", "keep 0"]
    assert list(rows["lost_calls"]) == [0, 0, 1, 3, 5, 7]
    assert list(rows["lost_share"]) == [n / 40 for n in rows["lost_calls"]] and set(rows["calls"]) == {40}
    assert ((rows["low"] <= rows["lost_share"]) & (rows["lost_share"] <= rows["high"])).all()
    assert set(rows["source"]) == {"logged"}
    assert rows["usd"][0] == pytest.approx(audit(planted)["total"]["usd"])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.integers(2, 16), st.integers(1, 15), min_size=6),
    st.integers(0, 6),
    st.booleans(),
    st.sampled_from([(), ("odd",)]),
)
def test_a_call_is_lost_if_and_only_if_edit_would_not_send_its_value(ages, kept, inputs, excluded):
    uses = {step: max(step - age, 1) for step, age in ages.items()}
    log = api_log(16, uses, tool=lambda step: ("even", "odd")[step % 2])
    policy = keep(kept, clear_tool_inputs=inputs, exclude_tools=excluded)
    sent = {step: json.dumps(edit(log[step - 1]["request"]["messages"], policy)) for step in uses}
    assert row(log, policy)["lost_calls"] == sum(order(uses[step]) not in sent[step] for step in uses)


def test_the_dollars_are_those_of_the_same_session_described():
    turns = ctxlab.described(40, "claude-opus-4-7", base=5_000, output=23, result=977, gap=10)
    for policy in (keep(5, clear_at_least=8_000), Policy(cap=CapOutput(300))):
        described = sum(each.usd for each in ctxlab.run_session(turns, policy))
        unsent = 40 * (40 - 23) * 25 / 1e6  # The log bills more output than its calls take up.
        assert row(api_log(40, USES), policy)["usd"] == pytest.approx(described + unsent, rel=0.005)


def test_a_value_that_is_anywhere_in_the_context_is_not_lost():
    twice = USES | {40: 9}  # The call of step 39 still holds it.
    assert row(api_log(40, twice), keep(3))["lost_calls"] == 5
    for place in ("system", "task"):
        log = api_log(40, USES)
        for request in (entry["request"] for entry in log):
            holder, key = (request, "system") if place == "system" else (request["messages"][0], "content")
            holder[key] += f" About {order(9)}."
        assert row(log, keep(3))["lost_calls"] == 4


def test_the_calls_are_found_where_only_the_requests_hold_them():
    log = api_log(40, USES)
    for entry in log:
        del entry["response"]["content"]
    assert tuple(row(log, keep(3))[["calls", "lost_calls"]]) == (39, 5)


@pytest.mark.parametrize(("place", "lost"), [(0.0, 0), (0.1, 0), (0.5, 7), (0.9, 0)])
def test_a_cap_keeps_the_two_ends_of_a_result(place, lost):
    log = api_log(40, USES, place=place)
    assert row(log, Policy(cap=CapOutput(300)))["lost_calls"] == lost
    assert row(log, Policy(cap=CapOutput(300, tools="other")))["lost_calls"] == 0


def test_truncation_takes_what_is_older_than_it_keeps(planted):
    assert row(planted, Policy(truncate=Truncate(0, 0)))["lost_calls"] == 6  # One turn is always left.
    assert row(planted, Policy(truncate=Truncate(15_000, 15_000)))["lost_calls"] == 2


def test_clearing_thinking_takes_a_value_that_only_thinking_held():
    log = api_log(12, {n: n - 1 for n in range(2, 8)} | {12: 99})
    for entry in log:
        for index, message in enumerate(entry["request"]["messages"][1::2]):
            thought = f"I will name it {order(99) if index == 2 else 'later'}"
            message["content"].insert(0, {"type": "thinking", "thinking": thought, "signature": "s"})
    lost = [row(log, Policy(clear_thinking=ClearThinking(n)))["lost_calls"] for n in (8, 9)]
    assert lost == [1, 0]


def test_a_logged_summary_is_searched_like_any_text(tmp_path):
    uses = {2: 1, 3: 2, 4: 3, 5: 4, 20: 6, 21: 7}
    path = claude_code_log(22, uses, summaries={10: f"We were looking at {order(6)}."}).save(tmp_path)
    # The agent wrote the other value with no source, so no policy can take it away.
    assert row(path, keep(1))["lost_calls"] == row(path, Policy())["lost_calls"] == 0
    assert row(path, Policy(truncate=Truncate(0, 0)))["lost_calls"] == 1


OLD = {step: step - 20 for step in range(21, 41)}
SMALL = Policy(compact=Compact(15_000, on_demand=True, summary_tokens=500))


def test_a_compaction_that_never_happened_gets_the_published_range():
    found, shared = row(api_log(40, OLD), SMALL), summaries.published()
    assert found["lost_calls"] == round(20 * (1 - shared.middle)) and "Entire Inc." in found["note"]
    assert found["low"] < (1 - shared.best) / 2 < (1 - shared.worst) / 2 < found["high"]


def test_enough_summaries_of_the_user_s_own_take_its_place(tmp_path):
    for session in range(1, 6):  # Each summary holds one of the four values that are used after it.
        uses, summary = {11: 1, 12: 2, 13: 3, 14: 4}, {10: f"It was {order(1, session)}."}
        claude_code_log(14, uses, session, summary).save(tmp_path)
    claude_code_log(40, OLD).save(tmp_path)
    found = row(tmp_path, SMALL)
    assert found["lost_calls"] == 15 and "25% of the calls" in found["note"] and "these logs" in found["note"]


def test_notes_are_credited_only_at_best_and_never_against_a_cap():
    log = api_log(40, OLD, place=0.5)
    plain, noted = row(log, keep(3)), row(log, Policy(clear=keep(3).clear, memory=Memory()))
    assert noted["lost_calls"] == plain["lost_calls"] == 20 and noted["low"] < plain["low"]
    assert noted["usd"] > plain["usd"] and "notes" in noted["note"]
    assert row(log, Policy(cap=CapOutput(300), memory=Memory()))["low"] == plain["low"]


def test_the_interval_widens_when_the_losses_lie_in_few_sessions():
    near = {step: step - 1 for step in range(2, 9)}
    even = [each for n in range(5) for each in api_log(40, near | dict(list(OLD.items())[:4]), n)]
    uneven = [each for n in range(5) for each in api_log(40, near if n else OLD, n)]
    even, uneven = row(even, keep(3, clear_tool_inputs=True)), row(uneven, keep(3, clear_tool_inputs=True))
    assert even["lost_calls"] == uneven["lost_calls"] == 20
    assert uneven["high"] - uneven["low"] > 3 * (even["high"] - even["low"])
    assert even["usd_low"] <= even["usd"] <= even["usd_high"] and even["sessions"] == 5


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        ([{"response": each["response"] | {"content": []}} for each in api_log(40, USES)], "no tool calls"),
        (api_log(40, {}), "Too few values to trace: 0 of 40"),
        (api_log(40, {30: 1}), "Too few values to trace: 1 of 40"),
    ],
)
def test_a_log_that_cannot_show_losses_gets_the_reason_and_never_zero(log, reason):
    rows = ctxlab.tradeoff(log, {"keep 3": keep(3)})
    assert rows[["lost_calls", "lost_share", "low", "high"]].isna().all(axis=None)
    assert reason in rows["note"][0] and rows["usd"][0] > 0
    for ask in (lambda: ctxlab.plot(rows), lambda: ctxlab.losses(log, keep(3))):
        with pytest.raises(ValueError, match=reason):
            ask()
    report = audit(log)
    assert {option["lost_calls"] for option in report["replay"]["options"]} == {None}
    assert reason in " ".join(as_text(report).split())


def test_results_that_were_blanked_out_give_no_figure_although_the_calls_repeat_values(tmp_path):
    log = claude_code_log(40, dict.fromkeys(range(2, 41), 1))
    for line in log.lines[2::2]:
        line["message"]["content"][0]["content"] = "x" * 2_800
    found = row(log.save(tmp_path), keep(3))
    assert math.isnan(found["lost_share"]) and "no tool calls with their text" in found["note"]


def test_a_model_with_no_price_still_shows_its_losses():
    rows = ctxlab.tradeoff(api_log(40, USES, model="my-model"), {"keep 3": keep(3)})
    assert rows["lost_calls"][0] == 5 and math.isnan(rows["usd"][0]) and "add_model" in rows["note"][0]
    assert len(ctxlab.plot(rows).axes) == 1


def test_a_policy_that_never_acts_says_so():
    assert "changes nothing here" in row(api_log(40, USES), Policy(clear=ClearToolResults()))["note"]


@pytest.mark.parametrize(
    ("logs", "policies", "said"),
    [
        ("missing", {"a": Policy()}, "does not exist"),
        ([], {"a": Policy()}, "no answered request"),
        ("missing", [Policy()], "by name"),
        ("missing", {"a": Compact()}, "takes a Policy"),
    ],
)
def test_bad_input_is_named(logs, policies, said):
    with pytest.raises(ValueError, match=said):
        ctxlab.tradeoff(logs, policies)


def test_losses_are_told_by_tool_age_turn_and_call(planted):
    lost = ctxlab.losses(planted, keep(3))
    assert lost.calls[["turn", "held_turn", "age"]].to_numpy().tolist() == [
        [39, 9, 30], [36, 16, 20], [25, 14, 11], [20, 10, 10], [12, 8, 4]
    ]  # fmt: skip
    assert lost.by_tool[["held_by", "lost_calls"]].to_numpy().tolist() == [["lookup", 5]]
    assert lost.by_age[["age", "lost_calls"]].to_numpy().tolist() == [["4 to 10", 2], ["11 to 30", 3]]
    assert list(lost.by_turn["lost_calls"]) == [0, 2, 1, 2] and set(lost.by_turn["calls"]) == {10}
    assert "ORD-" not in repr(lost) + lost._repr_html_() + lost.calls.to_csv()
    assert ctxlab.losses(planted, keep(3), text=True).calls["text"][0] == order(9)


def test_the_advice_spares_the_one_tool_whose_results_are_needed():
    uses = {step: (step - 30) for step in range(31, 37)}
    log = api_log(40, uses, tool=lambda step: "<b>account" if step <= 6 else "search")
    lost = ctxlab.losses(log, keep(3, clear_at_least=8_000))
    assert lost.advice == keep(3, clear_at_least=8_000, exclude_tools="<b>account")
    assert list(lost.rows["lost_calls"]) == [6, 0] and "<b>" not in lost._repr_html_()
    assert eval(repr(lost).split("The advised policy\n")[1].splitlines()[0]) == lost.advice


def test_the_advice_keeps_more_cuts_less_or_tells_the_summary_what_to_hold():
    log = api_log(40, {step: step - 9 for step in range(10, 40)}, place=0.2)
    assert ctxlab.losses(log, keep(3, clear_at_least=5_000)).rows["lost_calls"][1] == 0
    assert ctxlab.losses(log, Policy(cap=CapOutput(150))).advice.cap.tokens == 450
    assert ctxlab.losses(log, Policy(truncate=Truncate(5_000, 5_000))).advice.truncate.keep_tokens == 10_000
    lost = ctxlab.losses(log, SMALL)
    assert lost.advice.compact.instructions.endswith(
        "the ids that the work may still need, above all from the results of lookup."
    )
    assert "No setting that was tried" in lost.summary
    assert ctxlab.losses(log, keep(3), at_most=1).advice == keep(3)


def test_advice_that_saves_nothing_says_so():
    log = api_log(40, {step: step - 9 for step in range(10, 40)}, place=0.05)
    assert "does not pay" in ctxlab.losses(log, keep(3)).summary
    assert "does not pay" not in ctxlab.losses(log, Policy(cap=CapOutput(50))).summary


def test_plot_rings_the_best_policies_and_draws_losses_against_turn():
    policies = {"all": Policy(), "$5 or $6": keep(3, clear_at_least=12_000), "every turn": keep(3)}
    rows = ctxlab.tradeoff(api_log(40, USES), policies)
    money, turns = ctxlab.plot(rows).axes
    assert money.collections[0].get_offsets().tolist() == rows[["lost_share", "usd"]][:2].to_numpy().tolist()
    assert turns.lines[2].get_xydata().tolist() == [[5.5, 0], [15.5, 0.2], [25.5, 0.1], [35.5, 0.2]]
    figure = ctxlab.plot(rows[2:], x="turn")
    assert (
        len(figure.axes[0].lines) == 1
        and "Logged" in figure.get_label()
        and "not accuracy" in figure.get_label()
    )
    assert len(ctxlab.plot(pd.DataFrame(rows.to_dict("records"))).axes) == 1


def test_the_audit_and_tradeoff_agree_on_a_truncation(tmp_path, capsys):
    (path := tmp_path / "calls.jsonl").write_text("\n".join(map(json.dumps, api_log(40, USES))))
    assert main([str(path), "--json", "--try", "truncate=20k"]) == 0
    tried, found = (
        json.loads(capsys.readouterr().out)["replay"]["tried"],
        row(path, Policy(truncate=Truncate(20_000, 10_000))),
    )
    assert tried["levers"] == ["truncate at 20k to 10k"] and tried["lost_calls"] == found["lost_calls"] > 0
    assert tried["saved_usd"] == pytest.approx(found["saved_usd"] - found["refetch_usd"])
    assert tried["saved_usd_range"][1] == pytest.approx(found["saved_usd"]) and found["refetch_usd"] > 0
    assert main([str(agent(3).save(tmp_path)), "--try", "truncate=20k"]) == 1


def test_fetching_again_costs_one_more_request_and_the_part_that_was_cut():
    log = api_log(12, dict.fromkeys(range(8, 13), 1), place=0.5)  # The first of the five calls is lost.
    found = row(log, Policy(cap=CapOutput(300)))
    last, cut = found["peak_context"], 670
    context = last - 4 * 330
    expected = (context * 0.5 + 60 * 25 + cut * 6.25 + 4 * cut * 0.5) / 1e6
    assert found["lost_calls"] == 1 and found["refetch_usd"] == pytest.approx(expected, rel=0.02)


def test_try_first_weighs_lost_calls_against_the_saving():
    near, far = ({step: step - age for step in range(60, 120)} for age in (1, 55))
    harmless, harmful = (audit(api_log(120, uses))["replay"] for uses in (near, far))
    assert harmless["recommended"]["lost_share"] <= 0.05 and harmless["recommended"]["saved_usd"] > 0
    assert (harmful["recommended"] or {"lost_share": 0})["lost_share"] <= 0.05
    cheapest = next(option for option in harmful["options"] if not option["model"])
    assert cheapest["lost_share"] > 0.05 and cheapest != harmful["recommended"]
    printed = " ".join(as_text(audit(api_log(120, far))).split())
    assert "for each 1% of calls lost" in printed and "lost calls" in printed


def test_a_note_says_what_a_log_lacks():
    log = api_log(40, USES)
    assert "log every request" in row(log[-1:], keep(3))["note"]
    assert "shows no tool results" in row([{"response": entry["response"]} for entry in log], keep(3))["note"]
    assert not row(log, keep(3))["note"]


def test_a_cap_loses_an_amount_that_the_result_writes_with_a_separator():
    text = json.dumps(api_log(20, {step: step - 10 for step in range(11, 21)}, place=0.5))
    text = re.sub(r'"order_id": "ORD-48(\d+)"', r'"amount": 48\1.5', text)
    log = json.loads(re.sub(r"ORD-48(\d+)", r"$48,\1.50", text))
    assert ctxlab.tradeoff(log, {"cap": Policy(cap=CapOutput(300))})["lost_calls"].tolist() == [10]


def test_an_agents_own_summary_is_searched_when_it_keeps_recent_messages_after_it():
    log = api_log(30, {step: step - 20 for step in range(21, 31)})
    summary = {"role": "user", "content": "So far: " + " ".join(map(order, range(1, 11)))}
    for entry in log[15:]:
        entry["request"]["messages"] = [summary, *entry["request"]["messages"][27:]]
        entry["response"]["usage"]["cache_read_input_tokens"] -= 12_000
    row = ctxlab.tradeoff(log, {"truncate": Policy(truncate=Truncate(7_000, 1_000))}).iloc[0]
    assert row["lost_calls"] == 10 and "already trims" in row["note"]
