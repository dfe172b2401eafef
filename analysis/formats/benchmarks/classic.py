# SPDX-License-Identifier: MIT
"""netperf's classic tables, whose columns are known by their order."""

import re
from collections.abc import Iterator, Sequence

from timecapsule.analysis.formats.benchmarks.benchmark import Benchmark, number, spell_unit

_LAST_HEADING = re.compile(r"\s*bytes\s.*\ssecs")
_ANOTHER_TABLE = re.compile(r"Alignment|Elapsed|Latency|Throughput")
# The numbers at a line's start. People write remarks behind them.
_NUMBERS = re.compile(r"(?:\s*-?\d+(?:\.\d+)?(?:e\+\d+)?(?!\S))*")
_UNIT = re.compile(r"10\^\d+bits|[KMG]Bytes|[KMG]?B(?=/s)")
_CPU = ("local_cpu_percent", "remote_cpu_percent", "local_service_demand", "remote_service_demand")


def _numbers(line: str) -> list[float]:
    found = _NUMBERS.match(line)
    return [number(word) for word in found[0].split()] if found else []


def _named(names: Sequence[str], row: Sequence[float]) -> dict[str, float]:
    return {name: value for name, value in zip(names, row, strict=False) if name and value >= 0}


def _run(heading: str, row: Sequence[float]) -> Benchmark | None:
    run = Benchmark("netperf")
    cpu = _CPU if re.search("CPU|%", heading) else ()
    if "Okay" in heading:
        run.details = _named(("", "message_bytes", "elapsed_s", "sent", "errors", "result", *cpu[::2]), row)
    elif "Resp" in heading:
        run.details = _named(("", "", "request_bytes", "response_bytes", "elapsed_s", "result", *cpu), row)
        run.round_trip = True
    else:
        run.details = _named(("", "", "message_bytes", "elapsed_s", "result", *cpu), row)
    if "result" not in run.details:
        return None
    if unit := _UNIT.search(heading):
        run.throughput, run.throughput_unit = run.details.pop("result"), spell_unit(unit[0])
    elif run.round_trip:
        run.transactions_per_s = run.details.pop("result")
    else:
        return None
    return run


def _take_rows(lines: list[str], start: int) -> Iterator[tuple[int, Benchmark]]:
    """Tests that were run with -P 0 have no headings, and so stand below those of the test before."""
    top = [at for at in range(max(start - 3, 0), start + 1) if not _numbers(lines[at])]
    heading = " ".join(lines[at] for at in top)
    for at in top:
        lines[at] = ""
    sender, width = None, 0
    for at in range(start + 1, len(lines)):
        if _ANOTHER_TABLE.search(lines[at]) and not _numbers(lines[at]):
            return
        if not (row := _numbers(lines[at])):
            continue
        if sender and len(row) < width:  # the other end's row
            if "Okay" in heading:
                sender.details |= _named(("", "", "received", "receive_throughput", *_CPU[1::2]), row)
            sender, lines[at] = None, ""
        elif run := _run(heading, row):
            sender = run if re.search("Okay|Resp", heading) else None
            width, lines[at] = len(row), ""
            yield at, run


def _take_verbose(lines: list[str], start: int, run: Benchmark) -> None:
    """What -v 2 adds below a result."""
    for at in range(start, min(start + 5, len(lines))):
        if row := _numbers(lines[at]):
            if "usec/Tran" in " ".join(lines[start:at]) and len(row) >= 6:
                run.latency_us, run.transactions_per_s = {"mean": float(row[4])}, float(row[5])
            lines[start : at + 1] = [""] * (at + 1 - start)
            return


def take(lines: list[str]) -> list[tuple[int, Benchmark]]:
    """Each result, with the number of its line. The lines that were read are blanked."""
    results: list[tuple[int, Benchmark]] = []
    for at in range(len(lines)):
        if _LAST_HEADING.match(lines[at]):
            results += _take_rows(lines, at)
        elif results and re.match(r"\s*(Alignment|Size \(bytes\))", lines[at]):
            _take_verbose(lines, at, results[-1][1])
    return results
