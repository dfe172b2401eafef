# SPDX-License-Identifier: MIT
"""Runs the lab's scenarios, which are ordinary experiment files.

What a scenario needs of the lab is TOML too, in comments, so that `timecapsule run` takes the same file:

    #lab: host_cpus = 2              any field of LabConfig
    #lab: guests = ["guest-b2"]      further guests
    #lab: wire = { delay_ms = 20 }   the fields of Wire

Where a fault is made in another way on Xen, the scenario has a second file in the folder xen.
"""

import difflib
import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, InstanceOf, TypeAdapter, ValidationError, with_config

import timecapsule.lab
from timecapsule.cli.experiment.design import Design, load_design
from timecapsule.cli.experiment.file import Experiment
from timecapsule.cli.node.shell import Shell
from timecapsule.cli.run.runner import RunOptions, run_experiment
from timecapsule.cli.run.study import run_study
from timecapsule.errors import UserError
from timecapsule.lab import Lab, LabConfig, LabError
from timecapsule.lab.config import find_node
from timecapsule.lab.relay import Wire

FOLDER = Path(timecapsule.lab.__file__).with_name("scenarios")


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Scenario:
    path: Path
    experiment: InstanceOf[Experiment] | InstanceOf[Design]
    config: LabConfig
    guests: list[str]
    wire: Wire


def summaries() -> dict[str, str]:
    """Each scenario's name, and the first line of its opening comment."""
    return {
        path.stem: next(line for line in path.read_text().splitlines() if "SPDX" not in line).lstrip("# ")
        for path in sorted(FOLDER.glob("*.toml"))
    }


def find_scenario(name: str, **machines: Any) -> Scenario:
    """`machines` are fields of LabConfig, which take the place of the scenario's own."""
    LabConfig(**machines)  # a wrong option is no fault of the file's
    path = Path(name)
    if name in summaries():
        special = FOLDER / machines.get("hypervisor", "kvm") / f"{name}.toml"
        path = special if special.exists() else FOLDER / f"{name}.toml"
    elif path.suffix != ".toml":
        (nearest,) = difflib.get_close_matches(name, summaries(), n=1, cutoff=0)
        raise UserError(f"{name}: no such scenario; did you mean {nearest}? `lab scenarios` lists them")
    experiment = load_design(path)
    try:
        needs = tomllib.loads("\n".join(re.findall(r"^#lab:(.*)", path.read_text("utf-8-sig"), re.M)))
        fields = {
            "guests": needs.pop("guests", []),
            "wire": needs.pop("wire", {}),
            "config": needs | machines,
        }
        scenario = TypeAdapter(Scenario).validate_python({"path": path, "experiment": experiment, **fields})
        for guest in scenario.guests:
            if find_node(guest).slot < 2:
                raise LabError(f"{guest} is always there; list only further guests, such as guest-b2")
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise UserError(f"{path}: {error['loc'][-1]}: {error['msg']}; see `lab up --help`") from None
    except (tomllib.TOMLDecodeError, LabError) as error:
        raise UserError(f"{path}: in the #lab: lines: {error}") from None
    return scenario


def run_scenario(
    lab: Lab,
    scenario: Scenario,
    out: Path,
    force: bool = False,
    report: bool = True,
    during: Callable[[Mapping[str, Shell]], None] | None = None,
) -> dict[str, Any]:
    """Run it and put the lab back. Returns the run's manifest, and nothing for a study."""
    options = RunOptions(lab.ssh_config, lab.modules(), None, during, force, report, source=scenario.path)

    def stop(guest: str) -> None:
        with suppress(LabError):  # the fault that broke the lab is the one to tell
            lab.stop_guest(guest)

    with ExitStack() as undo:
        undo.callback(lab.check)
        for guest in scenario.guests:
            if not lab.has(guest):
                lab.start_guest(guest)
                undo.callback(stop, guest)
        if scenario.wire != Wire():
            lab.wire(**vars(scenario.wire))
            undo.callback(lab.wire)
        if isinstance(scenario.experiment, Design):
            run_study(scenario.experiment, out, options)
            return {}
        return run_experiment(scenario.experiment, out, options)
