# SPDX-License-Identifier: MIT
"""timecapsule compare"""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from timecapsule.cli.commands import options

if TYPE_CHECKING:
    from timecapsule.analysis.study.sides import Side
    from timecapsule.analysis.summary.selection import Selection

SLOWER = 3


def command(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A run, a folder of runs, or a study.")],
    after: Annotated[
        Path | None, typer.Argument(metavar="AFTER", help="Another; or none with --split, --before, --after.")
    ] = None,
    before_is: Annotated[
        list[str] | None, typer.Option("--before", metavar="KEY=VALUE", help="Of a study, only these runs.")
    ] = None,
    after_is: Annotated[
        list[str] | None, typer.Option("--after", metavar="KEY=VALUE", help="The same for AFTER.")
    ] = None,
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
    """Say which segments moved between two runs, or sets of runs. Exits with 3 if AFTER is slower."""
    from timecapsule.analysis.study.compare import Comparison
    from timecapsule.analysis.summary.selection import Selection
    from timecapsule.analysis.units import parse_duration
    from timecapsule.cli.commands.reading import printed_form, show

    if after is None and split is None and not (before_is and after_is):
        raise typer.BadParameter("give AFTER, or --split, or both --before and --after")
    first = second = Selection.parse(flow, direction, since, until, None)
    if split is not None:
        at = parse_duration(split, "--split")
        first, second = dataclasses.replace(first, to_ns=at), dataclasses.replace(second, from_ns=at)
    readers = [
        _reader(before, before_is or [], "--before", first),
        _reader(after or before, after_is or [], "--after", second),
    ]
    comparison = Comparison(readers[0](), readers[1](), tolerance / 100)
    show(printed_form(as_json, text), comparison.as_json(), comparison.sections())
    if output:
        from timecapsule.analysis.report import files

        files.save(comparison.files(), output)
        print(f"The page is {output / 'compare.html'}.", file=sys.stderr)
    if comparison.verdict == "slower":
        raise typer.Exit(SLOWER)


def _reader(path: Path, choices: list[str], option: str, selection: "Selection") -> Callable[[], "Side"]:
    """A wrong choice is refused now, before either side has been read."""
    from timecapsule.analysis.study.sides import find_members, side, side_of_many
    from timecapsule.cli.commands.reading import open_trace, with_progress

    members, chosen = find_members(path, choices, option)
    if members:
        return lambda: side_of_many(path, with_progress(members), chosen, choices, selection)
    return lambda: side(open_trace([path]), selection, str(path))
