# SPDX-License-Identifier: MIT
"""What a run does on its nodes: prepare, probe, record, run, collect, undo."""

import contextlib
import datetime
import functools
import importlib.metadata
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from timecapsule.analysis.formats.benchmarks import read_full_log
from timecapsule.analysis.formats.manifest import write_manifest
from timecapsule.cli.experiment.plan import Plan
from timecapsule.cli.experiment.topology import Node
from timecapsule.cli.experiment.workloads import FULL_LOG, Load, bind_address
from timecapsule.cli.node import selftest
from timecapsule.cli.node.builds import PROBE, RECORDER
from timecapsule.cli.node.environment import environment_script, parse_environment
from timecapsule.cli.node.health import FTRACE_OFF
from timecapsule.cli.node.shell import side_by_side
from timecapsule.cli.node.survey import Facts
from timecapsule.cli.node.workspace import OUTLIVE, add_undo, serve, start_job, start_recorder
from timecapsule.cli.run import portcheck, runfolder, verdict
from timecapsule.cli.run.driver import Driver
from timecapsule.cli.run.journal import Journal
from timecapsule.cli.run.pathprobe import Outcome, merging_in_hardware, probe_path
from timecapsule.cli.run.rig import Rig
from timecapsule.errors import UserError

CLOCK_PROBES_PER_SECOND = 25
FTRACE_STILL_ON = (
    "! grep -qsx 0 /proc/sys/kernel/ftrace_enabled || "
    f"fail 'after [[prepare]], {FTRACE_OFF.finding}; leave that step out'"
)
# How long after the workload's end a flight recorder that has heard nothing from us ends by itself.
OUTLIVE_SECONDS = 900


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def origin() -> dict[str, str]:
    """What is making a run or a study."""
    command = shlex.join(["timecapsule", *sys.argv[1:]])
    return {"version": importlib.metadata.version("timecapsule"), "command": command}


def xentrace_mask(facts: Facts) -> str:
    """Changes of run state, and the scheduler's own records where it is one whose records we read."""
    return "0x23000" if {"credit", "credit2"} & set(facts.words("xl-pools") or ["credit"]) else "0x21000"


def _start_server(load: Load) -> list[str]:
    return (
        serve(load.server_job, load.script(load.server_command), load.listens) if load.server_command else []
    )


class Run:
    def __init__(self, plan: Plan, rig: Rig, out: Path, journal: Journal) -> None:
        self.plan, self.experiment, self.out, self.journal = plan, plan.experiment, out, journal
        self.rig, self.spaces = rig, rig.spaces
        self.driver = self.new_driver()
        self.path = Outcome(None, {node.name: node.uplinks for node in plan.traced if plan.wants_wire})
        self.environments: dict[str, dict[str, str]] = {}
        self.overhead: dict[str, Any] | None = None
        self.started = now()
        self.claimed = self.interrupted = False
        self.folder_lock = contextlib.ExitStack()
        self.packets: dict[str, int] = {}  # as each recorder counted them

    def new_driver(self) -> Driver:
        return Driver(self.plan, self.spaces, self.rig.events, self.journal)

    def set_up(self, node: Node) -> None:
        """Run the user's steps, start the servers, and note the node's settings."""
        plan, experiment, exports = self.plan, self.experiment, self.experiment.exports
        self.rig.load(node.name)
        scripts = []
        for number, step in enumerate(experiment.prepare, 1):
            if step.node == node.name:
                log = f"out/prepare-{number}.txt"
                if step.undo:
                    scripts.append(add_undo(f"1-prepare-{number:03}", exports + shlex.join(step.undo)))
                failed = f'fail "prepare step {number} ended with status $? ($(tail -n 1 {log}))"'
                scripts.append(f"({exports}{shlex.join(step.command)}) >{log} 2>&1 || {failed}")
        scripts += [FTRACE_STILL_ON] if scripts and node.spec.trace else []
        for load in (load for load in plan.loads if load.server == node.name):
            unchecked = load is plan.workload and self.ports_unchecked
            scripts += portcheck.listen(plan) if unchecked else _start_server(load)
        if plan.clock_probes and node.name == plan.workload.server:
            scripts += self._start_probe_server()
        devices = [name for name, link in node.facts.links.items() if link.is_nic] + node.taps
        taps = {nic.device for domain in node.facts.domains for nic in domain.nics}
        crossed = [name for on, name in plan.devices if on == node.name and name in (*devices, *taps)]
        looking = environment_script(devices, crossed)
        # Where none of the user's commands runs, an earlier run has seen all that there is to see.
        seen = None if self.rig.runs_commands(node.name) else self.rig.settings.get((node.name, looking))
        output = self.spaces[node.name].run(*scripts, "" if seen else looking)
        seen = self.rig.settings[node.name, looking] = seen or output
        self.environments[node.name] = parse_environment(
            self.rig.versions[node.name] + seen, node.facts.domains
        )

    def _start_probe_server(self) -> list[str]:
        load, port = self.plan.workload, self.experiment.probe_port
        address = bind_address(self.plan.nodes[load.server], load.address)
        return serve("probe-server", f"exec ./{PROBE} serve {address} {port}", ("udp", port))

    @property
    def _ends(self) -> tuple[str, ...]:
        return self.plan.workload.client, self.plan.workload.server, self.plan.workload.address

    @property
    def ports_unchecked(self) -> bool:
        return self.plan.port_check and (*self._ends, *self.plan.workload.doors) not in self.rig.open_ports

    def check_ports(self) -> None:
        """Then the workload's server takes the place of the probe's."""
        portcheck.check(self.plan, self.spaces)
        load = self.plan.workload
        self.rig.open_ports.add((*self._ends, *load.doors))
        self.spaces[load.server].run(*portcheck.stop_listening(self.plan), *_start_server(load))

    def probe(self) -> None:
        """An earlier run's probe holds, unless the preparation has changed how devices treat a frame."""
        framing = (
            (name, *setting)
            for name, settings in self.environments.items()
            for setting in settings.items()
            if setting[0].startswith(("MTU ", "offloads "))
        )
        key = (*self._ends, self.experiment.carry, *sorted(framing))
        if key not in self.rig.paths:
            self.rig.paths[key] = self._probe()
        self.path = self.rig.paths[key]
        if self.path.reason:
            self.journal.note(f"the wire goes by key, since the path probe failed: {self.path.reason}")
            return
        for node in self.plan.traced:
            if untried := [device for device in node.uplinks if device not in self.path.wire[node.name]]:
                self.journal.note(f"{node.name}: no probe left by {', '.join(untried)}, which goes by key")

    def _probe(self) -> Outcome:
        self.journal.step("probing the path")
        doubts = (merging_in_hardware(node, self.environments[node.name]) for node in self.plan.traced)
        if doubt := next(filter(None, doubts), None):
            return Outcome(doubt, {})
        if not self.plan.clock_probes:
            self.spaces[self.plan.workload.server].run(*self._start_probe_server())
        return probe_path(self.plan, self.spaces)

    def start_recorder(self, node: Node, capture: str, *before: str) -> None:
        words = [f"./{RECORDER}", "--force", "-o", capture]
        words += self.plan.recorder_args(node, self.path.wire.get(node.name, []))
        self.spaces[node.name].run(*before, start_recorder("recorder", words))

    def stop_recorder(self, node: Node) -> None:
        space = self.spaces[node.name]
        status = space.run(
            "[ -e jobs/recorder.pid ] || exit 0",
            "stop_job recorder TERM 1200",
            "stop_job xentrace INT 300",
            'job_ended recorder && read -r status <jobs/recorder.status && echo "$status" || echo killed',
            "tail -n 1 out/recorder.txt",
        ).split("\n")
        if status[0] not in ("", "0"):
            self.journal.error(f"{node.name}: recorder ended with status {status[0]} ({status[1]})")
        elif counted := re.search(r": (\d+) packets", status[1] if status[0] else ""):
            self.packets[node.name] = int(counted[1])

    def overhead_period(self, traced: bool) -> NDArray[np.int64]:
        self.journal.step(f"overhead: a period {'with' if traced else 'without'} tracing")
        recording = self.plan.traced if traced else []
        side_by_side(lambda node: self.start_recorder(node, "period.tcap"), recording)
        self.new_driver().drive()
        side_by_side(self.stop_recorder, recording)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, FULL_LOG)
            path.write_text(self.spaces[self.plan.workload.client].run(f"cat out/{FULL_LOG}"))
            log = read_full_log(path)
        return log.rx_ns - log.tx_ns

    def record(self) -> None:
        plan, load = self.plan, self.plan.workload

        def start(node: Node) -> None:
            scripts = []
            if plan.records_xen(node):
                command = f"exec xentrace -D -e {xentrace_mask(node.facts)} out/{node.name}.xentrace"
                scripts.append(start_job("xentrace", command))
            if plan.flight_recorder:
                scripts.append(f": >{OUTLIVE}")
                if load.spec.tool != "command" or "duration" in load.spec.model_fields_set:
                    wait = f"sleep {load.seconds + OUTLIVE_SECONDS:.0f}"
                    scripts.append(
                        start_job("deadline", f"{wait}; . ./jobs.sh; rm jobs/deadline.pid; abandon")
                    )
            if node.spec.trace:
                self.start_recorder(node, f"out/{node.name}.tcap", *scripts)
            else:
                self.spaces[node.name].run(*scripts)

        side_by_side(start, plan.nodes.values())
        if plan.clock_probes:
            rate = min(CLOCK_PROBES_PER_SECOND * self.experiment.sample, 2000)
            command = f"exec ./{PROBE} clock {load.address} {self.experiment.probe_port} {rate}"
            self.spaces[load.client].run(start_job("clock-probes", command))

    @contextlib.contextmanager
    def _whatever_happens(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.journal.error(str(error))

    def _reachable(self) -> list[Node]:
        return [self.plan.nodes[name] for name in self.rig.reachable]

    def stop(self) -> None:
        """End the traffic, and then the recorders, so that no journey is cut short. Collect each node."""
        load = self.plan.workload
        if not self.spaces[load.client].lost and (self.driver.exit_status is None or self.plan.clock_probes):
            with self._whatever_happens():
                self.spaces[load.client].run(
                    f"stop_job {load.job} {load.stop_signal}", "stop_job clock-probes"
                )

        def stop_one(node: Node) -> None:
            with self._whatever_happens():
                self.stop_recorder(node)
            if node.name in self.rig.reachable:
                self.collect(node)

        side_by_side(stop_one, self._reachable())

    def collect(self, node: Node) -> None:
        space = self.spaces[node.name]
        try:
            space.collect(functools.partial(runfolder.destination, self.out, node.name))
        except (UserError, OSError) as error:
            self.rig.stranded.add(node.name)
            self.journal.error(
                f"{error}; {node.name}'s files stay in {space.folder}/out there, for `timecapsule collect`"
            )

    def finish(self, last: bool) -> None:
        """After a run that went wrong, the next one starts from nodes that were put back wholly."""

        def start_over(node: Node) -> None:
            with self._whatever_happens():
                for line in self.spaces[node.name].start_over():
                    self.journal.error(f"{node.name}: {line}")

        if self.claimed:
            if last:
                self.journal.step("collecting the captures, and putting the nodes back")
            self.stop()
        if not (last or self.interrupted or self.journal.errors):
            side_by_side(start_over, self._reachable())
            while not self.rig.events.empty():  # or the next run would take them for its own
                self.rig.events.get()
        if last or self.interrupted or self.journal.errors:
            for problem in self.rig.put_back():
                self.journal.error(problem)

    def judge(self) -> None:
        """A run that did not measure has failed, whatever its programs' exit statuses."""
        for load in self.plan.loads:
            if failure := verdict.failure(load, self.out):
                self.journal.error(failure)
        if not self.journal.errors and self.packets and not any(self.packets.values()):
            self.journal.error(
                f"no packet on any node matched the filter {self.plan.filter!r}; "
                "check 'address', 'port' and 'filter'"
            )

    def write_manifest(self, status: str) -> dict[str, Any]:
        plan = self.plan
        manifest = {
            **origin(),
            "started": self.started,
            "finished": None if status == "running" else now(),
            "status": status,
            "checks": plan.remarks,
            "errors": self.journal.errors,
            "notes": self.journal.notes,
            "experiment": self.experiment.model_dump(mode="json"),
            "filter": plan.filter,
            "clock_probe_port": self.experiment.probe_port if plan.clock_probes else None,
            "workload": {**plan.workload.describe(), "exit_status": self.driver.exit_status},
            "background": [
                {**load.describe(), "start_s": None, "stop_s": None, **self.driver.times.get(load.job, {})}
                for load in plan.background
            ],
            "path": [runfolder.describe_device(plan.nodes[node], name) for node, name in plan.devices],
            "path_probe": (
                {"passed": not self.path.reason, "reason": self.path.reason} if plan.path_probe else None
            ),
            "self_test": {node.name: selftest.has_passed(node.facts) for node in plan.traced},
            "armed_uplinks": self.path.wire,
            "triggers": self.driver.triggers,
            "overhead": self.overhead,
            "nodes": {
                name: runfolder.describe_node(
                    self.out, node, self.spaces[name].folder, self.environments.get(name, {})
                )
                for name, node in plan.nodes.items()
            },
        }
        write_manifest(self.out, manifest)
        return manifest

    def claim_folder(self, force: bool) -> None:
        runfolder.claim(self.out, force)
        self.folder_lock.enter_context(runfolder.held(self.out))
        self.claimed = True
        self.write_manifest("running")
