# SPDX-License-Identifier: MIT
"""What tracing adds to the workload's own round trips, from periods with and without it.

Packets of one period are alike, so the unit is the period: each pair gives one difference for each
percentile, and the interval is Student's over the pairs. The order within pairs alternates, which
cancels a steady drift.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from timecapsule.analysis.units import format_ns

PERCENTILES = {"p50": 0.5, "p99": 0.99, "p99.9": 0.999}
CONFIDENCE = 0.95


def measure(period: Callable[[bool], NDArray[np.int64]], pairs: int) -> dict[str, Any]:
    """`period(traced)` runs the workload once, and gives its round trips in nanoseconds."""
    figures = np.empty((2, pairs, len(PERCENTILES)))
    counts = []
    for pair in range(pairs):
        for traced in (False, True) if pair % 2 == 0 else (True, False):
            trips = period(traced)
            counts.append(len(trips))
            figures[int(traced), pair] = np.quantile(trips, list(PERCENTILES.values()), method="inverted_cdf")
    added = figures[1] - figures[0]
    margins = special.stdtrit(pairs - 1, (1 + CONFIDENCE) / 2) * added.std(axis=0, ddof=1) / np.sqrt(pairs)
    rows = zip(PERCENTILES.items(), *figures.mean(axis=1), margins, strict=True)
    return {
        "pairs": pairs,
        "confidence": CONFIDENCE,
        "fewest_round_trips": min(counts),
        "percentiles": {
            name: {
                "untraced_ns": round(untraced),
                "traced_ns": round(traced),
                "added_ns": round(traced - untraced),
                "low_ns": round(traced - untraced - margin),
                "high_ns": round(traced - untraced + margin),
            }
            if min(counts) >= round(1 / (1 - fraction))
            else None
            for (name, fraction), untraced, traced, margin in rows
        },
    }


def describe(overhead: dict[str, Any]) -> str:
    lines = [f"Round trip added by tracing: {overhead['pairs']} pairs of periods, {CONFIDENCE:.0%} intervals"]
    for name, row in overhead["percentiles"].items():
        if row is None:
            lines.append(f"  {name:6} a period had only {overhead['fewest_round_trips']} round trips")
            continue
        added, low, high = (format_ns(row[f"{key}_ns"], signed=True) for key in ("added", "low", "high"))
        share = row["added_ns"] / row["untraced_ns"]
        lines.append(f"  {name:6} {added} ({share:+.1%}) on {format_ns(row['untraced_ns'])}; {low} to {high}")
    return "\n".join(lines)
