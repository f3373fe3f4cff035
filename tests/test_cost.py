"""Prices, with the values that other tools have got wrong."""

import subprocess
import sys

import numpy as np
import pytest
from anthropic.types import Message
from loopback import message

import ctxlab
from ctxlab.accounting import models
from ctxlab.accounting.usage import Usage, price, priced_passes, rates
from ctxlab.paths import data_folder

MILLION = 1_000_000


def dollars(model="claude-opus-5", **usage):
    return ctxlab.cost({"model": model, "usage": {"input_tokens": 0, "output_tokens": 0} | usage})


def written(five_minutes, one_hour):
    split = {"ephemeral_5m_input_tokens": five_minutes, "ephemeral_1h_input_tokens": one_hour}
    return {"cache_creation_input_tokens": five_minutes + one_hour, "cache_creation": split}


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"input_tokens": MILLION}, 5),
        ({"output_tokens": MILLION, "output_tokens_details": {"thinking_tokens": 900}}, 25),
        ({"cache_read_input_tokens": MILLION}, 0.5),
        ({"cache_creation_input_tokens": MILLION, "cache_read_input_tokens": None}, 6.25),
        (written(600_000, 400_000), 7.75),
        (written(0, 400_000) | {"cache_creation_input_tokens": MILLION}, 7.75),
        ({"input_tokens": MILLION, "service_tier": "batch"}, 2.5),
        ({"input_tokens": MILLION, "speed": "fast", "inference_geo": "us"}, 11),
        ({"input_tokens": MILLION, "speed": "standard", "inference_geo": "not_available"}, 5),
        ({"server_tool_use": {"web_search_requests": 3}, "service_tier": "batch"}, 0.03),
        ({"model": "claude-fable-5", **written(0, 37_175)}, 0.7435),
        ({"model": "claude-fable-5-2", "cache_read_input_tokens": MILLION}, 0.2),
        ({"model": "claude-haiku-5-5", "input_tokens": 100_000, "output_tokens": 1_000}, 0.0105),
        ({"model": "claude-haiku-5-5", "input_tokens": 1, "cache_read_input_tokens": 100_000}, 0.0050005),
        ({"model": "claude-sonnet-4-5-20250929", "input_tokens": 300_000, "output_tokens": MILLION}, 24.3),
        ({"model": "claude-3-5-haiku-latest", "input_tokens": MILLION}, 0.8),
        ({"model": "claude-opus-4-20250514", "input_tokens": MILLION}, 15),
        ({"model": "claude-mythos-5-1", "cache_read_input_tokens": MILLION}, 0.25),
    ],
)
def test_each_class_and_option_has_its_price(usage, expected):
    assert dollars(**usage) == pytest.approx(expected)


def test_iterations_replace_the_top_level():
    answer = {"input_tokens": 23_000, "output_tokens": 1_000}
    passes = [
        {"type": "compaction", "input_tokens": 180_000, "output_tokens": 3_500},
        {"type": "message", **answer},
    ]
    assert dollars(**answer, iterations=passes) == pytest.approx(1.1275)


def test_an_advisor_is_billed_at_its_own_rates():
    advice = {
        "type": "advisor_message",
        "model": "claude-fable-5",
        "input_tokens": MILLION,
        "output_tokens": 0,
    }
    assert dollars("claude-haiku-4-5", iterations=[advice]) == pytest.approx(10)


@pytest.mark.parametrize(
    ("model", "expected"), [("claude-opus-4-6", 4.5), ("claude-opus-4-7", 4.5), ("claude-opus-4-8", 1.5)]
)
def test_fast_mode_has_each_models_own_price(model, expected):
    assert dollars(model, input_tokens=100_000, output_tokens=10_000, speed="fast") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("category", "output", "alone"),
    [("cyber", 0, 0), (None, 0, 0), ("bio", 0, 0.2), ("reasoning_extraction", 0, 0.2), ("cyber", 100, 0.205)],
)
def test_a_refusal_before_any_output_is_free_in_most_categories(category, output, alone):
    declined, why = {"input_tokens": 20_000, "output_tokens": output}, {"category": category}
    refusal = {"model": "claude-fable-5", "stop_reason": "refusal", "stop_details": why, "usage": declined}
    assert ctxlab.cost(refusal) == pytest.approx(alone)

    answer = {"input_tokens": 20_000, "output_tokens": 1_000}
    iterations = [
        {"type": "message", "model": "claude-fable-5", **declined},
        {"type": "fallback_message", "model": "claude-opus-4-8", **answer},
    ]
    handed_over = {
        "model": "claude-opus-4-8",
        "content": [{"type": "fallback", "from": {"model": "claude-fable-5"}, "trigger": why}],
        "usage": answer | {"iterations": iterations},
    }
    assert [each.usd for each in priced_passes(handed_over)] == pytest.approx([alone, 0.125])
    assert ctxlab.cost(handed_over) == pytest.approx(alone + 0.125)


def test_rates_follow_the_length_of_the_prompt():
    assert rates("claude-haiku-5-5", 100_000) == pytest.approx((0.1, 0.125, 0.2, 0.01, 0.5))
    assert rates("claude-haiku-5-5", 100_001) == pytest.approx((0.5, 0.625, 1, 0.05, 2.5))


@pytest.mark.parametrize(
    ("name", "known_as"),
    [
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "claude-sonnet-4-5"),
        ("global.anthropic.claude-opus-4-6-v1[1m]", "claude-opus-4-6"),
        ("anthropic.claude-3-5-sonnet-20241022-v2:0:200k", "claude-3-5-sonnet"),
        ("arn:aws:bedrock:eu-west-1:1:inference-profile/eu.anthropic.claude-opus-4-7", "claude-opus-4-7"),
        ("bedrock/converse/us-gov.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5"),
        ("claude-opus-4-7@default", "claude-opus-4-7"),
        ("vertex_ai/claude-3-5-sonnet-v2@20241022", "claude-3-5-sonnet"),
        ("projects/p/locations/global/publishers/anthropic/models/claude-opus-5", "claude-opus-5"),
        ("openrouter/anthropic/claude-sonnet-5.6", "claude-sonnet-5-6"),
        ("anthropic/claude-4.5-sonnet-20250929", "claude-sonnet-4-5"),
        ("anthropic/claude-3.7-sonnet:thinking", "claude-3-7-sonnet"),
        ("anthropic:claude-fable-5-2", "claude-fable-5-2"),
        ("databricks-claude-opus-4-1", "claude-opus-4-1"),
        ("claude-4-opus-20250514", "claude-opus-4"),
        ("claude-2.1", "claude-2"),
        ("Claude-Sonnet-4-6[1M]", "claude-sonnet-4-6"),
    ],
)
def test_clouds_and_gateways_name_the_same_models(name, known_as):
    assert dollars(name, input_tokens=1_000) == dollars(known_as, input_tokens=1_000)
    request = {"messages": [{"role": "user", "content": "Hello"}]}
    assert ctxlab.count_tokens(request | {"model": name}) == ctxlab.count_tokens(
        request | {"model": known_as}
    )
    assert models.model(name).id == known_as


def test_a_price_stated_for_a_cloud_id_holds_for_that_id_alone():
    ctxlab.add_model("us.anthropic.claude-opus-5", input=5.5)
    assert dollars("us.anthropic.claude-opus-5", input_tokens=MILLION, output_tokens=MILLION) == 30.5
    assert dollars("eu.anthropic.claude-opus-5", input_tokens=MILLION) == 5


def test_a_beta_can_widen_the_window():
    names = ("claude-sonnet-4-5", "claude-haiku-4-5", "claude-opus-4-1", "claude-opus-5")
    assert [models.model(name).largest_window for name in names] == [MILLION, 200_000, 200_000, MILLION]


def test_a_message_costs_the_same_as_its_dict():
    assert ctxlab.cost(Message.model_validate(message())) == ctxlab.cost(message()) == pytest.approx(0.00007)


@pytest.mark.parametrize(
    "name",
    [
        "gpt-9",
        "claude-opus-9",
        "claude-opus-5-7",
        "claude-opus-4-9-20270101",
        "anthropic/claude-opus-4.6-fast",
        "hub/qwen-claude-opus-5",
        "arn:aws:bedrock:eu-west-1:1:application-inference-profile/x1",
    ],
)
def test_an_unknown_model_is_an_error_even_with_no_tokens(name):
    with pytest.raises(models.UnknownModel, match="add_model"):
        dollars(name)


@pytest.mark.parametrize(
    "response", [{}, {"model": "claude-opus-5"}, {"model": "claude-opus-5", "usage": {}}]
)
def test_a_response_with_no_counts_is_not_free(response):
    with pytest.raises(ValueError, match="usage"):
        ctxlab.cost(response)


def test_prices_agree_with_an_independent_table():
    genai_prices = pytest.importorskip("genai_prices")
    ours = Usage(input=1_000, cache_write_5m=2_000, cache_read=40_000, output=700)
    theirs = genai_prices.Usage(
        input_tokens=43_000, cache_write_tokens=2_000, cache_read_tokens=40_000, output_tokens=700
    )
    spelt = {"claude-3-5-haiku": "-latest", "claude-3-7-sonnet": "-latest", "claude-3-opus": "-latest"}
    spelt |= {"claude-opus-4": "-0", "claude-sonnet-4": "-0"}
    claude = [model for model in models.models() if model.is_claude and model.id != "claude-2"]
    assert len(claude) > 20
    for model in claude:
        expected = genai_prices.calc_price(
            theirs, model.id + spelt.get(model.id, ""), provider_id="anthropic"
        )
        assert price(ours, model) == pytest.approx(float(expected.total_price)), model.id


def test_a_model_can_be_added_in_code_or_in_a_file():
    text = '\ufeff[models."mini-2.7"]\r\ninput = 0.05\r\noutput = 0.15\r\n'
    text += '[models.next]\r\nlike = "claude-opus-5-6"\r\n'
    (data_folder() / "models.toml").write_text(text, encoding="utf-8", newline="")
    ctxlab.add_model("claude-opus-5", input=1)
    assert dollars("mini-2.7", input_tokens=2_600_000, output_tokens=20_000) == pytest.approx(0.133)
    assert dollars("next", cache_read_input_tokens=MILLION) == pytest.approx(0.2)
    assert dollars(cache_read_input_tokens=MILLION, output_tokens=MILLION) == pytest.approx(25.1)


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"input": 1}, "output"),
        ({"input": -1, "output": 1}, "zero or more"),
        ({"input": float("nan"), "output": 1}, "zero or more"),
        ({"input": "1", "output": 1}, "float"),
        ({"input": 1, "output": 1, "windw": 9}, "windw"),
        ({"like": "nothing"}, "nothing"),
    ],
)
def test_bad_facts_are_named(facts, cause):
    with pytest.raises(ValueError, match=cause):
        ctxlab.add_model("mine", **facts)


def test_a_version_1_file_still_opens():
    text = 'version = 1\nas_of = 2026-12-31\n[models.claude-opus-5-7]\nlike = "claude-4-opus"\n'
    (data_folder() / "models.toml").write_text(text + 'fast = true\ninput = 3\naliases = ["next"]\n')
    assert dollars("next", input_tokens=MILLION, speed="fast") == 6


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[models.mine\n", "Expected"),
        ("version = 2", "newer ctxlab"),
        ("a = " + "[" * 100_000, "nested too deeply"),
        ("a = " + "{a = " * 100_000, "nested too deeply"),
        ("a." * 100_000 + "a = 1", "nested too deeply"),
        ("#" * (models.MAX_FILE_BYTES + 1), "larger than"),
    ],
    ids=range(6),
)
def test_a_broken_models_file_is_named(text, cause):
    (data_folder() / "models.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"models\.toml.*{cause}"):
        dollars()


def test_pricing_loads_no_heavy_library():
    code = "import sys, ctxlab, ctxlab.cli; ctxlab.cost; "
    code += "print({'anthropic', 'pandas', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_counts_from_a_table_are_priced_and_a_misshapen_usage_is_named():
    assert dollars(input_tokens=np.int64(MILLION), output_tokens=0.5 * MILLION) == pytest.approx(5 + 12.5)
    assert dollars(input_tokens=MILLION, service_tier=np.nan, server_tool_use=[], cache_creation=0) == 5
    with pytest.raises(ValueError, match=r"`usage` is not as the API writes it.*cache_creation"):
        dollars(cache_creation=1_000)
