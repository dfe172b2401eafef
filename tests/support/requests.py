# SPDX-License-Identifier: MIT
"""The lab's scenarios of slow requests, the finding of each, and how the client's own times compare.

    python -m tests.support.requests NAME

runs one and keeps it in report/requests/, whatever its result.
"""

import csv
import re
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

import timecapsule
from tests.support.faults import Fault, pack
from tests.support.kept import REQUESTS
from timecapsule.analysis.report.model import build
from timecapsule.analysis.summary.selection import Selection
from timecapsule.cli.run.scenarios import find_scenario, run_scenario
from timecapsule.lab import LabConfig, using_lab

_LINE = re.compile(r"^(reply|gave up) ([\d.]+) (m?s)(?:, port (\d+))?$", re.MULTILINE)
CLOCK_SLACK = 1.003
"""The client reads its kernel's clock and we the TSC. Their rates differ a little in the emulated lab."""


@dataclass(frozen=True)
class Case:
    fault: Fault
    says: str
    """A pattern for the first finding's words."""
    times_its_connect: bool = True
    or_else: str | None = None
    """Another cause that is as true."""


CASES = {
    "listen-overflow": Case(Fault("accept-queue", "guest-b", culprit="port 11111, backlog 1"), "was full"),
    "mtu-blackhole": Case(
        Fault("size-loss", "host-a", "host-a nic.transmit → .*"),
        "1,440 bytes .* vanished, .* 64 bytes passed",
    ),
    "nagle-delack": Case(
        Fault("tcp-held-back", "guest-b", culprit="Nagle or cork", size_ms=40), "Nagle", False
    ),
    "slow-handler": Case(Fault("slow-server", "guest-b", size_ms=400), r"asleep for [34]\d\d ms", False),
    "host-only": Case(Fault("slow-server", "guest-b", size_ms=400), "inside guest-b"),
    "guests-only": Case(Fault("steal", "guest-b", size_ms=150), "hypervisor of guest-b"),
    "nginx-limit-req": Case(Fault("slow-server", "guest-b", size_ms=500), "nginx was asleep"),
    "nginx-backlog": Case(Fault("accept-queue", "guest-b", culprit="port 11111, backlog 1"), "was full"),
    # Redis reads all its ready sockets before it replies, so the slow command can also come after a read.
    "redis-slow-command": Case(
        Fault("slow-reader", "guest-b", size_ms=400), "redis-server was asleep", or_else="slow-server"
    ),
}


def beside_the_client(trace, output, times_its_connect):
    """A row for each line of the client's, with its request: by port, or else in order."""
    lines = pd.DataFrame(_LINE.findall(output), columns=["word", "time", "unit", "port"])
    lines["theirs"] = lines["time"].astype(float) * lines["unit"].map({"ms": 1e6, "s": 1e9})
    requests = trace.requests.sort_values("start_ns", ignore_index=True)
    assert len(requests) == len(lines) > 0, f"{len(requests)} requests, and the client made {len(lines)}"
    requests["ours"] = requests["total_ns"] - requests["connect_ns"] * (not times_its_connect)
    if (lines["port"] != "").all():
        requests["port"] = trace.flows["sport"][requests["flow"]].to_numpy().astype(str)
        for frame in (lines, requests):
            frame["use"] = frame.groupby("port").cumcount()
        return lines.merge(requests, how="left", on=["port", "use"])
    return lines.join(requests)


def _disagreement(trace, output, case):
    if '"test"' in output:
        return _with_redis(trace, output)
    both = beside_the_client(trace, output, case.times_its_connect)
    outside = both["theirs"] - both["ours"]
    if (both["answered"] != (both["word"] == "reply")).any():
        return "another request is unanswered than the client says"
    if (longer := both[both["ours"] > both["theirs"] * CLOCK_SLACK]).size:
        return f"longer than the client saw:\n{longer[['theirs', 'ours']]}"
    # The client's own code runs outside our points, in a guest that is emulated twice over.
    return f"{outside.median():.0f} ns are outside our points" if outside.median() > 20e6 else None


def _with_redis(trace, output):
    """redis-benchmark gives only percentiles. It first asks for the server's settings."""
    (row,) = csv.DictReader(output[output.index('"test"') :].splitlines())
    requests = trace.requests.sort_values("start_ns").iloc[1:]
    ours = (requests["total_ns"] - requests["connect_ns"]).to_numpy()
    if len(ours) != 600 or not requests["answered"].all():
        return f"{len(ours)} requests, and the client made 600"
    # Not the maximum, which is one request's: the client can lose its CPU between its clock and its send.
    figures = {"avg": ours.mean()} | {f"p{rank}": np.percentile(ours, rank) for rank in (50, 95, 99)}
    gaps = {key: float(row[f"{key}_latency_ms"]) * 1e6 - ns for key, ns in figures.items()}
    return f"the client's figures differ by {gaps}" if max(map(abs, gaps.values())) > 20e6 else None


def objection(name, run):
    """What is wrong with the analysis of a scenario's run, if anything."""
    case, trace = CASES[name], timecapsule.load(run)
    findings = build(trace, Selection()).findings
    other = case.or_else and findings and findings[0].cause == case.or_else
    if wrong := (replace(case.fault, cause=case.or_else) if other else case.fault).objection(findings):
        return wrong
    if not re.search(case.says, words := " ".join([findings[0].what, *findings[0].evidence])):
        return f"it says: {words}"
    if name.endswith("-only"):
        return None
    return _disagreement(trace, next(run.rglob("client.txt")).read_text(), case)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, using_lab(LabConfig()) as lab:
        run_scenario(lab, find_scenario(sys.argv[1]), Path(folder, "run"), report=False)
        pack(Path(folder, "run"), REQUESTS / f"{sys.argv[1]}.tar.xz", "workload/client.txt")
        sys.exit(objection(sys.argv[1], Path(folder, "run")))
