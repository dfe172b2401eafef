# SPDX-License-Identifier: MIT
"""A NIC's clock against the TSC, and its stamps in journeys, where the truth is known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scene import Scene, key, route
from timecapsule.analysis.formats.nicclock import NicClock
from timecapsule.analysis.formats.records import Flag, Type

EPOCH = 1_800_000_000 * 10**9
SEND = {"socket.send": 0, "nic.transmit": 5}
READ = {"nic.interrupt": 60, "nic.receive": 62, "socket.read": 70}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.integers(0, 99),
    st.floats(0.02, 2.98),
    st.sampled_from([0, 40, 10**4, -(10**4), -2 * 10**8, 10**9, -(10**17)]),
    st.sampled_from([0, 1e-8, -1e-6, 5e-4]),
)
def test_a_placed_stamp_is_within_the_bound_though_the_clock_is_steered(seed, when, step_ns, change):
    """It is stepped, or else its rate changes. The TSC ticks at 2 GHz."""
    chance = np.random.default_rng(seed)

    def nic(ticks):
        after = np.maximum(ticks / 2 - when * 1e9, 0)
        return (
            EPOCH
            + (ticks / 2 * 1.00002 + after * change * (not step_ns)).astype(np.int64)
            + step_ns * (after > 0)
        )

    read, stamped = np.arange(31) * 2 * 10**8, chance.integers(0, 6 * 10**9, 500)
    clock = NicClock(read + chance.integers(-300, 300, 31), nic(read), np.full(31, 300), 2e9)
    ticks, known = clock.place(nic(stamped), stamped + 20_000)
    assert known.mean() > 0.8 and clock.error_ticks < 4000
    assert np.abs(ticks - stamped)[known].max() <= clock.error_ticks


@pytest.mark.parametrize("ns", [[], [5], [5, 10**8], [5, 5, 5, 5]])
def test_a_clock_that_was_hardly_read_or_stands_still_places_nothing(ns):
    ticks = np.arange(len(ns)) * 10**8
    clock = NicClock(ticks, np.array(ns, np.int64), np.ones(len(ns), np.int64), 1e9)
    assert clock.error_ticks is None and not clock.place(np.array([7]), np.array([9]))[1].any()


def exchange(folder, odd):
    """The link takes 10 µs and the NICs 15 and 30. `odd` gives some packets other hardware stamps."""
    scene, hosts = Scene(folder), ["host-a", "host-b"]
    flows = scene.flow(), scene.flow(src="10.0.0.12", sport=11111, dst="10.0.0.11", dport=40000)
    for host in hosts:
        nic = {"ifindex": 2, "device": "eth0", "driver": "ice", "transmit": "all", "receive": "all"}
        scene.headers[host]["hardware_stamps"] = [nic]
        for at in range(0, 1_100_000, 100_000):
            scene.add(host, at, Type.EVENT, "nic.clock", EPOCH + 1000 * at, b=2, c=100)
    for number in range(40):
        at, back = 1000 + 20_000 * number, number % 2
        ends = zip(
            hosts[:: 1 - 2 * back],
            (SEND, READ),
            ("transmit", "receive"),
            odd.get(number, (20, 30)),
            strict=True,
        )
        for host, stamps, way, time in ends:
            leg = scene.leg(host, at, stamps, flows[back], key(number), Flag.LOCAL * (stamps is SEND))
            if time is not None:
                scene.add(
                    host, at + 65, Type.STAMP, f"nic.hardware_{way}", leg, b=2, c=EPOCH + 1000 * (at + time)
                )
    return scene


def test_the_wire_is_split_and_a_stamp_out_of_place_is_left_out(tmp_path):
    odd = {2: (None, 30), 4: (3, 30), 6: (20, 63), 8: (20, 61), 10: (10**7, -(10**7))}
    trace = exchange(tmp_path, odd).load()
    sent, came = ("nic.hardware_transmit", 20), ("nic.hardware_receive", 30)
    before, after = list(SEND.items()), list(READ.items())
    assert route(trace, 0) == [*before, sent, came, *after]
    assert route(trace, 2) == route(trace, 4) == [*before, came, *after]
    assert route(trace, 6) == [*before, sent, *after] and route(trace, 10) == before + after
    assert route(trace, 8) == [*before, sent, ("nic.hardware_receive", 61), *after[1:]]
    first = trace.journeys.iloc[0]
    assert (first["wire_ns"], first["host_ns"]) == pytest.approx((10_000, 60_000), abs=20)
    assert set(trace.journeys["status"]) == {"complete"}


def test_the_report_counts_them_and_says_how_much_tighter_the_clocks_are(cli, tmp_path):
    run = exchange(tmp_path, {2: (None, 30)}).write()
    report = cli("report", run, "--json").json
    clock, host = report["clocks"][1], report["hardware_stamps"][0]
    assert 10_200 <= clock["error_ns"] < 12_000 and 57_000 <= clock["software_error_ns"] < 59_000
    assert (host["sent"], host["sent_stamped"], host["nics"][0]["error_ns"]) == (20, 19, 101)
    assert "host-a: 1 of the 20 packets that it sent by a NIC have no hardware stamp" in report["missing"][0]
    assert "Without them, it would be within" in cli("report", run, "--markdown").out
