# SPDX-License-Identifier: MIT
"""The command lines of each kind of workload."""

import ipaddress
import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from timecapsule.cli.experiment.file import Workload
from timecapsule.cli.experiment.topology import Node, address_of, choose_ends
from timecapsule.errors import UserError

FIRST_PORT = 11111
FULL_LOG = "full-log.csv"
# Unpaced, sockperf sets memory aside for 600,000 messages a second of its whole duration.
PING_PONG_RATE = 1000
ECHO_FILTER = "(icmp and (icmp[0] == 0 or icmp[0] == 8)) or (icmp6 and (ip6[40] == 128 or ip6[40] == 129))"
NETPERF_FIELDS = (
    "PROTOCOL,DIRECTION,ELAPSED_TIME,THROUGHPUT,THROUGHPUT_UNITS,TRANSACTION_RATE,"
    "MIN_LATENCY,MEAN_LATENCY,P50_LATENCY,P90_LATENCY,P99_LATENCY,MAX_LATENCY"
)


@dataclass
class Load:
    """A workload or background load with every default filled in."""

    spec: Workload
    job: str
    client: str
    server: str
    address: str
    port: int
    seconds: float
    command: list[str] = field(default_factory=list)
    server_command: list[str] = field(default_factory=list)
    listens: tuple[str, int] | None = None
    filter: str = ""
    exports: str = ""
    full_log: bool = False
    doors: list[tuple[str, int]] = field(
        default_factory=list
    )  # the protocols and ports that a benchmark needs

    @property
    def server_job(self) -> str:
        return "server" if self.job == "client" else f"{self.job}-server"

    @property
    def one_way(self) -> bool:
        """Whether it may send too little in one direction for the clocks to be calibrated."""
        steady = self.spec.mode in ("ping-pong", "TCP_RR", "UDP_RR") or self.spec.tool == "ping"
        return not (steady or self.spec.reply_every == 1)

    @property
    def stop_signal(self) -> str:
        """The benchmarks print their results when interrupted."""
        return "INT" if self.spec.tool in ("sockperf", "netperf", "ping") else "TERM"

    def script(self, words: list[str]) -> str:
        variables = [f"TIMECAPSULE_SERVER={self.address}", f"TIMECAPSULE_PORT={self.port}"]
        return f"{self.exports}export {shlex.join(variables)}\nexec {shlex.join(words)}"

    def describe(self) -> dict[str, Any]:
        return {
            **{key: getattr(self.spec, key) for key in ("tool", "mode", "protocol")},
            **{key: getattr(self, key) for key in ("client", "server", "address", "port")},
            "command": shlex.join(self.command),
            "output": f"workload/{self.job}.txt",
            "full_log": f"workload/{FULL_LOG}" if self.full_log else None,
        }


def _option(flag: str, value: object) -> list[str]:
    return [] if value is None else [flag, str(value)]


def _sockperf(load: Load, bind: str) -> None:
    spec = load.spec
    common = ["-p", str(load.port), *(["--tcp"] if spec.protocol == "tcp" else [])]
    rate = spec.rate or (PING_PONG_RATE if spec.mode == "ping-pong" else None)
    load.server_command = ["sockperf", "server", "-i", bind, *common]
    load.command = ["sockperf", str(spec.mode), "-i", load.address, *common]
    load.command += ["-t", str(math.ceil(load.seconds)), "-m", str(spec.size or 64), *_option("--mps", rate)]
    if not any(word.startswith("--reply-every") for word in spec.args):
        load.command += _option("--reply-every", spec.reply_every)
    load.full_log = load.job == "client" and spec.mode != "throughput"
    if load.full_log:
        load.command += ["--full-rtt", "--full-log", f"out/{FULL_LOG}"]
    load.command += spec.args
    load.listens = (str(spec.protocol), load.port)
    load.doors = [load.listens]


def refuse_ipv6(node: str, version: str, address: str) -> None:
    """`version` is what `sockperf --version` prints there."""
    found = re.search(r"version #?(\d+)\.(\d+)", version)
    if found and (int(found[1]), int(found[2])) < (3, 8):
        raise UserError(
            f"{node}: sockperf {found[1]}.{found[2]} has no IPv6, and {address} is the server's address; "
            "use sockperf 3.8 or later, tool = \"netperf\", or an IPv4 'address'"
        )


def _netperf(load: Load, bind: str) -> None:
    spec, control = load.spec, load.port + 1
    family = f"-{ipaddress.ip_address(load.address).version}"
    split = spec.args.index("--") if "--" in spec.args else len(spec.args)
    if str(spec.mode).endswith("_RR"):
        size = ["-r", f"{spec.size or 64},{spec.size or 64}"]
    else:
        size = _option("-m", spec.size or (1024 if spec.protocol == "udp" else None))
    # Without -N, netserver 2.7.0 leaves a log file behind.
    load.server_command = ["netserver", "-D", "-N", family, "-L", bind, "-p", str(control)]
    load.command = ["netperf", family, "-H", load.address, "-p", str(control), "-t", str(spec.mode)]
    load.command += ["-l", str(math.ceil(load.seconds)), "-j", *spec.args[:split]]
    # -R lets UDP cross a router, which netperf forbids by default.
    load.command += ["--", "-P", f",{load.port}", "-R", "1", *size, "-k", NETPERF_FIELDS]
    load.command += spec.args[split + 1 :]
    load.listens = ("tcp", control)
    load.doors = [load.listens, (str(spec.protocol), load.port)]


def _ping(load: Load) -> None:
    spec = load.spec
    load.command = ["ping", "-n", "-i", f"{1 / (spec.rate or 100):.6f}", "-w", str(math.ceil(load.seconds))]
    load.command += [*_option("-s", spec.size), *spec.args, load.address]
    load.filter = f"host {load.address} and ({ECHO_FILTER})"


def _command(load: Load, ssh_ports: set[int]) -> None:
    spec = load.spec
    load.command = [*spec.command, *spec.args] if spec.command else ["sleep", f"{load.seconds:.3f}"]
    load.server_command = spec.server_command or []
    if spec.port is None:
        load.filter = " and not tcp port ".join([f"host {load.address}", *map(str, sorted(ssh_ports))])
    elif load.server_command:
        load.listens = (spec.protocol or "any", load.port)


def plan_load(spec: Workload, number: int, seconds: float, nodes: Mapping[str, Node]) -> Load:
    """`number` is 0 for the workload, and counts the background loads from 1."""
    guests = [name for name, node in nodes.items() if node.role == "guest"]
    client, server = choose_ends(guests, list(nodes), spec)
    address = spec.address or address_of(nodes[server], nodes[client])
    port = spec.port or FIRST_PORT + 2 * number
    load = Load(spec, f"background-{number}" if number else "client", client, server, address, port, seconds)
    load.filter = f"{spec.protocol or ''} port {port}".strip()
    if spec.tool == "sockperf":
        _sockperf(load, bind_address(nodes[server], address))
    elif spec.tool == "netperf":
        _netperf(load, bind_address(nodes[server], address))
    elif spec.tool == "ping":
        _ping(load)
    else:
        _command(load, {22, *(node.facts.ssh_port or 22 for node in nodes.values())})
    return load


def bind_address(server: Node, address: str) -> str:
    """The address itself, unless it is translated on the way to the server."""
    wanted = ipaddress.ip_address(address)
    if wanted.is_loopback or any(own.ip == wanted for own in server.facts.addresses):
        return address
    return "0.0.0.0" if wanted.version == 4 else "::"
