# SPDX-License-Identifier: MIT
"""Refuses to build from a checkout without symbolic links. All else is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import setup

# Git makes each link a small file there, and the wheel would be built without most of the package.
if not Path("python/timecapsule/analysis").is_dir():
    sys.exit(
        "python/timecapsule/analysis is not a folder, so this checkout has no symbolic links. "
        "Clone with `git clone -c core.symlinks=true`, or install from a wheel."
    )
setup()
