"""OpenTelemetry spans, made up from the names in each exporter's source. test_real_exporters runs some."""

import json

import pytest
from claude_code_logs import MODEL
from test_audit_formats import NANO, attributes

from ctxlab.audit.report import audit

# 30,000 uncached at $5, 20,000 read at $0.50, 4,000 written at $6.25, and 200 out at $25.
USD, AN_HOUR = 0.19, 4_000 * (10 - 6.25) / 1e6
RAW = {
    "input_tokens": 30_000,
    "cache_read_input_tokens": 20_000,
    "cache_creation_input_tokens": 4_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 4_000},
    "output_tokens": 200,
}
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": MODEL}


def under(prefix, names, counts=(54_000, 200, 20_000, 4_000)):
    return {prefix + name: count for name, count in zip(names.split(), counts, strict=False)}


def gen_ai(*counts, cache="cache_read.input_tokens cache_creation.input_tokens"):
    return CHAT | under("gen_ai.usage.", f"input_tokens output_tokens {cache}", counts or WITH_CACHE)


WITH_CACHE, WITHOUT_CACHE = (54_000, 200, 20_000, 4_000), (30_000, 200, 20_000, 4_000)
LLM = {"openinference.span.kind": "LLM", "llm.model_name": MODEL}
INFERENCE = "prompt completion prompt_details.cache_read prompt_details.cache_write total"
VERCEL = {"ai.operationId": "ai.generateText.doGenerate", "ai.model.id": MODEL}
VERCEL_6 = (
    "inputTokenDetails.cacheReadTokens inputTokenDetails.cacheWriteTokens inputTokenDetails.noCacheTokens"
)
LANGFUSE = {"input": 30_000, "output": 200, "input_cache_read": 20_000, "input_cache_creation": 4_000}
MLFLOW = under("", "input_tokens output_tokens cache_read_input_tokens cache_creation_input_tokens")


def span(fields, id="a", parent="", second=0, **more):
    ids = {"traceId": "t", "spanId": id, "parentSpanId": parent}
    return ids | {"startTimeUnixNano": str(NANO + second * 10**9), "attributes": attributes(fields), **more}


@pytest.fixture
def audited(tmp_path):
    def run(*spans, scope="", file="spans.json"):
        export = {"resourceSpans": [{"scopeSpans": [{"scope": {"name": scope}, "spans": spans}]}]}
        (tmp_path / file).write_text(json.dumps(export))
        return audit(tmp_path)

    return run


def bill(report):
    return report["total"]["requests"], report["total"]["usd"]


def reasons(report):
    return " ".join(report["lower_bound_because"])


@pytest.mark.parametrize(
    ("scope", "fields"),
    [
        ("strands.telemetry.tracer", gen_ai(cache="cache_read_input_tokens cache_write_input_tokens")),
        ("pydantic-ai", gen_ai(cache="details.cache_read_tokens details.cache_write_tokens")),
        ("openlit.instrumentation.anthropic", gen_ai(*WITHOUT_CACHE) | {"gen_ai.client.token.usage": 30_200}),
        ("openinference.instrumentation.anthropic", LLM | under("llm.token_count.", INFERENCE)),
        ("by its total", LLM | under("llm.token_count.", INFERENCE, (*WITHOUT_CACHE, 54_200))),
        ("ai", VERCEL | under("ai.usage.", f"inputTokens outputTokens {VERCEL_6}", (*WITH_CACHE, 30_000))),
        (
            "langsmith",
            gen_ai(54_000, 200)
            | {"gen_ai.usage.input_token_details": str({"cache_read": 20_000, "cache_creation": 4_000})},
        ),
        (
            "langfuse-sdk",
            {
                "langfuse.observation.model.name": MODEL,
                "langfuse.observation.usage_details": json.dumps(LANGFUSE),
            },
        ),
        ("mlflow", {"mlflow.llm.model": json.dumps(MODEL), "mlflow.chat.tokenUsage": json.dumps(MLFLOW)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_exporter_s_names_give_the_same_bill(audited, scope, fields):
    report = audited(span(fields), scope=scope)
    assert bill(report) == (1, USD)
    assert reasons(report) == "Cache writes of unknown lifetime are priced for five minutes."


@pytest.mark.parametrize(
    "fields",
    [
        gen_ai() | {"gen_ai.usage.raw": json.dumps(RAW)},
        LLM | {"llm.token_count.completion": 200, "output.value": json.dumps({"usage": RAW})},
        VERCEL
        | under("ai.usage.", "promptTokens completionTokens", (30_000, 200))
        | {"ai.response.providerMetadata": json.dumps({"anthropic": {"usage": RAW | {"output_tokens": 1}}})},
    ],
)
def test_the_api_s_own_usage_in_a_span_makes_the_bill_exact(audited, fields):
    report = audited(span(fields))
    assert (*bill(report), reasons(report)) == (1, pytest.approx(USD + AN_HOUR), "")


def test_claude_code_s_older_spans_have_bare_names(audited):
    names = "input_tokens output_tokens cache_read_tokens cache_creation_tokens"
    fields = {"model": MODEL} | under("", names, WITHOUT_CACHE)
    assert bill(audited(span(fields, name="claude_code.llm_request"))) == (1, USD)
    report = audited(span(fields, name="someone else's"))
    assert report["total"]["usd"] == 0 and "does not know: input_tokens" in reasons(report)


def test_an_input_count_that_can_be_read_two_ways_is_reported_unless_another_span_decides_it(audited):
    unclear = span(gen_ai(22_000, 0, 20_000))
    assert bill(report := audited(unclear)) == (1, 0.02) and "whether their input count" in reasons(report)
    for other, usd in [((5, 0, 20_000), 0.12), ((20_005, 0, 20_000), 0.02)]:
        report = audited(unclear, span(gen_ai(*other), "b"))
        assert (*bill(report), reasons(report)) == (2, pytest.approx(usd + 0.010025), "")


@pytest.mark.parametrize(("name", "usd"), [("acme.cached_tokens", 0.01), ("gen_ai.usage.image_tokens", 0.1)])
def test_a_count_that_is_not_understood_is_named_and_the_bill_stays_a_lower_bound(audited, name, usd):
    harmless = {"gen_ai.request.max_tokens": 500, "gen_ai.usage.reasoning.output_tokens": 9, "x.tokens": 0}
    assert reasons(audited(span(gen_ai(20_000, 0) | harmless))) == ""
    report = audited(span(gen_ai(20_000, 0) | {name: 20_000}))
    assert bill(report) == (1, usd) and f"does not know: {name}." in reasons(report)


def test_a_compaction_whose_cached_part_is_unknown_is_priced_as_reads(audited):
    fields = gen_ai(20_000, 0, 20_000) | {"anthropic.usage.compaction.input_tokens": 180_000}
    report = audited(span(fields), scope="com.anthropic.sdk.python")
    assert bill(report) == (1, 0.1) and "how much of a compaction was cached" in reasons(report)


def test_no_request_is_no_exact_bill_and_only_a_failed_call_may_lack_counts(audited):
    assert "No request was found" in reasons(audited(span({"http.method": "GET"})))
    good = span(gen_ai(1_000, 0))
    assert reasons(audited(good, span(CHAT, "b", status={"code": 2}))) == ""
    assert "no token counts" in reasons(audited(good, span(CHAT, "b")))
    assert (
        reasons(audited(span(CHAT, "outer"), span(gen_ai(1_000, 0), "a", "outer"), span(CHAT, "in", "a")))
        == ""
    )
    assert "is not a count" in audited(good, span(gen_ai("many", 0), "b"))["skipped"][0]["why"]


def test_an_agent_s_sum_counts_only_while_its_calls_are_missing(audited):
    total = span(gen_ai(3_000, 30) | {"gen_ai.operation.name": "invoke_agent"}, "agent")
    report = audited(total, span({}, "step", "agent"))
    assert (
        bill(report) == (1, 0.01575)
        and report["sums"]["usd"] == 0.01575
        and "only the sum" in reasons(report)
    )
    report = audited(
        span(gen_ai(1_000, 10), "a", "step"), span(gen_ai(2_000, 20), "b", "step"), file="more.json"
    )
    assert (*bill(report), reasons(report)) == (2, 0.01575, "")


@pytest.mark.parametrize("output", [10, 30])
def test_an_agent_s_sum_does_not_count_beside_calls_that_are_not_linked_to_it(audited, output):
    total = span(gen_ai(1_000, output) | {"gen_ai.operation.name": "invoke_agent"}, "agent")
    report = audited(total, span(gen_ai(1_000, 10)))
    assert (*bill(report), "are left out" in reasons(report)) == (1, 0.00525, output > 10)


def test_a_call_that_a_tool_makes_does_not_hide_the_call_above_it(audited):
    nested = span(gen_ai(1_000, 10), "a"), span({}, "tool", "a"), span(gen_ai(2_000, 20), "b", "tool")
    loop = span(gen_ai(1_000, 0), "c", "x"), span({}, "x", "y"), span({}, "y", "x")
    assert bill(audited(*nested, *loop)) == (3, 0.02075)


def test_real_openinference_exports_of_other_models_are_counted_and_unpriced(shared):
    for name, counts in {"rag_earnings": (1, 629, 19), "smol_deep_research": (6, 17_952, 7_122)}.items():
        total = audit(shared / "exports" / "openinference" / f"{name}_agent.json")["total"]
        assert (total["requests"], total["input"] + total["cache_read"], total["output"]) == counts
        assert total["usd"] is None and total["usd_is_lower_bound"]


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"llm.model": MODEL, "llm.usage.prompt_tokens": 90_000}, "llm.usage.prompt_tokens"),
        ({"model_name": MODEL, "tokens.in": 90_000}, "tokens.in"),
        ({"gen_ai.request.model": MODEL, "llm.usage.total_tokens": 90_000}, "no token counts"),
        ({"gen_ai.request.model": MODEL}, "no token counts"),
        (CHAT | {"gen_ai.usage.input_tokens": 900}, "only part"),
        (CHAT | {"gen_ai.usage.output_tokens": 900}, "only part"),
        (gen_ai(9, 90) | {"gen_ai.usage.total_tokens": 90_099}, "only part"),
    ],
)
def test_a_call_that_cannot_be_priced_whole_is_not_passed_over_among_good_ones(audited, fields, why):
    report = audited(span(gen_ai(1_000, 10)), span(fields, "b"))
    assert report["total"]["requests"] == 2 and why in reasons(report)


def test_a_tool_s_span_with_a_token_count_is_no_model_call(audited):
    report = audited(span(gen_ai(1_000, 10)), span({"result_tokens": 500, "car.model": "Fiesta"}, "b"))
    assert (report["total"]["requests"], reasons(report)) == (1, "")
