# SPDX-License-Identifier: MIT
"""timecapsule report"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from timecapsule.cli.commands import options
from timecapsule.errors import UserError

if TYPE_CHECKING:
    from timecapsule.analysis.report.model import Report
    from timecapsule.analysis.trace import Trace


def command(
    sources: options.Sources,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FOLDER", help="Where the files go.", show_default="RUN/report"
        ),
    ] = None,
    as_json: options.Json = False,
    text: options.Text = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a bug tracker.")] = False,
    anonymize: options.Anonymize = False,
    bundle: Annotated[
        bool, typer.Option("--bundle", help="Also pack the report and the run into one archive to attach.")
    ] = False,
    histogram: Annotated[
        str | None, typer.Option(metavar="SEGMENT", help="Only print histograms of the segments named so.")
    ] = None,
    bin_width: Annotated[str, typer.Option("--bin", metavar="DURATION", help="A histogram's bin.")] = "1us",
    flow: options.Flow = None,
    direction: options.Way = None,
    since: options.Since = None,
    until: options.Until = None,
    min_latency: options.MinLatency = None,
    method: options.Method = "auto",
) -> None:
    """Say where the time went, and write the page, the summaries and the plots."""
    from timecapsule.analysis.report import model, sections
    from timecapsule.analysis.report.histogram import histograms
    from timecapsule.analysis.summary.anonymize import names_for
    from timecapsule.analysis.summary.selection import Selection
    from timecapsule.analysis.units import parse_duration
    from timecapsule.cli.commands.reading import open_trace, printed_form, show

    form = printed_form(as_json, text, markdown)
    if as_json + text + markdown > 1:
        raise UserError("--json, --text and --markdown each take standard output; give one, or -o for all")
    if histogram is not None and (output or bundle):
        raise UserError("--histogram only prints; leave out -o and --bundle")
    selection = Selection.parse(flow, direction, since, until, min_latency)
    bin_ns = parse_duration(bin_width, "--bin")
    trace = open_trace(sources, method)
    if histogram is not None:
        found = histograms(trace, selection, histogram, bin_ns, names_for(trace, anonymize))
        show(form, [one.as_json() for one in found], [one.section() for one in found])
        return
    report = model.build(trace, selection, anonymize)
    show(form, report.as_json(), sections.everything(report))

    # Only the plain report of a whole run may take the place of the run's own.
    plain = form == "terminal" and not selection and not anonymize and method == "auto"
    folder = output or (trace.folder / "report" if trace.folder and plain else None)
    if folder or bundle:
        _save(report, trace, folder, (output or trace.folder or Path()) if bundle else None)
    elif form == "terminal":
        print("Add -o FOLDER for the page and the plots.", file=sys.stderr)


def _save(report: "Report", trace: "Trace", folder: Path | None, archive_folder: Path | None) -> None:
    from timecapsule.analysis.report import bundle, files

    rendered = files.render(report)
    if folder:
        files.save(rendered, folder)
        print(f"The page is {folder / 'report.html'}, with summaries and plots beside it.", file=sys.stderr)
    if archive_folder:
        archive = archive_folder / f"timecapsule-{'anonymous' if report.anonymous else 'bundle'}.zip"
        bundle.write(rendered, {} if report.anonymous else bundle.evidence(trace), archive)
        print(f"The archive is {archive}.", file=sys.stderr)
