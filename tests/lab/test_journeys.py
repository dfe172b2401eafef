# SPDX-License-Identifier: MIT
"""The main job: traffic from guest-a to guest-b, traced on all four nodes.

Starting and stopping recorders is slow here, so each lab makes one recording with every kind of traffic,
each on a port of its own, and the tests look at that.
"""

import json
import struct
import subprocess
import sys

import numpy as np
import pytest

import timecapsule
from tests.support.lab import KVM, KVM_612, XEN, assert_whole, background, capsules, exchange, journeys_of, on
from tests.support.tracing import equip, everywhere, recording
from timecapsule.analysis.formats.benchmarks import read_full_log
from timecapsule.analysis.summary.agreement import match, workload_trips

GUEST_POINTS = {
    "socket.send",
    "qdisc.enqueue",
    "driver.transmit",
    "guest.interrupt",
    "driver.receive",
    "socket.enqueue",
    "socket.read",
}
NIC_POINTS = {"nic.interrupt", "nic.receive", "qdisc.enqueue", "nic.transmit"}
HOST_POINTS = {
    "kvm": {
        "vhost.kick",
        "vhost.worker",
        "tap.receive",
        "tap.enqueue",
        "vhost.dequeue",
        "vhost.signal",
        "vcpu.run",
    },
    "xen": {
        "netback.event",
        "netback.poll",
        "vif.receive",
        "netback.enqueue",
        "netback.copy",
        "netback.notify",
    },
}
MS = 1_000_000


# Under emulation, sockperf misjudges the TSC's rate by up to a few percent, so it gets the kernel's clock.
PING_PONG = "ping-pong --mps 1000 -t 3 --no-rdtsc"
UNDER_LOAD = "under-load --mps 200 -t 2 --burst 10"
# Xen copies frames of up to 128 bytes and maps longer ones, so there are sizes on both sides of that.
SOCKPERF = {
    "udp-64": f"{PING_PONG} -m 64",
    "udp-600": f"{PING_PONG} -m 600",
    "tcp-32": f"{PING_PONG} -m 32 --tcp",
    "tcp-600": f"{PING_PONG} -m 600 --tcp",
    "udp-load": f"{UNDER_LOAD} -m 64",
    "tcp-load": f"{UNDER_LOAD} -m 64 --tcp",
    "delayed": f"{PING_PONG} -m 64",
}
PORTS = {name: port for port, name in enumerate([*SOCKPERF, "late-reader", "sizes", "bulk"], 7000)}
SIZES = "8 9 40 62 63 64 65 86 87 200 1200 1230 1252 1448 1472 1473 4000"
everywhere_we_trace = on(KVM, soak=(KVM_612, XEN))
recordings = {}


def send_everything(lab, folder):
    server = lab.address("guest-b")
    feed = "".join(
        f"{'T' if '--tcp' in SOCKPERF[name] else 'U'}:{server}:{PORTS[name]}\n" for name in SOCKPERF
    )
    lab.run("guest-b", "cat >/tmp/feed", input=feed.encode())
    with background(lab, "guest-b", "stdbuf -oL sockperf server -f /tmp/feed", ready="to block on socket"):
        for name, mode in SOCKPERF.items():
            # On one CPU, Xen may pass on each of a burst before the next is sent, so the wire bunches them.
            bunch = {"spike_ms": 60, "spike_every_ms": 400, "spike_length_ms": 60} if "load" in name else {}
            lab.wire(delay_ms=20 * (name == "delayed"), **bunch)
            log = "--dontwarmup --full-rtt --full-log /tmp/log.csv"
            lab.run("guest-a", f"sockperf {mode} -i {server} -p {PORTS[name]} {log}")
            lab.pull("guest-a", "/tmp/log.csv", folder / f"{name}.csv")
    program, _ = lab.each(lambda node: exchange(lab, node), ["guest-a", "guest-b"])
    for name, sleep, messages in (("late-reader", 0.04, "15 64"), ("sizes", 0, f"3 {SIZES}")):
        lab.wire(pcap=folder / f"{name}.pcap")
        with background(lab, "guest-b", f"{program} serve {server} {PORTS[name]} {sleep}", ready="listening"):
            sent = lab.run("guest-a", f"{program} send {server} {PORTS[name]} {messages}")
        (folder / f"{name}.txt").write_text(sent)
    (folder / "unread.txt").write_text(lab.run("guest-b", "cat /tmp/unread && rm /tmp/unread"))
    lab.wire()
    sink = f"socat -d -d -u TCP-LISTEN:{PORTS['bulk']},reuseaddr CREATE:/tmp/bulk"
    with background(lab, "guest-b", sink, ready="listening"):
        source = f"head -c 4000000 /usr/bin/python3 | socat -b 65536 -u - TCP:{server}:{PORTS['bulk']}"
        lab.run("guest-a", source)
        lab.run("guest-b", "until [ $(wc -c </tmp/bulk) -ge 4000000 ]; do sleep 0.1; done")
    differences = lab.run("guest-b", "head -c 4000000 /usr/bin/python3 | cmp - /tmp/bulk 2>&1", check=False)
    (folder / "bulk.txt").write_text(differences)


@pytest.fixture
def traced(lab, tmp_path_factory):
    if lab.config not in recordings:
        recordings[lab.config] = None
        folder = tmp_path_factory.mktemp(f"traced-{lab.config.hypervisor}-{lab.config.kernel}-")
        equip(lab)
        lab.load_modules()
        with recording(lab, folder, everywhere(lab)) as result:
            send_everything(lab, folder)
        lab.unload_modules()
        recordings[lab.config] = result
    assert recordings[lab.config], "the recording failed in an earlier test"
    return recordings[lab.config]


def round_trips(trace, name):
    trips = trace.round_trips
    return trips[trips.request.isin(journeys_of(trace, PORTS[name]).index)]


def assert_agrees(found):
    assert found is not None, "the traced round trips do not line up with sockperf's log"
    assert len(found.pairs) >= 0.99 * found.rows
    assert found.unmatched_trips <= 0.01 * found.rows
    assert (found.pairs.outside_ns >= 0).all()


@on(XEN, soak=(KVM,))
def test_quiet_from_the_command_line(lab, tmp_path):
    run = tmp_path / "run"
    machines = ["--hypervisor", lab.config.hypervisor, "--kernel", lab.config.kernel]
    command = [sys.executable, "-m", "timecapsule.cli.main", "lab", "run", "quiet", *machines, "-o", run]
    subprocess.run(command, check=True)

    trace = timecapsule.load(run)
    assert_whole(trace, trace.manifest["workload"]["port"])
    log = read_full_log(trace.file(trace.described.workload.full_log))
    assert_agrees(match(workload_trips(trace, trace.round_trips), log))
    assert (trace.journeys.joined == "capsule").mean() >= 0.99
    assert json.loads((run / "report/report.json").read_text())["agreement"]["outside_p50_ns"] > 0
    assert "guest-a → guest-b" in (run / "report/report.html").read_text()


@everywhere_we_trace
@pytest.mark.parametrize("name", ["udp-64", "udp-600", "tcp-32", "tcp-600"])
def test_ping_pong_is_whole_and_agrees_with_sockperf(traced, name):
    trace = traced.trace
    assert_whole(trace, PORTS[name])
    assert_agrees(match(round_trips(trace, name), read_full_log(traced.folder / f"{name}.csv")))
    assert (journeys_of(trace, PORTS[name]).joined == "capsule").mean() >= 0.99


@everywhere_we_trace
@pytest.mark.parametrize("name", ["udp-load", "tcp-load"])
def test_under_load_is_whole(traced, name):
    assert_whole(traced.trace, PORTS[name])
    journeys, stamps = journeys_of(traced.trace, PORTS[name]), traced.trace.stamps
    handovers = stamps[stamps.point.isin(["vhost.kick", "netback.event", "guest.interrupt"])]
    attached = handovers.journey.isin(journeys.index).sum()
    assert attached < 2 * len(journeys), "no kick or interrupt was suppressed, so this was no load"


@everywhere_we_trace
@pytest.mark.parametrize("name", ["udp-64", "tcp-32"])
def test_every_point_fires(traced, lab, name):
    stamps = traced.trace.stamps
    stamps = stamps[stamps.journey.isin(journeys_of(traced.trace, PORTS[name]).index)]
    for node in lab.nodes:
        wanted = GUEST_POINTS if node.startswith("guest") else NIC_POINTS | HOST_POINTS[lab.config.hypervisor]
        assert wanted - set(stamps.point[stamps.node == node]) == set(), f"never fired on {node}"


@everywhere_we_trace
def test_delay_in_the_relay_is_the_wire_s(traced):
    def layers(name):
        """Each layer's part of a round trip, at a percentile low enough to leave out this machine's noise."""
        trips, journeys = round_trips(traced.trace, name), journeys_of(traced.trace, PORTS[name])
        parts = journeys[[f"{layer}_ns" for layer in ("guest", "backend", "hypervisor", "host", "wire")]]
        return (parts.loc[trips.request] + parts.loc[trips.reply].to_numpy()).quantile(0.1)

    growth = layers("delayed") - layers("udp-64")
    assert growth.pop("wire_ns") == pytest.approx(40 * MS, rel=0.1)
    assert growth.max() < 4 * MS, growth


@everywhere_we_trace
@pytest.mark.parametrize("protocol", ["udp", "tcp"])
def test_a_late_reader_is_the_socket_s_wait(traced, protocol):
    journeys, segments = traced.journeys, traced.trace.segments
    requests = journeys[(journeys.dport == PORTS["late-reader"]) & (journeys.protocol == protocol)]
    segments = segments[segments.journey.isin(requests.index)]
    in_socket = segments.segment == "guest-b: socket.enqueue → socket.read"
    medians = segments[~in_socket].groupby("segment", observed=True).duration_ns.median()
    assert medians.max() < 10 * MS, medians
    # The reader sleeps for 40 ms, and waits for the CPU before and after, for as long as the machine is slow.
    # So each wait is held against the reader's own measure, which begins a little sooner and ends later.
    rows = map(str.split, (traced.folder / "unread.txt").read_text().splitlines())
    unread = np.array([int(ns) for kind, ns in rows if kind == protocol])
    waits = segments.duration_ns[in_socket].to_numpy()
    assert len(waits) == len(unread) == 15
    assert ((waits >= 40 * MS) & (waits <= unread)).all(), (waits, unread)
    assert np.median(unread - waits) < 10 * MS


@on(KVM, soak=(KVM_612,))
def test_the_bounds_contain_kvm_s_exact_offset(traced):
    """A guest's stamp, measured from its host's stamp beside it, is exact; the estimate must allow that."""
    exact, estimated = traced.trace, timecapsule.load(traced.folder, exact=False)
    for trace, method in ((exact, "exact"), (estimated, "two-way")):
        assert set(trace.clocks[trace.clocks.node.isin(["guest-a", "guest-b"])].method) == {method}
    truth, estimate = (
        trace.stamps[trace.stamps.point.isin(["driver.transmit", "tap.receive"])]
        .pivot(index="journey", columns="point", values=["time_ns", "error_ns"])
        .dropna()
        for trace in (exact, estimated)
    )
    assert len(truth) == len(estimate) > 100
    true_ns, estimated_ns = (
        (stamps.time_ns["tap.receive"] - stamps.time_ns["driver.transmit"]).to_numpy()
        for stamps in (truth, estimate)
    )
    # A guest's bound is its host's plus its own, and only its own matters between the two.
    bound = (estimate.error_ns["driver.transmit"] - estimate.error_ns["tap.receive"]).abs().to_numpy()
    assert np.isfinite(bound).all()
    assert (np.abs(estimated_ns - true_ns) <= bound + 2).all()


@everywhere_we_trace
def test_bytes_are_intact_while_the_wire_carries_capsules(traced):
    assert (traced.folder / "sizes.txt").read_text().endswith(f"\n{3 * 2 * len(SIZES.split())} intact\n")
    assert_whole(traced.trace, PORTS["sizes"])
    found = capsules(traced.folder / "sizes.pcap", PORTS["sizes"])
    assert {protocol for protocol, _ in found} == {6, 17}
    for _, capsule in found:
        assert (len(capsule), capsule[3]) == (22, 1), "the wire carries the id and the last stamp"
        assert sum(struct.unpack("<11H", capsule)) % 0xFFFF == 0


@everywhere_we_trace
def test_tcp_bulk_goes_by_key_and_arrives_intact(traced):
    assert (traced.folder / "bulk.txt").read_text() == ""
    assert_whole(traced.trace, PORTS["bulk"])
    # The small pieces at the ends of writes may carry capsules, and their number varies.
    journeys = journeys_of(traced.trace, PORTS["bulk"])
    assert journeys.length[journeys.joined == "key"].sum() > 0.9 * journeys.length.sum()
