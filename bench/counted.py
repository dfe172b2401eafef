# SPDX-License-Identifier: MIT
"""A host and its guest in a lab whose TSC counts instructions."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from timecapsule.cli.node.builds import recorder_program
from timecapsule.lab import Lab, LabConfig, LabError
from timecapsule.lab.config import Hypervisor, LabHang
from timecapsule.lab.modules import make_modules
from timecapsule.lab.progress import say

T = TypeVar("T")

HERE = Path(__file__).parent
HOST, GUEST = "host-a", "guest-a"
PORT, OTHER_PORT = 7000, 7001
"""Tracers follow the first."""
ATTEMPTS = 12
NO_REPLY = 3  # the exit status of `trips`


@dataclass(frozen=True)
class Traffic:
    kind: str  # as `trips` calls it
    count: int = 4500
    ipv6: bool = False
    after_bulk: bool = False  # a megabyte over TCP goes first, always to the traced port
    taps: int = 0

    @property
    def trips(self) -> int:
        """With those of the warm-up."""
        return self.count + self.count // 3


class Counted:
    def __init__(self, hypervisor: Hypervisor) -> None:
        self.config = LabConfig(hypervisor=hypervisor, hosts=1, counted=True, native_tsc=hypervisor == "xen")
        self.device = "tap-a" if hypervisor == "kvm" else "vif1.0"
        self.hangs = 0
        self._lab: Lab | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="timecapsule-bench-")
        self.folder = Path(self._scratch.name)
        self._compile("cc", "trips.c", "trips", "-s")
        self._compile("cc", "peer.c", "peer", "-s", "-static", "-lbpf", "-lelf", "-lz")
        for_bpf = ["-g", "-target", "bpf", "-c", "-I/usr/include/x86_64-linux-gnu", "-D__TARGET_ARCH_x86"]
        self._compile(
            "clang", "peer.bpf.c", "peer.o", *for_bpf, f"-DPORT={PORT}", f"-DXEN={hypervisor == 'xen':d}"
        )

    def _compile(self, compiler: str, source: str, output: str, *flags: str) -> None:
        subprocess.run(
            [compiler, "-O2", "-Wall", "-o", self.folder / output, HERE / source, *flags], check=True
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._down()
        self._scratch.cleanup()

    @property
    def lab(self) -> Lab:
        if self._lab is None:
            lab = self._lab = Lab.up(self.config)
            if self.config.hypervisor == "kvm":
                self._steady_guest(lab)
            for node in lab.nodes:
                for name in ("trips", "peer", "peer.o"):
                    lab.push(node, self.folder / name, f"/usr/bin/{name}")
                lab.push(node, recorder_program(), "/usr/bin/recorder")
                # khugepaged would add a million instructions to some run.
                lab.run(node, "echo never >/sys/kernel/mm/transparent_hugepage/enabled", check=False)
            lab.run(
                GUEST,
                "; ".join(f"trips serve {at} {port}" for at in self._served for port in (PORT, OTHER_PORT)),
            )
            # The host's end is the tap or vif itself. New taps send nothing of their own.
            lab.run(
                HOST,
                f"""set -e; modprobe tun; ip link del br0
                ip address add {lab.address(HOST)}/24 dev {self.device}
                echo 0 >/proc/sys/net/ipv6/conf/{self.device}/disable_ipv6
                ip address add {lab.address(HOST, ipv6=True)}/64 dev {self.device} nodad
                echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6""",
            )
        return self._lab

    def _steady_guest(self, lab: Lab) -> None:
        build = shutil.copytree(HERE / "pause", self.folder / "pause", dirs_exist_ok=True)
        make_modules(next(iter(lab.kernels().values())), build)
        lab.run(
            GUEST,
            "cat >/tmp/pause.ko; insmod /tmp/pause.ko",
            timeout=20,
            input=(build / "pause.ko").read_bytes(),
        )

    @property
    def _served(self) -> list[str]:
        return [self.lab.address(GUEST, ipv6) for ipv6 in (False, True)]

    def _down(self) -> None:
        if self._lab:
            self._lab.down()
        self._lab = None

    def despite_hangs(self, action: Callable[[], T]) -> T:
        """While it counts, QEMU now and then delivers an interrupt to a KVM guest twice, which deadlocks it.

        Only silence is tried again. An oops or a warning is another kind of error.
        """
        for _ in range(ATTEMPTS if self.config.hypervisor == "kvm" else 1):
            try:
                return action()
            except LabHang as hang:
                last = hang
                self.hangs += 1
                say(f"{str(hang).partition(';')[0][:100]}; starting again")
                self._down()
        raise last

    def trips(self, traffic: Traffic, port: int) -> NDArray[np.int64]:
        """The instructions of each. The pause lets SSH's own packets pass first."""
        target = traffic.taps or self._served[traffic.ipv6]
        bulk = f"trips bulk {target} {PORT} 1 2>&1 >/dev/null && " * traffic.after_bulk
        command = f"sleep 0.3; {bulk}trips {traffic.kind} {target} {port} {traffic.count} 2>&1; echo $?"
        *lines, status = self.lab.run(HOST, command, timeout=90).splitlines()
        if status != "0":
            raise (LabHang if int(status) == NO_REPLY else LabError)(f"{HOST}: {' '.join(lines)}")
        return np.array(lines, np.int64)
