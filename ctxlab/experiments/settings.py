"""Request settings that a given model accepts."""

from typing import Any

from ctxlab.accounting import models

# Thinking counts against max_tokens, and can use all of it before any answer is written.
THINKING_ROOM = 4_000
REPLY_TOKENS = 1_024  # Room for a reply that shows its working.


def settings(model: str, answer_tokens: int) -> dict[str, Any]:
    """`model`, `max_tokens`, and as little thinking as the model allows.

    There is no temperature to set: the API refuses one, so live results need repeated trials.
    """
    facts = models.model(model)
    request: dict[str, Any] = {"model": model, "max_tokens": answer_tokens}
    if facts.thinks_by_default and facts.thinking_off == "disabled":
        request["thinking"] = {"type": "disabled"}
    elif facts.thinks_by_default:
        request |= {"max_tokens": answer_tokens + THINKING_ROOM, "output_config": {"effort": "low"}}
    return request
