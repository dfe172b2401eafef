# SPDX-License-Identifier: MIT
"""The rig: nodes with our programs on them and their modules loaded, for one run or for a study's."""

import queue
import tempfile
from collections.abc import Hashable, Mapping, Sequence

from timecapsule.cli.experiment.plan import Plan
from timecapsule.cli.experiment.topology import Node
from timecapsule.cli.node import builds, modules, selftest
from timecapsule.cli.node.builds import PROBE, RECORDER
from timecapsule.cli.node.environment import versions_script
from timecapsule.cli.node.shell import NodeLost, Shell, side_by_side
from timecapsule.cli.node.workspace import Event, Workspace
from timecapsule.cli.run.journal import Journal
from timecapsule.cli.run.pathprobe import Outcome
from timecapsule.errors import UserError


class Rig:
    def __init__(self, plans: Sequence[Plan], shells: Mapping[str, Shell], journal: Journal) -> None:
        """The plans have the same nodes and modules."""
        self.plans, self.plan, self.shells, self.journal = plans, plans[0], shells, journal
        self.events: queue.Queue[Event] = queue.Queue()
        self.spaces = {
            name: Workspace(shells[name], node.facts.work_dir, self.events)
            for name, node in self.plan.nodes.items()
        }
        self.versions: dict[str, str] = {}
        """What each node said of them."""
        self.settings: dict[tuple[str, str], str] = {}
        """And what each said last to a script that looks at its settings."""
        self.open_ports: set[Hashable] = set()
        self.paths: dict[Hashable, Outcome] = {}
        """The checks and probes that have been made, by all that they depend on."""
        self.stranded: set[str] = set()
        """Nodes that still have a run's files."""
        self.standing = True
        kernels = {selftest.kernel_of(node.facts): node for node in reversed(self.plan.traced)}
        new = (node.name for node in kernels.values() if not selftest.has_passed(node.facts))
        self.untried = set(new) if self.plan.experiment.self_test else set()
        """One node for each kernel that has not passed the self-test."""

    def build(self) -> None:
        builds.recorder_program(self.plan.experiment.recorder)
        by_kernel: dict[tuple[str, str], list[Node]] = {}
        for node in self.plan.traced:
            if self.plan.supplies[node.name].origin == "build":
                by_kernel.setdefault((node.facts.release, node.facts.text("build")), []).append(node)

        def build_for(nodes: list[Node]) -> None:
            facts, builder = nodes[0].facts, self.plan.supplies[nodes[0].name].builder
            shell = self.shells[builder] if builder else Shell("this machine")
            scratch = self.plan.nodes[builder].facts.work_dir if builder else tempfile.gettempdir()
            folder = modules.build(shell, facts, scratch, self.journal.step)
            for node in nodes:
                self.plan.supplies[node.name].folder = folder

        side_by_side(build_for, by_kernel.values())

    def test(self, node: Node) -> None:
        self.journal.step(f"{node.name}: a self-test, since Linux {node.facts.release} is new to us")
        try:
            faults = selftest.run(self.spaces[node.name], node.facts)
        except NodeLost:
            raise
        except UserError as error:
            faults = [str(error).removeprefix(f"{node.name}: ")]
        if faults:
            raise UserError(
                f"{node.name}: the self-test failed on Linux {node.facts.release} ({faults[0]}); "
                "see `timecapsule doctor` there, or trace it anyway with self_test = false"
            )

    def _files(self, name: str) -> dict[str, bytes]:
        experiment, files = self.plan.experiment, {}
        if supply := self.plan.supplies.get(name):
            files = modules.module_files(supply, experiment.sign_key, experiment.sign_cert)
            files[RECORDER] = builds.recorder_program(experiment.recorder).read_bytes()
        probing = (
            plan.workload for plan in self.plans if plan.path_probe or plan.clock_probes or plan.port_check
        )
        if name in self.untried or any(name in (load.client, load.server) for load in probing):
            files[PROBE] = builds.probe_program(experiment.recorder).read_bytes()
        return files

    def load(self, name: str) -> None:
        """Push the programs and load the modules, unless that has been done."""
        node, space = self.plan.nodes[name], self.spaces[name]
        if space.created:
            return
        space.create(self._files(name))
        if node.spec.trace:
            modules.load(space, self.plan.supplies[name], "claim_node")
        if name in self.untried:
            self.test(node)
        lifting = node.spec.trace and any(plan.experiment.carry != "none" for plan in self.plans)
        guests = [each.domain for each in self.plan.nodes.values() if each.host is node and each.domain]
        self.versions[name] = space.run(
            *(modules.lift_until_undone() if lifting else []),
            versions_script(guests or node.facts.domains[:1]),
        )

    def runs_commands(self, name: str) -> bool:
        """Whether any run has commands of the user's own for that node."""
        loads = (
            load
            for plan in self.plans
            for load in plan.loads
            if load.spec.command or getattr(load.spec, "undo", None)
        )
        steps = (step for plan in self.plans for step in plan.experiment.prepare)
        return any(name in (load.client, load.server) for load in loads) or any(
            step.node == name for step in steps
        )

    @property
    def reachable(self) -> list[str]:
        """A flight recorder's node is tried once more, since it has gone on without us."""
        outlives = any(plan.flight_recorder for plan in self.plans)
        return [name for name, space in self.spaces.items() if space.created and (not space.lost or outlives)]

    def put_back(self) -> list[str]:
        """Returns what could not be undone."""

        def put_back_one(name: str) -> list[str]:
            try:
                return [f"{name}: {line}" for line in self.spaces[name].put_back(name in self.stranded)]
            except UserError as error:
                return [str(error)]

        standing, self.standing = self.standing, False
        try:
            said = side_by_side(put_back_one, self.reachable if standing else [])
        finally:
            self.let_go()
        return [line for lines in said for line in lines]

    def let_go(self) -> None:
        """A node that has not been put back then does that itself, and keeps its captures."""
        for space in self.spaces.values():
            space.close()
