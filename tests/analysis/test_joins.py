# SPDX-License-Identifier: MIT
"""Datagrams: capsules, keys, forks, handovers, drops and layers."""

import numpy as np
import pytest

from tests.support.scene import IN, OUT, RECEIVE, SEND, Scene, journeys, key, route
from timecapsule.analysis.formats.records import Flag, Name, Type

WHOLE = list((SEND | OUT | IN | RECEIVE).items())
LAYER_COLUMNS = ["guest_ns", "backend_ns", "hypervisor_ns", "host_ns", "wire_ns"]


@pytest.mark.parametrize("joined", ["capsule", "key"])
def test_four_legs_make_one_journey(scene, joined):
    scene.packet(1000, scene.flow(), key(1), capsule=joined == "capsule")
    trace = scene.load()
    (journey,) = journeys(trace).itertuples()
    assert (journey.status, journey.joined, journey.direction) == ("complete", joined, "guest-a → guest-b")
    assert route(trace, journey.journey) == WHOLE
    assert journeys(trace)[LAYER_COLUMNS].to_numpy().tolist() == [[7000, 6000, 4000, 3000, 10_000]]
    assert trace.clocks["method"].tolist() == ["reference", "two-way", "exact", "exact"]
    assert 10_000 <= journey.error_ns < 11_000
    assert trace.nodes["guest-b"].host == "host-b"


def test_only_stamps_that_a_later_node_lifted_are_carried(scene):
    legs = scene.packet(1000, scene.flow(), key(1), capsule=True)
    scene.carried("host-a", legs[1], "guest-a", "socket.send", 1000)
    scene.carried("host-b", legs[2], "host-a", "tap.receive", 1005)
    assert scene.load().stamps.query("carried == 1")["point"].tolist() == ["socket.send", "tap.receive"]


@pytest.mark.parametrize(
    ("handovers", "kept"),
    [
        ({"vhost.kick": 3, "vhost.worker": 4}, ["vhost.kick", "vhost.worker"]),
        ({"vhost.kick": 1, "vhost.worker": 4}, ["vhost.worker"]),
        ({"vhost.kick": 3, "vhost.worker": -50}, ["vhost.kick"]),
        ({"vhost.kick": -9, "vhost.worker": -8}, []),
        ({"vhost.kick": 4, "vhost.worker": 3}, ["vhost.worker"]),
    ],
)
def test_a_handover_counts_only_between_its_neighbours(scene, handovers, kept):
    late = IN | {"vhost.signal": 22, "vcpu.run": 27}
    scene.packet(1000, scene.flow(), key(1), legs=(SEND, handovers | OUT, late, RECEIVE))
    trace = scene.load()
    found = dict(route(trace, journeys(trace)["journey"][0]))
    assert found == dict(WHOLE) | {point: handovers[point] for point in kept} | {"vhost.signal": 22}
    assert trace.counts["handovers_absent"] == 3 - len(kept)


def test_a_drop_has_its_reason_and_a_vanished_packet_its_last_point(scene):
    flow = scene.flow()
    scene.name(Name.REASON, 9, "FULL_RING")
    scene.name(Name.PLACE, 4, "a_function_with_a_long_name")
    leg = scene.packet(1000, flow, key(1), legs=(SEND, OUT, {"nic.receive": 17}))[2]
    scene.add("host-b", 1019, Type.STAMP, "drop", leg, b=9, c=4)
    scene.packet(2000, flow, key(2), legs=(SEND, OUT))
    scene.packet(3000, flow, key(3))
    dropped, vanished, _ = journeys(scene.load()).itertuples()
    assert (dropped.status, dropped.drop_reason) == ("dropped", "FULL_RING")
    assert dropped.drop_place == "a_function_with_a_long_name"
    assert (vanished.status, vanished.last_node, vanished.last_point) == ("partial", "host-a", "nic.transmit")
    assert dropped.direction == vanished.direction == "guest-a → guest-b"


def test_a_node_that_lost_its_records_makes_the_journey_partial(scene):
    flow = scene.flow()
    scene.packet(1000, flow, key(1))
    scene.packet(2000, flow, key(2), legs=(SEND, OUT, None, RECEIVE))
    found = journeys(scene.load())
    assert found["status"].tolist() == ["complete", "partial"]
    assert found["hypervisor_ns"][1] == 0


def test_between_guests_whose_hosts_are_untraced_nothing_is_called_wire(tmp_path):
    scene = Scene(tmp_path)
    for back in (False, True):
        scene.packet(
            1000 + 50 * back, scene.flow(sport=back), key(1), back=back, legs=(SEND, None, None, RECEIVE)
        )
    found = scene.load().journeys
    assert found["status"].tolist() == ["complete"] * 2
    assert (found["untraced_ns"].sum(), found["wire_ns"].sum()) == (46_000, 0)


def test_a_host_alone_gives_partial_journeys_without_a_stale_kick(tmp_path):
    scene = Scene(tmp_path)
    scene.packet(1000, scene.flow(), key(1), legs=(None, {"vhost.kick": -500} | OUT))
    trace = scene.load()
    assert trace.journeys["status"].tolist() == ["partial"]
    assert route(trace, 0) == [("tap.receive", 0), ("nic.transmit", 2)]


def test_nat_is_followed_and_its_reply_paired(scene):
    inside, outside = scene.flow(src="192.168.122.2"), scene.flow(src="10.0.0.1", sport=1024)
    leg = scene.packet(1000, inside, key(1), legs=(SEND, OUT))[1]
    scene.add("host-a", 1006, Type.REWRITE, 17, leg, b=outside, c=key(1))
    scene.leg("host-b", 1000, IN, outside, key(1))
    scene.leg("guest-b", 1000, RECEIVE, outside, key(1))
    answer = scene.flow(17, "10.0.0.12", 11111, "10.0.0.1", 1024)
    restored = scene.flow(17, "10.0.0.12", 11111, "192.168.122.2", 40000)
    leg = scene.packet(1033, answer, key(2), back=True, legs=(SEND, OUT, IN))[2]
    scene.add("host-a", 1050, Type.REWRITE, 17, leg, b=restored, c=key(2))
    scene.leg("guest-a", 1033, RECEIVE, restored, key(2))
    trace = scene.load()
    assert journeys(trace)["status"].tolist() == ["complete"] * 2
    trip = trace.round_trips.set_index("request").loc[journeys(trace)["journey"][0]]
    assert trip[["total_ns", "server_ns", "wire_ns"]].tolist() == [63_000, 3000, 20_000]


def test_a_flooded_packet_branches_and_the_capsule_picks_its_clone(scene):
    flow = scene.flow()
    parent = scene.packet(1000, flow, key(1), capsule=True, legs=(SEND, OUT, IN))[2]
    clone = scene.leg(
        "host-b", 1000, {"tap.enqueue": 17.5, "vhost.dequeue": 23}, flow, key(1), fork_of=parent
    )
    lifter = scene.leg("guest-b", 1000, RECEIVE, flow, key(1), after=parent)
    scene.carried("guest-b", lifter, "host-b", "nic.receive", 1017)
    scene.carried("guest-b", lifter, "host-b", "tap.enqueue", 1017.5)
    assert clone != parent
    trace = scene.load()
    assert journeys(trace).set_index("status")["spare"].to_dict() == {"partial": True, "complete": False}
    found = journeys(trace).set_index("status")["journey"]
    assert route(trace, found["partial"])[4:] == list(IN.items())
    assert route(trace, found["complete"])[4:7] == [
        ("nic.receive", 17),
        ("tap.enqueue", 17.5),
        ("vhost.dequeue", 23),
    ]


def test_each_datagram_of_a_udp_gso_send_is_a_journey(scene):
    flow = scene.flow()
    whole = scene.packet(1000, flow, key(0), legs=(SEND, {"tap.receive": 5}))
    for part in range(3):
        for node, leg in zip(("guest-a", "host-a"), whole, strict=True):
            if part:
                scene.add(node, 1002, Type.PART, 17, leg, part, flow, key(part))
        scene.leg("host-a", 1000 + part, {"nic.transmit": 7}, flow, key(part), fork_of=whole[1])
        scene.packet(1000 + part, flow, key(part), legs=(None, None, IN, RECEIVE))
    found = journeys(scene.load())
    assert set(found["status"]) == {"complete"}
    assert sorted(found["total_ns"]) == [30_000, 31_000, 32_000]


def test_datagrams_that_are_all_alike_are_told_apart_by_time(scene):
    flow = scene.flow()
    for number in range(20):
        scene.packet(
            1000 + 500 * number, flow, key(1), legs=(SEND, OUT) if number == 7 else (SEND, OUT, IN, RECEIVE)
        )
    found = journeys(scene.load())
    assert list(found.index[found["status"] != "complete"]) == [7]
    assert set(found["total_ns"].drop(7)) == {30_000}


def test_a_join_that_could_be_either_is_counted_and_not_made(scene):
    flow = scene.flow()
    scene.packet(1000, flow, key(1), legs=(SEND, OUT))
    scene.packet(1001, flow, key(1))
    trace = scene.load()
    assert trace.counts["ambiguous_joins"] == 2
    assert set(journeys(trace)["status"]) == {"partial"}


def test_an_aside_ends_no_segment(scene):
    scene.packet(1000, scene.flow(), key(1), legs=(SEND | {"transmit.complete": 9}, OUT, IN, RECEIVE))
    trace = scene.load()
    (journey,) = journeys(trace).itertuples()
    assert route(trace, journey.journey) == WHOLE
    assert trace.asides.to_numpy().tolist() == [
        [journey.journey, "guest-a", "transmit.complete", journey.start_ns + 9000]
    ]


def test_a_reply_answers_the_request_read_last(scene):
    there, back = scene.flow(), scene.flow(17, "10.0.0.12", 11111, "10.0.0.11", 40000)
    scene.packet(900, back, key(99), back=True)
    for number in range(10):
        scene.packet(1000 + 100 * number, there, key(number))
    scene.packet(1435, back, key(50), back=True)
    trips = scene.load().round_trips
    assert sorted(trips["total_ns"]) == [65_000, 66_000, 66_000, 66_000]


def test_clock_probes_calibrate_but_are_no_journeys(tmp_path):
    scene = Scene(tmp_path)
    (tmp_path / "manifest.json").write_text('{"clock_probe_port": 9}')
    scene.packet(1000, scene.flow(), key(1))
    scene.packet(1100, scene.flow(sport=9), key(2), back=True)
    trace = scene.load()
    assert (len(trace.journeys), trace.counts["clock_probes"], trace.warnings) == (1, 1, [])


def test_one_way_traffic_says_so(tmp_path):
    scene = Scene(tmp_path)
    for number in range(50):
        scene.packet(1000 * number, scene.flow(), key(number))
    trace = scene.load()
    assert np.isinf(trace.journeys["error_ns"]).all()
    assert trace.journeys["wire_ns"].max() < 100
    assert "above the minimum" in trace.warnings[0]


def test_a_wrong_offset_is_refused(scene):
    scene.headers["host-a"]["vms"] = [{"pid": 1, "name": "guest-a", "vcpus": [{"id": 0, "tsc_offset": 5}]}]
    trace = scene.load()
    assert trace.clocks.set_index("node")["method"]["guest-a"] == "two-way"
    assert "guest-a" in trace.warnings[0]


@pytest.mark.parametrize("jump_us", [5e6, -2e5, -3e6])
def test_a_guest_whose_tsc_jumps_gets_a_new_epoch(tmp_path, jump_us):
    scene = Scene(tmp_path)
    scene.jumps["guest-b"] = (1_005_000, jump_us)
    scene.pings(*range(100, 2_000_000, 10_000))
    trace = scene.load()
    assert trace.clocks.query("node == 'guest-b'")["method"].tolist() == ["exact", "two-way"]
    assert trace.journeys["total_ns"].between(25_000, 27_000).all()
    assert any("new clock epoch began at 1.01" in warning for warning in trace.warnings)


def test_a_cover_starts_no_journey(scene):
    scene.leg("host-b", 1000, IN, scene.flow(), key(1), Flag.COVER)
    assert journeys(scene.load()).empty


@pytest.mark.parametrize(("requests", "replies", "trips"), [(3, 3, [(0, 3), (1, 4), (2, 5)]), (3, 2, [])])
def test_a_batch_of_replies_is_paired_in_order_or_counted(tmp_path, requests, replies, trips):
    scene = Scene(tmp_path)
    there, back = scene.flow(), scene.flow(17, "10.0.0.12", 11111, "10.0.0.11", 40000)
    for number in range(requests + replies):
        reply = number >= requests
        scene.packet(100 * number, back if reply else there, key(number), back=reply)
    trace = scene.load()
    assert list(zip(trace.round_trips["request"], trace.round_trips["reply"], strict=True)) == trips
    assert trace.counts["unpaired_replies"] == replies - len(trips)


def test_sampled_traffic_has_no_round_trips(scene):
    scene.headers["guest-a"]["sample"] = 64
    assert scene.load().round_trips.empty


def test_legs_that_share_an_id_are_counted_and_not_mixed_up(scene):
    flow = scene.flow()
    leg = scene.packet(1000, flow, key(1), legs=(None, OUT))[1]
    scene.add("host-a", 5000, Type.BEGIN, 17, leg, b=flow, c=key(2))
    scene.add("host-a", 5000, Type.STAMP, "tap.receive", leg)
    trace = scene.load()
    assert (len(journeys(trace)), trace.counts["stray_stamps"]) == (0, 3)


@pytest.mark.parametrize(("signal", "last"), [({"vhost.signal": 22}, "vcpu.run"), ({}, "vhost.dequeue")])
def test_a_journey_ends_at_a_vcpus_run_only_after_a_signal(scene, signal, last):
    scene.packet(1000, scene.flow(), key(1), legs=(SEND, OUT, IN | signal | {"vcpu.run": 9000}))
    assert journeys(scene.load())["last_point"].tolist() == [last]


def test_the_sampled_datagrams_of_a_cover_are_journeys(scene):
    flow = scene.flow()
    whole = scene.packet(1000, flow, key(0), flags=Flag.COVER, legs=(SEND,))[0]
    scene.add("guest-a", 1000, Type.PART, 17, whole, 3, flow, key(3))
    scene.packet(1000, flow, key(3), legs=(None, OUT, IN, RECEIVE))
    assert journeys(scene.load())["status"].tolist() == ["complete"]
