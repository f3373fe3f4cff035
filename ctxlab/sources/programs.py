"""Chooses the environment of every program that this process starts, and leaves `os.environ` alone.

A client that a wider fixture makes from `os.environ` may be meant for other tests too.
"""

import inspect
import multiprocessing.spawn
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from ctxlab.sources.patching import wrapped

type Environment = dict[str, str]
type _Change = Callable[[Environment], Environment]

_POPEN = inspect.signature(subprocess.Popen.__init__)


@contextmanager
def started_with(change: _Change, for_workers: _Change) -> Iterator[None]:
    """Meanwhile, a program gets `change(environment)` in place of the one that it would have had.

    The workers that `multiprocessing` starts without a plain fork get `for_workers(environment)`.
    """
    exported: set[str] = set()

    def changed(given: Mapping[Any, Any] | None = None) -> Environment:
        pairs = (os.environ if given is None else given).items()
        return change({os.fsdecode(name): os.fsdecode(value) for name, value in pairs})

    def export(wanted: Mapping[str, str]) -> None:
        """To the process's real environment, which `os.system` and native code pass on."""
        for name in {*exported, *os.environ} - wanted.keys():
            os.unsetenv(name)
        for name in filter(None, wanted):
            os.putenv(name, wanted[name])
        exported.update(wanted)

    def edit(edit_it: Callable[..., None], /, *arguments: Any) -> None:
        edit_it(*arguments)
        export(changed())

    def popen(start: Callable[..., None], /, *arguments: Any, **options: Any) -> None:
        call = _POPEN.bind(*arguments, **options)
        call.arguments["env"] = changed(call.arguments.get("env"))
        start(*call.args, **call.kwargs)

    def execute(start: Callable[..., Any], /, path: Any, argv: Any, env: Any, **options: Any) -> Any:
        return start(path, argv, changed(env), **options)

    def prepare(first_message: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        """A fork server's workers would have the environment that it started with."""
        return first_message(name) | {"ctxlab": _AdoptedOnArrival(for_workers(dict(os.environ)))}

    with ExitStack() as patches:
        patches.callback(export, os.environ)
        for owner, names, around in (
            (type(os.environ), ("__setitem__", "__delitem__"), edit),
            (subprocess.Popen, ("__init__",), popen),
            (os, {"execve", "posix_spawn", "posix_spawnp"} & vars(os).keys(), execute),
            (multiprocessing.spawn, ("get_preparation_data",), prepare),
        ):
            for name in names:
                patches.enter_context(wrapped(owner, name, around))
        export(changed())
        yield


class _AdoptedOnArrival(dict[str, str]):
    def __reduce__(self) -> tuple[Callable[[Environment], None], tuple[Environment]]:
        return _adopt, (dict(self),)


def _adopt(environment: Environment) -> None:
    os.environ.clear()
    os.environ.update(environment)
