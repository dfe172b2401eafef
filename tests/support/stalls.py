# SPDX-License-Identifier: MIT
"""The lab's scenarios whose cause only stacks, exits or a device's record can tell, and the finding of each.

    python -m tests.support.stalls NAME

runs one and keeps it in report/stalls/, whatever its result.
"""

import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.faults import Fault, findings_of, pack
from tests.support.kept import STALLS
from timecapsule.cli.run.scenarios import find_scenario, run_scenario
from timecapsule.lab import using_lab

ACCOUNTED = 0.9


@dataclass(frozen=True)
class Stall:
    fault: Fault
    says: str = ""
    """A pattern for the first finding's words and stack."""

    def objection(self, findings):
        """What is wrong with them, if anything."""
        if wrong := self.fault.objection(findings):
            return wrong
        first = findings[0]
        if not re.search(self.says, words := " ".join([first.what, *first.evidence, *first.stack])):
            return f"it says: {words}"
        return f"only {first.accounted} is accounted for" if first.accounted < ACCOUNTED else None


CASES = {
    "freeze": Stall(Fault("vm-paused", "host-b"), "CPU 0/KVM of guest-b"),
    "host-swap": Stall(Fault("host-memory", "host-b", culprit=".+"), "do_swap_page"),
    "long-ruleset": Stall(Fault("kernel-busy", "host-b", culprit="nft_do_chain.*"), "br_forward"),
    "proxy-arp-delay": Stall(Fault("neighbour-wait", "guest-a", culprit=r"10\.0\.0\.12")),
    "irq-coalescing": Stall(Fault("interrupt-deferred", "host-b", culprit="eth0's gro_flush_timeout")),
    "container-quota": Stall(Fault("cpu-throttled", "guest-b", culprit="/pod"), "stopped the application"),
    "log-pipe": Stall(Fault("blocked", "guest-b", culprit=".+"), "pipe_write"),
    "fs-freeze": Stall(Fault("blocked", "guest-b", culprit=".+"), "percpu_rwsem_wait"),
    "smaps-reader": Stall(Fault("blocked", "guest-b", culprit=".+"), "monitor.*rwsem_down_write"),
    "memory-high": Stall(Fault("blocked", "guest-b", culprit=".+"), "mem_cgroup_handle_over_high"),
    "big-fork": Stall(Fault("kernel-busy", "guest-b", culprit=".+"), "copy_page_range"),
    "port-search": Stall(Fault("kernel-busy", "guest-a", culprit=".+"), "__inet_hash_connect"),
    "console-log": Stall(Fault("kernel-busy", "guest-b", culprit=".+"), "console"),
    "clear-refs": Stall(Fault("host-memory", "host-b", culprit=".*"), "page.fault"),
}


if __name__ == "__main__":
    scenario = find_scenario(name := sys.argv[1])
    with tempfile.TemporaryDirectory() as folder, using_lab(scenario.config) as lab:
        run_scenario(lab, scenario, run := Path(folder, "run"), report=False)
        pack(run, STALLS / f"{name}.tar.xz")
        sys.exit(CASES[name].objection(findings_of(run)))
