# SPDX-License-Identifier: MIT
"""A program written against a release keeps working. tests/support/released.py pins one."""

import json
import lzma
import os
import pkgutil

import numpy as np
import pytest

import timecapsule
from tests.support.cli import timecapsule as run_command
from tests.support.kept import unpack
from tests.support.released import INTERFACE, REPORTS, interface

PINNED_REPORTS = json.loads(lzma.decompress(REPORTS.read_bytes()))


@pytest.mark.parametrize(
    "name",
    [
        "timecapsule:load",
        "timecapsule:Trace",
        "timecapsule.errors:UserError",
        "timecapsule.analysis.runtime:dedicate",
        "timecapsule.calib.pairs:calibrate_pairs",
        "timecapsule.lab:LabConfig",
        "timecapsule.lab:using_lab",
        "timecapsule.cli.main:main",
    ],
)
def test_import_paths(name):
    assert callable(pkgutil.resolve_name(name))


def test_commands_flags_and_columns(tmp_path):
    now, pinned = interface(tmp_path), json.loads(INTERFACE.read_text())
    assert [(what, name) for what in pinned for name in pinned[what] if name not in now[what]] == []
    assert set(pinned) <= set(now)
    columns = pinned["export to CSV"]
    assert now["export to CSV"][: len(columns)] == columns  # scripts count them


def test_the_attributes_that_the_docs_name(tmp_path):
    trace = timecapsule.load(unpack("ping-pong", tmp_path), "auto", exact=True, window_records=10**6)
    window = next(iter(trace.windows()))
    documented = [
        (trace, "counts lost_records warnings nodes folder manifest duration_ns"),
        (trace.nodes["host-a"], "role host kernel tsc_hz header points missing_points hits counters"),
        (trace.nodes["host-a"], "devices lost_records truncated"),
        (window, "stamps segments journeys round_trips waits asides flows threads events groups"),
        (window.groups[0], "direction time_ns durations error_ns carried cpu thread value bytes_ahead"),
        (window.groups[0], "ifindex nodes points segments journey"),
    ]
    assert [name for owner, names in documented for name in names.split() if not hasattr(owner, name)] == []


def differences(pinned, now, path=""):
    """Where today's JSON differs from the release's, but for new keys."""
    if isinstance(pinned, dict) and isinstance(now, dict):
        for key in pinned:
            yield from differences(pinned[key], now.get(key, KeyError), f"{path}.{key}")
    elif isinstance(pinned, list) and isinstance(now, list) and len(pinned) == len(now):
        for index, pair in enumerate(zip(pinned, now, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    # The last digits of a sum depend on the CPU's vector width.
    elif now != (pytest.approx(pinned, rel=1e-6) if isinstance(pinned, float) else pinned):
        yield path, pinned, now


@pytest.mark.parametrize("name", PINNED_REPORTS)
def test_a_kept_run_gives_the_same_report(cli, tmp_path, monkeypatch, name):
    unpack(name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert list(differences(PINNED_REPORTS[name], cli("report", name, "--json").json)) == []


def test_the_report_does_not_depend_on_the_cpu(tmp_path):
    """numpy's sorts order equal values by the CPU's vector width, and this run has equal latencies."""
    unpack("lossy", tmp_path / "lossy")
    vectors = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    plain = os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(vectors)}
    report = json.loads(run_command("report", "lossy", "--json", cwd=tmp_path, env=plain).stdout)
    assert list(differences(PINNED_REPORTS["lossy"], report)) == []
