"""Other people's OpenTelemetry exporters, unchanged, against the bill of a scripted server."""

import os

import pytest
from claude_code import ScriptedClaude, reply
from installs import CLIENTS, node_command, python_environment, run

from ctxlab.audit.exchange import UNKNOWN_LIFETIME
from ctxlab.audit.report import audit

pytestmark = pytest.mark.system
VERCEL = [
    "ai@6.0.347",
    "@ai-sdk/anthropic@3.0.146",
    "@opentelemetry/sdk-trace-base@2.12.2",
    "@opentelemetry/otlp-transformer@0.223.2",
    "@opentelemetry/api@1.9.1",
    "zod@4.6.7",
]


@pytest.fixture
def server():
    with ScriptedClaude() as running:
        # In the second call the uncached tokens outnumber the cached, so its input could be read two ways.
        running.replies = [reply("One."), reply("Two.", uncached=40_000, output=700), reply("Three.")]
        yield running


@pytest.fixture
def traced(server, pytestconfig, tmp_path):
    def report(exporter, ttl="1h", sdk_spans=False):
        if exporter == "vercel_ai":
            command = node_command(pytestconfig, "vercel_ai.mjs", *VERCEL)
        else:
            python = python_environment(pytestconfig, "requirements.txt") / "bin" / "python"
            command = [python, CLIENTS / "exporters.py", exporter]
        environment = {"HOME": str(tmp_path), "PATH": os.defpath, "ANTHROPIC_API_KEY": "dummy"}
        environment |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_OPEN_TELEMETRY": str(sdk_spans).lower()}
        run(*command, ttl, env=environment, cwd=tmp_path)
        path = tmp_path / f"{exporter}.jsonl"
        assert ("com.anthropic.sdk" in path.read_text()) == sdk_spans
        return audit(path)

    return report


@pytest.mark.parametrize(
    ("exporter", "sdk_spans"),
    [
        ("sdk", True),
        ("openinference", False),
        ("openinference", True),
        ("openllmetry", True),
        ("pydantic_ai", False),
        ("pydantic_ai", True),
        ("vercel_ai", False),
    ],
)
def test_an_exporter_gives_the_server_s_bill(traced, server, exporter, sdk_spans):
    report = traced(exporter, sdk_spans=sdk_spans)
    assert (report["total"]["requests"], report["lower_bound_because"]) == (3, [])
    assert report["total"]["usd"] == pytest.approx(server.usd)
    assert report["total"]["cache_write_1h"] == 22_000


def test_an_exporter_that_leaves_out_the_lifetime_of_a_write_gives_a_lower_bound(traced, server):
    report = traced("openllmetry", "5m")
    assert report["total"]["usd"] == pytest.approx(server.usd)
    assert report["lower_bound_because"] == [UNKNOWN_LIFETIME]


@pytest.mark.parametrize("exporter", ["sdk", "pydantic_ai"])
def test_a_compaction_is_on_the_bill(traced, server, exporter):
    server.replies, answer = [reply("Yes.", uncached=5_000, written=0, read=0)] * 3, server.answer

    def compacting(body, headers):
        response = answer(body, headers)
        if len(server.exchanges) == 3:
            usage = response["usage"]
            summary = usage | {"type": "compaction", "input_tokens": 180_000, "output_tokens": 3_500}
            usage["iterations"] = [summary, usage | {"type": "message"}]
        return response

    server.answer = compacting
    report = traced(exporter, sdk_spans=exporter == "sdk")
    assert report["total"]["usd"] == pytest.approx(server.usd + 0.36 + 0.035)
    assert report["lower_bound_because"] == []
