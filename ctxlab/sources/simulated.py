"""A source that answers by Claude's documented rules. docs/simulator.md lists them."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import anthropic
import msgspec

from ctxlab.accounting import models, rules
from ctxlab.accounting.cache import Cache
from ctxlab.accounting.content import Json
from ctxlab.accounting.diagnose import Served, first_difference
from ctxlab.accounting.parts import Request, Sizes
from ctxlab.accounting.prompt import Prompt
from ctxlab.accounting.request import blocks_of, require_no_server_passes
from ctxlab.accounting.serve import after_edits, bill_input
from ctxlab.accounting.signatures import stale_thinking
from ctxlab.accounting.tokens import Uncountable
from ctxlab.accounting.usage import Usage
from ctxlab.sources import wire
from ctxlab.sources.rehearsal import Rehearsal, Replies
from ctxlab.sources.simulated_reply import Shape, reply_to
from ctxlab.sources.source import Ask, Reply, Waiting, no_threads

SHAPE_HEADER = "ctxlab-reply"
# A cold request takes this long in real time, so that requests sent together overlap as they would live.
COLD_START_SECONDS = 0.1
KEPT_FOR_DIAGNOSTICS = 256  # Requests. An older one is "previous_message_not_found".
_VERSION_WITH_SAMPLING = "2023-06-01"


class CannotSimulate(anthropic.AnthropicError, Uncountable):
    """Claude might accept this request, but its size cannot be known offline."""


@dataclass
class Clock:
    """A clock that you move by hand: `connect("simulated", clock=clock)`, then `clock.sleep(301)`."""

    now: float = 0.0

    def __call__(self) -> float:
        return self.now

    def sleep(self, seconds: float) -> None:
        self.now += seconds


def reply_with(**shape: Any) -> dict[str, str]:
    """`extra_headers` that shape one simulated reply, as in `reply_with(output_tokens=500)`.

    The others are `thinking_tokens`, `summary_tokens`, `search` (a tool search's query) and
    `first_token_after` (the seconds until other requests can read what this one cached).
    """
    return {SHAPE_HEADER: msgspec.json.encode(Shape(**shape)).decode()}


class Simulated:
    """One workspace, with its own cache."""

    name = "simulated"

    def __init__(
        self, clock: Callable[[], float] | None = None, replies: Replies | None = None, sizes: Sizes = None
    ) -> None:
        self._rehearsal = None if replies is None else Rehearsal(replies)
        self._sizes = sizes
        self._clock = clock or time.monotonic
        self._cache = Cache()
        self._lock = threading.Lock()
        self._serial = 0
        self._diagnosed: dict[str, Served] = {}

    def answer(self, ask: Ask) -> Waiting[Reply]:
        if not ask.is_query:
            raise CannotSimulate(
                f"Only creating a message and counting tokens are simulated, not {ask.path}."
            )
        if ask.body.get("thread"):
            return no_threads(self.name, "Server-side threads are not simulated.")
        counting = ask.path == wire.COUNT_TOKENS
        try:
            rules.check_size(len(ask.http.content))
            parsed = rules.check(
                _in_todays_version(ask), ask.query.betas, counting=counting, sizes=self._sizes
            )
            require_no_server_passes(parsed)
            shape = msgspec.json.decode(ask.http.headers.get(SHAPE_HEADER, "{}"), type=Shape)
            return Reply(_count(parsed) if counting else (yield from self._create(parsed, shape)), self.name)
        except Uncountable as error:
            raise CannotSimulate(str(error)) from None
        except ValueError as error:
            status = error.status if isinstance(error, rules.Refusal) else 400
            return Reply(wire.error_body(status, str(error)), self.name, status)

    def _create(self, request: Request, shape: Shape) -> Waiting[Json]:
        now = self._clock()
        with self._lock:
            draft = self._cache.draft()
            message = self._message(request, shape, draft, now)
        usage = Usage.from_api(message["usage"])
        if usage.cached:
            # A warm request waits for nothing, but lets the tasks that were started with it go first.
            yield 0.0 if usage.cache_read else COLD_START_SECONDS
        with self._lock:
            self._cache.publish(draft)
        return message

    def _message(self, request: Request, shape: Shape, cache: Cache, now: float) -> Json:
        stale = [part.where for part in stale_thinking(request)]
        if stale:
            request = replace(request, messages=[p for p in request.messages if p.where not in stale])
        prompt, applied_edits = after_edits(request)
        rules.check_window(prompt.tokens, request.model)
        self._serial += 1
        reply = reply_to(request, prompt.tokens, shape, self._serial, self._rehearsal)
        inputs = bill_input(cache, request, reply.content, now, shape.first_token_after, first=prompt)
        passes = [usage._replace(output=output) for usage, output in zip(inputs, reply.outputs, strict=True)]
        compactions = sum(block["type"] == "compaction" for block in reply.content)

        # The top level leaves the summarising pass out, as the API's does.
        usage = Usage.total(passes[compactions:]).to_api() | {"service_tier": "standard"}
        usage |= {key: request.setting(key) for key in ("speed", "inference_geo") if request.setting(key)}
        if reply.thinking_tokens:
            usage["output_tokens_details"] = {"thinking_tokens": reply.thinking_tokens}
        searches = sum(b["type"] == "server_tool_use" and b["name"] == "web_search" for b in reply.content)
        if searches:
            usage["server_tool_use"] = {"web_search_requests": searches, "web_fetch_requests": 0}
        if request.policy.compact:
            usage["iterations"] = [
                {"type": "compaction" if index < compactions else "message", **counts.to_api()}
                for index, counts in enumerate(passes)
            ]
        message: Json = {
            "id": f"msg_simulated_{self._serial}",
            "type": "message",
            "role": "assistant",
            "model": request.body["model"],
            "content": reply.content,
            "stop_reason": reply.stop_reason,
            "stop_sequence": None,
            "usage": usage,
        }
        if request.setting("context_management"):
            message["context_management"] = {"applied_edits": applied_edits}
        if stale or request.setting("thinking", "block_binding"):
            dropped = {"type": "thinking_dropped", "reason": "prefix_binding_mismatch"}
            message["input_transformations"] = [dropped | {"path": where} for where in stale]
        if request.setting("diagnostics") is not None:
            # A message that clears itself is sent again unchanged, so its going is not a difference.
            passing = {part.where for part in request.messages if part.turn_scoped}
            lasting = Prompt(block for block in prompt.blocks if block.where not in passing)
            served = self._diagnosed[message["id"]] = Served(request.model, lasting)
            message["diagnostics"] = self._diagnose(
                request.setting("diagnostics", "previous_message_id"), served
            )
            if len(self._diagnosed) > KEPT_FOR_DIAGNOSTICS:
                del self._diagnosed[next(iter(self._diagnosed))]
        return message

    def _diagnose(self, previous_id: str | None, served: Served) -> Json | None:
        if previous_id is None:
            return None
        if (previous := self._diagnosed.get(previous_id)) is None:
            return {"cache_miss_reason": {"type": "previous_message_not_found"}}
        if (change := first_difference(previous, served)) is None:
            return None
        if change.what not in ("model", "speed") and change.where in ("system", "messages"):
            return {"cache_miss_reason": {"type": "unavailable"}}
        level = "model" if change.what in ("model", "speed") else change.level
        missed = previous.prompt.tokens - change.offset
        return {"cache_miss_reason": {"type": f"{level}_changed", "cache_missed_input_tokens": missed}}


def _in_todays_version(ask: Ask) -> Json:
    """Older clients send sampling settings, which their API version allows on models up to 4.6."""
    if ask.http.headers.get("anthropic-version") == _VERSION_WITH_SAMPLING:
        facts = models.find(str(ask.body.get("model")))
        if facts and facts.tokenizer == "3.0":
            return {name: value for name, value in ask.body.items() if name not in rules.SAMPLING}
    return ask.body


def _count(request: Request) -> Json:
    answer: Json = {"input_tokens": after_edits(request)[0].tokens}
    if request.setting("context_management"):
        answer["context_management"] = {"original_input_tokens": sum(b.tokens for b in blocks_of(request))}
    return answer
