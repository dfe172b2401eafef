# SPDX-License-Identifier: MIT
"""The part of a report that a recording that was always on has of all its packets."""

from dataclasses import dataclass
from typing import Any

from timecapsule.analysis.report.document import Section, Table
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import counted, format_ns

_MOST_ROWS = 40


@dataclass
class AlwaysOn:
    slow_ns: int
    legs: int
    slow_legs: int
    slow_written: int
    segments: list[dict[str, Any]]

    def answer(self) -> str:
        return (
            f"Of {counted(self.legs, 'packet')}, {self.slow_legs:,} took longer than "
            f"{format_ns(self.slow_ns)} in this node, and {self.slow_written:,} of those were written."
        )

    def section(self) -> Section:
        worst = sorted(self.segments, key=lambda row: -row["max_ns"])[:_MOST_ROWS]
        rows = [
            [
                f"{row['start']} → {row['end']}",
                row["vm"],
                f"{row['count']:,}",
                *(format_ns(row[key]) for key in ("p50_ns", "p99_ns", "p999_ns", "max_ns")),
            ]
            for row in worst
        ]
        lead = "From the kernel's histograms. A percentile is the end of its bucket."
        lead += f" The JSON report has all {len(self.segments):,}." * (len(self.segments) > _MOST_ROWS)
        head = ["segment", "VM", "count", "p50", "p99", "p99.9", "max"]
        return Section("All packets", [lead, Table(head, rows, range(2, 7), (5,))])


def always_on_of(trace: Trace, names: Names) -> AlwaysOn | None:
    node = next(iter(trace.nodes.values()))
    if not node.slow_ns:
        return None
    segments = [
        {str(key): value for key, value in row.items()}
        | {key: names.name(row[key]) for key in ("node", "vm") if row[key]}
        for row in trace.histograms.to_dict("records")
    ]
    legs, slow, written = (node.counters.get(name, 0) for name in ("legs", "slow_legs", "slow_written"))
    return AlwaysOn(node.slow_ns, legs, slow, written, segments)
