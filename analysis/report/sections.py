# SPDX-License-Identifier: MIT
"""The words and tables of a report, shared by all its forms."""

from collections import defaultdict
from collections.abc import Container

from timecapsule.analysis.findings.finding import Finding
from timecapsule.analysis.journeys.sites import UNTRACED, Segment
from timecapsule.analysis.report import requests, setup
from timecapsule.analysis.report.document import Block, Bullets, Code, Section, Table
from timecapsule.analysis.report.hardware import hardware_section
from timecapsule.analysis.report.model import Report
from timecapsule.analysis.requests.parts import CLIENT, RESEND, SERVER
from timecapsule.analysis.summary.detail import Journey
from timecapsule.analysis.summary.direction import STACKS, Direction
from timecapsule.analysis.units import counted, format_ns, format_share

MOST_DIRECTIONS = 4
MOST_FINDINGS = 5
_MOST_ENDINGS = 10
_BAR_WIDTH = 20


def shown_directions(report: Report) -> list[Direction]:
    summary = report.summary
    if summary.by_requests and summary.requests.direction:
        return [summary.requests.direction, *summary.directions[:MOST_DIRECTIONS]]
    return summary.directions[:MOST_DIRECTIONS] + ([summary.round_trip] if summary.round_trip else [])


def opening(report: Report) -> list[Section]:
    first = Section(f"Time Capsule report: {report.title}", [answer(report)])
    if report.selection:
        first.blocks.append(f"Selected: {report.selection}.")
    for lead, lines in (("What is missing:", report.missing), ("Read with care:", report.warnings)):
        first.blocks += [Bullets(by_node(report.nodes, lines), lead)] if lines else []
    return [first, *_findings(report)]


def tables(report: Report) -> list[Section]:
    segments = [_segments(direction) for direction in shown_directions(report) if direction.segments]
    summary = report.summary
    whole = requests.requests_section(summary.requests)
    for section in whole:
        section.detail = not summary.by_requests
    whole += [*requests.vms_section(summary, set(report.nodes)), *requests.tcp_section(summary.connections)]
    sections = [_layers(report), *whole, *segments, *_beside(report), *_workload(report)]
    if not report.always_on:
        return sections
    for section in sections:
        section.title, section.detail = f"{section.title}, for the written packets alone", True
    return [report.always_on.section(), *(sections if summary.directions else [])]


def closing(report: Report) -> list[Section]:
    sections = [_losses(report), *hardware_section(report.hardware, report.clocks)]
    sections += [_nodes(report), setup.section(report.setup), _counters(report)]
    if report.setup.commands:
        sections.append(Section("To reproduce", [Code(report.setup.commands)], detail=True))
    if others := setup.by_nodes(setup.not_in(report.setup, report.environment)):
        sections.append(Section("Other settings", others, detail=True))
    return sections


def everything(report: Report) -> list[Section]:
    summary = report.summary
    worst = [requests.request_section(one) for one in summary.requests.slowest[:1] if summary.by_requests]
    worst += map(journey_section, summary.slowest[:1])
    for section in worst:
        section.title, section.detail = f"The slowest. {section.title}", True
    return [*opening(report), *tables(report), *worst, *closing(report)]


def by_node(known: Container[str], warnings: list[str]) -> list[str]:
    """The warnings, with those that differ only in their node said once."""
    nodes: dict[str, list[str]] = defaultdict(list)
    for warning in warnings:
        node, _, text = warning.partition(": ")
        nodes[text if node in known else warning] += [node] if node in known else []
    return [f"{', '.join(names)}: {text}" if names else text for text, names in nodes.items()]


def _where(layer: str, report: Report) -> str:
    if layer == SERVER and (inside := report.summary.requests.inside):
        return f"inside {next(iter(inside)) if len(inside) == 1 else 'the VMs'}"
    words = {SERVER: "in the server application", CLIENT: "in the client application"}
    words |= {RESEND: "spent waiting for lost packets", UNTRACED: "in a stretch that was not traced"}
    return words.get(layer, f"in the {layer} layer")


def answer(report: Report) -> str:
    summary = report.summary
    if report.always_on:
        sentences = [report.always_on.answer()]
    elif main := summary.main:
        subject = f"A journey {main.name}" if main.segments else f"A {main.name}"
        p50, p99 = (format_ns(ns) for ns in main.total.quantiles([0.5, 0.99]))
        layers = main.layers("p50")
        largest = max(layers, key=lambda layer: layers[layer])
        share = layers[largest] / max(sum(layers.values()), 1)
        sentences = [
            f"{subject} took {p50} at the median and {p99} at p99 ({main.total.count:,} traced); "
            f"{format_share(share)} of the median was {_where(largest, report)}."
        ]
    else:
        sentences = [f"None of the {counted(sum(summary.journeys.values()), 'journey')} arrived."]
    if unanswered := summary.requests.counts["unanswered"]:
        sentences.append(f"Unanswered: {unanswered:,} of {counted(summary.requests.count, 'request')}.")
    for lead, finding in zip(("The strongest finding:", "Also,"), report.findings, strict=False):
        sentences.append(f"{lead} {finding.what} ({finding.segment}; {_size(finding)}).")
    if not report.findings:
        sentences.append("No segment stands out as a cause of slow journeys.")
    return " ".join(sentences)


def _size(finding: Finding) -> str:
    noun = "request" if finding.requests else "journey"
    if not finding.excess_ns:
        return counted(finding.journeys, "packet")
    if finding.throughout:
        return f"{format_ns(finding.excess_ns)} a {noun}, throughout"
    return f"{format_ns(finding.excess_ns)} extra for {counted(finding.journeys, noun)}"


def _findings(report: Report) -> list[Section]:
    blocks: list[Block] = []
    for rank, finding in enumerate(report.findings[:MOST_FINDINGS], 1):
        share = f", {format_share(finding.share)} of all the excess" if finding.share else ""
        items = [
            f"Where: {finding.segment} ({finding.layer}).",
            f"Size: {_size(finding)}{share}.",
            *finding.evidence,
            *([f"In the kernel: {' < '.join(finding.stack)}."] if finding.stack else []),
            *(
                f"Example {noun}: {', '.join(map(str, numbers))}."
                for noun, numbers in (("requests", finding.requests), ("journeys", finding.examples))
                if numbers
            ),
            f"To try: {finding.advice}",
        ]
        blocks.append(Bullets(items, f"({rank}) {finding.cause}: {finding.what}."))
    if len(report.findings) > MOST_FINDINGS:
        blocks.append(
            f"The JSON report has {counted(len(report.findings) - MOST_FINDINGS, 'weaker finding')}."
        )
    moments = [
        f"At {change.time_ns / 1e9:.2f} s, {change.direction} went from {format_ns(change.before_ns)} "
        f"to {format_ns(change.after_ns)}, most of all in the {change.layer} layer."
        for change in sorted(report.changes, key=lambda change: change.time_ns)
    ]
    if moments:
        more = [f"The JSON report has {len(moments) - 8} more."] if len(moments) > 8 else []
        blocks.append(Bullets(moments[:8] + more, "The median latency changed:"))
    return [Section("Findings", blocks)] if blocks else []


def _layers(report: Report) -> Section:
    directions = shown_directions(report)
    totals = Table(["direction", "count", "min", "p50", "p99", "p99.9", "max"], [], range(1, 7), (2, 5))
    for direction in directions:
        values = direction.total.quantiles([0, 0.5, 0.99, 0.999, 1]).tolist()
        totals.rows.append([direction.name, f"{direction.total.count:,}", *map(format_ns, values)])
    section = Section("Latency by layer", [totals])
    for direction in directions:
        stacks = [direction.layers(stack) for stack in STACKS]
        rows = [
            [layer, *(format_ns(stack[layer]) for stack in stacks)] for layer in stacks[0] if stacks[0][layer]
        ]
        rows.append(["sum", *(format_ns(sum(stack.values())) for stack in stacks)])
        head = [direction.name, "mean", *(f"near {stack}" for stack in STACKS[1:])]
        section.blocks.append(Table(head, rows, range(1, 5)))
    note = "Percentiles do not add, so each column is the mean of the journeys near that percentile."
    if any(direction.layer_sums["wire"] for direction in directions):
        stamped = any(row["sent_stamped"] or row["received_stamped"] for row in report.hardware)
        note += (
            " A NIC that stamped the packet counts as its host."
            if stamped
            else " The wire includes both NICs."
        )
    if any(direction.layer_sums[UNTRACED] for direction in directions):
        note += " An untraced stretch holds a node of which there is no record, and any wire."
    if not report.summary.by_requests and (unpaired := report.summary.counts.get("unpaired_replies")):
        note += f" Replies that fit no single request, and so are in no round trip: {unpaired:,}."
    if (hidden := len(report.summary.directions) - MOST_DIRECTIONS) > 0:
        note += f" {counted(hidden, 'direction')} with fewer journeys: see --json or --direction."
    section.blocks.append(note)
    return section


def common_segments(direction: Direction) -> list[Segment]:
    """Without the rare variants, where a handover was absent, that hold next to no time."""
    total = direction.total
    return [
        s for s, d in direction.segments.items() if d.count >= total.count / 50 or d.sum >= total.sum / 100
    ]


def _segments(direction: Direction) -> Section:
    table = Table(["segment", "layer", "count", "p50", "p99", "p99.9", "max"], [], range(2, 7), (5, 6, 1, 2))
    for segment in common_segments(direction):
        distribution = direction.segments[segment]
        values = distribution.quantiles([0.5, 0.99, 0.999, 1]).tolist()
        table.rows.append([segment.name, segment.layer, f"{distribution.count:,}", *map(format_ns, values)])
    section = Section(f"Segments of {direction.name}", [table])
    if rare := len(direction.segments) - len(table.rows):
        section.blocks.append(f"The JSON report also has {counted(rare, 'rare segment')}.")
    return section


def _beside(report: Report) -> list[Section]:
    blocks: list[Block] = []
    if asides := report.summary.asides:
        rows = [
            [name, f"{d.count:,}", *map(format_ns, d.quantiles([0.5, 0.99, 1]).tolist())]
            for name, d in asides.items()
        ]
        blocks.append(Table(["from the journey's start to", "count", "p50", "p99", "max"], rows, range(1, 5)))
    if held := report.summary.held_back:
        blocks.append(
            "Sends that TCP held back: " + ", ".join(f"{n:,} ({why})" for why, n in held.most_common()) + "."
        )
    return [Section("Beside the path", blocks)] if blocks else []


def _workload(report: Report) -> list[Section]:
    blocks: list[Block] = [report.workload.sentence() + "."] if report.workload else []
    if report.agreement:
        facts = report.agreement.as_json()
        labels = {
            "sockperf": "as sockperf saw it",
            "traced": "between our points",
            "outside": "outside our points",
        }
        rows = [
            [label, *(format_ns(facts[f"{key}_{of}_ns"]) for of in ("mean", "p50", "p99"))]
            for key, label in labels.items()
        ]
        longer = f"{facts['longer']:,} of them are" if facts["longer"] else "None is"
        blocks += [
            f"{facts['matched']:,} of the {facts['rows']:,} rows of sockperf's full log match a traced round "
            f"trip. {longer} longer than sockperf saw. The part outside our points is the client's own code, "
            "and its way into the send call and out of the read.",
            Table(["the same round trips", "mean", "p50", "p99"], rows, range(1, 4)),
        ]
    return [Section("The workload's own results", blocks)] if blocks else []


def _losses(report: Report) -> Section:
    summary = report.summary
    line = "Journeys: " + ", ".join(f"{count:,} {status}" for status, count in summary.journeys.items())
    line += f". Lost records: {report.lost_records:,}."
    line += f" Ambiguous joins: {summary.counts.get('ambiguous_joins', 0):,}."
    line += f" Negative segments: {summary.counts.get('negative_segments', 0):,}."
    section = Section("Losses and clocks", [line])
    if summary.losses.endings:
        rows = [
            [
                ending.status + f" ({ending.kind})" * (ending.kind != "data"),
                f"{ending.node} {ending.point}",
                ending.why,
                f"{count:,}",
            ]
            for ending, count in summary.losses.endings.most_common(_MOST_ENDINGS)
        ]
        section.blocks.append(Table(["journeys", "last seen at", "reason", "count"], rows, range(3, 4)))
    clocks = Table(["clock", "against", "method", "error", "at worst", "drift"], [], range(3, 6), (5,))
    for row in report.clocks:
        errors = [
            "-" if row[key] is None else f"±{format_ns(row[key])}" for key in ("error_ns", "max_error_ns")
        ]
        drift = "-" if row["drift_ppm"] is None else f"{row['drift_ppm']:+.2f} ppm"
        node = row["node"] + (f", epoch {row['epoch']}" if row["epoch"] else "")
        clocks.rows.append([node, row["peer"] or "", row["method"], *errors, drift])
    section.blocks.append(clocks)
    if any(row["method"] == "two-way" for row in report.clocks):
        section.blocks.append(
            "A two-way clock's error can move time between the two directions of the segment that crosses "
            "to that node. It does not touch other segments, or the round trip."
        )
    return section


def _nodes(report: Report) -> Section:
    table = Table(
        ["node", "role", "kernel", "recorder", "points", "sample", "lost"], [], range(5, 7), (3, 5, 4)
    )
    for name, node in report.nodes.items():
        role = " ".join(word for word in (node["hypervisor"], node["role"]) if word not in (None, "none"))
        cells = (name, role, node["kernel"], node["version"], node["profile"], f"1/{node['sample']}")
        table.rows.append([*map(str, cells), f"{node['lost_records']:,}"])
    filters = "; ".join(dict.fromkeys(node["filter"] or "none" for node in report.nodes.values()))
    note = f"Recorded on {report.setup.date}, for {format_ns(report.duration_ns)}. Filter: {filters}."
    return Section("Versions", [table, f"{note} Report by Time Capsule {report.version}."])


def _counters(report: Report) -> Section:
    flows = [[label, f"{count:,}"] for label, count in report.summary.flows.items()]
    counts = {"Joins": report.summary.counts} | {
        name: node["counters"] for name, node in report.nodes.items()
    }
    lines = [
        f"{name}: " + (", ".join(f"{key} {count}" for key, count in values.items() if count) or "all zero")
        for name, values in counts.items()
    ]
    risen = [
        f"{name}: " + ", ".join(f"{counter} +{rise:,}" for counter, rise in node["network"].items())
        for name, node in report.nodes.items()
        if node["network"]
    ]
    table = Table(["busiest flows", "journeys"], flows, range(1, 2))
    network = [Bullets(risen, "The nodes' own counters, of all their traffic:")] if risen else []
    return Section("Flows and counters", [table, Bullets(lines), *network], detail=True)


def journey_section(journey: Journey) -> Section:
    table = Table(["node", "point", "layer", "cpu", "at", "segment", ""], [], range(3, 6), (3, 6, 4))
    notes = list(journey.notes)
    for stamp in journey.stamps:
        since = stamp.time_ns - journey.start_ns
        left, right = (
            round(_BAR_WIDTH * ns / max(journey.total_ns, 1)) for ns in (since - stamp.duration_ns, since)
        )
        took = format_ns(stamp.duration_ns) if stamp.layer else ""
        bar = " " * left + "█" * (right - left)
        cpu = str(stamp.cpu) if stamp.cpu >= 0 else ""
        table.rows.append([stamp.node, stamp.point, stamp.layer or "", cpu, format_ns(since), took, bar])
        if stamp.notes and stamp.duration_ns * 20 >= journey.total_ns:
            notes.append(f"Before {stamp.node} {stamp.point}: {'; '.join(stamp.notes)}.")
            notes += [f"In the kernel: {' < '.join(stamp.stack)}."] * bool(stamp.stack)
    return Section(journey.title(), [journey.flow, table, *([Bullets(notes)] if notes else [])])
