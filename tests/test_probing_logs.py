"""`probe` on logs with planted values. The server's replies are scripted, and say nothing about any model."""

import copy
import json
import re

import pytest
from loopback import message
from support_logs import FILLER, api_log, claude_code_log, order

import ctxlab
from ctxlab import CapOutput, ClearToolResults, Compact, Memory, Policy, Truncate
from ctxlab.audit.blanks import blanks
from ctxlab.audit.conversation import read_conversations
from ctxlab.audit.transcripts import transcript_of
from ctxlab.experiments.questioning import holds
from ctxlab.experiments.rebuild import Transcript
from ctxlab.sources.budget import BudgetExceeded
from ctxlab.views import style

HAIKU = "claude-haiku-5-5"
USES = {9: 1, 10: 4, 11: 8, 12: 10}  # The call of step 9 passes on the order in the result of step 1.
LOG = api_log(12, USES, tool="tool{}".format)
KEEP = {"keep": Policy()}
EARLY_ORDER = [{"question": "Which came second?", "answer": order(2)}]
POLICIES = KEEP | {"clear": Policy(clear=ClearToolResults(trigger=9_000, keep=2))}


def says(text):
    return lambda body, _: message(text, model=body["model"])


def by_claudes_rules():
    claude = ctxlab.connect("simulated").beta.messages
    return lambda body, headers: claude.create(
        **body | {"stream": False}, betas=headers.get("anthropic-beta", "").split(",")
    ).to_dict(mode="json")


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
    view = {"command": "view", "path": "/memories"}
    create = {"command": "create", "path": "/memories/a.md", "file_text": "A note. " * 300}

    def answer(body, _):
        text, steps = f"Answer: {len(server.requests)}", json.dumps(body).count('"command"')
        if body["tool_choice"]["type"] == "none" or steps == 2:
            return message(text, model=HAIKU)
        call = {"type": "tool_use", "id": f"m{steps}", "name": "memory", "input": [view, create][steps]}
        return message(model=HAIKU, content=[call], stop_reason="tool_use")

    server.answer = answer
    planned = probe(turns=[8], policies=policies, plan_only=True)
    with pytest.raises(BudgetExceeded):
        probe(turns=[8], policies=policies, budget_usd=0)
    assert not server.requests and capsys.readouterr().out.count("to send") == 1
    rows = probe(turns=[8], policies=policies)
    assert len(server.requests) == planned.requests == 2 * (3 + 1) + 3  # Notes and a summary; questions.
    assert planned.tokens > sum(ctxlab.count_tokens(body) for *_, body in server.requests)
    assert set(rows["summary"]) == {"Answer: 8"} and capsys.readouterr().out.count("to send") == 1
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


def test_a_trigger_counts_what_a_logged_compaction_left_unlogged(probe, tmp_path):
    """From its compaction on, each prompt has 20,000 tokens that no line of the log shows."""
    log = claude_code_log(14, {13: 7}, summaries={6: "All is well."})
    for line in [line for line in log.lines if line["type"] == "assistant"][5:]:
        line["message"]["usage"]["input_tokens"] += 20_000
    path, clear = log.save(tmp_path), {"clear": Policy(clear=ClearToolResults(25_000, keep=2))}
    assert probe(path, clear, turns=[12])["in_context"].tolist() == [0]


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
     ({"turns": "20"}, "not '20'"), ({"turns": [2, "20"]}, "not '20'"),
     ({"logs": LOG[-1:]}, "Log every request"),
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
    server.answer = by_claudes_rules()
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


def history(server):
    return json.dumps(server.requests[-1][2]["messages"])


def edited_log(edit):
    """With `edit(messages)` sent in the place of each request's messages."""
    log = copy.deepcopy(LOG)
    for entry in log:
        entry["request"]["messages"] = edit(entry["request"]["messages"])
    return log


def test_it_says_which_line_was_damaged(probe, tmp_path, capsys):
    lines = [json.dumps(entry) for entry in LOG]
    lines[4] = lines[4][:300]
    (file := tmp_path / "calls.jsonl").write_text("\n".join(lines), encoding="utf-8")
    probe(file, plan_only=True)
    assert f"skipped: 1, so turns may be missing. The first is {file}, line 5" in capsys.readouterr().out


def test_it_says_when_the_agent_had_already_trimmed_its_history(probe, capsys):
    def is_said(log):
        probe(log, turns=[8], plan_only=True)
        return "already trimmed or cleared in 1 of 1" in capsys.readouterr().out

    cleared = copy.deepcopy(LOG)
    cleared[6]["response"]["context_management"] = {"applied_edits": [{"cleared_tool_uses": 2}]}
    reminded = copy.deepcopy(LOG)
    for entry in reminded[1:]:
        entry["request"]["messages"][-1]["content"].append({"type": "text", "text": "Be brief."})
    assert is_said(edited_log(lambda messages: messages[:1] + messages[1:][-6:])) and is_said(cleared)
    assert not is_said(LOG) and not is_said(reminded)


def test_short_side_conversations_do_not_move_the_usual_turns(probe):
    long = api_log(40, {35: 2})
    assert set(probe([*long, *api_log(2, {}, 1), *api_log(2, {}, 2)], KEEP)["turn"]) == {10, 30}
    assert set(probe(LOG, KEEP)["turn"]) == {6}


def test_no_question_shows_its_answer_in_another_spelling():
    def made(said):
        call = {"type": "tool_use", "id": "a", "name": "refund", "input": {"amount": 1205.5}}
        reply = {"role": "assistant", "content": [{"type": "text", "text": said}, call]}
        turns = [[{"role": "user", "content": "I paid $1,205.50."}], [], [reply]]
        return [each["answer"] for each in blanks(Transcript("one", turns), 1)]

    assert made("Refunding it.") == ["1205.5"] and made("Refunding $1,205.50.") == []


def test_a_value_in_a_calls_input_is_in_the_context_whatever_its_key():
    call = {"type": "tool_use", "id": "call_77", "name": "get", "input": {"type": "order", "id": order(1)}}
    assert holds([call], order(1)) and not holds([call], "call_77")


@pytest.mark.parametrize(("at", "text"), [(5, "So far"), (11, "So far"), (5, None)])
def test_the_servers_summary_replaces_the_history_unless_it_failed(at, text, probe, server):
    log, block = copy.deepcopy(LOG), {"type": "compaction", "content": text}
    for reply in (
        log[at]["response"],
        *(entry["request"]["messages"][2 * at + 1] for entry in log[at + 1 :]),
    ):
        reply["content"].insert(0, block)
    rows = probe(log, KEEP, questions=EARLY_ORDER)
    assert rows["in_context"].tolist() == [text is None]
    assert ("So far" in history(server)) == bool(text) and "compaction" not in history(server)


def test_a_summary_is_found_before_the_messages_that_an_agent_put_back(probe, server):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "So far"}]}
    log = edited_log(lambda messages: messages if len(messages) < 15 else [summary, *messages[11:]])
    assert probe(log, KEEP, questions=EARLY_ORDER)["in_context"].tolist() == [0]
    assert "So far" in history(server) and order(6) in history(server)


def test_a_failed_result_stays_one_and_encrypted_text_is_not_paid_for(probe, server):
    page = {"type": "web_search_result", "title": "Late parcels", "encrypted_content": "Zm9v" * 999}
    log = copy.deepcopy(LOG[-1:])
    messages = log[0]["request"]["messages"]
    messages[1]["content"].insert(
        0, {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]}
    )
    messages[2]["content"][0]["is_error"] = True
    probe(log, KEEP, questions=EARLY_ORDER)
    assert "Late parcels" in history(server) and "Zm9v" not in history(server)
    assert history(server).count('"is_error": true') == 1


def test_notes_cannot_hold_what_a_cap_cut(probe, server):
    policy = Policy(cap=CapOutput(100), truncate=Truncate(5_300, 200), memory=Memory())
    probe(api_log(6, {}, place=0.5), {"notes": policy}, questions=EARLY_ORDER)
    assert len(server.requests) > 1 and "ORD-" not in json.dumps([body for *_, body in server.requests])


@pytest.mark.parametrize(("times", "on_server"), [(1, False), (2, True)])
def test_the_server_is_asked_only_for_a_compaction_that_it_will_make(times, on_server, probe, server):
    """Prose of 160,000 characters is under the server's minimum. The log ends with a reply."""
    server.answer = by_claudes_rules()
    [entry] = api_log(1, {})
    entry["request"]["messages"][0]["content"] = FILLER * 2_900 * times
    entry["response"]["content"] = [{"type": "text", "text": "Done."}]
    policies = {"compact": Policy(compact=Compact(50_000))}
    rows = probe([entry], policies, questions=EARLY_ORDER, model="claude-sonnet-4-6", budget_usd=50)
    assert rows["outcome"].tolist() == ["wrong"]
    assert ("context_management" in server.requests[0][2]) == on_server
