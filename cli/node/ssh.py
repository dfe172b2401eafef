# SPDX-License-Identifier: MIT
"""A root shell on another machine, through the user's own OpenSSH, and what to say when there is none."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from timecapsule.cli.node.shell import NodeLost, Shell, last_line
from timecapsule.errors import UserError

SSH_FAILED = 255


class KeyRefused(NodeLost):
    """The node's key is unknown, or has changed."""


class LoginRefused(NodeLost):
    """The node answers, and does not take this user, or gives them no root shell."""


class SshShell(Shell):
    """All its scripts share one connection. With `jump`, that runs inside the connection to a guest's host.

    `alias` is the name under which the key is known, since the same private address is found on every host.
    """

    def __init__(
        self,
        name: str,
        destination: str,
        config: Path | None,
        timeout: float,
        jump: "SshShell | None" = None,
        alias: str | None = None,
    ) -> None:
        super().__init__(name)
        self.destination, self.jump = destination, jump
        self._config = ["-F", str(config)] if config else []
        # A socket's path is limited to about 100 bytes, which $TMPDIR may exceed.
        self._sockets = tempfile.TemporaryDirectory(prefix="timecapsule-", dir="/tmp")
        self._options: dict[str, object] = {
            "BatchMode": "yes",
            "ControlMaster": "auto",
            "ControlPath": f"{self._sockets.name}/ssh",
            "ControlPersist": 60,
            "ConnectTimeout": round(timeout),
            "ServerAliveInterval": max(1, round(timeout / 3)),
            "ServerAliveCountMax": 2,
            "ClearAllForwardings": "yes",
            "RemoteCommand": "none",
        }
        if jump:
            ssh, host = (shlex.join(words).replace("%", "%%") for words in (jump._ssh, [jump.destination]))
            self._options["ProxyCommand"] = f"{ssh} -W '[%h]:%p' -- {host}"
        if alias and self._asks_about_keys and "hostkeyalias" not in self._settings:
            self._options["HostKeyAlias"] = alias

    @property
    def _ssh(self) -> list[str]:
        return ["ssh", "-T", *(f"-o{key}={value}" for key, value in self._options.items()), *self._config]

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        """What the user's configuration says about this destination."""
        done = subprocess.run(["ssh", "-G", *self._config, "--", self.destination], capture_output=True)
        return dict(re.findall(r"(?m)^(\S+) (.*)", done.stdout.decode(errors="replace")))

    @property
    def _asks_about_keys(self) -> bool:
        """False where the user takes only keys that are known already."""
        return self._settings.get("stricthostkeychecking") != "true"

    @property
    def user(self) -> str:
        return self._settings.get("user", "")

    def by_hand(self, *command: str) -> str:
        """The command line that makes the same connection, and shows what goes wrong with it."""
        words = ["ssh", *self._config]
        if self.jump:
            user, at, host = self.jump.destination.rpartition("@")
            words += ["-J", f"{user}{at}[{host}]" if host.count(":") > 1 else self.jump.destination]
        if alias := self._options.get("HostKeyAlias"):
            words += ["-o", f"HostKeyAlias={alias}"]
        return shlex.join([*words, self.destination, *command])

    def command(self, words: list[str]) -> list[str]:
        return [*self._ssh, "--", self.destination, "exec " + shlex.join(super().command(words))]

    def connect(self, learn_key: bool = False) -> None:
        """With `learn_key`, a key that ssh would ask about is accepted. One that has changed never is."""
        if not shutil.which("ssh"):
            raise UserError("no ssh on this machine; install openssh-client")
        greeting = 'echo "$(id -u) $SSH_CONNECTION"'
        try:
            answer = self.run(greeting)
        except KeyRefused:
            if not (learn_key and self._asks_about_keys):
                raise
            self._options["StrictHostKeyChecking"] = "accept-new"
            learnt = f"{self.name}: its SSH key was new, and is now a known one\n"
            try:
                answer = self.run(greeting)
            except LoginRefused:  # ssh saves the key before it logs in
                sys.stderr.write(learnt)
                raise
            sys.stderr.write(learnt)
        user, *connection = answer.split()
        if len(connection) == 4:
            self.ssh_address, self.ssh_port = connection[2], int(connection[3])
        if user != "0":
            self._try_sudo()

    def _try_sudo(self) -> None:
        refusal = self.run("sudo -n sh -c : 2>&1 || echo ' (refused)'")
        if refusal.endswith("(refused)\n"):
            cause = last_line(refusal.removesuffix("(refused)\n"))
            mend = "allow sudo with NOPASSWD"
            if "tty" in cause:
                mend = f"add `Defaults:{self.user} !requiretty` to its sudoers"
            raise LoginRefused(
                f"{self.name}: sudo is refused ({cause}), as `{self.by_hand('sudo', '-n', 'true')}` shows; "
                f"log in as root, or {mend}"
            )
        self.sudo = ["sudo", "-n"]

    def close(self) -> None:
        if os.path.exists(f"{self._sockets.name}/ssh"):
            subprocess.run([*self._ssh, "-O", "exit", "--", self.destination], capture_output=True)
        self._sockets.cleanup()

    def no_shell(self, said: str) -> UserError:
        return LoginRefused(
            f"{self.name}: the login does not run commands ({last_line(said)}), as `{self.by_hand('true')}` "
            "shows; use an account with a shell"
        )

    def failure(self, status: int, message: str) -> UserError:
        if status != SSH_FAILED:
            return super().failure(status, message)
        cause, kind = last_line(message), NodeLost
        if "Host key verification failed" in message:
            changed = "HAS CHANGED" in message or "has changed" in message
            cause, kind = f"its SSH key {'has changed' if changed else 'is not known yet'}", KeyRefused
        elif refusal := re.search(r"Permission denied.*|Too many authentication failures", message):
            cause, kind = refusal[0].strip().removesuffix("."), LoginRefused
        elif self.jump and "UNKNOWN port 65535" in message:  # all that ssh says of a proxy that has ended
            cause = f"{self.jump.name} cannot connect to it, or forbids TCP forwarding"
        return kind(
            f"{self.name}: unreachable ({cause}); check that `{self.by_hand()}` logs in without a prompt"
        )
