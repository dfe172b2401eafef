# SPDX-License-Identifier: MIT
"""What tracing adds to a round trip, in instructions. docs/overhead.md has the method."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import timecapsule
from bench.counted import PORT, Counted
from timecapsule.lab import LabError
from timecapsule.lab.config import Hypervisor
from timecapsule.lab.progress import say

SAMPLE = 64
MEGABYTE = 1 << 20
COUNTS = {"udp": 1500, "tcp": 900, "bulk": 45, "taps": 6000}
# bpftrace takes minutes to start, which a hang would waste, and its reader works for each event at once.
BPFTRACE_COUNT = 300
TAPS = (1, 50)

Counts = dict[str, NDArray[np.int64]]


@dataclass(frozen=True)
class Case:
    start: Callable[[Counted], AbstractContextManager[Any]]
    traced: tuple[float, float] | None = None
    """The least and the most complete journeys for each UDP packet, where there are captures."""
    kinds: tuple[str, ...] = ("udp",)


def _recorders(arguments: str, port: int = PORT) -> Callable[[Counted], AbstractContextManager[Any]]:
    return partial(Counted.recorders, arguments=arguments, port=port)


CASES = {
    "baseline": Case(lambda _: nullcontext(), kinds=("udp", "tcp", "bulk", "taps")),
    "idle": Case(Counted.modules),
    "untraced": Case(_recorders("", PORT + 1), (0, 0), ("udp", "taps")),
    "sampled": Case(_recorders(f"--sample {SAMPLE}"), (0.3 / SAMPLE, 2 / SAMPLE)),
    "boundary": Case(_recorders("--points boundary"), (0.99, 1)),
    "default": Case(_recorders(""), (0.99, 1), ("udp", "tcp", "bulk")),
    "bpftrace": Case(Counted.bpftrace),
}


def _packets(count: int) -> int:
    """Requests and replies, with those of the warm-up."""
    return 2 * (count + count // 3)


def _stamps_per_trip(captures: list[Path], kind: str, least: float, most: float) -> float:
    """A tracer that missed its packets would look cheap."""
    trace = timecapsule.load(captures)
    journeys = trace.journeys.join(trace.flows, on="flow")
    complete = (journeys["status"] == "complete").sum()
    share = complete / (len(journeys) if kind == "bulk" else _packets(COUNTS[kind]))
    if not least <= share <= most * 1.01:
        raise LabError(
            f"{kind}: {complete} of {len(journeys)} journeys are complete, which is not as planned"
        )
    return 2 * len(trace.stamps) / _packets(COUNTS[kind])


def _measure(machine: Counted, name: str, kind: str) -> tuple[Counts, float]:
    case, count = CASES[name], BPFTRACE_COUNT if name == "bpftrace" else COUNTS[kind]
    with case.start(machine) as output:
        if kind == "taps":
            return {f"taps_{taps}": machine.trips(kind, count, str(taps)) for taps in TAPS}, 0
        counts = {kind: machine.trips(kind, count)}
    if case.traced:
        return counts, _stamps_per_trip(output, kind, *case.traced)
    return counts, 2 * len(output or ()) / _packets(count)


def _summary(counts: dict[str, NDArray[np.int64]], per: int = 1) -> dict[str, Any]:
    """By case: the tenth percentile, and under further keys the mean and what each adds."""
    tenth = {name: float(np.quantile(each, 0.1)) / per for name, each in counts.items()}
    mean = {name: float(each.mean()) / per for name, each in counts.items()}

    def rounded(figures: dict[str, float]) -> dict[str, float]:
        return {name: round(value, 4 if per > 1 else None) for name, value in figures.items()}

    def added(figures: dict[str, float]) -> dict[str, float]:
        base = figures["baseline"]
        return {
            name: round(100 * (value / base - 1), 2) for name, value in figures.items() if name != "baseline"
        }

    return rounded(tenth) | {
        "mean": rounded(mean),
        "added_percent": added(tenth),
        "mean_added_percent": added(mean),
    }


def measure(hypervisor: Hypervisor) -> dict[str, Any]:
    by_kind: dict[str, Counts] = {}
    stamps = {}
    with Counted(hypervisor) as machine:
        for name, case in CASES.items():
            for kind in case.kinds:
                counts, per_trip = machine.despite_hangs(partial(_measure, machine, name, kind))
                for key, each in counts.items():
                    by_kind.setdefault(key, {})[name] = each
                    say(
                        f"{hypervisor}, {name}, {key}: {np.quantile(each, 0.1):,.0f}; mean {each.mean():,.0f}"
                    )
                if kind == "udp" and per_trip:
                    stamps[name] = round(per_trip, 1)
        return _summary(by_kind["udp"]) | {
            "stamps_per_round_trip": stamps,
            "tcp_round_trip": _summary(by_kind["tcp"]),
            "tcp_bulk_per_byte": _summary(by_kind["bulk"], MEGABYTE),
            "unmatched_packet": {f"taps_{taps}": _summary(by_kind[f"taps_{taps}"]) for taps in TAPS},
            "emulator_hangs": machine.hangs,
        }
