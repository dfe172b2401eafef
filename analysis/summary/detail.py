# SPDX-License-Identifier: MIT
"""Single journeys, stamp by stamp."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.arrays import columns_of, largest, texts
from timecapsule.analysis.formats.points import Trait, has
from timecapsule.analysis.journeys.groups import Group
from timecapsule.analysis.journeys.sites import Segment
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import counted, format_ns, printable
from timecapsule.analysis.waits import functions
from timecapsule.analysis.window import Window

# Ranks a journey that did not arrive below all that did: the longest is often a reply that nobody read.
_UNFINISHED = 1 << 62

Rows = dict[int, list[dict[Any, Any]]]
"""A frame's rows, by journey."""


@dataclass(frozen=True)
class Stamp:
    node: str
    point: str
    layer: str | None
    time_ns: int
    duration_ns: int
    """Of the segment that ends here, as are `layer` and `notes`."""
    error_ns: float | None
    """None where nothing bounds it."""
    cpu: int
    notes: list[str]
    stack: list[str]
    """The kernel's, for the most time in the segment, if that has stacks for a good part."""


@dataclass(frozen=True)
class Journey:
    journey: int
    direction: str
    flow: str
    status: str
    drop_reason: str | None
    start_ns: int
    total_ns: int
    stamps: list[Stamp]
    notes: list[str]

    @property
    def slowness(self) -> int:
        return self.total_ns - _UNFINISHED * (self.status != "complete")

    def title(self) -> str:
        status = "" if self.status == "complete" else f", {self.status}"
        status += f" ({self.drop_reason})" if self.drop_reason else ""
        took = f"{format_ns(self.total_ns)} at {self.start_ns / 1e9:.3f} s"
        return f"Journey {self.journey}: {took}, {self.direction}{status}"


def renamed_segment(segment: Segment, names: Names) -> Segment:
    """With its nodes as a report names them."""
    return segment._replace(
        **{end: names.name(getattr(segment, end)) for end in ("node", "start_node", "end_node")}
    )


def segments_of(group: Group, names: Names) -> tuple[Segment, ...]:
    return tuple(renamed_segment(each, names) for each in group.segments)


def cut(group: Group, at: NDArray[np.intp]) -> Group:
    """Some of a group's journeys, whose details cost far less to look up than those of all."""
    time_ns, records = group.time_ns[at], group.at.take(at, axis=0)
    return replace(group, journey=group.journey[at], rows=group.rows[at], time_ns=time_ns, at=records)


def packets_ahead(group: Group) -> NDArray[np.int64]:
    """A column for each segment."""
    segments, stamps = _queues(group)
    ahead = np.zeros((len(group), len(group.segments)), np.int64)
    ahead[:, segments] = group.value(stamps)
    return ahead


def _bytes_ahead(group: Group) -> NDArray[np.int64]:
    segments, stamps = _queues(group)
    ahead = np.zeros((len(group), len(group.segments)), np.int64)
    ahead[:, segments] = group.bytes_ahead()[:, stamps]
    return ahead


def _queues(group: Group) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The segments that are queues, and for each the stamp that says what was ahead in it."""
    starts = np.array([has(point, Trait.QUEUE_START) for point in group.points[:-1]], bool)
    ends = np.array([has(point, Trait.QUEUE_END) for point in group.points[1:]], bool)
    segments = np.flatnonzero(starts | ends)
    return segments, segments + ~starts[segments]


def waits_of(window: Window, groups: list[Group], names: Names) -> pd.DataFrame:
    """The waits of those groups' journeys, under the names that a report shows."""
    waits = window.waits_of(groups)
    if waits.empty:
        return waits
    renamed = {
        theirs.name: ours.name
        for group in groups
        for theirs, ours in zip(group.segments, segments_of(group, names), strict=True)
    }
    return renamed_waits(waits, renamed, names)


def renamed_waits(waits: pd.DataFrame, segments: dict[str, str], names: Names) -> pd.DataFrame:
    if waits.empty:
        return waits
    renames: dict[str, Callable[[str], str]] = {"segment": lambda name: segments.get(name, "")}
    renames |= {"node": names.name, "thread": names.task, "culprit": names.task, "detail": names.detail}
    renames |= {"waker": names.task, "stack": printable, "waker_stack": printable}
    renames |= dict.fromkeys(("kind", "state", "activity", "exit"), str)
    columns = columns_of(waits)
    for column, rename in renames.items():
        codes, used = pd.factorize(columns[column].codes)
        known = [*columns[column].categories.tolist(), ""]
        columns[column] = texts(codes, [rename(known[code]) for code in used.tolist()])
    return pd.DataFrame(columns, waits.index, copy=False)


def by_journey(frame: pd.DataFrame) -> Rows:
    rows: Rows = {}
    for row in frame.to_dict("records") if len(frame) else ():
        rows.setdefault(row["journey"], []).append(row)
    return rows


def slowness(journeys: pd.DataFrame) -> NDArray[np.int64]:
    return journeys["total_ns"].to_numpy() - _UNFINISHED * (journeys["status"] != "complete").to_numpy()


def slowest(trace: Trace, window: Window, rows: NDArray[np.intp], count: int, names: Names) -> list[Journey]:
    """The slowest among those rows of the window's journeys, in no order."""
    if not len(rows):
        return []
    if len(rows) > count:
        rows = rows[largest(slowness(window.journeys)[rows], count)]
    chosen = window.journeys.iloc[rows]
    groups = [
        cut(g, np.flatnonzero(np.isin(g.rows, rows)))
        for g in map(window.groups.__getitem__, set(chosen["group"]))
    ]
    waits = by_journey(waits_of(window, groups, names))
    stamps = {number: found for group in groups for number, found in _stamps(group, waits, names)}
    asides = by_journey(window.asides[window.asides["journey"].isin(chosen["journey"])])
    return [
        Journey(
            journey=row["journey"],
            direction=names.name(row["direction"]),
            flow=names.name(trace.flow_table.label(row["flow"])),
            status=row["status"],
            drop_reason=names.name(row["drop_reason"]) if row["status"] == "dropped" else None,
            start_ns=row["start_ns"],
            total_ns=row["total_ns"],
            stamps=stamps[row["journey"]],
            notes=[names.name(note) for note in _notes(row, asides.get(row["journey"], []))],
        )
        for row in chosen.to_dict("records")
    ]


def keep_slowest(journeys: list[Journey], count: int) -> list[Journey]:
    return sorted(journeys, key=lambda journey: (-journey.slowness, journey.journey))[:count]


def _notes(row: dict[Any, Any], asides: list[dict[Any, Any]]) -> Iterator[str]:
    if row["kind"] != "data":
        yield f"It is a {'reset' if row['kind'] == 'reset' else row['kind'].upper()}."
    if row["retransmit"]:
        yield "It is a retransmission."
    if isinstance(row["held_back"], str):
        yield f"TCP held it back: {row['held_back']}."
    if row["busy_poll"]:
        yield "It was found by busy polling."
    if row["status"] == "dropped":
        yield f"It was dropped in {row['drop_place']}."
    for aside in asides:
        yield f"{aside['node']} {aside['point']} came at {format_ns(aside['time_ns'] - row['start_ns'])}."


def _stamps(group: Group, waits: Rows, names: Names) -> Iterator[tuple[int, list[Stamp]]]:
    segments, nodes = (None, *segments_of(group, names)), [names.name(node) for node in group.nodes]
    lead = ((0, 0), (1, 0))
    ahead, size = np.pad(packets_ahead(group), lead), np.pad(_bytes_ahead(group), lead)
    durations, errors, cpus, values = (
        np.pad(group.durations(), lead),
        group.error_ns(),
        group.cpu(),
        group.value(),
    )
    for row, number in enumerate(group.journey.tolist()):
        own, stamps = waits.get(number, []), []
        for at, segment in enumerate(segments):
            cell, point, notes = (row, at), group.points[at], []
            if segment and ahead[cell]:
                amount = counted(ahead[cell], "packet") + (f" ({size[cell]:,} bytes)" if size[cell] else "")
                notes.append(
                    f"after {amount} in one run of polling" if segment.counts_a_run else f"behind {amount}"
                )
            if has(point, Trait.SIGNAL) and values[cell] > 1:
                notes.append(f"in a batch of {values[cell]}")
            inside = [wait for wait in own if segment and wait["segment"] == segment.name]
            notes += wait_notes(inside, durations[cell])
            error = round(float(errors[cell]), 1) if np.isfinite(errors[cell]) else None
            times = int(group.time_ns[cell]), int(durations[cell])
            stamps.append(
                Stamp(
                    nodes[at],
                    point,
                    segment.layer if segment else None,
                    *times,
                    error,
                    int(cpus[cell]),
                    notes,
                    main_stack(inside, durations[cell]),
                )
            )
        yield number, stamps


def held_by(state: str, culprit: str) -> str:
    if not culprit:
        return ""
    return f" while {culprit} ran" if state in ("runnable", "running") else f" by {culprit}"


def main_stack(waits: list[dict[Any, Any]], duration_ns: int) -> list[str]:
    summed: Counter[str] = Counter()
    for wait in waits:
        summed[wait["stack"]] += wait["duration_ns"]
    del summed[""]
    return list(functions.split(summed.most_common(1)[0][0])) if summed.total() > duration_ns / 4 > 0 else []


def wait_notes(waits: list[dict[Any, Any]], duration_ns: int) -> list[str]:
    """The waits that make up a tenth of the segment or more."""
    summed: Counter[tuple[str, ...]] = Counter()
    for wait in waits:
        woken = wait["waker"] and f"woken by {wait['waker']}"
        facts = wait["activity"], wait["exit"] and f"exit for {wait['exit']}", wait["detail"], woken
        if (detail := "; ".join(filter(None, facts))) or wait["state"] != "running":
            summed[wait["thread"], wait["state"], wait["culprit"], detail] += wait["duration_ns"]
    return [
        f"{thread} {state} for {format_ns(ns)}{held_by(state, culprit)}" + (f" ({detail})" if detail else "")
        for (thread, state, culprit, detail), ns in summed.most_common()
        if ns >= duration_ns / 10
    ]
