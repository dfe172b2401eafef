# SPDX-License-Identifier: MIT
"""The plots, laid out in pixels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from timecapsule.analysis.findings.patterns import Change
from timecapsule.analysis.journeys.places import Segment
from timecapsule.analysis.report.canvas import Canvas, Font
from timecapsule.analysis.report.panel import PLAIN, Panel, round_ticks
from timecapsule.analysis.summary.direction import SERVER, STACKS, Direction
from timecapsule.analysis.summary.distribution import Distribution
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
_MARKS = "#222222"
_WIDTH, _TOP = 1200, 78
_COLUMNS, _ROWS = 1092, 204
_LEGEND_ROW = 18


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


def render(name: str, caption: str, draw: Callable[[], Canvas]) -> Plot:
    canvas = draw()
    return Plot(name, caption, canvas.svg(), canvas.png())


def _layers(directions: Sequence[Direction]) -> list[str]:
    return [layer for layer in COLOURS if any(d.layer_sums.get(layer) for d in directions)]


def _layer_legend(canvas: Canvas, directions: Sequence[Direction]) -> None:
    longer = {SERVER: "server application", "wire": "wire (with both NICs)"}
    labels = {layer: longer.get(layer, layer) for layer in _layers(directions)}
    indent, gap = 28, 24
    left = (_WIDTH + gap - sum(indent + PLAIN.width(label) + gap for label in labels.values())) / 2
    for layer, label in labels.items():
        canvas.box(left, 13, 16, 12, COLOURS[layer])
        canvas.text(left + indent, 19, label, PLAIN)
        left += indent + PLAIN.width(label) + gap


def over_time(directions: Sequence[Direction], changes: Sequence[Change]) -> Canvas:
    canvas = Canvas(_WIDTH, _TOP + 270 * len(directions))
    _layer_legend(canvas, directions)
    first = min(direction.sample["start_ns"].min() for direction in directions)
    last = max(direction.sample["start_ns"].max() for direction in directions)
    span = int(max(last - first, 1000) * (1 + 1 / min(len(directions[0].sample), 500)))
    for row, direction in enumerate(directions):
        panel = _stack_over_time(canvas, _TOP + 270 * row, direction, first, span)
        for change in changes:
            if change.direction == direction.name and first <= change.time_ns <= first + span:
                x = panel.x(change.time_ns / 1e9)
                canvas.line([x, x], [panel.top, panel.bottom], _MARKS, 1.3, dash=4)
    middle = panel.left + panel.width / 2
    canvas.text(middle, panel.bottom + 40, "seconds since the recording began", PLAIN, "middle")
    return canvas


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


def _stack_over_time(canvas: Canvas, y: int, direction: Direction, first: int, span: int) -> Panel:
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
    heights = (np.arange(_ROWS, 0, -1) - 0.5) * top / _ROWS
    panel = Panel(canvas, 84, y, _COLUMNS, _ROWS, (first / 1e9, (first + span) / 1e9), (0, top / size))
    panel.y_axis(round_ticks(*panel.y_range, 5), grid=True, name=f"latency ({unit})")
    panel.x_axis(round_ticks(*panel.x_range, 9))
    below = (heights[:, None] > tops.T[:, None]).sum(axis=0, dtype=np.uint8)
    canvas.pixels(panel.left, panel.top, below, [COLOURS[layer] for layer in layers])
    if len(off := shown["start_ns"][totals > top]):
        for start_ns in off.tolist():
            canvas.triangle(panel.x(start_ns / 1e9), panel.top, _MARKS)
        about += f"; ▲ off the scale, up to {format_ns(totals.max())}"
    panel.title(direction.name, about)
    return panel


def breakdown(directions: Sequence[Direction]) -> Canvas:
    canvas = Canvas(_WIDTH, 48 + 192 * len(directions))
    _layer_legend(canvas, directions)
    for row, direction in enumerate(directions):
        stacks = [direction.layers(stack) for stack in STACKS]
        longest = max(1, *(sum(stack.values()) for stack in stacks))
        ranges = (0, longest * 1.1), (len(STACKS) - 0.5, -0.5)
        panel = Panel(canvas, 120, _TOP + 192 * row, _WIDTH - 144, 144, *ranges)
        for y, stack in enumerate(stacks):
            left = 0.0
            for layer in _layers([direction]):
                ns = stack[layer]
                start, end = np.clip(
                    panel.x(np.sort([left, left + ns])), panel.left, panel.left + panel.width
                )
                canvas.box(start, panel.y(y) - 14, end - start, 28, COLOURS[layer])
                if ns > longest / 14:
                    ink = "white" if layer in ("hypervisor", "host", "wire") else "black"
                    canvas.text((start + end) / 2, panel.y(y), format_ns(ns), Font(8, colour=ink), "middle")
                left += ns
            canvas.text(panel.x(max(left, 0)) + 8, panel.y(y), format_ns(left), Font(bold=True))
        panel.y_axis({y: stack if stack == "mean" else f"near {stack}" for y, stack in enumerate(STACKS)})
        panel.title(direction.name)
    return canvas


def cdfs(title: str, panels: dict[str, list[Curve]]) -> Canvas:
    """A panel for each list of curves, two abreast, with its legend below."""
    items = [(name, curves) for name, curves in panels.items() if curves]
    rows = [items[at : at + 2] for at in range(0, len(items), 2)]
    heights = [280 + _LEGEND_ROW * max(len(curves) for _, curves in row) for row in rows]
    canvas = Canvas(_WIDTH, 54 + sum(heights))
    canvas.text(12, 23, title, Font(11, bold=True))
    for at, row in enumerate(rows):
        for column, (name, curves) in enumerate(row):
            _cdf_panel(canvas, 84 + column * _WIDTH // 2, _TOP + sum(heights[:at]), curves).title(name)
    return canvas


def _cdf_panel(canvas: Canvas, left: int, top: int, curves: list[Curve]) -> Panel:
    """The height is in nines, so that the tail gets as much room as the bulk."""
    nines = min(max(np.log10(2 * max(curve.distribution.count for curve in curves)), 1), 6)
    lines = []
    for curve in curves:
        heights = np.linspace(0, min(np.log10(2 * curve.distribution.count), nines), 200)
        lines.append((np.maximum(curve.distribution.quantiles(1 - 10**-heights), 1), heights))
    low, high = min(values[0] for values, _ in lines), max(values[-1] for values, _ in lines)
    decades = np.log10(low) - 0.1, np.log10(high) + 0.1
    panel = Panel(canvas, left, top, _WIDTH // 2 - 120, 186, decades, (0, nines))
    panel.x_axis({np.log10(ns): _tick(ns) for ns in _log_ticks(low / 1.25, high * 1.25)}, grid=True)
    marks = [0] * bool(nines < 3) + [50, 90, 99, 99.9, 99.99, 99.999]
    ticks = {-np.log10(1 - mark / 100): f"{mark:g}%" for mark in marks}
    panel.y_axis({height: label for height, label in ticks.items() if height <= nines + 1e-6}, grid=True)
    for at, (curve, (values, heights)) in enumerate(zip(curves, lines, strict=True)):
        style = _LINES[at % len(_LINES)], 2.2, 0 if at < len(_LINES) else 6
        canvas.line(panel.x(np.log10(values)), panel.y(heights), *style)
        y = panel.bottom + 44 + _LEGEND_ROW * at
        canvas.line([left - 3, left + 24], [y, y], *style)
        canvas.text(left + 35, y, curve.label, Font(8))
    return panel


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
