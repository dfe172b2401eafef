# SPDX-License-Identifier: MIT
"""The whole recorder, on the rings of bench/standin. No result depends on timing."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from bench.recorder import PACKETS_PER_S, build
from timecapsule.analysis.formats.capture import (
    ALIGNMENT,
    BLOCK_HEAD,
    RECORDS,
    read_block,
    read_capture,
)
from timecapsule.analysis.formats.records import RECORD

# A drain that waits for the output shows as an order that is never answered.
pytestmark = pytest.mark.timeout(180)

MIB = 1 << 20
BUFFER = 16 * MIB
HELD = BUFFER // RECORD.itemsize
RING = 4 * MIB // RECORD.itemsize
# What docs/recorder.md allows beyond --buffer.
SLACK = 8 * MIB * max(1, len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))))
AS_THERE_IS_ROOM, AT_ONCE = 0, 10**15


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin")
    build(folder)
    return folder


class Standin:
    """Nothing reads `output` unless the test does."""

    def __init__(self, process, output, log):
        self.process, self.output, self.log = process, output, log

    def make(self, count, rate=AS_THERE_IS_ROOM):
        print(count, rate, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline()

    def stop(self, status=0):
        self.process.stdin.close()
        figures = json.loads(self.process.stdout.readline())
        assert self.process.wait() == status
        return figures

    def stop_and_read(self, *command, stdout=subprocess.PIPE):
        with subprocess.Popen(command, stdin=self.output, stdout=stdout) as reader:
            figures = self.stop()
            return figures | json.loads(reader.communicate()[0] or "{}")


@pytest.fixture
def standin(programs, tmp_path):
    @contextmanager
    def start(*options, cpus=2):
        reading, writing = os.pipe()
        command = [programs / "standin", "recorder", str(cpus), str(cpus), "-o", f"/dev/fd/{writing}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [writing]}
        with (
            open(tmp_path / "log", "w") as log,
            open(reading, "rb") as output,
            subprocess.Popen([*command, *options], stderr=log, text=True, **pipes) as process,
        ):
            os.close(writing)
            try:
                yield Standin(process, output, tmp_path / "log")
            finally:
                process.kill()

    return start


def numbers(capture, cpu):
    found = []
    for block in capture.blocks:
        if block.cpu == cpu:
            found.append(np.empty(block.count, RECORD))
            read_block(block, found[-1])
    return np.concatenate(found)["id"]


def test_a_stall_of_a_second_at_a_million_packets_loses_nothing(standin, programs):
    made = 9 * PACKETS_PER_S
    with standin() as recorder:
        recorder.make(made)
        run = recorder.stop_and_read(programs / "readback")
    assert (run["written"], run["lost"], run["skipped"]) == (made, 0, 0)
    assert "--buffer" not in recorder.log.read_text()


def test_loss_past_the_buffer_is_counted_and_shown(standin, tmp_path):
    with standin(f"--buffer={BUFFER}") as recorder, open(tmp_path / "capture", "wb") as file:
        recorder.make(HELD)
        while "--buffer is full" not in recorder.log.read_text():
            recorder.make(RING, AT_ONCE)
        recorder.make(2 * HELD, AT_ONCE)
        run = recorder.stop_and_read("cat", stdout=file)
    capture = read_capture(tmp_path / "capture")
    counts = capture.statuses[-1]["records"]
    assert counts["written"] == sum(block.count for block in capture.blocks) == run["made"] - run["lost"]
    assert counts["lost"] == run["lost"] > 0
    assert f"{run['lost']} lost" in recorder.log.read_text()
    assert run["peak_bytes"] <= BUFFER + SLACK
    for cpu in range(2):
        assert np.array_equal(numbers(capture, cpu)[: HELD // 2], np.arange(HELD // 2))


def test_an_output_that_keeps_up_needs_no_more_memory(standin):
    with standin("--flush=1ms") as recorder:
        recorder.output.read(ALIGNMENT)
        for _ in range(200):
            recorder.make(left := 8192)
            while left:
                _, kind, _, length, *_ = BLOCK_HEAD.unpack(recorder.output.read(BLOCK_HEAD.size))
                recorder.output.read(length + -length % ALIGNMENT)
                left -= length // RECORD.itemsize * (kind == RECORDS)
        run = recorder.stop_and_read("cat", stdout=subprocess.DEVNULL)
    assert run["last_bytes"] <= SLACK


@pytest.mark.parametrize("nodes", [["0-15"], ["0-3", "4-7", "8-15"]], ids=["one_node", "three_nodes"])
def test_more_blocks_than_one_write_takes_stay_in_order(standin, tmp_path, monkeypatch, nodes):
    for number, cpus in enumerate(nodes):
        (tmp_path / f"node{number}").write_text(cpus)
    monkeypatch.setenv("STANDIN_NODES", f"{tmp_path}/node*")
    # The first order blocks the output, so that the small blocks of the others pile up.
    with standin("--flush=1ms", cpus=16) as recorder, open(tmp_path / "capture", "wb") as file:
        recorder.make(RING)
        for _ in range(200):
            recorder.make(16 * 256, 4_000_000)
        run = recorder.stop_and_read("cat", stdout=file)
    capture = read_capture(tmp_path / "capture")
    assert sum(block.count for block in capture.blocks) == run["made"] - run["lost"]
    assert all(np.all(np.diff(numbers(capture, cpu)) > 0) for cpu in range(16))
    assert np.all(np.diff([block.tsc for block in capture.blocks]) >= 0)


@pytest.mark.parametrize("buffer", [64 << 10, 5 * MIB])
def test_a_full_window_keeps_its_latest_records(standin, tmp_path, buffer):
    made, path = 10 * RING + 1, tmp_path / "capture"
    with standin("--window=1h", f"--buffer={buffer}", "-o", path, cpus=1) as recorder:
        recorder.make(made)
        run = recorder.stop()
    capture = read_capture(path)
    kept = numbers(capture, 0)
    assert np.array_equal(kept, np.arange(made - len(kept), made))
    assert capture.statuses[-1]["records"]["evicted"] == made - len(kept)
    # The newest block stays whole, and what is still in the ring follows the window.
    assert buffer * 7 // 8 <= kept.size * RECORD.itemsize <= max(buffer, MIB) + RING * RECORD.itemsize
    assert run["peak_bytes"] <= buffer + SLACK


def test_parts_hold_every_record_once(standin, tmp_path):
    with standin("--rotate=1M", "-o", tmp_path / "x.tcap", cpus=1) as recorder:
        while not (tmp_path / "x.2.tcap").exists():
            recorder.make(RING)
        run = recorder.stop()
    parts = sorted(map(read_capture, tmp_path.glob("*.tcap")), key=lambda part: part.header["part"])
    found = np.concatenate([numbers(part, 0) for part in parts if part.blocks])
    assert np.array_equal(found, np.arange(run["made"]))


def test_a_failed_write_is_not_counted_as_written(standin):
    with standin(cpus=1) as recorder:
        recorder.make(2 * RING)
        recorder.output.close()
        recorder.stop(status=1)
    *_, summary, error = recorder.log.read_text().splitlines()
    # No more than the pipe held.
    assert int(summary.split(", ")[1].split()[0]) <= MIB // RECORD.itemsize
    assert "Broken pipe" in error


def test_the_benchmark_notices_damage_and_disorder(standin, programs, tmp_path):
    with standin("-o", tmp_path / "capture") as recorder:
        recorder.make(1000)
        recorder.stop()
    capture = (tmp_path / "capture").read_bytes()
    for changed, complaint in (
        (capture.replace(b'"final"', b'"FINAL"'), b"checksum"),
        (capture + capture[ALIGNMENT:], b"out of order"),
    ):
        assert complaint in subprocess.run([programs / "readback"], input=changed, capture_output=True).stderr
