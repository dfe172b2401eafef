# SPDX-License-Identifier: MIT
"""Brings the hosts up, from a snapshot or from nothing, until every node says that it is ready."""

import json
import platform
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO

from timecapsule.lab.config import NODES, LabConfig, LabError
from timecapsule.lab.console import check_consoles, hang, read_console
from timecapsule.lab.emulator import find_emulator
from timecapsule.lab.initramfs import find_initramfs, find_keys
from timecapsule.lab.progress import say
from timecapsule.lab.qemu import Host
from timecapsule.lab.root import find_root, require
from timecapsule.lab.state import State
from timecapsule.lab.supply import find_kernels

BOOT_SECONDS = 600
QUICK_CIPHERS = """\
  # The default key exchange and cipher are slow under emulation.
  KexAlgorithms curve25519-sha256
  Ciphers aes128-gcm@openssh.com"""


class SnapshotRefused(LabError):
    """QEMU did not take a snapshot back. It has been deleted, so the next attempt boots that host."""


def prepare(config: LabConfig, state: State) -> list[Host]:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise LabError("the lab runs only on x86-64 Linux; use such a machine, or a VM")
    require("ssh", "ssh-keygen", "setpriv")
    kernels = find_kernels(config)
    emulator, root = find_emulator(config), find_root(config.suite)
    return [
        Host(
            node, config, emulator, root, kernels[node.side], find_initramfs(root, kernels[node.side]), state
        )
        for node in config.host_nodes
    ]


def launch(hosts: list[Host], state: State, lock: IO[bytes]) -> subprocess.Popen[bytes]:
    """Start the supervisor. The lab lasts as long as its standard input stays open."""
    ports = _free_ports()
    _write_ssh_config(state, ports)
    _write_user_ssh_config(state, ports)
    plan = {
        "commands": {host.node.name: host.command(ports) for host in hosts},
        "links": hosts[0].config.links,
    }
    with state.console("supervisor").open("wb") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "timecapsule.lab.supervisor", str(lock.fileno())],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    assert supervisor.stdin
    supervisor.stdin.write(json.dumps(plan).encode() + b"\n")
    return supervisor


def await_hosts(hosts: list[Host], state: State) -> None:
    for host in hosts:
        name = host.node.name
        say(f"{name}: {'restoring its snapshot' if host.has_snapshot else 'booting, for the first time'}")
        wait_until(state, name, "QEMU did not start", state.monitor(name).exists)
    fresh = [host for host in hosts if not host.has_snapshot]
    for slot, words in ((0, "is up"), (0, "has started its guest"), (1, "is up")):
        for host in fresh:
            await_console(state, host.residents[slot].name, words)
    for host in hosts:
        if host in fresh:
            host.save_snapshot()
            host.resume()
            continue
        try:
            host.resume()
        except LabError as error:
            host.forget_snapshot()
            said = read_console(state, host.node.name).strip().partition("\n")[0]
            raise SnapshotRefused(f"{host.node.name} could not be restored ({said or error})") from error


def await_console(state: State, node: str, words: str, after: int = 0) -> None:
    line = f"{node} {words}"
    wait_until(state, node, "it did not boot", lambda: f"lab: {line}" in read_console(state, node)[after:])
    say(line)


def wait_until(state: State, node: str, otherwise: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + BOOT_SECONDS
    while not condition():
        check_consoles(state)
        if not state.is_up():
            raise LabError(f"the lab went down while {node} was starting; see {state.console('supervisor')}")
        if time.monotonic() > deadline:
            raise hang(state, node, f"{otherwise} in {BOOT_SECONDS} s")
        time.sleep(0.1)


def _free_ports() -> dict[str, int]:
    with ExitStack() as held:
        return {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in NODES
        }


def _write_user_ssh_config(state: State, ports: dict[str, int]) -> None:
    """As a newcomer to the Debian 13 lab has it: a login on the hosts, and no key known."""
    hosts = "".join(
        f"Host {name}\n  HostName 127.0.0.1\n  Port {port}\n  User admin\n"
        for name, port in ports.items()
        if NODES[name].slot == 0
    )
    state.user_ssh_config.write_text(
        f"""{hosts}Host *
  IdentityFile "{find_keys() / "user"}"
  IdentitiesOnly yes
  HostKeyAlgorithms ecdsa-sha2-nistp256
  UserKnownHostsFile "{state.folder}/user_known_hosts"
{QUICK_CIPHERS}
"""
    )


def _write_ssh_config(state: State, ports: dict[str, int]) -> None:
    keys = find_keys()
    known_hosts = state.folder / "known_hosts"
    known_hosts.write_text(f"lab {(keys / 'server.pub').read_text()}")
    entries = "".join(f"Host {name}\n  HostName 127.0.0.1\n  Port {port}\n" for name, port in ports.items())
    state.ssh_config.write_text(
        f"""{entries}Host *
  User root
  IdentityFile "{keys / "client"}"
  IdentitiesOnly yes
  HostKeyAlias lab
  UserKnownHostsFile "{known_hosts}"
  BatchMode yes
  LogLevel ERROR
  ConnectTimeout 60
{QUICK_CIPHERS}
  ControlMaster auto
  ControlPath "{state.folder}/%n.%r.ssh"
  ControlPersist yes
"""
    )
