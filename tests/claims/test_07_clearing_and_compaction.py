import re

import pytest
from executed import figures_in
from playwright.sync_api import expect

import ctxlab
from ctxlab.accounting.models import model
from ctxlab.course import clearing
from ctxlab.course.clearing import figures, picker
from ctxlab.paths import PACKAGE

SONNET = "claude-sonnet-5-6"
SESSION = {
    "turns": 60, "prefix_tokens": 20_000, "reply_tokens": 400, "result_tokens": 4_000, "gap_seconds": 30,
    "model": SONNET, "ttl": "5m", "may_lose": "what a summary omits", "summary_tokens": 3_000,
    "read_again": 0,
}  # fmt: skip


def by_hand(turns, prefix, reply, result, *, write, read, output, trigger=float("inf"), summary=0):
    """A session's bill with a warm cache, from prices per million and no code of ours."""
    usd, cached, prompt = 0, 0, prefix
    for _ in range(turns):
        if prompt > trigger:
            usd += cached * read + (prompt - cached) * write + summary * output
            cached, prompt = prefix, prefix + summary
        usd += cached * read + (prompt - cached) * write + reply * output
        cached, prompt = prompt, prompt + reply + result
    return usd / 1e6


def advice(lesson, **changes):
    return [part.text for part in lesson.cheapest(**SESSION | changes)]


def test_the_top_level_usage_hides_most_of_a_compaction(lesson):
    assert [part.type for part in lesson.reply.usage.iterations] == ["compaction", "message"]
    assert ctxlab.cost(lesson.reply) > 10 * ctxlab.cost(lesson.top) > 0


def test_the_server_clears_what_we_cleared_by_hand(lesson):
    [applied] = lesson.edited.context_management.applied_edits
    assert applied.cleared_tool_uses == len(lesson.old_results) == 6
    assert lesson.edited.usage.input_tokens == pytest.approx(lesson.after, rel=0.01)


def test_the_settings_in_the_prose(lesson):
    assert f"{ctxlab.Compact().trigger:,} tokens by default" in lesson.prose
    assert f"from {picker.ROOMS[0]:,} to {picker.ROOMS[-1]:,} tokens past the prefix" in lesson.prose


def test_the_bills_agree_with_arithmetic_and_with_the_readme(lesson):
    session = {"turns": 150, "prefix": 20_000, "reply": 400, "result": 4_000}
    session |= {"write": 2.5, "read": 0.1, "output": 10}
    assert lesson.bills["keep everything"] == pytest.approx(by_hand(**session))
    assert lesson.bills["compact"] == pytest.approx(by_hand(**session, trigger=70_000, summary=3_000))
    readme = (PACKAGE.parent / "README.md").read_text(encoding="utf-8")
    for name in ("keep everything", "compact", "clear, no minimum"):
        assert f"${lesson.bills[name]:.2f}" in readme


def test_clearing_with_no_minimum_ends_up_rewriting_on_every_turn(lesson):
    assert (
        max(lesson.bills, key=lesson.bills.get) == "clear, no minimum"
        and "Result: It rises." in lesson.output
    )
    edits = [row.turn for row in lesson.sessions["clear, no minimum"] if row.edit]
    assert edits[1] - edits[0] > 5 and edits[-50:] == list(range(101, 151))
    kept = figures._usd_by_class(lesson.sessions["keep everything"])
    assert kept["cache_read"] > lesson.bills["keep everything"] / 2
    assert sum(kept.values()) == pytest.approx(lesson.bills["keep everything"])
    assert max(row.context for row in lesson.sessions["compact"]) <= 70_000


def test_the_prices_in_the_prose_and_the_payback(lesson):
    facts = model(lesson.CLAUDE)
    assert f"at {facts.cache_read / facts.input:g} times the input price" in lesson.prose
    assert f"again, at {facts.cache_write_5m / facts.input:g} times" in lesson.prose
    assert (
        f"costs ${facts.input:g} a million tokens for input and ${facts.output:g} for output" in lesson.prose
    )
    assert lesson.requests_to_pay_back(4_000, 50_000) == pytest.approx(50_000 * 2.4 / (4_000 * 0.1))


def test_clearing_thinking_on_every_turn_costs_more(lesson):
    thinker = ctxlab.described(150, SONNET, output=400, thinking=1_000, result=4_000)
    assert lesson.bill(thinker, clear_thinking=ctxlab.ClearThinking(1)) > lesson.bill(thinker)


def test_the_readers_session_gets_the_cheapest_policy_and_its_bill(lesson):
    session = {"turns": 90, "prefix": 12_000, "reply": 250, "result": 2_700}
    session |= {"write": 2.5, "read": 0.1, "output": 10, "summary": 3_000}
    bills = {trigger: by_hand(**session, trigger=trigger) for trigger in (50_000, 52_000, 92_000, 172_000)}
    best = min(bills, key=bills.get)
    sentence, _, paste = advice(lesson, turns=90, prefix_tokens=12_000, reply_tokens=250, result_tokens=2_700)
    assert f"compact past {best:,} tokens, for ${bills[best]:.2f}" in sentence
    assert f"${by_hand(**session):.2f} of keeping everything" in sentence
    assert f'"value": {best}' in paste


def pasted_bill(paste, session):
    """What the snippet spends as the body of an agent's loop, on the simulated client."""
    clock, name, call_tokens = ctxlab.Clock(), session["model"], 60

    def text(tokens, start):
        """Of about that size, and like a log: more tokens to a character than prose has."""
        line = "0x3F {a:1}; "
        size = ctxlab.count_tokens({"model": name, "messages": [{"role": "user", "content": line * 1_000}]})
        return f"{start} " + line * round(tokens * 1_000 / size)

    shape = {"output_tokens": session["reply_tokens"], "summary_tokens": session["summary_tokens"]}
    names = {
        "client": ctxlab.connect("simulated", clock=clock),
        "request": {"model": name, "max_tokens": 16_000, "extra_headers": ctxlab.reply_with(**shape)},
        "system": text(session["prefix_tokens"], "Rules"),
        "messages": [{"role": "user", "content": "Go."}],
    }
    usd = 0
    for turn in range(session["turns"]):
        exec(paste, names)
        usd += ctxlab.cost(names["reply"])
        names["messages"][-1]["content"].append(
            {"type": "tool_use", "id": f"t{turn}", "name": "a", "input": {}}
        )
        result = text(session["result_tokens"] - call_tokens, turn)
        back = {"type": "tool_result", "tool_use_id": f"t{turn}", "content": result}
        names["messages"].append({"role": "user", "content": [back]})
        clock.sleep(session["gap_seconds"])
    return usd


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"turns": 5}, "Keep everything"),
        ({"turns": 25, "gap_seconds": 400, "prefix_tokens": 7_000}, "compact past 50,000"),
        ({"turns": 35, "may_lose": "old tool results", "model": "claude-sonnet-4-6"}, "clear past"),
        ({"turns": 25, "may_lose": "the oldest turns", "ttl": None, "result_tokens": 2_700}, "truncate past"),
    ],
)
def test_what_the_reader_pastes_costs_what_was_promised(lesson, changes, said):
    sentence, _, paste = advice(lesson, **changes)
    assert said in sentence and ('"instructions": INSTRUCTIONS' in paste) == ("compact" in said)
    promised = float(re.search(r"\$([\d.]+) a session", sentence)[1])
    assert pasted_bill(paste, SESSION | changes) == pytest.approx(promised, rel=0.03, abs=0.005)


def test_the_advice_owns_up_to_a_small_saving_and_to_a_model_that_cannot_compact(lesson):
    assert "hardly worth" in advice(lesson, result_tokens=300)[0]
    haiku = advice(lesson, model="claude-haiku-4-5", ttl="1h")[0]
    assert "would overflow the window. This model has no compaction" in haiku


def test_a_cache_that_expires_between_turns_is_named_as_the_thing_to_change(lesson):
    hour = by_hand(60, 20_000, 400, 4_000, write=4, read=0.1, output=10, trigger=50_000, summary=3_000)
    assert f"with the 1h cache it costs ${hour:.2f}" in advice(lesson, gap_seconds=400)[0]
    assert "with no cache it costs" in advice(lesson, gap_seconds=4_000)[0]
    assert "change the cache" not in advice(lesson)[0]


def test_a_session_that_nothing_fits_is_refused(lesson):
    with pytest.raises(ValueError, match="within the 200,000 tokens"):
        advice(lesson, model="claude-haiku-4-5", result_tokens=90_000)


def test_what_each_policy_forgets(lesson):
    left = lesson.left.groupby(["policy", "kind"])["in_context"].mean().unstack()
    assert left.loc["keep everything"].eq(1).all() and left.loc["truncate"].drop("replaced value").eq(0).all()
    assert left.loc["clear", "tool value"] == 0 and left.loc["clear"].drop("tool value").eq(1).all()
    assert left.loc["compact", ["instruction", "tool value", "file path"]].tolist() == [1, 0, 0]
    assert left.loc["compact + instructions"].mean() > 0.95
    assert set(lesson.writings["outcome"]) == {"written"}


def test_the_figures_in_the_solutions(lesson):
    facts = model(SONNET)
    kept, write, read, freed, read_again = figures_in(clearing.payback.working)
    assert (write, read, read_again) == (facts.cache_write_1h, facts.cache_read, facts.cache_read)
    assert clearing.payback.expected() == pytest.approx(kept * (write - read) / (freed * read))
    tokens_in, usd_in, tokens_out, usd_out = figures_in(clearing.compaction_bill.working)
    assert (usd_in, usd_out) == (facts.input, facts.output)
    assert clearing.compaction_bill.expected() == pytest.approx(
        (tokens_in * usd_in + tokens_out * usd_out) / 1e6
    )
    rows = ctxlab.run_session(lesson.turns, lesson.policies["compact"], reread=0.5)
    assert clearing.reading_again.expected() == pytest.approx(sum(row.usd for row in rows))


@pytest.mark.system
def test_in_a_browser_the_reader_types_a_session_and_changes_numbers(reader):
    reader.run("07")
    session = {"turns": 75, "prefix": 33_000, "reply": 650, "result": 5_200}
    session |= {"write": 6, "read": 0.3, "output": 15, "summary": 2_000}  # Sonnet 4.6, for an hour.
    bills = {33_000 + room: by_hand(**session, trigger=33_000 + room) for room in picker.ROOMS}
    best = min(bills, key=bills.get)
    result = reader.set(
        turns=75, prefix_tokens="33k", reply_tokens=650, result_tokens="5,200", gap_seconds=900,
        model="claude-sonnet-4-6", ttl="1h", summary_tokens=2_000,
    )  # fmt: skip
    expect(result).to_contain_text(f"compact past {best:,} tokens, for ${bills[best]:.2f}")
    expect(result).to_contain_text(f"${by_hand(**session):.2f} of keeping everything")
    expect(result).to_contain_text(f'"value": {best}')
    expect(reader.set(turns="many")).to_contain_text("Turns must be a whole number")

    reader.edit("described(150, CLAUDE, base=20_000, output=400, result", "described(6, CLAUDE, result")
    reader.edit("histories = 8", "histories = 1")
    reader.edit('"value": 55_000', '"value": 955_000')
    reader.command("notebook:run-all-cells")
    expect(reader.cell("guess.reveal")).not_to_contain_text("Result: It rises")
    assert reader.page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts() == []
