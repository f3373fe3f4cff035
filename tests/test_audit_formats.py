"""Each format of log, beyond the totals of Claude Code's session files."""

import gzip
import json
from hashlib import sha256

import anthropic
import pytest
from claude_code_logs import MODEL, Log, agent, main
from loopback import message
from support_logs import api_log

import ctxlab
from ctxlab.accounting.usage import Usage
from ctxlab.audit.read import exchanges_by_thread, read_bill
from ctxlab.audit.report import audit

NANO = 1_777_593_600 * 10**9  # 2026-05-01.


@pytest.fixture(params=["log.jsonl", "log.json.gz"])
def audited(request, tmp_path):
    def run(records, **layout):
        data = "".join(json.dumps(record, **layout) + "\n" for record in records).encode()
        (tmp_path / request.param).write_bytes(gzip.compress(data) if "gz" in request.param else data)
        return audit(tmp_path)

    return run


def response(usage, id="msg_1", content=()):
    return {"id": id, "type": "message", "model": MODEL, "content": list(content), "usage": usage.to_api()}


def sizes(report):
    return [thread["requests"] for thread in report["threads"]]


def test_bare_responses_are_followed_by_the_cache_that_they_read(audited):
    usages = [Usage(0, 50_000), Usage(0, 8_000), Usage(0, 1_000, 0, 50_000), Usage(0, 60_000, 0, 8_000)]
    report = audited([*map(response, usages), {"type": "error", "error": {}}])
    assert (report["total"]["usd"], sizes(report)) == (pytest.approx(0.119 * 6.25 + 0.058 * 0.5), [2, 2])
    assert list(report["by_day"]) == ["undated"] and report["misses"]["count"] == 0
    assert not any("cache" in lever for option in report["replay"]["options"] for lever in option["levers"])


@pytest.mark.parametrize(
    "when", ["2026-05-01T23:30:00", "2026-05-02T01:30:00+02:00", NANO / 1e9, NANO // 10**6]
)
def test_times_errors_and_repeated_lines_in_a_request_log(audited, when):
    request = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]}
    line = {"timestamp": when, "request": request, "response": response(Usage(input=1_000))}
    other = line | {"request": request | {"system": "The same id and counts, but another request."}}
    failed = [
        line | {"response": each} for each in (None, {"type": "error", "error": {}}, {"input_tokens": 9})
    ]
    report = audited([*failed, line, line, other])
    assert (report["by_day"]["2026-05-01"]["usd"], report["skipped"]) == (0.01, [])


def test_a_tool_runner_s_server_side_thread_is_one_conversation(audited):
    def step(number):
        call = {"type": "tool_use", "id": f"t{number}", "name": "search", "input": {}}
        result = {"type": "tool_result", "tool_use_id": f"t{number - 1}", "content": "x" * 5_600}
        thread = (
            {"type": "continue", "previous_message_id": f"m{number - 1}"} if number else {"type": "create"}
        )
        request = {
            "model": MODEL,
            "thread": thread,
            "messages": [{"role": "user", "content": [result] if number else "Go"}],
        }
        return {
            "request": request,
            "response": response(Usage(input=500 + 2_000 * number), f"m{number}", [call]),
        }

    report = audited(map(step, range(4)))
    assert sizes(report) == [4]
    assert report["threads"][0]["context_by_request"][-1]["search results"] == pytest.approx(6_000, rel=0.02)


def test_interleaved_conversations_that_open_alike_are_kept_apart(audited):
    def step(who, number):
        said = ["Hello", *(f"{who} {n}" for n in range(2 * number))]
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(said)]
        return {
            "request": {"model": MODEL, "messages": messages},
            "response": response(Usage(input=9 + number), who),
        }

    order = [("a", 0), ("b", 0), ("a", 1), ("b", 1), ("a", 2), ("a", 3), ("b", 2)]
    assert sizes(audited([step(*each) for each in order])) == [4, 3]


def streamed(reported):
    def event(number, usage, parent=None):
        message = response(usage, f"m{number}") | {"stop_reason": None}
        return {"type": "assistant", "message": message, "session_id": "s", "parent_tool_use_id": parent}

    return [
        {"type": "system", "subtype": "init", "session_id": "s", "cwd": "/home/ann/shop"},
        event(1, Usage(2, 60_000, 0, 0, 1)),
        event(2, Usage(2, 8_000, 0, 0, 1), "toolu_1"),
        event(3, Usage(2, 500, 0, 8_000, 1), "toolu_1"),
        event(4, Usage(2, 500, 0, 60_000, 1)),
        {"type": "result", "session_id": "s", "modelUsage": reported},
    ]


def test_stream_json_has_two_threads_no_miss_and_the_output_of_its_result(audited):
    sums = {"inputTokens": 8, "cacheReadInputTokens": 68_000, "cacheCreationInputTokens": 69_000}
    report = audited(streamed({MODEL: sums | {"outputTokens": 4_001}}))
    assert (sizes(report), report["misses"]["count"], list(report["by_project"])) == ([2, 2], 0, ["shop"])
    usd = (8 * 5 + 68_000 * 0.5 + 69_000 * 6.25 + 4_001 * 25) / 1e6
    assert report["total"]["usd"] == pytest.approx(usd) == sum(report["usd_by_class"].values())
    assert not report["total"]["usd_is_lower_bound"]


def test_stream_json_is_a_lower_bound_without_its_sums_or_with_sums_that_do_not_fit(audited):
    total = audited(streamed(None))["total"]
    assert (total["output"], total["output_is_lower_bound"]) == (4, True)
    [skipped] = audited(streamed({"claude-haiku-4-5": {"inputTokens": 900_000}}))["skipped"]
    assert "cannot be matched" in skipped["why"]


def attributes(fields):
    kinds = {str: "stringValue", int: "intValue", float: "doubleValue"}
    return [
        {"key": key, "value": {kinds[type(v)]: v if type(v) is float else str(v)}}
        for key, v in fields.items()
    ]


def span(id, parent="", operation="chat", **counts):
    fields = {"gen_ai.operation.name": operation, "gen_ai.request.model": MODEL}
    fields |= {f"gen_ai.usage.{key.replace('__', '.')}": value for key, value in counts.items()}
    ids = {"traceId": "t", "spanId": id, "parentSpanId": parent}
    return ids | {"startTimeUnixNano": str(NANO), "attributes": attributes(fields)}


def export(*spans):
    resource = {"attributes": attributes({"service.name": "shop"})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": list(spans)}]}]}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("written", ["cache_creation__input_tokens", "cache_write__input_tokens"])
@pytest.mark.parametrize("prompt", [130_213, 5], ids=["the convention", "Anthropic's meaning"])
def test_a_span_s_cached_tokens_count_once_and_so_do_the_spans_around_it(audited, prompt, written, indent):
    counts = {"input_tokens": prompt, "cache_read__input_tokens": 128_955, written: 1_253, "output_tokens": 9}
    around = [span("framework", "agent", **counts), span("agent", operation="invoke_agent", **counts)]
    report = audited([export(span("sdk", "framework", **counts)), export(*around)], indent=indent)
    total = report["by_project"]["shop"]
    assert (total["requests"], total["input"], report["threads"][0]["peak_context"]) == (1, 5, 130_213)
    assert "unknown lifetime" in report["lower_bound_because"][0]


@pytest.mark.parametrize(
    ("estimate", "usd", "exact"), [(1.0075, 1.0075, True), (0.6325, 0.6325, True), (0.0, 0.6325, False)]
)
def test_claude_code_s_events_take_the_ttl_that_their_cost_implies(audited, estimate, usd, exact):
    fields = {"session.id": "s", "model": MODEL, "input_tokens": 1_000, "output_tokens": 100}
    fields |= {"cache_creation_tokens": 100_000, "cache_read_tokens": 0, "cost_usd": estimate}
    events = [
        {"timeUnixNano": str(NANO), "body": {"stringValue": name}, "attributes": attributes(fields)}
        for name in ("claude_code.api_request", "claude_code.tool_result")
    ]
    report = audited([{"resourceMetrics": []}, {"resourceLogs": [{"scopeLogs": [{"logRecords": events}]}]}])
    assert (report["by_session"]["s"]["usd"], report["total"]["usd_is_lower_bound"]) == (usd, not exact)
    assert report["replay"]["agent"] == "Claude Code"


@pytest.mark.parametrize(
    "damage",
    [
        {"response": "text"},
        {"response": {"model": MODEL, "usage": {"prompt_tokens": 5}}},
        {"model": MODEL, "usage": {"input_tokens": 900, "input_token_details": {"cache_read": 800}}},
        [1],
        {"request": 3},
    ],
)
def test_a_line_with_no_usable_response_is_reported(audited, damage):
    report = audited([response(Usage(input=5)), damage])
    assert (report["total"]["requests"], [each["line"] for each in report["skipped"]]) == (1, [2])


def test_dicts_may_hold_the_sdks_objects_and_its_omitted_arguments():
    log = api_log(12, {step: step - 5 for step in range(6, 12)})
    from_sdk = [
        each
        | {"request": {"tools": anthropic.omit, "thinking": anthropic.NOT_GIVEN} | each["request"]}
        | {"response": anthropic.types.Message.construct(**each["response"])}
        for each in log
    ]
    report = audit(from_sdk)
    assert report == audit(log) and report["replay"]["losses"]["traced_calls"] == 6


def test_traffic_with_no_response_costs_nothing_and_undated_logs_fall_in_no_period(tmp_path, capsys):
    assert audit([])["total"]["usd"] == 0 and audit([{"response": None}])["misses"]["first"] is None
    (tmp_path / "log.jsonl").write_text(json.dumps(response(Usage(input=5))))
    main([str(tmp_path), "--since", "2026-01-01"])
    assert "no time" in " ".join(capsys.readouterr().out.split())


def test_logs_of_one_name_keep_the_projects_of_their_folders(tmp_path):
    for tokens, project in enumerate(("blog", "shop"), start=1):
        (tmp_path / project).mkdir()
        (tmp_path / project / "calls.jsonl").write_text(json.dumps(response(Usage(input=tokens))))
    assert {name: row["input"] for name, row in audit(tmp_path)["by_project"].items()} == {
        "blog": 1,
        "shop": 2,
    }


def test_a_recorded_run_of_the_sdk_s_tool_runner_is_one_conversation(tmp_path, server):
    @anthropic.beta_tool
    def look() -> str:
        """Look something up."""
        return "found"

    calls = [{"type": "tool_use", "id": f"toolu_{n}", "name": "look", "input": {}} for n in range(2)]
    server.script = [message(content=[call], stop_reason="tool_use") for call in calls]
    client = ctxlab.connect("live", budget_usd=5, base_url=server.url, api_key="dummy", recordings=tmp_path)
    question = [{"role": "user", "content": "Look twice."}]
    client.beta.messages.tool_runner(model=MODEL, max_tokens=50, messages=question, tools=[look]).until_done()
    assert sizes(audit(tmp_path)) == [3]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_responses_or_events_is_a_log(audited, indent):
    responses = [response(Usage(input=1_000 * n), f"m{n}") for n in (1, 2)]
    assert audited([responses], indent=indent)["total"]["usd"] == 0.015
    assert sizes(audited([streamed(None)], indent=indent)) == [2, 2]


LINE = json.dumps(response(Usage(input=2_000), "other"))


@pytest.mark.parametrize(
    ("name", "data", "usd", "reported"),
    [
        ("calls.jsonl.1", LINE.encode(), 0.015, False),
        ("calls.log.2026-05-01", f"[INFO] started\n{LINE}".encode(), 0.015, True),
        ("calls.jsonl.zst", b"\x28\xb5\x2f\xfd", 0.005, True),
        ("cut.json", f"[{LINE}, {LINE[:30]}".encode(), 0.005, True),
        ("wrapped.json", f'{{"calls": [{LINE}]}}'.encode(), 0.005, True),
        ("powershell.json", LINE.encode("utf-16"), 0.005, True),
        ("printed.log", b"Message(usage=Usage(input_tokens=2000))", 0.005, True),
        ("tool-result.json", json.dumps([{"type": "text", "text": LINE}]).encode(), 0.005, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_token_counts_is_counted_or_reported(tmp_path, name, data, usd, reported):
    (tmp_path / "calls.jsonl").write_text(json.dumps(response(Usage(input=1_000))))
    (tmp_path / name).write_bytes(data)
    total = audit(tmp_path)["total"]
    assert (total["usd"], total["usd_is_lower_bound"]) == (usd, reported)


@pytest.mark.parametrize("running_total", [True, False])
def test_a_resumed_stream_does_not_pay_for_earlier_runs_again(tmp_path, running_total):
    for run in (1, 2, 3):
        reply = response(Usage(input=1_000, output=1), f"m{run}") | {"stop_reason": None}
        runs = run if running_total else 1
        result = {"type": "result", "usage": Usage(input=1_000, output=500).to_api()}
        result["modelUsage"] = {MODEL: {"inputTokens": 1_000 * runs, "outputTokens": 500 * runs}}
        with (tmp_path / f"{min(run, 2)}.jsonl").open("a") as file:
            for event in ({"type": "assistant", "message": reply}, result):
                print(json.dumps(event | {"session_id": "s"}), file=file)
    assert audit(tmp_path)["total"]["output"] == 1_500


def api_request(second, source, written, read, **more):
    fields = {"event.name": "api_request", "session.id": "s1", "model": MODEL, "query_source": source}
    fields |= {"input_tokens": 0, "output_tokens": 100, "cache_creation_tokens": written}
    fields |= {"cache_read_tokens": read, **more}
    event = {"timeUnixNano": str(NANO + second * 10**9), "attributes": attributes(fields)}
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": [event]}]}]}


def test_a_parent_that_waits_for_its_subagent_misses_its_own_cache(audited):
    steps = [api_request(200 * n, "agent:builtin:Explore", 8_000, 8_000 * (n - 1)) for n in (1, 2)]
    first, last = (
        api_request(0, "repl_main_thread", 60_000, 0),
        api_request(500, "repl_main_thread", 61_000, 0),
    )
    report = audited([first, *steps, last])
    [miss] = report["misses"]["dearest"]
    assert (sizes(report), miss["cause"], miss["tokens"]) == ([2, 2], "expiry", 60_000)


def test_telemetry_beside_the_session_s_own_log_counts_once(audited, tmp_path):
    agent(1, requestId="req_1").save(tmp_path)
    events = [api_request(n, "sdk", 20_000, 0, request_id=f"req_{n}") for n in (1, 2)]
    assert audited(events)["total"]["usd"] == 2 * 0.1275


def test_claude_code_s_request_is_put_together_only_if_all_of_it_is_in_the_log(tmp_path):
    log = Log()
    log.user("Hello")
    hello = {"role": "user", "content": [{"type": "text", "text": "Hello"}]}
    spelled_out = sha256(json.dumps(hello, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    log.add("api-request-shape", shapeHash="h", shape={"system": [{"type": "text", "text": "Be brief."}]})
    log.add("api-request-blob", {"role": "user", "content": "More"}, hash="more")
    breakpoints = [{"path": ["messages", 1, "content", 0], "value": {"type": "ephemeral"}}, {"path": [9]}]
    requests = {
        "first": {"tail": [spelled_out]},
        "second": {"base": "first", "keep": 1, "tail": ["more"], "cacheControl": breakpoints},
        "unknown message": {"base": "second", "keep": 2, "tail": ["lost"]},
        "unknown base": {"base": "unknown message", "keep": 1, "tail": []},
    }
    for id, fields in requests.items():
        log.add("api-request", id=id, shapeHash="h", params={"model": MODEL}, **fields)
        log.reply(Usage(input=1_000), requestRef=id)
    [thread] = exchanges_by_thread(read_bill(log.save(tmp_path)), "blocks")
    first, second, *others = (each.detail.request for each in thread)
    more = {"type": "text", "text": "More", "cache_control": {"type": "ephemeral"}}
    assert first["messages"] == [hello] and second["messages"] == [hello, {"role": "user", "content": [more]}]
    assert second["messages"][0] is first["messages"][0] and others == [None, None]


def test_cache_counts_under_a_gateway_s_own_name_make_the_bill_a_lower_bound(audited):
    usage = {"input_tokens": 50, "output_tokens": 10, "total_tokens": 90_060, "cache_read_tokens": 90_000}
    [why] = audited([{"model": MODEL, "usage": usage}])["lower_bound_because"]
    assert why.endswith("does not know: cache_read_tokens.")
    both = usage | {"cache_read_input_tokens": 90_000}
    assert audited([{"model": MODEL, "usage": both}])["lower_bound_because"] == []
