"""A month of conversations played out one request at a time, with none of ctxlab's accounting."""

import random

# Dollars per million tokens from Anthropic's price list, and the shortest prefix that is cached.
PRICES = {
    "claude-sonnet-5-6": {"input": 2, "5m": 2.5, "1h": 4, "read": 0.1, "output": 10, "minimum": 512},
    "claude-haiku-4-5": {"input": 1, "5m": 1.25, "1h": 2, "read": 0.1, "output": 5, "minimum": 4_096},
}
LIFETIMES = {"uncached": 0, "5m": 300, "1h": 3_600}


def played_out(model, conversations_a_day, prefix_tokens, turns, seconds_per_turn, **sizes):
    """The bills for 30 days: uncached, with the 5m cache and with the 1h. Good to about 1%."""
    opening, reply = sizes.get("opening_tokens", 0), sizes.get("reply_tokens", 300)
    added, price = reply + sizes.get("new_input_tokens", 700), PRICES[model]
    draw, conversations = random.Random(0), 20_000
    starts = [draw.uniform(0, 86_400 * conversations / conversations_a_day) for _ in range(conversations)]
    requests = sorted((start + turn * seconds_per_turn, turn) for start in starts for turn in range(turns))
    bills = []
    for ttl, lifetime in LIFETIMES.items():
        total, prefix_expires = 0, -1
        for now, turn in requests:
            prompt, read = prefix_tokens + opening + turn * added, 0
            if turn and seconds_per_turn < lifetime and prompt - added >= price["minimum"]:
                read = prompt - added
            elif now < prefix_expires and prefix_tokens >= price["minimum"]:
                read = prefix_tokens
            prefix_expires = now + lifetime
            rate = price[ttl] if lifetime and prompt >= price["minimum"] else price["input"]
            total += read * price["read"] + (prompt - read) * rate + reply * price["output"]
        bills.append(total / 1e6 / conversations * 30 * conversations_a_day)
    return bills
