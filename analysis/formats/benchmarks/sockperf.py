# SPDX-License-Identifier: MIT
"""sockperf's summary and its --full-log, from version 2 to 3.10."""

import io
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.formats.benchmarks.benchmark import NUMBER, Benchmark, find, present

_RUN = re.compile(r"(?=\[Total Run\]|Total of \d+ messages sent)")
_COLUMNS = re.compile(r"txTime[^,\n]*,\s*rxTime.*\n")
_PERCENTILE = re.compile(rf"percentile\s+{NUMBER}\s*=\s*{NUMBER}")
_NOT_A_ROW = re.compile(r"^(?![ \t]*(?:\d|$))", re.MULTILINE)


@dataclass(frozen=True)
class FullLog:
    """When each request was sent and its reply read, on sockperf's own clock."""

    tx_ns: NDArray[np.int64]
    rx_ns: NDArray[np.int64]


def parse(text: str) -> list[Benchmark]:
    if "sockperf" not in text and "txTime" not in text:
        return []
    blocks = _RUN.split(text)
    runs = [_parse_run(block) for block in blocks[1:] or blocks]
    runs = [run for run in runs if run.latency_us or run.details]
    if not runs and (error := re.search(r"sockperf: (ERROR.*|No messages were received.*)", text)):
        raise ValueError(f"sockperf gave no result ({error[1].strip()}); mend that and run it again")
    return runs


def _parse_run(text: str) -> Benchmark:
    log = parse_rows(text)
    if columns := _COLUMNS.search(text):
        text = text[: columns.end()]
    run = Benchmark("sockperf")
    percentiles = {f"p{float(rank):g}": float(value) for rank, value in _PERCENTILE.findall(text)}
    run.latency_us = percentiles | present(
        {
            "mean": find(r"avg-(?:lat|latency|rtt)=#", text),
            "sd": find(r"std-dev=#", text),
            "min": find(r"<MIN> observation\s*=#", text),
            "max": find(r"<MAX> observation\s*=#", text),
        }
    )
    if run.latency_us or log:
        run.round_trip = bool(re.search(r"avg-rtt|Round trip is|rtt\(usec\)", text))
    if (observations := find(r"Total# observations", text)) is not None:
        run.observations = int(observations)
    if (bandwidth := find(r"MBps \(# Mbps", text)) is not None:
        run.test, run.throughput, run.throughput_unit = "throughput", bandwidth, "2^20 bit/s"
    run.details = present(
        {
            "sent": find(r"\[Total Run\].*SentMessages=#", text) or find(r"Total of# messages", text),
            "received": find(r"\[Total Run\].*ReceivedMessages=#", text),
            "dropped": find(r"dropped messages =#", text),
            "duplicated": find(r"duplicated messages =#", text),
            "out_of_order": find(r"out-of-order messages =#", text),
            "elapsed_s": find(r"\[Total Run\] RunTime=#", text) or find(r"messages sent in#", text),
            "valid_s": find(r"\[Valid Duration\] RunTime=#", text),
            "messages_per_s": find(r"Message Rate is#", text),
            "mebibytes_per_s": find(r"BandWidth is#", text),
        }
    )
    if stalled := _stalled(run):
        run.notes.append(stalled)
    if log is not None and len(log.tx_ns):
        run.details["full_log"] = _describe_rows(log, bool(run.round_trip))
        if run.observations not in (None, len(log.tx_ns)):
            run.notes.append(
                f"The summary covers {run.observations} observations, but the log has {len(log.tx_ns)} rows."
            )
    elif run.observations and "txTime" in text:
        run.notes.append("No row of the log could be read; give it as sockperf wrote it, with plain commas.")
    return run


def _stalled(run: Benchmark) -> str | None:
    """Ping-pong waits for each reply with no time limit, and counts no drop when one never comes."""
    sent, received, elapsed, valid = map(run.details.get, ("sent", "received", "elapsed_s", "valid_s"))
    if not (sent and elapsed and received == sent - 1):
        return None
    # Every test leaves out 0.45 s at its ends, and up to a message's interval at each.
    if (valid := valid or 0) * (1 + 3 / (run.observations or 1)) > elapsed - 1.5:
        return None
    return (
        f"sockperf measured only {valid:g} s of {elapsed:g} s: a request got no reply, and ping-pong then "
        "sends no more. Use under-load with --reply-every 1."
    )


def parse_rows(text: str) -> FullLog | None:
    columns = _COLUMNS.search(text)
    if not columns:
        return None
    first = text[text.rfind("\n", 0, columns.start()) + 1 : columns.start()].count(",")
    end = _NOT_A_ROW.search(text, columns.end())
    # Without the closing rule, the last line may have been cut in the middle of a number.
    body = text[columns.end() : end.start() if end else text.rfind("\n")]
    if not body.strip():
        return FullLog(np.zeros(0, np.int64), np.zeros(0, np.int64))
    try:
        seconds = pd.read_csv(io.StringIO(body), header=None, dtype=float).to_numpy()[:, [first, first + 1]]
    except (ValueError, IndexError):
        seconds = np.full((1, 2), np.nan)
    if not (np.abs(seconds) < 9e9).all():
        raise ValueError(
            "the rows below txTime, rxTime are not all numbers; give the log as sockperf wrote it"
        )
    times = np.rint(seconds * 1e9).astype(np.int64)
    # A request that got no reply has a zero for its rxTime.
    times = times[times[:, 1] >= times[:, 0]]
    return FullLog(times[:, 0], times[:, 1])


def percentile(ordered: NDArray[np.float64], fraction: float) -> float:
    """sockperf's own rule, which is not numpy's."""
    return float(ordered[max(int(0.5 + fraction * len(ordered)) - 1, 0)])


def _describe_rows(log: FullLog, round_trip: bool) -> dict[str, object]:
    latency = np.sort(log.rx_ns - log.tx_ns) / (1e3 if round_trip else 2e3)
    ranks = {"min": 0, "p50": 0.5, "p99": 0.99, "p99.9": 0.999, "max": 1}
    values = {"mean": float(latency.mean())} | {key: percentile(latency, at) for key, at in ranks.items()}
    return {"rows": len(latency), "latency_us": {key: round(value, 3) for key, value in values.items()}}
