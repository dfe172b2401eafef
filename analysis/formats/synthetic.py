# SPDX-License-Identifier: MIT
"""Generated captures, for unit tests and the analysis benchmark. Nothing here was measured."""

import json
import struct
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import numpy as np

from timecapsule.analysis.arrays import Array, mix
from timecapsule.analysis.formats import capture
from timecapsule.analysis.formats.flownames import FLOW
from timecapsule.analysis.formats.points import TABLE
from timecapsule.analysis.formats.records import CARRIED_TSC, LOW_HALF, RECORD, SERIAL_BITS, Flag, Name, Type


@cache
def points() -> dict[str, dict[str, Any]]:
    """Each point as a capture's header describes it, by name."""
    keys = ("number", "name", "group", "kind", "layer", "across")
    return {name: {key: getattr(row, key) for key in keys} | {"state": "on"} for name, row in TABLE.items()}


def name_records(kind: Name, what: int, text: bytes) -> list[tuple[int, ...]]:
    pieces = struct.iter_unpack("<qq", text + bytes(-len(text) % 16))
    return [(0, low, Type.NAME, kind, piece, what, high) for piece, (low, high) in enumerate(pieces)]


def flow_name(protocol: int, src: str, sport: int, dst: str, dport: int) -> tuple[int, bytes]:
    """A flow's hash and the bytes that name it."""
    one, other = ip_address(src), ip_address(dst)
    name = FLOW.pack(one.version, protocol, sport, dport, one.packed, other.packed)
    return zlib.crc32(name), name


class CaptureWriter:
    """Writes format 1, as the recorder does."""

    def __init__(self, path: Path, node: str, role: str, tsc: int, tsc_khz: int, **header: Any) -> None:
        self._file, self._written, self._tsc = path.open("wb"), 0, tsc
        self._file.write(capture.MAGIC + capture.FORMAT.to_bytes(4, "little") + bytes(20))
        clock = {"tsc_khz": tsc_khz, "tsc": tsc, "realtime_ns": 1_800_000_000 * 10**9}
        facts = {"format": capture.FORMAT, "version": "generated", "recording": node, "part": 0, "node": node}
        facts |= {"role": role, "hypervisor": "kvm", "kernel": "generated", "boot_id": node, "cpus": 1}
        facts |= {"filter": "", "sample": 1, "profile": "default", "carry": "auto", "devices": [], "vms": []}
        self._block(
            capture.HEADER,
            json.dumps(facts | {"points": [*points().values()], "clock": clock} | header).encode(),
        )

    def _block(self, kind: int, payload: bytes, cpu: int = 0) -> None:
        head = capture.BLOCK_HEAD.pack(capture.BLOCK_MAGIC, kind, cpu, len(payload), 0, self._tsc, 0)
        self._file.write(head[:24] + capture.checksum(head, payload).to_bytes(8, "little"))
        self._file.write(payload + bytes(-len(payload) % capture.ALIGNMENT))

    def write(self, records: Array, tsc: int, cpu: int = 0) -> None:
        self._tsc = tsc
        self._written += len(records)
        self._block(capture.RECORDS, records.tobytes(), cpu)

    def close(self, lost: int = 0) -> None:
        records = {"made": self._written + lost, "lost": lost, "written": self._written}
        status = {"final": True, "reason": "stopped", "records": records, "counters": {}, "hits": {}}
        self._block(capture.STATUS, json.dumps(status).encode())
        self._file.close()


# Each leg of the path from guest to guest: its points, with the least nanoseconds that lead to each.
PATH = (
    {"socket.send": 0, "qdisc.enqueue": 1500, "driver.transmit": 400},
    {
        "vhost.kick": 1200,
        "vhost.worker": 2500,
        "tap.receive": 900,
        "qdisc.enqueue": 1100,
        "nic.transmit": 300,
    },
    {"nic.interrupt": 6000, "nic.receive": 1300, "qdisc.enqueue": 900, "tap.enqueue": 200}
    | {"vhost.dequeue": 2600, "vhost.signal": 500, "vcpu.run": 2800},
    {"guest.interrupt": 900, "driver.receive": 1000, "socket.enqueue": 1200, "socket.read": 3000},
)
CARRIED = (slice(0), slice(0, 3), slice(7, 8), slice(7, 12))
"""Which of the journey's stamps each leg lifts."""
WOKEN = {
    "vhost.worker": "vhost-800",
    "vhost.dequeue": "vhost-800",
    "vcpu.run": "CPU 0/KVM",
    "socket.read": "sockperf",
}
THREADS = {"vhost-800": 810, "CPU 0/KVM": 820, "sockperf": 300}
NODES = ("guest-a", "host-a", "host-b", "guest-b")
CLOCKS = {"a": (2_400_000, 20e-6, 7 << 50), "b": (1_900_000, -10e-6, 3 << 44)}
"""Each machine's nominal kHz, its true rate's error, and its host's first TSC."""
GUEST_OFFSET = -(1 << 43)
BLOCK_TRIPS = 2000

Extra = Mapping[tuple[str, str], Callable[[Array], Array]]


def _tsc(node: str, time_ns: Array) -> Array:
    khz, error, first = CLOCKS[node[-1]]
    return (
        (time_ns * (khz * 1e-6 * (1 + error))).astype(np.int64)
        + first
        + GUEST_OFFSET * node.startswith("guest")
    )


def _one_way(
    trip: Array, reply: bool, start_ns: Array, rng: np.random.Generator, extra: Extra
) -> tuple[dict[str, list[dict[str, Any]]], Array]:
    """Columns of records for each node, and when each packet was read."""
    ends = ("10.0.0.11", 40000, "10.0.0.12", 11111)
    flow, _ = flow_name(17, *ends[2:], *ends[:2]) if reply else flow_name(17, *ends)
    journey, key = 2 * trip + reply + 1, 64 << 32 | mix(2 * trip + reply) & LOW_HALF
    stamps: list[tuple[str, Array]] = []
    time, columns = start_ns, {}
    for hop, (node, leg) in enumerate(zip(NODES[::-1] if reply else NODES, PATH, strict=True)):
        leg_id, rows = journey << 16 | hop << SERIAL_BITS, []
        lifted = stamps[CARRIED[hop]]
        rows += [
            dict(
                tsc=tsc & CARRIED_TSC, id=leg_id, type=Type.CARRIED, point=points()[name]["number"], a=hop - 1
            )
            for name, tsc in lifted
        ]
        for name, least in leg.items():
            woken = time + 50
            time = (
                time
                + least
                + rng.exponential(least / 4, len(trip))
                + extra.get((node, name), np.zeros_like)(trip)
            )
            thread = THREADS.get(WOKEN.get(name, ""), 0)
            if thread:
                wake, switch = (points()[each]["number"] for each in ("sched.wake", "sched.switch"))
                rows.append(dict(tsc=_tsc(node, woken), id=thread, type=Type.EVENT, point=wake, a=2))
                rows.append(
                    dict(tsc=_tsc(node, time - 100), id=thread, type=Type.EVENT, point=switch, c=thread)
                )
                rows.append(dict(tsc=_tsc(node, time + 150), type=Type.EVENT, point=switch, a=1, b=thread))
            stamps.append((name, _tsc(node, time)))
            rows.append(
                dict(tsc=stamps[-1][1], id=leg_id, type=Type.STAMP, point=points()[name]["number"], b=thread)
            )
        flags = Flag.CAPSULE if hop else Flag.LOCAL
        columns[node] = [
            dict(tsc=stamps[-1][1], id=leg_id, type=Type.BEGIN, point=17, a=flags, b=flow, c=key),
            *rows,
        ]
    return columns, time


def write_run(
    folder: Path,
    journeys: int = 1000,
    seed: int = 0,
    interval_ns: int = 100_000,
    extra_ns: Extra | None = None,
) -> Path:
    """A UDP ping-pong between guests on two KVM hosts, one round trip every `interval_ns`.

    `extra_ns` maps (node, point) to a function from the round trips' numbers to a delay before that point.
    """
    (folder / "captures").mkdir(parents=True, exist_ok=True)
    rng, trips = np.random.default_rng(seed), journeys // 2
    names = [
        row for name, thread in THREADS.items() for row in name_records(Name.TASK, thread, name.encode())
    ]
    names += name_records(Name.FLOW, *flow_name(17, "10.0.0.11", 40000, "10.0.0.12", 11111))
    names += name_records(Name.FLOW, *flow_name(17, "10.0.0.12", 11111, "10.0.0.11", 40000))
    with ExitStack() as stack:
        writers = {}
        for node in NODES:
            role, _, machine = node.partition("-")
            vcpus = [{"id": 0, "tid": THREADS["CPU 0/KVM"], "tsc_offset": GUEST_OFFSET}]
            vms = [{"pid": 800, "name": f"guest-{machine}", "taps": ["tap0"], "vcpus": vcpus}] * (
                role == "host"
            )
            first = int(_tsc(node, np.zeros(1))[0])
            writers[node] = CaptureWriter(
                folder / "captures" / f"{node}.tcap", node, role, first, CLOCKS[machine][0], vms=vms
            )
            stack.callback(writers[node].close)
            writers[node].write(np.array(names, RECORD), first)
        now_ns = 0.0
        for first in range(0, trips, BLOCK_TRIPS):
            trip = np.arange(first, min(first + BLOCK_TRIPS, trips))
            request, read_ns = _one_way(trip, False, 1e6 + trip * float(interval_ns), rng, extra_ns or {})
            reply, read_ns = _one_way(trip, True, read_ns + 2000, rng, extra_ns or {})
            now_ns = max(now_ns, read_ns.max())
            for node, writer in writers.items():
                block = np.zeros((len(trip), len(request[node] + reply[node])), RECORD)
                for column, fields in enumerate(request[node] + reply[node]):
                    for name, values in fields.items():
                        block[name][:, column] = values
                writer.write(block.ravel(), int(_tsc(node, np.array([now_ns]))[0]))
    return folder
