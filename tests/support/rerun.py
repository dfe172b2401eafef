# SPDX-License-Identifier: MIT
"""Runs scenarios in a quarter of the time that `lab run` takes, for tests that need a hundred runs.

The commands are those of `run`'s own plan. What is saved is done once here: surveying the nodes, and
bringing them the modules and the recorder. Only the captures are kept.
"""

import json
import shlex

from tests.support.tracing import equip
from timecapsule.cli.experiment.connect import reach
from timecapsule.cli.experiment.plan import make_plan
from timecapsule.cli.run.runner import XENTRACE_MASK, RunOptions


def _job(script):
    return f"setsid sh -c {shlex.quote(script)} >>log 2>&1 </dev/null & echo $! >>jobs"


class Rerunner:
    def __init__(self, lab):
        self.lab, self.facts = lab, {}
        self.options = RunOptions(lab.ssh_config, lab.modules())
        equip(lab)

    def close(self):
        self.lab.unload_modules()

    def _plan(self, scenario):
        experiment = self.options.apply(scenario.experiment)
        if set(experiment.nodes) - set(self.facts):
            with reach(experiment) as (_, facts):
                self.facts |= facts
        return make_plan(experiment, {name: self.facts[name] for name in experiment.nodes})

    def _set_up(self, plan, name):
        node = plan.nodes[name]
        lines = ["set -e; rm -rf /tmp/run; mkdir -p /tmp/run/out; cd /tmp/run; : >jobs"]
        lines += [
            f"{shlex.join(step.command)} >>log" for step in plan.experiment.prepare if step.node == name
        ]
        servers = [load for load in plan.loads if load.server == name and load.server_command]
        lines += [_job(load.script(load.server_command)) for load in servers]
        if plan.records_xen(node):
            lines.append(_job(f"exec xentrace -D -e {XENTRACE_MASK} out/{name}.xentrace"))
        if node.spec.trace:
            arguments = shlex.join(plan.recorder_args(node, node.uplinks))
            lines.append(f"recorder -o out/{name}.tcap --daemon pid {arguments} 2>>log")
        self.lab.run(name, "\n".join(lines), timeout=120)

    def _load(self, plan, name):
        lines = ["cd /tmp/run"]
        for load in plan.background:
            if load.client == name:
                lines.append(
                    _job(f"sleep {load.spec.start}\n" * bool(load.spec.start) + load.script(load.command))
                )
        if plan.workload.client == name:
            lines.append(plan.workload.script(plan.workload.command))
        if lines[1:]:
            self.lab.run(name, "\n".join(lines), timeout=120)

    def _finish(self, plan, name, out):
        undo = [load.spec.undo for load in plan.background if load.client == name]
        undo += [step.undo for step in reversed(plan.experiment.prepare) if step.node == name]
        lines = ["cd /tmp/run; [ ! -e pid ] || { read pid <pid; kill $pid; }"]
        lines.append("while read job; do kill -TERM -$job; done <jobs 2>/dev/null")
        lines.append("while read job; do while kill -0 -$job; do sleep 0.1; done; done <jobs 2>/dev/null")
        lines += [shlex.join(command) for command in undo if command]
        self.lab.run(name, "\n".join([*lines, "while [ -e pid ]; do sleep 0.1; done"]), timeout=120)
        node = plan.nodes[name]
        for suffix in ["tcap"] * node.spec.trace + ["xentrace"] * plan.records_xen(node):
            self.lab.pull(name, f"/tmp/run/out/{name}.{suffix}", out / f"captures/{name}.{suffix}")

    def __call__(self, scenario, out):
        lab, plan = self.lab, self._plan(scenario)
        (out / "captures").mkdir(parents=True)
        (out / "manifest.json").write_text(json.dumps({"clock_probe_port": None}))
        lab.each(lambda name: self._set_up(plan, name), plan.nodes)
        lab.wire(**vars(scenario.wire))
        lab.each(lambda name: self._load(plan, name), plan.nodes)
        lab.wire()
        lab.each(lambda name: self._finish(plan, name, out), plan.nodes)
