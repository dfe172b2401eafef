# SPDX-License-Identifier: MIT
"""timecapsule show"""

import dataclasses
from typing import Annotated

import typer

from timecapsule.cli.commands import options
from timecapsule.errors import UserError


def command(
    sources: options.Sources,
    slowest: Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="How many to show.")] = 5,
    journey: Annotated[
        list[int] | None,
        typer.Option(metavar="NUMBER", help="This journey, as a finding names it. Repeatable."),
    ] = None,
    as_json: options.Json = False,
    text: options.Text = False,
    anonymize: options.Anonymize = False,
    flow: options.Flow = None,
    direction: options.Way = None,
    since: options.Since = None,
    until: options.Until = None,
    min_latency: options.MinLatency = None,
    method: options.Method = "auto",
) -> None:
    """Print single journeys, stamp by stamp."""
    from timecapsule.analysis.report import sections
    from timecapsule.analysis.summary import detail
    from timecapsule.analysis.summary.anonymize import names_for
    from timecapsule.analysis.summary.selection import Selection
    from timecapsule.cli.commands.reading import open_trace, printed_form, show

    selection = Selection.parse(flow, direction, since, until, min_latency)
    trace = open_trace(sources, method)
    names, count = names_for(trace, anonymize), len(journey) if journey else slowest
    found: list[detail.Journey] = []
    for window in trace.windows():
        keep = selection.mask(trace, window.journeys)
        if journey:
            keep &= window.journeys["journey"].isin(journey).to_numpy()
        found = detail.keep_slowest(
            found + detail.slowest(trace, window, keep.nonzero()[0], count, names), count
        )
    if missing := set(journey or ()) - {one.journey for one in found}:
        raise UserError(
            f"{sources[0]}: has no journey {min(missing)} in the selection; take one from its report"
        )
    if not found:
        raise selection.nothing_found(trace)
    parts = [sections.journey_section(one) for one in found]
    show(printed_form(as_json, text), [dataclasses.asdict(one) for one in found], parts)
