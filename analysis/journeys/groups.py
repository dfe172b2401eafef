# SPDX-License-Identifier: MIT
"""Journeys with the same sequence of stamps, as matrices."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby, pairwise

import numpy as np

from timecapsule.analysis.arrays import Array, find, mix
from timecapsule.analysis.formats.records import CARRIED_TSC, HOP_BITS, LOW_HALF, SERIAL_BITS, Type, high_half
from timecapsule.analysis.journeys.batch import Batch
from timecapsule.analysis.journeys.clockfit import Fit
from timecapsule.analysis.journeys.sites import Segment


class Source:
    """The records behind a window's stamps."""

    def __init__(self, batch: Batch, fit: Fit) -> None:
        self.batch, self.fit, self.sites = batch, fit, batch.sites

    def _identity(self, at: Array) -> Array:
        records = self.batch.take(at)
        bases = np.array([node.bases[0] for node in self.batch.nodes])
        tsc = (records["tsc"] + bases[self.batch.site[at] >> 8]) & CARRIED_TSC
        return mix(records["id"] >> SERIAL_BITS + HOP_BITS, tsc, records["point"])

    @cached_property
    def carried(self) -> Array:
        """For each record, whether it is a stamp that a later node lifted from a capsule."""
        at = self.batch.of_type(Type.STAMP)
        carried = np.zeros(len(self.batch.records), bool)
        lifted = self._identity(self.batch.of_type(Type.CARRIED))
        carried[at] = find(np.unique(lifted), self._identity(at)) >= 0
        return carried


@dataclass(eq=False)
class Group:
    """Matrices have a row for each journey and a column for each stamp."""

    source: Source = field(repr=False)
    sites: list[int] = field(repr=False)
    direction: str
    status: str
    journey: Array = field(repr=False)
    rows: Array = field(repr=False)
    """Positions in the frame of journeys."""
    time_ns: Array = field(repr=False)
    at: Array = field(repr=False)
    kind: str = "data"

    def __len__(self) -> int:
        return len(self.journey)

    @cached_property
    def nodes(self) -> tuple[str, ...]:
        return tuple(self.source.sites.node(site).name for site in self.sites)

    @cached_property
    def points(self) -> tuple[str, ...]:
        return tuple(self.source.sites.name[site] for site in self.sites)

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        return tuple(self.source.sites.segment(start, end) for start, end in pairwise(self.sites))

    def durations(self) -> Array:
        return np.diff(self.time_ns, axis=1)

    def layer_ns(self) -> dict[str, Array]:
        totals: dict[str, Array] = {}
        start, began = 0, self.time_ns[:, 0]
        for layer, run in groupby(segment.layer for segment in self.segments):
            start += len(list(run))
            ended = self.time_ns[:, start]
            totals[layer], began = totals.get(layer, 0) + ended - began, ended
        return totals

    def after_last_packet_stamp(self) -> Iterator[tuple[str, Array]]:
        """The layers and durations of the segments that end in the handovers at a journey's end."""
        for column in reversed(range(1, len(self.sites))):
            if not self.source.sites.handover[self.sites[column]]:
                return
            yield self.segments[column - 1].layer, self.time_ns[:, column] - self.time_ns[:, column - 1]

    def _field(self, name: str, columns: int | slice | Array = slice(None)) -> Array:
        return self.source.batch.records[name][self.at[:, columns]]

    def _of_packets(self, values: Array) -> Array:
        """TCP's socket records use these fields for their range of bytes."""
        return np.where(self.source.batch.type[self.at] == Type.STAMP.value, values, 0)

    def error_ns(self) -> Array:
        """Each stamp's bound against the reference clock; infinite where there is none."""
        error = np.empty(self.time_ns.shape)
        for column, site in enumerate(self.sites):
            error[:, column] = self.source.sites.error_ns(site) + self.source.fit.error_ns(
                site >> 8, self._field("tsc", column), self.time_ns[:, column]
            )
        return error

    def total_error_ns(self) -> Array:
        """The largest bound on any segment of each journey, or on its total."""
        error, fit, last = np.zeros(len(self)), self.source.fit, len(self.sites) - 1
        for start, end in {*pairwise(range(last + 1)), (0, last)}:
            one, other = self.sites[start] >> 8, self.sites[end] >> 8
            nics = sum(self.source.sites.error_ns(self.sites[column]) for column in (start, end))
            if not fit.exact(one, other):
                ticks = partial(self._field, "tsc", start), partial(self._field, "tsc", end)
                between = fit.error_between(one, ticks[0], other, ticks[1], self.time_ns[:, start])
                error = np.maximum(error, between + nics)
            elif nics:
                error = np.maximum(error, nics)
        return error

    def carried(self) -> Array:
        return self.source.carried[self.at]

    def cpu(self) -> Array:
        return self.source.batch.cpu[self.at]

    def value(self, columns: slice | Array = slice(None)) -> Array:
        """Packets ahead, the size of the batch, or the vCPU's number, by point."""
        return self._field("a", columns)

    def bytes_ahead(self) -> Array:
        ahead = self._of_packets(high_half(self._field("c")))
        ahead[:, self.source.sites.drop[self.sites]] = 0
        return ahead

    def ifindex(self) -> Array:
        ifindex = self._of_packets(self._field("c") & LOW_HALF)
        ifindex[:, self.source.sites.drop[self.sites]] = 0
        return ifindex

    def thread(self) -> Array:
        """The thread that each stamp was taken in, or is about; 0 in an interrupt."""
        return self.source.batch.thread(self.at)
