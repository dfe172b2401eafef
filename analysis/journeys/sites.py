# SPDX-License-Identifier: MIT
"""Sites (a point on a node), and the segment and layer between two of them."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from timecapsule.analysis.formats.header import PointRow
from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.formats.points import TABLE, Trait, has

UNTRACED = "untraced"
"""The layer of a stretch that holds a guest's host, of which there is no record."""
LAYERS = ("guest", "backend", "hypervisor", "host", "wire", UNTRACED)
ANY_TURN = np.iinfo(np.int8).max
"""The turn of a handover that can follow any other."""


class Segment(NamedTuple):
    layer: str
    node: str
    """The node that is charged: a guest's host for `hypervisor`, and else the one on which it ends."""
    start_node: str
    start: str
    """The point."""
    end_node: str
    end: str

    @property
    def name(self) -> str:
        if self.start_node == self.end_node:
            return f"{self.end_node}: {self.points}"
        return f"{self.start_node} {self.start} → {self.end_node} {self.end}"

    @property
    def points(self) -> str:
        return f"{self.start} → {self.end}"

    @property
    def counts_a_run(self) -> bool:
        """Whether the count at its end is of a whole run of polling, which may have begun long before.

        After the handover that began the run, the count is of the packets that were ahead.
        """
        return has(self.end, Trait.POLLED) and not has(self.start, Trait.POLL_START)


class Door(IntEnum):
    """The kind of boundary at which a packet enters or leaves a node."""

    NONE = 0
    FRONTEND = 1
    BACKEND = 2
    NIC = 3


def _door(point: str, way: Trait) -> Door:
    doors = {Trait.FRONTEND: Door.FRONTEND, Trait.BACKEND: Door.BACKEND, Trait.NIC: Door.NIC}
    return next((door for trait, door in doors.items() if has(point, way | trait)), Door.NONE)


def homes(nodes: Sequence[Node]) -> np.ndarray:
    """For each node, the place in LAYERS of its own stack's segments."""
    return np.array([LAYERS.index(node.role) for node in nodes])


class Sites:
    """Tables indexed by site: the node's index times 256, plus the point's number."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = list(nodes)
        self.always_on = any(node.slow_ns for node in nodes)
        self.sampled = self.always_on or any(node.header.get("sample", 1) > 1 for node in nodes)
        self._rows: list[PointRow] = [
            {"number": site & 255, "name": f"point.{site & 255}", "kind": "packet", "layer": "node"}
            for site in range(len(nodes) << 8)
        ]
        for index, node in enumerate(nodes):
            for row in node.points:
                self._rows[index << 8 | row["number"]] = row
        self.name = [row["name"] for row in self._rows]
        kind = np.array([row["kind"] for row in self._rows])
        self.handover, self.aside = kind == "handover", (kind == "aside") | (kind == "event")
        self.exit = np.array([_door(name, Trait.EXIT) for name in self.name], np.int8)
        self.entry = np.array([_door(name, Trait.ENTRY) for name in self.name], np.int8)
        turns = {name: row.turn for name, row in TABLE.items() if row.turn is not None}
        self.turn = np.array([turns.get(name, ANY_TURN) for name in self.name], np.int8)
        self._having: dict[Trait, np.ndarray] = {}
        self.drop, self.end = self.having(Trait.DROPPED), self.having(Trait.DELIVERED)
        self._segments: dict[tuple[int, int], Segment] = {}

    def having(self, trait: Trait) -> np.ndarray:
        if trait not in self._having:
            self._having[trait] = np.array([has(name, trait) for name in self.name])
        return self._having[trait]

    def node(self, site: int) -> Node:
        return self.nodes[site >> 8]

    def error_ns(self, site: int) -> float:
        """Of a stamp against its own node's TSC."""
        node = self.node(site)
        return node.nic_error_ticks * 1e9 / node.tsc_hz if self.having(Trait.BY_NIC)[site] else 0.0

    def segment(self, start: int, end: int) -> Segment:
        if (start, end) not in self._segments:
            self._segments[start, end] = self._describe(start, end)
        return self._segments[start, end]

    def _describe(self, start: int, end: int) -> Segment:
        before, node = self.node(start), self.node(end)
        layer = self._rows[end]["layer"] if before is node else self._rows[end].get("across", "node")
        if before is not node and not self._adjacent(start, end):
            passes_a_host = self.exit[start] == Door.FRONTEND or has(self.name[end], Trait.WAKES_GUEST)
            layer = UNTRACED if passes_a_host else "wire"
        elif layer not in LAYERS:
            layer = node.role
        charged = before if layer == "hypervisor" and node.role == "guest" else node
        return Segment(layer, charged.name, before.name, self.name[start], node.name, self.name[end])

    def _adjacent(self, start: int, end: int) -> bool:
        """Whether this is a step between a guest and its host, with nothing untraced in between."""
        if self.exit[start] == Door.FRONTEND:
            return self._rows[end]["layer"] in ("hypervisor", "backend")
        left = self._rows[start]["layer"] in ("hypervisor", "backend")
        return bool(left or self.exit[start] == Door.BACKEND) and self.node(end).role == "guest"
