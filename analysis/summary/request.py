# SPDX-License-Identifier: MIT
"""Single requests, part by part."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from timecapsule.analysis.arrays import largest
from timecapsule.analysis.requests.parts import PARTS, REQUEST_LAYERS
from timecapsule.analysis.requests.table import SERVER_STATES, server_states
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.detail import by_journey, main_stack, renamed_waits, wait_notes
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import counted, format_ns
from timecapsule.analysis.waits import sockets
from timecapsule.analysis.window import Window

JOURNEYS_OF = {"connect": ("syn", "syn_ack"), "request": ("request",), "server": (), "reply": ("reply",)}


@dataclass(frozen=True)
class Part:
    part: str
    duration_ns: int
    layers: dict[str, int]
    journeys: list[int]
    """Those that its time passes through."""


@dataclass(frozen=True)
class Request:
    request: int
    flow: str
    client: str
    server: str | None
    answered: bool
    start_ns: int
    total_ns: int
    request_bytes: int
    reply_bytes: int
    retransmits: int
    parts: list[Part]
    server_states: dict[str, int]
    tcp: list[dict[str, Any]]
    """For each end that was traced, its socket's last state before the request ended."""
    notes: list[str]

    def title(self) -> str:
        took = f"{format_ns(self.total_ns)} at {self.start_ns / 1e9:.3f} s"
        ends = f"{self.client} → {self.server}" if self.server else f"from {self.client}"
        return f"Request {self.request}: {took}, {ends}{'' if self.answered else ', unanswered'}"


def keep_slowest_requests(requests: list[Request], count: int) -> list[Request]:
    return sorted(requests, key=lambda one: (-one.total_ns, one.request))[:count]


def slowest_requests(
    trace: Trace, window: Window, keep: ArrayLike, count: int, names: Names
) -> list[Request]:
    """The slowest among those of the window's requests, in no order."""
    table, at = window.request_table, np.flatnonzero(keep)
    if not len(at):
        return []
    at = at[largest(table.rows["total_ns"].to_numpy()[at], count)]
    rows = table.rows.iloc[at]
    waits = table.waits(rows)
    states, waits_of = server_states(rows, waits), by_journey(renamed_waits(waits, {}, names))
    flows, found = trace.flow_table, []
    sampled = sockets.tcp_states(window.source, flows, fresh=False)
    for number, row in enumerate(
        table.described(rows).astype(object).replace({np.nan: None}).to_dict("records")
    ):
        own = waits_of.get(row["request"], [])
        notes = [f"In the server: {'; '.join(said)}."] if (said := wait_notes(own, row["server_ns"])) else []
        if stack := main_stack(own, row["server_ns"]):
            notes.append(f"In the kernel: {' < '.join(stack)}.")
        plain = ("request", "answered", "start_ns", "total_ns", "request_bytes", "reply_bytes", "retransmits")
        found.append(
            Request(
                **{key: row[key] for key in plain},
                flow=names.name(flows.label(row["flow"])),
                client=names.name(row["client"]),
                server=row["server"] and names.name(row["server"]),
                parts=list(_parts(row, table.layer_ns[:, :, at[number]])),
                server_states=dict(zip(SERVER_STATES, states[:, number].tolist(), strict=True)),
                tcp=_last_states(sampled, row, flows.reverse[row["flow"]], names),
                notes=[*map(names.name, _notes(row)), *notes],
            )
        )
    return found


def _parts(row: dict[Any, Any], ns: np.ndarray) -> Iterator[Part]:
    for part, own in zip(PARTS, ns.tolist(), strict=True):
        journeys = [number for step in JOURNEYS_OF[part] if (number := row[f"{step}_journey"]) >= 0]
        layers = {layer: each for layer, each in zip(REQUEST_LAYERS, own, strict=True) if each}
        yield Part(part, row[f"{part}_ns"], layers, journeys)


def _last_states(
    states: pd.DataFrame, row: dict[Any, Any], reverse: int, names: Names
) -> list[dict[str, Any]]:
    """`limit` is what most often held the sender back during the request."""
    flow, time = states["flow"].to_numpy(), states["time_ns"].to_numpy()
    before = np.isin(flow, [row["flow"], reverse]) & (flow >= 0) & (time <= row["end_ns"])
    found = []
    for node, own in states[before].groupby("node", observed=True) if before.any() else ():
        last, during = own.iloc[-1], own["limit"][own["time_ns"] >= row["start_ns"]]
        limits = during[during != sockets.LIMITS[0]]
        found.append(
            {
                "node": names.name(str(node)),
                "limit": str(limits.mode()[0]) if len(limits) else sockets.LIMITS[0],
            }
            | {key: int(last[key]) for key in ("time_ns", "rtt_ns", "cwnd", "window", "retransmits")}
        )
    return found


def _notes(row: dict[Any, Any]) -> Iterator[str]:
    if row["last_node"]:
        place = f"{row['last_node']} {row['last_point']}" + (
            f" ({row['drop_reason']})" if row["drop_reason"] else ""
        )
        yield (
            f"A packet that it waited for got no further than {place}."
            if row["answered"]
            else f"It was last seen at {place}."
        )
    if row["retransmits"]:
        yield f"TCP sent {counted(row['retransmits'], 'packet')} of it again."
    if row["overlapped"]:
        yield "The client wrote while a reply was on its way, so this may be several requests."
