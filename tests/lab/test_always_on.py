# SPDX-License-Identifier: MIT
"""A recording that is always on: it counts every packet, and writes the slow ones with their evidence."""

import json
from itertools import pairwise

import pytest

import timecapsule
from tests.support import cli
from tests.support.lab import KVM, KVM_612, XEN, on
from tests.support.tracing import DEBUG, KASAN, SINK, equip, our_allocations, recording, restore
from timecapsule.analysis.formats.capture import read_capture
from timecapsule.lab import LabConfig

HOST, GUEST = "host-a", "guest-a"
NEVER_SLOW = "--always-on 1h"
LATE_READS = """import socket, time
def pair(kind):
    server, client = socket.socket(socket.AF_INET, kind), socket.socket(socket.AF_INET, kind)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind(("127.0.0.1", 7100))
    if kind == socket.SOCK_STREAM:
        server.listen()
    client.connect(("127.0.0.1", 7100))
    return client, server.accept()[0] if kind == socket.SOCK_STREAM else server
for kind in socket.SOCK_DGRAM, socket.SOCK_STREAM:
    client, server = pair(kind)
    for number in range(100):
        client.send(b"%064d" % number)
        time.sleep(0.3 * (number in (20, 60)))
        server.recv(99)
"""


@pytest.fixture
def used_nodes():
    return [HOST, GUEST]


@pytest.fixture
def served(equipped_lab, used_nodes):
    equipped_lab.load_modules(used_nodes)
    equipped_lab.each(lambda node: equipped_lab.run(node, "traffic serve"), used_nodes)
    return equipped_lab


def counts(path):
    table = timecapsule.load(path).histograms
    return {(row.vm, row.start, row.end): row.count for row in table.itertuples()}


def report(path):
    return json.loads(cli.timecapsule("report", path, "--json").stdout)


@on(KVM, XEN, soak=(KVM_612,))
def test_every_packet_is_counted_under_its_vm_and_none_is_written(lab, used_nodes, tmp_path):
    equip(lab, used_nodes)
    lab.load_modules(used_nodes)
    lab.run(GUEST, "traffic serve")
    four, six = lab.address(GUEST), lab.address(GUEST, ipv6=True)
    lab.run(HOST, f"traffic udp,{four},7000,1,64 udp,{six},7000,1,64")  # no packet waits for a neighbour
    with recording(lab, tmp_path, dict.fromkeys(used_nodes, NEVER_SLOW), "udp port 7000") as run:
        lab.run(HOST, f"traffic udp,{four},7000,60,64 udp,{six},7000,40,1200")
    host, guest = counts(run.path(HOST)), counts(run.path(GUEST))

    kvm = lab.config.hypervisor == "kvm"
    (vm,) = {vm for vm, _, _ in host}
    assert vm == GUEST if kvm else vm.startswith("domain ")
    assert host[vm, "socket.send", "qdisc.enqueue"] == host[vm, "socket.enqueue", "socket.read"] == 100
    if kvm:
        queue = "tap.enqueue", "vhost.dequeue"
        shared = [("vhost.kick", "vhost.worker"), *pairwise(["vhost.dequeue", "vhost.signal", "vcpu.run"])]
    else:
        queue = "netback.enqueue", "netback.copy"
        shared = [("netback.poll", "vif.receive"), ("netback.copy", "netback.notify")]
    assert host[vm, *queue] == guest["", "driver.receive", "socket.enqueue"] == 100
    assert guest["", "qdisc.enqueue", "driver.transmit"] == 100
    for points in shared:  # a backend or a vCPU that is still at work needs no handover
        assert 50 <= host[vm, *points] <= 100, points
    for node in used_nodes:
        capture = read_capture(run.path(node))
        assert capture.records == 0
        assert capture.statuses[-1]["counters"]["capsules_sent"] == 0
    said = report(run.path(HOST))
    assert (said["always_on"]["legs"], said["always_on"]["slow_legs"], said["findings"]) == (200, 0, [])
    lab.run(GUEST, "busybox killall traffic")
    lab.unload_modules(used_nodes)


@pytest.mark.soak
def test_vms_whose_taps_are_alike_but_for_their_namespace_are_told_apart(scratch_lab, tmp_path):
    """A QEMU whose tap has no NIC reads each packet, and drops it."""
    lab, sent = scratch_lab, {"web": 7, "db": 12}
    equip(lab, [HOST])
    lab.load_modules([HOST])
    qemu = "qemu-system-x86_64 -accel kvm -M microvm -m 8 -S -nodefaults -display none -daemonize"
    tap = "-netdev tap,id=n,ifname=tap0,script=no,downscript=no"
    links = "link set tap0 up\naddress add 10.9.0.1/24 dev tap0\n"
    links += "neighbour add 10.9.0.2 lladdr 52:54:00:09:00:02 dev tap0"
    for name in sent:
        start = f"ip netns add {name}; ip netns exec {name} {qemu} -name {name} {tap} </dev/null"
        lab.run(HOST, f"set -e; {start}; ip -n {name} -batch -", input=links.encode(), timeout=120)
    runs = {}
    for mode in ("", NEVER_SLOW):
        with recording(lab, tmp_path / str(len(runs)), {HOST: mode}, f"port {SINK}") as runs[mode]:
            for name, count in sent.items():
                send = f"for n in {{1..{count}}}; do echo $n >/dev/udp/10.9.0.2/{SINK}; done; sleep 1"
                lab.run(HOST, f"ip netns exec {name} bash -c '{send}'")
    vms = report(runs[""].path(HOST))["vms"]
    assert {vm["name"]: sum(way["count"] for way in vm["directions"]) for vm in vms} == sent | {GUEST: 0}
    counted = counts(runs[NEVER_SLOW].path(HOST))
    assert {name: counted[name, "tap.enqueue", "vhost.dequeue"] for name in sent} == sent


def test_slow_packets_of_both_protocols_are_written_whole(served, tmp_path):
    with recording(served, tmp_path, {HOST: "--always-on 200ms"}, "port 7100") as run:
        served.run(HOST, "python3 -S -", input=LATE_READS.encode(), timeout=120)
    slow = run.journeys.query("total_ns > 200e6")
    assert sorted(slow.protocol) == ["tcp", "tcp", "udp", "udp"]
    assert set(slow.status) == {"complete"}
    assert len(run.journeys) == 4 * (1 + 3)
    waits = run.trace.waits.query("journey in @slow.index and state == 'asleep'")
    assert (waits.groupby("journey").duration_ns.sum() > 290e6).sum() == 4

    row = run.trace.histograms.set_index(["start", "end"]).loc["socket.enqueue", "socket.read"]
    reads = run.trace.segments.query("journey in @slow.index").groupby("journey").duration_ns.max()
    assert row["count"] == 200
    assert row.max_ns == pytest.approx(reads.max(), abs=2)
    assert row.p50_ns < 200e6 < row.p99_ns <= row.max_ns
    assert run.trace.histograms.query("start == 'socket.send'")["count"].sum() == 200
    assert report(run.path(HOST))["findings"][0]["cause"] == "slow-reader"


def test_the_task_that_kept_a_backend_waiting_is_named(served, tmp_path):
    """Each datagram is a flow of its own, and it is mostly an untraced one that has woken the backend."""
    lab = served
    with recording(lab, tmp_path, {HOST: "--always-on 60ms"}, "udp dst port 7000") as run:
        # The client goes before the task, so that its packets meet it at the backend.
        send = f"echo hello >/dev/udp/{lab.address(GUEST)}/$port; read -t 0.01 <>/tmp/idle"
        client = f"while :; do for port in 7001 7002 7003 7000; do {send}; done; done"
        lab.run(
            HOST,
            f"""mkfifo /tmp/idle; chrt --fifo 2 bash -c '{client}' & client=$!
            chrt --fifo 3 timeout 5 chrt --fifo 1 lab-fault spin 150 700 greedy
            kill $client; rm /tmp/idle""",
        )
    said = report(run.path(HOST))
    first = said["findings"][0]
    assert (first["cause"], first["node"]) == ("backend-wait", HOST)
    assert "greedy" in first["culprit"]
    assert not first["throughout"]
    assert first["share"] > 0.7
    assert 0 < said["always_on"]["slow_written"] == said["always_on"]["slow_legs"] < said["always_on"]["legs"]
    assert "only packets slower than 60" in said["warnings"][0]


def test_the_output_does_not_follow_a_flood_of_slow_packets(served, tmp_path):
    with recording(served, tmp_path, {HOST: "--always-on 1us --no-sched"}, f"port {SINK}") as run:
        served.run(HOST, f"traffic flood,127.0.0.1,{SINK},20000,64", timeout=120)
    counters, seconds = run.counters(HOST), run.trace.duration_ns / 1e9
    ended = run.trace.nodes[HOST].hits["socket.read"] + run.trace.nodes[HOST].hits["drop"]
    assert (counters["legs"], counters["slow_legs"]) == (20000, ended)
    assert ended == 20000 or f"at least {20000 - ended:,} packet" in " ".join(run.trace.warnings)
    assert len(run.journeys) == counters["slow_written"] <= 4 * (33 + 10 * (seconds + 1))
    assert any(f"{ended - counters['slow_written']:,} slow packets" in line for line in run.trace.warnings)
    assert run.trace.histograms.query("start == 'socket.send'")["count"].sum() == ended


def test_a_flight_recorder_saves_the_slow_packet_and_the_histograms(served, tmp_path):
    with recording(served, tmp_path, {HOST: "--always-on 200ms --trigger 250ms"}, "udp port 7100") as run:
        served.run(HOST, "python3 -S -", input=LATE_READS.encode(), timeout=120)
    assert (run.journeys.total_ns > 250e6).any()
    assert counts(run.path(HOST))["", "socket.enqueue", "socket.read"] > 20
    assert "It fired the flight recorder." in report(run.path(HOST))["findings"][0]["evidence"]


def test_top_shows_the_histograms_and_keeps_the_slow_packets(lab, tmp_path):
    ping = lab.run(GUEST, f"ping -i 0.05 -w 300 {lab.address('host-b')} >/dev/null 2>&1 & echo $!")
    node = ["--ssh", HOST, *cli.reaching(lab)]
    words = ["icmp", "-n", 2, "--interval", 1, "--always-on", "1us", "-o", tmp_path / "slow.tcap"]
    done = cli.timecapsule("top", *words, *node)
    lab.run(GUEST, f"kill {ping}")
    assert done.stdout.count("slow packets") == 2
    assert any("tap.receive →" in line and GUEST in line for line in done.stdout.splitlines())
    assert read_capture(tmp_path / "slow.tcap").finished
    assert len(timecapsule.load(tmp_path / "slow.tcap").journeys) > 10


@on(KVM, soak=(DEBUG, LabConfig(kernel="rt"), KASAN))
def test_changing_modes_under_traffic_harms_nothing_and_leaks_nothing(lab, tmp_path):
    equip(lab, [HOST])
    lab.run(HOST, "traffic serve")
    cases = "udp,::1,7000,200,64,3000 tcp,127.0.0.1,7001,200,64,90000 gso,127.0.0.1,7002,20,9000"
    with lab.start(HOST, f"until [ -e /tmp/enough ]; do traffic {cases} || exit; done") as traffic:
        lab.load_modules([HOST], "ring_kib=16")
        for turn, mode in enumerate(["--always-on 1us --histograms 100ms", "", NEVER_SLOW] * 3):
            with recording(lab, tmp_path / str(turn), {HOST: mode}) as run:
                lab.run(HOST, "sleep 2")
            assert run.counters(HOST)["legs"] > 0
        lab.unload_modules([HOST])
        lab.run(HOST, "touch /tmp/enough")
        traffic.communicate(timeout=300)
    assert traffic.returncode == 0
    assert our_allocations(lab, HOST) == 0
    restore(lab, [HOST])
