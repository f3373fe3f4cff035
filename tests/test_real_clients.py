"""Other people's clients, unchanged, finish a rehearsed tool loop through the server."""

import os

import pytest
from installs import CLIENTS, node_command, python_environment, run

from ctxlab.testing import Meter

pytestmark = pytest.mark.system
TYPESCRIPT_SDK = "@anthropic-ai/sdk@1.25.0"
SYSTEM = "Report the weather plainly, and never guess. " * 100
REPLIES = [[{"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}], "It is snowing."]
NO_TELEMETRY = {
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "ANTHROPIC_OPEN_TELEMETRY": "false",
}


def python_command(config, client):
    folder = python_environment(config, "requirements.txt")
    return [folder / "bin" / "python", CLIENTS / "python_clients.py", client]


@pytest.mark.parametrize("client", ["tool_runner", "langchain", "pydantic_ai", "typescript"])
def test_a_client_finishes_its_loops_and_a_timestamp_turns_the_check_red(client, pytestconfig, tmp_path):
    if client == "typescript":
        command = node_command(pytestconfig, "typescript_sdk.mjs", TYPESCRIPT_SDK)
    else:
        command = python_command(pytestconfig, client)
    with Meter(replies=REPLIES) as meter:
        environment = meter.server.environment({"HOME": str(tmp_path), "PATH": os.defpath}) | NO_TELEMETRY
        stamped = [f"The time is 09:0{minute}. {SYSTEM}" for minute in (1, 2)]
        said = run(*command, SYSTEM, SYSTEM, *stamped, env=environment, cwd=tmp_path)
    assert said.splitlines() == ["looked up Oslo", "It is snowing."] * 4
    assert len(meter.answered) == 8 and b"Snow." in meter.answered[-1].request

    # One process ran both versions of the agent, since these libraries are slow to import.
    everything = list(meter.answered)
    meter.answered[:] = everything[:4]
    meter.check(min_hit_rate=0.6)
    meter.answered[:] = everything[4:]
    with pytest.raises(AssertionError, match=r"Request 3 missed the cache. The first change is to system\.0"):
        meter.check(min_hit_rate=0.6)
