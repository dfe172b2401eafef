# SPDX-License-Identifier: MIT
"""A batch's legs as columns, with each leg's stamps side by side in TSC order."""

from functools import cached_property

import numpy as np
import pandas as pd

from .arrays import Array, find, firsts, mix, ranges, scatter, sort_by
from .batch import Batch
from .layers import Door
from .records import LOW_HALF, TCP, Flag, Type, high_half


class Legs:
    """Legs are numbered across nodes. Leg `n` has the stamps `start[n] : start[n] + count[n]`."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.places = batch, batch.places
        self.begin_at = batch.of_type(Type.BEGIN)
        begins = batch.take(self.begin_at)
        self.size = len(begins)
        self.node = (batch.place[self.begin_at] >> 8).astype(np.int64)
        self.id, self.key, self.began = begins["id"].copy(), begins["c"].copy(), begins["tsc"].copy()
        self.flags, self.tcp = begins["a"].copy(), begins["point"] == TCP
        self.flow = begins["b"].astype(np.int64)
        self.of_node = dict(batch.by_node(self.begin_at))
        self._ids = {node: scatter(self.id[part]) for node, part in self.of_node.items()}
        self.duplicate = np.concatenate(
            [
                ids.duplicated(keep=False) if not ids.is_unique else np.zeros(len(ids), bool)
                for ids in self._ids.values()
            ]
        )
        """Legs that share an id, as forged capsules can make them. Their records cannot be told apart."""
        for node, part in self.of_node.items():
            if self.duplicate[part].any():
                self._ids[node] = self._ids[node][~self.duplicate[part]]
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
            # A leg's records mostly come together, so look up only the first of each run.
            runs = np.flatnonzero(firsts(ids[part]))
            numbers = np.flatnonzero(~self.duplicate[self.of_node[node]]) + self.of_node[node].start
            found = np.append(numbers, -1)[self._ids[node].get_indexer(scatter(ids[part][runs]))]
            legs[part] = np.repeat(found, np.diff(runs, append=part.stop - part.start))
        return legs

    def _order_stamps(self) -> None:
        at = self.batch.of_type(Type.STAMP)
        leg, aside = self.find(at), self.places.aside.take(self.batch.place.take(at))
        self.stray_at = at[(leg < 0) & ~aside]
        self.aside_at, self.aside_leg = at[aside & (leg >= 0)], leg[aside & (leg >= 0)]
        if aside.any() or len(self.stray_at):
            keep = ~aside & (leg >= 0)
            at, leg = at[keep], leg[keep]
        if (leg[1:] < leg[:-1]).any():
            packed = leg << 32 | at
            packed.sort()
            at, leg = packed & LOW_HALF, packed >> 32
        self.count = np.bincount(leg, minlength=self.size)
        self.start = np.cumsum(self.count) - self.count
        ticks = self.batch.records["tsc"][at]
        backwards = np.flatnonzero(ticks[1:] < ticks[:-1])
        jumbled = np.zeros(self.size, bool)
        jumbled[leg[backwards[leg[backwards] == leg[backwards + 1]]]] = True
        for count in np.unique(self.count[jumbled]):
            first = self.start[jumbled & (self.count == count)][:, None]
            rows = first + np.arange(count)
            order = first + np.argsort(ticks[rows], axis=1, kind="stable")
            at[rows], ticks[rows] = at[order], ticks[order]
        self.at, self.ticks, self.place = at, ticks, self.batch.place.take(at)

    def _packet_stamp(self, position: Array, step: int) -> Array:
        """From these positions, the nearest stamp of each leg that is no handover; -1 if none is."""
        position[self.count == 0] = -1
        moving = np.flatnonzero(position >= 0)
        while len(moving := moving[self.places.handover[self.place[position[moving]]]]):
            position[moving] += step
            offset = position[moving] - self.start[moving]
            outside = (offset < 0) | (offset >= self.count[moving])
            position[moving[outside]] = -1
            moving = moving[~outside]
        return position

    def _find_ends(self) -> None:
        first = self._packet_stamp(self.start.copy(), +1)
        last = self._packet_stamp(self.start + self.count - 1, -1)
        self.stamped = seen = first >= 0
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
        last_fork = np.full(self.size, np.iinfo(np.int64).min)
        np.maximum.at(last_fork, parent, when)
        self.goes_on = self.last_ticks > last_fork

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
        self.low = mix(legs.stream[self.leg], self.key) & (self.TCP_BASE - 2)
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
