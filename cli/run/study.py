# SPDX-License-Identifier: MIT
"""A study from end to end: its runs in their order, on nodes that are surveyed, loaded and probed once."""

import contextlib
import itertools
import shlex
import time
from dataclasses import replace
from pathlib import Path

from timecapsule.analysis.formats import study as files
from timecapsule.analysis.formats.manifest import read_manifest
from timecapsule.analysis.formats.study import EARLIER, RUNS, Planned, StudyFile, describe_settings
from timecapsule.analysis.units import counted, format_seconds
from timecapsule.cache import digest
from timecapsule.cli.experiment.connect import reach
from timecapsule.cli.experiment.design import Design
from timecapsule.cli.experiment.file import Experiment
from timecapsule.cli.experiment.loading import PATH_KEYS
from timecapsule.cli.experiment.plan import Plan
from timecapsule.cli.node.shell import side_by_side
from timecapsule.cli.run import runfolder
from timecapsule.cli.run.journal import Journal
from timecapsule.cli.run.recovery import recover
from timecapsule.cli.run.rig import Rig
from timecapsule.cli.run.runner import RunOptions, analyse, carry_out, plan_on
from timecapsule.cli.run.steps import Run, now, origin
from timecapsule.errors import UserError

_REACHING = {*PATH_KEYS, "node_timeout", "work_dir", "self_test"}


def _rig_of(experiment: Experiment) -> str:
    """Cells can share a rig where this is the same."""
    nodes = {name: spec.model_dump(exclude={"record_args"}) for name, spec in experiment.nodes.items()}
    return f"{nodes} {experiment.model_dump_json(include=_REACHING)}"


def describe_study(design: Design, options: RunOptions) -> str:
    """Look at the nodes, change nothing, and list the runs and what the first would do."""
    experiments, first = [options.apply(cell.experiment) for cell in design.cells], design.runs[0]
    with reach(experiments[first.cell]) as cluster:
        plans = {cell: plan_on(cluster, experiments[cell]) for cell in _sharing(experiments, first.cell)}
    lines = [f"run {run.name}: {_label(design, run)}" for run in design.runs]
    return "\n".join([*lines, f"In run {first.name}:", plans[first.cell].describe()])


def _sharing(experiments: list[Experiment], cell: int) -> list[int]:
    rig = _rig_of(experiments[cell])
    return [other for other, experiment in enumerate(experiments) if _rig_of(experiment) == rig]


def _label(design: Design, run: Planned) -> str:
    return describe_settings(design.cells[run.cell].settings | {files.REPEAT: run.repeat})


def _described(design: Design) -> StudyFile:
    # How the nodes are reached may change before a study goes on. What they do may not.
    what = (
        cell.experiment.model_dump_json(exclude=_REACHING, exclude_defaults=True) for cell in design.cells
    )
    return StudyFile.model_validate(
        origin()
        | {"started": now(), "seed": design.seed, "vary": design.vary, "experiments": digest(*what)}
        | {"cells": [cell.settings for cell in design.cells], "runs": design.runs}
    )


def _going_on(out: Path, study: StudyFile) -> StudyFile:
    saved = files.read_study(out)
    same = (saved.experiments, saved.cells) == (study.experiments, study.cells)
    if not same or saved.runs != study.runs[: len(saved.runs)]:
        raise UserError(
            f"{out}: holds a study of other experiments, another seed or more repeats; give -o a new name, "
            "or --force to replace it"
        )
    return saved.model_copy(update={"runs": study.runs})


class _Study:
    def __init__(self, design: Design, out: Path, options: RunOptions) -> None:
        self.design, self.out, self.journal = design, out, Journal()
        self.options = replace(options, force=False)
        self.experiments = [options.apply(cell.experiment) for cell in design.cells]
        self.connections = contextlib.ExitStack()
        self.rig: Rig | None = None
        self.plans: dict[int, Plan] = {}
        """Of the cells that the rig serves."""
        self.failed: dict[str, str] = {}

    def status(self, run: Planned) -> str:
        return read_manifest(self.out / RUNS / run.name)[1].status

    def set_aside(self, run: Planned) -> None:
        """Keep what there is of a run that did not finish, with what its nodes still have of it."""
        folder = self.out / RUNS / run.name
        if self.status(run) == "running":
            for error in recover(folder, self.experiments[run.cell].ssh_config).errors:
                self.journal.step(error)
        if folder.exists():
            (self.out / EARLIER).mkdir(exist_ok=True)
            names = (self.out / EARLIER / f"{run.name}.{number}" for number in itertools.count(1))
            folder.rename(next(name for name in names if not name.exists()))

    def stand_up(self, cell: int) -> Rig:
        """A rig that serves this cell."""
        if self.rig and self.rig.standing and cell in self.plans:
            return self.rig
        self.put_back()
        self.journal.step(f"checking {', '.join(self.experiments[cell].nodes)}")
        cluster = self.connections.enter_context(reach(self.experiments[cell]))
        self.plans = {
            each: plan_on(cluster, self.experiments[each]) for each in _sharing(self.experiments, cell)
        }
        for remark in self.plans[cell].remarks:
            self.journal.note(remark)
        self.rig = Rig(list(self.plans.values()), cluster.shells, self.journal)
        self.rig.build()
        self.journal.step("loading the modules")
        side_by_side(self.rig.load, self.rig.spaces)
        return self.rig

    def put_back(self) -> None:
        with self.connections:
            for problem in self.rig.put_back() if self.rig else []:
                self.journal.error(problem)

    def make(self, runs: list[Planned]) -> None:
        began = time.monotonic()
        for done, planned in enumerate(runs):
            rig, journal = self.stand_up(planned.cell), Journal(self.journal)
            left = (time.monotonic() - began) / max(done, 1) * (len(runs) - done)
            journal.step(
                f"run {planned.name} of {len(self.design.cells) * self.design.repeats}: "
                + _label(self.design, planned)
                + f"; about {format_seconds(left)} to go" * (done > 1)
            )
            run = Run(self.plans[planned.cell], rig, self.out / RUNS / planned.name, journal)
            for note in run.plan.notes:
                journal.note(note)
            carry_out(run, self.options, alone=False)
            if run.interrupted:
                raise KeyboardInterrupt
            if journal.errors:
                self.failed[planned.name] = " | ".join(journal.errors)
                journal.step(f"run {planned.name} failed: {self.failed[planned.name]}")


def run_study(design: Design, out: Path, options: RunOptions) -> None:
    """Make the runs that `out` still lacks. A run that fails is kept and told, and the others go on."""
    described, study = _described(design), _Study(design, out, options)
    journal, going_on = study.journal, files.is_study(out) and not options.force
    again = (
        f"the same command with `-o {shlex.quote(str(out))}` and no --force makes the runs that are missing"
    )
    runfolder.check_free(out, options.force or going_on)
    with contextlib.ExitStack() as held:
        held.callback(study.put_back)
        if going_on:
            described = _going_on(out, described)
        else:  # nothing is replaced until the nodes are known to work
            study.stand_up(design.runs[0].cell)
            runfolder.claim(out, options.force)
        held.enter_context(runfolder.held(out))
        files.write_study(out, described)
        if options.source:
            (out / "experiment.toml").write_bytes(options.source.read_bytes())
        runs = [run for run in design.runs if study.status(run) != "complete"]
        journal.step(f"going on, with {counted(len(runs), 'run')} to make" if going_on else design.describe())
        try:
            for run in runs:
                study.set_aside(run)
            study.make(runs)
        except UserError as error:
            journal.error(f"{error} | {again}")
        except KeyboardInterrupt:
            journal.step(again)
            raise
    if study.failed:
        (name, why), *_ = study.failed.items()
        journal.error(f"{counted(len(study.failed), 'run')} failed, first {name} ({why}); {again}")
    if options.report and any(study.status(run) == "complete" for run in design.runs):
        analyse(out, journal)
    if journal.errors:
        raise UserError(" | ".join(journal.errors))
