# SPDX-License-Identifier: MIT
"""What the commands for a single node share: its shell, and a workspace with its modules loaded."""

import contextlib
import queue
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from timecapsule.cli.node import modules
from timecapsule.cli.node.shell import Shell
from timecapsule.cli.node.ssh import SshShell
from timecapsule.cli.node.survey import WORK_DIRS, role_of, survey
from timecapsule.cli.node.workspace import Workspace
from timecapsule.errors import UserError

TIMEOUT_SECONDS = 60


def shell_for(destination: str | None, config: Path | None) -> contextlib.closing[Shell]:
    if destination is None:
        return contextlib.closing(Shell(socket.gethostname()))
    return contextlib.closing(SshShell(destination, destination, config, TIMEOUT_SECONDS))


@contextlib.contextmanager
def loaded(
    shell: Shell,
    files: Mapping[str, bytes],
    given: Path | None = None,
    role: str | None = None,
    key: Path | None = None,
    certificate: Path | None = None,
) -> Iterator[Workspace]:
    """Build if needed, and load what the node lacks. Leaving undoes whatever is in the workspace's undo/."""
    shell.connect()
    facts = survey(shell)
    if not facts.work_dir:
        raise UserError(
            f"{shell.name}: none of {', '.join(WORK_DIRS)} allows a program to be run; remount one"
        )
    wanted = modules.modules_for(role or role_of(facts), facts.hypervisor or "kvm")
    supply = modules.find_supply(shell.name, wanted, {shell.name: facts}, given)
    if supply.origin == "build":
        builder, folder = (
            (shell, facts.work_dir) if supply.builder else (Shell("this machine"), tempfile.gettempdir())
        )
        supply.folder = modules.build(builder, facts, folder, lambda text: print(text, file=sys.stderr))
    space = Workspace(shell, facts.work_dir, queue.Queue())
    try:
        space.create({**files, **modules.module_files(supply, key, certificate)})
        modules.load(space, supply)
        yield space
    finally:
        with contextlib.closing(space):
            left = space.put_back(keep_captures=True)
    if left:
        raise UserError(f"{shell.name}: {left[0]}")
