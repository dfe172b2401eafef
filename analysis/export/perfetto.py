# SPDX-License-Identifier: MIT
"""Perfetto: a track for each node, a slice for each segment, and arrows along each journey.

Slices on one track must nest, so overlapping ones go to lanes: tracks of the same name, which Perfetto shows
as one. Beside the journeys are each CPU's tasks and each thread's waits, with their stacks.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

from timecapsule.analysis.export import Part
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.journeys.groups import Group
from timecapsule.analysis.requests.parts import PARTS
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.detail import held_by, packets_ahead, waits_of
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import printable
from timecapsule.analysis.waits import functions

_SEQUENCE = 1
# Stamps from just before a recording began have negative times, which Perfetto drops.
SHIFT_NS = 10**9


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._trace = file, protos.Trace()
        self._tracks: dict[tuple[Any, ...], int] = {}
        self._lanes: dict[tuple[str, str], list[int]] = defaultdict(list)

    def flush(self) -> None:
        self._file.write(self._trace.SerializeToString())
        self._trace = protos.Trace()

    def track(self, node: str, name: str | None = None, lane: int = 0) -> int:
        if (node, name, lane) not in self._tracks:
            parent = self.track(node) if name else None
            uuid = self._tracks[node, name, lane] = len(self._tracks) + 1
            track = {"uuid": uuid, "name": printable(name or node), "parent_uuid": parent}
            self._trace.packet.add(trusted_packet_sequence_id=_SEQUENCE, track_descriptor=track)
        return self._tracks[node, name, lane]

    def slice(
        self,
        node: str,
        track: str,
        start: int,
        end: int,
        notes: dict[str, Any],
        inside: Sequence[str] = (),
        **event: Any,
    ) -> None:
        """`inside` are functions, outermost first, which become slices within this one."""
        end, lanes = max(start, end), self._lanes[node, track]
        lane = next((at for at, free in enumerate(lanes) if free <= start), len(lanes))
        lanes[lane : lane + 1] = [end]
        uuid = self.track(node, track, lane)
        event["debug_annotations"] = [
            {"name": key, "string_value" if isinstance(value, str) else "int_value": value}
            for key, value in notes.items()
        ]
        nested = [event, *({"name": function, "categories": ["stack"]} for function in inside)]
        begins = [(start, "TYPE_SLICE_BEGIN", fields) for fields in nested]
        for time, kind, fields in begins + [(end, "TYPE_SLICE_END", {})] * len(nested):
            self._trace.packet.add(
                timestamp=max(time + SHIFT_NS, 0),
                trusted_packet_sequence_id=_SEQUENCE,
                track_event={"type": kind, "track_uuid": uuid, **fields},
            )
        if len(self._trace.packet) > 10_000:
            self.flush()


def write(trace: Trace, parts: Iterable[Part], file: BinaryIO) -> None:
    writer = _Writer(file)
    for node in trace.nodes:
        writer.track(node)
    for part in parts:
        _requests(writer, trace, part)
        if not (groups := part.groups()):
            continue
        _journeys(writer, groups)
        waits = waits_of(part.window, groups, Names()).sort_values("start_ns", kind="stable")
        for wait in waits.to_dict("records"):
            name = wait["state"] + held_by(wait["state"], wait["culprit"])
            notes = {key: wait[key] for key in ("journey", "segment", "detail")}
            notes |= {key: wait[key] for key in ("activity", "stack", "waker", "exit") if wait[key]}
            span = wait["start_ns"], wait["start_ns"] + wait["duration_ns"]
            inside = functions.split(wait["stack"])[::-1]
            writer.slice(
                wait["node"],
                f"waits of {wait['thread']}",
                *span,
                notes,
                inside,
                name=name,
                categories=["wait"],
            )
        for node in trace.nodes:
            _tasks(writer, part, node)
    writer.flush()


def _requests(writer: _Writer, trace: Trace, part: Part) -> None:
    table = part.window.request_table
    for row in table.described(table.rows[part.requests]).to_dict("records"):
        notes = {"request": row["request"], "flow": trace.flow_table.label(row["flow"])}
        name, start = "request" if row["answered"] else "unanswered request", row["start_ns"]
        writer.slice(
            row["client"], "requests", start, row["end_ns"], notes, name=name, categories=["request"]
        )
        for each in (each for each in PARTS if row[f"{each}_ns"]):
            end = start + row[f"{each}_ns"]
            writer.slice(
                row["client"], "parts of requests", start, end, notes, name=each, categories=["part"]
            )
            start = end


def _journeys(writer: _Writer, groups: list[Group]) -> None:
    slices = []
    for group in groups:
        rows = zip(group.journey.tolist(), group.time_ns.tolist(), packets_ahead(group).tolist(), strict=True)
        for number, times, ahead in rows:
            slices += [(times[at], number, at, times[at + 1], ahead[at], group) for at in range(len(ahead))]
    for start, number, at, end, count, group in sorted(slices, key=lambda one: one[:3]):
        segment = group.segments[at]
        flow = "terminating_flow_ids" if 0 < at == len(group.segments) - 1 else "flow_ids"
        notes = {"journey": number, "direction": group.direction} | (
            {"packets ahead": count} if count else {}
        )
        event = {
            "name": f"{segment.start} → {segment.end}",
            "categories": [segment.layer],
            flow: [number + 1],
        }
        writer.slice(segment.node, "journeys", start, end, notes, **event)


def _tasks(writer: _Writer, part: Part, node: str) -> None:
    """What ran on each CPU, from the first selected journey to the last."""
    journeys, events = part.window.journeys[part.keep], part.window.events(node)
    switches = events[events["point"] == Point.SCHED_SWITCH]
    following = switches.groupby("cpu")[["time_ns", "b"]].shift(-1, fill_value=-1)
    # Where records were lost, the next switch is not from this thread, and its end is unknown.
    runs = switches.assign(end_ns=following["time_ns"])[
        (following["b"] == switches["thread"]) & (switches["thread"] != 0)
    ]
    runs = runs[
        (runs["end_ns"] >= journeys["start_ns"].min()) & (runs["time_ns"] <= journeys["end_ns"].max())
    ]
    for run in runs.to_dict("records"):
        span, name = (run["time_ns"], run["end_ns"]), printable(run["task"])
        writer.slice(
            node, f"CPU {run['cpu']}", *span, {"thread": run["thread"]}, name=name, categories=["task"]
        )
