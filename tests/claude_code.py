"""The real Claude Code, with no account, against a scripted server that keeps its own bill.

Its prompts and tool descriptions are Anthropic's text, so nothing that it sends or logs is ever committed.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from installs import python_environment
from loopback import Server, message
from offline import run_offline

MODEL = "claude-sonnet-5-6"
# Dollars per million tokens: input, output, 5m write, 1h write, read. Typed from Anthropic's price list, so
# that the bill owes nothing to ctxlab. Haiku 5.5's are for prompts of up to 100,000 tokens.
PRICES = {
    "claude-fable-5-2": (8, 40, 10, 16, 0.20),
    "claude-opus-5-6": (4, 20, 5, 8, 0.20),
    "claude-opus-5-5": (4, 20, 5, 8, 0.20),
    "claude-sonnet-5-6": (2, 10, 2.50, 4, 0.10),
    "claude-sonnet-5-5": (2, 10, 2.50, 4, 0.10),
    "claude-haiku-5-5": (0.10, 0.50, 0.125, 0.20, 0.01),
    "claude-haiku-4-5": (1, 5, 1.25, 2, 0.10),
}


def call(tool, **arguments):
    return {"type": "tool_use", "name": tool, "input": arguments}


def reply(*blocks, uncached=3, output=50, written=None, read=None):
    """A reply and its usage. By default it reads all that was cached before, and writes 1,000 tokens more."""
    content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    return {"content": content, "uncached": uncached, "output": output, "written": written, "read": read}


class ScriptedClaude(Server):
    """Gives `replies` in order, then "Done.". Each is a text, a `call` or a `reply`.

    To answer by what was asked, as for a subagent or a compaction, set `choose(body)`. When it returns None,
    the next of `replies` is given. `exchanges` collects (request, response), and `usd` is the bill.
    """

    def __init__(self):
        super().__init__()
        self.replies, self.exchanges, self.usd = [], [], 0.0
        self.choose = lambda body: None
        self.answer = self._answer
        self._cached = 0

    @property
    def bodies(self):
        return [body for body, _ in self.exchanges]

    def tool_results(self):
        """The text of each tool result in the last request: what the model got to see."""
        blocks = [block for turn in self.bodies[-1]["messages"] for block in _blocks(turn["content"])]
        results = [_blocks(block["content"]) for block in blocks if block["type"] == "tool_result"]
        return ["".join(block.get("text", "") for block in result) for result in results]

    def _answer(self, body, headers):
        chosen = self.choose(body) or (self.replies.pop(0) if self.replies else "Done.")
        turn = chosen if isinstance(chosen, dict) and "content" in chosen else reply(chosen)
        number = len(self.exchanges) + 1
        content = [
            {"id": f"toolu_{number:04}_{index}"} | block if block["type"] == "tool_use" else block
            for index, block in enumerate(turn["content"])
        ]
        read = self._cached if turn["read"] is None else turn["read"]
        written = (1_000 if read else 20_000) if turn["written"] is None else turn["written"]
        self._cached = read + written
        for_an_hour = written * ('"ttl": "1h"' in json.dumps(body.get("system")))
        counts = (turn["uncached"], turn["output"], written - for_an_hour, for_an_hour, read)
        prices = PRICES[body["model"].removesuffix("-20251001")]
        self.usd += sum(count * price for count, price in zip(counts, prices, strict=True)) / 1e6
        response = message(
            model=body["model"],
            content=content,
            stop_reason="tool_use" if content[-1]["type"] == "tool_use" else "end_turn",
            input_tokens=turn["uncached"],
            output_tokens=turn["output"],
            cache_read_input_tokens=read,
            cache_creation_input_tokens=written,
            cache_creation={"ephemeral_5m_input_tokens": counts[2], "ephemeral_1h_input_tokens": counts[3]},
        ) | {"id": f"msg_{number:04}"}
        self.headers["request-id"] = f"req_{number:04}"
        self.exchanges.append((body, response))
        return response


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ClaudeCode:
    """One user's installation: a `home`, a `project` to work in, and the `server` that it talks to."""

    def __init__(self, program, folder, server):
        self.program, self.server = program, server
        self.home, self.project, self.temporary = folder / "home", folder / "project", folder / "tmp"
        for made in (self.home / ".claude", self.project, self.temporary):
            made.mkdir(parents=True)

    def run(self, *options, prompt="Do the task.", model=MODEL, settings=None, env=None, ports=()):
        """What `claude -p` prints. `env` may name another loopback server; `ports` are any more it needs."""
        (self.home / ".claude" / "settings.json").write_text(json.dumps(settings or {}))
        environment = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), "/usr/bin", "/bin"]),
            "HOME": str(self.home),
            "TMPDIR": str(self.temporary),
            "ANTHROPIC_BASE_URL": self.server.url,
            "ANTHROPIC_API_KEY": "dummy",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        } | (env or {})
        address = urlsplit(environment["ANTHROPIC_BASE_URL"])
        assert address.hostname == "127.0.0.1"
        command = [self.program, "-p", prompt, "--permission-mode", "default"]
        command += [*(["--model", model] if model else []), *options]
        result = run_offline(
            command,
            {address.port, *ports},
            env=environment,
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stdout[-3_000:] + result.stderr[-3_000:]
        return result.stdout

    @property
    def logs(self):
        """The folder of its session logs."""
        return self.home / ".claude" / "projects"


@pytest.fixture
def claude(pytestconfig, tmp_path):
    environment = python_environment(pytestconfig, "claude-code.txt")
    (program,) = environment.glob("lib/*/site-packages/claude_agent_sdk/_bundled/claude")
    with ScriptedClaude() as server:
        yield ClaudeCode(program, tmp_path, server)
