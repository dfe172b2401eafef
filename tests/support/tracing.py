# SPDX-License-Identifier: MIT
"""Drives the modules and the recorder by hand, for lab tests of the kernel side."""

import functools
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import timecapsule
from timecapsule.analysis.findings.causes import DUPLICATE_REASONS
from timecapsule.analysis.formats.capture import read_block, read_capture
from timecapsule.analysis.formats.records import RECORD, Type
from timecapsule.cli.node.builds import recorder_program
from timecapsule.lab import LabConfig
from timecapsule.lab.config import find_node

PROGRAMS = Path(__file__).parents[1] / "lab/programs"
_END_ORPHANS = "ss --kill --tcp state fin-wait-1 state closing state last-ack"
FILTER = "portrange 7000-7031 or icmp or icmp6"
SINK = 7031  # the port at which `traffic serve` reads and does not answer
DEBUG = LabConfig(
    kernel="6.12", hosts=1, host_cpus=2, kernel_args="slub_debug=FZPU kfence.sample_interval=10"
)
# One side is enough, as traffic goes both ways, and such nodes are very slow.
KASAN = LabConfig(kernel="debug", kernel_b="6.1", links=2, host_cpus=2)
NEWEST = LabConfig(kernel="newest")
_scratch = tempfile.TemporaryDirectory()


@functools.cache
def program(name):
    binary = Path(_scratch.name) / name
    subprocess.run(["cc", "-O2", "-D_GNU_SOURCE", "-s", "-o", binary, PROGRAMS / f"{name}.c"], check=True)
    return binary


def equip(lab, nodes=None):
    """Put the tests' programs and the recorder on the nodes, unless they are there."""
    files = {f"/usr/bin/{name}": program(name) for name in ("traffic", "order")}
    files["/usr/bin/recorder"] = recorder_program()

    def one(node):
        if lab.run(node, "cat /run/equipped", check=False) != str(files):
            for target, source in files.items():
                lab.push(node, source, target)
            lab.run(node, "cat >/run/equipped", input=str(files).encode())

    lab.each(one, nodes)


def guest_port(lab, host):
    """Shell text for the device that leads to a host's guest."""
    return "$(ls /sys/class/net | grep '^vif.*0$')" if lab.config.hypervisor == "xen" else f"tap-{host[-1]}"


def end_orphans(lab, nodes=None):
    """Closed connections with bytes unacknowledged would resend them into the next recording."""
    lab.each(lambda node: lab.run(node, _END_ORPHANS), nodes)


def restore(lab, nodes=None):
    """Undo what a test of ours may have done, which is far quicker than a new lab."""
    script = f"""busybox killall -q -CONT recorder
        busybox killall -q traffic order recorder ovs-vswitchd ovsdb-server
        {_END_ORPHANS}
        while grep -qs '^recording 1' /proc/timecapsule/status; do sleep 0.1; done
        rmmod $(ls /sys/module | grep ^timecapsule | sort -r) br_netfilter; rm -f /run/ovs.db /tmp/enough
        [ ! -d /sys/module/nf_tables ] || nft flush ruleset
        [ ! -d /sys/module/openvswitch ] || {{ sleep 0.5; ovs-dpctl del-dp ovs-system; }}
        echo 0 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding
        echo 0 >/sys/class/net/eth0/gro_flush_timeout
        ip -force -batch -
        for port in $ports; do ip link set $port master br0 up; done
        ! [ -d /sys/module/timecapsule ]"""

    def one(name):
        node = find_node(name)
        device = "eth0" if node.slot else "br0"
        lines = ["netns del box", "link del veth", "link del br0"]
        if not node.slot:
            lines += [f"link del {link}" for link in ("virbr0", "vx", "eth0.7", "bond0")]
            lines += [f"link add br0 address 52:54:00:00:00:0{node.number} type bridge mcast_snooping 0"]
        lines += ["address flush dev eth0 scope global", f"link set {device} mtu 1500 up"]
        lines += ["route del fd00::/8", "neighbour flush dev eth0"]
        lines += [f"address add {lab.address(name)}/24 dev {device}"]
        lines += [f"address add {lab.address(name, ipv6=True)}/64 dev {device} nodad"]
        ports = "" if node.slot else f"eth0 {guest_port(lab, name)}"
        qdiscs = f"for link in {ports or 'eth0'}; do tc qdisc del dev $link root; done"
        lab.run(name, f'ports="{ports}"; {qdiscs}; {script}', input="\n".join(lines).encode())

    lab.each(one, nodes)


def on_hosts(lab, script):
    """Run shell text on both hosts. $s is the side, $n its number and $peer the other's."""
    sides = {"host-a": "s=a n=1 peer=2", "host-b": "s=b n=2 peer=1"}
    lab.each(lambda host: lab.run(host, f"set -e; {sides[host]}; {script}", timeout=120), sides)


def status(lab, node):
    """The status file's counters and points' hits, by name."""
    rows = [line.split() for line in lab.run(node, "cat /proc/timecapsule/status").splitlines()]
    names = {"counter": 1, "point": 2}
    return {row[names[row[0]]]: int(row[-1]) for row in rows if row[0] in names}


def start_recorder(lab, node, arguments="", match=FILTER):
    command = f"recorder --force -o /tmp/capture --node {node} --daemon /tmp/recorder.pid {arguments}"
    lab.run(
        node, f"{command} {shlex.quote(match)} 2>/tmp/recorder.log || ! cat /tmp/recorder.log", timeout=120
    )


def stop_recorder(lab, node):
    lab.run(node, "kill $(cat /tmp/recorder.pid); while [ -e /tmp/recorder.pid ]; do sleep 0.05; done")


def armed(lab, node, devices=None):
    """The arguments that let capsules through a host."""
    if not node.startswith("host"):
        return ""
    return " ".join(f"--arm {device}" for device in devices or (guest_port(lab, node), "eth0"))


def everywhere(lab, arguments=""):
    return {node: f"{armed(lab, node)} {arguments}" for node in lab.nodes}


def records_of(capture, cpu=None):
    chosen = [block for block in capture.blocks if cpu in (None, block.cpu)]
    blocks = [np.empty(block.count, RECORD) for block in chosen]
    for block, into in zip(chosen, blocks, strict=True):
        read_block(block, into)
    return np.concatenate(blocks)


@dataclass
class Recording:
    folder: Path

    def path(self, node):
        return self.folder / "captures" / f"{node}.tcap"

    @functools.cached_property
    def trace(self):
        return timecapsule.load(self.folder)

    @functools.cached_property
    def journeys(self):
        """Those with data, and their flow's columns, and `port`: the server's, or 0 for ping."""
        journeys = (
            self.trace.journeys.query("kind == 'data'").join(self.trace.flows, on="flow").set_index("journey")
        )
        port = journeys.dport.where(journeys.dport.between(7000, SINK), journeys.sport)
        return journeys.assign(port=port.where(journeys.protocol != "icmp", 0))

    @property
    def refused(self):
        """Which journeys went all the way to the receiver's TCP, which then had no use for the segment.

        It drops one whose bytes it has already, or whose timestamp a later one has passed. Each such drop
        goes with a retransmission, and a pause of the emulator is enough to cause one.
        """
        return self.journeys.drop_reason.isin([*DUPLICATE_REASONS, "TCP_RFC7323_PAWS"])

    def counters(self, node):
        return self.trace.nodes[node].counters

    def records(self, node):
        """The node's raw records, and its header."""
        capture = read_capture(self.path(node))
        return records_of(capture), capture.header

    def at(self, node, point):
        """The node's stamps or events of one point."""
        records, header = self.records(node)
        (number,) = (each["number"] for each in header["points"] if each["name"] == point)
        return records[np.isin(records["type"], (Type.STAMP, Type.EVENT)) & (records["point"] == number)]

    def assert_complete(self, journeys=None):
        """99% are traced from the send to the read, or to TCP's refusal, and no segment is negative."""
        journeys = self.journeys if journeys is None else journeys
        unfinished = journeys[(journeys.status != "complete") & ~self.refused[journeys.index]]
        where = ["port", "src_node", "status", "last_node", "last_point", "drop_reason"]
        assert len(journeys), "no journeys"
        ends = unfinished.groupby(where, observed=True, dropna=False).size().to_string()
        assert len(unfinished) <= 0.01 * len(journeys), f"of {len(journeys)}:\n{ends}"
        assert self.trace.lost_records == 0
        assert self.trace.counts["negative_segments"] == 0


@contextmanager
def recording(lab, folder, arguments, match=FILTER) -> Iterator[Recording]:
    """Record on each node that `arguments` names. The captures are there when the block ends."""
    result = Recording(folder)
    (folder / "captures").mkdir(parents=True)
    lab.each(lambda node: start_recorder(lab, node, arguments[node], match), arguments)

    def collect(node):
        stop_recorder(lab, node)
        lab.pull(node, "/tmp/capture", result.path(node))

    try:
        yield result
    finally:
        lab.each(collect, arguments)


def hold_in_gro(lab, node, milliseconds=50, inside=""):
    """Let GRO keep packets from one poll to the next."""
    timeouts = "/sys/class/net/eth*/gro_flush_timeout"
    lab.run(node, f"{inside} sh -c 'echo {milliseconds}000000 | tee {timeouts}'")


def misordered(
    lab, client, address, port=7030, how="connected", sizes=(1400, 1400, 100), bursts=10, inside=""
):
    """What was wrong with numbered datagrams to `order serve`, or an empty string."""
    command = f"{inside} taskset 1 order {how} {address} {port} {bursts} {' '.join(map(str, sizes))}"
    said = lab.run(client, command, timeout=180).strip()
    return "" if said == f"{bursts * len(sizes)} received, 0 overtaken, 0 damaged" else said


def counted(lab, pattern, nodes=None):
    """The sum of the kernels' own counters whose names match, in every network namespace."""
    every = "{ nstat -asz; ip -all netns exec nstat -asz; }"
    script = f"{every} | awk '/{pattern}/ {{ sum += $2 }} END {{ print sum }}'"
    return sum(map(int, lab.each(lambda node: lab.run(node, script), nodes)))


def checksum_errors(lab, nodes=None):
    return counted(lab, "CsumErrors", nodes)


def our_allocations(lab, node):
    """The bytes of vmalloc, and with slub_debug the kmalloc objects, that our modules hold or have leaked."""
    ours = "timecapsule| 0xffffffffc"  # a module that is gone leaves only its addresses
    # kfree_rcu() gathers what it is given for some seconds, and it counts as allocated until then.
    script = f"""[ ! -d /sys/kernel/debug/slab/kmalloc-64 ] || sleep 12
        awk '/{ours}/ {{ sum += $2 }} END {{ print sum + 0 }}' /proc/vmallocinfo
        cat /sys/kernel/debug/slab/kmalloc-[0-9]*/alloc_traces 2>/dev/null |
            awk '/age=/ && /{ours}/ {{ sum += $1 }} END {{ print sum + 0 }}'"""
    return sum(map(int, lab.run(node, script, timeout=300).split()))
