import json
from collections import Counter

import pytest
from loopback import message
from scripted import Script, reply

from ctxlab.agent.subagents import Tree
from ctxlab.course.agents import paying_ranges, rounds_figure
from ctxlab.experiments import delegation, verifiers
from ctxlab.experiments.delegation import Job, bills
from ctxlab.experiments.settings import settings

MODEL = "claude-haiku-4-5"
[ORDER] = verifiers.orders(1)
GOOD = json.dumps(ORDER.answer)
VERIFIERS = {"none": verifiers.no_verifier, "same": verifiers.same_prompt, "schema": verifiers.schema_lens}


@pytest.mark.parametrize(
    ("draft", "fault"),
    [
        ("__import__('os').getcwd()", "not a JSON object"),
        ('{"a":' * 100_000 + "}", "not a JSON object"),
        (json.dumps(ORDER.answer | {"date": "2027-02-30"}), "date:"),
        (json.dumps(ORDER.answer | {"quantity": "3"}), "quantity:"),
        (json.dumps(ORDER.answer | {"item": "lamps"}), "'item' was unexpected"),
    ],
    ids=["code", "nested", "date", "type", "extra"],
)
def test_the_schema_lens_names_the_fault(draft, fault):
    assert fault in verifiers.schema_lens([draft])


def test_every_right_answer_passes_the_schema_even_in_a_fence():
    drafts = [f"```json\n{json.dumps(order.answer)}\n```" for order in verifiers.orders(60)]
    assert [verifiers.schema_lens([draft]) for draft in drafts] == [None] * 60


def test_rounds_carry_drafts_forward_and_add_up_cost(server, tmp_path):
    server.answer = lambda body, _: message(GOOD if "schema" in body["messages"][-1]["content"] else "{}")
    rows = verifiers.generate_and_verify(server.connect(recordings=tmp_path), MODEL, [ORDER], VERIFIERS, 3)
    by = rows.groupby("verifier")
    assert by["calls"].agg(list).to_dict() == {"none": [1, 1, 1], "same": [1, 2, 2], "schema": [1, 2, 2]}
    assert by["outcome"].last().to_dict() == {"none": "wrong", "same": "wrong", "schema": "correct"}
    assert rows["tokens"].iloc[-1] == 60 and rows["usd"].iloc[-1] == pytest.approx(2 * 70e-6)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("failure", "outcome"),
    [
        (message("{", stop_reason="max_tokens"), "truncated"),
        (message("", stop_reason="refusal"), "refused"),
        (400, "error"),
    ],
)
def test_a_failed_revision_is_not_scored_or_tried_again(server, tmp_path, failure, outcome):
    server.script = [message("{}"), failure]
    lens = {"schema": verifiers.schema_lens}
    rows = verifiers.generate_and_verify(server.connect(recordings=tmp_path), MODEL, [ORDER], lens, 3)
    assert rows["outcome"].tolist() == ["wrong", outcome, outcome] and len(server.requests) == 2
    assert '0 of 0 under "schema"' in rounds_figure(rows).get_label()


def test_the_delegated_trials_are_what_a_subagent_really_sends():
    [case] = delegation.cases(1)
    create = Script(reply("end_turn", "A"), reply("end_turn", "B"))
    tree = Tree(create, settings(MODEL, delegation.ANSWER_TOKENS), [case.agent], budget_usd=1)
    for prompt in case.prompts.values():
        tree.delegate_tool(["depots"]).call({"agent": "depots", "prompt": prompt})
    assert create.requests == [trial.request for trial in delegation.trials(MODEL, [case])[1:]]


@pytest.mark.parametrize(
    ("then", "outcome", "prompts"),
    [("answer", "correct", 1), ("call", "abstained", 4), ("fail", "error", 1)],
)
def test_a_parent_gets_the_subagents_report_and_is_scored_on_its_own_answer(server, then, outcome, prompts):
    [case] = delegation.cases(1)
    call = {"type": "tool_use", "id": "toolu_1", "name": "ask_depots", "input": {"prompt": "Which one?"}}

    def answer(body, _):
        last = body["messages"][-1]["content"]
        if "tools" not in body:
            return (
                400
                if then == "fail" and last == "Which one?"
                else message(f"It is {case.depots[case.city]}.")
            )
        if then == "answer" and isinstance(last, list):
            return message(last[0]["content"])
        return message(content=[call], stop_reason="tool_use")

    server.answer = answer
    *fixed, own = delegation.handoffs(server.connect(), MODEL, [case]).to_dict("records")
    assert [row["outcome"] for row in fixed] == ["correct"] * 3
    assert (own["way"], own["outcome"], own["asked"]) == (
        delegation.OWN_PROMPT,
        outcome,
        ["Which one?"] * prompts,
    )


def test_no_place_in_the_table_is_favoured():
    places = Counter(list(case.depots).index(case.city) for case in delegation.cases(40))
    assert places == dict.fromkeys(range(8), 5)


def test_the_bill_for_one_file_matches_the_arithmetic():
    job = Job(parent=1000, subagent=500, file=200, call=10, prompt=40, report=60, later_turns=0)
    inline, delegated = bills([1], MODEL, job, cached=False).itertuples()
    assert (inline.context, delegated.context) == (1210, 1100)
    assert inline.usd == pytest.approx((1000 + 1210 + 5 * (10 + 60)) / 1e6)
    assert delegated.usd == pytest.approx((1000 + 1100 + 540 + 750 + 5 * (40 + 10 + 10 + 60)) / 1e6)


def test_a_long_wait_costs_the_parent_its_cache():
    quick, slow = (bills([8], "claude-sonnet-5-6", Job(seconds_a_turn=s))["usd"] for s in (10, 60))
    assert slow[0] == quick[0]
    assert slow[1] - quick[1] == pytest.approx(30_000 * (2.50 - 0.10) / 1e6)


def test_delegation_that_never_pays_has_no_paying_range():
    assert paying_ranges(bills([1, 2], MODEL, Job(subagent=100_000))) == []


@pytest.mark.parametrize(
    ("drafts", "accepted"),
    [
        ([GOOD], False),
        ([GOOD, GOOD.replace(", ", ",")], True),
        ([GOOD, "{}"], False),
        (["one", "two"], False),
    ],
)
def test_a_review_accepts_only_by_repeating_the_draft(drafts, accepted):
    assert (verifiers.same_prompt(drafts) is None) == accepted
