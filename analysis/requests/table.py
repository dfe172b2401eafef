# SPDX-License-Identifier: MIT
"""The requests that ended in one window."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, columns_of, labels
from timecapsule.analysis.formats.records import LOW_HALF, Name
from timecapsule.analysis.journeys.ends import Machines
from timecapsule.analysis.journeys.sites import UNTRACED, Segment, Sites
from timecapsule.analysis.requests.packets import NONE
from timecapsule.analysis.requests.parts import PARTS, REQUEST_LAYERS, SERVER
from timecapsule.analysis.waits.explain import MIN_SEGMENT_NS, Waits
from timecapsule.analysis.waits.pieces import no_waits

SERVER_STATES = ("running", "waiting", "asleep", "unknown")
STATE_OF = {"running": "running", "runnable": "waiting", "throttled": "waiting", "asleep": "asleep"}
STEPS = ("syn", "syn_ack", "request", "reply")
"""The journeys that a request's time passes through."""
_PLAIN = [
    *("start_ns", "end_ns", "total_ns", *(f"{part}_ns" for part in PARTS)),
    *("answered", "overlapped", "request_bytes", "reply_bytes", "retransmits"),
    *(f"{step}_journey" for step in STEPS),
]


class Requests:
    """`rows` and `layer_ns` are as `parts.split` gives them, and `rows` has their numbers as `request`."""

    def __init__(
        self,
        rows: pd.DataFrame,
        layer_ns: Array,
        sites: Sites,
        machines: Machines,
        waits: Callable[[], Waits],
    ) -> None:
        self.rows, self.layer_ns = rows, layer_ns
        self._sites, self._machines, self._waits = sites, machines, waits

    def __len__(self) -> int:
        return len(self.rows)

    def involve(self, machine: str) -> Array:
        """Whether each was first seen on this node or VM, or was served there."""
        named = np.array([name == machine for name in self._machines.names] + [False])
        rows = self.rows
        return named[rows["client"]] | named[rows["server"]] | named[rows["read_site"].to_numpy() >> 8]

    @property
    def names(self) -> list[str]:
        """Of the machines that the rows give by number."""
        return self._machines.names

    def last_seen(self, rows: pd.DataFrame) -> dict[str, pd.Categorical]:
        """Where each of these rows, or a lost packet of it, was last seen."""
        sites = self._sites
        site, reason = rows["seen_site"].to_numpy().astype(np.int64), rows["seen_reason"].to_numpy()
        codes, dropped = np.full(len(rows), NONE), reason != NONE
        codes[dropped], distinct = pd.factorize(site[dropped] << 32 | reason[dropped])
        reasons = [
            sites.node(x >> 32).text(Name.REASON, x & LOW_HALF) or "unknown" for x in distinct.tolist()
        ]
        return {
            "last_node": labels(site >> 8, self.names),
            "last_point": labels(site, sites.name),
            "drop_reason": labels(codes, reasons),
        }

    def described(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Some of the rows in the form of docs/python.md, but for the server's states."""
        ends = {end: labels(rows[end].to_numpy(), self.names) for end in ("client", "server")}
        columns = columns_of(rows, ["request", "flow"]) | ends | columns_of(rows, _PLAIN)
        return pd.DataFrame(columns | self.last_seen(rows), rows.index)

    def _server_segment(self, server: int, read: int, written: int) -> Segment:
        sites, name = self._sites, self._machines.names[server]
        start = sites.node(read).name, sites.name[read]
        end = (start[0], "no reply") if written == NONE else (sites.node(written).name, sites.name[written])
        return (
            Segment(UNTRACED, start[0], *start, *end)
            if server == NONE
            else Segment(SERVER, name, *start, *end)
        )

    def server_segments(self, rows: pd.DataFrame) -> tuple[Array, list[Segment]]:
        """What lies between each request's two journeys, as codes into a list."""
        server, read, written = (
            rows[x].to_numpy().astype(np.int64) for x in ("server", "read_site", "writer_site")
        )
        codes, distinct = pd.factorize((server + 1) << 32 | read << 16 | (written + 1))
        ends = (((x >> 32) - 1, x >> 16 & 0xFFFF, (x & 0xFFFF) - 1) for x in distinct.tolist())
        return codes, [self._server_segment(*each) for each in ends]

    def waits(self, rows: pd.DataFrame) -> pd.DataFrame:
        """What the thread that wrote each reply did since the request was read. `journey` is the request."""
        writer, read, written = (rows[name].to_numpy() for name in ("writer_site", "read_ns", "written_ns"))
        if not (long := (writer != NONE) & (written - read >= MIN_SEGMENT_NS)).any():
            return no_waits()
        rows = rows[long]
        codes, segments = self.server_segments(rows)
        names = {"request": "journey", "read_ns": "start", "written_ns": "end", "writer_site": "site"}
        names |= {"writer_cpu": "stamp_cpu", "writer_thread": "stamp_thread"}
        asked = (
            rows[list(names)]
            .rename(columns=names)
            .astype(np.int64)
            .assign(segment=codes, domain=NONE, device=NONE)
        )
        spans = [asked[(rows["server"] != NONE) & (rows["server"] < len(self._machines.nodes))]]
        # Of a VM that was not traced, its host knows only the vCPUs. After the kick it is the backend's turn.
        for vm, (host, device) in self._machines.devices.items():
            inside, node = rows["server"] == vm, self._machines.nodes[host]
            own, kicked, kicker = asked[inside], rows["kicked_ns"][inside], rows["kicker"][inside]
            vcpus, domain = node.vcpu_threads(device), node.domain_behind(device)
            vcpu = kicker.where(kicker > 0, vcpus[0] if len(vcpus) == 1 else 0)
            guest = own.assign(
                end=kicked, stamp_thread=vcpu, stamp_cpu=0, domain=NONE if domain is None else domain
            )
            spans += [guest, own.assign(start=kicked)]
        return self._waits().explain_spans(pd.concat(spans, ignore_index=True), segments)

    @cached_property
    def frame(self) -> pd.DataFrame:
        states = server_states(self.rows, self.waits(self.rows))
        columns = {f"server_{name}_ns": ns for name, ns in zip(SERVER_STATES, states, strict=True)}
        return self.described(self.rows).assign(**columns)

    @cached_property
    def layers(self) -> pd.DataFrame:
        row, part, layer = np.nonzero(self.layer_ns.transpose(2, 0, 1))
        columns = {
            "request": self.rows["request"].to_numpy()[row],
            "part": pd.Categorical.from_codes(part, pd.Index(PARTS)),
            "layer": pd.Categorical.from_codes(layer, pd.Index(REQUEST_LAYERS)),
            "duration_ns": self.layer_ns[part, layer, row],
        }
        return pd.DataFrame(columns)


def server_states(rows: pd.DataFrame, waits: pd.DataFrame) -> Array:
    """[state, request], which add up to `server_ns`.

    Time in which TCP held the reply's earlier bytes is not the server's, and comes off its sleep first.
    """
    ns = np.zeros((len(SERVER_STATES), len(rows)), np.int64)
    if len(waits):
        state = pd.Index(SERVER_STATES).get_indexer(pd.Index(waits["state"].astype(object).map(STATE_OF)))
        request = pd.Index(rows["request"]).get_indexer(waits["journey"])
        np.add.at(ns, (state, request), waits["duration_ns"].to_numpy())
    left = rows["server_ns"].to_numpy().copy()
    for each in ns[:-1]:
        np.minimum(each, left, out=each)
        left -= each
    ns[-1] = left
    return ns
