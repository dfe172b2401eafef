# SPDX-License-Identifier: MIT
"""The wire between the hosts: forwards Ethernet frames, and delays, drops or records them on request.

It lives outside both hosts, so no node can trace it, and what it adds must show in the `wire` layer.
QEMU's stream back end sends each frame behind its length, as four bytes in network order.
"""

import random
import struct
import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import BinaryIO

from timecapsule.lab.config import LabError

LENGTH = struct.Struct("!I")
QUEUE_BYTES = 8 << 20  # in each direction; frames beyond it are dropped and counted
ETHERNET_HEADER = 14
VLAN_TAG = 4


@dataclass(frozen=True)
class Wire:
    """How one link behaves, the same in both directions."""

    delay_ms: float = 0
    loss: float = 0  # the chance that a frame is dropped
    mtu: int = 65535  # longer frames vanish, as in a switch
    spike_ms: float = 0  # added to the delay for spike_length_ms in every spike_every_ms
    spike_every_ms: float = 1000
    spike_length_ms: float = 100
    seed: int = 0
    pcap: str | None = None  # gets every frame that enters the link

    def __post_init__(self) -> None:
        limits = {
            "delay_ms": (0, 600_000),
            "loss": (0, 1),
            "mtu": (68, 65535),
            "spike_ms": (0, 600_000),
            "spike_every_ms": (1, 600_000),
            "spike_length_ms": (0, 600_000),
        }
        for name, (low, high) in limits.items():
            if not low <= getattr(self, name) <= high:
                raise LabError(f"the wire's {name} cannot be {getattr(self, name)}; give {low} to {high}")

    def delay(self, now: float) -> float:
        in_spike = now * 1000 % self.spike_every_ms < self.spike_length_ms
        return (self.delay_ms + self.spike_ms * in_spike) / 1000


class Direction:
    def __init__(self) -> None:
        self.received = bytearray()  # the start of a frame whose end has not come yet
        self.delayed: deque[tuple[float, bytes]] = deque()
        self.delayed_bytes = 0
        self.due = bytearray()  # for the far host, as soon as its socket takes it


class Link:
    """The link's logic without its sockets. Times are seconds on any one clock."""

    def __init__(self) -> None:
        self.directions = (Direction(), Direction())
        self.pcap: BinaryIO | None = None
        self.counts: Counter[str] = Counter()
        self.configure(Wire())

    def configure(self, wire: Wire) -> dict[str, int]:
        """Change the link, and return what was counted under its last settings."""
        pcap = open(wire.pcap, "wb", buffering=0) if wire.pcap else None  # noqa: SIM115
        if self.pcap:
            self.pcap.close()
        if pcap:
            pcap.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 18, 1))
        counts = {name: self.counts[name] for name in ("forwarded", "lost", "too_long", "overflow")}
        self.wire, self.pcap, self.random = wire, pcap, random.Random(wire.seed)
        self.counts.clear()
        return counts

    def receive(self, side: int, data: bytes, now: float) -> None:
        direction = self.directions[side]
        stream = direction.received
        stream += data
        start = 0
        while len(stream) - start >= LENGTH.size:
            end = start + LENGTH.size + LENGTH.unpack_from(stream, start)[0]
            if end > len(stream):
                break
            self.counts[self._admit(direction, bytes(stream[start + LENGTH.size : end]), now)] += 1
            start = end
        del stream[:start]

    def _admit(self, direction: Direction, frame: bytes, now: float) -> str:
        if self.pcap:
            seconds, microseconds = divmod(time.time_ns() // 1000, 1_000_000)
            self.pcap.write(struct.pack("<IIII", seconds, microseconds, len(frame), len(frame)) + frame)
        if len(frame) > self.wire.mtu + ETHERNET_HEADER + VLAN_TAG * (frame[12:14] == b"\x81\x00"):
            return "too_long"
        if self.random.random() < self.wire.loss:
            return "lost"
        if direction.delayed_bytes + len(direction.due) > QUEUE_BYTES:
            return "overflow"
        direction.delayed.append((now + self.wire.delay(now), frame))
        direction.delayed_bytes += len(frame)
        return "forwarded"

    def release(self, now: float) -> float | None:
        """Move frames whose time has come to `due`, in order. Return when to call again."""
        for direction in self.directions:
            while direction.delayed and direction.delayed[0][0] <= now:
                _, frame = direction.delayed.popleft()
                direction.delayed_bytes -= len(frame)
                direction.due += LENGTH.pack(len(frame)) + frame
        return min((way.delayed[0][0] for way in self.directions if way.delayed), default=None)
