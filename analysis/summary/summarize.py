# SPDX-License-Identifier: MIT
"""One pass over a run's windows, keeping only what a report needs."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.arrays import Columns, columns_of, find_rising, joined, largest
from timecapsule.analysis.journeys.assembly import STATUSES
from timecapsule.analysis.journeys.groups import Group
from timecapsule.analysis.journeys.sites import LAYERS
from timecapsule.analysis.requests.follow import within
from timecapsule.analysis.summary.agreement import workload_trips
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.connections import Connections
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
from timecapsule.analysis.summary.direction import ROUND_TRIP, Direction, DirectionBuilder, size_class
from timecapsule.analysis.summary.distribution import Distribution
from timecapsule.analysis.summary.losses import Losses
from timecapsule.analysis.summary.requests import RequestSummary
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.summary.stalls import Stalls
from timecapsule.analysis.summary.vms import VmFigures, add_vms
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.window import Window

SAMPLE = 120_000
SLOWEST = 5
# Partial journeys get a breakdown of their own once they are this share of all, as in a lone capture.
_PARTIAL_SHARE = 0.1
_MOST_WAITING = 100_000
_SAMPLED = ["journey", "start_ns", "total_ns", "error_ns", "held_back", *(f"{layer}_ns" for layer in LAYERS)]


@dataclass
class Summary:
    journeys: dict[str, int]
    counts: dict[str, int]
    """Of joins and handovers in the whole run, whatever the selection."""
    directions: list[Direction]
    """The most travelled first, and those of handshakes last."""
    round_trip: Direction | None
    requests: RequestSummary
    losses: Losses
    connections: Connections
    stalls: Stalls
    vms: dict[tuple[str, str], VmFigures]
    """By host and VM."""
    outside: int
    """Partial journeys from a time for which some flight recorder has no records."""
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

    @property
    def main(self) -> Direction | None:
        """What speaks for the run."""
        if self.requests.direction and (self.by_requests or not self.directions):
            return self.requests.direction
        if not self.directions:
            return None
        # Where few requests get a reply, the round trips cannot.
        if self.round_trip and self.round_trip.total.count >= self.directions[0].total.count / 4:
            return self.round_trip
        return self.directions[0]

    @property
    def by_requests(self) -> bool:
        """Whether requests speak for the run. A datagram's request is its round trip, if that was traced."""
        requests, trips = self.requests, self.round_trip.total.count if self.round_trip else 0
        if not requests.count or (
            requests.unpaired["overlapping"] > requests.count and trips > requests.count
        ):
            return False
        return 2 * requests.counts["tcp"] > requests.count or 2 * trips < requests.counts["datagrams"]


def summarize(trace: Trace, selection: Selection, names: Names) -> Summary:
    budget = max(SAMPLE // max(len(trace.windows()), 1), 2000)
    builder = _Builder(
        trace, names, budget, Stalls.of(trace, names), np.zeros(len(trace.flow_table), np.int64)
    )
    for window in trace.windows():
        builder.add(window, selection.mask(trace, window.journeys))
        builder.requests.add(trace, window, selection.request_mask(trace, window), budget // 2, names)
    # A recording that was always on and met nothing slow still has its histograms.
    if not builder.journeys.total() and not builder.requests.count and (selection or trace.histograms.empty):
        raise selection.nothing_found(trace)
    return builder.finish()


def _tally(values: pd.Series) -> Counter[Any]:
    return Counter(values.value_counts().to_dict())


class _Way(NamedTuple):
    direction: str
    status: str
    handshake: bool

    @property
    def suffix(self) -> str:
        words = ["handshake"] * self.handshake + [self.status] * (self.status != "complete")
        return f" ({', '.join(words)})" if words else ""


@dataclass
class _Builder:
    trace: Trace
    names: Names
    budget: int
    stalls: Stalls
    flows: NDArray[np.int64]
    """Journeys by flow."""
    journeys: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    directions: dict[_Way, DirectionBuilder] = field(default_factory=dict)
    round_trip: DirectionBuilder = field(default_factory=lambda: DirectionBuilder(ROUND_TRIP))
    requests: RequestSummary = field(default_factory=RequestSummary)
    losses: Losses = field(default_factory=Losses)
    connections: Connections = field(default_factory=Connections)
    vms: dict[tuple[str, str], VmFigures] = field(default_factory=dict)
    outside: int = 0
    asides: dict[str, Distribution] = field(default_factory=lambda: defaultdict(Distribution))
    held_back: Counter[str] = field(default_factory=Counter)
    last_of_flows: Columns = field(default_factory=dict)
    slowest: list[Journey] = field(default_factory=list)
    trips: list[pd.DataFrame] = field(default_factory=list)

    def add(self, window: Window, keep: NDArray[np.bool_]) -> None:
        self.counts.update(window.counts)
        self._add_round_trips(window, keep)
        if not keep.any():
            return
        journeys, flows = window.journeys, self.trace.flow_table
        # A flight recorder's edges cut journeys short, and they would pass for quick ones.
        seen = within(self.trace.covered, journeys["start_ns"].to_numpy(), journeys["end_ns"].to_numpy())
        inside = keep & (seen | (journeys["status"] != "partial").to_numpy())
        self.outside += int(keep.sum() - inside.sum())
        members = defaultdict(list)
        for number, group in enumerate(window.groups):
            self.journeys[group.status] += int(keep[group.rows].sum())
            if (
                inside[group.rows].any()
                and group.status != "dropped"
                and group.kind != "reset"
                and group.segments
            ):
                members[_Way(group.direction, group.status, group.kind != "data")].append(number)
        size, decides = window.messages()
        columns = columns_of(journeys, _SAMPLED) | {"size": size_class(size), "decides": decides}
        sampled = [
            part
            for key in members
            for part in self._add_direction(window, columns, key, members[key], inside)
        ]
        if len(waits := waits_of(window, sampled, self.names)):
            for builder in (self.directions[key] for key in members):
                builder.waits.append(waits[waits["journey"].isin(builder.samples[-1]["journey"])])
        self.losses.add(window, keep, inside, flows, self.names)
        self.connections.add(window, keep, flows, self.names)
        self.stalls.add(window, keep, self.names)
        add_vms(self.vms, window.groups, keep)
        self._add_asides(window, keep)
        if len(journeys["held_back"].cat.categories):
            self.held_back += _tally(journeys["held_back"][keep])
        self.flows += np.bincount(journeys["flow"].to_numpy()[keep], minlength=len(flows))
        to_beat = self.slowest[-1].slowness if len(self.slowest) == SLOWEST else np.iinfo(np.int64).min
        rivals = np.flatnonzero(keep & (slowness(window.journeys) > to_beat))
        found = slowest(self.trace, window, rivals, SLOWEST, self.names)
        self.slowest = keep_slowest(self.slowest + found, SLOWEST)

    def _add_direction(
        self, window: Window, journeys: Columns, key: _Way, numbers: list[int], keep: NDArray[np.bool_]
    ) -> list[Group]:
        """Returns the journeys that went into the sample."""
        builder = self.directions.setdefault(
            key, DirectionBuilder(self.names.name(key.direction) + key.suffix)
        )
        own = np.zeros(len(window.groups), bool)
        own[numbers] = True
        rows = np.flatnonzero(keep & own.take(window.journeys["group"].to_numpy()))
        budget = max(self.budget * len(rows) // int(keep.sum()), 300)
        in_sample = np.full(len(keep), -1)
        in_sample[rows] = builder.add_journeys({name: x.take(rows) for name, x in journeys.items()}, budget)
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
            builder.segments[segment].add(np.concatenate(pieces) if len(pieces) > 1 else pieces[0])
        return sampled

    def _add_round_trips(self, window: Window, keep: NDArray[np.bool_]) -> None:
        trips, layers = window.round_trips, [f"{layer}_ns" for layer in LAYERS]
        ends = columns_of(window.journeys, ["journey", "flow", "dst_node", *layers])
        ends["keep"] = keep
        complete = np.flatnonzero(window.journeys["status"].array == "complete")
        # A request may be the last of its flow in an earlier window.
        if self.last_of_flows:
            earlier = len(self.last_of_flows["journey"])
            ends, complete = joined([self.last_of_flows, ends]), np.r_[:earlier, earlier + complete]
        last = complete[~pd.Index(ends["flow"][complete]).duplicated(keep="last")][-_MOST_WAITING:]
        self.last_of_flows = {name: column.take(last) for name, column in ends.items()}
        if trips.empty:
            return
        if self.trace.file(self.trace.described.workload.full_log):
            self.trips.append(workload_trips(self.trace, trips))
        request, reply = (find_rising(ends["journey"], trips[end].to_numpy()) for end in ("request", "reply"))
        keep = ends["keep"]
        chosen = np.flatnonzero((request >= 0) & (reply >= 0) & (keep[request] | keep[reply]))
        if not len(chosen):
            return
        request, reply = request[chosen], reply[chosen]
        columns = {name: trips[name].to_numpy()[chosen] for name in ("start_ns", "total_ns", "server_ns")}
        for name in layers:
            columns[name] = ends[name][request] + ends[name][reply]
        columns |= {f"{x}_part": trips[f"{x}_ns"].to_numpy()[chosen] for x in ("request", "server", "reply")}
        columns |= {f"{end}_journey": trips[end].to_numpy()[chosen] for end in ("request", "reply")}
        columns["journey"] = columns["request_journey"]
        columns["server_node"] = ends["dst_node"].take(request).map(self.names.name, na_action=None)
        self.round_trip.add_journeys(columns, self.budget // 2)

    def _add_asides(self, window: Window, keep: NDArray[np.bool_]) -> None:
        if window.asides.empty:
            return
        asides = window.asides.merge(window.journeys.loc[keep, ["journey", "start_ns"]])
        for (node, point), found in asides.groupby(["node", "point"], observed=True):
            since = (found["time_ns"] - found["start_ns"]).to_numpy()
            self.asides[f"{self.names.name(str(node))} {point}"].add(since)

    def finish(self) -> Summary:
        least = _PARTIAL_SHARE * self.journeys.total() if self.journeys["complete"] else 0
        shown = [
            (key, b)
            for key, b in self.directions.items()
            if key.status == "complete" or b.total.count >= least
        ]
        # A request and its reply differ in number by chance only: then the one that began first leads.
        most = max((b.total.count for _, b in shown), default=0)
        shown.sort(
            key=lambda x: (
                x[0].handshake,
                -round(4 * x[1].total.count / most),
                x[1].samples[0]["start_ns"][0],
            )
        )
        flows, name = self.trace.flow_table, self.names.name
        busiest = largest(self.flows, 20)
        busiest = busiest[np.argsort(-self.flows[busiest], kind="stable")]
        self.requests.finish()
        self.connections.finish(self.flows, flows, self.names)
        self.stalls.finish()
        idle = {(host, vm): VmFigures() for host, node in self.trace.nodes.items() for vm in node.guests}
        return Summary(
            journeys={status: self.journeys[status] for status in STATUSES},
            counts={key: int(count) for key, count in self.counts.items() if key not in STATUSES},
            directions=[b.finish() for _, b in shown],
            round_trip=self.round_trip.finish() if self.round_trip.total.count else None,
            requests=self.requests,
            losses=self.losses,
            connections=self.connections,
            stalls=self.stalls,
            vms={(name(host), name(vm)): figures for (host, vm), figures in (idle | self.vms).items()},
            outside=self.outside,
            asides=dict(self.asides),
            held_back=self.held_back,
            slowest=self.slowest,
            flows=Counter(
                {name(flows.label(flow)): int(self.flows[flow]) for flow in busiest if self.flows[flow]}
            ),
            trips=pd.concat(self.trips) if self.trips else None,
        )
