# SPDX-License-Identifier: MIT
"""Options that several subcommands share."""

from pathlib import Path
from typing import Annotated

import typer

Ssh = Annotated[
    str | None, typer.Option("--ssh", metavar="DESTINATION", help="Work on that node instead of this one.")
]
SshConfig = Annotated[
    Path | None, typer.Option("--ssh-config", "-F", metavar="FILE", help="OpenSSH's configuration file.")
]
Modules = Annotated[
    Path | None, typer.Option("--modules", metavar="DIR", help="Modules built elsewhere: DIR/RELEASE/*.ko.")
]
