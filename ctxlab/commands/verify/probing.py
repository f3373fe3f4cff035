"""Put the same requests to a server and to the simulator, and see whether both show the same thing."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import anthropic

from ctxlab.accounting import models
from ctxlab.accounting.content import Json
from ctxlab.accounting.prompt import TTL
from ctxlab.accounting.tokens import text_tokens
from ctxlab.accounting.usage import Usage
from ctxlab.sources.budget import BudgetExceeded
from ctxlab.sources.client import connect
from ctxlab.sources.simulated import Clock
from ctxlab.sources.wire import error_message

type Seen = str | int  # Words must match. A number is tokens, and must be within 2% or 5.

SETTLE_SECONDS = 2  # Requests sent back to back are known to miss now and then.
LATEST_SECONDS = 20  # A timed request that is later than this could miss for that reason.
_FILLER = " The parcel left the depot on time."


class Unsettled(Exception):
    """The probe could not set up what it needed, so it shows nothing about the rule."""


class WallClock:
    __call__ = staticmethod(time.time)  # Unlike `monotonic`, it runs on while a laptop sleeps.
    sleep = staticmethod(time.sleep)


@dataclass(frozen=True)
class Bench:
    """One probe's means of asking. Its `label` is in every request, so each starts cold and none replays."""

    client: anthropic.Anthropic
    model: str
    clock: Clock | WallClock
    label: str

    def text(self, tokens: int, name: str = "") -> str:
        return name + _FILLER * max(round(tokens / text_tokens(_FILLER * 10, self.model) * 10), 1)

    def prefix(self) -> str:
        """Text of this probe's own that is long enough to cache."""
        return self.text(models.model(self.model).min_cacheable + 200, self.label)

    def request(self, *later: Json, **fields: Any) -> Json:
        messages = [{"role": "user", "content": f"Run {self.label}. Say OK."}, *later]
        return {"model": self.model, "max_tokens": 1, "messages": messages} | fields

    def send(self, request: Json) -> Json:
        reply: Json = self.client.beta.messages.create(**request).to_dict(mode="json")
        if reply["stop_reason"] == "refusal":
            raise Unsettled("the model declined the request")
        return reply

    def usage(self, request: Json) -> Usage:
        return Usage.from_api(self.send(request)["usage"])

    def write(self, request: Json) -> int:
        """Send a request that must go into the cache, and return how many of its tokens did."""
        usage = self.usage(request)
        if not usage.cached:
            raise Unsettled("the first request was not cached")
        self.clock.sleep(SETTLE_SECONDS)
        return usage.cached

    def reads(self, request: Json) -> str:
        return "hit" if self.usage(request).cache_read else "miss"

    def takes(self, request: Json) -> str:
        try:
            self.send(request)
        except anthropic.BadRequestError:
            self.send(self.request())  # An empty account gives a 400 to everything.
            return "400"
        return "accepted"


class Probe(NamedTuple):
    name: str
    assumption: str
    look: Callable[[Bench], Seen]


class Timed(NamedTuple):
    """One prefix, sent at each of these seconds with this TTL. The last request hits or misses."""

    name: str
    assumption: str
    sends: Sequence[tuple[int, TTL]]


class Finding(NamedTuple):
    name: str
    assumption: str
    simulated: Seen | None
    observed: Seen | None
    verdict: Literal["holds", "differs", "not settled", "does not apply"]
    why: str = ""


def settle(
    client: anthropic.Anthropic, model: str, probes: Sequence[Probe | Timed], clock: Clock | WallClock
) -> Iterator[Finding]:
    """A finding for each probe. One that the simulator refuses on this model is not sent."""
    run, simulated_clock = uuid.uuid4().hex[:12], Clock()
    simulator = connect("simulated", clock=simulated_clock)
    predicted = dict(_observe(probes, Bench(simulator, model, simulated_clock, run)))
    applicable = [probe for probe in probes if not isinstance(predicted[probe.name], Exception)]
    assumptions = {probe.name: probe.assumption for probe in probes}
    for name, seen in _observe(applicable, Bench(client, model, clock, run)):
        ours = predicted.pop(name)
        assert not isinstance(ours, Exception)
        if isinstance(seen, Exception):
            yield Finding(name, assumptions[name], ours, None, "not settled", _reason(seen))
        else:
            yield Finding(name, assumptions[name], ours, seen, "holds" if _agree(ours, seen) else "differs")
    for name, refusal in predicted.items():
        yield Finding(name, assumptions[name], None, None, "does not apply", _reason(refusal))


def _agree(ours: Seen, theirs: Seen) -> bool:
    if isinstance(ours, int) and isinstance(theirs, int):
        return abs(ours - theirs) <= max(0.02 * theirs, 5)
    return ours == theirs


def _reason(error: object) -> str:
    return error_message(getattr(error, "body", None)) or str(error)


_FAILURES = (Unsettled, BudgetExceeded, anthropic.APIError)


def _observe(probes: Sequence[Probe | Timed], bench: Bench) -> Iterator[tuple[str, Seen | Exception]]:
    """The timed probes come last and share their waiting, so that nothing else can make them late."""

    def bench_for(name: str) -> Bench:
        return replace(bench, label=f"{bench.label} {name}")

    for probe in probes:
        if isinstance(probe, Probe):
            try:
                yield probe.name, probe.look(bench_for(probe.name))
            except _FAILURES as error:
                yield probe.name, error

    waiting = {probe.name: list(probe.sends) for probe in probes if isinstance(probe, Timed)}
    began: dict[str, float] = {}
    while waiting:
        now = bench.clock()
        due, name = min((began.get(name, now) + sends[0][0], name) for name, sends in waiting.items())
        bench.clock.sleep(max(due - now, 0))
        own, (_, ttl) = bench_for(name), waiting[name].pop(0)
        request = own.request(system=[marked(own.prefix(), ttl)])
        try:
            if name not in began:
                began[name] = bench.clock()
                own.write(request)
                continue
            seen = own.reads(request)
            if bench.clock() > due + LATEST_SECONDS:
                raise Unsettled("a request was answered too late to show anything")
            if waiting[name] and seen == "miss":
                raise Unsettled("a request missed before the one that was to be tested")
            if not waiting[name]:
                del waiting[name]
                yield name, seen
        except _FAILURES as error:
            del waiting[name]
            yield name, error


def marked(text: str, ttl: TTL = "5m") -> Json:
    return {"type": "text", "text": text, "cache_control": {"type": "ephemeral", "ttl": ttl}}
