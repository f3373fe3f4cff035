"""Drills on a growing context. Each draws fresh numbers and asks the accounting code for the answer."""

from itertools import accumulate, count
from random import Random

from ctxlab.accounting.billing import KEEP_EVERYTHING, Turn
from ctxlab.accounting.cache import Cache
from ctxlab.accounting.history import edited
from ctxlab.accounting.models import model
from ctxlab.accounting.policies import CapOutput, ClearToolResults, Compact, Policy
from ctxlab.accounting.prompt import Block, Prompt
from ctxlab.accounting.session import described, run_session
from ctxlab.accounting.usage import price
from ctxlab.study.price_drills import thousands
from ctxlab.study.questions import Worked

MODEL = "claude-sonnet-5"  # Reads at 0.1 and writes at 1.25 times its input price.


def _input_tokens(turns: list[Turn], policy: Policy = KEEP_EVERYTHING) -> int:
    return sum(row.context for row in run_session(turns, policy, ttl=None))


def session_tokens(rng: Random) -> Worked:
    steps, base, growth = 10 * rng.randint(1, 6), thousands(rng, 5, 30), thousands(rng, 1, 5)
    return Worked(
        f"An agent's first request is {base:,} tokens, and each later one grows by {growth:,}. "
        f"How many input tokens do {steps} requests send in all?",
        _input_tokens(described(steps, MODEL, base=base, output=0, result=growth)),
        "tokens",
        "The base is sent every time, and the additions sum to n × (n − 1) / 2 times their size.",
        f"{steps} × {base:,} + {growth:,} × {steps} × {steps - 1} / 2",
    )


def filter_saving(rng: Random) -> Worked:
    steps, raw, short = 10 * rng.randint(3, 6), thousands(rng, 8, 40), 100 * rng.randint(2, 9)
    first, second = sorted(rng.sample(range(5, steps, 5), 2))
    turns = described(steps, MODEL, result={first: raw, second: raw})
    return Worked(
        f"In a session of {steps} requests, test logs of {raw:,} tokens arrive after requests {first} and "
        f"{second}. A filter cuts each to {short} tokens. How many input tokens does it save in all?",
        _input_tokens(turns) - _input_tokens(turns, Policy(cap=CapOutput(short))),
        "tokens",
        "Each log is sent again with every request that follows it.",
        f"({raw:,} − {short}) × (({steps} − {first}) + ({steps} − {second}))",
    )


def what_gets_cleared(rng: Random) -> Worked:
    tools = ["get_policy"] * rng.randint(1, 3) + ["search"] * rng.randint(6, 12)
    size, keep, minimum = thousands(rng, 8, 15), rng.randint(2, 5), 10 * thousands(rng, 1, 5) + 500
    rule = ClearToolResults(50_000, keep, minimum, exclude_tools=("get_policy",))
    results = [Block("tool_result", n, size, tool=tool) for n, tool in enumerate(tools)]
    old = tools.count("search") - keep
    return Worked(
        f"A history holds {tools.count('get_policy')} × `get_policy` and then {tools.count('search')} × "
        f"`search`, each result being {size:,} tokens. The trigger is passed, with `keep` {keep}, "
        f"`clear_at_least` {minimum:,} and `get_policy` in `exclude_tools`. If clearing takes all that these "
        "settings allow, how many results are cleared?",
        edited([results], Policy(clear=rule)).cleared_tool_uses,
        "results",
        f"The searches that `keep` does not protect hold {old * size:,} tokens. "
        "They go only if that meets `clear_at_least`; otherwise nothing does.",
        f"({tools.count('search')} − {keep}) × {int(old * size >= minimum)}",
    )


def clearing_break_even(rng: Random) -> Worked:
    # With a prime number of thousands freed, no payback is an exact tie.
    freed, behind = 1_000 * rng.choice((11, 17, 29, 37, 41)), 10 * thousands(rng, 2, 9)
    old, kept = Block("tool_result", "old", freed), Block("tool_result", "kept", behind, "5m")
    facts, cache = model(MODEL), Cache()

    def usd(now: int, *history: Block) -> float:
        return price(cache.serve(facts, Prompt(list(history)), now), facts)

    usd(0, old, kept)  # Warms the cache.
    saved = accumulate(usd(now, old, kept) - usd(now, kept) for now in count(1))
    return Worked(
        f"Clearing removes {freed:,} tokens from a warm five-minute cache, and the {behind:,} tokens behind "
        "them must be written again. Writes cost 1.25 times the input price and reads 0.1 times. Counting "
        "the request that clears as the first, after how many requests has clearing saved money?",
        next(n for n, total in enumerate(saved, 1) if total > 0),
        "requests",
        "The rewrite is paid once, in place of a read. Every request saves the read of what was cleared.",
        f"ceil({behind:,} × (1.25 − 0.1) / ({freed:,} × 0.1))",
    )


def first_compaction(rng: Random) -> Worked:
    base, growth = thousands(rng, 10, 30) + 500, thousands(rng, 3, 9)
    rule = rng.choice((Compact(), Compact(10 * thousands(rng, 5, 12))))
    trigger = "its default trigger" if rule == Compact() else f"a trigger of {rule.trigger:,}"
    rows = run_session(described(60, MODEL, base=base, output=0, result=growth), Policy(compact=rule))
    return Worked(
        f"An agent's first request is {base:,} tokens, and each later one grows by {growth:,}. It uses "
        f"`compact_20260112` with {trigger}. How many requests are served before the one that compacts?",
        next(n for n, row in enumerate(rows) if row.edit),
        "requests",
        f"The first request longer than {rule.trigger:,} tokens compacts.",
        f"ceil(({rule.trigger:,} − {base:,}) / {growth:,})",
    )


def tool_search_saving(rng: Random) -> Worked:
    tools, size, found = 10 * rng.randint(4, 20), 100 * rng.randint(3, 9), rng.randint(3, 8)
    rest = Block("text", "rest", thousands(rng, 10, 90))
    definitions = [Block("tools", n, size) for n in range(tools)]
    loaded = Prompt([*definitions, rest])
    searched = Prompt([Block("tools", "search", 500), *definitions[:found], rest])
    return Worked(
        f"A request holds {tools} tools of {size} tokens each and {rest.tokens:,} other tokens. "
        f"With tool search it holds {found} of those tools, plus 500 tokens for searching. "
        "By what percentage does the whole request shrink?",
        100 * (1 - searched.tokens / loaded.tokens),
        "percent",
        "The other tokens stay, so the request shrinks by less than the definitions do.",
        f"100 × (({tools} − {found}) × {size} − 500) / ({tools} × {size} + {rest.tokens:,})",
    )


def skills_saving(rng: Random) -> Worked:
    skills, body, steps = 5 * rng.randint(2, 12), thousands(rng, 2, 4), 5 * rng.randint(2, 6)
    in_prompt = described(steps, MODEL, base=skills * body, output=0)
    on_demand = described(steps, MODEL, base=skills * 100, output=0, result={1: body})
    return Worked(
        f"A system prompt holds {skills} procedures of {body:,} tokens each. "
        "As Skills they take 100 tokens each, and one body is loaded after the first request. "
        f"How many input tokens does that save over {steps} requests?",
        _input_tokens(in_prompt) - _input_tokens(on_demand),
        "tokens",
        "All the metadata goes with every request, and the one body with all but the first.",
        f"{steps} × {skills} × ({body:,} − 100) − {steps - 1} × {body:,}",
    )


def delegation_saving(rng: Random) -> Worked:
    files, size, report = rng.randint(5, 30), thousands(rng, 2, 6), 100 * rng.randint(3, 9)
    later, base = 5 * rng.randint(2, 8), thousands(rng, 3, 9)
    inline = described(1 + later, MODEL, output=0, result={1: files * size})
    parent = described(1 + later, MODEL, output=0, result={1: report})
    subagent = described(2, MODEL, base=base, output=0, result=files * size)
    return Worked(
        f"An agent reads {files} files of {size:,} tokens at once, then makes {later} more requests. "
        f"A subagent could do the reading in two requests, one of {base:,} tokens and one with the files "
        f"added, and return {report} tokens. How many input tokens would delegating save, over both agents?",
        _input_tokens(inline) - _input_tokens(parent) - _input_tokens(subagent),
        "tokens",
        "The parent carries the report in place of the files, and the subagent's own requests are the price.",
        f"{later} × ({files} × {size:,} − {report}) − (2 × {base:,} + {files} × {size:,})",
    )
