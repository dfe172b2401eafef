# SPDX-License-Identifier: MIT
"""`timecapsule doctor`."""

import json
from typing import Annotated

import typer

from timecapsule.cli.options import Ssh, SshConfig


def command(
    as_json: Annotated[bool, typer.Option("--json", help="Print the checks as JSON.")] = False,
    ssh: Ssh = None,
    ssh_config: SshConfig = None,
) -> None:
    """Say whether this node can be traced, and if not, what to do."""
    from timecapsule.cli.health import examine
    from timecapsule.cli.onenode import shell_for
    from timecapsule.cli.survey import survey

    with shell_for(ssh, ssh_config) as shell:
        if ssh:
            shell.connect()
        checks = examine(survey(shell, "survey_health"))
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
