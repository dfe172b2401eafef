# SPDX-License-Identifier: MIT
"""Exact histograms of single segments, with bins as narrow as asked."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from timecapsule.analysis.report.document import Section, Table
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.detail import segments_of
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import counted
from timecapsule.errors import UserError

_ROWS = 60
_BAR_WIDTH = 40


@dataclass
class Histogram:
    segment: str
    bin_ns: int
    counts: dict[int, int]
    """By the bin's lower edge. Empty bins are left out."""

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "counts": [{"from_ns": ns, "count": count} for ns, count in self.counts.items()]
        }

    def section(self) -> Section:
        """The stretch of bins that holds the most, and a row each for what lies below and above it."""
        edges, counts = np.array(list(self.counts)), np.array(list(self.counts.values()))
        before = np.concatenate([[0], np.cumsum(counts)])
        ends = np.searchsorted(edges, edges + _ROWS * self.bin_ns)
        first = int(np.argmax(before[ends] - before[:-1]))
        low, high = int(edges[first]), int(edges[ends[first] - 1]) + self.bin_ns
        shown = {ns: self.counts.get(ns, 0) for ns in range(low, high, self.bin_ns)}
        tallest = max(shown.values())
        rows = [[f"{ns:,}", f"{n:,}", "█" * -(-n * _BAR_WIDTH // tallest)] for ns, n in shown.items()]
        if below := int(before[first]):
            rows.insert(0, [f"under {low:,}", f"{below:,}", ""])
        if above := int(before[-1] - before[ends[first]]):
            rows.append([f"{high:,} and over", f"{above:,}", ""])
        about = f"{counted(before[-1], 'segment')} in bins of {self.bin_ns:,} ns."
        return Section(self.segment, [about, Table(["from (ns)", "count", ""], rows, range(2))])


def histograms(trace: Trace, selection: Selection, wanted: str, bin_ns: int, names: Names) -> list[Histogram]:
    """One for each segment whose name holds `wanted`."""
    if bin_ns < 1:
        raise UserError("--bin: must be 1ns or more")
    bins: dict[str, Counter[int]] = defaultdict(Counter)
    seen: dict[str, None] = {}
    for window in trace.windows():
        keep = selection.mask(trace, window.journeys)
        for group in (group for group in window.groups if keep[group.rows].any()):
            for at, segment in enumerate(segments_of(group, names)):
                seen[segment.name] = None
                if wanted.replace("->", "→") in segment.name:
                    durations = group.durations()[keep[group.rows], at]
                    edges, counts = np.unique(durations // bin_ns * bin_ns, return_counts=True)
                    bins[segment.name].update(dict(zip(edges.tolist(), counts.tolist(), strict=True)))
    if not seen:
        raise selection.nothing_found(trace)
    if not bins:
        raise UserError(f"--histogram: no segment's name holds {wanted!r}; one is {next(iter(seen))!r}")
    return [Histogram(name, bin_ns, dict(sorted(counts.items()))) for name, counts in bins.items()]
