# SPDX-License-Identifier: MIT
"""The journeys of one stretch of a run, as groups and as pandas frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from timecapsule.analysis.arrays import Array, Columns, categories, joined, labels, split_by
from timecapsule.analysis.formats.flows import Flows
from timecapsule.analysis.formats.records import (
    HELD_BACK,
    HELD_BACK_SHIFT,
    KINDS,
    LOW_HALF,
    Flag,
    Kind,
    Name,
    high_half,
    kind_of,
)
from timecapsule.analysis.journeys import roundtrips
from timecapsule.analysis.journeys.assembly import COMPLETE, DROPPED, PARTIAL, STATUSES, Assembly
from timecapsule.analysis.journeys.batching import Assembled
from timecapsule.analysis.journeys.ends import Machines, last_packet_stamps, machines_at
from timecapsule.analysis.journeys.groups import Group, Source
from timecapsule.analysis.journeys.joins import By
from timecapsule.analysis.journeys.sites import LAYERS, UNTRACED, Door
from timecapsule.analysis.journeys.tcp import socket_stamps
from timecapsule.analysis.requests.follow import Follower
from timecapsule.analysis.requests.table import Requests
from timecapsule.analysis.waits import sockets
from timecapsule.analysis.waits.events import event_frame
from timecapsule.analysis.waits.explain import Waits
from timecapsule.analysis.waits.threads import Threads
from timecapsule.analysis.waits.vcpus import XenTraces
from timecapsule.errors import UserError

JOINED = ("local", "capsule", "key")


@dataclass
class Context:
    """What one window needs from those before it."""

    flows: Flows
    probe_flows: Array
    xen: XenTraces
    machines: Machines
    follower: Follower
    journeys: int = 0
    unanswered: Columns | None = None
    roles: roundtrips.Roles = field(init=False)
    destination: Array = field(init=False)
    """For each flow, the node on which its complete journeys end, or -1."""

    def __post_init__(self) -> None:
        self.roles = roundtrips.Roles(self.flows)
        self.destination = np.full(len(self.flows), -1, np.int8)


def _has_twin(assembly: Assembly, rows: Array) -> Array:
    """Whether another copy of each packet arrived, as far as the traced nodes can tell."""
    arrived, delivered = np.zeros((2, len(assembly.contents.leg)), bool)
    arrived[assembly.item[assembly.status == COMPLETE]] = True
    cut = assembly.real[assembly.status[assembly.real] == PARTIAL]
    last = assembly.site[last_packet_stamps(assembly, cut)]
    delivered[assembly.item[cut[assembly.sites.end[last] | (assembly.sites.exit[last] == Door.BACKEND)]]] = (
        True
    )
    return arrived[assembly.item[rows]] | delivered[assembly.item[rows]] & (assembly.status[rows] == DROPPED)


class Window:
    """See docs/python.md for the frames' columns."""

    def __init__(self, assembled: Assembled, context: Context) -> None:
        assembly, rows = assembled.assembly, assembled.ended
        self._flows, self._machines = context.flows, context.machines
        self.source, self._sites = Source(assembly.batch, assembly.fit), assembly.sites
        self._nodes = categories(tuple(node.name for node in self._sites.nodes))
        """The type of every column of nodes, so that they compare with each other."""
        legs = assembly.legs
        flow = self._flows.find(legs.flow[assembly.first_leg[rows]])
        probes = context.probe_flows[flow]
        order = np.flatnonzero(~probes)[np.argsort(assembly.start_ns[rows[~probes]], kind="stable")]
        rows, self._flow = rows[order], flow[order]
        self._journey = context.journeys + np.arange(len(rows))
        context.journeys += len(rows)

        first_leg, self._last_site = assembly.first_leg[rows], assembly.last_site[rows]
        self._status, self._by, self._flags = assembly.status[rows], assembly.by[rows], legs.flags[first_leg]
        self._kind = kind_of(self._flags)
        self._start_ns, self._end_ns = assembly.start_ns[rows], assembly.end_ns[rows]
        self._key, self._tcp = assembly.contents.key[assembly.item[rows]], legs.tcp[first_leg]
        self._last_at = assembly.at[assembly.start[rows] + assembly.count[rows] - 1]
        self._busy_poll = legs.has(Flag.BUSY_POLL)[assembly.last_leg[rows]]
        complete = self._status == COMPLETE
        self._spare = ~complete & _has_twin(assembly, rows)
        context.destination[self._flow[complete]] = self._last_site[complete] >> 8
        usual = context.destination[self._flow]
        self._src = legs.node[first_leg]
        self._dst = np.where(complete | (usual < 0), self._last_site >> 8, usual)

        self.groups = self._group(assembly, rows, unknown=np.flatnonzero(usual < 0))
        self._waits = cache(partial(Waits, self.source, self.groups, context.xen))
        self._layer_ns = {layer: np.zeros(len(rows), np.int64) for layer in LAYERS}
        for group in self.groups:
            for layer, total in group.layer_ns().items():
                self._layer_ns[layer][group.rows] = total
        last_flow = self._flows.find(legs.last_flow[assembly.last_leg[rows]])
        self.round_trips = self._pair(np.where(last_flow < 0, self._flow, last_flow), context)
        self._follow_requests(assembled, rows, context)
        self._asides = self._find_asides(assembly, rows)
        self.counts = self._count(assembly, rows) | {
            "clock_probes": int(probes.sum()),
            "stray_stamps": assembled.strays,
        }

    def __len__(self) -> int:
        return len(self._journey)

    @property
    def flows(self) -> pd.DataFrame:
        return self._flows.frame

    def _group(self, assembly: Assembly, rows: Array, unknown: Array) -> list[Group]:
        """The journeys at `unknown` are of flows that have no complete one, so they may end in a VM."""
        src = machines_at(assembly, self._machines, assembly.start[rows], self._sites.entry)
        dst, last = self._dst.copy(), last_packet_stamps(assembly, rows[unknown])
        dst[unknown] = machines_at(assembly, self._machines, last, self._sites.exit)
        described = (src << 16 | dst) << 4 | self._kind << 2 | self._status
        groups, names = [], self._machines.names
        for alike in split_by(assembly.count[rows]):
            start, width = assembly.start[rows[alike]], assembly.count[rows[alike[0]]]
            site, time, at = (
                sliding_window_view(x, width) for x in (assembly.site, assembly.time_ns, assembly.at)
            )
            weights = np.random.default_rng(0).integers(1 << 63, size=width)
            shape = np.einsum("ij,j->i", site[start], weights) + described[alike]
            for same in split_by(shape):
                members, first = alike[same], start[same]
                one = members[0]
                direction, status = f"{names[src[one]]} → {names[dst[one]]}", STATUSES[self._status[one]]
                # Nearly all that reads the times goes stamp by stamp.
                matrices = self._journey[members], members, np.asfortranarray(time[first]), at[first]
                sites = site[first[0]].tolist()
                groups.append(Group(self.source, sites, direction, status, *matrices, KINDS[self._kind[one]]))
        return sorted(groups, key=len, reverse=True)

    def _pair(self, last_flow: Array, context: Context) -> pd.DataFrame:
        first_time = self._flags & Flag.RETRANSMIT.value == 0
        rows = np.flatnonzero((self._status == COMPLETE) & first_time & (self._kind == Kind.DATA))
        if self._sites.sampled:
            rows = rows[:0]  # Each direction is sampled by itself, so neighbours are no pairs.
        flow, last_flow = self._flow[rows], last_flow[rows]
        asks = context.roles.requests(flow, last_flow, self._flags[rows] & Flag.ECHO_REPLY.value != 0)
        between = self._layer_ns["wire"] + self._layer_ns[UNTRACED]
        times = {"start_ns": self._start_ns, "end_ns": self._end_ns, "wire_ns": between}
        columns = {"journey": self._journey[rows], "flow": flow, "last_flow": last_flow, "asks": asks}
        ends = columns | {name: values[rows] for name, values in times.items()}
        if context.unanswered is not None:
            ends = joined([context.unanswered, ends])
        trips, self._unpaired = roundtrips.pair(ends, context.roles.reverse)
        context.unanswered = roundtrips.unanswered(ends, context.roles.reverse)
        return trips

    def _follow_requests(self, assembled: Assembled, ended: Array, context: Context) -> None:
        assembly, held = assembled.assembly, assembled.held
        held = held[~context.probe_flows[self._flows.find(assembly.legs.flow[assembly.first_leg[held]])]]
        layers = np.zeros((len(ended) + len(held), len(LAYERS)), np.int64)
        np.stack([self._layer_ns[layer] for layer in LAYERS], axis=1, out=layers[: len(ended)])
        for group in self.groups:
            for layer, ns in group.after_last_packet_stamp():
                layers[group.rows, LAYERS.index(layer)] -= ns
        rows, journey = np.r_[ended, held], np.r_[self._journey, np.full(len(held), -1)]
        # Each direction is sampled by itself, so neighbours are no pairs.
        order = np.argsort(assembly.start_ns[rows], kind="stable")[: 0 if self._sites.sampled else None]
        found, layer_ns, paired = context.follower.add(
            assembly, rows[order], journey[order], layers.take(order, axis=0), assembled.horizon_ns
        )
        self.request_table = Requests(found, layer_ns, self._sites, self._machines, self._waits)
        self.unpaired, self._messages = paired.unpaired, paired.messages

    @property
    def requests(self) -> pd.DataFrame:
        return self.request_table.frame

    @property
    def request_layers(self) -> pd.DataFrame:
        return self.request_table.layers

    @property
    def is_gso(self) -> Array:
        """By journey: whether it began as several packets in one skb."""
        return self._flags & Flag.GSO.value != 0

    def messages(self) -> tuple[Array, Array]:
        """By journey: the bytes of its request or reply, or 0; and whether anything waited for just it."""
        size, decides = np.zeros(len(self), np.int64), np.ones(len(self), bool)
        if self._messages and len(self):
            journey, of_message, completes = self._messages
            own = journey >= self._journey[0]
            rows = journey[own] - self._journey[0]
            size[rows], decides[rows] = of_message[own], completes[own]
        return size, decides

    @cached_property
    def tcp_states(self) -> pd.DataFrame:
        return sockets.tcp_states(self.source, self._flows)

    def _find_asides(self, assembly: Assembly, rows: Array) -> tuple[Array, Array, Array]:
        legs, tcp = assembly.legs, np.flatnonzero(self._tcp)
        first_leg, target = assembly.first_leg[rows[tcp]], assembly.target[rows[tcp]]
        acks = socket_stamps(legs, assembly.contents, self._sites.aside, tcp, first_leg, target)
        row, at = acks.journey, acks.at
        if len(legs.aside_at):
            owner = np.full(legs.size + 1, -1)
            owner[assembly.path[:, rows].T] = np.arange(len(rows))[:, None]
            owned = owner[legs.aside_leg] >= 0
            row, at = np.r_[row, owner[legs.aside_leg[owned]]], np.r_[at, legs.aside_at[owned]]
        return row, at, assembly.record_ns(at)

    def _count(self, assembly: Assembly, rows: Array) -> dict[str, int]:
        handover = self._sites.handover
        counts = dict(zip(STATUSES, np.bincount(self._status, minlength=3), strict=True)) | {
            "joined_by_capsule": (self._joined == 1).sum(),
            "joined_by_key": (self._joined == 2).sum(),
            "ambiguous_joins": assembly.joins.ambiguous[rows].sum(),
            "handovers_attached": sum(len(group) * handover[group.sites].sum() for group in self.groups),
            "unpaired_replies": self._unpaired,
            "handovers_absent": assembly.handovers_absent[rows].sum(),
            "negative_segments": sum(
                np.count_nonzero(group.time_ns[:, 1:] < group.time_ns[:, :-1]) for group in self.groups
            ),
        }
        return {name: int(count) for name, count in counts.items()}

    @property
    def _joined(self) -> Array:
        return np.where(self._by & By.KEY, 2, self._by & By.CAPSULE != 0)

    def _node(self, index: Array) -> pd.Categorical:
        return pd.Categorical.from_codes(index, dtype=self._nodes, validate=False)

    def _drops(self, kind: Name, field_name: str) -> pd.Categorical:
        rows = np.flatnonzero(self._status == DROPPED)
        what = self.source.batch.records[field_name][self._last_at[rows]].astype(np.int64) & LOW_HALF
        codes = np.full(len(self), -1)
        codes[rows], distinct = pd.factorize(self._last_site[rows] << 32 | what)
        names = [
            self._sites.node(each >> 32).text(kind, each & LOW_HALF) or "unknown"
            for each in distinct.tolist()
        ]
        return labels(codes, names)

    @cached_property
    def journeys(self) -> pd.DataFrame:
        group, error = np.empty(len(self), np.int64), np.empty(len(self))
        for number, each in enumerate(self.groups):
            group[each.rows], error[each.rows] = number, each.total_error_ns()
        held_back = np.minimum(self._flags >> HELD_BACK_SHIFT & 7, len(HELD_BACK)).astype(np.int64) - 1
        columns = {
            "journey": self._journey,
            "flow": self._flow,
            "direction": labels(group, [each.direction for each in self.groups]),
            "src_node": self._node(self._src),
            "dst_node": self._node(self._dst),
            "start_ns": self._start_ns,
            "end_ns": self._end_ns,
            "total_ns": self._end_ns - self._start_ns,
            **{f"{layer}_ns": total for layer, total in self._layer_ns.items() if layer != UNTRACED},
            "error_ns": error,
            "status": pd.Categorical.from_codes(self._status, pd.Index(STATUSES)),
            "last_node": self._node(self._last_site >> 8),
            "last_point": labels(self._last_site, self._sites.name),
            "drop_reason": self._drops(Name.REASON, "b"),
            "drop_place": self._drops(Name.PLACE, "c"),
            "length": high_half(self._key) - (self._kind != Kind.DATA),
            "seq": np.where(self._tcp | (self._kind == Kind.RESET), self._key & LOW_HALF, 0),
            "joined": pd.Categorical.from_codes(self._joined, pd.Index(JOINED)),
            "retransmit": self._flags & Flag.RETRANSMIT.value != 0,
            "held_back": labels(held_back, HELD_BACK),
            "busy_poll": self._busy_poll,
            "spare": self._spare,
            "group": group,
            f"{UNTRACED}_ns": self._layer_ns[UNTRACED],
            "kind": pd.Categorical.from_codes(self._kind, pd.Index(KINDS)),
        }
        return pd.DataFrame(columns, copy=False)

    def _spreader(self, less: int) -> Callable[[Callable[[Group], object], type], Array]:
        """A function that lays a matrix of every group out flat, in journey order."""
        width = np.zeros(len(self), np.int64)
        for group in self.groups:
            width[group.rows] = len(group.sites) - less
        start = np.cumsum(width) - width
        where = [start[group.rows, None] + np.arange(len(group.sites) - less) for group in self.groups]

        def spread(matrix: Callable[[Group], object], dtype: type) -> Array:
            flat: Array = np.empty(width.sum(), dtype)
            for group, positions in zip(self.groups, where, strict=True):
                flat[positions] = matrix(group)
            return flat

        return spread

    @cached_property
    def stamps(self) -> pd.DataFrame:
        spread = self._spreader(0)
        site = spread(lambda group: group.sites, np.int16)
        layer = spread(lambda group: [-1, *(LAYERS.index(each.layer) for each in group.segments)], np.int8)
        columns = {
            "journey": spread(lambda group: group.journey[:, None], np.int64),
            "node": self._node(site >> 8),
            "point": labels(site, self._sites.name),
            "layer": pd.Categorical.from_codes(layer, pd.Index(LAYERS)),
            "time_ns": spread(lambda group: group.time_ns, np.int64),
            "error_ns": spread(Group.error_ns, np.float64),
            "carried": spread(Group.carried, np.int8),
            "cpu": spread(Group.cpu, np.int32),
            "value": spread(Group.value, np.int32),
        }
        return pd.DataFrame(columns, copy=False)

    @cached_property
    def segments(self) -> pd.DataFrame:
        spread = self._spreader(1)
        distinct = list(dict.fromkeys(segment for group in self.groups for segment in group.segments))
        number = {segment: index for index, segment in enumerate(distinct)}
        code = spread(lambda group: [number[segment] for segment in group.segments], np.int32)
        layer = np.array([LAYERS.index(each.layer) for each in distinct], np.int8)[code]
        columns = {
            "journey": spread(lambda group: group.journey[:, None], np.int64),
            "segment": labels(code, [each.name for each in distinct]),
            "layer": pd.Categorical.from_codes(layer, pd.Index(LAYERS)),
            "node": self._node(np.array([self._index(each.node) for each in distinct], np.int8)[code]),
            "start_ns": spread(lambda group: group.time_ns[:, :-1], np.int64),
            "duration_ns": spread(Group.durations, np.int64),
        }
        return pd.DataFrame(columns, copy=False)

    @cached_property
    def asides(self) -> pd.DataFrame:
        row, at, time = self._asides
        order = np.lexsort((time, row))
        site = self.source.batch.site[at[order]]
        columns = {"journey": self._journey[row[order]], "node": self._node(site >> 8)}
        return pd.DataFrame(columns | {"point": labels(site, self._sites.name), "time_ns": time[order]})

    @cached_property
    def waits(self) -> pd.DataFrame:
        return self.waits_of(self.groups)

    def waits_of(self, groups: Sequence[Group]) -> pd.DataFrame:
        """The waits of some of this window's groups, or of some of their rows."""
        waits = self._waits().explain(groups)
        waits["node"] = waits["node"].cat.set_categories(self._nodes.categories)
        return waits

    def events(self, node: str) -> pd.DataFrame:
        return event_frame(self.source, self._index(node))

    def threads(self, node: str) -> pd.DataFrame:
        return Threads(self.source, self._index(node)).frame()

    def vcpus(self, dom0: str, since_ns: float, until_ns: float) -> pd.DataFrame:
        return self._waits().vcpus(self._index(dom0)).frame(since_ns, until_ns)

    def _index(self, node: str) -> int:
        names = [each.name for each in self._sites.nodes]
        if node not in names:
            raise UserError(f"there is no node {node!r} in these captures: use one of {', '.join(names)}")
        return names.index(node)
