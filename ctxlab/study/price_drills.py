"""Drills on the bill and the cache. Each draws fresh numbers and asks the accounting code for the answer."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, count
from random import Random

from msgspec import structs

from ctxlab.accounting.cache import LOOKBACK, SECONDS, Cache
from ctxlab.accounting.models import Model, model
from ctxlab.accounting.prompt import TTL, Block, Prompt
from ctxlab.accounting.usage import Usage, cost, multiplier, price
from ctxlab.study.questions import Worked

OLDER_MODELS = ("claude-opus-5", "claude-sonnet-5", "claude-haiku-4-5")
MODELS = (*OLDER_MODELS, "claude-opus-5-6", "claude-sonnet-5-6")
TTLS: dict[TTL, str] = {"5m": "five-minute", "1h": "one-hour"}


def thousands(rng: Random, low: int, high: int) -> int:
    return 1_000 * rng.randint(low, high)


def _priced(rng: Random, names: Sequence[str] = MODELS) -> tuple[Model, str]:
    facts = model(rng.choice(names))
    return facts, f"Per million tokens, `{facts.id}` costs ${facts.input:g} in and ${facts.output:g} out."


def _prefix(tokens: int, ttl: TTL = "5m") -> Prompt:
    return Prompt([Block("system", "prefix", tokens, ttl)])


def cached_bill(rng: Random) -> Worked:
    facts, prices = _priced(rng)
    ttl = rng.choice(list(TTLS))
    fresh, wrote, read, out = (thousands(rng, 1, most) for most in (3, 20, 150, 4))
    usage = Usage(fresh, wrote * (ttl == "5m"), wrote * (ttl == "1h"), read, out)
    return Worked(
        f"{prices} Cache reads cost ${facts.cache_read:.2f}. A request reports {fresh:,} `input_tokens`, "
        f"{wrote:,} tokens written to the {TTLS[ttl]} cache, {read:,} read and {out:,} of output. "
        "What do 100 such requests cost?",
        100 * price(usage, facts),
        "dollars",
        "The four counts do not overlap. A write costs 1.25 times the input price, or 2 times for an hour.",
        f"100 × ({fresh:,} × {facts.input:g} + {wrote:,} × {facts.input:g} × {2 if ttl == '1h' else 1.25}"
        f" + {read:,} × {facts.cache_read:g} + {out:,} × {facts.output:g}) / 1,000,000",
    )


def batch_bill(rng: Random) -> Worked:
    facts, prices = _priced(rng)
    requests, fresh, out = thousands(rng, 2, 50), thousands(rng, 2, 30), 100 * rng.randint(1, 9)
    return Worked(
        f"{prices} What does a batch of {requests:,} uncached requests cost, each with {fresh:,} tokens in "
        f"and {out} out?",
        requests * price(Usage(fresh, output=out), facts) * multiplier(facts, batch=True),
        "dollars",
        "A batch halves the price of input and output alike.",
        f"0.5 × {requests:,} × ({fresh:,} × {facts.input:g} + {out} × {facts.output:g}) / 1,000,000",
    )


def compaction_bill(rng: Random) -> Worked:
    facts, prices = _priced(rng, [name for name in MODELS if model(name).compaction])
    before, summary, after, out = (thousands(rng, *span) for span in ((60, 190), (2, 6), (10, 30), (1, 3)))
    reply = Usage(after, output=out).to_api()
    usage = reply | {"iterations": [Usage(before, output=summary).to_api(), reply]}
    return Worked(
        f"{prices} A response's top-level usage is {after:,} in and {out:,} out. Its `iterations` are a "
        f"compaction ({before:,} in, {summary:,} out) and a message ({after:,} in, {out:,} out). "
        "What do 100 such responses cost?",
        100 * cost({"model": facts.id, "usage": usage}),
        "dollars",
        "Bill the iterations instead of the top level, which leaves the compaction out.",
        f"100 × (({before:,} + {after:,}) × {facts.input:g} + ({summary:,} + {out:,}) × {facts.output:g})"
        " / 1,000,000",
    )


def prompt_size(rng: Random) -> Worked:
    fresh, wrote, read, out = (
        rng.randint(3, 90),
        thousands(rng, 1, 9),
        thousands(rng, 20, 180),
        rng.randint(200, 900),
    )
    return Worked(
        f"A response reports {fresh} `input_tokens`, {wrote:,} `cache_creation_input_tokens`, {read:,} "
        f"`cache_read_input_tokens` and {out} `output_tokens`. How many tokens long was the prompt?",
        Usage(fresh, wrote, 0, read, out).prompt,
        "tokens",
        "`input_tokens` is only the uncached remainder, and output is no part of the prompt.",
        f"{fresh} + {wrote:,} + {read:,}",
    )


def caching_break_even(rng: Random) -> Worked:
    # No pair of these ties exactly, which would leave the answer to rounding.
    write, read = rng.choice((1.35, 2.15, 2.55, 3.15, 4.25)), rng.choice((0.1, 0.2, 0.4, 0.5))
    facts = replace(model(MODELS[0]), input=1, cache_write_5m=write, cache_read=read)
    cache, prefix = Cache(), _prefix(10_000)
    spent = accumulate(price(cache.serve(facts, prefix, now), facts) for now in count())
    return Worked(
        f"Suppose that a provider charges {write} times the input price for a cache write and {read} times "
        "for a read. What is the smallest number of requests sharing a prefix for which caching is cheaper?",
        next(n for n, usd in enumerate(spent, 1) if usd < n * price(Usage(prefix.tokens), facts)),
        "requests",
        "Caching pays once write + (n − 1) × read is below n. On Claude, n is 2, or 3 for an hour.",
        f"ceil(({write} − {read}) / (1 − {read}))",
    )


def cache_lifetime_bill(rng: Random) -> Worked:
    facts, prices = _priced(rng)
    ttl, gap = rng.choice(list(TTLS)), rng.choice((2, 4, 8, 20, 45, 90))
    requests, tokens, cache = 10 * rng.randint(5, 20), 10 * thousands(rng, 10, 18), Cache()
    write = f"{facts.input:g} × {2 if ttl == '1h' else 1.25}"
    warm = 60 * gap < SECONDS[ttl]
    return Worked(
        f"{prices} Cache reads cost ${facts.cache_read:.2f}. A {tokens:,}-token prefix with a {TTLS[ttl]} "
        f"breakpoint is sent {requests} times, {gap} minutes apart, starting cold. What does it cost in all?",
        sum(price(cache.serve(facts, _prefix(tokens, ttl), 60 * gap * n), facts) for n in range(requests)),
        "dollars",
        "Each read renews the entry, so it is written once."
        if warm
        else "It expires each time: all are writes.",
        f"{tokens:,} × ({write} + {requests - 1} × {facts.cache_read if warm else write}) / 1,000,000",
    )


def hit_or_miss_by_time(rng: Random) -> Worked:
    ttl, cache = rng.choice(list(TTLS)), Cache()
    gaps = rng.choices((1, 3, 4, 6, 9) if ttl == "5m" else (10, 35, 50, 70, 90), k=6)
    minutes = [0, *accumulate(gaps)]
    return Worked(
        f"Requests with the same long prefix and a {TTLS[ttl]} breakpoint start at minutes "
        f"{', '.join(map(str, minutes))}. The cache is cold at first. How many of them read from it?",
        sum(cache.serve(model(MODELS[0]), _prefix(10_000, ttl), 60 * at).cache_read > 0 for at in minutes),
        "requests",
        "Every read or write restarts the lifetime, so count the gaps that are shorter than it. "
        f"They are {', '.join(map(str, gaps))} minutes.",
        " + ".join(str(int(60 * gap < SECONDS[ttl])) for gap in gaps),
    )


def _second_read(facts: Model, first: list[Block], second: list[Block]) -> int:
    cache = Cache()
    cache.serve(facts, Prompt(first), now=0)
    return cache.serve(facts, Prompt(second), now=60).cache_read


def hit_or_miss_by_length(rng: Random) -> Worked:
    facts, tokens = model(rng.choice(OLDER_MODELS)), 100 * rng.choice((*range(3, 11), *range(15, 60, 5)))
    blocks = _prefix(tokens).blocks
    return Worked(
        f"Two requests to `{facts.id}`, a minute apart, share {tokens:,} tokens up to a cache breakpoint. "
        "How many tokens does the second read from the cache?",
        _second_read(facts, blocks, blocks),
        "tokens",
        f"This model caches a prefix of {facts.min_cacheable:,} tokens or more, and ignores a shorter one.",
        f"{tokens:,} × {int(tokens >= facts.min_cacheable)}",
    )


def hit_or_miss_by_change(rng: Random) -> Worked:
    names = ["the tools", "the system prompt", "a document in the first message", "the rest of the history"]
    blocks = [
        Block(kind, kind, thousands(rng, 5, 40), "5m") for kind in ("tools", "system", "document", "text")
    ]
    changed = rng.randrange(len(blocks))
    edited = [
        structs.replace(block, identity="new") if n == changed else block for n, block in enumerate(blocks)
    ]
    parts = [f"{name} ({block.tokens:,} tokens)" for name, block in zip(names, blocks, strict=True)]
    return Worked(
        f"A request has a cache breakpoint after each of: {', '.join(rng.sample(parts, len(parts)))}. "
        f"A minute later it is sent again with one word changed in {names[changed]}. "
        "How many tokens are read from the cache?",
        _second_read(model(MODELS[0]), blocks, edited),
        "tokens",
        "The order is tools, system, messages. The read ends at the last breakpoint before the change.",
        " + ".join(f"{block.tokens:,}" for block in blocks[:changed]) or "0",
    )


def hit_or_miss_by_lookback(rng: Random) -> Worked:
    system, history = Block("system", "system", thousands(rng, 5, 20), "5m"), thousands(rng, 30, 120)
    added = rng.choice((4, 9, 14, 17, 23, 26, 31, 40))
    old, new = Block("text", "history", history), [Block("text", n, 50) for n in range(added)]
    return Worked(
        f"A chat has cache breakpoints on its {system.tokens:,}-token system prompt and on its last block, "
        f"after {history:,} tokens of messages. A minute later it appends {added} text blocks and moves the "
        "second breakpoint to the new end. How many tokens are read from the cache?",
        _second_read(
            model(MODELS[0]),
            [system, structs.replace(old, marker="5m")],
            [system, old, *new[:-1], structs.replace(new[-1], marker="5m")],
        ),
        "tokens",
        f"A breakpoint looks back {LOOKBACK} positions for an entry. Past that, just the system prompt hits.",
        f"{system.tokens:,} + {history:,} × {int(added < LOOKBACK)}",
    )
