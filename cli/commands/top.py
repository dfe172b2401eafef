# SPDX-License-Identifier: MIT
"""`timecapsule top`."""

from typing import Annotated

import typer

from timecapsule.cli.commands.options import Modules, Ssh, SshConfig


def command(
    words: Annotated[list[str] | None, typer.Argument(metavar="[FILTER]", help="As in tcpdump.")] = None,
    interval: Annotated[float, typer.Option(min=0.2, max=3600, help="Seconds between screens.")] = 2,
    count: Annotated[int, typer.Option("--count", "-n", min=0, help="Stop after so many screens.")] = 0,
    sample: Annotated[int, typer.Option(min=1, help="Trace one packet in so many.")] = 1,
    points: Annotated[str, typer.Option(help="boundary, default or fine.")] = "default",
    prometheus: Annotated[
        str | None, typer.Option(metavar="ADDR", help="Serve histograms on PORT (loopback) or HOST:PORT.")
    ] = None,
    modules: Modules = None,
    ssh: Ssh = None,
    ssh_config: SshConfig = None,
) -> None:
    """Show live percentiles of each segment on this node. No packet is changed."""
    import sys

    from timecapsule.cli.node import builds, single
    from timecapsule.cli.top import metrics, screen

    arguments = ["--carry", "none", "--no-sched", "--sample", str(sample), "--points", points]
    arguments += [f"({' '.join(words)})"] if words else []
    with single.shell_for(ssh, ssh_config) as shell:
        totals = metrics.Histograms(shell.name)
        if prometheus:
            host, port = metrics.serve(totals, prometheus).server_address[:2]
            print(f"serving /metrics on {host!s} port {port}", file=sys.stderr)
        files = {builds.RECORDER: builds.recorder_program().read_bytes()}
        with single.loaded(shell, files, modules) as space:
            screen.watch(space, arguments, interval, count, totals)
