import json
import re

import pytest
from executed import figures_in
from loopback import message
from playwright.sync_api import expect

import ctxlab
from ctxlab.accounting.models import model
from ctxlab.course import agents
from ctxlab.experiments import delegation, verifiers
from ctxlab.paths import PACKAGE

JOB = {
    "files": 12, "file_tokens": 4_000, "parent_tokens": 30_000, "subagent_tokens": 10_000,
    "report_tokens": 600, "later_turns": 10, "seconds_a_turn": 10, "model": "claude-sonnet-5-6",
    "cache": True,
}  # fmt: skip


def by_hand(files, file=4_000, parent=30_000, later=10):
    """The inline and the delegated bill on Sonnet 5.6, from its prices and no code of ours."""

    def session(cached, prompt, steps):
        usd = 0
        for output, result in steps:
            usd += cached * 0.1 + (prompt - cached) * 2.5 + output * 10
            cached, prompt = prompt, prompt + output + result
        return usd / 1e6

    reading, afterwards = [(150, file)] * files + [(600, 0)], [(150, 0)] * later
    still_cached = parent if (files + 2) * 10 < 300 else 0
    delegated = session(parent, parent, [(400, 600)]) + session(0, 10_400, reading)
    delegated += session(still_cached, parent + 1_000, [(150, 0), *afterwards])
    return session(parent, parent, reading + afterwards), delegated


def advice(lesson, **changes):
    return " ".join(part.text for part in lesson.my_job(**JOB | changes))


def right(rows):
    return rows[rows["outcome"] == "correct"]["arm"].value_counts().to_dict()


def json_in(reply):
    return json.loads(re.search(r"{.*}", reply.content[0].text, re.S)[0])


def test_the_loop_runs_on_the_simulated_client_and_ends_in_three_ways(lesson):
    client, calls = ctxlab.connect("simulated"), []
    tool = {"name": "ping", "description": "Ping a host.", "input_schema": {"type": "object"}}
    request = agents.settings("claude-haiku-5-5", 300) | {"tools": [tool]}

    def stop(**change):
        return lesson.agent(client, request | change, "Is db-2 up?", lambda c: calls.append(c.name) or "Up")[
            0
        ]

    assert (stop(), stop(max_tokens=5), calls) == ("end_turn", "max_tokens", [])
    assert stop(tool_choice={"type": "any"}) == "turn_limit" and calls == ["ping"] * 4


def test_the_parent_on_screen_delegates_and_finishes_with_the_right_depot(lesson):
    assert f"parent to subagent: {lesson.example['fact']}" in lesson.output
    assert lesson.ended == "end_turn" and lesson.example["answer"] in lesson.told


def test_the_recorded_handoffs_against_a_count_of_the_replies(lesson):
    def names_only_the_depot(row):
        case, numbers = lesson.cases[row.case], set(re.findall(r"\d+", row.reply))
        return row.message.stop_reason == "end_turn" and numbers & {row.answer, *case["rivals"]} == {
            row.answer
        }

    counted = lesson.handoffs[lesson.handoffs.apply(names_only_the_depot, axis=1)]["arm"].value_counts()
    assert counted.to_dict() == {"inline": 40, "fact included": 40}
    assert right(lesson.handoffs) == counted.to_dict() and len(lesson.cases) == 40
    assert "recorded run it got 0 of 40 right without the city, and 40 of 40 with it" in lesson.prose
    assert lesson.output.count(" passed: ") == 4 and "FAILED" not in lesson.output


def test_no_subagent_pretended_to_know_the_city(lesson):
    blind = lesson.handoffs.query("arm == 'fact left out'")
    assert blind["reply"].str.contains("depends on which city.*For example|not specified").all()
    assert {reply.stop_reason for reply in blind["message"]} == {"end_turn"}


def test_what_further_results_says_of_the_recorded_parent():
    rows = delegation.handoffs(ctxlab.connect("recorded"), "smollm3-3b", delegation.cases(40))
    own = rows.query('arm == "parent\'s own prompt"')
    page = (PACKAGE.parent / "docs" / "further-results.md").read_text(encoding="utf-8")

    def passed_on(row):
        calls = [str(b.input) for reply in row.replies for b in reply.content if b.type == "tool_use"]
        return row.fact.split()[-1].rstrip(".") in " ".join(calls)

    assert f"passed on the city in {own.apply(passed_on, axis=1).sum()} of 40 cases and got 35" in page
    misses = own.query("outcome != 'correct'")["message"]
    assert sorted(reply.stop_reason for reply in misses) == ["end_turn", *["tool_use"] * 4]
    effect = ctxlab.paired(rows, "arm", on="case", baseline="inline").set_index("arm")
    assert effect.at["fact left out", "high"] < 0 <= effect.at["parent's own prompt", "high"]


def test_the_schema_check_helps_and_the_second_look_makes_no_measurable_difference(lesson):
    rows = lesson.verified
    rows = rows.assign(
        ok=[json_in(row.message) == lesson.orders[row.case]["answer"] for row in rows.itertuples()]
    )
    ok = rows.pivot(index="case", columns="arm", values="ok")
    assert ok.sum().to_dict() == right(rows) == {"no verifier": 33, "second look": 34, "schema check": 46}
    first, fixed = ok["no verifier"], ok[~ok["no verifier"]].sum()
    assert f"recorded run, {(~first).sum()} of the {len(ok)} first drafts were wrong" in lesson.prose
    assert (
        f"fixed {fixed['schema check']} of them and the second look fixed {fixed['second look']}."
        in lesson.prose
    )
    assert ok[first].all(axis=None)
    effect = ctxlab.paired(rows, "arm", on="case", baseline="no verifier").set_index("arm")
    assert effect.at["second look", "low"] <= 0 < effect.at["schema check", "low"]


def test_how_the_two_verifiers_are_paid_for(lesson):
    look, schema = (lesson.verified.query(f"arm == '{arm}'") for arm in ("second look", "schema check"))
    assert (look["replies"].map(len) >= 2).all()
    for replies in schema["replies"]:
        assert (len(replies) == 1) == (lesson.schema_check([replies[0].content[0].text]) is None)
    for tokens in (["input", "cache_read"], ["output"]):
        assert look[tokens].sum(axis=None).sum() > schema[tokens].sum(axis=None).sum()


def test_every_fix_is_a_hyphen_and_the_schema_misses_a_missing_phone(lesson):
    schema = lesson.verified.query("arm == 'schema check' and outcome == 'correct'")
    fixes = [(json_in(replies[0]), json_in(replies[-1])) for replies in schema["replies"] if len(replies) > 1]
    assert f"All {len(fixes)} fixes were of one fault" in lesson.prose
    assert all(first | {"reference": first["reference"].replace("-", "")} == last for first, last in fixes)
    assert ("PO-47A", "PO47A") in [(first["reference"], last["reference"]) for first, last in fixes]
    kinds = [order["kind"] for order in lesson.orders]
    assert kinds.count("reference") == kinds.count("plain") == len(kinds) / 4
    phones = right(lesson.verified.query("kind == 'phone'"))
    assert phones["schema check"] == phones["no verifier"]
    shown = [
        (row.kind, json_in(row.message))
        for row in lesson.verified.query("arm == 'schema check' and outcome == 'wrong'").itertuples()
        if f"{row.text} {{" in lesson.output
    ]
    assert [(kind, "phone" in draft, "grams" in draft) for kind, draft in shown] == [("phone", False, True)]


def test_the_arms_on_screen_are_those_that_were_recorded(lesson):
    def ids(rows):
        return [[reply.id for reply in replies] for replies in rows["replies"]]

    client = ctxlab.connect("recorded")
    designed = delegation.handoffs(client, lesson.model, lesson.cases)
    assert ids(lesson.handoffs) == ids(designed[designed["arm"].isin(lesson.ways)])
    rounds = verifiers.generate_and_verify(client, lesson.model, lesson.orders, verifiers.LENSES)
    assert ids(lesson.verified) == ids(rounds.query("round == 4"))


def test_the_arms_take_a_readers_own_cases(lesson, server):
    """The server is scripted: it knows the plan only if it is told of it, and fixes a draft when asked."""

    def answer(body, _):
        said = json.dumps(body["messages"])
        if "Invoice" in said:
            return message('{"total": 12}' if "rejected" in said else '{"total": "12"}')
        return message("It allows 50 seats." if "Team" in said else "It allows 5 seats.")

    server.answer = answer
    case = {
        "system": "Team allows 50 seats. Solo allows 5.",
        "earlier": "We are on the Team plan.",
        "question": "How many seats do we get?",
        "fact": "The plan is Team.",
        "answer": "50",
        "rivals": ["5"],
    }
    rows = ctxlab.evaluate(server.connect(), [case], lesson.ways, lesson.names_the_answer)
    assert rows["outcome"].tolist() == ["correct", "wrong", "correct"]

    arm = lesson.checks["schema check"]
    arm.__globals__["schema_check"].__globals__["schema"] = {"properties": {"total": {"type": "integer"}}}
    invoice = {"text": "Invoice for 12 dollars.", "answer": {"total": 12}, "kind": "plain"}
    rows = ctxlab.evaluate(server.connect(), [invoice], lesson.checks, lesson.equals_the_answer)
    assert rows["outcome"].tolist() == ["wrong", "wrong", "correct"]


def test_the_bills_agree_with_arithmetic(lesson):
    usd = lesson.bills.set_index(["files", "way"])["usd"]
    for files in (1, 4, 27, 28, 40):
        assert (usd[files, "inline"], usd[files, "delegated"]) == pytest.approx(by_hand(files))
    assert "Result: It rises." in lesson.output
    assert lesson.bills.query("way == 'delegated'")["context"].nunique() == 1


def test_the_job_and_its_cliff_are_as_the_prose_says(lesson):
    job = lesson.job
    assert f"dips at {agents.savings(lesson.bills).diff().idxmin()} files" in lesson.prose
    pays = next(files for files in range(1, 41) if by_hand(files)[1] < by_hand(files)[0])
    assert f"in this job, from {pays} files" in lesson.prose and job.seconds_a_turn == 10
    for typed in (
        f"with {job.parent:,} tokens in its cache",
        f"files of {job.file:,} tokens",
        f"a {job.report}-token report",
        f"a {job.prompt}-token prompt",
        f"here {job.subagent:,} tokens",
        f"each turn writes {job.call} tokens",
    ):
        assert typed in lesson.prose


def test_every_range_in_which_delegating_pays_is_stated(lesson):
    costs = {files: by_hand(files, parent=100_000, later=0) for files in range(1, 41)}
    assert [files for files, (inline, away) in costs.items() if away < inline] == [
        *range(5, 28),
        *range(32, 41),
    ]
    said = advice(lesson, parent_tokens=100_000, later_turns=0, files=30)
    assert "5 to 27 files: use a subagent.\n- 28 to 31 files: read them yourself.\n- 32 to" in said
    assert f"costs ${costs[30][1] - costs[30][0]:.3f} more" in said


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"subagent_tokens": 150_000}, "1 to 233 files: read them yourself.\n- 234 or more files: split"),
        ({"model": "claude-haiku-4-5", "parent_tokens": 180_000}, "Only delegating fits"),
        ({"model": "claude-haiku-4-5", "subagent_tokens": 180_000}, "Only reading inline fits"),
        ({"model": "claude-haiku-4-5", "file_tokens": 50_000}, "Neither way fits"),
        ({"model": "claude-haiku-4-5", "parent_tokens": 300_000}, "1 or more files: split the task"),
        # 33,000 + 40 × 4,150 + 600 + 9 × 150 is past the window, and one file fewer is not.
        (
            {"model": "claude-haiku-4-5", "subagent_tokens": 199_000, "parent_tokens": 33_000},
            "1 to 39 files: read them yourself",
        ),
    ],
)
def test_a_job_that_never_pays_or_does_not_fit(lesson, changes, said):
    assert said in advice(lesson, **changes)


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("claude-sonnet-5-6", agents.Job(later_turns=0, seconds_a_turn=7)),
        ("claude-haiku-5-5", agents.Job(parent=90_000, subagent=60_000, file=7_000, seconds_a_turn=3)),
        ("claude-haiku-4-5", agents.Job(parent=500, subagent=60_000, file=2_000, later_turns=20)),
    ],
)
def test_the_rule_is_what_pricing_every_count_gives(name, job):
    *stretches, (last, way) = agents.best_ways(agents.bills(range(1, 251), name, job)).items()
    named = re.findall(r"^- (.*):", agents.advice(12, name, job)[-1].text, re.M)
    assert way == "neither"
    assert named == [*dict(stretches), last.replace("to 250", "or more")]


def test_the_figures_in_the_solutions(lesson):
    tokens, usd, turns = figures_in(agents.carrying.working)
    assert usd == model(lesson.CLAUDE).cache_read and f"costs ${usd:.2f} a million" in lesson.prose
    assert agents.carrying.expected() == pytest.approx(tokens * usd * turns / 1e6)


@pytest.mark.system
def test_in_a_browser_the_reader_types_a_job_and_changes_numbers(reader):
    reader.run("08")
    result = reader.set(later_turns=0, parent_tokens="100,000")
    expect(result).to_contain_text("28 to 31 files: read them yourself")
    inline, delegated = by_hand(53, file=2_300, parent=71_000, later=17)
    result = reader.set(files=53, file_tokens=2_300, parent_tokens="71k", later_turns=17)
    for text in (f"saves ${inline - delegated:.3f}", f"${inline:.3f}", f"${delegated:.3f}"):
        expect(result).to_contain_text(text)

    reader.edit("case_count = 40", "case_count = 1")
    reader.edit("order_count = 60", "order_count = 2")
    reader.edit("range(1, 41)", "range(1, 3)")
    reader.command("notebook:run-all-cells")
    expect(reader.cell("easiest=easiest")).to_contain_text("0 of 6 were cut off")
    assert reader.page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts() == []
