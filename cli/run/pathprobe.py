# SPDX-License-Identifier: MIT
"""The path probe: capsules go on a wire only after packets that carried them came back intact."""

import ipaddress
import shlex
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import timecapsule
from timecapsule.cli.experiment.plan import Plan
from timecapsule.cli.experiment.topology import Node
from timecapsule.cli.node.builds import PROBE, RECORDER
from timecapsule.cli.node.shell import side_by_side
from timecapsule.cli.node.survey import GUEST_DRIVERS
from timecapsule.cli.node.workspace import Workspace, start_recorder

JOB = "path-probe"
CAPTURE = "probe.tcap"
# A capsule is longer than the step between two sizes, so no smaller MTU on the way can hide.
SWEEP = range(512, 1281, 16)
# So many flows of each kind that every member of a bond gets some.
FLOWS = 16
HARDWARE_MERGING = {"large-receive-offload": "lro", "rx-gro-hw": "rx-gro-hw"}


@dataclass
class Outcome:
    reason: str | None  # why it failed
    wire: dict[str, list[str]]  # for each node, the uplinks that may carry capsules


def probe_sizes(mtu: int, address: str) -> list[int]:
    full = min(mtu, 9000) - (28 if ipaddress.ip_address(address).version == 4 else 48)
    sweep = [size for size in SWEEP if size <= full - FLOWS]
    return [*range(64, 64 + FLOWS), *sweep, *range(full - FLOWS + 1, full + 1)]


def _passed(output: str, *kinds: str) -> set[int]:
    rows = (line.split() for line in output.splitlines())
    return {int(row[1]) for row in rows if len(row) == 2 and row[0] in kinds}


def judge(tagged: str, plain: str, where: str) -> str | None:
    """Compare the probe's output with capsules and without. Returns what they broke, if anything."""
    if not _passed(plain, "udp"):
        return (
            f"no probe came back from {where} even without capsules; let 'probe_port' through the firewalls"
        )
    if lost := _passed(plain, "udp") - _passed(tagged, "udp"):
        return f"UDP payloads of {len(lost)} sizes, from {min(lost)} bytes, arrive only without a capsule"
    damaged = _passed(plain, "tcp", "tcp-again") - _passed(tagged, "tcp", "tcp-again")
    if damaged or len(_passed(tagged, "tcp")) < len(_passed(plain, "tcp")) / 2:
        return "TCP segments are lost or damaged when they carry a capsule"
    return None


def merging_in_hardware(node: Node, environment: Mapping[str, str]) -> str | None:
    """Why the node's NICs might merge a capsule into a stream, which no probe can be sure to provoke."""
    for device in node.uplinks:
        # What a virtio or Xen device merges, a Linux host has, and that leaves padded frames alone.
        if node.facts.links[device].driver in GUEST_DRIVERS:
            continue
        offloads = environment.get(f"offloads {device}")
        if offloads is None:
            return f"{node.name} has no ethtool to tell whether {device} merges packets; install it"
        for feature, switch in HARDWARE_MERGING.items():
            if feature in offloads.split(", "):
                return f"{node.name}'s {device} merges packets itself; `ethtool -K {device} {switch} off`"
    return None


def _used_uplinks(node: Node, space: Workspace) -> list[str]:
    """A link that the probes did not use, such as a bond's standby member, is still untried."""
    if not node.uplinks:
        return []
    sent: Counter[int] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        space.fetch(CAPTURE, Path(folder))
        for window in timecapsule.load(Path(folder, CAPTURE)).windows():
            for group in window.groups:
                exits = [point in ("nic.transmit", "driver.transmit") for point in group.points]
                sent.update(group.ifindex()[:, exits].ravel().tolist())
    return [device for device in node.uplinks if sent[node.facts.links[device].index] >= FLOWS // 2]


def probe_path(plan: Plan, spaces: Mapping[str, Workspace]) -> Outcome:
    """The probe's server must be running."""
    load, port = plan.workload, plan.experiment.probe_port
    client = plan.nodes[load.client].facts
    link = client.links.get(client.device_toward(load.address) or "")
    sizes = probe_sizes(link.mtu if link else 1500, load.address)
    send = shlex.join([f"./{PROBE}", "path", load.address, str(port), *map(str, sizes)])

    def start(node: Node) -> None:
        words = [f"./{RECORDER}", "-o", CAPTURE, "--points", "boundary"]
        words += [*plan.carry_args(node, node.uplinks), f"port {port}"]
        spaces[node.name].run(start_recorder(JOB, words))

    def stop(node: Node) -> list[str]:
        spaces[node.name].run(f"stop_job {JOB} TERM 300")
        return _used_uplinks(node, spaces[node.name])

    side_by_side(start, plan.traced)
    tagged = spaces[load.client].run(send)
    used = side_by_side(stop, plan.traced)
    perfect = _passed(tagged, "udp") == _passed(tagged, "tcp", "tcp-again") == set(sizes)
    perfect &= len(_passed(tagged, "tcp")) >= len(sizes) / 2
    if not perfect and (
        reason := judge(tagged, spaces[load.client].run(send), f"{load.address} port {port}")
    ):
        return Outcome(reason, {})
    return Outcome(None, dict(zip((node.name for node in plan.traced), used, strict=True)))
