"""From what a policy loses to the nearest one that loses little."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ctxlab.accounting.history import Taker
from ctxlab.accounting.policies import Policy, Truncate
from ctxlab.agent.edits import SUMMARY_PROMPT
from ctxlab.audit.exchange import LoggedBlock
from ctxlab.audit.replay import Replay
from ctxlab.audit.trace import Use

KEEPS = (3, 5, 10, 15, 20, 30, 50, 75, 100)
FACTORS = (1, 1.5, 2, 3, 4, 6, 8)  # On a cap, or on the sizes of a truncation.
MOST_EXCLUDED = 2  # Tools.
MOST_NAMED = 3  # Kinds of value, and tools, in a summary's instructions.
_PLURALS = {"e-mail address": "e-mail addresses", "name in code": "names in code"}


def loosened(replay: Replay, policy: Policy, at_most: float) -> Policy:
    """Loosen the part that loses most, then the next, until the policy loses `at_most` this share of calls.

    No replay can show what a summary's instructions would change, so they get no credit.
    """

    def share(each: Policy) -> float:
        return replay.retention.lost(replay.total(replay.under(each)).lost)[1] / replay.calls

    def usd(each: Policy) -> tuple[float, int]:
        """With no prices, the size of the context decides."""
        total = replay.total(replay.under(each, refetch=True))
        return total.usd, total.peak_context

    for part, _ in Counter(by for by, *_ in _lost_values(replay, policy)).most_common():
        if share(policy) <= at_most:
            break
        found = [
            _first(ladder, lambda each: share(each) <= at_most) for ladder in _ladders(replay, policy, part)
        ]
        enough = [each for each in found if share(each) <= at_most]
        policy = min(enough, key=usd) if enough else min([policy, *found], key=share)
    return _instructed(replay, policy)


def _first(ladder: Sequence[Policy], is_enough: Callable[[Policy], bool]) -> Policy:
    """Or else the last. Each loses less than the one before it."""
    return ladder[bisect_left(ladder, True, hi=len(ladder) - 1, key=is_enough)]


def _ladders(replay: Replay, policy: Policy, part: Taker) -> Iterator[list[Policy]]:
    if part == "clear" and (clear := policy.clear):
        keeps, tools = (
            [clear.keep, *(keep for keep in KEEPS if keep > clear.keep)],
            _tools(replay, policy, part),
        )
        for count in range(min(len(tools), MOST_EXCLUDED) + 1):
            spared = (*clear.exclude_tools, *tools[:count])
            yield [replace(policy, clear=replace(clear, keep=keep, exclude_tools=spared)) for keep in keeps]
    elif part == "cap" and (cap := policy.cap):
        yield [replace(policy, cap=replace(cap, tokens=round(cap.tokens * factor))) for factor in FACTORS]
    elif part == "truncate" and (rule := policy.truncate):
        sizes = [(round(rule.trigger * factor), round(rule.keep_tokens * factor)) for factor in FACTORS]
        yield [replace(policy, truncate=Truncate(*each)) for each in sizes]


def _instructed(replay: Replay, policy: Policy) -> Policy:
    kinds = Counter(use.kind for by, use, _ in _lost_values(replay, policy) if by == "compact")
    if not (kinds and policy.compact):
        return policy
    named = _listed([_PLURALS.get(kind, f"{kind}s") for kind, _ in kinds.most_common(MOST_NAMED)])
    tools = _tools(replay, policy, "compact")[:MOST_NAMED]
    words = f"Copy exactly the {named} that the work may still need"
    words += f", above all from the results of {_listed(tools)}." if tools else "."
    # Instructions take the place of the API's own, so they must ask for the summary too.
    opening = policy.compact.instructions or SUMMARY_PROMPT
    whole = opening if words in opening else f"{opening} {words}"
    return replace(policy, compact=replace(policy.compact, instructions=whole))


def _lost_values(replay: Replay, policy: Policy) -> Iterator[tuple[Taker, Use, LoggedBlock]]:
    """What took each, and the block that held it."""
    for thread, outcome in zip(replay.threads, replay.under(policy), strict=True):
        blocks = [logged for request in thread.requests for logged in request.added]
        yield from ((v.by, v.use, blocks[v.use.block]) for call in outcome.lost for v in call.values)


def _tools(replay: Replay, policy: Policy, part: Taker) -> list[str]:
    """Those whose results held what this part of the policy took, from the most values down."""
    lost = (block for by, _, block in _lost_values(replay, policy) if by == part)
    return [
        tool for tool, _ in Counter(each.tool for each in lost if each.kind == "tool_result").most_common()
    ]


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
