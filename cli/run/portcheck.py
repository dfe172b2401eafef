# SPDX-License-Identifier: MIT
"""The port check: before a benchmark starts, our probe tries the ports that it will need.

sockperf ends with status 0 when nothing answers it, and only after its whole duration.
"""

import ipaddress
from collections.abc import Mapping

from timecapsule.cli.experiment import topology
from timecapsule.cli.experiment.plan import Plan
from timecapsule.cli.experiment.workloads import bind_address
from timecapsule.cli.node.builds import PROBE
from timecapsule.cli.node.workspace import Workspace, serve
from timecapsule.errors import UserError

SECONDS = 8
LIBVIRT_NAT = ipaddress.ip_network("192.168.122.0/24")
# By the start of what the probe prints.
CAUSES = {
    "Operation not permitted": "{client}'s own firewall stops it; open the port there",
    "Network is unreachable": "{client} has no route to it; give another 'address'",
    "No route to host": "a firewall rejects it, or the address is not on {client}'s network; open the port "
    "on {server}, or give another 'address'",
    "Connection refused": "a firewall rejects it, or another machine has that address; open the port on "
    "{server}, or give another 'address'",
    "Protocol error": "another machine's server answers there; give another 'address'",
    "": "a firewall or security group probably drops it; open the port on {server} and on the way, or give "
    "another 'port' or 'address'",
}


def listen(plan: Plan) -> list[str]:
    """Scripts for the server's node."""
    load = plan.workload
    address = bind_address(plan.nodes[load.server], load.address)
    return [
        script
        for protocol, port in load.doors
        for script in serve(
            f"port-{port}", f"exec ./{PROBE} serve-{protocol} {address} {port}", (protocol, port)
        )
    ]


def stop_listening(plan: Plan) -> list[str]:
    return [f"stop_job port-{port}; rm out/port-{port}.txt" for _, port in plan.workload.doors]


def explain(plan: Plan, protocol: str, port: int, said: str, arrived: bool) -> str:
    load = plan.workload
    client, server = plan.nodes[load.client], plan.nodes[load.server]
    cause = next(cause for start, cause in CAUSES.items() if said.startswith(start))
    cause = cause.format(client=load.client, server=load.server)
    if arrived:
        cause = f"{load.server} gets the packets, and its answers are lost; check its route and firewall"
    elif doubt := topology.nat_doubt(client, server, load.address):
        cause = doubt
    elif not server.host and ipaddress.ip_address(load.address) in LIBVIRT_NAT:
        cause = f"that is libvirt's NAT network, which each host has to itself. Or else {cause}"
    return f"{load.client}: no answer from {load.address} {protocol.upper()} port {port} ({said}): {cause}"


def check(plan: Plan, spaces: Mapping[str, Workspace]) -> None:
    load = plan.workload
    for protocol, port in load.doors:
        said = spaces[load.client].run(f"./{PROBE} reach-{protocol} {load.address} {port} {SECONDS}").strip()
        if said == "answered":
            continue
        arrived = "asked" in spaces[load.server].run(f"cat out/port-{port}.txt")
        if not (arrived and load.spec.mode in ("throughput", "UDP_STREAM")):  # these need no answer
            raise UserError(explain(plan, protocol, port, said, arrived))
