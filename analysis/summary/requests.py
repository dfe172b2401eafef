# SPDX-License-Identifier: MIT
"""What a report keeps about requests. The unanswered count too, for as long as they were waited for."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray

from timecapsule.analysis.arrays import Array, texts
from timecapsule.analysis.journeys.sites import Segment
from timecapsule.analysis.requests.pairing import STREAM_BYTES
from timecapsule.analysis.requests.parts import PARTS, REQUEST_LAYERS, SERVER
from timecapsule.analysis.requests.table import SERVER_STATES, STEPS, server_states
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.detail import renamed_segment, renamed_waits
from timecapsule.analysis.summary.direction import REQUEST, Direction, DirectionBuilder, size_class
from timecapsule.analysis.summary.distribution import Distribution
from timecapsule.analysis.summary.request import Request, keep_slowest_requests, slowest_requests
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.window import Window

SLOWEST = 5


class LastSeen(NamedTuple):
    node: str
    point: str
    reason: str


@dataclass
class RequestSummary:
    direction: Direction | None = None
    """Its sample's `journey` is the request's number, and its waits are those of the servers.

    Further columns: each part as PART_part, each step as STEP_journey, size, stream, answered, example (a
    journey), and segment (a place in `segments`). Where it or a lost packet of it was last seen: node, point,
    reason, `on` which machine.
    """
    segments: list[Segment] = field(default_factory=list)
    """The servers'."""
    counts: Counter[str] = field(default_factory=Counter)
    """unanswered, overlapped, datagrams, and tcp, which leaves out those that are whole streams"""
    unpaired: Counter[str] = field(default_factory=Counter)
    parts: dict[str, Distribution] = field(default_factory=lambda: defaultdict(Distribution))
    layer_sums: NDArray[np.int64] = field(
        default_factory=lambda: np.zeros((len(PARTS), len(REQUEST_LAYERS)), np.int64)
    )
    server_sums: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(SERVER_STATES)))
    last_seen: Counter[LastSeen] = field(default_factory=Counter)
    """Of the unanswered."""
    inside: dict[str, Distribution] = field(default_factory=lambda: defaultdict(Distribution))
    """By untraced VM: from the tap into it to the tap out of it."""
    slowest: list[Request] = field(default_factory=list)
    _builder: DirectionBuilder = field(default_factory=lambda: DirectionBuilder(REQUEST))

    @property
    def count(self) -> int:
        return self._builder.total.count

    def add(self, trace: Trace, window: Window, keep: NDArray[np.bool_], budget: int, names: Names) -> None:
        self.unpaired += window.unpaired
        if not keep.any():
            return
        table = window.request_table
        rows, ns = (
            (table.rows, table.layer_ns) if keep.all() else (table.rows[keep], table.layer_ns[:, :, keep])
        )
        answered, tcp, server = (rows[name].to_numpy() for name in ("answered", "tcp", "server"))
        stream = rows["request_bytes"].to_numpy() + rows["reply_bytes"].to_numpy() > STREAM_BYTES
        kinds = {"overlapped": rows["overlapped"].to_numpy(), "tcp": tcp & ~stream, "datagrams": ~tcp}
        self.counts.update({name: int(x.sum()) for name, x in (kinds | {"unanswered": ~answered}).items()})
        if not answered.all():
            places = pd.DataFrame(table.last_seen(rows[~answered])).astype(object).fillna("")
            for place, count in places.value_counts().items():
                self.last_seen[LastSeen(*map(names.name, place))] += count  # type: ignore[call-overload]
        self.layer_sums += ns.sum(axis=2)
        for part in PARTS:
            self.parts[part].add(rows[f"{part}_ns"].to_numpy())
        for vm in np.unique(server[(server >= len(trace.nodes)) & answered]).tolist():
            own = rows["server_ns"].to_numpy()[(server == vm) & answered]
            self.inside[names.name(table.names[vm])].add(own)

        layers = {f"{layer}_ns": each for layer, each in zip(REQUEST_LAYERS, ns.sum(axis=0), strict=True)}
        times = {name: rows[name].to_numpy() for name in ("start_ns", "total_ns")}
        picked = self._builder.add_journeys(times | layers, budget) >= 0
        self._describe_sample(window, rows[picked], names)
        to_beat = self.slowest[-1].total_ns if len(self.slowest) == SLOWEST else -1
        rivals = keep & (table.rows["total_ns"].to_numpy() > to_beat)
        found = slowest_requests(trace, window, rivals, SLOWEST, names)
        self.slowest = keep_slowest_requests(self.slowest + found, SLOWEST)

    def _describe_sample(self, window: Window, rows: pd.DataFrame, names: Names) -> None:
        table, builder = window.request_table, self._builder
        codes, segments = table.server_segments(rows)
        for segment in (segments := [renamed_segment(each, names) for each in segments]):
            self.segments += [] if segment in self.segments else [segment]
        places = table.last_seen(rows)
        seen = {"node": "last_node", "point": "last_point", "reason": "drop_reason"}
        sample, lost = builder.samples[-1], rows["seen_journey"].to_numpy()
        asked, replied = rows["request_bytes"].to_numpy(), rows["reply_bytes"].to_numpy()
        sample.update(
            journey=rows["request"].to_numpy(),
            example=np.where(lost < 0, rows["request_journey"].to_numpy(), lost),
            answered=rows["answered"].to_numpy(),
            size=size_class(asked + replied) * 2 + (rows["connect_ns"].to_numpy() > 0),
            segment=np.array([self.segments.index(each) for each in segments])[codes],
            on=_texts(rows["seen_on"].to_numpy(), table.names, names),
            stream=replied > STREAM_BYTES,
            error_ns=np.zeros(len(rows)),
            **{f"{part}_part": rows[f"{part}_ns"].to_numpy() for part in PARTS},
            **{f"{step}_journey": rows[f"{step}_journey"].to_numpy() for step in STEPS},
            **{key: _texts(places[x].codes, places[x].categories, names) for key, x in seen.items()},
        )
        waits = table.waits(rows)
        self.server_sums += server_states(rows, waits) @ sample["weight"]
        if len(waits):
            builder.waits.append(renamed_waits(waits, {}, names))

    def finish(self) -> None:
        if self.count:
            self.direction = self._builder.finish()
            self.direction.sample = self.direction.sample.sort_values(
                "start_ns", kind="stable", ignore_index=True
            )

    @property
    def server_means(self) -> dict[str, float]:
        """The servers' mean time in each state."""
        shares = self.server_sums / max(self.server_sums.sum(), 1)
        return dict(zip(SERVER_STATES, (shares * self.parts[SERVER].mean).tolist(), strict=True))


def _texts(codes: Array, known: Iterable[str], names: Names) -> ExtensionArray:
    return texts(codes, [*map(names.name, known), ""])
