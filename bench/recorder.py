# SPDX-License-Identifier: MIT
"""How fast the recorder drains, and what it loses when its output stalls. Native: no lab and no modules."""

import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from timecapsule.errors import UserError

SOURCE = Path(__file__).with_name("standin")
# How many rings there are, and how many of them are busy.
SHAPES = {"one_ring": (1, 1), "many_rings": (64, 64), "one_of_many": (64, 1)}
RECORDS = 15_000_000
ROUNDS = 5
PACKETS_PER_S = 1_000_000
# The shape, and the records of a packet.
STALLS = {
    "nine_records": ("one_ring", 9),
    "four_records": ("one_ring", 4),
    "nine_records_many_rings": ("many_rings", 9),
}
STALL_RUN_S = 5
TIMEOUT_S = 60
MIB = 1 << 20

Figures = dict[str, Any]


def build(folder: Path) -> None:
    """Leaves `standin` and `readback` there."""
    done = subprocess.run(["make", "-s", "-C", SOURCE, f"BUILD={folder}"], capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"cannot build {SOURCE}:\n{done.stderr}")


def _record(folder: Path, kind: str, shape: str, output: int, count: int, rate: int = 0) -> Figures:
    done = subprocess.run(
        [folder / "standin", kind, *map(str, SHAPES[shape]), "--force", "-o", f"/dev/fd/{output}"],
        input=f"{count} {rate}\n",
        capture_output=True,
        pass_fds=[output],
        text=True,
        timeout=TIMEOUT_S,
    )
    if done.returncode:
        raise UserError(f"the recorder failed on the benchmark's rings:\n{done.stderr}")
    filler, recorder = map(json.loads, done.stdout.splitlines())
    return recorder | {"filler": filler, "buffer_filled": "--buffer is full" in done.stderr}


def _verified(run: Figures, readback: str) -> Figures:
    run = run | json.loads(readback)
    if run["written"] + run["lost"] != run["made"] or run["skipped"] > run["lost"]:
        raise UserError(f"the recorder's capture does not hold what was made: {run}")
    return run


def _to_file(folder: Path, kind: str, shape: str) -> Figures:
    """The file is in memory, so that the figure is the recorder's and not the disk's."""
    with open(os.memfd_create("capture"), "rb") as file:
        run = _record(folder, kind, shape, file.fileno(), RECORDS)
        if kind == "plain":
            return run
        read = subprocess.check_output([folder / "readback"], stdin=file, text=True, timeout=TIMEOUT_S)
        return _verified(run, read)


def _speed(folder: Path, shape: str) -> Figures:
    runs, plain = [], []
    for _ in range(ROUNDS):
        runs.append(_to_file(folder, "one-core", shape))
        plain.append(_to_file(folder, "plain", shape))
    cpu, plain_cpu = (statistics.median(run["cpu_seconds"] for run in each) for each in (runs, plain))
    return {
        "records_per_cpu_s": round(RECORDS / cpu),
        "records_per_s": round(RECORDS / statistics.median(run["seconds"] for run in runs)),
        "plain_records_per_cpu_s": round(RECORDS / plain_cpu),
        "cpu_ratio_to_plain": round(cpu / plain_cpu, 2),
    }


def _stall(folder: Path, shape: str, records: int) -> Figures:
    rate = records * PACKETS_PER_S
    reading, writing = os.pipe()
    command = [str(folder / "readback"), str(rate // 2)]
    with subprocess.Popen(command, stdin=reading, stdout=subprocess.PIPE, text=True) as reader:
        os.close(reading)
        try:
            run = _record(folder, "recorder", shape, writing, STALL_RUN_S * rate, rate)
        finally:
            os.close(writing)
        read, _ = reader.communicate(timeout=TIMEOUT_S)
    if reader.returncode:
        raise subprocess.CalledProcessError(reader.returncode, command)
    run = _verified(run, read)
    return {
        **{key: run[key] for key in ("made", "lost", "written", "buffer_filled")},
        "packets_per_s": round(run["made"] / records / run["filler"]["seconds"]),
        "fullest_ring": round(run["filler"]["fullest_ring"], 2),
        "catch_up_s": round(run["catch_up_seconds"], 2),
        "cpu_share": round(run["cpu_seconds"] / run["seconds"], 2),
        **{f"{key}_mib": round(run[f"{key}_bytes"] / MIB) for key in ("peak", "last")},
    }


def measure() -> Figures:
    with tempfile.TemporaryDirectory(prefix="timecapsule-bench-") as scratch:
        folder = Path(scratch)
        build(folder)
        return {
            "speed": {shape: _speed(folder, shape) for shape in SHAPES},
            "stall": {name: _stall(folder, *case) for name, case in STALLS.items()},
        }
