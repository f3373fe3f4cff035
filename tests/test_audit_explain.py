import json
import re

import pytest
from claude_code_logs import MODEL, Log, agent, main
from hypothesis import given
from hypothesis import strategies as st

from ctxlab.accounting.usage import Usage, price
from ctxlab.audit import explain
from ctxlab.audit.exchange import Detail, Exchange, LoggedBlock, billed
from ctxlab.audit.levers import Change
from ctxlab.audit.read import read_bill, read_threads
from ctxlab.audit.replay import Replay
from ctxlab.audit.report import audit
from ctxlab.audit.text import as_text
from ctxlab.audit.threads import thread_of


def threads(log, folder):
    return read_threads(read_bill(log.save(folder)))


def test_a_result_is_written_once_and_read_by_every_later_request(tmp_path):
    [thread] = threads(agent(10), tmp_path)
    first = explain.summary(thread)["dearest_results"][0]
    assert (first["tool"], first["line"], first["first_request"], first["requests"]) == ("Read", 3, 2, 9)
    assert first["tokens"] == pytest.approx(5_000, rel=0.01)
    assert first["usd"] == pytest.approx(first["tokens"] * (6.25 + 8 * 0.5) / 1e6)


def test_a_result_logged_ahead_of_its_call_keeps_its_name_and_its_place(tmp_path):
    log = agent(3, tool="Bash")
    ordered = explain.context_by_request(threads(log, tmp_path)[0])
    log.lines[3], log.lines[4] = log.lines[4], log.lines[3]
    assert explain.context_by_request(threads(log, tmp_path)[0]) == ordered


def test_each_miss_has_its_cause_and_its_dollars(tmp_path):
    log, cold = Log(), Usage(cache_write_5m=100_000)
    reason = {"diagnostics": {"cache_miss_reason": {"type": "tools_changed"}}}
    steps = [(1, {}), (301, {}), (1, {"message": reason}), (1, {}), (1, {"model": "claude-opus-4-8"})]
    for pause, fields in steps:
        log.user(after=pause)
        log.reply(cold, **fields)
    log.add("system", subtype="compact_boundary")
    log.user("summary")
    log.reply(Usage(cache_write_5m=100_000), model="claude-opus-4-8")
    [thread] = threads(log, tmp_path)
    misses = sorted(explain.cache_misses(thread), key=lambda miss: miss["request"])
    causes = ["expiry", "tools changed", "unexplained", "model switch", "compaction"]
    assert [(miss["request"], miss["cause"]) for miss in misses] == list(enumerate(causes, start=2))
    assert [miss["usd"] for miss in misses] == pytest.approx([0.1 * (6.25 - 0.5)] * 5)


def test_a_compaction_leaves_the_prefix_and_the_summary(tmp_path):
    log = agent(5)
    log.add("system", subtype="compact_boundary")
    log.user("s" * 5_600)
    log.reply(Usage(cache_write_5m=2_000, cache_read=19_980))
    [thread] = threads(log, tmp_path)
    assert sum(row["kind"] == "tool_result" for row in explain.in_context(thread, 5)) == 4
    held = [(row["kind"], row["first_request"]) for row in explain.in_context(thread, 6)]
    assert held == [("system", 1), ("text", 6)]
    with pytest.raises(ValueError, match="requests 1 to 6"):
        explain.in_context(thread, 7)


def test_a_compaction_by_the_server_is_a_compaction_too(tmp_path):
    log, answer = agent(5), Usage(cache_write_5m=2_000, cache_read=19_980).to_api()
    summary = Usage(cache_read=45_000, output=2_000).to_api() | {"type": "compaction"}
    log.reply(answer | {"iterations": [summary, answer]})
    [thread] = threads(log, tmp_path)
    assert [miss["cause"] for miss in explain.cache_misses(thread)] == ["compaction"]
    assert sum(explain.pooled([thread])["usd_by_class"].values()) == pytest.approx(thread.usd)
    assert [row["kind"] for row in explain.in_context(thread, 6)] == ["system", "text"]
    assert Replay([thread]).check()["unchanged_error"] == pytest.approx(0, abs=1e-6)


def test_a_failed_call_with_counts_of_zero_does_not_empty_the_context(tmp_path):
    log = agent(4)
    [clean] = threads(log, tmp_path)
    log.reply(Usage(), message={"content": []})
    log.lines.insert(5, log.lines.pop())
    [thread] = threads(log, tmp_path)
    assert explain.context_by_request(thread) == explain.context_by_request(clean)
    log.lines = log.lines[5:6]
    assert main([str(log.save(tmp_path))]) == 0


def test_a_request_is_explained_at_the_prices_of_the_model_that_answered(tmp_path, capsys):
    log, usage = Log(), Usage(input=100_000).to_api()
    log.reply(usage | {"iterations": [usage | {"model": MODEL}]}, model="claude-next")
    assert main([str(log.save(tmp_path))]) == 0
    assert "Thread main: 1 request, $0.50" in capsys.readouterr().out


def test_interleaved_subagents_are_not_mistaken_for_misses(tmp_path):
    log, parents = Log(), {}
    for step in range(3):
        for size in (10_000, 30_000):
            log.user(isSidechain=True, parentUuid=parents.get(size))
            usage = Usage(cache_read=size) if step else Usage(cache_write_5m=size)
            parents[size] = log.reply(usage, isSidechain=True)["uuid"]
    found = threads(log, tmp_path)
    assert [(len(each.requests), explain.cache_misses(each)) for each in found] == [(3, []), (3, [])]


REQUESTS = st.tuples(
    st.integers(0, 4_000),
    st.sampled_from([MODEL, MODEL, "claude-sonnet-4-6", "claude-haiku-5-5"]),
    st.tuples(st.integers(1, 3_000), st.integers(4_096, 90_000), st.integers(0, 150_000)),
    st.lists(
        st.builds(
            LoggedBlock,
            st.sampled_from(["text", "thinking", "tool_result"]),
            st.integers(15, 9_000),
            source=st.none(),
        )
    ),
    st.booleans(),
)


@given(st.lists(REQUESTS, min_size=1, max_size=8), st.integers(0, 2), st.sampled_from(["standard", "fast"]))
def test_whatever_is_logged_the_parts_add_up_and_the_replay_returns_the_bill(requests, hour_halves, speed):
    exchanges, at = [], 0
    for pause, model, (uncached, written, read), arrived, compacted in requests:
        for_an_hour = written * hour_halves // 2
        usage = Usage(uncached, written - for_an_hour, for_an_hour, read, 50)
        response = {"model": model, "usage": usage.to_api() | {"speed": speed}}
        at += pause
        exchanges.append(Exchange("", "", "", "", at, *billed(response)))
        exchanges[-1].detail = Detail(response, at, 0, arrived, compacted)
    thread = thread_of(exchanges)
    sizes = [sum(parts.values()) for parts in explain.context_by_request(thread)]
    assert sizes == [request.usage.prompt for request in thread.requests]
    paid = sum(price(r.usage._replace(output=0), r.model) * r.multiplier for r in thread.requests)
    assert sum(each.usd for each in explain.lifetimes(thread)) == pytest.approx(paid)
    assert abs(Replay([thread]).check()["unchanged_error"]) < 0.01


def test_a_longer_ttl_prevents_an_expiry_and_pays_more_for_every_write(tmp_path):
    dearer_writes = 65_000 * (10 - 6.25) / 1e6
    steady = Replay(threads(agent(10), tmp_path))
    assert steady.saved(Change(ttl="1h")) == pytest.approx(-dearer_writes)
    paused = Replay(threads(agent(10, pauses={10: 600}), tmp_path))
    assert paused.saved(Change(ttl="1h")) == pytest.approx(60_000 * (6.25 - 0.5) / 1e6 - dearer_writes)


def test_an_unexplained_miss_is_carried_over_and_no_ttl_prevents_it(tmp_path):
    log = agent(10)
    log.lines[-2]["message"]["usage"] = Usage(cache_write_5m=65_000, output=100).to_api()
    replay = Replay(threads(log, tmp_path))
    check = replay.check()
    assert check["unchanged_usd"] == pytest.approx(check["logged_usd"])
    assert check["logged_usd"] - check["rules_only_usd"] == pytest.approx(60_000 * (6.25 - 0.5) / 1e6)
    assert replay.saved(Change(ttl="1h")) == pytest.approx(-125_000 * (10 - 6.25) / 1e6)


def test_another_model_counts_with_its_own_tokenizer(tmp_path):
    replay = Replay(threads(agent(10, model="claude-opus-4-6"), tmp_path))
    moved = replay.outcome(Change(model="claude-opus-4-7"))  # At the same prices.
    assert moved.usd == pytest.approx(1.3 * replay.unchanged.usd, rel=1e-3)


def test_minor_threads_get_one_row_each_dearest_first(tmp_path, capsys):
    log = agent(10)
    for name, requests, tokens in [("long", 3, 100), ("dear", 1, 9_000), ("major", 2, 90_000)]:
        for _ in range(requests):
            log.reply(Usage(input=tokens), agentId=name)
    main([str(log.save(tmp_path))])
    printed = capsys.readouterr().out
    assert re.findall(r"Thread (\S+):", printed) == ["main", "agent-major"]
    assert re.findall(r"  agent-(\w+)", printed) == ["dear", "long"]


@pytest.mark.filterwarnings("error:Glyph")
def test_reports_hold_no_text_unless_asked_and_names_stay_text(tmp_path, capsys):
    name = "<script>$\\x{$\x1b[2J"
    path = agent(4, tool=name, message={"diagnostics": {"cache_miss_reason": {"type": name}}}).save(tmp_path)
    before, page = path.read_bytes(), tmp_path / "page.html"
    assert main([str(path), "--turn", "3", "--html", str(page)]) == main([str(path), "--json"]) == 0
    printed, html = capsys.readouterr().out, page.read_text(encoding="utf-8")
    assert "PRIVATE" not in printed + html and "\x1b" not in printed
    assert "<script" not in html and "&lt;script" in html
    assert html.count("src=") == html.count('src="data:image/png') >= 3 and "href=" not in html
    main([str(path), "--text"])
    assert "PRIVATE" in capsys.readouterr().out
    assert path.read_bytes() == before


def test_a_page_replaces_only_an_earlier_page(tmp_path, capsys):
    path, page = agent(1).save(tmp_path), str(tmp_path / "page.html")
    before = path.read_bytes()
    assert [main([str(path), "--totals", "--html", page]) for _ in range(2)] == [0, 0]
    assert main([str(path), "--totals", "--html", str(path)]) == 1
    assert "left alone" in capsys.readouterr().err and path.read_bytes() == before


def test_many_sessions_are_ranked_and_one_can_be_chosen(tmp_path, capsys):
    agent(2, session="cheap").save(tmp_path)
    agent(5, session="dear").save(tmp_path)
    main([str(tmp_path), "--html", str(tmp_path / "page.html")])
    printed = capsys.readouterr().out
    assert printed.index("  dear") < printed.index("  cheap") and "Thread" not in printed
    main([str(tmp_path), "--session", "ch", "--json"])
    chosen = json.loads(capsys.readouterr().out)
    assert chosen["total"]["requests"] == chosen["threads"][0]["requests"] == 2
    for wrong in (["--turn", "1"], ["--session", "x"], ["--session", "dear", "--thread", "x"]):
        assert main([str(tmp_path), *wrong]) == 1


def test_a_session_with_no_response_costs_nothing(tmp_path, capsys):
    log = Log()
    log.user()
    assert main([str(log.save(tmp_path))]) == 0
    assert "$0.00 for 0 requests" in capsys.readouterr().out


def test_misses_are_listed_by_cost_without_those_that_lost_nothing_and_long_pauses_get_a_line(tmp_path):
    log = agent(10, pauses={3: 600, 9: 7_200})
    log.lines[9]["message"]["diagnostics"] = {"cache_miss_reason": {"type": "unavailable"}}
    report = audit(log.save(tmp_path))
    assert [miss["request"] for miss in report["threads"][0]["cache_misses"]] == [9, 3]
    assert report["misses"]["first"]["request"] == 3
    assert report["misses"]["long_pauses"] == {"count": 1, "tokens": 55_000, "usd": pytest.approx(0.31625)}
    assert "1 longer pause cost $0.32" in as_text(report)


def test_an_advisor_is_named_and_its_passes_are_in_every_sum(tmp_path):
    log, first = Log(), Usage(cache_write_5m=2_000, cache_read=490_000, output=100).to_api()
    log.reply(Usage(cache_read=490_000, output=300), model="claude-opus-5")
    log.result("ok")
    advice = Usage(input=497_522, output=2_000).to_api() | {
        "type": "advisor_message",
        "model": "claude-fable-5-1",
    }
    answer = Usage(cache_write_5m=2_590, cache_read=492_000, output=300).to_api()
    log.reply(answer | {"iterations": [first, advice, answer]}, model="claude-opus-5")
    report = audit(log.save(tmp_path))
    [thread] = report["threads"]
    assert report["advisors"]["usd"] == pytest.approx(4.97522 + 0.1)
    assert (thread["peak_context"], thread["cache_misses"]) == (494_590, [])
    assert sum(sum(row.values()) for row in thread["usd_by_request"]) == pytest.approx(report["total"]["usd"])
    output = report["usd_by_class"]["output"] + 0.1
    assert sum(thread["input_usd_by_part"].values()) == pytest.approx(report["total"]["usd"] - output)
    assert "the largest rise is in the advisor" in as_text(report)


def test_one_unpriced_response_leaves_the_rest_explained_and_replayed(tmp_path):
    log = agent(60)
    whole = audit(log.save(tmp_path))
    log.lines[21]["message"]["model"] = "claude-next"
    report = audit(log.save(tmp_path))
    assert report["threads"][0]["usd"] == pytest.approx(report["total"]["usd"])
    assert next(iter(report["usd_by_class"])) == "cache_read" and report["misses"]["count"] == 0
    saved = [each["replay"]["recommended"]["saved_usd"] for each in (whole, report)]
    assert saved[1] == pytest.approx(saved[0], rel=0.05)


@pytest.mark.parametrize(
    ("cause", "later", "usd"),
    [
        ("more_requests", {"count": 8}, 4 * 0.0525),
        ("longer_contexts", {"usage": Usage(cache_read=300_000, output=100)}, 4 * 0.1),
        ("more_output", {"usage": Usage(cache_read=100_000, output=1_100)}, 4 * 0.025),
        ("dearer_models", {"model": "claude-fable-5"}, 4 * 0.0525),
        ("more_misses", {"last": Usage(cache_write_5m=100_000, output=100)}, 0.575),
    ],
)
def test_a_change_between_periods_is_put_down_to_the_one_thing_that_changed(tmp_path, cause, later, usd):
    def day(number, count=4, usage=Usage(cache_read=100_000, output=100), model=MODEL, last=None):  # noqa: B008
        log = Log(f"day{number}")
        log.user(after=number * 86_400)
        for each in [usage] * (count - 1) + [last or usage]:
            log.reply(each, model=model)
        log.save(tmp_path)

    day(0)
    day(1, **later)
    parts = audit(tmp_path)["change"]["usd_by_cause"]
    assert parts == pytest.approx(dict.fromkeys(parts, 0) | {cause: usd}, abs=1e-9)


def test_a_page_opens_with_the_bill_its_cause_and_the_change_and_holds_no_hint_or_path(tmp_path):
    folder, page = tmp_path / "home" / "ann", tmp_path / "page.html"
    agent(40, cwd="/home/ann/shop").save(folder)
    agent(2, session="s2", cwd="/home/ann/blog").save(folder)
    (folder / "notes.jsonl").write_text("words")
    main([str(folder), "--html", str(page)])
    html = re.sub(r'src="[^"]*"', "", page.read_text(encoding="utf-8"))
    assert re.findall(r"<h[12]>(\w+)", html)[:3] == ["Bill", "Why", "Try"]
    assert "2 sessions in shop, blog, 2026-05-01." in html and "notes.jsonl" in html
    assert "home" not in html and not re.search(r"--[a-z]", html)
