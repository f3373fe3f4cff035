import pytest
from claude_code_logs import Log
from support_logs import SYSTEM, api_log, claude_code_log, usage

from ctxlab import ClearToolResults, Policy
from ctxlab.audit.conversation import read_conversations
from ctxlab.audit.replay import rows_under
from ctxlab.audit.report import audit


def test_an_api_log_gives_back_each_request_s_messages():
    logs = [api_log(6, {}, session) for session in (0, 1)]
    found = list(read_conversations(entry for pair in zip(*logs, strict=True) for entry in pair))
    assert len({each.name for each in found}) == 2
    for conversation, log in zip(found, logs, strict=True):
        assert [conversation.messages(n) for n in range(1, 7)] == [e["request"]["messages"] for e in log]
        assert (conversation.system, conversation.tools) == (SYSTEM, None)
        assert conversation.last_reply["content"] == log[-1]["response"]["content"]
    with pytest.raises(ValueError, match="turns 1 to 6"):
        found[0].messages(7)


def test_a_breakpoint_that_moves_with_each_turn_is_left_out():
    log = api_log(6, {})
    for entry in log[1:]:
        entry["request"]["messages"][-1]["content"][0]["cache_control"] = {"type": "ephemeral"}
    [conversation] = read_conversations(log)
    assert conversation.messages() == api_log(6, {})[-1]["request"]["messages"]


def test_claude_code_s_lines_become_whole_messages_with_results_first(tmp_path):
    calls = [{"type": "tool_use", "id": name, "name": "Read", "input": {}} for name in "ab"]
    results = [{"type": "tool_result", "tool_use_id": name, "content": "some text"} for name in "ab"]
    log = Log()
    log.user("Go on")
    for call, result in zip(calls, results, strict=True):
        log.reply(usage(1), id="first", message={"content": [call]})
        log.user([result])
        log.add("attachment", attachment={"type": "reminder", "content": "Be brief"})
    log.reply(usage(2), message={"content": [{"type": "text", "text": "Done"}]})
    [conversation] = read_conversations(log.save(tmp_path))
    assert conversation.turns[1].messages == (
        {"role": "assistant", "content": calls},
        {"role": "user", "content": [*results, *[{"type": "text", "text": "Be brief"}] * 2]},
    )
    assert conversation.last_reply == {"role": "assistant", "content": [{"type": "text", "text": "Done"}]}


def test_a_logged_compaction_starts_the_history_again(tmp_path):
    [conversation] = read_conversations([claude_code_log(6, {}, summaries={4: "So far"}).save(tmp_path)])
    assert [turn.compacted for turn in conversation.turns] == [False] * 3 + [True, False, False]
    assert conversation.messages(4) == [{"role": "user", "content": [{"type": "text", "text": "So far"}]}]


def test_the_server_s_summary_starts_it_again_at_the_next_request():
    log, summary = api_log(3, {}), {"type": "compaction", "content": "So far"}
    log[1]["response"]["content"].insert(0, summary)
    log[2]["request"]["messages"][3]["content"].insert(0, summary)
    [conversation] = read_conversations(log)
    assert conversation.messages(3) == log[2]["request"]["messages"][3:]


def test_a_log_without_text_has_no_conversations():
    assert not list(read_conversations({"response": entry["response"]} for entry in api_log(3, {})))


def test_rows_under_a_policy_are_those_of_the_audit(tmp_path):
    path = claude_code_log(12, {}).save(tmp_path)
    [conversation] = read_conversations(path)
    rows = rows_under(conversation.thread, Policy())
    assert [row.usd for row in rows] == pytest.approx([each.usd for each in conversation.thread.requests])
    assert sum(row.usd for row in rows) == pytest.approx(audit(path)["total"]["usd"])
    cleared = rows_under(conversation.thread, Policy(clear=ClearToolResults(0, keep=2)))
    assert [row.edit for row in cleared] == [""] * 3 + ["clear"] * 9
