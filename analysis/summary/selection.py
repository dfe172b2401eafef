# SPDX-License-Identifier: MIT
"""Choose journeys by flow, direction, time and latency."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.formats.flows import Flows
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import format_ns, parse_duration, printable
from timecapsule.analysis.window import Window
from timecapsule.errors import UserError


@dataclass(frozen=True)
class Selection:
    flow: str | None = None
    direction: str | None = None
    from_ns: int | None = None
    to_ns: int | None = None
    min_latency_ns: int | None = None

    @classmethod
    def parse(
        cls,
        flow: str | None,
        direction: str | None,
        since: str | None,
        until: str | None,
        latency: str | None,
    ) -> "Selection":
        typed = {"--from": since, "--to": until, "--min-latency": latency}
        start, end, least = (None if v is None else parse_duration(v, option) for option, v in typed.items())
        if start is not None and end is not None and start >= end:
            raise UserError(
                f"--from {since} is not before --to {until}; both count from the recording's start"
            )
        return cls(flow, direction, start, end, least)

    def __bool__(self) -> bool:
        return self != Selection()

    def describe(self) -> str:
        times = {"from": self.from_ns, "to": self.to_ns, "latency at least": self.min_latency_ns}
        parts = [
            f"{key} {text}" for key, text in (("flow", self.flow), ("direction", self.direction)) if text
        ]
        return ", ".join(parts + [f"{key} {format_ns(ns)}" for key, ns in times.items() if ns is not None])

    def _by_flow_and_time(self, trace: Trace, rows: pd.DataFrame) -> NDArray[np.bool_]:
        keep = np.ones(len(rows), bool)
        if self.flow:
            keep &= _flows(trace.flow_table, self.flow)[rows["flow"]]
        if self.from_ns is not None:
            keep &= rows["start_ns"].to_numpy() >= self.from_ns
        if self.to_ns is not None:
            keep &= rows["start_ns"].to_numpy() < self.to_ns
        if self.min_latency_ns is not None:
            keep &= rows["total_ns"].to_numpy() >= self.min_latency_ns
        return keep

    def mask(self, trace: Trace, journeys: pd.DataFrame) -> NDArray[np.bool_]:
        keep = self._by_flow_and_time(trace, journeys)
        if self.direction:
            src, dst = _ends(trace, self.direction)
            for column, end, form in (("src_node", src, "{} → .*"), ("dst_node", dst, ".* → {}")):
                if end in trace.nodes:
                    keep &= (journeys[column] == end).to_numpy()
                elif end:
                    keep &= journeys["direction"].str.fullmatch(form.format(re.escape(end))).to_numpy(bool)
        return keep

    def request_mask(self, trace: Trace, window: Window) -> NDArray[np.bool_]:
        """A request goes both ways, so a direction only has to fit its two ends."""
        table = window.request_table
        keep = self._by_flow_and_time(trace, table.rows)
        for end in filter(None, _ends(trace, self.direction) if self.direction else ()):
            keep &= table.involve(end)
        return keep

    def nothing_found(self, trace: Trace, what: str = "journey") -> UserError:
        where = trace.folder or ", ".join(trace.nodes)
        if self:
            return UserError(f"{where}: no {what} has {self.describe()}; widen the selection")
        if what != "journey":
            return UserError(
                f"{where}: holds no {what}, which needs replies and no sampling; leave out --requests"
            )
        return UserError(f"{where}: holds no journey; check that the filter matches the traffic")


def _flows(flows: Flows, wanted: str) -> NDArray[np.bool_]:
    """Flows that have every word: a protocol, an address, a port, or an address with its port."""
    addresses = {address: code for code, address in enumerate(flows.addresses) if address}
    chosen = np.ones(len(flows), bool)
    for word in re.sub(r"→|->", " ", wanted.lower()).split():
        address, _, port = word.rpartition(":")
        fits = flows.are(word) if word in flows.protocols else np.zeros(len(flows), bool)
        for codes, ports in ((flows.src, flows.sport), (flows.dst, flows.dport)):
            fits |= codes == addresses.get(word, -1)
            if re.fullmatch(r"0|[1-9][0-9]{0,4}", port):
                at_address = codes == addresses.get(address.removeprefix("[").removesuffix("]"), -1)
                fits |= (ports == int(port)) & (at_address | (not address))
        chosen &= fits
    if not chosen.any():
        known = "; ".join(map(flows.label, range(min(len(flows), 4)))) + ("; ..." if len(flows) > 4 else "")
        raise UserError(f"--flow: no flow has {wanted!r}; give a protocol, address or port of: {known}")
    return chosen


def _ends(trace: Trace, wanted: str) -> tuple[str, str]:
    """FROM, FROM:TO or :TO, or a direction as the report spells it."""
    splits = [(wanted[: m.start()], wanted[m.end() :]) for m in re.finditer(r"\s*(:|→|->)\s*", wanted)]
    known = dict.fromkeys([*trace.nodes, *(vm for node in trace.nodes.values() for vm in node.guests)])
    for ends in [(wanted, ""), *splits]:
        if set(ends) <= {"", *known}:
            return ends
    nodes = printable(", ".join(known))
    raise UserError(f"--direction: {wanted!r} is not FROM, FROM:TO or :TO with nodes among {nodes}")
