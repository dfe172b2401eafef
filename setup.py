# SPDX-License-Identifier: MIT
"""Puts the static programs for the nodes into the package. All else is in pyproject.toml."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

LINKED = ("libc6-dev", "libpcap0.8-dev", "libxxhash-dev")


class BuildWithPrograms(build_py):
    """They are data to the machine that installs them, so the wheel still fits any platform."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode and not self._add_programs():
            # Without them, runs can still be read, and `run` says what it needs to build them.
            if os.environ.get("TIMECAPSULE_NEEDS_PROGRAMS"):
                sys.exit("the recorder needs x86-64 Linux with gcc, make, libpcap-dev and libxxhash-dev")
            self.warn("the recorder could not be built, and is left out")

    def _add_programs(self) -> bool:
        if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("make"):
            return False
        folder = Path(self.build_lib, "timecapsule/programs")
        with tempfile.TemporaryDirectory() as build:
            if subprocess.run(["make", "-sj2", "-C", "recorder", f"BUILD={build}"]).returncode:
                return False
            shutil.copytree(build, folder, ignore=shutil.ignore_patterns("*.log"), dirs_exist_ok=True)
        for package in LINKED:
            if (notice := Path("/usr/share/doc", package, "copyright")).exists():
                shutil.copy(notice, folder / f"{package}.copyright")
        return True


# Git makes each link a small file there, and the wheel would be built without most of the package.
if not Path("python/timecapsule/analysis").is_dir():
    sys.exit(
        "python/timecapsule/analysis is not a folder, so this checkout has no symbolic links. "
        "Clone with `git clone -c core.symlinks=true`, or install from a wheel."
    )
setup(cmdclass={"build_py": BuildWithPrograms})
