# SPDX-License-Identifier: MIT
"""What TCP's sockets said of themselves: their state, and their listeners' queues."""

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, labels
from timecapsule.analysis.formats.flows import Flows
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.formats.records import HELD_BACK, LOW_HALF, high_half
from timecapsule.analysis.journeys.groups import Source

LIMITS = ("application", *HELD_BACK)
"""What kept a sender from sending more. The first means that it had nothing more."""


def _events(source: Source, flows: Flows, point: str, fresh: bool) -> tuple[pd.DataFrame, Array]:
    batch = source.batch
    at = batch.events_of(point, fresh)
    records, time = batch.take(at), np.empty(len(at), np.int64)
    for node, part in batch.by_node(at):
        time[part] = source.fit.ns(node, records["tsc"][part])
    nodes = labels(batch.site[at] >> 8, [each.name for each in batch.nodes])
    return pd.DataFrame({"time_ns": time, "node": nodes, "flow": flows.find(records["b"])}), records


def tcp_states(source: Source, flows: Flows, fresh: bool = True) -> pd.DataFrame:
    """Without `fresh`, also the last that the window before had."""
    frame, records = _events(source, flows, Point.TCP_STATE, fresh)
    frame = frame.assign(
        rtt_ns=high_half(records["id"]) * 1000,
        cwnd=high_half(records["c"]),
        window=records["id"] & LOW_HALF,
        retransmits=records["c"] & LOW_HALF,
        limit=pd.Categorical.from_codes(np.minimum(records["a"], len(LIMITS) - 1), pd.Index(LIMITS)),
    )
    return frame.sort_values("time_ns", kind="stable", ignore_index=True)


def accepts(source: Source, flows: Flows) -> pd.DataFrame:
    """A row for each connection that was taken from a listener's queue."""
    frame, records = _events(source, flows, Point.TCP_ACCEPTED, fresh=True)
    hertz = frame["node"].astype(object).map({node.name: node.tsc_hz for node in source.batch.nodes})
    return frame.assign(waited_ns=(records["c"] * 1e9 / hertz.to_numpy(float)).astype(np.int64))


def overflows(source: Source, flows: Flows) -> pd.DataFrame:
    """A row for each packet that a listener refused."""
    frame, records = _events(source, flows, Point.TCP_OVERFLOW, fresh=True)
    return frame.assign(port=records["id"] & 0xFFFF, backlog=records["c"] & LOW_HALF)
