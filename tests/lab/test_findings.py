# SPDX-License-Identifier: MIT
"""Faults injected into the lab, each found from the captures alone."""

import pytest
from faults import FAULTS, findings_of, inject

from timecapsule.cli.scenarios import find_scenario

IN_EVERY_RUN = ("slow-reader", "bufferbloat")
SEEDS = 10


def case(name, seeds, *marks):
    return pytest.param(find_scenario(name).config, name, seeds, id=f"{name}-{len(seeds)}", marks=marks)


@pytest.mark.parametrize(
    ("lab_config", "name", "seeds"),
    [case(name, [0]) for name in IN_EVERY_RUN]
    + [case(name, range(1, SEEDS + 1), pytest.mark.soak) for name in FAULTS],
)
def test_the_first_finding_is_the_fault_nine_times_in_ten(lab, tmp_path, name, seeds):
    misses = []
    for seed in seeds:
        fault = inject(lab, name, seed, run := tmp_path / f"seed-{seed}")
        try:
            fault.check(findings_of(run))
        except AssertionError as miss:
            misses.append(f"seed {seed}: {miss}")
    assert len(misses) <= len(seeds) // 10, misses
