"""Lesson 00: the first call."""

from ctxlab.accounting.usage import Usage, price
from ctxlab.course.exercise import Exercise

_BILL = Usage(input=50, cache_write_5m=2_000, cache_read=98_000, output=400)
_MODEL = "claude-sonnet-5-6"

prompt_size = Exercise(
    expected=lambda: _BILL.prompt,
    misses=lambda: {
        _BILL.input: "`input_tokens` is only the part neither read from the cache nor written to it.",
        _BILL.prompt + _BILL.output: "The output is not part of the prompt.",
        _BILL.input + _BILL.cache_read: "Tokens written to the cache were in the prompt too.",
    },
    hint="Three of the four counts are parts of the prompt, and they do not overlap.",
    working="The prompt is 50 uncached + 2,000 written + 98,000 read.",
)

dollars = Exercise(
    expected=lambda: price(_BILL, _MODEL),
    misses=lambda: {
        price(
            Usage(input=_BILL.prompt, output=_BILL.output), _MODEL
        ): "That prices cached tokens as fresh input.",
        price(
            Usage(input=_BILL.input, output=_BILL.output), _MODEL
        ): "Cache reads and writes are billed too.",
        price(_BILL._replace(output=0), _MODEL): "The 400 output tokens are missing.",
        price(_BILL, "claude-sonnet-5"): "A read costs 0.05× the input price on this model, not 0.1×.",
    },
    hint="Multiply each count by its own price per million tokens, from the table above, and add.",
    working="(50 × 2 + 2,000 × 2.50 + 98,000 × 0.10 + 400 × 10) / 1,000,000 dollars.",
)
