# SPDX-License-Identifier: MIT
"""Opening a run for a command, with progress shown on a terminal."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import track

from timecapsule.analysis.trace import Trace, load
from timecapsule.analysis.window import Window

_WORTH_A_BAR = 3


def open_trace(sources: list[Path], method: str = "auto") -> Trace:
    console = Console(stderr=True)

    def with_bar(windows: Iterator[Window], count: int) -> Iterable[Window]:
        quiet = count < _WORTH_A_BAR or not console.is_terminal
        return track(windows, "Following journeys", count, console=console, transient=True, disable=quiet)

    with console.status("Checking the captures") if console.is_terminal else nullcontext():
        trace = load(sources, method)
    trace.show_progress = with_bar
    return trace
