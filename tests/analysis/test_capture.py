# SPDX-License-Identifier: MIT
"""Reading captures: whole, cut short, damaged, rotated, and not captures at all."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import timecapsule
from tests.support.scene import FIRST_TSC, Scene, key
from timecapsule.analysis.formats.capture import read_capture
from timecapsule.analysis.formats.records import RECORD
from timecapsule.analysis.formats.synthetic import CaptureWriter, points
from timecapsule.errors import UserError


def every_frame(trace):
    names = ("journeys", "stamps", "segments", "round_trips", "waits", "asides", "clocks", "warnings")
    return [getattr(trace, name) for name in names] + [trace.events("host-a"), trace.threads("host-a")]


def test_a_capture_cut_anywhere_opens_up_to_its_last_whole_block(scene):
    path = scene.write() / "host-a.tcap"
    data, blocks = path.read_bytes(), read_capture(path).blocks
    for length in range(blocks[0].offset - 32, len(data) - 32, 97):
        path.write_bytes(data[:length])
        assert read_capture(path).blocks == [b for b in blocks if b.offset + 32 * b.count <= length]
    trace = timecapsule.load(scene.folder)
    assert trace.nodes["host-a"].truncated
    assert "did not finish" in " ".join(trace.warnings)


def test_a_damaged_block_is_left_out_and_counted(scene):
    path = scene.write() / "host-a.tcap"
    data, blocks = bytearray(path.read_bytes()), read_capture(path).blocks
    data[blocks[2].offset + 3] ^= 1
    path.write_bytes(data)
    assert read_capture(path).blocks == blocks[:2] + blocks[3:]
    trace = timecapsule.load(scene.folder)
    assert f"{32 + 32 * blocks[2].count} bytes are damaged" in trace.warnings[0]
    assert (trace.counts["complete"], trace.counts["partial"]) == (4, 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"sockperf: == version #3.7 ==\n" * 9, "not a capture"),
        (b"TCAPSULE\x03" + bytes(23), "format 3"),
        (b"TCAPSULE\x01" + bytes(900), "header is cut short or damaged"),
    ],
)
def test_other_files_are_refused_in_one_line(tmp_path, content, cause):
    (tmp_path / "x.tcap").write_bytes(content)
    with pytest.raises(UserError, match=f"x.tcap: .*{cause}.*: "):
        timecapsule.load(tmp_path)


def test_missing_things_are_named(tmp_path):
    with pytest.raises(UserError, match="no captures"):
        timecapsule.load(tmp_path)
    with pytest.raises(UserError, match="nowhere: No such file"):
        timecapsule.load(tmp_path / "nowhere")


def test_rotated_parts_are_one_node_and_a_copy_counts_once(scene):
    folder = scene.write()
    rest = folder / "rest"
    rest.mkdir()
    later = Scene(rest)
    later._ids = 1000
    later.pings(2_000_000)
    for node in FIRST_TSC:
        later.headers[node]["part"] = 1
    paths = [
        *later.write().glob("*.tcap"),
        *folder.glob("*.tcap"),
        shutil.copy(folder / "host-a.tcap", rest / "copy"),
    ]
    trace = timecapsule.load(paths)
    assert (len(trace.nodes), trace.counts["complete"], trace.counts["partial"]) == (4, 8, 0)


def test_two_machines_may_share_a_name_but_two_recordings_may_not(tmp_path):
    for name, boot in (("a", "1"), ("b", "2"), ("c", "2")):
        CaptureWriter(tmp_path / name, "localhost", "host", 5, 10**6, recording=name, boot_id=boot).close(
            lost=3
        )
    trace = timecapsule.load([tmp_path / "a", tmp_path / "b"])
    assert (list(trace.nodes), trace.lost_records) == (["localhost", "localhost-2"], 6)
    assert trace.journeys.empty
    with pytest.raises(UserError, match="separate recordings"):
        timecapsule.load([tmp_path / "b", tmp_path / "c"])


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6), count=st.sampled_from([0, 3, 40, 400]), window=st.sampled_from([100, 10**6])
)
def test_any_records_give_journeys_whose_segments_add_up(tmp_path_factory, seed, count, window):
    folder, rng = tmp_path_factory.mktemp("random"), np.random.default_rng(seed)
    numbers = [point["number"] for point in points().values() if point["name"] != "clock.resume"]
    ids = [
        journey << 16 | hop << 12 | serial for journey in range(4) for hop in range(3) for serial in range(2)
    ]
    for node, first in FIRST_TSC.items():
        writer = CaptureWriter(folder / f"{node}.tcap", node, node.partition("-")[0], first, 10**6)
        records = np.zeros(count, RECORD)
        records["tsc"] = first + np.sort(rng.integers(10**9, size=count))
        records["id"], records["b"] = rng.choice(ids, count), rng.integers(3, size=count)
        records["type"] = rng.choice([1] * 8 + [2, 2, 3, 4, 5, 6, 7, 8, 8, 9, 99], count)
        records["a"] = rng.choice([0, 1, 2, 9], count)
        records["point"] = np.where(
            records["type"] == 2, rng.choice([6, 17], count), rng.choice(numbers, count)
        )
        records["c"] = np.where(
            records["type"] == 5, rng.choice(ids, count), key(0, 2) + rng.integers(4, size=count)
        )
        for block in np.array_split(records, 3) if count else ():
            writer.write(block, int(block["tsc"].max()))
        writer.close()
    trace = timecapsule.load(folder, window_records=window)
    journeys, _, segments, *_ = every_frame(trace)
    assert segments["duration_ns"].sum() == journeys["total_ns"].sum()
    assert len(journeys) == sum(trace.counts[status] for status in ("complete", "partial", "dropped"))


def test_time_starts_with_the_records_even_if_the_header_was_written_later(scene):
    for node in FIRST_TSC:
        scene.headers[node]["clock"] = {"tsc_khz": 10**6, "tsc": scene.tsc(node, 10e6)}
    trace = scene.load()
    assert 0 <= trace.journeys["start_ns"].min() < 200_000
    assert trace.duration_ns == pytest.approx(1e9, rel=0.01)
