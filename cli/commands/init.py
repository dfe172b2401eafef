# SPDX-License-Identifier: MIT
"""`timecapsule init`."""

import sys
import tomllib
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
    user: Annotated[str | None, typer.Option(metavar="NAME", help="The login on the guests.")] = None,
    ssh_config: SshConfig = None,
) -> None:
    """Find the guests on some hosts, log in to them, and write a first experiment file."""
    from timecapsule.cli.experiment import firstfile
    from timecapsule.cli.experiment.connect import reach
    from timecapsule.cli.experiment.file import parse_experiment
    from timecapsule.cli.experiment.plan import make_plan
    from timecapsule.cli.experiment.topology import link_nodes

    def say(text: str) -> None:
        sys.stderr.write(f"{text}\n")

    to_file = str(output) != "-"
    spare_captures(output)
    if to_file and output.exists() and not force:
        raise UserError(f"{output}: exists; give -o a new name, or --force to overwrite it")
    nodes: dict[str, str] = {}
    for destination in dict.fromkeys(destinations):
        nodes[firstfile.node_name(destination, nodes)] = destination
    config = ssh_config.absolute() if ssh_config else None
    experiment = parse_experiment({"nodes": nodes, "ssh_config": config}, "init")
    if user is not None:
        parse_experiment({"nodes": {"guest": {"ssh": "guest", "user": user}}}, "--user")
    with reach(experiment, learn_keys=True) as cluster:
        named = link_nodes(experiment.nodes, cluster.facts)
        guests = firstfile.unnamed_guests(named)
        firstfile.try_guests(cluster, guests, user, say)
    text = firstfile.first_file(named, guests, config)
    print(text, end="")
    if to_file:
        with replacing(output) as temporary:
            temporary.write_text(text, encoding="utf-8")
    for line in firstfile.passed_over(named):
        say(line)
    written = parse_experiment(tomllib.loads(text))
    try:
        for note in make_plan(written, {name: cluster.facts[name] for name in written.nodes}).notes:
            say(note)
    except UserError as error:
        say(f"it will not run yet: {error}")
    if to_file:
        say(f"wrote {output}; next: timecapsule run {output}")
