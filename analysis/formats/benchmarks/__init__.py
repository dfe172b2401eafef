# SPDX-License-Identifier: MIT
"""Readers for what sockperf, netperf and ping print."""

import re
from pathlib import Path

from timecapsule.analysis.formats.benchmarks import netperf, ping, sockperf
from timecapsule.analysis.formats.benchmarks.benchmark import Benchmark, combine
from timecapsule.errors import UserError

MAX_BYTES = 1 << 30
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_QUOTE = re.compile(r"\n(?:> ?)+")


def read_text(path: Path) -> str:
    """The file's text without colour codes or a mail's quote marks, whatever its line ends."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path}: over the limit of 1 GiB for a benchmark's output; use a shorter run")
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path") from error
    # Text copied from a web page has no-break spaces.
    return _QUOTE.sub("\n", "\n" + _ESCAPE.sub("", text).replace("\xa0", " "))[1:]


def read_benchmark(path: Path) -> Benchmark:
    text = read_text(path)
    try:
        runs = [run for tool in (sockperf, netperf, ping) for run in tool.parse(text)]
    except ValueError as error:
        raise UserError(f"{path}: {error}") from error
    if not runs:
        raise UserError(
            f"{path}: holds no result of sockperf, netperf or ping; give the client's whole output, "
            "as UTF-8 text and with its headings"
        )
    return combine(runs)


def read_full_log(path: Path) -> sockperf.FullLog:
    try:
        log = sockperf.parse_rows(read_text(path))
    except ValueError as error:
        raise UserError(f"{path}: {error}") from error
    if log is None:
        raise UserError(f"{path}: has no txTime and rxTime columns; give what sockperf --full-log wrote")
    return log
