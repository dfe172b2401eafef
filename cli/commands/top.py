# SPDX-License-Identifier: MIT
"""`timecapsule top`."""

from pathlib import Path
from typing import Annotated

import typer

from timecapsule.cli.commands.options import Modules, Ssh, SshConfig
from timecapsule.errors import UserError


def command(
    words: Annotated[list[str] | None, typer.Argument(metavar="[FILTER]", help="As in tcpdump.")] = None,
    interval: Annotated[float, typer.Option(min=0.2, max=3600, help="Seconds between screens.")] = 2,
    count: Annotated[int, typer.Option("--count", "-n", min=0, help="Stop after so many screens.")] = 0,
    sample: Annotated[int, typer.Option(min=1, help="Trace one packet in so many.")] = 1,
    points: Annotated[str, typer.Option(help="boundary, default or fine.")] = "default",
    prometheus: Annotated[
        str | None, typer.Option(metavar="ADDR", help="Serve histograms on PORT (loopback) or HOST:PORT.")
    ] = None,
    always_on: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Count in the kernel, for days; packets past this are slow."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="With --always-on: keep the slow packets here."),
    ] = None,
    modules: Modules = None,
    ssh: Ssh = None,
    ssh_config: SshConfig = None,
) -> None:
    """Show live percentiles of each segment on this node. No packet is changed."""
    import contextlib
    import sys

    from timecapsule.analysis.units import parse_duration
    from timecapsule.cli.node import builds, single
    from timecapsule.cli.top import metrics, screen

    if output and always_on is None:
        raise UserError("-o: only --always-on picks packets to keep; add that, or use `timecapsule record`")
    if output and output.exists():
        raise UserError(f"{output}: it exists; give another name")
    arguments = [
        "--carry",
        "none",
        *["--no-sched"] * (not output),
        "--sample",
        str(sample),
        "--points",
        points,
    ]
    if always_on is not None:
        arguments += ["--always-on", f"{parse_duration(always_on, '--always-on')}ns"]
    arguments += [f"({' '.join(words)})"] if words else []
    with single.shell_for(ssh, ssh_config) as shell:
        totals = metrics.Histograms(shell.name)
        if prometheus:
            host, port = metrics.serve(totals, prometheus).server_address[:2]
            print(f"serving /metrics on {host!s} port {port}", file=sys.stderr)
        files = {builds.RECORDER: builds.recorder_program().read_bytes()}
        with single.loaded(shell, files, modules) as space:
            if always_on is None:
                screen.watch(space, arguments, interval, count, totals)
                return
            with output.open("xb") if output else contextlib.nullcontext() as copy:
                screen.watch_always_on(space, arguments, interval, count, totals, copy)
