# SPDX-License-Identifier: MIT
"""Installing the command as docs/install.md says to."""

import os
import subprocess
import sys
from pathlib import Path

TOP = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv"]


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(folder):
    return call(TOP / "packaging/build-wheel.sh", folder, env=os.environ | {"PYTHON": sys.executable}).strip()


def tool_install(installer, requirement, folder):
    """With "uv" or "pipx". Returns the command."""
    places = {"UV_TOOL_DIR": "tools", "PIPX_HOME": "tools", "UV_TOOL_BIN_DIR": "bin", "PIPX_BIN_DIR": "bin"}
    environment = os.environ | {key: str(folder / name) for key, name in places.items()}
    install = [*UV, "tool", "install"] if installer == "uv" else [*UV, "tool", "run", "pipx", "install"]
    call(*install, "--python", sys.executable, requirement, cwd=folder, env=environment)
    return folder / "bin/timecapsule"
