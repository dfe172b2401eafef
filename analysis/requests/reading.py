# SPDX-License-Identifier: MIT
"""From a batch's journeys to the rows that are paired."""

from dataclasses import fields

import numpy as np

from timecapsule.analysis.arrays import Array, firsts
from timecapsule.analysis.formats.flows import Flows
from timecapsule.analysis.formats.points import Point, Trait
from timecapsule.analysis.formats.records import LOW_HALF, Flag, Kind, high_half, kind_of
from timecapsule.analysis.journeys.assembly import DROPPED, Assembly
from timecapsule.analysis.journeys.ends import Machines, last_packet_stamps, machines_at
from timecapsule.analysis.journeys.roundtrips import Roles
from timecapsule.analysis.journeys.sites import Door, homes
from timecapsule.analysis.requests.packets import CLOSE, MORE, Packets

_READ = 1 << 16
"""Reaching the reader counts for more than any number of stamps."""


class Channels:
    """Which flow is a client's, and which answers it. That is kept from window to window."""

    def __init__(self, flows: Flows) -> None:
        self.flows, self.roles, self.tcp = flows, Roles(flows), flows.are("tcp")
        self._at_last = np.arange(len(flows), dtype=np.int32)
        """What NAT turns each flow into. A packet that is lost on the way does not show it."""

    def of(self, flow: Array, last_flow: Array, flags: Array, kind: Array) -> tuple[Array, Array]:
        """For journeys in order of their start: the channel, or -1, and whether each asks."""
        changed = (last_flow != flow) & (last_flow >= 0)
        self._at_last[flow[changed]] = last_flow[changed]
        last_flow, shake = self._at_last[flow], (kind == Kind.SYN) | (kind == Kind.SYN_ACK)
        self.roles.learn(flow[shake], last_flow[shake], kind[shake] == Kind.SYN)
        asks = self.roles.requests(flow, last_flow, flags & Flag.ECHO_REPLY.value != 0)
        return np.where(asks, flow, self.flows.reverse[last_flow]), asks


def _kicks(assembly: Assembly, rows: Array) -> tuple[Array, Array]:
    """A journey that begins at a tap has lost the handovers before it, which may be an earlier packet's."""
    legs, time, thread = assembly.legs, assembly.start_ns[rows], np.zeros(len(rows), np.int64)
    from_vm = np.flatnonzero(legs.entry[assembly.first_leg[rows]] == Door.BACKEND)
    opening = legs.start[assembly.first_leg[rows[from_vm]]]
    time[from_vm] = assembly.record_ns(legs.at[opening])
    by_vcpu = assembly.sites.having(Trait.BY_VCPU)[legs.site[opening]]
    thread[from_vm] = assembly.batch.thread(legs.at[opening]) * by_vcpu
    return time, thread


def _left_socket(assembly: Assembly, first: Array, last: Array) -> Array:
    in_socket, left = assembly.sites.having(Trait.TCP_SEND), first.copy()
    moving = np.arange(len(first))
    while len(moving := moving[in_socket[assembly.site[left[moving]]] & (left[moving] < last[moving])]):
        left[moving] += 1
    return assembly.time_ns[left]


def _best_of_floods(item: Array, reach: Array) -> Array:
    """Journeys of one item are copies of one packet, as from a switch that floods. Marks one of each."""
    best = np.bincount(item)[item] == 1
    copies = np.flatnonzero(~best)
    copies = copies[np.lexsort((-reach[copies], item[copies]))]
    best[copies[firsts(item[copies])]] = True
    return best


def read_packets(
    assembly: Assembly, rows: Array, journey: Array, layers: Array, channels: Channels, machines: Machines
) -> Packets:
    """`journey` and `layers` go with `rows`, which are in order of their start."""
    legs, sites, batch = assembly.legs, assembly.sites, assembly.batch
    first_leg, last_leg = assembly.first_leg[rows], assembly.last_leg[rows]
    flow, last_flow = channels.flows.find(legs.flow[first_leg]), channels.flows.find(legs.last_flow[last_leg])
    flags, key = legs.flags[first_leg], assembly.contents.key[assembly.item[rows]]
    kind = kind_of(flags)
    channel, asks = channels.of(flow, last_flow, flags, kind)

    first, last = assembly.start[rows], last_packet_stamps(assembly, rows)
    last_site, dst = assembly.site[last], machines_at(assembly, machines, last, sites.exit)
    dropped, read = assembly.status[rows] == DROPPED, sites.end[last_site]
    leaves, sender = sites.exit[last_site] != Door.NONE, assembly.at[first]
    kicked, kicker = _kicks(assembly, rows)
    tcp, left = channels.tcp[flow], assembly.time_ns[first]
    left[tcp] = _left_socket(assembly, first[tcp], last[tcp])
    # Forks and merges add legs, so a copy's way is measured in the nodes that it met.
    crossed = assembly.crossings[rows]
    readable = read | sites.having(Trait.READABLE)[last_site] | (dst >= len(sites.nodes))
    end, purged = assembly.time_ns[last], np.flatnonzero(dropped & (last > first))
    # A datagram that nobody reads is dropped as its socket closes, but nobody waited for it until then.
    purged = purged[sites.having(Trait.READABLE)[assembly.site[last[purged] - 1]]]
    end[purged] = assembly.time_ns[last[purged] - 1]
    layers[purged, homes(sites.nodes)[last_site[purged] >> 8]] -= assembly.time_ns[last[purged]] - end[purged]
    reason = np.zeros(len(rows), np.int64)
    reason[dropped] = batch.records["b"][assembly.at[last[dropped]]]
    packets = Packets(
        journey=journey,
        channel=channel,
        asks=asks,
        tcp=tcp,
        kind=kind,
        seq=key & LOW_HALF,
        length=high_half(key) - (kind != Kind.DATA),
        again=flags & Flag.RETRANSMIT.value != 0,
        start=assembly.time_ns[first],
        left=left,
        end=end,
        layers=layers,
        first_site=assembly.site[first],
        last_site=last_site,
        src=machines_at(assembly, machines, first, sites.entry),
        dst=dst,
        local=legs.has(Flag.LOCAL)[first_leg],
        read=read,
        readable=readable,
        dropped=dropped,
        leaves=leaves,
        reach=read * _READ + 4 * crossed + 2 * (leaves | readable) + ~dropped,
        reason=reason,
        thread=batch.thread(sender),
        cpu=batch.cpu[sender].astype(np.int64),
        kicked=kicked,
        kicker=kicker,
        more=np.zeros((len(rows), len(MORE)), np.int64),
    )
    kept = (channel >= 0) & _best_of_floods(assembly.item[rows], packets.reach)
    return packets if kept.all() else packets.where(kept)


def read_closes(assembly: Assembly, like: Packets, channels: Channels) -> Packets:
    """A row for each client's socket that was closed in this batch."""
    batch = assembly.batch
    at = batch.events_of(Point.TCP_CLOSE, fresh=True)
    flow = channels.flows.find(batch.records["b"][at])
    clients = (flow >= 0) & channels.roles.is_client(flow)
    at, flow = at[clients], flow[clients]
    columns = {each.name: getattr(like, each.name) for each in fields(like)}
    closes = Packets(**{name: np.zeros((len(at), *x.shape[1:]), x.dtype) for name, x in columns.items()})
    closes.channel[:], closes.kind[:] = flow, CLOSE
    closes.asks[:] = closes.tcp[:] = True
    closes.start[:] = closes.end[:] = assembly.record_ns(at)
    return closes
