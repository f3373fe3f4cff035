"""Lesson 12's example log: a made-up support agent. A program writes it, and no model takes part.

The agent looks orders up, reads help articles, and later acts on orders that it has already seen. It keeps
its whole history, and does not use the cache.
"""

import json
import random
from collections.abc import Iterator

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.accounting.policies import ClearToolResults, Compact, Policy, check_counts
from ctxlab.accounting.tokens import text_tokens
from ctxlab.agent.loop import text_tool

MODEL = "claude-sonnet-5-6"  # Whose tokenizer and prices the log uses.
TASKS = 60  # Each takes two turns: a tool call, and a word to say that it is done.
SYSTEM = "You are the support agent of an online shop. A colleague passes you one request at a time."
TOOLS = [
    text_tool("get_order", "Look up an order.", str, order="Its number.").definition,
    text_tool("read_help", "Read a help article.", str, topic="Its subject.").definition,
    text_tool("refund", "Refund an order.", str, order="Its number.", payment="Its payment.").definition,
    text_tool("trace", "Trace a parcel.", str, order="Its number.", tracking="Its tracking code.").definition,
    text_tool("send_invoice", "Send an invoice.", str, order="Its number.", email="Where to.").definition,
]
DONE = "Done."
_FIRST_DAY = 1_796_115_600  # 1 December 2026.
_PREFIX_TOKENS, _FRAME_TOKENS = 800, 20  # The tools and the system prompt; what surrounds each block.
_FOLLOW_UPS = {
    "refund": ("Refund order {}.", "payment", "Refunded."),
    "trace": ("Trace the parcel of order {}.", "tracking", "In transit."),
    "send_invoice": ("Send the invoice for order {}.", "email", "Sent."),
}
_NAMES = "mara tomas ines yusuf greta pavel noor felix aiko bruno leila oscar"
_SURNAMES = "holt varga silva okafor lind novak haddad meyer sato costa reyes berg"
_TOPICS = "returns delivery warranty vouchers sizes payments customs repairs assembly recycling gifts pickup"
_ADVICE = (
    "Ask the customer what went wrong before you offer anything.",
    "A request about {} is handled on the day that it arrives, unless a manager has to approve it.",
    "Our terms for {} are the same on the website and in the shops.",
    "If the customer has already written to us, read the earlier messages first.",
    "Never promise a date that the warehouse has not confirmed.",
    "Business accounts have their own rules for {}, which their account manager can explain.",
    "Write down what you agreed, so that a colleague can take over.",
    "During the holidays, questions about {} may take a few days longer.",
    "When in doubt, apologise and offer to call back.",
)
TRIGGER = 3_000  # Tokens. The sessions are small, so that a small model can read them.
POLICIES = {
    "keep everything": Policy(),
    "clear": Policy(clear=ClearToolResults(TRIGGER, keep=3)),
    "clear, but keep orders": Policy(clear=ClearToolResults(TRIGGER, keep=3, exclude_tools=("get_order",))),
    "compact": Policy(compact=Compact(TRIGGER, summary_tokens=300)),
}


def support_log(conversations: int = 8, seed: int = 0) -> list[Json]:
    """One entry a request, with its `timestamp`, `request` and `response`, as an API log has."""
    check_counts(conversations=conversations)
    return [entry for number in range(seed, seed + conversations) for entry in _conversation(number)]


def _conversation(seed: int) -> Iterator[Json]:
    messages: list[Json] = []
    prompt, turn = _PREFIX_TOKENS, 0
    for asked, tool, given, result in _work(random.Random(f"support {seed}")):
        call = {"type": "tool_use", "id": f"toolu_{turn + 1:02}", "name": tool, "input": given}
        back = {"type": "tool_result", "tool_use_id": call["id"], "content": result}
        steps = (
            (asked, asked, call, json.dumps(given)),
            ([back], result, {"type": "text", "text": DONE}, DONE),
        )
        for content, text_in, reply, text_out in steps:
            messages, prompt, turn = (
                [*messages, {"role": "user", "content": content}],
                prompt + _tokens(text_in),
                turn + 1,
            )
            usage = {"input_tokens": prompt, "output_tokens": _tokens(text_out)}
            yield {
                "timestamp": _FIRST_DAY + seed * 86_400 + turn * 60,
                "session": f"shift-{seed + 1}",
                "source": "simulated",
                "request": {"model": MODEL, "system": SYSTEM, "tools": TOOLS, "messages": messages},
                "response": {"id": f"msg_{seed}_{turn}", "model": MODEL, "content": [reply], "usage": usage},
            }
            messages, prompt = (
                [*messages, {"role": "assistant", "content": [reply]}],
                prompt + usage["output_tokens"],
            )


def _tokens(text: str) -> int:
    return _FRAME_TOKENS + text_tokens(text, models.model(MODEL))


def _work(rng: random.Random) -> Iterator[tuple[str, str, Json, str]]:
    """Each task's request, tool, input and result. Look-ups thin out as follow-ups take over."""
    people = [f"{name}.{surname}" for name in _NAMES.split() for surname in _SURNAMES.split()]
    customers, numbers = rng.sample(people, TASKS), rng.sample(range(10_000, 100_000), TASKS)
    still_to_do: list[tuple[str, str, Json]] = []
    for task, customer, number in zip(range(1, TASKS + 1), customers, numbers, strict=True):
        if task > 5 and task % 3 == 0:
            topic = rng.choice(_TOPICS.split())
            article = " ".join(rng.sample(_ADVICE, 7)).replace("{}", topic)
            yield f"Check our rules for {topic}.", "read_help", {"topic": topic}, article
        elif task > 25 or (task > 5 and task % 4 == 0):
            tool, order, facts = still_to_do.pop(rng.randrange(len(still_to_do)))
            asked, field, result = _FOLLOW_UPS[tool]
            yield asked.format(order), tool, {"order": order, field: facts[field]}, result
        else:
            order = f"ORD-{number}"
            facts = {
                "order": order,
                "payment": f"pay_{rng.randrange(10**5, 10**6)}",
                "tracking": f"TRK{rng.randrange(10**5, 10**6)}",
                "email": f"{customer}@example.com",
            }
            still_to_do += [(tool, order, facts) for tool in _FOLLOW_UPS]
            yield f"Look up order {order}.", "get_order", {"order": order}, json.dumps(facts)
