"""The context-rot tasks are fair: same items at every length, nothing repeated, nothing given away."""

import math
import re

import pandas as pd
import pytest
from anthropic.types import Message
from loopback import message

import ctxlab
from ctxlab.accounting import models, rules
from ctxlab.course.rot import effective_length, published, question_cost
from ctxlab.experiments import needles, rot
from ctxlab.experiments.intervals import accuracy
from ctxlab.experiments.scoring import ANSWER_LINE, mentions
from ctxlab.experiments.sweep import sweep

LOCAL = "smollm2-360m"
CURRENT = ["claude-haiku-5-5", "claude-sonnet-5-6", "claude-opus-5-6", "claude-fable-5-2"]


def notes(trial):
    return trial.request["messages"][0]["content"][0]["text"]


@pytest.mark.parametrize("filler", ["unrelated", "related"])
@pytest.mark.parametrize("task", needles.TASKS)
def test_each_length_holds_the_same_items_once_and_at_their_depth(task, filler):
    short, long = (rot.trials(LOCAL, [task], [length], documents=2, filler=filler) for length in (600, 6_000))
    for brief, trial in zip(short, long, strict=True):
        assert {**brief.labels, "length": 0} == {**trial.labels, "length": 0}
        lines, answer = notes(trial).strip().splitlines(), trial.labels["answer"]
        assert len(lines) == len(set(lines))
        if answer is None:
            role = re.search(r"the (\w+)", trial.labels["question"])[1]
            assert not mentions(notes(trial), role)
        else:
            assert [line for line in lines if mentions(line, answer)] == [trial.labels["needle"]]
            assert lines.index(trial.labels["needle"]) / len(lines) == pytest.approx(
                trial.labels["depth"], abs=0.04
            )


@pytest.mark.parametrize("depth", [None, 0, 1])
def test_the_latest_value_comes_last(depth):
    made = rot.trials(LOCAL, ["latest"], [250], documents=1, distractors=4, depth=depth)
    for trial, item in zip(made, needles.items("latest", distractors=4), strict=True):
        assert len(item.earlier) == 4
        assert all(notes(trial).index(old) < notes(trial).index(item.needle) for old in item.earlier)


def test_a_paraphrase_shares_no_key_word_with_its_needle():
    for item in (item for seed in range(8) for item in needles.items("paraphrase", seed)):
        asked, told = (set(re.findall(r"\w{4,}", text.lower())) for text in (item.question, item.needle))
        assert not asked & told


def test_a_reply_that_lists_candidates_is_wrong():
    trial = rot.trials(LOCAL, ["literal"], [250], documents=1)[0]
    answer = trial.labels["answer"]
    replies = (f"In {answer}.", f"{answer}, Oslo or Lima.", "Unknown.")
    assert [trial.score(Message(**message(reply))) for reply in replies] == ["correct", "wrong", "abstained"]


@pytest.mark.parametrize("name", [*CURRENT, "claude-haiku-4-5", "claude-sonnet-5-5", "claude-opus-4-6"])
@pytest.mark.parametrize("filler", ["unrelated", "related"])
def test_presets_reach_the_window_and_are_accepted(name, filler):
    request = rot.trials(name, ["two hops"], [10_000], documents=1, filler=filler)[0].request
    rules.check(request, [])
    window, edge = models.model(name).window, rot.lengths_for(name, "full")[-1]
    assert 0.9 * window < ctxlab.count_tokens(request) / 10_000 * edge < window - request["max_tokens"]


@pytest.mark.parametrize("filler", ["unrelated", "related"])
def test_there_is_filler_enough_for_a_million_tokens(filler):
    lines = notes(rot.trials(CURRENT[0], ["literal"], [960_000], documents=1, filler=filler)[0]).splitlines()
    assert len(set(lines)) == len(lines) > 40_000


@pytest.mark.parametrize("name", CURRENT)
def test_sharing_a_document_costs_under_a_quarter(name):
    client = ctxlab.connect("simulated")
    made = rot.trials(name, ["literal"], [16_000], documents=1)
    paid = sum(ctxlab.cost(client.messages.create(**trial.request)) for trial in made)
    uncached, cached = map(float, re.findall(r"\$([\d.]+)", question_cost(16_000, 10, 12, name).text))
    assert paid < 0.25 * uncached and paid == pytest.approx(cached, rel=0.15)


def test_own_text_is_used_once_and_running_out_is_an_error():
    text = " ".join(f"Line {number % 400} says nothing." for number in range(900))
    asked = [needles.Item("Who?", "Priya", "It is Priya.")]
    lines = notes(rot.own_trials(LOCAL, text, asked, [1_000], documents=1)[0]).strip().splitlines()
    assert len(lines) == len(set(lines)) and "It is Priya." in lines
    with pytest.raises(ValueError, match="never repeated"):
        rot.own_trials(LOCAL, text, asked, [8_000])


@pytest.mark.parametrize(
    "arguments",
    [{"tasks": ["nope"]}, {"lengths": [9_000]}, {"depth": 2}, {"filler": "x"}, {"distractors": 99}],
)
def test_bad_controls_are_refused(arguments):
    with pytest.raises(ValueError, match=r"must be|does not fit"):
        rot.trials(LOCAL, **arguments)


def test_effective_length_ends_at_the_first_fall():
    curve = pd.DataFrame({"tokens": [1, 2, 4, 8], "accuracy": [1.0, 0.85, 0.8, 0.9]})
    assert effective_length(curve) == 2
    assert math.isnan(effective_length(curve.assign(accuracy=0.1)))


def test_the_shipped_sweep_is_whole():
    rows = sweep(ctxlab.connect(), rot.trials(LOCAL, needles.TASKS[:4]))
    curves = accuracy(rows, ["task", "length"], "document")
    assert len(rows) == 40 * len(curves) == 800
    assert curves.tokens.min() < 260 and curves.groupby("task").tokens.max().min() > 6_000
    assert curves.error.sum() == 0


def test_published_figures_match_their_source(shared):
    ours = published()
    assert len(ours.merge(pd.read_csv(shared / "published" / "long_context.csv"))) == len(ours) > 0


def test_the_ladder_asks_eighty_questions_a_point_of_eight_shared_documents():
    made = rot.ladder("smollm3-3b")
    points = pd.DataFrame([trial.labels for trial in made]).groupby(["task", "filler", "length"])
    assert (points.ngroups, set(points.size()), set(points.document.nunique())) == (18, {80}, {8})
    assert len({notes(trial) for trial in made}) == 8 * 6


def follow(text, question):
    """Answer a hard question from the notes alone, as a careful reader would."""
    role = re.search(r"the (\w+) (?!of)\w+", question.replace("the manager of ", ""))[1]
    if "note on it" in question:
        place = needles._ORDINALS.index(re.search(r"by the (\w+) note", question)[1])
        return re.findall(rf"^The {role} now .* (\w+)\.$", text, re.MULTILINE)[place]
    name = re.search(rf"(\w+) is the {role}\.", text)[1]
    for _ in range(question.count("manager")):
        (name,) = re.findall(rf"The manager of {name} is (\w+)\.", text)
    (answer,) = re.findall(rf"^{name} (?!is ).* (\w+)\.$", text, re.MULTILINE)
    return answer


@pytest.mark.parametrize("depth", [None, 0, 1])
@pytest.mark.parametrize(("distractors", "hops"), [(0, 2), (7, 5), (10, 12)])
def test_the_dial_has_one_right_answer_at_every_setting(distractors, hops, depth):
    difficulty = {"distractors": distractors, "hops": hops, "depth": depth, "filler": "related"}
    for trial in rot.trials(CURRENT[0], needles.HARD_TASKS, [4_000], documents=2, **difficulty):
        assert follow(notes(trial), trial.labels["question"]) == trial.labels["answer"]


def test_claude_gets_the_hard_end():
    made = {trial.labels["task"]: trial for trial in rot.ladder(CURRENT[1], [4_000], documents=1)}
    assert made["chain"].labels["question"].count("manager") == 3
    assert notes(made["nth"]).count(" now ") == 10 * 8


def test_a_second_search_follows_the_hop_that_one_misses():
    whole = rot.trials("smollm3-3b", ["two hops"], [6_400], documents=1, filler="related", seed=100)

    def found(searches):
        sent = [trial.request["messages"][0]["content"] for trial in rot.searched(whole, searches)]
        assert max(text.count("\n") for text in sent) <= rot.SEARCH_LINES + 2
        return sum(trial.labels["needle"] in text for trial, text in zip(whole, sent, strict=True))

    assert found(1) < 5 and found(2) == 10


def test_own_items_take_numbers_and_lists_and_may_mention_each_other():
    asked = [
        needles.Item("Who approves refunds?", "Priya", "Priya in Leeds approves refunds.", ["Omar"]),
        needles.Item("Where is the depot?", "Leeds", "The depot is in Leeds.", "York"),
        needles.Item("How many were lost?", 0, "We lost 0 parcels.", [12]),
    ]
    text = " ".join(f"Line {number} says nothing." for number in range(400))
    who, where, count = rot.own_trials(LOCAL, text, asked, [500], documents=1)
    cases = [(who, asked[0].needle), (who, "Priya or Omar"), (where, "Leeds, York"), (count, "Zero.")]
    scores = [trial.score(Message(**message(reply))) for trial, reply in cases]
    assert scores == ["correct", "wrong", "wrong", "correct"]
    with pytest.raises(ValueError, match="a text or a number"):
        needles.Item("Who?", "Priya", rivals=[" "])


def test_own_text_with_no_full_stops_still_gives_each_length():
    text, asked = " ".join(map(str, range(40_000))), [needles.Item("Who?", "Priya", "It is Priya.")]
    short, long = rot.own_trials(LOCAL, text, asked, [500, 4_000], documents=1)
    assert [ctxlab.count_tokens(trial.request) for trial in (short, long)] == pytest.approx(
        [500, 4_000], abs=300
    )


def test_claude_and_own_questions_are_asked_for_an_answer_line_with_room_for_it():
    text, asked = " ".join(map(str, range(4_000))), [needles.Item("Who?", "Priya", "It is Priya.")]
    made = [rot.ladder(CURRENT[0], [1_000], 1), rot.trials(CURRENT[1], lengths=[1_000])]
    for first, *_ in [*made, rot.own_trials(LOCAL, text, asked, [500])]:
        assert first.request["system"].endswith(ANSWER_LINE) and first.request["max_tokens"] >= 1_000
    assert rot.own_trials(LOCAL, text, asked, [500], max_tokens=77)[0].request["max_tokens"] == 77
    with pytest.raises(ValueError, match="needs a judge"):
        rot.own_trials(LOCAL, text, [needles.Item("Why?", "The disk was full.", "The disk was full.")], [500])


@pytest.mark.parametrize("task", ["one hop", "two hops", "chain", "nth"])
def test_the_facts_shown_beside_a_failure_are_enough_to_answer(task):
    for case in rot.cases([task], 1, **rot.HARD_SETTINGS):
        assert set(case.facts) <= set(rot.notes(case, CURRENT[0], 4_000).splitlines())
        told = (
            case.facts[-1][:-1].split()[-1]
            if task == "one hop"
            else follow("\n".join(case.facts), case.question)
        )
        assert told == case.answer
