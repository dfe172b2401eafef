# SPDX-License-Identifier: MIT
"""The paths and the traffic of tests/lab/test_paths.py.

`python -m tests.support.paths` writes docs/paths.md.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.support.lab import KVM, KVM_612
from tests.support.tracing import PROGRAMS, on_hosts
from timecapsule.lab import LabConfig

DOCUMENT = Path(__file__).parents[2] / "docs/paths.md"
WIDE = LabConfig(links=2, host_cpus=2, vcpus=2, queues=2)
ALL = ("guest-a", "host-a", "host-b", "guest-b")


@dataclass(frozen=True)
class Traffic:
    name: str
    kind: str
    count: int
    sizes: tuple[int, ...]  # 0 stands for the largest datagram that is not fragmented
    small: bool = False  # has room for a capsule


TRAFFIC = (
    Traffic("UDP, 1 to 1000 bytes", "udp", 8, (1, 64, 1000), small=True),
    Traffic("UDP, full size", "udp", 4, (0,)),
    Traffic("UDP in fragments, 4 and 30 kB", "udp", 2, (4000, 30000)),
    Traffic("UDP GSO", "gso", 2, (5000,)),
    Traffic("TCP request and reply, 1 to 1000 bytes", "tcp", 8, (1, 64, 1000), small=True),
    Traffic("TCP bulk, 1 MB", "tcp", 1, (1_000_000,)),
)


@dataclass(frozen=True)
class Route:
    name: str
    about: str
    set_up: Callable = lambda lab: None
    config: LabConfig = KVM
    nodes: tuple[str, ...] = ALL  # in the order that a request passes them
    addresses: tuple[str, str] = ("10.0.0.12", "fd00::12")
    arm: tuple[str, ...] = ("tap-$s", "eth0")
    arguments: str = ""
    out: str = "capsule"  # how small requests travel, and small replies
    back: str = "capsule"
    points: tuple[str, ...] = ()  # that show that the packets took this path
    mtu: int = 1500
    inside: str = ""  # the start of the client's and the server's command lines
    bare: str = ""  # a node with no modules
    lasting: bool = False  # the set-up cannot be undone
    daily: bool = False  # part of `make test`


def on_guests(lab, script):
    sides = {"guest-a": "n=1", "guest-b": "n=2"}
    lab.each(lambda guest: lab.run(guest, f"set -e; {sides[guest]}; {script}"), sides)


def routed(lab):
    on_hosts(
        lab,
        """sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
        ip link add virbr0 type bridge mcast_snooping 0
        ip link set tap-$s master virbr0; ip link set virbr0 up
        ip address add 10.$n.0.1/24 dev virbr0; ip address add fd0$n::1/64 dev virbr0 nodad
        ip route add 10.$peer.0.0/24 via 10.0.0.$peer; ip route add fd0$peer::/64 via fd00::$peer""",
    )
    on_guests(
        lab,
        """ip address flush dev eth0 scope global
        ip address add 10.$n.0.9/24 dev eth0; ip address add fd0$n::9/64 dev eth0 nodad
        ip route add 10.0.0.0/8 via 10.$n.0.1; ip route add fd00::/8 via fd0$n::1""",
    )


def nat(lab):
    routed(lab)
    table = "table inet nat { chain c { type nat hook %s priority 0; %s; }; }"
    lab.run("host-a", f"nft '{table % ('postrouting', 'oifname br0 iifname virbr0 masquerade random')}'")
    rules = "ip daddr 10.0.0.2 dnat ip to 10.2.0.9; ip6 daddr fd00::2 dnat ip6 to fd02::9"
    lab.run("host-b", f"nft '{table % ('prerouting', rules)}'")


def bridge_netfilter(lab):
    rule = "table inet f { chain c { type filter hook forward priority 0; ct state established counter; }; }"
    on_hosts(lab, f"modprobe br_netfilter; nft '{rule}'")


def vlan(lab):
    on_hosts(
        lab,
        """ip link set eth0 nomaster; ip link add link eth0 name eth0.7 type vlan id 7
        ip link set eth0.7 master br0 up""",
    )


def underlay(device):
    return f"ip link set {device} nomaster; ip address add 10.9.0.$n/24 dev {device}; ip link set {device} up"


def vxlan(lab):
    on_hosts(
        lab,
        f"""{underlay("eth0")}
        ip link add vx type vxlan id 7 dstport 4789 remote 10.9.0.$peer dev eth0
        ip link set vx master br0 up""",
    )
    on_guests(lab, "ip link set eth0 mtu 1450")


BOND = """modprobe bonding max_bonds=0
    ip link add bond0 type bond mode balance-xor xmit_hash_policy layer3+4
    for link in eth0 eth1; do ip link set $link nomaster down; ip link set $link master bond0; done"""


def bond(lab):
    on_hosts(lab, f"{BOND}; ip link set bond0 master br0 up")


def start_switch(lab, uplink, tracked):
    flows = [
        *(f"table=0,{ip},actions=ct(table=1)" for ip in ("ip", "ipv6")),
        *(f"table=1,{ip},ct_state=+new,actions=ct(commit),normal" for ip in ("ip", "ipv6")),
        "table=1,priority=1,actions=normal",
        *(f"priority=40000,icmp6,icmp_type={kind},actions=normal" for kind in (135, 136)),
    ]
    on_hosts(
        lab,
        f"""modprobe openvswitch; mkdir -p /run/openvswitch; ovsdb-tool create /run/ovs.db
        ovsdb-server /run/ovs.db --remote=punix:/run/openvswitch/db.sock --detach --no-chdir >/dev/null 2>&1
        ovs-vswitchd --detach --pidfile >/dev/null 2>&1
        ip link del br0
        ovs-vsctl add-br ovs -- add-port ovs tap-$s -- add-port ovs {uplink}
        printf '%s\\n' '{"' '".join(flows) if tracked else ""}' | ovs-ofctl add-flows ovs -""",
    )


def cloud(lab):
    on_hosts(lab, f"{BOND}; {underlay('bond0')}")
    start_switch(lab, "vx -- set interface vx type=vxlan options:remote_ip=10.9.0.$peer", tracked=True)
    on_guests(lab, "ip link set eth0 mtu 1450")


def plug(lab, kind):
    """Both guests move to a NIC of this kind."""
    lab.each(lambda host: lab.push(host, PROGRAMS / "plug.py", "/tmp/plug.py"), ["host-a", "host-b"])
    command = f"python3 -S /tmp/plug.py guest-$s {kind} plugged 52:54:00:00:07:0$n"
    if kind == "macvtap":
        device = (
            "ip link add link eth0 name plugged address 52:54:00:00:07:0$n allmulticast on up type macvtap"
        )
        on_hosts(lab, f"ip link del br0; {device}; {command}")
    else:
        on_hosts(lab, f"{command}; ip link set plugged master br0 up")
    on_guests(
        lab,
        """until [ -e /sys/class/net/eth1 ]; do sleep 0.1; done
        ip address flush dev eth0; ip link set eth0 down; ip link set eth1 up
        ip address add 10.0.0.1$n/24 dev eth1; ip address add fd00::1$n/64 dev eth1 nodad""",
    )


def containers(lab, veth=""):
    on_guests(
        lab,
        f"""ip netns add box; ip link add veth type veth peer name eth0 netns box
        ip address flush dev eth0; ip link add br0 up type bridge mcast_snooping 0
        ip link set eth0 master br0; ip link set veth master br0 up
        ip -n box link set eth0 up {veth}
        ip -n box address add 10.0.0.1$n/24 dev eth0; ip -n box address add fd00::1$n/64 dev eth0 nodad""",
    )


def big_tcp(lab):
    containers(lab, "gso_max_size 185000")
    # On so slow a path, TCP would never choose to send that much at once.
    buffers = "net.ipv4.tcp_rmem='4096 4000000 6000000' net.ipv4.tcp_wmem='4096 4000000 6000000'"
    on_guests(
        lab,
        f"""{BOX} sysctl -qw net.ipv4.tcp_min_tso_segs=100 {buffers}
        ip -n box route add fd00::1$((3 - n)) dev eth0 initcwnd 200 initrwnd 200""",
    )


BOX = "ip netns exec box"
SWITCHED = ("ovs.upcall", "ovs.execute")
BONDED = ("tap-$s", "eth0", "eth1")

ROUTES = (
    Route("bridge", "a Linux bridge on each host"),
    Route("carry-none", "`--carry none`", arguments="--carry none", out="key", back="key"),
    Route("routed", "each guest behind its host's routing", routed, addresses=("10.2.0.9", "fd02::9")),
    Route(
        "nat",
        "masquerading as in libvirt's default network, then DNAT",
        nat,
        addresses=("10.0.0.2", "fd00::2"),
        daily=True,
    ),
    Route("br-netfilter", "br_netfilter with connection tracking", bridge_netfilter),
    Route("ovs", "Open vSwitch", lambda lab: start_switch(lab, "eth0", False), points=SWITCHED),
    Route(
        "ovs-ct",
        "Open vSwitch with `ct`",
        lambda lab: start_switch(lab, "eth0", True),
        points=SWITCHED,
    ),
    Route(
        "macvtap",
        "macvtap",
        lambda lab: plug(lab, "macvtap"),
        arm=("eth0",),
        out="key",
        back="key",
        lasting=True,
    ),
    Route("vlan", "a VLAN between the hosts", vlan),
    Route("vxlan", "VXLAN between the hosts", vxlan, mtu=1450),
    Route("bond", "multiqueue virtio with two vCPUs, and a bond of two links", bond, WIDE, arm=BONDED),
    Route(
        "cloud",
        "multiqueue taps, Open vSwitch with `ct`, VXLAN and a bond",
        cloud,
        WIDE,
        arm=BONDED,
        mtu=1450,
        points=SWITCHED,
    ),
    Route("vhost-off", "`vhost=off`", lambda lab: plug(lab, "tap"), arm=("plugged", "eth0"), lasting=True),
    Route("containers", "containers behind veth in the guests", containers, inside=BOX),
    Route("big-tcp", "the same with BIG TCP over IPv6, on Linux 6.12", big_tcp, KVM_612, inside=BOX),
    Route(
        "one-host",
        "two guests on one host",
        lambda lab: lab.start_guest("guest-a2"),
        nodes=("guest-a", "host-a", "guest-a2"),
        addresses=("10.0.0.21", "fd00::21"),
        arm=("tap-a", "tap-a2"),
        lasting=True,
    ),
    Route("host-endpoint", "a host as the client", nodes=ALL[1:]),
    Route("bare-guest", "the server's guest has no modules", bare="guest-b", back="capsule for UDP and ping"),
)


def document():
    small = "; ".join(traffic.name for traffic in TRAFFIC if traffic.small)
    large = "; ".join(traffic.name for traffic in TRAFFIC if not traffic.small)
    rows = [f"| `{r.name}` | {r.about} | {r.out} | {r.back} | key |" for r in ROUTES]
    return f"""# Paths

This page is written by `python -m tests.support.paths`, from the table that drives `tests/lab/test_paths.py`.
Each row runs in the emulated lab, on KVM with default offloads, over IPv4 and IPv6. No physical NIC has been
tried.

- Small: ping; {small}.
- Large: {large}.

A row passes when every payload comes back intact, no checksum error is counted, datagrams of mixed sizes
reach a `UDP_GRO` server in order, at least 99% of the journeys are complete, and the packets travelled as the
row says. Its traffic then runs once more with the receiving side's modules unloaded, so that capsules arrive
at kernels that know nothing of them. Every row also runs with the `debug` kernel on side a, on two CPUs.

| Row | Path | Small requests | Small replies | Large |
|---|---|---|---|---|
{chr(10).join(rows)}

A macvtap takes packets for its guest from the host's receive path, where no capsule is appended, so that one
boundary is crossed by key. With a guest that has no modules, journeys are partial, and whole from the other
guest to that one's tap. The last piece of a bulk transfer may be small enough for a capsule.

TCP drops a segment that arrives after its bytes have, or that later ones have overtaken, and its journey
ends there, with the kernel's reason. The 99% is of all journeys. Such a one counts as complete if it was
traced on every node, and there may be no more of them than the senders' kernels count retransmissions.
"""


if __name__ == "__main__":
    DOCUMENT.write_text(document())
