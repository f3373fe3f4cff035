"""Gives each test the lesson that it is about, executed once however many tests and workers ask for it."""

import re

import pytest
from executed import Lesson, execute
from filelock import FileLock

from ctxlab.commands.notebooks import find


def number_of(item):
    """test_03_caching.py is about lesson 03. Elsewhere, parametrize `lesson` indirectly with a number."""
    if named := re.match(r"test_(\d\d)_", item.path.name):
        return named[1]
    return item.callspec.params["lesson"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `--dist loadgroup`, no worker then waits for a lesson that another is executing."""
    for item in items:
        if "lesson" in getattr(item, "fixturenames", ()) and item.path.parent.name == "claims":
            item.add_marker(pytest.mark.xdist_group(f"lesson-{number_of(item)}"))


@pytest.fixture(scope="session")
def executed(tmp_path_factory, worker_id):
    """A function from a lesson's number to that lesson, executed with its default parameters."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base if worker_id == "master" else base.parent

    def lesson(number):
        notebook = find(number)
        folder = shared_by_workers / f"executed-{notebook.stem}"
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                execute(notebook, folder)
        return Lesson(notebook, folder)

    return lesson


@pytest.fixture
def lesson(request, executed):
    return executed(number_of(request.node))
