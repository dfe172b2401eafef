# SPDX-License-Identifier: MIT
"""What a node is: its kernel, tools, network devices and guests, learnt in one round trip."""

import ipaddress
import json
import re
import shlex
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, Literal

from timecapsule.cli.node.domains import Domain, Holder, parse_libvirt, parse_processes, parse_xl
from timecapsule.cli.node.shell import Shell, node_script
from timecapsule.errors import UserError

TOOLS = "ip tar setsid insmod rmmod make sockperf netperf netserver ping xentrace"
# The disk before memory, since a capture can be large.
WORK_DIRS = ("/var/tmp", "/var/lib", "/tmp", "/run")
GUEST_DRIVERS = ("virtio_net", "vif")
VIF_MAC = "fe:ff:ff:ff:ff:ff"  # of every Xen back end

Role = Literal["host", "guest", "machine"]
Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface


@dataclass
class Link:
    name: str
    index: int = 0
    mac: str | None = None
    mtu: int = 1500
    kind: str | None = None
    master: str | None = None
    lower: str | None = None
    driver: str | None = None
    xdp: bool = False
    addresses: list[Interface] = field(default_factory=list)
    has_link_local: bool = False

    @property
    def is_nic(self) -> bool:
        """Whether it is a device that leads out of this kernel, and not down to a guest."""
        return self.driver is not None and self.mac != VIF_MAC

    @property
    def is_tunnel(self) -> bool:
        return bool(re.match("vxlan|genev|gre|ip6gre|erspan", self.kind or self.name))


@dataclass
class Facts:
    sections: dict[str, str]
    links: dict[str, Link]
    routes: list[dict[str, Any]]
    domains: list[Domain]
    ssh_address: str | None = None
    ssh_port: int | None = None
    holders: list[Holder] = field(default_factory=list)

    def text(self, title: str) -> str:
        return self.sections.get(title, "")

    def words(self, title: str) -> list[str]:
        return self.text(title).split()

    @property
    def release(self) -> str:
        return self.text("release")

    @property
    def work_dir(self) -> str:
        """Empty if none of those that were asked about will do."""
        return self.sections.get("work-dir", WORK_DIRS[0])

    @property
    def compiler(self) -> str:
        return self.text("compiler").partition("\n")[0] or "gcc"

    @property
    def can_compile(self) -> bool:
        return {"make", self.compiler} <= set(self.words("tools"))

    @property
    def is_dom0(self) -> bool:
        return "control_d" in self.text("xen-capabilities") or "xen_netback" in self.words("modules")

    @property
    def hypervisor(self) -> str | None:
        """The hypervisor that this node offers to guests."""
        if self.is_dom0:
            return "xen"
        return "kvm" if self.domains or "vhost_net" in self.words("modules") else None

    @property
    def has_guest_driver(self) -> bool:
        return any(link.is_nic and link.driver in GUEST_DRIVERS for link in self.links.values())

    @property
    def addresses(self) -> list[Interface]:
        return [address for link in self.links.values() for address in link.addresses]

    def joined_to(self, device: str | None) -> list[Link]:
        """All devices that a tap, bridge, bond, VLAN or tunnel leads to, up to and with the NICs."""
        return [self.links[name] for name in self._chains(device)]

    def chain(self, start: str, ends: list[str]) -> list[str]:
        """The devices from one to some others, in order. One that only a route leads to comes last."""
        chains = self._chains(start)
        names = (name for end in ends for name in chains.get(end, [end]))
        return [name for name in dict.fromkeys([start, *names]) if name in self.links]

    def _chains(self, device: str | None) -> dict[str, list[str]]:
        """The shortest way from a device to each that it is joined to."""
        found: dict[str, list[str]] = {}
        members: dict[str | None, list[str | None]] = defaultdict(list)
        for each in self.links.values():
            members[each.master].append(each.name)
        pending: deque[tuple[str | None, list[str]]] = deque([(device, [])])
        while pending:
            name, before = pending.popleft()
            if (link := self.links.get(name or "")) and link.name not in found:
                found[link.name] = [*before, link.name]
                # An internal port of Open vSwitch names no master.
                above = "ovs-system" if link.kind == "openvswitch" else link.master
                beyond = [] if link.is_nic else [link.lower, above, *members[link.name]]
                if link.name == "ovs-system":
                    beyond += [each.name for each in self.links.values() if each.kind == "openvswitch"]
                pending += [(each, found[link.name]) for each in beyond]
        return found

    def _route_toward(self, address: str) -> dict[str, Any] | None:
        """The main table's best route, or its first next hop."""
        target = ipaddress.ip_address(address)
        matches = []
        for route in self.routes:
            network = ipaddress.ip_network(route["dst"], strict=False)
            hop = route if route.get("dev") else route.get("nexthops", [{}])[0]
            if target in network and hop.get("dev"):
                matches.append(((network.prefixlen, -route.get("metric", 0), hop["dev"]), hop))
        return max(matches, key=lambda match: match[0])[1] if matches else None

    def device_toward(self, address: str) -> str | None:
        route = self._route_toward(address)
        return route["dev"] if route else None

    def is_on_link(self, address: str) -> bool:
        route = self._route_toward(address)
        return route is not None and "gateway" not in route and "via" not in route


def role_of(facts: Facts, hosts_guests: bool = False, has_host: bool = False) -> Role:
    if hosts_guests or (facts.hypervisor and not has_host):
        return "host"
    return "guest" if has_host or facts.has_guest_driver else "machine"


def split_sections(output: str) -> dict[str, str]:
    parts = (part.partition("\n") for part in output.split("\x1e")[1:])
    return {title: body.strip() for title, _, body in parts}


def _links(sections: dict[str, str]) -> dict[str, Link]:
    drivers = dict(line.split(maxsplit=1) for line in sections["drivers"].splitlines())
    return {
        entry["ifname"]: Link(
            name=entry["ifname"],
            index=entry["ifindex"],
            mac=entry.get("address"),
            mtu=entry["mtu"],
            kind=entry.get("linkinfo", {}).get("info_kind"),
            master=entry.get("master"),
            lower=entry.get("link") or entry.get("linkinfo", {}).get("info_data", {}).get("link"),
            driver=drivers.get(entry["ifname"]),
            xdp="xdp" in entry,
            addresses=[
                ipaddress.ip_interface(f"{address['local']}/{address['prefixlen']}")
                for address in entry.get("addr_info", [])
                if address.get("scope") == "global"
            ],
            has_link_local=any(
                each.get("local", "").startswith("fe80:") for each in entry.get("addr_info", [])
            ),
        )
        for entry in json.loads(sections["links"])
        if "ifname" in entry
    }


def _routes(sections: dict[str, str]) -> list[dict[str, Any]]:
    return [
        {**route, "dst": everything if route["dst"] == "default" else route["dst"]}
        for title, everything in (("routes", "0.0.0.0/0"), ("routes6", "::/0"))
        for route in json.loads(sections[title] or "[]")
    ]


def _domains(name: str, sections: dict[str, str], processes: list[Domain]) -> list[Domain]:
    domains = []
    for title in (title for title in sections if title.startswith("libvirt ")):
        for xml in re.findall(r"^<domain .*?^</domain>", sections[title], re.MULTILINE | re.DOTALL):
            domain = parse_libvirt(xml, name)
            domain.uri = title.split()[1]
            if (domain.kind, domain.id) != ("xen", 0):
                domains.append(domain)
    known = {domain.id for domain in domains if domain.kind == "xen"}
    from_xl = parse_xl(sections.get("xl-list", ""), sections.get("xenstore-vifs", ""))
    domains += [domain for domain in from_xl if domain.id not in known]
    by_uuid = {domain.uuid: domain for domain in domains if domain.uuid}
    for process in processes:
        if same := by_uuid.get(process.uuid or ""):
            same.pid, same.threads = process.pid, process.threads
            running = {nic.mac: nic for nic in process.nics}
            for nic in (nic for nic in same.nics if nic.mac in running):
                nic.vhost = running[nic.mac].vhost
                if foreign := running[nic.mac].foreign:
                    nic.device, nic.foreign = None, foreign
        else:
            domains.append(process)
    # Only libvirt and xl keep names apart.
    names = Counter(domain.name for domain in domains)
    for domain in (domain for domain in domains if names[domain.name] > 1 and not domain.uri):
        domain.name += f"-{domain.proxmox_id or domain.pid}"
    return domains


def parse_survey(name: str, output: str) -> Facts:
    sections = split_sections(output)
    try:
        links = _links(sections)
    except ValueError:
        raise UserError(f"{name}: `ip -json address` does not work there; install iproute2") from None
    processes, holders = parse_processes(
        sections, {f"/dev/tap{link.index}": link.name for link in links.values()}
    )
    domains = _domains(name, sections, processes)
    for nic in (nic for domain in domains for nic in domain.nics if nic.device in links):
        nic.bridge = nic.bridge or links[nic.device or ""].master
    return Facts(sections, links, _routes(sections), domains, holders=holders)


def survey_script(work_dir: str | None = None) -> str:
    folders = shlex.join([work_dir] if work_dir else WORK_DIRS)
    steps = [f"survey_kernel {TOOLS}", "survey_network", "survey_guests", f"survey_work_dir {folders}"]
    return "\n".join([node_script("survey.sh"), *steps, "survey_health"])


def survey(shell: Shell, work_dir: str | None = None) -> Facts:
    """Without `work_dir`, the first of WORK_DIRS that will do is taken."""
    facts = parse_survey(shell.name, shell.run(survey_script(work_dir)))
    facts.ssh_address, facts.ssh_port = shell.ssh_address, shell.ssh_port
    return facts
