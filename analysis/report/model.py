# SPDX-License-Identifier: MIT
"""Everything that a report says, and its JSON form."""

import dataclasses
import json
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from timecapsule.analysis.findings import patterns
from timecapsule.analysis.findings.finding import Cluster, Finding
from timecapsule.analysis.findings.rank import find
from timecapsule.analysis.formats.benchmarks import read_benchmark, read_full_log
from timecapsule.analysis.formats.benchmarks.benchmark import Benchmark
from timecapsule.analysis.report.always_on import AlwaysOn, always_on_of
from timecapsule.analysis.report.hardware import hardware_of
from timecapsule.analysis.report.missing import missing
from timecapsule.analysis.report.requests import requests_json, tcp_json, vms_json
from timecapsule.analysis.report.setup import Setup, environment_of, setup_of
from timecapsule.analysis.summary.agreement import Match, match
from timecapsule.analysis.summary.anonymize import Names, names_for
from timecapsule.analysis.summary.direction import STACKS
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.summary.summarize import Summary, summarize
from timecapsule.analysis.trace import Trace
from timecapsule.errors import UserError


@dataclass
class Report:
    title: str
    version: str
    selection: str
    duration_ns: int
    summary: Summary
    findings: list[Finding]
    changes: list[patterns.Change]
    nodes: dict[str, dict[str, Any]]
    environment: dict[str, dict[str, str]]
    clocks: list[dict[str, Any]]
    hardware: list[dict[str, Any]]
    lost_records: int
    warnings: list[str]
    missing: list[str]
    workload: Benchmark | None
    agreement: Match | None
    setup: Setup
    anonymous: bool
    always_on: AlwaysOn | None

    def as_json(self) -> dict[str, Any]:
        summary = self.summary
        return {
            "version": self.version,
            "selection": self.selection or None,
            "duration_ns": self.duration_ns,
            "journeys": summary.journeys,
            "lost_records": self.lost_records,
            "always_on": dataclasses.asdict(self.always_on) if self.always_on else None,
            "findings": [dataclasses.asdict(f) | {"what": f.what, "advice": f.advice} for f in self.findings],
            "requests": requests_json(summary.requests),
            "vms": vms_json(summary),
            "tcp": tcp_json(summary.connections),
            "changes": [dataclasses.asdict(change) for change in self.changes],
            "directions": [
                {"name": direction.name}
                | direction.total.as_json()
                | {"layers": {s: {k: round(ns) for k, ns in direction.layers(s).items()} for s in STACKS}}
                for direction in summary.with_round_trip
            ],
            "segments": [
                {
                    "name": segment.name,
                    "layer": segment.layer,
                    "node": segment.node,
                    "direction": direction.name,
                }
                | distribution.as_json()
                for direction in summary.directions
                for segment, distribution in direction.segments.items()
            ],
            "unfinished": [
                {"status": e.status, "node": e.node, "point": e.point, "count": count}
                | {"reason": e.reason or None, "place": e.function or None, "spare": e.spare, "kind": e.kind}
                for e, count in summary.losses.endings.most_common()
            ],
            "asides": [{"name": name} | times.as_json() for name, times in summary.asides.items()],
            "held_back": dict(summary.held_back),
            "counts": summary.counts,
            "flows": dict(summary.flows),
            "workload": self.workload.as_json() if self.workload else None,
            "agreement": self.agreement.as_json() if self.agreement else None,
            "clocks": self.clocks,
            "hardware_stamps": self.hardware,
            "nodes": self.nodes,
            "environment": self.environment,
            "setup": self.setup.as_json(),
            "warnings": self.warnings,
            "missing": self.missing,
        }


def build(trace: Trace, selection: Selection, anonymize: bool = False) -> Report:
    names = names_for(trace, anonymize)
    summary = summarize(trace, selection, names)
    # Findings set the slow journeys against the fast, so they need those that --min-latency leaves out.
    wider = dataclasses.replace(selection, min_latency_ns=None)
    whole = summary if wider == selection else summarize(trace, wider, names)
    warnings = list(trace.warnings) + run_warnings(trace, names)
    workload, agreement = _workload(trace, summary, warnings, names)
    findings, environment = find(whole, Cluster.of(trace, names)), environment_of(trace, names)
    spans, always_on = whole.stalls.before(trace.covered), always_on_of(trace, names)
    changes = (change for way in whole.directions for change in patterns.changes(way, spans))
    for finding in findings:
        finding.evidence += _scheduler_settings(finding, environment.get(finding.node, {}))
    return Report(
        title=title_of(trace, names),
        version=version("timecapsule"),
        selection=names.name(selection.describe()),
        duration_ns=int(trace.duration_ns),
        summary=summary,
        findings=findings,
        changes=[] if always_on else list(changes),
        nodes=nodes_of(trace, names),
        environment=environment,
        clocks=[
            {
                key: names.name(value) if key in ("node", "peer") and value else value
                for key, value in row.items()
            }
            for row in json.loads(trace.clocks.to_json(orient="records"))
        ],
        hardware=hardware_of(trace, summary, names),
        lost_records=int(trace.lost_records),
        warnings=[names.text(warning) for warning in warnings],
        # The workload's own figures are of the whole run.
        missing=missing(trace, whole, names, None if wider else workload, agreement),
        workload=workload,
        agreement=agreement,
        setup=setup_of(trace, names),
        anonymous=anonymize,
        always_on=always_on,
    )


def _scheduler_settings(finding: Finding, environment: dict[str, str]) -> list[str]:
    """Beside a wait under Xen's credit schedulers: each CPU pool's line from `xl sched-credit`."""
    lines = environment.get("Xen scheduler", "").splitlines() if finding.cause == "vcpu-wait" else []
    return [f"Xen's scheduler, as the run began: {line}." for line in lines if line.startswith("Cpupool")]


def title_of(trace: Trace, names: Names) -> str:
    if trace.folder and not names.anonymous:
        return names.name(trace.folder.resolve().name)
    return names.name(", ".join(trace.nodes))


def nodes_of(trace: Trace, names: Names) -> dict[str, dict[str, Any]]:
    return {
        names.name(name): {
            "role": node.role,
            "host": names.name(node.host) if node.host else None,
            "kernel": names.name(node.kernel),
            "tsc_hz": node.tsc_hz,
            "filter": names.filter(node.header.get("filter", "")),
            **{
                key: names.name(value) if isinstance(value := node.header.get(key), str) else value
                for key in ("hypervisor", "version", "cpus", "profile", "sample", "carry")
            },
            "missing_points": list(node.missing_points),
            "lost_records": int(node.lost_records),
            "truncated": bool(node.truncated),
            "counters": dict(node.counters),
            "network": {names.name(counter): rise for counter, rise in node.network.items()},
        }
        for name, node in trace.nodes.items()
    }


def run_warnings(trace: Trace, names: Names) -> list[str]:
    manifest, warnings = trace.described, []
    if manifest.status in ("failed", "interrupted"):
        warnings.append(f"The run did not finish: its status is {manifest.status}.")
    messages = manifest.errors + manifest.notes
    if names.anonymous and messages:
        # They quote other programs, which may print names that we do not know.
        return [*warnings, f"The manifest has {len(messages)} errors and notes, left out by --anonymize."]
    return warnings + messages


def _workload(
    trace: Trace, summary: Summary, warnings: list[str], names: Names
) -> tuple[Benchmark | None, Match | None]:
    workload = agreement = None
    output, log = trace.file(trace.described.workload.output), trace.file(trace.described.workload.full_log)
    try:
        if output and trace.described.workload.tool not in ("command", "none"):
            workload = read_benchmark(output)
        if log and summary.trips is not None and not (agreement := match(summary.trips, read_full_log(log))):
            warnings.append(
                f"sockperf's full log does not match the {len(summary.trips):,} traced round trips."
            )
    except UserError as error:
        # The cause may quote the tool, which prints the name that it was given for its server.
        cause = str(error).replace(f"{trace.folder}/", "")
        warnings.append("The workload's output cannot be read." if names.anonymous else cause)
    if agreement and abs(agreement.clock_ppm) > 2000:
        warnings.append(
            f"sockperf's clock ran {abs(agreement.clock_ppm) / 1e4:.1f}% "
            f"{'faster' if agreement.clock_ppm > 0 else 'slower'} than the kernel's, and its latencies "
            "are off by as much; give it --no-rdtsc."
        )
    return workload, agreement
