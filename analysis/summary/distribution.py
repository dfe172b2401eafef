# SPDX-License-Identifier: MIT
"""Percentiles of any number of durations, in bounded memory."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

MAX_DISTINCT = 1 << 17
SIGNIFICANT_BITS = 13


class Distribution:
    """Counts of each value. Exact up to MAX_DISTINCT values, then rounded to 1 part in 8,192."""

    def __init__(self) -> None:
        self.count = 0
        self.sum = 0
        self.min = np.iinfo(np.int64).max
        self.max = np.iinfo(np.int64).min
        self._values = np.zeros(0, np.int64)
        self._counts = np.zeros(0, np.int64)
        self._rounded = False

    def add(self, durations: NDArray[np.int64]) -> None:
        if not len(durations):
            return
        least, most = int(durations.min()), int(durations.max())
        values, counts = _tally(durations - least, most - least)
        self._count_in(values + least, counts, int(durations.sum()), least, most)

    def include(self, other: "Distribution") -> None:
        self._count_in(other._values, other._counts, other.sum, other.min, other.max)

    def _count_in(
        self, values: NDArray[np.int64], counts: NDArray[np.int64], total: int, least: int, most: int
    ) -> None:
        self.count += int(counts.sum())
        self.sum += total
        self.min, self.max = min(self.min, least), max(self.max, most)
        values, counts = np.concatenate([self._values, values]), np.concatenate([self._counts, counts])
        order = np.argsort(values, kind="stable")
        self._merge(values[order], counts[order])
        self._rounded |= len(self._values) > MAX_DISTINCT
        if self._rounded:
            spare = np.maximum(np.frexp(self._values)[1].astype(np.int64) - SIGNIFICANT_BITS, 0)
            self._merge((self._values + (1 << spare >> 1)) >> spare << spare, self._counts)

    def _merge(self, values: NDArray[np.int64], counts: NDArray[np.int64]) -> None:
        starts = _run_starts(values)
        self._values, self._counts = values[starts], np.add.reduceat(counts, starts)

    @property
    def mean(self) -> float:
        return self.sum / self.count

    def quantiles(self, fractions: ArrayLike) -> NDArray[np.int64]:
        """By nearest rank: the smallest value that at least that fraction do not exceed."""
        return np.clip(self._values[_ranks(self._counts, fractions)], self.min, self.max)

    def as_json(self) -> dict[str, int]:
        p50, p99, p999 = self.quantiles([0.5, 0.99, 0.999]).tolist()
        return {
            "count": self.count,
            "min_ns": self.min,
            "mean_ns": round(self.mean),
            "p50_ns": p50,
            "p99_ns": p99,
            "p999_ns": p999,
            "max_ns": self.max,
        }


def weighted_quantile(values: NDArray[Any], weights: NDArray[Any], fraction: float) -> float:
    order = np.argsort(values)
    return float(values[order[_ranks(weights[order], fraction)]])


def _ranks(weights: NDArray[Any], fractions: ArrayLike) -> NDArray[np.intp]:
    below = np.cumsum(weights)
    # 0.99 * 300 is a hair over 297 in floating point.
    return np.searchsorted(below, np.asarray(fractions) * below[-1] * (1 - 1e-12))


def _tally(values: NDArray[np.int64], most: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The distinct values, which are from 0 to `most`, and their counts."""
    if most < 4 * len(values):
        counts = np.bincount(values)
        seen = np.flatnonzero(counts > 0)
        return seen, counts[seen]
    ordered = np.sort(values.astype(np.int32) if most < 1 << 31 else values)
    starts = _run_starts(ordered)
    return ordered[starts].astype(np.int64), np.diff(starts, append=len(ordered))


def _run_starts(ordered: NDArray[Any]) -> NDArray[np.intp]:
    return np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
