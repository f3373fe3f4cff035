"""One look for every figure: shared colours, a title that states the point, and a line of origin."""

import base64
import io
import textwrap
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from ctxlab.accounting.models import as_of, find

# Okabe and Ito's palette, which stays distinct under colour blindness. The baseline is always grey.
GREY, BLUE, ORANGE, GREEN = "#7f7f7f", "#0072B2", "#E69F00", "#009E73"
RED, PURPLE, SKY, BLACK = "#D55E00", "#CC79A7", "#56B4E9", "#222222"
SERIES = (GREY, BLUE, ORANGE, GREEN, RED, PURPLE, SKY, BLACK)
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
DASHES = ("-", "--", "-.", ":")
USAGE_COLOURS = {
    "input": GREY,
    "cache_write_5m": ORANGE,
    "cache_write_1h": RED,
    "cache_read": BLUE,
    "output": GREEN,
}
KIND_COLOURS = {
    "tools": ORANGE,
    "system": GREY,
    "text": BLUE,
    "tool_use": SKY,
    "tool_result": RED,
    "image": PURPLE,
    "document": PURPLE,
    "thinking": BLACK,
    "compaction": GREEN,
    "output": GREEN,
}

_DPI = 96
_CAPTION_LINE = 0.15  # Inches.


class Picture(Figure):
    """A figure that a notebook shows with its alt text, with no help from pyplot."""

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        alt = str(self.get_label())
        return {"image/png": png(self), "text/plain": alt}, {"image/png": {"alt": alt}}


def figure(columns: int = 1, *, size: tuple[float, float] = (8.5, 4.2), **shared: Any) -> Any:
    """A figure and its axes, made without pyplot's global state. `shared` takes sharex and sharey."""
    made = Picture(figsize=size, dpi=_DPI, layout="constrained")
    FigureCanvasAgg(made)
    axes = made.subplots(1, columns, **shared)
    for ax in made.axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25, linewidth=0.6)
        ax.set_axisbelow(True)
    return made, axes


def line_style(index: int) -> dict[str, Any]:
    """Colour, marker and dashes of a figure's nth line. Index 0 is the baseline."""
    return {
        "color": SERIES[index % len(SERIES)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": DASHES[index % len(DASHES)],
        "markersize": 4.5,
    }


def interval(
    ax: Axes, at: Any, low: Any, high: Any, colour: str, *, shape: Literal["bars", "band", "across"] = "bars"
) -> None:
    """Draw intervals from `low` to `high`: as upright bars, as a band along a line, or across at heights."""
    if shape == "band":
        ax.fill_between(at, low, high, color=colour, alpha=0.15, linewidth=0)
    else:
        lines = ax.vlines if shape == "bars" else ax.hlines
        lines(at, low, high, color=colour, linewidth=0.9)


def label_lines(ax: Axes, ends: Mapping[str, tuple[float, float, str]]) -> None:
    """Name each line beside its (x, y, colour) end, moving labels apart. Call it once the limits are set."""
    to_share = ax.transScale + ax.transLimits
    ax.autoscale_view()
    shares = {name: float(to_share.transform((x, y))[1]) for name, (x, y, _) in ends.items() if y == y}
    names, gap = sorted(shares, key=shares.__getitem__), 0.055
    heights: list[float] = []
    for name in names:
        heights.append(max(shares[name], heights[-1] + gap if heights else 0.02))
    for rank, (name, height) in enumerate(zip(names, heights, strict=True)):
        x, _, colour = ends[name]
        place = (x, min(height, 1 - gap * (len(names) - 1 - rank)))
        offset: dict[str, Any] = {"xytext": (7, 0), "textcoords": "offset points", "annotation_clip": False}
        ax.annotate(
            name,
            place,
            xycoords=ax.get_xaxis_transform(),
            color=colour,
            va="center",
            parse_math=False,
            **offset,
        )


def name_lines(ax: Axes) -> None:
    """`label_lines` for each line that was plotted with a label."""
    named: list[Any] = ax.get_legend_handles_labels()[0]
    label_lines(ax, {line.get_label(): (*line.get_xydata()[-1], line.get_color()) for line in named})


def legend(ax: Axes) -> None:
    """Of every line and bar with a label, even one that matplotlib would hide or read as a formula."""
    shown: list[Any] = [*ax.lines, *ax.containers]
    for label in ax.legend(shown, [each.get_label() for each in shown], frameon=False).get_texts():
        label.set_parse_math(False)


def heading(ax: Axes, words: str) -> None:
    """The name of one panel."""
    ax.set_title(words, fontsize=10, loc="left", parse_math=False)


def in_tokens(axis: Axis) -> None:
    """Tick labels such as 500, 8k and 1M."""
    _format(axis, lambda n: f"{n / 1e6:g}M" if n >= 1e6 else f"{n / 1e3:g}k" if n >= 1e3 else f"{n:g}")


def in_dollars(axis: Axis) -> None:
    """Tick labels such as $2, $0.50 and $0.005."""

    def label(usd: float) -> str:
        decimals = len(f"{usd:.6f}".rstrip("0").partition(".")[2])
        return f"{'−' if usd < 0 else ''}\\${abs(usd):,.{decimals and max(decimals, 2)}f}"

    _format(axis, label)


def in_percent(axis: Axis) -> None:
    """For values from 0 to 1."""
    _format(axis, lambda share: f"{share:.0%}")


def _format(axis: Axis, text: Any) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: text(value)))
    axis.set_minor_formatter(NullFormatter())


def origin(rows: pd.DataFrame) -> str:
    """Where a table of results came from, such as "Recorded: smollm2-360m (not Claude)"."""
    sources = sorted({part for source in rows["source"] for part in source.split(" + ")})
    names = sorted({part for name in rows["model"] for part in name.split(" + ")})
    warning = "" if all(map(_is_claude, names)) else " (not Claude)"
    return f"{' + '.join(sources).capitalize()}: {', '.join(names)}{warning}"


def _is_claude(name: str) -> bool:
    facts = find(name)
    return facts.is_claude if facts else name.startswith("claude")


def finish(made: Figure, title: str, caption: str) -> Figure:
    """Add the title, and a caption with the source and model that stays with a pasted image."""
    width, height = made.get_size_inches()
    title = textwrap.fill(title, int(width * 10))
    made.suptitle(title, x=0.01, ha="left", fontsize=12, fontweight="bold", parse_math=False)
    lines = _signed(caption, width)
    made.text(0.01, 0.01, "\n".join(lines), fontsize=8, color="#555555", va="bottom", parse_math=False)
    room = (len(lines) * _CAPTION_LINE + 0.05) / height
    made.set_layout_engine("constrained", rect=(0, room, 1, 1 - room))
    made.set_label(f"{' '.join(title.split())}. {caption}")
    return made


def caption_axes(ax: Axes, caption: str) -> None:
    """The line of origin, for an axes in a figure that is not ours to lay out."""
    width = ax.bbox.width / ax.figure.dpi
    ax.set_title(
        "\n".join(_signed(caption, width)), loc="left", fontsize=8, color="#555555", parse_math=False
    )


def _signed(caption: str, inches: float) -> list[str]:
    return textwrap.wrap(
        f"{caption.rstrip('.')}. ctxlab, facts as of {as_of()}.", max(int(inches * 15.5), 20)
    )


class _Canvas(FigureCanvasAgg):
    """Figures of one size share a renderer, which remembers the size of each text it has measured."""

    _renderer_for = staticmethod(lru_cache(maxsize=8)(RendererAgg))

    def get_renderer(self) -> RendererAgg:
        return self._renderer_for(*self.get_width_height(physical=True), self.figure.dpi)


def png(made: Figure) -> str:
    """The figure as base64."""
    data = io.BytesIO()
    # `savefig` would draw everything twice, which a slider makes the reader wait for.
    canvas: FigureCanvasAgg = _Canvas(made)
    canvas.print_png(data, metadata={"Software": None}, pil_kwargs={"compress_level": 3})
    return base64.b64encode(data.getvalue()).decode()
