"""Cases, arms and a score; and the table and figure made of their rows. The server's answers are scripted."""

import re
from dataclasses import dataclass

import pandas as pd
import pytest
from loopback import ask, message

import ctxlab
from ctxlab.agent.catalogue import all_tools, load_catalogue
from ctxlab.agent.tool_search import deferred, server_search
from ctxlab.experiments.rounds import grouped
from ctxlab.experiments.scoring import text_of
from ctxlab.sources.budget import BudgetExceeded
from ctxlab.views import style

CASES = [{"question": f"What is {n} doubled?", "answer": 2 * n, "notes": [n]} for n in range(20)]
ARMS = {
    "terse": lambda case: ask(case["question"], system="Terse."),
    "careful": lambda case: ask(case["question"], system="Careful."),
}


def right(case, reply):
    return text_of(reply) == str(case["answer"])


def doubles(body, headers):
    """Terse gets the odd numbers wrong."""
    n = int(re.search(r"\d+", body["messages"][0]["content"])[0])
    return message(str(2 * n + (n % 2 and body.get("system") == "Terse.")))


@pytest.fixture
def rows(server):
    server.answer = doubles
    return ctxlab.evaluate(server.connect(), CASES, ARMS, right)


def test_there_is_a_row_for_each_case_and_arm_with_the_cases_plain_fields(rows):
    assert rows[["case", "arm", "answer", "outcome"]][2:4].values.tolist() == [
        [1, "terse", 2, "wrong"],
        [1, "careful", 2, "correct"],
    ]
    assert len(rows) == 40 and "notes" not in rows
    assert rows["usd"].tolist() == pytest.approx([(20 * 1 + 10 * 5) / 1e6] * 40)


def test_a_second_run_is_free_and_the_same(rows, server):
    again = ctxlab.evaluate(server.connect(budget_usd=0), CASES, ARMS, right)
    assert len(server.requests) == 40 and again["outcome"].equals(rows["outcome"])
    assert ctxlab.evaluate(server.connect(), CASES, ARMS, right, plan_only=True).requests == 0


@dataclass
class Sum:
    input: str
    answer: int


@pytest.mark.parametrize(
    "cases", [[Sum("Double 4", 8)], pd.DataFrame({"input": ["Double 4"], "answer": [8]})]
)
def test_a_field_named_like_a_column_is_kept_beside_it(cases, server):
    server.answer = doubles
    arm = {"a": lambda case: ask(case.input if isinstance(case, Sum) else case["input"])}
    (row,) = ctxlab.evaluate(
        server.connect(), cases, arm, lambda _, reply: text_of(reply) == "8"
    ).itertuples()
    assert (row.case_input, row.input, row.answer, row.outcome) == ("Double 4", 20, 8, "correct")


def test_an_empty_cell_of_a_dataframe_reaches_the_arm_as_none(server):
    cases, seen = pd.DataFrame({"needs": ["a", None], "n": [1, None]}), []
    ctxlab.evaluate(server.connect(), cases, {"a": lambda case: seen.append(case) or ask()}, lambda *_: True)
    assert seen[1] == {"needs": None, "n": None}


def twice(case):
    first = yield ask(case["question"])
    yield ask(f"Now double {text_of(first)}")


def test_an_arm_of_several_steps_is_scored_on_its_last_and_billed_for_all(server):
    server.answer, scored = doubles, []
    rows = ctxlab.evaluate(server.connect(), CASES[3:4], {"a": twice}, lambda _, r: not scored.append(r))
    assert [text_of(reply) for reply in scored] == ["12"] == rows["reply"].tolist()
    assert [text_of(reply) for reply in rows["replies"][0]] == ["6", "12"]
    assert (rows["tokens"][0], rows["input"][0], rows["usd"][0]) == (20, 40, pytest.approx(140e-6))


@pytest.mark.parametrize(
    ("first", "outcome"),
    [(400, "error"), (message("6", stop_reason="max_tokens"), "truncated"),
     (message("6", stop_reason="refusal"), "refused")],
)  # fmt: skip
def test_a_step_that_does_not_finish_ends_the_arm_unscored(first, outcome, server):
    server.script = [first]
    rows = ctxlab.evaluate(server.connect(), CASES[:1], {"a": twice}, lambda *_: 1 / 0)
    assert rows["outcome"].tolist() == [outcome] and len(server.requests) == 1


def test_a_paused_turn_is_handed_to_the_arm(server):
    server.script = [message("3", stop_reason="pause_turn"), message("6")]
    assert ctxlab.evaluate(server.connect(), CASES[3:4], {"a": twice}, right)["outcome"][0] == "correct"


def test_a_score_may_ask_a_model(server):
    def judged(case, reply):
        return text_of((yield ask(f"Is {text_of(reply)} right?"))) == "yes"

    server.script = [message("0"), message("yes"), message("2"), message("y", stop_reason="max_tokens")]
    first, second = (
        ctxlab.evaluate(server.connect(), [case], {"a": ARMS["terse"]}, judged).iloc[0] for case in CASES[:2]
    )
    assert (first["outcome"], first["reply"], first["verdict"]) == ("correct", "0", "yes")
    assert first["usd"] == first["judge_usd"] == pytest.approx(70e-6)
    assert (second["outcome"], second["error"]) == ("error", "no verdict: truncated")


def test_repeats_are_separate_samples(server):
    rows = ctxlab.evaluate(server.connect(), CASES[:1], {"a": ARMS["terse"]}, right, repeats=3)
    assert rows["repeat"].tolist() == [0, 1, 2] and rows["reply"].nunique() == 3


def test_a_batch_is_half_price(server):
    server.answer = doubles
    rows = ctxlab.evaluate(server.connect(), CASES, ARMS, right, batch=True)
    assert len(server.batches) == 1 and rows["usd"].sum() == pytest.approx(40 * 35e-6)


def test_the_plan_sends_nothing_and_the_budget_stops_the_run(server):
    planned = ctxlab.evaluate(server.connect(), CASES, ARMS, right, plan_only=True)
    assert (planned.requests, server.requests) == (40, []) and "Later steps" not in repr(planned)
    assert "Later steps" in repr(
        ctxlab.evaluate(server.connect(), CASES, {"a": twice}, right, plan_only=True)
    )
    with pytest.raises(BudgetExceeded):
        ctxlab.evaluate(server.connect(budget_usd=0), CASES, ARMS, right)


def test_requests_go_in_the_group_of_the_longest_cached_prefix_that_they_share():
    def cached(text):
        return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}

    def trial(document, question):
        content = [cached(document), cached(question)]
        return ctxlab.Trial(ask(content, system=[cached("Rules")]), bool)

    trials = [trial("a", "1"), trial("b", "1"), trial("a", "2"), trial("b", "2"), ctxlab.Trial(ask(), bool)]
    a, b, also_a, also_b, none = (each.group for each in grouped(trials))
    assert a == also_a != b == also_b and none is None


def test_every_run_reports_both_checks_and_failed_replies(server, capsys):
    server.answer = doubles
    ctxlab.evaluate(server.connect(), CASES, ARMS, right)
    printed = capsys.readouterr().out
    assert "Check 1 passed" in printed and "100% at its best (arm careful)" in printed
    assert "Check 2 passed" in printed and "What is 1 doubled? (expected: 2)\n    wrong: 3" in printed
    ctxlab.evaluate(server.connect(), CASES, ARMS, right, easiest="arm == 'terse'")
    assert "Check 1 FAILED: the model scores 50%" in capsys.readouterr().out


def test_replies_cut_off_in_one_arm_fail_the_check_however_many_other_arms_finish(server, capsys):
    server.answer = lambda body, _: message(
        stop_reason="max_tokens" if body["system"] == "0 1" else "end_turn"
    )
    arms = {n: lambda case, n=n: ask(system=f"{n} {int(case['answer'] < 4)}") for n in range(9)}
    ctxlab.evaluate(server.connect(), CASES, arms, lambda *_: True)
    assert "Check 2 FAILED: 2 of 20 replies were cut off (arm 0)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"cases": []}, "no cases"), ({"cases": "cases.csv"}, "not a str"), ({"arms": {}}, "arms takes"),
     ({"arms": {"a": ask()}}, "arms takes"), ({"arms": {"a": print}}, "arm 'a' must give a dict"),
     ({"arms": {"a": lambda case: (each for each in ())}}, "made no request"),
     ({"score": None}, "score takes"), ({"score": lambda reply: True}, "score takes"),
     ({"repeats": 0}, "repeats must"), ({"easiest": "size == 5"}, "not a query"),
     ({"easiest": "arm == 'x'"}, "No trial matches")],
)  # fmt: skip
def test_a_mistake_is_named_before_anything_is_sent(changes, words, server):
    with pytest.raises(ValueError, match=words):
        ctxlab.evaluate(server.connect(), **{"cases": CASES, "arms": ARMS, "score": right} | changes)
    assert not server.requests


def test_the_table_gives_each_arm_against_the_first(rows):
    lines = [" ".join(line.split()) for line in ctxlab.compare(rows).text.splitlines()]
    low, high = (
        round(100 * end)
        for end in ctxlab.paired(rows, "arm", on="case", baseline="terse").loc[0, "low":"high"]
    )
    assert lines[1:3] == [
        "terse 50% (10 of 20) 20 $0.000070",
        f"careful 100% (20 of 20) +50 (+{low} to +{high}) 20 $0.000070",
    ]
    assert lines[3].startswith("Live: claude-haiku-4-5.")


def test_the_table_calls_a_null_result_one_and_counts_what_was_not_scored(rows):
    rows.loc[0, ["outcome", "error"]] = "error", "<b>Overloaded"
    shown = ctxlab.compare(rows.assign(even=rows["case"] % 2 == 0), by="even", baseline="careful")
    assert shown.text.count("no clear difference") == 1 and "not scored" in shown.text
    assert "1 of 40 trials FAILED" in shown.text and "<b>" not in shown.html


def test_a_free_models_tokens_can_be_priced_as_claudes(rows):
    free = rows.assign(usd=0.0, input=1_000, cache_read=4_000, output=100)
    assert "cost" not in ctxlab.compare(free).text and len(ctxlab.plot(free).axes) == 1
    assert "$0.011" in ctxlab.compare(free, priced_as="claude-sonnet-5-6").text  # 5,000 at $2, 100 at $10.
    made = ctxlab.plot(free, priced_as="claude-sonnet-5-6")
    assert made.axes[1].patches[0].get_width() == pytest.approx(0.011) and "calculated" in made.get_label()


def test_named_arms_are_drawn_as_bars(rows):
    made = ctxlab.plot(rows)
    assert [bar.get_width() for bar in made.axes[0].patches] == [0.5, 1]
    assert made.get_suptitle() == "Accuracy goes from 50% (terse) to 100% (careful)" and style.png(made)


def test_points_are_joined_in_the_order_of_x_and_panels_share_their_scales(rows):
    rows = rows.assign(
        turn=50 - rows["case"] % 2 * 40, tokens=rows["case"] % 2 * 100 + 10, late=rows["case"] > 9
    )
    first, second = ctxlab.plot(rows, x="turn", panels="late").axes
    assert [line.get_xydata().tolist() for line in first.lines] == [[[10, 0], [50, 1]], [[10, 1], [50, 1]]]
    assert first.get_shared_y_axes().joined(first, second) and second.get_title("left") == "True"
    with pytest.raises(ValueError, match="20 values"):
        ctxlab.plot(rows, panels="case")


@pytest.mark.parametrize(
    ("names", "options"), [((1, 2), {}), ((False, True), {}), (("a", "b"), {"by": "model"})]
)
def test_a_figure_never_pools_arms_whose_prompts_are_as_long(rows, names, options):
    rows["arm"] = rows["arm"].map(dict(zip(ARMS, names, strict=True)))
    ax = ctxlab.plot(rows, y="accuracy", **options).axes[0]
    assert list(ax.lines[0].get_ydata() if ax.lines else (bar.get_width() for bar in ax.patches)) == [0.5, 1]


def test_each_length_is_one_point_and_other_columns_get_a_line_for_each_arm(rows):
    rows = rows.assign(arm=rows["arm"].map({"terse": 500, "careful": 2_000}), late=rows["case"] // 10)
    rows["tokens"] = rows["arm"] + 400 * rows["late"]
    assert ctxlab.plot(rows).axes[0].lines[0].get_xydata().tolist() == [[700, 0.5], [2_200, 1]]
    assert [list(line.get_ydata()) for line in ctxlab.plot(rows, x="late").axes[0].lines] == [
        [0.5] * 2,
        [1] * 2,
    ]


def test_cases_may_have_the_fields_of_a_probe_and_arms_any_name(rows):
    rows = rows.assign(policy="fire", turn=1, conversation=rows["case"] // 10)
    assert [bar.get_width() for bar in ctxlab.plot(rows).axes[0].patches] == [0.5, 1]
    shown = ctxlab.compare(rows.assign(arm=[(name, 1) for name in rows["arm"]])).text
    assert "+50" in shown and "conversation" not in shown
    assert "brackets" not in ctxlab.compare(rows[rows["arm"] == "terse"]).text


def test_asking_again_does_not_narrow_the_interval_of_an_accuracy(rows, server, capsys):
    again = ctxlab.evaluate(server.connect(), CASES, {"terse": ARMS["terse"]}, right, repeats=2)
    once, twice = (ctxlab.accuracy(each, "arm").iloc[0] for each in (rows, again))
    assert twice["n"] == 40 and (twice["low"], twice["high"]) == pytest.approx((once["low"], once["high"]))
    assert "case 3:" in capsys.readouterr().out.rpartition("Check 2")[2]  # Not case 1 twice.


def test_refusals_are_reported(server, capsys):
    server.script = [message("0"), message("No.", stop_reason="refusal")]
    ctxlab.evaluate(server.connect(), CASES[:2], {"a": ARMS["terse"]}, right, concurrency=1)
    printed = capsys.readouterr().out
    assert "1 of 2 requests were REFUSED" in printed and "refused: No." in printed


def test_short_steps_are_not_priced_as_one_long_prompt(server):
    tiered = "claude-haiku-5-5"
    server.answer = lambda body, headers: message("6", input_tokens=60_000, output_tokens=0)
    rows = ctxlab.evaluate(server.connect(), CASES[3:4], {"a": twice}, right)
    one_step = ctxlab.cost(message(model=tiered, input_tokens=60_000, output_tokens=0))
    assert ctxlab.cost(message(model=tiered, input_tokens=120_000, output_tokens=0)) > 2.1 * one_step
    assert f"${2 * one_step:.3f}\n" in ctxlab.compare(rows, priced_as=tiered).text


def test_the_plan_allows_for_the_apis_tool_search():
    tools = [server_search("bm25"), *deferred(all_tools(load_catalogue()))]
    request = ask("Silence the HighCPU alert.", model="claude-sonnet-5-6", tools=tools)
    billed = ctxlab.connect("simulated").messages.create(**request).usage.input_tokens
    assert billed <= ctxlab.plan(ctxlab.connect(), [ctxlab.Trial(request, bool)]).tokens < 1.5 * billed
