# SPDX-License-Identifier: MIT
"""One batch from records to journeys: join, calibrate, and lay each journey's stamps end to end."""

from collections.abc import Sequence

import numpy as np

from timecapsule.analysis.arrays import Array, ranges
from timecapsule.analysis.formats.points import Trait
from timecapsule.analysis.formats.records import Flag, Type
from timecapsule.analysis.journeys.clockfit import Calibrator
from timecapsule.analysis.journeys.handovers import misplaced
from timecapsule.analysis.journeys.joins import CROSSING, By, Joins
from timecapsule.analysis.journeys.keys import Timing
from timecapsule.analysis.journeys.legs import Contents, Legs
from timecapsule.analysis.journeys.sites import Door
from timecapsule.analysis.journeys.tcp import SocketStamps, socket_stamps

STATUSES = ("complete", "partial", "dropped")
COMPLETE, PARTIAL, DROPPED = range(3)
MARGIN_NS = 50e6
"""Covers the error of the rough alignment."""


class Assembly:
    """Journey `n` has the stamps `start[n] : start[n] + count[n]` of `at`, `site` and `time_ns`."""

    def __init__(
        self, legs: Legs, calibrator: Calibrator, spans: Sequence[tuple[int, int]], horizon_ns: float
    ) -> None:
        """After `horizon_ns` some node's records may be missing still, so joins there are provisional."""
        self.legs, self.sites = legs, legs.sites
        self.batch = batch = legs.batch
        socket_at = batch.of_type(Type.SOCKET)
        rough = calibrator.rough
        self.leg_ns, socket_ns = np.empty(legs.size), np.empty(len(socket_at))
        for node, part in batch.by_node(socket_at):
            socket_ns[part] = rough.ns(node, batch.records["tsc"][socket_at[part]])
            self.leg_ns[legs.of_node[node]] = rough.ns(node, legs.first_ticks[legs.of_node[node]])
        self.contents = Contents(legs, self.leg_ns, socket_at, socket_ns)

        settled = self.leg_ns < horizon_ns + MARGIN_NS / 2
        self.joins = Joins(legs, self.contents)
        crossings = self.joins.crossings(settled)
        self.fit = calibrator.fit(legs, *crossings, spans)
        if self.joins.keys.repeats:
            left, came = (self._ns(legs.begin_at, ticks) for ticks in (legs.last_ticks, legs.first_ticks))
            self.joins = Joins(legs, self.contents, Timing(left, came, self.fit.slack_ns(), *crossings))
            self.fit = calibrator.fit(legs, *self.joins.crossings(settled), spans)
        self._trace_back()
        self._lay_out()
        self._drop_misplaced_handovers()
        self._find_ends()

    def _ns(self, at: Array, ticks: Array) -> Array:
        """Times of records that are in the order of their nodes."""
        time = np.empty(len(at), np.int64)
        for node, part in self.batch.by_node(at):
            self.fit.ns(node, ticks[part], out=time[part])
        return time

    def record_ns(self, at: Array) -> Array:
        order = np.argsort(at)
        time = np.empty(len(at), np.int64)
        time[order] = self._ns(at[order], self.batch.records["tsc"][at[order]])
        return time

    def _trace_back(self) -> None:
        visits, paths = self.joins.visits, self.joins.paths()
        self.path = np.append(visits.leg, -1).take(paths)
        """[step, journey]: its legs, after as many -1 as it is shorter than others."""
        self._by = np.append(visits.by, np.int8(By.START)).take(paths)
        self.by = np.bitwise_or.reduce(self._by)
        self.crossings = (self._by & CROSSING != 0).sum(axis=0)
        """How often each went from one node to another."""
        self.item, self.target = visits.item[self.joins.ends], visits.target[self.joins.ends]
        self.first_leg, self.last_leg = self.contents.leg[self.item], self.path[-1]
        self._sent = self.legs.has(Flag.LOCAL)[self.first_leg] & (self.legs.parent[self.first_leg] < 0)
        """Whether each journey starts at its sender."""

    def _socket_stamps(self) -> tuple[SocketStamps, SocketStamps]:
        """TCP's stamps before each journey's first leg, and after its last."""
        legs, first, last = self.legs, self.first_leg, self.last_leg
        sending, receiving = (self.sites.having(side) for side in (Trait.TCP_SEND, Trait.TCP_RECEIVE))
        rows = np.flatnonzero(legs.tcp[first] & self._sent & ~legs.has(Flag.RETRANSMIT)[first])
        sends = socket_stamps(legs, self.contents, sending, rows, first[rows], self.target[rows], before=True)
        rows = np.flatnonzero(legs.tcp[first] & (legs.exit[last] == Door.NONE) & ~legs.dropped[last])
        return sends, socket_stamps(legs, self.contents, receiving, rows, last[rows], self.target[rows])

    def _lay_out(self) -> None:
        """A journey is a row of spans in one pool of stamps: its send, each of its legs, and its read."""
        legs, size = self.legs, len(self.item)
        at, site, time = legs.at, legs.site, self._ns(legs.at, legs.ticks)
        starts, counts = legs.start.take(self.path), np.append(legs.count, 0).take(self.path)
        # A journey that follows a fork has only the stamps that the parent had by then.
        forks = self._by[1:] == By.FORK
        counts[:-1][forks] = legs.shared[self.path[1:][forks]]

        sends, reads = self._socket_stamps()
        if len(sockets := np.r_[sends.at, reads.at]):
            send_start, send_count = sends.spans(size, len(at))
            read_start, read_count = reads.spans(size, len(at) + len(sends.at))
            starts = np.vstack([send_start, starts, read_start])
            counts = np.vstack([send_count, counts, read_count])
            at, site = np.r_[at, sockets], np.r_[site, self.batch.site[sockets]]
            time = np.r_[time, self.record_ns(sockets)]

        flat = ranges(starts.T.ravel(), counts.T.ravel())
        self.at = at.astype(np.int32, copy=False).take(flat)
        self.site, self.time_ns = site.take(flat), time.take(flat)
        self.count = counts.sum(axis=0)
        self.start = np.cumsum(self.count) - self.count

    def _drop_misplaced_handovers(self) -> None:
        left_out = np.sort(misplaced(self.sites, self.site, self.time_ns, self.start))
        journeys = self.start.searchsorted(left_out, "right") - 1
        self.handovers_absent = np.bincount(journeys, minlength=len(self.start))
        if len(left_out):
            keep = np.ones(len(self.at), bool)
            keep[left_out] = False
            self.at, self.site, self.time_ns = self.at[keep], self.site[keep], self.time_ns[keep]
            self.count -= self.handovers_absent
            self.start = np.cumsum(self.count) - self.count

    def _find_ends(self) -> None:
        """When and where each journey ends, and so its status."""
        self.real = np.flatnonzero(self.count > 0)
        """Journeys with a stamp; the others lost all of theirs."""
        first, last = self.start[self.real], (self.start + self.count - 1)[self.real]
        self.start_ns, self.end_ns, self.last_site = (np.zeros(len(self.item), np.int64) for _ in range(3))
        self.start_ns[self.real], self.end_ns[self.real] = self.time_ns[first], self.time_ns[last]
        self.last_site[self.real] = self.site[last]
        whole = self._sent & self.sites.end[self.last_site] & (self.by & By.GAP == 0)
        self.status = np.select([self.sites.drop[self.last_site], whole], [DROPPED, COMPLETE], PARTIAL)
