# SPDX-License-Identifier: MIT
"""The table of flows, from the names that the nodes recorded."""

import ipaddress
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import FEW, Array, find, firsts, labels, mix
from timecapsule.analysis.formats.flownames import NAMED, FlowNames, distinct
from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.formats.records import LOW_HALF, PROTOCOLS

UNKNOWN = "unknown"
_PROTOCOLS = [PROTOCOLS.get(number, str(number)) for number in range(256)]


def _addresses(version: Array, words: Array) -> tuple[Array, list[str]]:
    """The codes of each source and then each destination, and their texts in order, with "" first."""
    four = np.tile(version == 4, 2)
    low = np.r_[words[:, 1], words[:, 3]]
    low, high = np.where(four, low & LOW_HALF, low), np.r_[words[:, 2], words[:, 4]] * ~four
    codes, known = pd.factorize(mix(four, low, high))
    example = np.empty(len(known), np.int64)
    example[codes] = np.arange(len(codes))
    texts = [
        str(ipaddress.ip_address(np.array([low[at], high[at]], "<i8").tobytes()[: 4 if four[at] else 16]))
        for at in example.tolist()
    ]
    rank, ordered = pd.factorize(np.array(texts, object), sort=True)
    return (rank + 1).astype(np.int32)[codes], ["", *ordered]


class Flows:
    """Arrays by flow. Flows are numbered in the order of their protocols, addresses and ports."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        """Takes the captures' names over, so that they are in memory only once."""
        named, hashes = np.empty(0, NAMED), np.empty(0, np.uint32)
        for capture in (capture for node in nodes for capture in node.captures):
            named, hashes = distinct([named, capture.flows.named]), np.union1d(hashes, capture.flows.hashes)
            capture.flows = FlowNames()
        self._hashes, self.protocols = hashes, sorted({*_PROTOCOLS, UNKNOWN})
        head, row = named["words"][:, 0].copy(), hashes.searchsorted(named["hash"])
        ends, self.addresses = _addresses(head & 0xFF, named["words"])
        del named
        protocol = np.array([self.protocols.index(name) for name in _PROTOCOLS], np.int16)[head >> 8 & 0xFF]
        src, dst = np.split(ends, 2)
        sport, dport = ((head >> shift & 0xFFFF).astype(np.int32) for shift in (16, 32))
        back = find(mix(protocol, src, sport, dst, dport), mix(protocol, dst, dport, src, sport))

        def by_hash(values: Array, absent: int = 0) -> Array:
            column = np.full(len(hashes), absent, values.dtype)
            column[row] = values
            return column

        columns = [by_hash(protocol, self.protocols.index(UNKNOWN)), *map(by_hash, (src, sport, dst, dport))]
        order = np.lexsort(columns[::-1])
        self.protocol, self.src, self.sport, self.dst, self.dport = (column[order] for column in columns)
        self.hash = hashes[order]
        self._number = np.full(len(order) + 1, -1, np.int32)
        """By position in `_hashes`, and then -1."""
        self._number[order] = np.arange(len(order))
        self.reverse = self._number[by_hash(np.append(row, -1)[back], -1)[order]]
        self.shared = np.zeros(len(order), bool)
        """Whether its hash, or that of its reverse, stands for several flows."""
        twice = (np.bincount(row, minlength=len(order)) > 1)[row]
        self.shared[self._number[row[twice | (back >= 0) & twice[back]]]] = True

    def __len__(self) -> int:
        return len(self.hash)

    def find(self, hashes: Array) -> Array:
        """Each hash's flow, or -1."""
        if not len(self):
            return np.full(len(hashes), -1)
        if len(self) <= FEW:
            return find(self.hash, hashes.astype(np.uint32))
        hashes, run = hashes.astype(np.uint32), firsts(hashes)
        at = np.minimum(self._hashes.searchsorted(hashes[run]), len(self) - 1)
        flows = self._number[np.where(self._hashes[at] == hashes[run], at, -1)]
        return flows.astype(np.int64)[np.cumsum(run) - 1]

    def are(self, protocol: str) -> Array:
        return self.protocol == self.protocols.index(protocol)

    def row(self, flow: int) -> tuple[str, str, int, str, int]:
        """The protocol, the source with its port, and the destination with its port."""
        src, dst = self.addresses[self.src[flow]], self.addresses[self.dst[flow]]
        return self.protocols[self.protocol[flow]], src, int(self.sport[flow]), dst, int(self.dport[flow])

    def label(self, flow: int) -> str:
        if flow < 0:
            return UNKNOWN
        protocol, src, sport, dst, dport = self.row(flow)
        if protocol == UNKNOWN:
            return f"flow {self.hash[flow]:08x}"
        if protocol == "icmp":
            return f"icmp {src} → {dst} id {sport}"
        left, right = ("[", "]") if ":" in src else ("", "")
        return f"{protocol} {left}{src}{right}:{sport} → {left}{dst}{right}:{dport}"

    def labels(self, flows: Array) -> pd.Categorical:
        codes, used = pd.factorize(flows)
        return labels(codes, [self.label(flow) for flow in used.tolist()])

    @cached_property
    def frame(self) -> pd.DataFrame:
        addresses = np.array(self.addresses, object)
        columns = {
            "protocol": np.array(self.protocols, object)[self.protocol],
            "src": addresses[self.src],
            "sport": self.sport,
            "dst": addresses[self.dst],
            "dport": self.dport,
            "label": [self.label(flow) for flow in range(len(self))],
            "hash": self.hash,
            "reverse": self.reverse,
        }
        numbers = dict.fromkeys(("sport", "dport", "hash", "reverse"), "int64")
        return pd.DataFrame(columns).astype(numbers).rename_axis("flow")
