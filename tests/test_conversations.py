"""Finding the conversation that a request belongs to. The replies here are scripted."""

from itertools import count

import pytest

from ctxlab.accounting.conversations import Tracker, unthreaded

ticks = count()


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def send(tracker, name, messages, reply, system="Be brief.", **options):
    place = tracker.find({"system": system, "messages": messages})
    tracker.add(place, reply, name, **options)
    return place


def with_breakpoint(messages):
    last = {"type": "text", "text": messages[-1]["content"], "cache_control": {"type": "ephemeral"}}
    return [*messages[:-1], user([last])]


EDITS = {
    "none": lambda messages: messages,
    "a moving breakpoint": with_breakpoint,
    "a clock in the opening": lambda messages: [user(f"It is {next(ticks)}."), *messages[1:]],
    "a reminder": lambda messages: [*messages[:-1], user(f"{messages[-1]['content']} {next(ticks)}")],
    "a window": lambda messages: messages[-3:],
    "a summary": lambda messages: [user(f"Summary {next(ticks)}"), *messages[1:][-2:]],
    "rewritten replies": lambda messages: [m if m["role"] == "user" else assistant("-") for m in messages],
    "a prefill": lambda messages: [*messages, assistant("{")],
    "examples": lambda messages: [user("Like this?"), assistant("Like so."), *messages],
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_interleaved_conversations_are_followed_under_a_changing_clock(edit):
    tracker, histories = Tracker(), {who: [] for who in "XYZ"}
    for turn in range(5):
        for who, messages in histories.items():
            messages.append(user(f"{who} asks {turn}"))
            reply = f"{who} hears {turn}"
            place = send(tracker, (who, turn), edit(messages), reply, system=f"It is {next(ticks)}.")
            assert place.parent == place.previous == ((who, turn - 1) if turn else None)
            messages.append(assistant(reply))


def test_a_tool_call_is_known_by_its_id_when_its_input_and_all_before_it_are_cleared():
    tracker, call = Tracker(), {"type": "tool_use", "name": "look", "input": {"at": "it"}}
    for who in "XY":
        send(tracker, who, [user("Go.")], [call | {"id": who}])
    cleared = [user("[cleared]"), assistant([call | {"id": "X", "input": {}}]), user("[cleared]")]
    assert send(tracker, "X2", cleared, "Done.").previous == "X"


@pytest.mark.parametrize("kept", ["First try.", "Second try."])
def test_a_repeat_stays_in_its_conversation_and_a_branch_starts_another(kept):
    tracker, second = Tracker(), [user("Go."), assistant("One."), user("More.")]
    send(tracker, 1, second[:1], "One.")
    assert not send(tracker, 2, second, "First try.").is_repeat
    again = send(tracker, "again", second, "Second try.")
    assert (again.is_repeat, again.parent, again.previous) == (True, 1, 2)
    assert send(tracker, 3, [*second, assistant(kept), user("More.")], "Three.").previous == "again"
    branch = send(tracker, "branch", [*second[:2], user("Or else?")], "Other.")
    assert (branch.is_repeat, branch.parent, branch.previous) == (False, 1, None)


@pytest.mark.parametrize("preserved", [[], [user("Go."), assistant("One.")]])
def test_a_conversation_goes_on_after_the_server_compacts_it(preserved):
    tracker, summary = Tracker(), [{"type": "compaction", "content": "So far, one."}]
    send(tracker, 1, [user("Go.")], "One.")
    send(tracker, 2, [user("Go."), assistant("One."), user("More.")], summary)
    assert send(tracker, 3, [assistant(summary), *preserved, user("More.")], "Two.").previous == 2


def test_an_example_is_not_taken_for_an_earlier_reply_with_the_same_words():
    tracker, example = Tracker(), [user("Great film"), assistant("positive")]
    places = [send(tracker, n, [*example, user(f"Review {n}")], "positive") for n in range(4)]
    assert [place.parent for place in places] == [None] * 4


def test_only_the_latest_turns_are_remembered():
    tracker = Tracker(limit=3)
    for number in range(50):
        send(tracker, number, [user(f"Go {number}")], f"Reply {number}")
    following = ([user(f"Go {n}"), assistant(f"Reply {n}"), user("More.")] for n in (46, 47))
    assert [tracker.find({"messages": messages}).parent for messages in following] == [None, 47]
    assert len(tracker._by_clue) <= 3 * 7


@pytest.mark.parametrize("content", [None, 7, [7, None], [{}], [{"text": 7, "type": []}], {"a": 1}, "\ud83d"])
def test_a_log_may_hold_anything(content):
    tracker = Tracker()
    send(tracker, 1, [user(content)], content, system=content)
    assert send(tracker, 2, [user(content), assistant(content), user("More.")], content).previous == 1


def test_a_thread_is_put_back_in_order():
    first = {"system": "Be brief.", "thread": {"type": "create"}, "messages": [user("a")]}
    second, third = ({"thread": {"previous_message_id": "m"}, "messages": [user(text)]} for text in "ce")
    whole = unthreaded(third, [(second, "d"), (first, "b")])
    assert whole == first | {"messages": [user("a"), assistant("b"), user("c"), assistant("d"), user("e")]}
