"""Keeps every test, and every process it starts, away from real credentials and the user's data."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from ctxlab.accounting import models
from ctxlab.commands.notebooks import own_kernel

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    """Done here and not in a fixture, so that it also holds for the kernels that nbval starts."""
    cleanup = ExitStack()
    config.add_cleanup(cleanup.close)
    patch = cleanup.enter_context(pytest.MonkeyPatch.context())
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "CLAUDE"))]:
        patch.delenv(name)
    home = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    for name in ("HOME", "USERPROFILE", "APPDATA", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "CTXLAB_HOME"):
        patch.setenv(name, home)
    cleanup.enter_context(own_kernel())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes a whole file, so that what its tests share is loaded once. Lessons go one by one."""
    for item in items:
        if item.path.parent.name != "claims" and item.path.name != "test_live_lessons.py":
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CTXLAB_HOME", str(tmp_path_factory.mktemp("data")))
    models._known.cache_clear()


@pytest.fixture(scope="session")
def shared():
    """Other people's data, which is kept beside the checkout and is no part of it."""
    folder = Path(__file__).parents[1] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return folder


@pytest.fixture
def server():
    from loopback import Server

    with Server() as running:
        yield running
