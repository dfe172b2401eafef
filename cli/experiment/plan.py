# SPDX-License-Identifier: MIT
"""What a run will do, decided from the file and the nodes' facts before any node is changed."""

import functools
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from timecapsule.cli.experiment import topology
from timecapsule.cli.experiment.file import Experiment
from timecapsule.cli.experiment.topology import Node
from timecapsule.cli.experiment.workloads import Load, plan_load
from timecapsule.cli.node.health import Check, examine
from timecapsule.cli.node.modules import Supply, find_supply, modules_for
from timecapsule.cli.node.shell import side_by_side
from timecapsule.cli.node.survey import Facts
from timecapsule.errors import UserError

PACKAGES = {"netserver": "netperf", "ping": "iputils-ping", "setsid": "util-linux", "insmod": "kmod"}
# A background load without a stop is ended with the workload; this is how much longer it would last.
BACKGROUND_SPARE_SECONDS = 3600


@dataclass
class Plan:
    experiment: Experiment
    nodes: dict[str, Node]
    workload: Load
    background: list[Load]
    supplies: dict[str, Supply]
    notes: list[str]  # for the report too
    remarks: list[str] = field(default_factory=list)  # `doctor`'s warnings

    @property
    def traced(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.spec.trace]

    @property
    def loads(self) -> list[Load]:
        return [self.workload, *self.background]

    @property
    def flight_recorder(self) -> bool:
        return self.experiment.trigger is not None

    @property
    def wants_wire(self) -> bool:
        """Whether capsules should cross a link between machines."""
        return self.experiment.carry != "none" and any(node.uplinks for node in self.traced)

    @property
    def path_probe(self) -> bool:
        return self.wants_wire and self.experiment.path_probe

    @property
    def port_check(self) -> bool:
        load = self.workload
        return self.experiment.port_check and bool(load.doors) and load.client != load.server

    @property
    def clock_probes(self) -> bool:
        wanted = self.experiment.clock_probes
        apart = self.workload.client != self.workload.server
        return apart and (self.workload.one_way if wanted is None else wanted)

    @property
    def lifted(self) -> list[str]:
        """Addresses to which a flow may mix bare datagrams and capsules, and keep its order."""
        load = self.workload
        if self.experiment.carry == "none":
            return []
        return topology.lifted_addresses(self.nodes[load.client], self.nodes[load.server], load.address)

    @functools.cached_property
    def devices(self) -> list[tuple[str, str]]:
        """Those that the workload crosses, each with its node, from the client to the server."""
        load = self.workload
        return topology.devices_between(self.nodes[load.client], self.nodes[load.server], load.address)

    @property
    def filter(self) -> str:
        chosen = self.workload.filter if self.experiment.filter is None else self.experiment.filter
        if self.clock_probes and chosen.strip():
            return f"({chosen}) or (udp port {self.experiment.probe_port})"
        return chosen

    def records_xen(self, node: Node) -> bool:
        wanted = self.experiment.xentrace and node.spec.trace and node.facts.is_dom0
        return wanted and not self.against_xentrace(node)

    def against_xentrace(self, dom0: Node) -> str | None:
        if self.flight_recorder:
            return "it has no flight recorder"
        if dom0.facts.text("xen-guest-type") == "PVH":
            return "a PVH dom0 has a TSC of its own, against which Xen's records cannot be placed"
        return None if "xentrace" in dom0.facts.words("tools") else "it is not installed"

    def carry_args(self, node: Node, wire: list[str]) -> list[str]:
        """Arm the node's taps, and those of its uplinks that are in `wire`."""
        carry = self.experiment.carry
        # A guest's devices carry capsules unasked, which is only right where a traced host lifts them.
        if node.role == "guest" and (node.edge is node or node.domain is None):
            carry = "last" if wire and carry != "none" else "none"
        arms = [] if carry == "none" else [*node.taps, *(f"{device}=last" for device in wire)]
        return ["--carry", carry, *(word for arm in arms for word in ("--arm", arm))]

    def recorder_args(self, node: Node, wire: list[str]) -> list[str]:
        experiment = self.experiment
        words = ["--node", node.name, "--points", experiment.points, "--sample", str(experiment.sample)]
        words += [word for probe in experiment.probes for word in ("--probe", probe)]
        words += ["--no-stacks"] * (not experiment.stacks)
        if experiment.hardware_stamps:
            words += [word for nic in node.uplinks for word in ("--hardware-stamps", nic)]
        if experiment.late is not None:
            words += ["--late", f"{round(experiment.late * 1e6)}us"]
        if experiment.trigger is not None:
            words += ["--trigger", f"{max(1, round(experiment.trigger * 1e6))}us"]
            words += ["--window", f"{max(1, round(experiment.keep * 1e3))}ms"]
        words += [word for address in self.lifted for word in ("--lifted-to", address)]
        # In brackets, no filter can be taken for an option.
        selection = [f"({self.filter})"] if self.filter.strip() else []
        return [*words, *self.carry_args(node, wire), *node.spec.record_args, *selection]

    def describe(self) -> str:
        """The text of `--dry-run`."""
        lines = []
        for node in self.nodes.values():
            where = f" on {node.host.name}" if node.host else ""
            domain = f", domain {node.domain.name}" if node.domain else ""
            lines.append(f"{node.name}: {node.role}{where}{domain}, Linux {node.facts.release}")
            lines += [f"  {step}" for step in self._steps(node)]
        return "\n".join([*lines, *(f"note: {note}" for note in (*self.notes, *self.remarks))])

    def _steps(self, node: Node) -> list[str]:
        steps = [self.supplies[node.name].describe()] if node.spec.trace else []
        if node.spec.trace and self.experiment.carry != "none":
            steps.append("take capsules off incoming packets until the run ends")
        steps += [f"prepare: {shlex.join(p.command)}" for p in self.experiment.prepare if p.node == node.name]
        if self.port_check and node.name == self.workload.client:
            doors = " and ".join(f"{protocol} port {port}" for protocol, port in self.workload.doors)
            steps.append(f"check that {self.workload.address} can be reached on {doors}")
        if node.uplinks and self.path_probe:
            steps.append(f"probe the path, and arm {', '.join(node.uplinks)} only if it passes")
        if node.spec.trace:
            wire = node.uplinks if self.wants_wire else []
            steps.append(f"record: {shlex.join(self.recorder_args(node, wire))}")
        if self.records_xen(node):
            steps.append("record Xen's scheduler with xentrace")
        if self.clock_probes and node.name == self.workload.client:
            steps.append(f"send clock probes to {self.workload.address} port {self.experiment.probe_port}")
        for load in self.loads:
            if load.server == node.name and load.server_command:
                steps.append(f"{load.server_job}: {shlex.join(load.server_command)}")
            if load.client == node.name:
                steps.append(f"{load.job}: {shlex.join(load.command)}")
        return [*steps, "stop all that, undo it, and remove the run's files"]


def _health(node: Node) -> list[Check]:
    """`doctor`'s checks, but for where the modules come from, since another node may build them."""
    checks = examine(node.facts, modules_given=True)
    return [check for check in checks if node.spec.trace or check.topic == "work folder"]


def _check_health(node: Node) -> None:
    for check in _health(node):
        if check.level == "fail" or check.topic == "busy":
            raise UserError(f"{node.name}: {check.finding}; {check.mend}")


def _check_tools(node: Node, loads: list[Load]) -> None:
    needed = ["tar", "setsid", *(["insmod"] if node.spec.trace else [])]
    for load in (load for load in loads if load.spec.tool in ("sockperf", "netperf", "ping")):
        needed += load.command[:1] if load.client == node.name else []
        needed += load.server_command[:1] if load.server == node.name else []
    for tool in needed:
        if tool not in node.facts.words("tools"):
            raise UserError(f"{node.name}: {tool} is not there; install {PACKAGES.get(tool, tool)}")


def make_plan(experiment: Experiment, facts: Mapping[str, Facts]) -> Plan:
    nodes = topology.link_nodes(experiment.nodes, facts)
    workload = plan_load(experiment.workload, 0, experiment.workload.duration, nodes)
    background = []
    for number, spec in enumerate(experiment.background, 1):
        stop = spec.stop or spec.start + workload.seconds + BACKGROUND_SPARE_SECONDS
        background.append(plan_load(spec, number, stop - spec.start, nodes))
    topology.find_path(nodes[workload.client], nodes[workload.server], workload.address)
    plan = Plan(experiment, nodes, workload, background, {}, topology.path_notes(nodes))
    for load in plan.loads:
        load.exports = experiment.exports

    def check(node: Node) -> None:
        _check_health(node)
        if node.spec.trace:
            wanted = modules_for(node.role, node.hypervisor)
            plan.supplies[node.name] = find_supply(node.name, wanted, facts, experiment.modules)
        _check_tools(node, plan.loads)

    side_by_side(check, nodes.values())
    for node in plan.traced:
        if node.facts.is_dom0 and experiment.xentrace and (why := plan.against_xentrace(node)):
            plan.notes.append(f"{node.name}: xentrace is left out, since {why}")
        warnings = (check for check in _health(node) if check.level == "warn")
        plan.remarks += [f"{node.name}: {check.topic}: {check.finding}" for check in warnings]
    if experiment.hardware_stamps and not any(node.uplinks for node in plan.traced):
        plan.notes.append("the workload crosses no NIC of a traced node, so there are no hardware stamps")
    if doubt := topology.nat_doubt(nodes[workload.client], nodes[workload.server], workload.address):
        plan.notes.append(doubt)
    return plan
