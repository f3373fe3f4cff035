import pytest
from executed import figures_in

from ctxlab.accounting.models import model, models
from ctxlab.agent import hook
from ctxlab.course import tool_output

SETTINGS = {
    "agent": "your own",
    "model": "claude-sonnet-5-6",
    "cache": "off",
    "steps": 40,
    "seconds_a_step": 30,
    "prompt_tokens": 20_000,
    "reply_tokens": 500,
    "steps_between_logs": 10,
    "log_tokens": 30_000,
    "capped_tokens": 4_000,
    "filtered_tokens": 500,
}


def told(lesson, **changes):
    return " ".join(part.text for part in lesson.what_if(**SETTINGS | changes))


def test_the_worked_example(lesson):
    assert "Result: 1,800,000." in lesson.output
    assert lesson.example["input tokens"].tolist() == [2_600_000, 830_000]
    assert lesson.example["dollars"].tolist() == pytest.approx([2.6 * 2 + 0.02 * 10, 0.83 * 2 + 0.02 * 10])
    assert lesson.share == pytest.approx(2 / 3, abs=0.015)


def test_caching_and_the_cap_leave_far_less_to_save(lesson):
    assert "saves $3.54 without a cache, $0.39 with one, and $0.05 once the cap" in lesson.output
    assert all(facts.cache_read <= facts.input / 10 + 1e-9 for facts in models() if facts.status == "current")


def test_the_filter_keeps_both_failures_and_the_status(lesson):
    assert "2 failed, 598 passed" in lesson.filtered
    assert "assert 9 == 10" in lesson.filtered
    assert "assert 99 == 100" in lesson.filtered
    assert lesson.raw_status == lesson.filtered_status == 1
    assert lesson.left.iloc[1] < 0.05
    assert lesson.left.iloc[2] < 0.1


def test_grep_makes_a_crash_look_like_a_pass(lesson):
    assert lesson.runs["grep | head", "crashes"] == lesson.runs["grep | head", "passes"] == ("", 0)
    assert lesson.runs["ctxlab", "passes"][1] == 0
    output, status = lesson.runs["ctxlab", "crashes"]
    assert (status, "test_import_orders" in output) == (70, True)


def test_the_hook_grants_nothing_and_leaves_compound_commands(lesson):
    assert set(lesson.answer["hookSpecificOutput"]) == {"hookEventName", "updatedInput"}
    assert "go test ./... 2>&1 | python -I -S output_filter.py" in lesson.output
    assert hook.rewrite("npm test && git push") is None


def test_the_store_finds_a_line_only_by_its_own_words(lesson):
    assert "'disk full' -> No line matches" in lesson.output
    assert lesson.found["found"].tolist() == [0, 30, 30, 3]
    lucky = lesson.searches.query("`search by` == 'other words' and found")
    assert set(lucky["needle"]) == {"card declined by the issuing bank"}
    assert lesson.found["saved"].between(0.975, 0.99).all()


def test_a_script_is_cheapest_for_many_results_and_costs_more_for_one(lesson):
    assert lesson.by_way["dollars"].idxmin() == "script"
    one = tool_output.bills(lesson.ways(people=1, size=500))["dollars"]
    assert one["script"] > one["keep every result"]
    # Eleven requests: each reads the one before it, and writes what is new.
    prompts = [22_000, *range(22_700, 25_401, 300)]
    by_hand = (prompts[-1] * 2.5 + sum(prompts[:-1]) * 0.1 + 3_500 * 10) / 1e6
    assert lesson.by_way["dollars"]["script"] == pytest.approx(by_hand)


def test_a_long_session_pays_for_its_replies_again(lesson):
    said = told(lesson, steps=160, log_tokens=500)
    assert "costs $21.12" in said
    assert "A filter saves nothing here" in said


def test_doubling_the_steps_more_than_doubles_the_bill(lesson):
    short, long = (figures_in(told(lesson, steps=steps))[0] for steps in (40, 80))
    assert long > 2 * short


def test_claude_code_is_compared_with_its_own_cap(lesson):
    said = told(lesson, agent="Claude Code", cache="5m")
    assert "saving $0.05" in said
    assert "ctxlab hook --settings" in said


def test_a_session_that_outgrows_the_window_says_where(lesson):
    # 20,000 + 50 × 500 + 5 × 30,000 fits in 200,000; the sixth log does not.
    assert "From step 61 the raw session no longer fits" in told(lesson, model="claude-haiku-4-5", steps=80)


def test_the_code_to_paste_shortens_a_log_and_keeps_its_status(lesson):
    variables = {"done": type("Done", (), {"stdout": lesson.raw, "returncode": 1})}
    exec(tool_output.TO_PASTE["your own"], variables)
    assert variables["tool_result"] == lesson.filtered.partition("\n")[2] + "Exit status 1"


def test_a_readers_own_log_is_sized_before_and_after(lesson, tmp_path):
    (tmp_path / "run.log").write_text(lesson.raw, encoding="utf-8-sig", newline="\r\n")
    mine = tool_output.sizes_of_file(tmp_path / "run.log", lesson.claude)["tokens"]
    assert mine.tolist() == pytest.approx(lesson.sizes["tokens"].tolist()[:2], abs=100)


def test_the_figures_in_the_solutions(lesson):
    first, last, requests, tokens = figures_in(tool_output.early_log.working)
    assert (last - first + 1, requests * tokens) == (requests, tool_output.early_log.expected())

    requests, tokens, price = figures_in(tool_output.cold_cache.working)
    assert price == 1.25 * model("claude-sonnet-5-6").input
    assert requests * tokens * price / 1e6 == pytest.approx(tool_output.cold_cache.expected())

    _, status = tool_output.run_suite(lesson.PASSES, f"set -o pipefail; {lesson.GREP}")
    assert figures_in(tool_output.pipefail.working) == [status] == [tool_output.pipefail.expected()]
