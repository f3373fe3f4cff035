"""Given and recorded replies, in order for each conversation. All of them here are scripted."""

import asyncio
from itertools import count

import anthropic
import pytest
from loopback import message

import ctxlab
from ctxlab.accounting.tokens import text_tokens
from ctxlab.sources import simulated
from ctxlab.sources.client import adapter_of
from ctxlab.sources.rehearsal import OutOfReplies

MODEL = "claude-sonnet-5-6"
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("look", "write")]
LONG = "Work with care. " * 300


def call(name="look", **arguments):
    return {"type": "tool_use", "name": name, "input": arguments}


def user(content):
    return {"role": "user", "content": content}


def request(messages, **more):
    return {"model": MODEL, "max_tokens": 500, "tools": TOOLS, "messages": messages} | more


def following(reply):
    results = [
        {"type": "tool_result", "tool_use_id": b.id, "content": "fine"}
        for b in reply.content
        if b.type == "tool_use"
    ]
    return [{"role": "assistant", "content": reply.content}, user(results or "Go on.")]


def converse(client, turns, opening="Begin.", edit=lambda messages: messages, system=lambda: LONG, **more):
    messages, replies = [user(opening)], []
    for _ in range(turns):
        replies.append(client.beta.messages.create(**request(edit(messages), system=system(), **more)))
        messages += following(replies[-1])
    return replies


def gist(replies):
    return [getattr(reply.content[-1], "text", None) or reply.content[-1].input for reply in replies]


SCRIPT = [[call(n=1)], "Same.", "Same.", ["Again.", call(n=1)], "Done."]
EXPECTED = [{"n": 1}, "Same.", "Same.", {"n": 1}, "Done."]


@pytest.fixture(autouse=True)
def no_cold_start(monkeypatch):
    monkeypatch.setattr(simulated, "COLD_START_SECONDS", 0)


def test_ids_and_stop_reasons_are_filled_in_and_the_requests_are_priced():
    client = ctxlab.connect("simulated", replies=SCRIPT)
    replies = converse(client, 5, cache_control={"type": "ephemeral"})
    assert gist(replies) == EXPECTED
    assert [r.stop_reason for r in replies] == ["tool_use", "end_turn", "end_turn", "tool_use", "end_turn"]
    assert replies[0].content[0].id != replies[3].content[1].id
    assert all("simulated" in reply.id and reply.usage.output_tokens > 0 for reply in replies)
    first = replies[0].usage
    assert first.input_tokens + first.cache_creation_input_tokens == ctxlab.count_tokens(
        request([user("Begin.")], system=LONG)
    )
    assert replies[1].usage.cache_read_input_tokens == first.cache_creation_input_tokens > 1_000


EXAMPLE = [user("Like this?"), {"role": "assistant", "content": "Like so."}]
ticks = count()


@pytest.mark.parametrize(
    "changes",
    [
        {"system": lambda: f"It is {next(ticks)}. {LONG}"},
        {"edit": lambda messages: [user(f"It is {next(ticks)}."), *messages[1:]]},
        {"edit": lambda messages: [*EXAMPLE, *messages]},
        {"edit": lambda messages: messages[:1] + messages[1:][-6:]},
    ],
    ids=["system", "first message", "examples", "window"],
)
def test_each_conversation_gets_the_replies_whatever_the_prompt_says(changes):
    client = ctxlab.connect("simulated", replies=SCRIPT)
    assert gist(converse(client, 5, **changes)) == gist(converse(client, 5, **changes)) == EXPECTED


@pytest.mark.parametrize("kept", [3, 5])
@pytest.mark.parametrize("script", ["aaaaaab", "abacadaa", "aabaabaac"])
def test_replies_with_the_same_words_keep_their_order_under_a_sliding_window(script, kept):
    client = ctxlab.connect("simulated", replies=list(script))
    for _ in range(2):
        assert gist(converse(client, len(script), edit=lambda messages: messages[-kept:])) == list(script)
    with pytest.raises(OutOfReplies):
        converse(client, len(script) + 1, edit=lambda messages: messages[-kept:])


def test_windowed_conversations_at_different_places_are_kept_apart_and_a_retry_does_not_move_on():
    client = ctxlab.connect("simulated", replies=list("aaaab"))
    histories, said = {name: [] for name in "XY"}, dict.fromkeys("XY", "")
    for name in "XXXYXYYXYY":
        histories[name].append(user(f"{name} {len(said[name])}"))
        reply = client.messages.create(**request(histories[name][-3:]))
        histories[name].append({"role": "assistant", "content": reply.content})
        said[name] += reply.content[0].text
    assert said == {"X": "aaaab", "Y": "aaaab"}

    client = ctxlab.connect("simulated", replies=list("aab"))
    second = request([user("Begin."), *following(converse(client, 1)[0])])
    assert gist([client.messages.create(**second) for _ in range(3)]) == ["a"] * 3


def test_an_agent_that_rewrites_the_replies_still_moves_on_and_runs_out():
    def rewritten(messages):
        return [m if m["role"] == "user" else m | {"content": "(noted)"} for m in messages]

    client = ctxlab.connect("simulated", replies=["a", "b", "c"])
    assert gist(converse(client, 3, edit=rewritten)) == ["a", "b", "c"]
    with pytest.raises(OutOfReplies):
        converse(client, 4, edit=rewritten)


def test_concurrent_conversations_each_get_every_reply_and_ids_of_their_own():
    async def one(client):
        messages, replies = [user("Begin.")], []
        for _ in SCRIPT:
            replies.append(await client.messages.create(**request(messages, system=f"At {next(ticks)}.")))
            messages += following(replies[-1])
            await asyncio.sleep(0)
        return replies

    async def several():
        client = ctxlab.connect_async("simulated", replies=SCRIPT)
        return await asyncio.gather(*(one(client) for _ in range(6)))

    conversations = asyncio.run(several())
    assert [gist(replies) for replies in conversations] == [EXPECTED] * 6
    assert len({replies[0].content[0].id for replies in conversations}) == 6


def test_running_out_is_a_clear_error_and_counting_uses_no_reply():
    client = ctxlab.connect("simulated", replies=["Only."])
    assert client.messages.count_tokens(model=MODEL, messages=[user("Hi")]).input_tokens
    with pytest.raises(OutOfReplies, match="has had all 1 of its replies"):
        converse(client, 2)


@pytest.mark.parametrize(
    ("replies", "words"),
    [
        ([], "no reply to rehearse"),
        ("Hello", "put it in a list"),
        ([call()], r"replies\.0 must be a string or a list"),
        (["a", [{"type": "tool_use"}]], r"replies\.1\.0\.name is missing"),
        ([[7]], r"replies\.0\.0 is of the wrong type"),
    ],
)
def test_bad_replies_are_refused_at_once(replies, words):
    with pytest.raises((ValueError, OSError), match=words):
        ctxlab.connect("simulated", replies=replies)


def test_a_reply_longer_than_max_tokens_is_cut():
    (reply,) = converse(ctxlab.connect("simulated", replies=[LONG]), 1, max_tokens=30)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 30)


def test_a_tool_that_is_now_deferred_is_searched_for_first():
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    tools = [search, *(tool | {"defer_loading": True} for tool in TOOLS)]
    replies = converse(ctxlab.connect("simulated", replies=[[call()], [call()], "Done."]), 3, tools=tools)
    assert [[block.type for block in reply.content] for reply in replies] == [
        ["server_tool_use", "tool_search_tool_result", "tool_use"],
        ["tool_use"],
        ["text"],
    ]


def test_the_place_survives_a_summary_that_replaces_the_history():
    client = ctxlab.connect("simulated", replies=["a", "b", "c"])
    messages = [user("Begin.")]
    messages += following(client.messages.create(**request(messages)))
    on_demand = ctxlab.Policy(compact=ctxlab.Compact(trigger=1, on_demand=True))
    betas = on_demand.carrying_summary().parameters()["betas"]
    summary = client.beta.messages.create(**request(messages, compaction={"type": "summarize"}, betas=betas))
    assert gist([client.beta.messages.create(**request(following(summary), betas=betas))]) == ["b"]


def record(server, folder, *conversations):
    """Each is an opening and its replies. They take turns, as concurrent ones would."""
    client, ids = server.connect(recordings=folder), count()
    histories = [[user(opening)] for opening, _ in conversations]
    for turn in range(len(conversations[0][1])):
        for messages, (_, replies) in zip(histories, conversations, strict=True):
            said = replies[turn]
            blocks = None if isinstance(said, str) else [said | {"id": f"call_{next(ids)}"}]
            stop = "tool_use" if blocks else "end_turn"
            server.script = [message(said, content=blocks, stop_reason=stop, model=MODEL, output_tokens=77)]
            messages += following(client.messages.create(**request(messages, system="The old prompt.")))


def test_recorded_conversations_are_told_apart_under_a_new_prompt(server, tmp_path):
    record(
        server,
        tmp_path,
        ("Mend the fence.", [call(), "Ready.", "Fence done."]),
        ("Paint the shed.", [call(), "Ready.", "Shed done."]),
        ("Mend the fence today.", [call(), "Ready.", "Done today."]),
    )
    client = ctxlab.connect("simulated", replies=tmp_path)
    for opening, ending in [
        ("At 09:14: Paint the shed, please.", "Shed done."),
        ("Mend the fence.", "Fence done."),
        ("Mend the fence today.", "Done today."),
        ("Mend the fence.", "Fence done."),
    ]:
        replies = converse(client, 3, opening)
        assert gist(replies) == [{}, "Ready.", ending]
        assert replies[0].usage.output_tokens == 77 and "simulated" in replies[0].id


def test_a_reply_keeps_its_thinking_on_any_model_and_its_text_is_counted_again(server, tmp_path):
    thinking = {"type": "thinking", "thinking": "", "signature": "s" * 40}
    text = "Unquestionably straightforward arithmetic. " * 20
    content = [thinking, {"type": "text", "text": text}]
    server.script = [message(content=content, model="claude-haiku-4-5-20251001", output_tokens=4_000)]
    converse(server.connect(recordings=tmp_path), 1, model="claude-haiku-4-5", max_tokens=8_000)
    client, names = (
        ctxlab.connect("simulated", replies=tmp_path),
        ("claude-haiku-4-5", MODEL, "claude-opus-5-6"),
    )
    same, sonnet, opus = (converse(client, 1, model=name, max_tokens=8_000)[0] for name in names)
    longer = text_tokens(text, MODEL) - text_tokens(text, "claude-haiku-4-5")
    assert same.usage.output_tokens == 4_000 and sonnet.usage.output_tokens == 4_000 + longer > 4_000
    assert ctxlab.cost(opus) == pytest.approx(2 * ctxlab.cost(sonnet), rel=0.01)


def test_a_rehearsal_follows_the_latest_recording_unless_an_older_one_fits_exactly(server, tmp_path):
    def said(client, description, clock="09:15"):
        tools = [TOOLS[0] | {"description": description}]
        return gist(converse(client, 2, tools=tools, system=lambda: f"It is {clock}."))

    for description, clock in (("Old.", "07:15"), ("New.", "08:30")):
        server.script = [message("Ready."), message(description)]
        said(server.connect(recordings=tmp_path), description, clock)
    client = ctxlab.connect("simulated", replies=tmp_path)
    asked = ("New.", "New.", "Edited.", "Edited.", "Old.")
    assert [said(client, description)[-1] for description in asked] == [*["New."] * 4, "Old."]


def test_samples_that_a_rerun_added_take_turns_with_those_that_it_replayed(server, tmp_path):
    for samples in (1, 2):
        client = server.connect(recordings=tmp_path)
        recorded = [gist(converse(client, 1))[0] for _ in range(samples)]
    client = ctxlab.connect("simulated", replies=tmp_path)
    assert [gist(converse(client, 1))[0] for _ in range(2)] == recorded == ["reply 1", "reply 2"]


def test_a_rehearsed_web_search_costs_its_fee():
    searches = [{"type": "server_tool_use", "id": f"s{n}", "name": "web_search", "input": {}} for n in (1, 2)]
    (reply,) = converse(ctxlab.connect("simulated", replies=[[*searches, "Found."]]), 1)
    tokens = (2 * reply.usage.input_tokens + 10 * reply.usage.output_tokens) / 1e6
    assert ctxlab.cost(reply) == pytest.approx(tokens + 2 * 0.01)


def test_tasks_started_together_all_write_what_follows_a_warm_prefix():
    def marked(text):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]

    async def fan_out():
        create = ctxlab.connect_async("simulated").messages.create
        await create(**request([user("Warm up.")], system=marked(LONG)))
        shared = request([user(marked("A long report. " * 200))], system=marked(LONG))
        return [reply.usage for reply in await asyncio.gather(*(create(**shared) for _ in range(5)))]

    first, *others = asyncio.run(fan_out())
    assert first.cache_read_input_tokens and first.cache_creation_input_tokens and others == [first] * 4


def test_openings_like_none_that_was_recorded_take_the_conversations_in_order(server, tmp_path):
    record(server, tmp_path, ("One", ["First."]), ("Two", ["Second."]))
    client = ctxlab.connect("simulated", replies=str(tmp_path))
    assert [gist(converse(client, 1, "Other"))[0] for _ in range(3)] == ["First.", "Second.", "First."]


def test_a_tool_runner_recorded_on_a_thread_is_rehearsed(server, tmp_path):
    @anthropic.beta_tool
    def look() -> str:
        """Look."""
        return "fine"

    def run(client, system):
        runner = client.beta.messages.tool_runner(**request([user("Begin.")], tools=[look], system=system))
        return gist(list(runner))

    server.script = [
        message(content=[call() | {"id": f"call_{n}"}], stop_reason="tool_use") | {"id": f"msg_{n}"}
        for n in (1, 2)
    ] + [message("Done.")]
    recorded = run(server.connect(budget_usd=10, recordings=tmp_path), "Old.")
    assert server.requests[-1][2]["thread"]["previous_message_id"] == "msg_2"
    assert run(ctxlab.connect("simulated", replies=tmp_path), "New.") == recorded == [{}, {}, "Done."]


def test_a_stated_size_lets_a_pdf_through():
    pdf = {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}
    with pytest.raises(simulated.CannotSimulate, match="State its size"):
        converse(ctxlab.connect("simulated"), 1, [pdf])
    small, large = (converse(ctxlab.connect("simulated", sizes=n), 1, [pdf])[0] for n in (1_000, 5_000))
    assert large.usage.input_tokens - small.usage.input_tokens == 4_000


def test_a_recorded_turn_that_paused_is_followed_by_its_ending(server, tmp_path):
    def run(client):
        messages, stops = [user("Begin.")], []
        while stops[-1:] != ["end_turn"] and len(stops) < 5:
            reply = client.messages.create(**request(messages))
            messages.append({"role": "assistant", "content": reply.content})
            stops.append(reply.stop_reason)
        return stops

    searches = [{"type": "server_tool_use", "id": f"s{n}", "name": "web_search", "input": {}} for n in (1, 2)]
    server.script = [*(message(content=[each], stop_reason="pause_turn") for each in searches), message()]
    recorded = run(server.connect(recordings=tmp_path))
    assert run(ctxlab.connect("simulated", replies=tmp_path)) == recorded == [*["pause_turn"] * 2, "end_turn"]


def test_the_older_api_version_allows_sampling_on_older_models():
    client, hot = ctxlab.connect("simulated"), {"extra_body": {"temperature": 0}, "system": lambda: "Hi."}
    older = {"extra_headers": {"anthropic-version": "2023-06-01"}}
    assert converse(client, 1, model="claude-haiku-4-5", **hot, **older)
    for refused in ({"model": "claude-haiku-4-5"}, older):
        with pytest.raises(anthropic.BadRequestError, match="temperature"):
            converse(client, 1, **hot, **refused)


def test_only_recent_requests_are_kept_for_diagnostics(monkeypatch):
    monkeypatch.setattr(simulated, "KEPT_FOR_DIAGNOSTICS", 3)
    client = ctxlab.connect("simulated")
    replies = converse(client, 6, diagnostics={"previous_message_id": None})
    assert list(adapter_of(client).source._diagnosed) == [reply.id for reply in replies[-3:]]


def test_an_agent_that_rewrites_its_questions_and_the_replies_still_moves_on():
    def rewritten(messages):
        return [message | {"content": f"Edit {next(ticks)}"} for message in messages]

    client = ctxlab.connect("simulated", replies=["a", "b", "c"])
    assert gist(converse(client, 3, edit=rewritten)) == ["a", "b", "c"]
    with pytest.raises(OutOfReplies):
        converse(client, 4, edit=rewritten)


def test_a_history_from_an_earlier_run_is_taken_up_where_it_ends():
    messages = [user("Begin.")]
    for reply in converse(ctxlab.connect("simulated", replies=SCRIPT), 3):
        messages += following(reply)
    reply = ctxlab.connect("simulated", replies=SCRIPT).messages.create(**request(messages))
    assert reply.content[0].text == "Again."


def test_many_calls_that_share_an_example_each_get_their_own_reply_under_a_new_prompt(server, tmp_path):
    def classify(client, number, system):
        messages = [user("Great film"), {"role": "assistant", "content": "label 0"}, user(f"Film {number}")]
        return client.messages.create(**request(messages, system=system)).content[0].text

    live, labels = server.connect(recordings=tmp_path), [f"label {number % 7}" for number in range(50)]
    server.script = [message(label) for label in labels]
    assert [classify(live, number, "Old.") for number in range(50)] == labels
    client = ctxlab.connect("simulated", replies=tmp_path)
    assert [classify(client, number, "New.") for number in reversed(range(50))] == labels[::-1]


def test_conversations_that_open_alike_part_where_the_recorded_ones_did(server, tmp_path):
    def run(client, topic):
        messages = [user("Hello")]
        messages += [following(client.messages.create(**request(messages)))[0], user(topic)]
        return client.messages.create(**request(messages)).content[0].text

    live = server.connect(recordings=tmp_path)
    server.script = [message(text) for text in ("Yes?", "Mended.", "Yes?", "Painted.")]
    assert [run(live, topic) for topic in ("The fence.", "The shed.")] == ["Mended.", "Painted."]
    client = ctxlab.connect("simulated", replies=tmp_path)
    assert [run(client, topic) for topic in ("The shed.", "The fence.")] == ["Painted.", "Mended."]
