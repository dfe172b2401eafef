# SPDX-License-Identifier: MIT
"""`timecapsule doctor`."""

import json
from typing import Annotated

import typer

from timecapsule.cli.commands.options import Modules, Ssh, SshConfig


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print the checks as JSON.")] = False,
    self_test: Annotated[
        bool,
        typer.Option(
            "--self-test", help="Also load the modules, and trace a few packets in a private namespace."
        ),
    ] = False,
    modules: Modules = None,
    ssh: Ssh = None,
    ssh_config: SshConfig = None,
) -> None:
    """Say whether this node can be traced, and if not, what to do."""
    from timecapsule.cli.node.health import examine
    from timecapsule.cli.node.single import shell_for
    from timecapsule.cli.node.survey import survey

    with shell_for(ssh, ssh_config) as shell:
        if ssh:
            shell.connect()
        facts = survey(shell)
        folders = (modules / facts.release, modules) if modules else ()
        checks = examine(facts, any((folder / "timecapsule.ko").is_file() for folder in folders))
        if self_test:
            from timecapsule.cli.node import selftest

            checks += selftest.examine(shell, facts, modules)
    traceable = all(check.level != "fail" for check in checks)
    if as_json:
        print(json.dumps({"traceable": traceable, "checks": [check._asdict() for check in checks]}, indent=2))
    else:
        for check in checks:
            print(f"{check.level:5} {check.topic:13} {check.finding}")
            if check.mend:
                print(f"{'':19} mend: {check.mend}")
        print(f"{shell.name} {'can be traced' if traceable else 'cannot be traced as it is'}")
    raise typer.Exit(0 if traceable else 1)
