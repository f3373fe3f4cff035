"""What can change in the middle of a conversation, and what that does to the cache and to signed thinking."""

import json
import re

import anthropic
import pytest
from test_simulated import FIVE, ON_DEMAND, ask, assistant, text, tool, user, words

import ctxlab
from ctxlab.accounting import system_messages
from ctxlab.accounting.parts import BILLING_HEADER, shown_system
from ctxlab.audit.report import audit

CLEAR_AT, EFFORT = [system_messages.CLEAR_AT_BETA], [system_messages.EFFORT_BETA]
INLINE, CHANGES = [system_messages.INLINE_TOOLS_BETA], [system_messages.TOOL_CHANGES_BETA]
BINDING, BUDGETS = ["thinking-binding-controls-2026-08-01"], ["task-budgets-2026-03-13"]
NEWEST = {"model": "claude-sonnet-5-6", "max_tokens": 900}
TOOLS = [tool("read"), tool("deploy", 300, defer_loading=True)]


@pytest.fixture
def create():
    return ctxlab.connect("simulated", clock=ctxlab.Clock()).beta.messages.create


def system(*content, **fields):
    return user(*content) | {"role": "system"} | fields


def change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


def defining(definition):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}


def effort(level):
    return system(output_config={"effort": level})


def budget(total):
    return {"output_config": {"task_budget": {"type": "tokens", "total": total}}}


@pytest.mark.parametrize(
    ("added", "betas", "least", "most"),
    [
        ([user("Next"), system(words(100))], [], 100, 150),
        ([user("Next"), system(change("addition", "deploy"))], CHANGES, 330, 450),
        ([user("Next"), system(change("removal", "read"))], CHANGES, 40, 90),
        ([user("Next"), system(defining(tool("query", 500)))], INLINE, 530, 650),
        ([user("Next"), system(defining(tool("query")), change("removal", "query"))], INLINE, 100, 200),
        ([effort("low"), user("Next")], EFFORT, 20, 40),
        ([user("Next"), system("Hurry.", output_config={"effort": "low"})], EFFORT, 20, 50),
        ([user("Next"), effort("low")], ["per-turn-control-2026-07-01"], 20, 40),
    ],
)
def test_an_appended_change_keeps_the_cache(create, added, betas, least, most):
    request = ask(user(words(1_000)), tools=TOOLS, cache_control=FIVE, betas=betas, **NEWEST)
    first = create(**request, diagnostics={"previous_message_id": None})
    request["messages"] += [assistant(*first.content), *added]
    second = create(**request, diagnostics={"previous_message_id": first.id})
    assert second.usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens > 1_000
    assert least < second.usage.cache_creation_input_tokens < most
    assert second.diagnostics is None


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"system": "Hurry."}, "system_changed"),
        ({"tools": [*TOOLS, tool("query")]}, "tools_changed"),
        ({"messages": [user("Other"), assistant("Yes"), user("Next")]}, "messages_changed"),
        ({"output_config": {"effort": "low"}}, "unavailable"),
    ],
)
def test_the_same_change_made_at_the_top_loses_it(create, edit, reason):
    request = ask(user(words(1_000)), tools=TOOLS, cache_control=FIVE, **NEWEST)
    first = create(**request, diagnostics={"previous_message_id": None})
    second = create(**request | edit, diagnostics={"previous_message_id": first.id})
    assert (second.usage.cache_read_input_tokens, second.diagnostics.cache_miss_reason.type) == (0, reason)


def test_a_first_tool_defined_in_the_messages_changes_the_start_of_the_prompt():
    first = ask(user(words(1_000)), cache_control=FIVE, **NEWEST)
    later = [*first["messages"], assistant("Yes"), user("Next"), system(defining(tool("query")))]
    assert ctxlab.why_miss(first, first | {"messages": later}).level == "tools"


def test_a_tool_defined_in_the_messages_can_be_called_and_outlives_a_summary(create):
    forced = {"model": "claude-opus-5", "tool_choice": {"type": "tool", "name": "query"}}
    added = defining(tool("query", 500))
    assert create(**ask(user("Hi"), system(added), betas=INLINE, **forced)).content[0].name == "query"
    summary = {"type": "compaction", "content": "So far.", "signature": "x", "tool_changes": [added]}
    reply = create(**ask(assistant(summary), user("Go on"), betas=INLINE + ON_DEMAND, **forced))
    assert reply.content[0].name == "query" and reply.usage.input_tokens > 900


def test_the_automatic_breakpoint_stays_before_a_message_that_will_be_cleared(create):
    reminder = system(words(100), clear_at="next_user_message")
    request = ask(user(words(1_000)), reminder, cache_control=FIVE, betas=CLEAR_AT, **NEWEST)
    first = create(**request, diagnostics={"previous_message_id": None})
    request["messages"] += [assistant(*first.content), user("Next")]
    second = create(**request, diagnostics={"previous_message_id": first.id})
    assert first.usage.input_tokens > 100 and second.diagnostics is None
    assert second.usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens


HI, HELLO = user("Hi"), assistant("Hello")
NOT_THINKING = {"model": "claude-haiku-5-5", "thinking": {"type": "disabled"}}
PASSING = {"clear_at": "next_user_message"}


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (ask(system("Hurry."), HELLO, HI), "cannot come first"),
        (ask(HI, HELLO, system("Hurry.")), "must follow a user turn"),
        (ask(HI, system("Hurry."), HI), "before an assistant turn"),
        (ask(HI, system("Hurry.", **PASSING)), CLEAR_AT[0]),
        (ask(HI, system("Hurry.", clear_at="noon"), betas=CLEAR_AT), "expected never"),
        (ask(HI | PASSING, betas=CLEAR_AT), "only a system message"),
        (ask(HI, system(text("Hurry.", FIVE), **PASSING), betas=CLEAR_AT), "cannot take cache_control"),
        (ask(HI, system(change("removal", "read"), **PASSING), betas=CLEAR_AT + CHANGES), "only text"),
        (ask(HI, system(change("removal", "read"))), CHANGES[0]),
        (ask(HI, system(change("removal", "other")), betas=CHANGES), "not in `tools`"),
        (ask(user(change("removal", "read")), betas=CHANGES), "belongs to the system"),
        (ask(HI, system(defining(tool("query"))), betas=CHANGES), INLINE[0]),
        (ask(HI, system(defining(tool("a b"))), betas=INLINE), "tool.definition.name: use"),
        (ask(HI, system(defining({"name": "query"})), betas=INLINE), "definition.input_schema is missing"),
        (ask(HI, system(change("addition", "new"), defining(tool("new"))), betas=INLINE), "not in `tools`"),
        (ask(HI, effort("low")), EFFORT[0]),
        (ask(HI, effort("some"), betas=EFFORT), "not 'some'"),
        (ask(HI, system(output_config="low"), betas=EFFORT), "wrong type"),
        (ask(HI, effort("low"), betas=EFFORT, model="claude-fable-5"), "only at the top level"),
        (ask(HI, effort("low"), betas=EFFORT, **NOT_THINKING), "while thinking is off"),
        (ask(**budget(20_000)), BUDGETS[0]),
        (ask(**budget(19_999), betas=BUDGETS), "at least 20000"),
    ],
)
def test_refusals(create, request_, cause):
    model = NEWEST if request_["model"] == ask()["model"] else {}
    with pytest.raises(anthropic.BadRequestError, match=cause):
        create(**request_ | model, tools=TOOLS)


def test_a_task_budget_is_advice_and_cuts_nothing_off(create):
    request = ask(**budget(20_000), betas=BUDGETS, model="claude-opus-5", max_tokens=21_000)
    reply = create(**request, extra_headers=ctxlab.reply_with(output_tokens=20_500))
    assert (reply.stop_reason, reply.usage.output_tokens) == ("end_turn", 20_500)


def thinking(behavior=None):
    binding = {"block_binding": {"prefix_mismatch_behavior": behavior}} if behavior else {}
    return {"thinking": {"type": "adaptive"} | binding, "betas": BINDING + ON_DEMAND}


def fate_of_thinking(create, request):
    try:
        return "dropped" if create(**request).input_transformations else "kept"
    except anthropic.BadRequestError as error:
        assert "since it was signed" in str(error)
        return "refused"


@pytest.mark.parametrize(
    ("model", "fates"),
    [
        ("claude-opus-5", ["kept", "kept", "kept"]),
        ("claude-opus-5-5", ["kept", "refused", "dropped"]),
        ("claude-sonnet-5-5", ["kept", "refused", "dropped"]),
        ("claude-haiku-5-5", ["kept", "refused", "dropped"]),
        ("claude-fable-5-2", ["refused", "refused", "dropped"]),
    ],
)
def test_a_stated_mismatch_behavior_is_obeyed_from_the_5_5_models_on(create, model, fates):
    request = ask(model=model, max_tokens=900, system="Be brief.")
    request["messages"] += [assistant(*create(**request, **thinking()).content), user("More")]
    edited = [request | thinking(way) | {"system": "Be long."} for way in (None, "error", "drop_block")]
    assert [fate_of_thinking(create, each) for each in edited] == fates


def test_turns_kept_after_the_apis_summary_keep_their_thinking(create):
    settings = NEWEST | thinking() | {"system": "Be brief."}

    def talk(history, *questions):
        for question in questions:
            history = [*history, user(question)]
            history.append(assistant(*create(**settings, messages=history).content))
        return history

    def summary(messages, **changes):
        reply = create(**settings | changes, messages=messages, compaction={"type": "summarize"})
        return reply.content[0].to_dict()

    def fate(block, kept, **changes):
        return fate_of_thinking(create, settings | changes | {"messages": [assistant(block), *kept, HI]})

    history = talk([], "One", "Two", "Three")
    block = summary(history[:2])
    assert fate(block, history[2:]) == fate(summary(history[:3]), history[3:]) == "kept"
    longer = talk([assistant(block), *history[2:]], "Four")
    assert fate(summary(longer[:3]), longer[3:]) == "kept"

    assert fate(block, history[4:]) == "refused"  # A turn was skipped.
    assert fate(block, history[2:], system="Be long.") == "refused"
    assert fate(summary(history[:1], system="Be long."), history[1:]) == "refused"
    assert fate(summary(history[:2], model="claude-opus-5"), history[2:]) == "refused"
    assert fate(block | {"content": "My own words."}, history[2:]) == "refused"
    assert fate(text("My own summary."), history[2:]) == "refused"
    assert fate(summary(history), [], system="Be long.") == "kept"


def from_claude_code(conversation, rules="Rules."):
    header = text(f"{BILLING_HEADER} cc_version=2.1.{conversation};")
    return ask(system=[header, text(words(1_500, rules), FIVE)])


def test_claude_codes_billing_block_is_neither_counted_nor_matched(create):
    first, second = from_claude_code(1), from_claude_code(2)
    assert ctxlab.count_tokens(first) == ctxlab.count_tokens(first | {"system": first["system"][1:]})
    assert create(**first).usage.cache_creation_input_tokens == create(**second).usage.cache_read_input_tokens
    assert ctxlab.why_miss(first, second).lost_tokens == 0
    assert ctxlab.why_miss(first, from_claude_code(2, "Other.")).where == "system.1"
    assert ctxlab.best_markers([first, second]).requests[1]["system"][0] == second["system"][0]


@pytest.mark.parametrize(("rules", "found"), [("Rules.", []), ("Other.", ["system.1"])])
def test_the_audit_blames_a_real_change_and_never_the_billing_block(create, tmp_path, rules, found):
    requests = [from_claude_code(1), from_claude_code(2, rules) | {"messages": [user("Another task")]}]
    records = [{"request": request, "response": create(**request).to_dict()} for request in requests]
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    report = str(audit([tmp_path / "log.jsonl"]))
    assert sorted(set(re.findall(r"system\.\d", report))) == found


def test_the_billing_block_is_stripped_only_as_the_first_block():
    header, rules = from_claude_code(1)["system"]
    assert shown_system([header, rules]) == [rules]
    assert shown_system([rules, header]) == [rules, header]
