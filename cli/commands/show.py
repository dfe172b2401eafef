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
    requests: Annotated[bool, typer.Option("--requests", help="Show requests, part by part.")] = False,
    request: Annotated[
        list[int] | None,
        typer.Option(metavar="NUMBER", help="This request, as a finding names it. Repeatable."),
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
    """Print single journeys, stamp by stamp; or requests, part by part."""
    from timecapsule.analysis.report import singles
    from timecapsule.analysis.summary.anonymize import names_for
    from timecapsule.analysis.summary.selection import Selection
    from timecapsule.cli.commands.reading import open_trace, printed_form, show

    if journey and (requests or request):
        raise UserError("--journey shows journeys, and --requests and --request show requests; give one kind")
    selection = Selection.parse(flow, direction, since, until, min_latency)
    trace = open_trace(sources, method)
    pick = singles.requests if requests or request else singles.journeys
    found, parts = pick(trace, selection, journey or request or [], slowest, names_for(trace, anonymize))
    show(printed_form(as_json, text), [dataclasses.asdict(one) for one in found], parts)
