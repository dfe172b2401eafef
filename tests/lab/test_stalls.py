# SPDX-License-Identifier: MIT
"""Stacks and exits on real kernels. tests/support/stalls.py has the table of scenarios."""

from dataclasses import replace

import numpy as np
import pytest

import timecapsule
from tests.support.faults import Fault, findings_of
from tests.support.lab import HOST_NODES, KVM, KVM_612, XEN, on, run_in
from tests.support.stalls import CASES, Stall
from tests.support.tracing import KASAN, NEWEST, equip, recording, records_of, status
from tests.support.variants import load_program
from timecapsule.analysis.formats.capture import read_capture
from timecapsule.analysis.formats.records import Type
from timecapsule.cli.run.scenarios import find_scenario, run_scenario

RUNS, WRONG_AT_MOST = 10, 1
HOST = "host-a"
CONTEXTS = {
    "interrupts": "with interrupts off",
    "softirqs": "with softirqs off",
    "preemption": "that did not give way",
    "timer": "in the timer stall_timer",
    "work": "in the work item stall_work",
    "hrtimer": "in the interrupt handler stall_hrtimer",
}


@pytest.fixture
def used_nodes():
    return [HOST]


def stalled(lab, folder, how):
    """A run between the hosts while programs/stall.c holds the server's CPU in that way."""
    switch = "echo {} >/sys/module/stall/parameters/how"
    prepare = [{"node": HOST, "command": switch.format(how), "undo": switch.format("none")}]
    workload = {"tool": "sockperf", "client": "host-b", "server": HOST, "duration": "5s", "rate": 23}
    return run_in(lab, folder / how, nodes=HOST_NODES, workload=workload, prepare=prepare, path_probe=False)


def objection(run, how):
    fault = Fault("kernel-busy", HOST, culprit=f"stall_{how}( in .*)?", size_ms=120)
    return Stall(fault, CONTEXTS[how]).objection(findings_of(run))


def test_a_cpu_with_interrupts_off_is_found_by_name_and_no_address_is_written(scratch_lab, tmp_path):
    load_program(scratch_lab, HOST, "stall")
    run = stalled(scratch_lab, tmp_path, "interrupts")
    assert not objection(run, "interrupts")
    records = records_of(read_capture(run / f"captures/{HOST}.tcap"))
    records = records[np.isin(records["type"], (Type.EVENT, Type.NAME))]
    # The kernel's text and its modules' lie in the top 2 GiB, and its memory from the middle up.
    words = np.r_[records["id"], records["c"]].astype(np.uint64)
    assert not ((words >> 47 == 0x1FFFF) & (words != 2**64 - 1)).any()


@on(soak=(KVM, KVM_612, NEWEST, XEN))
def test_each_context_is_named(scratch_lab, tmp_path):
    load_program(scratch_lab, HOST, "stall")
    wrong = {how: objection(stalled(scratch_lab, tmp_path, how), how) for how in CONTEXTS}
    assert not any(wrong.values()), wrong


@on(soak=(replace(KASAN, links=1, host_cpus=1),))
@pytest.mark.timeout(2400)
def test_stacks_are_taken_safely_in_each_context(scratch_lab, tmp_path):
    """With the least `late`, all is late here. The fixtures fail the test on any warning from the kernel."""
    lab, nodes = scratch_lab, [HOST, "guest-a"]
    load_program(lab, HOST, "stall")
    lab.load_modules(nodes)
    equip(lab, nodes)
    each = "echo $how >/sys/module/stall/parameters/how; ping -c 8 -i 0.2 -W 30 10.0.0.11"
    with recording(lab, tmp_path, dict.fromkeys(nodes, "--late 50us")) as run:
        lab.run(HOST, f"for how in {' '.join(CONTEXTS)} none; do {each}; done", timeout=900)
        lab.run(HOST, "ip neighbour flush all; lab-guest pause guest-a; lab-guest resume guest-a")
        lab.run(HOST, "ping -c 2 -W 30 10.0.0.11", timeout=300)
    host = run.trace.nodes[HOST]
    seen = {name for stack in run.at(HOST, "cpu.sample")["id"].tolist() for name in host.stack(stack)}
    assert {f"stall_{how}" for how in CONTEXTS} <= seen
    assert all(host.hits[point] for point in ("thread.slept", "vcpu.outside", "neighbour.sought"))
    assert run.trace.nodes["guest-a"].hits["cpu.sample"]


@pytest.mark.soak
def test_a_crowd_of_sleepers_gets_only_its_share_of_stacks(equipped_lab, tmp_path):
    lab, seconds = equipped_lab, 3
    lab.load_modules([HOST])
    crowd = f"""import threading, time
def nap(end=time.monotonic() + {seconds}):
    while time.monotonic() < end: time.sleep(0.02)
for _ in range(40): threading.Thread(target=nap).start()"""
    with recording(lab, tmp_path, {HOST: "--late 50us"}) as run:
        lab.run(HOST, "ping -c 3 -i 0.2 10.0.0.11; python3 -IS -", input=crowd.encode())
        skipped = status(lab, HOST)["stacks_skipped"]
    allowed = 5 * (32 + 100 * run.trace.duration_ns / 1e9)
    assert skipped > 0 and 100 < len(run.at(HOST, "thread.slept")) <= allowed


@pytest.mark.soak
def test_no_stacks_takes_none_and_says_less(lab, tmp_path):
    scenario = find_scenario("long-ruleset")
    scenario = replace(scenario, experiment=scenario.experiment.model_copy(update={"stacks": False}))
    run_scenario(lab, scenario, tmp_path, report=False)
    assert not timecapsule.load(tmp_path).nodes["host-b"].hits.get("cpu.sample")
    assert findings_of(tmp_path)[0].cause == "unexplained"


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("lab_config", "name"), [pytest.param(find_scenario(name).config, name, id=name) for name in CASES]
)
def test_nine_runs_in_ten_are_right(lab, tmp_path, name):
    wrong = {}
    for number in range(RUNS):
        run_scenario(lab, find_scenario(name), tmp_path / str(number), report=False)
        wrong[number] = CASES[name].objection(findings_of(tmp_path / str(number)))
    assert sum(map(bool, wrong.values())) <= WRONG_AT_MOST, wrong
