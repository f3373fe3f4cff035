"""The simulated client, driven through the real SDK."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from threading import Barrier

import anthropic
import pytest
from PIL import Image

import ctxlab
from ctxlab.accounting import policies, tokens
from ctxlab.accounting.diagnose import best_markers, why_miss
from ctxlab.accounting.request import prompt_of
from ctxlab.accounting.usage import Usage
from ctxlab.agent.tool_search import server_search
from ctxlab.sources import simulated
from ctxlab.sources.simulated import CannotSimulate, Clock, reply_with

MODEL = "claude-sonnet-5"
FIVE, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
EDITING, COMPACTING, ON_DEMAND = (
    [policies.EDITING_BETA],
    [policies.COMPACTION_BETA],
    [policies.ON_DEMAND_BETA],
)


def words(count, label="some"):
    return label + " text" * count


def text(value, marker=None):
    return {"type": "text", "text": value} | ({"cache_control": marker} if marker else {})


def user(*content):
    return {"role": "user", "content": [text(c) if isinstance(c, str) else c for c in content]}


def assistant(*content):
    return user(*content) | {"role": "assistant"}


def tool(name, size=5, **fields):
    return {"name": name, "description": words(size, name), "input_schema": {"type": "object"}, **fields}


def call(number, name="read", **arguments):
    return {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": arguments}


def result(number, content="done"):
    return {"type": "tool_result", "tool_use_id": f"toolu_{number}", "content": content}


def image(width=56, height=56):
    data = io.BytesIO()
    Image.new("1", (width, height)).save(data, "png")
    encoded = base64.b64encode(data.getvalue()).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}


def ask(*messages, **fields):
    return {"model": MODEL, "max_tokens": 100, "messages": list(messages or [user("Hi")]), **fields}


def layered(marker=FIVE, **fields):
    """A marker at the end of each level."""
    tools = [tool("read"), tool("write", 1_200, cache_control=marker)]
    base = ask(user(text(words(300), marker)), tools=tools, system=[text(words(400), marker)])
    return base | fields


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def client(clock, monkeypatch):
    monkeypatch.setattr(simulated, "COLD_START_SECONDS", 0)
    return ctxlab.connect("simulated", clock=clock).with_options(timeout=60)


@pytest.fixture
def send(client):
    return lambda request: Usage.from_api(client.beta.messages.create(**request).usage.to_dict())


def test_a_reply_is_a_placeholder_of_the_length_asked_for(client):
    request = ask(max_tokens=900, extra_headers=reply_with(output_tokens=500))
    reply = client.messages.create(**request)
    anthropic.types.Message.model_validate(reply.to_dict())
    assert reply.content[0].text.startswith("[simulated reply]")
    assert reply.usage.output_tokens == tokens.text_tokens(reply.content[0].text, MODEL) == 500
    with client.messages.stream(**request) as stream:
        assert stream.get_final_message().usage.output_tokens == 500
    cut = client.messages.create(**request | {"max_tokens": 30})
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 30)
    counted = client.messages.count_tokens(model=MODEL, messages=request["messages"]).input_tokens
    assert counted == reply.usage.input_tokens == ctxlab.count_tokens(request)


def test_count_tokens_reads_arguments_as_the_sdk_does(client):
    request = ask(extra_body={"system": words(100)}, thinking=anthropic.omit, tool_choice=anthropic.NOT_GIVEN)
    assert ctxlab.count_tokens(request) == client.messages.create(**request).usage.input_tokens > 100


def test_replies_can_be_sent_back_as_they_came(client):
    request = ask(tools=[tool("read")], tool_choice={"type": "any"})
    with client.messages.stream(**ask(thinking={"type": "adaptive"})) as stream:
        said = stream.get_final_message().content
    called = client.messages.create(**request).content
    for spell in (lambda block: block, lambda block: block.to_dict()):
        answered = user(result(0) | {"tool_use_id": called[0].id})
        request["messages"] = [user("Hi"), assistant(*map(spell, [*said, *called])), answered]
        assert client.messages.create(**request).usage.input_tokens == ctxlab.count_tokens(request)


def test_the_tool_runner_is_billed_for_its_whole_history(client):
    @anthropic.beta_tool
    def read() -> str:
        """Read the file."""
        return words(100)

    runner = client.beta.messages.tool_runner(
        **ask(user(words(1_000)), tools=[read], tool_choice={"type": "any"}), max_iterations=3
    )
    first, second, third = (reply.usage.input_tokens for reply in runner)
    assert third - second == second - first > 100
    with pytest.raises(tokens.Uncountable, match="thread"):
        ctxlab.count_tokens(ask(thread={"type": "continue", "previous_message_id": "msg_1"}))


def test_what_the_model_is_no_longer_shown_takes_no_room():
    reminder = {"role": "system", "content": words(100), "clear_at": "next_user_message"}
    later = [assistant("Hello"), user("More")]
    assert ctxlab.count_tokens(ask(user("Hi"), reminder)) > 100
    assert ctxlab.count_tokens(ask(user("Hi"), reminder, *later)) == ctxlab.count_tokens(
        ask(user("Hi"), *later)
    )
    after = [assistant({"type": "compaction", "content": "So far."}), user("More")]
    cited = user(CITED | {"citations": {"enabled": True}})
    assert ctxlab.count_tokens(ask(cited, *after)) == ctxlab.count_tokens(ask(*after))


def test_a_new_input_price_keeps_the_cache_ratios(client):
    added = ctxlab.add_model("discounted", like="claude-sonnet-5-6", input=1)
    assert (added.cache_write_5m, added.cache_write_1h, added.cache_read) == (1.25, 2, 0.05)
    _, warm = (client.messages.create(**layered(model="discounted", max_tokens=0)) for _ in range(2))
    assert ctxlab.cost(warm) == pytest.approx((warm.usage.cache_read_input_tokens * 0.05 + 4) / 1e6)


def test_forced_tools_and_formats_get_the_required_fields(client):
    fields = {"n": {"type": "integer"}, "unit": {"$ref": "#/$defs/Unit"}, "optional": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": ["n", "unit"]}
    schema["$defs"] = {"Unit": {"enum": ["kg", "g"]}}
    forced = client.messages.create(
        **ask(tools=[tool("weigh", input_schema=schema)], tool_choice={"type": "any"})
    )
    assert (forced.stop_reason, forced.content[0].input) == ("tool_use", {"n": 0, "unit": "kg"})
    formatted = client.messages.create(
        **ask(output_config={"format": {"type": "json_schema", "schema": schema}})
    )
    assert json.loads(formatted.content[0].text) == {"n": 0, "unit": "kg"}


@pytest.mark.parametrize(("marker", "lifetime"), [(FIVE, 300), (HOUR, 3_600)])
def test_a_read_renews_an_entry_and_silence_ends_it(send, clock, marker, lifetime):
    request = layered(marker)
    first = send(request)
    written = first.cache_write_1h if marker is HOUR else first.cache_write_5m
    assert written == first.prompt - 2
    for gap, read in (lifetime - 1, written), (lifetime - 1, written), (lifetime, 0):
        clock.sleep(gap)
        assert send(request).cache_read == read


def test_mixed_lifetimes(send, clock):
    request = ask(user(text(words(300), FIVE)), system=[text(words(2_000), HOUR)])
    first = send(request)
    clock.sleep(600)
    assert first.cache_write_1h > 2_000 > first.cache_write_5m > 300
    assert send(request) == first._replace(cache_write_1h=0, cache_read=first.cache_write_1h)


@pytest.mark.parametrize(("model", "cached"), [("claude-opus-5", 1), (MODEL, 0), ("claude-haiku-4-5", 0)])
def test_minimum(send, model, cached):
    assert bool(send(ask(user(words(700)), model=model, cache_control=FIVE)).cache_write_5m) == cached


WEB = {"type": "web_search_20250305", "name": "web_search"}
CITED = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A fact."}}
BASE = layered()


@pytest.mark.parametrize(
    ("change", "level", "named"),
    [
        ({"model": "claude-opus-5"}, "tools", "model"),
        ({"tools": BASE["tools"][::-1]}, "tools", "tools.0"),
        ({"tools": BASE["tools"][1:]}, "tools", "tools.0"),
        ({"system": [text("Today.", FIVE)]}, "system", "system.0"),
        ({"tools": [*BASE["tools"], WEB], "tool_choice": {"type": "none"}}, "system", "web search"),
        (
            {"messages": [*BASE["messages"], user(CITED | {"citations": {"enabled": True}})]},
            "system",
            "citations",
        ),
        ({"tool_choice": {"type": "any"}}, "messages", "tool_choice"),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, "messages", "parallel"),
        ({"messages": [*BASE["messages"], user(image())]}, "messages", "images"),
        ({"thinking": {"type": "disabled"}}, "messages", "thinking"),
        ({"output_config": {"effort": "low"}}, "messages", "effort"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {}}}}, "messages", "output format"),
        ({"messages": [user(text(words(300, "other"), FIVE))]}, "messages", "messages.0.content.0"),
        ({"output_config": {"effort": "high"}, "thinking": {"type": "adaptive"}}, None, "Nothing"),
        ({"tool_choice": {"type": "auto"}, "max_tokens": 7}, None, "Nothing"),
    ],
)
def test_invalidation_table(send, change, level, named):
    def kept(**fields):
        return ctxlab.count_tokens(BASE | fields)

    first, second = send(BASE), send(BASE | change)
    low, high = {
        "tools": (0, 0),
        "system": (1_200, 1_600),
        "messages": (1_900, 2_000),
        None: (2_300, kept()),
    }[level]
    assert low <= second.cache_read <= high
    miss = why_miss(BASE, BASE | change)
    assert (miss.level, miss.usage.cache_read) == (level, second.cache_read)
    assert named in miss.cause
    assert miss.lost_tokens <= first.cache_write_5m - second.cache_read


def test_speed_loses_the_system_prompt_and_doubles_the_price(client):
    request = layered(model="claude-opus-5-5")
    assert why_miss(request, request | {"speed": "fast"}).level == "system"
    slow, fast = (
        client.messages.create(**ask(model="claude-opus-5-5", speed=s)) for s in ("standard", "fast")
    )
    assert ctxlab.cost(fast) == 2 * ctxlab.cost(slow)


def test_spelling_does_not_matter_but_the_order_of_arguments_does():
    def request(opening, **arguments):
        return ask(opening, assistant(call(1, **arguments)), user(result(1)), cache_control=FIVE)

    first = request({"role": "user", "content": words(1_500)}, a=1, b=2)
    respelt = user({"text": words(1_500), "citations": None, "type": "text"})
    assert why_miss(first, request(respelt, a=1, b=2)).level is None
    assert why_miss(first, request(respelt, b=2, a=1)).where == "messages.1.content.0"


@pytest.mark.parametrize(("added", "hit"), [(19, True), (20, False)])
def test_lookback(send, added, hit):
    first = ask(system=[text(words(1_500), FIVE)])
    second = ask(user(*["more"] * added), system=words(1_500), cache_control=FIVE)
    send(first)
    assert bool(send(second).cache_read) == hit
    assert ("out of reach" in why_miss(first, second).cause) != hit


def test_a_run_of_tool_calls_is_one_position(send):
    first = ask(user(words(1_500)), cache_control=FIVE)
    wide = [assistant(*map(call, range(30))), user(*map(result, range(30)))]
    assert send(first).cache_write_5m == send(first | {"messages": first["messages"] + wide}).cache_read


@pytest.mark.parametrize(("model", "kept"), [("claude-haiku-4-5", False), ("claude-sonnet-4-6", True)])
def test_old_thinking_counts_only_where_it_is_kept(model, kept):
    thought = {"type": "thinking", "thinking": words(200), "signature": "x"}
    sizes = [
        ctxlab.count_tokens(ask(user("Hi"), assistant(*blocks, "Hello"), user("More"), model=model))
        for blocks in ([thought], [])
    ]
    assert (sizes[0] > sizes[1] + 200) if kept else (sizes[0] == sizes[1])


def test_prewarming(client, send):
    warm = client.messages.create(**layered(max_tokens=0))
    assert (warm.content, warm.stop_reason, warm.usage.output_tokens) == ([], "max_tokens", 0)
    assert send(layered()).cache_read == warm.usage.cache_creation_input_tokens > 0


def test_an_entry_is_readable_once_the_response_has_begun(send, clock):
    request = layered(extra_headers=reply_with(first_token_after=2))
    assert [send(request).cache_read for _ in range(2)] == [0, 0]
    clock.sleep(2)
    assert send(request).cache_read > 0


def test_requests_in_flight_cannot_read_each_other(send, monkeypatch):
    all_cold = Barrier(3)
    monkeypatch.setattr(simulated, "COLD_START_SECONDS", 1)
    monkeypatch.setattr(simulated.time, "sleep", lambda seconds: seconds and all_cold.wait(30))
    with ThreadPoolExecutor(3) as pool:
        assert [usage.cache_read for usage in pool.map(send, [BASE] * 3)] == [0, 0, 0]
    assert send(BASE).cache_read > 0


def test_both_overflows(client):
    request = ask(user(*[words(9_990)] * 20), model="claude-haiku-4-5", max_tokens=1_000)
    assert client.messages.create(**request).stop_reason == "end_turn"
    cut = client.messages.create(**request, extra_headers=reply_with(output_tokens=900))
    assert cut.stop_reason == "model_context_window_exceeded"
    assert cut.usage.input_tokens + cut.usage.output_tokens == 200_000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**request, system=words(500))


LOOP = [user("Go"), assistant(call(1)), user(result(1))]
BUDGET = {"model": "claude-haiku-4-5", "max_tokens": 2_000}
SUMMARY = {"type": "compaction", "content": "So far.", "signature": "s"}
UNSIGNED = {"type": "compaction", "content": "So far."}
NINE, USES = {"type": "input_tokens", "value": 9}, {"type": "tool_uses", "value": 60_000}
OPTIONAL = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(13)}}
SUMMARIZE = {"compaction": {"type": "summarize"}, "betas": ON_DEMAND}


def editing(*edits, betas=EDITING):
    return {"context_management": {"edits": list(edits)}, "betas": betas}


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (ask(extra_body={"temperature": 1}), "temperature"),
        (ask(max_tokens=128_001), "max_tokens"),
        (ask(messages=[]), "messages"),
        (ask(user("Hi") | {"cache_control": FIVE}), "messages.0.cache_control: a message has no such field"),
        (ask(system=[text("Hi") | {"cache-control": FIVE}]), "system.0.cache-control"),
        (ask(system=[text("")]), "no empty one"),
        (ask(system=[image()]), "text blocks only"),
        (ask(user(call(1)), assistant(result(1)), user("Hi")), "belongs to the assistant"),
        (ask(*LOOP[:2], user("Here:", result(1))), "must come before"),
        (ask(user("Go"), assistant(call(1), call(1)), user(result(1), result(1))), "'toolu_1' is used twice"),
        *[
            (
                ask(tools=[tool("a", input_schema={"type": "object", key: [{}]})]),
                f"{key} cannot be at the top",
            )
            for key in ("anyOf", "oneOf", "allOf")
        ],
        (ask(tools=[tool(name, strict=True, input_schema=OPTIONAL) for name in "ab"]), "24 optional"),
        (ask(*LOOP[:2], user(result(1, "") | {"is_error": True})), "needs content"),
        (ask(user("Hi"), assistant("It is "), **BUDGET), "white space"),
        (ask(**editing({"type": policies.CLEAR_THINKING}), thinking={"type": "disabled"}), "needs thinking"),
        (ask(**editing({"type": policies.CLEAR_THINKING}), **BUDGET), "needs thinking"),
        (ask(**editing({"type": policies.CLEAR_TOOL_USES, "keep": {"value": 1}})), "type of `keep`"),
        (ask(**editing({"type": policies.COMPACT, "trigger": USES}, betas=COMPACTING)), "type of `trigger`"),
        (ask(assistant(UNSIGNED), user("Hi"), betas=COMPACTING), "needs the edit compact_20260112"),
        (ask(tools=[tool("a")], tool_choice={"type": "required"}), "tool_choice.type"),
        (ask(tools=[tool("a")], tool_choice={"type": "tool"}), "tool_choice.name is missing"),
        (ask(tools=[tool(f"t{n}", strict=True) for n in range(21)]), "strict"),
        (ask(speed="turbo"), "speed"),
        (ask(speed="fast", model="claude-opus-5"), "fast-mode-2026-02-01"),
        (ask(inference_geo="mars"), "inference_geo"),
        (ask(stop_sequences="END"), "stop_sequences"),
        (ask(thinking={"type": "adaptive", "budget_tokens": 2_000}), "budget_tokens"),
        (ask(user("Hi"), {"role": "system", "content": [], "output_config": {"effort": "low"}}), "beta"),
        (ask(user(image(8_001, 1))), "8000 pixels"),
        (ask(assistant(SUMMARY | {"tool_changes": None}), user("Hi"), betas=ON_DEMAND), "null fields"),
        (ask(thread={"type": "continue", "previous_message_id": "msg_1"}), "threads are not simulated"),
        (ask(user("")), "blank"),
        (ask(user(), user("Hi")), "empty"),
        (ask(tool_choice={"type": "tool", "name": 7}), "tool_choice.name is of the wrong type"),
        (ask(context_management={"edits": ["tidy"]}), "edits.0.type is missing"),
        (ask(user({"type": "text"})), "messages.0.content.0.text is missing"),
        (ask(user("Hi"), assistant("The answer is")), "prefill"),
        (ask(user("Hi"), assistant(CITED), user("Hi")), "document"),
        (ask(user(text("Hi") | {"citations": [{}]})), "citations"),
        (ask(user("Hi"), {"role": "system", "content": "Be brief."}), "system message"),
        (ask(user(*[image()] * 101), model="claude-haiku-4-5"), "100 images"),
        (ask(user({"type": "image", "source": {"type": "base64", "data": "AAAA"}})), "not a base64"),
        (ask(*LOOP[:2], user("No result")), "has no tool_result"),
        (ask(user(result(1))), "has no tool_use"),
        (ask(tools=[tool("a"), tool("a")]), "twice"),
        (ask(tools=[tool("a b")]), "letters"),
        (ask(tools=[{"type": "", "name": "a"}]), "input_schema is missing"),
        (ask(tools=[tool("a")], tool_choice={"type": "any"}, model="claude-opus-5-6"), "forced"),
        (ask(tools=[tool("a")], tool_choice={"type": "tool", "name": "b"}), "not in `tools`"),
        (ask(tools=[tool("a", defer_loading=True)]), "stay loaded"),
        (ask(tools=[tool("a"), tool("b", defer_loading=True, cache_control=FIVE)]), "cannot take"),
        (ask(*LOOP[:2], user(result(1, [{"type": "tool_reference", "tool_name": "b"}]))), "refers"),
        (ask(thinking={"type": "enabled", "budget_tokens": 1_024}), "thinking.type"),
        (ask(thinking={"type": "disabled"}, model="claude-sonnet-5-6"), "thinking.type"),
        (
            ask(thinking={"type": "disabled"}, output_config={"effort": "max"}, model="claude-opus-5"),
            "effort max",
        ),
        (ask(thinking={"type": "enabled", "budget_tokens": 1_023}, **BUDGET), "at least 1024"),
        (ask(thinking={"type": "enabled", "budget_tokens": 2_000}, **BUDGET), "less than"),
        (ask(output_config={"effort": "low"}, model="claude-haiku-4-5"), "effort"),
        (ask(speed="fast", model="claude-opus-5-6"), "fast mode"),
        (ask(inference_geo="us", model="claude-haiku-4-5"), "inference_geo"),
        (ask(user(*[text("a", FIVE)] * 5)), "at most 4"),
        (ask(user(*[text("a", FIVE)] * 4), cache_control=FIVE), "at most 4"),
        (ask(user(text("a", FIVE), text("b", HOUR))), "1h breakpoint"),
        (ask(user(text("a", FIVE), "b"), cache_control=HOUR), "1h breakpoint"),
        (ask(user(text("a", HOUR)), cache_control=FIVE), "differs"),
        (ask(cache_control={"type": "ephemeral", "ttl": "2h"}), "ttl"),
        (ask(max_tokens=0, stream=True), "streaming"),
        (ask(**editing({"type": policies.CLEAR_TOOL_USES}, betas=[])), "needs the beta"),
        (ask(**editing({"type": policies.CLEAR_TOOL_USES}, {"type": policies.CLEAR_THINKING})), "come first"),
        (ask(**editing({"type": "tidy"})), "Unknown context edit"),
        (ask(**editing({"type": policies.COMPACT, "trigger": NINE}, betas=COMPACTING)), "50000"),
        (ask(**SUMMARIZE, model="claude-haiku-4-5"), "does not support"),
        (ask(**SUMMARIZE, stop_sequences=["x"]), "excludes"),
        (ask(user("Hi"), assistant(SUMMARY), user("Hi"), betas=ON_DEMAND), "must come first"),
    ],
)
def test_refusals(client, request_, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause):
        client.beta.messages.create(**request_)


@pytest.mark.parametrize(
    "request_",
    [
        ask(*LOOP, *LOOP[1:]),
        ask(
            *[assistant(UNSIGNED | {"content": None}), user("Hi"), assistant(UNSIGNED), user("Hi")],
            **editing(
                {"type": policies.CLEAR_TOOL_USES}, {"type": policies.COMPACT}, betas=EDITING + COMPACTING
            ),
        ),
        ask(tools=[tool("a", input_schema={"type": "object", "properties": {"anyOf": {"anyOf": [{}]}}})]),
        ask(**editing({"type": policies.CLEAR_THINKING})),
        ask(model="us.anthropic.claude-haiku-4-5-20251001-v1:0"),
        ask(model="anthropic/claude-sonnet-4.6"),
    ],
)
def test_near_misses_are_accepted(client, request_):
    assert client.beta.messages.create(**request_).stop_reason == "end_turn"


def test_a_reused_id_names_the_result_of_its_own_turn():
    request = ask(*LOOP, assistant(call(1, "write")), user(result(1)))
    assert [b.tool for b in prompt_of(request).blocks if b.kind == "tool_result"] == ["read", "write"]


def test_a_summary_can_be_carried_without_starting_another(client):
    carrying = policies.Policy(compact=policies.Compact(50_000)).carrying_summary().parameters()
    reply = client.beta.messages.create(**ask(assistant(UNSIGNED), user(words(60_000)), **carrying))
    assert [block.type for block in reply.content] == ["text"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_statuses(client):
    for model in (
        "claude-sonnet-4-5",
        "no-such-model",
        "claude-sonnet-5-20260101",
        "claude-opus-5-latest",
        "claude-sonnet-4.6",
    ):
        with pytest.raises(anthropic.NotFoundError):
            client.messages.create(**ask(model=model))
    assert client.messages.create(**ask(model="claude-haiku-4-5-20251001")).stop_reason == "end_turn"
    with pytest.raises(anthropic.ContentTooLargeError):
        client.messages.create(**ask(user("x" * 32_000_000)))
    with pytest.raises(anthropic.BadRequestError, match="server tools"):
        client.messages.count_tokens(model=MODEL, messages=[user("Hi")], tools=[server_search("bm25")])


@pytest.mark.parametrize(
    "request_",
    [
        ask(user({"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}})),
        ask(user({"type": "image", "source": {"type": "file", "file_id": "file_1"}})),
        ask(tools=[WEB]),
        ask(tools=[{"type": "code_execution_20260120", "name": "code_execution"}]),
    ],
)
def test_what_cannot_be_counted_is_an_error(client, request_):
    with pytest.raises(CannotSimulate, match="offline"):
        client.messages.create(**request_)
    with pytest.raises(tokens.Uncountable):
        ctxlab.count_tokens(request_)


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}
PHOTO = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}


@pytest.mark.parametrize(
    ("request_", "name"),
    [
        (ask(user(PDF, "Sum up.")), "application/pdf"),
        (ask(user(PDF | {"title": "Report"}, "Sum up.")), "Report"),
        (ask(*LOOP[:2], user(result(1, [text("Look."), PHOTO]))), "https://example.com/a.png"),
        (ask(user(PHOTO)), "image"),
        (ask(user("Hi"), assistant(FOUND), user("More"), tools=[WEB]), "web_search_tool_result"),
        (ask(tools=[{"type": "code_execution_20260120", "name": "code_execution"}]), "code_execution"),
        (ask(mcp_servers=[{"type": "url", "name": "a", "url": "https://example.com"}]), "mcp_servers"),
    ],
)
def test_a_stated_size_stands_in_for_what_cannot_be_counted(request_, name):
    rest = ctxlab.count_tokens(request_, sizes=0)
    assert (
        ctxlab.count_tokens(request_, {name: 700, "*": 1}) == ctxlab.count_tokens(request_, 700) == rest + 700
    )
    assert sum(bool(block.uncounted) for block in prompt_of(request_, sizes=0).blocks) == 1
    with pytest.raises(tokens.Uncountable, match="State its size"):
        ctxlab.count_tokens(request_, {"something else": 700})
    with pytest.raises(ValueError, match="whole number"):
        ctxlab.count_tokens(request_, {name: "many"})


def test_a_changed_pdf_is_named_as_the_cause_of_a_miss():
    other = PDF | {"source": PDF["source"] | {"data": "JVBERi0x"}}
    first, second = (ask(user(pdf, text("Sum up.", FIVE))) for pdf in (PDF, other))
    assert why_miss(first, first, sizes=9_000).lost_tokens == 0
    miss = why_miss(first, second, sizes=9_000)
    assert (miss.where, round(miss.lost_tokens, -2)) == ("messages.0.content.0", 9_000)
    assert best_markers([first, first], sizes=9_000).markers


@pytest.mark.parametrize(
    ("size", "old", "new"),
    [
        ((200, 200), 64, 64),
        ((1920, 1080), 1_560, 2_691),
        ((1500, 2000), 1_564, 3_888),
        ((3840, 2160), 1_560, 4_784),
    ],
)
def test_images_match_the_table_in_the_vision_guide(size, old, new):
    for model, patches in ("claude-haiku-4-5", old), (MODEL, new):
        added = ctxlab.count_tokens(ask(user("Hi", image(*size)), model=model)) - ctxlab.count_tokens(
            ask(model=model)
        )
        assert added == patches + 3


def test_a_changed_prefix_refuses_its_thinking(client):
    request = ask(model="claude-sonnet-5-6", max_tokens=900, system="Be brief.")
    reply = client.beta.messages.create(**request, extra_headers=reply_with(thinking_tokens=300))
    assert (reply.usage.output_tokens, reply.usage.output_tokens_details.thinking_tokens) == (320, 300)
    request["messages"] += [assistant(*reply.content), user("More")]
    assert client.beta.messages.create(**request, cache_control=FIVE).usage.input_tokens > 320
    request["system"] = "Be long."
    with pytest.raises(anthropic.BadRequestError, match="signed"):
        client.beta.messages.create(**request)
    dropping = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    dropped = client.beta.messages.create(
        **request, thinking=dropping, betas=["thinking-binding-controls-2026-08-01"]
    )
    assert [change.path for change in dropped.input_transformations] == ["messages.1.content.0"]
    assert dropped.usage.input_tokens < 100


def agent_history(steps, size=2_000):
    messages = [user("Go")]
    for step in range(steps):
        messages += [assistant(call(step)), user(result(step, words(size)))]
    return messages


def test_clearing_is_reported_every_time_and_rewrites_the_cache_once(client):
    policy = policies.Policy(clear=policies.ClearToolResults(trigger=9_000, keep=1)).parameters()
    base = {"system": [text(words(1_500), FIVE)], "cache_control": FIVE, **policy}
    before, at, after = (client.beta.messages.create(**ask(*agent_history(n), **base)) for n in (3, 4, 5))
    assert before.context_management.applied_edits == []
    (edit,) = at.context_management.applied_edits
    assert (edit.cleared_tool_uses, after.context_management.applied_edits) == (3, [edit])
    assert at.usage.cache_read_input_tokens < 1_600
    assert after.usage.cache_read_input_tokens == Usage.from_api(at.usage.to_dict()).prompt - 2
    counted = client.beta.messages.count_tokens(model=MODEL, messages=agent_history(4), **base)
    assert (
        counted.context_management.original_input_tokens - counted.input_tokens == edit.cleared_input_tokens
    )


def test_clearing_thinking(client):
    turn = [assistant({"type": "thinking", "thinking": words(200), "signature": "x"}, "So"), user("And?")]
    policy = policies.Policy(clear_thinking=policies.ClearThinking(keep=1)).parameters()
    (edit,) = client.beta.messages.create(
        **ask(user("Go"), *turn * 3, **policy)
    ).context_management.applied_edits
    assert edit.cleared_thinking_turns == 2
    assert 400 < edit.cleared_input_tokens < 450


@pytest.mark.parametrize("pause", [False, True])
def test_compaction_at_a_threshold(client, pause):
    policy = policies.Policy(compact=policies.Compact(50_000, pause=pause)).parameters()
    request = ask(*agent_history(26), max_tokens=16_000, cache_control=FIVE, **policy)
    with client.beta.messages.stream(**request) as stream:
        reply = stream.get_final_message()
    assert [block.type for block in reply.content] == ["compaction", "text"][: 2 - pause]
    assert [step.type for step in reply.usage.iterations] == ["compaction", "message"][: 2 - pause]
    assert reply.stop_reason == ("compaction" if pause else "end_turn")
    assert Usage.from_api(reply.usage.to_dict()).prompt < 3_200
    assert ctxlab.cost(reply) > 52_000 * 2.5e-6 + 3_000 * 10e-6
    request["messages"] += [assistant(*reply.content)] + [user("Next")] * (not pause)
    (step,) = client.beta.messages.create(**request).usage.iterations
    assert 3_000 < Usage.from_api(step.to_dict()).prompt < 3_200
    assert bool(step.cache_read_input_tokens) != pause


def test_compaction_on_demand(client):
    reply = client.beta.messages.create(**ask(*agent_history(2), **SUMMARIZE))
    assert (reply.stop_reason, reply.usage.input_tokens, reply.usage.output_tokens) == ("compaction", 0, 0)
    assert reply.usage.iterations[0].input_tokens > 4_000
    assert reply.content[0].signature
    following = ask(assistant(*reply.content), user("Next"), betas=ON_DEMAND)
    assert client.beta.messages.create(**following).usage.input_tokens < 250


@pytest.mark.parametrize("method", ["bm25", "regex"])
def test_a_search_bills_two_passes_and_keeps_the_cache(client, send, method):
    hidden = [tool(name, 500, defer_loading=True) for name in ("weather", "invoice")]
    request = ask(
        user("The weather?"), tools=[server_search(method), *hidden], system=[text(words(1_500), FIVE)]
    )
    size = ctxlab.count_tokens(request)
    assert size == ctxlab.count_tokens(request | {"tools": request["tools"][:2]})
    reply = client.beta.messages.create(**request)
    assert [block.type for block in reply.content] == [
        "server_tool_use",
        "tool_search_tool_result",
        "tool_use",
    ]
    assert reply.content[-1].name == "weather"
    usage = Usage.from_api(reply.usage.to_dict())
    assert 2 * size + 500 < usage.prompt < 2 * size + 650
    assert usage.cache_read > 1_500
    request["messages"] += [
        assistant(*reply.content),
        user(result(0) | {"tool_use_id": reply.content[-1].id}),
    ]
    request["tools"].append(tool("later", defer_loading=True))
    assert send(request | {"cache_control": FIVE}).cache_read == usage.cache_write_5m


def test_diagnostics(client):
    def reason(request, previous):
        found = client.messages.create(**request, diagnostics={"previous_message_id": previous}).diagnostics
        return found and found.cache_miss_reason.type

    first = client.messages.create(**BASE, diagnostics={"previous_message_id": None}).id
    assert reason(BASE, first) is None
    assert reason(BASE | {"system": "New"}, first) == "system_changed"
    assert reason(BASE | {"model": "claude-opus-5"}, first) == "model_changed"
    assert reason(BASE | {"tool_choice": {"type": "none"}}, first) == "unavailable"
    assert reason(BASE, "msg_other") == "previous_message_not_found"


def test_a_miss_is_priced_as_a_write_in_place_of_a_read():
    first = layered(HOUR, model="claude-opus-5")
    miss = why_miss(first, first | {"tools": [tool("new"), *first["tools"]]})
    assert miss.lost_tokens == ctxlab.count_tokens(first) - 2
    assert miss.usd == pytest.approx(miss.lost_tokens * (10 - 0.5) / 1e6)


def test_misses_with_no_difference():
    assert "expired" in why_miss(BASE, BASE, gap_seconds=300).cause
    assert "minimum" in why_miss(*[ask(cache_control=FIVE)] * 2).cause
    assert "no cache breakpoint" in why_miss(*[ask(user(words(1_500)))] * 2).cause


def test_a_change_does_not_hide_a_cause_that_would_miss_anyway():
    unmarked = why_miss(*(ask(user(words(500, label)), system=words(3_000)) for label in "ab"))
    assert unmarked.cause == "The first request has no cache breakpoint."
    assert 3_000 < unmarked.lost_tokens < 3_010
    late = why_miss(BASE, BASE | {"messages": [user(text("Other", FIVE))]}, gap_seconds=900)
    assert ("expired" in late.cause, late.where, late.level) == (True, "messages.0.content.0", "tools")
    short = why_miss(*(ask(system=[text(time, FIVE)]) for time in ("09:41", "09:42")))
    assert "minimum" in short.cause and "system.0" in short.cause


@pytest.mark.parametrize(
    ("gap", "expected"), [(60, (("system.0", "5m"),)), (900, (("system.0", "1h"),)), (4_000, ())]
)
def test_best_markers_follow_the_gap(send, clock, gap, expected):
    requests = [ask(user(f"Question {n}"), system=words(2_000), cache_control=FIVE) for n in range(5)]
    untouched = deepcopy(requests)
    best = best_markers(requests, [gap * n for n in range(5)])
    assert (best.markers, requests) == (expected, untouched)
    assert best.usd < best.as_sent_usd
    total = 0
    for request in best.requests:
        total += ctxlab.cost({"model": MODEL, "usage": send(request)._replace(output=0).to_api()})
        clock.sleep(gap)
    assert total == pytest.approx(best.usd)


def test_best_markers_bridge_a_wide_turn():
    requests = [ask(user(words(1_500), *[words(50)] * 25 * turn)) for turn in range(8)]
    places = dict(best_markers(requests).markers)
    assert places == {"the end of the previous request": "5m", "the last block": "5m"}


def test_a_growing_conversation_tokenises_each_block_once(send, monkeypatch):
    import ctok

    seen, count = [], ctok.token_count
    monkeypatch.setattr(
        ctok, "token_count", lambda value, version: seen.append(value) or count(value, version)
    )
    for turns in range(1, 8):
        send(ask(*[user(f"Only once, {n}") for n in range(turns)], cache_control=FIVE))
    assert [value for value in seen if value.startswith("Only once")] == [f"Only once, {n}" for n in range(7)]


def test_what_is_remembered_of_a_request_follows_its_changes():
    found = {"type": "tool_reference", "tool_name": "b"}
    request = ask(*LOOP[:1], assistant(call(1, a="x")), user(result(1, [found])), tools=[tool("a")])
    request["tools"].append(tool("b", defer_loading=True))
    untouched, size = deepcopy(request), ctxlab.count_tokens(request)
    best_markers([request]).requests[0]["messages"][1]["content"][0]["input"]["a"] = "changed by the caller"
    request["messages"][1]["content"][0]["input"]["a"] += " text" * 100
    request["tools"][1]["description"] += " text" * 50
    assert ctxlab.count_tokens(request) == size + 150
    assert best_markers([untouched]).requests[0]["messages"][1] == untouched["messages"][1]


def test_long_text_counts_the_same_in_pieces(monkeypatch):
    prose = "The quick brown fox, 42 times over, jumps.\n" * 100
    whole = [tokens.text_tokens(prose, model) for model in (MODEL, "claude-haiku-4-5", "claude-opus-4-7")]
    monkeypatch.setattr(tokens, "_CHUNK", 100)
    assert [tokens.text_tokens(prose, m) for m in (MODEL, "claude-haiku-4-5", "claude-opus-4-7")] == whole
