# SPDX-License-Identifier: MIT
"""Working in windows gives the same journeys as working on everything at once."""

import numpy as np
import pytest

import timecapsule
from tests.support.scene import IN, OUT, RECEIVE, SEND, TCP, Scene, journeys, key
from timecapsule.analysis.formats.synthetic import write_run
from timecapsule.analysis.journeys.ends import Machines


def test_a_generated_run_is_the_same_in_many_windows(tmp_path):
    write_run(tmp_path, 30_000)
    whole, cut = timecapsule.load(tmp_path), timecapsule.load(tmp_path, window_records=200_000)
    assert (len(whole.windows()), len(cut.windows()) > 4) == (1, True)
    assert sum(len(window.journeys) for window in cut.windows()) == whole.counts["complete"] == 30_000
    assert cut.counts == whole.counts
    assert len(cut.round_trips) == len(whole.round_trips) == 15_000
    assert (cut.journeys["total_ns"] - whole.journeys["total_ns"]).abs().max() < 200
    assert cut.clocks["method"].tolist() == whole.clocks["method"].tolist()
    assert len(cut.events("host-a")) == len(whole.events("host-a"))
    assert cut.stamps[["journey", "point"]].equals(whole.stamps[["journey", "point"]])
    for group in cut.groups:
        assert (cut.journeys["journey"].to_numpy()[group.rows] == group.journey).all()


def test_the_estimate_for_a_guest_contains_the_exact_offset(tmp_path):
    write_run(tmp_path, 4000)
    exact, estimated = timecapsule.load(tmp_path).stamps, timecapsule.load(tmp_path, exact=False).stamps
    both = exact.merge(estimated, on=["journey", "node", "point"]).query("node == 'guest-a'")
    assert (both["error_ns_x"] == 0).all()
    assert ((both["time_ns_x"] - both["time_ns_y"]).abs() <= both["error_ns_y"]).all()


@pytest.mark.parametrize("wall_clock_error_s", [0, 7200])
def test_packets_that_stall_for_a_minute_are_complete(tmp_path, wall_clock_error_s):
    scene = Scene(tmp_path)
    realtime_ns = (1_800_000_000 + wall_clock_error_s) * 10**9
    scene.headers["host-b"]["clock"] = {
        "tsc_khz": 10**6,
        "tsc": scene.tsc("host-b", 0),
        "realtime_ns": realtime_ns,
    }
    scene.pings(*range(100, 64_000_000, 500_000))
    stalled = IN | {"vhost.dequeue": 60e6}, {point: 60e6 + time for point, time in RECEIVE.items()}
    scene.packet(1e6, scene.flow(), key(1), legs=(SEND, OUT, *stalled))
    stream = scene.flow(TCP)
    scene.socket("guest-a", 2e6, "socket.send", stream, 0, 10)
    scene.packet(30e6, stream, key(0, 10), legs=({"driver.transmit": 2}, OUT, IN, {"driver.receive": 25}))
    scene.socket("guest-b", 30e6 + 26, "socket.enqueue", stream, 0, 10)
    scene.socket("guest-b", 62e6, "socket.read", stream, 0, 10)
    trace = scene.load(window_records=400)
    assert len(trace.windows()) > 5
    assert set(trace.journeys["status"]) == {"complete"}
    assert np.round(journeys(trace)["total_ns"] / 1e9).tolist() == [60, 60]
    assert len(trace.journeys) == 2 + 2 * 128


@pytest.mark.parametrize("window_records", [400, 10**6])
def test_all_columns_of_nodes_compare_with_each_other(tmp_path, window_records):
    scene = Scene(tmp_path)
    scene.pings(*range(100, 8_000_000, 500_000))
    scene.packet(1e6, scene.flow(), key(1), legs=(SEND, OUT))
    trace = scene.load(window_records=window_records)
    columns = [trace.journeys[name] for name in ("src_node", "dst_node", "last_node")]
    columns += [frame["node"] for frame in (trace.stamps, trace.segments, trace.asides, trace.waits)]
    assert {tuple(column.cat.categories) for column in columns} == {tuple(trace.nodes)}
    complete = trace.journeys["status"] == "complete"
    assert (trace.journeys["last_node"] == trace.journeys["dst_node"])[complete].all()


def test_a_vm_that_the_next_window_meets_does_not_change_what_a_reader_holds(steady):
    machines = Machines([timecapsule.load(steady).nodes["host-a"]])
    names, devices = machines.names, machines.devices
    assert machines.behind(0, 7) == 1 and list(machines.devices) == [1]
    assert (names, devices) == (["host-a"], {})
