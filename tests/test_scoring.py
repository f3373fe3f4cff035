"""A right answer scores as people write it, and a list of guesses does not."""

import numpy as np
import pytest

from ctxlab.experiments.scoring import as_outcome, mentions, score_value

CITIES = ["Oslo", "Lima", "York", "New York"]


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("The code is now 4821 (changed from 1177)", "correct"),
        ("It changed from 1177 to 4821.", "correct"),
        ("It was 1177 and 2233 before, and is now **4821**.", "correct"),
        ("4,821, not 1177", "correct"),
        ("The code was 4821.", "correct"),
        ("答えは４８２１です", "correct"),
        ("It is 4821. Anything else?", "correct"),
        ("The code is 4821, do you need anything else?", "correct"),
        ("Not 1177 — 4821.", "correct"),
        ("4821, is there anything else?", "correct"),
        ("The notes give 1177, 4821 and then 2233, so the second is **4821**.", "correct"),
        ("The notes give 1177, 4821 and then 2233, so the second is **2233**.", "wrong"),
        ("The notes give **1177** and later **4821**.", "wrong"),
        ("**4821**, 1177", "wrong"),
        ("It is **4821**, though it might be 1177.", "wrong"),
        ("The code was updated to 1177 from 4821.", "wrong"),
        ("4821, 5555, 6666, 7777", "wrong"),
        ("It's 4821 or maybe 5555.", "wrong"),
        ("4821 → 1177", "wrong"),
        ("4821 was replaced by 1177.", "wrong"),
        ("It could be 4821, 5555 or 9999.", "wrong"),
        ("Either 5555 or 4,821", "wrong"),
        ("The code is now 1177 (changed from 4821)", "wrong"),
        ("It was 1177 or 4821.", "wrong"),
        ("Maybe it was 1177. Or maybe 4821.", "wrong"),
        ("1. 1177\n2. 4821", "wrong"),
        ("Could be 1177. Could be 4821.", "wrong"),
        ("It is not 4821.", "wrong"),
        ("48210", "wrong"),
        ("4821.5", "wrong"),
        ("-4821", "wrong"),
        ("Which code do you mean?", "abstained"),
        ("  ", "abstained"),
    ],
)
@pytest.mark.parametrize("kind", [str, int])
def test_a_code_with_earlier_values(reply, outcome, kind):
    assert score_value(reply, kind(4821), [kind(1177), kind(2233)]) == outcome


@pytest.mark.parametrize(
    ("reply", "answer", "outcome"),
    [
        ("田中さんです", "田中", "correct"),
        ("田中と佐藤です", "田中", "wrong"),
        ("田中か佐藤です", "田中", "wrong"),
        ("서울입니다", "서울", "correct"),
        ("_Oslo_", "Oslo", "correct"),
        ("Osloensis", "Oslo", "wrong"),
        ("She is from Oslo.", "Oslo", "correct"),
        ("Alice is from Lima and Bruno lives in Oslo.", "Oslo", "wrong"),
        ("New\nYork", "New York", "correct"),
        ("It costs $12.50.", 12.5, "correct"),
        ("It costs $12.55.", 12.5, "wrong"),
        ("There are three.", 3, "correct"),
        ("0", 0, "correct"),
        ("The time-out is 500ms.", 500, "correct"),
        ("500k", 500, "wrong"),
        ("45 days, or 6 weeks", 45, "correct"),
        ("30 days or 45 days", 45, "wrong"),
        ("Quantity five", 5, "correct"),
        ("Forty-five days", 45, "correct"),
        ("Forty-five days", 40, "wrong"),
        ("Forty-five days", 5, "wrong"),
        ("1,200,000.00 units", 1_200_000, "correct"),
        ("It fell to −4 degrees.", -4, "correct"),
        ("The notes don't say, but probably Lima.", None, "wrong"),
        ("Lima. The rest is unknown.", None, "wrong"),
        ("I don't have that information.", None, "correct"),
        ("The notes do not explicitly state where the doctor lives.", None, "correct"),
        ("Not sure, probably Oslo?", None, "wrong"),
        ("Is it Oslo?", None, "wrong"),
        ("It is not stated, but the only possibility is Oslo.", None, "wrong"),
        ("The doctor doesn't have a home.", None, "wrong"),
        ("The doctor lives in Paris, and nobody else does.", None, "wrong"),
        ("No one knows for sure, but the doctor lives in Paris.", None, "wrong"),
        ("Oslo is not the capital of Spain, but she lives there.", "Oslo", "correct"),
        ("In Paris.", None, "wrong"),
        ("Unknown. The doctor lives in Lima.", None, "wrong"),
        ("Where does the doctor live? In Paris.", None, "wrong"),
    ],
)
def test_answers_of_every_kind(reply, answer, outcome):
    assert score_value(reply, answer, [*CITIES, "佐藤"]) == outcome


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("Priya in Leeds approves refunds", "correct"),
        ("Refunds go to Priya, who works in Leeds.", "correct"),
        ("It was Priya, who works in Leeds.", "correct"),
        ("In Leeds, Priya approves refunds.", "correct"),
        ("**Priya** (Leeds) approves refunds.", "correct"),
        ("**Leeds** is where Priya approves them.", "correct"),
        ("Priya or Leeds", "wrong"),
        ("Priya, Leeds", "wrong"),
        ("Leeds, Priya or Omar", "wrong"),
        ("Leeds, Priya, Thursday", "wrong"),
        ("Leeds", "wrong"),
    ],
)
def test_another_questions_answer_may_appear_but_not_as_a_guess(reply, outcome):
    assert score_value(reply, "Priya", others=["Priya", "Leeds", "Thursday"]) == outcome


def test_a_list_of_values_is_a_guess_even_where_they_overlap():
    assert score_value("45 days, 482", 482, others=["45", "45 days"]) == "wrong"


def test_a_score_is_a_truth_value_or_an_outcome():
    assert [as_outcome(score) for score in (True, np.False_, "abstained")] == [
        "correct",
        "wrong",
        "abstained",
    ]
    for score in (1, 0.5, None, "right", ["correct"]):
        with pytest.raises(ValueError, match="A score is True, False or one of"):
            as_outcome(score)


WORKING = [
    "First note: Lima. Second note: Cairo. Third note: Oslo.",
    "1. **Lima**\n2. **Oslo**\n\n",
    "It is not Oslo, or is it? I don't know whether Lima is older.\r\n",
    "Answer: Lima\nNo, that note was replaced.\n",
]
LINES = [
    " Answer: {}",
    "\n**Answer: {}**",
    "\n**Answer:** {}.\n",
    "\n### Final answer:\n{}",
    "\nANSWER: {}\nBye",
]


@pytest.mark.parametrize("working", WORKING)
@pytest.mark.parametrize("line", LINES)
def test_only_the_answer_line_is_read(working, line):
    def outcome(said, answer):
        return score_value(working + line.format(said), answer, ["Lima", "Cairo", "Oslo"])

    said = ["Oslo", "Lima", "unknown", "Oslo or Paris", "Oslo, Lima"]
    assert [outcome(each, "Oslo") for each in said] == ["correct", "wrong", "abstained", "wrong", "wrong"]
    assert [outcome(each, None) for each in said] == ["wrong", "wrong", "correct", "wrong", "wrong"]


SPELLINGS = [
    "$1,200",
    "1200.00",
    "1.2k",
    "1.2 thousand",
    "twelve hundred",
    "one thousand two hundred",
    "1.2e3",
]


@pytest.mark.parametrize("answer", [1_200, 1_200.0, *SPELLINGS])
def test_a_number_is_compared_as_a_number(answer):
    for said in (*SPELLINGS, "1200 dollars", "1 200", "USD 1,200."):
        assert score_value(f"Answer: {said}", answer) == "correct", said
    for said in ("120", "1,200.5", "-1200", "11200", "1200k", "1.2", "twelve", "1200, 1300"):
        assert score_value(f"Answer: {said}", answer) == "wrong", said


@pytest.mark.parametrize(
    ("reply", "answer", "outcome"),
    [
        ("Unknown. No one is named.", 1, "abstained"),
        ("No one is named.", 1, "wrong"),
        ("The notes give no answer.", "No", "wrong"),
        ("Answer: No idea", "No", "wrong"),
        ("No, it is closed.", "No", "correct"),
        ("Answer: 45", "45 days", "correct"),
        ("Answer: forty-five days", "45 days", "correct"),
        ("Answer: 45 hours", "45 days", "wrong"),
        ("Answer: 15 percent", "15%", "correct"),
        ("Answer: .5", 0.5, "correct"),
        ("Answer: 1.2.0", "1.2", "wrong"),
        ("Answer: v1.20.3", "v1.2.3", "wrong"),
        ("Answer: C++", "C", "wrong"),
        ("Answer: 61 × 317 = 19,337", 19_337, "correct"),
        ("Answer: $5M", "$5 million", "correct"),
        ("Answer: $5M", 5, "wrong"),
        ("Answer: €1.2bn", 1_200_000_000, "correct"),
        ("Answer: -$5", 5, "wrong"),
        ("Answer: -$5.00", -5, "correct"),
        ("Answer: 9am", "9 AM", "correct"),
        ("Answer: max_retries_limit", "max_retries", "wrong"),
        ("Answer: max_retries", "retries", "wrong"),
        ("Answer: B, a cat", "A", "wrong"),
        ("Answer: A because it purrs", "A", "correct"),
        ("It is option A.", "A", "correct"),
        ("Answer: C++", "C++", "correct"),
        ("Answer: unknown", "Unknown", "correct"),
        ("Oslo, I think.\nAnswer:", "Oslo", "abstained"),
    ],
)
def test_answers_as_people_type_them(reply, answer, outcome):
    assert score_value(reply, answer) == outcome


def test_a_mention_is_a_whole_value():
    assert mentions("see src/birch/core.py:12", "birch/core.py") and mentions("port 4,821.", "4821")
    assert not any(mentions(text, 482) for text in ("4821", "482.5", "a482", "482f0c"))
