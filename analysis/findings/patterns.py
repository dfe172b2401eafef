# SPDX-License-Identifier: MIT
"""Shapes in time: periods, ceilings, and the moments when latency changes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.summary.direction import Direction

_FEWEST_GAPS = 4
_MOST_BEATS = 3
_TOLERANCES = (0.02, 0.12)
_BY_CHANCE = 0.015
_STRETCHES = 120
_SHORTEST_LEVEL = 6
_STEP = 2.0


@dataclass(frozen=True)
class Change:
    direction: str
    time_ns: int
    before_ns: int
    after_ns: int
    layer: str
    """The one that moved most."""


def onsets(slow: pd.DataFrame) -> pd.DataFrame:
    """Of these rows of a sample, those that open a spike: neighbours and those that overlap are one."""
    start = slow["start_ns"].to_numpy()
    ended = np.maximum.accumulate(start + slow["total_ns"].to_numpy())
    apart = (np.diff(slow["ordinal"].to_numpy()) > 1) & (start[1:] > ended[:-1])
    return slow[np.concatenate([[True], apart])[: len(slow)]]


def period(positions: NDArray[Any], step: float = 0) -> float | None:
    """The spacing of events that come regularly. A few may be missing, and a few may be strays.

    `step` is the spacing of the packets themselves, which makes even random gaps alike.
    """
    gaps = np.diff(positions).astype(float)
    if len(gaps) < _FEWEST_GAPS or (usual := np.quantile(gaps, 0.5, method="lower")) <= 0:
        return None
    beats = np.clip(np.round(gaps / usual), 1, _MOST_BEATS)
    for tolerance in _TOLERANCES:
        regular = np.abs(gaps / usual - beats) <= tolerance
        if regular.mean() < 0.6 or (regular & (beats == 1)).mean() < 0.5:
            continue
        # At most the chance that so many random gaps agree with the usual one.
        others, chance = int(regular.sum()) - 1, max(2 * tolerance, step / usual)
        if math.log(math.comb(len(gaps) - 1, others)) + others * math.log(chance) < math.log(_BY_CHANCE):
            return float(gaps[regular].sum() / beats[regular].sum())
    return None


def ceiling(values: NDArray[Any]) -> float | None:
    """A length that many waits reach and hardly any passes, as under a time slice."""
    if len(values) < 12:
        return None
    top = np.quantile(values, 0.95, method="lower")
    near = values[np.abs(values / top - 1) <= 0.05]
    crowded = len(near) >= max(0.3 * len(values), 6)
    return float(np.median(near)) if crowded and (values > 1.1 * top).mean() <= 0.05 else None


def changes(direction: Direction, spans: NDArray[np.float64]) -> list[Change]:
    """Where the median latency steps up or down, twofold or more, and stays there.

    The spans are taken each by itself: nothing shows what happened between a flight recorder's windows.
    """
    sample = direction.sample[direction.sample["random"]]
    parts = (sample[sample["start_ns"].between(start, end)] for start, end in spans)
    return [change for part in parts for change in _changes(direction, part)]


def _changes(direction: Direction, sample: pd.DataFrame) -> list[Change]:
    count = min(_STRETCHES, len(sample) // 5)
    if count < 2 * _SHORTEST_LEVEL:
        return []
    edges = np.linspace(0, len(sample), count + 1).astype(int)
    totals = np.maximum(sample["total_ns"].to_numpy(), 1)
    levels = np.log([np.median(part) for part in np.split(totals, edges[1:-1])])
    cuts = [0, *_cuts(levels, 0, count), count]
    found = []
    for first, cut, last in zip(cuts, cuts[1:], cuts[2:], strict=False):
        columns = ["total_ns", *direction.layer_sums]
        before, after = (
            sample[columns].iloc[edges[a] : edges[b]].median() for a, b in ((first, cut), (cut, last))
        )
        if not 1 / _STEP < after["total_ns"] / max(before["total_ns"], 1) < _STEP:
            layer = str((after - before).drop("total_ns").abs().idxmax())
            time = int(sample["start_ns"].iloc[edges[cut]])
            found.append(Change(direction.name, time, int(before["total_ns"]), int(after["total_ns"]), layer))
    return found


def _cuts(levels: NDArray[np.float64], first: int, last: int) -> list[int]:
    """Binary segmentation. Weak cuts are kept, since a step up and back hides each of its halves."""
    part = levels[first:last]
    if len(part) < 2 * _SHORTEST_LEVEL:
        return []
    left = np.arange(_SHORTEST_LEVEL, len(part) - _SHORTEST_LEVEL + 1)
    strength = np.abs(np.cumsum(part - part.mean())[left - 1]) / np.sqrt(
        left * (len(part) - left) / len(part)
    )
    if strength.max() < np.log(_STEP):
        return []
    cut = first + int(left[strength.argmax()])
    return [*_cuts(levels, first, cut), cut, *_cuts(levels, cut, last)]
