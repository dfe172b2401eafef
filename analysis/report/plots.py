# SPDX-License-Identifier: MIT
"""The plots, drawn by matplotlib.

Lengths are the PNG's pixels. We place the axes ourselves, because the plot over time has one bar for each
column of pixels: if automatic layout made it narrower, a single slow journey could fall between two columns.
"""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path
from matplotlib.ticker import Locator, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from timecapsule.analysis.findings.patterns import Change
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.journeys.sites import UNTRACED, Segment
from timecapsule.analysis.requests.parts import CLIENT, RESEND, SERVER
from timecapsule.analysis.summary.direction import STACKS, Direction
from timecapsule.analysis.summary.distribution import Distribution
from timecapsule.analysis.units import counted, format_ns, format_share, printable, unit_for
from timecapsule.analysis.waits.sockets import LIMITS

# Okabe and Ito's colours, which stay apart for readers who are colour-blind.
COLOURS = {
    "guest": "#56b4e9",
    "hypervisor": "#d55e00",
    "backend": "#e6b422",
    "host": "#009e73",
    "wire": "#8064a2",
    UNTRACED: "#e0d5c0",
    SERVER: "#a0a6ad",
    CLIENT: "#0072b2",
    RESEND: "#cc79a7",
}
_DARK_LAYERS = ("hypervisor", "host", "wire", CLIENT)
_LINES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#999999")
MARKS = "#222222"

_DPI = 120
WIDTH = 1200
_COLUMNS = 1092
"""The width of the axes over time."""
_TOP = 78
"""The room above the first axes, for a legend or a heading and one line of title."""
_TITLE_LINE, _LEGEND_LINE = 22, 18
_HAIRLINE = 72 / _DPI
"""One pixel, in points."""

_HEADING: dict[str, Any] = {"size": 11, "weight": "bold"}
TITLE: dict[str, Any] = {"size": 10, "weight": "bold"}
_NOTE: dict[str, Any] = {"size": 8.5, "weight": "normal"}
SMALL: dict[str, Any] = {"size": 8}
_STYLE: dict[Any, Any] = {
    "figure.dpi": _DPI,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.parse_math": False,
    "axes.axisbelow": True,
    "axes.edgecolor": "#777777",
    "axes.formatter.useoffset": False,
    "axes.linewidth": _HAIRLINE,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "grid.color": "#e4e4e4",
    "grid.linewidth": _HAIRLINE,
    "legend.frameon": False,
    "legend.labelspacing": 0.25,
    "svg.fonttype": "none",  # Text stays text, which can be searched and selected.
    "svg.hashsalt": "timecapsule",  # Without it, ids are random.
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
    """Draw in our style, whatever the user's matplotlibrc says, and then put the settings back."""
    svg, png = io.BytesIO(), io.BytesIO()
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        # A character that the font lacks is a box in the PNG. The SVG's viewer finds a font that has it.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = draw()
        figure.savefig(png, format="png", metadata={"Software": None})
        # The resolution is that of the rasterized bars, which stay sharp on a dense screen.
        figure.savefig(svg, format="svg", dpi=2 * _DPI, metadata={"Creator": None, "Date": None})
    return Plot(name, caption, svg.getvalue(), png.getvalue())


def new_figure(height: int) -> Figure:
    return Figure((WIDTH / _DPI, height / _DPI))


def new_axes(figure: Figure, left: int, top: int, width: int, height: int) -> Axes:
    wide, tall = figure.bbox.size
    return figure.add_axes((left / wide, 1 - (top + height) / tall, width / wide, height / tall))


def text_width(text: str, font: dict[str, Any]) -> float:
    """With a margin, since the PNG rounds each letter to whole pixels."""
    points, _, _ = text_to_path.get_text_width_height_descent(text, FontProperties(**font), ismath=False)
    return 1.05 * points * _DPI / 72


def fitted(text: str, font: dict[str, Any], width: float) -> str:
    """A user's text with its control characters spelled out, in up to four lines of that width."""
    text = printable(text)
    for letters in range(min(len(text), 160), 0, -1):
        lines = textwrap.wrap(text, letters, max_lines=4, placeholder="…", break_on_hyphens=False)
        if all(text_width(line, font) <= width for line in lines):
            return "\n".join(lines)
    return text


def _headroom(titles: Sequence[str]) -> int:
    """What the tallest of the titles needs beyond its first line."""
    return _TITLE_LINE * max(title.count("\n") for title in titles)


def _layers(directions: Sequence[Direction]) -> list[str]:
    return [layer for layer in COLOURS if any(d.layer_sums.get(layer) for d in directions)]


def layer_legend(figure: Figure, layers: Sequence[str], segments: Iterable[str]) -> None:
    wire = "wire" if any(Point.NIC_HARDWARE_RECEIVE in name for name in segments) else "wire (with both NICs)"
    longer = {SERVER: "server application", "wire": wire} if len(layers) <= 6 else {}
    keys = [Patch(color=COLOURS[layer], label=longer.get(layer, layer)) for layer in layers]
    if keys:
        figure.legend(handles=keys, loc="upper center", ncols=len(keys), handlelength=1, columnspacing=1.6)


@dataclass(frozen=True)
class _Bars:
    """One direction over time. Each column of pixels shows the slowest journey that began in it."""

    edges_ns: NDArray[np.float64]
    tops_ns: dict[str, NDArray[np.float64]]
    """How high each layer reaches in each column, from the lowest layer up."""
    scale_ns: float
    off_scale_ns: NDArray[np.int64]
    """When the journeys began that are taller than the scale."""
    note: str


def over_time(directions: Sequence[Direction], changes: Sequence[Change]) -> Figure:
    first = min(direction.sample["start_ns"].min() for direction in directions)
    last = max(direction.sample["start_ns"].max() for direction in directions)
    # A little more than the journeys span, so that the last one has a bar too.
    span = int(max(last - first, 1000) * (1 + 1 / min(len(directions[0].sample), 500)))
    panels = [_bars(direction, first, span) for direction in directions]
    titles = [
        fitted(direction.name, TITLE, _COLUMNS - text_width(bars.note, _NOTE) - 30)
        for direction, bars in zip(directions, panels, strict=True)
    ]
    headroom = _headroom(titles)
    pitch = 270 + headroom
    figure = new_figure(_TOP + pitch * len(directions))
    layer_legend(figure, _layers(directions), (s.name for d in directions for s in d.segments))
    for row, (direction, bars, title) in enumerate(zip(directions, panels, titles, strict=True)):
        axes = new_axes(figure, 84, _TOP + headroom + pitch * row, _COLUMNS, 204)
        axes.set_title(title, **TITLE)
        _draw_bars(axes, bars)
        for change in changes:
            if change.direction == direction.name and first <= change.time_ns <= first + span:
                axes.axvline(change.time_ns / 1e9, color=MARKS, linewidth=0.8, dashes=(3, 3))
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


def _bars(direction: Direction, first: int, span: int) -> _Bars:
    rows, layers = _columns(direction, first, span), _layers([direction])
    tops = direction.sample[layers].iloc[rows].to_numpy(float).cumsum(axis=1) * (rows >= 0)[:, None]
    shown = direction.sample.iloc[np.unique(rows[rows >= 0])]
    totals, count = shown["total_ns"].to_numpy(), direction.total.count
    # A few outliers must not flatten all the other bars.
    scale = max(min(totals.max(), 3 * np.quantile(totals, 0.98, method="lower")), 1) * 1.05
    off_scale = shown["start_ns"].to_numpy()[totals > scale]
    which = "each" if len(shown) == count else f"the slowest in each {format_ns(span / _COLUMNS)},"
    note = f"{which} of {count:,} traced"
    if len(off_scale):
        note += f"; ▲ off the scale, up to {format_ns(totals.max())}"
    edges = np.linspace(first, first + span, _COLUMNS + 1)
    return _Bars(edges, dict(zip(layers, tops.T, strict=True)), scale, off_scale, note)


def _draw_bars(axes: Axes, bars: _Bars) -> None:
    unit, size = unit_for(bars.scale_ns)
    seconds, top = bars.edges_ns / 1e9, bars.scale_ns / size
    axes.set(xlim=(seconds[0], seconds[-1]), ylim=(0, top), ylabel=f"latency ({unit})")
    # Each layer is filled from zero, behind those below it. As paths they would add a megabyte to the SVG.
    for layer, tops in reversed(bars.tops_ns.items()):
        heights = np.append(tops, 0).clip(0, bars.scale_ns) / size
        axes.fill_between(seconds, heights, step="post", facecolor=COLOURS[layer], snap=True, rasterized=True)
    for start_ns in bars.off_scale_ns:
        axes.plot(start_ns / 1e9, top, "^", color=MARKS, markersize=3.5, clip_on=False)
    axes.xaxis.set_major_locator(MaxNLocator(9, steps=[1, 2, 5, 10], prune="upper"))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(style="plain")
    axes.yaxis.set_label_coords(-56 / _COLUMNS, 0.5)
    axes.spines["left"].set_position(("outward", _HAIRLINE))  # Or it would cover the first column.
    axes.grid(axis="y")
    axes.set_title(bars.note, loc="right", color="#555555", **_NOTE)


def breakdown(directions: Sequence[Direction]) -> Figure:
    left, width = 120, 1056
    titles = [fitted(direction.name, TITLE, width) for direction in directions]
    headroom = _headroom(titles)
    pitch = 192 + headroom
    figure = new_figure(48 + pitch * len(directions))
    layer_legend(figure, _layers(directions), (s.name for d in directions for s in d.segments))
    for row, (direction, title) in enumerate(zip(directions, titles, strict=True)):
        axes = new_axes(figure, left, _TOP + headroom + pitch * row, width, 144)
        axes.set_title(title, **TITLE)
        _draw_stacks(axes, direction)
    return figure


def _draw_stacks(axes: Axes, direction: Direction) -> None:
    stacks = [direction.layers(stack) for stack in STACKS]
    longest = max(1, *(sum(stack.values()) for stack in stacks))
    rows, ends = range(len(STACKS)), np.zeros(len(STACKS))
    for layer in _layers([direction]):
        widths = [stack[layer] for stack in stacks]
        bars = axes.barh(rows, widths, 0.78, ends, color=COLOURS[layer])
        labels = [format_ns(ns) if ns > longest / 14 else "" for ns in widths]
        ink = "white" if layer in _DARK_LAYERS else "black"
        axes.bar_label(bars, labels, label_type="center", color=ink, **SMALL)
        ends = ends + widths
    for row, ns in enumerate(ends):
        axes.text(max(ns, 0) + longest / 120, row, format_ns(ns), va="center", weight="bold")
    axes.set(xlim=(0, longest * 1.1), ylim=(len(STACKS) - 0.5, -0.5), xticks=[])
    axes.set_yticks(rows, [stack if stack == "mean" else f"near {stack}" for stack in STACKS])
    axes.spines["bottom"].set_visible(False)


def cdfs(title: str, panels: dict[str, list[Curve]]) -> Figure:
    """A panel for each list of curves, two abreast, with its legend below."""
    width = 480
    heading = fitted(title, _HEADING, WIDTH - 36)
    titles = [fitted(name, TITLE, width) for name, curves in panels.items() if curves]
    groups = [
        [Curve(fitted(curve.label, SMALL, width), curve.distribution) for curve in curves]
        for curves in panels.values()
        if curves
    ]
    headroom = _headroom(titles)
    heights = [
        280 + headroom + max(map(_legend_height, groups[at : at + 2])) for at in range(0, len(groups), 2)
    ]
    figure = new_figure(54 + _headroom([heading]) + sum(heights))
    figure.text(12 / WIDTH, 1 - 14 / figure.bbox.height, heading, va="top", **_HEADING)
    for at, (name, curves) in enumerate(zip(titles, groups, strict=True)):
        row, column = divmod(at, 2)
        top = _TOP + _headroom([heading]) + headroom + sum(heights[:row])
        axes = new_axes(figure, 84 + column * WIDTH // 2, top, width, 186)
        axes.set_title(name, **TITLE)
        _draw_curves(axes, curves)
    return figure


def _legend_height(curves: list[Curve]) -> int:
    return _LEGEND_LINE * sum(curve.label.count("\n") + 1 for curve in curves)


def _draw_curves(axes: Axes, curves: list[Curve]) -> None:
    """The height is in nines (90% is 1, 99% is 2), so that the tail gets as much room as the bulk."""
    reaches = [min(np.log10(2 * curve.distribution.count), 6) for curve in curves]
    for at, (curve, reach) in enumerate(zip(curves, reaches, strict=True)):
        nines = np.linspace(0, reach, 200)
        ns = np.maximum(curve.distribution.quantiles(1 - 10**-nines), 1)
        style = "-" if at < len(_LINES) else "--"
        axes.plot(ns, nines, style, color=_LINES[at % len(_LINES)], linewidth=1.3, clip_on=False, zorder=3)
    _duration_axis(axes, *axes.dataLim.intervalx)
    _nines_axis(axes, max(1, *reaches))
    axes.grid()
    legend = axes.legend(
        axes.lines, ["-"] * len(curves), loc="upper left", bbox_to_anchor=(-0.03, -0.14), prop=SMALL
    )
    # Given to legend() itself, a label that begins with "_" is left out before matplotlib 3.10.
    for text, curve in zip(legend.get_texts(), curves, strict=True):
        text.set_text(curve.label)


def _duration_axis(axes: Axes, low_ns: float, high_ns: float) -> None:
    low, high = low_ns / 1.25, high_ns * 1.25
    axes.set_xlim(low, high)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(_duration_ticks(np.log10(high / low)))
    axes.xaxis.set_major_formatter(lambda ns, _: tick(ns))
    axes.xaxis.set_minor_locator(NullLocator())


def _duration_ticks(decades: float) -> Locator:
    """Round values, as many as have room for their labels."""
    if decades > 2.6:
        return LogLocator(numticks=8)
    if decades > 1.6:
        return LogLocator(subs=(1, 3))
    if decades > 0.6:
        return LogLocator(subs=(1, 2, 5))
    return MaxNLocator(5, steps=[1, 2, 5, 10])


def tick(ns: float) -> str:
    unit, size = unit_for(ns)
    return f"{ns / size:.4g} {unit}"


def _nines_axis(axes: Axes, most: float) -> None:
    percents = [50, 90, 99, 99.9, 99.99, 99.999]
    if most < 3:  # On a taller scale, 0% and 50% would overlap.
        percents.insert(0, 0)
    axes.set_yticks([-np.log10(1 - each / 100) for each in percents], [f"{each:g}%" for each in percents])
    axes.set_ylim(0, most)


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


def tcp_over_time(states: dict[str, pd.DataFrame]) -> Figure:
    """For each flow, three panels abreast. Dots mark what held the sender back, and lines retransmissions."""
    titles = [fitted(label, TITLE, _COLUMNS) for label in states]
    pitch = 220 + _headroom(titles)
    figure = new_figure(_TOP + pitch * len(states))
    limits = dict(zip(LIMITS[1:], _LINES[1:], strict=False))
    keys = [Patch(color=colour, label=f"held back: {limit}") for limit, colour in limits.items()]
    keys.append(Patch(color=MARKS, label="retransmission"))
    figure.legend(
        handles=keys, loc="upper center", ncols=len(keys), handlelength=1, columnspacing=1, prop=SMALL
    )
    for row, (title, own) in enumerate(zip(titles, states.values(), strict=True)):
        (unit, size), seconds = unit_for(own["rtt_ns"].max()), own["time_ns"] / 1e9
        panels = {
            f"round-trip time ({unit})": own["rtt_ns"] / size,
            "congestion window": own["cwnd"],
            "receiver's window (KiB)": own["window"] / 1024,
        }
        for column, (name, values) in enumerate(panels.items()):
            axes = new_axes(figure, 84 + 394 * column, _TOP + _headroom(titles) + pitch * row, 304, 150)
            axes.plot(seconds, values, drawstyle="steps-post", color=_LINES[0], linewidth=1)
            for limit, colour in limits.items():
                held = own["limit"] == limit
                axes.plot(seconds[held], values[held], ".", color=colour, markersize=4, clip_on=False)
            again = seconds[own["retransmits"].diff() > 0]
            axes.vlines(again, 0, 0.08, color=MARKS, linewidth=0.8, transform=axes.get_xaxis_transform())
            axes.set(ylabel=name, ylim=(0, max(values.max(), 1) * 1.1))
            axes.set_title("" if column else title, **TITLE)
            axes.set_xlabel("seconds since the recording began" if row == len(states) - 1 else "")
            axes.grid(axis="y")
    return figure
