# SPDX-License-Identifier: MIT
"""Pairs datagrams: one request, and one reply.

The server is taken to answer in order. A request is unanswered if it never reached the server, or if every
later reply is needed for a later request. This can be wrong where a server that is not traced loses some of a
burst: the earliest of them are then taken for the lost ones.
"""

import numpy as np

from timecapsule.analysis.arrays import Array, firsts, sort_by
from timecapsule.analysis.requests.packets import BYTES, MORE, NONE, WRITES, Chains, Packets, got_through


def _arrived(packets: Packets) -> Array:
    """Whether each request got as far as any of its channel did."""
    if packets.read[packets.asks].all():
        return packets.asks
    channels, code = np.unique(packets.channel, return_inverse=True)
    furthest = np.zeros(len(channels), np.int64)
    np.maximum.at(furthest, code[packets.asks], packets.reach[packets.asks])
    return packets.asks & (packets.read | packets.leaves) & (packets.reach == furthest[code])


def _waiting(channel: Array, asks: Array, sign: int) -> Array:
    """Requests less replies so far. Each channel lies wholly above the one before, or below it."""
    return np.cumsum(np.where(asks, 1, -1) + sign * firsts(channel) * 2 * len(asks))


def pair(packets: Packets) -> tuple[Chains, Array]:
    """A chain for each request, and the rows of the replies that have none."""
    rows = np.flatnonzero(_arrived(packets) | ~packets.asks)
    at_server = np.where(packets.asks, packets.end, packets.start)
    rows = rows[sort_by(packets.channel[rows], at_server[rows])]

    asks, waiting = packets.asks[rows], _waiting(packets.channel[rows], packets.asks[rows], -1)
    unasked = ~asks & (waiting < np.minimum.accumulate(waiting + np.where(asks, -1, 1)))
    strays, rows, asks = rows[unasked], rows[~unasked], asks[~unasked]

    waiting = _waiting(packets.channel[rows], asks, 1)
    answered = asks & (np.minimum.accumulate(waiting[::-1])[::-1] < waiting)
    reply = np.full(len(packets), NONE)
    reply[rows[answered]] = rows[~asks]

    ask = np.flatnonzero(packets.asks)
    reply = reply[ask]
    asked, replied = np.zeros((2, len(ask), len(MORE)), np.int64)
    asked[:, BYTES], asked[:, WRITES] = packets.length[ask], 1
    replied[:, BYTES], replied[:, WRITES] = packets.length[reply] * (reply != NONE), reply != NONE
    ends = dict.fromkeys(("first_ask", "last_ask", "ask"), ask)
    ends |= dict.fromkeys(("first_reply", "last_reply", "reply"), reply)
    answered = got_through(packets, reply, ask)
    return Chains.of(
        ask, **ends, answered=answered, last_seen=packets.start[ask], asked=asked, replied=replied
    ), strays
