# SPDX-License-Identifier: MIT
"""The screen of `timecapsule top`, fed by a recorder that writes to a pipe."""

import contextlib
import shlex
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from timecapsule.analysis.formats.histograms import Counts
from timecapsule.analysis.units import counted, format_ns, printable
from timecapsule.cli.node.builds import RECORDER
from timecapsule.cli.node.shell import last_line, skip_banner
from timecapsule.cli.node.workspace import Workspace, start_recorder
from timecapsule.cli.top.always_on import LiveHistograms
from timecapsule.cli.top.live import LiveCapture
from timecapsule.cli.top.metrics import Histograms, Segments
from timecapsule.errors import UserError


def _figures(values: NDArray[np.int64] | Counts) -> list[str]:
    if isinstance(values, Counts):
        ends = (f"<={format_ns(values.at_most(fraction))}" for fraction in (0.5, 0.99))
        return [f"{values.count:,}", *ends, format_ns(values.max_ns)]
    return [f"{len(values):,}", *map(format_ns, np.quantile(values, [0.5, 0.99, 1], method="inverted_cdf"))]


def table(segments: Segments, interval: float, totals: Histograms) -> Table:
    slow = "" if totals.slow_legs is None else f"{counted(totals.slow_legs, 'slow packet')} and "
    title = Text(f"{totals.node}: last {interval:g} s, {slow}{totals.lost_records:,} records lost so far")
    screen = Table("segment", "layer", title=title, title_justify="left", box=None, collapse_padding=True)
    screen.columns[0].overflow = "fold"
    for heading in ("count", "p50", "p99", "max"):
        screen.add_column(heading, justify="right", no_wrap=True)
    by_vm = any(vm for _, _, vm in segments)
    if by_vm:
        screen.add_column("VM", overflow="fold")
    for (name, layer, vm), values in sorted(segments.items(), key=lambda item: item[0][2]):
        screen.add_row(Text(name), layer, *_figures(values), *[Text(printable(vm))] * by_vm)
    return screen


@contextlib.contextmanager
def _stream(space: Workspace, arguments: list[str]) -> Iterator[IO[bytes]]:
    space.run("mkfifo stream")
    reader = space.shell.open(f"exec cat {shlex.quote(space.folder)}/stream")
    try:
        assert reader.stdout
        skip_banner(reader.stdout)
        space.run(start_recorder("recorder", [f"./{RECORDER}", "-o", "-", *arguments], " >stream"))
        yield reader.stdout
    finally:
        reader.terminate()


def _show(
    space: Workspace, periods: Iterator[Segments], interval: float, count: int, totals: Histograms
) -> None:
    console = Console()
    with Live(console=console, auto_refresh=False) as live:
        for number, segments in enumerate(periods, 1):
            totals.add(segments)
            screen = table(segments, interval, totals)
            if console.is_terminal:
                live.update(screen, refresh=True)
            else:
                console.print(screen)
            if number == count:
                return
    said = last_line(space.run("tail -n 5 out/recorder.txt"))
    raise UserError(f"{space.name}: the recorder ended ({said})")


def watch(space: Workspace, arguments: list[str], interval: float, count: int, totals: Histograms) -> None:
    def periods(capture: LiveCapture) -> Iterator[Segments]:
        while not capture.ended.wait(interval):
            durations = capture.take()
            totals.lost_records = capture.lost_records
            yield durations

    with _stream(space, arguments) as stream:
        _show(space, periods(LiveCapture(stream)), interval, count, totals)


def watch_always_on(
    space: Workspace,
    arguments: list[str],
    interval: float,
    count: int,
    totals: Histograms,
    copy: IO[bytes] | None,
) -> None:
    """`copy` gets the capture, to its end."""

    def periods(histograms: LiveHistograms) -> Iterator[Segments]:
        while (segments := histograms.next()) is not None:
            totals.lost_records, totals.slow_legs = histograms.lost_records, histograms.slow_legs
            yield segments

    with _stream(space, [*arguments, "--histograms", f"{interval:f}s"]) as stream:
        histograms = LiveHistograms(stream, copy)
        try:
            _show(space, periods(histograms), interval, count, totals)
        finally:
            if copy and not space.lost:
                space.run("signal_job recorder TERM")
                list(periods(histograms))
