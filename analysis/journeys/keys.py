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
from timecapsule.analysis.journeys.places import Door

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


class KeyJoiner:
    def __init__(self, legs: Legs, contents: Contents, after_capsule: Array, timing: Timing | None) -> None:
        self.legs, self.contents, self.timing = legs, contents, timing
        self.repeats = False
        """Whether any join needed the clocks."""
        self._arrives = (after_capsule < 0) & (legs.parent < 0) & legs.stamped
        self._inner = legs.stamped & (legs.entry == Door.NONE) & ~legs.has(Flag.SENT)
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
            stopped &= ~legs.dropped & ~legs.places.end[legs.last_place]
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
        target, leg = np.r_[out_target, in_target], np.r_[out_leg, in_leg]
        time = np.r_[timing.left_ns[out_leg], timing.came_ns[in_leg] + np.nan_to_num(slack).astype(np.int64)]
        order = np.lexsort((time, target))
        target, leg, time, arrival = target[order], leg[order], time[order], order >= len(out_leg)
        start = firsts(target)
        group, edges = np.cumsum(start) - 1, np.flatnonzero(start)

        # Departures less arrivals so far: how many copies may still be on their way.
        change = np.where(arrival, -1, 1)
        flying = np.cumsum(change)
        flying -= (flying - change)[edges][group]
        seen_on = nodes[leg[arrival]]
        several_nodes = ~firsts(group[arrival]) & firsts(seen_on)
        hopeless = np.zeros(len(edges), bool)
        hopeless[group[arrival][several_nodes | np.isnan(slack[order[arrival] - len(out_leg)])]] = True

        # As many arrived as left, and none too early: they kept their order.
        orderly = (
            (np.add.reduceat(change, edges) == 0) & (np.minimum.reduceat(flying, edges) >= 0) & ~hopeless
        )
        answer[order[~arrival & orderly[group]]] = leg[arrival & orderly[group]]

        # Otherwise an arrival is the departure just before it, if the one before that is out of the race.
        rest = ~orderly[group] & ~hopeless[group]
        came = np.flatnonzero(rest & arrival & ~start & ~np.roll(arrival, 1))
        left = came - 1
        earlier = np.maximum.accumulate(np.where(arrival, -1, np.arange(len(leg))))[np.maximum(left - 1, 0)]
        rival = ~start[left] & (earlier >= edges[group[left]])
        sure = ~rival | (flying[came] == 0)
        sure[~sure] = self._out_of_race(timing, leg[earlier[~sure]], leg[came[~sure]])
        unsure = rest & arrival
        unsure[came[sure]] = False
        doubted = np.bincount(group[unsure], minlength=len(edges)) > 0
        answer[order[rest & ~arrival & ~doubted[group]]] = LOST
        answer[order[left[sure]]] = leg[came[sure]]
        return answer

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
