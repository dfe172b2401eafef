# SPDX-License-Identifier: MIT
"""One pair of axes on a canvas."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from timecapsule.analysis.report.canvas import Canvas, Font

PLAIN = Font()
_TITLE, _NOTE = Font(10, bold=True), Font(8.5, colour="#555555")
_AXIS, _GRID, _TICK = "#777777", "#e4e4e4", "#000000"
_TICK_LENGTH = 6

Ticks = Mapping[float, str]


@dataclass(frozen=True)
class Panel:
    canvas: Canvas
    left: int
    top: int
    width: int
    height: int
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    """The values at the bottom and at the top."""

    @property
    def bottom(self) -> int:
        return self.top + self.height

    def x(self, values: Any) -> Any:
        """Where a value, or an array of them, is on the canvas."""
        low, high = self.x_range
        return self.left + (values - low) / (high - low) * self.width

    def y(self, values: Any) -> Any:
        low, high = self.y_range
        return self.bottom - (values - low) / (high - low) * self.height

    def title(self, text: str, note: str = "") -> None:
        self.canvas.text(self.left, self.top - 16, text, _TITLE)
        if note:
            self.canvas.text(self.left + self.width, self.top - 15, note, _NOTE, "end")

    def x_axis(self, ticks: Ticks, grid: bool = False) -> None:
        for value, label in ticks.items():
            x = round(self.x(value))
            if grid:
                self.canvas.box(x, self.top, 1, self.height, _GRID)
            self.canvas.box(x, self.bottom, 1, _TICK_LENGTH, _TICK)
            self.canvas.text(x, self.bottom + 18, label, PLAIN, "middle")
        self.canvas.box(self.left - 1, self.bottom, self.width + 1, 1, _AXIS)

    def y_axis(self, ticks: Ticks, grid: bool = False, name: str = "") -> None:
        for value, label in ticks.items():
            y = round(self.y(value))
            if grid and y < self.bottom:
                self.canvas.box(self.left, y, self.width, 1, _GRID)
            self.canvas.box(self.left - _TICK_LENGTH, y, _TICK_LENGTH, 1, _TICK)
            self.canvas.text(self.left - 11, y, label, PLAIN, "end")
        self.canvas.box(self.left - 1, self.top, 1, self.height, _AXIS)
        if name:
            self.canvas.upward_text(self.left - 58, self.top + self.height // 2, name, PLAIN)


def round_ticks(low: float, high: float, most: int) -> Ticks:
    """Multiples of 1, 2 or 5 times a power of ten, which cut the range into at most so many parts."""
    least = (high - low) / most
    power = math.floor(math.log10(least))
    step = next(each * 10.0**power for each in (1, 2, 5, 10) if each * 10.0**power >= least)
    decimals = max(-math.floor(math.log10(step) + 1e-9), 0)
    multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
    return {each * step: f"{each * step:.{decimals}f}" for each in multiples}
