# SPDX-License-Identifier: MIT
"""A first experiment file, from what some machines say about themselves, and from trying their guests."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from timecapsule.cli.experiment import topology
from timecapsule.cli.experiment.connect import Cluster
from timecapsule.cli.experiment.file import NodeSpec, Workload
from timecapsule.cli.experiment.topology import Node
from timecapsule.cli.node.domains import Domain
from timecapsule.cli.node.shell import side_by_side
from timecapsule.cli.node.survey import Facts
from timecapsule.errors import UserError

GUESTS_TRIED = 8  # on each host: the others may be strangers'
# What the client and the server need for each tool, the best first.
TOOLS = {"sockperf": ("sockperf", "sockperf"), "netperf": ("netperf", "netserver"), "ping": ("ping", None)}


@dataclass
class Guest:
    """A domain that the user did not name."""

    name: str
    host: Node
    domain: Domain
    facts: Facts | None = None  # once we have logged in
    user: str | None = None
    remark: str = "not tried"


def node_name(wanted: str, taken: Iterable[str]) -> str:
    """A name that an experiment accepts, and that TOML needs no quotes for."""
    base = re.sub(r"[^A-Za-z0-9_-]+", "-", wanted.rpartition("@")[2]).strip("-_")[:27] or "node"
    taken = set(taken)
    return next(
        name for name in (base, *(f"{base}-{n}" for n in range(2, len(taken) + 2))) if name not in taken
    )


def unnamed_guests(nodes: Mapping[str, Node]) -> list[Guest]:
    guests: list[Guest] = []
    for host in nodes.values():
        named = [other.domain for other in nodes.values() if other.host is host]
        for domain in (domain for domain in host.facts.domains if domain not in named):
            guests.append(
                Guest(node_name(domain.name, [*nodes, *(guest.name for guest in guests)]), host, domain)
            )
    return guests


def try_guests(
    cluster: Cluster, guests: Sequence[Guest], user: str | None, say: Callable[[str], None]
) -> None:
    """Without `user`, three logins are tried: ssh's own, the host's and root. More could trip fail2ban."""

    def attempt(guest: Guest) -> None:
        spec = NodeSpec(host=guest.host.name, domain=guest.domain.name, user=user)
        others = [] if user else [cluster.shells[guest.host.name].user, "root"]
        try:
            cluster.add(guest.name, spec, others)
        except UserError as error:
            guest.remark = "no login"
            say(str(error))
            return
        login, _, address = cluster.shells[guest.name].destination.rpartition("@")
        guest.facts, guest.user, guest.remark = cluster.facts[guest.name], login or None, f"at {address}"

    hosts = {guest.host.name for guest in guests if not guest.host.hosts_guests}
    by_host = [[guest for guest in guests if guest.host.name == name] for name in hosts]
    side_by_side(attempt, [guest for residents in by_host for guest in residents[:GUESTS_TRIED]])


def passed_over(nodes: Mapping[str, Node]) -> list[str]:
    """What may be a guest, and will not be in the file."""
    lines = []
    for name, node in nodes.items():
        links = node.facts.links
        for holder in node.facts.holders:
            # A VPN's tun device has no MAC address.
            if taps := [tap for tap in holder.taps if tap not in links or links[tap].mac]:
                lines.append(
                    f"{name}: passed over {holder.program} (pid {holder.pid}), which holds "
                    f"{', '.join(taps)} and is no QEMU that we can read; if it runs a guest, give that "
                    "guest's SSH destination too"
                )
        if node.role == "host" and not node.facts.domains:
            lines.append(f"{name}: no running guest was found through libvirt, xl or QEMU's arguments")
    return lines


def _string(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False).replace("\x7f", "\\u007f")


def _entry(name: str, comment: str, **keys: str | None) -> str:
    table = ", ".join(f"{key} = {_string(value)}" for key, value in keys.items() if value)
    value = _string(keys["ssh"]) if list(keys) == ["ssh"] else f"{{ {table} }}"
    return f"{name} = {value}  # " + re.sub(r"[\x00-\x1f\x7f]", "?", comment)


def _paths(host: Node, domain: Domain) -> str:
    paths = []
    for nic in domain.nics:
        uplinks = "+".join(topology.nics_under(host.facts, nic.device))
        steps = [step for step in (nic.device, nic.bridge or nic.lower, uplinks) if step]
        if nic.blind:
            steps = [f"{nic.blind} (not traceable)"]
        elif nic.foreign:
            steps = [f"{nic.foreign} in another network namespace"]
        paths.append(" > ".join(dict.fromkeys(steps)))
    return ", ".join(paths)


def _choose(guests: Sequence[Guest]) -> list[Guest]:
    """One on each host that we could log in to, and a second where there is only one host."""
    usable = [guest for guest in guests if guest.facts]
    usable.sort(key=lambda guest: not (guest.facts and "sockperf" in guest.facts.words("tools")))
    firsts = list({guest.host.name: guest for guest in reversed(usable)}.values())
    return usable[:2] if len(firsts) == 1 else firsts


def first_file(nodes: Mapping[str, Node], guests: Sequence[Guest], ssh_config: object | None) -> str:
    """The guests that are not chosen are comments."""
    lines = [f"ssh_config = {_string(ssh_config)}", ""] if ssh_config else []
    lines.append("[nodes]")
    chosen, ends = _choose(guests), []
    facts = {name: node.facts for name, node in nodes.items()} | {g.name: g.facts for g in chosen if g.facts}
    for name, node in nodes.items():
        if node.host and node.domain:
            lines.append(_entry(name, _paths(node.host, node.domain), ssh=node.spec.ssh, host=node.host.name))
        else:
            lines.append(_entry(name, f"{node.role}, Linux {node.facts.release}", ssh=node.spec.ssh))
        ends += [name] if node.role == "guest" else []
        for guest in (guest for guest in guests if guest.host is node):
            comment = f"{guest.remark}; {_paths(node, guest.domain)}"
            entry = _entry(guest.name, comment, host=name, domain=guest.domain.name, user=guest.user)
            lines.append(entry if guest.name in facts else f"# {entry}")
            ends += [guest.name] if guest.name in facts else []
    client, server = topology.choose_ends(ends, list(nodes), Workload.model_validate({}))
    fitting = (
        tool
        for tool, (for_client, for_server) in TOOLS.items()
        if for_client in facts[client].words("tools") and for_server in (None, *facts[server].words("tools"))
    )
    tool = next(fitting, "sockperf")
    why = "" if tool == "sockperf" else "  # sockperf is not on both ends"
    lines += ["", "[workload]", f'tool = "{tool}"{why}', 'duration = "25s"']
    lines += ["rate = 40  # messages a second: few enough for a guest under emulation"] * (tool == "sockperf")
    return "\n".join([*lines, f"client = {_string(client)}", f"server = {_string(server)}", ""])
