# SPDX-License-Identifier: MIT
"""The scenarios show what they are meant to."""

import pytest
from lab_support import LIBVIRT, assert_whole, journeys_of, on

import timecapsule
from timecapsule.cli.scenarios import find_scenario, run_scenario

pytestmark = pytest.mark.soak

PORT = 11111
SECOND = 1_000_000_000


def trace_of(lab, name, out):
    scenario = find_scenario(name, hypervisor=lab.config.hypervisor)
    assert scenario.config == lab.config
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


def test_interference_shows_both_moments(lab, tmp_path):
    trips = trace_of(lab, "interference", tmp_path).round_trips
    medians = trips.total_ns.groupby((trips.start_ns - trips.start_ns.min()) // SECOND).median()
    assert medians.max() > 1.5 * max(medians.iloc[0], medians.iloc[-1]), medians


def test_cpu_hog_names_the_neighbour(lab, tmp_path):
    trace = trace_of(lab, "cpu-hog", tmp_path)
    journeys = requests(trace)
    tail = journeys.nlargest(len(journeys) // 20, "total_ns")
    waits = trace.waits[trace.waits.journey.isin(tail.index) & (trace.waits.state == "runnable")]
    held = waits.groupby("culprit", observed=True).duration_ns.sum()
    assert held["CPU 0/KVM of guest-b2"] > tail.total_ns.sum() / 2, held
