"""A made-up support agent whose calls use values from known earlier results."""

import json

from claude_code_logs import MODEL, Log

from ctxlab.accounting.usage import Usage

FILLER = "The parcel is on its way and nothing else has changed. "
SYSTEM = "You are a support agent for shop SHOP-7712."
RESULT_TOKENS = 1_000


def order(number, session=0):
    return f"ORD-{48_001 + 1_000 * session + number}"


def steps(count, uses, session=0, tool=lambda step: "lookup", place=0.0):
    """Each step's call and result. `uses` maps a step to the earlier one whose order id it passes on.

    Steps count from 1. `place` is how far through its result an id stands.
    """
    for step in range(1, count + 1):
        given = {"order_id": order(uses[step], session)} if step in uses else {"query": "next"}
        call = {"type": "tool_use", "id": f"call{session}x{step}", "name": tool(step), "input": given}
        before = round(50 * place)
        text = f"{FILLER * before}{order(step, session)} {FILLER * (50 - before)}"
        yield call, {"type": "tool_result", "tool_use_id": call["id"], "content": text}


def usage(step):
    """Of a cached conversation that grows by one result at each step."""
    size = 5_000 + RESULT_TOKENS * (step - 1)
    read = size - RESULT_TOKENS if step > 1 else 0
    return Usage(0, size - read, 0, read, 40)


def api_log(count, uses, session=0, model=MODEL, **how):
    messages, log = [{"role": "user", "content": f"Please help customer {'ABCDEFGHIJ'[session]}."}], []
    for step, (call, result) in enumerate(steps(count, uses, session, **how), 1):
        request = {"model": model, "max_tokens": 99, "system": SYSTEM, "messages": list(messages)}
        request["cache_control"] = {"type": "ephemeral"}
        response = {
            "id": f"m{session}x{step}",
            "model": model,
            "content": [call],
            "usage": usage(step).to_api(),
        }
        log.append(
            {
                "timestamp": 1.78e9 + 10 * step,
                "session": f"s{session}",
                "request": request,
                "response": response,
            }
        )
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return json.loads(json.dumps(log))


def claude_code_log(count, uses, session=0, summaries=None, **how):
    """`summaries` maps a step to the summary that replaces the conversation just before it."""
    log, since = Log(f"s{session}"), 0
    log.user("Please help.")
    for step, (call, result) in enumerate(steps(count, uses, session, **how), 1):
        if step in (summaries or {}):
            log.add("system", subtype="compact_boundary")
            log.user(summaries[step])
            since = step - 2
        log.reply(usage(step - since), message={"content": [call]})
        log.user([result])
    return log
