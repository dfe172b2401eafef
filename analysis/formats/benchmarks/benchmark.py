# SPDX-License-Identifier: MIT
"""One shape for the results of every benchmark."""

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Any

from timecapsule.analysis.units import format_ns

LATENCY_KEYS = ("mean", "p50", "p99", "max")
NUMBER = r"(\d+(?:\.\d+)?)(?![.,]?\d)"


@dataclass
class Benchmark:
    """Values are as the tool printed them. What it did not print is None, or is left out of `details`."""

    tool: str
    test: str | None = None
    latency_us: dict[str, float] = field(default_factory=dict)
    round_trip: bool | None = None
    observations: int | None = None
    transactions_per_s: float | None = None
    throughput: float | None = None
    throughput_unit: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        result = dataclasses.asdict(self)
        result["latency_us"] = dict.fromkeys(LATENCY_KEYS) | self.latency_us
        details = result.pop("details")
        return result | details

    def sentence(self) -> str:
        """The result in a line."""
        parts = []
        if shown := [
            f"{key} {format_ns(self.latency_us[key] * 1e3)}" for key in LATENCY_KEYS if key in self.latency_us
        ]:
            parts.append(("round trip " if self.round_trip else "half the round trip ") + ", ".join(shown))
        if self.observations is not None:
            parts.append(f"{self.observations:,} observations")
        if self.transactions_per_s is not None:
            parts.append(f"{self.transactions_per_s:,.2f} transactions/s")
        if "messages_per_s" in self.details:
            parts.append(f"{self.details['messages_per_s']:,} messages/s")
        if self.throughput is not None:
            parts.append(f"throughput {self.throughput:,} ({self.throughput_unit})")
        return " ".join(filter(None, (self.tool, self.test))) + ": " + ("; ".join(parts) or "no result")


def find(pattern: str, text: str) -> float | None:
    """The number where `pattern` has a `#`."""
    match = re.search(pattern.replace("#", r"\s*" + NUMBER), text)
    return number(match[1]) if match else None


def number(text: str) -> float:
    return int(text) if text.lstrip("-").isdigit() else float(text)


def spell_unit(unit: str) -> str:
    """One of netperf's units of throughput."""
    unit = unit.removesuffix("/s").replace("bits", " bit")
    return unit if unit.endswith(")") else f"{unit}/s"


def present(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def combine(runs: list[Benchmark]) -> Benchmark:
    """A file of several runs reads as its first, with all of them under `runs`."""
    first = runs[0]
    if len(runs) == 1:
        return first
    details = first.details | {"runs": [run.as_json() for run in runs]}
    if first.throughput is not None and len({run.throughput_unit for run in runs}) == 1:
        details["throughput_sum"] = round(sum(run.throughput or 0 for run in runs), 6)
        if all("receive_throughput" in run.details for run in runs):
            received = sum(run.details["receive_throughput"] for run in runs)
            details["receive_throughput_sum"] = round(received, 6)
    note = f"The file holds {len(runs)} runs. These figures are the first's; `runs` has each."
    return dataclasses.replace(first, details=details, notes=[*first.notes, note])
