# SPDX-License-Identifier: MIT
"""Real faults, live, and what the report makes of them. tests/support/faults.py has the table."""

from dataclasses import replace

import pytest

import timecapsule
from tests.support.faults import FAULTS, config_of, expected, findings_of, keep_guests, variant
from tests.support.lab import KVM, on
from timecapsule.analysis.study.compare import Comparison
from timecapsule.analysis.study.sides import side
from timecapsule.analysis.summary.selection import Selection
from timecapsule.cli.run.scenarios import find_scenario, run_scenario
from timecapsule.lab.relay import Wire

RUNS, WRONG_AT_MOST = 10, 1


def findings_in(lab, name, seed, folder, scale=None):
    run = folder / str(seed)
    run_scenario(lab, variant(name, seed, run.with_suffix(".toml"), scale), run, report=False)
    return findings_of(run)


@pytest.mark.parametrize(
    ("name", "seed"), [("backend-starved", 1), pytest.param("wire-spikes", 3, marks=pytest.mark.soak)]
)
def test_a_live_fault_is_found(lab, tmp_path, name, seed):
    """Findings are ranked by the time that they cost, and the lab's own pauses compete with the fault.

    So it is made 250 ms long here, in every 400 or 500. It then takes half of the run, and nothing else can
    cost more.

    After so long a stall the client sends without a pause to catch up, and on a slow machine it is still at
    it when the next begins. A starved vhost worker is then as likely to hold up a reply as a request, and a
    reply waits for it in another segment.
    """
    fault = expected(name, seed, scale=2.5)
    if name == "backend-starved":
        fault = replace(fault, segment=f"{fault.segment}|{fault.node}: vhost.kick → vhost.worker")
    assert not fault.objection(findings_in(lab, name, seed, tmp_path, scale=2.5))


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("lab_config", "name"), [pytest.param(config_of(name), name, id=name) for name in FAULTS]
)
def test_nine_runs_in_ten_are_right(lab, tmp_path, name):
    """Every run counts. `pytest -s` shows the rate."""
    with keep_guests(lab, name):
        found = {seed: findings_in(lab, name, seed, tmp_path) for seed in range(1, RUNS + 1)}
    wrong = {seed: why for seed in found if (why := expected(name, seed).objection(found[seed]))}
    print(f"{name}: {RUNS - len(wrong)} of {RUNS}")
    assert len(wrong) <= WRONG_AT_MOST, wrong


@pytest.mark.soak
def test_two_faults_give_two_findings(lab, tmp_path):
    spikes = Wire(spike_ms=100, spike_every_ms=700, spike_length_ms=60)
    run_scenario(lab, replace(find_scenario("backend-starved"), wire=spikes), tmp_path, report=False)
    assert {finding.cause for finding in findings_of(tmp_path)[:2]} == {"backend-wait", "wire"}


@pytest.mark.soak
@on(replace(KVM, host_cpus=2))
def test_compare_names_the_wait_that_pinning_the_neighbour_ends(scratch_lab, tmp_path):
    """The scenario's 4 s put about six stalls into the segment, too few to bear out a p99 at 99%."""
    lab, sides, path = scratch_lab, [], tmp_path / "longer.toml"
    path.write_text(find_scenario("cpu-hog").path.read_text().replace('duration = "4s"', 'duration = "10s"'))
    scenario = find_scenario(str(path))
    lab.start_guest("guest-b2")
    for cpu in (0, 1):
        pin = "taskset --all-tasks --cpu-list --pid {} $(cat /run/lab/{}.pid)"
        lab.run("host-b", f"set -e; {pin.format(0, 'guest-b')}; {pin.format(cpu, 'guest-b2')}")
        run_scenario(lab, scenario, tmp_path / f"cpu-{cpu}", report=False)
        sides.append(side(timecapsule.load(tmp_path / f"cpu-{cpu}"), Selection(), f"CPU {cpu}"))
    comparison = Comparison(*sides, tolerance=0.1)
    moved = [shift for shift in comparison.moved if shift.layer]
    assert comparison.verdict == "faster"
    assert (moved[0].segment, moved[0].verdict) == ("host-b: vhost.signal → vcpu.run", "faster")
