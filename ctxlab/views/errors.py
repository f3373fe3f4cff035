"""A mistake in the reader's input is told in one sentence."""

from types import TracebackType
from typing import Any


def sentence(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def is_about_input(error: BaseException) -> bool:
    """A bad value, a missing file, or a refusal by ctxlab or the API. For a bug, the traceback is of use."""
    package = type(error).__module__.partition(".")[0]
    return isinstance(error, ValueError | OSError) or package in ("ctxlab", "anthropic")


def short_errors() -> None:
    """In this notebook, show a mistake in the input as one sentence. `%tb` then shows its traceback.

    The cell still fails, so a headless run does too.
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
