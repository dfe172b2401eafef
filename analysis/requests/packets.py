# SPDX-License-Identifier: MIT
"""Journeys as the pairing sees them, and what it makes of them."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from timecapsule.analysis.arrays import Array
from timecapsule.analysis.formats.records import Kind

CLOSE = len(Kind)
"""The kind of a row that is no journey: the client closed its socket."""
NONE = -1
NEVER = np.iinfo(np.int64).max


@dataclass
class Columns:
    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def where(self, rows: Array) -> Self:
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return type(self)(*(getattr(self, each.name).take(rows, axis=0) for each in fields(self)))

    def __add__(self, other: Self) -> Self:
        if not len(self) or not len(other):
            return self if len(self) else other
        pairs = ((getattr(self, each.name), getattr(other, each.name)) for each in fields(self))
        return type(self)(*map(np.concatenate, pairs))


@dataclass
class Packets(Columns):
    journey: Array
    """NONE for one that a later window will join again: it shows the order of things, but cannot be kept."""
    channel: Array
    """The flow of the client's packets, for both directions."""
    asks: Array
    """Whether it goes from the client to the server."""
    tcp: Array
    kind: Array
    seq: Array
    length: Array
    again: Array
    """Its sender marked it as a retransmission."""
    start: Array
    left: Array
    """When it left its socket."""
    end: Array
    """Of its last stamp that is no handover, as are `layers`, `last_site` and `dst`."""
    layers: Array
    """[row, layer]"""
    first_site: Array
    last_site: Array
    src: Array
    dst: Array
    """Machines."""
    local: Array
    """Its sender was traced."""
    read: Array
    """It reached its reader; or its socket, for a handshake."""
    readable: Array
    """It got at least as far as a socket's queue, or into a VM that was not traced."""
    dropped: Array
    leaves: Array
    """It was last seen leaving a node."""
    reach: Array
    """Of two copies, the one with more got further."""
    reason: Array
    """Of a drop, as the kernel numbers them."""
    thread: Array
    cpu: Array
    """Who took its first stamp."""
    kicked: Array
    kicker: Array
    """If it comes out of a VM: when the backend was told, and by which vCPU's thread. Else `start`, 0."""
    more: Array
    """[row, MORE]: the sums of rows that were left out after this one, to keep a long message short."""


BYTES, WRITES, RESENT, HELD_NS = MORE = range(4)


@dataclass
class Chains(Columns):
    """For each request, the rows of Packets that its time passes through, in order. Any may be NONE."""

    first: Array
    """The first SYN, or else the first of the client's data."""
    syn: Array
    first_syn_ack: Array
    syn_ack: Array
    first_ask: Array
    last_ask: Array
    """The first copy of the last byte, which starts at its write."""
    ask: Array
    """The copy of it that got through, or else furthest."""
    first_reply: Array
    last_reply: Array
    reply: Array
    answered: Array
    until: Array
    """When the client stopped waiting for an unanswered one, or NEVER."""
    last_seen: Array
    """Its last sign of life, which stands in where nothing shows when the client stopped."""
    overlapped: Array
    asked: Array
    replied: Array
    """[request, MORE]"""

    @classmethod
    def of(cls, first: Array, **given: Array) -> "Chains":
        count = len(first)
        absent = {each.name: np.full(count, NONE) for each in fields(cls)}
        absent |= {"until": np.full(count, NEVER), "overlapped": np.zeros(count, bool)}
        return cls(**absent | {"first": first} | given)

    def is_provisional(self, packets: Packets) -> Array:
        """Whether the time passes through a journey that is not over."""
        open_ = np.append(packets.journey == NONE, False)
        return open_[self.syn] | open_[self.syn_ack] | open_[self.ask] | open_[self.reply]


def got_through(packets: Packets, reply: Array, first: Array) -> Array:
    """Whether each reply reached the client who sent `first`, as far as the traced nodes can tell."""
    seen_off = ~packets.local[first] & packets.leaves[reply] & ~packets.dropped[reply]
    return (reply != NONE) & (packets.read[reply] | seen_off)
