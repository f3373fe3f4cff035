"""`ctxlab verify --live` against loopback. The server is the simulator, with one rule changed at a time."""

import json
from dataclasses import replace

import anthropic
import pytest

import ctxlab
from ctxlab.accounting import cache, history, models, prompt, request, rules, serve
from ctxlab.commands.verify import main, probes, probing
from ctxlab.sources import simulated

NAMES = [probe.name for probe in (*probes.PROBES, *probes.HOUR_LONG)]


@pytest.fixture
def claude(server, monkeypatch):
    """Set `claude.rule(patch, body)` to change the server, or the request as it sees it, for one call."""
    clock = simulated.Clock()
    monkeypatch.setattr(probing, "WallClock", lambda: clock)
    monkeypatch.setattr(simulated, "COLD_START_SECONDS", 0)
    simulator = ctxlab.connect("simulated", clock=clock)

    def answer(body, headers):
        with pytest.MonkeyPatch.context() as patch:
            if status := server.rule(patch, body):
                return status
            try:
                betas = {"anthropic-beta": headers.get("anthropic-beta", "")}
                return simulator.post("/v1/messages", body=body, cast_to=object, options={"headers": betas})
            except anthropic.APIStatusError as error:
                return error.status_code, error.body

    server.answer, server.rule, server.clock = answer, lambda patch, body: None, clock
    return server


def verify(server, *arguments, budget="1"):
    return main(["--live", "--budget-usd", budget, "--base-url", server.url, *arguments])


def table(capsys):
    printed = capsys.readouterr().out
    print(printed)  # For `pytest -rP`.
    rows = [line[2:-2].split(" | ") for line in printed.splitlines() if line.startswith("| ")]
    return {name: cells for name, _, *cells in rows[1:]}


def test_a_server_with_our_rules_passes_within_a_dollar(claude, capsys):
    assert verify(claude) == 0
    found = table(capsys)
    assert {name: row[2] for name, row in found.items()} == {probe.name: "holds" for probe in probes.PROBES}
    assert claude.clock() < 600
    # The simulator shows what the words of each assumption say.
    expected = {
        "hit": "lookback-in tool-runs second-image prewarm alive renewal hour",
        "miss": "lookback-out expiry lifetime",
        "system kept": "effort thinking format task-budget",
        "400": "fifth-marker ttl-order any-of thinking-off summary-alone",
        "accepted": "changed-prefix result-markers reused-id tool-search on-demand summary-carried",
        "not cached, cached": "minimum-sonnet-5-6 minimum-opus-5-6",
        "1 cleared": "clear-tiny clear-excluded clear-uses",
        "2 cleared": "clear-steps clear-summarised",
        "3 cleared": "clear-keep clear-small",
        "free, then hit": "inner-marker",
        "hit, latest turn summarised": "compaction",
    }
    for seen, names in expected.items():
        assert {name: found[name][0] for name in names.split()} == dict.fromkeys(names.split(), seen)


def setting(owner, name, value):
    return lambda patch, body: patch.setattr(owner, name, value)


def lasting(ttl, seconds):
    return lambda patch, body: patch.setitem(cache.SECONDS, ttl, seconds)


def facts(**changes):
    def rule(patch, body):
        patch.setitem(models._known(), body["model"], replace(models.model(body["model"]), **changes))

    return rule


def rewriting(old, new):
    return lambda patch, body: body.update(json.loads(json.dumps(body).replace(old, new)))


def ignoring(name):
    def rule(patch, body):
        body.pop(name, None)

    return rule


def refusing(word):
    return lambda patch, body: 400 if word in json.dumps(body) else None


def clearing(**changes):
    return lambda patch, body: body["context_management"]["edits"][0].update(changes)


def never_renewing(patch, body):
    read = cache.Cache._read

    def without_renewal(self, *arguments):
        return read(self.draft(), *arguments)

    patch.setattr(cache.Cache, "_read", without_renewal)


def only_the_last_marker(patch, body):
    for block in body["system"][:-1]:
        block.pop("cache_control", None)


def images_come_first(patch, body):
    body["system"] = f"{json.dumps(body).count('image/png')} images"


def warming_elsewhere(patch, body):
    if body["max_tokens"] == 0:
        body["system"][0]["text"] += "."


def keeping_the_latest_turn(patch, body):
    continued = serve.continued

    def with_latest(asked, content):
        summarised = continued(asked, content)
        return replace(summarised, messages=summarised.messages + asked.messages[-2:]) if content else asked

    patch.setattr(serve, "continued", with_latest)


ACCEPTING = setting(rules, "faults", lambda *arguments, **options: iter(()))
OTHER_RULES = {
    "lookback-in": setting(cache, "LOOKBACK", 19),
    "lookback-out": setting(cache, "LOOKBACK", 21),
    "tool-runs": setting(prompt, "_RUN_KINDS", ()),
    "second-image": images_come_first,
    "inner-marker": only_the_last_marker,
    "prewarm": warming_elsewhere,
    **dict.fromkeys(["effort", "format", "task-budget"], ignoring("output_config")),
    "thinking": ignoring("thinking"),
    "tool-marker": facts(tool_prompt=(100, 406)),
    **{name: facts(min_cacheable=1_024) for name in NAMES if name.startswith("minimum-")},
    **{name: facts(tool_prompt=(354, 474)) for name in NAMES if name.startswith("count-")},
    "parallel": setting(request, "_PARALLEL_EACH", 10),
    "built-in": facts(tokenizer="3.0"),
    "examples": lambda patch, body: body["tools"][0].update(input_examples=[]),
    "earlier-thinking": None,  # The counting endpoint: see below.
    "changed-prefix": facts(checks_prefix=True),
    **dict.fromkeys(["fifth-marker", "ttl-order", "any-of", "thinking-off", "summary-alone"], ACCEPTING),
    "result-markers": refusing("cache_control"),
    "reused-id": lambda patch, body: 400 if json.dumps(body).count('"id": "toolu_a_0"') > 1 else None,
    "tool-search": refusing("defer_loading"),
    "clear-keep": clearing(keep={"type": "tool_uses", "value": 3}),
    "clear-tiny": setting(history, "TINY_TOKENS", 0),
    "clear-small": setting(history, "TINY_TOKENS", 100),
    "clear-excluded": clearing(exclude_tools=[]),
    "clear-uses": clearing(trigger={"type": "tool_uses", "value": 6}),
    "clear-steps": clearing(trigger={"type": "input_tokens", "value": 1}),
    "clear-summarised": setting(serve, "split_at_summary", lambda asked: ([], asked.messages)),
    "placeholder": setting(history, "PLACEHOLDER_TOKENS", 8),
    "compaction": lambda patch, body: body.update(system=str("context_management" in body)),
    "on-demand": refusing("summarize"),
    "summary-carried": refusing('"value": 1000000'),
    "alive": lasting("5m", 240),
    "expiry": lasting("5m", 360),
    "renewal": never_renewing,
    "lifetime": rewriting('"5m"', '"1h"'),
    "hour": lasting("1h", 300),
    "hour-alive": lasting("1h", 3_000),
    "hour-expiry": lasting("1h", 4_000),
}


@pytest.mark.parametrize("name", NAMES)
def test_a_server_with_another_rule_fails(claude, capsys, monkeypatch, name):
    if name == "earlier-thinking":
        monkeypatch.setattr(ctxlab, "count_tokens", lambda body: 100)
    else:
        claude.rule = OTHER_RULES[name]
    assert verify(claude, "--only", name) == 1
    assert table(capsys)[name][2] == "differs"


def test_a_server_that_keeps_the_latest_turn_out_of_its_summary_fails(claude, capsys):
    claude.rule = keeping_the_latest_turn
    assert verify(claude, "--only", "compaction") == 1
    assert table(capsys)["compaction"][1] == "hit, latest turn kept"


def test_the_hour_long_probes_pass_too(claude):
    assert verify(claude, "--only", "hour-alive", "--only", "hour-expiry") == 0
    assert claude.clock() > 3_600


@pytest.mark.parametrize(
    ("rule", "name", "why"),
    [
        (facts(min_cacheable=99_999), "expiry", "not cached"),
        (lambda patch, body: 400, "fifth-marker", "Scripted failure"),
        (lambda patch, body: 401, "lookback-out", "Scripted failure"),
    ],
)
def test_a_failure_for_another_reason_confirms_nothing(claude, capsys, rule, name, why):
    claude.rule = rule
    assert verify(claude, "--only", name) == 2
    verdict = table(capsys)[name][2]
    assert verdict.startswith("not settled") and why in verdict


def test_a_late_request_confirms_nothing(claude, capsys):
    claude.rule = lambda patch, body: claude.clock.sleep(45 * (claude.clock() > 100))
    assert verify(claude, "--only", "alive") == 2
    assert "too late" in table(capsys)["alive"][2]


def test_nothing_is_sent_unasked_over_budget_or_in_vain(claude, capsys, monkeypatch):
    for arguments in (["--live"], ["--budget-usd", "1"], ["--only", "expiry"]):
        with pytest.raises(SystemExit):
            main([*arguments, "--base-url", claude.url])
    assert verify(claude, "--only", "expiry", budget="0") == 2
    assert "budget" in table(capsys)["expiry"][2]
    assert verify(claude, "--only", "nothing") == 2
    assert "no probe 'nothing'" in capsys.readouterr().err
    assert verify(claude, "--only", "effort", "--model", "claude-haiku-4-5") == 2
    assert table(capsys)["effort"][2].startswith("does not apply")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", claude.url)
    assert main(["--live", "--budget-usd", "1"]) == 2
    assert "needs a key" in capsys.readouterr().err
    assert claude.requests == []
