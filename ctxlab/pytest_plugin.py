"""The fixtures `ctxlab_meter` and `ctxlab_baseline`. Every pytest run loads this, so it imports no more."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from inspect import iscoroutinefunction
from itertools import count
from typing import TYPE_CHECKING, Any
from zlib import crc32

import pytest

if TYPE_CHECKING:
    from ctxlab.sources.budget import Budget
    from ctxlab.testing import Meter

BASELINES = "ctxlab-baselines"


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


@pytest.fixture
def ctxlab_meter(request: pytest.FixtureRequest) -> Iterator[Callable[..., "Meter"]]:
    """Makes a `ctxlab.testing.Meter`, from the arguments of `ctxlab.connect`. The default is the simulator.

    Until the test ends, every client of the Python SDK sends through the newest meter, and the environment
    leads to its server and holds no real key. So the agent's own client, or a program that the test starts,
    is measured too, and cannot spend.
    """
    from ctxlab.sources.diversion import diverted
    from ctxlab.testing import Meter

    made: list[Meter] = []
    with (
        ExitStack() as meters,
        pytest.MonkeyPatch.context() as patch,
        diverted(lambda client: _stand_in_for(client, made)),
    ):

        def make(source: str = "simulated", **options: Any) -> Meter:
            if "budget_usd" in options or "budget" in options:
                raise ValueError("A test has no budget of its own. Pass --ctxlab-budget-usd to pytest.")
            if source == "live":
                if not request.config.getoption("ctxlab_live"):
                    pytest.skip("a live test needs --ctxlab-live and --ctxlab-budget-usd")
                options["budget"] = request.getfixturevalue("_ctxlab_budget")
            patch.undo()  # A second meter must not lead to the first.
            meter = meters.enter_context(Meter(source, **options))
            made.append(meter)
            wanted = meter.server.environment(os.environ)
            for name in os.environ.keys() - wanted.keys():
                patch.delenv(name)
            for name, value in wanted.items() - os.environ.items():
                patch.setenv(name, value)
            return meter

        yield make


def _stand_in_for(client: Any, meters: "list[Meter]") -> Any:
    """A client keeps its own way only if that leads to one of the meters, or cannot cost anything."""
    from ctxlab.sources.client import adapter_of

    with suppress(ValueError):  # It is not ctxlab's.
        source = adapter_of(client).source
        if source.name != "live" or any(source is adapter_of(meter.client).source for meter in meters):
            return client
    if not meters:
        pytest.fail("Not sent: call ctxlab_meter() before the agent makes a request.")
    if any(str(client.base_url).rstrip("/") == meter.server.url for meter in meters):
        return client
    return meters[-1].async_client if iscoroutinefunction(client.close) else meters[-1].client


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
