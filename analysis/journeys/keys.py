# SPDX-License-Identifier: MIT
"""Joins by key: which arrival on another node is this departure?

A byte or datagram that left once and arrived once needs no clock. One that was seen more often (a
retransmission, or datagrams that are all alike) is settled only once the clocks are known, and only
where one answer fits. Everything else is ambiguous: counted, and left unjoined.
"""

from dataclasses import dataclass

import numpy as np

from timecapsule.analysis.arrays import Array, find, firsts, holding, mix
from timecapsule.analysis.formats.records import Flag
from timecapsule.analysis.journeys.legs import Contents, Legs
from timecapsule.analysis.journeys.sites import Door

LOST, AMBIGUOUS, ABSENT = -1, -2, -3
NEXT_RANKS = {Door.FRONTEND: (1, 2, 3, 4, 5), Door.NIC: (2, 3, 4, 5), Door.BACKEND: (4, 5)}
OVERDUE = 3
"""A packet is taken for lost when it would have needed this many times its hop's 99th percentile."""


@dataclass(frozen=True)
class Timing:
    """What a first round of joins, without clocks, has shown."""

    left_ns: Array
    came_ns: Array
    """When each leg left and came."""
    slack_ns: Array
    """[from node, to node]: by how much a true delay can look negative; NaN if the clocks are unrelated."""
    sender: Array
    receiver: Array
    """The pairs of legs that were joined."""


class Sightings:
    """The departures and arrivals of targets that were seen several times, by target and then by time."""

    def __init__(self, target: Array, time: Array, leg: Array, departures: int) -> None:
        """In the arguments the `departures` come first, and the arrivals after them."""
        self.given = np.lexsort((time, target))
        """Each sighting's position in the arguments."""
        self.leg, self.is_arrival = leg[self.given], self.given >= departures
        self.opens = firsts(target[self.given])
        self.group, self.first = np.cumsum(self.opens) - 1, np.flatnonzero(self.opens)
        """A group is the sightings of one target. `first` has the first sighting of each group."""
        change = np.where(self.is_arrival, -1, 1)
        total = np.cumsum(change)
        self.flying = total - (total - change)[self.first][self.group]
        """Departures less arrivals so far: how many copies may still be on their way."""

    def spread(self, marked: Array) -> Array:
        """For each sighting, whether any of its group is marked."""
        return (np.bincount(self.group[marked], minlength=len(self.first)) > 0)[self.group]

    def kept_order(self) -> Array:
        """Whether as many copies of each sighting's target arrived as left, and none before it left."""
        closes = np.roll(self.opens, -1)
        return ~self.spread((self.flying < 0) | closes & (self.flying > 0))

    def departure_before(self, rows: Array) -> Array:
        """The last departure in the same group before each of these sightings, or -1."""
        latest = np.maximum.accumulate(np.where(self.is_arrival, -1, np.arange(len(self.leg))))
        found = np.r_[-1, latest][rows]
        return np.where(found >= self.first[self.group[rows]], found, -1)


class KeyJoiner:
    def __init__(self, legs: Legs, contents: Contents, after_capsule: Array, timing: Timing | None) -> None:
        self.legs, self.contents, self.timing = legs, contents, timing
        self.repeats = False
        """Whether any join needed the clocks."""
        self._arrives = (after_capsule < 0) & (legs.parent < 0) & legs.stamped
        self._inner = legs.stamped & (legs.entry == Door.NONE) & ~legs.has(Flag.LOCAL)
        """Legs that begin inside a node, as when GRO merges again after a tunnel."""
        self._leaves = legs.exit != Door.NONE
        self._leaves[after_capsule[after_capsule >= 0]] = False

    def follow(self, leg: Array, target: Array) -> tuple[Array, Array]:
        """The next leg that holds each target, or why there is none; and whether a node was missed."""
        legs = self.legs
        answer, missed = np.full(len(leg), ABSENT), np.zeros(len(leg), bool)
        if not len(leg):
            return answer, missed
        doors = legs.node[leg] * len(Door) + legs.exit[leg]
        for code in np.unique(doors):
            node, door = divmod(int(code), len(Door))
            asking = np.flatnonzero(doors == code)
            leaving = self._leaves & (legs.node == node) & (legs.exit == door)
            for rank in NEXT_RANKS[Door(door)]:
                stage = (legs.rank == rank) & (legs.node != node) & (legs.parent < 0)
                if not len(asking) or not stage.any():
                    continue
                for inner in (~self._inner, self._inner):
                    arriving = stage & self._arrives & inner
                    if len(asking) and arriving.any():
                        answer[asking] = self._match(leg[asking], target[asking], leaving, arriving)
                        asking = asking[answer[asking] == ABSENT]
                missed[asking] |= np.isin(legs.stream[leg[asking]], legs.stream[stage])
        return answer, missed

    def follow_inside(self, leg: Array, target: Array) -> Array:
        """For legs that stop short inside a node: the later leg there that took each target over."""
        legs, answer = self.legs, np.full(len(leg), ABSENT)
        for node in np.unique(legs.node[self._inner]) if len(leg) else ():
            stopped = (legs.node == node) & (legs.exit == Door.NONE) & (legs.entry != Door.NONE)
            stopped &= ~legs.dropped & ~legs.sites.end[legs.last_site]
            asking = np.flatnonzero(stopped[leg])
            found = self._match(leg[asking], target[asking], stopped, self._inner & (legs.node == node))
            early = (found >= 0) & (legs.first_ticks[np.maximum(found, 0)] < legs.last_ticks[leg[asking]])
            answer[asking] = np.where(early, ABSENT, found)
        return answer

    def _holders(self, targets: Array, among: Array) -> tuple[Array, Array]:
        items = np.flatnonzero(among[self.contents.leg])
        items = items[np.argsort(self.contents.low[items])]
        target, item = holding(self.contents.low[items], self.contents.high[items], targets)
        return target, self.contents.leg[items[item]]

    def _match(self, leg: Array, target: Array, leaving: Array, arriving: Array) -> Array:
        targets, which = np.unique(target, return_inverse=True)
        (out_target, out_leg), (in_target, in_leg) = (self._holders(targets, x) for x in (leaving, arriving))
        departures = np.bincount(out_target, minlength=len(targets))
        arrivals = np.bincount(in_target, minlength=len(targets))
        answers = np.full(len(targets), ABSENT)
        answers[in_target] = in_leg
        repeated = (arrivals > 0) & (arrivals + departures > 2)
        answers[repeated] = AMBIGUOUS
        answer = answers[which]
        self.repeats |= bool(repeated.any())
        if self.timing is not None and repeated.any():
            out, into = repeated[out_target], repeated[in_target]
            settled = self._settle(self.timing, out_target[out], out_leg[out], in_target[into], in_leg[into])
            asked = repeated[which]
            row = find(mix(out_target[out], out_leg[out]), mix(which[asked], leg[asked]))
            answer[asked] = np.append(settled, AMBIGUOUS)[row]
        return answer

    def _settle(
        self, timing: Timing, out_target: Array, out_leg: Array, in_target: Array, in_leg: Array
    ) -> Array:
        """An answer for each departure of a target that was seen several times."""
        nodes, answer = self.legs.node, np.full(len(out_leg), AMBIGUOUS)
        if not len(out_leg):
            return answer
        slack = timing.slack_ns[nodes[out_leg[0]], nodes[in_leg]]
        came_ns = timing.came_ns[in_leg] + np.nan_to_num(slack).astype(np.int64)
        seen = Sightings(
            np.r_[out_target, in_target],
            np.r_[timing.left_ns[out_leg], came_ns],
            np.r_[out_leg, in_leg],
            len(out_leg),
        )

        # Time settles nothing for a target that reached several nodes, or one whose clock is unrelated.
        arrivals = np.flatnonzero(seen.is_arrival)
        another_node = ~firsts(seen.group[arrivals]) & firsts(nodes[seen.leg[arrivals]])
        unrelated = np.isnan(slack[seen.given[arrivals] - len(out_leg)])
        hopeless = seen.spread(arrivals[another_node | unrelated])

        orderly = seen.kept_order() & ~hopeless
        answer[seen.given[orderly & ~seen.is_arrival]] = seen.leg[orderly & seen.is_arrival]

        # Of the rest, a departure was lost if every arrival of its target surely belongs to another.
        rest = ~orderly & ~hopeless
        came = self._sure_arrivals(timing, seen, rest)
        unsure = rest & seen.is_arrival
        unsure[came] = False
        answer[seen.given[rest & ~seen.is_arrival & ~seen.spread(unsure)]] = LOST
        answer[seen.given[came - 1]] = seen.leg[came]
        return answer

    def _sure_arrivals(self, timing: Timing, seen: Sightings, among: Array) -> Array:
        """The arrivals that belong to the departure just before them, as no earlier one is in the race."""
        came = np.flatnonzero(among & seen.is_arrival & ~seen.opens & ~np.roll(seen.is_arrival, 1))
        rival = seen.departure_before(came - 1)
        sure = (rival < 0) | (seen.flying[came] == 0)
        sure[~sure] = self._out_of_race(timing, seen.leg[rival[~sure]], seen.leg[came[~sure]])
        return came[sure]

    def _out_of_race(self, timing: Timing, left: Array, came: Array) -> Array:
        """Whether the departure `left` was overtaken by its own stream, or is too old, to be `came`."""
        legs, verdict = self.legs, np.zeros(len(left), bool)
        for node in np.unique(legs.node[came]):
            hop = (legs.node[timing.sender] == legs.node[left[0]]) & (legs.node[timing.receiver] == node)
            if not hop.any():
                continue
            asked = np.flatnonzero(legs.node[came] == node)
            stream = legs.stream[timing.sender[hop]]
            sent, arrived = timing.left_ns[timing.sender[hop]], timing.came_ns[timing.receiver[hop]]
            departure, arrival = timing.left_ns[left[asked]], timing.came_ns[came[asked]]
            order = np.lexsort((sent, stream))
            # Complex numbers sort by their real part first, which makes this a search on two keys.
            wanted = legs.stream[left[asked]]
            after = np.searchsorted((stream + 1j * sent)[order], wanted + 1j * departure, side="right")
            successor = order[np.minimum(after, len(order) - 1)]
            overtaken = (after < len(order)) & (stream[successor] == wanted) & (arrived[successor] < arrival)
            slack = timing.slack_ns[legs.node[left[0]], node]
            verdict[asked] = overtaken | (
                arrival - departure > OVERDUE * (np.quantile(arrived - sent, 0.99) + slack)
            )
        return verdict
