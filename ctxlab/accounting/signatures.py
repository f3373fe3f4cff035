"""The prefix check: a thinking block is signed for the system prompt, tools and messages before it.

Only the simulator's own signatures can be checked. Each is a hash of the head and of a running hash of the
messages. A summary written on demand carries that running hash, so that the turns kept after it stay valid.
"""

from collections.abc import Iterator
from hashlib import sha256

import msgspec

from ctxlab.accounting.content import THINKING
from ctxlab.accounting.parts import Part, Request

SIGNED_HERE = "simulated:"


def mismatch_behavior(request: Request) -> str | None:
    """What becomes of stale thinking: "error", "drop_block", or None if it is not looked for."""
    asked = request.setting("thinking", "block_binding", "prefix_mismatch_behavior")
    if request.model.checks_prefix:
        return asked or "error"
    return str(asked) if asked and request.model.checks_prefix_if_asked else None


def stale_thinking(request: Request) -> list[Part]:
    """Thinking blocks whose prefix has changed, if this request is checked."""
    thoughts = [part for part in request.messages if part.type in THINKING]
    signed = [part for part in thoughts if part.data.get("signature", "").startswith(SIGNED_HERE)]
    if not signed or not mismatch_behavior(request):
        return []
    head = _head(request)
    before = dict(zip((part.where for part in request.messages), _histories(request, head), strict=False))
    return [part for part in signed if not part.data["signature"].startswith(_sign(head, before[part.where]))]


def thinking_signature(request: Request) -> str:
    """For a thinking block in the reply to this request."""
    head = _head(request)
    *_, history = _histories(request, head)
    return _sign(head, history)


def summary_signature(request: Request, summary: str) -> str:
    """For a summary of this request's messages. A model with no prefix check vouches for none of them."""
    *_, history = _histories(request, _head(request))
    vouches = request.model.checks_prefix or request.model.checks_prefix_if_asked
    return f"{_sign(summary)}:{request.messages[-1].role}:{history if vouches else ''}"


def _head(request: Request) -> str:
    loaded = sorted(_hash(tool.data) for tool in request.tools if not tool.data.get("defer_loading"))
    return _hash(loaded, [part.data for part in request.system])


def _histories(request: Request, head: str) -> Iterator[str]:
    """The running hash before each block of the messages, and after the last."""
    history, summarized_role = head, ""
    for part in request.messages:
        if summarized_role and part.role in (summarized_role, "system"):
            history = _hash(history)  # The API merges this message into the last one summarized.
        yield history
        summarized_role = ""
        if part.type == "compaction" and (summary := part.data.get("content")):
            carried = part.data.get("signature", "").partition(f"{_sign(summary)}:")[2]
            summarized_role, _, history = carried.partition(":")
            history = history or _hash(head, part.data)
        elif part.type not in THINKING:
            history = _hash(history, msgspec.Raw(msgspec.json.encode(part.data, order="sorted")))
    yield history


def _sign(*values: object) -> str:
    return SIGNED_HERE + _hash(*values)


def _hash(*values: object) -> str:
    return sha256(msgspec.json.encode(values)).hexdigest()
