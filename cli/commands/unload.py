# SPDX-License-Identifier: MIT
"""`timecapsule unload`."""

from timecapsule.cli.options import Ssh, SshConfig


def command(ssh: Ssh = None, ssh_config: SshConfig = None) -> None:
    """Unload the modules. On a host or a guest, that ends a recording cleanly."""
    from timecapsule.cli.modules import UNLOAD_ORDER, unload_command
    from timecapsule.cli.onenode import shell_for

    steps = [f"{unload_command(name)} || exit" for name in UNLOAD_ORDER]
    with shell_for(ssh, ssh_config) as shell:
        shell.connect()
        names = shell.run("\n".join(["ls /sys/module | grep ^timecapsule", *steps])).split()
    print(f"{shell.name}: unloaded {' '.join(names)}" if names else f"{shell.name}: nothing was loaded")
