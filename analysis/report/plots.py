# SPDX-License-Identifier: MIT
"""The plots. They are laid out by hand, in inches: automatic layout would draw each one twice."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator
from numpy.typing import NDArray

from timecapsule.analysis.direction import SERVER, STACKS, Direction, Segment
from timecapsule.analysis.distribution import Distribution
from timecapsule.analysis.patterns import Change
from timecapsule.analysis.units import counted, format_ns, format_share, unit_for

# Okabe and Ito's colours, which stay apart for readers who are colour-blind.
COLOURS = {
    "guest": "#56b4e9",
    "hypervisor": "#d55e00",
    "backend": "#e6b422",
    "host": "#009e73",
    "wire": "#8064a2",
    SERVER: "#a0a6ad",
}
_LINES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#999999")
_WIDTH = 10.0
_DPI = 120
_COLUMNS, _ROWS = 1092, 204
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "timecapsule",
}


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    svg: bytes
    png: bytes


@dataclass(frozen=True)
class Curve:
    label: str
    distribution: Distribution


def render(name: str, caption: str, draw: Callable[[], Figure]) -> Plot:
    svg, png = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = draw()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        figure.savefig(png, format="png", dpi=_DPI, pil_kwargs={"compress_level": 2})
    return Plot(name, caption, svg.getvalue(), png.getvalue())


def _place(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    wide, tall = figure.get_size_inches()
    return figure.add_axes((left / wide, 1 - (top + height) / tall, width / wide, height / tall))


def _layers(directions: Sequence[Direction]) -> list[str]:
    return [layer for layer in COLOURS if any(d.layer_sums.get(layer) for d in directions)]


def _layer_legend(figure: Figure, directions: Sequence[Direction]) -> None:
    labels = {SERVER: "server application", "wire": "wire (with both NICs)"}
    patches = [Patch(color=COLOURS[layer], label=labels.get(layer, layer)) for layer in _layers(directions)]
    figure.legend(handles=patches, loc="upper center", ncols=6, handlelength=1, columnspacing=1.6)


def over_time(directions: Sequence[Direction], changes: Sequence[Change]) -> Figure:
    figure = Figure((_WIDTH, 0.65 + 2.25 * len(directions)))
    _layer_legend(figure, directions)
    first = min(direction.sample["start_ns"].min() for direction in directions)
    last = max(direction.sample["start_ns"].max() for direction in directions)
    span = int(max(last - first, 1000) * (1 + 1 / min(len(directions[0].sample), 500)))
    for row, direction in enumerate(directions):
        axes = _place(figure, 0.7, 0.65 + 2.25 * row, _COLUMNS / _DPI, _ROWS / _DPI)
        _stack_over_time(axes, direction, first, span)
        for change in changes:
            if change.direction == direction.name:
                axes.axvline(change.time_ns / 1e9, color="#222222", linewidth=0.8, linestyle=(0, (3, 3)))
    axes.set_xlabel("seconds since the recording began")
    return figure


def _columns(direction: Direction, first: int, span: int) -> NDArray[np.intp]:
    """For each column of pixels, the sample's row that it shows, or -1."""
    column = ((direction.sample["start_ns"].to_numpy() - first) / span * _COLUMNS).astype(int)
    slowest = direction.sample["total_ns"].groupby(column).idxmax()
    taken = slowest.index.to_numpy()
    # A bar reaches to the next journey, but not across a pause in the traffic.
    gaps = np.diff(taken, append=_COLUMNS)
    usual = np.median(gaps[:-1]) if len(taken) > 1 else _COLUMNS / 50
    ends = taken + np.where(gaps > 2.5 * usual, usual, gaps)
    bar = np.searchsorted(taken, np.arange(_COLUMNS), "right") - 1
    return np.where((bar >= 0) & (np.arange(_COLUMNS) < ends[bar]), slowest.to_numpy()[bar], -1)


def _stack_over_time(axes: Axes, direction: Direction, first: int, span: int) -> None:
    """Painted as an image, which is many times quicker than thousands of bars and keeps the SVG small."""
    rows, layers = _columns(direction, first, span), _layers([direction])
    shown = direction.sample.iloc[np.unique(rows[rows >= 0])]
    totals, count = shown["total_ns"].to_numpy(), direction.total.count
    about = (
        f"each of {count:,} traced"
        if len(shown) == count
        else f"the slowest in each {format_ns(span / _COLUMNS)}, of {count:,} traced"
    )
    top = max(min(totals.max(), 3 * np.quantile(totals, 0.98, method="lower")), 1) * 1.05
    unit, size = unit_for(top)
    tops = direction.sample[layers].iloc[rows].to_numpy().cumsum(axis=1) * (rows >= 0)[:, None]
    heights = (np.arange(_ROWS) + 0.5) * top / _ROWS
    palette = (to_rgba_array([*(COLOURS[layer] for layer in layers), "none"]) * 255).astype(np.uint8)
    image = palette[(heights[:, None, None] > tops).sum(axis=2)]
    extent = (first / 1e9, (first + span) / 1e9, 0, top / size)
    axes.imshow(image, origin="lower", extent=extent, aspect="auto", interpolation="none", zorder=1)
    if len(off := shown["start_ns"][totals > top]):
        axes.plot(off / 1e9, np.full(len(off), top / size), "^", color="#222222", ms=3.5, clip_on=False)
        about += f"; ▲ off the scale, up to {format_ns(totals.max())}"
    axes.set(xlim=extent[:2], ylim=extent[2:], ylabel=f"latency ({unit})")
    axes.ticklabel_format(useOffset=False)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")
    axes.set_title(direction.name)
    axes.set_title(about, loc="right", fontsize=8.5, fontweight="normal", color="#555555")


def breakdown(directions: Sequence[Direction]) -> Figure:
    figure = Figure((_WIDTH, 0.4 + 1.6 * len(directions)))
    _layer_legend(figure, directions)
    for row, direction in enumerate(directions):
        axes = _place(figure, 1.0, 0.65 + 1.6 * row, _WIDTH - 1.2, 1.2)
        stacks = [direction.layers(stack) for stack in STACKS]
        longest = max(1, *(sum(stack.values()) for stack in stacks))
        for y, stack in enumerate(stacks):
            left = 0.0
            for layer in _layers([direction]):
                ns = stack[layer]
                axes.broken_barh([(left, ns)], (y - 0.4, 0.8), color=COLOURS[layer], linewidth=0)
                if ns > longest / 14:
                    ink = "white" if layer in ("hypervisor", "host", "wire") else "black"
                    axes.text(
                        left + ns / 2, y, format_ns(ns), ha="center", va="center", color=ink, fontsize=8
                    )
                left += ns
            axes.text(left + longest / 120, y, format_ns(left), va="center", fontweight="bold")
        axes.set(xlim=(0, longest * 1.1), ylim=(len(STACKS) - 0.5, -0.5), xticks=[])
        axes.set_yticks(range(len(STACKS)), [s if s == "mean" else f"near {s}" for s in STACKS])
        axes.spines["bottom"].set_visible(False)
        axes.set_title(direction.name)
    return figure


def cdfs(title: str, panels: dict[str, list[Curve]]) -> Figure:
    """A panel for each list of curves, two abreast, with its legend below."""
    items = [(name, curves) for name, curves in panels.items() if curves]
    rows = [items[at : at + 2] for at in range(0, len(items), 2)]
    heights = [2.3 + 0.16 * max(len(curves) for _, curves in row) for row in rows]
    figure = Figure((_WIDTH, 0.45 + sum(heights)))
    figure.text(0.01, 1 - 0.25 / figure.get_figheight(), title, fontsize=11, fontweight="bold")
    for at, row in enumerate(rows):
        for column, (name, curves) in enumerate(row):
            axes = _place(figure, 0.7 + column * _WIDTH / 2, 0.65 + sum(heights[:at]), _WIDTH / 2 - 1.0, 1.55)
            _cdf_panel(axes, curves)
            axes.set_title(name)
    return figure


def _cdf_panel(axes: Axes, curves: list[Curve]) -> None:
    """The height is in nines, so that the tail gets as much room as the bulk."""
    nines = min(max(np.log10(2 * max(curve.distribution.count for curve in curves)), 1), 6)
    lines, low, high = [], np.inf, 1.0
    for at, curve in enumerate(curves):
        heights = np.linspace(0, min(np.log10(2 * curve.distribution.count), nines), 200)
        values = np.maximum(curve.distribution.quantiles(1 - 10**-heights), 1)
        low, high = min(low, values[0]), max(high, values[-1])
        style = "-" if at < len(_LINES) else "--"
        lines += axes.plot(
            np.log10(values), heights, style, color=_LINES[at % len(_LINES)], linewidth=1.3, clip_on=False
        )
    axes.set(xlim=(np.log10(low) - 0.1, np.log10(high) + 0.1), ylim=(0, nines))
    axes.xaxis.set_major_locator(FixedLocator(list(np.log10(list(_log_ticks(low / 1.25, high * 1.25))))))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: _tick(10**x)))
    axes.xaxis.set_minor_locator(NullLocator())
    marks = [
        mark for mark in (0, 50, 90, 99, 99.9, 99.99, 99.999) if -np.log10(1 - mark / 100) <= nines + 1e-6
    ]
    marks = [mark for mark in marks if mark != 0 or nines < 3]
    axes.set_yticks(-np.log10(1 - np.array(marks) / 100), [f"{mark:g}%" for mark in marks])
    axes.grid()
    labels = [curve.label for curve in curves]
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(-0.03, -0.14), fontsize=8, labelspacing=0.25)


def _log_ticks(low: float, high: float) -> Iterator[float]:
    decades = np.log10(high / low)
    steps = (
        (1,)
        if decades > 2.6
        else (1, 3)
        if decades > 1.6
        else (1, 2, 5)
        if decades > 0.6
        else (1, 1.5, 2, 3, 5, 7)
    )
    for power in range(0, 13, 2 if decades > 7 else 1):
        yield from (step * 10**power for step in steps if low <= step * 10**power <= high)


def _tick(ns: float) -> str:
    unit, size = unit_for(ns)
    return f"{ns / size:.3g} {unit}"


def segment_curves(direction: Direction, segments: Sequence[Segment]) -> dict[str, list[Curve]]:
    panels = {"end to end": [Curve(counted(direction.total.count, "journey"), direction.total)]}
    for layer in COLOURS:
        panels[layer] = []
        for segment in segments:
            if segment.layer == layer:
                distribution = direction.segments[segment]
                part = distribution.count / direction.total.count
                label = segment.name + (f" ({format_share(part)})" if part < 0.95 else "")
                panels[layer].append(Curve(label, distribution))
    return panels
