# SPDX-License-Identifier: MIT
"""What a lab is made of, and where its nodes are.

    guest-a .11                                      guest-b .12
       eth0                                             eth0
      tap-a                                            tap-b
       br0 .1 -- eth0 ------- relay ------- eth0 -- br0 .2
      host-a                                           host-b

The traced network is 10.0.0.0/24 and fd00::/64. SSH goes over a network of its own on each host.
"""

import os
from dataclasses import dataclass
from typing import Literal, get_args

from timecapsule.errors import UserError
from timecapsule.lab.kernels import KERNELS

Hypervisor = Literal["kvm", "xen"]
Scheduler = Literal["credit", "credit2"]
Suite = Literal["bookworm", "trixie"]
Nic = Literal["virtio", "e1000e", "igb"]

MANAGEMENT_NET = "192.168.76"


class LabError(UserError):
    """The lab cannot be built or booted, or one of its nodes failed or hung."""


class NodeFailed(LabError):
    """A node's console shows an oops, a warning, a stall or its end."""


class GuestGone(LabError):
    """A guest has ended unasked, and its kernel has not complained."""


class LabHang(LabError):
    """A node does not answer, and no kernel has complained."""


@dataclass(frozen=True)
class Node:
    side: Literal["a", "b"]
    slot: int  # 0 is the host, 1 the guest that boots with it, the rest are started on demand

    @property
    def name(self) -> str:
        if self.slot == 0:
            return f"host-{self.side}"
        return f"guest-{self.side}{self.slot if self.slot > 1 else ''}"

    @property
    def host(self) -> "Node":
        return Node(self.side, 0)

    @property
    def number(self) -> int:
        """The last part of the node's addresses on the traced network."""
        return 10 * self.slot + (1 if self.side == "a" else 2)


SIDES: tuple[Literal["a", "b"], ...] = ("a", "b")
NODES = {node.name: node for node in (Node(side, slot) for side in SIDES for slot in range(4))}


def find_node(name: str) -> Node:
    if name not in NODES:
        raise LabError(f"{name}: the lab has no such node; choose one of {', '.join(NODES)}")
    return NODES[name]


def _name_or_folder(kernel: str) -> str:
    if kernel in KERNELS:
        return kernel
    if "/" in kernel or os.path.isdir(kernel):
        return os.path.realpath(os.path.expanduser(kernel))
    raise LabError(f"the lab has no kernel {kernel!r}; choose one of {', '.join(KERNELS)}, or a build tree")


@dataclass(frozen=True)
class LabConfig:
    """Everything that is fixed at boot. Two labs are interchangeable when these are equal."""

    hypervisor: Hypervisor = "kvm"
    kernel: str = ""  # a name from KERNELS, or the folder of a built kernel; by default the suite's own
    kernel_b: str | None = None  # for host-b and its guests, where it differs
    scheduler: Scheduler | None = None  # by default credit on bookworm, and credit2 on trixie
    native_tsc: bool = False  # for Xen's guests. Xen does not trust the lab's TSC, and so emulates theirs
    hosts: int = 2
    host_cpus: int = 1
    vcpus: int = 1
    queues: int = 1
    vhost: bool = True
    nic: Nic = "virtio"
    links: int = 1
    libvirt: bool = False
    counted: bool = False  # the TSC counts instructions while anything runs
    kernel_args: str = ""
    qemu_args: str = ""  # for the hosts' QEMU; such a lab is always booted afresh
    suite: Suite = "bookworm"  # trixie has systemd and libvirt, and is set up like a user's cluster

    def __post_init__(self) -> None:
        trixie = self.suite == "trixie"
        object.__setattr__(self, "kernel", self.kernel or ("6.12" if trixie else "6.1"))
        object.__setattr__(self, "scheduler", self.scheduler or ("credit2" if trixie else "credit"))
        object.__setattr__(self, "libvirt", self.libvirt or trixie)
        if trixie and "6.1" in (self.kernel, self.kernel_b):
            raise LabError("Debian 13 has no Linux 6.1; leave the kernel out, or choose another")
        for name in ("kernel", "kernel_b"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _name_or_folder(getattr(self, name)))
        choices: dict[str, tuple[object, ...]] = {
            "hypervisor": get_args(Hypervisor),
            "scheduler": get_args(Scheduler),
            "suite": get_args(Suite),
            "nic": get_args(Nic),
            "hosts": (1, 2),
            "links": (1, 2),
            **dict.fromkeys(("host_cpus", "vcpus", "queues"), (1, 2, 3, 4)),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                listed = ", ".join(str(choice) for choice in allowed)
                raise LabError(f"the lab has no {name} {getattr(self, name)!r}; choose one of {listed}")
        if self.queues > self.vcpus:
            raise LabError(f"a guest uses one queue for each vCPU at most; ask for {self.queues} vCPUs too")
        if self.counted and self.host_cpus > 1:
            raise LabError("instructions can be counted on one CPU only; leave out host_cpus")
        if set(self.kernel_args) & set("'\"<>&\n"):
            raise LabError("kernel arguments cannot hold quotes, <, >, & or line breaks; leave them out")

    def kernel_of(self, node: Node) -> str:
        return self.kernel_b if node.side == "b" and self.kernel_b else self.kernel

    @property
    def host_nodes(self) -> list[Node]:
        return [Node(side, 0) for side in SIDES[: self.hosts]]

    @property
    def boot_nodes(self) -> list[Node]:
        return [Node(host.side, slot) for host in self.host_nodes for slot in (0, 1)]

    def __str__(self) -> str:
        default = vars(LabConfig(suite=self.suite)) | {"suite": "bookworm"}
        return ", ".join(
            f"{name} {value}"
            for name, value in vars(self).items()
            if name in ("hypervisor", "kernel") or value != default[name]
        )
