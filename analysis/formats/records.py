# SPDX-License-Identifier: MIT
"""The capture's 32-byte record, as docs/capture-format.md gives it, in the words of kmod/abi.h."""

from enum import IntEnum

import numpy as np

RECORD = np.dtype(
    [("tsc", "<i8"), ("id", "<i8"), ("type", "u1"), ("point", "u1"), ("a", "<u2"), ("b", "<u4"), ("c", "<i8")]
)
"""64-bit fields are signed here, because numpy turns mixed signed and unsigned sums into floats."""

LOW_HALF = (1 << 32) - 1
CARRIED_TSC = (1 << 52) - 1
SERIAL_BITS, HOP_BITS = 12, 4

TCP = 6
PROTOCOLS = {1: "icmp", TCP: "tcp", 17: "udp", 58: "icmp"}
HELD_BACK = ("congestion window", "receive window", "pacing", "Nagle or cork", "other")
HELD_BACK_SHIFT = 12


class Type(IntEnum):
    STAMP = 1
    BEGIN = 2
    REWRITE = 3
    PART = 4
    FORK = 5
    CARRIED = 6
    SOCKET = 7
    EVENT = 8
    NAME = 9


class Name(IntEnum):
    TASK = 1
    REASON = 2
    PLACE = 3
    FLOW = 4
    CALLERS = 5
    STACK = 6
    FRAME = 7
    CGROUP = 8


class Mode(IntEnum):
    """Of a CPU's sample: one of the first five, and flags."""

    KERNEL = 0
    USER = 1
    GUEST = 2
    SOFTIRQ = 3
    INTERRUPT = 4
    MASK = 0x0F
    IRQS_OFF = 0x10
    SOFTIRQS_OFF = 0x20
    UNPREEMPTED = 0x40


class Flag(IntEnum):
    LOCAL = 0x01
    CAPSULE = 0x02
    FULL = 0x04
    RETRANSMIT = 0x08
    COVER = 0x10
    GSO = 0x20
    FRAGMENT = 0x40
    FORK = 0x80
    ECHO_REPLY = 0x100
    BUSY_POLL = 0x200
    SYN = 0x400
    RESET = 0x800
    SYN_ACK = 0x8000


class Kind(IntEnum):
    DATA = 0
    SYN = 1
    SYN_ACK = 2
    RESET = 3


KINDS = ("data", "syn", "syn-ack", "reset")


def kind_of(flags: np.ndarray) -> np.ndarray:
    marked = [flags & flag.value != 0 for flag in (Flag.RESET, Flag.SYN_ACK, Flag.SYN)]
    return np.select(marked, [Kind.RESET, Kind.SYN_ACK, Kind.SYN], Kind.DATA).astype(np.int8)


def high_half(values: np.ndarray) -> np.ndarray:
    return (values >> 32) & LOW_HALF


def take(records: np.ndarray, index: np.ndarray) -> np.ndarray:
    """`records[index]`, several times faster than numpy copies structured items."""
    return records.view("<i8").reshape(-1, 4).take(index, axis=0).view(RECORD)[:, 0]
