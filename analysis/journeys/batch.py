# SPDX-License-Identifier: MIT
"""The records of all nodes for one stretch of time, in one array, node after node."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from timecapsule.analysis.arrays import NOTHING, Array, firsts
from timecapsule.analysis.formats.capture import Block
from timecapsule.analysis.formats.records import RECORD, Type, take
from timecapsule.analysis.journeys.sites import Sites

CACHED_RECORDS = 16_384
"""So many records stay in a CPU's own cache while their columns are picked out."""


@dataclass
class Leftover:
    """What one node hands on to the next batch."""

    records: Array = field(default_factory=lambda: np.empty(0, RECORD))
    cpu: Array = field(default_factory=lambda: np.empty(0, np.uint16))


class Begins(NamedTuple):
    at: Array
    """Positions in the batch."""
    ticks: Array
    id: Array
    protocol: Array
    flags: Array
    flow: Array
    key: Array


class Stamps(NamedTuple):
    at: Array
    ticks: Array
    site: Array


class Streaks(NamedTuple):
    """Stamps in a row with the same id, which spare a look-up for each stamp."""

    at: Array
    """The position of the first."""
    id: Array
    length: Array
    begin: Array
    """The number of the last begin before it, which is mostly that of its own leg."""


class Events(NamedTuple):
    at: Array
    ticks: Array
    point: Array


Columns = TypeVar("Columns", Begins, Stamps, Streaks, Events)


def _joined(parts: list[Columns]) -> Columns:
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


class Picked(NamedTuple):
    """What legs are made from. It is apart from the batch, so that its memory goes once they are made."""

    begins: Begins
    stamps: Stamps
    streaks: Streaks


class _Picker:
    """Picks columns out of records that were just read: fetching them later would miss the cache."""

    def __init__(self) -> None:
        self.begins: list[Begins] = []
        self.stamps: list[Stamps] = []
        self.streaks: list[Streaks] = []
        self.events: list[Events] = []
        self._begun = 0

    def add(self, records: Array, types: Array, sites: Array, first: int) -> None:
        begins, stamps, events = (
            np.flatnonzero(types == kind.value) for kind in (Type.BEGIN, Type.STAMP, Type.EVENT)
        )
        begun = take(records, begins)
        fields = (np.ascontiguousarray(begun[name]) for name in ("tsc", "id", "point", "a", "b", "c"))
        self.begins.append(Begins(begins + first, *fields))
        self.stamps.append(Stamps((stamps + first).astype(np.int32), records["tsc"][stamps], sites[stamps]))
        points = sites.take(events).astype(np.uint8)
        self.events.append(Events((events + first).astype(np.int32), records["tsc"][events], points))
        ids = records["id"][stamps]
        opens = np.flatnonzero(firsts(ids))
        last_begin = np.searchsorted(begins, stamps[opens]) + (self._begun - 1)
        self.streaks.append(
            Streaks(stamps[opens] + first, ids[opens], np.diff(opens, append=len(ids)), last_begin)
        )
        self._begun += len(begins)


class Batch:
    """Made by `read_batch`."""

    events: Events

    def __init__(self, sites: Sites, blocks: Sequence[Sequence[Block]], left: Sequence[Leftover]) -> None:
        self.sites, self.nodes = sites, sites.nodes
        sizes = [len(old.records) + sum(b.count for b in new) for old, new in zip(left, blocks, strict=True)]
        self.bounds: Array = np.r_[0, np.cumsum(sizes)]
        self.fresh = self.bounds[:-1] + [len(old.records) for old in left]
        """Where each node's records begin that no earlier batch had."""
        self.records = np.empty(self.bounds[-1], RECORD)
        self.cpu = np.empty(self.bounds[-1], np.uint16)
        self.site = np.empty(self.bounds[-1], np.int16)
        self.type = np.empty(self.bounds[-1], np.uint8)
        self.id_bits = np.empty(self.bounds[-1], np.uint16)
        """Bits 16 to 31 of each id, which tell most journeys apart."""

    def _describe(self, part: slice, node: int, picker: _Picker) -> None:
        halves = self.records[part].view("<u2")
        kinds = halves[8::16].copy()
        self.id_bits[part] = halves[5::16]
        self.type[part] = kinds
        self.site[part] = kinds >> 8 | node << 8
        picker.add(self.records[part], self.type[part], self.site[part], part.start)

    def fill(self, node: int, old: Leftover, blocks: Sequence[Block], picker: _Picker) -> None:
        part = slice(self.bounds[node], self.fresh[node])
        self.records[part].view("<i8")[:] = old.records.view("<i8")
        self.cpu[part], described = old.cpu, part.start
        for block in blocks:
            part = slice(part.stop, part.stop + block.count)
            self.nodes[node].read(block, self.records[part])
            self.cpu[part] = block.cpu
            if part.stop - described >= CACHED_RECORDS:
                self._describe(slice(described, part.stop), node, picker)
                described = part.stop
        self._describe(slice(described, part.stop), node, picker)

    def of_type(self, kind: Type, node: int | None = None) -> Array:
        """Positions of the records of one type, on one node or on all."""
        if node is None:
            return np.flatnonzero(self.type == kind.value)
        start, stop = self.bounds[node : node + 2]
        return np.flatnonzero(self.type[start:stop] == kind.value) + start

    def events_of(self, point: str, fresh: bool = False) -> Array:
        """Positions of one point's events on all nodes; if `fresh`, of those that no earlier batch had."""
        found = [NOTHING]
        for node, part in self.by_node(self.events.at):
            if number := self.nodes[node].number(point):
                found.append(self.events.at[part][self.events.point[part] == number])
        at = np.concatenate(found)
        return at[at >= self.fresh[self.site[at] >> 8]] if fresh else at

    def thread(self, at: Array) -> Array:
        """The thread that each stamp or socket record was taken in, or is about; 0 in an interrupt."""
        threads = np.multiply(
            self.records["b"][at], ~self.sites.drop.take(self.site.take(at)), dtype=np.int64
        )
        others = self.type.take(at) != Type.STAMP.value
        threads[others] = self.records["id"][at[others]]
        return threads

    def take(self, at: Array) -> Array:
        return take(self.records, at)

    def by_node(self, at: Array) -> Iterator[tuple[int, slice]]:
        """Cut positions that are in the order of their nodes into a slice for each."""
        edges = at.searchsorted(self.bounds.astype(at.dtype)).tolist()
        return ((node, slice(edges[node], edges[node + 1])) for node in range(len(self.nodes)))


def read_batch(
    sites: Sites, blocks: Sequence[Sequence[Block]], left: Sequence[Leftover]
) -> tuple[Batch, Picked]:
    """`blocks` and `left` have an entry for each node."""
    batch, picker = Batch(sites, blocks, left), _Picker()
    for node, (old, new) in enumerate(zip(left, blocks, strict=True)):
        batch.fill(node, old, new, picker)
    batch.events = _joined(picker.events)
    return batch, Picked(_joined(picker.begins), _joined(picker.stamps), _joined(picker.streaks))
