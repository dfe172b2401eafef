# SPDX-License-Identifier: MIT
"""Rank what explains the slow journeys. Only the captures are asked, never the experiment."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from timecapsule.analysis.findings import patterns
from timecapsule.analysis.findings.blame import Blame, blame
from timecapsule.analysis.findings.causes import CAUSES, DUPLICATE_REASONS, UNEXPLAINED
from timecapsule.analysis.findings.strength import LEAST_SHARE, Strength
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.journeys.sites import Segment
from timecapsule.analysis.summary.direction import SERVER, Direction
from timecapsule.analysis.summary.distribution import weighted_quantile
from timecapsule.analysis.summary.summarize import Ending, Summary
from timecapsule.analysis.units import counted, format_ns, format_share

_PART_OF_A_DELAY, _LONG_ALONE = 1 / 3, 3
"""A cause delayed a journey if it has this part of the delay, or takes so many usual journeys' time."""
_NOISE = 1 / 4
"""Delays below this part of a cause's typical one are noise that fell in the same segment."""
_EXAMPLES = 3


@dataclass
class Finding:
    cause: str
    segment: str
    layer: str
    node: str
    culprit: str | None
    excess_ns: int
    """The median, among the journeys that it delayed."""
    share: float | None
    """Of the excess time of all journeys; None for packets that never arrived."""
    journeys: int
    examples: list[int]
    evidence: list[str] = field(default_factory=list)
    throughout: bool = False
    period_ns: int | None = None
    period_packets: int | None = None
    ceiling_ns: int | None = None
    ahead_packets: int | None = None

    @property
    def what(self) -> str:
        held = f" while {self.culprit} ran" if self.culprit and self.cause.endswith("-wait") else ""
        return CAUSES[self.cause][0].format(node=self.node, culprit=self.culprit) + held

    @property
    def advice(self) -> str:
        if self.layer == SERVER:
            return "Profile the server, and see what stops it or shares its CPU."
        return CAUSES[self.cause][1]


def find(summary: Summary) -> list[Finding]:
    """The strongest first."""
    resent = _resent(summary)
    blames = [blame(direction, lossy=resent is not None) for direction in summary.directions]
    delays = _delays(blames, summary.round_trip)
    loss = next((finding for finding in delays if finding.cause == "tcp-loss"), None)
    if loss and resent:
        if _time(loss) > _time(resent):
            loss.evidence, resent = resent.evidence + loss.evidence, None
        else:
            waited = f"{counted(loss.journeys, 'more journey')} waited {format_ns(loss.excess_ns)}"
            resent.evidence.append(f"{waited} in {loss.segment}.")
            delays.remove(loss)
    # These are delays between journeys, so they have no share of the journeys' own excess.
    for other in filter(None, (resent, _slow_server(summary))):
        delays.insert(
            next((at for at, f in enumerate(delays) if _time(f) < _time(other)), len(delays)), other
        )
    # Many drops matter more than any delay, unless they are only the overflow of a queue that is a finding.
    queues = {finding.node for finding in delays if finding.cause == "queueing"}
    drops, total = _drops(summary), sum(summary.journeys.values())
    first = [drop for drop in drops if drop.journeys >= total / 100 and drop.node not in queues]
    return first + delays + [drop for drop in drops if drop not in first]


def _time(finding: Finding) -> int:
    return finding.excess_ns * finding.journeys


def _delays(blames: list[Blame], trips: Direction | None) -> list[Finding]:
    frames = [_labelled(at, one) for at, one in enumerate(blames) if len(one.pieces)]
    if not frames:
        return []
    pieces = pd.concat(frames, ignore_index=True)
    whole = pieces["weighted"].sum()
    per_journey = pieces.groupby(["direction", "row"])["ns"].sum()
    findings = []
    for _, part in pieces.groupby(["cause", "where"]):
        share = part["weighted"].sum() / whole
        if share >= LEAST_SHARE and (finding := _finding(blames, trips, part, per_journey, share)):
            findings.append(finding)
    return sorted(findings, key=lambda finding: -(finding.share or 0))


def _labelled(at: int, one: Blame) -> pd.DataFrame:
    """Add what the pieces are gathered by: one finding may span segments, and both directions."""
    pieces, segments = one.pieces, list(one.direction.segments)
    column = pieces["column"].to_numpy(int)
    where = pieces["node"].mask(
        pieces["cause"].isin([UNEXPLAINED, "queueing"]), np.array([s.name for s in segments])[column]
    )
    links = np.array([" ".join(sorted((s.start_node, s.end_node))) for s in segments])
    weight = one.direction.sample["weight"].to_numpy()[pieces["row"].to_numpy(int)]
    return pieces.assign(
        direction=at,
        where=where.mask(pieces["cause"] == "wire", links[column]),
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
        sums = sums[sums["ns"] >= typical * _NOISE]
    return sums.assign(weight=sums["weighted"] / sums["ns"])


def _finding(
    blames: list[Blame], trips: Direction | None, part: pd.DataFrame, per_journey: pd.Series, share: float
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
    )
    cause, culprit = part["cause"].iloc[0], _heaviest(part, "culprit")
    if not strength.worth_showing(cause):
        return None
    if not strength.bears_out(cause, culprit):
        cause = UNEXPLAINED
    segment, ahead = list(direction.segments)[column], direction.ahead[rows, column]
    evidence = _who_ran(part) or ([] if cause.startswith("tcp-") else _states(direction, column, rows))
    finding = Finding(
        cause=cause,
        segment=segment.name,
        layer=segment.layer,
        node=_heaviest(part[part["direction"] == at], "node") or segment.node,
        culprit=culprit,
        excess_ns=round(excess),
        share=round(float(share), 4),
        journeys=round(delayed["weight"].sum()),
        examples=direction.sample["journey"].iloc[own.nlargest(_EXAMPLES).index].tolist(),
        evidence=evidence + _queue(segment, ahead),
        throughout=strength.throughout,
        ahead_packets=None if segment.counts_a_run else round(np.median(ahead)) or None,
    )
    if not strength.throughout:
        anywhere = pd.concat([*onsets.values(), *_stalls_after_reading(finding, trips)])
        _add_patterns(finding, onsets[at], anywhere, own.to_numpy(), direction.interval_ns)
    return finding


def _stalls_after_reading(finding: Finding, trips: Direction | None) -> list[pd.DataFrame]:
    """What stops a server catches it now before its read, and now between that and its reply."""
    if trips is None or finding.cause != "slow-reader":
        return []
    sample = trips.sample
    stalls = sample[(sample["server_node"] == finding.node) & (sample[SERVER] >= finding.excess_ns / 2)]
    return [patterns.onsets(stalls)] if len(stalls) else []


def _heaviest(part: pd.DataFrame, column: str) -> str | None:
    """The value that goes with the most time, unless most of the time goes with none."""
    sums = part.groupby(column)["weighted"].sum()
    named = sums.drop("", errors="ignore")
    return str(named.idxmax()) if named.sum() >= sums.sum() / 2 > 0 else None


def _who_ran(part: pd.DataFrame) -> list[str]:
    evidence = []
    if thread := _heaviest(part, "thread"):
        evidence.append(f"The thread that waited was {thread}.")
    if thread and _heaviest(part, "culprit"):
        shares = part[part["culprit"] != ""].groupby("culprit")["weighted"].sum() / part["weighted"].sum()
        ran = ", ".join(f"{name} ({format_share(share)})" for name, share in shares.nlargest(3).items())
        evidence.append(f"The CPU was held by {ran}.")
    if detail := _heaviest(part, "detail"):
        evidence.append(f"The scheduler's record adds: {detail}.")
    return evidence


def _states(direction: Direction, column: int, rows: np.ndarray) -> list[str]:
    """What the thread that ends the segment was doing, where no other task was in its way."""
    waits, name = direction.waits, list(direction.segments)[column].name
    if waits.empty:
        return []
    waits = waits[(waits["segment"] == name) & waits["journey"].isin(direction.sample["journey"].iloc[rows])]
    sums = waits.groupby(["thread", "state", "culprit", "detail"], as_index=False)[["duration_ns"]].sum()
    sums["share"] = sums["duration_ns"] / max(np.nansum(direction.durations[rows, column]), 1)
    return [
        f"For {format_share(wait['share'])} of the segment, {wait['thread']} was {wait['state']}"
        + (f" while {wait['culprit']} ran" if wait["culprit"] else "")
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


def _add_patterns(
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
        every.append(counted(period, "traced packet"))
    if every:
        finding.evidence.append(f"It comes every {', or every '.join(every)}.")
    # The packets caught in one long stall are no sign of a ceiling.
    if len(spikes) >= 6 and (ceiling := patterns.ceiling(excess)):
        finding.ceiling_ns = round(ceiling)
        finding.evidence.append(f"It has a ceiling at {format_ns(ceiling)}, as from a timer or a time slice.")


def _slow_server(summary: Summary) -> Finding | None:
    """The one part of a round trip that is in no journey."""
    if (trips := summary.round_trip) is None:
        return None
    server, weight = trips.sample[SERVER].to_numpy(), trips.sample["weight"].to_numpy()
    rest = trips.sample["total_ns"].to_numpy() - server
    slow = server > 2 * np.maximum(rest, 10_000)
    excess = rest - weighted_quantile(rest, weight, 0.25)
    if slow.sum() < 3 or server[slow] @ weight[slow] < np.maximum(excess, 0) @ weight:
        return None
    node = str(trips.sample["server_node"][slow].mode()[0])
    return Finding(
        cause=UNEXPLAINED,
        segment=f"{node}: {Point.SOCKET_READ} → {Point.SOCKET_SEND}",
        layer=SERVER,
        node=node,
        culprit=None,
        excess_ns=round(weighted_quantile(server[slow], weight[slow], 0.5)),
        share=None,
        journeys=round(weight[slow].sum()),
        evidence=["The time is in the application, between reading a request and sending its reply."],
        examples=trips.sample.nlargest(_EXAMPLES, SERVER)["journey"].tolist(),
    )


def _resent(summary: Summary) -> Finding | None:
    """Loss with nothing sent behind it, as in request and reply traffic, leaves no out-of-order wait."""
    resent = summary.resent
    if len(resent) < 3:
        return None
    (node, point), count = Counter(zip(resent["last_node"], resent["last_point"], strict=True)).most_common(
        1
    )[0]
    onward = [s for d in summary.directions for s in d.segments if (s.start_node, s.start) == (node, point)]
    return Finding(
        cause="tcp-loss",
        segment=onward[0].name if onward else f"{node}: {point}",
        layer=onward[0].layer if onward else "wire",
        node=node,
        culprit=None,
        excess_ns=round(resent["delay_ns"].median()),
        share=None,
        journeys=len(resent),
        examples=resent.nlargest(_EXAMPLES, "delay_ns")["journey"].tolist(),
        evidence=[f"Of {len(resent):,} lost segments, {count:,} were last seen at {node} {point}."],
    )


def _harmless(summary: Summary, ending: Ending) -> bool:
    """Drops of a copy or a duplicate, and of what an application that closed its socket no longer wanted."""
    if ending.reason == "NO_SOCKET":
        read = (ending.node, Point.SOCKET_READ)
        samples = [d.sample for d in summary.directions if (d.path[-1].end_node, d.path[-1].end) == read]
        last_reads = [(sample["start_ns"] + sample["total_ns"]).max() for sample in samples]
        return bool(last_reads) and max(last_reads) < summary.first_ended_ns[ending]
    unread = ending.segment is not None and ending.segment.start == Point.SOCKET_ENQUEUE
    return unread or ending.spare or ending.reason in DUPLICATE_REASONS


def _drops(summary: Summary) -> list[Finding]:
    total = sum(summary.journeys.values())
    findings: dict[tuple[str, str], Finding] = {}
    for ending, count in summary.endings.most_common():
        if ending.status == "dropped" and not _harmless(summary, ending):
            segment, reason = ending.segment, ending.reason or None
            name, layer = (segment.name, segment.layer) if segment else (f"{ending.node}: drop", "host")
            evidence = [f"The kernel's reason: {ending.why}."] if reason else []
            new = Finding(
                "drops", name, layer, ending.node, reason, 0, None, 0, summary.examples[ending], evidence
            )
            findings.setdefault((ending.node, ending.reason), new).journeys += count
    return [finding for finding in findings.values() if finding.journeys >= max(3, total / 1000)]
