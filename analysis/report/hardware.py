# SPDX-License-Identifier: MIT
"""What the NICs' own stamps gave: how many packets have one, and what they did for the clocks."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.report.document import Block, Section, Table
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.summarize import Summary
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import format_ns

_WAYS = {
    "sent": (Point.NIC_TRANSMIT, Point.NIC_HARDWARE_TRANSMIT, "transmit"),
    "received": (Point.NIC_RECEIVE, Point.NIC_HARDWARE_RECEIVE, "receive"),
}
_WHY = {
    "none": "it gives none",
    "taken": "another program, such as ptp4l, has its transmit stamps",
    "some": "it stamps only some kinds of packet",
}


def hardware_of(trace: Trace, summary: Summary, names: Names) -> list[dict[str, Any]]:
    """For each node that was to have hardware stamps. The counts are of the journeys in the tables."""
    starts, ends = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for segment, times in (item for direction in summary.directions for item in direction.segments.items()):
        starts[segment.start_node, segment.start] += times.count
        ends[segment.end_node, segment.end] += times.count
    found, passed = [], starts | ends
    for node in (node for node in trace.nodes.values() if node.header.get("hardware_stamps")):
        row: dict[str, Any] = {"node": (name := names.name(node.name)), "nics": []}
        for nic in node.header["hardware_stamps"]:
            ticks = node.nic_clocks[nic["ifindex"]].error_ticks
            about = {
                key: names.name(str(nic.get(key))) for key in ("device", "driver", "transmit", "receive")
            }
            row["nics"].append(about | {"error_ns": ticks and round(ticks * 1e9 / node.tsc_hz)})
        for way, (software, hardware, _) in _WAYS.items():
            row |= {way: passed[name, software], f"{way}_stamped": passed[name, hardware]}
        found.append(row)
    return found


def unstamped(hardware: list[dict[str, Any]]) -> Iterator[str]:
    for row in hardware:
        for way, (*_, setting) in _WAYS.items():
            if (without := row[way] - row[f"{way}_stamped"]) > 0:
                why = "".join(
                    f"; {x['device']}: {_WHY[x[setting]]}" for x in row["nics"] if x[setting] in _WHY
                )
                yield (
                    f"{row['node']}: {without:,} of the {row[way]:,} packets that it {way} by a NIC have no "
                    f"hardware stamp, so their time in that NIC counts as the wire's{why}."
                )


def hardware_section(hardware: list[dict[str, Any]], clocks: list[dict[str, Any]]) -> list[Section]:
    table = Table(["node", "NIC", "sent with a stamp", "received", "NIC's clock"], [], range(2, 5))
    for row in hardware:
        counts = [f"{row[f'{way}_stamped']:,} of {row[way]:,}" for way in _WAYS]
        nics = [f"{nic['device']} ({nic['driver']})" for nic in row["nics"]]
        errors = [nic["error_ns"] for nic in row["nics"] if nic["error_ns"]]
        table.rows.append(
            [row["node"], ", ".join(nics), *counts, f"±{format_ns(max(errors))}" if errors else "-"]
        )
    blocks: list[Block] = [table]
    for row in clocks:
        if row["method"] == "two-way" and (without := row.get("software_error_ns")) not in (
            None,
            row["error_ns"],
        ):
            blocks.append(
                f"With these stamps, {row['node']}'s clock is within ±{format_ns(row['error_ns'])} of "
                f"{row['peer']}'s. Without them, it would be within ±{format_ns(without)}."
            )
    return [Section("Hardware stamps", blocks)] if hardware else []
