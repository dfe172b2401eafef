# SPDX-License-Identifier: MIT
"""One pass over a run's windows, keeping only what a report needs."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.journeys.assembly import STATUSES
from timecapsule.analysis.journeys.groups import Group
from timecapsule.analysis.journeys.sites import LAYERS, Segment
from timecapsule.analysis.summary.agreement import workload_trips
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.detail import (
    Journey,
    cut,
    keep_slowest,
    packets_ahead,
    segments_of,
    slowest,
    slowness,
    waits_of,
)
from timecapsule.analysis.summary.direction import ROUND_TRIP, Direction, DirectionBuilder
from timecapsule.analysis.summary.distribution import Distribution
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.window import Window

SAMPLE = 120_000
SLOWEST = 5
# Partial journeys get a breakdown of their own once they are this share of all, as in a lone capture.
_PARTIAL_SHARE = 0.1
_EXAMPLES = 3


@dataclass(frozen=True)
class Ending:
    """Where journeys that are not complete were last seen."""

    status: str
    node: str
    point: str
    reason: str
    function: str
    """The kernel's, which dropped them."""
    segment: Segment | None
    spare: bool
    """They were copies, as from flooding, of packets that arrived."""

    @property
    def why(self) -> str:
        reason = f"{self.reason} in {self.function}" if self.reason else ""
        return f"{reason} (another copy arrived)".strip() if self.spare else reason


@dataclass
class Summary:
    journeys: dict[str, int]
    counts: dict[str, int]
    """Of joins and handovers in the whole run, whatever the selection."""
    directions: list[Direction]
    """The most travelled first."""
    round_trip: Direction | None
    endings: Counter[Ending]
    examples: dict[Ending, list[int]]
    first_ended_ns: dict[Ending, int]
    resent: pd.DataFrame
    """TCP segments that did not arrive and were sent again: journey, last_node, last_point, delay_ns."""
    asides: dict[str, Distribution]
    """From a journey's start to each point beside its path, such as its ACK."""
    held_back: Counter[str]
    slowest: list[Journey]
    flows: Counter[str]
    trips: pd.DataFrame | None
    """The workload's round trips, where there is a full log to match them with."""

    @property
    def with_round_trip(self) -> list[Direction]:
        return self.directions + ([self.round_trip] if self.round_trip else [])


def summarize(trace: Trace, selection: Selection, names: Names) -> Summary:
    builder = _Builder(trace, names, max(SAMPLE // max(len(trace.windows()), 1), 2000))
    for window in trace.windows():
        builder.add(window, selection.mask(trace, window.journeys))
    if not builder.journeys.total():
        raise selection.nothing_found(trace)
    return builder.finish()


def _tally(values: pd.Series) -> Counter[Any]:
    return Counter(values.value_counts().to_dict())


@dataclass
class _Builder:
    trace: Trace
    names: Names
    budget: int
    journeys: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    directions: dict[tuple[str, str], DirectionBuilder] = field(default_factory=dict)
    round_trip: DirectionBuilder = field(default_factory=lambda: DirectionBuilder(ROUND_TRIP))
    endings: Counter[Ending] = field(default_factory=Counter)
    examples: dict[Ending, list[int]] = field(default_factory=lambda: defaultdict(list))
    first_ended_ns: dict[Ending, int] = field(default_factory=dict)
    resent: list[pd.DataFrame] = field(default_factory=list)
    asides: dict[str, Distribution] = field(default_factory=lambda: defaultdict(Distribution))
    held_back: Counter[str] = field(default_factory=Counter)
    last_of_flows: pd.DataFrame | None = None
    slowest: list[Journey] = field(default_factory=list)
    flows: Counter[int] = field(default_factory=Counter)
    trips: list[pd.DataFrame] = field(default_factory=list)

    def add(self, window: Window, keep: NDArray[np.bool_]) -> None:
        self.counts.update(window.counts)
        self._add_round_trips(window, keep)
        if not keep.any():
            return
        members = defaultdict(list)
        for number, group in enumerate(window.groups):
            if chosen := int(keep[group.rows].sum()):
                self.journeys[group.status] += chosen
                if group.status != "complete":
                    self._add_endings(window, number, keep)
                if group.status != "dropped" and group.segments:
                    members[group.direction, group.status].append(number)
        sampled = [part for key in members for part in self._add_direction(window, key, members[key], keep)]
        if len(waits := waits_of(window, sampled, self.names)):
            for builder in (self.directions[key] for key in members):
                builder.waits.append(waits[waits["journey"].isin(builder.samples[-1]["journey"])])
        self._add_resent(window.journeys, keep)
        self._add_asides(window, keep)
        self.held_back += _tally(window.journeys["held_back"][keep])
        self.flows += _tally(window.journeys["flow"][keep])
        to_beat = self.slowest[-1].slowness if len(self.slowest) == SLOWEST else np.iinfo(np.int64).min
        rivals = np.flatnonzero(keep & (slowness(window.journeys) > to_beat))
        found = slowest(self.trace, window, rivals, SLOWEST, self.names)
        self.slowest = keep_slowest(self.slowest + found, SLOWEST)

    def _add_direction(
        self, window: Window, key: tuple[str, str], numbers: list[int], keep: NDArray[np.bool_]
    ) -> list[Group]:
        """Returns the journeys that went into the sample."""
        name = self.names.name(key[0]) + ("" if key[1] == "complete" else f" ({key[1]})")
        builder = self.directions.setdefault(key, DirectionBuilder(name))
        rows = np.flatnonzero(keep & np.isin(window.journeys["group"].to_numpy(), numbers, kind="table"))
        columns = [
            "journey",
            "start_ns",
            "total_ns",
            "error_ns",
            "held_back",
            *(f"{layer}_ns" for layer in LAYERS),
        ]
        budget = max(self.budget * len(rows) // int(keep.sum()), 300)
        in_sample = np.full(len(keep), -1)
        in_sample[rows] = builder.add_journeys(window.journeys[columns].iloc[rows], budget)
        values, sampled = defaultdict(list), []
        for group in (window.groups[number] for number in numbers):
            path, chosen, durations = segments_of(group, self.names), keep[group.rows], group.durations()
            builder.paths[path] += int(chosen.sum())
            for segment, column in zip(
                path, (durations if chosen.all() else durations[chosen]).T, strict=True
            ):
                values[segment].append(column)
            if len(at := np.flatnonzero(in_sample[group.rows] >= 0)):
                sampled.append(part := cut(group, at))
                builder.cells.append((in_sample[part.rows], path, durations[at], packets_ahead(part)))
        for segment, pieces in values.items():
            builder.segments[segment].add(np.concatenate(pieces))
        return sampled

    def _add_endings(self, window: Window, number: int, keep: NDArray[np.bool_]) -> None:
        group = window.groups[number]
        last = (None, *segments_of(group, self.names))[-1]
        ended = window.journeys.iloc[group.rows[keep[group.rows]]]
        words = ended[["drop_reason", "drop_place"]].astype(object).fillna("")
        ended = words.assign(journey=ended["journey"], spare=ended["spare"], end_ns=ended["end_ns"])
        for (*why, spare), found in ended.groupby(["drop_reason", "drop_place", "spare"]):
            node, reason, function = (self.names.name(str(text)) for text in (group.nodes[-1], *why))
            segment = last if reason else None
            ending = Ending(group.status, node, group.points[-1], reason, function, segment, bool(spare))
            self.endings[ending] += len(found)
            self.examples[ending] = (self.examples[ending] + found["journey"].head(_EXAMPLES).tolist())[
                :_EXAMPLES
            ]
            self.first_ended_ns.setdefault(ending, int(found["end_ns"].min()))

    def _add_round_trips(self, window: Window, keep: NDArray[np.bool_]) -> None:
        trips, layers = window.round_trips, [f"{layer}_ns" for layer in LAYERS]
        ends = window.journeys[["journey", "flow", "status", "dst_node", *layers]].assign(keep=keep)
        # A request may be the last of its flow in an earlier window.
        ends = ends if self.last_of_flows is None else pd.concat([self.last_of_flows, ends])
        complete = np.flatnonzero(ends["status"] == "complete")
        self.last_of_flows = ends.iloc[complete[~ends["flow"].iloc[complete].duplicated(keep="last")]]
        if trips.empty:
            return
        if self.trace.file(self.trace.described.workload.full_log):
            self.trips.append(workload_trips(self.trace, trips))
        request, reply = (pd.Index(ends["journey"]).get_indexer(trips[end]) for end in ("request", "reply"))
        keep = ends["keep"].to_numpy()
        chosen = (request >= 0) & (reply >= 0) & (keep[request] | keep[reply])
        if not chosen.any():
            return
        columns = {name: trips[name].to_numpy()[chosen] for name in ("start_ns", "total_ns", "server_ns")}
        for name in layers:
            columns[name] = ends[name].to_numpy()[request[chosen]] + ends[name].to_numpy()[reply[chosen]]
        frame = pd.DataFrame(columns, copy=False).assign(
            journey=trips["request"].to_numpy()[chosen], server_node=ends["dst_node"].array[request[chosen]]
        )
        frame["server_node"] = frame["server_node"].map(self.names.name)
        self.round_trip.add_journeys(frame, self.budget // 2)

    def _add_asides(self, window: Window, keep: NDArray[np.bool_]) -> None:
        if window.asides.empty:
            return
        asides = window.asides.merge(window.journeys.loc[keep, ["journey", "start_ns"]])
        for (node, point), found in asides.groupby(["node", "point"], observed=True):
            since = (found["time_ns"] - found["start_ns"]).to_numpy()
            self.asides[f"{self.names.name(str(node))} {point}"].add(since)

    def _add_resent(self, journeys: pd.DataFrame, keep: NDArray[np.bool_]) -> None:
        again = journeys["retransmit"].to_numpy(bool)
        if not again.any():
            return
        complete = (journeys["status"] == "complete").to_numpy()
        lost = journeys[keep & ~again & ~complete].sort_values("seq", kind="stable")
        arrived = journeys.loc[again & complete, ["flow", "seq", "start_ns"]].sort_values(["seq", "start_ns"])
        arrived = arrived.assign(seq_again=arrived["seq"]).rename(columns={"start_ns": "again_ns"})
        pairs = pd.merge_asof(lost, arrived, on="seq", by="flow", direction="forward")
        pairs = pairs.assign(delay_ns=pairs["again_ns"] - pairs["start_ns"])
        pairs = pairs[(pairs["seq_again"] < pairs["seq"] + pairs["length"]) & (pairs["delay_ns"] > 0)]
        nodes = [self.names.name(node) for node in pairs["last_node"]]
        self.resent.append(pairs[["journey", "last_point", "delay_ns"]].assign(last_node=nodes))

    def finish(self) -> Summary:
        least = _PARTIAL_SHARE * self.journeys.total() if self.journeys["complete"] else 0
        shown = [
            b for (_, status), b in self.directions.items() if status == "complete" or b.total.count >= least
        ]
        # A request and its reply differ in number by chance only: then the one that began first leads.
        most = max((b.total.count for b in shown), default=0)
        shown.sort(key=lambda b: (-round(4 * b.total.count / most), b.samples[0]["start_ns"].iloc[0]))
        labels = self.trace.flows["label"]
        return Summary(
            journeys={status: self.journeys[status] for status in STATUSES},
            counts={key: int(count) for key, count in self.counts.items() if key not in STATUSES},
            directions=[b.finish() for b in shown],
            round_trip=self.round_trip.finish() if self.round_trip.total.count else None,
            endings=self.endings,
            examples=dict(self.examples),
            first_ended_ns=self.first_ended_ns,
            resent=pd.concat(self.resent) if self.resent else pd.DataFrame(),
            asides=dict(self.asides),
            held_back=self.held_back,
            slowest=self.slowest,
            flows=Counter(
                {self.names.name(labels.get(f, "unknown")): n for f, n in self.flows.most_common(20)}
            ),
            trips=pd.concat(self.trips) if self.trips else None,
        )
