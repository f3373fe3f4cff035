"""The time taken over a warm 100,000-token request that adds one turn: `python benchmarks/request.py`.

Target: parsed, checked, counted and priced in under 10 ms. Decoding the same body is shown for scale.
"""

import json
import statistics
import sys
import time
from typing import Any

from ctxlab.accounting import rules
from ctxlab.accounting.cache import Cache
from ctxlab.accounting.serve import bill_input
from ctxlab.accounting.usage import Usage, price

TOKENS, TARGET_MS, RUNS = 100_000, 10, 11


def body(turns: int, tokens_a_turn: int, new_text: bool = False) -> bytes:
    """Without `new_text` every result is the same, so the tokenizer sees it only once."""
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Fix the build."}]
    for turn in range(turns):
        call = {"type": "tool_use", "id": f"t{turn}", "name": "tool_0", "input": {"path": f"{turn}.py"}}
        text = str(turn) * new_text + " text" * tokens_a_turn
        result = {"type": "tool_result", "tool_use_id": f"t{turn}", "content": text}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": "Reading."}, call]})
        messages.append({"role": "user", "content": [result]})
    tools = [{"name": f"tool_{n}", "description": "Read a file.", "input_schema": schema} for n in range(20)]
    request = {"model": "claude-sonnet-5-6", "max_tokens": 1_000, "cache_control": {"type": "ephemeral"}}
    return json.dumps(request | {"tools": tools, "messages": messages}).encode()


def measure(turns: int) -> tuple[float, float, Usage]:
    """The median milliseconds of processor time to decode a request, and to apply the rules to it."""
    cache, decoding, applying = Cache(), [], []
    for added in range(RUNS):
        sent = body(turns - RUNS // 2 + added, TOKENS // turns)
        start = time.process_time()
        decoded = json.loads(sent)
        middle = time.process_time()
        request = rules.check(decoded)
        [usage] = bill_input(cache, request, [], now=added)
        price(usage, request.model)
        decoding.append(middle - start)
        applying.append(time.process_time() - middle)
    return 1e3 * statistics.median(decoding), 1e3 * statistics.median(applying), usage


def main() -> int:
    missed = False
    for turns in (50, 100):
        decoding, applying, usage = measure(turns)
        print(
            f"About {turns} turns: {applying:.1f} ms, {applying / decoding:.0f} times JSON decoding; "
            f"the last read {usage.cache_read:,} of {usage.prompt:,} tokens"
        )
        missed |= applying >= TARGET_MS
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
