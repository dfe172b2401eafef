# SPDX-License-Identifier: MIT
"""What real NICs do and the lab's do not, with the device in programs/nic.c."""

import pytest

from tests.support.tracing import SINK, checksum_errors, equip, misordered, recording, status
from tests.support.variants import load_nic

HOST, FAR, BOX = "host-a", "10.7.0.2", "ip netns exec box"


@pytest.fixture
def nic(scratch_lab):
    equip(scratch_lab, [HOST])
    scratch_lab.load_modules([HOST])
    load_nic(scratch_lab, HOST)
    scratch_lab.run(HOST, f"{BOX} traffic serve; {BOX} order serve")
    return scratch_lab


def points_of(run):
    stamps = run.trace.stamps
    return stamps.point.astype(str).groupby(stamps.journey).agg(list)


@pytest.mark.soak
def test_partial_gso_and_a_nic_on_a_nic(nic, tmp_path):
    send = """import os, socket
s = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
s.sendto(os.urandom(64), ("10.8.0.2", 7001))
s.setsockopt(socket.SOL_UDP, 103, 1000)
for size in (4000, 4500):
    s.sendto(os.urandom(size), ("10.7.0.2", 7999))"""
    with recording(nic, tmp_path, {HOST: "--interface near"}, "udp") as run:
        nic.run(HOST, "python3 -S -", input=send.encode())
    assert nic.run(HOST, "cat /sys/class/net/near/statistics/tx_compressed") == "2\n"
    cut = points_of(run)[run.journeys.index[run.journeys.dport == 7999]]
    assert ["nic.transmit" in points for points in cut] == [True] * 9

    with recording(nic, tmp_path / "stacked", {HOST: ""}, "port 7001") as run:
        nic.run(HOST, "python3 -S -", input=send.encode())
    assert len(run.at(HOST, "nic.transmit")) == 1
    assert {"socket.send", "nic.transmit"} <= set(points_of(run).iloc[0])


@pytest.mark.soak
def test_gro_by_fragments_and_ipsec_offload(nic, tmp_path):
    errors = checksum_errors(nic, [HOST])
    nic.run(HOST, "echo 10 >/sys/module/nic/parameters/delay_ms")
    with recording(nic, tmp_path, {HOST: f"--arm near --lifted-to {FAR}"}):
        assert not misordered(nic, HOST, FAR)
        nic.run(HOST, f"traffic udp,{FAR},7000,2,1,64,65,1000 tcp,{FAR},7000,2,1,64,65,1000")
        before = status(nic, HOST)
        nic.run(HOST, f"ip xfrm policy add dst 10.9.9.9 dir out; traffic udp,{FAR},7000,5,64")
        after = status(nic, HOST)
    assert checksum_errors(nic, [HOST]) == errors
    assert (before["capsules_sent"], before["capsules_lifted"], before["lifted_early"]) == (28, 28, 20)
    assert (after["capsules_sent"], after["keyed_unsafe"]) == (28, 5)


@pytest.mark.soak
def test_only_the_first_poll_is_the_interrupt_s(nic, tmp_path):
    nic.run(HOST, "echo 500 >/sys/module/nic/parameters/delay_ms")
    rps = f"{BOX} sh -c 'echo 1 >/sys/class/net/far/queues/rx-0/rps_cpus'"
    with recording(nic, tmp_path, {HOST: ""}, f"port {SINK}") as run:
        flood = f"traffic flood,{FAR},{SINK},40,64; sleep 1"
        nic.run(HOST, f"{flood}; {rps}; {flood}")
    received = run.at(HOST, "nic.receive")["id"]
    assert len(received) == 80
    # A poll has room for 16, of which the last few come up after its end. With RPS, all do.
    announced = list(run.at(HOST, "nic.interrupt")["id"])
    assert 0 < len(announced) <= 16
    assert announced == list(received[: len(announced)])
