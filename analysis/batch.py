# SPDX-License-Identifier: MIT
"""The records of all nodes for one stretch of time, in one array, node after node."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from .arrays import Array
from .capture import Block
from .layers import Places
from .records import RECORD, Type, take


@dataclass
class Leftover:
    """What one node hands on to the next batch."""

    records: Array = field(default_factory=lambda: np.empty(0, RECORD))
    cpu: Array = field(default_factory=lambda: np.empty(0, np.uint16))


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
        for index, (old, new) in enumerate(zip(left, blocks, strict=True)):
            part = slice(self.bounds[index], self.bounds[index] + len(old.records))
            self.records[part].view("<i8")[:] = old.records.view("<i8")
            self._describe(part, index, old.cpu)
            for block in new:
                part = slice(part.stop, part.stop + block.count)
                self.nodes[index].read(block, self.records[part])
                self._describe(part, index, block.cpu)

    def _describe(self, part: slice, node: int, cpu: Array | int) -> None:
        kinds = self.records[part].view("<u2")[8::16].copy()
        self.cpu[part] = cpu
        self.type[part] = kinds
        self.place[part] = kinds >> 8 | node << 8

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
        edges = at.searchsorted(self.bounds).tolist()
        return ((node, slice(edges[node], edges[node + 1])) for node in range(len(self.nodes)))
