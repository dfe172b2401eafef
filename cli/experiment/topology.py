# SPDX-License-Identifier: MIT
"""From each node's facts to the path: who hosts whom, and which devices the workload crosses."""

import difflib
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field

from timecapsule.cli.experiment.file import NodeSpec, Workload
from timecapsule.cli.node.domains import Domain
from timecapsule.cli.node.survey import Facts, Interface, Role, role_of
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
        if host is not guest and any(nic.mac in macs and (nic.device or nic.foreign) for nic in domain.nics)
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


def nics_under(facts: Facts, device: str | None) -> list[str]:
    """The NICs that a tap, bridge, bond, VLAN or tunnel leads to."""
    return sorted(link.name for link in facts.joined_to(device) if link.is_nic)


def _taps_of(guest: Node, device: str | None) -> list[str]:
    """Its host's ends of the NICs under one of a guest's devices."""
    macs = {guest.facts.links[name].mac for name in nics_under(guest.facts, device)}
    return [
        nic.device for nic in (guest.domain.nics if guest.domain else []) if nic.mac in macs and nic.device
    ]


def behind_nat(node: Node, address: Interface, peer: Node) -> bool:
    """Whether its network stays inside a host, and the peer's side has one with the same addresses."""
    if not node.host or node.host in (peer, peer.host):
        return False
    device = next(link.name for link in node.facts.links.values() if address in link.addresses)
    around = [link for tap in _taps_of(node, device) for link in node.host.facts.joined_to(tap)]
    theirs = [*peer.facts.addresses, *(peer.host.facts.addresses if peer.host else [])]
    return (
        not any(link.is_nic or link.is_tunnel for link in around)
        and any(address.ip in own.network for link in around for own in link.addresses)
        and any(address.ip in own.network for own in theirs)
    )


def _outward(facts: Facts) -> list[Interface]:
    """Its addresses, but for those of bridges that lead nowhere, such as docker0."""
    return [
        own
        for link in facts.links.values()
        if link.addresses and nics_under(facts, link.name)
        for own in link.addresses
    ]


def address_of(node: Node, peer: Node) -> str:
    """The node's address for traffic from the peer.

    The best is on a subnet that both are on, and not the one for management. Without such a subnet, it is
    the one from which the node would answer.
    """
    if node.spec.address:
        return node.spec.address
    if node is peer:
        return "127.0.0.1"
    theirs, outward = peer.facts.addresses, _outward(node.facts)
    answering = {node.facts.device_toward(str(other.ip)) for other in _outward(peer.facts)}

    def merit(device: str, mine: Interface) -> tuple[bool, ...]:
        shared = any(mine.ip in other.network for other in theirs)
        return (
            not behind_nat(node, mine, peer),
            mine.version == 4 and (shared or mine in outward),
            shared,
            mine in outward,
            str(mine.ip) != node.facts.ssh_address if shared else device in answering,
        )

    candidates = [
        (link.name, mine)
        for link in node.facts.links.values()
        for mine in link.addresses
        if all(mine.ip != other.ip for other in theirs)
    ]
    if not candidates:
        raise UserError(f"{node.name}: it has no address that {peer.name} could reach; give its 'address'")
    return str(max(candidates, key=lambda candidate: merit(*candidate))[1].ip)


def _uplinks(node: Node, toward: str, other: Node) -> list[str]:
    device, edge = node.facts.device_toward(toward), node.edge.facts
    starts = [device] if node.edge is node else [*_taps_of(node, device)]
    around = [link for start in starts for link in edge.joined_to(start)]
    found = {link.name for link in around if link.is_nic}
    # A tunnel that names no device below it, as OVN's, leaves by the routes to the other host.
    if any(link.is_tunnel and not link.lower for link in around):
        for address in (*(str(own.ip) for own in _outward(other.edge.facts)), "0.0.0.0"):
            found.update(nics_under(edge, edge.device_toward(address)))
    return sorted(found) or nics_under(edge, edge.device_toward(toward))


def _way_back(client: Node, server: Node) -> str:
    try:
        return address_of(client, server)
    except UserError:  # behind NAT, the client may have no address of its own
        return "0.0.0.0"


def find_path(client: Node, server: Node, address: str) -> None:
    """Fill in the uplinks on both sides, if there is a wire between them."""
    if client.edge is server.edge or ipaddress.ip_address(address).is_loopback:
        return
    client.edge.uplinks = _uplinks(client, address, server)
    server.edge.uplinks = _uplinks(server, _way_back(client, server), client)


def devices_between(client: Node, server: Node, address: str) -> list[tuple[str, str]]:
    """Each device on the path with its node, in order. The uplinks have been found."""
    if client is server or ipaddress.ip_address(address).is_loopback:
        return []

    def through(node: Node, starts: list[str], ends: list[str]) -> list[tuple[str, str]]:
        return [(node.name, name) for start in starts for name in node.facts.chain(start, ends)]

    def down(end: Node, toward: str) -> tuple[list[tuple[str, str]], Node, list[str]]:
        """The devices inside a guest, the machine that it is on, and the first devices there."""
        if not (device := end.facts.device_toward(toward)):
            return [], end.host or end, []
        if not end.host:
            return [], end, [device]
        return through(end, [device], nics_under(end.facts, device)), end.host, _taps_of(end, device)

    def out(machine: Node, starts: list[str]) -> list[tuple[str, str]]:
        nics = [nic for start in starts for nic in nics_under(machine.facts, start)]
        return through(machine, starts, machine.uplinks or nics)

    (near, one, starts), (far, other, ends) = down(client, address), down(server, _way_back(client, server))
    between = through(one, starts, ends) if one is other else out(one, starts) + out(other, ends)[::-1]
    return list(dict.fromkeys(near + between + far[::-1]))


def nat_doubt(client: Node, server: Node, address: str) -> str | None:
    own = next((own for own in server.facts.addresses if str(own.ip) == address), None)
    if not (own and server.host and behind_nat(server, own, client)):
        return None
    return (
        f"{address} is behind {server.host.name}'s NAT, where {client.name} cannot reach it; put the guests "
        "on a bridge, or forward the ports and give the host's 'address'"
    )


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
            if nic.foreign:
                notes.append(
                    f"{node.name}: its tap {nic.foreign} is in another network namespace, such as a pod's, "
                    "so packets to it go by key"
                )
    return notes
