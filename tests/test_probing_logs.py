"""`probe` on logs with planted values. The server's replies are scripted, and say nothing about any model."""

import json
import re

import pytest
from loopback import message
from support_logs import api_log, claude_code_log, order

import ctxlab
from ctxlab import ClearToolResults, Compact, Memory, Policy, Truncate
from ctxlab.audit.blanks import blanks
from ctxlab.audit.conversation import read_conversations
from ctxlab.audit.transcripts import transcript_of
from ctxlab.sources.budget import BudgetExceeded
from ctxlab.views import style

HAIKU = "claude-haiku-5-5"
USES = {9: 1, 10: 4, 11: 8, 12: 10}  # The call of step 9 passes on the order in the result of step 1.
LOG = api_log(12, USES, tool="tool{}".format)
KEEP = {"keep": Policy()}
POLICIES = KEEP | {"clear": Policy(clear=ClearToolResults(trigger=9_000, keep=2))}


def says(text):
    return lambda body, _: message(text, model=body["model"])


@pytest.fixture
def probe(server):
    server.answer = says(f"Answer: {order(1)}")

    def run(logs=LOG, policies=POLICIES, budget_usd=5, **options):
        return ctxlab.probe(server.connect(budget_usd), logs, policies, **{"model": HAIKU} | options)

    return run


def test_a_question_is_a_later_call_with_a_value_that_the_turn_holds(probe):
    rows = probe(turns=[8], policies=KEEP)
    assert rows[["answer", "seen_at", "used_at"]].values.tolist() == [
        [order(1), 1, 9],
        [order(4), 4, 10],
        [order(8), 8, 11],
    ]
    assert all('{"order_id": "____"}' in text and "ORD" not in text for text in rows["question"])


def test_calls_that_look_alike_are_told_apart_by_the_words_before_them_or_asked_once(probe):
    log = api_log(12, USES)
    assert probe(log, KEEP, turns=[8])["answer"].tolist() == [order(1)]
    for reply in (log[9]["response"], *(entry["request"]["messages"][19] for entry in log[10:])):
        reply["content"].insert(0, {"type": "text", "text": f"The fourth, {order(4)}."})
    assert probe(log, KEEP, turns=[8])["question"][1].startswith("Later, this is said: The fourth, ____.")


def test_a_failure_says_whether_the_value_was_gone_or_missed(probe):
    rows = probe(turns=[8]).set_index(["policy", "answer"])
    assert rows.loc["keep", "failure"].tolist() == ["", "missed", "missed"]
    assert rows.loc["clear", "failure"].tolist() == ["", "gone", "missed"]
    assert rows.loc["clear", "in_context"].tolist() == [0, 0, 1]


def test_a_trigger_fires_where_the_logged_prompt_passes_it(probe, server):
    """The prompt after turn 4 is 9,000 tokens, of which the log's text shows less than half."""
    question = [{"question": "Which?", "answer": order(1)}]
    policies = {"clear": Policy(clear=ClearToolResults(trigger=9_500, keep=2))}
    assert probe(policies=policies, questions=question, turns=[4, 5])["in_context"].tolist() == [1, 0]


def test_questions_share_a_cached_history_which_an_assistant_message_closes(probe, server):
    probe(turns=[8], policies=KEEP)
    first, second, _ = (body["messages"] for _, _, body in server.requests)
    assert first[:-1] == second[:-1] and first[-2]["role"] == "assistant"
    assert "cache_control" in first[-3]["content"][-1] and server.most_in_flight == 1


def test_the_sessions_dollars_are_the_logs_own_up_to_the_turn(probe):
    rows = probe(turns=[4, 8], policies=KEEP).drop_duplicates("turn")
    logged = [ctxlab.cost(entry["response"]) for entry in LOG]
    assert rows["session_usd"].tolist() == pytest.approx([sum(logged[:4]), sum(logged[:8])])


def test_it_plans_every_summary_first_stays_in_the_budget_and_reruns_for_nothing(probe, server, capsys):
    policies = {"compact": Policy(compact=Compact(8_500, summary_tokens=50), memory=Memory())}
    server.answer = lambda body, _: message(f"Answer: {len(server.requests)}", model=HAIKU)
    planned = probe(turns=[8], policies=policies, plan_only=True)
    with pytest.raises(BudgetExceeded):
        probe(turns=[8], policies=policies, budget_usd=0)
    assert not server.requests and capsys.readouterr().out.count("to send") == 1
    rows = probe(turns=[8], policies=policies)
    assert len(server.requests) == planned.requests == 2 * 2 + 3  # Notes and a summary twice; the questions.
    assert set(rows["summary"]) == {"Answer: 4"} and capsys.readouterr().out.count("to send") == 1
    assert probe(turns=[8], policies=policies, budget_usd=0)["reply"].equals(rows["reply"])


def test_own_questions_come_from_a_file_and_default_to_the_last_turn(probe, tmp_path):
    (file := tmp_path / "questions.csv").write_text(
        f"Question;Answer;Turn;Policy\nFirst?;{order(1)};2;home\nOf B?;{order(3, 1)};;car\n", encoding="utf-8"
    )
    rows = probe([*LOG, *api_log(5, {}, session=1)], KEEP, questions=file)
    assert rows[["turn", "outcome", "policy", "case_policy"]].values.tolist() == [
        [2, "correct", "keep", "home"],
        [5, "wrong", "keep", "car"],
    ]
    assert [name.split("/")[0] for name in rows["conversation"]] == ["s0", "s1"]


def test_an_answer_in_other_words_needs_a_judge_and_is_not_called_gone(probe, server):
    questions = [{"question": "Why?", "answer": "The customer wanted to know where it was."}]
    with pytest.raises(ValueError, match="judge="):
        probe(questions=questions)
    assert probe(questions=questions, policies=KEEP, judge=HAIKU, plan_only=True).requests == 2
    server.script = [message("Answer: for fun", model=HAIKU), message("Verdict: wrong", model=HAIKU)]
    assert probe(questions=questions, policies=KEEP, judge=HAIKU)["failure"].tolist() == ["not in the log"]


def test_a_logged_compaction_starts_the_history_afresh(probe, server, tmp_path):
    path = claude_code_log(12, {9: 7, 10: 2}, summaries={6: "All is well."}).save(tmp_path)
    rows = probe(path, KEEP, turns=[8])
    assert rows["answer"].tolist() == [order(7)]
    assert order(2) not in json.dumps(server.requests[0][2]) and "All is well." in json.dumps(
        server.requests[0][2]
    )


def test_the_rows_go_into_the_table_and_the_figure(probe):
    rows = probe([*LOG, *api_log(12, USES, session=1, tool="tool{}".format)], turns=[4, 8])
    assert "share a conversation" in ctxlab.compare(rows, by="turn").text
    made = ctxlab.plot(rows)
    against_turn, against_dollars = made.axes
    assert against_turn.lines[0].get_xydata().tolist() == [[4, 1 / 4], [8, 1 / 6]]
    last = rows.query("turn == 8").groupby("policy", sort=False)["session_usd"].mean()
    assert [line.get_xdata().tolist() for line in against_dollars.lines] == [[usd] for usd in last]
    assert style.png(made)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"policies": {"a": Compact()}}, "policies takes"), ({"turns": [0]}, "turns must"),
     ({"turns": [12]}, "no question can be made"), ({"per_turn": 0}, "per_turn must"),
     ({"logs": [entry["response"] for entry in LOG]}, "hold no text"),
     ({"questions": [{"question": "Which?", "answer": "a", "turn": 13}]}, "turns 1 to 12, not 13"),
     ({"questions": [{"question": "Which?", "answer": "a", "conversation": "s9"}]}, "names one of: s0/"),
     ({"questions": [{"question": "Which?"}]}, "no field 'answer'")],
)  # fmt: skip
def test_a_mistake_is_named_before_anything_is_sent(options, words, probe, server):
    with pytest.raises(ValueError, match=words):
        probe(**options)
    assert not server.requests


def test_claudes_rules_accept_what_is_rebuilt_from_real_logs(probe, server, shared):
    claude = ctxlab.connect("simulated").beta.messages
    server.answer = lambda body, headers: claude.create(
        **body | {"stream": False}, betas=headers.get("anthropic-beta", "").split(",")
    ).to_dict(mode="json")
    path = min((shared / "full-text" / "cli").iterdir(), key=lambda each: each.stat().st_size)
    policies = {
        "clear": Policy(clear=ClearToolResults(30_000)),
        "truncate": Policy(truncate=Truncate(40_000, 5_000)),
        "compact": Policy(compact=Compact(40_000)),
    }
    rows = probe(path, policies, turns=[30], per_turn=2, budget_usd=50)
    assert len(rows) == 6 and "error" not in set(rows["outcome"]) and rows["summary"].any()


def test_no_question_made_from_a_real_log_gives_its_answer_away(shared):
    paths = sorted((shared / "full-text" / "git-sync").iterdir())[:2]
    for conversation in read_conversations(paths):
        made = list(blanks(transcript_of(conversation, attachments=False), 30))
        assert made and all("____" in each["question"] for each in made)
        assert not [each for each in made if re.search(re.escape(each["answer"]), each["question"], re.I)]
