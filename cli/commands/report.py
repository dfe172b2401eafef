# SPDX-License-Identifier: MIT
"""timecapsule report"""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from timecapsule.cli.commands import options
from timecapsule.errors import UserError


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
    from timecapsule.analysis.report import document, model, sections
    from timecapsule.analysis.report.histogram import histograms
    from timecapsule.analysis.summary.anonymize import Anonymous, Names
    from timecapsule.analysis.summary.selection import Selection
    from timecapsule.analysis.units import parse_duration
    from timecapsule.cli.commands.reading import open_trace

    if as_json + text + markdown > 1:
        raise UserError("--json, --text and --markdown each take standard output; give one, or -o for all")
    if histogram is not None and (output or bundle):
        raise UserError("--histogram only prints; leave out -o and --bundle")
    selection = Selection.parse(flow, direction, since, until, min_latency)
    bin_ns = parse_duration(bin_width, "--bin")
    trace = open_trace(sources, method)
    facts: object
    if histogram is not None:
        found = histograms(trace, selection, histogram, bin_ns, Anonymous(trace) if anonymize else Names())
        facts, parts = [one.as_json() for one in found], [one.section() for one in found]
    else:
        report = model.build(trace, selection, anonymize)
        facts, parts = report.as_json(), sections.everything(report)
    if as_json:
        print(json.dumps(facts, indent=2))
    elif text or markdown:
        print(document.mail_text(parts) if text else document.markdown(parts), end="")
    else:
        document.print_terminal(parts)
    if histogram is not None:
        return

    # Only the plain report of a whole run may take the place of the run's own.
    plain = not (selection or anonymize or as_json or text or markdown) and method == "auto"
    folder = output or (trace.folder / "report" if trace.folder and plain else None)
    if not (folder or bundle):
        if not (as_json or text or markdown):
            print("Add -o FOLDER for the page and the plots.", file=sys.stderr)
        return
    from timecapsule.analysis.report import files

    rendered = files.render(report)
    if folder:
        files.save(rendered, folder)
        print(f"The page is {folder / 'report.html'}, with summaries and plots beside it.", file=sys.stderr)
    if bundle:
        name = "timecapsule-anonymous.zip" if anonymize else "timecapsule-bundle.zip"
        archive = (output or trace.folder or Path()) / name
        files.bundle(rendered, {} if anonymize else _evidence(sources, trace.folder), archive)
        print(f"The archive is {archive}.", file=sys.stderr)


def _evidence(sources: list[Path], folder: Path | None) -> dict[str, Path]:
    """The files from which the report can be made again, by their names in the archive."""
    if folder is None:
        alike = len({path.name for path in sources}) < len(sources)
        return {f"captures/{f'{n}-' if alike else ''}{path.name}": path for n, path in enumerate(sources, 1)}
    patterns = ("manifest.json", "experiment.toml", "*.tcap", "captures/*", "workload/*")
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return {str(path.relative_to(folder)): path for path in paths if path.is_file()}
