# SPDX-License-Identifier: MIT
"""What is said of things that the captures lack: drop reasons, points, nodes and stalls."""

import json
from collections import Counter

import pytest

import timecapsule
from tests.support.kept import kept, unpack
from timecapsule.analysis.findings.dropped import explain
from timecapsule.analysis.formats.benchmarks.benchmark import Benchmark
from timecapsule.analysis.report.missing import missing
from timecapsule.analysis.report.model import build
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.losses import Ending
from timecapsule.analysis.summary.selection import Selection

FORWARD = ("nf_hook_slow", "ip_forward.cold", "ip_rcv")


@pytest.mark.parametrize(
    ("function", "callers", "network", "reason", "said"),
    [
        ("tun_net_xmit [tun]", (), {"device tap0 tx_dropped": 9}, "FULL_RING", "tap0 tx_dropped rose by 9"),
        ("tcp_v4_rcv", (), {"TcpExtTCPBacklogDrop": 10}, "SOCKET_BACKLOG", "gave no reason"),
        ("tcp_v4_rcv", (), {"TcpExtTCPBacklogDrop": 1}, "NOT_SPECIFIED", "NOT_SPECIFIED in tcp_v4_rcv"),
        ("udp_queue_rcv_one_skb", (), {"UdpRcvbufErrors": 10}, "SOCKET_RCVBUFF", "UdpRcvbufErrors"),
        ("enqueue_to_backlog", (), {"UdpRcvbufErrors": 10}, "NOT_SPECIFIED", "enqueue_to_backlog"),
        ("nf_hook_slow", FORWARD, {"IpInReceives": 10}, "NETFILTER_DROP", "FORWARD hook. conntrack's"),
        ("nf_hook_slow", FORWARD, {"conntrack drop": 10}, "NETFILTER_DROP", "its table was full"),
    ],
)
def test_ten_drops_with_no_reason(function, callers, network, reason, said):
    ending = Ending("dropped", "host-a", "drop", "NOT_SPECIFIED", function, None, False, "data")
    why = explain(ending, 10, Counter([callers] if callers else []), network)
    assert why.reason == reason and said in " ".join(why.evidence)


def test_the_opening_names_each_gap(tmp_path):
    run = unpack(kept("quiet"), tmp_path)
    (run / "host-a.tcap").unlink()
    nodes = {"host-a": {}, "other": {}, "guest-a": {"host": "host-a"}}
    manifest = {
        "nodes": nodes,
        "experiment": {"nodes": {"other": {"trace": False}}},
        "clock_probe_port": 11110,
    }
    (run / "manifest.json").write_text(json.dumps(manifest))
    trace = timecapsule.load(run)
    trace.nodes["host-b"].hits["vhost.worker"], trace.nodes["guest-b"].lost_records = 0, 5
    workload = Benchmark("netperf", latency_us={"max": 5e6}, round_trip=True, observations=1000)
    said = " ".join(missing(trace, build(trace, Selection()).summary, Names(), workload))
    for words in (
        "The run was to trace host-a, and has no capture",
        "Not traced: other.",
        "host-b: vhost.worker never fired",
        "guest-b: 5 records found the ring full",
        "netperf measured 1,000 requests, and 192 were traced",
        "netperf's own slowest is 5.00 s, and ours 143 ms",
    ):
        assert words in said


def test_a_stall_is_a_finding_when_the_trigger_is_not_known_or_its_start_is_not_saved(tmp_path):
    run = unpack("two-triggers", tmp_path)
    (run / "manifest.json").write_text('{"clock_probe_port": 11110}')
    trace = timecapsule.load(run)
    assert [each.cause for each in build(trace, Selection()).findings] == ["slow-reader", "backend-wait"]
    trace.nodes["host-a"].counters["triggers"], trace.nodes["host-a"].header["trigger_ns"] = 1, 10**10
    assert build(trace, Selection()).findings[-1].segment == "host-a: not recorded"
