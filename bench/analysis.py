# SPDX-License-Identifier: MIT
"""Time the analysis of generated captures beside plain pandas, and print the figures as JSON.

The analysis is `timecapsule report --json`, which draws nothing. Drawing is timed apart, and is in no ratio.
The long run is ten times the short one, and takes 1.5 GB of disk for each million journeys.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from timecapsule.errors import UserError

TOP = Path(__file__).parent.parent
TIMECAPSULE = ["-m", "timecapsule.cli.main"]
JOURNEYS = 1_000_000
BYTES_PER_JOURNEY = 1500


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: int


# Each of the next four runs in a process of its own, and imports only what it needs.


def generate(run: str, journeys: str) -> None:
    """One round trip in a hundred is slow, so that the report has a tail to explain."""
    from timecapsule.analysis.formats.synthetic import Extra, write_run

    slow: Extra = {("host-b", "vcpu.run"): lambda trip: (trip % 100 == 0) * 100e3}
    write_run(Path(run), int(journeys), interval_ns=200_000, extra_ns=slow)


def generate_connections(run: str, count: str) -> None:
    from bench.connections import write_connections

    write_connections(Path(run), int(count))


def plain_pandas(table: str) -> None:
    import numpy as np
    import pandas as pd

    stamps = pd.read_parquet(table, columns=["journey", "node", "point", "time_ns"])
    stamps = stamps.sort_values(["journey", "time_ns"])
    stamps["duration_ns"] = stamps.groupby("journey")["time_ns"].diff()
    durations = stamps.groupby(["node", "point"], observed=True)["duration_ns"]
    print(durations.quantile(np.array([0.5, 0.99, 0.999])))


def draw(run: str, result: str) -> None:
    """Analyse the run, and then time what the plots and the page add, with matplotlib's import."""
    from timecapsule.analysis.runtime import dedicate

    dedicate()
    import timecapsule
    from timecapsule.analysis.report import model
    from timecapsule.analysis.summary.selection import Selection

    report = model.build(timecapsule.load(run), Selection())
    began, cpu_began = time.perf_counter(), time.process_time()
    from timecapsule.analysis.report import files

    files.render(report)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_began
    Path(result).write_text(json.dumps({"seconds": round(seconds, 2), "cpu_seconds": round(cpu, 2)}))


def _python(what: str, *arguments: object) -> Cost:
    """Run Python in a process of its own, so that start-up and peak memory are counted."""
    print(f"bench: {what}", file=sys.stderr)
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, cwd=TOP)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise UserError(f"failed while {what}")
    cpu = usage.ru_utime + usage.ru_stime
    cost = Cost(round(time.perf_counter() - began, 2), round(cpu, 2), usage.ru_maxrss // 1024)
    print(f"  {cost.seconds} s, {cost.cpu_seconds} s of CPU, {cost.peak_mib} MiB", file=sys.stderr)
    return cost


def _call(what: str, function: Callable[..., None], *arguments: object) -> Cost:
    code = f"import sys, bench.analysis; bench.analysis.{function.__name__}(*sys.argv[1:])"
    return _python(what, "-c", code, *arguments)


def _analyse(run: Path) -> Cost:
    return _python("timing the analysis", *TIMECAPSULE, "report", run, "--json")


def _beside_pandas(run: Path, rounds: int) -> tuple[Cost, Cost]:
    """The best round of each. They take turns, so that a busy spell slows both."""
    table = run.with_name("stamps.parquet")
    _python("exporting the stamps", *TIMECAPSULE, "export", run, "--format", "parquet", "-o", table)
    costs = [(_analyse(run), _call("timing pandas", plain_pandas, table)) for _ in range(rounds)]
    return min(ours for ours, _ in costs), min(theirs for _, theirs in costs)


def _drawing(run: Path) -> dict[str, float]:
    result = run.with_name("drawing.json")
    _call("analysing again, to time the drawing", draw, run, result)
    return json.loads(result.read_text())


def measure(journeys: int = JOURNEYS, quick: bool = False) -> dict[str, Any]:
    longest = journeys if quick else 10 * journeys
    with tempfile.TemporaryDirectory(prefix="timecapsule-bench-") as folder:
        if shutil.disk_usage(folder).free < longest * BYTES_PER_JOURNEY:
            raise UserError(f"too little room in {folder}: set TMPDIR, or run bench.analysis with --quick")
        run = Path(folder, "run")
        _call(f"generating {journeys:,} journeys", generate, run, journeys)
        short, pandas = _beside_pandas(run, rounds=1 if quick else 3)
        figures = {
            "journeys": journeys,
            "report": short._asdict(),
            "pandas": pandas._asdict(),
            "drawing": _drawing(run),
            "ratio_to_pandas": round(short.seconds / pandas.seconds, 2),
            "cpu_ratio_to_pandas": round(short.cpu_seconds / pandas.cpu_seconds, 2),
            "peak_mib": short.peak_mib,
            "peak_journeys": longest,
        }
        if quick:
            return figures
        _call(f"generating {longest:,} journeys", generate, run, longest)
        long = _analyse(run)
        shutil.rmtree(run)
        _call(f"generating {journeys:,} connections", generate_connections, run, journeys)
        connections = _analyse(run)
    return figures | {
        "connections_report": connections._asdict(),
        "long_report": long._asdict(),
        "long_to_short": round(long.seconds / short.seconds, 1),
        "cpu_long_to_short": round(long.cpu_seconds / short.cpu_seconds, 1),
        "peak_mib": long.peak_mib,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.analysis", description=__doc__)
    parser.add_argument("--journeys", type=int, default=JOURNEYS, help="of the short run")
    parser.add_argument("--quick", action="store_true", help="measure once, and leave out the long run")
    options = parser.parse_args()
    try:
        print(json.dumps(measure(options.journeys, options.quick), indent=2))
    except UserError as error:
        sys.exit(f"bench: {error}")


if __name__ == "__main__":
    main()
