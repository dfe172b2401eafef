# SPDX-License-Identifier: MIT
"""Helpers for tests that use the lab."""

from pathlib import Path
from typing import Any

import pytest

from timecapsule.cli.experiment import parse_experiment
from timecapsule.cli.runner import RunOptions, run_experiment
from timecapsule.lab import Lab, LabConfig

KVM = LabConfig()
KVM_612 = LabConfig(kernel="6.12")
XEN = LabConfig(hypervisor="xen")
XEN_612 = LabConfig(hypervisor="xen", kernel="6.12")
LIBVIRT = LabConfig(libvirt=True)

NODES = {
    "host-a": {"ssh": "host-a"},
    "host-b": {"ssh": "host-b"},
    "guest-a": {"ssh": "guest-a", "host": "host-a"},
    "guest-b": {"ssh": "guest-b", "host": "host-b"},
}


def label(config: LabConfig) -> str:
    return "-".join(str(config).replace("hypervisor ", "").replace("kernel ", "").replace(",", "").split())


def on(*configs: LabConfig, soak: tuple[LabConfig, ...] = ()) -> pytest.MarkDecorator:
    """Run a test in a lab of each configuration; in those of `soak` only with `make soak`."""
    marked = [pytest.param(config, marks=pytest.mark.soak) for config in soak]
    return pytest.mark.parametrize("lab_config", [*configs, *marked], ids=label)


def run_in(lab: Lab, out: Path, during: Any = None, **keys: Any) -> Path:
    """Run the experiment with these keys on the four nodes, without the report."""
    experiment = parse_experiment({"nodes": NODES, **keys})
    options = RunOptions(ssh_config=lab.ssh_config, modules=lab.modules(), during=during, report=False)
    run_experiment(experiment, out, options)
    return out
