# SPDX-License-Identifier: MIT
"""Real faults, live, and what the report makes of them. tests/support/faults.py has the table."""

from dataclasses import replace

import pytest

import timecapsule
from tests.support.faults import FAULTS, config_of, expected, findings_of, keep_guests, variant
from tests.support.lab import KVM, on
from tests.support.rerun import Rerunner
from timecapsule.analysis.report.compare import Comparison, side
from timecapsule.analysis.summary.selection import Selection
from timecapsule.cli.run.scenarios import find_scenario, run_scenario
from timecapsule.lab.relay import Wire

RUNS, WRONG_AT_MOST = 10, 1


@pytest.fixture
def rerun(lab):
    rerunner = Rerunner(lab)
    yield rerunner
    if lab.state.is_up():
        rerunner.close()


@pytest.fixture
def objection_to(rerun, tmp_path):
    """Runs a fault with a seed, and says what is wrong with its first finding."""

    def run(name, seed, **changes):
        rerun(variant(name, seed, tmp_path / f"{seed}.toml"), tmp_path / str(seed))
        return replace(expected(name, seed), **changes).objection(findings_of(tmp_path / str(seed)))

    return run


@pytest.mark.parametrize(("name", "seed"), [("backend-starved", 1), ("slow-reader", 2), ("wire-spikes", 3)])
def test_a_live_fault_is_found(objection_to, name, seed):
    """A busy machine under the lab spoils runs, so there are three tries. The long test counts them."""
    objections = []
    for attempt in range(seed, seed + 6, 2):
        objections.append(objection_to(name, attempt, period_ms=None))
        if not objections[-1]:
            return
    pytest.fail("\n".join(objections))


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("lab_config", "name"), [pytest.param(config_of(name), name, id=name) for name in FAULTS]
)
def test_nine_runs_in_ten_are_right(lab, objection_to, name):
    with keep_guests(lab, name):
        wrong = {seed: objection for seed in range(1, RUNS + 1) if (objection := objection_to(name, seed))}
    print(f"{name}: {RUNS - len(wrong)} of {RUNS}")
    assert len(wrong) <= WRONG_AT_MOST, wrong


@pytest.mark.soak
def test_two_faults_give_two_findings(rerun, tmp_path):
    spikes = Wire(spike_ms=100, spike_every_ms=700, spike_length_ms=60)
    rerun(replace(find_scenario("backend-starved"), wire=spikes), tmp_path)
    assert {finding.cause for finding in findings_of(tmp_path)[:2]} == {"backend-wait", "wire"}


@pytest.mark.soak
@on(replace(KVM, host_cpus=2))
def test_compare_names_the_wait_that_pinning_the_neighbour_ends(scratch_lab, tmp_path):
    lab, sides = scratch_lab, []
    lab.start_guest("guest-b2")
    for cpu in (0, 1):
        pin = "taskset --all-tasks --cpu-list --pid {} $(cat /run/lab/{}.pid)"
        lab.run("host-b", f"set -e; {pin.format(0, 'guest-b')}; {pin.format(cpu, 'guest-b2')}")
        run_scenario(lab, find_scenario("cpu-hog"), tmp_path / f"cpu-{cpu}", report=False)
        sides.append(side(timecapsule.load(tmp_path / f"cpu-{cpu}"), Selection(), f"CPU {cpu}"))
    comparison = Comparison(*sides, tolerance=0.1)
    moved = [shift for shift in comparison.moved if shift.layer]
    assert comparison.verdict == "faster"
    assert (moved[0].segment, moved[0].verdict) == ("host-b: vhost.signal → vcpu.run", "faster")
