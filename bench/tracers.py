# SPDX-License-Identifier: MIT
"""The tracers whose cost is counted. Each runs on both nodes during a block, and fails if it lost any."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import timecapsule
from bench.counted import HOST, PORT, Counted
from timecapsule.analysis.formats.capture import read_capture
from timecapsule.analysis.formats.points import Point
from timecapsule.lab import LabError

PEER_RECORD = np.dtype([("time", "<u8"), ("id", "<u8"), ("point", "<u4"), ("rest", "<u4", 3)])
PEER_READ, PEER_SCHEDULER = 5, (9, 10)  # of enum peer_point

TRACEFS = "/sys/kernel/tracing"
FTRACE_EVENTS = ("net_dev_queue", "net_dev_start_xmit", "netif_receive_skb", "sched_switch", "sched_waking")
FTRACE_FUNCTIONS = ("udp_sendmsg", "__udp_enqueue_schedule_skb", "skb_consume_udp")
FTRACE_BY_NODE = {
    ("kvm", "guest"): ((), ("skb_recv_done",)),
    ("kvm", "host"): (
        ("skb_copy_datagram_iovec", "kvm_entry"),
        ("vhost_poll_wakeup", "handle_tx_kick", "vhost_add_used_and_signal_n"),
    ),
    ("xen", "guest"): ((), ("xennet_rx_interrupt",)),
    ("xen", "host"): (
        (),
        ("xenvif_tx_interrupt", "xenvif_poll", "xenvif_rx_copy_flush", "notify_remote_via_irq"),
    ),
}


@dataclass
class Seen:
    """Filled in as the block ends."""

    packets: int = 0  # that were followed to their read
    stamps: int = 0
    written: dict[str, int] = field(default_factory=dict)  # bytes, by the node's role


def _role(node: str) -> str:
    return node.partition("-")[0]


@contextmanager
def nothing(_: Counted) -> Iterator[Seen]:
    yield Seen()


@contextmanager
def modules(machine: Counted) -> Iterator[Seen]:
    machine.lab.load_modules()
    yield Seen()
    machine.lab.unload_modules()


@contextmanager
def _recording(machine: Counted, arguments: str, armed: bool) -> Iterator[tuple[Seen, list[Path]]]:
    lab, captures = machine.lab, [machine.folder / f"{node}.tcap" for node in machine.lab.nodes]
    with modules(machine) as seen:
        for node in lab.nodes:
            arm = f"--arm {machine.device}" * (armed and node == HOST)
            command = f"recorder --force -o /tmp/output --daemon /tmp/pid {arm} {arguments}"
            lab.run(node, f"{command} port {PORT} 2>/tmp/log || ! cat /tmp/log")
        yield seen, captures
        for node, path in zip(lab.nodes, captures, strict=True):
            lab.run(node, "kill $(cat /tmp/pid); while [ -e /tmp/pid ]; do sleep 0.05; done")
            if lost := read_capture(lab.pull(node, "/tmp/output", path)).statuses[-1]["records"]["lost"]:
                raise LabError(f"{node} lost {lost} records, so the count would be too low")
            seen.written[_role(node)] = path.stat().st_size


@contextmanager
def recorders(machine: Counted, arguments: str = "") -> Iterator[Seen]:
    """A run is about as short as the recorder's usual sleep, so it is woken often enough to do its share."""
    with _recording(machine, f"--flush 25ms {arguments}", armed=True) as (seen, captures):
        yield seen
    trace = timecapsule.load(captures)
    seen.packets, seen.stamps = int((trace.journeys["status"] == "complete").sum()), len(trace.stamps)


@contextmanager
def always_on(machine: Counted) -> Iterator[Seen]:
    with _recording(machine, "--always-on 1ms", armed=False) as (seen, captures):
        yield seen
    tables = (timecapsule.load(path).histograms for path in captures)
    seen.packets = sum(int(table["count"][table["end"] == Point.SOCKET_READ].sum()) for table in tables)


@contextmanager
def peer(machine: Counted, scheduler: bool, direct: bool = False) -> Iterator[Seen]:
    lab, seen = machine.lab, Seen()
    for node in lab.nodes:
        groups = f"all {machine.config.hypervisor}_{_role(node)}" + " sched" * scheduler + " direct" * direct
        start = (
            f"peer /usr/bin/peer.o /tmp/output {groups} >/tmp/pid 2>/tmp/log </dev/null || ! cat /tmp/log >&2"
        )
        lab.run(node, start, timeout=200)
    yield seen
    for node in lab.nodes:
        stop = "read p </tmp/pid; kill $p; while [ -e /proc/$p ]; do sleep 0.1; done; rm /tmp/pid"
        lab.run(node, f"{stop}; [ -e /tmp/output ] || ! echo the peer lost records >&2", timeout=120)
        records = np.fromfile(lab.pull(node, "/tmp/output", machine.folder / "peer.out"), PEER_RECORD)
        seen.packets += int((records["point"] == PEER_READ).sum())
        seen.stamps += int(np.isin(records["point"], PEER_SCHEDULER, invert=True).sum())
        seen.written[_role(node)] = records.nbytes


@contextmanager
def ftrace(machine: Counted) -> Iterator[Seen]:
    """For UDP over IPv4. Its buffer holds the whole run, and nothing reads it."""
    lab, seen = machine.lab, Seen()
    for node in lab.nodes:
        events, functions = FTRACE_BY_NODE[machine.config.hypervisor, _role(node)]
        lab.run(
            node,
            f"""set -e; mountpoint -q {TRACEFS} || mount -t tracefs none {TRACEFS}; cd {TRACEFS}
            echo 32768 >buffer_size_kb
            for each in {" ".join(FTRACE_FUNCTIONS + functions)}; do
                echo p:bench/$each $each
            done >>kprobe_events
            echo {" ".join(FTRACE_EVENTS + events)} 'bench:*' >set_event""",
            timeout=200,
        )
    yield seen
    for node in lab.nodes:
        stop = f"""cd {TRACEFS}; cat kprobe_profile per_cpu/cpu0/stats; : >set_event; echo 4 >buffer_size_kb
            for each in $(ls events/bench | grep _); do echo -:bench/$each; done >>kprobe_events"""
        said = dict(line.split()[:2] for line in lab.run(node, stop, timeout=200).splitlines())
        if said["overrun:"] != "0":
            raise LabError(f"ftrace lost events on {node}, so the count would be too low")
        seen.packets += int(said["skb_consume_udp"])
