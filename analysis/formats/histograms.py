# SPDX-License-Identifier: MIT
"""The histograms that the kernel keeps in a recording that is always on."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from timecapsule.analysis.formats.header import BUCKETS, HistogramRow

BOUNDS_NS = [step * 10**power for power in range(8) for step in (100, 150, 200, 300, 500, 700)]
"""Where each bucket ends, as tc_bound_ns() has it. One more has no end."""


@dataclass(frozen=True)
class Counts:
    buckets: tuple[int, ...] = (0,) * BUCKETS
    sum_ns: int = 0
    max_ns: int = 0

    @classmethod
    def of(cls, durations: NDArray[np.int64]) -> Self:
        buckets = np.bincount(np.searchsorted(BOUNDS_NS, durations), minlength=BUCKETS)
        return cls(tuple(buckets.tolist()), int(durations.sum()), int(durations.max(initial=0)))

    def __add__(self, other: "Counts") -> "Counts":
        buckets = tuple(map(sum, zip(self.buckets, other.buckets, strict=True)))
        return Counts(buckets, self.sum_ns + other.sum_ns, max(self.max_ns, other.max_ns))

    @property
    def count(self) -> int:
        return sum(self.buckets)

    def at_most(self, fraction: float) -> int:
        """The end of the bucket that holds this quantile, or the maximum if that is less."""
        wanted = fraction * self.count
        ends = (
            end for end, below in zip(BOUNDS_NS, accumulate(self.buckets), strict=False) if below >= wanted
        )
        return min(next(ends, self.max_ns), self.max_ns)


class Key(NamedTuple):
    """Two points' numbers, and a VM's device or 0."""

    start: int
    end: int
    ifindex: int


def add_rows(totals: dict[Key, Counts], rows: Iterable[HistogramRow]) -> None:
    for row in rows:
        key = Key(row["start"], row["end"], row["ifindex"])
        buckets = [0] * row["first"] + row["counts"]
        counts = Counts(tuple(buckets + [0] * (BUCKETS - len(buckets))), row["sum_ns"], row["max_ns"])
        totals[key] = totals.get(key, Counts()) + counts
