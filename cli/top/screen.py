# SPDX-License-Identifier: MIT
"""The screen of `timecapsule top`, fed by a recorder that writes to a pipe."""

import contextlib
import itertools
import shlex
from collections.abc import Iterator

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from timecapsule.analysis.units import format_ns, printable
from timecapsule.cli.node.builds import RECORDER
from timecapsule.cli.node.shell import last_line, skip_banner
from timecapsule.cli.node.workspace import Workspace, start_recorder
from timecapsule.cli.top.live import Durations, LiveCapture
from timecapsule.cli.top.metrics import Histograms
from timecapsule.errors import UserError


def table(node: str, durations: Durations, interval: float, lost: int) -> Table:
    title = Text(f"{node}: last {interval:g} s, {lost:,} records lost so far")
    screen = Table("segment", "layer", title=title, title_justify="left", box=None, collapse_padding=True)
    screen.columns[0].overflow = "fold"
    for heading in ("count", "p50", "p99", "max"):
        screen.add_column(heading, justify="right", no_wrap=True)
    by_vm = any(vm for _, _, vm in durations)
    if by_vm:
        screen.add_column("VM", overflow="fold")
    for (name, layer, vm), values in sorted(durations.items(), key=lambda item: item[0][2]):
        figures = np.quantile(values, [0.5, 0.99, 1], method="inverted_cdf")
        screen.add_row(
            Text(name), layer, f"{len(values):,}", *map(format_ns, figures), *[Text(printable(vm))] * by_vm
        )
    return screen


@contextlib.contextmanager
def _stream(space: Workspace, arguments: list[str]) -> Iterator[LiveCapture]:
    space.run("mkfifo stream")
    reader = space.shell.open(f"exec cat {shlex.quote(space.folder)}/stream")
    try:
        assert reader.stdout
        skip_banner(reader.stdout)
        capture = LiveCapture(reader.stdout)
        space.run(start_recorder("recorder", [f"./{RECORDER}", "-o", "-", *arguments], " >stream"))
        yield capture
    finally:
        reader.terminate()


def watch(space: Workspace, arguments: list[str], interval: float, count: int, totals: Histograms) -> None:
    console = Console()
    with _stream(space, arguments) as capture, Live(console=console, auto_refresh=False) as live:
        for _ in range(count) if count else itertools.count():
            if capture.ended.wait(interval):
                said = last_line(space.run("tail -n 5 out/recorder.txt"))
                raise UserError(f"{space.name}: the recorder ended ({said})")
            durations = capture.take()
            totals.add(durations)
            totals.lost_records = capture.lost_records
            screen = table(space.name, durations, interval, capture.lost_records)
            if console.is_terminal:
                live.update(screen, refresh=True)
            else:
                console.print(screen)
