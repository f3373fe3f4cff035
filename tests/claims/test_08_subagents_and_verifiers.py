import json
import re

import pytest
from executed import figures_in
from playwright.sync_api import expect

import ctxlab
from ctxlab.accounting.models import model
from ctxlab.course import agents
from ctxlab.experiments.delegation import Job, bills

JOB = {
    "files": 12, "file_tokens": 4_000, "parent_tokens": 30_000, "subagent_tokens": 10_000,
    "report_tokens": 600, "later_turns": 10, "seconds_a_turn": 10, "model": "claude-sonnet-5-6",
    "cache": True, "compare_up_to": 40,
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


def test_the_loop_ends_in_three_ways(lesson):
    assert (
        "build_status was called smollm3-3b (recorded, end_turn): The build of main is still" in lesson.output
    )
    assert f"{'build_status was called ' * 4}stopped with turn_limit" in lesson.output
    assert "cut off (simulated): stopped with max_tokens" in lesson.output


def test_the_parent_on_screen_delegates_and_finishes_with_the_right_depot(lesson):
    assert f"parent to subagent: The customer is in {lesson.case.city}." in lesson.output
    assert lesson.ended == "end_turn" and lesson.case.depots[lesson.case.city] in lesson.told
    replies = lesson.handoffs.query("case == 1").set_index("way")["reply"]
    assert f"subagent: {replies['fact left out']}" in lesson.output


def test_the_recorded_handoffs_against_a_count_of_the_replies(lesson):
    def names_only_the_depot(row):
        case, numbers = lesson.cases[row.case], re.findall(r"\d+", row.reply)
        return [depot for depot in case.depots.values() if depot in numbers] == [case.depots[case.city]]

    finished = lesson.handoffs[[reply.stop_reason == "end_turn" for reply in lesson.handoffs["message"]]]
    right = finished[finished.apply(names_only_the_depot, axis=1)]["way"].value_counts().to_dict()
    assert right == {"inline": 40, "fact included": 40, "parent's own prompt": 35}
    assert "40 of 40 with the fact, 0 of 40 without" in lesson.output
    assert "finished in 35 of 40 cases" in lesson.output and "In 4 it was still calling" in lesson.output


def test_the_schema_mends_drafts_that_a_second_look_does_not(lesson):
    last = lesson.rounds[lesson.rounds["round"] == 4]
    right = [
        json.loads(re.search(r"{.*}", row.draft, re.S)[0]) == lesson.orders[row.task].answer
        for row in last.itertuples()
    ]
    assert last[right]["verifier"].value_counts().to_dict() == {"none": 33, "same prompt": 34, "schema": 46}
    assert "is 22 points higher (95% interval 10 to 32; 60 orders)" in lesson.output
    assert lesson.output.count(": passed") == 4 and ": failed" not in lesson.output


def test_the_schema_mends_one_kind_of_order_and_misses_a_missing_phone(lesson):
    assert "reference 0 of 15 0 of 15 13 of 15" in lesson.output
    assert "phone 3 of 15 4 of 15 3 of 15" in lesson.output and "phone is missing" in lesson.output


def test_no_subagent_guessed_without_the_city(lesson):
    replies = lesson.handoffs.query("way == 'fact left out'")["reply"]
    flagged = replies.str.contains("depends on which city|not specified").sum()
    assert f"{flagged} of 40 replies said that they could not tell, and 0 answered" in lesson.output


def test_leaving_the_fact_out_clearly_costs_accuracy(lesson):
    effect = ctxlab.paired(lesson.handoffs, "way", on="case", baseline="fact included").set_index("way")
    assert effect.at["fact left out", "high"] < 0
    assert f"accuracy is {-100 * effect.at['fact left out', 'difference']:.0f} points lower" in lesson.output


def test_the_bills_agree_with_arithmetic(lesson):
    usd = lesson.bills.set_index(["files", "way"])["usd"]
    for files in (1, 4, 27, 28, 40):
        assert (usd[files, "inline"], usd[files, "delegated"]) == pytest.approx(by_hand(files))
    assert "Result: It rises." in lesson.output
    assert lesson.bills.query("way == 'delegated'")["context"].nunique() == 1


def test_the_job_and_its_cliff_are_as_the_prose_says(lesson):
    job = lesson.job
    assert f"that takes {agents.savings(lesson.bills).diff().idxmin()} files" in lesson.prose
    for typed in (
        f"with {job.parent:,} tokens in its cache",
        f"files of {job.file:,} tokens",
        f"a {job.report}-token report",
        f"a {job.prompt}-token prompt",
        f"cache {job.subagent:,} tokens",
    ):
        assert typed in lesson.prose


def test_every_range_in_which_delegating_pays_is_stated(lesson):
    costs = {files: by_hand(files, parent=100_000, later=0) for files in range(1, 41)}
    assert [files for files, (inline, away) in costs.items() if away < inline] == [
        *range(5, 28),
        *range(32, 41),
    ]
    said = advice(lesson, parent_tokens=100_000, later_turns=0, files=30)
    assert (
        "pays at 5 to 27 files, and 32 or more files" in said
        and "reading 5 to 27 files, or 32 or more" in said
    )
    assert f"costs ${costs[30][1] - costs[30][0]:.3f} more" in said


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"subagent_tokens": 150_000}, "pays at none"),
        ({"model": "claude-haiku-4-5", "parent_tokens": 180_000}, "Only delegating fits"),
        ({"model": "claude-haiku-4-5", "subagent_tokens": 180_000}, "Only reading inline fits"),
        ({"model": "claude-haiku-4-5", "file_tokens": 50_000}, "Neither way fits"),
        ({"model": "claude-haiku-4-5", "parent_tokens": 300_000}, "Not even one file fits"),
        # 33,000 + 40 × 4,150 + 600 + 9 × 150 is past the window, and one file fewer is not.
        (
            {"model": "claude-haiku-4-5", "subagent_tokens": 199_000, "parent_tokens": 33_000},
            "up to 39 files",
        ),
    ],
)
def test_a_job_that_never_pays_or_does_not_fit(lesson, changes, said):
    assert said in advice(lesson, **changes)


def test_a_range_ends_where_the_window_is_full():
    rows = bills(range(1, 9), "claude-haiku-4-5", Job(file=40_000))
    assert agents.when_it_pays(rows) == "1 to 4 files"


def test_each_limit_refuses_what_is_past_it(lesson):
    depth, concurrency, budget = lesson.limits.to_dict("records")
    assert (depth["ran"], concurrency["ran"]) == (3, 20) and 0 < budget["ran"] < budget["asked for"]
    told = lesson.limits["the rest were told"]
    assert all(word in text for word, text in zip(("depth", "Concurrent", "Budget"), told, strict=True))


def test_the_order_on_screen_is_revised_and_then_accepted(lesson):
    assert len(lesson.conversation) == 3 and lesson.feedback is None


def test_how_the_two_verifiers_are_paid_for(lesson):
    first, last = (lesson.rounds[lesson.rounds["round"] == n].set_index(["verifier", "task"]) for n in (1, 4))
    drafted = first.loc["none", "outcome"].isin(["correct", "wrong"])
    assert (last.loc["same prompt", "calls"][drafted] >= 2).all()
    assert (last.loc["schema", "calls"][first.loc["schema", "valid"]] == 1).all()
    was_right, is_right = (rows.loc["schema", "outcome"] == "correct" for rows in (first, last))
    assert f"schema fixed {(is_right & ~was_right).sum()} of the drafts and broke 0" in lesson.output


def test_the_findings_follow_the_run(lesson):
    """The same cells under other outcomes: every draft is right, and the subagent guesses."""
    perfect = lesson.rounds.assign(outcome="correct")
    assert all("fixed 0 of the drafts" in verdict.text for verdict in agents.verdicts(perfect)[:2])
    assert agents.slipped_through(perfect, lesson.orders)[0].text.startswith("No draft was still wrong")
    guessing = lesson.handoffs.assign(outcome="wrong", reply="Depot 123.")
    assert "and 40 answered anyway" in agents.handoff(guessing, lesson.cases)[2].text


def test_the_figures_in_the_solutions(lesson):
    tokens, usd, turns = figures_in(agents.carrying.working)
    assert usd == model(agents.CLAUDE).cache_read and f"costs ${usd:.2f} a million" in lesson.prose
    assert agents.carrying.expected() == pytest.approx(tokens * usd * turns / 1e6)
    assert sum(figures_in(agents.fan_out.working)) == agents.fan_out.expected()


@pytest.mark.system
def test_in_a_browser_the_reader_types_a_job_and_changes_numbers(reader):
    reader.run("08")
    result = reader.set(later_turns=0, parent_tokens="100,000")
    expect(result).to_contain_text("5 to 27 files, and 32 or more files")
    inline, delegated = by_hand(53, file=2_300, parent=71_000, later=17)
    result = reader.set(files=53, file_tokens=2_300, parent_tokens="71k", later_turns=17)
    for text in (f"saves ${inline - delegated:.3f}", f"${inline:.3f}", f"${delegated:.3f}"):
        expect(result).to_contain_text(text)

    reader.edit("case_count = 40", "case_count = 1")
    reader.edit("order_count = 60", "order_count = 2")
    reader.edit("range(1, 41)", "range(1, 3)")
    reader.edit("max_concurrent=20", "max_concurrent=2")
    reader.command("notebook:run-all-cells")
    expect(reader.cell("trip_limits")).to_contain_text("Concurrent subagent limit reached (2)")
    assert reader.page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts() == []
