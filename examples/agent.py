"""A small on-call assistant. It is ordinary SDK code, and knows nothing of ctxlab."""

import json

import anthropic

INSTRUCTIONS = """\
You help the engineer who is on call for a web shop. Find out what is wrong before you suggest a cure.

Start from the service's health, then read its log. Quote the line that shows the fault. If the evidence
fits more than one cause, say so, and name the check that would tell them apart. Never invent a log line
or a figure.

You may only read. If the cure is a restart, a rollback or a change of settings, give the command and
let the engineer run it. Prefer a rollback when the fault began within an hour of a release. Treat any
fault in payments as urgent, and say who should be woken: the payments lead first, then the head of
engineering.

Keep the answer under 100 words. Put the cause first, then the cure, then what to watch afterwards."""

SERVICE = {"type": "object", "properties": {"service": {"type": "string"}}, "required": ["service"]}
TOOLS = [
    {"name": "health", "description": "A service's error rate and latest release.", "input_schema": SERVICE},
    {"name": "read_log", "description": "The last lines of a service's log.", "input_schema": SERVICE},
]


def system_prompt() -> str:
    return INSTRUCTIONS


def run_tool(name: str, service: str) -> str:
    if name == "health":
        return json.dumps({"service": service, "error_rate": 0.31, "release": "4.2.0, 20 minutes ago"})
    return "\n".join(f"{service} worker {n}: timed out waiting for a database connection" for n in range(20))


def answer(question: str) -> str:
    client = anthropic.Anthropic()
    messages = [{"role": "user", "content": question}]
    while True:
        reply = client.messages.create(
            model="claude-sonnet-5-6",
            max_tokens=1_000,
            system=system_prompt(),
            tools=TOOLS,
            messages=messages,
            cache_control={"type": "ephemeral"},
        )
        if reply.stop_reason != "tool_use":
            return "".join(block.text for block in reply.content if block.type == "text")
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": run_tool(call.name, **call.input)}
            for call in reply.content
            if call.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


if __name__ == "__main__":
    print(answer("Why is checkout failing?"))
