"""Controls over a plain function.

They redraw an HTML widget, because papermill can stall on an `Output` widget, which also hides errors.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from html import escape
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython
from IPython.display import display
from traitlets import TraitError

from ctxlab.accounting import models
from ctxlab.views.errors import is_about_input, sentence
from ctxlab.views.results import Shown, parts_of, say
from ctxlab.views.text import typed_number, without_math

_WIDGET = "application/vnd.jupyter.widget-view+json"


class Panel(widgets.VBox):  # type: ignore[misc]
    """Widgets with a still picture or text, which is what a reader with no kernel sees."""

    def __init__(self, children: Sequence[Any], still: Mapping[str, str]) -> None:
        super().__init__(list(children))
        self._still = dict(still)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        bundle = super()._repr_mimebundle_(**options)
        bundle[_WIDGET]["ctxlab_still"] = True  # For commands/stills.py, which saves only the still.
        return {**bundle, **self._still}


def remember(control: Any, *key: Hashable) -> None:
    """Give a control the value that the reader last gave it in this kernel, so a rerun loses nothing."""
    if (shell := get_ipython()) is None:
        return
    typed, key = shell.meta.setdefault("ctxlab_typed", {}), (*key, control.value)  # A new default wins.
    with suppress(TraitError):  # That option is no longer offered.
        control.value = typed.get(repr(key), control.value)
    control.observe(lambda change: typed.update({repr(key): change.new}), "value")


class Number(widgets.HBox):  # type: ignore[misc]
    """A box for any number from `low` to `high`. The box holds the value; a slider only types into it."""

    def __init__(self, start: float, low: float, high: float, stops: Sequence[float]) -> None:
        self.low, self.high, self.whole = low, high, isinstance(start, int)
        self.box = widgets.Text(_written(start), continuous_update=False)
        self.stops, self.following = sorted(stops), False
        sliders = []
        if stops:
            self.slider = widgets.IntSlider(max=len(stops) - 1, readout=False, continuous_update=False)
            self._follow_box()
            self.slider.observe(self._slide, "value")
            self.box.observe(self._follow_box, "value")
            sliders.append(self.slider)
        super().__init__([self.box, *sliders], layout={"flex_flow": "row wrap"})

    @property
    def value(self) -> float:
        value = typed_number(self.box.value)
        if not self.low <= value <= self.high or (self.whole and value % 1):
            raise ValueError(
                f"{self.box.description.capitalize()} must be a {'whole ' * self.whole}number from "
                f'{_written(self.low)} to {_written(self.high)}, not "{self.box.value[:40]}".'
            )
        return int(value) if self.whole else value

    @value.setter
    def value(self, value: float | str) -> None:
        self.box.value = value if isinstance(value, str) else _written(value)

    def _slide(self, _: object) -> None:
        if not self.following:
            self.value = self.stops[self.slider.value]

    def _follow_box(self, _: object = None) -> None:
        try:
            distances = [abs(stop - self.value) for stop in self.stops]
        except ValueError:  # The result says what is wrong with it.
            return
        self.following = True
        self.slider.value = distances.index(min(distances))
        self.following = False


def _written(value: float) -> str:
    return re.sub(r"^-?[1-9]\d{0,2}\.\d{3}$", r"\g<0>0", f"{value:,.12g}")  # 1.125 could be read as 1125.


def number(start: float, low: float, high: float, *, slider: Sequence[float] = ()) -> Number:
    """A box that takes any number from `low` to `high`, and only whole ones if `start` is an int.

    `slider` adds a slider over those handy values.
    """
    return Number(start, low, high, slider)


def menu(values: Sequence[Any] | Mapping[str, Any], start: Any = None) -> Any:
    """A choice among values, or among {label: value}. It opens at `start`, or else at the first."""
    options = list(values.items()) if isinstance(values, Mapping) else [(str(v), v) for v in values]
    if start is not None and start not in [value for _, value in options]:
        raise ValueError(f"{start!r} is not one of {', '.join(label for label, _ in options)}.")
    return widgets.Dropdown(options=options, value=options[0][1] if start is None else start)


def model_menu(start: str = "claude-sonnet-5-6", where: Callable[[models.Model], bool] | None = None) -> Any:
    """A choice among `start` and the Claude models in service, or those of them that `where` accepts."""
    served = [facts for facts in models.models() if facts.status in ("current", "served")]
    names = [facts.id for facts in served if where is None or where(facts)]
    return menu(names if start in names else [start, *names], start)


class Explorer:
    """A function's result under its controls. `result` is what the function last returned."""

    def __init__(self, function: Callable[..., Any], controls: Mapping[str, Any]) -> None:
        self.function, self.controls = function, controls
        self.view, self._stills = widgets.HTML(), list[Any]()
        fields = {name: each.box if isinstance(each, Number) else each for name, each in controls.items()}
        defaults = [field.value for field in fields.values()]
        for name, field in fields.items():
            field.description = name.replace("_", " ")
            field.style.description_width = "13em"
            field.layout.width = "27em"
            remember(field, function.__name__, *controls, name)
            field.observe(self._redraw, "value")
        # With its own defaults, a function that fails is a bug, and must fail the cell.
        if defaults == [field.value for field in fields.values()]:
            self._draw()
        else:
            self._redraw()

    def values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    def _draw(self) -> None:
        self.result = self.function(**self.values())
        self._show([_bundle(part) for part in parts_of(self.result)])

    def _redraw(self, _: object = None) -> None:
        try:
            self._draw()
        except Exception as error:  # Raised from a callback, it would reach only Jupyter's log.
            is_refusal = isinstance(error, ValueError) or is_about_input(error)
            self._show([_bundle(say("**{problem}**", problem=error if is_refusal else sentence(error)))])
        # What is saved with the notebook, and shown after a reload, follows the controls.
        html = "".join(map(_html, [self._settings(), *self._parts]))
        for number, still in enumerate(self._stills):
            still.update(Panel([], {"text/html": "" if number else html, "text/plain": ""}))

    def _settings(self) -> dict[str, str]:
        typed = ", ".join(f"{name.replace('_', ' ')} {_label(each)}" for name, each in self.controls.items())
        return _bundle(say("Settings: {typed}. Run this cell to change them.", typed=typed))

    def _show(self, parts: list[dict[str, str]]) -> None:
        self._parts, html = parts, "".join(map(_html, parts))
        self.view.value = without_math(
            f'<div class="jp-RenderedHTMLCommon" style="line-height:1.5">{html}</div>'
        )

    def _ipython_display_(self) -> None:
        """The widgets, and then each part's still behind an empty widget, which hides it from a live reader.

        A figure needs an output of its own: inside HTML, nbval would compare its bytes.
        """
        display(Panel([*self.controls.values(), self.view], {"text/plain": ""}))
        for still in (self._settings(), *self._parts):
            alt = {"image/png": {"alt": still["text/plain"]}} if "image/png" in still else {}
            self._stills.append(display(Panel([], still), metadata=alt, display_id=True))


def explore(function: Callable[..., Any], **controls: Any) -> Explorer:
    """Show what `function` returns, with a `number`, `menu` or `model_menu` for each named argument.

    It may return a figure, a DataFrame, a string, a `say`, `table` or `code`, or a tuple of these.
    If it raises a ValueError, the reader sees that sentence in place of the result.
    """
    return Explorer(function, controls)


def _label(control: Any) -> str:
    return str(control.box.value if isinstance(control, Number) else control.label)


def _bundle(part: Any) -> dict[str, str]:
    if isinstance(part, Shown):
        return {"text/html": part._repr_html_(), "text/plain": part.text}
    return dict(part._repr_mimebundle_()[0])


def _html(bundle: Mapping[str, str]) -> str:
    if "image/png" not in bundle:
        return bundle["text/html"]
    source = f"data:image/png;base64,{bundle['image/png']}"
    return f'<img style="max-width:100%" alt="{escape(bundle["text/plain"])}" src="{source}">'
