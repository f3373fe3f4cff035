"""Policies as request parameters, and applied to real messages."""

import copy

import pytest
from anthropic.types import TextBlock
from anthropic.types.parsed_message import ParsedTextBlock
from hypothesis import given
from hypothesis import strategies as st

import ctxlab
from ctxlab.accounting.content import content_of
from ctxlab.accounting.policies import (
    CapOutput,
    ClearThinking,
    ClearToolResults,
    Compact,
    Memory,
    Policy,
    Truncate,
)
from ctxlab.agent.edits import CLEARED, CUT, DROPPED, after_summary, edit, edits_due, summary_request

SONNET = "claude-sonnet-5-6"


def conversation(*turns):
    """Each turn names the tools that it calls at once."""
    messages = [{"role": "user", "content": "Fix the build."}]
    for n, tools in enumerate(turns):
        thinking = {"type": "thinking", "thinking": "Hm.", "signature": f"s{n}"}
        calls = [
            {"type": "tool_use", "id": f"t{n}_{i}", "name": tool, "input": {"path": "long/" * 20}}
            for i, tool in enumerate(tools)
        ]
        output = f"head {'line ' * 200}tail"
        results = [{"type": "tool_result", "tool_use_id": call["id"], "content": output} for call in calls]
        messages.append({"role": "assistant", "content": [thinking, *calls]})
        messages.append({"role": "user", "content": results or "Go on."})
    return messages


def values(messages, kind, field):
    return [block[field] for message in messages for block in content_of(message) if block["type"] == kind]


def test_parameters_are_in_the_apis_shape_and_read_back():
    policy = Policy(
        clear_thinking=ClearThinking(2),
        clear=ClearToolResults(9, 4, 5_000, ("memory",), ("write",), "tool_uses"),
        compact=Compact(60_000, "Keep the paths.", pause=True),
    )
    assert policy.parameters() == {
        "betas": ["context-management-2025-06-27", "compact-2026-01-12"],
        "context_management": {
            "edits": [
                {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 2}},
                {
                    "type": "clear_tool_uses_20250919",
                    "trigger": {"type": "tool_uses", "value": 9},
                    "keep": {"type": "tool_uses", "value": 4},
                    "clear_at_least": {"type": "input_tokens", "value": 5_000},
                    "exclude_tools": ["memory"],
                    "clear_tool_inputs": ["write"],
                },
                {
                    "type": "compact_20260112",
                    "trigger": {"type": "input_tokens", "value": 60_000},
                    "pause_after_compaction": True,
                    "instructions": "Keep the paths.",
                },
            ]
        },
    }
    assert Policy.from_request(policy.parameters()) == policy
    assert Policy(cap=CapOutput(5), truncate=Truncate(9, 5)).parameters() == {}
    assert Policy(compact=Compact(9, on_demand=True), memory=Memory()).parameters() == {
        "betas": ["compact-2026-09-04"],
        "tools": [{"type": "memory_20250818", "name": "memory"}],
    }


def test_omitted_fields_take_the_apis_defaults():
    edits = [{"type": "clear_thinking_20251015", "keep": "all"}, {"type": "clear_tool_uses_20250919"}]
    policy = Policy.from_request({"context_management": {"edits": [*edits, {"type": "compact_20260112"}]}})
    assert policy == Policy(clear=ClearToolResults(100_000, keep=3), compact=Compact(150_000))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ClearToolResults(keep=-1), "keep"),
        (lambda: ClearToolResults(trigger="100k"), "trigger"),
        (lambda: ClearThinking(0), "keep"),
        (lambda: Truncate(10, 20), "keep_tokens"),
        (lambda: Policy(compact=Compact(49_999)).parameters(), "50,000"),
        (lambda: Policy(clear=Compact()), "ClearToolResults"),
        (lambda: Policy.from_request({"context_management": {"edits": [{"type": "nope"}]}}), "nope"),
        (lambda: edit(conversation(["read"])[2:], Policy()), "unknown call"),
    ],
)
def test_bad_input_names_its_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_clearing_spares_the_newest_and_the_excluded():
    rule = ClearToolResults(0, keep=1, exclude_tools="read_notes", clear_tool_inputs=["write"])
    sent = edit(conversation(["read_notes"], ["read", "write"], ["write"]), Policy(clear=rule))
    assert [text == CLEARED for text in values(sent, "tool_result", "content")] == [False, True, True, False]
    assert [given == {} for given in values(sent, "tool_use", "input")] == [False, False, True, False]


def test_parallel_results_in_any_order_are_cleared_with_their_own_inputs():
    messages = conversation(["write", "write"])
    messages[2]["content"].reverse()
    sent = edit(messages, Policy(clear=ClearToolResults(0, keep=1, clear_tool_inputs=True)))
    assert [given == {} for given in values(sent, "tool_use", "input")] == [True, False]
    assert values(sent, "tool_result", "tool_use_id") == ["t0_1", "t0_0"]
    assert [text == CLEARED for text in values(sent, "tool_result", "content")] == [False, True]


def test_a_streamed_reply_is_edited_without_the_sdks_own_field():
    messages = conversation(["read"], ["read"])
    messages[3]["content"].insert(1, ParsedTextBlock(type="text", text="Next.", parsed_output=None))
    sent = edit(messages, Policy(clear=ClearToolResults(0, keep=1)))
    assert sent[3]["content"][0] == {"type": "text", "text": "Next."}


def test_a_text_document_counts_towards_the_trigger_by_its_length():
    messages = conversation(["read"], ["read"])
    source = {"type": "text", "media_type": "text/plain", "data": "word " * 20_000}
    messages[2]["content"][0]["content"] = [{"type": "document", "source": source}]
    sent = edit(messages, Policy(clear=ClearToolResults(30_000, keep=1)))
    assert values(sent, "tool_result", "content")[0] == CLEARED


def test_clear_at_least_holds_the_prefix_still_between_edits():
    policy = Policy(clear=ClearToolResults(0, keep=1, clear_at_least=1_000))
    histories = [edit(conversation(*[["read"]] * turns), policy) for turns in range(1, 9)]
    cleared = [values(sent, "tool_result", "content").count(CLEARED) for sent in histories]
    assert cleared == [0, 0, 0, 3, 3, 3, 6, 6]


def test_the_edits_that_a_turn_sets_off_come_in_the_policys_order():
    policy = Policy(clear=ClearToolResults(0, keep=1, clear_at_least=700), compact=Compact(1_100))
    due = [edits_due(conversation(*[["read"]] * turns), policy) for turns in range(1, 6)]
    assert due == [[], [], ["clear"], ["compact"], ["clear"]]  # The last clearing averts a compaction.


# Anthropic's two runs, from context_engineering_tools.ipynb in github.com/anthropics/claude-cookbooks. R is
# four reads of about 41,000 tokens, f a note with a one-line result, m a memory call, and S two searches.
PUBLISHED_CALLS = {
    "R": ("read", 4, 41_000),
    "f": ("note", 1, 12),
    "m": ("memory", 1, 300),
    "S": ("find", 2, 400),
}


@pytest.mark.parametrize(
    ("policy", "calls", "cleared", "last_context"),
    [
        (Policy(clear=ClearToolResults(30_000, 4, 10_000)), "RfRfff", [0, 0, 4, 4, 4, 4], (164_000, 175_000)),
        (
            Policy(clear=ClearToolResults(200_000, 6, exclude_tools="memory"), compact=Compact(200_000)),
            "mRmRmmmmSSfm",
            [0, 0, 0, 2, 2, 2, 2, 2, 4, 4, 4, 4],
            (0, 20_000),
        ),
    ],
)
def test_the_simulator_clears_as_the_server_did_in_published_runs(policy, calls, cleared, last_context):
    client, messages, reported = ctxlab.connect("simulated"), [{"role": "user", "content": "Research."}], []
    summary = []
    for turn, letter in enumerate(calls):
        name, count, tokens = PUBLISHED_CALLS[letter]
        uses = [{"type": "tool_use", "id": f"t{turn}_{n}", "name": name, "input": {}} for n in range(count)]
        results = [{"type": "tool_result", "tool_use_id": u["id"], "content": " text" * tokens} for u in uses]
        messages += [{"role": "assistant", "content": summary + uses}, {"role": "user", "content": results}]
        reply = client.beta.messages.create(
            model="claude-sonnet-4-6", max_tokens=4_000, messages=messages, **policy.parameters()
        )
        summary = [block for block in reply.content if block.type == "compaction"]
        reported.append(sum(entry.cleared_tool_uses for entry in reply.context_management.applied_edits))
    assert reported == cleared
    assert last_context[0] < reply.usage.input_tokens < last_context[1]


def test_a_cap_keeps_both_ends():
    [text] = values(edit(conversation(["read"]), Policy(cap=CapOutput(40))), "tool_result", "content")
    assert text.startswith("head") and text.endswith("tail") and CUT in text and 90 <= len(text) <= 100


def test_truncation_drops_whole_turns_and_starts_with_the_user():
    sent = edit(conversation(["read"], ["read"], ["read", "read"]), Policy(truncate=Truncate(1_200, 10)))
    assert sent[0] == {"role": "user", "content": DROPPED}
    assert values(sent, "tool_result", "tool_use_id") == ["t2_0", "t2_1"]


def test_truncation_keeps_a_server_tools_call_with_its_late_result():
    messages = conversation(["read"], ["read"], ["read"])
    messages[3]["content"].append({"type": "server_tool_use", "id": "srv", "name": "code", "input": {}})
    messages[5]["content"].append({"type": "code_execution_tool_result", "tool_use_id": "srv", "content": {}})
    sent = edit(messages, Policy(truncate=Truncate(0, 0)))
    assert values(sent, "server_tool_use", "id") == ["srv"] and len(sent) == 5


def test_untouched_messages_come_back_as_they_were():
    messages = [
        *conversation(["read"]),
        {"role": "assistant", "content": [TextBlock(type="text", text="Hi")]},
    ]
    assert edit(messages, Policy(clear=ClearToolResults())) == messages


@given(
    turns=st.lists(st.lists(st.sampled_from(["read", "write"]), max_size=3), max_size=6),
    policy=st.builds(
        Policy,
        cap=st.none() | st.builds(CapOutput, st.integers(0, 500), st.sampled_from([(), "write"])),
        clear_thinking=st.none() | st.builds(ClearThinking, st.integers(1, 3)),
        clear=st.none()
        | st.builds(
            ClearToolResults, st.integers(0, 2_000), st.integers(0, 3), clear_tool_inputs=st.booleans()
        ),
        truncate=st.none() | st.builds(Truncate, st.just(1_500), st.integers(0, 1_500)),
    ),
)
def test_edits_orphan_no_result_and_resend_no_stale_thinking(turns, policy):
    messages = conversation(*turns)
    untouched = copy.deepcopy(messages)
    sent = edit(messages, policy)
    assert messages == untouched and sent[0]["role"] == "user" and all(m["content"] for m in sent)
    for index, message in enumerate(sent):
        answered = values(sent[index + 1 : index + 2], "tool_result", "tool_use_id")
        assert values([message], "tool_use", "id") == answered
        if values([message], "thinking", "signature"):
            assert sent[:index] == messages[:index]


def test_the_simulator_refuses_a_careless_edit_and_accepts_ours():
    client, messages = ctxlab.connect("simulated"), conversation(["read"])
    del messages[1]["content"][0]
    request = {"model": SONNET, "max_tokens": 999, "thinking": {"type": "adaptive"}}
    reply = client.messages.create(**request, messages=messages)
    assert reply.content[0].type == "thinking"
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "Go on."}]
    sent = edit(messages, Policy(clear=ClearToolResults(0, keep=0)))
    assert client.messages.create(**request, messages=sent).stop_reason == "end_turn"
    with pytest.raises(Exception, match="400"):
        client.messages.create(**request, messages=[*sent[:3], *messages[3:]])


def test_a_summary_on_demand_replaces_the_conversation():
    client, rule = ctxlab.connect("simulated"), Compact(0, on_demand=True)
    request = {"model": "claude-sonnet-4-6", "max_tokens": 200, "messages": conversation()}
    reply = client.beta.messages.create(**summary_request(request, rule, on_server=True)).to_dict()
    [summary] = after_summary(reply, on_server=True)
    assert summary == {"role": "assistant", "content": reply["content"]}
    request["messages"] = [summary, {"role": "user", "content": "Go on."}]
    assert client.beta.messages.create(**request, betas=[rule.beta]).stop_reason == "end_turn"


@pytest.mark.parametrize("on_server", [True, False])
def test_a_summary_is_free_of_the_answers_format_and_is_read_from_an_sdk_reply(on_server):
    request = {"model": "claude-sonnet-4-6", "max_tokens": 4_000, "messages": conversation()}
    request["stop_sequences"] = ["END"]
    request["output_config"] = {"effort": "low", "format": {"type": "json_schema", "schema": {}}}
    asked = summary_request(request, Compact(0, on_demand=True), on_server=on_server)
    assert "stop_sequences" not in asked and asked["output_config"] == {"effort": "low"}
    [summary] = after_summary(ctxlab.connect("simulated").beta.messages.create(**asked), on_server=on_server)
    assert summary["role"] == ("assistant" if on_server else "user")


@pytest.mark.parametrize(
    ("content", "stop", "on_server"),
    [
        ([{"type": "compaction", "content": None}], "compaction", True),
        ([{"type": "text", "text": "Hello"}], "end_turn", True),
        ([{"type": "text", "text": "So far we"}], "max_tokens", False),
        ([{"type": "text", "text": "So far we"}], "stop_sequence", False),
        ([{"type": "text", "text": " "}], "end_turn", False),
    ],
)
def test_a_failed_summary_replaces_nothing(content, stop, on_server):
    with pytest.raises(ValueError, match="no whole summary"):
        after_summary({"content": content, "stop_reason": stop}, on_server=on_server)
