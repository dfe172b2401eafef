# SPDX-License-Identifier: MIT
"""`timecapsule run`."""

from pathlib import Path
from typing import Annotated

import typer

from timecapsule.cli.commands.options import Modules, SshConfig


def command(
    file: Annotated[Path, typer.Argument(metavar="EXPERIMENT.toml", help="The experiment.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="RUN", help="The run's folder; else named by file and time."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and stop.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace a run that is in RUN already.")] = False,
    overhead: Annotated[
        bool, typer.Option("--overhead", help="First measure what tracing adds to the round trip.")
    ] = False,
    pairs: Annotated[int, typer.Option(min=2, help="Pairs of periods for --overhead.")] = 6,
    points: Annotated[str | None, typer.Option(help="boundary, default or fine.")] = None,
    probes: Annotated[
        list[str] | None,
        typer.Option("--probe", metavar="FUNCTION[:ARG]", help="Add a point at a kernel function."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Change a key of the file, as in workload.size=1400."
        ),
    ] = None,
    ssh_config: SshConfig = None,
    modules: Modules = None,
) -> None:
    """Trace a workload across the nodes of an experiment file, and report on it."""
    import time

    from timecapsule.cli.experiment.file import load_experiment
    from timecapsule.cli.run.runner import RunOptions, describe_run, run_experiment

    experiment = load_experiment(file, [*(settings or []), *([f"points={points}"] if points else [])])
    experiment.probes = list(dict.fromkeys([*experiment.probes, *(probes or [])]))
    options = RunOptions(ssh_config=ssh_config, modules=modules, force=force, source=file)
    options.overhead_pairs = pairs if overhead else 0
    if dry_run:
        print(describe_run(options.apply(experiment)))
    else:
        run_experiment(experiment, output or Path(f"{file.stem}-{time.strftime('%Y%m%d-%H%M%S')}"), options)
