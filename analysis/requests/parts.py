# SPDX-License-Identifier: MIT
"""Splits each request's time into its parts, and those into layers.

A request's time is a chain of journeys and of the gaps between them. Each step takes up where the one before
ended, so the steps add up exactly. Where a client gives up in the middle of a journey, that journey's time so
far goes to its largest layer.
"""

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array
from timecapsule.analysis.journeys.ends import Machines
from timecapsule.analysis.journeys.sites import LAYERS, UNTRACED, homes
from timecapsule.analysis.requests.packets import (
    BYTES,
    HELD_NS,
    NEVER,
    NONE,
    RESENT,
    Chains,
    Packets,
)

PARTS = ("connect", "request", "server", "reply")
CONNECT, REQUEST, SERVING, REPLY = range(len(PARTS))
SERVER, CLIENT, RESEND = "server", "client", "resend"
REQUEST_LAYERS = (*LAYERS, SERVER, CLIENT, RESEND)
"""The last three lie between journeys: in the applications, and until a lost packet is sent again."""
_LAYER = {name: at for at, name in enumerate(REQUEST_LAYERS)}


class _Walk:
    """Goes along all the chains at once."""

    def __init__(self, packets: Packets, start: Array, limit: Array) -> None:
        self.packets, self.now, self.limit = packets, start, limit
        self.ns = np.zeros((len(PARTS), len(REQUEST_LAYERS), len(start)), np.int64)

    def _until(self, time: Array) -> Array:
        time = np.maximum(np.minimum(time, self.limit), self.now)
        took, self.now = time - self.now, time
        return took

    def add(self, part: int | Array, layer: int | Array, ns: Array) -> None:
        if (rows := np.flatnonzero(ns)).size:
            part, layer = (np.broadcast_to(each, ns.shape)[rows] for each in (part, layer))
            self.ns[part, layer, rows] += ns[rows]

    def wait(self, part: int | Array, layer: int | Array, time: Array) -> Array:
        self.add(part, layer, took := self._until(time))
        return took

    def gap(self, part: int, layer: int | Array, rows: Array) -> Array:
        """Up to the start of each of these journeys."""
        return self.wait(part, layer, np.where(rows == NONE, self.now, self.packets.start[rows]))

    def journey(self, part: int, rows: Array) -> None:
        """That copy, and the wait for it."""
        if (rows == NONE).all():
            return
        self.gap(part, _LAYER[RESEND], rows)
        packets = self.packets
        took, layers = (
            self._until(np.where(rows == NONE, self.now, packets.end[rows])),
            packets.layers.take(rows, axis=0),
        )
        if (cut := np.flatnonzero((rows == NONE) | (took != (packets.end - packets.start)[rows]))).size:
            largest, layers[cut] = layers[cut].argmax(axis=1), 0
            layers[cut, largest] = took[cut]
        self.ns[part, : len(LAYERS)] += layers.T


def _server(packets: Packets, chains: Chains) -> Array:
    """The machine that serves each request, or NONE where its packets were not followed that far."""
    server = np.full(len(chains), NONE)
    for rows in (chains.syn, chains.ask):
        server = np.where((rows != NONE) & packets.readable[rows], packets.dst[rows], server)
    for rows in (chains.syn_ack, chains.last_reply):
        server = np.where((rows != NONE) & packets.local[rows], packets.src[rows], server)
    return server


def _stuck(packets: Packets, chains: Chains, far: Array) -> tuple[Array, Array, Array]:
    """For requests that end unanswered: the row that was last seen, and the part and layer of the wait."""
    connecting = (chains.ask == NONE) & (chains.reply == NONE)
    row = np.select(
        [chains.reply != NONE, ~connecting, chains.syn_ack != NONE, chains.syn != NONE],
        [chains.reply, chains.ask, chains.syn_ack, chains.syn],
        chains.first,
    )
    asks, there = packets.asks[row], packets.readable[row]
    resent = np.where(asks, chains.asked[:, RESENT], chains.replied[:, RESENT]) > 0
    served = asks & (packets.read[row] | there & packets.leaves[row] & ~resent)
    lost = packets.dropped[row] | resent & (~there | packets.leaves[row]) | ~there & ~packets.leaves[row]
    part = np.select([connecting, served, asks], [CONNECT, SERVING, REQUEST], REPLY)
    layer = np.select([lost, ~there, asks], [_LAYER[RESEND], _LAYER[UNTRACED], far], _LAYER[CLIENT])
    return row, part, layer


def _first_loss(packets: Packets, chains: Chains) -> Array:
    """The row of a packet that the request had to wait to have sent again, or NONE."""
    firsts = (chains.first, chains.first_syn_ack, chains.last_ask, chains.last_reply)
    copies = (chains.syn, chains.syn_ack, chains.ask, chains.reply)
    row, longest = np.full(len(chains), NONE), np.zeros(len(chains), np.int64)
    for first, copy in zip(firsts, copies, strict=True):
        if (again := np.flatnonzero((copy != NONE) & (copy != first))).size:
            waited = packets.start[copy[again]] - packets.start[first[again]]
            again, waited = again[waited > longest[again]], waited[waited > longest[again]]
            row[again], longest[again] = first[again], waited
    return row


def split(packets: Packets, chains: Chains, machines: Machines, watched: Array) -> tuple[pd.DataFrame, Array]:
    """A row for each request, and its nanoseconds as [part, layer, request].

    `watched` gives, for each node, until when a client there would have been seen to close its socket.
    """
    first, server = chains.first, _server(packets, chains)
    home = homes(machines.nodes)[packets.first_site >> 8]
    far = np.where(server == NONE, _LAYER[UNTRACED], _LAYER[SERVER])
    still_open = np.where(
        packets.local[first] & packets.tcp[first], watched[packets.first_site[first] >> 8], NEVER
    )
    limit = np.where(chains.answered, NEVER, np.minimum(chains.until, still_open))

    walk = _Walk(packets, packets.start[first], limit)
    if (chains.syn != NONE).any():
        walk.journey(CONNECT, chains.syn)
        walk.gap(CONNECT, far, chains.first_syn_ack)
        walk.journey(CONNECT, chains.syn_ack)
    near = np.where(packets.local[first], _LAYER[CLIENT], _LAYER[UNTRACED])
    walk.gap(CONNECT, near, chains.first_ask)
    held = np.minimum(walk.gap(REQUEST, near, chains.last_ask), chains.asked[:, HELD_NS])
    walk.add(REQUEST, near, -held)
    walk.add(REQUEST, home[chains.last_ask], held)
    walk.journey(REQUEST, chains.ask)
    read_ns = walk.now
    # Without the server's own record, nothing says whether it or its TCP kept the reply's later bytes.
    writer = np.where(packets.local[chains.last_reply], chains.last_reply, chains.first_reply)
    held = np.minimum(walk.gap(SERVING, far, writer), chains.replied[:, HELD_NS])
    walk.add(SERVING, far, -held)
    walk.add(REPLY, home[chains.last_reply], held)
    written_ns = walk.now
    walk.gap(REPLY, _LAYER[UNTRACED], chains.last_reply)
    walk.journey(REPLY, chains.reply)

    seen = _first_loss(packets, chains)
    if not chains.answered.all():
        row, part, layer = _stuck(packets, chains, far)
        until = np.where(limit == NEVER, chains.last_seen, limit)
        walk.wait(part, layer, np.where(chains.answered, walk.now, until))
        seen = np.where(chains.answered, seen, row)

    def journey(rows: Array) -> Array:
        return np.where(rows == NONE, NONE, packets.journey[rows])

    columns = {
        "flow": packets.channel[first],
        "tcp": packets.tcp[first],
        "client": packets.src[first],
        "server": server,
        "start_ns": packets.start[first],
        "end_ns": walk.now,
        "total_ns": walk.now - packets.start[first],
        **{f"{name}_ns": ns for name, ns in zip(PARTS, walk.ns.sum(axis=1), strict=True)},
        "answered": chains.answered,
        "overlapped": chains.overlapped,
        "request_bytes": chains.asked[:, BYTES],
        "reply_bytes": chains.replied[:, BYTES],
        "retransmits": chains.asked[:, RESENT] + chains.replied[:, RESENT],
        **{f"{name}_journey": journey(getattr(chains, name)) for name in ("syn", "syn_ack", "reply")},
        "request_journey": journey(chains.ask),
        "seen_journey": journey(seen),
        "seen_site": np.where(seen == NONE, NONE, packets.last_site[seen]),
        "seen_on": np.where(seen == NONE, NONE, packets.dst[seen]),
        "seen_reason": np.where((seen != NONE) & packets.dropped[seen], packets.reason[seen], NONE),
        "read_ns": read_ns,
        "written_ns": written_ns,
        "read_site": np.where(
            chains.ask == NONE, packets.last_site[chains.syn_ack], packets.last_site[chains.ask]
        ),
        "writer_site": np.where(writer == NONE, NONE, packets.first_site[writer]),
        "writer_thread": packets.thread[writer],
        "kicked_ns": np.clip(packets.kicked[writer], read_ns, written_ns),
        "kicker": packets.kicker[writer],
        "writer_cpu": packets.cpu[writer],
    }
    return pd.DataFrame(columns, copy=False), walk.ns
