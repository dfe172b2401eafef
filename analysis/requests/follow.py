# SPDX-License-Identifier: MIT
"""Follows a run's requests from window to window."""

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array
from timecapsule.analysis.formats.flows import Flows
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.journeys.assembly import Assembly
from timecapsule.analysis.journeys.ends import Machines
from timecapsule.analysis.requests.packets import NEVER, NONE
from timecapsule.analysis.requests.pairing import Paired, Pairing
from timecapsule.analysis.requests.parts import split
from timecapsule.analysis.requests.reading import Channels, read_closes, read_packets


class Follower:
    def __init__(self, flows: Flows, machines: Machines, ends_ns: list[int], covered: Array) -> None:
        """`ends_ns` is when each node's recording ended, and `covered` has the spans that all recorded."""
        self._channels, self._pairing = Channels(flows), Pairing(flows)
        self._machines, self._covered, self._count = machines, covered, 0
        closes = [
            any(row["name"] == Point.TCP_CLOSE and row.get("state") == "on" for row in node.points)
            for node in machines.nodes
        ]
        self._watched = np.where(closes, ends_ns, NEVER)

    def add(
        self, assembly: Assembly, rows: Array, journey: Array, layers: Array, horizon_ns: float
    ) -> tuple[pd.DataFrame, Array, Paired]:
        """The requests that these journeys end, as `parts.split` gives them."""
        packets = read_packets(assembly, rows, journey, layers, self._channels, self._machines)
        seen = within(self._covered, packets.start, packets.end)
        cut = int((~seen & packets.asks & (packets.journey != NONE)).sum())
        packets = packets if seen.all() else packets.where(seen)
        paired = self._pairing.add(packets + read_closes(assembly, packets, self._channels), horizon_ns)
        watched = np.where(
            self._watched == NEVER, NEVER, np.minimum(self._watched, int(min(horizon_ns, NEVER)))
        )
        parts = [split(*part, self._machines, watched) for part in paired.parts]
        paired.parts.clear()
        found, ns = parts[0]
        if len(parts) > 1:
            found = pd.concat([part[0] for part in parts], ignore_index=True)
            ns = np.concatenate([part[1] for part in parts], axis=2)
        start = found["start_ns"].to_numpy()
        whole = within(self._covered, start, found["end_ns"].to_numpy())
        paired.unpaired["cut"] += cut + int((~whole).sum())
        if not whole.all() or (start[1:] < start[:-1]).any():
            order = np.flatnonzero(whole)[np.argsort(start[whole], kind="stable")]
            found, ns = found.take(order).reset_index(drop=True), ns[:, :, order]
        self._count += len(found)
        return found.assign(request=np.arange(self._count - len(found), self._count)), ns, paired


def within(spans: Array, start: Array, end: Array) -> Array:
    """Whether each stretch lies inside one of the spans, which are rows of a start and an end, in order."""
    if not len(spans):
        return np.zeros(len(start), bool)
    span = spans[:, 0].searchsorted(start, "right") - 1
    return (span >= 0) & (end <= spans[span, 1])
