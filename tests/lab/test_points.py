# SPDX-License-Identifier: MIT
"""What the points see, and what the recorder's options pick."""

import json
import re

import numpy as np
import pytest

from tests.support.cli import timecapsule
from tests.support.lab import KVM, KVM_612, assert_whole, on, run_in
from tests.support.tracing import SINK, everywhere, recording
from tests.support.variants import ROOT, edited, load_core
from timecapsule.analysis.formats.records import Type

SERVER = "10.0.0.12"


@pytest.fixture
def ready(equipped_lab):
    equipped_lab.load_modules()
    equipped_lab.run("guest-b", "traffic serve")
    equipped_lab.run("guest-a", f"ping -c 1 {SERVER}; ping -c 1 fd00::12")
    return equipped_lab


def paths_of(run, port, node):
    """The distinct sequences of points that this port's journeys have on a node."""
    stamps = run.trace.stamps
    mine = stamps[stamps.journey.isin(run.journeys.index[run.journeys.port == port]) & (stamps.node == node)]
    return set(mine.groupby("journey").point.agg(lambda points: " ".join(points)))


@on(KVM, soak=(KVM_612,))
def test_fine_points_and_probes(ready, tmp_path):
    lab = ready
    arguments = everywhere(lab, "--points fine")
    arguments["host-a"] += " --probe br_dev_queue_push_xmit --probe ip_send_skb:2 --probe __skb_tstamp_tx"
    with recording(lab, tmp_path, arguments) as run:
        cases = [f"udp,{SERVER},7000", f"tcp,{SERVER},7001", "udp,fd00::12,7002", "tcp,fd00::12,7003"]
        lab.run("guest-a", "traffic " + " ".join(f"{case},10,64" for case in cases))
        lab.run("guest-a", f"traffic tcp,{SERVER},7004,1,500000")
        lab.run("host-a", f"traffic stamps,{SERVER},7005,3,64")
    run.assert_complete()
    assert not [point for node in run.trace.nodes.values() for point in node.missing_points]

    down = "netfilter.local_out netfilter.post_routing qdisc.enqueue driver.transmit"
    up = "guest.interrupt napi.poll driver.receive ip.receive {}.receive"
    up += " socket.enqueue reader.woken socket.read"
    for port in (7000, 7002):
        assert f"syscall.enter socket.send socket.copied ip.built {down}" in paths_of(run, port, "guest-a")
        assert up.format("udp") in paths_of(run, port, "guest-b")
    start = "syscall.enter socket.send socket.copied tcp.transmit"
    assert f"{start} ip.built {down}" in paths_of(run, 7001, "guest-a")
    assert f"{start} {down}" in paths_of(run, 7003, "guest-a")
    for port in (7001, 7003):
        assert up.format("tcp") in paths_of(run, port, "guest-b")
    host = paths_of(run, 7000, "host-a")
    assert any(
        "tap.receive bridge.receive probe.br_dev_queue_push_xmit qdisc.enqueue" in path for path in host
    )
    assert any(path.endswith("vhost.signal vcpu.interrupt vcpu.run") for path in host)
    # The last probe is passed again after each packet has left, which must not cost the next its stamps.
    sent = [path for path in paths_of(run, 7005, "host-a") if "socket.send" in path]
    assert {"socket.copied probe.ip_send_skb ip.built" in path for path in sent} == {True}
    assert set(run.trace.asides.point) == {"driver.return", "transmit.complete", "tcp.ack"}

    listed = dict(
        line.split(None, 3)[::3] for line in lab.run("host-a", "recorder --list-points").splitlines()
    )
    assert (listed["vhost.kick"], listed["netback.copy"]) == ("yes", "module not loaded")
    for probe, complaint in (
        ("schedule", "takes no struct sk_buff"),
        ("ip_send_skb:1", "that argument is no"),
        ("ip_*", "no wildcard"),
        ("no_such_function", "no such function"),
    ):
        assert complaint in lab.run("host-a", f"recorder --probe '{probe}' 2>&1", check=False)


@pytest.mark.soak
def test_stamps_agree_with_so_timestamping(ready, tmp_path):
    lab = ready
    count = 40
    options = "--points fine --probe __skb_clone:2 --probe __copy_skb_header:2"
    with recording(lab, tmp_path, {"host-a": options}) as run:
        printed = {
            kind: lab.run("host-a", f"traffic {kind},{SERVER},7000,{count},64")
            for kind in ("stamps", "tcpstamps")
        }
    records, header = run.records("host-a")
    number = {point["name"]: point["number"] for point in header["points"]}
    begin, end = header["clock"], run.trace.nodes["host-a"].captures[0].statuses[-1]["clock"]
    cycles_per_ns = (end["tsc"] - begin["tsc"]) / (end["realtime_ns"] - begin["realtime_ns"])
    timed = records[np.isin(records["type"], (Type.STAMP, Type.SOCKET))]

    def ours(point):
        return np.sort(timed["tsc"][timed["point"] == number[point]])

    def theirs(kind, stage):
        rows = np.array(
            [line.split()[1:] for line in printed[kind].splitlines() if line.startswith(stage)], int
        )
        return rows[:, :2] - (rows[:, 2:] * cycles_per_ns).astype(int)

    # Each of the kernel's stamps, known to within a read of its clock, must fall between two of ours.
    for kind, stage, before, after in (
        ("stamps", "scheduler", "netfilter.post_routing", "qdisc.enqueue"),
        ("stamps", "software", "nic.transmit", "driver.return"),
        ("stamps", "receive", "napi.poll", "nic.receive"),
        ("tcpstamps", "scheduler", "netfilter.post_routing", "qdisc.enqueue"),
        ("tcpstamps", "software", "nic.transmit", "driver.return"),
        ("tcpstamps", "ack", "tcp.ack", "socket.read"),
    ):
        stamps = theirs(kind, stage)
        assert len(stamps) >= count, (kind, stage)
        earliest, latest = stamps.T
        opens = ours(before)[np.searchsorted(ours(before), latest, "right") - 1]
        closes = ours(after)[np.searchsorted(ours(after), opens)]
        # The packet passes the bridge and then the NIC, and the kernel stamps both: the second is later.
        closes = np.maximum(closes, ours(after)[np.searchsorted(ours(after), opens) + (stage == "scheduler")])
        assert ((opens <= latest) & (earliest <= closes)).all(), (kind, stage)
        assert len(np.unique(opens)) == count, (kind, stage)
        nearest = min(np.median(earliest - opens), np.median(closes - latest))
        print(kind, stage, f"is {nearest / cycles_per_ns / 1000:.1f} µs from our nearest point")

    # The kernel stamps a clone. It enters __skb_clone() and at once __copy_skb_header(), so one hook's cost
    # lies between those two probes. After the second it only fills in the clone and reads its clock, which
    # may cost two hooks more. An earlier probe would count the clone's allocation too, which alone can take
    # as long as a hook.
    entries, clones = ours("probe.__skb_clone"), ours("probe.__copy_skb_header")
    for kind in printed:
        earliest, latest = theirs(kind, "scheduler").T
        cloned = clones[np.searchsorted(clones, latest, "right") - 1]
        hook = np.median(cloned - entries[np.searchsorted(entries, cloned) - 1])
        apart = np.median((earliest + latest) / 2 - cloned)
        print(
            kind,
            f"is {apart / cycles_per_ns:.0f} ns after our probe; a hook costs {hook / cycles_per_ns:.0f}",
        )
        assert 0 < apart <= 3 * hook, kind


def test_boundary_points_give_the_five_layers(ready, tmp_path):
    lab = ready
    with recording(lab, tmp_path, everywhere(lab, "--points boundary")) as run:
        lab.run("guest-a", f"traffic udp,{SERVER},7000,20,64")
    assert_whole(run.trace, 7000)
    assert not {"qdisc.enqueue", "vhost.worker", "vcpu.run", "socket.enqueue"} & set(run.trace.stamps.point)
    assert not len(run.at("host-a", "sched.switch"))


@pytest.mark.soak
def test_a_known_path_mtu_makes_room_for_capsules(ready, tmp_path):
    with recording(ready, tmp_path, everywhere(ready, "--path-mtu 1400")) as run:
        ready.run("guest-a", f"traffic udp,{SERVER},7000,5,1300 udp,{SERVER},7001,5,1372")
    run.assert_complete()
    assert run.journeys.groupby("port").joined.apply(set).to_dict() == {7000: {"capsule"}, 7001: {"key"}}


def test_flows_that_differ_in_one_word_of_an_ipv6_address_get_their_own_answers(equipped_lab, tmp_path):
    """They differ only where the cache's hash does not look."""
    lab = equipped_lab
    lab.load_modules(["host-a"])
    script = """import socket
sender = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
sender.bind(("fd01::1", 7100))
for address in ["fd01::1", "fd01:1::1", "fd01::1:0:1"] * 5:
    sender.sendto(address.encode(), (address, 7101))"""
    with recording(lab, tmp_path, {"host-a": ""}, "udp and dst host fd01:1::1") as run:
        addresses = "for each in fd01::1 fd01:1::1 fd01::1:0:1; do ip address add $each dev lo nodad; done"
        inside = f"ip netns exec box sh -c 'ip link set lo up; {addresses}; python3 -S -'"
        lab.run("host-a", f"ip netns add box; {inside}", input=script.encode())
    assert list(run.journeys.dst) == ["fd01:1::1"] * 5


@pytest.mark.soak
@pytest.mark.parametrize(
    ("address", "match"),
    [
        *(("127.0.0.1", match) for match in ("greater 500", "udp[4:2] > 500", "ip[2:2] > 500")),
        *(("::1", match) for match in ("greater 500", "ip6[4:2] > 500", "ip6[44:2] > 500")),
    ],
)
def test_a_filter_on_more_than_the_flow_is_asked_about_each_packet(equipped_lab, tmp_path, address, match):
    lab = equipped_lab
    lab.load_modules(["host-a"])
    lab.run("host-a", "traffic serve")
    with recording(lab, tmp_path, {"host-a": ""}, f"port 7000 and {match}") as run:
        lab.run("host-a", f"traffic udp,{address},7000,5,64,900,64,900")
    assert list(run.journeys.length) == [900] * 20


@pytest.mark.soak
def test_fragments_that_are_reassembled_into_one_buffer(equipped_lab, tmp_path):
    """A short last fragment is copied behind the first, and nothing in the skb tells that it is another."""
    lab = equipped_lab
    lab.load_modules(["host-a"])
    with recording(lab, tmp_path, {"host-a": ""}) as run:
        script = "ip link set lo mtu 1500 up; traffic serve; traffic udp,127.0.0.1,7000,5,1480"
        lab.run("host-a", f"ip netns add box; ip netns exec box sh -c '{script}'")
    assert list(run.journeys.status) == ["complete"] * 10


def test_drops_and_losses_are_placed(ready, tmp_path):
    lab = ready
    rule = "table bridge f { chain c { type filter hook forward priority 0; udp dport 7001 drop; }; }"
    lab.run("host-b", f"nft '{rule}'")
    # guest-b would soon ask whether guest-a is still there, and so give its own address away again.
    lab.run("guest-b", "ip neighbour flush dev eth0")
    with recording(lab, tmp_path, everywhere(lab), "udp or icmp[0] = 8") as run:
        lab.run("guest-a", f"ip neighbour flush {SERVER}")
        lab.run("guest-a", f"ping -c 1 {SERVER}; traffic flood,{SERVER},7001,3,64 flood,{SERVER},7999,1,64")
        lab.run("guest-a", f"traffic udp,{SERVER},7000,5,64")
        lab.wire(loss=1)
        lab.run("guest-a", f"traffic flood,{SERVER},7002,3,64; sleep 0.5")
    journeys = run.journeys

    def ends(port):
        rows = journeys[journeys.dport == port]
        return rows[["status", "last_node", "last_point"]].to_numpy().tolist(), rows

    assert ends(7001)[0] == [["dropped", "host-b", "drop"]] * 3
    assert set(ends(7001)[1].drop_reason) == {"NETFILTER_DROP"}
    assert set(ends(7001)[1].drop_place) == {"nft_do_chain [nf_tables]"}
    assert ends(7999)[1][["last_node", "drop_reason", "drop_place"]].to_numpy().tolist() == [
        ["guest-b", "NO_SOCKET", "__udp4_lib_rcv"]
    ]
    assert ends(7002)[0] == [["partial", "host-a", "nic.transmit"]] * 3
    assert paths_of(run, 0, "guest-a") == {"socket.send neighbour.wait qdisc.enqueue driver.transmit"}


@pytest.mark.soak
def test_a_packet_that_stalls_for_a_minute_has_a_complete_journey(ready, tmp_path):
    lab = ready
    lab.run(
        "host-a",
        """tc qdisc replace dev eth0 root handle 1: prio bands 2 priomap 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0
        tc qdisc add dev eth0 parent 1:2 netem delay 61s
        tc filter add dev eth0 parent 1: protocol ip u32 match ip dport 7031 0xffff flowid 1:2""",
    )
    with recording(lab, tmp_path, everywhere(lab)) as run:
        script = f"""traffic flood,{SERVER},{SINK},1,64,1400
            for i in $(seq 21); do traffic udp,{SERVER},7000,20,64; sleep 3; done"""
        lab.run("guest-a", script, timeout=200)
    run.assert_complete()
    stalled = run.journeys[run.journeys.port == SINK]
    assert list(stalled.status) == ["complete"] * 2
    assert (stalled.host_ns > 60e9).all()


def test_tcp_says_why_it_waited(ready, tmp_path):
    lab = ready
    with recording(lab, tmp_path, everywhere(lab)) as run:
        lab.wire(delay_ms=20)
        lab.run(
            "guest-a",
            f"traffic nagle,{SERVER},7000,2,500 paced,{SERVER},7001,1,60000 tcp,{SERVER},7002,1,100000",
        )
        lab.run("guest-b", "ip route add 10.0.0.11 dev eth0 window 4000")
        lab.run("guest-a", f"traffic tcp,{SERVER},7003,1,30000")
        lab.wire()
        # host-b drops one segment among many, once.
        rule = "tcp dport 7004 meta length > 100 numgen inc mod 1000 == 3 drop"
        lab.run(
            "host-b",
            f"nft 'table bridge f {{ chain c {{ type filter hook forward priority 0; {rule}; }}; }}'",
        )
        lab.run("guest-b", "ip route del 10.0.0.11 dev eth0")
        lab.wire(delay_ms=50)
        lab.run("guest-a", f"traffic more,{SERVER},7004,1,900")
    requests = run.journeys[run.journeys.src_node == "guest-a"]
    for port, reason in enumerate(("Nagle or cork", "pacing", "congestion window", "receive window"), 7000):
        assert reason in set(requests.held_back[requests.port == port]), port

    lossy = requests[requests.port == 7004]
    assert list(lossy.drop_reason.dropna()) == ["NETFILTER_DROP"]
    assert lossy.status[lossy.retransmit].iloc[0] == "complete"
    segments = run.trace.segments[run.trace.segments.journey.isin(lossy.index)]
    behind = segments[segments.segment.str.contains("tcp.out_of_order → socket.enqueue")]
    assert len(behind) >= 3
    assert behind.duration_ns.max() > 100e6


@pytest.mark.soak
def test_packets_found_by_busy_polling_are_marked(ready, tmp_path):
    lab = ready
    lab.wire(delay_ms=2)
    with recording(lab, tmp_path, everywhere(lab)) as run:
        for port, microseconds in ((7001, 100_000), (7000, 0)):
            poll = f"echo {microseconds} | tee /proc/sys/net/core/busy_poll /proc/sys/net/core/busy_read"
            lab.run("guest-a", f"{poll}; traffic udp,{SERVER},{port},40,64")
    run.assert_complete()
    polled = run.journeys.groupby("port").busy_poll.sum()
    assert polled[7000] == 0
    assert polled[7001] >= 10


def test_sampling_picks_the_same_packets_on_every_node(ready, tmp_path):
    lab = ready
    with recording(lab, tmp_path, everywhere(lab, "--sample 4")) as run:
        cases = f"udp,{SERVER},7000,100,64 udp,{SERVER},7001,100,1472 tcp,{SERVER},7002,100,64"
        lab.run(
            "guest-a", f"traffic {cases} gso,{SERVER},7003,20,5000 tcp,{SERVER},7004,2,1000000", timeout=200
        )
    run.assert_complete()
    picked = run.journeys.groupby("port").size()
    # 200 packets each, so 50 are expected. A datagram and its echo have one key, and are picked together.
    # That makes 100 draws, from which these bounds are five standard deviations away.
    assert picked[[7000, 7001, 7002, 7003]].between(7, 93).all(), picked
    assert picked[7004] > 0


def test_scopes_counts_and_rotation(ready, tmp_path):
    lab, host = ready, "host-a"
    lab.run(
        host,
        """mkdir /sys/fs/cgroup/mine; ip netns add box; ip link add veth type veth peer name eth0 netns box
        ip link set veth master br0 up; ip -n box link set eth0 up
        ip -n box address add 10.0.0.77/24 dev eth0
        traffic serve""",
    )
    # The first port's client waits inside the cgroup, so that its id is known before recording.
    clients = f"""echo >/tmp/go; ip netns exec box traffic udp,{SERVER},7001,3,64
        traffic udp,127.0.0.1,7002,3,64; while [ -e /proc/$(cat /tmp/client) ]; do sleep 0.1; done"""
    waiting = f"""echo $$ >/sys/fs/cgroup/mine/cgroup.procs; echo $$ >/tmp/client
        read go </tmp/go; exec traffic udp,{SERVER},7000,3,64"""
    lab.run(host, "mkfifo /tmp/go")
    for name, (scope, ports) in enumerate(
        {
            "--pid $(cat /tmp/client)": {7000: 6},
            "--cgroup /sys/fs/cgroup/mine": {7000: 6},
            "--netns box": {7001: 6},
            "--interface lo": {7002: 6},
        }.items()
    ):
        lab.run(host, "rm -f /tmp/client")
        client = lab.start(host, waiting)
        lab.run(host, "until [ -s /tmp/client ]; do sleep 0.1; done")
        with recording(lab, tmp_path / str(name), {host: scope}, "udp") as run:
            lab.run(host, clients)
        client.communicate(timeout=60)
        assert run.journeys.groupby("port").size().to_dict() == ports, scope

    lab.run(host, "recorder -o /tmp/timed --duration 200ms udp")  # which must end by itself
    flood = "traffic udp,127.0.0.1,7000,1500,64"
    assert "5 packets" in lab.run(host, f"recorder -o /tmp/few -c 5 udp -- {flood} 2>&1")
    assert (
        lab.run(
            host, f"recorder -o /tmp/x.tcap --rotate 64K --flush 10ms udp -- sh -c '{flood}; exit 7'; echo $?"
        )
        == "7\n"
    )
    folder = tmp_path / "rotated/captures"
    folder.mkdir(parents=True)
    parts = [
        lab.pull(host, f"/tmp/{name}", folder / name) for name in lab.run(host, "cd /tmp; ls x*.tcap").split()
    ]
    assert len(parts) > 2
    rotated = type(run)(folder.parent)
    assert list(rotated.journeys.status) == ["complete"] * 3000


@pytest.mark.soak
def test_the_new_point_of_the_docs_is_one_row_and_one_hook(scratch_lab, tmp_path):
    lab = scratch_lab
    row, hook = re.findall(r"```c\n +(.*)\n", (ROOT / "docs/architecture.md").read_text())
    table, hooks = "#define TC_POINTS(X) \\\n", "tc_fine_hooks[] = {\n"
    files = edited("kmod/points.h", (table, f"{table}\t{row}\n"))
    files |= edited("kmod/fine.c", (hooks, f"{hooks}\t{hook}\n"))
    load_core(lab, "guest-b", files, "guest")
    run_in(lab, tmp_path / "run", points="fine", workload={"mode": "ping-pong", "duration": "2s"})
    report = json.loads(timecapsule("report", tmp_path / "run", "--json").stdout)
    counts = {segment["name"]: segment["count"] for segment in report["segments"]}
    assert counts["guest-b: ip.receive → ip.deliver"] == counts["guest-b: ip.deliver → udp.receive"] > 30
