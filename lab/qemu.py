# SPDX-License-Identifier: MIT
"""One emulated host: its QEMU command, and the snapshot that spares it the next boot.

A host has no disk that it can write, so its memory is all of its state, guests included. That is saved
after the first boot of each configuration, before anything has connected, and restored from then on.
"""

import json
import re
import shlex
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from timecapsule.cache import cached, digest, entry
from timecapsule.lab.config import MANAGEMENT_NET, NODES, LabConfig, LabError, Node
from timecapsule.lab.layout import vcpu_layout
from timecapsule.lab.needs import read_options
from timecapsule.lab.root import Root
from timecapsule.lab.state import State
from timecapsule.lab.supply import Kernel

SNAPSHOTS_KEPT = 24
# Five-level paging and bytewise string copies are slow to emulate. Without ERMS, memmove() in older kernels
# never returns on a CPU that has FSRM.
CPU = "max,-la57,-erms,-fsrm"

# tsc=reliable and no_timer_check: an emulated CPU stalls at times, and the kernel would blame its clocks.
# noxsave: a nested guest is told the wrong size of that state, and warns.
# norandmaps: QEMU translates a library anew for each address at which it is loaded.
KERNEL_ARGS = (
    "loglevel=5 panic=-1 mitigations=off tsc=reliable no_timer_check noxsave cryptomgr.notests norandmaps"
)

# Emulated nodes are slower than systemd's time limits allow for, and snapshots stop them for days.
SYSTEMD_ARGS = (
    "net.ifnames=0 systemd.show_status=no systemd.service_watchdogs=no systemd.default_timeout_start_sec=600"
)


@dataclass(frozen=True)
class Host:
    node: Node
    config: LabConfig
    emulator: list[str]
    root: Root
    kernel: Kernel
    initramfs: Path
    state: State

    @property
    def residents(self) -> list[Node]:
        return [node for node in NODES.values() if node.side == self.node.side]

    def _boot_options(self) -> list[str]:
        config = self.config
        options = read_options(self.kernel.config)
        shadowed = "KASAN" in options  # which takes memory from the node
        more = " nokaslr" * config.counted + f" {SYSTEMD_ARGS}" * (config.suite == "trixie")
        shared = f"{KERNEL_ARGS}{more} {config.kernel_args}".strip()
        settings = {
            "node": self.node.name,
            "suite": config.suite,
            "disks": "vdc,vda" if self.kernel.disk else "vda",
            "memory": 1000 if shadowed else 640,
            "hypervisor": config.hypervisor,
            "tsc": "native" if config.native_tsc else "default",
            "nic": config.nic,
            "vcpus": config.vcpus,
            "queues": config.queues,
            "vhost": "on" if config.vhost else "off",
            "libvirt": int(config.libvirt),
            "vcpu_layout": vcpu_layout(self.kernel) if config.hypervisor == "kvm" else "",
            "args": f'"{shared}"',
        }
        arguments = " ".join([shared, *(f"lab_{name}={value}" for name, value in settings.items())])
        if not config.counted:
            arguments += f" tsc_early_khz={_tsc_mhz()}000"
        if "PREEMPT_RT" in options:  # its KVM insists on this, which is true and which QEMU cannot say
            arguments += " setcpuid=constant_tsc"
        kernel = self.kernel.vmlinux
        if config.hypervisor == "kvm":
            return [
                *("-cpu", CPU, "-m", "4400" if shadowed else "3000", "-kernel", str(kernel)),
                *("-initrd", str(self.initramfs), "-append", f"console=ttyS0 {arguments}"),
            ]
        if config.queues > 1:  # netback would offer no more than dom0 has CPUs
            arguments += f" xen_netback.max_queues={config.queues}"
        # With these three features dom0 crashes at once.
        return [
            *("-cpu", f"{CPU},-smap,-smep,-pku", "-m", "3400", "-kernel", str(self.root.boot / "xen")),
            *("-initrd", f"{kernel} console=hvc0 {arguments.replace(',', ',,')},{self.initramfs}"),
            "-append",
            "console=com1 com1=115200,8n1 loglvl=warning dom0_mem=1300M,max:1300M spec-ctrl=no xpti=no"
            f" bootscrub=off sched={config.scheduler}",
        ]

    def _machine_options(self) -> list[str]:
        """All that the host can see of its machine."""
        options = ["-accel", "tcg", "-smp", str(self.config.host_cpus), "-nodefaults", "-no-reboot"]
        # With sleep=off, idle time would race ahead of SSH's timeouts.
        options += ["-icount", "shift=0,sleep=on"] * self.config.counted
        options += self._boot_options()
        # The second of each disk is for the guests: Xen does not share one that dom0 has mounted.
        for image in filter(None, (self.root.image, self.kernel.disk)):
            options += ["-drive", f"file={image},format=raw,if=virtio,readonly=on"] * 2
        model = "virtio-net-pci" if self.config.nic == "virtio" else self.config.nic
        nics = [(model, link) for link in range(self.config.links)] + [("virtio-net-pci", 9)]
        for device, network in nics:
            mac = f"52:54:00:00:{network:02}:{self.node.number:02}"
            options += ["-device", f"{device},netdev=net{network},mac={mac},romfile="]
        options += ["-device", "virtio-serial-pci,max_ports=4", "-device", "virtio-rng-pci"]
        for guest in self.residents[1:]:
            options += ["-device", f"virtserialport,chardev={guest.name},name={guest.name}"]
        return options + shlex.split(self.config.qemu_args)

    def command(self, ssh_ports: dict[str, int]) -> list[str]:
        name = self.node.name
        command = [*self.emulator, "-name", name, "-display", "none", *self._machine_options()]
        command += ["-serial", f"chardev:{name}"]
        command += ["-qmp", f"unix:{self.state.monitor(name)},server=on,wait=off"]
        # restrict=on: nodes reach nothing outside the lab.
        management = f"user,id=net9,restrict=on,ipv6=off,net={MANAGEMENT_NET}.0/24"
        for node in self.residents:
            command += ["-chardev", f"file,id={node.name},path={self.state.console(node.name)},append=on"]
            management += f",hostfwd=tcp:127.0.0.1:{ssh_ports[node.name]}-{MANAGEMENT_NET}.1{node.slot}:22"
        command += ["-netdev", management]
        for link in range(self.config.links):
            path = self.state.link(name, link)
            command += ["-netdev", f"stream,id=net{link},server=off,addr.type=unix,addr.path={path}"]
        if self.has_snapshot:
            command += ["-incoming", f"exec:cat {shlex.quote(str(self._snapshot() / 'memory'))}"]
        return command

    @cached_property
    def _snapshot_key(self) -> str:
        return digest(subprocess.check_output([*self.emulator, "--version"]), *self._machine_options())

    @cached_property
    def has_snapshot(self) -> bool:
        return entry("lab/snapshots", self._snapshot_key).exists()

    def _snapshot(self) -> Path:
        return cached("lab/snapshots", self._snapshot_key, self._save, keep=SNAPSHOTS_KEPT)

    def save_snapshot(self) -> None:
        if not self.config.qemu_args:
            self._snapshot()

    def _save(self, folder: Path) -> None:
        with self._monitor() as monitor:
            _stop_when_idle(monitor)
            _execute(monitor, "migrate-set-parameters", **{"max-bandwidth": 1 << 40})
            # The file gets its name only when it is whole.
            target = shlex.quote(str(folder))
            _execute(monitor, "migrate", uri=f"exec:cd {target} && cat >part && mv part memory")
            while (status := _execute(monitor, "query-migrate")["status"]) not in ("completed", "failed"):
                time.sleep(0.05)
            for _ in range(200):
                if status == "completed" and (folder / "memory").exists():
                    return
                time.sleep(0.05)
        raise LabError(f"{folder.parent}: cannot save {self.node.name}; free 1 GB there")

    def resume(self) -> None:
        """Let a host run that was just saved, or is being restored."""
        with self._monitor() as monitor:
            while _execute(monitor, "query-status")["status"] in ("inmigrate", "finish-migrate"):
                time.sleep(0.05)
            _execute(monitor, "cont")

    def forget_snapshot(self) -> None:
        (entry("lab/snapshots", self._snapshot_key) / "memory").unlink(missing_ok=True)
        entry("lab/snapshots", self._snapshot_key).rmdir()

    @contextmanager
    def _monitor(self) -> Iterator[IO[str]]:
        try:
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw") as monitor:
                connection.settimeout(120)
                connection.connect(str(self.state.monitor(self.node.name)))
                monitor.readline()  # the greeting: QEMU may not be spoken to before it
                _execute(monitor, "qmp_capabilities")
                yield monitor
        except OSError as error:
            log = self.state.console(self.node.name)
            raise LabError(f"{self.node.name}: its QEMU does not answer ({error}); see {log}") from error


def _stop_when_idle(monitor: IO[str]) -> None:
    """QEMU cannot restore a CPU that it saved inside a nested guest. One that has halted is in the host.

    Even stopping there does harm: the guest's latest interrupt can be delivered again. So look first.
    """

    def halted() -> bool:
        registers = _execute(monitor, "human-monitor-command", **{"command-line": "info registers -a"})
        return "HLT=0" not in registers

    for _ in range(600):
        if halted():
            _execute(monitor, "stop")
            if halted():
                return
            _execute(monitor, "cont")
        time.sleep(0.1)
    _execute(monitor, "stop")


def _tsc_mhz() -> int:
    """The emulated TSC is this machine's. On a busy one, a host's first measurement of it would fail.

    Hosts still refine the figure. As it is on their command line, it also ties snapshots to the rate.
    """
    return round(float(re.findall(r"^bogomips\s*: (\S+)", Path("/proc/cpuinfo").read_text(), re.M)[0]) / 2)


def _execute(monitor: IO[str], command: str, **arguments: object) -> Any:
    monitor.write(json.dumps({"execute": command, "arguments": arguments}) + "\n")
    monitor.flush()
    for line in monitor:
        message = json.loads(line)
        if "return" in message:
            return message["return"]
        if "error" in message:
            raise OSError(message["error"]["desc"])
    raise OSError("it has exited")
