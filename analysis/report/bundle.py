# SPDX-License-Identifier: MIT
"""One archive to attach to a bug report. Unpacked, it is a run with its report."""

import os
import zipfile
from pathlib import Path

from timecapsule.analysis.formats import manifest
from timecapsule.analysis.output import replacing
from timecapsule.analysis.trace import Trace


def evidence(trace: Trace) -> dict[str, Path]:
    """Every file that a report is made from, and the experiment, by its name in the archive."""
    files = _recordings(trace)
    if trace.folder:
        workload = trace.described.workload
        outputs = (str(path.relative_to(trace.folder)) for path in sorted(trace.folder.glob("workload/*")))
        for name in (manifest.NAME, "experiment.toml", workload.output, workload.full_log, *outputs):
            if path := trace.file(name):
                files[os.path.relpath(path, trace.folder)] = path
    return files


def _recordings(trace: Trace) -> dict[str, Path]:
    """Captures keep their names, unless two have the same: then all are numbered, in the order of nodes."""
    captures = [(node, capture) for node in trace.nodes.values() for capture in node.captures]
    stems = [capture.path.name.removesuffix(".tcap") for _, capture in captures]
    if len(set(stems)) < len(stems):
        stems = [f"{number:0{len(str(len(stems)))}}-{stem}" for number, stem in enumerate(stems, 1)]
    files = {}
    for (node, capture), stem in zip(captures, stems, strict=True):
        files[f"captures/{stem}.tcap"] = capture.path
        if node.xentrace and capture is node.captures[0]:
            files[f"captures/{stem}.xentrace"] = node.xentrace
    return files


def write(report_files: dict[str, bytes], sources: dict[str, Path], archive: Path) -> None:
    with (
        replacing(archive) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as out,
    ):
        for name, content in report_files.items():
            out.writestr(f"{archive.stem}/report/{name}", content)
        for name, path in sources.items():
            out.write(path, f"{archive.stem}/{name}")
