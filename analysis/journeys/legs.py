# SPDX-License-Identifier: MIT
"""A batch's legs as columns, with each leg's stamps side by side in TSC order."""

from functools import cached_property

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, find, firsts, mix, ranges, repeated, scatter, sort_by
from timecapsule.analysis.formats.records import LOW_HALF, TCP, Flag, Type, high_half
from timecapsule.analysis.journeys.batch import Batch
from timecapsule.analysis.journeys.places import Door


class Legs:
    """Legs are numbered across nodes. Leg `n` has the stamps `start[n] : start[n] + count[n]`."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.places = batch, batch.places
        picked = batch.picked.pop
        self.begin_at = picked("begin_at")
        self.size = len(self.begin_at)
        self.id, self.key, self.began = picked("begin_id"), picked("begin_c"), picked("begin_tsc")
        self.flags, self.tcp = picked("begin_a"), picked("begin_point") == TCP
        self.flow = picked("begin_b").astype(np.int64)
        self.of_node = dict(batch.by_node(self.begin_at))
        self.node = np.empty(self.size, np.int64)
        self.duplicate = np.zeros(self.size, bool)
        """Legs that share an id, as forged capsules can make them. Their records cannot be told apart."""
        for node, part in self.of_node.items():
            self.node[part] = node
            if len(shared := repeated(np.sort(self.id[part]))):
                self.duplicate[part] = np.isin(self.id[part], shared)
        self._indexes: dict[int, tuple[pd.Index, Array]] = {}
        self._order_stamps()
        self._find_ends()
        self._read_forks()
        self._read_rewrites()

    def has(self, flag: Flag) -> Array:
        return self.flags & flag.value != 0

    def find(self, at: Array, ids: Array | None = None) -> Array:
        """The leg that each of these records belongs to (or that `ids` name on its node), or -1."""
        ids = self.batch.records["id"][at] if ids is None else ids
        legs = np.empty(len(at), np.int64)
        for node, part in self.batch.by_node(at):
            if part.start < part.stop:
                index, numbers = self._index(node)
                legs[part] = numbers[index.get_indexer(scatter(ids[part]))]
        return legs

    def _index(self, node: int) -> tuple[pd.Index, Array]:
        """A node's ids, and their legs' numbers followed by -1."""
        if node not in self._indexes:
            numbers = np.flatnonzero(~self.duplicate[self.of_node[node]]) + self.of_node[node].start
            self._indexes[node] = scatter(self.id[numbers]), np.append(numbers, -1)
        return self._indexes[node]

    def _legs_of_runs(self) -> Array:
        """Only the runs of stamps that do not follow their own leg's begin are looked up."""
        at, ids, leg = map(self.batch.picked.pop, ("run_at", "run_id", "run_begin"))
        own = np.zeros(len(at), bool)
        if self.size:
            own = (self.id[leg] == ids) & ~self.duplicate[leg]
            for node, part in self.batch.by_node(at):
                own[part] &= leg[part] >= self.of_node[node].start
        others = np.flatnonzero(~own)
        leg[others] = self.find(at[others], ids[others])
        return leg

    def _order_stamps(self) -> None:
        at, ticks, place, length = map(
            self.batch.picked.pop, ("stamp_at", "stamp_tsc", "stamp_place", "run_length")
        )
        leg, aside = self._legs_of_runs(), self.places.aside.take(place)
        first = np.cumsum(length) - length
        strays = ranges(first[leg < 0], length[leg < 0])
        self.stray_at = at[strays[~aside[strays]]].astype(np.int64)
        asides = np.flatnonzero(aside)
        run = np.searchsorted(first, asides, "right") - 1
        self.aside_at, self.aside_leg = at[asides[leg[run] >= 0]].astype(np.int64), leg[run[leg[run] >= 0]]
        if len(asides) or len(strays) or (leg[1:] < leg[:-1]).any():
            runs = np.flatnonzero(leg >= 0)
            runs = np.sort(leg[runs] << 32 | runs) & LOW_HALF
            order = ranges(first[runs], length[runs])
            order = order[~aside[order]]
            np.subtract.at(length, run, 1)
            at, ticks, place, leg, length = at[order], ticks[order], place[order], leg[runs], length[runs]
        self.count = np.zeros(self.size, np.int64)
        np.add.at(self.count, leg, length)
        self.start = np.cumsum(self.count) - self.count
        backwards = np.zeros(len(at) + 1, bool)
        np.less(ticks[1:], ticks[:-1], out=backwards[1:-1])
        backwards[self.start] = False
        jumbled = np.zeros(self.size, bool)
        jumbled[np.searchsorted(self.start, np.flatnonzero(backwards), "right") - 1] = True
        for count in np.unique(self.count[jumbled]):
            first = self.start[jumbled & (self.count == count)][:, None]
            rows = first + np.arange(count)
            order = first + np.argsort(ticks[rows], axis=1, kind="stable")
            at[rows], ticks[rows], place[rows] = at[order], ticks[order], place[order]
        self.at, self.ticks, self.place = at, ticks, place

    def _find_ends(self) -> None:
        """Each leg's first and last stamp that is no handover."""
        packet = np.append(~self.places.handover.take(self.place), True)
        first, end = self.start.copy(), self.start + self.count
        moving = np.flatnonzero(~packet[first])
        while len(moving):
            first[moving] = position = first[moving] + 1
            moving = moving[~packet[position]]
        self.stamped = first < end
        seen = slice(None) if self.stamped.all() else self.stamped
        last = np.where(self.stamped, end - 1, -1)
        moving = np.flatnonzero(~packet[last])
        while len(moving):
            last[moving] = position = last[moving] - 1
            moving = moving[~packet[position]]
        self.first_ticks, self.last_ticks = self.began.copy(), self.began.copy()
        self.first_ticks[seen], self.last_ticks[seen] = self.ticks[first[seen]], self.ticks[last[seen]]
        first_place, self.last_place = self.node << 8, self.node << 8
        first_place[seen], self.last_place[seen] = self.place[first[seen]], self.place[last[seen]]
        self.last_stamp = last
        self.entry, self.exit = self.places.entry[first_place], self.places.exit[self.last_place]
        self.dropped = self.places.drop[self.last_place]

    def _read_forks(self) -> None:
        at = self.batch.of_type(Type.FORK)
        forks = self.batch.take(at)
        child, parent = self.find(at), self.find(at, forks["c"])
        known = (child >= 0) & (parent >= 0) & (child != parent)
        child, parent, when = child[known], parent[known], forks["tsc"][known]
        self.parent = np.full(self.size, -1)
        self.parent[child] = parent
        self.shared = np.zeros(self.size, np.int64)
        """How many of its parent's stamps a forked leg shares."""
        owner = np.repeat(np.arange(len(child)), self.count[parent])
        earlier = self.ticks[ranges(self.start[parent], self.count[parent])] <= when[owner]
        self.shared[child] = np.bincount(owner[earlier], minlength=len(child))
        self.goes_on = np.ones(self.size, bool)
        self.goes_on[parent[self.last_ticks[parent] <= when]] = False

    def _read_rewrites(self) -> None:
        at = self.batch.of_type(Type.REWRITE)
        leg, rewrites = self.find(at), self.batch.take(at)
        order = np.flatnonzero(leg >= 0)[np.argsort(rewrites["tsc"][leg >= 0], kind="stable")]
        self.last_flow = self.flow.copy()
        self.last_flow[leg[order]] = rewrites["b"][order]
        forked = np.flatnonzero(self.parent >= 0)
        before = np.r_[self.flow[leg[order]], self.flow[self.parent[forked]]]
        after = np.r_[rewrites["b"][order], self.flow[forked]]

        # A stream is a flow together with all that NAT turns it into.
        codes, flows = pd.factorize(np.r_[self.flow, before, after])
        self._flows, self._streams = flows, np.arange(len(flows))
        one, other = np.unique(codes[self.size :].reshape(2, -1)[:, before != after], axis=1)
        while (self._streams[one] != self._streams[other]).any():
            least = np.minimum(self._streams[one], self._streams[other])
            np.minimum.at(self._streams, np.r_[one, other], np.r_[least, least])
        self.stream = self._streams[codes[: self.size]]
        self.streams = len(flows)

    def stream_of(self, flows: Array) -> Array:
        return np.append(self._streams, -1)[find(self._flows, flows.astype(np.int64))]

    @cached_property
    def rank(self) -> Array:
        """How far along a path each leg must be, going by its doors: from 0 at the sender up to 5."""
        onward = self.exit.copy()
        forked = np.flatnonzero(self.parent >= 0)
        for _ in range(4 if len(forked) else 0):
            np.maximum.at(onward, self.parent[forked], onward[forked])
        in_guest = self.entry == Door.FRONTEND
        conditions = [
            self.has(Flag.SENT),
            self.entry == Door.BACKEND,
            in_guest & (onward != Door.NONE),
            in_guest,
        ]
        return np.select([*conditions, onward == Door.NIC], [0, 1, 4, 5, 2], 3)

    @cached_property
    def parts(self) -> tuple[Array, Array]:
        """Leg and key of each further datagram in a UDP GSO or GRO skb."""
        at = self.batch.of_type(Type.PART)
        leg = self.find(at)
        return leg[leg >= 0], self.batch.records["c"][at[leg >= 0]]


class Contents:
    """What each leg holds, as ranges of numbers that mean the same on every node.

    TCP's bytes are numbered upwards from 2^62, stream by stream, without the wrap at 2^32. A datagram
    is a range of one, below that, at a hash of its stream and key. Item `n` is leg `n`'s own; further
    datagrams of a leg come after those.
    """

    TCP_BASE = 1 << 62

    def __init__(self, legs: Legs, rough_ns: Array, socket_at: Array, socket_ns: Array) -> None:
        part_leg, part_key = legs.parts
        self.leg, self.key = np.r_[np.arange(legs.size), part_leg], np.r_[legs.key, part_key]
        self.low = mix(np.r_[legs.stream, legs.stream[part_leg]], self.key) & (self.TCP_BASE - 2)
        self.high = self.low + 1

        sockets = legs.batch.take(socket_at)
        tcp = np.flatnonzero(legs.tcp)
        stream, key = (
            np.r_[legs.stream[tcp], legs.stream_of(sockets["b"])],
            np.r_[legs.key[tcp], sockets["c"]],
        )
        order = sort_by(stream, np.r_[rough_ns[tcp], socket_ns])
        sequence = key[order] & LOW_HALF
        step = np.diff(sequence, prepend=0).astype(np.int32).astype(np.int64)
        step[firsts(stream[order])] = 0
        position = np.cumsum(step)
        # Move each stream clear of the one before.
        edges = np.flatnonzero(firsts(stream[order]))
        if len(edges):
            least, most = np.minimum.reduceat(position, edges), np.maximum.reduceat(position, edges)
            room = most - least + (1 << 33)
            position += np.repeat(np.cumsum(room) - room - least, np.diff(edges, append=len(order)))
        low = np.empty(len(order), np.int64)
        low[order] = position + self.TCP_BASE
        high = low + high_half(key)
        self.low[tcp], self.high[tcp] = low[: len(tcp)], high[: len(tcp)]
        self.socket_at, self.socket_low, self.socket_high = socket_at, low[len(tcp) :], high[len(tcp) :]

    def within(self, items: Array, numbers: Array) -> Array:
        """Whether any of these items holds each number."""
        low, high = np.sort(self.low[items]), np.sort(self.high[items])
        return np.searchsorted(low, numbers, "right") > np.searchsorted(high, numbers, "right")
