# SPDX-License-Identifier: MIT
"""Pairing a window at a time. A request that may not be over waits for the next window, in bounded memory."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from timecapsule.analysis.arrays import Array, firsts, largest
from timecapsule.analysis.formats.flows import Flows
from timecapsule.analysis.formats.records import Kind
from timecapsule.analysis.journeys.batching import MAX_WAITING, PATIENCE_NS
from timecapsule.analysis.requests import datagrams
from timecapsule.analysis.requests.packets import BYTES, NEVER, NONE, WRITES, Chains, Packets
from timecapsule.analysis.requests.turns import Turns

PIPELINED_OVERLAPS, PIPELINED_SHARE = 3, 0.01
"""With so many overlaps, and in this share of its turns, a connection is not paired at all."""
ONE_WAY_BYTES, ONE_WAY_WRITES = 64 << 10, 8
"""More than this with no reply is a stream and no request, unless that port has answered others."""
STREAM_BYTES = 4 << 20
"""The packets of a longer message are judged each by itself."""
UNPAIRED = ("overlapping", "unasked", "shared_hash", "cut")
_AT_EACH_END = 32
_PORTS = 1 << 16


@dataclass
class Paired:
    """The requests that ended in one window."""

    parts: list[tuple[Packets, Chains]] = field(default_factory=list)
    unpaired: Counter[str] = field(default_factory=Counter)
    """Writes that are in no request, by each of UNPAIRED."""
    messages: tuple[Array, Array, Array] | None = None
    """Journeys of TCP's requests: their numbers, their messages' bytes, and whether each completed one."""


class Pairing:
    def __init__(self, flows: Flows) -> None:
        self._flows = flows
        self._waiting: dict[bool, Packets] = {}
        self._done_until = np.full(len(flows), np.iinfo(np.int64).min)
        """By channel. A lost packet's journey is given up long after its request is over."""
        self._pipelined = np.zeros(len(flows), bool)
        self._replies = np.zeros(_PORTS, bool)
        self._datagrams = np.zeros((2, _PORTS), np.int64)
        """By the server's port: whether TCP's has ever answered; the datagrams to it, and the answered."""

    def add(self, packets: Packets, horizon_ns: float) -> Paired:
        paired = Paired()
        for tcp, pair in ((False, self._pair_datagrams), (True, self._pair_turns)):
            own = packets if (packets.tcp == tcp).all() else packets.where(packets.tcp == tcp)
            own = self._waiting.pop(tcp) + own if tcp in self._waiting else own
            if len(own) or not tcp:  # so that there is always a part, if an empty one
                self._waiting[tcp] = pair(own, horizon_ns, paired)
        return paired

    def _pair_datagrams(self, packets: Packets, horizon_ns: float, paired: Paired) -> Packets:
        chains, unasked = datagrams.pair(packets)
        real = packets.journey != NONE
        patient = (chains.reply == NONE) & (packets.read | packets.leaves)[chains.ask]
        patient &= packets.end[chains.ask] > horizon_ns - PATIENCE_NS
        patient[np.flatnonzero(patient)[:-MAX_WAITING]] = False
        waits = patient | chains.is_provisional(packets)
        rows = np.r_[chains.ask[waits], chains.reply[waits]]

        port, has_reply = self._flows.dport[packets.channel[chains.ask]], chains.reply != NONE
        self._datagrams += [
            np.bincount(port[each], minlength=_PORTS) for each in (~waits, ~waits & has_reply)
        ]
        # A server that leaves most datagrams unanswered is not expected to answer them.
        expected = (2 * self._datagrams[1] > self._datagrams[0])[port]
        shared = self._flows.shared[packets.channel[chains.ask]]
        paired.parts.append((packets, chains.where(~waits & (has_reply | expected) & ~shared)))
        paired.unpaired["shared_hash"] += int((~waits & shared).sum())
        answers_some = self._datagrams[0, self._flows.dport[packets.channel[unasked]]] > 0
        paired.unpaired["unasked"] += int((real[unasked] & answers_some).sum())
        return packets.where(np.sort(rows[(rows != NONE) & real[rows]]))

    def _pair_turns(self, packets: Packets, horizon_ns: float, paired: Paired) -> Packets:
        rows = np.flatnonzero(packets.start >= self._done_until[packets.channel])
        # The packets of one write all start at it.
        packets = packets.where(
            rows[np.lexsort((packets.left[rows], packets.start[rows], packets.channel[rows]))]
        )
        if not len(packets):
            return packets
        turns = Turns(packets)
        chains, channel = turns.chains, packets.channel[turns.first]
        connection, port = turns.connection[turns.first], self._flows.dport[channel]

        overlaps, count = np.bincount(connection, turns.overlaps), np.bincount(connection)
        many = (overlaps >= PIPELINED_OVERLAPS) & (overlaps >= PIPELINED_SHARE * count)
        self._pipelined[channel[many[connection]]] = True
        self._replies[port[chains.reply != NONE]] = True
        long = (chains.asked[:, BYTES] > ONE_WAY_BYTES) | (chains.asked[:, WRITES] > ONE_WAY_WRITES)
        one_way = long & ~self._replies[port]
        why_not = {
            "shared_hash": self._flows.shared[channel] & turns.has_data,
            "overlapping": (self._pipelined[channel] | turns.tangled) & turns.is_request,
            "unasked": ~turns.is_request & turns.has_data & (chains.replied[:, BYTES] <= ONE_WAY_BYTES),
        }
        waits, good = self._unfinished(turns, horizon_ns), turns.is_request & ~one_way
        counted = waits.copy()
        for reason, marked in why_not.items():
            writes = np.where(turns.is_request, chains.asked[:, WRITES], chains.replied[:, WRITES])
            paired.unpaired[reason] += int(writes[marked & ~counted].sum())
            good, counted = good & ~marked, counted | marked
        paired.parts.append((packets, chains.where(good & ~waits)))
        paired.messages = _messages(turns, good)

        np.maximum.at(
            self._done_until, packets.channel[~waits[turns.turn]], packets.start[~waits[turns.turn]] + 1
        )
        np.minimum.at(self._done_until, channel[waits], packets.start[turns.first[waits]])
        return turns.shortened(waits, _AT_EACH_END)

    def _unfinished(self, turns: Turns, horizon_ns: float) -> Array:
        """The turns that may yet change, and those behind them in their channels."""
        packets, chains = turns.packets, turns.chains
        if not np.isfinite(horizon_ns):
            return np.zeros(len(chains), bool)
        start = packets.start[turns.first]
        over = np.minimum(np.where(turns.is_last, NEVER, np.roll(start, -1)), turns.closed)
        last_seen = chains.last_seen
        open_ = (over >= horizon_ns) & (last_seen > horizon_ns - PATIENCE_NS) | chains.is_provisional(packets)
        # An answered turn is the likeliest to be over, and the sooner the longer it has been quiet.
        rows = np.flatnonzero(open_ & (last_seen < horizon_ns) & ~chains.is_provisional(packets))
        open_[rows] = False
        open_[rows[largest(last_seen[rows] - chains.answered[rows] * int(PATIENCE_NS), MAX_WAITING)]] = True
        number = np.arange(len(chains))
        channel_start = np.maximum.accumulate(number * firsts(packets.channel[turns.first]))
        behind = np.maximum.accumulate(np.where(open_, number, NONE)) >= channel_start
        return open_ | behind & (np.cumsum(behind[::-1])[::-1] <= 4 * MAX_WAITING)


def _messages(turns: Turns, requests: Array) -> tuple[Array, Array, Array]:
    packets, chains = turns.packets, turns.chains
    size = np.where(packets.asks, chains.asked[turns.turn, BYTES], chains.replied[turns.turn, BYTES])
    completes = np.zeros(len(packets) + 1, bool)
    completes[chains.ask] = completes[chains.reply] = True
    rows = np.flatnonzero(requests[turns.turn] & (packets.kind == Kind.DATA) & (size <= STREAM_BYTES))
    return packets.journey[rows], size[rows], completes[rows]
