"""The fixtures `ctxlab_meter` and `ctxlab_baseline`. Every pytest run loads this, so it imports no more."""

import math
import os
import re
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, suppress
from inspect import iscoroutinefunction
from itertools import count
from mmap import mmap
from typing import TYPE_CHECKING, Any, NoReturn
from zlib import crc32

import pytest

if TYPE_CHECKING:
    from ctxlab.sources.budget import Budget
    from ctxlab.sources.server import Server
    from ctxlab.testing import Meter

BASELINES = "ctxlab-baselines"
_REFUSAL_BYTES = 1_000


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ctxlab", "cost tests for agents").addoption
    add("--ctxlab-save-baselines", action="store_true", help="save the baselines instead of comparing")
    add("--ctxlab-live", action="store_true", help="run the tests that ask for a live meter")
    add(
        "--ctxlab-budget-usd", type=float, metavar="X", help="the most that all live tests together may spend"
    )


def pytest_configure(config: pytest.Config) -> None:
    limit = config.getoption("ctxlab_budget_usd")
    if config.getoption("ctxlab_live") and not (limit is not None and 0 <= limit < math.inf):
        raise pytest.UsageError("--ctxlab-live needs --ctxlab-budget-usd, a number of dollars, zero or more.")


@pytest.fixture(scope="session")
def _ctxlab_budget(pytestconfig: pytest.Config) -> "Budget":
    from ctxlab.sources.budget import Budget

    limit = pytestconfig.getoption("ctxlab_budget_usd")
    if worker := getattr(pytestconfig, "workerinput", None):
        # xdist's workers get equal shares. One that replaces a crashed worker cannot know what that spent.
        is_replacement = int(re.sub(r"\D", "", worker["workerid"]) or 0) >= worker["workercount"]
        limit = 0 if is_replacement else limit / worker["workercount"]
    return Budget(limit)


class _CostTest(ExitStack):
    """What holds while a test that uses `ctxlab_meter` is set up, runs and is torn down."""

    def __init__(self) -> None:
        from ctxlab.sources.diversion import diverted
        from ctxlab.sources.fence import fenced, programs_fenced
        from ctxlab.sources.proxy import RunningTest

        super().__init__()
        self.meters: list[Meter] = []
        self.refused_hosts: set[str] = set()  # Those that other programs tried to reach.
        # Kept, since an agent or a thread may swallow the error. A forked worker shares this memory.
        self._refusal, self._pid = mmap(-1, _REFUSAL_BYTES), os.getpid()
        self._servers: list[Server] = []
        self.enter_context(diverted(self._stand_in_for))
        self.enter_context(fenced(self._refuse_post, lambda: any(m.source == "live" for m in self.meters)))
        self._proxy = self.enter_context(programs_fenced(RunningTest(self._servers, self._note_program)))

    def add(self, meter: "Meter") -> None:
        self.meters.append(self.enter_context(meter))
        self._servers.append(meter.server)

    def take_refusal(self) -> str:
        refusal, self._refusal[:] = self._refusal[:], bytes(_REFUSAL_BYTES)
        return refusal.rstrip(b"\0").decode(errors="ignore")

    def _note(self, why: str) -> None:
        self._refusal[:] = why.encode().ljust(_REFUSAL_BYTES, b"\0")[:_REFUSAL_BYTES]

    def _note_program(self, host: str | None) -> None:
        """A call to the API is only refused: it may be a program's telemetry, which a tunnel hides."""
        if host:
            self.refused_hosts.add(host)
        else:
            self._note("Not sent: call ctxlab_meter() before another process makes a request.")

    def _refuse(self, why: str) -> NoReturn:
        self._note(refusal := f"Not sent: {why}")
        if os.getpid() != self._pid:  # A pool waits for ever for a worker that pytest's own error has ended.
            raise RuntimeError(refusal)
        pytest.fail(refusal)

    def _refuse_post(self, host: str) -> None:
        self._refuse(f"this test calls {host} itself. Point that code at meter.server.url and .key.")

    def _stand_in_for(self, client: Any) -> Any:
        """A client keeps its own way only if that leads to one of the meters, or cannot cost anything."""
        from anthropic import Anthropic, AsyncAnthropic

        from ctxlab.sources.client import adapter_of
        from ctxlab.sources.diversion import in_place_of
        from ctxlab.sources.pacing import SAME_PROCESS_HEADER

        source = None
        with suppress(ValueError):  # It is not ctxlab's.
            source = adapter_of(client).source
        own = next((each for each in self.meters if adapter_of(each.client).source is source), None)
        served = next((m for m in self.meters if str(client.base_url).rstrip("/") == m.server.url), None)
        if source and not own and source.name != "live":
            return client
        is_async = iscoroutinefunction(client.close)
        if os.getpid() != self._pid:  # A fork's copy of a meter would count, and spend, by itself.
            kind = AsyncAnthropic if is_async else Anthropic
            return in_place_of(client, kind(base_url=self._proxy.url, api_key=self._proxy.key))
        if not self.meters:
            self._refuse("call ctxlab_meter() before the agent, or a fixture, makes a request.")
        if own:
            return client
        if served:
            headers = {SAME_PROCESS_HEADER: "true", "x-api-key": served.server.key}
            return client.with_options(default_headers=headers)
        return in_place_of(client, self.meters[-1].async_client if is_async else self.meters[-1].client)


_COST_TEST = pytest.StashKey[_CostTest]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    """Here and not in the fixture, since other fixtures may come before it."""
    _end_cost_test(item)  # A plugin that reruns a failed test sets it up again.
    if "ctxlab_meter" in getattr(item, "fixturenames", ()):
        item.stash[_COST_TEST] = _CostTest()
    yield from _reporting_refusals(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    yield from _reporting_refusals(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None]:
    yield from _reporting_refusals(item)


def _reporting_refusals(item: pytest.Item) -> Generator[None]:
    """Fails a phase of the test that swallowed a refusal."""
    try:
        yield
    finally:
        test = item.stash.get(_COST_TEST, None)
        refusal = test.take_refusal() if test else ""
    while test and test.refused_hosts:
        host = test.refused_hosts.pop()
        item.warn(pytest.PytestWarning(f"A program's call to {host} was refused, and is not measured."))
    if refusal:
        pytest.fail(refusal)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    try:
        return (yield)
    finally:
        _end_cost_test(item)


def _end_cost_test(item: pytest.Item) -> None:
    if test := item.stash.get(_COST_TEST, None):
        del item.stash[_COST_TEST]
        test.close()


@pytest.fixture
def ctxlab_meter(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Callable[..., "Meter"]:
    """Makes a `ctxlab.testing.Meter`, from the arguments of `ctxlab.connect`. The default is the simulator.

    Until the test ends, every client of the Python SDK sends through the newest meter, and the environment
    leads to its server and holds no real key. So the agent's own client, or a program that the test starts,
    is measured too, and cannot spend.
    """
    from ctxlab.testing import Meter

    if _COST_TEST not in request.node.stash:  # It was asked for by `getfixturevalue`.
        request.node.stash[_COST_TEST] = _CostTest()
    test = request.node.stash[_COST_TEST]
    replaced: dict[str, str | None] = {}

    def set_variables(values: Mapping[str, str | None]) -> None:
        """With the test's own `monkeypatch`. A second one could be undone out of turn."""
        for name, value in values.items():
            monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, value)

    def make(source: str = "simulated", **options: Any) -> Meter:
        nonlocal replaced
        if "budget_usd" in options or "budget" in options:
            raise ValueError("A test has no budget of its own. Pass --ctxlab-budget-usd to pytest.")
        if source == "live":
            if not request.config.getoption("ctxlab_live"):
                pytest.skip("a live test needs --ctxlab-live and --ctxlab-budget-usd")
            options["budget"] = request.getfixturevalue("_ctxlab_budget")
        set_variables(replaced)  # A second meter must not lead to the first.
        test.add(meter := Meter(source, **options))
        wanted = meter.server.environment(os.environ)
        replaced = {name: os.environ.get(name) for name, _ in wanted.items() ^ os.environ.items()}
        set_variables({name: wanted.get(name) for name in replaced})
        return meter

    return make


@pytest.fixture
def ctxlab_baseline(request: pytest.FixtureRequest) -> Callable[..., None]:
    """`ctxlab_baseline(meter, tolerance=0.05)` compares a meter with this test's saved baseline."""
    test = request.node.nodeid.partition("::")[2].replace("::", ".")
    name = re.sub(r"[^a-z0-9_.-]+", "-", test.lower())[:100]
    if name != test:  # Two tests must not share a file, on a disk that ignores case either.
        name += f"{crc32(test.encode()):08x}"
    folder, numbers = request.path.parent / BASELINES / request.path.stem, count(1)

    def compare(meter: "Meter", tolerance: float = 0.05) -> None:
        __tracebackhide__ = True
        number = next(numbers)
        path = folder / (f"{name}.json" if number == 1 else f"{name}.{number}.json")
        if request.config.getoption("ctxlab_save_baselines"):
            meter.save_baseline(path)
        else:
            meter.compare(path, tolerance)

    return compare
