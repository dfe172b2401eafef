# SPDX-License-Identifier: MIT
"""Reaching an experiment's nodes, also those named only as a domain on a host."""

import contextlib
import ipaddress
import re
import shlex
from collections.abc import Iterator

from timecapsule.cli.experiment.file import Experiment, NodeSpec
from timecapsule.cli.experiment.topology import named_domain
from timecapsule.cli.node.shell import Shell, SshShell, side_by_side
from timecapsule.cli.node.survey import Facts, survey
from timecapsule.errors import UserError


def domain_address(name: str, spec: NodeSpec, host: Shell, facts: Facts) -> str:
    """Ask libvirt's leases, the guest's agent and the host's neighbours, in that order."""
    domain = named_domain(name, spec, facts)
    if spec.address:
        return spec.address
    asks = [
        shlex.join(["virsh", "-c", domain.uri, "domifaddr", domain.uuid or "", "--source", source])
        for source in ("lease", "agent")
        if domain.uri
    ]
    macs = [nic.mac for nic in domain.nics if nic.mac]
    for line in host.run("; ".join([*asks, "ip -4 neighbour", "ip -6 neighbour"])).splitlines():
        for word in re.split(r"[\s/]+", line) if any(mac in line for mac in macs) else ():
            with contextlib.suppress(ValueError):
                if not ipaddress.ip_address(word).is_link_local:
                    return word
    raise UserError(f"{name}: {spec.host} knows no address of {spec.domain!r}; give its 'address' or 'ssh'")


@contextlib.contextmanager
def reach(experiment: Experiment) -> Iterator[tuple[dict[str, Shell], dict[str, Facts]]]:
    """Connect to all nodes and survey them."""
    if experiment.ssh_config and not experiment.ssh_config.is_file():
        raise UserError(f"{experiment.ssh_config}: no such SSH configuration; correct 'ssh_config'")
    shells: dict[str, Shell] = {}
    facts: dict[str, Facts] = {}

    def connect(name: str) -> None:
        spec, jump = experiment.nodes[name], None
        destination = spec.ssh
        if destination is None:
            assert spec.host
            destination = domain_address(name, spec, shells[spec.host], facts[spec.host])
            jump = experiment.nodes[spec.host].ssh
        if spec.user:
            destination = f"{spec.user}@{destination}"
        shells[name] = SshShell(name, destination, experiment.ssh_config, experiment.node_timeout, jump)
        shells[name].connect()
        facts[name] = survey(shells[name])

    try:
        side_by_side(connect, [name for name, spec in experiment.nodes.items() if spec.ssh])
        side_by_side(connect, [name for name, spec in experiment.nodes.items() if not spec.ssh])
        yield shells, {name: facts[name] for name in experiment.nodes}
    finally:
        side_by_side(lambda shell: shell.close(), shells.values())
