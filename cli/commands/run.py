# SPDX-License-Identifier: MIT
"""`timecapsule run`."""

from pathlib import Path
from typing import Annotated

import typer

from timecapsule.cli.commands.options import Modules, SshConfig
from timecapsule.errors import UserError


def command(
    file: Annotated[Path, typer.Argument(metavar="EXPERIMENT.toml", help="The experiment.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="RUN", help="Its folder; else named by file and time."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and stop.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the run or study that is in RUN.")] = False,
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
    """Trace a workload across the nodes of an experiment file, or make its study, and report on it."""
    import time

    from timecapsule.cli.experiment.design import Design, load_design
    from timecapsule.cli.run.runner import RunOptions, describe_run, run_experiment
    from timecapsule.cli.run.study import describe_study, run_study

    found = load_design(file, [*(settings or []), *([f"points={points}"] if points else [])])
    for experiment in [cell.experiment for cell in found.cells] if isinstance(found, Design) else [found]:
        experiment.probes = list(dict.fromkeys([*experiment.probes, *(probes or [])]))
    options = RunOptions(ssh_config=ssh_config, modules=modules, force=force, source=file)
    options.overhead_pairs = pairs if overhead else 0
    out = output or Path(f"{file.stem}-{time.strftime('%Y%m%d-%H%M%S')}")
    if isinstance(found, Design):
        if overhead:
            raise UserError(f"{file}: has a [study], and --overhead is for one run; leave one of them out")
        if dry_run:
            print(found.describe(), flush=True)
            print(describe_study(found, options))
        else:
            run_study(found, out, options)
    elif dry_run:
        print(describe_run(options.apply(found)))
    else:
        run_experiment(found, out, options)
