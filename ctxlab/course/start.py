"""Lesson 00: the first call."""

import pandas as pd

from ctxlab.accounting.models import models
from ctxlab.accounting.usage import Usage, price
from ctxlab.course.exercise import CLAUDE, Exercise, usd
from ctxlab.course.parameters import for_a_live_run
from ctxlab.experiments import rot
from ctxlab.experiments.plan import Plan, Trial, rounded_up
from ctxlab.views.results import Shown, say, table


def questions(model: str, document_tokens: int) -> list[Trial]:
    """Ten questions about one page of notes: the simplest task of lesson 02."""
    return rot.trials(model, ["literal"], [document_tokens], documents=1)


def prices() -> Shown:
    current = [facts for facts in models() if facts.status == "current"]
    rates = {facts.id: {kind: getattr(facts, kind) for kind in Usage._fields} for facts in current}
    return table(pd.DataFrame.from_dict(rates, orient="index"), "$3")


def budget_for(plan: Plan, model: str) -> tuple[Shown, Shown]:
    """A plan in words, and the parameters that would let it run."""
    budget = rounded_up(plan.usd) + rounded_up(plan.largest_reservation_usd)
    return (
        say("Calculated for {model}. {plan}", model=model, plan=plan),
        for_a_live_run(model, budget),
    )


_BILL = Usage(input=50, cache_write_5m=2_000, cache_read=98_000, output=400)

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
    expected=lambda: price(_BILL, CLAUDE),
    misses=lambda: {
        usd(input=_BILL.prompt, output=_BILL.output): "That prices cached tokens as fresh input.",
        usd(input=_BILL.input, output=_BILL.output): "Cache reads and writes are billed too.",
        price(_BILL._replace(output=0), CLAUDE): "The 400 output tokens are missing.",
        price(_BILL, "claude-sonnet-5"): "A read costs 0.05× the input price on this model, not 0.1×.",
    },
    hint="Multiply each count by its own price per million tokens, from the table above, and add.",
    working="(50 × 2 + 2,000 × 2.50 + 98,000 × 0.10 + 400 × 10) / 1,000,000 dollars.",
)
