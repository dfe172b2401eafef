# SPDX-License-Identifier: MIT
"""Generates captures of many short TCP connections, for the analysis benchmark. Nothing here was measured.

Each connection has addresses of its own, a handshake, one request and one reply, and crosses four nodes.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from timecapsule.analysis.arrays import Array, mix
from timecapsule.analysis.formats.records import LOW_HALF, RECORD, TCP, Flag, Name, Type
from timecapsule.analysis.formats.synthetic import NODES, CaptureWriter, points

INTERVAL_NS, STEP_NS, SIZE = 100_000, 2000, 64
_BLOCK = 1000
_LEGS = (
    ("driver.transmit",),
    ("tap.receive", "nic.transmit"),
    ("nic.receive", "tap.enqueue"),
    ("driver.receive",),
)
_PACKETS = (
    (Flag.SYN.value, 0, 1, "socket.connect", "tcp.handshake"),
    (Flag.SYN | Flag.SYN_ACK, 0, 1, None, "tcp.handshake"),
    (0, 1, SIZE, "socket.send", "socket.read"),
    (0, 1, SIZE, "socket.send", "socket.read"),
)
"""Flags, where in the stream, the length there, and the first and last points. They take turns to go back."""
_FIRST_TSC = 1 << 40

Columns = dict[str, Any]


def _flow(number: Array, back: bool) -> tuple[Array, list[Columns]]:
    """Each connection's hash, and the records that name it."""
    ends = [(10 | number >> 14 << 16, 40_000 + number % (1 << 14)), (10 | 12 << 24 | 1 << 8, 80)]
    (src, sport), (dst, dport) = ends[::-1] if back else ends
    hashed = mix(2 * number + back, number) >> 32 & LOW_HALF
    words = [(4 | TCP << 8 | sport << 16 | dport << 32, src), (0, dst), (0, 0)]
    name = {"type": Type.NAME, "point": Name.FLOW, "b": hashed}
    return hashed, [name | {"a": piece, "id": low, "c": high} for piece, (low, high) in enumerate(words)]


def _records(number: Array) -> Iterator[tuple[str, Columns]]:
    time = _FIRST_TSC + (number + 10) * INTERVAL_NS

    def at(point: str, kind: Type) -> Columns:
        nonlocal time
        time = time + STEP_NS
        return {"tsc": time, "type": kind, "point": points()[point]["number"]}

    for packet, (flags, offset, length, first, last) in enumerate(_PACKETS):
        nodes = NODES[::-1] if packet % 2 else NODES
        flow, names = _flow(number, back=bool(packet % 2))
        key = length << 32 | (mix(flow, number) + offset) & LOW_HALF
        leg, socket = (4 * number + packet + 1) << 16, {"id": 300, "b": flow, "c": key}
        yield from ((node, piece) for node in nodes for piece in names if flags)
        if first:
            yield nodes[0], at(first, Type.SOCKET) | socket
        for node, stamps in zip(nodes, _LEGS, strict=True):
            own = flags | Flag.LOCAL * (node == nodes[0])
            yield (
                node,
                {"tsc": time, "id": leg, "type": Type.BEGIN, "point": TCP, "a": own, "b": flow, "c": key},
            )
            yield from ((node, at(point, Type.STAMP) | {"id": leg}) for point in stamps)
        yield nodes[-1], at(last, Type.STAMP) | {"id": leg} if flags else at(last, Type.SOCKET) | socket
    yield NODES[0], at("tcp.close", Type.EVENT) | {"b": _flow(number, back=False)[0]}


def write_connections(folder: Path, count: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        writers = {}
        for node in NODES:
            writers[node] = CaptureWriter(
                folder / f"{node}.tcap", node, node.partition("-")[0], _FIRST_TSC, 10**6
            )
            stack.callback(writers[node].close)
        for first in range(0, count, _BLOCK):
            number = np.arange(first, min(first + _BLOCK, count))
            records = list(_records(number))
            for node, writer in writers.items():
                own = [fields for where, fields in records if where == node]
                block = np.zeros((len(number), len(own)), RECORD)
                for column, fields in enumerate(own):
                    for name, values in fields.items():
                        block[name][:, column] = values
                writer.write(block.ravel(), _FIRST_TSC + (int(number[-1]) + 12) * INTERVAL_NS)
    return folder
