"""`python_clients.py CLIENT SYSTEM...`: one tool loop for each system prompt, as a user would write it."""

import asyncio
import sys

MODEL, QUESTION, CACHE = "claude-sonnet-5-6", "What is the weather in Oslo?", {"type": "ephemeral"}


async def weather(city: str) -> str:
    """The weather in a city."""
    print(f"looked up {city}")
    return "Snow."


async def tool_runner(system):
    from anthropic import AsyncAnthropic, beta_async_tool

    runner = AsyncAnthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=500,
        system=[{"type": "text", "text": system, "cache_control": CACHE}],
        tools=[beta_async_tool(weather)],
        messages=[{"role": "user", "content": QUESTION}],
    )
    return (await runner.until_done()).content[0].text


async def langchain(system):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.messages import HumanMessage, SystemMessage
    from langchain_core.tools import tool

    look_up = tool(weather)
    model = ChatAnthropic(model=MODEL, max_tokens=500).bind_tools([look_up])
    messages = [
        SystemMessage([{"type": "text", "text": system, "cache_control": CACHE}]),
        HumanMessage(QUESTION),
    ]
    while (reply := await model.ainvoke(messages)).tool_calls:
        messages += [reply, *[await look_up.ainvoke(call) for call in reply.tool_calls]]
    return reply.text


async def pydantic_ai(system):
    from pydantic_ai import Agent

    settings = {"anthropic_cache_instructions": True, "max_tokens": 500}
    agent = Agent(f"anthropic:{MODEL}", instructions=system, tools=[weather], model_settings=settings)
    return (await agent.run(QUESTION)).output


async def main(client, *systems):
    for system in systems:
        print(await globals()[client](system))


asyncio.run(main(*sys.argv[1:]))
