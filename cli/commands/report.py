# SPDX-License-Identifier: MIT
"""timecapsule report"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from timecapsule.cli.commands import options
from timecapsule.errors import UserError

if TYPE_CHECKING:
    from timecapsule.analysis.summary.selection import Selection
    from timecapsule.cli.commands.reading import Form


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
    brief: Annotated[
        bool, typer.Option("--brief", help="Print one screen, for the top of an e-mail.")
    ] = False,
    interactive: Annotated[
        bool, typer.Option("--interactive", help="Also write a page in which to zoom and click.")
    ] = False,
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
    """Say where the time went in a run or a study, and write the page, the summaries and the plots."""
    from timecapsule.analysis.formats.study import RUNS, is_study
    from timecapsule.analysis.report import model, sections
    from timecapsule.analysis.report.brief import briefly
    from timecapsule.analysis.report.histogram import histograms
    from timecapsule.analysis.summary.anonymize import names_for
    from timecapsule.analysis.summary.selection import Selection
    from timecapsule.analysis.units import parse_duration
    from timecapsule.cli.commands.reading import open_trace, printed_form, show

    form = printed_form(as_json, text or brief, markdown)
    if as_json + text + markdown + brief > 1:
        raise UserError(
            "--json, --text, --markdown and --brief each take standard output; give one, or -o for all"
        )
    if histogram is not None and (output or bundle or interactive or brief):
        raise UserError(
            "--histogram only prints its tables; leave out -o, --bundle, --interactive and --brief"
        )
    selection = Selection.parse(flow, direction, since, until, min_latency)
    bin_ns = parse_duration(bin_width, "--bin")

    # Only the plain report of a whole run may take the place of the run's own.
    home = sources[0] if len(sources) == 1 and sources[0].is_dir() else None
    plain = (form == "terminal" or interactive) and not selection and not anonymize and method == "auto"
    folder = output or (home / "report" if home and plain else None)
    archive = (output or home or Path()) / f"timecapsule-{'anonymous' if anonymize else 'bundle'}.zip"
    saving = _Saving(folder, archive if bundle else None, anonymize)

    if home and is_study(home):
        if interactive or histogram is not None:
            raise UserError(f"{home}: is a study, and that option is for one run, such as {home / RUNS}/001")
        _report_study(home, selection, method, form, brief, saving)
        return
    if interactive and not (folder or bundle):
        raise UserError("--interactive writes a page, and here not into the run's own report; give -o FOLDER")
    trace = open_trace(sources, method)
    if histogram is not None:
        found = histograms(trace, selection, histogram, bin_ns, names_for(trace, anonymize))
        show(form, [one.as_json() for one in found], [one.section() for one in found])
        return
    report = model.build(trace, selection, anonymize)
    if brief:
        print(briefly(report), end="")
    else:
        show(form, report.as_json(), sections.everything(report))
    if saving.wanted(form):
        from timecapsule.analysis.report import files
        from timecapsule.analysis.report.bundle import evidence

        rendered = files.render(report)
        if interactive:
            from timecapsule.analysis.report.interactive import render

            rendered |= render(report)
        saving.save(rendered, evidence(trace))


@dataclass
class _Saving:
    folder: Path | None
    archive: Path | None
    anonymous: bool

    def wanted(self, form: "Form") -> bool:
        if form == "terminal" and not (self.folder or self.archive):
            print("Add -o FOLDER for the page and the plots.", file=sys.stderr)
        return bool(self.folder or self.archive)

    def save(self, rendered: dict[str, bytes], evidence: dict[str, Path]) -> None:
        from timecapsule.analysis.report import bundle, files

        if self.folder:
            files.save(rendered, self.folder)
            page = self.folder / [name for name in rendered if name.endswith(".html")][-1]
            print(f"The page is {page}, with summaries and plots beside it.", file=sys.stderr)
        if self.archive:
            bundle.write(rendered, {} if self.anonymous else evidence, self.archive)
            print(f"The archive is {self.archive}.", file=sys.stderr)


def _report_study(
    folder: Path, selection: "Selection", method: str, form: "Form", brief: bool, saving: _Saving
) -> None:
    from timecapsule.analysis.study import sections
    from timecapsule.analysis.study.model import Study
    from timecapsule.cli.commands.reading import show, with_progress

    study = Study(folder, selection, saving.anonymous, method, with_progress)
    if brief:
        print(sections.briefly(study), end="")
    else:
        show(form, study.as_json(), sections.everything(study))
    if saving.wanted(form):
        from timecapsule.analysis.study import files

        saving.save(files.render(study), study.evidence)
