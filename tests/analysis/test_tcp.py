# SPDX-License-Identifier: MIT
"""TCP: a journey is one skb of the sender, and follows its last byte."""

import pytest

from tests.support.scene import IN, OUT, TCP, journeys, key, route
from timecapsule.analysis.formats.records import Flag, Type

LEAVE, ARRIVE = {"driver.transmit": 2}, {"driver.receive": 25}


def segment(scene, at, flow, seq, length, lost=False, **options):
    scene.packet(
        at, flow, key(seq, length), legs=(LEAVE, OUT) if lost else (LEAVE, OUT, IN, ARRIVE), **options
    )


def deliver(scene, at, flow, seq, length):
    scene.socket("guest-b", at, "socket.enqueue", flow, seq, length)
    scene.socket("guest-b", at + 4, "socket.read", flow, seq, length)


@pytest.mark.parametrize("first", [1000, (1 << 32) - 4000])
def test_a_send_that_is_split_and_merged_again(scene, first):
    flow = scene.flow(TCP)
    scene.socket("guest-a", 1000, "socket.send", flow, first, 6000)
    for skb in range(2):
        at, seq = 1000 + 3 * skb, first + 3000 * skb
        whole = scene.packet(at, flow, key(seq, 3000), legs=(LEAVE, {"tap.receive": 5}))[1]
        for piece in range(3):
            scene.leg(
                "host-a", at + piece, {"nic.transmit": 7}, flow, key(seq + 1000 * piece, 1000), fork_of=whole
            )
    scene.packet(1001, flow, key(first, 2000), legs=(None, None, IN, ARRIVE))
    scene.packet(1005, flow, key(first + 2000, 4000), legs=(None, None, IN, ARRIVE))
    deliver(scene, 1040, flow, first, 6000)
    trace = scene.load()
    found = journeys(trace)
    assert found[["status", "length", "total_ns"]].to_numpy().tolist() == [["complete", 3000, 44_000]] * 2
    times = sorted(dict(route(trace, journey))["nic.transmit"] for journey in found["journey"])
    assert times == [9, 12]


def test_a_lost_segment_its_retransmission_and_those_that_wait_behind_it(scene):
    flow = scene.flow(TCP)
    for number in range(3):
        scene.socket("guest-a", 1000 + 10 * number, "socket.send", flow, 100 * number, 100)
        segment(scene, 1000 + 10 * number, flow, 100 * number, 100, lost=number == 0)
        if number:
            scene.socket("guest-b", 1026 + 10 * number, "tcp.out_of_order", flow, 100 * number, 100)
    segment(scene, 1022, flow, 0, 100, flags=Flag.RETRANSMIT)
    deliver(scene, 1050, flow, 0, 300)
    trace = scene.load()
    lost, behind, _, again = journeys(trace).itertuples()
    assert (lost.status, lost.last_point) == ("partial", "nic.transmit")
    assert (again.status, again.retransmit, again.wire_ns) == ("complete", True, 10_000)
    assert route(trace, again.journey)[0][0] == "driver.transmit"
    assert route(trace, behind.journey)[-3:] == [
        ("tcp.out_of_order", 26),
        ("socket.enqueue", 40),
        ("socket.read", 44),
    ]
    assert trace.counts["ambiguous_joins"] == 0


def test_a_longer_retransmission_is_not_taken_for_the_original(scene):
    flow = scene.flow(TCP)
    segment(scene, 1000, flow, 0, 100, lost=True)
    segment(scene, 201_000, flow, 0, 200, flags=Flag.RETRANSMIT)
    deliver(scene, 201_030, flow, 0, 200)
    assert journeys(scene.load())["status"].tolist() == ["partial", "complete"]


def test_the_latest_send_counts_and_says_why_it_was_held(scene):
    flow = scene.flow(TCP)
    scene.socket("guest-a", 500, "socket.send", flow, 0, 1000)
    scene.socket("guest-a", 900, "socket.send", flow, 100, 900)
    segment(scene, 1000, flow, 100, 100, flags=2 << 12)
    deliver(scene, 1030, flow, 100, 100)
    scene.socket("guest-a", 1100, "tcp.ack", flow, 0, 200)
    trace = scene.load()
    assert journeys(trace)[["total_ns", "held_back"]].to_numpy().tolist() == [[134_000, "receive window"]]
    assert trace.asides["point"].tolist() == ["tcp.ack"]


def test_the_drop_of_an_earlier_piece_shows(scene):
    flow = scene.flow(TCP)
    scene.packet(1000, flow, key(0, 2000), legs=(LEAVE, OUT))
    leg = scene.leg("host-b", 1000, {"nic.receive": 17}, flow, key(0, 1000))
    scene.add("host-b", 1018, Type.STAMP, "drop", leg)
    scene.packet(1001, flow, key(1000, 1000), legs=(None, None, IN, ARRIVE))
    deliver(scene, 1030, flow, 0, 2000)
    assert journeys(scene.load())["status"].tolist() == ["complete", "dropped"]


def test_sequence_numbers_that_come_round_again_are_not_confused(scene):
    flow = scene.flow(TCP)
    for number in range(12):
        segment(scene, 1000 + 50_000 * number, flow, number << 30, 100)
        deliver(scene, 1030 + 50_000 * number, flow, number << 30, 100)
    assert journeys(scene.load())["total_ns"].tolist() == [32_000] * 12


@pytest.mark.parametrize("forked", [False, True])
def test_segments_that_merge_again_inside_a_node(scene, forked):
    flow = scene.flow(TCP)
    for number in range(2):
        legs = scene.packet(
            1000 + number, flow, key(100 * number, 100), legs=(LEAVE, OUT, {"nic.receive": 17})
        )
    onward = {"tap.enqueue": 18, "vhost.dequeue": 21}
    scene.leg("host-b", 1002, onward, flow, key(0, 200), fork_of=legs[2] if forked else None)
    scene.packet(1002, flow, key(0, 200), legs=(None, None, None, ARRIVE))
    deliver(scene, 1030, flow, 0, 200)
    trace = scene.load()
    assert journeys(trace)["status"].tolist() == ["complete"] * 2
    assert route(trace, journeys(trace)["journey"][0])[3:5] == [("nic.receive", 15), ("tap.enqueue", 18)]
