"""A Jupyter server extension that saves each of ctxlab's controls as its still picture or text.

A widget that is saved without its state reopens as an error. Installing ctxlab switches this on, and it
leaves every other widget alone.
"""

from collections.abc import Iterator
from typing import Any

WIDGET = "application/vnd.jupyter.widget-view+json"
HAS_STILL = "ctxlab_still"  # A key of the widget's view.


def freeze_widgets(notebook: Any) -> None:
    """Leave only the still version of every widget, for a reader with no kernel."""
    notebook["metadata"].pop("widgets", None)
    for data in _outputs(notebook):
        data.pop(WIDGET, None)


def keep_stills(model: dict[str, Any], **_: Any) -> None:
    if model.get("type") == "notebook" and not model["content"]["metadata"].get("widgets"):
        for data in _outputs(model["content"]):
            if HAS_STILL in data.get(WIDGET, ()):
                del data[WIDGET]


def _outputs(notebook: Any) -> Iterator[dict[str, Any]]:
    return (output.get("data", {}) for cell in notebook["cells"] for output in cell.get("outputs", []))


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(keep_stills)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]
