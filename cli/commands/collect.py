# SPDX-License-Identifier: MIT
"""`timecapsule collect`."""

from pathlib import Path
from typing import Annotated

import typer

from timecapsule.cli.commands.options import SshConfig
from timecapsule.errors import UserError


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run that did not finish.")],
    ssh_config: SshConfig = None,
) -> None:
    """Fetch what the nodes have kept of a run that was killed, put them back, and report."""
    from timecapsule.cli.run.recovery import recover
    from timecapsule.cli.run.runner import analyse

    journal = recover(run, ssh_config)
    if any(run.glob("captures/*.tcap")):
        analyse(run, journal)
    elif not journal.errors:
        journal.error(f"{run}: no node has kept a capture; run the experiment again")
    if journal.errors:
        raise UserError(" | ".join(journal.errors))
