# SPDX-License-Identifier: MIT
"""A host and its guest in a lab whose TSC counts instructions, and what can be started on them."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self, TypeVar

import jinja2
import numpy as np
from numpy.typing import NDArray

from timecapsule.analysis.formats.capture import read_capture
from timecapsule.cli.node.builds import recorder_program
from timecapsule.lab import Lab, LabConfig, LabError
from timecapsule.lab.config import Hypervisor, LabHang
from timecapsule.lab.progress import say

T = TypeVar("T")

HERE = Path(__file__).parent
HOST, GUEST = "host-a", "guest-a"
PORT = 7000
ATTEMPTS = 12
NO_REPLY = 3  # the exit status of `trips`


class Counted:
    def __init__(self, hypervisor: Hypervisor) -> None:
        self.config = LabConfig(hypervisor=hypervisor, hosts=1, counted=True, native_tsc=hypervisor == "xen")
        self.device = "tap-a" if hypervisor == "kvm" else "vif1.0"
        self.hangs = 0
        self._lab: Lab | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="timecapsule-bench-")
        self.folder = Path(self._scratch.name)
        subprocess.run(
            ["cc", "-O2", "-Wall", "-s", "-o", self.folder / "trips", HERE / "trips.c"], check=True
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
            for node in lab.nodes:
                lab.push(node, self.folder / "trips", "/usr/bin/trips")
                lab.push(node, recorder_program(), "/usr/bin/recorder")
                # khugepaged would add a million instructions to some run.
                lab.run(node, "echo never >/sys/kernel/mm/transparent_hugepage/enabled", check=False)
            lab.run(GUEST, f"trips serve {PORT}")
            # The host's end is the tap or vif itself. New taps send nothing of their own.
            lab.run(
                HOST,
                f"""set -e; modprobe tun; ip link del br0
                ip address add {lab.address(HOST)}/24 dev {self.device}
                echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6""",
            )
        return self._lab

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

    def trips(self, kind: str, count: int, target: str = "") -> NDArray[np.int64]:
        """The instructions of each. The pause lets SSH's own packets pass first."""
        command = f"sleep 0.3; trips {kind} {target or self.lab.address(GUEST)} {PORT} {count} 2>&1; echo $?"
        *lines, status = self.lab.run(HOST, command, timeout=90).splitlines()
        if status != "0":
            raise (LabHang if int(status) == NO_REPLY else LabError)(f"{HOST}: {' '.join(lines)}")
        return np.array(lines, np.int64)

    @contextmanager
    def modules(self) -> Iterator[None]:
        self.lab.load_modules()
        yield
        self.lab.unload_modules()

    @contextmanager
    def recorders(self, arguments: str, port: int) -> Iterator[list[Path]]:
        """Gives the captures, which are there and have lost nothing when the block ends.

        A run is shorter than the recorder's usual sleep, so it is woken often enough to do its share.
        """
        lab, captures = self.lab, [self.folder / f"{node}.tcap" for node in self.lab.nodes]
        with self.modules():
            for node in lab.nodes:
                arm = f"--arm {self.device}" * (node == HOST)
                command = f"recorder --force -o /tmp/capture --daemon /tmp/pid --flush 25ms {arm} {arguments}"
                lab.run(node, f"{command} port {port} 2>/tmp/log || ! cat /tmp/log")
            yield captures
            for node, path in zip(lab.nodes, captures, strict=True):
                lab.run(node, "kill $(cat /tmp/pid); while [ -e /tmp/pid ]; do sleep 0.05; done")
                if lost := read_capture(lab.pull(node, "/tmp/capture", path)).statuses[-1]["records"]["lost"]:
                    raise LabError(f"{node} lost {lost} records, so the count would be too low")

    @contextmanager
    def bpftrace(self) -> Iterator[list[str]]:
        """Gives the events that it printed, once the block has ended.

        It is run as cheaply as it can be: with buffered output, and without preempting anything when woken.
        """
        lab, events = self.lab, list[str]()
        template = jinja2.Template((HERE / "points.bt.j2").read_text())
        for node in lab.nodes:
            script = template.render(
                role=node.partition("-")[0],
                hypervisor=self.config.hypervisor,
                port=PORT,
                swapped_port=int.from_bytes(PORT.to_bytes(2), "little"),
            )
            start = """cat >/tmp/points.bt; export BPFTRACE_PERF_RB_PAGES=1024
                setsid chrt --batch 0 bpftrace -B full /tmp/points.bt >/tmp/events 2>/tmp/log </dev/null &
                echo $! >/tmp/pid
                until grep -qs -e epoll -e ep_poll /proc/$!/wchan; do
                    kill -0 $! || ! cat /tmp/log >&2 || exit; sleep 0.5
                done"""
            lab.run(node, start, timeout=400, input=script.encode())
        yield events
        for node in lab.nodes:
            stop = (
                "read p </tmp/pid; kill -INT $p; while [ -e /proc/$p ]; do sleep 0.1; done; cat /tmp/events"
            )
            printed = lab.run(node, stop, timeout=120)
            if "Lost" in printed:
                raise LabError(f"bpftrace lost events on {node}, so the count would be too low")
            events += [words[0] for line in printed.splitlines() if len(words := line.split()) == 3]
