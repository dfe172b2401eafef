# SPDX-License-Identifier: MIT
"""The wheel, the DKMS package, modules built on a node, and signed ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import reaching, timecapsule
from tests.support.lab import KVM, KVM_612, assert_whole
from timecapsule import load
from timecapsule.cli.node import modules, signing
from timecapsule.cli.node.shell import Shell
from timecapsule.cli.node.survey import Facts
from timecapsule.lab.root import find_root

TOP = Path(__file__).parents[2]


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement):
    """A new environment with the dependencies of this one, but not its link to the checkout."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    call(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", requirement)
    dependencies = "\n".join(path for path in sys.path if path.endswith("site-packages"))
    (next(folder.glob("lib/*/site-packages")) / "dependencies.pth").write_text(dependencies)
    where = call(folder / "bin/python", "-c", "import timecapsule; print(timecapsule.__file__)", cwd=folder)
    assert where.startswith(str(folder))
    return folder / "bin/timecapsule"


@pytest.mark.parametrize(
    ("lab_config", "way"),
    [pytest.param(KVM, "wheel", id="wheel"), pytest.param(KVM_612, "git", id="git", marks=pytest.mark.soak)],
)
def test_installed_outside_the_checkout(lab, tmp_path, monkeypatch, way):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    requirement = f"git+file://{TOP}"
    if way == "wheel":
        requirement = call(
            TOP / "packaging/build-wheel.sh", tmp_path, env=os.environ | {"PYTHON": sys.executable}
        ).strip()
    command = install(tmp_path / "venv", requirement)
    tops = {path.name.partition("-")[0] for path in (tmp_path / "venv").glob("lib/*/site-packages/*/")}
    assert tops == {"timecapsule"}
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
def test_the_dkms_package_installs_builds_and_loads(scratch_lab, tmp_path):
    lab = scratch_lab
    lab.push("host-a", Path(call(TOP / "packaging/build-deb.sh", tmp_path).strip()), "/tmp/t.deb")
    lab.run("host-a", "rm /lib/modules/6.12*/build")  # or DKMS builds for that kernel too
    lab.run("host-a", "dpkg -i /tmp/t.deb", timeout=1500)
    assert "installed" in lab.run("host-a", "dkms status timecapsule -k $(uname -r)")
    timecapsule("load", "--ssh", "host-a", "-F", lab.ssh_config)
    assert_the_packaged_recorder_traces(lab, tmp_path)


def test_modules_are_built_through_a_nodes_shell(tmp_path, monkeypatch):
    """This machine is the node here: under emulation the build takes minutes."""
    root = find_root()
    facts = Facts({"release": root.release("6.1"), "headers": str(root.headers("6.1"))}, {}, [], [])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = modules.build(Shell("node"), facts, str(tmp_path))
    assert {path.stem for path in folder.iterdir()} == set(modules.UNLOAD_ORDER)
    assert f"vermagic={facts.release} ".encode() in (folder / "timecapsule.ko").read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["timecapsule"]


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
