# SPDX-License-Identifier: MIT
"""Reaching an experiment's nodes, also those named only as a domain on a host."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from timecapsule.cli.experiment.file import Experiment, NodeSpec
from timecapsule.cli.experiment.topology import named_domain
from timecapsule.cli.node import addresses
from timecapsule.cli.node.shell import NodeLost, side_by_side
from timecapsule.cli.node.ssh import LoginRefused, SshShell
from timecapsule.cli.node.survey import Facts, survey
from timecapsule.errors import UserError


class Cluster:
    """The nodes that have been logged in to, and their facts."""

    def __init__(self, experiment: Experiment, learn_keys: bool = False) -> None:
        if experiment.ssh_config and not experiment.ssh_config.is_file():
            raise UserError(f"{experiment.ssh_config}: no such SSH configuration; correct 'ssh_config'")
        self.experiment, self.learn_keys = experiment, learn_keys
        self.shells: dict[str, SshShell] = {}
        self.facts: dict[str, Facts] = {}

    def _enter(self, shell: SshShell, learn_key: bool) -> Facts:
        chosen = "work_dir" in self.experiment.model_fields_set
        try:
            shell.connect(learn_key)
            facts = survey(shell, self.experiment.work_dir if chosen else None)
        except BaseException:
            shell.close()
            raise
        self.shells[shell.name], self.facts[shell.name] = shell, facts
        return facts

    def add(self, name: str, spec: NodeSpec, users: Sequence[str] = ()) -> None:
        """A guest without `ssh` comes after its host. `users` are tried if its own login is refused."""
        if spec.ssh is None:
            self._add_guest(name, spec, users)
            return
        destination = f"{spec.user}@{spec.ssh}" if spec.user else spec.ssh
        config, timeout = self.experiment.ssh_config, self.experiment.node_timeout
        self._enter(SshShell(name, destination, config, timeout), self.learn_keys)

    def _add_guest(self, name: str, spec: NodeSpec, users: Sequence[str]) -> None:
        assert spec.host
        host, facts = self.shells[spec.host], self.facts[spec.host]
        domain = named_domain(name, spec, facts)
        failures: list[UserError] = []
        alias = re.sub(r"[^\w.-]+", "-", f"{domain.name}.{domain.uuid or facts.text('hostname')}", flags=re.A)
        for address in [spec.address] if spec.address else addresses.candidates(host, facts, domain):
            try:
                guest = self._log_in(name, address, [spec.user, *users], host, alias)
            except LoginRefused:
                raise
            except NodeLost as error:
                failures += [error] * ("%" not in address)  # a link-local address was only a guess
                continue
            if spec.address or {nic.mac for nic in domain.nics} & {link.mac for link in guest.links.values()}:
                return
            self.shells.pop(name).close()
            del self.facts[name]
            failures.append(UserError(f"{name}: {address} is now another machine's; give its 'address'"))
        look = f"virsh -c {domain.uri} domifaddr {domain.uuid}" if domain.uri else "ip neighbour"
        raise next(iter(failures), None) or UserError(
            f"{name}: {spec.host} finds no address of {spec.domain!r}, as "
            f"`{host.by_hand(*host.sudo, *look.split())}` shows; give its 'address' or 'ssh'"
        )

    def _log_in(self, name: str, address: str, users: list[str | None], host: SshShell, alias: str) -> Facts:
        """A host can read its guest's memory, so a key that comes through it is as good as the host's own."""
        config, timeout = self.experiment.ssh_config, self.experiment.node_timeout
        refusals: dict[str, LoginRefused] = {}
        searching = len(users) > 1
        while users:
            user = users.pop(0)
            shell = SshShell(name, f"{user}@{address}" if user else address, config, timeout, host, alias)
            if refusals and shell.user in refusals:
                shell.close()
                continue
            try:
                return self._enter(shell, learn_key=True)
            except LoginRefused as refusal:
                refusals[shell.user] = refusal
                # A cloud image's root says whom to log in as.
                users[:0] = (
                    re.findall(r'login as the user "([\w.][\w.-]*)"', str(refusal)) if searching else []
                )
        raise LoginRefused(" | ".join(map(str, refusals.values())))

    def add_all(self) -> None:
        nodes = self.experiment.nodes
        for direct in (True, False):
            names = [name for name, spec in nodes.items() if bool(spec.ssh) == direct]
            side_by_side(lambda name: self.add(name, nodes[name]), names)
        self.facts = {name: self.facts[name] for name in nodes}

    def close(self) -> None:
        for jumps in (True, False):
            side_by_side(
                SshShell.close, [shell for shell in self.shells.values() if bool(shell.jump) == jumps]
            )


@contextlib.contextmanager
def reach(experiment: Experiment, learn_keys: bool = False) -> Iterator[Cluster]:
    """Connect to all nodes and survey them."""
    with contextlib.closing(Cluster(experiment, learn_keys)) as cluster:
        cluster.add_all()
        yield cluster
