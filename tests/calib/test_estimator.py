# SPDX-License-Identifier: MIT
"""Calibration against generated clocks, whose truth is known."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from timecapsule.calib import Clock, Crossings, ExactLink, calibrate
from timecapsule.calib.pairs import calibrate_pairs


@dataclass
class Crystal:
    hz: float
    ppm: float = 0
    start: int = 0
    wander_ppm: float = 0
    period_s: float = 40

    def read(self, seconds):
        turn = 2 * np.pi / self.period_s
        own = seconds * (1 + self.ppm * 1e-6) + self.wander_ppm * 1e-6 / turn * np.sin(turn * seconds)
        return (own * self.hz).astype(np.uint64) + np.uint64(self.start)


CRYSTALS = {
    "a": Crystal(2.4e9, +30, 7 << 58, 0.5, 47),
    "b": Crystal(1.9e9, -30, 123_456_789_012, 1.0, 31),
    "c": Crystal(3.1e9, +11, (1 << 64) - 10**10, 0.3, 60),  # wraps during the run
}
HZ = {name: crystal.hz for name, crystal in CRYSTALS.items()}


def packets(directions, seconds=30, rate=1000, queue_us=5, seed=1, extra_us=lambda pair, time: 0):
    """`directions` maps "ab" to the least delay from a to b in microseconds."""
    rng = np.random.default_rng(seed)
    parts = []
    for pair, base_us in directions.items():
        time = rng.uniform(0, seconds, int(seconds * rate))
        delay = (base_us + rng.exponential(queue_us, len(time)) + extra_us(pair, time)) * 1e-6
        tx, rx = CRYSTALS[pair[0]].read(time), CRYSTALS[pair[1]].read(time + delay)
        columns = {"src": pair[0], "dst": pair[1], "tx_tsc": tx, "rx_tsc": rx}
        parts.append(pd.DataFrame({**columns, "time": time, "truth": delay * 1e9}))
    return pd.concat(parts).sort_values("time", ignore_index=True)


def solve(table, method="auto"):
    out, relations = calibrate_pairs(table, HZ, method)
    assert ((out.low_ns <= out.truth) & (out.truth <= out.high_ns)).all()
    return out.assign(error=(out.delay_ns - out.truth).abs()), relations


@pytest.mark.parametrize("seed", range(4))
def test_drifting_clocks_are_followed_within_100_ns(seed):
    out, relations = solve(packets({"ab": 20, "ba": 20}, seed=seed))
    assert out.error.quantile(0.99) < 100
    assert (out.high_ns - out.low_ns).median() < 41_000
    assert abs(relations[1].drift_ppm) == pytest.approx(60, abs=1)
    assert relations[1].min_round_trip_ns == pytest.approx(40_000, abs=100)


def test_the_papers_method_drifts_away_and_its_bounds_show_it():
    out, relations = solve(packets({"ab": 20, "ba": 20}), "paper")
    assert out.error.max() > 1_500_000
    assert relations[1].method == "paper"
    assert relations[1].max_error_ns > 1_500_000


def test_asymmetry_is_unseen_but_inside_the_bounds():
    out, _ = solve(packets({"ab": 2, "ba": 38}))
    assert out.error.median() == pytest.approx(18_000, abs=100)


def test_a_standing_queue_in_one_direction_does_not_move_the_clock():
    def queue(pair, time):
        return 5000 * ((pair == "ab") & (time > 10) & (time < 15))

    out, _ = solve(packets({"ab": 20, "ba": 20}, extra_us=queue))
    assert out.error.max() < 1000


def test_one_way_traffic_gives_delay_above_the_minimum():
    out, relations = solve(packets({"ab": 20}))
    assert relations[1].method == "one-way"
    assert np.isinf(out.high_ns).all()
    assert out.delay_ns.min() >= 0
    assert (out.delay_ns - (out.truth - 20_000)).abs().quantile(0.99) < 300


def test_a_loop_tightens_the_bounds_of_a_slow_pair():
    out, _ = solve(packets({"ab": 5, "ba": 5, "bc": 5, "cb": 5, "ac": 500, "ca": 500}, seconds=10))
    slow = out[(out.src == "a") & (out.dst == "c")]
    assert (slow.high_ns - slow.low_ns).median() < 22_000
    assert out.error.quantile(0.99) < 100


def test_a_ring_of_one_way_pairs_is_bounded():
    out, _ = solve(packets({"ab": 20, "bc": 20, "ca": 20}, seconds=5))
    assert np.isfinite(out.high_ns).all()
    assert out.delay_ns.min() >= 0


@pytest.mark.parametrize("node", "ab")
@pytest.mark.parametrize("jump_s", [3.0, -4.0, 0.001])
def test_a_jump_starts_a_new_epoch(node, jump_s):
    table = packets({"ab": 20, "ba": 20}, seconds=12)
    jump = np.uint64(int(jump_s * HZ[node]) % (1 << 64))
    for end, column in (("src", "tx_tsc"), ("dst", "rx_tsc")):
        table[column] += jump * ((table.time > 6) & (table[end] == node)).to_numpy()
    out, relations = solve(table)
    assert [each.method for each in relations] == ["reference", "two-way"] * 2
    assert out.error.quantile(0.99) < 150


def test_a_packet_that_arrives_before_it_left_is_counted_not_clamped():
    table = packets({"ab": 20, "ba": 20}, seconds=10)
    table.loc[9000, "rx_tsc"] -= np.uint64(2_000_000)
    out, relations = calibrate_pairs(table, HZ)
    assert relations[1].unsolved_windows > 0
    assert list(out.index[out.delay_ns < 0]) == [9000]
    assert (out.delay_ns - out.truth).abs().quantile(0.99) < 500


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    count=st.sampled_from([1, 2, 5, 30, 1000]),
    seconds=st.sampled_from([0.01, 1, 20, 300]),
    there=st.sampled_from([0.05, 20, 3000]),
    back=st.sampled_from([0.05, 20, 3000]),
    queue_us=st.sampled_from([0.1, 5, 2000]),
    seed=st.integers(0, 1000),
)
def test_any_traffic_keeps_causality_and_the_truth_in_bounds(count, seconds, there, back, queue_us, seed):
    out, _ = solve(packets({"ab": there, "ba": back}, seconds, (count + 0.5) / seconds, queue_us, seed))
    assert out.delay_ns.min() >= 0


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    host=st.integers(0, 1 << 62),
    offset=st.integers(-(1 << 63), (1 << 63) - 1),
    ratio=st.one_of(st.just(1 << 48), st.integers(1 << 47, 1 << 49)),
)
def test_a_kvm_guest_is_exact(host, offset, ratio):
    link = ExactLink("guest", "host", offset, ratio, 48)
    on_host = [host + step * 7_000_000_001 for step in range(5)]
    on_guest = [link.guest_tsc(tsc) for tsc in on_host]
    clocks = [Clock("guest", 2e9, on_guest[0], on_guest[-1]), Clock("host", 2e9, host, on_host[-1])]
    timeline = calibrate(clocks, [], [link])
    guest_ns = timeline.to_ns("guest", np.array(on_guest, np.uint64))
    difference = guest_ns - timeline.to_ns("host", np.array(on_host, np.uint64))
    assert np.abs(difference).max() <= (ratio != 1 << 48)
    assert timeline.relations["guest"].method == "exact"
    assert not timeline.error_ns("guest", guest_ns).any()


def test_a_clock_without_packets_is_placed_by_the_time_of_day():
    clocks = [Clock("a", 1e9, 0, 10**9, wall_ns=5 * 10**9), Clock("b", 2e9, 77, 10**9, wall_ns=6 * 10**9)]
    timeline = calibrate(clocks, [Crossings("a", "b", np.empty(0, np.int64), np.empty(0, np.int64))])
    assert timeline.to_ns("b", np.array([77])) == [10**9]
    assert timeline.relations["b"].method == "none"
    assert np.isinf(timeline.error_ns("b", np.array([0]))).all()
