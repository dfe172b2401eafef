# SPDX-License-Identifier: MIT
"""Journeys in other tools' formats. Each writer takes the run a window at a time."""

import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from timecapsule.analysis.journeys.groups import Group
from timecapsule.analysis.output import replacing
from timecapsule.analysis.summary.detail import cut
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.window import Window
from timecapsule.errors import UserError

# Each format's module and function, and the most journeys that its viewers can take.
_WRITERS = {
    "csv": ("tables", "write_csv", None),
    "parquet": ("tables", "write_parquet", None),
    "perfetto": ("perfetto", "write", 100_000),
    "pcapng": ("pcapng", "write", 1_000_000),
}


@dataclass(frozen=True)
class Part:
    window: Window
    keep: NDArray[np.bool_]
    """Which of the window's journeys are selected."""

    def groups(self) -> list[Group]:
        parts = (cut(group, np.flatnonzero(self.keep[group.rows])) for group in self.window.groups)
        return [part for part in parts if len(part)]


def export(trace: Trace, selection: Selection, form: str, path: Path) -> int:
    """Returns the number of journeys written."""
    module, function, most = _WRITERS[form]
    count = 0

    def parts() -> Iterator[Part]:
        nonlocal count
        for window in trace.windows():
            keep = selection.mask(trace, window.journeys)
            count += int(keep.sum())
            if most and count > most:
                raise UserError(
                    f"{path}: {form} takes at most {most:,} journeys; "
                    "select fewer with --from, --to or --min-latency"
                )
            if keep.any():
                yield Part(window, keep)
        if not count:
            raise selection.nothing_found(trace)

    write = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    if str(path) == "-":
        write(trace, parts(), sys.stdout.buffer)
    else:
        with replacing(path) as temporary, temporary.open("wb") as file:
            write(trace, parts(), file)
    return count
