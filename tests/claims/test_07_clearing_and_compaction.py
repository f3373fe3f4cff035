import pandas as pd
import pytest
from executed import figures_in
from playwright.sync_api import expect

import ctxlab
from ctxlab.accounting.models import model
from ctxlab.course import clearing
from ctxlab.course.clearing import forgetting
from ctxlab.experiments import recall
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


def test_the_summary_and_probes_on_screen_are_those_of_the_experiment(lesson):
    assert lesson.summary == lesson.writings.query("policy == 'compact' and history == 0")["reply"].iloc[0]
    same = lesson.probes.query(
        "policy == 'compact' and history == 0 and turns == 20 and outcome != 'truncated'"
    )
    shown = same[same["answer"].isin([fact.answer for fact in lesson.history.facts[::2]])]
    assert len(shown) >= 4
    assert all(f"compacted: {' '.join(reply.split())}" in lesson.output for reply in shown["reply"])


def test_the_top_level_usage_hides_most_of_a_compaction(lesson):
    assert [part.type for part in lesson.reply.usage.iterations] == ["compaction", "message"]
    assert ctxlab.cost(lesson.reply) > 10 * ctxlab.cost(lesson.top) > 0


def test_the_server_clears_what_we_cleared_by_hand(lesson):
    [applied] = lesson.edited.context_management.applied_edits
    assert applied.cleared_tool_uses == len(lesson.old_results) == 6
    assert lesson.edited.usage.input_tokens == pytest.approx(lesson.after, rel=0.01)


def test_the_policies_are_as_the_table_describes_them(lesson):
    policies = lesson.policies
    for typed in (
        f"past {policies['truncate'].truncate.trigger:,} tokens, drops",
        f"until {policies['truncate'].truncate.keep_tokens:,} are left",
        f"each result to {policies['filter output'].cap.tokens:,} tokens",
        f"frees {policies['clear'].clear.clear_at_least:,} or more",
        f"assumed to be {policies['compact'].compact.summary_tokens:,} long",
        f"writes {policies['clear + memory'].memory.note_tokens:,} tokens of notes",
        f"{ctxlab.Compact().trigger:,} tokens by default",
        f"from {clearing.ROOMS[0]:,} to {clearing.ROOMS[-1]:,} tokens past the prefix",
    ):
        assert typed in lesson.prose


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
    kept = clearing._usd_by_class(lesson.sessions["keep everything"])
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


def test_only_the_filter_pays_at_once_and_clearing_thinking_costs_more(lesson):
    first = {
        name: clearing.starts_to_pay(rows, lesson.sessions[clearing.KEEP])
        for name, rows in lesson.sessions.items()
    }
    assert [name for name, turn in first.items() if turn and turn < 20] == ["filter output"]
    assert lesson.bill(lesson.thinker, clear_thinking=ctxlab.ClearThinking(1)) > lesson.bill(lesson.thinker)


def test_the_readers_session_gets_the_cheapest_policy_and_its_bill(lesson):
    session = {"turns": 90, "prefix": 12_000, "reply": 250, "result": 2_700}
    session |= {"write": 2.5, "read": 0.1, "output": 10, "summary": 3_000}
    bills = {trigger: by_hand(**session, trigger=trigger) for trigger in (50_000, 52_000, 92_000, 172_000)}
    best = min(bills, key=bills.get)
    sentence, _, paste = advice(lesson, turns=90, prefix_tokens=12_000, reply_tokens=250, result_tokens=2_700)
    assert f"compact past {best:,} tokens, for ${bills[best]:.2f}" in sentence
    assert f"${by_hand(**session):.2f} of keeping everything" in sentence
    assert f'"value": {best}' in paste


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"turns": 5}, "Keep everything"),
        ({"result_tokens": 300}, "hardly worth"),
        ({"gap_seconds": 400}, "compact past 50,000"),
        ({"may_lose": "old tool results"}, "clear past"),
        ({"may_lose": "the oldest turns", "ttl": None}, "truncate past"),
        (
            {"model": "claude-haiku-4-5", "ttl": "1h"},
            "would overflow the window. This model has no compaction",
        ),
    ],
)
def test_what_the_reader_is_given_to_paste_runs(lesson, changes, said):
    sentence, _, paste = advice(lesson, **changes)
    assert said in sentence
    request = {"model": (SESSION | changes)["model"], "max_tokens": 4_000, "tools": recall.TOOLS}
    names = {
        "client": ctxlab.connect("simulated"),
        "request": request,
        "messages": recall.story(0, 8).messages,
    }
    exec(paste, names)
    assert names["reply"].stop_reason == "end_turn" and names["messages"][-1]["role"] == "assistant"


def test_a_cache_that_expires_between_turns_is_named_as_the_thing_to_change(lesson):
    hour = by_hand(60, 20_000, 400, 4_000, write=4, read=0.1, output=10, trigger=50_000, summary=3_000)
    assert f"with the 1h cache it costs ${hour:.2f}" in advice(lesson, gap_seconds=400)[0]
    assert "with no cache it costs" in advice(lesson, gap_seconds=4_000)[0]
    assert "change the cache" not in advice(lesson)[0]


def test_a_session_that_nothing_fits_is_refused(lesson):
    with pytest.raises(ValueError, match="within the 200,000 tokens"):
        advice(lesson, model="claude-haiku-4-5", result_tokens=90_000)


def test_what_the_rules_lose_whatever_the_model(lesson):
    longest = lesson.probes.query("turns == 20")
    left = longest.groupby(["policy", "kind"])["in_context"].mean().unstack()
    assert left.loc["keep everything"].eq(1).all() and left.loc["truncate", "instruction"] == 0
    assert left.loc["clear", "tool value"] == 0 and left.loc["clear"].drop("tool value").eq(1).all()
    assert "Clear lost every tool value." in lesson.output
    untouched = lesson.probes.query("turns == 8")
    assert untouched.groupby(["history", "question"])["tokens"].nunique().eq(1).all()


def test_the_recorded_answers_against_a_count_of_the_replies(lesson):
    longest = lesson.probes.query("turns == 20")
    named = [row.answer in row.reply.lower() for row in longest.itertuples()]
    assert longest[named]["policy"].value_counts().to_dict() == {
        "keep everything": 77, "truncate": 16, "clear": 56, "compact": 36, "compact + memory": 53,
        "compact + instructions": 77,
    }  # fmt: skip
    assert f"compact, against keep everything, is {(77 - 36) / 0.8:.0f} points lower (95%" in lesson.output
    assert f"instructions, against compact, is {(77 - 36) / 0.8:.0f} points higher (95%" in lesson.output
    assert set(lesson.writings["outcome"]) == {"written"} and lesson.output.count(": passed") == 2


def test_the_findings_follow_the_run(lesson):
    """The same cells under other outcomes: here every policy but one answers everything."""
    outcome = lesson.probes["policy"].eq("truncate").map({True: "wrong", False: "correct"})
    other = lesson.probes.assign(outcome=outcome, in_context=1.0)
    figure, keeping, *_ = forgetting.what_is_answered(other)
    assert "clearly worse: truncate." in figure.get_label() and "80 of 80" in keeping.text
    assert forgetting.what_is_left(other)[1].text == "No policy lost every fact of one kind."
    sentence, example = forgetting.stale_notes(other)
    assert "not clearly different" in sentence.text and example is None
    assert forgetting.what_was_written(pd.DataFrame(columns=lesson.writings.columns)).text.startswith(
        "No summary"
    )


def test_the_published_results_on_claude(lesson):
    assert lesson.named.iloc[0]["high"] < 0
    assert -0.1 < lesson.looked_up.iloc[0]["low"] < 0 < lesson.looked_up.iloc[0]["high"]
    figure = forgetting.claude_figure(lesson.files, lesson.answers)
    counts = [label.get_text().split("\n")[1] for ax in figure.axes for label in ax.get_yticklabels()]
    assert counts == ["195 of 370", "416 of 425", "0 of 12", "6 of 18", "24 of 24"]
    for study in (lesson.files, lesson.answers):
        assert study.credit in lesson.output and study.caution in lesson.output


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
    bills = {33_000 + room: by_hand(**session, trigger=33_000 + room) for room in clearing.ROOMS}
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


def test_notes_hold_paths_that_cannot_be_used(lesson):
    paths = lesson.probes.query("turns == 20 and policy == 'compact + memory' and kind == 'file path'")
    missed = sum(row.answer not in row.reply for row in paths.itertuples())
    assert paths["in_context"].all() and missed > len(paths) / 2
    assert f"0 of 8 {missed} of {len(paths)}" in lesson.output
