# SPDX-License-Identifier: MIT
"""Choose journeys by flow, direction, time and latency."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import format_ns, parse_duration, printable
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

    def mask(self, trace: Trace, journeys: pd.DataFrame) -> NDArray[np.bool_]:
        keep = np.ones(len(journeys), bool)
        if self.flow:
            keep &= journeys["flow"].isin(_flows(trace.flows, self.flow)).to_numpy()
        if self.direction:
            for column, node in zip(("src_node", "dst_node"), _ends(trace, self.direction), strict=True):
                if node:
                    keep &= (journeys[column] == node).to_numpy()
        if self.from_ns is not None:
            keep &= journeys["start_ns"].to_numpy() >= self.from_ns
        if self.to_ns is not None:
            keep &= journeys["start_ns"].to_numpy() < self.to_ns
        if self.min_latency_ns is not None:
            keep &= journeys["total_ns"].to_numpy() >= self.min_latency_ns
        return keep

    def nothing_found(self, trace: Trace) -> UserError:
        where = trace.folder or ", ".join(trace.nodes)
        if self:
            return UserError(f"{where}: no journey has {self.describe()}; widen the selection")
        return UserError(f"{where}: holds no journey; check that the filter matches the traffic")


def _flows(flows: pd.DataFrame, wanted: str) -> pd.Index:
    """Flows that have every word: a protocol, an address, a port, or an address with its port."""
    words = set(re.sub(r"→|->", " ", wanted.lower()).split())

    def fits(protocol: str, src: str, sport: int, dst: str, dport: int) -> bool:
        ends = [(src, sport), (dst, dport)]
        forms = {
            form.format(a, p) for a, p in ends for form in ("{0}", "{1}", ":{1}", "{0}:{1}", "[{0}]:{1}")
        }
        return words <= forms | {protocol}

    rows = flows[["protocol", "src", "sport", "dst", "dport"]].itertuples(index=False)
    chosen = flows.index[np.array([fits(*row) for row in rows], bool)]
    if chosen.empty:
        known = "; ".join(flows["label"].head(4)) + ("; ..." if len(flows) > 4 else "")
        raise UserError(f"--flow: no flow has {wanted!r}; give a protocol, address or port of: {known}")
    return chosen


def _ends(trace: Trace, wanted: str) -> tuple[str, str]:
    """FROM, FROM:TO or :TO, or a direction as the report spells it."""
    splits = [(wanted[: m.start()], wanted[m.end() :]) for m in re.finditer(r"\s*(:|→|->)\s*", wanted)]
    for ends in [(wanted, ""), *splits]:
        if set(ends) <= {"", *trace.nodes}:
            return ends
    nodes = printable(", ".join(trace.nodes))
    raise UserError(f"--direction: {wanted!r} is not FROM, FROM:TO or :TO with nodes among {nodes}")
