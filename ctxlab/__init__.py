"""Context engineering for Claude, taught by measuring it.

Call a model        connect, connect_async, spent, Clock, reply_with
Count and price     count_tokens, cost, add_model
Explain the cache   why_miss, best_markers
Price a policy      described, run_session, Policy, CapOutput, ClearThinking, ClearToolResults,
                    Compact, Truncate, Memory
Run an experiment   Trial, plan, sweep, accuracy, paired
Draw either         plot

`help(ctxlab.connect)` is the place to start.
"""

from importlib import import_module

# Spelt out because importing `typing` is a noticeable part of the hook's start-up.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ctxlab.accounting.diagnose import best_markers, why_miss
    from ctxlab.accounting.models import add_model
    from ctxlab.accounting.policies import (
        CapOutput,
        ClearThinking,
        ClearToolResults,
        Compact,
        Memory,
        Policy,
        Truncate,
    )
    from ctxlab.accounting.request import count_tokens
    from ctxlab.accounting.session import described, run_session
    from ctxlab.accounting.usage import cost
    from ctxlab.experiments.intervals import accuracy, paired
    from ctxlab.experiments.sweep import Trial, plan, sweep
    from ctxlab.sources.client import connect, connect_async, spent
    from ctxlab.sources.simulated import Clock, reply_with
    from ctxlab.views.plot import plot

__version__ = "0.2.0"
__all__ = [
    "CapOutput", "ClearThinking", "ClearToolResults", "Clock", "Compact", "Memory", "Policy", "Trial",
    "Truncate", "accuracy", "add_model", "best_markers", "connect", "connect_async", "cost", "count_tokens",
    "described", "paired", "plan", "plot", "reply_with", "run_session", "spent", "sweep", "why_miss",
]  # fmt: skip

_HOMES = {
    "accounting.diagnose": "best_markers why_miss",
    "accounting.models": "add_model",
    "accounting.policies": "CapOutput ClearThinking ClearToolResults Compact Memory Policy Truncate",
    "accounting.request": "count_tokens",
    "accounting.session": "described run_session",
    "accounting.usage": "cost",
    "experiments.intervals": "accuracy paired",
    "experiments.sweep": "Trial plan sweep",
    "sources.client": "connect connect_async spent",
    "sources.simulated": "Clock reply_with",
    "views.plot": "plot",
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        """Import on first use: the SDK alone takes seconds to load."""
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"ctxlab.{home}"), name)
        raise AttributeError(f"module 'ctxlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
