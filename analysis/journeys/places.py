# SPDX-License-Identifier: MIT
"""Places (a point on a node), and the segment and layer between two of them."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from timecapsule.analysis.formats.nodes import Node

LAYERS = ("guest", "backend", "hypervisor", "host", "wire")
ENDS = ("socket.read", "icmp.receive")


class Segment(NamedTuple):
    name: str
    layer: str
    node: str
    """The node that is charged: a guest's host for `hypervisor`, and the receiver for `wire`."""
    start: str
    end: str


def segment_name(start_node: str, start: str, end_node: str, end: str) -> str:
    if start_node == end_node:
        return f"{end_node}: {start} → {end}"
    return f"{start_node} {start} → {end_node} {end}"


class Door(IntEnum):
    """The kind of boundary at which a packet enters or leaves a node."""

    NONE = 0
    FRONTEND = 1
    BACKEND = 2
    NIC = 3


EXITS = {
    "driver.transmit": Door.FRONTEND,
    "nic.transmit": Door.NIC,
    **dict.fromkeys(("tap.enqueue", "vhost.dequeue", "netback.enqueue", "netback.copy"), Door.BACKEND),
}
ENTRIES = {
    "driver.receive": Door.FRONTEND,
    "nic.receive": Door.NIC,
    **dict.fromkeys(("tap.receive", "vif.receive"), Door.BACKEND),
}
HANDOVER_ORDER = (
    *("vhost.kick", "netback.event", "vhost.worker", "netback.poll"),
    *("vhost.signal", "netback.notify", "vcpu.interrupt", "vcpu.run", "guest.interrupt"),
    *("nic.interrupt", "napi.poll"),
)
"""The order in which handovers can follow one another between two packet stamps."""


class Places:
    """Tables indexed by place: the node's index times 256, plus the point's number."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = list(nodes)
        self.sampled = any(node.header.get("sample", 1) > 1 for node in nodes)
        self._points = {
            index << 8 | point["number"]: point for index, node in enumerate(nodes) for point in node.points
        }
        size = len(nodes) << 8
        self.name = [self._points.get(place, {}).get("name", f"point.{place & 255}") for place in range(size)]
        kind = np.array([self._points.get(place, {}).get("kind", "packet") for place in range(size)])
        self.handover, self.aside = kind == "handover", (kind == "aside") | (kind == "event")
        self.exit = np.array([EXITS.get(name, 0) for name in self.name], np.int8)
        self.entry = np.array([ENTRIES.get(name, 0) for name in self.name], np.int8)
        turns = {name: turn for turn, name in enumerate(HANDOVER_ORDER)}
        self.turn = np.array([turns.get(name, len(turns)) for name in self.name], np.int8)
        self.drop, self.end = self.called("drop"), self.called(*ENDS)
        self._segments: dict[tuple[int, int], Segment] = {}

    def called(self, *names: str) -> np.ndarray:
        return np.array([name in names for name in self.name])

    def node(self, place: int) -> Node:
        return self.nodes[place >> 8]

    def segment(self, start: int, end: int) -> Segment:
        if (start, end) not in self._segments:
            self._segments[start, end] = self._describe(start, end)
        return self._segments[start, end]

    def _describe(self, start: int, end: int) -> Segment:
        before, node = self.node(start), self.node(end)
        layer = self._points.get(end, {}).get("layer" if before is node else "across", "node")
        if before is not node and not self._adjacent(start, end):
            layer = "wire"
        elif layer not in LAYERS:
            layer = node.role
        charged = before if layer == "hypervisor" and node.role == "guest" else node
        name = segment_name(before.name, self.name[start], node.name, self.name[end])
        return Segment(name, layer, charged.name, self.name[start], self.name[end])

    def _adjacent(self, start: int, end: int) -> bool:
        """Whether this is a step between a guest and its host, with nothing untraced in between."""
        if self.exit[start] == Door.FRONTEND:
            return self._points.get(end, {}).get("layer") in ("hypervisor", "backend")
        left = self._points.get(start, {}).get("layer") in ("hypervisor", "backend")
        return bool(left or self.exit[start] == Door.BACKEND) and self.node(end).role == "guest"
