# SPDX-License-Identifier: MIT
"""Captures that released recorders wrote must open for ever.

format-1/ is a recording from the emulated lab (KVM, Linux 6.1): ping, then sockperf over UDP and TCP.
"""

import lzma
from pathlib import Path

import timecapsule


def test_format_1(tmp_path):
    for path in (Path(__file__).parent / "format-1").glob("*.tcap.xz"):
        (tmp_path / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
    trace = timecapsule.load(tmp_path)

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
