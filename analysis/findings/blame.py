# SPDX-License-Identifier: MIT
"""Share out the excess time of each slow journey among causes.

A segment's excess is what it took beyond its median in the fastest quarter (or tenth) of the journeys. One
that even there dwarfs the others, or has a long queue or a hot spot, is slow throughout, and all excess.
TCP's reason for holding a send back has the first claim on an excess, and the scheduler's record the next.
What is left goes to a queue, then to what the kernel's stacks show, then to the segment's own rule if it has
one, and is otherwise unexplained. This can be wrong where a machine stops as a whole (an SMI, or a hypervisor
below the host): the pause lands in whatever segment the packet was in.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.findings.causes import UNEXPLAINED
from timecapsule.analysis.findings.holdups import COUNTED, SEEN, explain_rest, seen_in, wait_causes
from timecapsule.analysis.formats.points import Point, Trait, has
from timecapsule.analysis.journeys.sites import UNTRACED, Segment
from timecapsule.analysis.summary.direction import Direction
from timecapsule.analysis.summary.distribution import weighted_quantile
from timecapsule.analysis.waits import functions
from timecapsule.analysis.waits.explain import STEAL

LEAST_EXCESS_NS = 20_000
LEAST_STEADY_NS = 200_000
_UNTRACED_STEADY = 10
_STOLEN_PART = 1 / 3
_HOT_PART, _HOT_DEPTH = 1 / 3, 3
"""A function's time includes that of its helpers, down to this depth."""
_LEAST_AHEAD = 3
_LEAST_STANDING = 10
_CAUSE_AFTER: dict[str, str] = {
    Point.TCP_OUT_OF_ORDER: "tcp-loss",
    Point.OVS_UPCALL: "ovs-upcall",
    Point.NEIGHBOUR_WAIT: "neighbour-wait",
}
_PIECE = ["row", "column", "cause", "node", "thread", "culprit", "detail", "ns", *SEEN, *COUNTED]
_BY_PLACE = [UNEXPLAINED, "slow-reader", "wire", "interrupt-deferred", UNTRACED]
"""These say only where the time went, so what a thread or a CPU did there goes before them."""


@dataclass(frozen=True)
class Blame:
    direction: Direction
    usual_ns: float
    """A fast journey, without the segments that are slow throughout."""
    steady: NDArray[np.bool_]
    """By segment: whether it is slow throughout."""
    pieces: pd.DataFrame
    """row (of the sample), column (the segment), cause, node, thread, culprit, detail, ns, SEEN, COUNTED"""
    fast_stacks: pd.Series


def blame(direction: Direction, lossy: bool, slow_ns: int) -> list[Blame]:
    """One for each size of message, since a large reply is not slow for taking longer than a small one.

    `lossy` says that TCP segments were lost, which is then why a congestion window is small. Where the
    fast journeys take less than `slow_ns`, no segment is slow throughout.
    """
    size, decides = direction.sample["size"].to_numpy(), direction.sample["decides"].to_numpy()
    # The first packets of a large message are always quicker than its last, and nothing waits for them.
    alike = [rows for each in np.unique(size) if (rows := (size == each) & (decides | (each == 0))).any()]
    return [
        _blame(direction if rows.all() else direction.only(rows), lossy, slow_ns, smallest=at == 0)
        for at, rows in enumerate(alike)
    ]


def _blame(direction: Direction, lossy: bool, slow_ns: int, smallest: bool) -> Blame:
    totals, weights = direction.sample["total_ns"].to_numpy(), direction.sample["weight"].to_numpy()
    waits = first = _placed(direction)
    if len(waits):
        causes = wait_causes(waits)
        first, waits = waits.assign(cause=causes)[causes.notna()], waits[causes.isna()]
    fast_share = fast_share_of(totals, weights)
    fast = totals <= weighted_quantile(totals, weights, fast_share)
    durations = np.nan_to_num(direction.durations)
    means = durations[fast].mean(axis=0)
    steady = _dwarfing(means) | _standing_queues(direction, means, direction.ahead[fast])
    steady |= _hot_spots(waits, fast, means)
    # An untraced stretch holds a dozen segments, so it is usual for it to be the longest.
    untraced = np.array([segment.layer == UNTRACED for segment in direction.segments], bool)
    steady &= smallest & (~untraced | (means >= _UNTRACED_STEADY * means[~untraced].sum()))
    steady &= means.sum() >= slow_ns
    rest = totals - durations[:, steady].sum(axis=1)
    kept_off = _kept_off(first, durations.shape) * ~steady
    usual, free = (weighted_quantile(x, weights, fast_share) for x in (rest, rest - kept_off.sum(axis=1)))
    baseline = pd.DataFrame(direction.durations[fast])
    # A fault that meets nearly every packet, each somewhere else, leaves no fast journey and no slow segment.
    if usual > 2 * free:
        usual, baseline = free, baseline - kept_off[fast]
    slow = rest > usual + max(usual, LEAST_EXCESS_NS)
    over = durations - baseline.median().fillna(0).to_numpy()
    excess = np.where(steady, durations, np.maximum(over, 0) * slow[:, None])
    excess *= direction.sample["decides"].to_numpy()[:, None]
    held = _held_back(direction, excess, lossy)
    excess[held["row"], held["column"]] = 0
    first, waits = (
        each[excess[each["row"], each["column"]] > 0] if len(each) else each for each in (first, waits)
    )
    scheduled = _scheduled(first, excess)
    np.subtract.at(
        excess, (scheduled["row"].to_numpy(int), scheduled["column"].to_numpy(int)), scheduled["ns"]
    )
    parts = []
    for column, segment in enumerate(direction.segments):
        # Crumbs would only make every segment a small finding.
        rows = np.flatnonzero(excess[:, column] > usual / 20)
        found = {
            "row": rows,
            "column": column,
            "cause": _by_segment(direction, column, segment, rows),
            "node": segment.node,
            "ns": excess[rows, column],
            "backlog_ns": _backlog_ns(direction, column, rows)
            if has(segment.end, Trait.BY_READER)
            else np.inf,
        }
        parts.append(pd.DataFrame(found))
    left = pd.concat(parts, ignore_index=True)
    left = explain_rest(left.assign(settled=~left["cause"].isin(_BY_PLACE)), waits, ["row", "column"])
    pieces = [found for found in (held.assign(**SEEN, **COUNTED), scheduled) if len(found)]
    usual_stacks = fast_stacks(direction.waits, direction.sample["journey"][fast])
    return Blame(
        direction, usual, steady, pd.concat([*pieces, left], ignore_index=True)[_PIECE], usual_stacks
    )


def _kept_off(waits: pd.DataFrame, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """By journey and segment, the time in those waits that have a known cause."""
    held = np.zeros(shape)
    if len(waits):
        known = waits[waits["cause"] != UNEXPLAINED]
        np.add.at(
            held, (known["row"].to_numpy(), known["column"].to_numpy()), known["duration_ns"].to_numpy()
        )
    return held


def fast_share_of(totals: NDArray[np.int64], weights: NDArray[np.float64]) -> float:
    """A quarter, or a tenth where the fault reaches into that quarter and would pass for the usual."""
    tenth, quarter = (weighted_quantile(totals, weights, share) for share in (0.1, 0.25))
    return 0.1 if len(totals) >= 50 and quarter > 4 * tenth else 0.25


def _dwarfing(means: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The one, two or three segments that each take twice as long as all the others together."""
    order = np.argsort(-means)
    steady = np.zeros(len(means), bool)
    for count in range(1, min(4, int((means > 0).sum()) // 3 + 1)):
        if means[order[count - 1]] >= max(2 * means[order[count:]].sum(), LEAST_STEADY_NS):
            steady[order[:count]] = True
    return steady


def _standing_queues(
    direction: Direction, means: NDArray[np.float64], ahead: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """The segments in which even the fastest journeys spend a quarter of their time behind a long queue."""
    known = np.array([not segment.counts_a_run for segment in direction.segments], bool)
    long = np.median(ahead, axis=0) >= _LEAST_STANDING
    return known & long & (means >= max(means.sum() / 4, LEAST_STEADY_NS))


def _hot_spots(waits: pd.DataFrame, fast: NDArray[np.bool_], means: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The segments in which one kernel function has a large part of even the fastest journeys."""
    hot = np.zeros(len(means), bool)
    if len(waits):
        ran = waits[fast[waits["row"]] & (waits["state"] == "running") & (waits["stack"] != "")]
        least = max(means.sum() * _HOT_PART, LEAST_STEADY_NS) * fast.sum()
        for column in ran["column"].unique():
            stacks = ran[ran["column"] == column].groupby("stack")["duration_ns"].sum()
            times = functions.time_by_function(stacks.items(), _HOT_DEPTH)
            hot[column] = max(times.values(), default=0) >= least
    return hot


def _held_back(direction: Direction, excess: NDArray[np.float64], lossy: bool) -> pd.DataFrame:
    segments, held = list(direction.segments), direction.sample["held_back"]
    in_socket = np.array(
        [has(s.start, Trait.IN_SOCKET) and not has(s.end, Trait.IN_SOCKET) for s in segments]
    )
    row, column = np.nonzero((excess > 0) & in_socket & held.notna().to_numpy()[:, None])
    why = held.iloc[row].to_numpy(object)
    loss = lossy & (why == "congestion window")
    found = {"row": row, "column": column, "ns": excess[row, column], "thread": "", "detail": ""}
    return pd.DataFrame(found).assign(
        cause=np.where(loss, "tcp-loss", "tcp-held-back"),
        node=[segments[at].node for at in column],
        culprit=np.where(loss, "", why),
    )


def _placed(direction: Direction) -> pd.DataFrame:
    """The waits, each with its `row` and `column`."""
    waits = direction.waits
    if waits.empty:
        return waits
    columns = {segment.name: at for at, segment in enumerate(direction.segments)}
    waits = waits.assign(
        row=pd.Index(direction.sample["journey"]).get_indexer(waits["journey"]),
        column=waits["segment"].map(columns),
    )
    return waits.dropna(subset="column").astype({"column": int})


def _scheduled(pieces: pd.DataFrame, excess: NDArray[np.float64]) -> pd.DataFrame:
    """The waits that have a cause, cut down to the excess of their segments."""
    if pieces.empty:
        return pd.DataFrame({name: np.zeros(0) for name in _PIECE})
    claimed = pieces.groupby(["row", "column"])["duration_ns"].transform("sum").clip(lower=1)
    room = excess[pieces["row"], pieces["column"]]
    # A halted vCPU counts nothing as stolen until it is woken, though its backend is kept off the CPU too.
    stolen = (pieces["cause"] == STEAL) & (pieces["layer"] == UNTRACED) & (claimed >= room * _STOLEN_PART)
    pieces = seen_in(
        pieces, pieces["duration_ns"] * np.where(stolen, room / claimed, np.minimum(room / claimed, 1))
    )
    return pieces.loc[pieces["ns"] > 0, _PIECE]


def fast_stacks(waits: pd.DataFrame, fast: pd.Series) -> pd.Series:
    """The time that one of these journeys or requests spends on each stack."""
    if waits.empty:
        return pd.Series(dtype=float)
    own = waits[waits["journey"].isin(fast) & (waits["stack"] != "")]
    return own.groupby("stack")["duration_ns"].sum() / max(len(fast), 1)


def _by_segment(
    direction: Direction, column: int, segment: Segment, rows: NDArray[np.intp]
) -> NDArray[np.str_]:
    """The cause that the segment itself, or its queue, gives for each of those rows."""
    cause = UNEXPLAINED
    if segment.start in _CAUSE_AFTER:
        cause = _CAUSE_AFTER[segment.start]
    elif segment.end == Point.SOCKET_ACCEPT:
        cause = "accept-queue"
    elif segment.layer == UNTRACED:
        return np.full(len(rows), UNTRACED)
    elif has(segment.start, Trait.READABLE) and has(segment.end, Trait.BY_READER):
        cause = "slow-reader"
    elif segment.start == Point.NIC_HARDWARE_RECEIVE and has(segment.end, Trait.POLL_START):
        cause = "interrupt-deferred"
    elif segment.layer == "wire":
        # Packets that the link held back arrive together, so those ahead are no evidence of a queue here.
        return np.full(len(rows), "wire")
    queued = direction.ahead[rows, column] >= _LEAST_AHEAD
    return np.where(queued & (not _stalled(direction, column, rows[queued])), "queueing", cause)


def _backlog_ns(direction: Direction, column: int, rows: NDArray[np.intp]) -> NDArray[np.float64]:
    """For a segment that ends journeys: when the reader began on a queue of earlier ones, if any."""
    ends = (direction.sample["start_ns"] + direction.sample["total_ns"]).to_numpy()
    reads = np.sort(ends)
    first, own = (np.searchsorted(reads, ends[rows] - ns) for ns in (direction.durations[rows, column], 0))
    return np.where(own - first >= _LEAST_AHEAD, reads[first], np.inf)


def _stalled(direction: Direction, column: int, rows: NDArray[np.intp]) -> bool:
    """Whether the queue had stopped, so that its length is an effect and no cause.

    Then each packet has more ahead of it than the one before, and yet waits less.
    """
    if len(rows) < 2:
        return False
    later = np.diff(direction.sample["start_ns"].to_numpy()[rows])
    shorter = -np.diff(direction.durations[rows, column]) > later / 2
    return bool(np.mean(shorter & (np.diff(direction.ahead[rows, column]) > 0)) > 0.6)
