# SPDX-License-Identifier: MIT
"""Findings on real captures of faults in the lab. tests/faults.py records them."""

import tarfile

import pytest
from faults import RECORDED, expected, findings_of


def unpack(name, folder):
    with tarfile.open(RECORDED / f"{name}.tar.xz") as archive:
        for entry in archive:
            (folder / entry.name).write_bytes(archive.extractfile(entry).read())
    return folder


@pytest.mark.parametrize(
    "name", [path.name.removesuffix(".tar.xz") for path in sorted(RECORDED.glob("*.*.tar.xz"))]
)
def test_the_first_finding_is_the_fault(tmp_path, name):
    scenario, seed = name.split(".")
    fault, findings = expected(scenario, int(seed)), findings_of(unpack(name, tmp_path))
    fault.check(findings)
    if fault.period_ms:
        assert findings[0].period_ns / 1e6 == pytest.approx(fault.period_ms, rel=0.05)


def test_a_fault_of_no_known_kind_is_placed_and_left_unexplained(tmp_path):
    """The server was stopped for 100 ms at a time, mostly between its read and its reply."""
    first = findings_of(unpack("stopped-server", tmp_path))[0]
    assert (first.cause, first.segment) == ("unexplained", "guest-b: socket.read → socket.send")
    assert first.excess_ns == pytest.approx(100e6, rel=0.1)


def test_one_long_stall_has_no_ceiling_but_a_quota_has(tmp_path):
    assert not any(finding.ceiling_ns for finding in findings_of(unpack("tap-overflow.3", tmp_path)))
    assert findings_of(unpack("throttled.1", tmp_path))[0].ceiling_ns == pytest.approx(200e6, rel=0.1)


def test_compare_names_the_queue_that_went_away(cli, tmp_path):
    for name in ("bufferbloat.0", "wire-spikes.2"):
        (tmp_path / name).mkdir()
        unpack(name, tmp_path / name)
    moved = cli("compare", tmp_path / "bufferbloat.0", tmp_path / "wire-spikes.2", "--json").json["moved"]
    assert [(shift["segment"], shift["verdict"]) for shift in moved[:2]] == [
        ("host-a nic.transmit → host-b nic.interrupt", "slower"),
        ("host-b: qdisc.enqueue → nic.transmit", "faster"),
    ]


def test_the_halves_of_a_quiet_run_are_the_same(cli, tmp_path):
    run = unpack("quiet.0", tmp_path)
    assert cli("compare", run, run, "--split", "16.8s", "--json").json["moved"] == []
