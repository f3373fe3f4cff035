import json
import math
from types import SimpleNamespace

import pytest
from executed import figures_in

import ctxlab
from ctxlab.accounting.models import model
from ctxlab.course import budget

PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}
LINKED = {"type": "image", "source": {"type": "url", "url": "https://example.com/chart.png"}}


def reported(lesson, request):
    """The words of the report on a request, without its figure."""
    parts = budget.report(lesson.budget(request), request)
    return [part.text for part in parts if hasattr(part, "text") and isinstance(part.text, str)]


def test_results_and_tools_outweigh_what_people_wrote(lesson):
    assert lesson.parts.idxmax() == "results"
    assert lesson.parts["tools"] > 5 * (lesson.parts["system"] + lesson.parts["history"])
    assert 75 <= len(lesson.incident["tools"]) < 85 and "about eighty tools" in lesson.prose
    assert 200 < lesson.parts["hidden"] < 600 and "a few hundred tokens" in lesson.prose


def test_the_prompt_is_the_sum_of_three_fields(lesson):
    assert lesson.before == lesson.after > 1_000 * lesson.reply.usage.input_tokens
    live = ctxlab.cost(lesson.reply) + (300 - lesson.reply.usage.output_tokens) * 10 / 1e6
    assert f"for about ${live:.2f} on Sonnet 5.6" in lesson.prose


def test_the_two_tokenizers(lesson):
    density = lesson.density
    assert (density.drop("English") < 4).all(axis=None) and 3.5 < density.iloc[0, 1] < 4
    increase = density.iloc[:, 0] / density.iloc[:, 1]
    assert increase["Japanese"] < 1.05 and min(increase["German"], increase["Python"]) > 4 / 3
    assert lesson.new > lesson.old > 1.5 * len(lesson.logs) / 4
    assert 1.9 < lesson.new / (len(lesson.logs) / 4) < 2.2 and "half the truth for logs" in lesson.prose


def test_the_two_overflows(lesson):
    assert "400 prompt is too long" in lesson.output
    assert lesson.cut.stop_reason == "model_context_window_exceeded"
    assert lesson.cut.usage.input_tokens + lesson.cut.usage.output_tokens == lesson.window
    assert (lesson.whole.stop_reason, lesson.whole.usage.output_tokens) == ("end_turn", 12_000)


@pytest.mark.parametrize(
    ("start", "step", "room"), [(12_345, 777, 4_096), (100_000, 50_000, 50_000), (250_000, 1, 1)]
)
def test_the_edge_is_where_counting_request_by_request_finds_it(lesson, start, step, room):
    prompts = list(enumerate(range(start, 400_000, step), 1))
    cut_off = next(number for number, tokens in prompts if tokens + room > 200_000)
    refused = next(number for number, tokens in prompts if tokens > 200_000)
    sentence, _, paste = lesson.growth("claude-haiku-4-5", start, step, room)
    assert figures_in(sentence.text) == [cut_off, refused]
    assert f"LIMIT = {200_000 - room:_}" in paste.text


def test_the_guard_to_paste_keeps_the_task_and_sends_no_thinking_from_after_its_edit(lesson):
    paste = lesson.growth("claude-haiku-4-5", 1_000, 1_000, 1_000)[2].text.replace("199_000", "0")
    client = SimpleNamespace(
        messages=SimpleNamespace(count_tokens=lambda **_: SimpleNamespace(input_tokens=1))
    )
    names = {"client": client, **lesson.incident}
    exec(paste, names)
    before, after = lesson.incident["messages"], names["messages"]
    assert after[0] == before[0] and len(after) == len(before) and after[2] != before[2]
    assert "thinking" not in [block["type"] for message in after[2:] for block in message["content"]]


def test_much_thinking_is_met_with_less_effort_since_clearing_it_costs_more(lesson):
    thought = {"type": "thinking", "thinking": lesson.logs, "signature": "x"}
    turn = {"role": "assistant", "content": [thought, {"type": "text", "text": "Yes."}]}
    asked = lesson.example["messages"]
    _, advice, paste = reported(lesson, lesson.example | {"messages": [*asked, turn, *asked]})
    assert advice.startswith("Thinking") and '"effort": "low"' in paste


def test_a_request_of_ones_own_gets_its_size_its_price_and_a_remedy_that_runs(lesson):
    request = budget.without_thinking(lesson.incident)
    tokens = ctxlab.count_tokens(request)
    size, advice, paste = reported(lesson, request)
    assert f"{tokens:,} tokens, which cost ${tokens * 2 / 1e6:.4f}" in size and "It fits" in size
    assert advice.startswith("Tool results")
    exec(paste, {"request": request, "client": ctxlab.connect("simulated")})
    assert request["context_management"]["edits"][0]["type"].startswith("clear_tool_uses")


@pytest.mark.parametrize(
    ("pages", "verdict"), [(45, "It fits"), (52, "would be cut off"), (60, "is refused")]
)
def test_a_request_of_ones_own_is_set_against_its_window(lesson, pages, verdict):
    request = lesson.about([lesson.page] * pages, model="claude-haiku-4-5", max_tokens=16_000)
    assert verdict in reported(lesson, request)[0]


def test_the_code_for_too_many_tools_or_too_short_a_request_runs_on_the_readers_own(lesson):
    client, tools = ctxlab.connect("simulated"), lesson.incident["tools"]
    names = {"request": lesson.example | {"tools": tools}, "client": client}
    before = client.messages.create(**names["request"]).usage.input_tokens
    exec(reported(lesson, names["request"])[-1], names)
    assert client.messages.create(**names["request"]).usage.input_tokens < before / 5
    names["request"] = lesson.example
    exec(reported(lesson, lesson.request)[-1], names)
    assert names["tokens"] == ctxlab.count_tokens(lesson.example)


def test_a_pdf_and_a_linked_image_are_marked_and_the_rest_is_broken_down(lesson):
    question = {"type": "text", "text": "What do these show?"}
    request = lesson.example | {"messages": [{"role": "user", "content": [PDF, LINKED, question]}]}
    without = request | {"messages": [{"role": "user", "content": [question]}]}
    size, pdf, image, _, paste = reported(lesson, request)
    names = {"source": "simulated", "ctxlab": ctxlab, "request": request}
    exec(paste, names)
    assert names["tokens"] == ctxlab.count_tokens(without) + 2 * 2_000
    assert (
        f"is {names['tokens']:,} tokens"
        in budget.report(lesson.budget(request, 2_000), request, 2_000)[0].text
    )
    assert f"at least {ctxlab.count_tokens(without):,} tokens" in size
    assert pdf.startswith("Not counted: messages.0.content.0") and "pdf" in pdf
    assert image.startswith("Not counted: messages.0.content.1") and "image" in image
    assert lesson.budget(request)["tools"] == lesson.budget(without)["tools"] > 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_request_loads(tmp_path, encoding):
    (tmp_path / "mine.json").write_text(json.dumps({"system": "Grüße"}, ensure_ascii=False), encoding)
    assert budget.load(tmp_path / "mine.json") == {"system": "Grüße"}


@pytest.mark.parametrize("text", ["", "{'model': 1}", "[" * 100_000], ids=["empty", "python", "deep"])
def test_a_file_that_is_not_json_is_named(tmp_path, text):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(ValueError, match=r"mine\.json is not JSON"):
        budget.load(tmp_path / "mine.json")


def test_the_figures_in_the_solutions():
    assert sum(figures_in(budget.prompt_size.working)) == budget.prompt_size.expected()
    assert figures_in(budget.longest_answer.working) == [model("claude-haiku-4-5").window, 195_000]
    square, *sides = figures_in(budget.smaller_screenshot.working)
    assert sides == [math.ceil(pixels / square) for pixels in (1920, 1080, 960, 540)]
    assert sides[0] * sides[1] - sides[2] * sides[3] == budget.smaller_screenshot.expected()
