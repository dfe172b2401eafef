# SPDX-License-Identifier: MIT
"""timecapsule export"""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from timecapsule.cli import selecting
from timecapsule.errors import UserError

_SUFFIXES = {".csv": "csv", ".parquet": "parquet", ".pftrace": "perfetto", ".pcapng": "pcapng"}


def command(
    sources: selecting.Sources,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")],
    form: Annotated[
        Literal["csv", "parquet", "perfetto", "pcapng"] | None,
        typer.Option("--format", show_default="by FILE's suffix"),
    ] = None,
    flow: selecting.Flow = None,
    direction: selecting.Way = None,
    since: selecting.Since = None,
    until: selecting.Until = None,
    min_latency: selecting.MinLatency = None,
    method: selecting.Method = "auto",
) -> None:
    """Write the journeys for pandas, DuckDB, Perfetto or Wireshark."""
    from timecapsule.analysis.export import export
    from timecapsule.analysis.selection import Selection
    from timecapsule.analysis.units import counted, printable

    chosen = form or _SUFFIXES.get(output.suffix.lower())
    if chosen is None:
        raise UserError(f"{output}: its name gives no format; add --format {'|'.join(_SUFFIXES.values())}")
    selection = Selection.parse(flow, direction, since, until, min_latency)
    trace = selecting.open_trace(sources, method)
    count = export(trace, selection, chosen, output)
    lost = [f"{counted(trace.lost_records, 'record')} lost while recording."] if trace.lost_records else []
    for line in (*trace.warnings, *lost, f"Wrote {counted(count, 'journey')} to {output}."):
        print(printable(line), file=sys.stderr)
