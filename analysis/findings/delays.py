# SPDX-License-Identifier: MIT
"""Findings from the time that journeys lost in their segments."""

import numpy as np
import pandas as pd

from timecapsule.analysis.findings import patterns
from timecapsule.analysis.findings.blame import Blame
from timecapsule.analysis.findings.causes import KERNEL_BUSY, QDISC, UNEXPLAINED
from timecapsule.analysis.findings.evidence import add_stacks, has_one_place, heaviest, ticks_bear_out
from timecapsule.analysis.findings.finding import EXAMPLES, FIRED, Cluster, Finding
from timecapsule.analysis.findings.strength import LEAST_SHARE, Strength
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.journeys.sites import UNTRACED, Segment
from timecapsule.analysis.requests.parts import SERVER
from timecapsule.analysis.summary.detail import held_by
from timecapsule.analysis.summary.direction import Direction
from timecapsule.analysis.summary.distribution import weighted_quantile
from timecapsule.analysis.summary.stalls import Stalls
from timecapsule.analysis.units import counted, format_ns, format_share

_PART_OF_A_DELAY, _LONG_ALONE = 1 / 3, 3
"""A cause delayed a journey if it has this part of the delay, or takes so many usual journeys' time."""
NOISE = 1 / 4
"""Delays below this part of a cause's typical one are noise that fell in the same segment."""


def delays(
    blames: list[Blame], trips: Direction | None, stalls: Stalls, cluster: Cluster
) -> tuple[list[Finding], set[str]]:
    """The largest share first. Also the segments whose stalls fired a flight recorder and are told of."""
    frames = [_labelled(at, one, stalls) for at, one in enumerate(blames) if len(one.pieces)]
    if not frames:
        return [], set()
    pieces = pd.concat(frames, ignore_index=True)
    whole = pieces["weighted"].sum()
    per_journey = pieces.groupby(["direction", "row"])["ns"].sum()
    findings, told = [], set()
    for _, part in pieces.groupby(["cause", "where"]):
        share, stalled = (
            part["weighted"].sum() / whole,
            part.groupby(["stall", "direction", "row"])["of_stall"].sum(),
        )
        fired = set(stalled[stalled > 0.5].index.unique("stall"))
        if (share >= LEAST_SHARE or fired) and (
            finding := _finding(blames, trips, part, per_journey, share, bool(fired), cluster)
        ):
            findings.append(finding)
            told |= fired
    return sorted(findings, key=lambda finding: -(finding.share or 0)), told


def _labelled(at: int, one: Blame, stalls: Stalls) -> pd.DataFrame:
    """Add what the pieces are gathered by: one finding may span segments, and both directions."""
    pieces, segments = one.pieces, list(one.direction.segments)
    column = pieces["column"].to_numpy(int)
    where = pieces["node"].mask(
        pieces["cause"].isin([UNEXPLAINED, "queueing"]), np.array([s.name for s in segments])[column]
    )
    links = np.array([" ".join(sorted((s.start_node, s.end_node))) for s in segments])
    weight = one.direction.sample["weight"].to_numpy()[pieces["row"].to_numpy(int)]
    took = one.direction.durations[pieces["row"].to_numpy(int), column]
    trigger = np.array([(s in stalls.found and stalls.triggers[s.end_node]) or np.inf for s in segments])[
        column
    ]
    return pieces.assign(
        direction=at,
        where=where.mask(pieces["cause"].isin(["wire", UNTRACED]), links[column]),
        stall=np.array([s.name for s in segments])[column],
        of_stall=np.where(took >= trigger, pieces["ns"] / np.maximum(took, 1), 0),
        weighted=pieces["ns"] * weight,
    )


def _delayed(part: pd.DataFrame, per_journey: pd.Series, usual_ns: float) -> pd.DataFrame:
    """The journeys that these pieces really delayed, by direction and row: `ns`, and their `weight`."""
    sums = part.groupby(["direction", "row"])[["ns", "weighted"]].sum()
    good_part = sums["ns"] >= per_journey[sums.index] * _PART_OF_A_DELAY
    sums = sums[good_part | (sums["ns"] >= _LONG_ALONE * usual_ns)]
    if len(sums):
        # Half of the time is in delays of this size or more.
        typical = weighted_quantile(sums["ns"].to_numpy(), sums["weighted"].to_numpy(), 0.5)
        sums = sums[sums["ns"] >= typical * NOISE]
    return sums.assign(weight=sums["weighted"] / sums["ns"])


def _finding(
    blames: list[Blame],
    trips: Direction | None,
    part: pd.DataFrame,
    per_journey: pd.Series,
    share: float,
    fired: bool,
    cluster: Cluster,
) -> Finding | None:
    """`part` has the pieces of one cause in one spot. It is told by the segment that has most of them."""
    at, column = part.groupby(["direction", "column"])["weighted"].sum().nlargest(1).index[0]
    main, direction = blames[at], blames[at].direction
    delayed = _delayed(part, per_journey, main.usual_ns)
    by_direction = {way: delayed.loc[way] for way in delayed.index.unique("direction")}
    if at not in by_direction:
        return None
    own, rows = by_direction[at]["ns"], by_direction[at].index.to_numpy(int)
    onsets = {
        way: patterns.onsets(blames[way].direction.sample.iloc[found.index.to_numpy(int)])
        for way, found in by_direction.items()
    }
    excess = weighted_quantile(delayed["ns"].to_numpy(), delayed["weight"].to_numpy(), 0.5)
    strength = Strength(
        times_usual=excess / max(main.usual_ns, 1),
        share=share,
        spikes=len(onsets[at]),
        journeys=len(rows),
        throughout=bool(main.steady[column]),
        fired=fired,
    )
    cause, culprit = part["cause"].iloc[0], heaviest(part, "culprit")
    if not strength.worth_showing(cause, culprit):
        return None
    segment, ahead = list(direction.segments)[column], direction.ahead[rows, column]
    states = _states(direction, column, rows)
    if cause == "wire" and (holder := _kept_dom0_off(direction, column, rows)) is not None:
        cause, culprit = "vcpu-wait", holder or None
    if cause == UNEXPLAINED and _is_shaped(segment, part, strength):
        cause, culprit = "queueing", QDISC
    if cause == KERNEL_BUSY and not is_busy(part, strength):
        cause, culprit = UNEXPLAINED, None
    if not strength.bears_out(cause, culprit or (fired and cause == "slow-reader" and states)):
        cause = UNEXPLAINED
    if cause in ("wire", UNEXPLAINED) and cluster.hides_a_vcpu_wait(segment):
        cause = UNTRACED
    evidence = who_ran(part) or ([] if cause.startswith("tcp-") else states)
    evidence += [FIRED] * fired
    node = heaviest(part[part["direction"] == at], "node") or segment.node
    finding = Finding(
        cause=cause,
        segment=segment.name,
        layer=segment.layer,
        node=cluster.at_fault(cause, segment, node),
        culprit=culprit,
        excess_ns=round(excess),
        share=round(float(share), 4),
        journeys=round(delayed["weight"].sum()),
        examples=direction.sample["journey"].iloc[own.nlargest(EXAMPLES).index].tolist(),
        evidence=evidence + ([] if cause == "interrupt-deferred" else _queue(segment, ahead)),
        throughout=strength.throughout,
        ahead_packets=None if segment.counts_a_run else round(np.median(ahead)) or None,
    )
    add_stacks(finding, part, main.fast_stacks * (not strength.throughout), cluster)
    if not strength.throughout:
        anywhere = pd.concat([*onsets.values(), *_stalls_after_reading(finding, trips)])
        add_patterns(finding, onsets[at], anywhere, own.to_numpy(), direction.interval_ns)
    return finding


def is_busy(part: pd.DataFrame, strength: Strength) -> bool:
    """A packet's path is all kernel code, so any pause of the machine is sampled in some function."""
    return has_one_place(part) and (strength.has_a_pattern or (strength.is_long and ticks_bear_out(part)))


def _is_shaped(segment: Segment, part: pd.DataFrame, strength: Strength) -> bool:
    """Packets lay in a qdisc again and again, and no thread or CPU was at work on them."""
    at_work = part["weighted"][part["state"].isin(["running", "runnable"])].sum()
    idle = at_work < part["weighted"].sum() / 2
    return segment.start == Point.QDISC_ENQUEUE and strength.has_a_pattern and bool(idle)


def _kept_dom0_off(direction: Direction, column: int, rows: np.ndarray) -> str | None:
    """Who ran while the receiving dom0 waited, if that is most of the time. It may be dom0's own guest."""
    waits = _waits_in(direction, column, rows)
    waits = waits[(waits["kind"] == "vcpu") & (waits["state"] == "runnable")] if len(waits) else waits
    if waits.empty or waits["duration_ns"].sum() < np.nansum(direction.durations[rows, column]) / 2:
        return None
    return str(waits.groupby("culprit")["duration_ns"].sum().idxmax())


def _waits_in(direction: Direction, column: int, rows: np.ndarray) -> pd.DataFrame:
    waits, name = direction.waits, list(direction.segments)[column].name
    if waits.empty:
        return waits
    return waits[(waits["segment"] == name) & waits["journey"].isin(direction.sample["journey"].iloc[rows])]


def _stalls_after_reading(finding: Finding, trips: Direction | None) -> list[pd.DataFrame]:
    """What stops a server catches it now before its read, and now between that and its reply."""
    if trips is None or finding.cause != "slow-reader":
        return []
    sample = trips.sample
    stalls = sample[(sample["server_node"] == finding.node) & (sample[SERVER] >= finding.excess_ns / 2)]
    return [patterns.onsets(stalls)] if len(stalls) else []


def who_ran(part: pd.DataFrame) -> list[str]:
    evidence = []
    if (thread := heaviest(part, "thread")) and thread not in Cluster.NO_THREADS:
        state = heaviest(part, "state")
        evidence.append(
            f"The time is that of {thread}."
            if state == "running"
            else f"The thread that waited was {thread}."
        )
    if thread and heaviest(part, "culprit") and heaviest(part, "state") in ("runnable", "running"):
        shares = part[part["culprit"] != ""].groupby("culprit")["weighted"].sum() / part["weighted"].sum()
        ran = ", ".join(f"{name} ({format_share(share)})" for name, share in shares.nlargest(3).items())
        evidence.append(f"The CPU was held by {ran}.")
    if detail := heaviest(part, "detail"):
        evidence.append(f"The scheduler's record adds: {detail}.")
    return evidence


def _states(direction: Direction, column: int, rows: np.ndarray) -> list[str]:
    """What the thread that ends the segment was doing, where no other task was in its way."""
    if (waits := _waits_in(direction, column, rows)).empty:
        return []
    waits = waits[~waits["thread"].isin(Cluster.NO_THREADS)]
    sums = waits.groupby(["thread", "state", "culprit", "detail"], as_index=False)[["duration_ns"]].sum()
    sums["share"] = sums["duration_ns"] / max(np.nansum(direction.durations[rows, column]), 1)
    return [
        f"For {format_share(wait['share'])} of the segment, {wait['thread']} was {wait['state']}"
        + (held_by(wait["state"], wait["culprit"]))
        + (f" ({wait['detail']})." if wait["detail"] else ".")
        for wait in sums[sums["share"] >= 0.25].nlargest(2, "share").to_dict("records")
    ]


def _queue(segment: Segment, ahead: np.ndarray) -> list[str]:
    if (median := np.median(ahead)) < 1:
        return []
    if segment.counts_a_run:
        return [f"The poll that took them had taken {counted(median, 'packet')} without a rest."]
    return [f"They were behind {counted(median, 'packet')} at the median, {ahead.max():,.0f} at most."]


def _period_ns(spikes: pd.DataFrame, interval_ns: float) -> float | None:
    # A packet meets a stall at any moment of it, but is let go as it ends.
    starts = spikes["start_ns"].to_numpy()
    ends = starts + spikes["total_ns"].to_numpy()
    return patterns.period(ends, interval_ns) or patterns.period(starts, interval_ns)


def add_patterns(
    finding: Finding, spikes: pd.DataFrame, anywhere: pd.DataFrame, excess: np.ndarray, interval_ns: float
) -> None:
    """`anywhere` adds the same fault's other spikes: on a link it meets now a request and now a reply."""
    every = []
    own_period = _period_ns(spikes, interval_ns)
    if period := _period_ns(anywhere.sort_values("start_ns", kind="stable"), interval_ns) or own_period:
        finding.period_ns = round(period)
        every.append(format_ns(period))
    # Packets are counted in this direction alone, which may meet only every other spike.
    skips = own_period and period and own_period > 1.5 * period
    if not skips and (period := patterns.period(spikes["ordinal"].to_numpy(), step=1)):
        finding.period_packets = round(period)
        every.append(counted(period, "request" if finding.requests else "traced packet"))
    if every:
        finding.evidence.append(f"It comes every {', or every '.join(every)}.")
    # The packets caught in one long stall are no sign of a ceiling.
    if len(spikes) >= 6 and (ceiling := patterns.ceiling(excess)):
        finding.ceiling_ns = round(ceiling)
        finding.evidence.append(f"It has a ceiling at {format_ns(ceiling)}, as from a timer or a time slice.")
