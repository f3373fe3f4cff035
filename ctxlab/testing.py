"""A cost test for an agent: run it through a `Meter`, then check what it sent."""

import json
import os
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import anthropic
import msgspec

from ctxlab.accounting.conversations import Tracker
from ctxlab.accounting.diagnose import Miss, around_difference, why_miss, why_not_shared
from ctxlab.accounting.parts import parse
from ctxlab.accounting.policies import at_least
from ctxlab.accounting.usage import cost, passes
from ctxlab.audit.bill import grouped
from ctxlab.audit.causes import Missed, every_miss
from ctxlab.audit.exchange import Detail, Exchange, billed, checked
from ctxlab.audit.readers.conversations import Conversations
from ctxlab.sources.budget import Budget
from ctxlab.sources.client import Client, adapter_of, async_client_for, client_for, make_source
from ctxlab.sources.pacing import SAME_PROCESS_HEADER, Paced
from ctxlab.sources.recordings import Query
from ctxlab.sources.source import Unsendable
from ctxlab.sources.traffic import Answered, Watched
from ctxlab.views.text import dollars

if TYPE_CHECKING:
    from ctxlab.sources.server import Server

BASELINE_VERSION = 1
_MISSES_NAMED = 3
_EXCERPT = 60  # Characters.


class Baseline(msgspec.Struct, frozen=True):
    format: Literal["ctxlab-baseline"]
    version: int
    source: str
    requests: int
    usd: Annotated[float, msgspec.Meta(ge=0, le=1e9)]
    hit_rate: Annotated[float, msgspec.Meta(ge=0, le=1)]
    peak_context: int
    repeats: int | None = None  # Older baselines do not say.


class Meter:
    """Clients and a server that share one source, and a count of all that goes through them.

        meter = Meter(replies="tests/recordings")
        run_my_agent(meter.client)
        meter.check(max_usd=0.02, min_hit_rate=0.7)

    It takes the arguments of `connect`, but the source is "simulated" unless you name another.
    """

    def __init__(self, source: str = "simulated", *, budget: Budget | None = None, **options: Any) -> None:
        """`budget` is one that several meters share, in place of `budget_usd`."""
        self.source, self._sizes = source, options.get("sizes")
        self.answered: list[Answered] = []
        self._transports: list[Watched] = []
        self._clock: Callable[[], float] = options.get("clock") or time.monotonic
        self._is_private = source != "simulated" or isinstance(options.get("replies"), Path | str)
        self._repeats_among: tuple[int, list[int]] = 0, []  # So many requests, and which of them repeat.
        self._exit, self._pid = ExitStack(), os.getpid()
        if budget:
            options["budget_usd"] = budget
        access = options.get("base_url"), options.pop("api_key", None), options.pop("repeat", None)
        shared = make_source(source, **options)
        if source == "simulated":
            shared = Paced(shared)
        self._shared, here = shared, {SAME_PROCESS_HEADER: "true"}
        client = client_for(shared, *access)
        for_tasks, self._for_server = async_client_for(shared, *access), async_client_for(shared, *access)
        http = anthropic.DefaultHttpxClient(transport=self._watch(client), trust_env=False)
        self.client = self._exit.enter_context(client.with_options(http_client=http, default_headers=here))
        async_http = anthropic.DefaultAsyncHttpxClient(transport=self._watch(for_tasks), trust_env=False)
        self.async_client = for_tasks.with_options(http_client=async_http, default_headers=here)

    def _watch(self, client: Client) -> Watched:
        self._transports.append(Watched(adapter_of(client), self._count, self._clock))
        return self._transports[-1]

    def _count(self, answered: Answered) -> None:
        if os.getpid() != self._pid:
            raise Unsendable("A forked process cannot add to the meter. Give it meter.server.url and .key.")
        self.answered.append(answered)

    @cached_property
    def server(self) -> "Server":
        """It has a `url` and a `key`, and runs from its first use until the meter is closed."""
        from ctxlab.sources.server import Server

        server = Server(self._for_server, self._watch(self._for_server), needs_key=self._is_private)
        return self._exit.enter_context(server)

    def __enter__(self) -> Self:
        if isinstance(self._shared, Paced):  # Only here is there an end at which to put the clock back.
            self._shared.skip = self._skip
            self._exit.callback(setattr, self._shared, "skip", None)
        return self

    def _skip(self, seconds: float) -> None:
        import time_machine

        if time_machine.traveller_stack:  # Perhaps the test's own, whose end would stop a newer one instead.
            traveller = time_machine.traveller_stack[-1]
            traveller.shift(seconds)
            self._exit.callback(traveller.shift, -seconds)
            return
        with suppress(RuntimeError):  # freezegun has stopped the clock, so no wait would change it.
            self._exit.enter_context(time_machine.travel(time.time() + seconds))

    def __exit__(self, *failure: object) -> None:
        self._exit.close()

    @property
    def usd(self) -> float:
        """At list prices, whether or not anything was paid."""
        return sum(cost(each.response) for each in self.answered)

    @property
    def hit_rate(self) -> float:
        """The share of all input tokens that were read from the cache, leaving out the `repeats`."""
        repeats = set(self.repeats)
        once = (each for number, each in enumerate(self._in_order(), start=1) if number not in repeats)
        usages = [usage for each in once for _, usage in passes(each.response)]
        return sum(usage.cache_read for usage in usages) / (sum(usage.prompt for usage in usages) or 1)

    @property
    def peak_context(self) -> int:
        """Tokens in the longest prompt."""
        return max((usage.prompt for each in self.answered for _, usage in passes(each.response)), default=0)

    @property
    def repeats(self) -> list[int]:
        """The requests, numbered from 1, that were sent again unchanged, as when a framework retries."""
        if self._repeats_among[0] != len(self.answered):
            answered = self._in_order()
            self._repeats_among = len(answered), _repeats(answered)
        return self._repeats_among[1]

    def __str__(self) -> str:
        models = ", ".join(dict.fromkeys(each.response["model"] for each in self.answered)) or "no model"
        return (
            f"{self.source.capitalize()}, {models}: {len(self.answered):,} requests, {dollars(self.usd, 4)}, "
            f"{self.hit_rate:.1%} read from the cache, peak context {self.peak_context:,} tokens."
            f" {self._about_repeats()}"
        ).rstrip()

    def _about_repeats(self) -> str:
        if not self.repeats:
            return ""
        answered = self._in_order()
        usd = dollars(sum(cost(answered[number - 1].response) for number in self.repeats), 4)
        return (
            f"Repeats of an earlier request: {len(self.repeats):,}, starting with request {self.repeats[0]}. "
            f"They cost {usd}, and are left out of the hit rate."
        )

    def check(
        self,
        *,
        max_usd: float | None = None,
        min_hit_rate: float | None = None,
        max_context: int | None = None,
    ) -> None:
        """Raise an AssertionError that explains itself, unless the traffic so far is within these limits."""
        __tracebackhide__ = True
        limits = {"max_usd": max_usd, "min_hit_rate": min_hit_rate, "max_context": max_context}
        if all(limit is None for limit in limits.values()):
            raise ValueError("Give at least one of max_usd, min_hit_rate and max_context.")
        at_least(0, **{name: limit for name, limit in limits.items() if limit is not None})
        if (min_hit_rate or 0) > 1:
            raise ValueError(f"min_hit_rate is a share from 0 to 1, not {min_hit_rate}.")
        faults = []
        if max_usd is not None and self.usd > max_usd:
            faults.append(f"The cost is {dollars(self.usd, 4)}, over the limit of {dollars(max_usd, 4)}.")
        if min_hit_rate is not None and self.hit_rate < min_hit_rate:
            faults.append(
                f"The cache hit rate is {self.hit_rate:.1%}, under the limit of {min_hit_rate:.1%}."
            )
        if max_context is not None and self.peak_context > max_context:
            faults.append(
                f"The peak context is {self.peak_context:,} tokens, over the limit of {max_context:,}."
            )
        self._fail_on(faults)

    def save_baseline(self, path: Path | str) -> None:
        __tracebackhide__ = True
        self._fail_on([])
        figures = len(self.answered), round(self.usd, 10), round(self.hit_rate, 10), self.peak_context
        baseline = Baseline("ctxlab-baseline", BASELINE_VERSION, self.source, *figures, len(self.repeats))
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(msgspec.json.format(msgspec.json.encode(baseline)) + b"\n")

    def compare(self, path: Path | str, tolerance: float = 0.05) -> None:
        """Check against a saved baseline. `tolerance` is a share of each figure; for the hit rate, of 100%.

        A fall fails too: the agent may have stopped early, and a stale baseline would hide a later rise.
        """
        __tracebackhide__ = True
        at_least(0, tolerance=tolerance)
        how = "run pytest with --ctxlab-save-baselines"
        if not Path(path).exists():
            raise AssertionError(f"There is no baseline at {path}. To save one, {how}.\n{self}")
        was, slack, faults = _read_baseline(Path(path)), tolerance + 1e-6, []
        if was.source != self.source:
            faults.append(f"The source is {self.source}, and the baseline's was {was.source}.")
        if abs(self.usd - was.usd) > slack * was.usd:
            faults.append(f"The cost is {dollars(self.usd, 4)}, and was {dollars(was.usd, 4)}.")
        if abs(self.hit_rate - was.hit_rate) > slack:
            faults.append(f"The cache hit rate is {self.hit_rate:.1%}, and was {was.hit_rate:.1%}.")
        if abs(self.peak_context - was.peak_context) > slack * was.peak_context:
            faults.append(f"The peak context is {self.peak_context:,} tokens, and was {was.peak_context:,}.")
        if was.repeats is not None and abs(len(self.repeats) - was.repeats) > slack * was.repeats:
            faults.append(f"The number of repeats is {len(self.repeats):,}, and was {was.repeats:,}.")
        self._fail_on(faults, f"If this change is meant, {how}.")

    def _fail_on(self, faults: list[str], *advice: str) -> None:
        __tracebackhide__ = True
        if refusal := next((each.refusal for each in self._transports if each.refusal), None):
            raise AssertionError(f"A request went unanswered, so the figures are too low: {refusal}")
        if not self.answered:
            raise AssertionError("No message went through the meter, so there is nothing to check.")
        if faults:
            raise AssertionError("\n".join([*faults, *self.explain(), str(self), *advice]))
        if self.repeats:
            warnings.warn(self._about_repeats(), stacklevel=3)

    def explain(self) -> list[str]:
        """Sentences on the first requests that missed the cache: what changed, and what that cost."""
        misses = sorted(self._misses(), key=lambda found: found[0].line)
        if not misses:
            sizes = [passes(each.response)[-1][1].prompt for each in self._in_order()]
            number = sizes.index(max(sizes)) + 1
            return [f"No miss of the cache was found. The longest request is number {number}."]
        lines = [
            f"Request {missed.line} missed the cache. {why}{_change(missed, why.where)}"
            for missed, why in misses[:_MISSES_NAMED]
        ]
        added = dollars(sum(why.usd for _, why in misses), 4)
        return [*lines, f"Misses: {len(misses):,}, which added {added}."]

    def _in_order(self) -> list[Answered]:
        return sorted(self.answered, key=attrgetter("at"))

    def _misses(self) -> Iterator[tuple[Missed, Miss]]:
        """Those that the audit finds in this traffic, each with its explanation."""
        conversations, exchanges = Conversations("blocks"), []
        for number, each in enumerate(self._in_order(), start=1):
            response = checked(each.response)
            detail = Detail(response, each.at, number)
            exchanges.append(Exchange("", "", "", "", each.at, *billed(response), detail=detail))
            conversations.place(exchanges[-1], detail, json.loads(each.request))
        for missed in every_miss(list(grouped(exchanges, attrgetter("thread")).values())):
            with suppress(ValueError):  # It cannot be counted offline.
                explain = why_not_shared if missed.is_opening else why_miss
                why = explain(missed.earlier, missed.request, max(missed.pause, 0), self._sizes)
                if why.lost_tokens:
                    yield missed, why


def _repeats(answered: list[Answered]) -> list[int]:
    """A request is needed once for each different conversation that goes on from it. The rest are repeats."""
    tracker, parents = Tracker[str](), dict[str, str | None]()
    sent: dict[str, list[int]] = defaultdict(list)
    for number, each in enumerate(answered, start=1):
        request = json.loads(each.request)
        key, place = Query.of("", "", request).key, tracker.find(request)
        tracker.add(place, each.response["content"], key, is_aside=request.get("max_tokens") == 0)
        parents.setdefault(key, place.parent)
        sent[key].append(number)
    conversations: Counter[str | None] = Counter()
    for key, parent in reversed(parents.items()):
        conversations[parent] += conversations[key] or 1
    return sorted(number for key, numbers in sent.items() for number in numbers[conversations[key] or 1 :])


def _change(missed: Missed, where: str | None) -> str:
    """The text of a block in both requests, around the first place where they differ."""
    parts = [*parse(missed.earlier).parts, *parse(missed.request).parts]
    texts = [part.data.get("text") or json.dumps(part.data) for part in parts if part.where == where]
    if len(texts) < 2:
        return ""
    old, new = around_difference(texts[0], texts[1], _EXCERPT)
    return f"\n    was: {old!r}\n    now: {new!r}"


def _read_baseline(path: Path) -> Baseline:
    try:
        saved = json.loads(path.read_bytes())
        if isinstance(saved, dict) and saved.get("version", BASELINE_VERSION) != BASELINE_VERSION:
            raise ValueError(f"version {saved['version']!r} needs a newer ctxlab")
        return msgspec.convert(saved, Baseline)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as a baseline: {error}.") from None
