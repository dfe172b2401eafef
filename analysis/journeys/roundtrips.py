# SPDX-License-Identifier: MIT
"""Pairing requests with replies, without looking at any payload.

At the server, some requests are read and then some replies are sent on the reverse flow. As many
replies as requests answer them in order, and a single reply answers the request that was read last.
Anything else makes no pair, and is counted. The journeys of one send count as one message.
"""

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, Columns, firsts, lasts, ranges, sort_by
from timecapsule.analysis.formats.flows import Flows

EPHEMERAL_PORTS = 32768
MAX_UNANSWERED = 10_000
COLUMNS = [
    "request",
    "reply",
    "flow",
    "start_ns",
    "total_ns",
    "request_ns",
    "server_ns",
    "reply_ns",
    "wire_ns",
]


class Roles:
    """Which flows are requests. The answer for a flow is kept from window to window."""

    def __init__(self, flows: Flows) -> None:
        self.reverse, self._icmp = flows.reverse, flows.are("icmp")
        self._by_port = (flows.sport >= EPHEMERAL_PORTS).astype(np.int8) - (flows.dport >= EPHEMERAL_PORTS)
        self._asks = np.zeros(len(flows), np.int8)

    def learn(self, flow: Array, last_flow: Array, asks: Array) -> None:
        """From a handshake, which leaves no doubt."""
        role, back = np.where(asks, 1, -1), self.reverse[last_flow]
        self._asks[back[back >= 0]], self._asks[flow] = -role[back >= 0], role

    def is_client(self, flow: Array) -> Array:
        return np.append(self._asks, 0)[flow] > 0

    def requests(self, flow: Array, last_flow: Array, echo_reply: Array) -> Array:
        """For journeys in order of their start. Without a clue from the ports, the first to send asks."""
        new = np.flatnonzero(self._asks[flow] == 0)
        for row in new[~pd.Index(flow[new]).duplicated()].tolist():
            if not self._asks[flow[row]]:
                self._asks[flow[row]] = self._by_port[flow[row]] or 1
                back = self.reverse[last_flow[row]]
                if back >= 0 and not self._asks[back]:
                    self._asks[back] = -self._asks[flow[row]]
        return np.where(self._icmp[flow], ~echo_reply, self._asks[flow] > 0)


def pair(ends: Columns, reverse: Array) -> tuple[pd.DataFrame, int]:
    """Round trips among complete journeys in order of their start, and the replies left without one."""
    names = ("journey", "flow", "last_flow", "asks", "start_ns", "end_ns", "wire_ns")
    journey, flow, last_flow, asks, start, end, wire = (ends[name] for name in names)
    channel, time = np.where(asks, reverse[last_flow], flow), np.where(asks, end, start)
    # Ties go to requests first, and among the journeys of one send to the one that arrives last.
    order = sort_by(~asks, end)
    order = order[sort_by(channel[order], time[order])]
    order = order[channel[order] >= 0]
    order = order[lasts(start[order]) | lasts(flow[order])]
    first = np.flatnonzero(firsts(channel[order]) | firsts(asks[order]))
    size = np.diff(first, append=len(order))
    runs = np.flatnonzero(asks[order[first[:-1]]] & ~firsts(channel[order[first]])[1:])
    answer, replies, requests = first[runs + 1], size[runs + 1], size[runs]
    read_alone = time[order[answer - 1]] != time[order[answer - 2]]
    clear = (replies == requests) | (replies == 1) & read_alone
    answer, replies = answer[clear], replies[clear]
    request, reply = order[ranges(answer - replies, replies)], order[ranges(answer, replies)]
    unpaired = np.count_nonzero(~asks[order] & np.isin(channel[order], channel[asks])) - len(reply)
    by_start = np.argsort(request, kind="stable")
    request, reply = request[by_start], reply[by_start]
    values = [
        *(journey[request], journey[reply], flow[request], start[request], end[reply] - start[request]),
        *(end[request] - start[request], start[reply] - end[request], end[reply] - start[reply]),
        wire[request] + wire[reply],
    ]
    return pd.DataFrame(dict(zip(COLUMNS, values, strict=True)), copy=False), int(unpaired)


def unanswered(ends: Columns, reverse: Array) -> Columns:
    """The requests read since their flow's last reply, whose own replies may be in the next window."""
    asks, flow, start = (ends[name] for name in ("asks", "flow", "start_ns"))
    last_reply = np.full(len(reverse) + 1, np.iinfo(np.int64).min)
    np.maximum.at(last_reply, flow[~asks], start[~asks])
    channel = reverse[ends["last_flow"]]
    rows = np.flatnonzero(asks & (channel >= 0) & (ends["end_ns"] > last_reply[channel]))
    return {name: column[rows[-MAX_UNANSWERED:]] for name, column in ends.items()}
