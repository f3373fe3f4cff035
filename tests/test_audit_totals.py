import gzip
import json
import subprocess
import sys

import pytest
from claude_code_logs import MODEL, Log, agent, main
from hypothesis import given
from hypothesis import strategies as st

import ctxlab
from ctxlab.accounting.usage import Usage
from ctxlab.audit import workers
from ctxlab.audit.read import read_bill, read_threads
from ctxlab.audit.readers import lines as logs
from ctxlab.audit.report import audit, bill_report


def report(*paths, **options):
    return bill_report(read_bill(*paths, **options))


def test_the_last_output_count_of_a_streamed_response_wins(tmp_path):
    log = Log()
    for output in (9, 159, 9):
        log.reply(Usage(input=1_000, output=output), id="one")
    total = report(log.save(tmp_path))["total"]
    assert (total["requests"], total["input"], total["output"]) == (1, 1_000, 159)
    assert total["usd"] == pytest.approx(0.005 + 159 * 25e-6)
    assert not total["usd_is_lower_bound"]


def test_a_response_counts_once_across_files_with_or_without_a_request_id(tmp_path):
    first, resumed = Log("a"), Log("b")
    first.reply(Usage(input=10, output=1), id="shared", requestId="req")
    resumed.reply(Usage(input=10, output=50), id="shared")
    for _ in range(2):
        resumed.reply(Usage(input=1, output=1), message={"id": None}, requestId="no message id")
    found = report(first.save(tmp_path), resumed.save(tmp_path / "deeper"), tmp_path)
    assert (found["total"]["requests"], found["total"]["output"]) == (2, 51)
    assert sum(row["requests"] for row in found["by_session"].values()) == 2


def test_writes_are_priced_by_their_lifetime(tmp_path):
    log = Log()
    log.reply(Usage(cache_write_5m=600_000, cache_write_1h=400_000))
    assert report(log.save(tmp_path))["total"]["usd"] == pytest.approx(7.75)


def test_a_compaction_pass_is_billed_but_is_not_the_context(tmp_path):
    answer = {"input_tokens": 23_000, "output_tokens": 1_000}
    summary = {"type": "compaction", "input_tokens": 180_000, "output_tokens": 3_500}
    log = Log()
    log.reply(answer | {"iterations": [summary, answer | {"type": "message"}]})
    bill = read_bill(log.save(tmp_path))
    total = bill_report(bill)["total"]
    assert (total["input"], total["output"], total["usd"]) == (203_000, 4_500, 1.1275)
    assert read_threads(bill)[0].requests[0].usage.prompt == 23_000


def test_options_and_search_fees_are_billed(tmp_path):
    log, usage = Log(), Usage(input=1_000_000).to_api()
    log.reply(usage | {"inference_geo": "us", "server_tool_use": {"web_search_requests": 0}})
    log.reply(usage | {"service_tier": "batch", "server_tool_use": {"web_search_requests": 3}})
    assert report(log.save(tmp_path))["total"]["usd"] == pytest.approx(5.5 + 2.5 + 0.03)


def test_long_prompt_prices_apply_to_each_request_and_not_to_their_sum(tmp_path):
    log = Log()
    for tokens in (60_000, 60_000, 200_000):
        log.reply(Usage(input=tokens), model="claude-haiku-5-5")
    assert report(log.save(tmp_path))["total"]["usd"] == pytest.approx(0.012 + 0.1)


def test_notices_nested_usage_and_unknown_records_change_nothing(tmp_path):
    log = agent(2)
    clean = report(log.save(tmp_path))
    log.reply(Usage(input=5), model="<synthetic>")
    log.add("progress", data={"message": log.lines[1]})
    log.add("next-years-record", "a message that is only a string", version=3)
    assert report(log.save(tmp_path)) == clean


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.rstrip(),
        lambda text: text.replace("PRIVATE", "\\ud83d "),
        lambda text: text.replace('"output_tokens": 100', '"output_tokens": 100.0'),
    ],
    ids=["byte-order mark", "CRLF", "blank lines", "no last newline", "half an emoji", "100.0"],
)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, resave):
    log = agent(3)
    log.lines.pop(0)  # So that the first line is one that counts.
    path = log.save(tmp_path)
    clean = report(path)
    path.write_bytes(resave(log.text()).encode())
    assert report(path) == clean
    assert len(read_threads(read_bill(path))[0].requests) == 3


@pytest.mark.parametrize(
    "damage",
    [
        '{"type":"assistant","message":{"id":"x","usa',
        '{"type":"user"}{"type":"user"}',
        "\0\0\0",
        "[" * 100_000,
        '{"type":"assistant"}',
        '{"type":"assistant","message":"words"}',
        '{"type":"assistant","message":{"id":"x","model":"m","usage":{"input_tokens":-1}}}',
        '{"type":"assistant","message":{"id":"x","model":"m","usage":{"input_tokens":"n/a"}}}',
    ],
    ids=range(8),
)
def test_a_damaged_line_is_skipped_and_placed(tmp_path, damage):
    lines = agent(3).text().splitlines()
    path = tmp_path / "s1.jsonl"
    path.write_text("\n".join([*lines[:3], damage, *lines[3:]]))
    found = report(path)
    assert (found["total"]["requests"], found["total"]["usd_is_lower_bound"]) == (3, True)
    assert [(each["file"], each["line"]) for each in found["skipped"]] == [(str(path), 4)]
    assert len(read_threads(read_bill(path))[0].requests) == 3


@pytest.fixture(scope="module")
def torn_log(tmp_path_factory):
    path = agent(6, growth=50).save(tmp_path_factory.mktemp("torn"))
    path.write_text(path.read_text() + '{"type":"assis')
    return path


@given(share=st.integers(100, 3_000))
def test_where_a_file_is_cut_into_shares_changes_nothing(torn_log, share):
    whole = report(torn_log)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "SHARE", share)
        assert report(torn_log) == whole
    assert whole["skipped"][0]["line"] == 14


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_workers_agree_with_one_process_and_only_a_terminal_shows_progress(torn_log, monkeypatch, capsys):
    alone = report(torn_log)
    for name, value in {"SHARE": 1_000, "BATCH": 2_000, "LONG_READ": 0}.items():
        monkeypatch.setattr(workers, name, value)
    monkeypatch.setattr(workers, "PROGRESS_AFTER", 0)
    assert report(torn_log, workers=2) == alone
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    report(torn_log)
    assert "Reading logs:" in capsys.readouterr().err


@pytest.mark.parametrize(
    "fields", [{"version": "2.1.39"}, {"message": {"stop_reason": None}}], ids=["old", "unfinished"]
)
def test_partial_output_counts_are_called_lower_bounds(tmp_path, capsys, fields):
    path = agent(1, **fields).save(tmp_path)
    assert report(path)["total"]["output_is_lower_bound"]
    main([str(path)])
    assert "Bill: at least $0.13" in capsys.readouterr().out


def test_an_unpriced_model_is_not_a_free_one(tmp_path, capsys):
    unknown = agent(3, model="claude-next", session="s2").save(tmp_path)
    agent(1).save(tmp_path)
    found = report(tmp_path)
    assert found["unpriced_models"] == ["claude-next"]
    assert found["by_model"]["claude-next"]["usd"] is None
    assert found["total"]["usd"] == found["by_model"][MODEL]["usd"] == pytest.approx(0.1275)
    assert main([str(unknown), "--html", str(tmp_path / "page.html")]) == 0
    assert "$" not in capsys.readouterr().out
    main([str(unknown), "--json"])
    assert json.loads(capsys.readouterr().out)["threads"][0]["usd"] is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"name,tokens\na,1\n", "is not a log"),
        (b'{"prompt": "hi"}\n', "is not a log"),
        (bytes(range(256)) * 9, "is not a log"),
        (agent(1).text().encode("utf-16"), "UTF-8"),
    ],
    ids=["empty", "csv", "other JSON lines", "binary", "UTF-16"],
)
def test_a_file_that_is_no_log_is_an_error_unless_it_only_lies_among_logs(tmp_path, capsys, content, message):
    (tmp_path / "other.jsonl").write_bytes(content)
    assert main([str(tmp_path / "other.jsonl"), str(agent(1).save(tmp_path))]) == 1
    output = capsys.readouterr()
    assert message in output.err and "other.jsonl" in output.err and not output.out
    found = report(tmp_path)
    assert found["total"]["requests"] == 1
    assert [each["line"] for each in found["skipped"]] == ([0] if content else [])
    assert found["total"]["usd_is_lower_bound"] == bool(content)


def test_an_empty_folder_and_a_missing_path_are_errors(tmp_path):
    with pytest.raises(logs.NotALog, match="holds no Claude Code log"):
        read_bill(tmp_path)
    with pytest.raises(logs.NotALog, match="does not exist"):
        read_bill(tmp_path / "nothing")


@pytest.mark.parametrize("share", [700, 10**6])
def test_an_endless_line_is_skipped_in_a_log_and_is_no_log_by_itself(tmp_path, monkeypatch, share):
    monkeypatch.setattr(logs, "MAX_LINE", 1_000)
    monkeypatch.setattr(workers, "SHARE", share)
    path = agent(2).save(tmp_path)
    found = report(path)
    assert (found["total"]["requests"], [each["line"] for each in found["skipped"]]) == (2, [3, 5])
    path.write_text("x" * 5_000)
    with pytest.raises(logs.NotALog, match="is not a log"):
        read_bill(path)


def test_a_link_to_a_folder_is_not_followed_and_is_reported_if_it_leads_elsewhere(tmp_path):
    named = agent(1).save(tmp_path / "named").parent
    (named / "loop").symlink_to(named)
    (named / "self.jsonl").symlink_to("self.jsonl")
    (named / "more").symlink_to(agent(2, session="s2").save(tmp_path / "elsewhere").parent)
    found = report(named)
    assert found["total"]["requests"] == 1
    assert [each["file"] for each in found["skipped"]] == [str(named / "more")]


@pytest.mark.parametrize("name", ["a", "z"])
def test_a_resumed_session_pays_only_for_what_it_added(tmp_path, name):
    agent(3, session="m").save(tmp_path)
    resumed = agent(5, session="m")
    for line in resumed.lines:
        line["sessionId"] = name
    resumed.save(tmp_path, name)
    assert {id: row["requests"] for id, row in report(tmp_path)["by_session"].items()} == {"m": 3, name: 2}


@pytest.mark.parametrize(
    "model",
    [
        "claude-opus-4-5-20251101[1m]",
        "claude-opus-4-5@20251101",
        "us.anthropic.claude-opus-4-5-20251101-v1:0",
        "global.anthropic.claude-opus-4-6-v1[1m]",
        "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-opus-4-7",
    ],
)
def test_cloud_and_long_context_ids_get_the_list_price(tmp_path, model):
    log, usage = Log(), {"input_tokens": 100_000}
    log.reply(usage | {"iterations": [usage | {"model": model}]}, model=model)
    assert report(log.save(tmp_path))["total"]["usd"] == 0.5


def test_new_fields_in_usage_and_a_missing_model_lose_no_response(tmp_path):
    log, usage = Log(), Usage(input=7).to_api()
    log.reply(usage | {"server_tool_use": {"by_tool": {"search": 1}}, "cache_creation": {"scope": "global"}})
    log.reply(usage | {"iterations": [usage | {"type": None}]}, model=None)
    found = report(log.save(tmp_path))
    assert (found["total"]["input"], found["skipped"], found["unpriced_models"]) == (
        14,
        [],
        ["unnamed model"],
    )


def test_responses_with_no_id_at_all_are_told_apart_by_what_they_hold(tmp_path):
    log = agent(4)
    for line in log.lines:
        line["uuid"] = line["parentUuid"] = line["message"]["id"] = None
    bill = read_bill(log.save(tmp_path), log.save(tmp_path / "copy"))
    assert len(bill.exchanges) == len(read_threads(bill)[0].requests) == 4


def test_subagent_files_that_were_not_named_are_pointed_out_and_not_read(tmp_path):
    session, helper = agent(1).save(tmp_path), Log()
    helper.reply(Usage(input=7), id="helper", agentId="a1", isSidechain=True)
    helper.save(tmp_path / "s1" / "subagents", "agent-a1")
    alone = report(session)
    assert alone["total"]["requests"] == 1 and "subagents" in alone["skipped"][0]["why"]
    assert read_bill(session).of_session("s1").skipped[0]._asdict() == alone["skipped"][0]
    both = report(session, tmp_path / "s1")
    assert (both["by_session"]["s1"]["requests"], both["skipped"]) == (2, [])


def test_recordings_are_billed_as_they_were_paid_for(tmp_path, server):
    client = ctxlab.connect("live", budget_usd=1, base_url=server.url, api_key="dummy", recordings=tmp_path)
    messages, paid = [], 0
    for question in ("one", "two", "three"):
        messages.append({"role": "user", "content": question})
        reply = client.messages.create(model="claude-sonnet-5-6", max_tokens=50, messages=messages)
        messages.append({"role": "assistant", "content": "noted"})
        paid += ctxlab.cost(reply)
    reply = client.messages.create(model="claude-sonnet-5-6", max_tokens=50, messages=messages[2:3])
    bill = read_bill(tmp_path)
    assert bill_report(bill)["total"]["usd"] == pytest.approx(paid + ctxlab.cost(reply)) != 0
    assert [len(thread.requests) for thread in read_threads(bill)] == [3, 1]

    [file] = tmp_path.glob("*.jsonl")
    header, part, *rest = file.read_bytes().splitlines(keepends=True)
    header = json.dumps(dict(reversed(json.loads(header).items()))).encode() + b"\n"
    file.write_bytes(b"".join([header, part[:5] + b"\n", *rest]))
    damaged = report(tmp_path)
    assert (damaged["total"]["requests"], [each["line"] for each in damaged["skipped"]]) == (4, [2])
    assert main([str(tmp_path)]) == 0
    file.write_bytes(b"".join([header, part, *rest]).rstrip()[:-20])
    torn = report(tmp_path)
    assert torn["total"]["usd"] == pytest.approx(paid)
    assert torn["skipped"][0]["line"] == len(file.read_bytes().splitlines())


def relayed(session):
    log = Log(session)
    for tokens in (10_000, 20_000, 30_000):
        log.user()
        for output in (9, 101):
            log.reply(Usage(input=tokens, output=output), id="relay")
    return log


def test_a_gateway_that_reuses_one_id_hides_no_response_and_a_fork_s_copies_count_once(tmp_path):
    relayed("a").save(tmp_path)
    relayed("b").save(tmp_path)
    for _ in range(2):
        total = report(tmp_path)["total"]
        assert (total["requests"], total["input"], total["usd"]) == (6, 120_000, pytest.approx(0.61515))
        assert [len(thread.requests) for thread in read_threads(read_bill(tmp_path))] == [3, 3]
        fork = relayed("a")
        fork.lines = [line | {"sessionId": "fork"} for line in fork.lines]
        fork.save(tmp_path, "fork")


def test_a_response_whose_input_grows_as_it_streams_is_still_one(tmp_path):
    log = Log()
    log.reply(Usage(input=100, output=1), id="one", requestId="r")
    log.result("done")
    log.reply(Usage(input=900, output=50), id="one", requestId="r")
    assert [report(log.save(tmp_path))["total"][key] for key in ("requests", "input")] == [1, 900]


@pytest.mark.parametrize("marked", [True, False], ids=["forkedFrom", "by its times"])
def test_a_fork_pays_only_for_what_it_added_even_if_it_is_the_smaller_file(tmp_path, marked):
    agent(30, session="parent").save(tmp_path)
    fork = agent(10, session="parent")
    copied = {"sessionId": "fork"} | ({"forkedFrom": {"sessionId": "parent"}} if marked else {})
    fork.lines, fork.session = [line | copied for line in fork.lines], "fork"
    fork.now += 0 if marked else 3_600
    fork.reply(Usage(cache_write_5m=5_000, cache_read=65_000))
    fork.save(tmp_path)
    sessions = report(tmp_path)["by_session"]
    assert (sessions["parent"]["requests"], sessions["fork"]["usd"]) == (30, pytest.approx(0.06375))
    [thread] = read_threads(read_bill(tmp_path).of_session("fork"))
    assert thread.requests[0].added[0].tokens == pytest.approx(20_000, rel=0.05)


def test_a_workflow_s_journal_and_other_json_files_leave_the_bill_exact(tmp_path):
    agent(2).save(tmp_path)
    helper, folder = Log(), tmp_path / "s1" / "subagents" / "workflows" / "wf_1"
    helper.reply(Usage(input=1_000), id="helper", agentId="a1", isSidechain=True)
    helper.save(folder, "agent-a1")
    (folder / "journal.jsonl").write_text('{"type":"started","key":"k","agentId":"a1"}\n')
    (folder / "agent-a1.meta.json").write_text('{"agentType":"general"}')
    found = report(tmp_path)
    assert (found["total"]["requests"], found["total"]["usd_is_lower_bound"]) == (3, False)
    assert found["subagents"]["share"] == pytest.approx(0.005 / found["total"]["usd"])


@pytest.mark.parametrize(("category", "usd"), [("cyber", 0.125), ("bio", 0.325)])
def test_a_declined_attempt_is_free_unless_its_category_is_billed(tmp_path, category, usd):
    declined = {"type": "message", "model": "claude-fable-5", "input_tokens": 20_000, "output_tokens": 0}
    answer = {"input_tokens": 20_000, "output_tokens": 1_000}
    usage = answer | {"iterations": [declined, answer | {"type": "fallback_message"}]}
    block = {"type": "fallback", "from": {"model": "claude-fable-5"}, "trigger": {"category": category}}
    log = Log()
    log.reply(usage, id="one", model="claude-opus-4-8", message={"content": [block]})
    log.reply(usage, id="one", model="claude-opus-4-8")
    found = audit(log.save(tmp_path))
    assert found["total"]["usd"] == pytest.approx(usd) == sum(found["usd_by_class"].values())


def test_each_of_two_declined_attempts_is_free(tmp_path):
    names, answer = ("claude-fable-5", "claude-opus-4-7"), {"input_tokens": 20_000, "output_tokens": 1_000}
    declined = [answer | {"type": "message", "model": name, "output_tokens": 0} for name in names]
    usage, log = answer | {"iterations": [*declined, answer | {"type": "fallback_message"}]}, Log()
    for name in names:
        block = {"type": "fallback", "from": {"model": name}, "trigger": {"category": "cyber"}}
        log.reply(usage, id="one", model="claude-opus-4-8", message={"content": [block]})
    found = audit(log.save(tmp_path))
    assert found["total"]["usd"] == pytest.approx(0.125) == sum(found["usd_by_class"].values())


def test_a_free_attempt_does_not_excuse_a_later_one_under_the_same_id(tmp_path):
    log = Log()
    for tokens, category in ((20_000, "cyber"), (30_000, "bio")):
        answer = {"input_tokens": tokens, "output_tokens": 1_000}
        declined = answer | {"type": "message", "model": "claude-fable-5", "output_tokens": 0}
        usage = answer | {"iterations": [declined, answer | {"type": "fallback_message"}]}
        block = {"type": "fallback", "from": {"model": "claude-fable-5"}, "trigger": {"category": category}}
        log.user()
        log.reply(usage, id="one", model="claude-opus-4-8", message={"content": [block]})
    assert audit(log.save(tmp_path))["total"]["usd"] == pytest.approx(0.125 + 0.175 + 0.3)


def test_a_gzipped_log_counts_like_a_plain_one_and_its_damage_is_reported(tmp_path):
    plain, zipped = agent(30).save(tmp_path / "a" / "logs"), tmp_path / "b" / "logs" / "s1.jsonl.gz"
    zipped.parent.mkdir(parents=True)
    zipped.write_bytes(data := gzip.compress(plain.read_bytes()))
    assert audit(zipped.parent) == audit(plain.parent)
    zipped.write_bytes(data[: len(data) // 2])
    cut = report(zipped)
    assert 0 < cut["total"]["requests"] < 30 and "gzip" in cut["skipped"][0]["why"]


def test_days_and_projects_add_up_and_a_period_includes_both_its_ends(tmp_path, capsys):
    log = Log("a")
    for folder in ("/home/ann/shop", "/home/ann/shop/src", "/tmp"):
        log.reply(Usage(input=200_000), cwd=folder)
        log.user(after=86_400)
    log.save(tmp_path)
    agent(1, session="b", cwd="C:\\Users\\bo\\blog").save(tmp_path)
    found = report(tmp_path)
    assert {name: row["usd"] for name, row in found["by_project"].items()} == {"shop": 3, "blog": 0.1275}
    days = {day: row["usd"] for day, row in found["by_day"].items()}
    assert days == {"2026-05-01": 1.1275, "2026-05-02": 1, "2026-05-03": 1}
    main([str(tmp_path), "--json", "--since", "2026-05-02", "--until", "2026-05-02"])
    assert list(json.loads(capsys.readouterr().out)["by_day"]) == ["2026-05-02"]
    assert main([str(tmp_path), "--since", "2027-01-01"]) == 0
    assert "$0.00 for 0 requests" in capsys.readouterr().out
    assert main([str(tmp_path), "--since", "2026-05-03", "--until", "2026-05-02"]) == 1


def test_json_needs_no_heavy_library(tmp_path):
    script = (
        "import sys; from ctxlab.audit.command import main; main([sys.argv[1], '--json']);"
        "sys.exit(str({'anthropic', 'pandas', 'matplotlib', 'numpy', 'ctok'} & set(sys.modules) or '') or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script, agent(3).save(tmp_path)], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads(done.stdout)["replay"]["options"]


@pytest.mark.parametrize(
    ("damage", "totals_notice"),
    [
        (lambda result, reply: result[:-2_000], True),
        (lambda result, reply: result[:-2_000] + reply, True),
        (lambda result, reply: result + reply, True),
        (lambda result, reply: result[:5_000] + "\0" * 999 + result[-5_000:], True),
        (lambda result, reply: result[:5_000] + '"' + result[5_000:], False),
    ],
    ids=["cut short", "a response run on to a part", "a response run on to the whole", "zeros", "inside"],
)
def test_damage_to_a_long_tool_result_is_reported(tmp_path, damage, totals_notice):
    """Totals pass over the inside of such a line, and must still notice all that could hide a cost."""
    log = agent(3)
    log.lines[0] |= {"cwd": "/srv/shop", "message": {"role": "user", "content": "Please. " * 900}}
    records = [{"parentUuid": None, "type": r["type"], "message": r["message"]} | r for r in log.lines]
    lines = [json.dumps(record, separators=(",", ":")) for record in records]
    path = tmp_path / "s1.jsonl"
    path.write_text("\n".join(lines) + "\n")
    assert report(path) == report(log.save(tmp_path, "spaced")) and list(report(path)["by_project"]) == [
        "shop"
    ]
    lines[2] = damage(lines[2], lines[3])
    path.write_text("\n".join(lines) + "\n")
    assert [each["line"] for each in report(path)["skipped"]] == [3] * totals_notice
    assert [each["line"] for each in audit(path)["skipped"]] == [3]
