# SPDX-License-Identifier: MIT
"""Captures that released recorders wrote must open for ever.

format-1/ has recordings from the emulated lab (Linux 6.1). ping-pong is ping, then sockperf over UDP
and TCP. lossy is netperf's TCP_STREAM over a wire that loses 2% of its frames, beside UDP clock probes.
restore-kvm and restore-xen are runs of tests/lab/test_schedulers.py.
"""

import pytest

import timecapsule
from tests.support.accounts import (
    assert_agrees_with_schedstat,
    assert_agrees_with_stolen_time,
    assert_new_epoch,
)
from tests.support.kept import unpack


def test_ping_pong(tmp_path):
    trace = timecapsule.load(unpack("ping-pong", tmp_path))

    journeys = trace.journeys.join(trace.flows, on="flow")
    complete = journeys[journeys["status"] == "complete"]
    assert complete["protocol"].value_counts().to_dict() == {"tcp": 173, "udp": 165, "icmp": 10}
    # sockperf closed its sockets with one reply of each protocol unread.
    assert sorted(journeys.loc[journeys["status"] != "complete", "last_point"]) == ["drop", "socket.enqueue"]
    assert (trace.counts["joined_by_capsule"], trace.counts["negative_segments"]) == (350, 0)
    assert len(trace.round_trips) == 173
    assert trace.clocks["method"].tolist() == ["reference", "two-way", "exact", "exact"]
    assert trace.stamps.query("carried == 1")["node"].nunique() == 4

    kicks = trace.segments.query("segment == 'host-a: vhost.kick → vhost.worker'")["duration_ns"]
    assert abs(kicks.median() - 244_639) <= 1
    waits = trace.waits.query("segment == 'host-a: vhost.kick → vhost.worker'")
    assert waits["duration_ns"].sum() == kicks.sum()
    assert set(waits["thread"]) == {"vhost-141 of guest-a"}


@pytest.mark.parametrize("window_records", [3000, 10**6])
def test_tcp_over_a_lossy_wire(tmp_path, window_records):
    trace = timecapsule.load(unpack("lossy", tmp_path), window_records=window_records)
    journeys = trace.journeys.join(trace.flows, on="flow").query("protocol == 'tcp'")
    assert journeys.groupby(["status", "retransmit", "last_point"], observed=True).size().to_dict() == {
        ("complete", False, "socket.read"): 574,
        ("complete", True, "socket.read"): 25,
        ("partial", False, "nic.transmit"): 12,
    }
    sends = trace.stamps.query("point == 'socket.send'")["journey"]
    assert (journeys["journey"].isin(sends) == ~journeys["retransmit"]).all()
    assert (trace.counts["ambiguous_joins"], trace.counts["negative_segments"]) == (0, 0)


@pytest.mark.parametrize(
    ("name", "assert_agrees"),
    [("restore-kvm", assert_agrees_with_schedstat), ("restore-xen", assert_agrees_with_stolen_time)],
)
def test_a_busy_host_and_a_restored_guest(tmp_path, name, assert_agrees):
    trace = timecapsule.load(unpack(name, tmp_path))
    assert_agrees(trace)
    assert_new_epoch(trace)
    assert any("Xen emulates its TSC" in warning for warning in trace.warnings) == (name == "restore-xen")
