"""The recall experiment's machinery. The replies here are scripted, and say nothing about any model."""

import json
from dataclasses import replace

import pytest
from loopback import message

from ctxlab import Compact, Memory, Policy, connect
from ctxlab.experiments.questioning import holds
from ctxlab.experiments.recall import (
    GENERAL_PROMPT,
    INSTRUCTIONS,
    SMALL,
    Scale,
    experiment_policies,
    recall,
    standard_policies,
)
from ctxlab.experiments.recall_history import story

LOCAL, SONNET = "smollm2-360m", "claude-sonnet-5-6"
KINDS = ("instruction", "decision", "tool value", "file path", "replaced value")
FACTS = story(0, 12).facts


def run(server, model, *names):
    policies = {name: standard_policies(SMALL.trigger)[name] for name in names}
    if model == SONNET:  # So that the server compacts, short as this history is.
        policies = {
            name: replace(p, compact=replace(p.compact, on_demand=True)) for name, p in policies.items()
        }
    return recall(server.connect(budget_usd=50), model, policies, lengths=[12], histories=1, scale=SMALL)


def last_text(body):
    return json.dumps(body["messages"][-1])


@pytest.mark.parametrize("seed", range(5))
def test_a_longer_story_continues_a_shorter_one_and_states_each_fact_once(seed):
    short, long = story(seed, 8), story(seed, 32)
    assert long.messages[: len(short.messages)] == short.messages
    assert [fact.kind for fact in long.facts] == [kind for kind in KINDS for _ in range(2)]
    for fact in long.facts:
        assert sum(holds(message, fact.answer) for message in long.messages) == 1
    assert short.facts[-1].answer in long.facts[-1].stale
    assert story(seed, 8, scale=3).facts == short.facts


def test_being_in_the_context_and_being_answered_are_separate(server):
    def answer(body, _):
        fact = next(fact for fact in FACTS if fact.question in last_text(body))
        replies = {"instruction": "I don't know.", "decision": "redis", "replaced value": fact.stale[-1:]}
        return message(str(replies.get(fact.kind, fact.answer)), model=LOCAL)

    server.answer = answer
    probes = run(server, LOCAL, "clear").probes.drop_duplicates("kind")
    assert list(probes["outcome"]) == ["abstained", "wrong", "correct", "correct", "wrong"]
    assert list(probes["in_context"]) == [1, 1, 0, 1, 1]
    assert {reply.stop_reason for reply in probes["message"]} == {"end_turn"}


def test_what_the_model_writes_is_all_that_survives_compaction(server):
    summary, note = FACTS[0].answer, FACTS[4].answer
    server.answer = lambda body, _: message(summary if "Summarise" in last_text(body) else note, model=LOCAL)
    probes, writings = run(server, LOCAL, "compact", "compact + memory")
    kept = probes[probes["in_context"] == 1].groupby("policy")["answer"].agg(list)
    assert kept.to_dict() == {"compact": [summary], "compact + memory": [summary, note]}
    assert sorted(writings["wrote"]) == ["notes", "summary", "summary"]
    assert not any("context_management" in body or "tools" in body for _, _, body in server.requests)


def test_instructions_replace_the_general_prompt_and_a_cut_off_summary_is_a_failure(server):
    server.answer = lambda body, _: message("It", model=LOCAL, stop_reason="max_tokens")
    arms = {
        name: policy
        for name, policy in experiment_policies(SMALL.trigger).items()
        if not policy.memory and policy.compact
    }
    probes, writings = recall(server.connect(0), LOCAL, arms, [12], 1)
    assert [body["messages"][-1]["content"] for _, _, body in server.requests] == [
        GENERAL_PROMPT,
        INSTRUCTIONS,
    ]
    assert set(writings["outcome"]) == {"failed"} and list(probes["outcome"]) == ["error"] * 20


def test_claude_compacts_on_the_server_and_writes_through_the_memory_tool(server):
    block = {"type": "compaction", "content": f"Prefix: {FACTS[0].answer}"}
    save = {"command": "create", "path": "/memories/a.md", "file_text": FACTS[4].answer}

    def answer(body, _):
        if "compaction" in body:
            return message(model=SONNET, content=[block], stop_reason="compaction")
        if "Save to memory" in last_text(body):
            call = {"type": "tool_use", "id": "toolu_m", "name": "memory", "input": save}
            return message(model=SONNET, content=[call], stop_reason="tool_use")
        return message(model=SONNET)

    server.answer = answer
    probes, writings = run(server, SONNET, "compact + memory")
    assert list(probes[probes["in_context"] == 1]["answer"]) == [FACTS[0].answer, FACTS[4].answer]
    assert list(writings["outcome"]) == ["written"] * 3 and writings["reply"].iloc[-1] == block["content"]
    _, headers, body = server.requests[-1]
    assert body["messages"][0] == {"role": "assistant", "content": [block]}
    assert headers["anthropic-beta"] == "compact-2026-09-04"


@pytest.mark.parametrize(
    "failure",
    [400, *(message(model=SONNET, stop_reason=stop) for stop in ("refusal", "max_tokens", "end_turn"))],
)
def test_a_failed_summary_is_never_scored_as_forgetting(server, failure):
    server.answer = lambda body, _: failure
    probes, writings = run(server, SONNET, "compact")
    assert list(probes["outcome"]) == ["error"] * 10 and probes["in_context"].isna().all()
    assert len(server.requests) == 1 and writings["outcome"].iloc[0] == "failed"


@pytest.mark.parametrize("memory", [None, Memory()], ids=["alone", "with notes"])
def test_every_request_that_carries_a_summary_carries_its_edit(server, memory):
    """Without the edit Claude answers 400, and every probe after a compaction is lost."""
    claude = connect("simulated").beta.messages

    def answer(body, headers):
        betas = headers.get("anthropic-beta", "").split(",")
        return claude.create(**body | {"stream": False}, betas=betas).to_dict(mode="json")

    server.answer = answer
    policy = Policy(compact=Compact(60_000), memory=memory)
    probes, writings = recall(
        server.connect(budget_usd=50), SONNET, {"": policy}, [8], 1, Scale(250, 0, 4_000)
    )
    assert list(writings["wrote"]).count("summary") == 2 and "error" not in set(probes["outcome"])

    carrying = [(h, b) for _, h, b in server.requests if '"type": "compaction"' in json.dumps(b["messages"])]
    assert len(carrying) == len(probes) + 1 + bool(memory)  # The second summary, and the notes before it.
    for headers, body in carrying:
        [edit] = body["context_management"]["edits"]
        assert edit["type"] == "compact_20260112" and "compact-2026-01-12" in headers["anthropic-beta"]
    assert {len(reply.usage.iterations or [None]) for reply in probes["message"]} == {1}


def test_the_recordings_replay_with_the_counts_that_the_docs_give():
    probes, _ = recall(connect(), "smollm3-3b", experiment_policies(SMALL.trigger))
    longest = probes.query("turn == 20")
    named = longest[[row.answer in row.reply.lower() for row in longest.itertuples()]]
    assert (
        named.equals(longest.query("outcome == 'correct'"))
        and probes.query("turn == 8")["failure"].eq("").all()
    )
    assert named["policy"].value_counts().to_dict() == {
        "keep everything": 77, "truncate": 16, "clear": 56, "compact": 36, "compact + memory": 53,
        "compact + instructions": 77,
    }  # fmt: skip
