# SPDX-License-Identifier: MIT
"""Helpers for tests that use the `timecapsule` command on the lab as a user would on a cluster."""

import json
import subprocess
import sys
from pathlib import Path

from timecapsule.lab import Lab

COMMAND = [sys.executable, "-m", "timecapsule.cli.main"]
HOSTS = '[nodes]\nhost-a = "host-a"\nhost-b = "host-b"\n'
NODES = HOSTS + 'guest-a = "guest-a"\nguest-b = "guest-b"\n'
LEFT_BEHIND = """
ls /sys/module | grep ^timecapsule
ls /var/tmp /var/lib /run | grep ^timecapsule
grep -hsE '^(timecapsule|sockperf|netserver|netperf|xentrace)' /proc/[0-9]*/comm
true"""


def timecapsule(*words: object, status: int = 0, **options) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done


def reaching(lab: Lab) -> list[str]:
    return ["--ssh-config", str(lab.ssh_config), "--modules", str(lab.modules())]


def run_words(lab: Lab, folder: Path, text: str) -> list[str]:
    """The arguments that run this experiment into folder/run."""
    (folder / "x.toml").write_text(text)
    return ["run", str(folder / "x.toml"), "-o", str(folder / "run"), *reaching(lab)]


def manifest_of(run: Path) -> dict:
    return json.loads((run / "manifest.json").read_text())


def left_behind(lab: Lab, nodes: list[str] | None = None) -> list[str]:
    return [line for output in lab.each(lambda n: lab.run(n, LEFT_BEHIND), nodes) for line in output.split()]
