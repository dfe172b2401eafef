# SPDX-License-Identifier: MIT
"""The scenarios show what they are meant to, among them the three experiments of the Time Capsule paper."""

from dataclasses import replace

import pytest

import timecapsule
from tests.support.lab import KVM, LIBVIRT, XEN, assert_whole, journeys_of, on
from timecapsule.analysis.journeys.sites import LAYERS
from timecapsule.analysis.report.model import build
from timecapsule.analysis.summary.selection import Selection
from timecapsule.cli.run.scenarios import find_scenario, run_scenario

pytestmark = pytest.mark.soak

PORT = 11111
REQUESTS = "guest-a → guest-b"
SECOND = 1_000_000_000
OTHER_XEN = replace(XEN, scheduler="credit2", native_tsc=True, vcpus=2, queues=2)


def trace_of(lab, name, out):
    scenario = find_scenario(name, hypervisor=lab.config.hypervisor)
    run_scenario(lab, scenario, out, report=False)
    return timecapsule.load(out)


def requests(trace):
    journeys = journeys_of(trace, PORT)
    return journeys[(journeys.src_node == "guest-a") & (journeys.status == "complete")]


def test_tcp_bulk(lab, tmp_path):
    trace = trace_of(lab, "tcp-bulk", tmp_path)
    assert_whole(trace, PORT)
    assert (requests(trace).joined == "key").mean() > 0.9


def test_ipv6(lab, tmp_path):
    trace = trace_of(lab, "ipv6", tmp_path)
    assert_whole(trace, PORT)
    assert set(trace.flows.src[requests(trace).flow]) == {"fd00::11"}


def test_nat(lab, tmp_path):
    trace = trace_of(lab, "nat", tmp_path)
    assert_whole(trace, PORT)
    assert set(trace.flows.src[requests(trace).flow]) == {"192.168.122.11"}
    assert "1 received" in lab.run("guest-b", "ping -c 1 10.0.0.11"), "the lab was not put back"


@on(LIBVIRT)
def test_netperf_rr(lab, tmp_path):
    trace = trace_of(lab, "netperf-rr", tmp_path)
    assert_whole(trace, PORT)
    assert trace.manifest["nodes"]["guest-b"]["domain"] == "guest-b"


@on(KVM, XEN)
def test_interference_shows_both_moments(lab, tmp_path):
    trace = trace_of(lab, "interference", tmp_path)
    (netperf,) = trace.manifest["background"]
    changes = [change for change in build(trace, Selection()).changes if change.direction == REQUESTS]
    up, down = changes[0], changes[-1]
    assert up.after_ns > 2 * up.before_ns
    assert down.after_ns < down.before_ns / 2
    # netperf is slow to stop on a busy host, and its socket's buffer drains after that.
    assert -1.5 < (down.time_ns - up.time_ns) / SECOND - (netperf["stop_s"] - netperf["start_s"]) < 4


@on(KVM, XEN)
def test_colocated_bulk_shows_the_queue_and_what_was_ahead(lab, tmp_path):
    first = build(trace_of(lab, "colocated-bulk", tmp_path), Selection()).findings[0]
    assert first.cause == "queueing"
    assert first.segment in ("host-b: tap.enqueue → vhost.dequeue", "host-b: netback.enqueue → netback.copy")
    assert first.ahead_packets >= 20


def tail_behind_the_neighbour(trace):
    """Checks that guest-b2 makes the tail, and returns its turns on the CPU that the tail waited out."""
    journeys = requests(trace)
    tail = journeys.nlargest(len(journeys) // 20, "total_ns")
    assert tail[[f"{layer}_ns" for layer in LAYERS]].sum().idxmax() == "hypervisor_ns"
    waits = trace.waits[trace.waits.journey.isin(tail.index) & (trace.waits.state == "runnable")]
    assert "guest-b2" in waits.groupby("culprit", observed=True).duration_ns.sum().idxmax()
    return waits.duration_ns[waits.culprit.str.contains("guest-b2")]


def test_cpu_hog_s_tail_is_the_hypervisor_s(lab, tmp_path):
    tail_behind_the_neighbour(trace_of(lab, "cpu-hog", tmp_path))


@on(OTHER_XEN)
def test_waits_behind_the_neighbour_are_seen_with_credit2(lab, tmp_path):
    """Here they are short, and fall in any segment: they do not make the tail."""
    trace = trace_of(lab, "cpu-hog", tmp_path)
    behind = trace.waits[trace.waits.culprit.str.contains("guest-b2", na=False)]
    assert behind.journey.nunique() >= len(requests(trace)) / 10


@on(XEN)
def test_cpu_hog_s_spikes_follow_xen_s_time_slice(scratch_lab, tmp_path):
    scratch_lab.start_guest("guest-b2")
    # Few packets meet a whole slice, so the run is longer.
    text = find_scenario("cpu-hog", hypervisor="xen").path.read_text().replace('"10s"', '"30s"')
    for tslice_ms in (30, 60):
        path = tmp_path / f"{tslice_ms}.toml"
        path.write_text(text.replace("fault_ms=30", f"fault_ms={tslice_ms}"))
        trace = trace_of(scratch_lab, str(path), path.with_suffix(""))
        # The slice limits one turn, not a whole wait: the neighbour can get another after dom0's.
        turns_ms = tail_behind_the_neighbour(trace) / 1e6
        # A packet may come partway into the slice. Emulated, the timer that ends it fires up to 3 ms late,
        # and the very longest turns are those in which the emulator itself paused.
        full_ms = turns_ms[turns_ms > 0.75 * tslice_ms]
        assert len(full_ms) >= 3 and full_ms.median() < tslice_ms + 3, turns_ms.nlargest(20)


@on(OTHER_XEN)
def test_xen_with_a_native_tsc_and_two_queues(lab, tmp_path):
    assert lab.run("guest-a", "ls /sys/class/net/eth0/queues").split() == ["rx-0", "rx-1", "tx-0", "tx-1"]
    trace = trace_of(lab, "quiet", tmp_path)
    assert_whole(trace, PORT)
    assert not any(node.header["clock"]["xen"]["emulated"] for node in trace.nodes.values())
