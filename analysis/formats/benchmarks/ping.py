# SPDX-License-Identifier: MIT
"""The output of iputils' and BusyBox's ping. Its words are translated, so lines are known by their shape."""

import re

from timecapsule.analysis.formats.benchmarks.benchmark import Benchmark, present

_MS = r"(\d+(?:[.,]\d+)?)"
_WORDS = r"[^\d\n]"
# 56(84) bytes of data; BusyBox's and the IPv6 form are not translated as far as this.
_START = re.compile(r"^(?=.* \d+\(\d+\)|\s*PING )", re.MULTILINE)
# Sequence number, TTL and time. A duplicate or a bad checksum has a remark in brackets behind it.
_REPLY = re.compile(rf"=\d+ .*=\d+ {_WORDS}+={_MS} [^\s(\uff08]+(?![^\n(\uff08]*[(\uff08].*[!)\uff09])")
# Sent, received, perhaps more counts, and the loss as a percentage.
_COUNTS = re.compile(
    rf"^{_WORDS}*(\d+){_WORDS}*[,\uff0c]{_WORDS}*(\d+){_WORDS}*,.*(?:\d\s?%|%\d)", re.MULTILINE
)
_SUMMARY = re.compile(rf"/.*/.* = {_MS}/{_MS}/{_MS}(?:/{_MS})? ")
_SIGNS = re.compile(r"(?i)ttl ?=|^--- .* ---|packets transmitted|^\s*(?:rtt|round-trip) ", re.MULTILINE)


def parse(text: str) -> list[Benchmark]:
    runs = (_parse_run(block) for block in _START.split(text)) if _SIGNS.search(text) else ()
    return [run for run in runs if run]


def _microseconds(ms: str) -> float:
    return round(float(ms.replace(",", ".")) * 1e3, 3)


def _parse_run(text: str) -> Benchmark | None:
    replies = sorted(map(_microseconds, _REPLY.findall(text)))
    counts, summary = _COUNTS.search(text), _SUMMARY.search(text)
    if not (counts or summary or replies):
        return None
    sent, received = map(int, counts.groups()) if counts else (None, None)
    run = Benchmark("ping", round_trip=True, details=present({"sent": sent, "received": received}))
    run.observations = (len(replies) or None) if received is None else received
    if summary:
        values = zip(("min", "mean", "max", "sd"), summary.groups(), strict=True)
        run.latency_us = {key: _microseconds(ms) for key, ms in values if ms}
    if replies:
        ranks = {"p50": (len(replies) - 1) // 2, "p99": (len(replies) * 99 - 1) // 100, "max": -1}
        latency = {key: replies[at] for key, at in ranks.items()}
        run.details["replies"] = {"rows": len(replies), "latency_us": latency}
    return run
