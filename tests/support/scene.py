# SPDX-License-Identifier: MIT
"""Small captures written record by record. Times are microseconds of true time; every TSC ticks at 1 GHz."""

from collections import defaultdict

import numpy as np

import timecapsule
from timecapsule.analysis.formats.records import CARRIED_TSC, RECORD, Flag, Name, Type
from timecapsule.analysis.formats.synthetic import CaptureWriter, flow_name, name_records, points

FIRST_TSC = {"guest-a": 5 << 40, "host-a": 9 << 54, "host-b": 77 << 30, "guest-b": 3 << 36}
VCPU, QEMU = 820, 800
UDP, TCP, ICMP = 17, 6, 1
BLOCK_US = 100_000
SEND = {"socket.send": 0, "driver.transmit": 2}
OUT = {"tap.receive": 5, "nic.transmit": 7}
IN = {"nic.receive": 17, "tap.enqueue": 18, "vhost.dequeue": 21}
RECEIVE = {"driver.receive": 25, "socket.enqueue": 26, "socket.read": 30}


def key(low, length=64):
    return length << 32 | low % (1 << 32)


class Scene:
    def __init__(self, folder):
        self.folder, self.records, self.names = folder, defaultdict(list), []
        self.headers = defaultdict(dict)
        self.jumps = {}
        """node: (when, by how many microseconds its TSC jumps)."""
        self._ids = 0
        self._protocols = {}

    def flow(self, protocol=UDP, src="10.0.0.11", sport=40000, dst="10.0.0.12", dport=11111):
        hashed, name = flow_name(protocol, src, sport, dst, dport)
        self.names += name_records(Name.FLOW, hashed, name)
        self._protocols[hashed] = protocol
        return hashed

    def name(self, kind, what, text):
        self.names += name_records(kind, what, text.encode())

    def tsc(self, node, time):
        when, jump = self.jumps.get(node, (0, 0))
        return FIRST_TSC[node] + round(1000 * (time + jump * (time >= when)))

    def add(self, node, time, kind, point=0, id=0, a=0, b=0, c=0, tsc=None, cpu=0):
        number = points()[point]["number"] if isinstance(point, str) else point
        self.records[node].append((time, cpu, (tsc or self.tsc(node, time), id, kind, number, a, b, c)))

    def leg(self, node, at, stamps, flow, key, flags=0, after=None, fork_of=None, threads=None):
        """`after` is the leg whose capsule this one lifts. Returns the new leg's id."""
        self._ids += 1
        leg = self._ids << 16
        if after is not None:
            leg, flags = (after >> 12) + 1 << 12 | self._ids & 0xFFF, flags | Flag.CAPSULE
        began = at + min(time for point, time in stamps.items() if points()[point]["kind"] == "packet")
        if fork_of is not None:
            leg, flags = fork_of >> 12 << 12 | self._ids & 0xFFF, flags | Flag.FORK
            self.add(node, began, Type.FORK, id=leg, c=fork_of)
        self.add(node, began, Type.BEGIN, self._protocols[flow], leg, flags, flow, key)
        for point, time in stamps.items():
            self.add(node, at + time, Type.STAMP, point, leg, b=(threads or {}).get(point, 0))
        return leg

    def carried(self, node, leg, source, point, time):
        self.add(node, time, Type.CARRIED, point, leg, tsc=self.tsc(source, time) & CARRIED_TSC)

    def packet(
        self,
        at,
        flow,
        key,
        *,
        back=False,
        capsule=False,
        flags=0,
        legs=(SEND, OUT, IN, RECEIVE),
        threads=None,
    ):
        """From guest to guest. A leg that is None, or left off the end, was not recorded."""
        ids, nodes = [], list(FIRST_TSC)[:: -1 if back else 1]
        for node, stamps in zip(nodes, legs, strict=False):
            after = ids[-1] if capsule and ids else None
            own = flags | Flag.LOCAL if node == nodes[0] else 0
            ids.append(stamps and self.leg(node, at, stamps, flow, key, own, after, threads=threads))
        return ids

    def pings(self, *times):
        """Traffic both ways, so that the clocks are known."""
        there, back = self.flow(ICMP, sport=7, dport=7), self.flow(ICMP, "10.0.0.12", 7, "10.0.0.11", 7)
        legs = (SEND, OUT, IN, {"driver.receive": 25, "icmp.receive": 26})
        for at in times:
            self.packet(at, there, key(int(at)), capsule=True, legs=legs)
            self.packet(
                at + 40, back, key(int(at) + 1), back=True, capsule=True, flags=Flag.ECHO_REPLY, legs=legs
            )

    def socket(self, node, time, point, flow, seq, length):
        self.add(node, time, Type.SOCKET, point, 300, b=flow, c=key(seq, length))

    def switch(self, node, time, before, after, slept=False, process=None):
        self.add(node, time, Type.EVENT, "sched.switch", after, slept, before, process or after)

    def wake(self, node, time, thread, by=None, cpu=0):
        self.add(node, time, Type.EVENT, "sched.wake", thread, 0 if by else 2, by or 0, cpu=cpu)

    def write(self):
        for node, records in self.records.items():
            role, _, machine = node.partition("-")
            guest = f"guest-{machine}"
            vcpu = {"id": 0, "tid": VCPU, "tsc_offset": FIRST_TSC[guest] - FIRST_TSC[node]}
            header = {"vms": [{"pid": QEMU, "name": guest, "vcpus": [vcpu]}] * (role == "host")}
            path = self.folder / f"{node}.tcap"
            writer = CaptureWriter(path, node, role, FIRST_TSC[node], 10**6, **header | self.headers[node])
            writer.write(np.array(self.names, RECORD), FIRST_TSC[node])
            blocks = defaultdict(list)
            for time, cpu, record in records:
                blocks[int(time // BLOCK_US + 1) * BLOCK_US, cpu].append(record)
            for end, cpu in sorted(blocks):
                writer.write(np.array(blocks[end, cpu], RECORD), self.tsc(node, end), cpu)
            writer.close()
        return self.folder

    def load(self, **options):
        trace = timecapsule.load(self.write(), **options)
        assert trace.counts["negative_segments"] == 0
        totals = trace.segments.groupby("journey")["duration_ns"].sum()
        assert (totals == trace.journeys.set_index("journey")["total_ns"][totals.index]).all()
        return trace


def journeys(trace):
    """All but the pings."""
    frame = trace.journeys
    return frame[trace.flows["protocol"].to_numpy()[frame["flow"]] != "icmp"].reset_index(drop=True)


def route(trace, journey):
    """Each stamp's point, with its microseconds since the first."""
    stamps = trace.stamps[trace.stamps["journey"] == journey]
    times = (stamps["time_ns"] - stamps["time_ns"].iloc[0]) / 1000
    return list(zip(stamps["point"], times.round(1), strict=True))
