import json
import random
import re
from collections import Counter

import pytest
from loopback import message
from scripted import Script, reply

import ctxlab
from ctxlab.agent.subagents import Agent, Tree
from ctxlab.course.agents import Job, advice, best_ways, bills
from ctxlab.experiments import delegation, verifiers
from ctxlab.experiments.settings import settings

MODEL = "claude-haiku-4-5"
[ORDER] = verifiers.orders(1)
GOOD = json.dumps(ORDER["answer"])
VERIFIERS = {"none": verifiers.no_verifier, "same": verifiers.same_prompt, "schema": verifiers.schema_check}


@pytest.mark.parametrize(
    ("draft", "fault"),
    [
        ("__import__('os').getcwd()", "not a JSON object"),
        ('{"a":' * 100_000 + "}", "not a JSON object"),
        (json.dumps(ORDER["answer"] | {"date": "2027-02-30"}), "date:"),
        (json.dumps(ORDER["answer"] | {"quantity": "3"}), "quantity:"),
        (json.dumps(ORDER["answer"] | {"item": "lamps"}), "'item' was unexpected"),
    ],
    ids=["code", "nested", "date", "type", "extra"],
)
def test_the_schema_check_names_the_fault(draft, fault):
    assert fault in verifiers.schema_check([draft])


def test_every_right_answer_passes_the_schema_even_in_a_fence():
    drafts = [f"```json\n{json.dumps(order['answer'])}\n```" for order in verifiers.orders(60)]
    assert [verifiers.schema_check([draft]) for draft in drafts] == [None] * 60


def test_rounds_carry_drafts_forward_and_add_up_cost(server, tmp_path):
    server.answer = lambda body, _: message(GOOD if "schema" in body["messages"][-1]["content"] else "{}")
    rows = verifiers.generate_and_verify(server.connect(recordings=tmp_path), MODEL, [ORDER], VERIFIERS, 3)
    by = rows.groupby("verifier")
    assert by["calls"].agg(list).to_dict() == {"none": [1, 1, 1], "same": [1, 2, 2], "schema": [1, 2, 2]}
    assert by["outcome"].last().to_dict() == {"none": "wrong", "same": "wrong", "schema": "correct"}
    assert rows["usd"].iloc[-1] == pytest.approx(2 * 70e-6)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("failure", "outcome"),
    [
        (message("{", stop_reason="max_tokens"), "truncated"),
        (message("", stop_reason="refusal"), "refused"),
        (400, "error"),
    ],
)
def test_a_failed_revision_is_not_scored_or_revised(server, tmp_path, failure, outcome):
    server.answer = lambda body, _: failure if len(body["messages"]) > 1 else message("{}")
    check = {"schema": verifiers.schema_check}
    rows = verifiers.generate_and_verify(server.connect(recordings=tmp_path), MODEL, [ORDER], check, 3)
    assert rows["outcome"].tolist() == ["wrong", outcome, outcome] and rows["calls"].tolist() == [1, 2, 2]


def test_the_delegated_arms_are_what_a_subagent_really_sends(server):
    [case] = delegation.cases(1)
    create, agent = (
        Script(reply("end_turn", "A"), reply("end_turn", "B")),
        Agent("depots", "", case["system"]),
    )
    tree = Tree(create, settings(MODEL, delegation.ANSWER_TOKENS), [agent], budget_usd=1)
    for prompt in (case["question"], f"{case['fact']} {case['question']}"):
        tree.delegate_tool(["depots"]).call({"agent": "depots", "prompt": prompt})
    sent = []
    server.answer = lambda body, _: sent.append(body) or message("A")
    delegation.handoffs(server.connect(), MODEL, [case])
    assert len(create.requests) == 2 and all(request in sent for request in create.requests)


@pytest.mark.parametrize(
    ("then", "outcome", "steps"),
    [("answer", "correct", 3), ("call", "abstained", 7), ("fail", "error", 2)],
)
def test_a_parent_gets_the_subagents_report_and_is_scored_on_its_own_answer(server, then, outcome, steps):
    [case] = delegation.cases(1)
    call = {"type": "tool_use", "id": "toolu_1", "name": "ask_depots", "input": {"prompt": "Which one?"}}

    def answer(body, _):
        last = body["messages"][-1]["content"]
        if "tools" not in body:
            return 400 if then == "fail" and last == "Which one?" else message(f"It is {case['answer']}.")
        if then == "answer" and isinstance(last, list):
            return message(last[0]["content"])
        return message(content=[call], stop_reason="tool_use")

    server.answer = answer
    *fixed, own = delegation.handoffs(server.connect(), MODEL, [case]).to_dict("records")
    assert [row["outcome"] for row in fixed] == ["correct"] * 3
    assert (own["way"], own["outcome"], len(own["replies"])) == ("parent's own prompt", outcome, steps)


def test_no_place_in_the_table_is_favoured():
    places = Counter(
        re.findall(r"\d+", case["system"]).index(case["answer"]) for case in delegation.cases(40)
    )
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


def test_a_stretch_ends_where_the_window_is_full():
    rows = bills(range(1, 9), MODEL, Job(file=40_000))
    assert best_ways(rows) == {"1 to 4 files": "delegated", "5 to 8 files": "neither"}


def ruled(parts):
    """What the rule to paste says to do, for each number of files that it names."""
    lines = re.findall(r"- (\d+)(?: to (\d+))?( or more)? files?: (.*)\.", parts[-1].text.replace(",", ""))
    return {
        files: do
        for first, last, more, do in lines
        for files in range(int(first), int(last or first) + (100 if more else 1))
    }


ACTIONS = {
    "Delegating saves": "use a subagent",
    "Only delegating": "use a subagent",
    "Delegating costs": "read them yourself",
    "Only reading": "read them yourself",
    "Neither way": "split the task",
}


def action_of(parts):
    return ACTIONS[" ".join(parts[0].text.split()[:2])]


def test_the_rule_knows_of_a_cache_that_expires_past_forty_files():
    parts = advice(42, "claude-sonnet-5-6", Job(later_turns=0, seconds_a_turn=7))
    assert parts[0].text.startswith("Delegating costs")
    assert [ruled(parts)[files] for files in (1, 40, 42)] == [
        "read them yourself",
        "use a subagent",
        "read them yourself",
    ]


def test_the_rule_agrees_with_the_verdict_at_every_count_that_it_names():
    draw, seen = random.Random(8), set()
    for _ in range(30):
        job = Job(
            parent=draw.choice([500, 30_000, 100_000, 190_000]),
            subagent=draw.choice([0, 10_000, 60_000, 190_000]),
            file=draw.randrange(1, draw.choice([500, 6_000])),
            report=draw.randrange(1, 3_000),
            later_turns=draw.choice([0, 0, 3, 20]),
            seconds_a_turn=draw.choice([0, 3, 7, 20, 400]),
        )
        model, cached = draw.choice([MODEL, "claude-sonnet-5-6"]), draw.random() < 0.8
        files = draw.randrange(1, draw.choice([10, 50, 100]))
        parts = advice(files, model, job, cached=cached)
        rule = ruled(parts)
        assert rule[files] == action_of(parts), job
        other = draw.choice(list(rule))
        assert rule[other] == action_of(advice(other, model, job, cached=cached)), (job, other)
        seen.add(rule[files])
    assert seen == set(ACTIONS.values())


def simulated_bill(files, model, job, way):
    """The job as real requests to the simulated client, with text of the stated sizes."""
    clock, paid = ctxlab.Clock(), []
    client = ctxlab.connect("simulated", clock=clock)

    def text(tokens, word):
        def count(words):
            request = {"model": model, "messages": [{"role": "user", "content": f" {word}" * words}]}
            return ctxlab.count_tokens(request)

        return f" {word}" * round(tokens * 1_000 / (count(1_001) - count(1)))

    def ask(system, messages, output):
        messages = messages or [{"role": "user", "content": "Go."}]
        request = settings(model, 8_000) | {"system": system, "cache_control": {"type": "ephemeral"}}
        reply = client.messages.create(
            **request, messages=messages, extra_headers=ctxlab.reply_with(output_tokens=output)
        )
        paid.append(ctxlab.cost(reply))
        clock.sleep(job.seconds_a_turn)
        return [*messages, {"role": "assistant", "content": text(output, "and")}]

    def then(messages, tokens=1):
        return [*messages, {"role": "user", "content": text(tokens, "of")}]

    def read(system, messages):
        for _ in range(files):
            messages = then(ask(system, messages, job.call), job.file)
        return then(ask(system, messages, job.report))

    parent = text(job.parent, "the")
    ask(parent, [], 1)
    paid.clear()  # The parent's context was cached before the job began.
    if way == "inline":
        history = read(parent, [])
    else:
        history = then(ask(parent, [], job.prompt), job.report)
        read(text(job.subagent, "to"), then([], job.prompt))
        history = then(ask(parent, history, job.call))
    for _ in range(job.later_turns):
        history = then(ask(parent, history, job.call))
    return sum(paid)


@pytest.mark.parametrize(
    ("files", "model", "job", "way"),
    [
        (3, "claude-sonnet-5-6", Job(parent=12_000, subagent=7_000, file=2_300, later_turns=4), "inline"),
        (15, MODEL, Job(parent=55_000, subagent=5_000, file=3_100, report=900), "delegated"),
        (9, "claude-sonnet-5-6", Job(parent=80_000, file=1_500, seconds_a_turn=45), "inline"),
    ],
)
def test_following_the_rule_on_the_simulated_client_costs_what_was_promised(files, model, job, way):
    parts = advice(files, model, job)
    promised = dict(re.findall(r"(inline|delegated) +[\d,]+ +\$([\d.]+)", parts[1].text))
    paid = {each: simulated_bill(files, model, job, each) for each in ("inline", "delegated")}
    assert paid == pytest.approx({each: float(usd) for each, usd in promised.items()}, rel=0.02)
    assert min(paid, key=paid.get) == way
    assert ruled(parts)[files] == {"inline": "read them yourself", "delegated": "use a subagent"}[way]


def test_the_documented_functions_replay_the_recordings(capsys):
    client, model = ctxlab.connect("recorded"), "smollm3-3b"
    handoffs = ctxlab.accuracy(delegation.handoffs(client, model, delegation.cases(40)), "way")
    assert handoffs["correct"].tolist() == [40, 0, 40, 35]
    rounds = verifiers.generate_and_verify(client, model, verifiers.orders(60), verifiers.LENSES)
    right = rounds.query("outcome == 'correct'").groupby(["verifier", "round"]).size()
    assert right.tolist() == [33, 33, 33, 33, 33, 34, 34, 34, 33, 46, 46, 46]
    assert "FAILED" not in capsys.readouterr().out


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
