# SPDX-License-Identifier: MIT
"""The workload's own results, and how they agree with the traced round trips.

sockperf's full log has no packet identity and its clock has its own zero and rate, so rows are matched by
time. A few slow round trips are tried against the rows of like length, the offset under which their
neighbours fit best is kept, and it is followed outwards to learn the rate. Nothing here assumes that a
traced round trip is the shorter, so that can be tested. A match that is no better than chance is refused.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.arrays import largest
from timecapsule.analysis.formats.benchmarks.sockperf import FullLog, percentile
from timecapsule.analysis.trace import Trace

_FEWEST = 8
_ANCHORS = 6
_CANDIDATES = 300
_NEIGHBOURS = 16
_FIT_POINTS = 20_000


@dataclass(frozen=True)
class Match:
    rows: int
    pairs: pd.DataFrame
    """row, request, traced_ns, sockperf_ns, outside_ns"""
    unmatched_trips: int
    """Traced inside the span of the log, but with no row."""
    clock_ppm: int
    """How much faster sockperf's clock ran than ours. It measures the TSC's rate itself, and can miss."""

    def as_json(self) -> dict[str, int]:
        result = {
            "rows": self.rows,
            "matched": len(self.pairs),
            "unmatched_trips": self.unmatched_trips,
            "clock_ppm": self.clock_ppm,
            "longer": int((self.pairs["outside_ns"] < 0).sum()),
        }
        for name in ("sockperf", "traced", "outside"):
            values = np.sort(self.pairs[f"{name}_ns"].to_numpy())
            p50, p99 = (int(percentile(values, fraction)) for fraction in (0.5, 0.99))
            result |= {f"{name}_mean_ns": round(values.mean()), f"{name}_p50_ns": p50, f"{name}_p99_ns": p99}
        return result


def workload_trips(trace: Trace, trips: pd.DataFrame) -> pd.DataFrame:
    """Leave out the round trips of background load."""
    port = trace.described.workload.port
    if port:
        trips = trips[trace.flow_table.dport[trips["flow"]] == port]
    return trips[["request", "start_ns", "total_ns"]]


def match(trips: pd.DataFrame, log: FullLog) -> Match | None:
    if min(len(trips), len(log.tx_ns)) < _FEWEST:
        return None
    trips = trips.sort_values("start_ns", kind="stable")
    start, total = trips["start_ns"].to_numpy(float), trips["total_ns"].to_numpy()
    order = np.argsort(log.tx_ns, kind="stable")
    tx, rtt = log.tx_ns[order].astype(float), (log.rx_ns - log.tx_ns)[order]
    sent, margin = _on_log_clock(start, tx, *_anchor(start, total, tx, rtt))
    # sockperf reads its clock and then sends, so a round trip is that of the last row before it.
    row = np.searchsorted(tx, sent + margin, "right") - 1
    inside = (row >= 0) & (sent <= tx[-1] + min(rtt[-1], np.median(np.diff(tx)) / 2))
    found = np.flatnonzero(inside & (sent <= (tx + rtt)[row]))
    found = found[np.diff(row[found], prepend=-1) > 0]
    pairs = pd.DataFrame(
        {
            "row": order[row[found]],
            "request": trips["request"].to_numpy()[found],
            "traced_ns": total[found],
            "sockperf_ns": rtt[row[found]],
        }
    )
    if len(pairs) < max(_FEWEST, inside.sum() / 2):
        return None
    ranks = pairs[["traced_ns", "sockperf_ns"]].iloc[:: 1 + len(pairs) // _FIT_POINTS].rank()
    if ranks.nunique().min() < 2 or ranks.corr().to_numpy()[0, 1] < 0.5:
        return None
    pairs["outside_ns"] = pairs["sockperf_ns"] - pairs["traced_ns"]
    rate = (sent[-1] - sent[0]) / (start[-1] - start[0])
    return Match(len(tx), pairs, int(inside.sum()) - len(pairs), round(1e6 * (rate - 1)))


def _nearest(ordered: NDArray[Any], values: NDArray[Any]) -> NDArray[np.intp]:
    after = np.clip(np.searchsorted(ordered, values), 1, len(ordered) - 1)
    return after - (values - ordered[after - 1] < ordered[after] - values)


def _anchor(
    start: NDArray[Any], total: NDArray[Any], tx: NDArray[Any], rtt: NDArray[Any]
) -> tuple[int, float]:
    """One round trip, and the offset of sockperf's clock there."""
    best = (np.inf, 0, 0.0)
    for part in np.array_split(np.arange(len(start)), _ANCHORS):
        anchor = int(part[np.argmax(total[part])])
        near = slice(max(anchor - _NEIGHBOURS, 0), anchor + _NEIGHBOURS)
        offsets = tx[largest(-np.abs(rtt - total[anchor]), _CANDIDATES)] - start[anchor]
        sent = start[near] + offsets[:, None]
        row = _nearest(tx, sent)
        misfit = _spread(rtt[row] - total[near]) + _spread(tx[row] - sent)
        misfit /= _spread(total[None, near]) + 1
        at = int(np.argmin(misfit))
        best = min(best, (float(misfit[at]), anchor, float(offsets[at])))
    return best[1:]


def _spread(rows: NDArray[Any]) -> NDArray[np.float64]:
    """The mean distance from each row's median, without its worst fifth."""
    distance = np.sort(np.abs(rows - np.median(rows, axis=1, keepdims=True)), axis=1)
    return distance[:, : rows.shape[1] * 4 // 5].mean(axis=1)


def _on_log_clock(
    start: NDArray[Any], tx: NDArray[Any], anchor: int, offset: float
) -> tuple[NDArray[np.float64], float]:
    """Each start on sockperf's clock, and how far before its own row's time it may seem to fall."""
    since = start - start[anchor]
    line = np.array([0.0, offset])
    early, reach = 0.0, _NEIGHBOURS
    while reach < 4 * max(len(start), _NEIGHBOURS):
        near = slice(max(anchor - reach, 0), anchor + reach, 1 + reach // _FIT_POINTS)
        sent = start[near] + np.polyval(line, since[near])
        within = (sent >= tx[0]) & (sent <= tx[-1])
        when, miss = since[near][within], (tx[_nearest(tx, sent)] - sent)[within]
        if len(miss) >= 4:
            (t0, t1), (m0, m1) = ([np.median(half) for half in np.array_split(a, 2)] for a in (when, miss))
            slope = (m1 - m0) / (t1 - t0) if t1 > t0 else 0.0
            step = np.array([slope, np.median(miss - slope * when)])
            line += step
            early = float(np.quantile(miss - np.polyval(step, when), 0.9))
        reach *= 2
    gap = np.quantile(np.diff(tx), 0.05)
    return start + np.polyval(line, since), min(early + gap / 4, gap / 2)
