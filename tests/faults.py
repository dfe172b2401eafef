# SPDX-License-Identifier: MIT
"""The lab's fault scenarios, and the first finding that each must give.

python tests/faults.py SCENARIO SEED      runs it, checks the finding, and keeps it in report/recorded/
"""

import io
import json
import random
import re
import sys
import tarfile
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import timecapsule
from timecapsule.analysis.findings import Finding
from timecapsule.analysis.report.model import build
from timecapsule.analysis.selection import Selection
from timecapsule.cli.scenarios import find_scenario, run_scenario
from timecapsule.lab import Lab, using_lab

RECORDED = Path(__file__).parent / "report/recorded"
_SIZE = re.compile(r"\b((?:fault|spike)_ms ?= ?)(\d+)")
_INNOCENT = """
[[background]]
client = "host-a"
server = "guest-b"
command = "exec chrt --idle 0 md5sum /dev/zero"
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

    def check(self, findings: list[Finding]) -> None:
        if self.cause is None:
            assert {finding.cause for finding in findings} <= {"unexplained"}, findings
            return
        assert findings
        first = findings[0]
        assert first.cause == self.cause, findings
        assert re.fullmatch(self.node, first.node), first
        assert re.fullmatch(self.segment, first.segment), first
        assert re.fullmatch(self.culprit, first.culprit or ""), first
        if self.size_ms:
            assert self.size_ms / 3 < first.excess_ns / 1e6 < self.size_ms * 2, first


FAULTS = {
    "ovs-upcalls": Fault("ovs-upcall", "host-b", "host-b: ovs.upcall → .*"),
    "throttled": Fault("cpu-throttled", "host-b", size_ms=200),
    "bufferbloat": Fault("queueing", "host-b", "host-b: qdisc.enqueue → nic.transmit", "", 150),
    "slow-reader": Fault("slow-reader", "guest-b", "guest-b: socket.enqueue → socket.read", "", 100),
    "lossy-tcp": Fault("tcp-loss"),
    "tap-overflow": Fault("drops", "host-b", "host-b: .* → drop", "FULL_RING"),
    "wire-spikes": Fault("wire", "host-.", "host-. nic.transmit → host-. nic.*", "", 100, 500),
    "quiet": Fault(None),
}


def findings_of(run: Path) -> list[Finding]:
    return build(timecapsule.load(run), Selection()).findings


def _mirror(text: str, seed: int) -> str:
    sides = {"a": "b", "b": "a"} if seed % 2 else {}
    return re.sub(r"(?<=st-|ap-)[ab](?![a-z])", lambda side: sides.get(side[0], side[0]), text)


def _scale(seed: int) -> float:
    return random.Random(seed).uniform(1, 1.8) if seed else 1


def expected(name: str, seed: int) -> Fault:
    fault = FAULTS[name]
    patterns = {key: _mirror(getattr(fault, key), seed) for key in ("node", "segment", "culprit")}
    return replace(fault, **patterns, size_ms=fault.size_ms and fault.size_ms * _scale(seed))


def inject(lab: Lab, name: str, seed: int, out: Path) -> Fault:
    """Seed 0 is the scenario as it is. Others resize the fault and add a busy task; odd ones swap sides."""
    text = find_scenario(name).path.read_text() + _INNOCENT * bool(seed)
    text = _SIZE.sub(lambda size: f"{size[1]}{round(int(size[2]) * _scale(seed))}", text)
    out.with_suffix(".toml").write_text(_mirror(text, seed))
    run_scenario(lab, find_scenario(str(out.with_suffix(".toml"))), out, report=False)
    return expected(name, seed)


def pack(run: Path, archive: Path) -> None:
    """Only the captures, so that a finding can rest on nothing else."""
    port = json.loads((run / "manifest.json").read_text())["clock_probe_port"]
    files = {path.name: path.read_bytes() for path in sorted(run.glob("captures/*"))}
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for name, data in (
            files | {"manifest.json": json.dumps({"clock_probe_port": port}).encode()}
        ).items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))


if __name__ == "__main__":
    name, seed = sys.argv[1], int(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder, using_lab(find_scenario(name).config) as lab:
        inject(lab, name, seed, Path(folder, "run")).check(findings_of(Path(folder, "run")))
        pack(Path(folder, "run"), RECORDED / f"{name}.{seed}.tar.xz")
