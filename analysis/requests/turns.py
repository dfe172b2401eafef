# SPDX-License-Identifier: MIT
"""Pairs TCP's bytes, without looking at them, by whose turn it is.

The client writes, the server answers, and the client writes again only when it has read the answer. All from
one such first write to the next is a turn: one request. The first turn of a connection has its handshake too.

A client that writes while an answer is on its way does not take turns, and nothing shows which answer is
whose. Such writes stay in the turn that is under way, which is marked as overlapped. This can be wrong where
a client makes several requests before the first is answered, and the server reads them all before it answers:
they pass for one.
"""

import numpy as np

from timecapsule.analysis.arrays import Array, firsts, lasts, sort_by
from timecapsule.analysis.formats.records import Kind
from timecapsule.analysis.requests.packets import (
    BYTES,
    CLOSE,
    HELD_NS,
    MORE,
    NEVER,
    NONE,
    RESENT,
    WRITES,
    Chains,
    Packets,
    got_through,
)

IDLE_NS = 500_000_000
"""A connection that the client leaves unused for so long was made ahead of time, as for a pool."""
_FURTHEST_BACK = 1 << 26
"""No retransmission lies so far behind. Such a step is another connection, whose handshake we missed."""
_STREAM_ROOM = 1 << 34


def _latest(marked: Array) -> Array:
    """For each row, the last marked one before it, or NONE."""
    return np.r_[NONE, np.maximum.accumulate(np.where(marked, np.arange(len(marked)), NONE))][:-1]


class Turns:
    """The packets must be in the order of their channels, and then of their starts."""

    def __init__(self, packets: Packets) -> None:
        self.packets = packets
        self._find_connections()
        self._number_bytes()
        self._find_turns()
        self.chains = self._chain()

    def _find_connections(self) -> None:
        """A port is used again, so a SYN begins a new connection unless it repeats the last one."""
        packets = self.packets
        syn, new_channel = packets.kind == Kind.SYN, firsts(packets.channel)
        before = _latest(syn | new_channel)
        self._opens = new_channel | syn & ~(syn[before] & (packets.seq[before] == packets.seq))
        self.connection = np.cumsum(self._opens) - 1

    def _number_bytes(self) -> None:
        """Give every byte a number of its own, and find the packets that bring new ones."""
        packets, data = self.packets, np.flatnonzero(self.packets.kind == Kind.DATA)
        self._data = data[np.argsort(2 * self.connection[data] + packets.asks[data], kind="stable")]
        self._stream = 2 * self.connection + packets.asks
        step = np.diff(packets.seq[self._data], prepend=0).astype(np.int32).astype(np.int64)
        step[step < -_FURTHEST_BACK] += 1 << 32
        step[firsts(self._stream[self._data])] = _STREAM_ROOM
        high = np.cumsum(step) + packets.length[self._data]
        self._high, self.new = np.zeros(len(packets), np.int64), np.zeros(len(packets), bool)
        self._high[self._data] = high
        self.new[self._data] = high > np.r_[0, np.maximum.accumulate(high)][:-1]
        self.new &= ~packets.again

    def _find_turns(self) -> None:
        packets = self.packets
        before = _latest(self.new | self._opens)
        after_answer = self.new & packets.asks & ~self._opens & self.new[before] & ~packets.asks[before]
        on_its_way = packets.local & ~packets.read[before] | (packets.start < packets.end[before])
        # An answer that was lost is sent again, and it is the copy that the client has read.
        self._copy_of = self._originals()
        read_by = np.full(len(packets), NEVER)
        copies = np.flatnonzero((self._copy_of != NONE) & packets.read)
        np.minimum.at(read_by, self._copy_of[copies], packets.end[copies])
        self._interrupts = after_answer & on_its_way & (read_by[before] > packets.start)
        self.opens = self._opens | after_answer & ~self._interrupts
        self.first = np.flatnonzero(self.opens)
        self.turn = np.cumsum(self.opens) - 1
        copied = self._copy_of != NONE
        self.turn[copied] = self.turn[self._copy_of[copied]]

    def _originals(self) -> Array:
        """For each packet of data, the first that brought its last byte, which may be itself; or NONE."""
        new, found = self._data[self.new[self._data]], np.full(len(self.packets), NONE)
        if len(new):
            holder = new[np.minimum(self._high[new].searchsorted(self._high[self._data]), len(new) - 1)]
            fits = (self._stream[holder] == self._stream[self._data]) & (holder <= self._data)
            found[self._data[fits]] = holder[fits]
        return found

    def _pick(self, marked: Array, *rank: Array, last: bool = False) -> Array:
        """For each turn, its first marked row among those of the lowest rank, or NONE."""
        rows, found = np.flatnonzero(marked), np.full(len(self.first), NONE)
        rows = rows[np.lexsort((-rows if last else rows, *(each[rows] for each in rank), self.turn[rows]))]
        rows = rows[firsts(self.turn[rows])]
        found[self.turn[rows]] = rows
        return found

    def _best_copy(self, original: Array) -> Array:
        mine = original[self.turn]
        whole = (mine != NONE) & (self._copy_of == mine) & (self._high >= self._high[mine])
        return self._pick(whole, -self.packets.reach)

    def _when(self, rows: Array, times: Array) -> Array:
        return np.where(rows == NONE, NEVER, times[rows])

    def _wanted_answers(self, closed: Array) -> Array:
        """Without what follows the reply and is never read, such as TLS's goodbye."""
        packets, answers = self.packets, self.new & ~self.packets.asks
        last_read = self._pick(~packets.asks & packets.read & (self._copy_of != NONE), -self._high)[self.turn]
        left_unread = packets.readable | (packets.end > closed[self.turn])
        return answers & ~((last_read != NONE) & (self._high > self._high[last_read]) & left_unread)

    def _sums(self, message: Array, last: Array) -> Array:
        """[turn, MORE] of these new packets, of which `last` are each turn's last."""
        packets, rows = self.packets, np.flatnonzero(message)
        start, left, turn = packets.start[rows], packets.left[rows], self.turn[rows]
        opens = firsts(turn)
        # While TCP still held earlier bytes, the writer was not what the next ones waited for.
        since = np.where(opens, start, np.maximum(start, np.roll(left, 1)))
        own = self.own[rows]
        own[:, BYTES], own[:, WRITES] = packets.length[rows], opens | firsts(start)
        own[:, HELD_NS] = np.maximum(np.minimum(left, packets.start[last[turn]]) - since, 0)
        own[:, RESENT] = np.bincount(self._copy_of[self._copy_of != NONE], minlength=len(packets))[rows] - 1
        self.own[rows] = own = own + packets.more[rows]
        sums = np.zeros((len(self.first), len(MORE)), np.int64)
        if len(rows):
            sums[turn[opens]] = np.add.reduceat(own, np.flatnonzero(opens))
        return sums

    def _chain(self) -> Chains:
        packets = self.packets
        self.own = np.zeros((len(packets), len(MORE)), np.int64)
        """Each new packet's part of its message's sums."""
        ends = (packets.kind == CLOSE) | (packets.kind == Kind.RESET) & (packets.asks | ~packets.dropped)
        ended = np.where(packets.asks, packets.start, packets.end)
        self.closed = self._when(self._pick(ends, ended), ended)

        asks, answers = self.new & packets.asks, self._wanted_answers(self.closed)
        first_ask, last_ask = self._pick(asks), self._pick(asks, last=True)
        first_reply, last_reply = self._pick(answers), self._pick(answers, last=True)
        ask, reply = self._best_copy(last_ask), self._best_copy(last_reply)

        syns, syn_acks = packets.kind == Kind.SYN, packets.kind == Kind.SYN_ACK
        first_syn, first_syn_ack = self._pick(syns), self._pick(syn_acks)
        in_time = packets.end <= self._when(first_syn_ack, packets.start)[self.turn]
        syn = self._pick(syns & in_time, -packets.reach, last=True)
        syn_ack = self._pick(syn_acks, -packets.reach)
        connected = got_through(packets, syn_ack, self.first) | (first_ask != NONE) | (first_reply != NONE)
        pooled = (first_ask != NONE) & (packets.start[first_ask] - packets.end[syn_ack] > IDLE_NS)
        shaken = (first_syn != NONE) & ~(pooled & (syn_ack != NONE))
        first = np.where(shaken, first_syn, first_ask)

        self.is_request = (first != NONE) & ~(connected & (first_ask == NONE) & (first_reply == NONE))
        """Not the tail of a reply whose request we missed, nor a connection that was never used."""
        self.has_data = (first_ask != NONE) | (first_reply != NONE)
        answered = got_through(packets, reply, first)
        read_at = np.where(ask == NONE, np.iinfo(np.int64).min, packets.end[ask])
        self.overlaps = np.bincount(self.turn[self._interrupts], minlength=len(self.first))
        self.overlaps += self._when(first_reply, packets.start) < read_at
        self.tangled = self._when(last_reply, packets.start) < read_at
        """The last answer came before the last write was read, so the turn has no order."""
        asked, replied = self._sums(asks, last_ask), self._sums(answers, last_reply)
        for repeated in (syns, syn_acks):
            asked[:, RESENT] += np.maximum(np.bincount(self.turn[repeated], minlength=len(first)) - 1, 0)
        syn, first_syn_ack, syn_ack = (np.where(shaken, rows, NONE) for rows in (syn, first_syn_ack, syn_ack))
        last_seen = np.full(len(first), np.iinfo(np.int64).min)
        np.maximum.at(last_seen, self.turn, packets.end)
        steps = first, syn, first_syn_ack, syn_ack, first_ask, last_ask, ask, first_reply, last_reply, reply
        return Chains(*steps, answered, self.closed, last_seen, self.overlaps > 0, asked, replied)

    @property
    def is_last(self) -> Array:
        """Whether each turn is its channel's last."""
        return lasts(self.packets.channel[self.first])

    def shortened(self, kept: Array, at_each_end: int) -> Packets:
        """The rows of these turns, without the middle of each long message."""
        packets = self.packets
        rows = np.flatnonzero(kept[self.turn] & (packets.journey != NONE))
        message = 2 * self.turn[rows] + packets.asks[rows]
        order = sort_by(message, rows)
        rows, opens = rows[order], firsts(message[order])
        group, starts = np.cumsum(opens) - 1, np.flatnonzero(opens)
        place, size = np.arange(len(rows)) - starts[group], np.diff(starts, append=len(rows))[group]
        middle = (place >= at_each_end) & (place < size - at_each_end) & (packets.kind[rows] != CLOSE)
        short = packets.where(rows)
        new = self.new[rows]
        heir = np.where(new & ~middle, np.arange(len(rows)), 0)
        np.add.at(short.more, np.maximum.accumulate(heir)[middle], self.own[rows[middle]])
        return short.where(~middle)
