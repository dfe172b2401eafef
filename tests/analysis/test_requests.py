# SPDX-License-Identifier: MIT
"""Requests, from captures written record by record. A packet takes 30 µs from its write to its read."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import timecapsule
from bench.connections import SIZE, write_connections
from tests.support.scene import IN, OUT, RECEIVE, SEND, TCP, UDP, Scene, key
from timecapsule.analysis.formats.records import Flag, Type

PARTS = ["connect_ns", "request_ns", "server_ns", "reply_ns"]
LEAVE, ARRIVE = {"driver.transmit": 2}, {"driver.receive": 25}
SHAKE = ARRIVE | {"tcp.handshake": 30}


class Connection:
    def __init__(self, scene, port=40000, first=(1000, 5000)):
        self.scene, self.next = scene, list(first)
        self.flows = scene.flow(TCP, sport=port), scene.flow(TCP, "10.0.0.12", 11111, "10.0.0.11", port)

    def packet(self, at, back, seq, length, lost=False, flags=0, last=ARRIVE):
        legs = (LEAVE, OUT) if lost else (LEAVE, OUT, IN, last)
        self.scene.packet(at, self.flows[back], key(seq, length), back=back, flags=flags, legs=legs)

    def connect(self, at, again_at=None):
        syn, syn_ack = (seq - 1 for seq in self.next)
        self.scene.socket("guest-a", at, "socket.connect", self.flows[0], syn, 1)
        self.packet(at, False, syn, 1, again_at is not None, Flag.SYN, SHAKE)
        if again_at:
            self.packet(at := again_at, False, syn, 1, False, Flag.SYN | Flag.RETRANSMIT, SHAKE)
        self.packet(at + 33, True, syn_ack, 1, False, Flag.SYN | Flag.SYN_ACK, SHAKE)

    def write(self, at, back=False, size=100, lost=False, again_at=None, read=True):
        writer, reader = ("guest-b", "guest-a") if back else ("guest-a", "guest-b")
        flow, seq = self.flows[back], self.next[back]
        self.next[back] += size
        self.scene.socket(writer, at, "socket.send", flow, seq, size)
        self.packet(at, back, seq, size, lost or again_at is not None)
        if again_at:
            self.packet(at := again_at, back, seq, size, lost, Flag.RETRANSMIT)
        for point, delay in [] if lost else [("socket.enqueue", 26), ("socket.read", 30)][: 1 + read]:
            self.scene.socket(reader, at + delay, point, flow, seq, size)

    def exchange(self, at, think=10):
        self.write(at)
        self.write(at + 30 + think, back=True)

    def close(self, at):
        self.scene.add("guest-a", at, Type.EVENT, "tcp.close", b=self.flows[0])


def requests_of(scene, **options):
    trace = scene.load(**options)
    requests = trace.requests[trace.flows["protocol"].to_numpy()[trace.requests["flow"]] != "icmp"]
    layers = trace.request_layers.groupby("request")["duration_ns"].sum()
    assert (requests[PARTS].sum(axis=1) == requests["total_ns"]).all()
    assert (layers.reindex(requests["request"], fill_value=0).to_numpy() == requests["total_ns"]).all()
    assert (requests.filter(regex="server_.+_ns").sum(axis=1) == requests["server_ns"]).all()
    return requests.sort_values("start_ns", ignore_index=True)


def parts(requests):
    """In microseconds. The clocks of the two machines are known to a fraction of one."""
    return (requests[PARTS] / 1000).round().astype(int).to_numpy().tolist()


def unpaired(scene):
    return dict(+next(iter(scene.load().windows())).unpaired)


def test_many_writes_each_way_are_one_request(scene):
    one = Connection(scene)
    one.connect(1000)
    for at, back in ((1100, False), (1200, False), (1300, True), (1700, True), (2000, False), (2050, True)):
        one.write(at, back)
    found = requests_of(scene)
    assert parts(found) == [[100, 130, 468, 32], [0, 30, 20, 30]]  # the first write took 2 µs to leave
    assert found[["request_bytes", "reply_bytes"]].to_numpy().tolist() == [[200, 200], [100, 100]]


def test_retransmissions_of_the_syn_the_request_and_the_reply(scene):
    one = Connection(scene)
    one.connect(1000, again_at=11_000)
    one.write(11_100, again_at=31_100)
    one.write(31_200, back=True, again_at=61_200)
    found = requests_of(scene)
    assert parts(found) == [[10_100, 20_030, 70, 30_030]]
    assert found[["retransmits", "last_node", "last_point"]].to_numpy().tolist() == [
        [3, "host-b", "nic.transmit"]
    ]
    resend = scene.load().request_layers.query("layer == 'resend'")["duration_ns"]
    assert resend.to_numpy() / 1000 == pytest.approx([10_002, 20_002, 30_002], abs=1)


@pytest.mark.parametrize(
    ("ask", "answer", "expected", "last_seen"),
    [
        ({"lost": True, "again_at": 3000}, None, [0, 9000, 0, 0], "host-a nic.transmit"),
        ({"read": False}, None, [0, 9000, 0, 0], "guest-b socket.enqueue"),
        ({}, None, [0, 30, 8970, 0], "guest-b socket.read"),
        ({}, {"lost": True, "again_at": 3000}, [0, 30, 70, 8900], "host-b nic.transmit"),
    ],
)
def test_an_unanswered_request_lasts_until_the_client_gives_up(scene, ask, answer, expected, last_seen):
    one = Connection(scene)
    one.write(1000, **ask)
    if answer:
        one.write(1100, back=True, **answer)
    one.close(10_000)
    found = requests_of(scene)
    assert (parts(found), found["answered"].item()) == ([expected], False)
    assert f"{found['last_node'].item()} {found['last_point'].item()}" == last_seen


def test_a_reply_after_the_client_gave_up_answers_nothing(scene):
    one = Connection(scene)
    one.write(1000)
    one.close(2000)
    one.write(5000, back=True, read=False)
    found = requests_of(scene)
    assert (parts(found), found["answered"].item()) == ([[0, 30, 970, 0]], False)


def test_bytes_that_nobody_reads_after_the_reply_are_not_waited_for(scene):
    one = Connection(scene)
    one.exchange(1000)
    one.write(3000, back=True, read=False)
    assert parts(requests_of(scene)) == [[0, 30, 10, 30]]


def test_a_port_that_is_used_again_and_a_connection_made_ahead_of_time(scene):
    for at, first, wait in ((1000, 9000, 100), (5000, 3000, 100), (10_000, 77, 600_000)):
        one = Connection(scene, first=(first, 2 * first))
        one.connect(at)
        one.exchange(at + wait)
    Connection(scene, port=40001).connect(2000)
    assert [row[0] for row in parts(requests_of(scene))] == [100, 100, 0]


def test_pipelined_traffic_is_counted_and_not_paired(scene):
    one = Connection(scene)
    for at in range(1000, 1500, 50):
        one.write(at)
        one.write(at + 35, back=True)
    assert requests_of(scene).empty and unpaired(scene) == {"overlapping": 10}


def test_a_stream_one_way_is_no_request(scene):
    one = Connection(scene)
    for at in range(1000, 2000, 50):
        one.write(at)
    assert requests_of(scene).empty and not unpaired(scene)


def test_datagrams_are_answered_in_order_and_the_lost_are_counted(scene):
    there, back = scene.flow(UDP), scene.flow(UDP, "10.0.0.12", 11111, "10.0.0.11", 40000)
    whole = (SEND, OUT, IN, RECEIVE)
    for at, answer_at, legs in (
        (1000, 1200, whole),
        (1050, 1250, whole),
        (1100, None, whole[:2]),
        (2000, None, whole),
        (3000, 3040, whole),
    ):
        scene.packet(at, there, key(at), legs=legs)
        if answer_at:
            scene.packet(answer_at, back, key(answer_at), back=True)
    found = requests_of(scene)
    assert found["answered"].tolist() == [True, True, False, False, True]
    assert [row[2] for row in parts(found)] == [170, 170, 0, 0, 10]


TURN = st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(0, 150_000), st.booleans())


@settings(max_examples=6, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    st.lists(st.lists(TURN, min_size=1, max_size=3), min_size=1, max_size=3), st.integers(0, (1 << 32) - 1)
)
def test_requests_are_what_the_clients_did_whatever_the_windows(tmp_path_factory, connections, first):
    scene, expected = Scene(tmp_path_factory.mktemp("turns")), []
    # A retransmission is told from its original by how long other packets of its window took.
    scene.pings(*range(100, 2_000_000, 50_000))
    for number, turns in enumerate(connections):
        one, at = Connection(scene, 40000 + number, (first, first // 2)), 1000 + 7 * number
        for asks, answers, think, loses in turns:
            began = at
            for write in range(asks):
                one.write(at := at + 2000 * bool(write))
            at += 40 + think
            for write in range(answers):
                again_at = at + 200_000 if loses and write == answers - 1 else None
                one.write(at, back=True, again_at=again_at)
                at = (again_at or at) + 2000
            expected.append([began, at - 1970 - began, 100 * asks, 100 * answers, int(loses)])
    for window_records in (10**6, 600):
        found = requests_of(scene, window_records=window_records)
        assert found["answered"].all()
        facts = found.assign(us=(found["total_ns"] / 1000).round())[
            ["us", "request_bytes", "reply_bytes", "retransmits"]
        ]
        assert facts.to_numpy().tolist() == [row[1:] for row in sorted(expected)]


def test_short_connections_across_windows(tmp_path):
    trace = timecapsule.load(write_connections(tmp_path, 3000), window_records=60_000)
    requests = pd.concat(window.requests for window in trace.windows())
    assert len(trace.windows()) > 2 and len(requests) == len(set(requests["flow"])) == 3000
    assert np.unique(requests[["answered", "total_ns", "reply_bytes"]].astype(int), axis=0).tolist() == [
        [1, 60_000, SIZE]
    ]
    assert trace.flow_table.label(requests["flow"].iloc[0]) == "tcp 10.0.0.0:40000 → 10.1.0.12:80"


def test_connections_that_share_a_hash_are_counted_and_not_called_unanswered(scene, monkeypatch):
    one = Connection(scene)
    hashes = iter((7, one.flows[1]))
    monkeypatch.setattr("zlib.crc32", lambda name: next(hashes))
    other = Connection(scene, port=40001, first=(1 << 20, 1 << 21))
    one.exchange(1000)
    other.exchange(2000)
    assert requests_of(scene).empty and set(unpaired(scene)) == {"shared_hash"}
