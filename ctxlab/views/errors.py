"""A mistake in the reader's input is told in one sentence."""

from traceback import walk_tb
from types import TracebackType
from typing import Any


def sentence(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def is_about_input(error: BaseException) -> bool:
    """A refusal by ctxlab or the API, or a file that ctxlab could not open. A bug needs its traceback."""
    packages = [
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_tb(error.__traceback__)
    ]
    if isinstance(error, OSError):  # Raised inside the standard library, on behalf of whoever called it.
        packages = [name for name in packages if name in ("ctxlab", "__main__")]
    raised_by_us = isinstance(error, ValueError | OSError) and packages[-1:] == ["ctxlab"]
    return raised_by_us or type(error).__module__.partition(".")[0] in ("ctxlab", "anthropic")


def short_errors() -> None:
    """In this notebook, show ctxlab's complaints about input as one sentence. `%tb` shows the traceback.

    The cell still fails, so a headless run does too. An error in your own code keeps its traceback.
    """
    from IPython.core.getipython import get_ipython

    if shell := get_ipython():
        shell.set_custom_exc((Exception,), _report)


def _report(
    shell: Any, kind: type, error: Exception, traceback: TracebackType, tb_offset: int | None = None
) -> None:
    if is_about_input(error):
        # IPython shows these lines in place of the traceback.
        vars(error)["_render_traceback_"] = lambda: [sentence(error)]
    shell.showtraceback((kind, error, traceback), tb_offset=tb_offset, running_compiled_code=True)
    vars(error).pop("_render_traceback_", None)
