# SPDX-License-Identifier: MIT
"""From legs to journeys, by the rules in docs/capture-format.md.

All journeys walk forward together, one leg a step. Each follows a target: its last TCP byte, or its
datagram. A visit is one journey's stay in one leg, so a merged skb has many visits and a cloned one
branches. Legs that no journey reaches start journeys of their own, nearest to the sender first.
"""

from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np

from timecapsule.analysis.arrays import NOTHING, Array, Children, find, lasts, mix, ranges, repeated
from timecapsule.analysis.formats.records import CARRIED_TSC, HOP_BITS, SERIAL_BITS, Flag, Type
from timecapsule.analysis.journeys.keys import AMBIGUOUS, KeyJoiner, Timing
from timecapsule.analysis.journeys.legs import Contents, Legs
from timecapsule.analysis.journeys.sites import Door

MAX_LEGS = 48
MAX_BRANCHES = 64
"""Bounds on legs in a row and on visits for each leg, so that a forwarding loop cannot run away."""


class By(IntEnum):
    START = 0
    FORK = 1
    CAPSULE = 2
    KEY = 4
    GAP = 8
    """With KEY: a node that the stream passes has no record of this packet."""
    MERGE = 16


CROSSING = By.CAPSULE | By.KEY
"""The ways that lead to another node."""


@dataclass
class Visits:
    leg: Array
    before: Array
    """The visit that led here, or -1."""
    by: Array
    target: Array
    item: Array
    """The item of `Contents` with which the journey started."""

    def where(self, rows: Array) -> "Visits":
        return Visits(*(getattr(self, each.name)[rows] for each in fields(self)))

    @staticmethod
    def joined(parts: list["Visits"]) -> "Visits":
        parts = [part for part in parts if len(part.leg)] or [Visits(*[NOTHING] * len(fields(Visits)))]
        if len(parts) == 1:
            return parts[0]
        columns = ([getattr(part, each.name) for part in parts] for each in fields(Visits))
        return Visits(*map(np.concatenate, columns))


def link_capsules(legs: Legs) -> Array:
    """For each leg, the leg whose capsule it came with, or -1."""
    tag = legs.id >> SERIAL_BITS
    senders = np.flatnonzero(legs.exit != Door.NONE)
    lifted = legs.has(Flag.CAPSULE) & (legs.parent < 0) & (tag & (1 << HOP_BITS) - 1 > 0) & legs.stamped
    lifters = np.flatnonzero(lifted)
    # Each CPU counts its ids upwards, so sorting them is little work, and less than hashing.
    senders = senders[np.argsort(tag[senders], kind="stable")]
    ordered, wanted = tag[senders], tag[lifters] - 1
    before = np.full(legs.size, -1)
    if len(senders):
        found = np.minimum(ordered.searchsorted(wanted), len(senders) - 1)
        before[lifters] = np.where(ordered[found] == wanted, senders[found], -1)

    shared = repeated(ordered)
    if len(shared):
        # Clones left under one id, so the last carried stamp has to tell which of them this is.
        before[lifters[np.isin(tag[lifters] - 1, shared)]] = -1
        clones = np.sort(senders[np.isin(ordered, shared)])
        owner = np.repeat(clones, legs.count[clones])
        tsc = legs.ticks[ranges(legs.start[clones], legs.count[clones])] + _bases(legs)[legs.node[owner]]
        at = legs.batch.of_type(Type.CARRIED)
        at = at[np.isin((legs.batch.records["id"][at] >> SERIAL_BITS) - 1, shared)]
        lifter = legs.find(at)
        carried = legs.batch.records["tsc"][at] + _bases(legs)[legs.node[lifter]]
        stamp = find(mix(tag[owner], tsc & CARRIED_TSC), mix(tag[lifter] - 1, carried & CARRIED_TSC))
        good = (stamp >= 0) & (lifter >= 0) & lifted[lifter]
        before[lifter[good]] = owner[stamp[good]]
    before[(before >= 0) & (legs.node[before] == legs.node)] = -1
    return before


def _bases(legs: Legs) -> Array:
    return np.array([node.bases[0] for node in legs.batch.nodes])


class Joins:
    """The visits of a batch; `ends` are those at which a journey stops."""

    def __init__(self, legs: Legs, contents: Contents, timing: Timing | None = None) -> None:
        self.legs, self.contents = legs, contents
        after_capsule = link_capsules(legs)
        self._lifters, self._forks = Children(after_capsule, legs.size), Children(legs.parent, legs.size)
        self._items = Children(np.r_[np.full(legs.size, -1), contents.leg[legs.size :]], legs.size)
        self.keys = KeyJoiner(legs, contents, after_capsule, timing)
        self._steps: list[Visits] = []
        self._visited = np.zeros(legs.size, bool)
        self._ends, self._ambiguous, self._size = [NOTHING], [NOTHING], 0

        waiting = ~(legs.has(Flag.COVER) & legs.tcp) & (legs.stamped | (self._forks.count > 0))
        first = (legs.parent < 0) & (after_capsule < 0)
        self._walk(waiting & first & legs.has(Flag.LOCAL), waiting)
        if legs.sites.sampled:
            # Other nodes cannot tell where the sender's skbs end, so they record more than it does.
            waiting &= ~(legs.tcp & np.isin(legs.stream, legs.stream[legs.has(Flag.LOCAL)]))
        for rank in range(1, 6):
            if (waiting & first).any():
                self._walk(self._unclaimed(waiting & first & (legs.rank == rank)), waiting)
        # A lost piece of a larger skb is no journey's last byte, but its drop must still show.
        self._walk(waiting & legs.dropped, waiting)
        self.pieces = ~self._visited
        """Legs in no journey, such as those that hold only its earlier bytes."""
        self.visits = Visits.joined(self._steps)
        self.ends = np.concatenate(self._ends)
        self.ambiguous = np.isin(self.ends, np.concatenate(self._ambiguous))

    def _unclaimed(self, candidates: Array) -> Array:
        """Leave out TCP legs whose last byte is inside a journey that has been walked already."""
        tcp = np.flatnonzero(candidates & self.legs.tcp)
        if len(tcp):
            items = np.concatenate([NOTHING, *(step.item[step.before < 0] for step in self._steps)])
            candidates[tcp] = ~self.contents.within(items, self.contents.high[tcp] - 1)
        return candidates

    def _walk(self, roots: Array, waiting: Array) -> None:
        # A UDP cover is recorded for some of its further datagrams, and not for its first.
        item = np.flatnonzero(
            np.r_[roots & ~self.legs.has(Flag.COVER), roots[self.contents.leg[len(roots) :]]]
        )
        none, by = np.full(len(item), -1), np.full(len(item), By.START, np.int8)
        step = Visits(self.contents.leg[item], none, by, self.contents.high[item] - 1, item)
        for depth in range(MAX_LEGS):
            if not len(step.leg):
                return
            number = self._size + np.arange(len(step.leg))
            self._steps.append(step)
            self._size += len(step.leg)
            waiting[step.leg], self._visited[step.leg] = False, True
            if depth == MAX_LEGS - 1 or self._size > MAX_BRANCHES * len(self.contents.leg):
                self._ends.append(number)
                return
            step = self._advance(step, number)

    def _advance(self, step: Visits, number: Array) -> Visits:
        def onward(rows: Array, leg: Array, by: Array | int) -> Visits:
            return Visits(
                leg, number[rows], np.full(len(rows), by, np.int8), step.target[rows], step.item[rows]
            )

        rows, child = self._forks.of(step.leg)
        forked = self._narrow(onward(rows, child, By.FORK), step.leg[rows])
        going = np.ones(len(number), bool)
        going[forked.before - number[0]] = self.legs.goes_on[step.leg[forked.before - number[0]]]

        rows = np.flatnonzero(going)
        which, lifter = self._lifters.of(step.leg[rows])
        carried = onward(rows[which], lifter, By.CAPSULE)
        going[rows[which]] = False

        rows = np.flatnonzero(going & (self.legs.exit[step.leg] != Door.NONE))
        answer, missed = self.keys.follow(step.leg[rows], step.target[rows])
        found = answer >= 0
        keyed = onward(rows[found], answer[found], By.KEY + By.GAP * missed[found])
        going[rows[found]] = False
        self._ambiguous.append(number[rows[answer == AMBIGUOUS]])

        rows = np.flatnonzero(going)
        answer = self.keys.follow_inside(step.leg[rows], step.target[rows])
        merged = onward(rows[answer >= 0], answer[answer >= 0], By.MERGE)
        going[rows[answer >= 0]] = False
        self._ambiguous.append(number[rows[answer == AMBIGUOUS]])
        self._ends.append(number[going])
        return Visits.joined([forked, carried, keyed, merged])

    def _narrow(self, forks: Visits, parent: Array) -> Visits:
        """Keep the forks that hold the target. A lone datagram is in all its forks, whatever their keys."""
        contents = self.contents
        holds = (contents.low[forks.leg] <= forks.target) & (forks.target < contents.high[forks.leg])
        rows, item = self._items.of(forks.leg)
        holds[rows[contents.low[item] == forks.target[rows]]] = True
        lone = ~holds & ~self.legs.tcp[parent] & (self._items.count[parent] == 0)
        forks.target[lone] = contents.low[forks.leg[lone]]
        return forks.where(holds | lone)

    def crossings(self, wanted: Array) -> tuple[Array, Array]:
        """The pairs of legs between which a packet went from one node to a wanted leg."""
        rows = np.flatnonzero(self.visits.by & CROSSING != 0)
        sender, receiver = self.visits.leg[self.visits.before[rows]], self.visits.leg[rows]
        distinct = np.flatnonzero((lasts(sender) | lasts(receiver)) & wanted[receiver])
        return sender[distinct], receiver[distinct]

    def paths(self) -> Array:
        """[step, journey]: each journey's visits in order, after as many -1 as it is shorter than others."""
        steps, before = [self.ends], np.append(self.visits.before, -1)
        while ((earlier := before[steps[-1]]) >= 0).any():
            steps.append(earlier)
        return np.stack(steps[::-1])
