# SPDX-License-Identifier: MIT
"""The output of iputils' and BusyBox's ping."""

import re

from timecapsule.analysis.formats.benchmarks.benchmark import NUMBER, Benchmark, find, present

_SUMMARY = re.compile(rf"min/avg/max\S* = {NUMBER}/{NUMBER}/{NUMBER}(?:/{NUMBER})? ms")
_REPLY = re.compile(rf"seq=\d+ .*time={NUMBER} ms(?!.*DUP!)")


def parse(text: str) -> list[Benchmark]:
    runs = (_parse_run(block) for block in re.split(r"(?m)^(?=\s*PING )", text))
    return [run for run in runs if run]


def _parse_run(text: str) -> Benchmark | None:
    replies = sorted(float(ms) for ms in _REPLY.findall(text))
    sent, received = find(r"\b# packets transmitted", text), find(r",# (?:packets )?received", text)
    if sent is None and not replies:
        return None
    run = Benchmark("ping", round_trip=True, details=present({"sent": sent, "received": received}))
    run.observations = len(replies) if received is None else int(received)
    if summary := _SUMMARY.search(text):
        values = zip(("min", "mean", "max", "sd"), summary.groups(), strict=True)
        run.latency_us = {key: round(float(ms) * 1e3, 3) for key, ms in values if ms}
    if replies:
        ranks = {"p50": (len(replies) - 1) // 2, "p99": (len(replies) * 99 - 1) // 100, "max": -1}
        latency = {key: round(replies[at] * 1e3, 3) for key, at in ranks.items()}
        run.details["replies"] = {"rows": len(replies), "latency_us": latency}
    return run
