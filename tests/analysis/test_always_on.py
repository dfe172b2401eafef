# SPDX-License-Identifier: MIT
"""Captures of format 2: histograms, and evidence with gaps in it.

format-2/greedy is host-a's capture from the lab test in which a task keeps a backend waiting.
"""

import io
import json
import lzma

import numpy as np
import pytest

import timecapsule
from tests.support import cli
from tests.support.kept import TESTS
from tests.support.scene import Scene, key
from timecapsule.analysis.formats.capture import STATUS
from timecapsule.analysis.formats.histograms import BOUNDS_NS, Counts
from timecapsule.analysis.formats.records import Name, Type
from timecapsule.analysis.formats.synthetic import CaptureWriter
from timecapsule.cli.top.always_on import LiveHistograms
from timecapsule.errors import UserError

WORKER, HOG = 810, 900
ROW = {
    "start": 35,
    "end": 36,
    "ifindex": 4,
    "sum_ns": 51_200,
    "max_ns": 29_000,
    "first": 12,
    "counts": [1, 0, 1, 1],
}


def with_statuses(path, *statuses):
    writer = CaptureWriter(path, "host-a", "host", 1000, 10**6, slow_ns=10**6)
    for status in statuses:
        writer._block(STATUS, json.dumps({"counters": {"slow_legs": 0}} | status).encode())
    writer._file.close()
    return path


@pytest.fixture
def greedy(tmp_path):
    path = tmp_path / "host-a.tcap"
    path.write_bytes(lzma.decompress((TESTS / "analysis/format-2/greedy/host-a.tcap.xz").read_bytes()))
    return path


def test_a_real_capture_gives_its_histograms_and_its_culprit(greedy, tmp_path):
    said = json.loads(cli.timecapsule("report", greedy, "--json", "-o", tmp_path / "report").stdout)
    counted, (finding,) = said["always_on"], said["findings"]
    assert (finding["cause"], finding["culprit"], finding["throughout"]) == ("backend-wait", "greedy", False)
    (queue,) = (row for row in counted["segments"] if row["end"] == "vhost.dequeue")
    assert (queue["vm"], queue["layer"], queue["count"]) == ("guest-a", "backend", counted["legs"])
    segments = timecapsule.load(greedy).segments
    assert queue["max_ns"] == pytest.approx(segments["duration_ns"].max(), abs=2)
    assert said["requests"] is None
    assert "guest-a" not in cli.timecapsule("report", greedy, "--json", "--anonymize").stdout


def test_a_stream_gives_the_histograms_of_its_file_and_a_copy_of_it(greedy):
    copy = io.BytesIO()
    live = LiveHistograms(io.BytesIO(greedy.read_bytes()), copy)
    counts = [each.count for segments in iter(live.next, None) for each in segments.values()]
    assert sum(counts) == timecapsule.load(greedy).histograms["count"].sum() > 0
    assert copy.getvalue() == greedy.read_bytes()


@pytest.mark.parametrize("seed", range(20))
def test_a_percentile_is_never_too_low_and_at_most_a_bucket_too_high(seed):
    chance = np.random.default_rng(seed)
    values = np.r_[10 ** chance.uniform(2, 9.8, chance.integers(1, 300)), chance.choice(BOUNDS_NS, 5)].astype(
        np.int64
    )
    counts = Counts.of(values[::2]) + Counts.of(values[1::2])
    assert (counts.count, counts.sum_ns, counts.max_ns) == (len(values), values.sum(), values.max())
    for fraction in (0.5, 0.99, 1):
        exact = np.quantile(values, fraction, method="inverted_cdf")
        assert exact <= counts.at_most(fraction) <= min(exact * 5 / 3, values.max())


def test_statuses_add_up_and_name_a_vm_that_came_later(tmp_path):
    later = {
        "devices": [{"ifindex": 4, "name": "vnet9", "kind": "tap"}],
        "vms": [{"name": "web", "taps": ["vnet9"]}],
    }
    path = with_statuses(tmp_path / "a.tcap", {"histograms": [ROW]} | later, {"histograms": [ROW]})
    assert timecapsule.load(path).histograms.to_numpy().tolist() == [
        [
            "host-a",
            "web",
            "tap.enqueue",
            "vhost.dequeue",
            "backend",
            6,
            102_400,
            20_000,
            29_000,
            29_000,
            29_000,
        ]
    ]
    live = LiveHistograms(io.BytesIO(path.read_bytes()))
    assert [list(each) for each in iter(live.next, None)] == [
        [("tap.enqueue → vhost.dequeue", "backend", "web")]
    ] * 2


@pytest.mark.parametrize("wrong", [{"first": 46}, {"counts": [-1]}, {"end": 256}, {"sum_ns": "1"}])
def test_a_wrong_histogram_is_refused(tmp_path, wrong):
    with pytest.raises(UserError, match=r"status is not valid.*histograms"):
        timecapsule.load(with_statuses(tmp_path / "a.tcap", {"histograms": [ROW | wrong]}))


@pytest.fixture
def scene(tmp_path):
    """With no pings, which would bring in the other nodes."""
    return Scene(tmp_path)


def test_it_is_not_joined_with_another_nodes(scene):
    scene.packet(1000, scene.flow(), key(1))
    scene.headers["host-b"]["slow_ns"] = 1000
    with pytest.raises(UserError, match=r"host-b.tcap: was always on"):
        scene.load()


@pytest.fixture
def slow(scene):
    """A packet waits for the backend from 50,001 to 53,000 µs."""
    scene.headers["host-b"]["slow_ns"] = 10**6
    scene.name(Name.TASK, HOG, "hog")
    stamps = {"nic.receive": 0, "tap.enqueue": 1, "vhost.dequeue": 3000}
    scene.leg("host-b", 50_000, stamps, scene.flow(), key(1), threads={"vhost.dequeue": WORKER})
    scene.switch("host-b", 53_000, HOG, WORKER)
    scene.switch("host-b", 53_100, WORKER, HOG, slept=True)
    return scene


def waits(scene, evidence_us):
    scene.add("host-b", 53_000, Type.EVENT, "leg.slow", c=evidence_us * 1000)
    return [(row.duration_ns // 1000, row.state, row.culprit) for row in scene.load().waits.itertuples()]


@pytest.mark.parametrize("evidence_us", [3000, 1000, 0])
def test_nothing_is_claimed_where_the_evidence_does_not_reach(slow, evidence_us):
    slow.switch("host-b", 100, WORKER, HOG)
    assert waits(slow, evidence_us) == [(min(evidence_us, 2999), "runnable", "hog")] * bool(evidence_us)


def test_a_wake_counts_though_the_sleep_before_it_is_missing(slow):
    slow.switch("host-b", 100, 0, WORKER)
    slow.switch("host-b", 49_000, 0, HOG)
    slow.wake("host-b", 50_001, WORKER)
    assert waits(slow, 3000) == [(2999, "runnable", "hog")]


def test_a_throttle_whose_end_is_missing_does_not_last(slow):
    slow.add("host-b", 90, Type.EVENT, "cgroup.throttle", id=77, b=WORKER)
    slow.switch("host-b", 100, WORKER, HOG)
    assert waits(slow, 3000) == [(2999, "runnable", "hog")]


def test_the_handovers_that_open_a_leg_are_kept(scene):
    scene.headers["host-b"]["slow_ns"] = 10**6
    stamps = {"vhost.kick": 0, "vhost.worker": 3000, "tap.receive": 3001, "nic.transmit": 3002}
    scene.leg("host-b", 1000, stamps, scene.flow(), key(1))
    assert scene.load().stamps["point"].tolist() == list(stamps)
