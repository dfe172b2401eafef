# SPDX-License-Identifier: MIT
"""One run from end to end: check, load, probe, record, run, collect, put back, report."""

import functools
import shlex
import subprocess
import sys
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timecapsule.analysis.formats.study import is_study
from timecapsule.cli.experiment.connect import Cluster, reach
from timecapsule.cli.experiment.file import Experiment
from timecapsule.cli.experiment.plan import Plan, make_plan
from timecapsule.cli.experiment.workloads import refuse_ipv6
from timecapsule.cli.node.shell import Shell, last_line, side_by_side
from timecapsule.cli.run import overhead, runfolder
from timecapsule.cli.run.journal import Journal
from timecapsule.cli.run.rig import Rig
from timecapsule.cli.run.steps import Run
from timecapsule.errors import UserError


@dataclass
class RunOptions:
    """The three paths take the place of the file's keys of the same names."""

    ssh_config: Path | None = None
    modules: Path | None = None
    recorder: Path | None = None
    during: Callable[[Mapping[str, Shell]], None] | None = None  # called as the workload starts
    force: bool = False
    report: bool = True
    overhead_pairs: int = 0
    source: Path | None = None  # the experiment's file, to be kept with the run

    def apply(self, experiment: Experiment) -> Experiment:
        paths = {key: getattr(self, key) for key in ("ssh_config", "modules", "recorder")}
        return experiment.model_copy(update={key: path.absolute() for key, path in paths.items() if path})


def _execute(run: Run, options: RunOptions, alone: bool) -> None:
    plan, load = run.plan, run.plan.workload
    say = run.journal.step if alone else lambda _: None
    if options.overhead_pairs and not load.full_log:
        raise UserError("--overhead needs each round trip; use sockperf's ping-pong or under-load")
    source = options.source.read_bytes() if options.source else None
    if alone:
        run.rig.build()
    else:  # a study keeps a record of a run that fails to start too
        run.claim_folder(options.force)
    say("loading the modules and starting the servers")
    side_by_side(run.set_up, plan.nodes.values())
    if run.ports_unchecked:
        run.check_ports()
    if plan.path_probe:
        run.probe()
    if options.overhead_pairs:
        run.overhead = overhead.measure(run.overhead_period, options.overhead_pairs)
    say("starting the recorders")
    run.record()
    if alone:
        run.claim_folder(options.force)
    if source:
        (run.out / "experiment.toml").write_bytes(source)
    say(f"{load.client}: {textwrap.shorten(shlex.join(load.command), 160)}")
    run.driver.drive(options.during and functools.partial(options.during, run.rig.shells))


def carry_out(run: Run, options: RunOptions, alone: bool) -> dict[str, Any]:
    """Returns the manifest. What went wrong is in the journal. In a study, the rig is loaded and stays so."""
    with run.folder_lock:
        try:
            _execute(run, options, alone)
        except UserError as error:
            run.journal.errors.insert(0, str(error))
        except KeyboardInterrupt:
            run.interrupted = True
        finally:
            run.finish(last=alone)
        if run.claimed and not run.interrupted:
            run.judge()
        status = "interrupted" if run.interrupted else "failed" if run.journal.errors else "complete"
        return run.write_manifest(status) if run.claimed else {}


def analyse(out: Path, journal: Journal) -> None:
    for name in ("report",) if is_study(out) else ("calibrate", "report"):
        output = None if name == "report" else subprocess.DEVNULL
        journal.step(f"timecapsule {name} {shlex.quote(str(out))}")
        command = [sys.executable, "-m", "timecapsule.cli.main", name, str(out.absolute())]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True, errors="replace")
        if done.returncode:
            journal.error(last_line(done.stderr).removeprefix("timecapsule: "))
            return
        sys.stderr.write(done.stderr)


def plan_on(cluster: Cluster, experiment: Experiment) -> Plan:
    plan = make_plan(experiment, cluster.facts)
    for load in (load for load in plan.loads if load.spec.tool == "sockperf" and ":" in load.address):
        for name in (load.client, load.server):
            refuse_ipv6(name, cluster.shells[name].run("sockperf --version 2>&1; true"), load.address)
    return plan


def describe_run(experiment: Experiment) -> str:
    """Look at the nodes, change nothing, and say what a run would do."""
    with reach(experiment) as cluster:
        return plan_on(cluster, experiment).describe()


def run_experiment(experiment: Experiment, out: Path, options: RunOptions | None = None) -> dict[str, Any]:
    """Returns the manifest. After a failure or Ctrl-C, what was captured is kept and reported first."""
    options = options or RunOptions()
    experiment, journal = options.apply(experiment), Journal()
    runfolder.check_free(out, options.force)
    journal.step(f"checking {', '.join(experiment.nodes)}")
    with reach(experiment) as cluster:
        plan = plan_on(cluster, experiment)
        run = Run(plan, Rig([plan], cluster.shells, journal), out, journal)
        for remark in plan.remarks:
            journal.step(remark)
        for note in plan.notes:
            journal.note(note)
        try:
            manifest = carry_out(run, options, alone=True)
        finally:
            run.rig.let_go()
    if options.report and run.claimed and any(out.glob("captures/*.tcap")):
        analyse(out, journal)
    if run.overhead:
        print(overhead.describe(run.overhead))
    if journal.errors:
        raise UserError(" | ".join(journal.errors))
    if run.interrupted:
        raise KeyboardInterrupt
    return manifest
