"""`exporters.py EXPORTER TTL`: three calls, traced as a user would set it up, into EXPORTER.jsonl."""

import sys

import anthropic
from opentelemetry import trace
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

EXPORTER, TTL = sys.argv[1:]
MODEL, SYSTEM = "claude-sonnet-5-6", "Answer plainly."


def three_calls():
    client = anthropic.Anthropic()
    system = [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral", "ttl": TTL}}]
    question = [{"role": "user", "content": "Hello"}]
    request = {"model": MODEL, "max_tokens": 500, "system": system, "messages": question}
    client.messages.create(**request)
    list(client.messages.create(**request, stream=True))
    client.beta.messages.create(**request)


def sdk():
    three_calls()


def openinference():
    from openinference.instrumentation.anthropic import AnthropicInstrumentor

    AnthropicInstrumentor().instrument()
    three_calls()


def openllmetry():
    from opentelemetry.instrumentation.anthropic import AnthropicInstrumentor

    AnthropicInstrumentor().instrument()
    three_calls()


def pydantic_ai():
    from pydantic_ai import Agent

    Agent.instrument_all()
    settings = {"anthropic_cache_instructions": TTL, "max_tokens": 500}
    agent = Agent(f"anthropic:{MODEL}", instructions=SYSTEM, model_settings=settings)
    for _ in range(3):
        agent.run_sync("Hello")


provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(FileSpanExporter(f"{EXPORTER}.jsonl")))
trace.set_tracer_provider(provider)
globals()[EXPORTER]()
provider.shutdown()
