# SPDX-License-Identifier: MIT
"""Rank what explains the slow journeys and requests. Only the captures are asked, never the experiment."""

from collections.abc import Iterator

import pandas as pd

from timecapsule.analysis.findings import losses, servers
from timecapsule.analysis.findings.blame import blame
from timecapsule.analysis.findings.causes import UNEXPLAINED
from timecapsule.analysis.findings.delays import delays
from timecapsule.analysis.findings.dropped import OVERFLOWS
from timecapsule.analysis.findings.finding import FIRED, Cluster, Finding
from timecapsule.analysis.findings.strength import LEAST_SHARE
from timecapsule.analysis.summary.stalls import Stalls
from timecapsule.analysis.summary.summarize import Summary
from timecapsule.analysis.units import counted, format_ns
from timecapsule.analysis.waits.functions import is_stopped

_WAITED = ["journey", "example", "weight", "answered", "resend", "usual", "node", "point", "reason", "on"]


def find(summary: Summary, cluster: Cluster) -> list[Finding]:
    """The strongest first."""
    requests, whole_ns = summary.requests, 0.0
    between: list[Finding] = []
    waited = pd.DataFrame(columns=_WAITED)
    """The requests that waited for a lost packet."""
    if requests.direction:
        sample = servers.judged(requests, set(cluster.network))
        waited, whole_ns = sample[sample["resend"] > sample["usual"]], sample["excess"] @ sample["weight"]
        between += servers.slow_servers(requests, sample, summary.connections, cluster)

    # A loss with a known cause is told of once, under that cause.
    lost, segments = list(losses.drops(summary, waited, cluster)), summary.losses.resent
    waited = waited[(waited["reason"] == "") | ~waited["node"].isin([finding.node for finding, _ in lost])]
    segments = segments[~segments["drop_reason"].isin(OVERFLOWS)] if len(segments) else segments
    total = sum(summary.journeys.values())
    for finding, node, point in list(losses.size_losses(summary, waited, cluster)):
        lost.insert(0, (finding, total))
        waited = waited[(waited["node"] != node) | (waited["point"] != point)]
        if len(segments):
            segments = segments[(segments["last_node"] != node) | (segments["last_point"] != point)]
    resent = losses.resent(summary, segments, cluster) or losses.lost_requests(
        summary, waited, whole_ns, cluster
    )

    blames = [one for way in summary.directions for one in blame(way, resent is not None, cluster.slow_ns)]
    found, told = delays(blames, summary.round_trip, summary.stalls, cluster)
    if summary.by_requests and not summary.stalls.triggers:
        found = [
            finding for finding in found if finding.time_ns >= LEAST_SHARE * whole_ns or finding.throughout
        ]
    between = [finding for finding in between if not _had_yet_to_run(finding, found)]
    # These are delays between journeys, so they have no share of the journeys' own excess.
    # The loss is last: it takes the rank of the waits that it replaces, which its own size would not keep.
    for other in filter(None, (*between, *(finding for finding, _ in lost if finding.excess_ns), resent)):
        _insert(found, other)

    # Many drops matter more than any delay, unless they are only the overflow of a queue that is a finding.
    queues = {finding.node for finding in found if finding.cause == "queueing"}
    first = [drop for drop, packets in lost if packets >= total / 100 and drop.node not in queues]
    rest = [*found, *_other_stalls(summary.stalls, told), *(drop for drop, _ in lost if not drop.excess_ns)]
    return first + [finding for finding in rest if finding not in first]


def _had_yet_to_run(server: Finding, found: list[Finding]) -> bool:
    """The time inside an untraced VM begins at its tap, and so holds its host's wait to enter it."""
    entering = (x for x in found if x.layer == "hypervisor" and server.segment.startswith(f"{x.node}: "))
    return server.cause == servers.SLOW_SERVER and sum(x.time_ns for x in entering) >= server.time_ns / 2


def _insert(findings: list[Finding], new: Finding) -> None:
    """In order of the time that each costs. What holds up both journeys and the gaps between is told once."""
    same, told = [old for old in findings if _same_fault(old, new)], new
    if same and _is_the_source(new, same[0]):
        new.evidence += [line for old in same for line in _as_evidence(old)]
    elif same and _is_one_stop(same[0], new):
        told, same = same[0], same[:1]
        told.evidence += _as_evidence(new)
    elif same and (new.cause == same[0].cause or new.time_ns < same[0].time_ns):
        told, same = same[0], same[:1]
    else:
        same = []
    behind = (at for at, old in enumerate(findings) if old in same or old.time_ns < new.time_ns)
    at = next(behind, len(findings))
    findings[:] = [old for old in findings if old not in same]
    findings.insert(at, told)


def _as_evidence(finding: Finding) -> list[str]:
    count = counted(finding.journeys, "more request" if finding.requests else "more journey")
    waited = f"{count} waited {format_ns(finding.excess_ns)} in {finding.segment}."
    return [waited, *[FIRED] * (FIRED in finding.evidence)]


def _is_one_stop(reader: Finding, server: Finding) -> bool:
    """A stop is no work for the request that it happens to meet. A slow handler is, and keeps its finding."""
    causes = (reader.cause, server.cause) == ("slow-reader", "slow-server")
    return causes and is_stopped(reader.stack) and is_stopped(server.stack)


def _is_the_source(new: Finding, old: Finding) -> bool:
    """Both ends of a connection wait for what it lost, and however long they do, neither has lost it."""
    if new.cause == "accept-queue":
        return new.time_ns >= old.time_ns or bool(new.culprit)
    return new.cause == "tcp-loss"


def _same_fault(old: Finding, new: Finding) -> bool:
    """What stops a server catches it now before its read, and now between that and its reply."""
    alike = old.cause == new.cause != UNEXPLAINED or (old.cause, new.cause) == ("slow-reader", "slow-server")
    return alike and (old.node == new.node or new.cause == "tcp-loss")


def _other_stalls(stalls: Stalls, told: set[str]) -> Iterator[Finding]:
    """Whatever fired a flight recorder is a finding, even where nothing more can be said of it."""
    for segment, stall in stalls.found.items():
        if segment.name not in told:
            where, size = (
                (segment.name, segment.layer, segment.node),
                (stall.longest_ns, None, stall.journeys),
            )
            yield Finding(UNEXPLAINED, *where, None, *size, [stall.example], [FIRED])
    for node, trigger in stalls.triggers.items():
        if all(segment.end_node != node for segment in stalls.found):
            evidence = [
                "It fired the flight recorder, but began before the saved window, or is not selected."
            ]
            yield Finding(
                UNEXPLAINED, f"{node}: not recorded", "host", node, None, trigger or 0, None, 1, [], evidence
            )
