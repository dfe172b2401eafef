# SPDX-License-Identifier: MIT
"""A first experiment file, written from what some machines say about themselves."""

import json
import re
from collections.abc import Iterable

from timecapsule.cli.experiment import topology
from timecapsule.cli.experiment.file import Workload
from timecapsule.cli.experiment.topology import Node
from timecapsule.cli.node.domains import Domain


def node_name(wanted: str, taken: Iterable[str]) -> str:
    """A name that an experiment accepts, and that TOML needs no quotes for."""
    base = re.sub(r"[^A-Za-z0-9_-]+", "-", wanted.rpartition("@")[2]).strip("-_")[:27] or "node"
    taken = set(taken)
    return next(
        name for name in (base, *(f"{base}-{n}" for n in range(2, len(taken) + 2))) if name not in taken
    )


def _string(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False).replace("\x7f", "\\u007f")


def _paths(host: Node, domain: Domain) -> str:
    paths = []
    for nic in domain.nics:
        uplinks = "+".join(topology.nics_under(host.facts, nic.device))
        steps = [step for step in (nic.device, nic.bridge or nic.lower, uplinks) if step]
        paths.append(f"{nic.blind} (not traceable)" if nic.blind else " > ".join(dict.fromkeys(steps)))
    return re.sub(r"[\x00-\x1f\x7f]", "?", ", ".join(paths))


def first_file(nodes: dict[str, Node], ssh_config: object | None) -> str:
    """Each host's first guest is switched on, unless one of its guests was named; the rest are comments."""
    lines = [f"ssh_config = {_string(ssh_config)}", ""] if ssh_config else []
    lines.append("[nodes]")
    names, guests = list(nodes), []
    for name, node in nodes.items():
        if node.host and node.domain:
            entry = f"{{ ssh = {_string(node.spec.ssh)}, host = {_string(node.host.name)} }}"
            lines.append(f"{name} = {entry}  # {_paths(node.host, node.domain)}")
        else:
            lines.append(f"{name} = {_string(node.spec.ssh)}  # {node.role}, Linux {node.facts.release}")
        guests += [name] if node.role == "guest" else []
        named = [other.domain for other in nodes.values() if other.host is node]
        for number, domain in enumerate(other for other in node.facts.domains if other not in named):
            names.append(guest := node_name(domain.name, names))
            chosen = not named and number == 0
            guests += [guest] if chosen else []
            entry = f"{{ host = {_string(name)}, domain = {_string(domain.name)} }}"
            lines.append(f"{'' if chosen else '# '}{guest} = {entry}  # {_paths(node, domain)}")
    client, server = topology.choose_ends(guests, list(nodes), Workload.model_validate({}))
    lines += ["", "[workload]", 'tool = "sockperf"', 'mode = "ping-pong"', 'duration = "10s"']
    return "\n".join([*lines, f"client = {_string(client)}", f"server = {_string(server)}", ""])
