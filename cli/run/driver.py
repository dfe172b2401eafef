# SPDX-License-Identifier: MIT
"""The measured part of a run: the workload, background loads at their times, and the nodes' events."""

import contextlib
import math
import queue
import shlex
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from timecapsule.cli.experiment.file import Background
from timecapsule.cli.experiment.plan import Plan
from timecapsule.cli.experiment.workloads import Load
from timecapsule.cli.node.shell import NodeLost, last_line
from timecapsule.cli.node.workspace import Event, Workspace, add_undo, start_job
from timecapsule.cli.run.journal import Journal
from timecapsule.errors import UserError

RECONNECT_SECONDS = 2
# A benchmark that overruns its duration by this much has hung.
OVERRUN_SECONDS = 60


@dataclass
class Driver:
    plan: Plan
    spaces: Mapping[str, Workspace]
    events: queue.Queue[Event]
    journal: Journal
    exit_status: int | None = None
    times: dict[str, dict[str, float]] = field(default_factory=dict)  # of background loads, by job
    triggers: list[dict[str, Any]] = field(default_factory=list)
    _began: float = 0.0
    _over: threading.Event = field(default_factory=threading.Event)
    _tasks: list[Future[None]] = field(default_factory=list)

    def drive(self, during: Callable[[], None] | None = None) -> None:
        """Start the workload, and return when it and all that goes with it have ended."""
        load = self.plan.workload
        self.spaces[load.client].run(start_job(load.job, load.script(load.command)))
        self._began = time.monotonic()
        with ThreadPoolExecutor(max_workers=256) as self._pool:
            try:
                self._tasks += [self._pool.submit(self._background, other) for other in self.plan.background]
                self._tasks += [self._pool.submit(during)] if during else []
                self._await_workload()
            finally:
                self._over.set()
        for task in self._tasks:
            task.result()
        while not self.events.empty():
            if (event := self.events.get()).kind == "exit":
                self._job_ended(event)

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._began, 3)

    def _await_workload(self) -> None:
        load = self.plan.workload
        is_command = load.spec.tool == "command"
        limit = load.seconds + OVERRUN_SECONDS + self.plan.experiment.node_timeout
        if is_command:
            limit = load.seconds if "duration" in load.spec.model_fields_set else math.inf
        while self.exit_status is None:
            try:
                self._handle(self.events.get(timeout=min(3600, max(0, limit - self._elapsed()))))
            except queue.Empty:
                if self._elapsed() < limit:
                    continue
                self.spaces[load.client].run(f"stop_job {load.job} {load.stop_signal}")
                if not is_command:
                    raise UserError(
                        f"{load.client}: {load.spec.tool} hung; check that it reaches {load.address}"
                    ) from None
                return
        if self.exit_status:
            failure = self._failure(Event(load.client, "exit", load.job, self.exit_status))
            unanswered = (load.spec.tool, self.exit_status) == ("ping", 1)
            raise UserError(failure + unanswered * f"; {load.address} does not answer, so check its firewall")

    def _handle(self, event: Event) -> None:
        if event.kind == "exit":
            load = self.plan.workload
            if event.job == load.server_job and load.doors:  # a benchmark would wait for it to the end
                raise UserError(
                    f"{self._failure(event)}, so nothing answers at {load.address} port {load.port}"
                )
            self._job_ended(event)
        elif event.kind == "trigger":
            self.triggers.append({"node": event.node, "time_s": self._elapsed()})
            self.journal.step(f"{event.node}: trigger; saving the window on all nodes")
            for node in self.plan.traced:
                if node.name != event.node:
                    self._pool.submit(self._save_window, self.spaces[node.name])
        elif event.kind == "lost" and self.plan.flight_recorder:
            self.journal.note(f"{event.node}: the connection was lost after {self._elapsed():.0f} s")
            self._pool.submit(self._reconnect, self.spaces[event.node])
        elif event.kind == "lost":
            space = self.spaces[event.node]
            space.lost = True
            raise NodeLost(
                f"{event.node}: stopped answering in mid-run (it died, or the connection was lost); "
                f"what it captured is in {space.folder}/out there, for `timecapsule collect`"
            )

    def _job_ended(self, event: Event) -> None:
        if event.job == self.plan.workload.job:
            self.exit_status = event.status
        elif event.status:
            self.journal.error(self._failure(event))

    def _failure(self, event: Event) -> str:
        said = "no message"
        with contextlib.suppress(UserError):
            said = last_line(self.spaces[event.node].run(f"tail -n 5 out/{event.job}.txt"))
        job = "the workload" if event.job == self.plan.workload.job else event.job
        return f"{event.node}: {job} ended with status {event.status} ({said})"

    def _save_window(self, space: Workspace) -> None:
        try:
            space.run("signal_job recorder USR1")
        except UserError:
            self.journal.note(f"{space.name}: out of reach at a trigger, so it lacks that window")

    def _reconnect(self, space: Workspace) -> None:
        while not self._over.wait(RECONNECT_SECONDS):
            with contextlib.suppress(UserError):
                space.run("true")
                space.lost = False
                space.watch()
                self.journal.step(f"{space.name}: connected again")
                return

    def _background(self, load: Load) -> None:
        spec, space = load.spec, self.spaces[load.client]
        assert isinstance(spec, Background)
        if self._over.wait(spec.start):
            self.journal.note(f"{load.job} never started, since the workload ended before {spec.start:g} s")
            return
        step = f"9-{load.job}"
        times = self.times[load.job] = {}
        try:
            undo = add_undo(step, load.exports + shlex.join(spec.undo)) if spec.undo else ""
            space.run(undo, start_job(load.job, load.script(load.command)))
            times["start_s"] = self._elapsed()
            self._over.wait(None if spec.stop is None else max(0, spec.stop - self._elapsed()))
            times["stop_s"] = self._elapsed()
            if not space.lost and (
                left := space.run(f"stop_job {load.job} {load.stop_signal}", f"undo {step}")
            ):
                self.journal.error(f"{load.client}: {left.strip()}")
        except UserError as error:
            self.journal.error(str(error))
