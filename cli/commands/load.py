# SPDX-License-Identifier: MIT
"""`timecapsule load`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from timecapsule.cli.commands.options import Modules, Ssh, SshConfig
from timecapsule.errors import UserError


class Role(enum.StrEnum):
    host = "host"
    guest = "guest"
    machine = "machine"


def command(
    role: Annotated[Role | None, typer.Option(help="What the node is, if it is taken wrongly.")] = None,
    modules: Modules = None,
    sign_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Sign with this PEM key.")] = None,
    sign_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="The key's certificate.")] = None,
    ssh: Ssh = None,
    ssh_config: SshConfig = None,
) -> None:
    """Build if needed, and load the modules that fit this node."""
    from timecapsule.cli.node.single import loaded, shell_for

    if (sign_key is None) != (sign_cert is None):
        raise UserError("--sign-key and --sign-cert go together; give both")
    with shell_for(ssh, ssh_config) as shell, loaded(shell, {}, modules, role, sign_key, sign_cert) as space:
        names = space.run("rm -f undo/*", "cd /sys/module", "echo timecapsule*").strip()
    print(f"{shell.name}: loaded {names}")
