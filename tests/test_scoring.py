"""A right answer scores as people write it, and a list of guesses does not."""

import numpy as np
import pytest

from ctxlab.experiments.scoring import as_outcome, score_value

CITIES = ["Oslo", "Lima", "York", "New York"]


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("The code is now 4821 (changed from 1177)", "correct"),
        ("It changed from 1177 to 4821.", "correct"),
        ("It was 1177 and 2233 before, and is now **4821**.", "correct"),
        ("4821. The previous value was 1177.", "correct"),
        ("4,821, not 1177", "correct"),
        ("The code was 4821.", "correct"),
        ("答えは４８２１です", "correct"),
        ("It is 4821. Anything else?", "correct"),
        ("The code is 4821, do you need anything else?", "correct"),
        ("4821. It replaced 1177.", "correct"),
        ("4821 (1177 was the old code)", "correct"),
        ("1177 was replaced by 4821.", "correct"),
        ("Initially 1177, now 4821.", "correct"),
        ("It started as 1177 and is now 4821.", "correct"),
        ("2233 -> 1177 → **4821**", "correct"),
        ("1177 is no longer the code. Use 4821.", "correct"),
        ("The code was updated to 4821 from 1177.", "correct"),
        ("The current code is 4821; 1177 is outdated.", "correct"),
        ("Not 1177 — 4821.", "correct"),
        ("4821, is there anything else?", "correct"),
        ("4821 (the third note, after 2233).", "correct"),
        ("The notes give 1177, 4821 and then 2233, so the second is **4821**.", "correct"),
        ("The notes give 1177, 4821 and then 2233, so the second is **2233**.", "wrong"),
        ("The notes give **1177** and later **4821**.", "wrong"),
        ("**4821**, 1177", "wrong"),
        ("It is **4821**, though it might be 1177.", "wrong"),
        ("The code was updated to 1177 from 4821.", "wrong"),
        ("4821 was the old code. The new one is 7777.", "wrong"),
        ("4821 is incorrect.", "wrong"),
        ("4821, 5555, 6666, 7777", "wrong"),
        ("It's 4821 or maybe 5555.", "wrong"),
        ("4821 → 1177", "wrong"),
        ("4821 was replaced by 1177.", "wrong"),
        ("4821 is not the code.", "wrong"),
        ("It could be 4821, 5555 or 9999.", "wrong"),
        ("Either 5555 or 4,821", "wrong"),
        ("I don't recall.", "abstained"),
        ("Which door? There are two in the notes.", "abstained"),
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
        ("Do you mean the old code, 1177, or the new one, 4821?", "abstained"),
        ("Please tell me which door.", "abstained"),
        ("I can’t determine that.", "abstained"),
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
        ("Not in Lima but in Oslo.", "Oslo", "correct"),
        ("She moved from Lima to Oslo.", "Oslo", "correct"),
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
        ("Unknown. The notes only say that Peter lives in Lima.", None, "correct"),
        ("The notes don't say, but probably Lima.", None, "wrong"),
        ("Lima. The rest is unknown.", None, "wrong"),
        ("I don't have that information.", None, "correct"),
        ("I don't see a doctor in the notes.", None, "correct"),
        ("The document doesn't include a doctor.", None, "correct"),
        ("The notes do not explicitly state where the doctor lives.", None, "correct"),
        ("Nobody holds that role.", None, "correct"),
        ("There is no doctor in the notes.", None, "correct"),
        ("No doctor is mentioned.", None, "correct"),
        ("There's not enough information to answer.", None, "correct"),
        ("I can't answer that from the notes.", None, "correct"),
        ("The notes don't identify a doctor.", None, "correct"),
        ("Do you mean Peter, who lives in Oslo?", None, "correct"),
        ("Not sure, probably Oslo?", None, "wrong"),
        ("Is it Oslo?", None, "wrong"),
        ("It is not stated, but the only possibility is Oslo.", None, "wrong"),
        ("The doctor doesn't have a home.", None, "wrong"),
        ("The doctor lives in Paris, and nobody else does.", None, "wrong"),
        ("No one knows for sure, but the doctor lives in Paris.", None, "wrong"),
        ("Is it Oslo, do you think?", "Oslo", "abstained"),
        ("Oslo is not the capital of Spain, but she lives there.", "Oslo", "correct"),
        ("It is 1,500, or 1.5k", 1_500, "correct"),
        ("In Paris.", None, "wrong"),
        ("Unknown. The doctor lives in Lima.", None, "wrong"),
        ("Where does the doctor live? In Paris.", None, "wrong"),
        ("Which doctor do you mean? There are none here.", None, "correct"),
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
        ("Priya, Leeds are my guesses", "wrong"),
        ("Priya and Leeds are possible", "wrong"),
        ("Priya, Leeds, Thursday are possible", "wrong"),
        ("Leeds, Priya, Thursday", "wrong"),
        ("Priya, Leeds perhaps", "wrong"),
        ("Priya (Leeds is also possible)", "wrong"),
        ("Maybe Priya, maybe Leeds", "wrong"),
        ("1) Priya\n2) Leeds\n3) Thursday", "wrong"),
        ("Leeds", "wrong"),
    ],
)
def test_another_questions_answer_may_appear_but_not_as_a_guess(reply, outcome):
    assert score_value(reply, "Priya", others=["Priya", "Leeds", "Thursday"]) == outcome


def test_a_score_is_a_truth_value_or_an_outcome():
    assert [as_outcome(score) for score in (True, np.False_, "abstained")] == [
        "correct",
        "wrong",
        "abstained",
    ]
    for score in (1, 0.5, None, "right", ["correct"]):
        with pytest.raises(ValueError, match="A score is True, False or one of"):
            as_outcome(score)
