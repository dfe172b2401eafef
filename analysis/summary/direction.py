# SPDX-License-Identifier: MIT
"""What a report keeps about the journeys that go one way.

Counts, means and percentiles cover every journey. What needs whole journeys (stacking, findings, plots over
time) uses a sample of bounded size. A short run is kept whole. From a long one we keep the slowest, the
slowest of each stretch, and a random part, weighted so that together they stand for all.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.arrays import Columns, joined, largest
from timecapsule.analysis.journeys.sites import Segment
from timecapsule.analysis.requests.parts import REQUEST_LAYERS
from timecapsule.analysis.summary.distribution import Distribution

ROUND_TRIP = "round trip"
REQUEST = "request"
BANDS = {"p50": (0.45, 0.55), "p99": (0.9875, 0.9925), "p99.9": (0.99875, 0.99925)}
STACKS = ("mean", *BANDS)
_SMALL_BYTES = 4096


def size_class(size: NDArray[np.int64]) -> NDArray[np.int64]:
    """0 for a small message, and one more for each fourfold. A large one is not slow for taking longer."""
    return np.ceil(np.log2(np.maximum(size, _SMALL_BYTES) / _SMALL_BYTES) / 2).astype(np.int64)


@dataclass
class Direction:
    name: str
    total: Distribution
    layer_sums: dict[str, int]
    segments: dict[Segment, Distribution]
    """In the order of the path."""
    path: tuple[Segment, ...]
    """The commonest one."""
    sample: pd.DataFrame
    """By time: the columns that were added, with a layer's under its bare name; ordinal, weight, random."""
    durations: NDArray[np.float64]
    """The sample's rows, and a column for each segment; NaN where the journey has no such segment."""
    ahead: NDArray[np.float64]
    """Likewise, the packets that were ahead in the segment's queue."""
    waits: pd.DataFrame

    @property
    def interval_ns(self) -> float:
        """The usual time from one journey's start to the next one's."""
        steps = self.sample["start_ns"].diff() / self.sample["ordinal"].diff()
        return float(steps.median()) if len(steps) > 1 else 0.0

    def only(self, rows: NDArray[np.bool_]) -> "Direction":
        """With a part of the sample. The distributions stay those of the whole."""
        sample = self.sample[rows].reset_index(drop=True)
        waits = self.waits[self.waits["journey"].isin(sample["journey"])] if len(self.waits) else self.waits
        return replace(
            self, sample=sample, durations=self.durations[rows], ahead=self.ahead[rows], waits=waits
        )

    @cached_property
    def _by_total(self) -> NDArray[np.intp]:
        return np.argsort(self.sample["total_ns"].to_numpy(), kind="stable")

    @cached_property
    def _layer_ns(self) -> NDArray[np.float64]:
        return self.sample[list(self.layer_sums)].to_numpy(float)

    def _weights(self, stack: str) -> NDArray[np.float64]:
        """Weights that add up to 1 and pick out the journeys near a percentile, or all for the mean."""
        weight = self.sample["weight"].to_numpy()
        if stack in BANDS:
            order = self._by_total
            edges = np.concatenate([[0], np.cumsum(weight[order])]) / weight.sum()
            weight = np.zeros(len(weight))
            weight[order] = np.diff(np.clip(edges, *BANDS[stack]))
        return weight / weight.sum()

    def layers(self, stack: str) -> dict[str, float]:
        if stack == "mean":
            return {layer: ns / self.total.count for layer, ns in self.layer_sums.items()}
        stacked = self._weights(stack) @ self._layer_ns
        return dict(zip(self.layer_sums, stacked.tolist(), strict=True))


@dataclass
class DirectionBuilder:
    """Takes a direction's journeys a window at a time."""

    name: str
    total: Distribution = field(default_factory=Distribution)
    layer_sums: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    segments: dict[Segment, Distribution] = field(default_factory=lambda: defaultdict(Distribution))
    paths: dict[tuple[Segment, ...], int] = field(default_factory=lambda: defaultdict(int))
    samples: list[Columns] = field(default_factory=list)
    cells: list[tuple[NDArray[np.intp], tuple[Segment, ...], NDArray[np.int64], NDArray[np.int64]]] = field(
        default_factory=list
    )
    waits: list[pd.DataFrame] = field(default_factory=list)
    sampled: int = 0

    def add_journeys(self, journeys: Columns, budget: int) -> NDArray[np.intp]:
        """Returns each journey's row in the sample, or -1."""
        layers = [layer for layer in REQUEST_LAYERS if f"{layer}_ns" in journeys]
        totals = journeys["total_ns"]
        picked, weight, random = _pick(totals, budget, seed=self.total.count)
        names = {f"{layer}_ns": layer for layer in layers}
        sample = {names.get(name, name): column.take(picked) for name, column in journeys.items()}
        self.samples.append(
            sample | {"ordinal": picked + self.total.count, "weight": weight, "random": random}
        )
        self.total.add(totals)
        for column, layer in names.items():
            self.layer_sums[layer] += int(journeys[column].sum())
        rows = np.full(len(totals), -1)
        rows[picked] = self.sampled + np.arange(len(picked))
        self.sampled += len(picked)
        return rows

    def finish(self) -> Direction:
        ordered = _path_order(self.paths)
        column = {segment: at for at, segment in enumerate(ordered)}
        durations = np.full((self.sampled, len(ordered)), np.nan)
        ahead = np.zeros_like(durations)
        for rows, path, ns, counts in self.cells:
            columns = np.array([column[segment] for segment in path], np.intp)
            if len(set(path)) == len(path):
                durations[np.ix_(rows, columns)], ahead[np.ix_(rows, columns)] = ns, counts
                continue
            for at, segment in enumerate(path):
                # On stacked devices a journey has the same segment twice.
                durations[rows, column[segment]] = np.nan_to_num(durations[rows, column[segment]]) + ns[:, at]
                ahead[rows, column[segment]] += counts[:, at]
        return Direction(
            name=self.name,
            total=self.total,
            layer_sums=dict(self.layer_sums),
            segments={segment: self.segments[segment] for segment in ordered},
            path=max(self.paths, key=lambda path: self.paths[path], default=()),
            sample=pd.DataFrame(joined(self.samples), copy=False),
            durations=durations,
            ahead=ahead,
            waits=pd.concat(self.waits, ignore_index=True) if self.waits else pd.DataFrame(),
        )


def _pick(
    totals: NDArray[np.int64], budget: int, seed: int
) -> tuple[NDArray[np.intp], NDArray[np.float64], NDArray[np.bool_]]:
    """The rows to keep, their weights, and which of them were drawn at random."""
    count = len(totals)
    if count <= budget:
        return np.arange(count), np.ones(count), np.ones(count, bool)
    certain, random = np.zeros(count, bool), np.zeros(count, bool)
    certain[largest(totals, budget // 3)] = True
    width = count // (budget // 6)
    stretches = totals[: count // width * width].reshape(-1, width)
    certain[np.arange(len(stretches)) * width + stretches.argmax(axis=1)] = True
    random[np.random.default_rng(seed).choice(count, budget // 2, replace=False)] = True
    picked = np.flatnonzero(certain | random)
    others = (~certain).sum() / max(int((random & ~certain).sum()), 1)
    return picked, np.where(certain[picked], 1.0, others), random[picked]


def _path_order(paths: dict[tuple[Segment, ...], int]) -> list[Segment]:
    """Merge paths that differ in their optional stamps into one order, led by the commonest."""

    def ends(segment: Segment) -> list[tuple[str, str]]:
        return [(segment.start_node, segment.start), (segment.end_node, segment.end)]

    stamps: list[tuple[str, str]] = []
    for path in sorted(paths, key=lambda path: -paths[path]):
        at = 0
        for stamp in (stamp for segment in path for stamp in ends(segment)):
            if stamp not in stamps:
                stamps.insert(at, stamp)
            at = stamps.index(stamp) + 1
    segments = dict.fromkeys(segment for path in paths for segment in path)
    return sorted(segments, key=lambda segment: list(map(stamps.index, ends(segment))))
