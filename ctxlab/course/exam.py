"""Lesson 10: exam practice."""

from ctxlab.accounting.usage import Usage, price
from ctxlab.course.exercise import Exercise

_READ = Usage(cache_read=200_000)
_UNCACHED = Usage(200_000)
_TODAY, _OLDER = "claude-opus-5-6", "claude-opus-5"

read_today = Exercise(
    expected=lambda: 100 * price(_READ, _TODAY),
    hint="That is 20 million tokens read. Look up this model's read price among the changed facts.",
    working="Reads on Opus 5.6 cost 0.05 times its $4 input price: 20 million tokens at $0.20 a million.",
    misses=lambda: {
        10 * price(_UNCACHED, _TODAY): "That uses the older 0.1x, which no longer holds for this model.",
        100 * price(_READ, _OLDER): "That is the bill on Opus 5.",
        100 * price(_UNCACHED, _TODAY): "That is the uncached bill.",
    },
)

long_prompt = Exercise(
    expected=lambda: price(Usage(120_000), "claude-haiku-5-5") / price(Usage(60_000), "claude-haiku-5-5"),
    hint="The prompt doubles, and it also crosses a threshold listed among the changed facts.",
    working="Above 100,000 tokens the whole request costs five times as much, and it has twice the tokens.",
    misses=lambda: {
        2.0: "That holds on the other 1M models. This one has a surcharge.",
        5.0: "That is the change in the price of a token. There are also twice as many.",
        (100_000 + 5 * 20_000)
        / 60_000: "The surcharge applies to every token, not only those past the threshold.",
    },
)
