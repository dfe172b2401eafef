# SPDX-License-Identifier: MIT
"""What a report leaves out, which it says before anything else."""

from collections import Counter
from collections.abc import Iterator

from timecapsule.analysis.formats.benchmarks.benchmark import Benchmark
from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.formats.points import FIRES_WITH
from timecapsule.analysis.report.hardware import hardware_of, unstamped
from timecapsule.analysis.summary.agreement import Match
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.summarize import Summary
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import counted, format_ns, format_share

_UNPAIRED = {
    "overlapping": "the client wrote again before it had read the reply, as with pipelining or multiplexing",
    "unasked": "they answer nothing that was traced",
    "shared_hash": "their connections share a flow's hash",
    "cut": "a flight recorder's window cuts them",
}
_ENOUGH_HITS = 20
_NOTABLE = 1.25
"""The workload's own figure is this many times ours."""


def missing(
    trace: Trace,
    summary: Summary,
    names: Names,
    workload: Benchmark | None = None,
    agreement: Match | None = None,
) -> list[str]:
    lines = map(names.text, _missing(trace, summary, workload, agreement))
    return [*lines, *unstamped(hardware_of(trace, summary, names))]


def _missing(
    trace: Trace, summary: Summary, workload: Benchmark | None, agreement: Match | None
) -> Iterator[str]:
    yield from _absent(trace)
    if not any(node.slow_ns for node in trace.nodes.values()):  # whose journeys end with their node
        yield from _partial(summary)
    for node in trace.nodes.values():
        if node.lost_records:
            yield f"{node.name}: {counted(node.lost_records, 'record')} found the ring full, and were lost."
        yield from (f"{node.name}: {line}" for line in _dead_points(node))
    for reason, count in (+summary.requests.unpaired).items():
        yield f"{counted(count, 'write')} could not be paired into requests, since {_UNPAIRED[reason]}."
    if overlapped := summary.requests.counts["overlapped"]:
        yield f"{counted(overlapped, 'request')} may each be several, as writes and replies overlapped."
    if workload:
        yield from _beside_workload(summary, workload, agreement)


def _absent(trace: Trace) -> Iterator[str]:
    manifest = trace.described
    specs = manifest.experiment.nodes
    absent = [name for name in manifest.nodes if name not in trace.nodes]
    meant = [name for name in absent if getattr(specs.get(name), "trace", True)]
    if meant:
        yield f"The run was to trace {', '.join(meant)}, and has no capture of that."
    hosts = [node.host_name for node in trace.nodes.values() if node.role == "guest" and not node.host]
    if untraced := [
        name for name in dict.fromkeys(absent + hosts) if name not in meant and name not in trace.nodes
    ]:
        yield f"Not traced: {', '.join(untraced)}."


def _partial(summary: Summary) -> Iterator[str]:
    places: Counter[str] = Counter()
    for ending, count in summary.losses.endings.items():
        if ending.status == "partial" and not ending.spare:
            places[f"{ending.node} {ending.point}"] += count
    if count := places.total():
        place, most = places.most_common(1)[0]
        share = format_share(count / sum(summary.journeys.values()))
        line = f"{counted(count, 'journey')} ({share}) could not be followed from send to read; "
        line += f"{most:,} ended at {place}."
        yield line + f" {summary.outside:,} are from the edges of the flight recorders' windows." * bool(
            summary.outside
        )


def _dead_points(node: Node) -> Iterator[str]:
    if node.missing_points:
        yield f"its kernel lacks {', '.join(node.missing_points)}."
    on = {point["name"] for point in node.points if point.get("state") == "on"}
    for point, other in FIRES_WITH.items():
        if point in on and node.hits.get(point) == 0 and node.hits.get(other, 0) >= _ENOUGH_HITS:
            yield f"{point} never fired though {other} did, so its time is in the segments around it."


def _beside_workload(summary: Summary, workload: Benchmark, agreement: Match | None) -> Iterator[str]:
    if agreement and (unmatched := agreement.rows - len(agreement.pairs)):
        yield f"{unmatched:,} of the {agreement.rows:,} rows of sockperf's log match no round trip."
    traced = [way.total for way in (summary.requests.direction, summary.round_trip) if way]
    if not traced:
        return
    if (
        workload.observations
        and workload.observations > (count := max(each.count for each in traced))
        and not agreement
    ):
        yield f"{workload.tool} measured {workload.observations:,} requests, and {count:,} were traced."
    for key, fraction, word in (("max", 1, "slowest"), ("p99", 0.99, "p99"), ("p50", 0.5, "median")):
        theirs = workload.latency_us.get(key, 0) * (1e3 if workload.round_trip else 2e3)
        if theirs > _NOTABLE * (ours := max(int(each.quantiles(fraction)) for each in traced)):
            yield (
                f"{workload.tool}'s own {word} is {format_ns(theirs)}, and ours {format_ns(ours)}: the "
                "rest is outside our points, or in requests that were not followed."
            )
            return
