# SPDX-License-Identifier: MIT
"""`timecapsule unload`."""

from timecapsule.cli.commands.options import Ssh, SshConfig


def command(ssh: Ssh = None, ssh_config: SshConfig = None) -> None:
    """Unload the modules. On a host or a guest, that ends a recording cleanly."""
    from timecapsule.cli.node.modules import UNLOAD_ORDER, unload_command
    from timecapsule.cli.node.single import shell_for

    steps = [f"{unload_command(name)} || exit" for name in UNLOAD_ORDER]
    with shell_for(ssh, ssh_config) as shell:
        shell.connect()
        names = shell.run("\n".join(["ls /sys/module | grep ^timecapsule", *steps])).split()
    print(f"{shell.name}: unloaded {' '.join(names)}" if names else f"{shell.name}: nothing was loaded")
