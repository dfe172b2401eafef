# SPDX-License-Identifier: MIT
"""timecapsule export"""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from timecapsule.cli.commands import options
from timecapsule.errors import UserError

_SUFFIXES = {".csv": "csv", ".parquet": "parquet", ".pftrace": "perfetto", ".pcapng": "pcapng"}


def command(
    sources: options.Sources,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")],
    form: Annotated[
        Literal["csv", "parquet", "perfetto", "pcapng"] | None,
        typer.Option("--format", show_default="by FILE's suffix"),
    ] = None,
    requests: Annotated[
        bool, typer.Option("--requests", help="Select requests: a row for each, or else their journeys.")
    ] = False,
    flow: options.Flow = None,
    direction: options.Way = None,
    since: options.Since = None,
    until: options.Until = None,
    min_latency: options.MinLatency = None,
    method: options.Method = "auto",
) -> None:
    """Write the journeys for pandas, DuckDB, Perfetto or Wireshark."""
    from timecapsule.analysis.export import export
    from timecapsule.analysis.summary.selection import Selection
    from timecapsule.analysis.units import counted, printable
    from timecapsule.cli.commands.reading import open_trace

    chosen = form or _SUFFIXES.get(output.suffix.lower())
    if chosen is None:
        raise UserError(f"{output}: its name gives no format; add --format {'|'.join(_SUFFIXES.values())}")
    selection = Selection.parse(flow, direction, since, until, min_latency)
    trace = open_trace(sources, method)
    count = export(trace, selection, chosen, output, requests)
    lost = [f"{counted(trace.lost_records, 'record')} lost while recording."] if trace.lost_records else []
    for line in (
        *trace.warnings,
        *lost,
        f"Wrote {counted(count, 'request' if requests else 'journey')} to {output}.",
    ):
        print(printable(line), file=sys.stderr)
