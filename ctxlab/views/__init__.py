"""What every lesson shares: controls, computed prose, tables and the look of the figures."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ctxlab.views.controls import explore, menu, model_menu, number
    from ctxlab.views.differences import difference, difference_figure
    from ctxlab.views.errors import short_errors
    from ctxlab.views.prediction import predict
    from ctxlab.views.results import code, finding, say, show, table
    from ctxlab.views.style import origin
    from ctxlab.views.text import dollars

__all__ = [
    "code",
    "difference",
    "difference_figure",
    "dollars",
    "explore",
    "finding",
    "menu",
    "model_menu",
    "number",
    "origin",
    "predict",
    "say",
    "short_errors",
    "show",
    "table",
]

_HOMES = {
    "controls": ("explore", "menu", "model_menu", "number"),
    "differences": ("difference", "difference_figure"),
    "errors": ("short_errors",),
    "prediction": ("predict",),
    "results": ("code", "finding", "say", "show", "table"),
    "style": ("origin",),
    "text": ("dollars",),
}


def __getattr__(name: str) -> object:
    """Import on first use, so that a command can use `views.text` without loading matplotlib."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
