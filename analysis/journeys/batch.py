# SPDX-License-Identifier: MIT
"""The records of all nodes for one stretch of time, in one array, node after node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from timecapsule.analysis.arrays import Array, firsts
from timecapsule.analysis.formats.capture import Block
from timecapsule.analysis.formats.records import RECORD, Type, take
from timecapsule.analysis.journeys.places import Places

CACHED_RECORDS = 16_384
"""So many records stay in a CPU's own cache while their columns are picked out."""


@dataclass
class Leftover:
    """What one node hands on to the next batch."""

    records: Array = field(default_factory=lambda: np.empty(0, RECORD))
    cpu: Array = field(default_factory=lambda: np.empty(0, np.uint16))


class Picked:
    """Columns picked out of records just read: fetching them later would miss the cache."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Array]] = defaultdict(list)
        self._begins = 0

    def add(self, records: Array, types: Array, places: Array, first: int) -> None:
        begins, stamps, events = (
            np.flatnonzero(types == kind.value) for kind in (Type.BEGIN, Type.STAMP, Type.EVENT)
        )
        ids, begun = records["id"][stamps], take(records, begins)
        runs = np.flatnonzero(firsts(ids))
        columns = {f"begin_{name}": begun[name] for name in ("tsc", "id", "point", "a", "b", "c")} | {
            "begin_at": begins + first,
            "event_at": (events + first).astype(np.int32),
            "event_tsc": records["tsc"][events],
            "stamp_at": (stamps + first).astype(np.int32),
            "stamp_tsc": records["tsc"][stamps],
            "stamp_place": places[stamps],
            # A run is stamps in a row with the same id.
            "run_at": stamps[runs] + first,
            "run_id": ids[runs],
            "run_length": np.diff(runs, append=len(ids)),
            # The number of the last begin before each run, which is mostly its own.
            "run_begin": np.searchsorted(begins, stamps[runs]) + (self._begins - 1),
        }
        self._begins += len(begins)
        for name, column in columns.items():
            self._parts[name].append(np.ascontiguousarray(column))

    def pop(self, name: str) -> Array:
        """A whole column. It is handed over once, so that its memory goes when its user is done."""
        return np.concatenate(self._parts.pop(name))


class Batch:
    def __init__(self, places: Places, blocks: Sequence[Sequence[Block]], left: Sequence[Leftover]) -> None:
        self.places, self.nodes = places, places.nodes
        sizes = [len(old.records) + sum(b.count for b in new) for old, new in zip(left, blocks, strict=True)]
        self.bounds: Array = np.r_[0, np.cumsum(sizes)]
        self.fresh = self.bounds[:-1] + [len(old.records) for old in left]
        """Where each node's records begin that no earlier batch had."""
        self.records = np.empty(self.bounds[-1], RECORD)
        self.cpu = np.empty(self.bounds[-1], np.uint16)
        self.place = np.empty(self.bounds[-1], np.int16)
        self.type = np.empty(self.bounds[-1], np.uint8)
        self.id_bits = np.empty(self.bounds[-1], np.uint16)
        """Bits 16 to 31 of each id, which tell most journeys apart."""
        self.picked = Picked()
        for index, (old, new) in enumerate(zip(left, blocks, strict=True)):
            part = slice(self.bounds[index], self.fresh[index])
            self.records[part].view("<i8")[:] = old.records.view("<i8")
            self.cpu[part], described = old.cpu, part.start
            for block in new:
                part = slice(part.stop, part.stop + block.count)
                self.nodes[index].read(block, self.records[part])
                self.cpu[part] = block.cpu
                if part.stop - described >= CACHED_RECORDS:
                    self._describe(slice(described, part.stop), index)
                    described = part.stop
            self._describe(slice(described, part.stop), index)

    def _describe(self, part: slice, node: int) -> None:
        halves = self.records[part].view("<u2")
        kinds = halves[8::16].copy()
        self.id_bits[part] = halves[5::16]
        self.type[part] = kinds
        self.place[part] = kinds >> 8 | node << 8
        self.picked.add(self.records[part], self.type[part], self.place[part], part.start)

    def of_type(self, kind: Type, node: int | None = None) -> Array:
        """Positions of the records of one type, on one node or on all."""
        if node is None:
            return np.flatnonzero(self.type == kind.value)
        start, stop = self.bounds[node : node + 2]
        return np.flatnonzero(self.type[start:stop] == kind.value) + start

    def take(self, at: Array) -> Array:
        return take(self.records, at)

    def by_node(self, at: Array) -> Iterator[tuple[int, slice]]:
        """Cut positions that are in the order of their nodes into a slice for each."""
        edges = at.searchsorted(self.bounds.astype(at.dtype)).tolist()
        return ((node, slice(edges[node], edges[node + 1])) for node in range(len(self.nodes)))
