# SPDX-License-Identifier: MIT
"""timecapsule show"""

import dataclasses
import json
from typing import Annotated

import typer

from timecapsule.cli import selecting
from timecapsule.errors import UserError


def command(
    sources: selecting.Sources,
    slowest: Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="How many to show.")] = 5,
    journey: Annotated[
        list[int] | None,
        typer.Option(metavar="NUMBER", help="This journey, as a finding names it. Repeatable."),
    ] = None,
    as_json: selecting.Json = False,
    text: selecting.Text = False,
    anonymize: selecting.Anonymize = False,
    flow: selecting.Flow = None,
    direction: selecting.Way = None,
    since: selecting.Since = None,
    until: selecting.Until = None,
    min_latency: selecting.MinLatency = None,
    method: selecting.Method = "auto",
) -> None:
    """Print single journeys, stamp by stamp."""
    from timecapsule.analysis import single
    from timecapsule.analysis.names import Anonymous, Names
    from timecapsule.analysis.report import document, sections
    from timecapsule.analysis.selection import Selection, windows

    selection = Selection.parse(flow, direction, since, until, min_latency)
    trace = selecting.open_trace(sources, method)
    names, count = Anonymous(trace) if anonymize else Names(), len(journey) if journey else slowest
    found: list[single.Journey] = []
    for window in windows(trace):
        keep = selection.mask(trace, window.journeys)
        if journey:
            keep &= window.journeys["journey"].isin(journey).to_numpy()
        found = single.keep_slowest(
            found + single.slowest(trace, window, keep.nonzero()[0], count, names), count
        )
    if missing := set(journey or ()) - {one.journey for one in found}:
        raise UserError(
            f"{sources[0]}: has no journey {min(missing)} in the selection; take one from its report"
        )
    if not found:
        raise selection.nothing_found(trace)
    parts = [sections.journey_section(one) for one in found]
    if as_json:
        print(json.dumps([dataclasses.asdict(one) for one in found], indent=2))
    elif text:
        print(document.mail_text(parts), end="")
    else:
        document.print_terminal(parts)
