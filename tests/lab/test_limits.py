# SPDX-License-Identifier: MIT
"""Tables, rings and the recorder under more than they can take, and what must not grow with the CPUs."""

import re

import pytest

from tests.support.lab import on
from tests.support.tracing import (
    SINK,
    Recording,
    recording,
    records_of,
    start_recorder,
    status,
    stop_recorder,
)
from timecapsule.analysis.formats.capture import read_capture
from timecapsule.analysis.formats.records import Type
from timecapsule.lab import LabConfig

HOST = "host-a"
FLOOD = f"traffic flood,127.0.0.1,{SINK},{{}},64"
SOCKETS = """import os, socket, time
reader, sender = (socket.socket(socket.AF_INET, socket.SOCK_DGRAM) for _ in range(2))
reader.setsockopt(socket.SOL_SOCKET, 33, 1 << 24)
reader.bind(("127.0.0.1", 7100))
def send(data, port=7100):
    sender.sendto(data, ("127.0.0.1", port))
"""
NUMA = LabConfig(
    hosts=1,
    host_cpus=2,
    kernel="6.12",
    qemu_args="-smp 2,sockets=2 "  # the kernel warns of two nodes that share a cache
    + " ".join(
        f"-object memory-backend-ram,id=m{n},size=1500M -numa node,memdev=m{n},cpus={n}" for n in (0, 1)
    ),
)


def python(lab, script):
    lab.run(HOST, "python3 -S -", input=(SOCKETS + script).encode(), timeout=120)


def test_a_table_takes_what_it_can_and_the_report_says_the_rest(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules([HOST], "flights=1024")

    def waiting_at_once(count):
        with recording(lab, tmp_path / str(count), {HOST: "--no-sched"}, "port 7100") as run:
            python(
                lab,
                f"[send(os.urandom(64)) for _ in range({count})]; [reader.recv(99) for _ in range({count})]",
            )
        return run, [warning for warning in run.trace.warnings if "table_full" in warning]

    run, _ = waiting_at_once(512)
    assert (run.journeys.status == "complete").sum() >= 0.99 * 512
    run, (warning,) = waiting_at_once(2000)
    assert "the tail may be incomplete" in warning
    assert run.counters(HOST)["legs"] + run.counters(HOST)["table_full"] >= 2000

    lab.unload_modules([HOST])
    assert "flights must be from 64" in lab.run(
        HOST, "! insmod /tmp/timecapsule.ko flights=3 && dmesg | tail -n 3"
    )


@pytest.mark.soak
def test_splits_are_expected_only_for_a_while_and_only_within_a_flow(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules([HOST])
    lab.run(HOST, "traffic serve")
    fan_out = """sender.setsockopt(socket.SOL_UDP, 103, 1000)
send(os.urandom(3000))
news = os.urandom(64)
send(news), send(news, 7999)
[reader.recv(9999) for _ in range(4)]"""
    with recording(lab, tmp_path, {HOST: "--no-sched"}, "port 7100") as run:
        python(lab, fan_out)
        lab.run(HOST, "sleep 4")
        before = status(lab, HOST)["searches"]
        lab.run(HOST, "traffic udp,::1,7000,100,64")
        assert status(lab, HOST)["searches"] - before < 100  # the test's own SSH has clones
    assert list(run.journeys.status) == ["complete"] * 4
    assert run.counters(HOST)["forks"] == 3


@pytest.mark.soak
def test_packets_passed_over_in_a_crowded_ring_are_counted(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules([HOST], "ring_kib=16")
    lab.run(HOST, "traffic serve")
    lab.run("guest-a", "ping -c 1 10.0.0.1; ping -c 1 10.0.0.2")
    with recording(lab, tmp_path, {HOST: "--no-sched --interface eth0"}, "udp") as run:
        lab.run(HOST, f"kill -STOP $(cat /tmp/recorder.pid); traffic flood,10.0.0.2,{SINK},200,64")
        lab.run("guest-a", f"traffic flood,10.0.0.2,{SINK},50,64; sleep 0.5")
        lab.run(HOST, "kill -CONT $(cat /tmp/recorder.pid)")
    # A send that follows an ICMP error fails, so fewer than were asked for may leave.
    assert 25 <= run.counters(HOST)["crowded"] <= 50
    assert any("(crowded)" in warning for warning in run.trace.warnings)


@pytest.mark.soak
def test_a_flight_recorder_keeps_its_trigger_and_is_woken_sparingly(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules([HOST])
    busy = "for _ in range(3000): send(os.urandom(64)); reader.recv(99)\n"
    # Each busy spell makes several times what the window holds.
    with recording(
        lab, tmp_path / "small", {HOST: "--trigger 1500ms --buffer 64K --flush 20ms"}, "port 7100"
    ) as run:
        python(lab, f"{busy}send(bytes(77)); time.sleep(1.6); reader.recv(99)\n{busy}time.sleep(1.5)")
    assert list(run.journeys.status[run.journeys.length == 77]) == ["complete"]
    assert any("shorter than asked for" in warning for warning in run.trace.warnings)

    with recording(lab, tmp_path / "late", {HOST: "--trigger 1us --no-sched"}, "port 7100"):
        python(lab, busy)
        counters = status(lab, HOST)
    lab.run(HOST, "rm -f /tmp/capture.*")
    assert counters["triggers"] >= 3000
    assert counters["wakeups"] < 300


@pytest.mark.soak
def test_a_full_window_keeps_the_end_of_a_burst(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules([HOST])
    trips = "for _ in range({}): send(os.urandom(64)); reader.recv(99)"
    with recording(lab, tmp_path, {HOST: "--window 60s --buffer 64K --no-sched"}, "port 7100") as run:
        # The burst is drained in one piece that is larger than the window.
        lab.run(HOST, "kill -STOP $(cat /tmp/recorder.pid)")
        python(lab, trips.format(1000))
        lab.run(HOST, "kill -CONT $(cat /tmp/recorder.pid); sleep 1.5")
        # The newest block stays whole. So another must be drained, which takes up to --flush, before the end.
        python(lab, trips.format(1) + "\ntime.sleep(1.5)")
    assert 56 * 1024 <= run.records(HOST)[0].nbytes <= 64 * 1024
    assert (run.journeys.status == "complete").sum() > 400


@pytest.mark.soak
def test_a_stalled_disk_loses_nothing(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules([HOST], "ring_kib=256")
    lab.run(HOST, "traffic serve")
    sender = f"sh -c 'for i in $(seq 20); do {FLOOD.format(200)}; sleep 0.05; done; echo >/tmp/go'"
    stalled = "{ read -r go </tmp/go; cat >/tmp/capture; }"
    lab.run(
        HOST,
        f"rm -f /tmp/go; mkfifo /tmp/go; recorder -o - --no-sched udp -- {sender} | {stalled}; rm /tmp/go",
    )
    (tmp_path / "captures").mkdir()
    run = Recording(tmp_path)
    lab.pull(HOST, "/tmp/capture", run.path(HOST))
    assert len(run.journeys) == 4000
    run.assert_complete()


@pytest.mark.soak
def test_vhost_s_batches_and_tagged_frames(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules([HOST])
    vlan = "ip link add link {} name tagged up type vlan id 9; ip address add 10.9.0.{}/24 dev tagged"
    lab.run("guest-a", f"{vlan.format('eth0', 11)}; traffic serve")
    lab.run(HOST, f"{vlan.format('br0', 1)}; ping -c 1 10.9.0.11")
    with recording(lab, tmp_path, {HOST: "--no-sched"}, "udp") as run:
        # On one CPU, the worker cannot run until a real-time sender has finished.
        lab.run(HOST, f"chrt -f 99 traffic flood,10.9.0.11,{SINK},200,64; sleep 2")
    lab.each(lambda node: lab.run(node, "ip link del tagged"), [HOST, "guest-a"])
    signals, dequeues = run.at(HOST, "vhost.signal"), run.at(HOST, "vhost.dequeue")
    assert (len(signals), signals["a"].max(), run.counters(HOST)["batch_full"]) == (200, 65, 0)
    # Neighbour discovery on the new device may add a frame or two.
    assert 150 < dequeues["a"].max() < 205


@pytest.mark.soak
@on(NUMA)
def test_each_numa_node_has_its_own_rings_and_drainer(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules([HOST])
    lab.run(HOST, "traffic serve")
    rings = r"grep 'pages=1024 vmalloc' /proc/vmallocinfo | grep timecapsule || :"
    assert lab.run(HOST, rings) == ""
    start_recorder(lab, HOST, "--sched-cpus 1")
    assert sorted(re.findall(r"N\d+=\d+", lab.run(HOST, rings))) == ["N0=1024", "N1=1024"]
    threads = "grep -lx tc-drain /proc/$(cat /tmp/recorder.pid)/task/*/comm | sed s/comm/status/"
    assert sorted(lab.run(HOST, f"grep -h Cpus_allowed_list $({threads}) | cut -f 2").split()) == ["0", "1"]
    lab.run(HOST, f"taskset 1 {FLOOD.format(50)}; taskset 2 {FLOOD.format(50)}")
    stop_recorder(lab, HOST)
    assert lab.run(HOST, rings) == ""

    capture = read_capture(lab.pull(HOST, "/tmp/capture", tmp_path / "capture.tcap"))
    switch = next(point["number"] for point in capture.header["points"] if point["name"] == "sched.switch")
    for cpu in (0, 1):
        records = records_of(capture, cpu)
        assert (records["type"] == Type.BEGIN).sum() == 50
        assert ((records["type"] == Type.EVENT) & (records["point"] == switch)).any() == (cpu == 1)
