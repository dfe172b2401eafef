# SPDX-License-Identifier: MIT
"""A study's plots: the layers of each cell, and each layer against each setting."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from timecapsule.analysis.formats.study import describe_settings, spell
from timecapsule.analysis.report.plots import (
    COLOURS,
    MARKS,
    SMALL,
    TITLE,
    fitted,
    layer_legend,
    new_axes,
    new_figure,
    text_width,
    tick,
)
from timecapsule.analysis.study import repeats
from timecapsule.analysis.study.model import AT, CONFIDENCE, Cell, Study

MOST_CELLS = 40
MOST_SETTINGS = 6
_MOST_TICKS = 8


def _in_time(axes: Axes, which: str) -> None:
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(lambda ns, _: tick(ns) if ns else "0")
    axis.grid(True)


def _legend(figure: Figure, study: Study) -> None:
    layer_legend(figure, study.layers, (name for run in study.measured.values() for _, name in run.series))


def cells(study: Study) -> Figure:
    shown = [cell for cell in study.grid if cell.runs][:MOST_CELLS]
    labels = [fitted(describe_settings(cell.settings), SMALL, 260) for cell in shown]
    left = 40 + round(max(text_width(line, SMALL) for label in labels for line in label.split("\n")))
    height = len(shown) * max(44, 14 + 16 * max(label.count("\n") + 1 for label in labels))
    figure, width = new_figure(height + 130), (1110 - left) // 2
    _legend(figure, study)
    for column, at in enumerate(AT):
        axes = new_axes(figure, left + column * (width + 50), 78, width, height)
        axes.set_title(at, **TITLE)
        _draw_cells(axes, shown, study.layers, at)
        axes.set_yticks(range(len(shown)), [""] * len(shown) if column else labels, **SMALL)
    return figure


def _draw_cells(axes: Axes, shown: list[Cell], layers: list[str], at: str) -> None:
    ends = np.zeros(len(shown))
    for layer in layers:
        widths = [cell.estimate(at, layer).value for cell in shown]
        axes.barh(np.arange(len(shown)) - 0.12, widths, 0.5, ends, color=COLOURS[layer])
        ends = ends + widths
    for row, cell in enumerate(shown):
        (value, margin), figures = cell.estimate(at), cell.figures(at)
        if margin is not None:
            axes.errorbar(value, row + 0.28, xerr=margin, color=MARKS, linewidth=0.9, capsize=2.5)
        axes.plot(figures, [row + 0.28] * len(figures), "o", color=MARKS, markersize=3)
    # One wild interval must not squeeze all the bars.
    longest = max(1, *ends, *(ns for cell in shown for ns in cell.figures(at)))
    axes.set(xlim=(0, min(axes.get_xlim()[1], 1.5 * longest)), ylim=(len(shown) - 0.5, -0.5))
    _in_time(axes, "x")


def against_settings(study: Study, keys: list[str]) -> Figure:
    pitch = 360
    figure = new_figure(40 + pitch * len(keys))
    _legend(figure, study)
    for row, key in enumerate(keys):
        groups = {spell(value): some for value in study.vary[key] if (some := study.cells_with(key, value))}
        step = -(-len(groups) // _MOST_TICKS)
        labels = [fitted(text, SMALL, 440 * step / len(groups)) for text in list(groups)[::step]]
        for column, at in enumerate(AT):
            axes = new_axes(figure, 90 + 600 * column, 78 + pitch * row, 480, 230)
            axes.set_title(f"near {at}", **TITLE)
            _draw_layers(axes, list(groups.values()), study.layers, at)
            axes.set_xticks(range(0, len(groups), step), labels, **SMALL)
            axes.set(xlabel=fitted(key, SMALL, 440), xlim=(-0.35, len(groups) - 0.65))
    return figure


def _draw_layers(axes: Axes, groups: list[list[Cell]], layers: list[str], at: str) -> None:
    highest = 1.0
    for number, layer in enumerate(layers):
        found = [repeats.mean([cell.figures(at, layer) for cell in group], CONFIDENCE) for group in groups]
        values, margins = [one.value for one in found], [one.margin or 0 for one in found]
        # Side by side, so that the intervals do not cover each other.
        places = np.arange(len(groups)) + 0.025 * (number - (len(layers) - 1) / 2)
        axes.errorbar(places, values, margins, fmt="o-", color=COLOURS[layer], markersize=3.5, linewidth=1.2)
        highest = max(highest, *values)
    axes.set_ylim(0, min(axes.get_ylim()[1], 2 * highest))
    _in_time(axes, "y")
