# SPDX-License-Identifier: MIT
"""pcapng: a packet for each journey, with its breakdown as the comment.

Captures hold no packets, so the IP and transport headers are rebuilt from the flow, the length and the TCP
sequence number. Other fields are zero or usual values, and the packet is cut off where its payload began.
"""

import ipaddress
import struct
from collections.abc import Iterable
from typing import Any, BinaryIO

from timecapsule.analysis.export import Part
from timecapsule.analysis.journeys.sites import LAYERS, UNTRACED
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import printable

_SECTION, _INTERFACE, _PACKET = 0x0A0D0D0A, 1, 6
_COMMENT, _TIME_RESOLUTION = 1, 9
_LINKTYPE_RAW = 101
_NO_NEXT_HEADER = 59
_TCP_FLAGS = {"data": 0x08, "syn": 0x02, "syn-ack": 0x12, "reset": 0x04}
_ABOUT = (
    "Made by timecapsule export. Headers are rebuilt from each journey's flow; they are not captured bytes."
)


def write(trace: Trace, parts: Iterable[Part], file: BinaryIO) -> None:
    file.write(_block(_SECTION, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1), _COMMENT, _ABOUT.encode()))
    file.write(_block(_INTERFACE, struct.pack("<HHI", _LINKTYPE_RAW, 0, 0), _TIME_RESOLUTION, bytes([9])))
    began = min(node.start_realtime_ns for node in trace.nodes.values())
    for part in parts:
        segments, replies = {}, set(part.window.round_trips["reply"].tolist())
        for group in part.groups():
            names = [printable(segment.name).replace("→", "->") for segment in group.segments]
            for number, durations in zip(group.journey.tolist(), group.durations().tolist(), strict=True):
                segments[number] = [f"{name}: {ns} ns" for name, ns in zip(names, durations, strict=True)]
        for journey in part.window.journeys[part.keep].to_dict("records"):
            headers = _headers(trace.flow_table.row(journey["flow"]), journey, journey["journey"] in replies)
            time = max(began + journey["start_ns"], 0)
            head = struct.pack(
                "<5I", 0, *divmod(time, 1 << 32), len(headers), len(headers) + journey["length"]
            )
            comment = "\n".join([_title(journey), *segments[journey["journey"]]]).encode()
            file.write(_block(_PACKET, head + _padded(headers), _COMMENT, comment[:0xFFFF]))


def _title(journey: dict[Any, Any]) -> str:
    status = journey["status"] + (
        f" ({printable(journey['drop_reason'])})" if journey["status"] == "dropped" else ""
    )
    shown = (layer for layer in LAYERS if layer != UNTRACED or journey[f"{layer}_ns"])
    layers = ", ".join(f"{layer} {journey[f'{layer}_ns']}" for layer in shown)
    return f"journey {journey['journey']}, {status}: {journey['total_ns']} ns ({layers})"


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _block(kind: int, body: bytes, option: int, value: bytes) -> bytes:
    body += struct.pack("<HH", option, len(value)) + _padded(value) + bytes(4)
    length = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", kind) + length + body + length


def _headers(flow: tuple[str, str, int, str, int], journey: dict[Any, Any], reply: bool) -> bytes:
    src, dst = (ipaddress.ip_address(address or "0.0.0.0") for address in flow[1::2])
    ports, payload = flow[2::2], journey["length"]
    if flow[0] == "tcp":
        flags = _TCP_FLAGS[journey["kind"]]
        protocol, inner = 6, struct.pack("!HHIIBBHI", *ports, journey["seq"], 0, 5 << 4, flags, 0xFFFF, 0)
    elif flow[0] == "udp":
        protocol, inner = 17, struct.pack("!4H", *ports, _length(8 + payload), 0)
    elif flow[0] == "icmp":
        protocol, kind = (1, 0 if reply else 8) if src.version == 4 else (58, 129 if reply else 128)
        inner = struct.pack("!BBHHH", kind, 0, 0, ports[0], 0)
    else:
        protocol, inner = _NO_NEXT_HEADER, b""
    if src.version == 6:
        outer = struct.pack("!IHBB", 6 << 28, _length(len(inner) + payload), protocol, 64)
    else:
        outer = struct.pack("!BBHIBBH", 0x45, 0, _length(20 + len(inner) + payload), 0, 64, protocol, 0)
    return outer + src.packed + dst.packed + inner


def _length(length: int) -> int:
    """Zero where it does not fit, as the kernel writes it for BIG TCP."""
    return length if length <= 0xFFFF else 0
