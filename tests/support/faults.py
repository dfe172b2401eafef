# SPDX-License-Identifier: MIT
"""The lab's fault scenarios, and the first finding that each must give.

    python -m tests.support.faults NAME SEED

runs one and keeps it in report/recorded/, whatever its finding. A wrong finding is printed, and fails
tests/report/test_recorded.py until the analysis is mended.
"""

import io
import json
import random
import re
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import timecapsule
from tests.support.kept import RECORDED
from timecapsule.analysis.findings.finding import Finding
from timecapsule.analysis.report.model import build
from timecapsule.analysis.summary.selection import Selection
from timecapsule.cli.run.scenarios import Scenario, find_scenario, run_scenario
from timecapsule.lab import Lab, LabConfig, using_lab

_SIZE = re.compile(r"\b((?:fault|spike)_(?:ms|packets) ?= ?)(\d+)")
_LOSS = re.compile(r"\bloss = ([\d.]+)")
_WIRE = "host-. nic.transmit → host-. nic.*"
_INNOCENT = """
[[background]]
client = "{node}"
server = "guest-b"
command = "exec chrt --idle 0 md5sum /dev/zero"
"""
_DOM0_FIRST = """
[[prepare]]
node = "host-a"
command = "xl sched-credit -d 0 -w 8192"
undo = "xl sched-credit -d 0 -w 256"
"""
_VM_FIRST = """
[[prepare]]
node = "host-a"
command = "renice --priority -20 -p $(ps -eLo tid=,comm= | awk '/KVM|vhost-/ { print $1 }')"
undo = "renice --priority 0 -p $(ps -eLo tid=,comm= | awk '/KVM|vhost-/ { print $1 }')"
"""


@dataclass(frozen=True)
class Fault:
    cause: str | None
    node: str = ".*"
    segment: str = ".*"
    culprit: str = ""
    """These three are patterns."""
    size_ms: float | None = None
    period_ms: float | None = None
    ahead_packets: float | None = None
    lost_packets: float | None = None

    def objection(self, findings: list[Finding]) -> str | None:
        """What is wrong with them, if anything."""
        if self.cause is None:
            claimed = [finding for finding in findings if finding.cause != "unexplained"]
            return f"claimed with no fault: {claimed}" if claimed else None
        if not findings:
            return "no finding"
        first = findings[0]
        right = {
            "cause": first.cause == self.cause,
            "node": re.fullmatch(self.node, first.node),
            "segment": re.fullmatch(self.segment, first.segment),
            "culprit": re.fullmatch(self.culprit, first.culprit or ""),
            "size": _roughly(self.size_ms, first.excess_ns / 1e6),
            "period": not self.period_ms or abs((first.period_ns or 0) / 1e6 / self.period_ms - 1) <= 0.05,
            "queue": _roughly(self.ahead_packets, first.ahead_packets or 0),
            "count": _roughly(self.lost_packets, first.journeys),
        }
        wrong = [what for what, good in right.items() if not good]
        return f"wrong {', '.join(wrong)}: {first}" if wrong else None


def _roughly(size: float | None, found: float) -> bool:
    """A packet meets a fault at any moment of it, so the median delay can be well below its length."""
    return size is None or size / 3 < found < size * 2


# A name is a scenario's, with -xen where it runs on Xen.
FAULTS = {
    "cpu-hog": Fault(
        "vcpu-wait", "host-b", "host-b: vhost.signal → vcpu.run", "CPU 0/KVM of guest-b2", 100, 400
    ),
    # With equal weights a turn is anything from the rate limit to a time slice, so it has no one size.
    "cpu-hog-xen": Fault(
        "vcpu-wait", "host-b", "host-b netback.* → guest-b guest.interrupt", r"domain \d+( \(guest-b2\))?"
    ),
    "backend-starved": Fault(
        "backend-wait", "host-b", "host-b: tap.enqueue → vhost.dequeue", "greedy", 100, 400
    ),
    "softirq-starved": Fault(
        "softirq-wait", "host-b", "host-b: nic.interrupt → nic.receive", "greedy", 100, 400
    ),
    "ovs-upcalls": Fault("ovs-upcall", "host-b", "host-b: ovs.upcall → .*", "", 400),
    "throttled": Fault("cpu-throttled", "host-b", "host-b: vhost.signal → vcpu.run", "(/quota)?", 200),
    "colocated-bulk": Fault("queueing", "host-b", "host-b: tap.enqueue → vhost.dequeue", ahead_packets=400),
    "bufferbloat": Fault("queueing", "host-b", "host-b: qdisc.enqueue → nic.transmit", "", 150),
    "slow-reader": Fault("slow-reader", "guest-b", "guest-b: socket.enqueue → socket.read", "", 100, 500),
    "lossy-tcp": Fault("tcp-loss", "host-.", _WIRE, lost_packets=16),
    "tap-overflow": Fault("drops", "host-b", "host-b: .* → drop", "FULL_RING", lost_packets=250),
    "wire-spikes": Fault("wire", "host-.", _WIRE, "", 100, 500),
    "quiet": Fault(None),
}


def config_of(name: str) -> LabConfig:
    return LabConfig(hypervisor="xen" if name.endswith("-xen") else "kvm")


@contextmanager
def keep_guests(lab: Lab, name: str) -> Iterator[None]:
    """Boot a scenario's further guests once for many runs, on both sides."""
    guests = find_scenario(name.removesuffix("-xen")).guests
    guests = [*guests, *(_mirror(guest, 1) for guest in guests)]
    lab.each(lab.start_guest, guests)
    yield
    lab.each(lab.stop_guest, guests)


def findings_of(run: Path) -> list[Finding]:
    return build(timecapsule.load(run), Selection()).findings


def _mirror(text: str, seed: int) -> str:
    sides = {"a": "b", "b": "a"} if seed % 2 else {}
    return re.sub(r"(?<=st-|ap-)[ab](?![a-z])", lambda side: sides.get(side[0], side[0]), text)


def _scale(seed: int) -> float:
    return random.Random(seed).uniform(1, 1.8) if seed else 1


def expected(name: str, seed: int, scale: float | None = None) -> Fault:
    fault, scale = FAULTS[name], scale or _scale(seed)
    patterns = {key: _mirror(getattr(fault, key), seed) for key in ("node", "segment", "culprit")}
    scaled = ("size_ms", "ahead_packets", "lost_packets")
    sizes = {key: getattr(fault, key) * scale for key in scaled if getattr(fault, key)}
    return replace(fault, **patterns, **sizes)


def variant(name: str, seed: int, path: Path, scale: float | None = None) -> Scenario:
    """Seed 0 is the scenario as it is. Others resize the fault and add a busy task; odd ones swap sides.

    `scale` multiplies the fault's size, in place of the seed's own factor.
    """
    hypervisor, scale = config_of(name).hypervisor, scale or _scale(seed)
    innocent = _INNOCENT.format(node="host-a")
    if hypervisor == "xen":
        # dom0 and its guest share a CPU, so a task in either delays the other unless dom0 goes first.
        innocent = _INNOCENT.format(node="guest-a") + _DOM0_FIRST
    elif name == "quiet":
        # Linux gives even an idle-class task a turn once a vCPU has run for a few milliseconds. The vCPU then
        # waits for the next tick, which is a true finding. With this weight the turn does not come.
        innocent += _VM_FIRST
    text = find_scenario(name.removesuffix("-xen"), hypervisor=hypervisor).path.read_text()
    text = _SIZE.sub(lambda size: f"{size[1]}{round(int(size[2]) * scale)}", text)
    text = _LOSS.sub(lambda loss: f"loss = {float(loss[1]) * scale:.3f}, seed = {seed}", text)
    path.write_text(_mirror(text + innocent * bool(seed), seed))
    return find_scenario(str(path))


def pack(run: Path, archive: Path, *others: str) -> None:
    """Of the run's files, only the captures and these, so that a finding can rest on nothing else."""
    port = json.loads((run / "manifest.json").read_text())["clock_probe_port"]
    files = {
        path.name: path.read_bytes() for path in [*sorted(run.glob("captures/*")), *map(run.joinpath, others)]
    }
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for name, data in (
            files | {"manifest.json": json.dumps({"clock_probe_port": port}).encode()}
        ).items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))


if __name__ == "__main__":
    name, seed = sys.argv[1], int(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder, using_lab(config_of(name)) as lab:
        run = Path(folder, "run")
        run_scenario(lab, variant(name, seed, run.with_suffix(".toml")), run, report=False)
        pack(run, RECORDED / f"{name}.{seed}.tar.xz")
        if name in FAULTS:
            sys.exit(expected(name, seed).objection(findings_of(run)))
