# SPDX-License-Identifier: MIT
"""One batch from records to journeys: join, calibrate, and lay each journey's stamps end to end."""

from collections.abc import Sequence

import numpy as np

from timecapsule.analysis.arrays import Array, ranges
from timecapsule.analysis.formats.records import Flag, Type
from timecapsule.analysis.journeys.batch import Batch
from timecapsule.analysis.journeys.clockfit import Calibrator
from timecapsule.analysis.journeys.handovers import misplaced
from timecapsule.analysis.journeys.joins import By, Joins
from timecapsule.analysis.journeys.keys import Timing
from timecapsule.analysis.journeys.legs import Contents, Legs
from timecapsule.analysis.journeys.places import Door
from timecapsule.analysis.journeys.tcp import AFTER, BEFORE, socket_stamps

STATUSES = ("complete", "partial", "dropped")
COMPLETE, PARTIAL, DROPPED = range(3)
MARGIN_NS = 50e6
"""Covers the error of the rough alignment."""


class Assembly:
    """Journey `n` has the stamps `start[n] : start[n] + count[n]` of `at`, `place` and `time_ns`."""

    def __init__(
        self, batch: Batch, calibrator: Calibrator, spans: Sequence[tuple[int, int]], horizon_ns: float
    ) -> None:
        """After `horizon_ns` some node's records may be missing still, so joins there are provisional."""
        self.batch, self.places = batch, batch.places
        self.legs = legs = Legs(batch)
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
        self.path = np.append(visits.leg, -1)[paths]
        """[journey, step]: its legs, padded with -1 on the left."""
        self._by = np.append(visits.by, By.START)[paths]
        self.by = np.bitwise_or.reduce(self._by, axis=1)
        self.item, self.target = visits.item[self.joins.ends], visits.target[self.joins.ends]
        self.first_leg, self.last_leg = self.contents.leg[self.item], self.path[:, -1]

    def _lay_out(self) -> None:
        legs, size = self.legs, len(self.item)
        tcp = legs.tcp[self.first_leg]
        sent = legs.has(Flag.SENT)[self.first_leg] & (legs.parent[self.first_leg] < 0)
        rows = np.flatnonzero(tcp & sent & ~legs.has(Flag.RETRANSMIT)[self.first_leg])
        sends = socket_stamps(legs, self.contents, BEFORE, rows, self.first_leg[rows], self.target[rows])
        rows = np.flatnonzero(tcp & (legs.exit[self.last_leg] == Door.NONE) & ~legs.dropped[self.last_leg])
        reads = socket_stamps(legs, self.contents, AFTER, rows, self.last_leg[rows], self.target[rows])

        starts, counts = legs.start[self.path], np.where(self.path < 0, 0, legs.count[self.path])
        forks = self._by[:, 1:] == By.FORK
        counts[:, :-1][forks] = legs.shared[self.path[:, 1:][forks]]
        at, place, time = legs.at, legs.place, self._ns(legs.at, legs.ticks)
        if len(sends.at) or len(reads.at):
            before, after = sends.counts(size), reads.counts(size)
            first, last = (
                len(at) + np.cumsum(before) - before,
                len(at) + len(sends.at) + np.cumsum(after) - after,
            )
            starts, counts = np.column_stack([first, starts, last]), np.column_stack([before, counts, after])
            extra = np.r_[sends.at, reads.at]
            at, place, time = (
                np.r_[at, extra],
                np.r_[place, self.batch.place[extra]],
                np.r_[time, self.record_ns(extra)],
            )
        flat, self.count = ranges(starts.ravel(), counts.ravel()), counts.sum(axis=1)
        self.place, self.time_ns, self.start = (
            place.take(flat),
            time.take(flat),
            np.cumsum(self.count) - self.count,
        )

        left_out = misplaced(self.places, self.place, self.time_ns, self.start)
        self.handovers_absent = np.zeros(size, np.int64)
        if len(left_out):
            left_out.sort()
            self.handovers_absent = np.diff(np.searchsorted(left_out, self.start), append=len(left_out))
            keep = np.ones(len(flat), bool)
            keep[left_out] = False
            flat, self.place, self.time_ns = flat[keep], self.place[keep], self.time_ns[keep]
            self.count -= self.handovers_absent
            self.start = np.cumsum(self.count) - self.count
        self.at = at.astype(np.int32, copy=False).take(flat)

        self.real = np.flatnonzero(self.count > 0)
        """Journeys with a stamp; the others lost all of theirs."""
        first, last = self.start[self.real], (self.start + self.count - 1)[self.real]
        self.start_ns, self.end_ns, self.last_place = (np.zeros(size, np.int64) for _ in range(3))
        self.start_ns[self.real], self.end_ns[self.real] = self.time_ns[first], self.time_ns[last]
        self.last_place[self.real] = self.place[last]
        whole = sent & self.places.end[self.last_place] & (self.by & By.GAP == 0)
        self.status = np.select([self.places.drop[self.last_place], whole], [DROPPED, COMPLETE], PARTIAL)
