"""What the real Claude Code writes, against what the scripted server was sent and what it charged."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from claude_code import call, reply

from ctxlab.audit.exchange import blocks_in
from ctxlab.audit.read import exchanges_by_thread, read_bill
from ctxlab.audit.report import audit

pytestmark = pytest.mark.system


def as_blocks(messages):
    """To the API, a string and one block of text are the same."""
    return [message | {"content": blocks_in(message["content"])} for message in messages]


def test_the_requests_in_the_log_are_those_that_were_sent(claude):
    skill = claude.project / ".claude" / "skills" / "otters" / "SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\nname: otters\ndescription: Count the otters.\n---\nCount them.")
    (claude.project / "CLAUDE.md").write_text("Be kind to otters.")
    thinking = {"type": "thinking", "thinking": "Two at once.", "signature": "c2ln"}
    claude.server.replies = [
        reply(
            thinking,
            "Both.",
            call("Bash", command="echo café 🦦"),
            call("Bash", command="echo b", timeout=5e3),
        ),
        call("Agent", description="Look", prompt="Look.", subagent_type="Explore", run_in_background=False),
        call("Bash", command="echo inside"),
    ]
    claude.run()
    claude.run("--continue", prompt="Once more.")

    details = {
        e.id: e.detail for thread in exchanges_by_thread(read_bill(claude.logs), "blocks") for e in thread
    }
    assert len(details) == len(claude.server.exchanges) == 6
    for body, response in claude.server.exchanges:
        request = details[response["id"]].request
        assert request["system"] == body["system"][1:]  # The first block is for billing, and is not logged.
        assert (request["model"], request["tools"]) == (body["model"], body["tools"])
        assert as_blocks(request["messages"]) == as_blocks(body["messages"])
    loaded = {(kind, name): text for kind, name, text in details["msg_0001"].loaded}
    assert loaded["Skill", "otters"] == "- otters: Count the otters."
    assert loaded["instruction file", str(claude.project / "CLAUDE.md")] == "Be kind to otters."
    assert {"agent", "deferred tool"} < {kind for kind, _ in loaded}


class Collector(BaseHTTPRequestHandler):
    """Appends each export to logs.jsonl or traces.jsonl."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        while self.headers["transfer-encoding"] and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        with (self.server.folder / f"{self.path.split('/')[-1]}.jsonl").open("ab") as file:
            file.write(body + b"\n")
        self.send_response(200)
        self.send_header("content-length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def collector(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.folder = tmp_path
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_each_format_alone_and_all_together_give_the_server_s_bill(claude, collector, tmp_path):
    telemetry = {
        "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
        "CLAUDE_CODE_ENHANCED_TELEMETRY_BETA": "1",
        "OTEL_LOGS_EXPORTER": "otlp",
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_METRICS_EXPORTER": "none",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector}",
    }
    settings = {"autoCompactWindow": 100_000, "promptCacheTtl": "1h"}
    claude.server.replies = [
        call("Agent", description="Look", prompt="Look.", subagent_type="Explore", run_in_background=False),
        reply(call("Bash", command="echo inside"), output=10),
        reply("Found it.", output=700),
        reply(call("Bash", command="echo outside"), written=60_000, output=3_000),
        reply("<summary>The compaction's own call.</summary>", output=900),
        reply("The end.", read=0),
    ]
    streams = [tmp_path / f"{name}.jsonl" for name in ("first", "resumed", "forked")]
    for path, options in zip(streams, ([], ["--continue"], ["--continue", "--fork-session"]), strict=True):
        options += ["--output-format", "stream-json", "--verbose"]
        path.write_text(claude.run(*options, settings=settings, env=telemetry, ports=[collector]))
    assert len(claude.server.exchanges) == 8 and "compact_boundary" in streams[0].read_text()

    events, spans = tmp_path / "logs.jsonl", tmp_path / "traces.jsonl"
    everything = [claude.logs, *streams, events, spans]
    for logs in (claude.logs, streams, events, spans, [claude.logs, *streams], [events, spans], everything):
        report = audit(logs)
        assert report["total"]["usd"] == pytest.approx(claude.server.usd), logs
        assert (report["total"]["requests"], report["lower_bound_because"]) == (8, []), logs
        assert (report["subagents"]["requests"], len(report["by_session"])) == (2, 2), logs
    for path in streams[1:]:  # The run's own cost, although its `total_cost_usd` has the earlier runs too.
        result = json.loads(path.read_text().splitlines()[-1])
        [own] = result["model_usage_since_last_result"].values()
        assert audit(path)["total"]["usd"] == pytest.approx(own["costUSD"]) != result["total_cost_usd"]
