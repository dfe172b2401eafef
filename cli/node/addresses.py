# SPDX-License-Identifier: MIT
"""Where a host can reach one of its guests, knowing only its domain."""

import contextlib
import ipaddress
import json
import re
import shlex
from collections.abc import Iterator

from timecapsule.cli.node import builds
from timecapsule.cli.node.domains import Domain, Nic
from timecapsule.cli.node.shell import Shell, new_folder
from timecapsule.cli.node.survey import Facts, split_sections
from timecapsule.errors import UserError

WIDEST_SEARCH = 20  # bits of prefix: 4,096 addresses, in eight seconds


def _usable(words: list[str]) -> Iterator[str]:
    for word in words:
        with contextlib.suppress(ValueError):
            if not ipaddress.ip_address(word).is_link_local:
                yield word


def parse_known(output: str, macs: list[str]) -> list[str]:
    """The addresses that go with these MACs, in the output of `_ask`. IPv4 comes first."""
    sections = split_sections(output)
    found: list[str] = []
    with contextlib.suppress(ValueError, TypeError, AttributeError, KeyError):  # the guest wrote this
        for nic in json.loads(sections.get("proxmox", "")):
            if nic.get("hardware-address") in macs:
                found += _usable([str(each["ip-address"]) for each in nic.get("ip-addresses", [])])
    for line in sections.get("tables", "").splitlines():
        if any(mac in line for mac in macs):
            found += _usable(re.split(r"[\s/]+", line))
    return sorted(dict.fromkeys(found), key=lambda address: ":" in address)


def _ask(domain: Domain) -> str:
    """libvirt's leases, the guest's agent, and the host's neighbours."""
    lines = ["printf '\\036tables\\n'"]
    for source in ("lease", "agent") if domain.uri else ():
        lines.append(
            shlex.join(["virsh", "-c", str(domain.uri), "domifaddr", domain.uuid or "", "--source", source])
        )
    lines.append("ip neighbour")
    if domain.proxmox_id:
        lines += ["printf '\\036proxmox\\n'", f"qm guest cmd {domain.proxmox_id} network-get-interfaces"]
    return "\n".join([*lines, "true"])


def search_ranges(facts: Facts, nic: Nic) -> list[str]:
    """The first address and the size of each IPv4 network that the host has on a guest's bridge."""
    networks = [
        ipaddress.ip_network((own.ip, max(own.network.prefixlen, WIDEST_SEARCH)), strict=False)
        for link in facts.joined_to(nic.device)
        for own in link.addresses
        if own.version == 4
    ]
    return [str(word) for network in dict.fromkeys(networks) for word in (network[0], network.num_addresses)]


def _search(host: Shell, facts: Facts, nics: list[Nic]) -> list[str]:
    """Ask the guest itself, through its tap. recorder/probe/find.c says how."""
    asks = [
        shlex.join([f"./{builds.PROBE}", "find", str(nic.device), str(nic.mac), *ranges])
        for nic in nics
        if (ranges := search_ranges(facts, nic))
    ]
    with contextlib.suppress(UserError):
        if asks and facts.work_dir:
            folder = new_folder(facts.work_dir)
            host.upload(folder, {builds.PROBE: builds.probe_program().read_bytes()})
            enter = f"cd {shlex.quote(folder)} || exit\ntrap 'rm -rf \"$PWD\"' EXIT"
            return list(_usable(host.run("\n".join([enter, *(f"{ask} &" for ask in asks), "wait"])).split()))
    return []


def link_local(facts: Facts, nic: Nic) -> str | None:
    """The IPv6 address that a guest makes from its MAC, unless it is set to hide that."""
    bridges = (link for link in facts.joined_to(nic.device) if link.has_link_local and not link.master)
    bridge = next(bridges, None)
    if not (bridge and nic.mac and re.fullmatch(r"([0-9a-f]{2}:){5}[0-9a-f]{2}", nic.mac)):
        return None
    mac = bytes.fromhex(nic.mac.replace(":", ""))
    address = b"\xfe\x80" + bytes(6) + bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:]
    return f"{ipaddress.IPv6Address(address)}%{bridge.name}"


def candidates(host: Shell, facts: Facts, domain: Domain) -> Iterator[str]:
    """The likeliest first. Each way is tried only when the addresses from those before it have failed."""
    nics = [nic for nic in domain.nics if nic.mac and nic.device in facts.links]
    known = parse_known(host.run(_ask(domain)), [nic.mac for nic in domain.nics if nic.mac])
    yield from known
    yield from (address for address in _search(host, facts, nics) if address not in known)
    yield from filter(None, (link_local(facts, nic) for nic in nics))
