# SPDX-License-Identifier: MIT
"""What tracing adds to a round trip, in instructions. docs/overhead.md has the method."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import tracers
from bench.counted import OTHER_PORT, PORT, Counted, Traffic
from timecapsule.lab import LabError
from timecapsule.lab.config import Hypervisor
from timecapsule.lab.progress import say

SAMPLE = 64
MEGABYTE = 1 << 20
# The most that a megabyte over TCP adds to what a tracer sees.
BULK_PACKETS = 400

MIX = {
    "udp": Traffic("udp"),
    "udp_ipv6": Traffic("udp", ipv6=True),
    "udp_1200": Traffic("large"),
    "tcp": Traffic("tcp"),
    "short_flows": Traffic("flows"),
    "udp_after_bulk": Traffic("udp", after_bulk=True),
}
TAPS = {f"taps_{taps}": Traffic("taps", 6000, taps=taps) for taps in (1, 50)}
TRAFFIC = MIX | TAPS | {"bulk": Traffic("bulk", 45)}


@dataclass(frozen=True)
class Case:
    start: Callable[[Counted], AbstractContextManager[tracers.Seen]]
    kinds: tuple[str, ...] = ("udp",)
    followed: tuple[float, float] = (0.99, 1.01)
    """The least and the most of the packets that the tracer should follow to their read."""
    port: int = PORT


def _recorders(arguments: str) -> Callable[[Counted], AbstractContextManager[tracers.Seen]]:
    return partial(tracers.recorders, arguments=arguments)


CASES = {
    "baseline": Case(tracers.nothing, (*TRAFFIC,), (0, 0)),
    "idle": Case(tracers.modules, followed=(0, 0)),
    "untraced": Case(tracers.recorders, (*MIX, *TAPS), (0, 0), OTHER_PORT),
    "sampled": Case(_recorders(f"--sample {SAMPLE}"), followed=(0.3 / SAMPLE, 2 / SAMPLE)),
    "boundary": Case(_recorders("--points boundary")),
    "default": Case(tracers.recorders, (*MIX, "bulk")),
    "keyed": Case(_recorders("--carry none")),
    "always_on": Case(tracers.always_on, ("udp", "tcp")),
    "untraced_no_sched": Case(_recorders("--no-sched"), followed=(0, 0), port=OTHER_PORT),
    "peer": Case(partial(tracers.peer, scheduler=True), (*MIX,)),
    "peer_untraced": Case(partial(tracers.peer, scheduler=False), (*MIX,), (0, 0), OTHER_PORT),
    "peer_direct": Case(partial(tracers.peer, scheduler=True, direct=True)),
    "ftrace": Case(tracers.ftrace),
}


@dataclass(frozen=True)
class Result:
    counts: NDArray[np.int64]
    seen: tracers.Seen


Results = dict[str, Result]
"""By case."""


def run_case(machine: Counted, name: str, kind: str) -> Result:
    case, traffic = CASES[name], TRAFFIC[kind]
    with case.start(machine) as seen:
        counts = machine.trips(traffic, case.port)
    # A tracer that missed its packets would look cheap. Each megabyte is at least 16 skbs.
    least, most = (share * traffic.trips * (16 if kind == "bulk" else 2) for share in case.followed)
    if seen.packets < least or (kind != "bulk" and seen.packets > most + BULK_PACKETS * traffic.after_bulk):
        raise LabError(f"{name}, {kind}: followed {seen.packets}, not {least:.0f} to {most:.0f}")
    tenth, mean = np.quantile(counts, 0.1), counts.mean()
    say(f"{machine.config.hypervisor}, {name}, {kind}: {tenth:,.0f}; mean {mean:,.0f}")
    return Result(counts, seen)


def _added(figures: dict[str, float]) -> dict[str, float]:
    base = figures["baseline"]
    return {name: round(100 * (value / base - 1), 2) for name, value in figures.items() if name != "baseline"}


def _summary(results: Results, per: int = 1) -> dict[str, Any]:
    """By case: the tenth percentile, and under further keys the mean and what each adds."""
    tenth = {name: float(np.quantile(each.counts, 0.1)) / per for name, each in results.items()}
    mean = {name: float(each.counts.mean()) / per for name, each in results.items()}

    def rounded(figures: dict[str, float]) -> dict[str, float]:
        return {name: round(value, 4 if per > 1 else None) for name, value in figures.items()}

    return rounded(tenth) | {
        "mean": rounded(mean),
        "added_percent": _added(tenth),
        "mean_added_percent": _added(mean),
    }


def _mixed(results: Results, traffic: Traffic) -> dict[str, Any]:
    """By case the mean, and under further keys what follows from it."""
    mean = {name: float(each.counts.mean()) for name, each in results.items()}
    written = results["default"].seen.written
    return {name: round(value) for name, value in mean.items()} | {
        "added_percent": _added(mean),
        "default_to_peer": round((mean["default"] - mean["baseline"]) / (mean["peer"] - mean["baseline"]), 2),
        "bytes_per_packet": {role: round(size / traffic.trips / 2) for role, size in written.items()},
    }


def measure(hypervisor: Hypervisor) -> dict[str, Any]:
    results: dict[str, Results] = {kind: {} for kind in TRAFFIC}
    with Counted(hypervisor) as machine:
        for name, case in CASES.items():
            for kind in case.kinds:
                results[kind][name] = machine.despite_hangs(partial(run_case, machine, name, kind))
    stamps = {name: each.seen.stamps / MIX["udp"].trips for name, each in results["udp"].items()}
    return _summary(results["udp"]) | {
        "mix": {kind: _mixed(results[kind], traffic) for kind, traffic in MIX.items()},
        "stamps_per_round_trip": {name: round(count, 1) for name, count in stamps.items() if count},
        "tcp_round_trip": _summary(results["tcp"]),
        "tcp_bulk_per_byte": _summary(results["bulk"], MEGABYTE),
        "unmatched_packet": {kind: _summary(results[kind]) for kind in TAPS},
        "emulator_hangs": machine.hangs,
    }
