# SPDX-License-Identifier: MIT
"""Journeys in other tools' formats. Each writer takes the run a window at a time."""

import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from timecapsule.analysis.journeys.groups import Group
from timecapsule.analysis.output import replacing
from timecapsule.analysis.requests.table import STEPS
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
    requests: NDArray[np.bool_]
    """Likewise its requests."""

    def groups(self) -> list[Group]:
        parts = (cut(group, np.flatnonzero(self.keep[group.rows])) for group in self.window.groups)
        return [part for part in parts if len(part)]


def _of_requests(trace: Trace, selection: Selection) -> Callable[[Window], NDArray[np.bool_]]:
    """Picks the journeys that the selected requests' time passes through. They may be in earlier windows."""
    columns, numbers = [f"{step}_journey" for step in STEPS], []
    for window in trace.windows():
        numbers.append(
            window.request_table.rows.loc[selection.request_mask(trace, window), columns].to_numpy().ravel()
        )
    wanted = np.unique(np.concatenate(numbers))
    return lambda window: np.isin(window.journeys["journey"], wanted)


def export(trace: Trace, selection: Selection, form: str, path: Path, requests: bool = False) -> int:
    """Returns the number of journeys written, or of requests."""
    module, function, most = _WRITERS[form]
    rows = requests and module == "tables"
    chosen = _of_requests(trace, selection) if requests and not rows else None
    journeys = found = 0

    def parts() -> Iterator[Part]:
        nonlocal journeys, found
        for window in trace.windows():
            keep = chosen(window) if chosen else selection.mask(trace, window.journeys)
            part = Part(window, keep, selection.request_mask(trace, window) & requests)
            journeys, found = (
                journeys + int(keep.sum()),
                found + int((part.requests if requests else keep).sum()),
            )
            if most and journeys > most:
                raise UserError(
                    f"{path}: {form} takes at most {most:,} journeys; "
                    "select fewer with --from, --to or --min-latency"
                )
            if keep.any() or part.requests.any():
                yield part
        if not found:
            raise selection.nothing_found(trace, "request" if requests else "journey")

    write = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    write = partial(write, requests=True) if rows else write
    if str(path) == "-":
        write(trace, parts(), sys.stdout.buffer)
    else:
        with replacing(path) as temporary, temporary.open("wb") as file:
            write(trace, parts(), file)
    return found
