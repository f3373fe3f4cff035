"""Lesson 07: what clearing and compaction save, and what they forget."""

from ctxlab.accounting.policies import Compact, Policy
from ctxlab.accounting.session import described, run_session, total_usd
from ctxlab.course.clearing.figures import bills_figure, edits_figure, facts_figure, threshold_figure
from ctxlab.course.clearing.picker import LOSSES, advice
from ctxlab.course.exercise import CLAUDE, Exercise, usd
from ctxlab.course.parameters import key_in

__all__ = ["LOSSES", "advice", "bills_figure", "edits_figure", "facts_figure", "key_in", "threshold_figure"]


def _payback(write: str, but_read: bool = True) -> float:
    return (usd(**{write: 60_000}) - but_read * usd(cache_read=60_000)) / usd(cache_read=20_000)


def _compacting(reread: float) -> float:
    turns = described(150, CLAUDE, base=20_000, output=400, result=4_000)
    return total_usd(run_session(turns, Policy(compact=Compact(70_000)), reread=reread))


payback = Exercise(
    expected=lambda: _payback("cache_write_1h"),
    hint="Divide the extra cost of rewriting 60,000 tokens by the price of reading 20,000 from the cache.",
    working="60,000 × ($4.00 − $0.10) ÷ (20,000 × $0.10). A longer TTL makes every edit cost more.",
    misses=lambda: {
        _payback("cache_write_5m"): "That is the 5-minute write price. A 1-hour write costs twice the input.",
        _payback("cache_write_1h", but_read=False): (
            "Without the edit those 60,000 tokens would still have been read, so subtract the read price."
        ),
    },
)

compaction_bill = Exercise(
    expected=lambda: usd(input=180_000 + 23_000, output=3_500 + 1_000),
    hint="Add up the two iterations, then price input and output separately.",
    working="203,000 tokens in at $2 a million, and 4,500 out at $10. The iterations replace the top level.",
    misses=lambda: {
        usd(input=23_000, output=1_000): "The top level leaves out the pass for the summary.",
        usd(input=226_000, output=5_500): "The top level repeats the message. Count it once.",
    },
)

reading_again = Exercise(
    expected=lambda: _compacting(0.5),
    hint="Pass reread=0.5 to ctxlab.run_session, and add up the usd of its rows.",
    working="What is fetched again is written to the cache again, and brings the next compaction sooner.",
    misses=lambda: {_compacting(0): "That is an agent that never misses anything. Pass reread=0.5."},
)
