"""What lessons 02, 04 and 05 say about runs and files that are not the shipped ones.

The loopback server's answers are scripted: these tests are of the reporting, and measure no model.
"""

import json
import re

import pandas as pd
import pytest
from loopback import message

import ctxlab
from ctxlab import views
from ctxlab.course import evidence, rot, skills, tool_search
from ctxlab.course.rot.costs import remedy_trials
from ctxlab.experiments import triggers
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


@pytest.mark.parametrize(("similar", "random"), [(5, []), ([5, 5], []), ([5, 10], "5")])
def test_catalogue_sizes_that_are_no_list_are_refused_by_name(similar, random):
    with pytest.raises(ValueError, match="_sizes must be a list"):
        tool_search.run(ctxlab.connect(), "smollm2-360m", similar, random, groups=1)


def test_a_model_that_never_calls_a_tool_gets_no_sentence_about_the_recorded_one(server):
    rows = tool_search.run(server.connect(50), "claude-haiku-5-5", [5, 10], [], groups=1)
    said = text((tool_search.choice(rows), tool_search.recall_and_choice(rows), tool_search.mistakes(rows)))
    assert "called 0% of the time among 5 tools, and 0% among 10" in said
    assert "server bm25" in said and "server regex" in said and "no wrong tool was called" in said


def test_a_small_catalogue_is_better_loaded(tmp_path):
    tools = [
        {"name": f"tool_{n}", "description": "Reads a file.", "inputSchema": {"type": "object"}}
        for n in range(3)
    ]
    (tmp_path / "files.json").write_text(json.dumps({"tools": tools}), encoding="utf-8")
    count, tokens = tool_search.catalogue_sizes(tmp_path).sum()
    sentence, _, paste = tool_search.advice(count, tokens / count, 10, 2, 100, "warm", "claude-sonnet-5-6")
    assert sentence.text.startswith("Load them all") and "cache_control" in paste.text


@pytest.mark.parametrize("count", [3, 300])
def test_the_tools_to_paste_are_accepted(count):
    names = {"my_tools": tool_search.example_tools()[:3]}
    exec(tool_search.advice(count, 400, 10, 2, 100, "warm", "claude-sonnet-5-6")[2].text, names)
    request = {
        "model": "claude-sonnet-5-6",
        "max_tokens": 99,
        "messages": [{"role": "user", "content": "Hi"}],
    }
    assert ctxlab.connect("simulated").messages.create(**request, tools=names["tools"]).usage.output_tokens
    assert any(tool.get("defer_loading") for tool in names["tools"]) == (count == 300)


@pytest.mark.parametrize(("count", "choice"), [(1, "Pasting is cheaper"), (80, "Load them on demand")])
def test_the_system_prompt_to_paste_follows_the_cheaper_way(count, choice):
    sentence, _, paste = skills.advice(count, 100, 2_500, 1, 10, 100, "claude-sonnet-5-6")
    names = {}
    exec(paste.text.replace('".claude/skills"', repr(str(skills.EXAMPLES))), names)
    assert sentence.text.startswith(choice)
    assert ("Set a lock timeout" in names["system"][0]["text"]) == (count == 1)


def test_the_trigger_figure_is_titled_from_its_rows():
    trials = triggers.trigger_trials(LOCAL, triggers.description_styles())
    rows = pd.DataFrame([trial.labels for trial in trials]).assign(source="live", model="mine", reply="none")
    rows["outcome"] = ((rows["style"] == "vague") | (rows.needs == "none")).map(
        {True: "correct", False: "wrong"}
    )
    assert "Vague descriptions missed 0% of the Skills needed, and precise ones 100%" in text(
        skills.trigger_figure(rows)
    )
    assert "0 of 40 (near miss), 0 of 20 (unrelated)" in text(skills.mistakes(rows, "broad", "false"))
    assert "no request was answered" in text(skills.mistakes(rows.assign(outcome="error"), "broad", "missed"))
