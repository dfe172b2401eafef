# SPDX-License-Identifier: MIT
"""Building the Python package. tests/lab/test_first_run.py installs one."""

import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.install import TOP, UV, build_wheel, call
from timecapsule.lab.debian import unpack
from timecapsule.lab.modules import ENTER


def test_a_checkout_without_symbolic_links_is_refused(tmp_path):
    for name in ("pyproject.toml", "README.md", "setup.py"):
        shutil.copy(TOP / name, tmp_path)
    shutil.copytree(TOP / "LICENSES", tmp_path / "LICENSES")
    package = shutil.copytree(TOP / "python/timecapsule", tmp_path / "python/timecapsule", symlinks=True)
    for link in [path for path in package.iterdir() if path.is_symlink()]:
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))  # as git does
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "this checkout has no symbolic links" in done.stdout + done.stderr
    assert not list(tmp_path.glob("*.whl"))


def test_windows_is_told_to_use_wsl(cli, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.delattr("signal.SIGHUP")
    assert cli("--version").refused("use WSL")


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_the_oldest_dependencies_that_we_allow(tmp_path):
    call(*UV, "venv", "--python", sys.executable, tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    floors = tomllib.loads((TOP / "pyproject.toml").read_text())["project"]["dependencies"]
    tools = ["duckdb", "hypothesis", "playwright", "pytest", "pytest-timeout", "pytest-xdist", "pip"]
    oldest = [floor.replace(">=", "==") for floor in floors]
    call(*UV, "pip", "install", "--python", python, build_wheel(tmp_path), *oldest, *tools)
    folders = [f"tests/{name}" for name in ("analysis", "calib", "cli", "released", "report")]
    call(python, "-m", "pytest", "-q", "-n", 2, "-m", "not lab and not soak", *folders, cwd=TOP)


@pytest.mark.soak
@pytest.mark.parametrize("suite", ["bullseye", "trixie"])
def test_the_recorder_builds_on_other_releases_of_debian(tmp_path, suite):
    root, work = tmp_path / "root", tmp_path / "work"
    root.mkdir()
    packages = [
        "make",
        "gcc",
        "libc6-dev",
        "libpcap-dev",
        "libxxhash-dev",
        "dash",
        "coreutils",
        "grep",
        "base-files",
    ]
    unpack([suite], packages, root, [])
    for part in ("recorder", "kmod"):
        shutil.copytree(TOP / part, work / part)
    enter = ["unshare", "--map-root-user", "--mount", "sh", "-ec", ENTER, "sh", root, work]
    call(*enter, "make", "-C", "recorder", "CC=gcc", "BUILD=/tmp/built", "CFLAGS=-O2 -Wall -Wextra -Werror")
    # Here, beside the name services of another glibc.
    command = ["unshare", "-rn", work / "built/timecapsule-recorder", "host no-such-host.invalid"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "unknown host" in done.stderr
