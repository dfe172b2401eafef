# SPDX-License-Identifier: MIT
"""`timecapsule init`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from timecapsule.analysis.output import replacing, spare_captures
from timecapsule.cli.commands.options import SshConfig
from timecapsule.errors import UserError


def command(
    destinations: Annotated[
        list[str], typer.Argument(metavar="HOST...", help="SSH destinations of hosts, and of guests too.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write; - for standard output.")
    ] = Path("experiment.toml"),
    force: Annotated[bool, typer.Option("--force", help="Overwrite FILE.")] = False,
    ssh_config: SshConfig = None,
) -> None:
    """Find the guests on some hosts, and write a first experiment file."""
    from timecapsule.cli.experiment.connect import reach
    from timecapsule.cli.experiment.file import parse_experiment
    from timecapsule.cli.experiment.template import first_file, node_name
    from timecapsule.cli.experiment.topology import link_nodes

    to_file = str(output) != "-"
    spare_captures(output)
    if to_file and output.exists() and not force:
        raise UserError(f"{output}: exists; give -o a new name, or --force to overwrite it")
    nodes: dict[str, str] = {}
    for destination in dict.fromkeys(destinations):
        nodes[node_name(destination, nodes)] = destination
    config = ssh_config.absolute() if ssh_config else None
    experiment = parse_experiment({"nodes": nodes, "ssh_config": config}, "init")
    with reach(experiment) as (_, facts):
        text = first_file(link_nodes(experiment.nodes, facts), config)
    print(text, end="")
    if to_file:
        with replacing(output) as temporary:
            temporary.write_text(text, encoding="utf-8")
        print(f"wrote {output}; next: timecapsule run {output} --dry-run", file=sys.stderr)
