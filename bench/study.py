# SPDX-License-Identifier: MIT
"""What a further run of a study costs beyond its duration, beside the same run made alone, in the lab."""

import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from timecapsule.cli.experiment.design import Design
from timecapsule.cli.run.scenarios import find_scenario, run_scenario
from timecapsule.lab import using_lab


def measure() -> dict[str, Any]:
    scenario, starts = find_scenario("halt-polling"), list[float]()
    assert isinstance(scenario.experiment, Design)
    one = scenario.experiment.cells[0].experiment
    with using_lab(scenario.config) as lab, tempfile.TemporaryDirectory() as folder:
        run_scenario(
            lab,
            scenario,
            Path(folder, "study"),
            report=False,
            during=lambda _: starts.append(time.monotonic()),
        )
        began = time.monotonic()
        run_scenario(lab, replace(scenario, experiment=one), Path(folder, "alone"), report=False)
        alone = time.monotonic() - began - one.workload.duration
    further = (np.diff(starts) - one.workload.duration).tolist()
    seconds = {"alone": alone, "further_median": statistics.median(further), "further_most": max(further)}
    return {
        "seconds_beyond_duration": {name: round(value, 1) for name, value in seconds.items()},
        "further_to_alone": round(seconds["further_median"] / alone, 2),
    }
