# SPDX-License-Identifier: MIT
"""What the analysis knows about each point, which is its row of kmod/points.h.

A capture's header has its points' numbers, kinds and layers. Their traits are looked up here by name, so
captures of any release have them. A point that is not in the table, such as a probe, has none.
"""

import re
from dataclasses import dataclass
from enum import Flag, StrEnum, auto
from functools import cache

from timecapsule.sources import SOURCE


class Trait(Flag):
    NONE = 0

    ENTRY = auto()
    """The packet enters the node here, by the door that one of the three after EXIT names."""
    EXIT = auto()
    """It may be the packet's last stamp before it leaves the node."""
    FRONTEND = auto()
    BACKEND = auto()
    NIC = auto()
    DELIVERED = auto()
    """A journey that ends here is complete."""
    DROPPED = auto()

    TCP_SEND = auto()
    """For TCP it is a socket record, and comes before the packet's first leg."""
    TCP_RECEIVE = auto()
    """Likewise, after its last leg."""
    IN_SOCKET = auto()
    """From here until a point without this trait, TCP may hold the bytes back."""
    READABLE = auto()
    """From here the packet waits only for the application."""

    QUEUE_START = auto()
    """The stamp counts the packets that are ahead in the segment that starts here."""
    QUEUE_END = auto()
    """It counts those that were ahead in the segment that ends here."""
    POLLED = auto()
    """With QUEUE_END: the count is of the packets that this run of polling has taken so far."""
    POLL_START = auto()
    """A run of polling starts here."""
    SIGNAL = auto()
    """The backend tells the guest of a batch of packets, and the stamp counts them."""
    BACKEND_QUEUE = auto()
    """The packet joins a backend's queue, and so is still on the host."""

    BY_VCPU = auto()
    """The stamp's thread is a vCPU."""
    BY_BACKEND = auto()
    BY_READER = auto()
    BY_NIC = auto()
    """The NIC took the stamp, by its own clock, and no CPU had a part in the segment that ends here."""
    IN_INTERRUPT = auto()
    """The stamp is taken in an interrupt's handler, which no softirq can keep waiting."""
    WAKES_GUEST = auto()
    """A guest's first sight of the packet, so its vCPU may have slept until then."""

    THREAD_IN_ID = auto()
    """An event about the thread in the record's `id`."""
    THREAD_IN_B = auto()
    CLOCK = auto()
    """An event that changes the node's TSC, or ties another clock to it."""


class Point(StrEnum):
    """The points that have a meaning of their own, which some code looks for."""

    SOCKET_SEND = "socket.send"
    SOCKET_ENQUEUE = "socket.enqueue"
    SOCKET_ACCEPT = "socket.accept"
    SOCKET_READ = "socket.read"
    TCP_OUT_OF_ORDER = "tcp.out_of_order"
    QDISC_ENQUEUE = "qdisc.enqueue"
    OVS_UPCALL = "ovs.upcall"
    VHOST_KICK = "vhost.kick"
    VCPU_RUN = "vcpu.run"
    NETBACK_COPY = "netback.copy"
    SCHED_SWITCH = "sched.switch"
    SCHED_WAKE = "sched.wake"
    CGROUP_THROTTLE = "cgroup.throttle"
    CGROUP_UNTHROTTLE = "cgroup.unthrottle"
    CPU_IDLE = "cpu.idle"
    VCPU_HALT = "vcpu.halt"
    VCPU_EXIT = "vcpu.exit"
    TSC_OFFSET = "tsc.offset"
    CLOCK_RESUME = "clock.resume"
    STOLEN_TIME = "stolen.time"
    TCP_HANDSHAKE = "tcp.handshake"
    TCP_OVERFLOW = "tcp.overflow"
    TCP_ACCEPTED = "tcp.accepted"
    TCP_CLOSE = "tcp.close"
    TCP_STATE = "tcp.state"
    CPU_SAMPLE = "cpu.sample"
    THREAD_SLEPT = "thread.slept"
    VCPU_OUTSIDE = "vcpu.outside"
    LEG_SLOW = "leg.slow"
    NIC_TRANSMIT = "nic.transmit"
    NIC_RECEIVE = "nic.receive"
    NIC_HARDWARE_TRANSMIT = "nic.hardware_transmit"
    NIC_HARDWARE_RECEIVE = "nic.hardware_receive"
    NIC_CLOCK = "nic.clock"
    NIC_DEFERRED = "nic.deferred"
    NEIGHBOUR_WAIT = "neighbour.wait"
    NEIGHBOUR_SOUGHT = "neighbour.sought"


FIRES_WITH = {
    "socket.enqueue": "socket.read",
    "socket.read": "socket.enqueue",
    "nic.interrupt": "nic.receive",
    "guest.interrupt": "driver.receive",
    "vhost.dequeue": "tap.enqueue",
    "vhost.worker": "vhost.kick",
    "vcpu.run": "vhost.signal",
    "netback.copy": "netback.enqueue",
    "netback.poll": "vif.receive",
    "sched.wake": "sched.switch",
}
"""Points that fire where the other does, unless their function is inlined or the path has changed."""


@dataclass(frozen=True)
class Row:
    number: int
    name: str
    group: str
    kind: str
    layer: str
    across: str
    traits: Trait
    turn: int | None
    """`TURN(n)`: between two packet stamps, handovers follow one another in rising turns."""


def _row(columns: str) -> Row:
    number, _, name, group, kind, layer, across, *words = re.findall(r"[\w.()]+", columns)
    traits, turn = Trait.NONE, None
    for word in words:
        if word.startswith("TURN("):
            turn = int(word.removeprefix("TURN(").removesuffix(")"))
        else:
            traits |= Trait[word]
    return Row(int(number), name, group.lower(), kind, layer, across, traits, turn)


def parse_table(text: str) -> dict[str, Row]:
    rows = map(_row, re.findall(r"^\tX\((.*)\)", text.replace(", \\\n", ","), re.MULTILINE))
    return {row.name: row for row in rows}


TABLE = parse_table((SOURCE / "kmod" / "points.h").read_text())


@cache
def has(point: str, trait: Trait) -> bool:
    return point in TABLE and trait in TABLE[point].traits
