# SPDX-License-Identifier: MIT
"""netperf's classic tables, and the omni tests' CSV (-o), key=value (-k) and table (-O) forms."""

import csv
import re

from timecapsule.analysis.formats.benchmarks.benchmark import NUMBER, Benchmark, find, number, present

_BANNER = re.compile(r"^[ \t]*(?:MIGRATED )?([A-Za-z][\w/ ]*) TEST (?:from|to) .*$", re.MULTILINE)
_ROW = re.compile(r"\s*-?\d+(\.\d+)?(\s+-?\d+(\.\d+)?)*\s*")
_UNIT = re.compile(r"10\^\d+bits|[KMG]Bytes|[KMG]?B(?=/s)")
_INTERIM = re.compile(rf"Interim result:\s*{NUMBER} (\S+) over {NUMBER} seconds(?: ending at {NUMBER})?")
_BUCKET_US = {
    "UNIT_USEC": 1,
    "TEN_USEC": 10,
    "HUNDRED_USEC": 100,
    "UNIT_MSEC": 10**3,
    "TEN_MSEC": 10**4,
    "HUNDRED_MSEC": 10**5,
    "UNIT_SEC": 10**6,
    "TEN_SEC": 10**7,
}
# Our name, then the omni selector and its heading.
_OMNI = {
    "throughput": ("THROUGHPUT", "Throughput"),
    "unit": ("THROUGHPUT_UNITS", "Throughput Units"),
    "rate": ("TRANSACTION_RATE", "Transaction Rate Tran/s"),
    "elapsed_s": ("ELAPSED_TIME", "Elapsed Time (sec)"),
    "iterations": ("CONFIDENCE_ITERATION", "Confidence Iterations Run"),
    "local_cpu_percent": ("LOCAL_CPU_UTIL", "Local CPU Util %"),
    "remote_cpu_percent": ("REMOTE_CPU_UTIL", "Remote CPU Util %"),
    "rt_latency": ("RT_LATENCY", "Round Trip Latency usec/tran"),
    "mean": ("MEAN_LATENCY", "Mean Latency Microseconds"),
    "sd": ("STDDEV_LATENCY", "Stddev Latency Microseconds"),
    "min": ("MIN_LATENCY", "Minimum Latency Microseconds"),
    "max": ("MAX_LATENCY", "Maximum Latency Microseconds"),
    "p50": ("P50_LATENCY", "50th Percentile Latency Microseconds"),
    "p90": ("P90_LATENCY", "90th Percentile Latency Microseconds"),
    "p99": ("P99_LATENCY", "99th Percentile Latency Microseconds"),
}
_OMNI_NAMES = {theirs: ours for ours, names in _OMNI.items() for theirs in names}
_CPU_COLUMNS = ("local_cpu_percent", "remote_cpu_percent", "local_service_demand", "remote_service_demand")


def parse(text: str) -> list[Benchmark]:
    pieces = _BANNER.split(text)
    if len(pieces) == 1:
        run = Benchmark("netperf")
        return [run] if _read_omni(run, text.splitlines()) else []
    runs = [_parse_run(title, body) for title, body in zip(pieces[1::2], pieces[2::2], strict=True)]
    finished = [run for run in runs if run]
    if not finished:
        raise ValueError(
            "netperf's banner has no result with headings below it; let the test finish, without -v 0"
        )
    if len(finished) < len(runs):
        finished[0].notes.append(f"{len(runs) - len(finished)} of {len(runs)} tests have no result.")
    return finished


def _parse_run(title: str, text: str) -> Benchmark | None:
    test = title.upper().replace("CONNECT/REQUEST/RESPONSE", "CRR").replace("REQUEST/RESPONSE", "RR")
    run = Benchmark("netperf", "_".join(test.split()))
    lines = text.splitlines()
    if interim := _INTERIM.findall(text):
        run.details["interim"] = [
            {"value": float(value), "unit": unit, "over_s": float(over), "end_s": float(end) if end else None}
            for value, unit, over, end in interim
        ]
    if not (_read_omni(run, lines) or _read_classic(run, lines) or interim):
        return None
    _read_histogram(run, text)
    if "confidence was not achieved" in text:
        run.notes.append("netperf did not reach the confidence that was asked for.")
    return run


def _omni_fields(lines: list[str]) -> dict[str, str]:
    pairs = [line.strip().partition("=") for line in lines]
    fields = {_OMNI_NAMES[key]: value for key, equals, value in pairs if equals and key in _OMNI_NAMES}
    for at, line in enumerate(lines):
        if fields:
            break
        heads = [head.strip() for head in line.split(",")]
        # A heading with no comma is CSV only when a lone number follows.
        if not _OMNI_NAMES.keys().isdisjoint(heads):
            rows = (row for row in csv.reader(lines[at + 1 :]) if len(row) == len(heads))
            row = next((row for row in rows if any(_ROW.fullmatch(cell) for cell in row)), [])
            fields = {_OMNI_NAMES[h]: v for h, v in zip(heads, row, strict=False) if h in _OMNI_NAMES}
    return fields or _omni_table(lines)


def _omni_table(lines: list[str]) -> dict[str, str]:
    """-O writes each heading down four lines, with every column flush left."""
    for at, line in enumerate(lines):
        if at >= 4 and re.match(r"\s*-?\d", line) and "Interim" not in lines[at - 4]:
            starts = [word.start() for word in re.finditer(r"\S+", lines[at - 4])]
            if not starts or starts != [word.start() for word in re.finditer(r"\S+", line)]:
                continue
            fields = {}
            for start, end in zip(starts, [*starts[1:], None], strict=True):
                head = " ".join(" ".join(above[start:end] for above in lines[at - 4 : at]).split())
                if head in _OMNI_NAMES:
                    fields[_OMNI_NAMES[head]] = line[start:end]
            return fields
    return {}


def _read_omni(run: Benchmark, lines: list[str]) -> bool:
    fields = _omni_fields(lines)
    unit = fields.pop("unit", "").strip()
    # -1 stands for "not available".
    values = {key: number(v.strip()) for key, v in fields.items() if re.fullmatch(rf"\s*{NUMBER}\s*", v)}
    if not values:
        return False
    stream = "STREAM" in (run.test or "") or "MAERTS" in (run.test or "")
    throughput, rate = values.pop("throughput", None), values.pop("rate", None)
    if unit == "Trans/s" or (not unit and (run.test or "").endswith("RR")):
        rate = throughput if rate is None else rate
    elif throughput is not None:
        run.throughput, run.throughput_unit = throughput, _spell_unit(unit or "(unit not printed)")
    latency = {"mean": values.pop("rt_latency")} if "rt_latency" in values else {}
    latency |= {k: values.pop(k) for k in ("mean", "sd", "min", "max", "p50", "p90", "p99") if k in values}
    run.details |= values
    if stream:
        # In a stream test, these time the send call and no packet.
        run.details |= {"send_call_us": latency} if latency else {}
    else:
        run.transactions_per_s, run.latency_us, run.round_trip = rate, latency, True
    return True


def _read_classic(run: Benchmark, lines: list[str]) -> bool:
    start = next((at for at, line in enumerate(lines) if re.match(r"\s*bytes\s.*\ssecs", line)), None)
    if start is None:
        return False
    heading, below = " ".join(lines[max(start - 2, 0) : start + 1]), lines[start + 1 :]
    rows = [[number(word) for word in line.split()] for line in below if _ROW.fullmatch(line)]
    if not rows:
        return False
    names: tuple[str, ...]
    if "Okay" in heading:
        names = ("", "message_bytes", "elapsed_s", "sent", "errors", "result", *_CPU_COLUMNS[::2])
        if len(rows) > 1:
            receiver = ("", "", "received", "receive_throughput", *_CPU_COLUMNS[1::2])
            run.details |= _name_columns(receiver, rows[1])
    elif "Resp" in heading:
        names = ("", "", "request_bytes", "response_bytes", "elapsed_s", "result", *_CPU_COLUMNS)
        run.round_trip = True
    else:
        names = ("", "", "message_bytes", "elapsed_s", "result", *_CPU_COLUMNS)
    values = _name_columns(names, rows[0])
    if "result" not in values:
        return False
    if unit := _UNIT.search(lines[start]):
        run.throughput, run.throughput_unit = values.pop("result"), _spell_unit(unit[0])
    elif run.round_trip:
        run.transactions_per_s = values.pop("result")
    else:
        return False
    run.details |= values
    verbose = next((at for at, line in enumerate(below) if "usec/Tran" in line), len(below))
    for line in below[verbose + 1 : verbose + 3]:
        if _ROW.fullmatch(line) and len(words := line.split()) >= 6:
            run.latency_us, run.transactions_per_s = {"mean": float(words[4])}, float(words[5])
    return True


def _name_columns(names: tuple[str, ...], row: list[float]) -> dict[str, float]:
    return {name: value for name, value in zip(names, row, strict=False) if name and value >= 0}


def _spell_unit(unit: str) -> str:
    unit = unit.removesuffix("/s").replace("bits", " bit")
    return unit if unit.endswith(")") else f"{unit}/s"


def _read_histogram(run: Benchmark, text: str) -> None:
    buckets = [
        {"from_us": at * width, "to_us": (at + 1) * width, "count": int(count)}
        for name, width in _BUCKET_US.items()
        for row in re.findall(rf"\b{name}\s*:([ \t\d:]+)", text)[:1]
        for at, count in enumerate(re.findall(r"\d+", row))
        if int(count)
    ]
    run.details |= present({"histogram": buckets or None})
    if (total := find(r"HIST_TOTAL:#", text)) is not None:
        run.observations = int(total)
