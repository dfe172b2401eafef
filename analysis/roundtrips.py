# SPDX-License-Identifier: MIT
"""Pairing requests with replies, without looking at any payload.

A reply answers the request that its sender read last on the reverse flow. Where that is not one to
one (several requests in one read, several sends after one read), no pair is made.
"""

import numpy as np
import pandas as pd

from .arrays import Array, firsts, lasts

EPHEMERAL_PORTS = 32768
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

    def __init__(self, flows: pd.DataFrame) -> None:
        self.reverse = flows["reverse"].to_numpy()
        sport, dport = flows["sport"].to_numpy(), flows["dport"].to_numpy()
        self._by_port = (sport >= EPHEMERAL_PORTS).astype(int) - (dport >= EPHEMERAL_PORTS)
        self._icmp = (flows["protocol"] == "icmp").to_numpy()
        self._asks = np.zeros(len(flows), int)

    def requests(self, flow: Array, last_flow: Array, echo_reply: Array) -> Array:
        """For journeys in order of their start. Without a clue from the ports, the first to send asks."""
        for row in np.flatnonzero(~pd.Index(flow).duplicated() & (self._asks[flow] == 0)).tolist():
            if not self._asks[flow[row]]:
                self._asks[flow[row]] = self._by_port[flow[row]] or 1
                back = self.reverse[last_flow[row]]
                if back >= 0 and not self._asks[back]:
                    self._asks[back] = -self._asks[flow[row]]
        return np.where(self._icmp[flow], ~echo_reply, self._asks[flow] > 0)


def pair(ends: pd.DataFrame, reverse: Array) -> pd.DataFrame:
    """Round trips among complete journeys: journey, flow, last_flow, asks, start_ns, end_ns and wire_ns."""
    journey, flow, last_flow, asks, start, end, wire = (
        ends[name].to_numpy()
        for name in ("journey", "flow", "last_flow", "asks", "start_ns", "end_ns", "wire_ns")
    )
    # At the server: requests as they are read and replies as they are sent, flow by flow.
    channel, time = np.where(asks, reverse[last_flow], flow), np.where(asks, end, start)
    order = np.lexsort((~asks, time, channel))
    order = order[channel[order] >= 0]
    new_run = firsts(channel[order]) | firsts(asks[order])
    first, last = order[new_run], order[np.roll(new_run, -1)]
    # Several journeys make one reply only if they come from one send.
    runs = np.flatnonzero(asks[first[:-1]] & (channel[first[:-1]] == channel[first[1:]]))
    runs = runs[start[first[runs + 1]] == start[last[runs + 1]]]
    request, reply = last[runs], last[runs + 1]
    same_read = ~firsts(time[order]) & ~new_run
    muddled = np.cumsum(same_read & firsts(start[order]))
    read_start = np.maximum.accumulate(np.where(same_read, 0, np.arange(len(order))))
    position = np.flatnonzero(np.roll(new_run, -1))[runs]
    clear = muddled[position] == muddled[read_start[position]]
    request, reply = request[clear], reply[clear]
    by_start = np.argsort(request, kind="stable")
    request, reply = request[by_start], reply[by_start]
    values = [
        *(journey[request], journey[reply], flow[request], start[request], end[reply] - start[request]),
        *(end[request] - start[request], start[reply] - end[request], end[reply] - start[reply]),
        wire[request] + wire[reply],
    ]
    return pd.DataFrame(dict(zip(COLUMNS, values, strict=True)))


def unanswered(ends: pd.DataFrame, trips: pd.DataFrame) -> pd.DataFrame:
    """The last request of each flow, if its reply may be in the next window."""
    requests = ends[ends["asks"]]
    requests = requests.iloc[np.argsort(requests["flow"].to_numpy(), kind="stable")]
    requests = requests[lasts(requests["flow"].to_numpy())]
    return requests[~requests["journey"].isin(trips["request"])]
