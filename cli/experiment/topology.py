# SPDX-License-Identifier: MIT
"""From each node's facts to the path: who hosts whom, and which devices the workload crosses."""

import difflib
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field

from timecapsule.cli.experiment.file import NodeSpec, Workload
from timecapsule.cli.node.domains import Domain
from timecapsule.cli.node.survey import Facts, Role, role_of
from timecapsule.errors import UserError


@dataclass
class Node:
    name: str
    spec: NodeSpec
    facts: Facts
    host: "Node | None" = None
    domain: Domain | None = None
    hosts_guests: bool = False
    taps: list[str] = field(default_factory=list)  # toward traced guests
    uplinks: list[str] = field(default_factory=list)  # toward the workload's other end

    @property
    def role(self) -> Role:
        return role_of(self.facts, self.hosts_guests, self.host is not None)

    @property
    def hypervisor(self) -> str | None:
        if self.role == "host":
            return self.facts.hypervisor or "kvm"
        return self.host.hypervisor if self.host else None

    @property
    def edge(self) -> "Node":
        """The traced node nearest to the wire on this side: a guest's host, if we trace that."""
        return self.host if self.host and self.host.spec.trace else self


def named_domain(name: str, spec: NodeSpec, host: Facts) -> Domain:
    domains = {domain.name: domain for domain in host.domains}
    if spec.domain in domains:
        return domains[spec.domain]
    nearest = difflib.get_close_matches(spec.domain or "", domains, n=1, cutoff=0)
    mend = f"did you mean {nearest[0]!r}?" if nearest else "start it"
    raise UserError(f"{name}: {spec.host} runs no domain {spec.domain!r}; {mend}")


def domains_of(guest: Facts, hosts: Mapping[str, Facts]) -> list[tuple[str, Domain]]:
    """The domains, with their hosts, that have one of this node's MAC addresses on a tap or vif."""
    macs = {link.mac for link in guest.links.values() if link.is_nic}
    return [
        (name, domain)
        for name, host in hosts.items()
        for domain in host.domains
        if host is not guest and any(nic.mac in macs and nic.device for nic in domain.nics)
    ]


def link_nodes(specs: Mapping[str, NodeSpec], facts: Mapping[str, Facts]) -> dict[str, Node]:
    """Tie guests to their hosts, by what the file says or else by MAC address."""
    nodes = {name: Node(name, spec, facts[name]) for name, spec in specs.items()}
    kernels: dict[str, str] = {}
    for name, node in nodes.items():
        first = kernels.setdefault(node.facts.text("boot") or name, name)
        if first != name:
            raise UserError(f"{first} and {name} are the same kernel; name each machine once in [nodes]")
        spec = node.spec
        if spec.host and spec.domain:
            found = [(spec.host, named_domain(name, spec, facts[spec.host]))]
        else:
            found = domains_of(node.facts, {spec.host: facts[spec.host]} if spec.host else facts)
        if len(found) > 1:
            choices = " and ".join(f"{domain.name} on {host}" for host, domain in found)
            raise UserError(f"{name}: {choices} have its MAC address; give its 'host' and 'domain'")
        host, node.domain = found[0] if found else (spec.host or "", None)
        if host:
            node.host = nodes[host]
            node.host.hosts_guests = True
        if node.host and node.domain and spec.trace:
            links = node.host.facts.links
            node.host.taps += [nic.device for nic in node.domain.nics if nic.device and nic.device in links]
    return nodes


def choose_ends(guests: list[str], nodes: list[str], load: Workload) -> tuple[str, str]:
    """The client and server: the first and last guest, or else node, where the file names none."""
    order = guests + [name for name in nodes if name not in guests]
    client = load.client or next((name for name in order if name != load.server), order[0])
    others = [name for name in guests if name != client] or [name for name in order if name != client]
    return client, load.server or (others[-1] if others else client)


def address_of(node: Node, peer: Node) -> str:
    """The node's address for traffic from the peer: on a shared subnet, and not for management, if it can."""
    if node.spec.address:
        return node.spec.address
    if node is peer:
        return "127.0.0.1"
    theirs = peer.facts.addresses
    candidates = [mine for mine in node.facts.addresses if all(mine.ip != other.ip for other in theirs)]
    if not candidates:
        raise UserError(f"{node.name}: it has no address that {peer.name} could reach; give its 'address'")
    best = max(
        candidates,
        key=lambda mine: (
            mine.version == 4,
            any(mine.ip in other.network for other in theirs),
            str(mine.ip) != node.facts.ssh_address,
        ),
    )
    return str(best.ip)


def nics_under(facts: Facts, device: str | None) -> list[str]:
    """The NICs that a tap, bridge, bond, VLAN or tunnel leads to."""
    found, seen, pending = [], set(), [device]
    while pending:
        link = facts.links.get(pending.pop() or "")
        if link is None or link.name in seen:
            continue
        seen.add(link.name)
        if link.is_nic:
            found.append(link.name)
            continue
        pending += [link.lower, link.master]
        pending += [other.name for other in facts.links.values() if other.master == link.name]
    return sorted(found)


def _uplinks(node: Node, toward: str) -> list[str]:
    device = node.facts.device_toward(toward)
    if node.edge is node:
        return nics_under(node.facts, device)
    host = node.edge.facts
    macs = {node.facts.links[name].mac for name in nics_under(node.facts, device)}
    taps = [nic.device for nic in (node.domain.nics if node.domain else []) if nic.mac in macs]
    bridged = sorted({name for tap in taps for name in nics_under(host, tap)})
    return bridged or nics_under(host, host.device_toward(toward))


def find_path(client: Node, server: Node, address: str) -> None:
    """Fill in the uplinks on both sides, if there is a wire between them."""
    if client.edge is server.edge or ipaddress.ip_address(address).is_loopback:
        return
    client.edge.uplinks = _uplinks(client, address)
    try:
        server.edge.uplinks = _uplinks(server, address_of(client, server))
    except UserError:  # behind NAT, the client may have no address of its own
        server.edge.uplinks = _uplinks(server, "0.0.0.0")


def lifted_addresses(client: Node, server: Node, address: str) -> list[str]:
    """Both ends' addresses, if every kernel between them is traced, and so lifts capsules before GRO."""
    hosts = [end.host for end in (client, server) if end.role == "guest"]
    target = ipaddress.ip_address(address)
    if (
        not all(node and node.spec.trace for node in (client, server, *hosts))
        or all(own.ip != target for own in server.facts.addresses)
        or not client.facts.is_on_link(address)
    ):
        return []
    sources = [str(own.ip) for own in client.facts.addresses if target in own.network and own.ip != target]
    return [address, *(source for source in sources[:1] if server.facts.is_on_link(source))]


def path_notes(nodes: Mapping[str, Node]) -> list[str]:
    notes = []
    for node in nodes.values():
        if node.host and not node.domain:
            notes.append(f"{node.name}: no guest on {node.host.name} has its MAC address, so it goes by key")
        for nic in node.domain.nics if node.domain else []:
            if nic.blind and nic.kind != "user":
                notes.append(f"{node.name}: {nic.mac} uses {nic.blind}, which bypasses its host's points")
    return notes
