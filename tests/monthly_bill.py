"""A month of conversations played out one request at a time, with none of ctxlab's accounting."""

import random

# Dollars per million tokens from Anthropic's price list, and the shortest prefix that is cached.
PRICES = {
    "claude-sonnet-5-6": {"input": 2, "5m": 2.5, "1h": 4, "read": 0.1, "output": 10, "minimum": 512},
    "claude-haiku-4-5": {"input": 1, "5m": 1.25, "1h": 2, "read": 0.1, "output": 5, "minimum": 4_096},
}
SECONDS = {None: 0, "5m": 300, "1h": 3_600}
# The lifetime of a breakpoint on the prefix, and of one on the conversation.
PLACEMENTS = [(None, None), ("5m", None), ("1h", None), ("5m", "5m"), ("1h", "5m"), ("1h", "1h")]


def played_out(model, conversations_a_day, prefix_tokens, turns, seconds_per_turn, **sizes):
    """The bills for 30 days under each of the placements. Good to about 1%."""
    opening, reply = sizes.get("opening_tokens", 0), sizes.get("reply_tokens", 300)
    added, price = reply + sizes.get("new_input_tokens", 700), PRICES[model]
    draw, conversations = random.Random(0), 20_000
    starts = [draw.uniform(0, 86_400 * conversations / conversations_a_day) for _ in range(conversations)]
    requests = sorted((start + turn * seconds_per_turn, turn) for start in starts for turn in range(turns))
    bills = []
    for head, tail in PLACEMENTS:
        total, prefix_expires, head_counts = 0, -1, head and prefix_tokens >= price["minimum"]
        for now, turn in requests:
            prompt = prefix_tokens + opening + turn * added
            rest = price[tail] if tail and prompt >= price["minimum"] else price["input"]
            if turn and seconds_per_turn < SECONDS[tail] and prompt - added >= price["minimum"]:
                total += (prompt - added) * price["read"] + added * rest
            else:
                rate = rest if not head_counts else price["read"] if now < prefix_expires else price[head]
                total += prefix_tokens * rate + (prompt - prefix_tokens) * rest
            prefix_expires = now + SECONDS[head]
            total += reply * price["output"]
        bills.append(total / 1e6 / conversations * 30 * conversations_a_day)
    return bills
