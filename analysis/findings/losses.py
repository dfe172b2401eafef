# SPDX-License-Identifier: MIT
"""Findings from packets that did not arrive."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from timecapsule.analysis.findings import dropped
from timecapsule.analysis.findings.causes import DUPLICATE_REASONS
from timecapsule.analysis.findings.finding import EXAMPLES, Cluster, Finding
from timecapsule.analysis.findings.strength import FAIR_SHARE, STALL
from timecapsule.analysis.formats.points import Point, Trait, has
from timecapsule.analysis.journeys.sites import UNTRACED, Segment
from timecapsule.analysis.summary.distribution import weighted_quantile
from timecapsule.analysis.summary.losses import Ending
from timecapsule.analysis.summary.summarize import Summary
from timecapsule.analysis.units import counted, format_ns

_FEWEST = 3
_NEARLY_ALL = 0.8
_FULL_SOCKET = ("SOCKET_RCVBUFF", "PROTO_MEM")


def _onward(summary: Summary, node: str, point: str) -> Segment | None:
    found = (s for d in summary.directions for s in d.segments if (s.start_node, s.start) == (node, point))
    return next(found, None)


def _after(node: str, point: str, onward: Segment | None, cluster: Cluster) -> tuple[str, str, str]:
    """The segment, layer and node for packets last seen at a point. A guest is not to blame for its host."""
    leaves = has(point, Trait.EXIT | Trait.FRONTEND) and node in cluster.hosts
    name, layer = (
        (onward.name, onward.layer) if onward else (f"{node}: {point}", UNTRACED if leaves else "wire")
    )
    return name, layer, cluster.hosts[node] if leaves else node


def _with_requests(finding: Finding, waited: pd.DataFrame) -> Finding:
    """Sizes a finding by the requests that waited for its packets, if any did."""
    if waited.empty:
        return finding
    excess = round(weighted_quantile(waited["resend"].to_numpy(), waited["weight"].to_numpy(), 0.5))
    unanswered = round(waited["weight"][~waited["answered"]].sum())
    evidence = [f"Unanswered: {counted(unanswered, 'request')} that waited for them."] * bool(unanswered)
    examples = waited.nlargest(EXAMPLES, "resend")["journey"].tolist()
    count = round(waited["weight"].sum())
    return replace(
        finding, excess_ns=excess, journeys=count, requests=examples, evidence=finding.evidence + evidence
    )


def size_losses(
    summary: Summary, waited: pd.DataFrame, cluster: Cluster
) -> Iterator[tuple[Finding, str, str]]:
    """Each with the node and the point after which the packets vanish."""
    for link, sizes in summary.losses.sizes.items():
        largest = max(sizes.passed, default=0)
        above = {size: count for size, count in sizes.vanished.items() if size > largest}
        lost = sum(above.values())
        if sizes.passed.total() < _FEWEST or lost < max(_FEWEST, _NEARLY_ALL * sizes.vanished.total()):
            continue
        evidence = [
            f"After {link.node} {link.point}, all {lost:,} packets with {min(above):,} bytes of payload or "
            f"more vanished, and {sizes.passed.total():,} with up to {largest:,} bytes passed."
        ]
        finding = Finding(
            "size-loss",
            *_after(link.node, link.point, sizes.onward, cluster),
            culprit=None,
            excess_ns=0,
            share=None,
            journeys=lost,
            examples=[sizes.examples[size] for size in sorted(above)[:EXAMPLES]],
            evidence=evidence,
        )
        own = waited[(waited["node"] == link.node) & (waited["point"] == link.point)]
        yield _with_requests(finding, own), link.node, link.point


def resent(summary: Summary, segments: pd.DataFrame, cluster: Cluster) -> Finding | None:
    """Loss with nothing sent behind it, as in request and reply traffic, leaves no out-of-order wait."""
    if len(segments) < _FEWEST:
        return None
    places = Counter(zip(segments["last_node"], segments["last_point"], strict=True))
    (node, point), count = places.most_common(1)[0]
    return Finding(
        "tcp-loss",
        *_after(node, point, _onward(summary, node, point), cluster),
        culprit=None,
        excess_ns=round(segments["delay_ns"].median()),
        share=None,
        journeys=len(segments),
        examples=segments.nlargest(EXAMPLES, "delay_ns")["journey"].tolist(),
        evidence=[f"Of {len(segments):,} lost segments, {count:,} were last seen at {node} {point}."],
    )


def lost_requests(
    summary: Summary, waited: pd.DataFrame, whole_ns: float, cluster: Cluster
) -> Finding | None:
    """The same from requests, which also show what never got through, and need no complete journey."""
    if waited.empty or waited["resend"] @ waited["weight"] < FAIR_SHARE * whole_ns:
        return None
    if len(waited) < _FEWEST and (waited["resend"] < STALL * waited["usual"]).all():
        return None
    (node, point, machine), count = Counter(
        zip(waited["node"], waited["point"], waited["on"], strict=True)
    ).most_common(1)[0]
    place = _after(node, point, _onward(summary, node, point), cluster)
    if machine != node:
        place = f"{node}: {point}", UNTRACED, machine
    evidence = [f"Of {counted(len(waited), 'request')}, {count:,} lost a packet after {node} {point}."]
    examples = waited.nlargest(EXAMPLES, "resend")["example"].tolist()
    finding = Finding("tcp-loss", *place, None, 0, None, 0, examples, evidence)
    return _with_requests(finding, waited)


def _harmless(summary: Summary, ending: Ending, reason: str) -> bool:
    """Drops of a copy, a duplicate or a reset, and of what a socket that has closed no longer wants."""
    if ending.kind == "reset":
        return True
    if reason == "NO_SOCKET":
        read = (ending.node, Point.SOCKET_READ)
        samples = [d.sample for d in summary.directions if (d.path[-1].end_node, d.path[-1].end) == read]
        last_reads = [(sample["start_ns"] + sample["total_ns"]).max() for sample in samples]
        return (
            ending.kind != "syn"
            and bool(last_reads)
            and max(last_reads) < summary.losses.first_ended_ns[ending]
        )
    unread = ending.segment is not None and ending.segment.start == Point.SOCKET_ENQUEUE
    if reason in _FULL_SOCKET:
        # The burst that follows a stall elsewhere overflows any socket.
        unread = 2 * summary.losses.bunched[ending] >= summary.losses.endings[ending]
    return unread or ending.spare or reason in DUPLICATE_REASONS


def drops(summary: Summary, waited: pd.DataFrame, cluster: Cluster) -> Iterator[tuple[Finding, int]]:
    """Each with its number of packets."""
    losses, total = summary.losses, sum(summary.journeys.values())
    findings: dict[tuple[str, str], Finding] = {}
    for ending, count in losses.endings.most_common():
        why = dropped.explain(ending, count, losses.callers[ending], cluster.network[ending.node])
        if ending.status == "dropped" and not _harmless(summary, ending, why.reason):
            segment = ending.segment
            name, layer = (segment.name, segment.layer) if segment else (f"{ending.node}: drop", "host")
            new = Finding(
                "drops", name, layer, ending.node, why.reason or None, 0, None, 0, losses.examples[ending]
            )
            new.evidence, new.stack = why.evidence, why.stack
            findings.setdefault((ending.node, why.reason), new).journeys += count
    for (node, reason), finding in findings.items():
        if reason in dropped.OVERFLOWS:
            own = waited[(waited["node"] == node) & waited["reason"].isin(dropped.OVERFLOWS)]
            yield _with_requests(_overflow(summary, finding), own), finding.journeys
        elif finding.journeys >= max(_FEWEST, total / 1000):
            if len(own := waited[(waited["node"] == node) & (waited["reason"] == reason)]):
                sized = _with_requests(finding, own)
                cost = f"They cost {counted(sized.journeys, 'request')} {format_ns(sized.excess_ns)} each."
                finding.evidence = [*sized.evidence, cost]
            yield finding, finding.journeys


def _overflow(summary: Summary, drops: Finding) -> Finding:
    listeners = {
        port: one for (node, port), one in summary.connections.listeners.items() if node == drops.node
    }
    finding = replace(drops, cause="accept-queue", culprit=None)
    if full := [port for port in listeners if listeners[port].refused]:
        port = max(full, key=lambda port: listeners[port].refused)
        listener = listeners[port]
        finding.culprit = f"port {port}, backlog {listener.backlog}"
        said = [
            f"The queue of port {port}, with a backlog of {listener.backlog}, was full: "
            f"it refused {counted(listener.refused, 'packet')}, which TCP had to send again."
        ]
        if listener.waits.count:
            median, most = map(format_ns, listener.waits.quantiles([0.5, 1]).tolist())
            said.append(f"Connections waited {median} in it at the median, and {most} at most.")
        finding.evidence = said + drops.evidence[1:]
    return finding
