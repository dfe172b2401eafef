# SPDX-License-Identifier: MIT
"""A batch's legs as columns, with each leg's stamps side by side in TSC order."""

from functools import cached_property

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, find, firsts, mix, ranges, repeated, scatter, sort_by
from timecapsule.analysis.formats.points import Trait
from timecapsule.analysis.formats.records import LOW_HALF, TCP, Flag, Type, high_half
from timecapsule.analysis.journeys.batch import Batch, Picked, Stamps, Streaks
from timecapsule.analysis.journeys.sites import Door


class Legs:
    """Legs are numbered across nodes. Leg `n` has the stamps `start[n] : start[n] + count[n]`."""

    def __init__(self, batch: Batch, picked: Picked) -> None:
        self.batch, self.sites = batch, batch.sites
        begins = picked.begins
        self.begin_at, self.size = begins.at, len(begins.at)
        self.id, self.key, self.began, self.flags = begins.id, begins.key, begins.ticks, begins.flags
        self.flow = begins.flow.astype(np.int64)
        self.tcp = (begins.protocol == TCP) & ~self.has(Flag.RESET)
        """Whether it holds a range of a stream. A SYN has a sequence number of its own, and a reset none."""
        self.of_node = dict(batch.by_node(self.begin_at))
        self.node = np.empty(self.size, np.int64)
        self.duplicate = np.zeros(self.size, bool)
        """Legs that share an id, as forged capsules can make them. Their records cannot be told apart."""
        for node, part in self.of_node.items():
            self.node[part] = node
            if len(shared := repeated(np.sort(self.id[part]))):
                self.duplicate[part] = np.isin(self.id[part], shared)
        self._indexes: dict[int, tuple[pd.Index, Array]] = {}
        self._gather_stamps(picked.stamps, picked.streaks)
        self._sort_by_time()
        if any(node.nic_clocks for node in batch.nodes):
            self._check_nic_stamps()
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

    def _legs_of(self, streaks: Streaks) -> Array:
        """Each streak's leg, or -1. Only those that do not follow their own leg's begin are looked up."""
        leg, own = streaks.begin, np.zeros(len(streaks.at), bool)
        if self.size:
            own = (self.id[leg] == streaks.id) & ~self.duplicate[leg]
            for node, part in self.batch.by_node(streaks.at):
                own[part] &= leg[part] >= self.of_node[node].start
        others = np.flatnonzero(~own)
        leg[others] = self.find(streaks.at[others], streaks.id[others])
        return leg

    def _gather_stamps(self, stamps: Stamps, streaks: Streaks) -> None:
        """Put each leg's stamps side by side. Asides, and strays that have no leg, are listed apart."""
        leg, length = self._legs_of(streaks), streaks.length
        first = np.cumsum(length) - length
        is_aside = self.sites.aside.take(stamps.site)

        strays = ranges(first[leg < 0], length[leg < 0])
        self.stray_at = stamps.at[strays[~is_aside[strays]]].astype(np.int64)

        asides = np.flatnonzero(is_aside)
        streak_of_aside = np.searchsorted(first, asides, "right") - 1
        leg_of_aside = leg[streak_of_aside]
        self.aside_at = stamps.at[asides[leg_of_aside >= 0]].astype(np.int64)
        self.aside_leg = leg_of_aside[leg_of_aside >= 0]

        # With one packet in flight at a time, the stamps are in the order of their legs already.
        if len(asides) or len(strays) or (leg[1:] < leg[:-1]).any():
            kept = np.flatnonzero(leg >= 0)
            kept = np.sort(leg[kept] << 32 | kept) & LOW_HALF  # a stable sort by leg, but faster
            order = ranges(first[kept], length[kept])
            order = order[~is_aside[order]]
            stamps = Stamps(*(column[order] for column in stamps))
            np.subtract.at(length, streak_of_aside, 1)
            leg, length = leg[kept], length[kept]

        self.at, self.ticks, self.site = stamps
        self.count = np.zeros(self.size, np.int64)
        np.add.at(self.count, leg, length)
        self.start = np.cumsum(self.count) - self.count

    def _sort_by_time(self) -> None:
        """Sort the stamps of the legs that need it, as after a change of CPU or a copied handover."""
        backwards = np.zeros(len(self.at) + 1, bool)
        np.less(self.ticks[1:], self.ticks[:-1], out=backwards[1:-1])
        backwards[self.start] = False
        jumbled = np.zeros(self.size, bool)
        jumbled[np.searchsorted(self.start, np.flatnonzero(backwards), "right") - 1] = True
        # Legs with the same number of stamps are sorted together, as the rows of a matrix.
        for count in np.unique(self.count[jumbled]):
            first = self.start[jumbled & (self.count == count)][:, None]
            rows = first + np.arange(count)
            order = first + np.argsort(self.ticks[rows], axis=1, kind="stable")
            for column in (self.at, self.ticks, self.site):
                column[rows] = column[order]

    def _check_nic_stamps(self) -> None:
        """A NIC's stamp counts only outside its leg's own. An interrupt before it was another packet's."""
        sites, owner = self.sites, np.repeat(np.arange(self.size), self.count)
        by_nic, handover = sites.having(Trait.BY_NIC)[self.site], sites.handover[self.site]
        earlier = np.cumsum(~handover) - ~handover
        opening = earlier == earlier[self.start[owner]]
        came = by_nic & (sites.entry[self.site] == Door.NIC) & opening
        after_driver = np.roll((sites.exit[self.site] == Door.NIC) & ~by_nic, 1) & (
            np.roll(owner, 1) == owner
        )
        left = by_nic & (sites.exit[self.site] == Door.NIC) & after_driver & ~opening
        keep = np.where(by_nic, came | left, ~(handover & opening & np.isin(owner, owner[came])))
        self.at, self.ticks, self.site = self.at[keep], self.ticks[keep], self.site[keep]
        self.count = np.bincount(owner[keep], minlength=self.size)
        self.start = np.cumsum(self.count) - self.count

    def _ends(self, passed_over: Array) -> tuple[Array, Array, Array]:
        """Which legs have a stamp at any other site, and the positions of their first and last such."""
        packet = np.append(~passed_over.take(self.site), True)
        first, end = self.start.copy(), self.start + self.count
        moving = np.flatnonzero(~packet[first])
        while len(moving):
            first[moving] = position = first[moving] + 1
            moving = moving[~packet[position]]
        stamped = first < end
        last = np.where(stamped, end - 1, -1)
        moving = np.flatnonzero(~packet[last])
        while len(moving):
            last[moving] = position = last[moving] - 1
            moving = moving[~packet[position]]
        return stamped, first, last

    def bounding_ticks(self, with_nics: bool) -> tuple[Array, Array]:
        """The latest that each leg can have entered its node, and the earliest that it can have left."""
        if not any(node.nic_clocks for node in self.batch.nodes):
            return self.first_ticks, self.last_ticks
        by_nic = self.sites.having(Trait.BY_NIC)
        doubt = by_nic * np.repeat([node.nic_error_ticks for node in self.batch.nodes], 256)
        seen, first, last = self._ends(self.sites.handover | (by_nic & (not with_nics)))
        came, left = self.began.copy(), self.began.copy()
        came[seen] = self.ticks[first[seen]] + doubt[self.site[first[seen]]]
        left[seen] = self.ticks[last[seen]] - doubt[self.site[last[seen]]]
        if with_nics:  # a NIC's clock that is poorly known must not make them worse
            software = self.bounding_ticks(with_nics=False)
            return np.minimum(came, software[0]), np.maximum(left, software[1])
        return came, left

    def _find_ends(self) -> None:
        """Each leg's first and last stamp that is no handover."""
        self.stamped, first, last = self._ends(self.sites.handover)
        seen = slice(None) if self.stamped.all() else self.stamped
        self.first_ticks, self.last_ticks = self.began.copy(), self.began.copy()
        self.first_ticks[seen], self.last_ticks[seen] = self.ticks[first[seen]], self.ticks[last[seen]]
        first_site, self.last_site = self.node << 8, self.node << 8
        first_site[seen], self.last_site[seen] = self.site[first[seen]], self.site[last[seen]]
        self.entry, self.exit = self.sites.entry[first_site], self.sites.exit[self.last_site]
        self.dropped = self.sites.drop[self.last_site]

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
            self.has(Flag.LOCAL),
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
