"""Context engineering for Claude, taught by measuring it.

Call a model        connect, connect_async, spent, Clock, reply_with
Count and price     count_tokens, cost, add_model
Explain the cache   why_miss, best_markers
Price a policy      described, run_session, Policy, CapOutput, ClearThinking, ClearToolResults,
                    Compact, Truncate, Memory
Try it on your logs tradeoff, losses
Run an experiment   evaluate, or Trial, plan and sweep
Test your agent     probe
Read the result     compare, plot, accuracy, paired

`help(ctxlab.connect)` is the place to start.
"""

import lazy_loader

__version__ = "0.3.0"

# The names are in __init__.pyi. Each is imported on first use, since the SDK alone takes a second to load.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
