"""A session that is cut into files with no line repeated gets the advice that it would get in one."""

import json

import pytest
from claude_code_logs import agent

from ctxlab.audit.read import read_bill, read_threads
from ctxlab.audit.report import audit

MODEL, START = "claude-sonnet-5-6", 1_777_000_000


def save(folder, files):
    for name, lines in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def usage(turn):
    read = 20_000 + 8_000 * (turn - 1) if turn else 0
    written = 20_000 + 8_000 * turn - read
    counts = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return {"input_tokens": 3, "output_tokens": 100, **counts}


def counts_only(turn):
    response = {"id": f"msg_{turn}", "model": MODEL, "usage": usage(turn)}
    return {"timestamp": START + 20 * turn, "session": "chat", "response": response}


def with_request(turn):
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}"} for n in range(2 * turn + 1)]
    line = counts_only(turn) | {"request": {"model": MODEL, "max_tokens": 200, "messages": messages}}
    line["response"]["content"] = [{"type": "text", "text": f"Turn {2 * turn + 1}"}]
    return line


def span(turn):
    fields = {f"gen_ai.usage.{name}": count for name, count in usage(turn).items()}
    fields |= {"gen_ai.response.model": MODEL, "gen_ai.conversation.id": "chat"}
    context = {"trace_id": f"t{turn}", "span_id": "s"}
    return {"attributes": fields, "context": context, "start_time": START + 20 * turn}


def invocation(turn):
    return {
        "schemaType": "ModelInvocationLog",
        "timestamp": START + 20 * turn,
        "requestId": f"r{turn}",
        "modelId": MODEL,
        "identity": {"arn": "arn:aws:sts::1:assumed-role/support/task-7"},
        "input": {"inputTokenCount": 3},
        "output": {"outputTokenCount": 100, "outputBodyJson": counts_only(turn)["response"]},
    }


CUTS = {
    "rotated": lambda all: {"z.jsonl": all[:11], "y.jsonl": all[11:20], "old/x.jsonl": all[20:]},
    "two workers": lambda all: {"a.jsonl": all[::2], "b.jsonl": all[1::2]},
    "overlapping": lambda all: {"a.jsonl": all[:15], "b.jsonl": all[12:]},
    "and a copy of its start": lambda all: {"a.jsonl": all[:15], "b.jsonl": all[15:], "c.jsonl": all[:5]},
}


def lengths(folder):
    return [len(thread.requests) for thread in read_threads(read_bill(folder))]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("line", [counts_only, with_request, span, invocation])
def test_a_named_session_is_one_thread_however_it_is_cut(tmp_path, line, cut):
    assert lengths(save(tmp_path, CUTS[cut]([line(turn) for turn in range(30)]))) == [30]


def test_a_rotated_log_that_names_no_session_gets_the_same_advice(tmp_path):
    lines = [counts_only(turn) | {"session": None} for turn in range(30)]
    whole = audit(save(tmp_path / "whole", {"calls.jsonl": lines}))
    parts = {"calls.jsonl.2": lines[:10], "calls.jsonl.1": lines[10:20], "calls.jsonl": lines[20:]}
    cut = audit(save(tmp_path / "cut", parts))
    assert whole["replay"]["by_trigger"]["100000"]["peak_context"] < 120_000
    assert cut["replay"] == whole["replay"] and list(cut["by_session"]) == ["calls"]


def test_files_of_one_name_in_two_folders_are_not_one_conversation(tmp_path):
    lines = [counts_only(turn) | {"session": None} for turn in range(30)]
    assert lengths(save(tmp_path, {"a/calls.jsonl": lines[:20], "b/calls.jsonl": lines[20:]})) == [20, 10]


@pytest.mark.parametrize("dated", [True, False])
def test_a_claude_code_session_in_three_files_gets_the_same_advice(tmp_path, dated):
    lines = [line if dated else line | {"timestamp": None} for line in agent(60).lines]
    whole = audit(save(tmp_path / "whole", {"all.jsonl": lines}))["replay"]["recommended"]
    cut = save(tmp_path / "cut", {"c.jsonl": lines[:41], "a.jsonl": lines[41:80], "b.jsonl": lines[80:]})
    assert lengths(cut) == [60]
    advised = audit(cut)["replay"]["recommended"]
    assert advised["levers"] == whole["levers"]
    assert advised["saved_usd"] == pytest.approx(whole["saved_usd"], rel=0.01)
