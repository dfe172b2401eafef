# SPDX-License-Identifier: MIT
"""Helpers for tests that use the lab."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from timecapsule.analysis.findings.causes import DUPLICATE_REASONS
from timecapsule.cli.experiment.file import parse_experiment
from timecapsule.cli.run.runner import RunOptions, run_experiment
from timecapsule.lab import Lab, LabConfig

KVM = LabConfig()
KVM_612 = LabConfig(kernel="6.12")
XEN = LabConfig(hypervisor="xen")
LIBVIRT = LabConfig(libvirt=True)

# A run between the hosts is quicker, as the guests are emulated twice over.
HOST_NODES = {"host-a": {"ssh": "host-a"}, "host-b": {"ssh": "host-b"}}
NODES = HOST_NODES | {
    "guest-a": {"ssh": "guest-a", "host": "host-a"},
    "guest-b": {"ssh": "guest-b", "host": "host-b"},
}


def label(config: LabConfig) -> str:
    return "-".join(str(config).replace("hypervisor ", "").replace("kernel ", "").replace(",", "").split())


def on(*configs: LabConfig, soak: tuple[LabConfig, ...] = ()) -> pytest.MarkDecorator:
    """Run a test in a lab of each configuration; in those of `soak` only with `make soak`."""
    marked = [pytest.param(config, marks=pytest.mark.soak) for config in soak]
    return pytest.mark.parametrize("lab_config", [*configs, *marked], ids=label)


def run_in(lab: Lab, out: Path, during: Any = None, **keys: Any) -> Path:
    """Run the experiment with these keys, by default on the four nodes, without the report."""
    experiment = parse_experiment({"nodes": NODES, **keys})
    options = RunOptions(ssh_config=lab.ssh_config, modules=lab.modules(), during=during, report=False)
    run_experiment(experiment, out, options)
    return out


@contextmanager
def background(lab: Lab, node: str, command: str, ready: str) -> Iterator[None]:
    """Keep a server running for the block, which begins once it has printed a line with `ready`."""
    with lab.start(node, f"{command} 2>&1 & read _; kill $!; wait") as server:
        assert any(ready in line for line in server.stdout), f"{command} did not start"
        try:
            yield
        finally:
            server.communicate(timeout=60)


def exchange(lab: Lab, node: str) -> str:
    """The command that runs programs/exchange.py on a node."""
    lab.push(node, Path(__file__).parents[1] / "lab/programs/exchange.py", "/tmp/exchange.py")
    return "python3 -S /tmp/exchange.py"


def capsules(pcap: Path, port: int) -> list[tuple[int, bytes]]:
    """For each IPv4 frame of this port that has a capsule behind its datagram: the protocol, and that."""
    data, at, found = pcap.read_bytes(), 24, []
    while at < len(data):
        (length,) = struct.unpack_from("<I", data, at + 8)
        frame, at = data[at + 16 : at + 16 + length], at + 16 + length
        if frame[12:14] == b"\x08\x00" and port.to_bytes(2) in (frame[34:36], frame[36:38]):
            found.append((frame[23], frame[14 + int.from_bytes(frame[16:18]) :]))
    return [(protocol, trailer) for protocol, trailer in found if trailer.startswith(b"\x7c\xa9")]


def journeys_of(trace: Any, port: int) -> Any:
    flows = trace.flows[(trace.flows.sport == port) | (trace.flows.dport == port)]
    return trace.journeys[trace.journeys.flow.isin(flows.index)].query("kind == 'data'").set_index("journey")


def assert_whole(trace: Any, port: int, at_least: int = 30) -> None:
    """99% of a port's journeys cross all four nodes and five layers, and their segments add up."""
    journeys = journeys_of(trace, port)
    last = journeys.iloc[-1]
    if last.status != "complete" and last.last_node == "guest-a":  # sockperf leaves its last reply unread
        journeys = journeys.iloc[:-1]
    assert len(journeys) >= at_least
    assert trace.lost_records == 0
    stamps, segments = (frame[frame.journey.isin(journeys.index)] for frame in (trace.stamps, trace.segments))
    by_journey = segments.groupby("journey")
    # A stall on the wire makes TCP resend a segment that was not lost. That copy's journey ends in a drop.
    needless = journeys.retransmit & journeys.drop_reason.isin(DUPLICATE_REASONS)
    whole = (
        ((journeys.status == "complete") | needless)
        & (stamps.groupby("journey").node.nunique() == 4)
        & (by_journey.layer.nunique() == 5)
    )
    ends = journeys[~whole].groupby(["status", "last_node", "last_point"], observed=True).size()
    assert whole.mean() >= 0.99, f"of {len(journeys)}:\n{ends.to_string()}"
    assert (segments.duration_ns >= 0).all(), segments[segments.duration_ns < 0]
    sums = by_journey.duration_ns.sum()
    assert (sums == journeys.total_ns[sums.index]).all()
