# SPDX-License-Identifier: MIT
"""The flame graph of the findings' excess time, growing down so that each finding heads its own stacks."""

import itertools
from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from timecapsule.analysis.findings.finding import Finding
from timecapsule.analysis.report.plots import SMALL, WIDTH, new_axes, new_figure, text_width
from timecapsule.analysis.units import format_ns, printable

_ROW, _MARGIN, _LEAST_WIDTH = 19, 14, 2
_HEADS = ("#c9ced4", "#e1e4e8")
_BY_STATE = {"running": "#f3b27a", "runnable": "#f0d878", "throttled": "#f0d878", "asleep": "#a5d3f0"}

Path = tuple[tuple[str, str], ...]
"""From the top down, each box's words and colour."""


def paths(findings: Sequence[Finding]) -> list[tuple[Path, int]]:
    """With the time of each. Nothing where no finding has a stack."""
    found = []
    for rank, finding in enumerate(findings, 1):
        for part in finding.profile:
            who = f"{part.thread} on {part.node}, {part.state}" if part.thread else "no record of a thread"
            heads = zip((f"({rank}) {finding.cause}", who), _HEADS, strict=True)
            found.append(((*heads, *((name, _BY_STATE[part.state]) for name in part.stack[::-1])), part.ns))
    return sorted(found) if any(len(path) > len(_HEADS) for path, _ in found) else []


def _boxes(
    rows: list[tuple[Path, int]], depth: int, left: float, scale: float
) -> Iterator[tuple[int, float, float, str, str]]:
    deep = (row for row in rows if len(row[0]) > depth)
    for (words, colour), group in itertools.groupby(deep, lambda row: row[0][depth]):
        below = list(group)
        ns = sum(time for _, time in below)
        if ns * scale >= _LEAST_WIDTH:
            yield (
                depth,
                left,
                ns * scale,
                f"{words}: {format_ns(ns)}" if depth < len(_HEADS) else words,
                colour,
            )
            yield from _boxes(below, depth + 1, left, scale)
        left += ns * scale


def flames(rows: list[tuple[Path, int]]) -> Figure:
    width = WIDTH - 2 * _MARGIN
    boxes = list(_boxes(rows, 0, 0, width / max(sum(ns for _, ns in rows), 1)))
    depth = 1 + max((box[0] for box in boxes), default=0)
    figure = new_figure(depth * _ROW + 2 * _MARGIN)
    axes = new_axes(figure, _MARGIN, _MARGIN, width, depth * _ROW)
    axes.set(xlim=(0, width), ylim=(depth, 0))
    axes.axis("off")
    for row, left, size, words, colour in boxes:
        axes.broken_barh([(left, size)], (row, 1), facecolor=colour, edgecolor="white", linewidth=0.5)
        text = printable(words)
        if (letters := int(len(text) * (size - 8) / max(text_width(text, SMALL), 1))) >= 5:
            axes.text(
                left + 4,
                row + 0.55,
                text if letters >= len(text) else text[: letters - 2] + "…",
                va="center",
                **SMALL,
            )
    return figure
