# SPDX-License-Identifier: MIT
"""Whether a benchmark that ended with status 0 has measured anything."""

import contextlib
import re
from pathlib import Path

from timecapsule.analysis.formats.benchmarks import read_benchmark, read_text
from timecapsule.cli.experiment.workloads import Load
from timecapsule.errors import UserError

_SOCKPERF_FAILED = re.compile(r"sockperf: (ERROR.*|No messages were (?:received|sent).*)")


def _complaint(tool: str, output: Path) -> str | None:
    with contextlib.suppress(UserError):  # the user's `args` may have changed the output's form
        if tool == "sockperf":
            text = read_text(output)
            failed = _SOCKPERF_FAILED.search(text)
            return failed[1].strip() if failed and not re.search(r"Total Run|Summary:", text) else None
        if tool == "netperf":
            result = read_benchmark(output)
            return "its result is zero" if 0 in (result.transactions_per_s, result.throughput) else None
    return None


def failure(load: Load, run: Path) -> str | None:
    if not (said := _complaint(load.spec.tool, run / f"workload/{load.job}.txt")):
        return None
    return (
        f"{load.client}: {load.spec.tool} measured nothing against {load.address} port {load.port} ({said}); "
        f"a firewall, NAT or a wrong 'address' is the likely cause; see workload/{load.job}.txt"
    )
