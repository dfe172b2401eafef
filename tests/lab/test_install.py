# SPDX-License-Identifier: MIT
"""An installation from git, the DKMS package, and signed modules. test_first_run.py installs a wheel."""

import json
from pathlib import Path

import pytest

from tests.support.cli import reaching, timecapsule
from tests.support.install import TOP, call, tool_install
from tests.support.lab import KVM_612, assert_whole, on
from timecapsule import load
from timecapsule.cli.node import signing
from timecapsule.lab import LabConfig
from timecapsule.lab.root import find_root


@pytest.mark.soak
@on(KVM_612)
def test_installed_from_git_by_pipx(lab, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    command = tool_install("pipx", f"git+file://{TOP}", tmp_path)
    (package,) = tmp_path.glob("tools/venvs/*/lib/*/site-packages/timecapsule")
    assert (package / "programs/timecapsule-recorder").exists()
    call(command, "lab", "run", "quiet", "--kernel", lab.config.kernel, "-o", "run", cwd=tmp_path)
    journeys = json.loads(call(command, "report", "run", "--json", cwd=tmp_path))["journeys"]
    assert journeys["complete"] >= 0.99 * sum(journeys.values()) > 100
    assert_whole(load(tmp_path / "run"), 11111)


def assert_the_packaged_recorder_traces(lab, folder):
    lab.run("host-a", f"timecapsule-recorder -o /tmp/a.tcap icmp -- ping -c 3 -i 0.2 {lab.address('host-b')}")
    assert len(load(lab.pull("host-a", "/tmp/a.tcap", folder / "a.tcap")).journeys) == 6


def test_the_dkms_package_installs_and_its_sources_build(scratch_lab, tmp_path):
    """DKMS takes minutes under emulation. So the node gets no headers, and the sources are built outside."""
    lab, package = scratch_lab, Path(call(TOP / "packaging/build-deb.sh", tmp_path).strip())
    call("dpkg-deb", "--extract", package, tmp_path)
    (sources,) = tmp_path.glob("usr/src/*")
    headers, built = find_root().headers("6.1"), tmp_path / "built"
    call("make", "-sj2", "-f", "kmod/Makefile", f"KDIR={headers}", f"BUILD={built}", cwd=sources)

    lab.push("host-a", package, "/tmp/t.deb")
    lab.run("host-a", "rm /lib/modules/*/build; dpkg -i /tmp/t.deb", timeout=300)
    assert "added" in lab.run("host-a", "dkms status timecapsule")
    timecapsule("load", "--ssh", "host-a", "-F", lab.ssh_config, "--modules", built)
    assert_the_packaged_recorder_traces(lab, tmp_path)


@pytest.mark.soak
@pytest.mark.timeout(1800)
@on(LabConfig(), LabConfig(suite="trixie"))
def test_the_dkms_package_installs_builds_and_loads(scratch_lab, tmp_path):
    lab = scratch_lab
    lab.push("host-a", Path(call(TOP / "packaging/build-deb.sh", tmp_path).strip()), "/tmp/t.deb")
    # Or DKMS builds for the other kernel too.
    lab.run("host-a", 'find /lib/modules/*/build -maxdepth 0 ! -path "*/$(uname -r)/*" -delete')
    lab.run("host-a", "dpkg -i /tmp/t.deb", timeout=1500)
    assert "installed" in lab.run("host-a", "dkms status timecapsule -k $(uname -r)")
    timecapsule("load", "--ssh", "host-a", "-F", lab.ssh_config)
    assert_the_packaged_recorder_traces(lab, tmp_path)
    lab.run("host-a", "dpkg -r timecapsule-dkms", timeout=600)
    assert not lab.run("host-a", "dkms status timecapsule; find /lib/modules/ -name 'timecapsule*'")


def test_signing_matches_the_kernels_own_tool(scratch_lab, tmp_path):
    lab, key, certificate = scratch_lab, tmp_path / "key.pem", tmp_path / "key.der"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -outform DER"
    call(*request.split(), "-keyout", key, "-out", certificate)
    release = lab.run("host-a", "uname -r").strip()
    module = lab.modules() / release / "timecapsule.ko"
    for path in (key, certificate, module):
        lab.push("host-a", path, f"/tmp/{path.name}")
    tool = f"/lib/modules/{release}/build/scripts/sign-file"
    lab.run("host-a", f"cd /tmp && {tool} sha256 key.pem key.der timecapsule.ko")
    theirs = lab.pull("host-a", "/tmp/timecapsule.ko", tmp_path / "signed.ko").read_bytes()
    assert (
        signing.sign(module.read_bytes(), key, certificate)
        == theirs
        == signing.sign(theirs, key, certificate)
    )

    signed = [*reaching(lab), "--sign-key", key, "--sign-cert", certificate]
    timecapsule("load", "--ssh", "host-a", *signed)
    lab.run("host-b", "echo 1 >/sys/module/module/parameters/sig_enforce")
    assert "only signed modules" in timecapsule("load", "--ssh", "host-b", *signed, status=1).stderr
