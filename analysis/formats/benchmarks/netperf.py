# SPDX-License-Identifier: MIT
"""netperf's output: any number of results, in classic or omni form, with or without banners."""

import re

from timecapsule.analysis.formats.benchmarks import classic, omni
from timecapsule.analysis.formats.benchmarks.benchmark import (
    NUMBER,
    Benchmark,
    find,
    number,
    present,
    spell_unit,
)
from timecapsule.analysis.units import counted

_SIGNS = re.compile(
    r" TEST |secs|Throughput|Latency|Transaction|Elapsed|Util|Confidence|[A-Z]_[A-Z]|THROUGHPUT"
)
_BANNER = re.compile(r"^[ \t]*(?:MIGRATED )?([A-Za-z][\w/ ]*) TEST (?:from|to) .*$", re.MULTILINE)
_LIKE_A_ROW = re.compile(r"\s*-?\d[\d.]*(?:[\s,;|]+-?\d[\d.]*(?![^\s,;|])|\s*$|,\S+/s)")
_INTERIM = [
    re.compile(pattern.replace("#", r"(\d+(?:\.\d+)?)"), re.MULTILINE)
    for pattern in (
        r"Interim result:\s*# (\S+) over # seconds(?: ending at #)?",
        r"^ *#,([^,\s]+/s),#,(\d{9,}\.\d{3})[ \t]*$",
        r"NETPERF_INTERIM_RESULT\S*=#\s+NETPERF_UNITS\S*=(\S+)\s+NETPERF_INTERVAL\S*=#\s+NETPERF_ENDING\S*=#",
    )
]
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


def parse(text: str) -> list[Benchmark]:
    if not _SIGNS.search(text):
        return []
    before, *pieces = _BANNER.split(text)
    tests = [
        _read_test(_test_name(title), body) for title, body in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    unfinished = sum(not runs for runs, _ in tests)
    found = [_read_test(None, before), *tests]
    runs = [run for runs, _ in found for run in runs]
    if not runs:
        if tests:
            raise ValueError(
                "netperf's banner has no result with headings below it; let the test finish, without -v 0"
            )
        return []
    if unfinished:
        runs[0].notes.append(f"{unfinished} of {len(tests)} tests have no result.")
    if unread := [line for _, lines in found for line in lines]:
        runs[0].notes.append(
            f"{counted(len(unread), 'line')} of numbers could not be read, the first being "
            f"{unread[0].strip()[:80]!r}; give each table with its headings, as netperf printed it."
        )
    return runs


def _test_name(title: str) -> str:
    test = title.upper().replace("CONNECT/REQUEST/RESPONSE", "CRR").replace("REQUEST/RESPONSE", "RR")
    return "_".join(test.split())


def _read_test(test: str | None, text: str) -> tuple[list[Benchmark], list[str]]:
    """The results below one banner, and the lines that look like results and are not."""
    lines = text.splitlines()
    # A line is blanked once it has been read.
    unread = ["" if any(pattern.search(line) for pattern in _INTERIM) else line for line in lines]
    results = classic.take(unread)
    for row in omni.rows(unread):
        if run := _omni_run(test, row):
            results.append((row.lines[0], run))
            for at in row.lines:
                unread[at] = ""
    results.sort(key=lambda result: result[0])
    if not results and _interim(text):
        results = [(len(lines), Benchmark("netperf"))]
    edges = [0, *(line for line, _ in results), len(lines)]
    for (line, run), start, end in zip(results, edges, edges[2:], strict=False):
        before = "\n".join(lines[start:line])
        run.test = test
        run.details |= present({"interim": _interim(before) or None})
        _read_histogram(run, "\n".join(lines[line:end]))
        if "confidence was not achieved" in (text if len(results) == 1 else before):
            run.notes.append("netperf did not reach the confidence that was asked for.")
    return [run for _, run in results], [line for line in unread if _LIKE_A_ROW.match(line)]


def _interim(text: str) -> list[dict[str, object]]:
    return [
        {"value": float(value), "unit": unit, "over_s": float(over), "end_s": float(end) if end else None}
        for pattern in _INTERIM
        for value, unit, over, end in pattern.findall(text)
    ]


def _omni_run(test: str | None, row: omni.Row) -> Benchmark | None:
    fields = {omni.NAMES[head]: cell for head, cell in row.cells.items() if head in omni.NAMES}
    unit = fields.pop("unit", "")
    # -1 stands for "not available".
    values = {key: number(cell) for key, cell in fields.items() if re.fullmatch(NUMBER, cell)}
    if not values:
        return None
    run = Benchmark("netperf")
    run.details = present(
        {"other_columns": {h: c for h, c in row.cells.items() if h not in omni.NAMES} or None}
    )
    stream = "STREAM" in (test or "") or "MAERTS" in (test or "")
    throughput, rate = values.pop("throughput", None), values.pop("rate", None)
    if unit == "Trans/s" or (not unit and (test or "").endswith("RR")):
        rate = throughput if rate is None else rate
    elif throughput is not None:
        run.throughput, run.throughput_unit = throughput, spell_unit(unit or "(unit not printed)")
    latency = {"mean": values.pop("rt_latency")} if "rt_latency" in values else {}
    latency |= {k: values.pop(k) for k in ("mean", "sd", "min", "max", "p50", "p90", "p99") if k in values}
    run.details |= values
    if stream:
        # In a stream test, these time the send call and no packet.
        run.details |= {"send_call_us": latency} if latency else {}
    else:
        run.transactions_per_s, run.latency_us, run.round_trip = rate, latency, True
    busy = (rate or 0) * latency.get("mean", 0) / 1e6
    if test == "UDP_RR" and 0 < busy < 0.5:
        run.notes.append(
            f"netperf's round trips fill only {busy:.0%} of its time. Unless it was paced, a datagram was "
            "lost, and it waited to the end; give it the test option -e 1."
        )
    return run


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
