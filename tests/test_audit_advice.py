"""The cause comes first, and the advice is something that this user can set."""

import json
import random
import re
import sys
from datetime import date

import pytest
from claude_code_logs import MODEL, Log, agent, main

import ctxlab
from benchmarks.compactions import back_test
from ctxlab.accounting.policies import Policy
from ctxlab.accounting.usage import Usage
from ctxlab.audit import advice, compactions
from ctxlab.audit.levers import Change, change_of
from ctxlab.audit.read import read_bill, read_threads
from ctxlab.audit.replay import Replay
from ctxlab.audit.report import audit, full_report
from ctxlab.audit.text import as_text

RULES = " ".join(f"Rule {number} is to check the order before you answer." for number in range(400))
MARKER = {"cache_control": {"type": "ephemeral"}}


def sent(requests, gap=20):
    """The simulator's answers to these requests, as a log."""
    clock, log = ctxlab.Clock(), []
    client = ctxlab.connect("simulated", clock=clock)
    for number, request in enumerate(requests):
        request = {"model": MODEL, "max_tokens": 50} | request
        response = client.messages.create(**request).to_dict() | {
            "content": [{"type": "text", "text": "Noted."}]
        }
        log.append({"timestamp": 1.78e9 + number * gap, "request": request, "response": response})
        clock.sleep(gap)
    return log


def chat(steps, stamp="", marker=MARKER, opening="", **more):
    messages = []
    for step in range(steps):
        text = f"Question {step}. " + "And what about the delivery? " * 30
        messages += [{"role": "assistant", "content": "Noted."}] * bool(step) + [
            {"role": "user", "content": text}
        ]
        first = {"role": "user", "content": opening.format(step) + messages[0]["content"]}
        yield {"system": stamp.format(step) + RULES, "messages": [first, *messages[1:]], **marker, **more}


def one_shots(system, marker=MARKER, **more):
    for number in range(8):
        question = [{"role": "user", "content": f"Where is order {number}?"}]
        yield {
            "system": [{"type": "text", "text": system.format(number), **marker}],
            "messages": question,
            **more,
        }


def usd(log):
    return sum(ctxlab.cost(entry["response"]) for entry in log)


def test_a_timestamp_in_the_system_prompt_is_named_and_fixing_it_is_the_advice():
    broken, fixed = sent(chat(15, "It is 10:{:02}. ")), sent(chat(15, "It is 10:00. "))
    report = audit(broken, text=True)
    assert {cause: row["count"] for cause, row in report["misses"]["by_cause"].items()} == {
        "system.0 changed": 14
    }
    first, pick = report["misses"]["first"], report["replay"]["recommended"]
    assert (first["line"], first["where"], first["was"][:11], first["now"][:11]) == (
        2,
        "system.0",
        "It is 10:00",
        "It is 10:01",
    )
    assert pick["levers"] == ["keep system.0 the same"]
    assert pick["saved_usd"] == pytest.approx(usd(broken) - usd(fixed)) == report["misses"]["usd"]
    assert all(option["levers"][0] == pick["levers"][0] for option in report["replay"]["options"])
    assert "It is 10" not in json.dumps(audit(broken))
    assert audit(fixed)["replay"]["recommended"] is None


def test_simulated_traffic_is_never_called_logged():
    report = audit(sent(chat(3)))
    assert report["evidence"] == "simulated" and "ogged" not in as_text(report)


def test_a_tenant_id_that_opens_the_system_prompt_is_a_miss_across_conversations():
    broken, fixed = sent(one_shots("Tenant {}. " + RULES)), sent(one_shots("Tenant 0. " + RULES))
    report = audit(broken)
    assert (len(report["threads"]), report["misses"]["by_cause"]["system.0 changed"]["count"]) == (8, 7)
    pick = report["replay"]["recommended"]
    assert (pick["levers"], pick["saved_usd"]) == (
        ["keep system.0 the same"],
        pytest.approx(usd(broken) - usd(fixed)),
    )
    assert audit(fixed)["misses"]["count"] == 0


def test_unrelated_agents_and_a_quiet_spell_are_no_misses():
    other = " ".join(f"Poem{number} rhymes" for number in range(1_500))
    assert audit(sent([next(one_shots(RULES)), next(one_shots(other))]))["misses"]["count"] == 0
    assert audit(sent(one_shots(RULES), gap=4_000))["misses"]["count"] == 0


@pytest.mark.parametrize(
    ("broken", "fixed", "cause"),
    [
        (list(chat(6, marker={})), list(chat(6)), "no cache breakpoint"),
        (list(chat(6, "It is 10:{:02}. ", {})), list(chat(6, "It is 10:00. ")), "no cache breakpoint"),
        (list(one_shots(RULES, {})), list(one_shots(RULES)), "no cache breakpoint"),
        (list(one_shots(RULES, {}, **MARKER)), list(one_shots(RULES)), "misplaced cache breakpoint"),
        (list(chat(6, opening="Step {}. ")), list(chat(6, opening="Step 0. ")), "an earlier message changed"),
    ],
    ids=["chat", "chat with a timestamp", "one-shots", "marker on the question", "first message"],
)
def test_a_fix_saves_what_the_fixed_agent_saves_in_the_simulator(broken, fixed, cause):
    broken, fixed = sent(broken), sent(fixed)
    report = audit(broken)
    assert list(report["misses"]["by_cause"]) == [cause]
    assert report["replay"]["recommended"]["saved_usd"] == pytest.approx(usd(broken) - usd(fixed), rel=0.03)


def test_identical_requests_that_miss_are_unexplained_and_have_no_fix():
    first, second = sent([next(one_shots(RULES))] * 2)
    report = audit([first, second | {"response": first["response"]}])
    assert list(report["misses"]["by_cause"]) == ["unexplained"]
    assert not any("keep" in lever for option in report["replay"]["options"] for lever in option["levers"])


def document(number, words=1_500):
    draw = random.Random(number)
    return " ".join(
        draw.choices([f"{a}{b}" for a in "bdgklmnprst" for b in ("an", "el", "ix", "o")], k=words)
    )


def orders(number):
    draw = random.Random(number)
    rows = [{"id": draw.randrange(10**8), "status": "shipped", "currency": "USD"} for _ in range(150)]
    return json.dumps(rows, separators=(",", ":"))


def japanese(number):
    return "".join(random.Random(number).choices("顧客注文返品配送料金規定書類確認のはがをにでと", k=2_500))


def with_documents(system, question="Where is my order?", document=document):
    """One-shot requests that each bring a document, which `system` and `question` place."""
    for number in range(8):
        text = document(number)
        blocks = [{"type": "text", "text": block.format(text), **marker} for block, marker in system]
        yield {"system": blocks, "messages": [{"role": "user", "content": question.format(text)}]}


@pytest.mark.parametrize(
    ("system", "lever"),
    [
        ([(RULES, {}), ("{}", MARKER)], "change the cache breakpoints"),
        ([(RULES + " {}", MARKER)], "keep system.0 the same"),
        ([("{}", {}), (RULES, MARKER)], "keep system.0 the same"),
    ],
    ids=["in a block of its own", "at the end of the rules", "before the rules"],
)
@pytest.mark.parametrize("kind", [document, orders, japanese])
def test_a_document_that_each_request_brings_is_never_counted_as_cached(system, lever, kind):
    broken = sent(with_documents(system, document=kind))
    fixed = sent(with_documents([(RULES, MARKER)], "{} Where is it?", kind))
    pick = audit(broken)["replay"]["recommended"]
    saved = usd(broken) - usd(fixed)
    assert pick["levers"][0] == lever and 0.95 * saved < pick["saved_usd"] < 1.02 * saved


def test_a_conversation_that_brings_a_document_each_turn_saves_what_it_was_told():
    def broken():
        for number, request in enumerate(chat(20)):
            yield request | {"system": [{"type": "text", "text": text} for text in (RULES, document(number))]}

    def followed():
        for number, request in enumerate(chat(20, marker={})):
            *history, question = request["messages"]
            blocks = [
                {"type": "text", "text": question["content"], **MARKER},
                {"type": "text", "text": document(number)},
            ]
            yield request | {"messages": [*history, {"role": "user", "content": blocks}]}

    log = sent(broken())
    pick = audit(log)["replay"]["recommended"]
    assert "one more block at the very end" in pick["by_hand"][0]
    assert pick["saved_usd"] == pytest.approx(usd(log) - usd(sent(followed())), rel=0.15)


def test_writes_that_were_never_read_are_no_proof_of_a_shared_prefix():
    log = sent(with_documents([("{}" + RULES[:5_000], MARKER)]), gap=900)
    report = audit({"timestamp": each["timestamp"], "response": each["response"]} for each in log)
    assert report["replay"]["may_be_unrelated"] and report["replay"]["recommended"] is None
    assert "written and never read" in as_text(audit(sent(one_shots(RULES), gap=900)))


def test_requests_sent_together_to_a_cold_cache_are_told_to_warm_it_first():
    in_turn = sent(one_shots(RULES), gap=0.1)
    together = [
        each | {"response": each["response"] | {"usage": in_turn[0]["response"]["usage"]}} for each in in_turn
    ]
    report = audit(together)
    pick = report["replay"]["recommended"]
    assert list(report["misses"]["by_cause"]) == ["sent together"] and "Nothing was lost" not in as_text(
        report
    )
    assert pick["levers"] == ["warm the cache first"]
    assert pick["saved_usd"] == pytest.approx(usd(together) - usd(in_turn), rel=0.01)
    untimed = audit({"request": each["request"], "response": each["response"]} for each in together)
    assert list(untimed["misses"]["by_cause"]) == ["unexplained"]


def each_cold(requests, gap):
    """A log in which no request finds anything in the cache."""
    return [sent([each])[0] | {"timestamp": 1.78e9 + gap * n} for n, each in enumerate(requests)]


@pytest.mark.parametrize(
    ("broken", "fixed", "lever"),
    [
        (one_shots(RULES, marker={}), one_shots(RULES), "change the cache breakpoints"),
        (one_shots("Job {}. " + RULES), one_shots("Job 0. " + RULES), "keep system.0 the same"),
        (
            with_documents([(RULES, {}), ("{}", MARKER)]),
            with_documents([(RULES, MARKER), ("{}", {})]),
            "change the cache breakpoints",
        ),
    ],
    ids=["no marker", "a job id", "a marker on its own document"],
)
def test_a_fix_for_requests_sent_together_includes_warming_the_cache(broken, fixed, lever):
    log = each_cold(broken, gap=0.1)
    replay = audit(log)["replay"]
    assert replay["recommended"]["levers"] == [lever, "warm the cache first"]
    assert replay["recommended"]["saved_usd"] == pytest.approx(usd(log) - usd(sent(fixed)), rel=0.02)
    assert [lever] not in [option["levers"] for option in replay["options"]]


def test_steady_traffic_is_sent_together_only_in_its_first_seconds():
    causes = audit(each_cold(one_shots(RULES), gap=3))["misses"]["by_cause"]
    assert {name: row["count"] for name, row in causes.items()} == {"unexplained": 6, "sent together": 1}


def test_markers_that_need_only_last_longer_are_not_said_to_move():
    pick = audit(sent(chat(6), gap=400))["replay"]["recommended"]
    assert (pick["levers"], pick["parameters"]["cache_control"]["ttl"]) == (["1h cache"], "1h")


def uncached(sizes, day=0):
    return [
        {
            "timestamp": 1.78e9 + day * 86_400 + 20 * number,
            "response": {"id": f"{day}-{number}", "model": MODEL, "usage": Usage(size, output=100).to_api()},
        }
        for number, size in enumerate(sizes)
    ]


def test_counts_whose_conversations_cannot_be_told_apart_get_no_price_for_a_cache():
    interleaved = [first + 3_000 * turn for turn in range(12) for first in (20_000, 21_000, 30_000)]
    for sizes in (random.Random(0).sample(range(20_000, 90_000), 40), interleaved, [12_000] * 50):
        report = audit(uncached(sizes))
        assert report["replay"]["may_be_unrelated"] and report["replay"]["recommended"] is None
        assert all(option["model"] for option in report["replay"]["options"])
        assert "a `session` for each conversation" in " ".join(as_text(report).split())
        assert "No request used the cache" in as_text(report)

    growing = audit(uncached(range(20_000, 35_000, 1_000)))["replay"]["recommended"]
    assert growing["levers"] == ["5m cache"] and growing["saved_usd_range"][0] > 0
    assert [step[:10] for step in growing["by_hand"]] == ["check that"]


def test_growth_is_judged_within_each_session_when_several_run_at_once():
    log = [
        each | {"session": f"agent {first}", "response": each["response"] | {"id": f"{first}-{number}"}}
        for first in (5_000, 90_000)
        for number, each in enumerate(uncached(range(first, first + 15_000, 1_000)))
    ]
    assert (
        audit(sorted(log, key=lambda each: each["timestamp"]))["replay"]["recommended"]["levers"][0]
        == "5m cache"
    )


def test_a_falling_bill_over_an_odd_number_of_days_is_not_called_a_rise():
    days = [each for day, n in enumerate([10, 10, 9, 8, 7]) for each in uncached([100_000] * n, day)]
    report = audit(days)
    change = report["change"]
    assert f"cost ${9 * 0.5025:.2f} and is in neither" in " ".join(as_text(report).split())
    assert [(change[each]["days"], change[each]["requests"]) for each in ("before", "after")] == [
        (2, 20),
        (2, 15),
    ]
    assert (
        change["usd"] == pytest.approx(change["usd_by_cause"]["more_requests"]) == pytest.approx(-5 * 0.5025)
    )


def test_a_period_that_opens_with_an_expired_cache_has_that_miss(tmp_path, capsys):
    log = Log()
    log.user()
    log.reply(Usage(cache_write_5m=50_000, output=10))
    log.result("done", after=86_400)
    log.reply(Usage(cache_write_5m=50_100, output=10))
    log.save(tmp_path)
    found = []
    for period in ([], ["--since", "2026-05-02"]):
        assert main([str(tmp_path), "--json", *period]) == 0
        misses = json.loads(capsys.readouterr().out)["misses"]
        found.append((misses["by_cause"], misses["long_pauses"]))
    assert found[0] == found[1] and found[0][1]["usd"] == pytest.approx(50_000 * (6.25 - 0.5) / 1e6)


def test_test_runs_are_found_whatever_folder_the_audit_is_run_in(tmp_path, monkeypatch):
    log = Log()
    log.user()
    call = {"type": "tool_use", "id": "t", "name": "Bash", "input": {"command": "pytest -q"}}
    log.reply(Usage(cache_write_5m=20_000, output=10), message={"content": [call]})
    log.result("." * 90_000)
    log.reply(Usage(cache_read=20_000, cache_write_5m=30_000, output=10))
    log.save(tmp_path / "logs")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --json\n")
    monkeypatch.chdir(tmp_path)
    assert audit("logs")["test_output_usd"] > 0.15
    assert main(["logs", "--try", "hook", "--try", "bash_cap=9000", "--html", "page.html"]) == 0
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "bashOutputMaxChars" in page and "hook --settings" in page
    assert sys.prefix not in page and "output_filter" not in page


@pytest.mark.parametrize(
    ("usage", "options", "said"),
    [
        ({"prompt_tokens": 5}, [], "No response could be read"),
        ({"input_tokens": 5}, ["--totals", "--try", "ttl=1h"], "--totals only adds up"),
        ({"input_tokens": 5}, ["--try", "clear_at_least=5k"], "needs a size to clear at"),
    ],
)
def test_a_run_that_could_answer_nothing_asked_is_an_error(tmp_path, capsys, usage, options, said):
    (tmp_path / "calls.jsonl").write_text(json.dumps({"response": {"model": MODEL, "usage": usage}}))
    assert main([str(tmp_path), *options]) == 1 and said in capsys.readouterr().err


def test_a_longer_ttl_is_not_credited_with_a_miss_that_a_change_would_still_cause():
    log = sent(chat(6, "It is 10:{:02}. "), gap=400)
    hourly = sent(chat(6, "It is 10:00. ", {"cache_control": {"type": "ephemeral", "ttl": "1h"}}), gap=400)
    pick = audit(log)["replay"]["recommended"]
    assert pick["levers"][0] == "keep system.0 the same"
    assert pick["saved_usd"] == pytest.approx(usd(log) - usd(hourly), rel=0.03)


def bare(log, folder):
    """The same work as an API log, whose user can set the API's parameters."""
    lines = [{"timestamp": line["timestamp"], "response": line["message"]} for line in log.lines[1::2]]
    (folder / "api.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "api.jsonl"


def test_an_api_user_gets_parameters_to_paste(tmp_path):
    report = audit(bare(agent(60), tmp_path))
    pick, printed = report["replay"]["recommended"], as_text(report)
    code = re.search(r"calls:\n(.*?)\n\nTotals", printed, re.DOTALL)[1]
    assert eval(f"dict({code})") == pick["parameters"] and not pick["settings"]
    assert pick["levers"] == [
        f"compact at {Policy.from_request(pick['parameters']).compact.trigger // 1000}k"
    ]


def test_no_parameter_is_offered_that_the_model_would_refuse(tmp_path):
    pick = audit(bare(agent(30, model="claude-opus-4-5"), tmp_path))["replay"]["by_trigger"]["75000"]
    assert pick["parameters"] == {} and "your own code" in pick["by_hand"][0]


def test_a_claude_code_user_gets_settings_that_pay_in_every_case(tmp_path):
    report = audit(agent(60).save(tmp_path))
    pick, by_trigger = report["replay"]["recommended"], report["replay"]["by_trigger"]
    pasted = re.search(r"settings.json:\n(.*?)\n\nTotals", as_text(report), re.DOTALL)[1]
    assert json.loads(pasted) == pick["settings"] and not pick["parameters"]
    safe = {
        size: option["saved_usd"] for size, option in by_trigger.items() if option["saved_usd_range"][0] > 0
    }
    assert pick["settings"] == {"env": {"CLAUDE_CODE_AUTO_COMPACT_WINDOW": max(safe, key=safe.get)}}
    assert min(map(int, by_trigger)) == 100_000 and by_trigger["100000"]["peak_context"] <= 67_000
    assert not any("clear" in lever for option in report["replay"]["options"] for lever in option["levers"])


@pytest.mark.parametrize(("command", "offered"), [("uv run pytest -x", True), ("cat test.log", False)])
def test_the_hook_is_offered_where_test_output_is_what_costs(tmp_path, command, offered):
    log = agent(6, growth=9_000, tool="Bash")
    for line in log.lines[1::2]:
        line["message"]["content"][0]["input"] = {"command": command}
    report = audit(log.save(tmp_path))
    assert ("PreToolUse" in as_text(report)) == offered == (report["test_output_usd"] > 0)


def test_reading_again_eats_the_saving_of_a_cap(tmp_path):
    replay = Replay(read_threads(read_bill(agent(20).save(tmp_path))))
    best, middle, worst = (replay.saved(Change(read_cap=1_000), case) for case in ("best", "middle", "worst"))
    # Each of 19 results loses 4,000 tokens, which were written once and read by all later requests.
    assert best == pytest.approx(4_000 * (19 * 6.25 + sum(range(19)) * 0.5) / 1e6, rel=0.02)
    assert (middle, worst) == (pytest.approx(best / 2, rel=0.01), pytest.approx(0, abs=1e-9))
    assert replay.saved(Change(bash_cap=1_000)) == 0


def compacting(restart, times=6):
    """Every compaction leaves `restart` tokens above its prefix, half of which stays cached."""
    log = Log()
    log.user("")
    for number in range(times + 1):
        size = 20_000 + restart * bool(number)
        log.reply(Usage(0, size - 10_000, 0, 10_000, 100))
        for _ in range(44):
            log.result("x" * 5_600)
            log.reply(Usage(0, 2_000, 0, size, 100))
            size += 2_000
        log.add("system", subtype="compact_boundary")
        log.user("s" * 8_400)
    return log


def test_the_user_s_own_compactions_set_the_restart_and_are_predicted_from_each_other(tmp_path):
    replay = audit(compacting(15_000).save(tmp_path))["replay"]
    fit, checked = replay["calibration"], back_test(read_threads(read_bill(tmp_path)))
    assert replay["compactions"] == fit["compactions"] == checked["compactions"] == 6
    assert fit["middle"]["tokens"] == fit["harsh"]["tokens"] == pytest.approx(15_000, abs=20)
    assert fit["middle"]["prefix_cached"] == pytest.approx(0.5, abs=0.01)
    assert checked["calibrated"]["median_error"] < 0.001 < 0.2 < -checked["summary_alone"]["bias"]
    dearer = audit(compacting(40_000).save(tmp_path))["replay"]
    assert dearer["by_trigger"]["100000"]["saved_usd"] < 0 < replay["by_trigger"]["100000"]["saved_usd"]


@pytest.mark.parametrize("times", [0, 1, 2, 4])
def test_a_few_compactions_do_not_displace_the_published_ones(tmp_path, times):
    threads = read_threads(read_bill(compacting(9_000, times).save(tmp_path)))
    assert compactions.calibration(threads) == compactions.published()


@pytest.mark.parametrize(("failed", "left"), [(False, 2_250), (True, 8_000)])
def test_a_bash_cap_leaves_a_preview_of_a_success_and_the_start_of_a_failure(tmp_path, failed, left):
    log = agent(2, tool="Bash")
    log.lines[2]["message"]["content"][0]["is_error"] = failed
    replay = Replay(read_threads(read_bill(log.save(tmp_path))))
    assert replay.saved(Change(bash_cap=8_000), "best") == pytest.approx(
        (5_000 - left / 2.8) * 6.25e-6, rel=0.02
    )
    assert replay.saved(Change(bash_cap=15_000), "best") == 0


def test_a_folder_gets_the_one_setting_that_is_best_for_all_of_it(tmp_path, monkeypatch):
    paused = agent(8, pauses=dict.fromkeys(range(9), 600), session="paused").save(tmp_path)
    assert audit(paused)["replay"]["recommended"]["settings"] == {"promptCacheTtl": "1h"}
    agent(8, session="busy0").save(tmp_path)
    assert audit(tmp_path)["replay"]["recommended"]["settings"] == {"promptCacheTtl": "1h"}
    for number in range(8):
        agent(8, session=f"busy{number}").save(tmp_path)
    assert audit(tmp_path)["replay"]["recommended"] is None
    monkeypatch.setattr(advice, "MOST_REPLAYED", 30)
    assert audit(tmp_path)["replay"]["threads_left_out"] == 6


def test_a_setting_of_the_user_s_own_is_priced_or_refused_with_the_reason(tmp_path, capsys):
    path = str(agent(10).save(tmp_path))
    main([path, "--json", "--try", "promptCacheTtl=1h", "--try", "compact=175k"])
    tried = json.loads(capsys.readouterr().out)["replay"]["tried"]
    assert tried["settings"] == {"promptCacheTtl": "1h"}  # The context never nears that window.
    assert tried["saved_usd"] == pytest.approx(-65_000 * (10 - 6.25) / 1e6)
    assert main([path, "--try", "promptCacheTtl=1h"]) == 0
    printed = capsys.readouterr().out
    assert (
        "this loses $0.24" in printed and "settings.json" not in printed and "promptCacheTtl" not in printed
    )
    wrong = {
        "bash_cap=3000": "4,000 to 128,000",
        "compact=50k": "100,000 to",
        "clear=50k": "no such control",
        "ttl=2h": "not like",
        "compact=150.000": "not like",
        "compact=1k5": "not like",
        "x=1": "no setting",
    }
    for setting, reason in wrong.items():
        assert main([path, "--try", setting]) == 1 and reason in capsys.readouterr().err
    assert change_of(["autoCompactWindow=0.25m"]) == Change(compact=250_000)
    assert change_of(["compact=150,5k"]) == Change(compact=150_500)
    assert change_of(["compact=1,000,000", "hook"]) == Change(compact=10**6, hook=True)


def test_a_session_that_ran_with_a_longer_window_is_not_said_to_overflow(tmp_path):
    options = audit(agent(5, growth=60_000, model="claude-sonnet-4-5[1m]").save(tmp_path))["replay"][
        "options"
    ]
    [longer_ttl] = [option for option in options if option["levers"] == ["1h cache"]]
    assert longer_ttl["peak_context"] == 260_000 and longer_ttl["fits_window"]


def test_a_pdf_that_cannot_be_counted_does_not_hide_the_cause():
    log = sent(chat(3, "It is 10:{:02}. "))
    pdf = {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}
    for entry in log:
        entry["request"]["messages"][0]["content"] = [pdf]
    assert audit(log)["replay"]["recommended"]["levers"] == ["keep system.0 the same"]


def test_a_block_that_varies_after_the_marker_is_no_fault():
    def request(number):
        system = [
            {"type": "text", "text": RULES, **MARKER},
            {"type": "text", "text": f"{number} {RULES[:4_000]}"},
        ]
        return {"system": system, "messages": [{"role": "user", "content": "Hello"}]}

    report = audit(sent(map(request, range(6))))
    assert (report["misses"]["count"], report["replay"]["recommended"]) == (0, None)


def test_slow_traffic_with_a_tenant_id_needs_both_the_fix_and_the_longer_ttl():
    log = sent(one_shots("Tenant {}. " + RULES), gap=600)
    hourly = sent(
        one_shots("Tenant 0. " + RULES, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}), gap=600
    )
    pick = audit(log)["replay"]["recommended"]
    assert (
        pick["levers"] == ["keep system.0 the same", "change the cache breakpoints"]
        and "(1h)" in pick["by_hand"][1]
    )
    assert pick["saved_usd"] == pytest.approx(usd(log) - usd(hourly), rel=0.01)


def test_two_changes_in_one_request_need_both_fixes():
    def tools(number):
        return {"tools": [{"name": f"find{number}", "input_schema": {"type": "object"}}]}

    log = sent(request | tools(n) for n, request in enumerate(chat(4, "It is 10:{:02}. ")))
    assert audit(log)["replay"]["recommended"]["levers"] == ["keep tools the same", "keep system.0 the same"]


def test_a_changed_setting_is_named():
    tools = [{"name": "find", "input_schema": {"type": "object"}}]
    choices = [{"tool_choice": {"type": kind}} for kind in ("auto", "any", "auto")]
    log = sent(request | choice for request, choice in zip(chat(3, tools=tools), choices, strict=True))
    assert list(audit(log)["misses"]["by_cause"]) == ["tool_choice changed"]


def test_the_longer_ttl_goes_on_every_marker_and_then_saves_what_was_said():
    def requests(marker):
        system = [{"type": "text", "text": RULES, "cache_control": marker}]
        return [each | {"system": system, "cache_control": marker} for each in chat(8)]

    logged = audit(each | {"request": None} for each in sent(requests(MARKER["cache_control"]), gap=600))
    pick = logged["replay"]["recommended"]
    assert pick["levers"] == ["1h cache"] and "every cache_control" in pick["by_hand"][0]
    followed = audit(sent(requests(pick["parameters"]["cache_control"]), gap=600))
    assert logged["total"]["usd"] - followed["total"]["usd"] == pytest.approx(pick["saved_usd"], rel=0.01)


def test_the_first_screen_owns_up_to_unequal_periods_and_to_a_sample(tmp_path, monkeypatch):
    for day in range(3):
        agent(40, session=f"s{day}", timestamp=f"2026-05-0{day + 1}T10:00:00Z").save(tmp_path)
    monkeypatch.setattr(advice, "MOST_REPLAYED", 40)
    report = full_report(read_bill(tmp_path), split=date(2026, 5, 2))
    words, each = " ".join(as_text(report).split()), report["total"]["usd"] / 3
    assert f"${each:.2f} in the 1 day from 2026-05-01 to ${2 * each:.2f} in the 2 days" in words
    assert f"a day cost ${each:.2f}, and then ${each:.2f}" in words
    assert f"on the ${each:.2f} of the bill that was replayed" in words


def test_tool_results_are_ranked_by_dollars_whatever_the_model(tmp_path):
    agent(3, growth=6_000, session="cheap", model="claude-haiku-4-5").save(tmp_path)
    agent(3, growth=5_000, session="dear").save(tmp_path)
    assert [row["session"] for row in audit(tmp_path)["dearest_results"]] == ["dear"] * 2 + ["cheap"] * 2


def test_between_conversations_the_breakpoint_is_blamed_and_not_the_question():
    first = audit(sent(one_shots(RULES, {}, **MARKER)))["misses"]["first"]
    assert "A cache breakpoint at their end, on system.0, would save money" in first["why"]


def test_a_line_whose_request_was_not_kept_is_still_a_call_of_its_own():
    reply = {"model": "claude-sonnet-5-6", "usage": {"input_tokens": 1_000, "output_tokens": 10}}
    kept = {"model": reply["model"], "messages": [{"role": "user", "content": "Hello"}]}
    lines = [{"timestamp": 1_796_115_600, "request": each, "response": reply} for each in (kept, None)]
    assert audit(lines)["total"]["requests"] == 2
