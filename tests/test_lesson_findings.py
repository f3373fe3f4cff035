"""What lesson 02 says about runs and files that are not the shipped ones.

The loopback server's answers are scripted: these tests are of the reporting, and measure no model.
"""

import re

import pytest
from loopback import message

import ctxlab
from ctxlab import views
from ctxlab.course import evidence, rot
from ctxlab.course.rot.costs import remedy_trials
from ctxlab.views.results import Shown, parts_of

LOCAL = "smollm3-3b"
NO_CREDIT = (
    400,
    {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": "Your credit balance is too low"},
    },
)


def text(result):
    words = " ".join(part.text if isinstance(part, Shown) else part.get_label() for part in parts_of(result))
    assert not re.search(r"\b(nan|inf)\b", words)
    return words


def prompt_of(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else "".join(block["text"] for block in content)


def reads_only_short_prompts(trials, otherwise=None):
    """Right in a prompt of under 3,000 characters, and wrong (or `otherwise`) in a longer one."""
    answers = {trial.labels["question"]: trial.labels["answer"] or "unknown" for trial in trials}

    def answer(body, headers):
        prompt = prompt_of(body)
        is_short, right = len(prompt) < 3_000, answers[prompt.splitlines()[-1]]
        if not is_short and otherwise:
            return otherwise
        return message(
            str(right) if is_short else "Atlantis", model=body["model"], input_tokens=len(prompt) // 3
        )

    return answer


@pytest.fixture
def ladder():
    return rot.design(LOCAL, [350, 1_500], documents=1)


def test_the_ladder_and_its_remedy_are_told_from_their_own_results(server, ladder):
    server.answer, client = reads_only_short_prompts(ladder), server.connect(0, repeat=0)
    rows = rot.run(client, ladder)
    assert "“two hops” task goes from 100% to 0%" in text(rot.curves(rows))
    assert rot.harmful_filler(rows) == "both"
    assert text(rot.checks(rows)).count("passed") == 2
    assert "100 points lower" in text(rot.by_depth(rows))
    assert "is below the mark at" in text(rot.reaches(rows))
    assert "right answer" not in text(rot.cost_figure(rot.primary(rows), LOCAL))
    remedy = text(rot.remedy(client, LOCAL, rows))
    assert "two searches score 100% against the whole document's 0%" in remedy
    assert "100 points higher" in remedy
    assert "never run" in rot.failure(rows, "one hop", "unrelated", 700, 1)
    assert rot.failure(rows, "one hop", "related", 350, 1).startswith("0 wrong of 10 answered")


def test_failed_requests_give_the_servers_message_and_no_claim(server, ladder):
    server.answer = reads_only_short_prompts(ladder, NO_CREDIT)
    rows = rot.run(server.connect(0), ladder)
    said = text(views.finding(rows, rot.curves))
    assert "60 of 120 trials failed" in said and "credit balance is too low" in said and "%" not in said
    browsed = rot.failure(rows, "one hop", "related", 1_500, 1)
    assert "10 got no answer" in browsed and "credit balance is too low" in browsed


def test_a_length_at_which_every_reply_is_refused_has_no_score(server, ladder):
    server.answer = reads_only_short_prompts(
        ladder, message(content=[], stop_reason="refusal", model=LOCAL, input_tokens=1_500)
    )
    rows = rot.run(server.connect(0), ladder)
    assert "from 100% to no score" in text(rot.curves(rows))
    assert "not comparable" in text((rot.by_depth(rows), rot.checks(rows), rot.reaches(rows)))
    guess = views.predict("Which?", rot.FILLER_GUESSES)
    assert text(guess.reveal(rot.harmful_filler(rows))) == "Result: this run does not settle it."


def test_the_failure_browser_leaves_out_right_answers_that_were_cut_off():
    rows = rot.run(ctxlab.connect(), rot.design("smollm2-360m", [250, 6_500], documents=1))
    longest = rows.query("filler == 'related' and length == 6_500")
    assert ((longest.outcome == "truncated") & (longest.as_written == "correct")).any()
    listed = "".join(rot.failure(rows, "literal", "related", 6_500, number) for number in range(1, 11))
    for row in longest.itertuples():
        assert (row.question in listed) == (row.as_written != "correct")


def test_a_remedy_that_was_not_recorded_claims_no_accuracy():
    client, model = ctxlab.connect(), "smollm2-360m"
    said = text(rot.remedy(client, model, rot.run(client, rot.design(model, [250, 6_500], documents=1))))
    assert "the remedy's accuracy is not measured here" in said
    assert re.search(r"two searches +100% +100%", said)


def test_the_plan_for_claude_agrees_with_a_plan_of_the_real_requests():
    model, lengths = "claude-opus-4-7", [4_000, 8_000]
    searched = [trial for trial in remedy_trials(model, 8_000, 1) if trial.group is None]
    real = ctxlab.plan(ctxlab.connect(), rot.design(model, lengths, documents=1) + searched)
    sentence, settings = rot.budget_for(model, 8_000, 1)
    assert f"{real.trials} requests" in sentence.text and f"lengths = {lengths}" in settings.text
    most = float(re.search(r"\$([\d.]+) if each uses all", sentence.text)[1])
    assert most == pytest.approx(real.usd, rel=0.1)
    assert int(settings.text.rpartition("= ")[2]) > real.usd + real.largest_reservation_usd


def test_own_text_ends_in_a_curve_from_a_server_that_needs_a_key(server, tmp_path, monkeypatch):
    path = tmp_path / "handbook.txt"
    path.write_text("\r\n".join(f"Café {n} closed early." for n in range(900)), encoding="utf-8-sig")
    items = [rot.Item("How many days?", 45, needle="Logs last 45 days.")]
    server.answer = lambda body, headers: message(
        "45" if len(prompt_of(body)) < 3_000 else "9", model=LOCAL, input_tokens=len(prompt_of(body)) // 3
    )
    monkeypatch.setenv("MY_SERVER_KEY", "dummy-key")
    client = ctxlab.connect("live", budget_usd=0, base_url=server.url, api_key=rot.key_in("MY_SERVER_KEY"))
    figure, sentence = rot.own_curve(client, LOCAL, path, items, [300, 2_000], documents=2)
    assert list(figure.axes[0].lines[0].get_ydata()) == [1, 0] and "is below the mark at" in sentence.text
    assert all("dummy-key" in str(list(headers.values())) for _, headers, _ in server.requests)
    offline = rot.own_curve(ctxlab.connect(), LOCAL, path, items, [300, 3_000], documents=2).text
    assert "On claude-sonnet-5-6" in offline and "$0.00" not in offline


def test_a_key_pasted_for_a_variables_name_is_not_shown():
    with pytest.raises(ValueError, match="name of an environment variable") as raised:
        evidence.key_in("sk-dummy-pasted")
    assert "sk-dummy" not in str(raised.value)


@pytest.mark.parametrize(
    "setting",
    [{"lengths": [250]}, {"lengths": 250}, {"lengths": ["1", "2"]}, {"documents": 0}, {"preset": "x"}],
)
def test_a_bad_design_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        rot.design(LOCAL, **setting)
