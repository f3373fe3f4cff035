"""Policies applied to real messages on the client, for endpoints and edits that the server does not offer."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ctxlab.accounting.content import Json, Walk, content_of, plain
from ctxlab.accounting.history import Edit, edited
from ctxlab.accounting.measure import content_tokens, measured
from ctxlab.accounting.parts import content_parts, parse
from ctxlab.accounting.policies import MIN_COMPACTION_TRIGGER, Compact, Policy
from ctxlab.accounting.prompt import Block

type Size = Callable[[Json], int]

CHARACTERS_PER_TOKEN = 2.5  # Anthropic's average for the models from Opus 4.7 on.
ATTACHMENT_TOKENS = 1_600
CLEARED = "[This result was cleared.]"
DROPPED = "[Earlier messages were dropped.]"
CUT = "\n[...]\n"
SUMMARY_PROMPT = (
    "Summarise the conversation so far for someone who must continue the work without seeing it. "
    "Keep the instructions, decisions, file paths and current values."
)


def rough_tokens(block: Json) -> int:
    """A quick estimate, good enough for a trigger. It needs no tokenizer, so it suits any model."""
    if block["type"] in ("image", "document") and block["source"]["type"] not in ("text", "content"):
        return ATTACHMENT_TOKENS
    if block["type"] == "tool_result":
        return sum(map(rough_tokens, content_of(block)))
    text = block["text"] if block["type"] == "text" else json.dumps(block, ensure_ascii=False)
    return round(len(text) / CHARACTERS_PER_TOKEN)


def counted_tokens(model: str) -> Size:
    """A size that counts with the model's tokenizer. Slower than `rough_tokens`, and close to the bill."""
    request = parse({"model": model, "messages": [{"role": "user", "content": "."}]}, ATTACHMENT_TOKENS)
    return lambda block: measured(content_parts([block], "content")[0], request, content_tokens)[0]


def turns_of(messages: Sequence[Json], size: Size = rough_tokens) -> list[list[Block]]:
    """The blocks that each request added. A block's identity is its message's index and its own."""
    turns: list[list[Block]] = [[]]
    walk = Walk(size)
    asked: list[str] = []  # The ids of the latest turn's calls, in order.
    running: set[str] = set()  # A server tool's result can come a turn after its call. They stay together.

    def call_order(pair: tuple[int, Json]) -> int:
        """Parallel results come back in any order, and a History pairs them with their calls by position."""
        answered = pair[1].get("tool_use_id")
        return asked.index(answered) if answered in asked else len(asked)

    for m, message in enumerate(messages):
        if m and message["role"] == "assistant" and messages[m - 1]["role"] != "assistant" and not running:
            turns.append([])
            asked.clear()
        for b, data in sorted(enumerate(content_of(message)), key=call_order):
            block = walk.block(data, (m, b))
            kind = block.kind
            if kind == "tool_use":
                asked.append(data["id"])
            elif kind == "tool_result" and not block.tool:
                raise ValueError(f"Message {m} holds a result for an unknown call, {data['tool_use_id']!r}.")
            elif kind.endswith("_tool_use"):
                running.add(data["id"])
            elif kind.endswith("_tool_result"):
                running.discard(data["tool_use_id"])
            turns[-1].append(block)
    return turns


def edits_due(messages: Sequence[Json], policy: Policy, size: Size = rough_tokens) -> list[Edit]:
    """Which of "clear", "compact" and "truncate" the latest turn sets off: the moment to save notes."""
    *earlier, latest = turns_of(messages, size)
    history = edited(earlier, policy)
    history.add_turn(latest)
    return list(history.apply_policy())


def edit(messages: Sequence[Json], policy: Policy, size: Size = rough_tokens) -> list[Json]:
    """The messages to send under a policy's cap, clearing and truncation. Triggers count messages only.

    Keep the full history and call this before each request. A thinking block is signed together with all
    that precedes it, so every one after the first change is left out. To compact, see `summary_request`.
    """
    history = edited(turns_of(messages, size), policy)
    kept = {
        history.originals[number].identity: now
        for number, now in zip(history.numbers, history.prompt.blocks, strict=True)
    }
    result, changed = [], False
    for m, message in enumerate(messages):
        before, after = content_of(message), []
        for b, block in enumerate(before):
            now = kept.get((m, b))
            changed = changed or now is None or now.identity != (m, b)
            if now and not (changed and now.kind == "thinking"):
                after.append(block if now.identity == (m, b) else _shrunk(block, now, size))
        if after == before:
            result.append(message)
        elif after:
            result.append(message | {"content": after})
    if result and result[0]["role"] != "user" and (0, 0) not in kept:
        result.insert(0, {"role": "user", "content": DROPPED})
    return result


def _shrunk(block: Json, now: Block, size: Size) -> Json:
    if now.kind == "tool_use":
        return block | {"input": {}}
    if isinstance(now.identity, tuple) and now.identity[0] == "cleared":
        return block | {"content": CLEARED}
    # A cap keeps the two ends of the text, where commands put their headings and their verdicts.
    text = "\n".join(part["text"] for part in content_of(block) if part["type"] == "text")
    room = len(text) * now.tokens // max(size({"type": "text", "text": text}), 1)
    half = max(min(room, len(text)) - len(CUT), 0) // 2
    head, tail = (text, "") if room >= len(text) + len(CUT) else (text[:half], text[len(text) - half :])
    return block | {"content": head + CUT + tail}


def with_user_text(messages: Sequence[Json], text: str) -> list[Json]:
    return [*messages, {"role": "user", "content": text}]


def summary_request(request: Json, rule: Compact, *, on_server: bool) -> Json:
    """A request that compacts `request`'s conversation now. Give its reply to `after_summary`.

    The server's threshold form acts only on a prompt of 50,000 tokens or more; on demand, any size will do.
    """
    # What shapes an ordinary answer would cut a summary short, or force it into the answer's schema.
    request = _without(request, "stop_sequences", "output_format", "output_config") | (
        {"output_config": rest} if (rest := _without(request.get("output_config") or {}, "format")) else {}
    )
    if request.get("tools"):
        request = request | {"tool_choice": {"type": "none"}}  # A tool call would leave no summary.
    if not on_server:
        return request | {
            "messages": with_user_text(request["messages"], rule.instructions or SUMMARY_PROMPT)
        }
    now = replace(rule, trigger=MIN_COMPACTION_TRIGGER, pause=True)
    parameters = Policy(compact=now).parameters() | ({"compaction": now.to_api()} if now.on_demand else {})
    betas = list(dict.fromkeys([*request.get("betas", []), *parameters["betas"]]))
    return _without(request, "context_management") | parameters | {"betas": betas}


def _without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def after_summary(reply: Any, *, on_server: bool) -> list[Json]:
    """The messages that replace the conversation. With no whole summary, an error: keep what you have.

    The server refuses its own summary unless the request also has the `parameters()` of the policy.
    """
    reply = plain(reply)
    if on_server:
        if blocks := [b for b in reply["content"] if b["type"] == "compaction" and b.get("content")]:
            sent_back = {name: value for name, value in blocks[-1].items() if value is not None}
            return [{"role": "assistant", "content": [sent_back]}]
    elif reply["stop_reason"] == "end_turn":
        text = "".join(block["text"] for block in reply["content"] if block["type"] == "text").strip()
        if text:
            return [{"role": "user", "content": f"Summary of the conversation so far:\n{text}"}]
    raise ValueError(f"The reply holds no whole summary; it stopped with {reply['stop_reason']!r}.")
