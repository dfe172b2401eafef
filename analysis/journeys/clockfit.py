# SPDX-License-Identifier: MIT
"""From the nodes' ticks to the run's nanoseconds.

A rough alignment, good to some milliseconds, decides which records are joined together. Then each
batch is calibrated with every packet that crossed in it, so that one fit serves a whole journey.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from timecapsule import calib
from timecapsule.analysis.arrays import NOTHING, Array, find, mix, split_by
from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.formats.records import LOW_HALF
from timecapsule.analysis.journeys.batch import CACHED_RECORDS
from timecapsule.analysis.journeys.legs import Legs
from timecapsule.analysis.journeys.sites import Door
from timecapsule.calib.model import signed

HISTORY = 2000
"""Crossings of each direction kept for the next batch, which may be too short to show the rate."""
NEVER = np.iinfo(np.int64).max

Crossed = dict[tuple[int, int], tuple[Array, Array]]
"""Ticks at leaving and at arriving, by (from node, to node)."""


class RoughClocks:
    """Nodes lined up by the packets that they both saw, or else by the time of day."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        walls = [node.start_realtime_ns for node in nodes]
        self._anchors = [(np.zeros(1), np.array([float(wall - walls[0])])) for wall in walls]
        begins = [node.kept("begins") for node in nodes]
        for index, node in enumerate(nodes):
            for capture in node.captures:
                capture.begins.clear()
            ticks = begins[index]["tsc"]
            for base in node.bases[1:]:
                moved = ticks + np.int64(signed(node.bases[0] - base))
                unplaced = (ticks < 0) | (ticks > node.setbacks[0])
                ticks[unplaced] = np.where(moved > node.setbacks[0], moved, ticks)[unplaced]
        placed, rest = [0], list(range(1, len(nodes)))
        for peer in placed:
            for index in [index for index in rest if self._align(index, peer, begins)]:
                placed.append(index)
                rest.remove(index)
            if rest and peer == placed[-1]:
                placed.append(rest.pop(0))
        origin = min(self.ns(index, np.zeros(1))[0] for index in range(len(nodes)))
        self._anchors = [(ticks, offsets - origin) for ticks, offsets in self._anchors]

    def _align(self, index: int, peer: int, begins: list[Array]) -> bool:
        for with_flow in (True, False):
            sides = []
            for records in (begins[index], begins[peer]):
                key = mix(records["c"] & LOW_HALF, records["b"]) if with_flow else records["c"]
                once = ~pd.Index(key).duplicated(keep=False)
                sides.append((key[once], records["tsc"][once]))
            row = find(sides[1][0], sides[0][0])
            if (row >= 0).sum() > (0 if with_flow else 0.01 * len(row)):
                ticks = sides[0][1][row >= 0]
                offset = self.ns(peer, sides[1][1][row[row >= 0]]) - ticks * (1e9 / self.nodes[index].tsc_hz)
                order = np.argsort(ticks, kind="stable")
                chunks = np.array_split(order, np.clip(len(ticks) // 200, 1, 256))
                middles = np.array([(np.median(ticks[chunk]), np.median(offset[chunk])) for chunk in chunks])
                self._anchors[index] = middles[:, 0], middles[:, 1]
                return True
        return False

    def ns(self, node: int, ticks: Array) -> Array:
        return ticks * (1e9 / self.nodes[node].tsc_hz) + np.interp(ticks, *self._anchors[node])

    def covered(self) -> Array:
        """Rows of a start and an end: the spans for which every flight recorder has records."""
        spans = [(-np.inf, np.inf)]
        for index, node in enumerate(self.nodes):
            if node.header.get("flight_recorder"):
                own = self.ns(index, np.array(node.spans, np.int64).reshape(-1, 2)).tolist()
                both = ((max(a, c), min(b, d)) for a, b in spans for c, d in own)
                spans = sorted((start, end) for start, end in both if start < end)
        return np.array(spans).reshape(-1, 2)

    def ticks(self, node: int, time_ns: float) -> int:
        anchors, offsets = self._anchors[node]
        return int(
            (time_ns - np.interp(time_ns, self.ns(node, anchors), offsets)) * self.nodes[node].tsc_hz / 1e9
        )


class Fit:
    """The timeline of one batch."""

    def __init__(
        self, timeline: calib.Timeline, cuts: list[list[int]], nodes: Sequence[Node], zero: int
    ) -> None:
        self.timeline, self._nodes, self._zero = timeline, nodes, zero
        self._cuts = [np.array(each, np.int64) for each in cuts]
        self._clocks: list[list[str]] = [[] for _ in nodes]
        for name in timeline.clocks:
            self._clocks[clock_parts(name)[0]].append(name)
        for node, names in enumerate(self._clocks):
            self._cuts[node] = self._cuts[node][[clock_parts(name)[1] - 1 for name in names[1:]]]

    def _epochs(self, node: int, ticks: Array) -> Iterator[tuple[str, Array | slice]]:
        if len(self._clocks[node]) == 1:
            yield self._clocks[node][0], slice(None)
        else:
            epoch = np.searchsorted(self._cuts[node], ticks, side="right")
            yield from ((name, epoch == number) for number, name in enumerate(self._clocks[node]))

    def ns(self, node: int, ticks: Array, out: Array | None = None) -> Array:
        time = np.empty(ticks.shape, np.int64) if out is None else out
        for start in range(0, len(ticks), CACHED_RECORDS):
            given, found = ticks[start : start + CACHED_RECORDS], time[start : start + CACHED_RECORDS]
            for name, rows in self._epochs(node, given):
                found[rows] = self.timeline.to_ns(name, given[rows])
            found += self._zero
        return time

    def error_ns(self, node: int, ticks: Array, time_ns: Array) -> Array:
        """The bound of each stamp against the reference."""
        error = np.empty(ticks.shape)
        for name, rows in self._epochs(node, ticks):
            error[rows] = self.timeline.error_ns(name, time_ns[rows] - self._zero)
        return error

    def span(self, node: int) -> tuple[int, int]:
        first, last = (self.timeline.clocks[self._clocks[node][end]] for end in (0, -1))
        return first.first_tsc, last.last_tsc

    def exact(self, one: int, other: int) -> bool:
        """Whether all times on two nodes compare with no error."""
        names = self._clocks[one] + self._clocks[other]
        return all(self.timeline.same_oscillator(names[0], name) for name in names)

    def error_between(
        self,
        one: int,
        one_ticks: Callable[[], Array],
        other: int,
        other_ticks: Callable[[], Array],
        time_ns: Array,
    ) -> Array:
        """The bound on the time from a stamp of one node to a stamp of another.

        Ticks are dear to fetch, and are asked for only where a node has several epochs.
        """
        error = np.zeros(len(time_ns))
        ours, theirs = (
            list(self._epochs(node, ticks() if len(self._clocks[node]) > 1 else NOTHING))
            for node, ticks in ((one, one_ticks), (other, other_ticks))
        )
        for first, these in ours:
            for second, those in theirs:
                if not self.timeline.same_oscillator(first, second):
                    rows = (
                        those
                        if isinstance(these, slice)
                        else these
                        if isinstance(those, slice)
                        else these & those
                    )
                    error[rows] = self.timeline.error_ns(first, time_ns[rows] - self._zero, second)
        return error

    def slack_ns(self) -> Array:
        """[from node, to node]: how far below zero a delay may look; NaN where nothing relates the clocks."""
        slack = np.full((len(self._nodes),) * 2, np.nan)
        for relation in self.timeline.relations.values():
            if relation.peer is not None:
                one, other = clock_parts(relation.clock)[0], clock_parts(relation.peer)[0]
                bound = relation.error_ns if np.isfinite(relation.error_ns) else 0
                slack[one, other] = slack[other, one] = np.fmax(slack[one, other], bound)
        for via in range(len(slack)):
            slack = np.fmin(slack, slack[:, via, None] + slack[None, via])
        return slack


def clock_name(node: int, epoch: int) -> str:
    return f"{node}/{epoch}"


def clock_parts(name: str) -> tuple[int, int]:
    node, epoch = name.split("/")
    return int(node), int(epoch)


class Calibrator:
    """Fits batch after batch, and remembers the epochs that it has found."""

    def __init__(self, rough: RoughClocks, method: str, exact: bool, with_nics: bool = True) -> None:
        self.rough, self.nodes, self.method, self.exact = rough, rough.nodes, method, exact
        self.cuts = [list(node.setbacks) for node in self.nodes]
        """For each node, the ticks at which its later epochs start."""
        self.epoch_starts: dict[tuple[int, int], int] = {}
        """The time of the first packet after each cut, by node and tick."""
        self.refused_offsets: set[str] = set()
        self._events = [node.kept("clock_events") for node in self.nodes]
        self._history: Crossed = {}
        self._latest: Crossed = {}
        self._with_nics = with_nics
        stamping = with_nics and any(node.nic_clocks for node in self.nodes)
        self._software = Calibrator(rough, method, exact, with_nics=False) if stamping else None
        self.software_relations: list[calib.Relation] = []
        """What the fits would have been without the NICs' stamps."""

    def next_batch(self) -> None:
        if self._software:
            self._software.next_batch()
        self._history = {pair: (tx[-HISTORY:], rx[-HISTORY:]) for pair, (tx, rx) in self._latest.items()}

    def fit(self, legs: Legs, sender: Array, receiver: Array, spans: Sequence[tuple[int, int]]) -> Fit:
        if self._software:
            self.software_relations += self._software.fit(
                legs, sender, receiver, spans
            ).timeline.relations.values()
        crossed, (first_ticks, last_ticks) = dict(self._history), legs.bounding_ticks(self._with_nics)
        for rows in split_by(legs.node[sender] << 8 | legs.node[receiver]):
            left, came = sender[rows], receiver[rows]
            pair = int(legs.node[left[0]]), int(legs.node[came[0]])
            old = crossed.get(pair, (NOTHING, NOTHING))
            crossed[pair] = np.r_[old[0], last_ticks[left]], np.r_[old[1], first_ticks[came]]
            doors = legs.exit[left[0]], legs.entry[came[0]]
            if doors in ((Door.FRONTEND, Door.BACKEND), (Door.BACKEND, Door.FRONTEND)):
                guest, host = pair if doors[0] == Door.FRONTEND else pair[::-1]
                self.nodes[guest].host = self.nodes[host].name
        self._latest = crossed
        for pair in {(max(pair), min(pair)) for pair in crossed}:
            self._find_epochs(*pair, crossed, legs)
        self._cut_at_resumes(spans, crossed)
        clocks, crossings = self._clocks(spans, crossed), list(self._crossings(crossed))
        links = list(self._exact_links(crossings, clocks)) if self.exact else []
        timeline = calib.calibrate(clocks, crossings, links, self.method)
        reference = next(clock for clock in clocks if timeline.relations[clock.name].method == "reference")
        fit = Fit(timeline, self.cuts, self.nodes, reference.wall_ns or 0)
        for node, cuts in enumerate(self.cuts):
            for cut in cuts:
                ticks = legs.began[legs.of_node[node]]
                if (node, cut) not in self.epoch_starts and (ticks >= cut).any():
                    self.epoch_starts[node, cut] = int(
                        fit.ns(node, ticks[ticks >= cut].min(keepdims=True))[0]
                    )
        return fit

    def _find_epochs(self, node: int, peer: int, crossed: Crossed, legs: Legs) -> None:
        """Nodes are in order of hosts first, so a jump between a guest and its host is put on the guest."""
        if (node, peer) not in crossed or (peer, node) not in crossed:
            return
        out, back = crossed[node, peer], crossed[peer, node]
        own, other = np.r_[out[0], back[1]], np.r_[out[1], back[0]]
        outbound = np.arange(len(own)) < len(out[0])
        parts: Sequence[Array | slice] = [slice(None)]
        if self.cuts[node] or self.cuts[peer]:
            ours, theirs = (
                np.searchsorted(self.cuts[n], t, "right") for n, t in ((node, own), (peer, other))
            )
            parts = split_by(np.asarray(ours << 16 | theirs))
        for rows in parts:
            own_ns, other_ns = (
                own[rows] * 1e9 / self.nodes[node].tsc_hz,
                other[rows] * 1e9 / self.nodes[peer].tsc_hz,
            )
            epochs = calib.find_steps(own_ns, other_ns, outbound[rows])
            for epoch in range(1, epochs.max() + 1):
                start, stop = own[rows][epochs == epoch - 1].max(), own[rows][epochs == epoch].min()
                self.cuts[node] = sorted({*self.cuts[node], self._likeliest_cut(node, start, stop, legs)})

    def _resumes(self, node: int) -> Array:
        events = self._events[node]
        return events["tsc"][events["point"] == self.nodes[node].number(Point.CLOCK_RESUME)]

    def _likeliest_cut(self, node: int, start: int, stop: int, legs: Legs) -> int:
        """Between two packets, the jump is at a resume if there is one, or else in the longest silence."""
        resumes = self._resumes(node)
        resumes = resumes[(resumes > start) & (resumes <= stop)]
        ticks = legs.batch.records["tsc"][slice(*legs.batch.bounds[node : node + 2])]
        stop = resumes[0] if len(resumes) else stop
        ticks = np.r_[start, np.sort(ticks[(ticks > start) & (ticks < stop)]), stop]
        return int(ticks[np.diff(ticks).argmax() + 1])

    def _cut_at_resumes(self, spans: Sequence[tuple[int, int]], crossed: Crossed) -> None:
        """A resume is the same break as a known cut, unless a packet crossed between the two."""
        for node, (first, last) in enumerate(spans):
            for tick in self._resumes(node).tolist():
                seen = np.sort(
                    np.concatenate(
                        [NOTHING, *(t[pair.index(node)] for pair, t in crossed.items() if node in pair)]
                    )
                )
                if first < tick <= last and np.searchsorted(seen, tick) not in np.searchsorted(
                    seen, self.cuts[node]
                ):
                    self.cuts[node] = sorted([*self.cuts[node], tick])

    def _clocks(self, spans: Sequence[tuple[int, int]], crossed: Crossed) -> list[calib.Clock]:
        clocks = []
        for node, span in enumerate(spans):
            seen = [ticks[pair.index(node)] for pair, ticks in crossed.items() if node in pair]
            first, last = min([span[0], *map(np.min, seen)]), max([span[1], *map(np.max, seen)])
            for epoch, (start, stop) in enumerate(pairwise([-NEVER, *self.cuts[node], NEVER])):
                start, stop = int(max(start, first)), int(min(stop - 1, last))
                if start <= stop:
                    wall = int(self.rough.ns(node, np.array([start]))[0])
                    clocks.append(
                        calib.Clock(clock_name(node, epoch), self.nodes[node].tsc_hz, start, stop, wall)
                    )
        return clocks

    def _crossings(self, crossed: Crossed) -> Iterator[calib.Crossings]:
        for (src, dst), (tx, rx) in crossed.items():
            if not self.cuts[src] and not self.cuts[dst]:
                yield calib.Crossings(clock_name(src, 0), clock_name(dst, 0), tx, rx)
                continue
            before, after = (
                np.searchsorted(self.cuts[src], tx, "right"),
                np.searchsorted(self.cuts[dst], rx, "right"),
            )
            for rows in split_by(before << 16 | after):
                yield calib.Crossings(
                    clock_name(src, before[rows[0]]), clock_name(dst, after[rows[0]]), tx[rows], rx[rows]
                )

    def _offsets(self, host: int) -> dict[tuple[int, int, int], str]:
        """Every (offset, ratio, fraction bits) that KVM gave a VM of this host, with the VM's name."""
        found = {}
        events = self._events[host]
        events = events[events["point"] == self.nodes[host].number(Point.TSC_OFFSET)]
        for vm in self.nodes[host].vms:
            settings = {
                (signed(vcpu["tsc_offset"]), vcpu.get("tsc_ratio") or 1, vcpu.get("tsc_frac_bits", 0))
                for vcpu in vm.get("vcpus", [])
                if "tsc_offset" in vcpu
            }
            if len(settings) == 1:
                offset, *scale = settings.pop()
                for each in (offset, *events["c"][events["b"] == vm.get("pid")].tolist()):
                    found[each, scale[0], scale[1]] = vm.get("name", "")
        return found

    def _exact_links(
        self, crossings: list[calib.Crossings], clocks: list[calib.Clock]
    ) -> Iterator[calib.ExactLink]:
        """Each guest's packets tell which of its host's offsets is its own, and prove it right."""
        starts = {clock.name: clock.first_tsc for clock in clocks}
        between: dict[tuple[str, str], list[calib.Crossings]] = defaultdict(list)
        for each in crossings:
            for guest, host in ((each.src, each.dst), (each.dst, each.src)):
                if [self.nodes[clock_parts(name)[0]].role for name in (guest, host)] == ["guest", "host"]:
                    between[guest, host].append(each)
        linked = set()
        for (guest, host), traffic in between.items():
            guest_node, host_node = self.nodes[clock_parts(guest)[0]], self.nodes[clock_parts(host)[0]]
            offsets, fitting = self._offsets(clock_parts(host)[0]), {}
            for (offset, ratio, bits), vm in offsets.items():
                at_zero = calib.ExactLink(guest, host, offset, ratio, bits).guest_tsc(
                    host_node.base_at(starts[host])
                )
                link = calib.ExactLink(
                    guest, host, signed(at_zero - guest_node.base_at(starts[guest])), ratio, bits
                )
                if all(0 <= _least_delay(link, each) < host_node.tsc_hz for each in traffic):
                    fitting[link] = vm
            if len(fitting) > 1:
                fitting = {link: vm for link, vm in fitting.items() if vm == guest_node.name}
            if len(fitting) == 1 and guest not in linked:
                linked.add(guest)
                yield next(iter(fitting))
            elif guest_node.host == host_node.name and any(vm.get("vcpus") for vm in host_node.vms):
                self.refused_offsets.add(guest_node.name)


def _least_delay(link: calib.ExactLink, crossings: calib.Crossings) -> int:
    if crossings.src == link.guest:
        return int((crossings.rx_tsc - link.host_ticks(crossings.tx_tsc, 0)).min())
    return int((link.host_ticks(crossings.rx_tsc, 0) - crossings.tx_tsc).min())
