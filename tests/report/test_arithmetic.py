# SPDX-License-Identifier: MIT
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from timecapsule.analysis.findings import patterns
from timecapsule.analysis.formats.benchmarks.sockperf import FullLog
from timecapsule.analysis.study import bootstrap
from timecapsule.analysis.summary.agreement import match
from timecapsule.analysis.summary.distribution import Distribution
from timecapsule.analysis.units import format_ns, parse_duration
from timecapsule.errors import UserError


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(-(10**6), 10**12), min_size=1), min_size=1, max_size=4))
def test_percentiles_are_exact_by_nearest_rank(parts):
    distribution = Distribution()
    for part in parts:
        distribution.add(np.array(part))
    ordered = sorted(value for part in parts for value in part)
    expected = [ordered[max(-(-len(ordered) * percent // 100) - 1, 0)] for percent in (0, 50, 99, 100)]
    assert distribution.quantiles([0, 0.5, 0.99, 1]).tolist() == expected
    assert distribution.sum == sum(ordered)


def test_many_distinct_values_are_rounded_by_one_part_in_8192():
    values, distribution = np.random.default_rng(0).lognormal(15, 2, 400_000).astype(np.int64), Distribution()
    for part in np.split(values, 4):
        distribution.add(part)
    exact = np.quantile(values, [0.01, 0.5, 0.999], method="inverted_cdf")
    assert distribution.quantiles([0.01, 0.5, 0.999]) == pytest.approx(exact, rel=1 / 8192)
    assert (distribution.min, distribution.max) == (values.min(), values.max())


def test_durations():
    assert [parse_duration(text) for text in ("80us", "1.5 s", "0.1ms", "2µs", "0")] == [
        80_000,
        15 * 10**8,
        10**5,
        2000,
        0,
    ]
    assert [format_ns(ns) for ns in (999, 1000, 9996, 999_600, -31_250_000)] == [
        "999 ns",
        "1.00 µs",
        "10.0 µs",
        "1.00 ms",
        "-31.2 ms",
    ]
    for text in ("5", "1,5s", "-1s", "fast", "1e3s"):
        with pytest.raises(UserError, match="a number and a unit"):
            parse_duration(text)


def test_the_interval_allows_for_neighbours_being_alike():
    def wandering(seed):
        return 1000 + 10 * lfilter([1], [1, -0.98], np.random.default_rng(seed).normal(size=4000))

    intervals = np.array(
        [bootstrap.difference(wandering(n), wandering(100 + n) + 7, [0.5])[0] for n in range(40)]
    )
    assert ((intervals[:, 0] <= 7) & (intervals[:, 1] >= 7)).sum() >= 38
    assert np.median(intervals[:, 1] - intervals[:, 0]) < 100


def test_periods_are_found_through_gaps_and_strays_but_not_in_noise():
    rng = np.random.default_rng(0)
    beats = np.delete(np.arange(40) * 100 + rng.normal(0, 1, 40), [7, 20])
    assert patterns.period(np.sort([*beats, 1234, 2750])) == pytest.approx(100, rel=0.01)
    assert sum(bool(patterns.period(np.sort(rng.uniform(0, 1e4, n % 30 + 3)))) for n in range(300)) <= 1


def test_a_few_exact_beats_are_a_period_though_two_are_missing():
    assert patterns.period(np.delete(np.arange(10) * 400, [2, 6]), step=21) == 400


@pytest.mark.parametrize("slow", [0.02, 0.1, 0.3, 0.5])
def test_slow_packets_at_random_in_a_paced_flow_have_no_period(slow):
    rng = np.random.default_rng(1)
    found = 0
    for packets in range(100, 400):
        rows = np.flatnonzero(rng.random(packets) < slow)
        found += bool(patterns.period(rows[np.diff(rows, prepend=-2) > 1], step=1))
    assert found <= 3


def test_a_ceiling_needs_a_crowd_at_the_top():
    waits = np.random.default_rng(0).exponential(30, 200)
    assert patterns.ceiling(np.minimum(waits, 30)) == 30
    assert patterns.ceiling(waits) is None


def paced(seed, interval_ns, count=3000):
    """sockperf's rows, and the same round trips on a clock with another zero and rate."""
    rng = np.random.default_rng(seed)
    tx = 2e9 + np.arange(count) * interval_ns + rng.normal(0, 200, count)
    traced, before, after = (
        base + rng.lognormal(np.log(base / 4), 0.7, count) for base in (80_000, 1500, 2000)
    )
    log = FullLog(tx[400:-50].astype(np.int64), (tx + before + traced + after)[400:-50].astype(np.int64))
    start = ((tx + before) * (1 + 2e-4) + 7.3e9).astype(np.int64)
    return pd.DataFrame(
        {"request": np.arange(count), "start_ns": start, "total_ns": traced.astype(np.int64)}
    ), log


@pytest.mark.parametrize(("interval_ns", "kept"), [(10**6, 1), (20_000, 1), (10**6, 0.9), (10**6, 0.1)])
def test_each_round_trip_finds_its_own_row(interval_ns, kept):
    trips, log = paced(1, interval_ns)
    trips = trips.sample(frac=kept, random_state=0)
    pairs = match(trips, log).pairs
    assert (pairs["request"] == pairs["row"] + 400).all()
    assert len(pairs) >= 0.995 * trips["request"].between(400, 2949).sum()


def test_round_trips_that_are_too_long_still_match_and_are_counted():
    trips, log = paced(2, 10**6)
    assert match(trips, log).as_json()["longer"] == 0
    assert match(trips.assign(total_ns=trips["total_ns"] + 20_000), log).as_json()["longer"] > 2500


def test_an_error_in_sockperfs_clock_is_measured():
    trips, log = paced(5, 10**6)
    assert match(trips, log).clock_ppm == pytest.approx(-200, abs=5)
    slow = FullLog(*((times * 0.966).astype(np.int64) for times in (log.tx_ns, log.rx_ns)))
    assert match(trips, slow).clock_ppm == pytest.approx(-34_200, abs=100)


def test_the_log_of_another_run_is_refused():
    assert match(paced(3, 10**6)[0], paced(4, 10**6)[1]) is None
