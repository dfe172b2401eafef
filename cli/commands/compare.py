# SPDX-License-Identifier: MIT
"""timecapsule compare"""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from timecapsule.cli.commands import options

SLOWER = 3


def command(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A run.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="Another run, or the same with --split.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FOLDER", help="Write a page and overlaid CDFs.")
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option(metavar="PERCENT", min=0, max=1000, help="Ignore moves below this part of a journey."),
    ] = 10,
    split: Annotated[
        str | None, typer.Option(metavar="TIME", help="Take BEFORE up to this time, and AFTER from it.")
    ] = None,
    as_json: options.Json = False,
    text: options.Text = False,
    flow: options.Flow = None,
    direction: options.Way = None,
    since: options.Since = None,
    until: options.Until = None,
) -> None:
    """Say which segments moved between two runs. Exits with 3 if AFTER is slower."""
    from timecapsule.analysis.report.compare import Comparison, side
    from timecapsule.analysis.summary.selection import Selection
    from timecapsule.analysis.units import parse_duration
    from timecapsule.cli.commands.reading import open_trace, printed_form, show

    first = second = Selection.parse(flow, direction, since, until, None)
    if split is not None:
        at = parse_duration(split, "--split")
        first, second = dataclasses.replace(first, to_ns=at), dataclasses.replace(second, from_ns=at)
    comparison = Comparison(
        side(open_trace([before]), first, str(before)),
        side(open_trace([after]), second, str(after)),
        tolerance / 100,
    )
    show(printed_form(as_json, text), comparison.as_json(), comparison.sections())
    if output:
        from timecapsule.analysis.report import files

        files.save(comparison.files(), output)
        print(f"The page is {output / 'compare.html'}.", file=sys.stderr)
    if comparison.verdict == "slower":
        raise typer.Exit(SLOWER)
